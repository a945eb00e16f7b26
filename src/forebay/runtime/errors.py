"""The errors that users are meant to read. Each message names the cause and the remedy.

Every error has a `Code`, which is all that a transport needs in order to choose its status.
"""

import re
from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import Self

UNEXPECTED = "The server failed. The cause is in its log."
"""A client gets this message for any exception that is not a `ForebayError`."""


class Code(StrEnum):
    """The kind of an error. A value is the name in lower case, and is OpenAI's string where a comment says so."""

    # The request is at fault.
    INVALID_ARGUMENT = auto()
    CONTEXT_LENGTH_EXCEEDED = auto()
    """This is OpenAI's string. Agents compact their history when they get it."""
    TOO_LARGE = auto()
    """The request would not fit in this server's memory or limits even if it were alone."""
    NOT_FOUND = auto()
    MODEL_NOT_FOUND = auto()
    """This is OpenAI's string, for a language model that is not served."""
    ALREADY_EXISTS = auto()
    UNSUPPORTED = auto()
    CANCELLED = auto()

    # The client, or the way that it sent the request, is at fault.
    UNAUTHENTICATED = auto()
    PERMISSION_DENIED = auto()
    CLIENT_TIMEOUT = auto()
    """The client was too slow to send its request or to read the answer."""
    METHOD_NOT_ALLOWED = auto()
    HEADERS_TOO_LARGE = auto()
    BODY_TOO_LARGE = auto()
    UNSUPPORTED_ENCODING = auto()

    # The server is at fault.
    OVERLOADED = auto()
    UNAVAILABLE = auto()
    ENGINE_FAILURE = auto()
    INTERNAL = auto()
    UNKNOWN = auto()
    """Only a repository's Python model reports this code, which is one of Triton's."""


class Reason(Enum):
    """The exact cause of an error, for a protocol whose clients expect its own words for that cause.

    A comment names the facts that come with a reason. Every reason about a prefix also has the prefix's `id`.
    """

    TOO_MANY_SEQUENCES = auto()
    MIN_TOKENS_OVER_MAX = auto()
    INPUT_TOO_LONG = auto()  # input_tokens, prefix_tokens, limit
    NO_ROOM_FOR_MIN_TOKENS = auto()  # input_tokens, prefix_tokens, min_tokens, limit
    PREFIX_NOT_FOUND = auto()
    PREFIX_INVALID_ID = auto()
    PREFIX_OUTSIDE_STORE = auto()
    PREFIX_NOT_A_MATRIX = auto()
    PREFIX_WRONG_LENGTH = auto()  # length
    PREFIX_ODD_LENGTH = auto()
    PREFIX_WRONG_WIDTH = auto()  # width, hidden_size
    PREFIX_NOT_FINITE = auto()
    PREFIX_PEFT_FOR_ENCODER_DECODER = auto()
    PREFIX_UNUSABLE = auto()
    """Only the message tells what is wrong with the prefix."""


class ForebayError(Exception):
    """The base of every error that is reported as a message, not as a traceback.

    `field` names the part of a request that is at fault. Each subclass has its own default for `code`.
    """

    code = Code.INTERNAL

    def __init__(self, message: str, field: str | None = None, code: Code | None = None) -> None:
        super().__init__(message)
        self.field = field
        if code is not None:
            self.code = code
        self.reason: Reason | None = None
        self.facts: dict[str, object] = {}

    def because(self, reason: Reason, **facts: object) -> Self:
        """Record the exact cause, and return this error."""
        self.reason = reason
        self.facts = facts
        return self


class StartupError(ForebayError):
    """The model, an option or the machine rules out starting."""


class Unsuited(StartupError):
    """A back end cannot run here, or lacks what was asked for. Another back end may do."""


class InvalidRequest(ForebayError):
    """The request can never succeed as written."""

    code = Code.INVALID_ARGUMENT


class UnknownModel(InvalidRequest):
    """The request names a language model that the server does not have."""

    code = Code.MODEL_NOT_FOUND


class TooLarge(InvalidRequest):
    """The request would not fit in this server even if it were alone."""

    code = Code.TOO_LARGE


class Overloaded(ForebayError):
    """The queue is full. The same request may succeed later."""

    code = Code.OVERLOADED


class EngineFailure(ForebayError):
    """The engine crashed or stopped making steps."""

    code = Code.ENGINE_FAILURE


class Closed(EngineFailure):
    """An embedded model was used after it had been closed, or was closed while a request ran."""


def quoted(text: object) -> str:
    """Return a client's text in a form that is safe and short enough for a message."""
    return repr(str(text)[:200])


def respell_options(error: Exception, spellings: Mapping[str, str]) -> str:
    """Return the error's message for a user who does not set options by the flags of `forebay serve`.

    Every message names an option by its flag, and `spellings` maps flags to what this user writes instead. A key may
    include a value, as "--device cpu" does. A command in backticks is left alone, since its flags are its own.
    """
    flags = "|".join(re.escape(flag) for flag in sorted(spellings, key=len, reverse=True))
    pattern = rf"`[^`]*`|(?<!\S)(?:{flags})(?![\w-])"
    return re.sub(pattern, lambda found: spellings.get(found[0], found[0]), str(error))
