"""The compiled kernels: built once in a throwaway process, cached as object code, and linked in without Numba.

The cache key covers every source that shapes the code, the compilers and the CPU, so a stale file is never
read. A damaged or missing one is built again.
"""

import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec
import platformdirs
from llvmlite import binding as llvm

from forebay.backends.cpu import target
from forebay.errors import StartupError
from forebay.models import ops

log = logging.getLogger(__name__)


class Build(msgspec.Struct):
    code: bytes
    parameters: dict[str, list[str]]


class Library:
    def __init__(self, build: Build) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_object_img(build.code).add_current_process()
        for name in build.parameters:
            builder.export_symbol(f"forebay_{name}")
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._symbols = builder.link(self._jit, "kernels")
        self.parameters = build.parameters

    def address(self, name: str) -> int:
        return int(self._symbols[f"forebay_{name}"])


def save(build: Build, path: Path) -> None:
    body = msgspec.msgpack.encode(build)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(hashlib.sha256(body).digest() + body)
    partial.replace(path)


def _read(path: Path) -> Build | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, body = stored[:32], stored[32:]
    return msgspec.msgpack.decode(body, type=Build) if hashlib.sha256(body).digest() == digest else None


def _key() -> str:
    sources = [*sorted(Path(__file__).with_name("kernels").glob("*.py")), *map(Path, (target.__file__, ops.__file__))]
    facts = (llvm.get_process_triple(), target.host(), version("numba"), version("llvmlite"))
    return hashlib.sha256(repr(facts).encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()[:32]


def _compile(path: Path) -> Build:
    log.info("Compiling kernels for this CPU (%s). This happens once and takes under a minute.", target.host().cpu)
    status = subprocess.call([sys.executable, "-P", "-m", f"{__package__}.kernels", path], stdin=subprocess.DEVNULL)
    if build := _read(path):
        return build
    raise StartupError(f"Compiling the kernels into {path} failed with status {status}; the cause is printed above.")


@cache
def load() -> Library:
    folder = Path(os.environ.get("FOREBAY_CACHE_DIR") or platformdirs.user_cache_dir("forebay"))
    path = folder / f"kernels-{_key()}.bin"
    if build := _read(path):
        return Library(build)
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("Cannot write to %s (%s), so every start compiles. Set FOREBAY_CACHE_DIR.", folder, error.strerror)
        with tempfile.TemporaryDirectory() as scratch:
            return Library(_compile(Path(scratch, path.name)))
    return Library(_compile(path))
