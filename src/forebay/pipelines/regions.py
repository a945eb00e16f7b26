"""The regions of system shared memory that clients register, to pass tensors without a socket.

A client can change or shorten its memory at any time, so a region is never mapped. Inputs are copied out of it before
anything reads them, and outputs are copied into it. A copy that finds the memory gone is an error, and not a SIGBUS.
"""

import asyncio
import os
import re
import resource
import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakSet, finalize

import numpy as np
import psutil

from forebay.pipelines.tensors import Blob
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted
from forebay.serving.client import CLIENT

FOLDER = "/dev/shm"
"""Linux keeps the objects of `shm_open` here."""
MAX_REGIONS = 4096
MAX_NAME_LENGTH = 255
_KEY = re.compile(r"/?([^/\0]{1,255})")
_Owner = tuple[int, bytes]


class Region:
    """A range of one shared memory object. The object stays open until no registration or request refers to this."""

    def __init__(self, name: str, key: str, offset: int, size: int) -> None:
        self.name = name
        self.key = key
        self.offset = offset
        self.size = size
        self.fd = _open(key)
        finalize(self, os.close, self.fd)
        self.file = os.fstat(self.fd)
        if offset < 0 or size < 0 or offset + size > self.file.st_size:
            raise InvalidRequest(
                f"Failed to register shared memory region {quoted(name)}: {size} bytes from the offset {offset} are "
                f"not inside {quoted(key)}, which has {self.file.st_size}."
            )


@dataclass(frozen=True, slots=True)
class RegionSlice:
    """The place of one tensor in a region."""

    region: Region
    offset: int
    size: int

    def __post_init__(self) -> None:
        if self.offset < 0 or self.size < 0 or self.offset + self.size > self.region.size:
            raise InvalidRequest(
                f"Invalid offset + byte size for shared memory region: {quoted(self.region.name)}. It has "
                f"{self.region.size} bytes, and the request names {self.size} from the offset {self.offset}."
            )

    def read(self) -> Blob:
        data = np.empty(self.size, np.uint8).data
        start = self.region.offset + self.offset
        done = 0
        while done < self.size:
            count = os.preadv(self.region.fd, [data[done:]], start + done)
            if not count:
                raise self._shortened()
            done += count
        return Blob(data)

    def write(self, blob: Blob) -> None:
        """The caller has checked that the blob fits."""
        data = blob.view()
        start = self.region.offset + self.offset
        if start + blob.size > os.fstat(self.region.fd).st_size:
            raise self._shortened()
        done = 0
        try:
            while done < blob.size:
                done += os.pwrite(self.region.fd, data[done:], start + done)
        except OSError as error:
            raise ForebayError(
                f"Cannot write to shared memory region {quoted(self.region.name)}: {error.strerror}. "
                f"Check the free space in {FOLDER}.",
                code=Code.INTERNAL,
            ) from None

    def _shortened(self) -> ForebayError:
        return InvalidRequest(
            f"The shared memory behind the region {quoted(self.region.name)} is shorter than when it was registered. "
            "Register it again."
        )


