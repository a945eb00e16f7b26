"""Calls to huggingface_hub, with bounded waits, the same retries in each of its versions, and one-line errors.

The library is imported only when it is needed, since a local folder should not pay for its import.
"""

import errno
import glob
import io
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)
T = TypeVar("T")
RETRY_DELAYS = (1, 2, 4, 8, 8)
"""The seconds between attempts, which are those that the library has for a file."""
MAX_RETRY_SECONDS = 20
"""A call that fails later than this is not repeated. The library's own retries take longer, so the two never add up."""
MAX_RATE_LIMIT_SECONDS = 300
"""The hub counts requests in windows of this length."""
_TRANSIENT_STATUSES = 408, 429, 500, 502, 503, 504
_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR


class _ListingLost(Exception):
    pass


class _ResponseBody(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread or next(self._chunks, b"")
        size = min(len(data), len(buffer))
        buffer[:size] = data[:size]
        self._unread = data[size:]
        return size


def cached_file(repository: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def is_cached_or_absent(repository: str, name: str, commit: str) -> bool:
    """Returns whether the cache either holds the file, or has recorded that the repository has none."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(repository, name, revision=commit) is not None


def cached_listing(repository: str, revision: str | None) -> list[str] | None:
    """Returns all of the repository's file names, if an earlier download left its listing in the cache."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=revision)]
    except CachedRepoTreeNotFoundError:
        return None


def cached_snapshot(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(snapshot_download(repository, revision=revision, local_files_only=True))
    except LocalEntryNotFoundError:
        return None


def download_file(repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    from forebay.models.hub_progress import download_bar

    with _bounded_and_quiet():
        return Path(hf_hub_download(repository, name, revision=revision, tqdm_class=download_bar()))


@contextmanager
def read_remote(repository: str, name: str, revision: str | None) -> Iterator[BinaryIO]:
    """Opens a file on the hub as a stream. Little more than is read from it is transferred."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(repository, name, revision=revision)
    headers = build_hf_headers()
    with _bounded_and_quiet(), get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        hf_raise_for_status(response)
        yield io.BufferedReader(_ResponseBody(response.iter_bytes()))


def list_files(repository: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi

    return _retried(partial(HfApi().list_repo_files, repository, revision=revision))


def download_snapshot(repository: str, commit: str, patterns: Iterable[str]) -> Path:
    """Downloads the files that match, and leaves the repository's listing in the cache."""
    from huggingface_hub import snapshot_download

    from forebay.models.hub_progress import download_bar

    def attempt() -> Path:
        folder = snapshot_download(
            repository, revision=commit, allow_patterns=list(patterns), tqdm_class=download_bar()
        )
        # Newer versions return whatever is there so far, and no error, when they cannot list the files.
        if cached_listing(repository, commit) is None:
            raise _ListingLost("it stopped answering before it had listed the files")
        return Path(folder)

    if cached_listing(repository, commit) is None:
        list_files(repository, commit)  # Unlike `snapshot_download`, this raises the cause of a failure.
    return _retried(attempt)


def download_exactly(repository: str, commit: str, names: Iterable[str]) -> Path:
    return download_snapshot(repository, commit, [glob.escape(name) for name in names])


@contextmanager
def explaining_failures(name: str, lacking: list[str]) -> Iterator[None]:
    """Turns any failure into one line. `lacking` names the files that a cached copy lacks, and may grow meanwhile."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The hub's client also passes on whatever its transport raises.
        state = f"is cached without {', '.join(lacking)}" if lacking else "is not a folder"
        raise StartupError(f"{name} {state}, and fetching it from the hub failed: {_explain(error)}") from None


def _explain(error: BaseException) -> str:
    from huggingface_hub import constants
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return f"{os.strerror(error.errno)}. Make room to write in {constants.HF_HUB_CACHE}, or set HF_HOME."
    if isinstance(error, UnicodeDecodeError):
        return f"its entry in {constants.HF_HUB_CACHE} is damaged. Delete the folder named refs in that."
    if isinstance(error, LocalEntryNotFoundError):  # Its own message is the same for every cause.
        error = error.__cause__ or error
    if isinstance(error, HfHubHTTPError) and error.response.status_code == 429:
        return (
            f"{constants.ENDPOINT} answers 429 Too Many Requests. "
            "Wait a few minutes, or set HF_TOKEN, which raises the limit."
        )
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"{cause}. Check the name and the way to {constants.ENDPOINT}, and set HF_TOKEN for a gated model."


def _retried(call: Callable[[], T]) -> T:
    """Repeats a listing after a 429, a 5xx or a timeout. huggingface_hub 2.0 gives up at the first of those."""
    deadline = time.monotonic() + MAX_RETRY_SECONDS
    for default_delay in RETRY_DELAYS:
        try:
            with _bounded_and_quiet():
                return call()
        except Exception as error:
            if not _is_transient(error) or time.monotonic() > deadline:
                raise
            requested_delay = _requested_delay(error)
        if requested_delay is not None:
            log.warning("The hub is limiting requests. Waiting %d s.", requested_delay)
        time.sleep(default_delay if requested_delay is None else requested_delay)
    with _bounded_and_quiet():
        return call()


def _is_transient(error: Exception) -> bool:
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in _TRANSIENT_STATUSES
    return isinstance(error, _ListingLost | httpx.TimeoutException | httpx.NetworkError | httpx.RemoteProtocolError)


def _requested_delay(error: Exception) -> int | None:
    """Returns the seconds to wait, if the hub named them. One more makes up for its rounding."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if not isinstance(error, HfHubHTTPError):
        return None
    headers = error.response.headers
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:
        seconds = limit.reset_in_seconds
    elif headers.get("Retry-After", "").isdecimal():
        seconds = int(headers["Retry-After"])
    else:
        return None
    return min(seconds, MAX_RATE_LIMIT_SECONDS) + 1


@contextmanager
def _bounded_and_quiet() -> Iterator[None]:
    """Puts the library's configured timeout on every request, and keeps its retries out of the log.

    Its own arguments and variables cannot do this: a listing takes no timeout and waits for ever, and each of a file's
    six retries waits a fixed minute. Lowering its verbosity would also hide its warning that it waits for a rate limit.
    Both changes are undone afterwards, since a program that embeds Forebay may use the library too.
    """
    from huggingface_hub import constants, get_session

    seconds = max(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def set_timeout(request: Any) -> None:
        request.extensions["timeout"] = dict.fromkeys(request.extensions["timeout"], seconds)

    def is_not_a_retry(record: logging.LogRecord) -> bool:
        return not re.search("thrown while requesting|^Retrying in", record.getMessage())

    hooks = get_session().event_hooks["request"]
    http_log = logging.getLogger(get_session.__module__)
    hooks.append(set_timeout)
    http_log.addFilter(is_not_a_retry)
    try:
        yield
    finally:
        hooks.remove(set_timeout)
        http_log.removeFilter(is_not_a_retry)
