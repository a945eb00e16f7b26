"""Finds the tensors that hold an encoder-decoder's three tables of tokens: each stack's embeddings, and the head.

The tables usually share their values. A checkpoint then stores them under any of four names, or under several, and
its config.json does not reliably say so. As in transformers, a table that is stored under its own name always counts.
"""

from pathlib import Path

import msgspec

from forebay.models.weights.checkpoint import HEAD, extents_of, shards
from forebay.models.weights.extents import FLOAT_TYPES, Extent, same_values
from forebay.runtime.errors import StartupError

SHARED = "shared.weight"
ENCODER = "encoder.embed_tokens.weight"
DECODER = "decoder.embed_tokens.weight"
LOGITS_BIAS = "final_logits_bias"
UNUSED_COPIES = rf"^({SHARED}|{ENCODER}|{DECODER}|{LOGITS_BIAS})$"
"""Whichever of these the model does not read is a copy, is overridden, or holds only zeros."""


class TokenTables(msgspec.Struct, frozen=True):
    """The tensor to read for each table. Tables with equal values have the same one, so that it is loaded once."""

    encoder: str = SHARED
    decoder: str = SHARED
    head: str | None = None
    """None means that no head is stored."""
    has_logits_bias: bool = False
    """Whether a bias on the logits is stored, and is not all zeros."""
    were_read: bool = False
    """A memory plan may be made before the weights are downloaded. The other fields then have their defaults."""


def read_token_tables(folder: Path) -> TokenTables:
    """The result is the default while files are missing or damaged, which `Checkpoint` reports."""
    try:
        return _find_tables(extents_of(folder / shard for shard in shards(folder)))
    except (OSError, StartupError):
        return TokenTables()


def _find_tables(stored: dict[str, Extent]) -> TokenTables:
    names = [name for name in (SHARED, ENCODER, DECODER, HEAD) if name in stored]
    first_copy = {
        name: next(other for other in names if other == name or same_values(stored[other], stored[name]))
        for name in names
    }
    shared = names[0] if names else SHARED
    bias = stored.get(LOGITS_BIAS)
    return TokenTables(
        encoder=first_copy.get(ENCODER, shared),
        decoder=first_copy.get(DECODER, shared),
        head=first_copy.get(HEAD),
        has_logits_bias=bias is not None and not _all_zeros(bias),
        were_read=True,
    )


def _all_zeros(tensor: Extent) -> bool:
    return tensor.dtype in FLOAT_TYPES and not any(chunk.any() for chunk in tensor.chunks())
