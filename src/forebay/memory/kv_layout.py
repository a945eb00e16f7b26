"""The rules for which KV pages a sequence holds in each cache group. The memory plan and the engine share them."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import msgspec

MIN_WINDOW_CHUNK = 1024
"""A prompt's chunk may be as long as the window, or this many tokens, so that a narrow window does not slow prefill."""
MAX_LENGTH = 2**31


class GroupPolicy(Protocol):
    def held(self, current: int, total: int) -> range:
        """The indices that a sequence holds, if its tokens take `total` pages and page `current` is computed next."""
        ...


@dataclass(frozen=True)
class FullAttention:
    def held(self, current: int, total: int) -> range:
        return range(total)


@dataclass(frozen=True)
class SlidingWindow:
    behind: int
    """The pages before the current one that its tokens can see."""
    ahead: int
    """The pages that one chunk can write, the current one included."""

    def held(self, current: int, total: int) -> range:
        """The run has its full length from the start, so a prompt that has been admitted needs no further pages."""
        first = max(0, current - self.behind)
        return range(first, min(total, first + self.behind + self.ahead))


class KvLayout(msgspec.Struct, frozen=True, dict=True):
    page_tokens: int
    step_tokens: int
    """The most tokens in one step."""
    windows: tuple[int | None, ...] = (None,)
    """The window of each cache group."""
    state_pages: int = 0
    """The pages that hold a sequence's recurrent state, whatever its length."""
    encoder_passes: int = 0
    """An encoder-decoder has some. A sequence's length then counts its input, which has a page table of its own."""
    whole_tokens: int = 0
    """The most tokens that must be computed in one chunk, which are those of a bidirectional image."""

    @cached_property
    def policies(self) -> list[GroupPolicy]:
        return [self._sliding(window) if window else FullAttention() for window in self.windows]

    @cached_property
    def alike(self) -> dict[int, int]:
        """The first group with each policy, and how many groups have that policy. They all hold the same indices."""
        return Counter(map(self.policies.index, self.policies))

    def pages_for(self, tokens: int) -> int:
        """How many pages of one group hold that many tokens."""
        return -(-tokens // self.page_tokens)

    def peak_pages(self, length: int) -> int:
        """The most pages that a sequence of this length holds at once, in all groups and for its state."""
        return self._held_pages(0, self.pages_for(length))

    def search_pages(self, prompt: int, length: int, width: int) -> int:
        """The most pages that so many beams of this length hold at once, without those of an encoder's input.

        Beams are sure to share only their prompt's whole pages, and only in the groups that free nothing.
        """
        shared = self.windows.count(None) * (prompt // self.page_tokens)
        input_page = 1 if self.encoder_passes else 0
        return shared + width * (self.peak_pages(length) - input_page - shared)

    def decoding_pages(self, length: int) -> int:
        """The pages that a sequence holds, counted likewise, while it computes the last token of this length."""
        total = self.pages_for(length)
        return self._held_pages(total - 1, total)

    def request_bytes(self, length: int, page_bytes: int) -> dict[str, int]:
        """The most bytes that a sequence of this length holds at once, under the names that messages give them."""
        sizes = {f"KV for {length} tokens": (self.peak_pages(length) - self.state_pages) * page_bytes}
        if self.state_pages:
            sizes["a recurrent state"] = self.state_pages * page_bytes
        return sizes

    def max_length(self, pages: int) -> int:
        """The length of the longest sequence that fits in that many pages."""
        return bisect_right(range(1, MAX_LENGTH), pages, key=self.peak_pages)

    def _held_pages(self, current: int, total: int) -> int:
        pages = sum(count * len(self.policies[group].held(current, total)) for group, count in self.alike.items())
        if self.encoder_passes:  # The input's last page and the decoder's may both be partly empty.
            pages += 1
        return pages + self.state_pages

    def _sliding(self, window: int) -> SlidingWindow:
        chunk = min(self.step_tokens, max(window, MIN_WINDOW_CHUNK, self.whole_tokens))
        return SlidingWindow(behind=self.pages_for(window - 1), ahead=self.pages_for(chunk - 1) + 1)
