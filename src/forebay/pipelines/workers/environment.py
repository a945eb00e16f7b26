"""A model's own Python environment, which its parameter EXECUTION_ENV_PATH names as an archive or a folder.

The worker runs on that environment's interpreter and packages. It borrows Forebay from the server, and also those of
Forebay's few dependencies that the environment lacks. An archive is unpacked into the cache, under its digest.
"""

import asyncio
import fcntl
import json
import os
import shutil
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from forebay.models import cache
from forebay.pipelines.config import Config, read_config
from forebay.pipelines.config.instances import has_own_environment
from forebay.runtime.errors import InvalidRequest

MIN_PYTHON = (3, 11)
MAX_UNUSED_ARCHIVES = 2
"""The cache keeps this many unpacked archives beside those that are in use."""
MAX_START_SECONDS = 120
LOCK_POLL_SECONDS = 0.05
WORKER_PACKAGES = ("numpy", "msgspec", "ml_dtypes")
"""A worker imports nothing else but Forebay and the standard library."""
_DESCRIBE = f"""
import sys
sys.path[:] = filter(None, sys.path)  # This does what -P does, which an old Python lacks.
import importlib.util, json, os
missing = [name for name in {WORKER_PACKAGES!r} if not importlib.util.find_spec(name)]
print("\\n" + json.dumps([sys.version_info[:2], missing, dict(os.environ)]))
"""
_ACTIVATE = """
script=$1/bin/activate
command=("${@:2}")
set --
[ ! -f "$script" ] || . "$script"
exec "${command[@]}"
"""
"""This bash script activates the environment in its first argument, as Triton does, and then runs the others."""


class Environment:
    """The interpreter and the variables that start a worker. Its files stay for as long as this object does."""

    def __init__(self) -> None:
        self.python = sys.executable
        self.variables: dict[str, str] = {}

    async def use(self, location: Path) -> None:
        """Switch from Forebay's own environment to the one in an archive or a folder."""
        try:
            root = location if location.is_dir() else await self._unpack(location)
            await self._activate(root)
        except OSError as error:
            raise InvalidRequest(
                f"Cannot set up the environment {location}: {error}. That needs tar, bash and a writable cache folder."
            ) from None

    async def _unpack(self, archive: Path) -> Path:
        """A shared lock on `in-use` keeps an entry from being deleted. `root` appears only once it is complete."""
        digest = await asyncio.to_thread(cache.digest_of, archive)
        entry = cache.cache_folder() / "environments" / cache.name_for(digest)
        entry.mkdir(parents=True, exist_ok=True)
        in_use = (entry / "in-use").open("w")
        weakref.finalize(self, in_use.close)
        await _lock(in_use.fileno(), fcntl.LOCK_SH)
        root = entry / "root"
        with (entry / "unpacking").open("w") as unpacking:
            await _lock(unpacking.fileno(), fcntl.LOCK_EX)
            if not root.exists():
                await asyncio.to_thread(_prune, entry.parent)
                await _extract(archive, entry / "partial", root)
        cache.mark_used(entry)
        return root

    async def _activate(self, root: Path) -> None:
        own_version = "{}.{}".format(*sys.version_info)
        site_packages = root / f"lib/python{own_version}/site-packages"
        variables = {"PYTHONHOME": "", "PYTHONNOUSERSITE": "1"}
        variables |= _prepend(os.environ, "PATH", root / "bin") | _prepend(os.environ, "LD_LIBRARY_PATH", root / "lib")
        if (root / "bin/python").exists():
            self.python = str(root / "bin/python")
        elif site_packages.is_dir():  # This is a virtual environment whose interpreter was on another machine.
            variables |= _prepend(os.environ, "PYTHONPATH", site_packages)
        else:
            raise InvalidRequest(
                f"The environment in EXECUTION_ENV_PATH has no bin/python, and no packages for Python {own_version}. "
                "Make it with conda-pack."
            )
        command = ["bash", "-c", _ACTIVATE, "activate", str(root), self.python, "-c", _DESCRIBE]
        description = await _run(command, variables, "The environment's Python does not start", "Pack it again.")
        (major, minor), missing, self.variables = json.loads(description.splitlines()[-1])
        if (major, minor) < MIN_PYTHON:
            raise InvalidRequest(
                f"The environment in EXECUTION_ENV_PATH has Python {major}.{minor}, and a worker needs "
                f"{MIN_PYTHON[0]}.{MIN_PYTHON[1]} or later. Make it again with python={own_version}."
            )
        if missing and (major, minor) != sys.version_info[:2]:
            raise InvalidRequest(
                f"The environment in EXECUTION_ENV_PATH has Python {major}.{minor}, so it cannot borrow the packages "
                f"of Forebay's Python {own_version}. Run `pip install {' '.join(missing)}` in it, and pack it again."
            )
        self._borrow(["forebay", *missing])
        await _run(
            [self.python, "-P", "-c", "import forebay.pipelines.workers.child.python_model"],
            self.variables,
            "A worker cannot start in the environment",
            f"Install recent versions of {', '.join(WORKER_PACKAGES)} in it.",
        )

    def _borrow(self, packages: list[str]) -> None:
        """Show the worker these of the server's packages, and none of the others, through a folder of links."""
        self._links = TemporaryDirectory(prefix="forebay-environment-")
        for name in packages:
            spec = find_spec(name)
            assert spec and spec.origin
            Path(self._links.name, name).symlink_to(Path(spec.origin).parent)
        self.variables |= _prepend(self.variables, "PYTHONPATH", Path(self._links.name))


