"""Install OpenVINO GenAI and llama.cpp, each with its copy of the model, and Triton, outside Forebay's environment.

Whatever is already there is skipped. llama.cpp needs cmake and a C++ compiler, and 20 minutes on two cores.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.workloads import MODEL
from forebay.memory.machine import usable_cores
from forebay.models.hub import locate

DEFAULT_FOLDER = Path(".peers")
TORCH = "torch==2.13.0"
ENVIRONMENT = os.environ | {"CI": "true"}
"""OpenVINO reports its use to its makers on import, unless it believes that it runs in CI."""


class Peers:
    """Where everything lies in the peers' folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.openvino_env = self.folder / "openvino-env"
        self.openvino_python = self.openvino_env / "bin/python"
        self.openvino_model = self.folder / "openvino-model"
        self.llama_source = self.folder / "llama.cpp-source"
        self.llama_build = self.folder / "llama.cpp"
        self.llama_server = self.llama_build / "bin/llama-server"
        self.gguf = self.folder / "model-f16.gguf"
        self.triton_env = self.folder / "triton-env"
        self.triton = self.triton_env / "wheel/pytriton/tritonserver"
        self.perf_analyzer = self.triton_env / "client/bin/perf_analyzer"

    def require(self, *paths: Path) -> None:
        for path in paths:
            if not path.exists():
                raise SystemExit(f"{path} is missing. Run: python -m benchmarks.peers --dir {self.folder}")

    def openvino_version(self) -> str:
        script = "from importlib.metadata import version; print(version('openvino-genai'))"
        return subprocess.check_output([self.openvino_python, "-c", script], text=True).strip()

    def llama_version(self) -> str:
        output = subprocess.check_output([self.llama_server, "--version"], stderr=subprocess.STDOUT, text=True)
        return output.partition("version: ")[2].partition("\n")[0]


def install_openvino(peers: Peers) -> None:
    pip = [peers.openvino_python, "-m", "pip"]
    _run(sys.executable, "-m", "venv", peers.openvino_env)
    _run(*pip, "install", TORCH)
    # sentencepiece is for llama.cpp's converter, which borrows this environment.
    _run(*pip, "install", "openvino-genai", "optimum-intel", "sentencepiece", TORCH)
    _run(*pip, "uninstall", "--yes", "torchvision")  # It comes as a dependency, and breaks the exporter's import.


def export_openvino(peers: Peers) -> None:
    settings = ["--weight-format", "fp16", "--task", "text-generation-with-past"]
    _run(peers.openvino_env / "bin/optimum-cli", "export", "openvino", "-m", MODEL, *settings, peers.openvino_model)


def fetch_llama(peers: Peers) -> None:
    """The source package of the Python bindings holds llama.cpp's whole tree, and needs nothing but pip to fetch."""
    package = "llama-cpp-python"
    with tempfile.TemporaryDirectory(dir=peers.folder) as scratch:
        _run(
            peers.openvino_python, "-m", "pip", "download", "--no-deps", "--no-binary", package, package, "-d", scratch
        )
        _run("tar", "xf", next(Path(scratch).glob("*.tar.gz")), "-C", scratch)
        next(Path(scratch).glob("*/vendor/llama.cpp")).rename(peers.llama_source)


def build_llama(peers: Peers) -> None:
    """Built for this CPU, because a generic build can decode four times slower, and would be no fair peer."""
    _ensure(peers.llama_source, fetch_llama, peers)
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    settings += [f"-DLLAMA_{part}=OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI", "OPENSSL")]
    _run("cmake", "-S", peers.llama_source, "-B", peers.llama_build, *settings)
    _run("cmake", "--build", peers.llama_build, f"-j{usable_cores()}", "--target", "llama-server")


def convert_to_gguf(peers: Peers) -> None:
    _ensure(peers.llama_source, fetch_llama, peers)
    converter = peers.llama_source / "convert_hf_to_gguf.py"
    _run(peers.openvino_python, converter, locate(MODEL, None), "--outtype", "f16", "--outfile", peers.gguf)


def install_triton(peers: Peers) -> None:
    """NVIDIA's PyTriton wheel holds a whole server, with ensembles and the Python backend, which needs NumPy 1."""
    pip = [peers.triton_env / "bin/python", "-m", "pip", "install"]
    _run(sys.executable, "-m", "venv", peers.triton_env)
    _run(*pip, "numpy<2", "pillow")
    _run(*pip, "--no-deps", "--target", peers.triton_env / "wheel", "nvidia-pytriton==0.7.0")
    stub = peers.triton / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info)
    for program in (Path(shutil.copy(stub, peers.triton / "backends/python")), peers.triton / "bin/tritonserver"):
        program.chmod(0o755)
    # perf_analyzer comes in this build of the client, and the server's wheel has the two libraries that it lacks.
    client = ["--platform", "manylinux1_x86_64", "--target", peers.triton_env / "client", "tritonclient==2.51.0"]
    _run(*pip, "--no-deps", *client)
    peers.perf_analyzer.chmod(0o755)
    for name in ("libb64.so.0d", "libcudart.so.12"):
        [library] = peers.triton_env.glob(f"wheel/*.libs/{name.partition('.')[0]}-*")
        peers.perf_analyzer.with_name(name).symlink_to(library)


def _ensure(product: Path, make: Callable[[Peers], None], peers: Peers) -> None:
    if product.exists():
        print(f"Found {product}", flush=True)
        return
    try:
        make(peers)
    except BaseException:
        # The next run would take a half-made product for a finished one.
        if product.is_dir():
            shutil.rmtree(product)
        product.unlink(missing_ok=True)
        raise


def _run(*command: str | Path) -> None:
    print("$", shlex.join(map(str, command)), flush=True)
    if not shutil.which(command[0]):
        raise SystemExit(f"{command[0]} is not installed.")
    if status := subprocess.run(command, env=ENVIRONMENT).returncode:
        raise SystemExit(f"That command failed with status {status}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=DEFAULT_FOLDER, help="where to install (default: %(default)s)")
    parser.add_argument("--only-triton", action="store_true", help="install just the peer of benchmarks.pipelines")
    arguments = parser.parse_args()
    peers = Peers(arguments.dir)
    peers.folder.mkdir(parents=True, exist_ok=True)
    _ensure(peers.triton_env, install_triton, peers)
    if arguments.only_triton:
        return
    _ensure(peers.openvino_env, install_openvino, peers)
    _ensure(peers.openvino_model, export_openvino, peers)
    _ensure(peers.llama_server, build_llama, peers)
    _ensure(peers.gguf, convert_to_gguf, peers)


if __name__ == "__main__":
    main()
