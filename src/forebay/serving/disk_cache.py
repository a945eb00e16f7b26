"""Checks --kv-cache-dir before a model loads. The cache itself is the engine's, in `engine/cache/disk/`."""

import logging
from pathlib import Path

import psutil

from forebay.config.options import ModelOptions
from forebay.config.sizes import parse_size
from forebay.engine.messages import DiskCacheConfig
from forebay.models.model import Model
from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)
MEMORY_FILE_SYSTEMS = "tmpfs", "ramfs"
MAX_BYTES = 1 << 62
"""No disk is this large, and a message to the engine holds only 64 bits."""


def disk_cache_config(options: ModelOptions, model: Model) -> DiskCacheConfig | None:
    """A folder that cannot be made or written is no error: the engine warns, and reads what it can."""
    if options.kv_cache_dir is None:
        return None
    if not model.causal:
        raise StartupError("--kv-cache-dir keeps prefixes, and an encoder can reuse none. Leave it out.")
    if model.encoder:
        raise StartupError(
            "--kv-cache-dir keeps prefixes, and an encoder-decoder shares only whole inputs. Leave it out."
        )
    try:
        folder = options.kv_cache_dir.expanduser().resolve()
        is_file = folder.exists() and not folder.is_dir()
        str(folder).encode()
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"Cannot use {str(options.kv_cache_dir)!r} ({error}). Change --kv-cache-dir.") from None
    if is_file:
        raise StartupError(f"--kv-cache-dir is {folder}, which is a file. Give a folder.")
    if _file_system(folder) in MEMORY_FILE_SYSTEMS:
        log.warning("%s is in memory, and --memory does not count its files. Put --kv-cache-dir on a disk.", folder)
    return DiskCacheConfig(str(folder), min(parse_size(options.kv_cache_dir_size), MAX_BYTES))


def _file_system(folder: Path) -> str | None:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[path] for path in (folder, *folder.parents) if path in mounts), None)
