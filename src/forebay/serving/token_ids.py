"""Checks token ids against a model's vocabulary. The engine trusts every id that it is sent."""

from collections.abc import Iterable, Sequence


def known_ids(ids: Iterable[int | None], vocab: int) -> list[int]:
    """Return the ids that are in the vocabulary. A model's own files may list others, which are ignored."""
    return [token for token in ids if token is not None and 0 <= token < vocab]


def first_unknown_id(ids: Sequence[int], vocab: int) -> int | None:
    """Return the first id that is outside the vocabulary, if any. This is quick for a long prompt that has none."""
    if not ids or 0 <= min(ids) <= max(ids) < vocab:
        return None
    return next(token for token in ids if not 0 <= token < vocab)