class RegionRegistry:
    """Each client has its own names. Every method acts for the client of the running task."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._regions: dict[_Owner, dict[str, Region]] = {}
        self._open: WeakSet[Region] = WeakSet()
        """This also has the regions that were unregistered while a request used them."""
        self._registering = asyncio.Lock()

    async def register(self, name: str, key: str, offset: int, size: int) -> None:
        self._require_enabled()
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise InvalidRequest(f"A shared memory region needs a name of 1 to {MAX_NAME_LENGTH} characters.")
        async with self._registering:
            if name in self._own():
                raise ForebayError(
                    f"The shared memory region {quoted(name)} already in manager. Unregister it first.",
                    code=Code.ALREADY_EXISTS,
                )
            self._make_room()
            region = Region(name, key, offset, size)
            self._open.add(region)
            others = (each for owner, named in self._regions.items() if owner != _owner() for each in named.values())
            is_taken = any(os.path.samestat(each.file, region.file) for each in others)
            if is_taken or await asyncio.to_thread(_server_uses, region.file, {each.fd for each in self._open}):
                raise ForebayError(
                    f"The shared memory {quoted(key)} belongs to another client or to the server. Use another key.",
                    code=Code.PERMISSION_DENIED,
                )
            self._regions.setdefault(_owner(), {})[name] = region

    def unregister(self, name: str) -> None:
        """Forget one region, or with no name all of the client's. Requests that use one still finish."""
        own = self._own()
        if name:
            own.pop(name, None)
        if not (name and own):
            self._regions.pop(_owner(), None)

    def status(self, name: str) -> list[dict[str, str | int]]:
        """Describe one region, or with no name all of the client's."""
        regions = [self.find(name)] if name else self._own().values()
        return [{"name": each.name, "key": each.key, "offset": each.offset, "byte_size": each.size} for each in regions]

    def find(self, name: str) -> Region:
        self._require_enabled()
        region = self._own().get(name)
        if not region:
            raise ForebayError(
                f"Unable to find system shared memory region: {quoted(name)}. Register it first.", code=Code.NOT_FOUND
            )
        return region

    def _own(self) -> dict[str, Region]:
        return self._regions.get(_owner(), {})

    def _require_enabled(self) -> None:
        if not self.enabled:
            raise ForebayError(
                "Client shared memory is off. Start the server with --allow-client-shm.", code=Code.UNSUPPORTED
            )

    def _make_room(self) -> None:
        """Raise if the client may have no more regions. Those of clients that left without unregistering go first."""
        if len(self._own()) < self._max_own():
            return
        for owner, named in list(self._regions.items()):
            self._regions[owner] = {name: each for name, each in named.items() if os.fstat(each.fd).st_nlink}
            if not self._regions[owner]:
                del self._regions[owner]
        if len(self._own()) >= self._max_own():
            raise ForebayError(
                f"The server has no room for another shared memory region, and {len(self._own())} are this client's. "
                "Unregister some, or put several tensors in one.",
                code=Code.UNAVAILABLE,
            )

    def _max_own(self) -> int:
        """Regions get an eighth of the file descriptors, and a client seven eighths of those that the others leave."""
        total = min(MAX_REGIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        return (total - len(self._open) + len(self._own())) * 7 // 8


def _owner() -> _Owner:
    client = CLIENT.get()
    return client.id, client.key


def _open(key: str) -> int:
    """Open a shared memory object. O_PATH lets us see what a name leads to without opening a device or a pipe."""
    named = _KEY.fullmatch(key)
    if not named:
        raise InvalidRequest(f"The key {quoted(key)} does not name shared memory. Give one such as /input0.")
    try:
        handle = os.open(f"{FOLDER}/{named[1]}", os.O_PATH | os.O_NOFOLLOW)
        try:
            file = os.fstat(handle)
            if stat.S_ISREG(file.st_mode) and file.st_nlink == 1:
                return os.open(f"/proc/self/fd/{handle}", os.O_RDWR)
            cause = "It is a link, or is not a plain file"
        finally:
            os.close(handle)
    except OSError as error:
        cause = str(error.strerror)
    raise InvalidRequest(
        f"Unable to open shared memory region: {quoted(key)}. {cause}. Create it with shm_open, in the server's "
        f"{FOLDER}, where the server's user can read and write it."
    )


def _server_uses(file: os.stat_result, region_fds: Collection[int]) -> bool:
    """Whether one of the server's processes has a file mapped or open, other than as a client's region.

    Forebay's own shared memory has no name, but libraries such as NCCL, and a repository's models, may name theirs.
    """
    mapping = f" {os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x} {file.st_ino} ".encode()
    server = psutil.Process()
    for process in server, *server.children(recursive=True):
        folder = Path(f"/proc/{process.pid}")
        with suppress(OSError):  # The process has ended.
            if mapping in (folder / "maps").read_bytes():
                return True
            for fd in (folder / "fd").iterdir():
                with suppress(OSError):  # The descriptor has been closed.
                    is_region = process is server and int(fd.name) in region_fds
                    if not is_region and os.path.samestat(fd.stat(), file):
                        return True
    return False
