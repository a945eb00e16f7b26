"""Random graphs, limits, failures and cancellations over real workers: every request ends once, and nothing is left."""

import asyncio
import gc
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

from forebay.memory.accounts import Charge
from forebay.pipelines.request import InferRequest
from forebay.pipelines.tensors import from_array
from forebay.runtime.errors import Code, ForebayError
from tests.support.repository import DECOUPLED, Folder, repository_in_process

PORTS = {"inputs": "X:INT32:-1 B?:INT32:-1"}
COMMON = """
def value(self, request):
    asked = json.loads(request.parameters())
    if asked.get("dies") == HOME.name:
        os._exit(1)
    value = (3 * int(get(request).flat[0]) + (1 if (b := get(request, "B")) is None else int(b.flat[0]))) % 1009
    time.sleep(value % 3 / 3000)
    return value, asked.get("fails") == HOME.name

def response(self, value, fails):
    if fails:
        return pb.InferenceResponse(error=pb.TritonError("as asked"))
    return reply(Y=np.full((1,) * HOME.name.startswith("rows") + (1 if value % 4 else 40_000,), value, np.int32))

def answer(self, request):
    return self.response(*self.value(request))

def stream(self, request):
    (value, fails), sender = self.value(request), request.get_response_sender()
    for number in range(value % 4):
        sender.send(self.response(value + number, fails and number))
    sender.send(flags=FINAL)
"""
CALLER = """
def answer(self, request):
    value, fails = self.value(request)
    inputs = [pb.Tensor("X", np.int32([value]))]
    call = pb.InferenceRequest("", 0, inputs, ["Y"], "callee", parameters=request.parameters())
    return self.response(value, True) if fails else call.exec()
"""
LEAVES = {
    "plain": ("", ""),
    "twice": ("", "instance_group { count: 2 }"),
    "rows": ("", "max_batch_size: 4 dynamic_batching { preserve_ordering: true max_queue_delay_microseconds: 300 }"),
    "caller": (CALLER, ""),
    "inline": ("def execute(self, requests): self.stream(*requests)", DECOUPLED),
    "threaded": ("def execute(self, requests): threading.Thread(target=self.stream, args=requests).start()", DECOUPLED),
}
STREAMING = {"inline", "threaded"}
POOLS = ["red", "blue"]


@dataclass(eq=False)
class Made:
    """A tensor, and the streams that it comes through. The input has no model."""

    name: str
    model: str = ""
    inputs: tuple = ()
    scope: tuple = ()


class Oracle:
    """It draws ensembles, and works out their answers without Forebay."""

    def __init__(self, folder):
        self.folder, self.outputs = folder, {}

    def streams(self, model):
        return model in STREAMING or bool(model in self.outputs and self.outputs[model].scope)

    def draw(self, name, members, chance):
        def step(model, inputs):
            scope = max((tensor.scope for tensor in inputs), key=len)
            if any(tensor.scope != scope[: len(tensor.scope)] for tensor in inputs) or len(scope) > 2:
                raise LookupError
            made.append(tensor := Made(f"t{len(made)}", model, tuple(inputs)))
            tensor.scope = scope + (tensor,) * self.streams(model)

        while True:
            with suppress(LookupError):
                made = [Made("X")]
                for model in chance.choices(members, k=chance.randint(1, 4)):
                    step(model, chance.choices(made, k=1 if model in self.outputs else chance.randint(1, 2)))
                while len(loose := [t for t in made if not any(t in other.inputs for other in made)]) > 1:
                    step("plain", loose[:2])
                break
        made[-1].name, self.outputs[name] = "Y", made[-1]
        maps = (" ".join(f"{own}={tensor.name}" for own, tensor in zip("XB", t.inputs, strict=False)) for t in made[1:])
        self.folder.ensemble(
            name, *(f"{t.model} {takes} > Y={t.name}" for t, takes in zip(made[1:], maps, strict=True))
        )

    def answers(self, model, x, b=1):
        def value(tensor, known):
            return known[tensor.name] if tensor.name in known else run(tensor, known)[0]

        def run(tensor, known):
            return self.answers(tensor.model, *(value(each, known) for each in tensor.inputs))

        own = (3 * x + b) % 1009
        if model == "caller":
            return self.answers("callee", own)
        if model in LEAVES:
            return list(range(own, own + own % 4)) if model in STREAMING else [own]
        worlds = [{"X": x}]
        for stream in (output := self.outputs[model]).scope:
            worlds = [known | {stream.name: each} for known in worlds for each in run(stream, known)]
        return [value(output, known) for known in worlds]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("repository"))
    for name, (body, config) in LEAVES.items():
        folder.python(name, COMMON + body, config, **PORTS)
    with repository_in_process(folder) as (runner, repository):
        yield runner, repository, folder


