"""OpenTelemetry spans, as the code that serves requests sees them. Only `otlp.py` imports the SDK.

Times are on the monotonic clock. With tracing off there is no current span, and these functions do nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from forebay.runtime.errors import Code, ForebayError

Attributes = Mapping[str, str | int | float | Sequence[str] | None]
"""A value of None is left out. A string is cut to `MAX_TEXT_BYTES`, so it may come from a client."""
MAX_TEXT_BYTES = 256


class Span(ABC):
    includes_prompts: bool
    """Whether the span may hold text from a prompt. An error's message counts as such text."""

    @property
    @abstractmethod
    def recording(self) -> bool:
        """This is false if the sampler has dropped the trace, or the span has ended."""

    @abstractmethod
    def child(self, name: str, started_at: float) -> "Span": ...

    @abstractmethod
    def set(self, attributes: Attributes) -> None: ...

    @abstractmethod
    def fail(self, code: Code, message: str = "") -> None:
        """Give the span an error status. The first failure is the one that stays."""

    @abstractmethod
    def end(self, ended_at: float | None = None) -> None: ...

    @abstractmethod
    def headers(self) -> dict[str, str]:
        """Return the W3C headers that make this span the parent of another process's."""


class Tracer(ABC):
    @abstractmethod
    def request_span(self, name: str, headers: Mapping[str, str]) -> Span:
        """Start the span of an incoming request, under the `traceparent` in its headers if there is one."""

    @abstractmethod
    def close(self) -> None:
        """Export the remaining spans, if the collector takes them promptly."""


SPAN: ContextVar[Span | None] = ContextVar("span", default=None)
"""The span of the request that the current task serves."""


@contextmanager
def serving(span: Span) -> Iterator[None]:
    """Make a span the current one, and end it on leaving. An exception fails it."""
    token = SPAN.set(span)
    try:
        yield
    except Exception as error:
        span.fail(error.code if isinstance(error, ForebayError) else Code.INTERNAL)
        raise
    except BaseException:  # The client has left, which cancels the task.
        span.fail(Code.CANCELLED)
        raise
    finally:
        SPAN.reset(token)
        span.end()


def current_span() -> Span | None:
    """Return the current span if it is recording."""
    span = SPAN.get()
    return span if span and span.recording else None


def annotate(attributes: Attributes) -> None:
    span = current_span()
    if span:
        span.set(attributes)


def record_error(code: Code, message: str = "") -> None:
    """Fail the current span. Call this where an error is turned into a response."""
    span = current_span()
    if span:
        span.fail(code, message)