def named_path(config: Config, folder: Path) -> Path | None:
    """Return the path that a config gives for its environment, if any. `folder` is the model's."""
    if not has_own_environment(config):
        return None
    given = config.parameters["EXECUTION_ENV_PATH"].string_value.strip()
    return Path(given.replace("$$TRITON_MODEL_DIRECTORY", str(folder))).absolute()


def locate(config: Config, folder: Path) -> Path | None:
    """Return the archive or folder of a model's environment, if it has one."""
    path = named_path(config, folder)
    if path and not (path.is_file() or path.is_dir()):
        raise InvalidRequest(
            f"EXECUTION_ENV_PATH leads to {str(path)[:500]!r}, which does not exist. Put the environment there, "
            "or remove the parameter to use Forebay's packages."
        )
    return path


def check_sent_config(config: Config, folder: Path) -> None:
    """A client that may not upload code may not choose some elsewhere on this machine for the server to run either."""
    path = named_path(config, folder)
    if not path or (path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts):
        return
    stored = read_config(folder)
    stored.backend = config.backend
    if path != named_path(stored, folder):
        raise InvalidRequest(
            "In a config from a load call, EXECUTION_ENV_PATH must be inside the model's folder or the same as in "
            "config.pbtxt. To allow any path, start the server with --allow-model-upload."
        )


def _prepend(variables: Mapping[str, str], name: str, path: Path) -> dict[str, str]:
    return {name: os.pathsep.join(filter(None, [str(path), variables.get(name)]))}


async def _lock(descriptor: int, mode: int) -> None:
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        await asyncio.sleep(LOCK_POLL_SECONDS)


async def _extract(archive: Path, partial: Path, root: Path) -> None:
    """tar writes nothing outside its folder. As a process, it takes neither the server's memory nor its interpreter."""
    await asyncio.to_thread(shutil.rmtree, partial, ignore_errors=True)
    partial.mkdir()
    try:
        command = ["tar", "-x", "--no-same-owner", "--no-same-permissions", "-f", str(archive), "-C", str(partial)]
        remedy = "It must be an archive from conda-pack, and the cache folder must have room for it."
        await _run(command, {}, f"Cannot unpack {archive.name}", remedy, timeout=None)
        partial.rename(root)
    finally:
        await asyncio.to_thread(shutil.rmtree, partial, ignore_errors=True)


def _prune(folder: Path) -> None:
    """Delete the unpacked archives that no server uses, but for the most recent. The lock files stay."""
    kept = 0
    for entry in cache.entries(folder):
        with suppress(OSError), (entry / "in-use").open("w") as in_use:
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(entry / "partial", ignore_errors=True)
            kept += (entry / "root").exists()
            if kept > MAX_UNUSED_ARCHIVES:
                (entry / "root").rename(entry / "partial")  # A half-deleted folder must not look complete.
                shutil.rmtree(entry / "partial")


async def _run(
    command: list[str], variables: dict[str, str], failure: str, remedy: str, timeout: float | None = MAX_START_SECONDS
) -> str:
    """Return what a command prints. If it fails, the error has its last lines between `failure` and `remedy`."""
    with subprocess.Popen(
        command,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            output, errors = await asyncio.to_thread(process.communicate, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise InvalidRequest(f"{failure} within {timeout} seconds. {remedy}") from None
        finally:
            process.kill()
    if process.returncode:
        cause = " ".join(" ".join(errors.splitlines()[-2:]).split())[-500:]
        raise InvalidRequest(f"{failure}: {cause.rstrip('.')}. {remedy}")
    return output
