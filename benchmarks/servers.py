"""Forebay and llama.cpp as child processes: timed until healthy, warmed up, and always stopped."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil

from benchmarks import client
from benchmarks.peers import Peers
from benchmarks.workloads import MODEL, WARM_UP
from forebay.memory.machine import usable_cores

ADDRESS = re.compile(rb"(?:Serving \S+ at|listening on) http://127\.0\.0\.1:([1-9]\d*)")
FOREBAY = [sys.executable, "-m", "forebay", "serve"]
START_SECONDS = 900
"""The first start may have to download the model and compile the kernels."""


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    start_seconds: float
    log: Path

    def peak_mib(self) -> float:
        """The resident high-water marks of the whole process tree, added up."""
        pids = [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]
        lines = (line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) / 1024


def forebay() -> AbstractContextManager[Server]:
    return serve([*FOREBAY, MODEL, "--speculate", "off"])  # Answers to random ids repeat, which would flatter it.


def llama_cpp(peers: Peers) -> AbstractContextManager[Server]:
    # As many threads as Forebay takes, and a slot for each client of the chat workload.
    settings = ["-t", str(usable_cores()), "-np", "16", "-c", "40960", "-fa", "on"]
    return serve([str(peers.llama_server), "-m", str(peers.gguf), *settings])


@contextmanager
def serve(command: list[str], environment: dict[str, str] | None = None) -> Iterator[Server]:
    # A file, since a pipe that nobody reads would fill up and stall the server.
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        log, start = Path(output.name), time.perf_counter()
        local = ["--host", "127.0.0.1", "--port", "0"]
        process = subprocess.Popen([*command, *local], stdout=output, stderr=output, env=environment)
        try:
            port = _wait_until_healthy(process, log)
            server = Server(process.pid, port, time.perf_counter() - start, log)
            client.measure(port, WARM_UP)
            yield server
        except (Exception, SystemExit):
            print(f"The log of `{' '.join(command)}` ends:\n{log.read_text(errors='replace')[-2000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _wait_until_healthy(process: subprocess.Popen[bytes], log: Path) -> int:
    """Both servers log the port that they were given."""
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None:
        if (address := ADDRESS.search(log.read_bytes())) and _healthy(int(address[1])):
            return int(address[1])
        if time.monotonic() > deadline:
            raise SystemExit(f"The server was not healthy after {START_SECONDS} s.")
        time.sleep(0.01)
    raise SystemExit(f"The server ended while starting, with status {process.returncode}.")


def _healthy(port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False
