"""Triton's errors, and their translation to and from ours."""

from enum import IntEnum

from forebay.pipelines import tensors
from forebay.pipelines.workers.child.backend_utils.text import read_text
from forebay.runtime.errors import Code


class _TritonCode(IntEnum):
    """The kinds of error, with the numbers that Triton gives them."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


_CODES = {code: Code[code.name.replace("INVALID_ARG", "INVALID_ARGUMENT")] for code in _TritonCode}
_TRITON_CODES = {ours: theirs for theirs, ours in _CODES.items()}


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = _TritonCode

    def __init__(self, message: object, code: int = _TritonCode.INTERNAL) -> None:
        self._message = read_text(message)
        self._code = _TritonCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> _TritonCode:
        return self._code


def error_info(error: TritonError) -> tensors.ErrorInfo:
    return tensors.ErrorInfo(_CODES[error.code()], error.message())


def triton_error(error: tensors.ErrorInfo) -> TritonError:
    return TritonError(error.message, _TRITON_CODES[error.code])
