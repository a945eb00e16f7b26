"""Random sequences over real workers, with cancellations, crashes and reloads.

Every answer is that of the whole sequence so far, an undisturbed sequence never fails, and nothing is left. No sequence
ever times out here, so a deadlock between a backlog and an ensemble's admission would stop the test.
"""

import asyncio
import gc
import random
from itertools import accumulate

import numpy as np
import pytest

from forebay.pipelines.request import InferRequest
from forebay.pipelines.tensors import from_array
from forebay.runtime.errors import ForebayError
from tests.support.repository import DECOUPLED, Folder, repository_in_process
from tests.support.sequences import COUNTS_DOWN, STATE, SUM_BY_ROW, SUM_IN_STATE, controls, sequence_batching

ONE = {"inputs": "X:INT32:1", "outputs": "Y:INT32:1"}
JITTER = "def answer(self, request): time.sleep(get(request).item() % 3 / 1000); return reply(Y=get(request))"
TWICE = """
def execute(self, requests):
    for request in requests:
        for flags in (0, FINAL):
            request.get_response_sender().send(reply(Y=get(request)), flags)
"""
SUMS = {"rows": 1, "state": 1, "one": 1, "forward": 2, "backward": 2, "nested": 1, "streams": 1}
"""How many times each model takes the running sum."""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("repository"))
    two = "instance_group { count: 2 }"
    oldest = "oldest { max_candidate_sequences: 3 preserve_ordering: true max_queue_delay_microseconds: 200 }"
    folder.python("rows", SUM_BY_ROW, sequence_batching(controls()) + two, **ONE)
    folder.python("state", SUM_IN_STATE, sequence_batching(oldest, STATE), **ONE)
    folder.python("jitter", JITTER, f"max_batch_size: 1 {two}", **ONE)
    folder.python("twice", TWICE, f"max_batch_size: 1 {DECOUPLED}", **ONE)
    iterative = sequence_batching("iterative_sequence: true", controls())
    folder.python("iterative", COUNTS_DOWN, iterative + DECOUPLED, **ONE)
    for name, members in {
        "one": "jitter rows",
        "forward": "rows jitter state",
        "backward": "jitter state rows",
        "nested": "jitter one",
        "streams": "state twice",
    }.items():
        names = ["X", *members.split()[1:], "Y"]
        steps = (f"{member} X={names[at]} > Y={names[at + 1]}" for at, member in enumerate(members.split()))
        folder.ensemble(name, *steps, config="max_batch_size: 1", **ONE)
    with repository_in_process(folder) as (runner, repository):
        yield runner, repository, folder


async def last_answer(request, cancel_after):
    """None stands for a failure."""
    with request:
        try:
            async with asyncio.timeout(cancel_after):
                answer = None
                while True:
                    response = await request.next_response()
                    answer = next((tensor.array().item() for tensor in response.outputs.values()), answer)
                    if response.final:
                        return None if response.error else answer
        except TimeoutError:
            return None


async def client(repository, id, chance, crashes):
    """Send two sequences under one id, without waiting for answers. Return how many answers were checked."""
    name = chance.choice(list(SUMS))
    disturbed = chance.random() < 0.3
    pending = []
    for _ in range(2):
        values = expected = [chance.randrange(100) for _ in range(chance.randint(1, 5))]
        for _ in range(SUMS[name]):
            expected = list(accumulate(expected))
        for turn, value in enumerate(values):
            parameters = {"sequence_id": id, "sequence_start": not turn, "sequence_end": turn == len(values) - 1}
            parameters |= {"priority": chance.randrange(4)} | ({"dies": True} if crashes and id == 1 == turn else {})
            request = InferRequest({"X": from_array(np.int32([[value]]))}, parameters=parameters)
            cancel_after = chance.random() / 100 if disturbed and chance.random() < 0.3 else None
            try:
                repository.find(name).submit(request)
                pending.append((asyncio.create_task(last_answer(request, cancel_after)), expected[turn]))
            except ForebayError:
                assert disturbed or crashes
            if chance.random() < 0.4:
                await asyncio.sleep(chance.random() / 100)
    for answer, expected in pending:
        assert await answer in ((expected, None) if disturbed or crashes else (expected,)), (name, id)
    return sum(answer.result() is not None for answer, _ in pending)


def idle(repository):
    held = [repository.memory.inputs.used, repository.memory.tensors.used]
    held += [entry.retiring for entry in repository.entries.values()]
    for model in repository:
        held += [model.current_load().get(name) for name in ("queued", "in_flight", "sequences", "backlog")]
    return not any(held)


async def round_of(repository, folder, seed):
    chance = random.Random(seed)
    for name in list(SUMS)[2:]:
        repository.change_limits(repository.find(name), {"max_requests_in_flight": chance.choice([None, 1, 2, 20])})
    clients = [client(repository, id, random.Random(chance.random()), seed % 10 == 9) for id in range(1, 25)]
    async with asyncio.timeout(60):
        counts = asyncio.gather(*clients)
        if seed % 5 == 3:
            reloaded = chance.choice(["state", "forward", "one"])
            (folder.root / reloaded / "changed").write_text(str(seed))
            await repository.load(reloaded)
        answered = sum(await counts)
        while not idle(repository):
            await asyncio.sleep(0.005)
    return answered


def test_every_answer_is_of_its_whole_sequence_and_nothing_is_left(world):
    runner, repository, folder = world
    gc.disable()  # Memory must come back without a collection.
    try:
        assert sum(runner.run(round_of(repository, folder, seed)) for seed in range(10)) > 500
    finally:
        gc.enable()


def test_an_iterative_sequence_waits_for_its_reader_and_holds_up_no_other(world):
    runner, repository, _ = world

    async def scenario():
        stalled, other = (InferRequest({"X": from_array(np.int32([[count]]))}) for count in (10**6, 200))
        for request in (stalled, other):
            repository.find("iterative").submit(request)
        assert await last_answer(other, None) == 0
        assert stalled.unread_count == stalled.window
        stalled.cancel()
        while not idle(repository):
            await asyncio.sleep(0.005)

    runner.run(asyncio.wait_for(scenario(), 60))
