"""From a GGUF file to the folder that describes it."""

import atexit
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from forebay.errors import StartupError
from forebay.models.cache import cache_folder, make_writable, name_for, state_of

log = logging.getLogger(__name__)
FILES = "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "gguf.json"


def described(path: Path) -> Path:
    code = [source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))]
    folder = cache_folder() / "gguf" / name_for(state_of(path), code)
    if all((folder / name).exists() and (folder / name).stat().st_size for name in FILES):
        return folder
    try:
        make_writable(folder)
    except OSError:
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="forebay-")), ignore_errors=True)
    log.info("Reading the vocabulary of %s", path.name)
    command = [sys.executable, "-P", "-m", __package__, str(path.resolve()), str(folder)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"Reading it ended with status {done.returncode}."
        raise StartupError(f"Cannot use {path}. {cause}")
    return folder
