"""`forebay plan`: the memory plan, with no weights fetched or read. It may be for a larger machine than this one."""

from forebay.backends.cpu.backend import CpuBackend
from forebay.memory.limits import MIB
from forebay.memory.machine import usable_cores, usable_memory
from forebay.memory.plan import read_budget
from forebay.models.checkpoint import open_weights
from forebay.models.hub import locate
from forebay.models.ops import tensors
from forebay.models.registry import read_model
from forebay.options import Options
from forebay.serving.soft_prompts import Settings
from forebay.serving.startup import Planner

RUNTIME, GRPC_RUNTIME, PER_WORD = 120 * MIB, 24 * MIB, 700
"""Fitted to what servers measure, in bytes: the two processes, gRPC's library, and each entry of the vocabulary."""


def record(name: str, revision: str | None, options: Options, draft: bool = False) -> CpuBackend:
    """A back end that knows its sizes, and cannot be loaded."""
    model = read_model(folder := locate(name, revision, config_only=True))
    return CpuBackend(
        model,
        open_weights(folder, tensors(model), declared=True),
        precision=options.precision,
        threads=options.threads or usable_cores(),
        sequences=options.max_num_seqs,
        most_kv_bytes=min(read_budget(options.memory), usable_memory()),
        draft=draft,
    )


def run(name: str, options: Options, grpc: bool) -> None:
    budget, model = read_budget(options.memory), record(name, options.revision, options)
    footprint = model.footprint
    if options.draft_model:
        footprint = footprint.after(record(options.draft_model, None, options, draft=True).footprint)
    runtime = RUNTIME + GRPC_RUNTIME * grpc + PER_WORD * model.shape.vocab
    store = Settings.of(options, model.shape.hidden)
    plan = Planner(budget, model.shape, options, grpc, store).plan(footprint, runtime)
    print(plan)
    if plan.max_model_len < (options.max_model_len or model.shape.context):
        print(f"The model's full context of {model.shape.context} tokens does not fit.")
    print("The runtime is an estimate here; a server measures its own.")
