"""Counts the requests that this process refuses because it is full. Many are refused before their model is known."""

from prometheus_client import Counter

from forebay.runtime.errors import Code

REFUSALS = Counter("forebay:requests_refused", "Requests refused because the server was full.", registry=None)


def count_if_refusal(code: Code) -> None:
    if code is Code.OVERLOADED:
        REFUSALS.inc()
