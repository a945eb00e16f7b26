"""The messages between the gateway and a replica: an HTTP request one way, and its response in parts the other."""

from typing import TYPE_CHECKING, NamedTuple

import msgspec

from forebay.api.transport.http.inside import Headers
from forebay.api.transport.http.responses import COMMENT
from forebay.serving.client import LOCAL, Client

if TYPE_CHECKING:  # Ray reads the variables below on import, so this module must not import it.
    from ray.serve.handle import DeploymentHandle

TRANSPORT = {
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # The gateway limits bodies. Ray would, to 4 MiB.
    # Without any one of these, Ray queues a stream's pieces whether or not anybody reads them.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
}
"""The environment variables that both the gateway and the replicas need."""


class RoutingHint(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tells the router where a call should go. Ray carries it as the call's session id, and hashes that.

    It cannot live beside the router, since Ray pickles that module's classes by value, which loses a struct's fields.
    """

    key: str = ""
    """Calls with the same key prefer the same replica. With none, the least busy replica gets the call."""
    full: tuple[str, ...] = ()
    """The replicas that have refused the call. Ray's counts of their requests lag, so it might choose them again."""
    index: int | None = None
    """Chooses a replica by its place among all of them, whatever its load."""

    def apply(self, handle: "DeploymentHandle") -> "DeploymentHandle":
        return handle.options(session_id=msgspec.json.encode(self).decode())


class ForwardedRequest(NamedTuple):
    method: str
    path: str
    query: bytes
    headers: Headers
    body: bytes
    nonce: str
    """The source of the request's ids and default seeds, so that every replica gives the same response."""
    created: int
    replay_entries: list[bytes]
    """The progress that replicas reported before they died."""
    client: Client = LOCAL
    """The client that the gateway's guard identified."""


class ResponsePart(NamedTuple):
    start: tuple[int, Headers] | None
    """The status and the headers, which only the first part has."""
    body: bytes
    """The next bytes of the body. Keep-alives are left out, since their timing differs between runs."""
    replay_entries: bytes
    """The replay log's entries for the tokens in `body`."""
    last: bool
    broken: bool = False
    """Whether the response was cut short by a failure."""
    replica: str = ""
    """The id of the replica that sent the first part."""
    keep_alive: bytes = COMMENT
    """In a stream's first part, the bytes with which the gateway fills silences."""