def change_something(repository, chance):
    model = chance.choice(list(repository))
    values = {
        "max_queue_size": [3, 10],
        "queue_timeout_microseconds": [5000, 50_000],
        "resources": [{pool: chance.randint(1, 3) for pool in chance.sample(POOLS, chance.randint(1, 2))}] * 3,
        "max_requests_in_flight": [1, 2, 30],
        "max_intermediate_bytes": [1, 200_000, 10**6],
        "max_inflight_requests": [1, 2],
    }
    repository.change_limits(model, {(name := chance.choice(model.LIMITS)): chance.choice([None, *values[name]])})
    repository.resources.resize(chance.choice(POOLS), chance.choice([None, 1, 1, 3]))


async def client(repository, oracle, chance, may_die, outcomes):
    name, x, ends, seen = chance.choice([*oracle.outputs, "top", "top", "caller"]), chance.randrange(1000), [], []
    fault = chance.choice(["fails"] * 9 + ["dies"] * may_die + [None] * 60)
    parameters = {"priority": chance.randrange(3)} | ({fault: chance.choice(list(LEAVES))} if fault else {})
    await asyncio.sleep(chance.random() / 10)
    model = repository.find(name)
    charge = Charge(model.input_account).grow(1000)
    request = InferRequest({"X": from_array(np.int32([x]))}, parameters=parameters)
    request.on_finish += [ends.append, lambda _: charge.release()]
    try:
        model.submit(request)
    except ForebayError as refusal:
        charge.release()
        assert refusal.code is Code.UNAVAILABLE
        return None
    with request, suppress(TimeoutError):
        async with asyncio.timeout(chance.random() / 20 if chance.random() < 0.25 else None):
            while not (response := await request.next_response()).error:
                seen += [int(tensor.array().flat[0]) for tensor in response.outputs.values()]
                if response.final:
                    assert seen == oracle.answers(name, x)
                    outcomes["answered"] += 1
                    break
                del response
                await asyncio.sleep(chance.random() / 1000)
            else:
                causes = ["as asked"] * (fault == "fails") + ["worker ended"] * may_die + ["timeout expired"]
                assert any(cause in response.error.message for cause in causes), response.error
    return lambda: len(ends)


def idle(repository, files):
    memory, resources = repository.memory, repository.resources
    held = [memory.inputs.used, memory.tensors.used, *resources.used.values(), *resources.lent.values()]
    held += [model.in_flight + len(model.queue) for model in repository]
    held += [entry.retiring for entry in repository.entries.values()]
    return not any(held) and psutil.Process().num_fds() <= files


async def round_of(repository, folder, seed):
    chance, oracle, outcomes = random.Random(seed), Oracle(folder), Counter()
    oracle.draw("callee", ["plain", "twice", "rows"], chance)
    oracle.draw("low", [*LEAVES, "callee", *sorted(STREAMING)], chance)
    oracle.draw("top", [*LEAVES, "callee", *["low"] * 6], chance)
    for name in oracle.outputs:
        await repository.load(name)
    files = psutil.Process().num_fds()
    for _ in range(chance.randrange(30)):
        change_something(repository, chance)
    chances = [random.Random(chance.random()) for _ in range(40)]
    clients = asyncio.gather(*(client(repository, oracle, own, seed % 10 == 9, outcomes) for own in chances))
    async with asyncio.timeout(60):
        for _ in range(chance.randrange(10)):
            await asyncio.sleep(0.01)
            change_something(repository, chance)
        (folder.root / "low/changed").write_text(str(seed))
        await repository.load("low")
        counts = list(filter(None, await clients))
        while not (all(count() for count in counts) and await repository.ready() and idle(repository, files)):
            await asyncio.sleep(0.005)
    assert {count() for count in counts} == {1}
    assert not any(model.input_account.used or model.tensor_account.used for model in repository)
    for model in repository:
        repository.change_limits(model, dict.fromkeys(model.LIMITS))
    for name in reversed(oracle.outputs):
        await repository.unload(name)
    return outcomes["answered"]


@pytest.mark.parametrize("seeds", [range(start, start + 10) for start in (0, 10)], ids=str)
def test_every_request_ends_once_and_every_account_returns_to_zero(world, seeds):
    runner, repository, folder = world
    gc.disable()  # Memory must come back without a collection.
    try:
        assert sum(runner.run(round_of(repository, folder, seed)) for seed in seeds) > 100
    finally:
        gc.enable()
