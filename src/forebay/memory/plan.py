"""Dividing the memory budget at start-up: the KV pool gets what the runtime, weights and workspace leave."""

import msgspec

from forebay.errors import StartupError
from forebay.memory.machine import usable_memory
from forebay.memory.sizes import format_size, parse_size

DEFAULT_BUDGET = 4 << 30
RUNTIME = 320 << 20
"""Set aside for the two processes themselves: interpreters, libraries, the tokenizer and requests in flight."""


class Footprint(msgspec.Struct, frozen=True):
    """What a model costs on a back end, in bytes, and the tokens in one KV page."""

    weights: int
    workspace: int
    page: int
    page_tokens: int


class MemoryPlan(msgspec.Struct, frozen=True):
    budget: int
    footprint: Footprint
    pages: int
    max_model_len: int

    def __str__(self) -> str:
        costs = self.footprint
        return (
            f"{format_size(self.budget)} = weights {format_size(costs.weights)} + workspace "
            f"{format_size(costs.workspace)} + runtime {format_size(RUNTIME)} + KV "
            f"{format_size(self.pages * costs.page)} ({self.pages * costs.page_tokens:,} tokens)"
        )


def choose_budget(size: str | None) -> int:
    usable = usable_memory()
    if size is None:
        return min(DEFAULT_BUDGET, usable * 9 // 10)
    try:
        budget = parse_size(size)
    except ValueError as error:
        raise StartupError(f"--memory: {error}") from None
    if budget > usable:
        raise StartupError(f"--memory is {size}, but this machine or container has {format_size(usable)}. Lower it.")
    return budget


def plan_memory(budget: int, footprint: Footprint, context: int, requested_length: int | None) -> MemoryPlan:
    """With no length requested, serve the longest that fits, up to the model's `context`."""
    if requested_length and requested_length > context:
        raise StartupError(f"--max-model-len is {requested_length}, but the model has {context} positions. Lower it.")
    fixed = RUNTIME + footprint.weights + footprint.workspace
    pages = (budget - fixed) // footprint.page
    fitting = pages * footprint.page_tokens
    if fitting < (requested_length or 1):
        length = requested_length or context
        kv = -(-length // footprint.page_tokens) * footprint.page
        shorter = f", or set --max-model-len {fitting}" if fitting > 0 else ""
        raise StartupError(
            f"The model does not fit in {format_size(budget)}: its weights take {format_size(footprint.weights)}, "
            f"workspace and runtime {format_size(fixed - footprint.weights)}, and {length} tokens of KV "
            f"{format_size(kv)}. Set --memory {-(-(fixed + kv) // 2**20)}MiB or more{shorter}."
        )
    return MemoryPlan(budget, footprint, pages, requested_length or min(context, fitting))
