"""Who a request comes from. Clients get equal shares of the server, and by default separate prefix caches."""

import secrets
from collections.abc import Iterable
from contextvars import ContextVar
from typing import NamedTuple


class Client(NamedTuple):
    id: int
    cache_scope: bytes
    """Only requests with the same scope share cached prefixes."""


LOCAL = Client(0, b"")
"""The program that embeds the engine, or a command such as `forebay batch`."""
CLIENT: ContextVar[Client] = ContextVar("client", default=LOCAL)
"""Each protocol's guard sets it for the task that serves a request."""


def on_behalf_of(clients: Iterable[Client]) -> Client:
    """The client of work that is done for any of these. Unless all share a cache scope, it shares with none."""
    first, *others = set(clients) or [LOCAL]
    if all(other.cache_scope == first.cache_scope for other in others):
        return first
    return Client(first.id, secrets.token_bytes(32))
