"""Finds the furthest page at which a sequence can resume, from the pages and snapshots that some cache has."""

from collections.abc import Callable

from forebay.engine.prompt_images import PromptImages
from forebay.memory.kv_layout import GroupPolicy, KvLayout

HasPage = Callable[[int, int], bool]
"""Says whether the cache has the sequence's whole page for a cache group and an index."""
HasSnapshot = Callable[[int], bool]
"""Says whether the cache has the sequence's recurrent state at the start of the page with an index."""


def furthest_page(
    layout: KvLayout, images: PromptImages, limit: int, has_page: HasPage, has_snapshot: HasSnapshot
) -> int:
    """The furthest index up to `limit` at which each group has the pages that it can see, and any state is there.

    The page does not begin inside a bidirectional image.
    """
    while True:
        index = images.cut_before(limit * layout.page_tokens) // layout.page_tokens
        for group, policy in enumerate(layout.policies):
            index = _furthest_in_group(group, policy, index, has_page)
        if index == limit and layout.state_pages:
            index = next(filter(has_snapshot, range(limit, 0, -1)), 0)
        if index == limit:
            return index
        limit = index


def _furthest_in_group(group: int, policy: GroupPolicy, limit: int, has_page: HasPage) -> int:
    while True:
        index = next((index for index in policy.held(limit, limit) if not has_page(group, index)), limit)
        if index == limit:
            return index
        limit = index
