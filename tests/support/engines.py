"""The real back end and step loop, in the test's own process."""

from collections import defaultdict
from contextlib import closing, contextmanager

import numpy as np

from forebay.backends.cpu.backend import CpuBackend
from forebay.backends.protocol import Chunk
from forebay.backends.scores import Scores
from forebay.models.checkpoint import open_weights
from forebay.models.ops import tensors
from forebay.models.registry import read_model
from forebay.options import Precision


@contextmanager
def open_backend(folder, threads=2, **precision):
    model = read_model(folder)
    checkpoint = open_weights(folder, tensors(model))
    backend = CpuBackend(
        model, checkpoint, precision=Precision(**precision), threads=threads, sequences=64, most_kv_bytes=1 << 30
    )
    backend.load()
    with closing(backend):
        yield backend


def all_logits(backend, ids, vocab):
    """The logits at every position, taken from the buffer that scoring leaves them in."""
    tokens, rows = [*ids, 0], []
    for start in range(0, len(ids), 40):
        end = min(len(ids), start + 40)
        backend.run([Chunk(tokens, start, end, range(len(ids)), scored=range(start, end))])
        rows.append(backend._picker._logits[: end - start, :vocab].copy())
    return np.vstack(rows)


def complete(engine, requests, steps_between=0, after_step=lambda: None):
    """Runs the requests to their ends. Returns each one's updates, by id."""
    updates, pending, step = defaultdict(list), list(requests), 0
    while pending or not engine.scheduler.idle:
        while pending and (len(requests) - len(pending)) * steps_between <= step:
            engine.apply(pending.pop(0))
        for update in engine.step():
            updates[update.id].append(update)
        after_step()
        step += 1
    return updates


def answer(updates, request=None):
    """Everything about a request's result that must not depend on how it was run. Its scores need the `request`."""
    tops = (request.logprobs, request.prompt_logprobs) if request else (None, None)
    return {"tokens": [token for update in updates for token in update.tokens], "finish": updates[-1].finish} | {
        name: list(Scores(top, b"".join(getattr(update, name) for update in updates)))
        for name, top in zip(("scores", "prompt_scores"), tops, strict=True)
    }
