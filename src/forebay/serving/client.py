"""The client that sent a request. Clients get equal shares of the server, and by default separate prefix caches."""

import secrets
from collections.abc import Iterable
from contextvars import ContextVar
from typing import NamedTuple


class Client(NamedTuple):
    id: int
    cache_scope: bytes
    """Only requests with the same scope share cached prefixes."""
    key: bytes = b""
    """The digest of the client's token, which owns what the client stores, from whichever address it calls."""


LOCAL = Client(0, b"")
"""This client is the program that uses the Python API, or a command such as `forebay batch`."""
CLIENT: ContextVar[Client] = ContextVar("client", default=LOCAL)
"""Each protocol's guard sets this for the task that serves a request."""


def on_behalf_of(clients: Iterable[Client]) -> Client:
    """Return a client for work that serves all of these. Unless they share a cache scope, it gets a new one."""
    first, *others = set(clients) or [LOCAL]
    if all(other.cache_scope == first.cache_scope for other in others):
        return first
    return Client(first.id, secrets.token_bytes(32))
