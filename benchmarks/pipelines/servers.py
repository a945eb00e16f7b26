"""Forebay and Triton on the same repository, and their memory as seen from outside."""

import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from benchmarks.peers import Peers
from benchmarks.servers import FOREBAY

REPOSITORY = Path(__file__).parent / "models"


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    ports: dict[str, int]
    client: InferenceServerClient
    shared_before: int

    def mib(self) -> float:
        """PSS would miss shared memory that nobody has mapped, so that is counted for the whole machine."""
        pids = [self.process.pid, *(child.pid for child in self.process.children(recursive=True))]
        private = sum(_kib(f"/proc/{pid}/smaps_rollup", "Pss_Anon:", "Pss_File:") for pid in pids)
        return (private + _kib("/proc/meminfo", "Shmem:") - self.shared_before) / 1024


def forebay(*flags: str) -> AbstractContextManager[Server]:
    return _serve([*FOREBAY, *flags], "--port", {})


def triton(peers: Peers) -> AbstractContextManager[Server]:
    command = [str(peers.triton / "bin/tritonserver"), f"--backend-directory={peers.triton / 'backends'}"]
    command += ["--http-address=127.0.0.1", "--grpc-address=127.0.0.1", "--allow-metrics=false"]
    paths = {"PATH": f"{peers.triton_env / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": ""}
    paths |= {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"), "PYTHONDONTWRITEBYTECODE": "1"}
    return _serve(command, "--http-port", paths)


@contextmanager
def _serve(command: list[str], http_flag: str, environment: dict[str, str]) -> Iterator[Server]:
    with ExitStack() as stack:
        free = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2))
        ports = {protocol: link.getsockname()[1] for protocol, link in zip(("http", "grpc"), free, strict=True)}
    command += [f"--model-repository={REPOSITORY}", f"{http_flag}={ports['http']}", f"--grpc-port={ports['grpc']}"]
    shared = _kib("/proc/meminfo", "Shmem:")
    with tempfile.NamedTemporaryFile() as log, InferenceServerClient(f"127.0.0.1:{ports['grpc']}") as client:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | environment)
        try:
            while not _ready(client):
                if process.poll() is not None:
                    raise SystemExit("The server ended while starting.")
                time.sleep(0.2)
            yield Server(process, ports, client, shared)
        except (Exception, SystemExit):
            print(Path(log.name).read_text(errors="replace")[-2000:], file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait()


def _ready(client: InferenceServerClient) -> bool:
    with suppress(InferenceServerException):
        return client.is_server_ready()
    return False


def _kib(file: str, *names: str) -> int:
    return sum(int(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(names))
