"""The real back end and step loop, in the test's own process."""

from collections import defaultdict
from functools import partial

from benchmarks import backend
from forebay.backends.scores import Scores
from forebay.engine.messages import Generate, Pixels, Submit

open_backend = partial(backend.open_backend, threads=2)


def generate(id, prompt, *task_arguments, **fields):
    """Return a `Submit` of a `Generate` task. The keywords may name fields of either."""
    task = {name: fields.pop(name) for name in Generate.__struct_fields__ if name in fields}
    return Submit(id, prompt, Generate(*task_arguments, **task), **fields)


def complete(engine, requests, steps_between=0, after_step=lambda: None):
    """Run the requests until they finish. Return each one's updates, by id."""
    updates = defaultdict(list)
    pending = list(requests)
    step = 0
    while pending or not engine.idle:
        while pending and (len(requests) - len(pending)) * steps_between <= step:
            engine.apply(pending.pop(0))
        for update in engine.step():
            updates[update.id].append(update)
        after_step()
        step += 1
    return updates


def complete_with_views(engine, requests, views, steps_between=0):
    """Like `complete`, for requests whose spans stand for these views. The engine gets pixels as soon as it asks."""

    def send_pixels():
        for asked in engine.tower.take_requests():
            engine.apply(Pixels(asked.id, [views[index].tobytes() for index in asked.spans]))

    return complete(engine, requests, steps_between, send_pixels)


def answer(updates, request=None):
    """Return all of a result that must not depend on how it was run. Reading its scores needs the `request`."""
    tops = (request.task.logprobs, request.task.prompt_logprobs) if request else (None, None)
    return {"tokens": [token for update in updates for token in update.tokens], "finish": updates[-1].finish} | {
        name: list(Scores(top, b"".join(getattr(update, name) for update in updates)))
        for name, top in zip(("scores", "prompt_scores"), tops, strict=True)
    }
