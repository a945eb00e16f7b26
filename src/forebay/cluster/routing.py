"""Routes a request to the replica that its prefix hashes to on Ray's ring, unless that replica is overloaded."""

import hashlib
import re
from contextlib import suppress

import msgspec
from msgspec.structs import astuple
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import PendingRequest, RunningReplica

from forebay.api.anthropic.blocks import BILLING_HEADER
from forebay.cluster.messages import RoutingHint

PREFIX_BYTES = 1024
"""The key covers about 250 tokens. Sharing fewer saves too little to be worth an uneven load."""
SLACK = 4
"""A replica is overloaded with this many requests more than twice the least busy one's, or alone has a queue."""
POOLING_PATHS = "/v1/embeddings", "/classify", "/api/embed", "/api/embeddings"
_BILLING_HEADER = re.compile(BILLING_HEADER.pattern.encode())
"""The model never sees this line, so it is no part of a key."""
_NONE = msgspec.Raw()


class _Prefix(msgspec.Struct):
    """The fields that a cached page depends on, in their order in a prompt."""

    model: msgspec.Raw = _NONE
    cache_salt: msgspec.Raw = _NONE
    prefix_id: msgspec.Raw = _NONE
    system: msgspec.Raw = _NONE
    instructions: msgspec.Raw = _NONE
    messages: msgspec.Raw = _NONE
    input: msgspec.Raw = _NONE
    images: msgspec.Raw = _NONE
    prompt: msgspec.Raw = _NONE
    text_input: msgspec.Raw = _NONE


def prefix_key(path: str, body: bytes, cache_scope: bytes = b"") -> str:
    """Returns a key that requests which begin alike share, as do all turns of a chat. It is empty with no prompt."""
    with suppress(msgspec.DecodeError, RecursionError):
        fields = astuple(msgspec.json.decode(body, type=_Prefix))
        model, salt, prefix, system, *texts = (memoryview(raw) for raw in fields)
        text = _BILLING_HEADER.sub(b"", system[: 2 * PREFIX_BYTES]) + b"".join(each[:PREFIX_BYTES] for each in texts)
        if text and path not in POOLING_PATHS:
            opening, reply, _ = text[:PREFIX_BYTES].partition(b'"assistant"')
            if reply or len(text) < PREFIX_BYTES:
                opening = opening.rpartition(b"}")[0] or opening
            return hashlib.sha256(b"\0".join([cache_scope, model, salt, prefix, opening])).hexdigest()
    return ""


class PrefixRouter(ConsistentHashRouter):
    def initialize_state(self, running: int) -> None:
        """`running` is the number of sequences that a replica runs at once."""
        self._running = running

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns groups of replicas in order of preference. Within a group, Ray takes the least busy one with room."""
        ranks = await super().choose_replicas(candidate_replicas, pending_request)
        if not (ranks and pending_request and pending_request.metadata.session_id):
            return [candidate_replicas]
        hint = msgspec.json.decode(pending_request.metadata.session_id, type=RoutingHint)
        if hint.index is not None:
            in_order = sorted(candidate_replicas, key=lambda each: each.replica_id.unique_id)
            return [[in_order[hint.index % len(in_order)]]]
        if hint.key:
            loads = {each: self.replica_queue_len_cache.get(each.replica_id) or 0 for each in candidate_replicas}
            load = loads.get(ranks[0][0], 0)
            min_load = min(loads.values())
            if load < 2 * min_load + SLACK and not min_load < self._running <= load:
                return [ranks[0], candidate_replicas]
        untried = [each for each in candidate_replicas if each.replica_id.unique_id not in hint.full]
        return [untried or candidate_replicas]
