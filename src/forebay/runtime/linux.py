"""Two system calls that `os` lacks in conda's Python, which is built against an old C library."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434
"""The call has this number on x86-64 and on Arm. glibc has had a function for it only since 2.36."""


def memfd_create(name: str) -> int:
    return _descriptor(_LIBC.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _descriptor(_LIBC.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
