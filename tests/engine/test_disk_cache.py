"""The prefix cache on disk, with real files, under the simulated engine. Its threads' jobs run in a seeded order."""

import os
import random
import shutil
from collections import Counter, defaultdict
from concurrent.futures import FIRST_COMPLETED, Future
from functools import partial
from itertools import count, islice
from queue import Empty, SimpleQueue

import pytest
from msgspec.structs import asdict, replace

from forebay.engine.cache.disk import cache, restorer
from forebay.engine.cache.disk.store import BLOCK_BYTES, PageStore
from forebay.engine.cache.policies import guaranteed_no_evict, max_utilization
from forebay.engine.messages import AddPromptEmbeds, Cancel, LoraRef, PromptEmbedsRef, Resize
from forebay.memory.disk_buffers import READERS
from forebay.memory.kv_layout import KvLayout
from tests.engine.image_simulation import PixelServer, VisionBackend, as_seen, span, with_images
from tests.engine.simulation import FakeBackend, expected, simulate, text
from tests.engine.test_accounting import audit, mixed_groups, one_group, only_windows, random_request
from tests.support.engines import answer, generate

IDS = count()
KINDS = {
    "full attention": {},
    "windows": {"windows": (None, 9)},
    "only windows": {"windows": (9,)},
    "states": {"state_pages": 3},
    "states and windows": {"state_pages": 3, "windows": (None, 9)},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


class Disk:
    """A folder, and the stand-in for the threads of whichever engine was started last."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.rng = random.Random(0)
        self.hung = False
        self.job_seconds = 0.0001
        self.jobs = []
        self.totals = Counter()
        monkeypatch.setattr(cache, "MIN_TOKENS", 2)
        monkeypatch.setattr(cache, "ThreadPoolExecutor", lambda *_: self)
        monkeypatch.setattr(restorer, "wait", self.wait)
        monkeypatch.setattr(os, "fsync", lambda _: None)
        monkeypatch.delattr(os, "posix_fadvise", raising=False)  # It would begin the writing that fsync waits for.

    def start(self, *arguments, max_files=10_000, identity="model", **options):
        """Kill the engine, with whatever it has yet to write, and start another."""
        self.jobs = []
        store = PageStore(self.folder, max_files * BLOCK_BYTES, identity, FakeBackend.page_bytes)
        self.engine, self.backend = simulate(*arguments, store=store, **options)
        self.engine.step_time.observe(1, 0.01)

    def submit(self, work, *arguments):
        self.jobs.append((Future(), work, arguments))
        return self.jobs[-1][0]

    def run_job(self, index=0):
        future, work, arguments = self.jobs.pop(index)
        if future.set_running_or_notify_cancel():
            future.set_result(work(*arguments))

    def wait(self, futures, timeout, return_when=None):
        enough = any if return_when == FIRST_COMPLETED else all
        clock = self.backend.clock
        deadline = clock.now + timeout
        while not enough(future.done() for future in futures):
            if self.hung or self.rng.random() * self.job_seconds > deadline - clock.now:
                clock.now = deadline
                return
            clock.now = min(deadline, clock.now + self.job_seconds)
            awaited = (index for index, job in enumerate(self.jobs) if job[0] in futures)
            self.run_job(self.rng.choice(list(islice(awaited, READERS))))

    def step(self):
        updates = self.engine.step()
        self.totals.update(asdict(self.engine.scheduler.cache.tier.take_stats()))
        audit(self.engine.scheduler)
        return updates

    def finish(self, *prompts, max_tokens=2, **fields):
        """Run the prompts together, and let the writes finish. Returns each one's number of cached tokens."""
        requests = [generate(next(IDS), prompt, max_tokens=max_tokens, **fields) for prompt in prompts]
        for request in requests:
            self.engine.apply(request)
        updates = defaultdict(list)
        while not self.engine.idle or (self.jobs and not self.hung):
            while self.jobs and not self.hung:
                self.run_job()
            for update in self.step():
                updates[update.id].append(update)
        assert [answer(updates[each.id], each) for each in requests] == list(map(expected, requests))
        return [updates[each.id][-1].cached_tokens for each in requests]

    def files(self):
        return sorted(self.folder.glob("*/*.kv"))


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path / "cache", monkeypatch)


def flip_a_bit(path, rng):
    data = bytearray(path.read_bytes() or b" ")
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def damage(disk, rng):
    files = disk.files()
    if not files:
        return
    path = rng.choice(files)
    harms = [
        lambda: flip_a_bit(path, rng),
        lambda: os.truncate(path, rng.randrange(3000)),
        lambda: path.write_bytes(rng.choice(files).read_bytes()),
        path.unlink,
        lambda: shutil.rmtree(disk.folder),
    ]
    rng.choices(harms, [8, 4, 8, 4, 1])[0]()


def run(disk, seed, groups, state_pages):
    """Three engines in turn do random work, as in `test_accounting.py`, while their disk stalls and is damaged."""
    rng = random.Random(seed)
    disk.rng = rng
    windows = groups(rng)
    pages = rng.randint(6, 20) * len(windows) + rng.randint(2, 6) * state_pages
    page_tokens = rng.randint(2, 4)
    max_running = rng.randint(1, 6)
    step_tokens = max_running + rng.randint(1, 12)
    policy = rng.choice([max_utilization, max_utilization, guaranteed_no_evict])
    room = min(40, KvLayout(page_tokens, step_tokens, windows, state_pages).max_length(pages))
    stems = [rng.choices(range(2), k=room) for _ in range(2)]
    max_files = rng.choice([20, 10_000, 10_000])
    options = {"windows": windows, "state_pages": state_pages, "overlaps": seed % 2, "lookup": seed % 3 == 0}
    shutil.rmtree(disk.folder, ignore_errors=True)
    for _ in range(3):
        if groups is one_group and seed % 4 == 0:
            options["draft"] = FakeBackend(page_tokens, step_tokens, time_scale=0.1)
        disk.hung = False
        disk.job_seconds = rng.choice([0.0001, 0.003, 0.02])
        disk.start(pages, page_tokens, max_running, step_tokens, policy, max_files=max_files, **options)
        requests = []
        cancelled = set()
        updates = defaultdict(list)
        for step in range(20_000):
            while step < 25 and rng.random() < 0.25:
                request = random_request(rng, requests, stems, room, drafted=False)
                requests.append(
                    replace(request, task=replace(request.task, max_tokens=min(8, request.task.max_tokens)))
                )
                disk.engine.apply(requests[-1])
            if requests and rng.random() < 0.08:
                id = rng.choice(requests[-2:]).id
                cancelled.add(id)
                disk.engine.apply(Cancel(id))
            if rng.random() < 0.15:
                disk.engine.apply(Resize(pages + rng.choice([0, 8]) * len(windows), guaranteed_pages=pages))
            if rng.random() < 0.15:
                damage(disk, rng)
            disk.hung ^= rng.random() < (0.2 if disk.hung else 0.03)
            while disk.jobs and not disk.hung and rng.random() < 0.85:
                disk.run_job()
            for update in disk.step():
                updates[update.id].append(update)
            if disk.engine.idle and rng.random() < 0.3:
                disk.engine.release_memory()
            if disk.engine.idle and step >= 25:
                break
        assert disk.engine.idle and disk.engine.scheduler.cache.held == 0
        assert len(disk.files()) <= max_files and not disk.backend.wrong_states
        for request in requests:
            if request.id not in cancelled:
                assert answer(updates[request.id], request) == expected(request)


@pytest.mark.parametrize("state_pages", [0, 2])
@pytest.mark.parametrize("groups", [one_group, only_windows, mixed_groups])
def test_random_work_gives_the_answers_of_a_cold_engine(disk, groups, state_pages):
    for seed in range(3):
        run(disk, seed, groups, state_pages)
    assert disk.totals["restored_tokens"] > 10


@every_kind
def test_a_prompt_survives_an_eviction_and_a_kill(disk, kind):
    prompt = text(103, 0)
    disk.start(step_tokens=16, **kind)
    assert disk.finish(prompt) == [0]
    disk.engine.release_memory()
    assert disk.finish(prompt) == [100]
    disk.start(step_tokens=16, **kind)
    disk.totals.clear()
    assert disk.finish(*[prompt] * 5) == [100] * 5
    windows = kind.get("windows", (None,))
    needed_pages = sum(2 if window else 25 for window in windows) + kind.get("state_pages", 0)
    assert disk.totals["read_bytes"] == needed_pages * FakeBackend.page_bytes
    assert disk.totals["restored_tokens"] == 500


@every_kind
def test_a_system_prompt_is_found_with_a_restart_before_each_question(disk, kind):
    """A hybrid learns from the second question where the first one's prompt branches."""
    cached = []
    for question in range(3):
        disk.start(**kind)
        cached += disk.finish([*text(81, 0), question, *text(30, 1)])
    assert cached == [0, 0 if "state_pages" in kind else 80, 80]


@every_kind
def test_the_next_turn_resumes_after_the_reply(disk, kind):
    disk.start(**kind)
    prompt = text(30, 0)
    disk.finish(prompt, max_tokens=20)
    reply = expected(generate(0, prompt, max_tokens=20))["tokens"]
    disk.start(**kind)
    assert disk.finish([*prompt, *reply, *text(10, 1)]) == [48]


def test_only_the_same_model_scope_salt_and_adapter_find_a_prefix(disk):
    others = [
        {},
        {"cache_scope": b"other"},
        {"cache_salt": "other"},
        {"adapter": LoraRef(0, b"one")},
        {"adapter": LoraRef(0, b"other")},
        {"embeddings": PromptEmbedsRef(1, 1, b"rows")},
    ]
    for identity, cached in [("one", 0), ("other", 0), ("one", 20)]:
        for fields in others:
            disk.start(identity=identity)
            disk.engine.apply(AddPromptEmbeds(1, 1, bytes(4)))
            assert disk.finish(text(21, 0), **fields) == [cached]


@every_kind
def test_one_request_repairs_every_damaged_file_that_it_needs(disk, kind):
    cached = []
    for harmed in (True, False, False):
        disk.start(**kind)
        cached += disk.finish(text(41, 0))
        for path in disk.files() if harmed else ():
            flip_a_bit(path, disk.rng)
    assert cached == [0, 0, 40]


@every_kind
def test_a_deleted_folder_is_filled_again_from_the_pool(disk, kind):
    disk.start(**kind)
    disk.finish(text(41, 0))
    shutil.rmtree(disk.folder)
    assert disk.finish(text(41, 0)) == [40]
    disk.start(**kind)
    assert disk.finish(text(41, 0)) == [40]


def test_a_full_cache_keeps_a_prefix_that_is_in_use_and_the_start_of_one_that_is_too_long(disk):
    disk.start(max_files=30)
    for seed in range(1, 9):
        disk.finish(text(41, 0))  # The pool serves this one, and the disk is never read for it.
        disk.finish(text(41, seed))
    disk.start(max_files=30)
    assert disk.finish(text(41, 0), text(41, 8), text(41, 1)) == [40, 40, 0]
    disk.finish(text(200, 9))
    disk.start(max_files=30)
    assert disk.finish(text(200, 9)) == [120]


def test_streams_go_on_while_the_disk_hangs_and_the_prompt_is_then_computed(disk, monkeypatch):
    monkeypatch.setattr(restorer, "MAX_LAG_SECONDS", 0.2)
    disk.start()
    disk.finish(text(160, 0))
    disk.start()
    disk.engine.apply(generate(-1, [0], max_tokens=1000))
    disk.engine.apply(generate(-2, text(160, 0), max_tokens=1))
    disk.job_seconds = 0.004
    for _ in range(5):
        disk.step()
    disk.hung = True
    clock = disk.backend.clock
    gaps = []
    while -2 in disk.engine.scheduler.running:
        began_at = clock.now
        assert disk.step()[0].id == -1
        gaps.append(clock.now - began_at)
    assert max(gaps) < 0.06 and 0.2 < sum(gaps) < 1
    assert 0 < disk.totals["restored_tokens"] < 100
    disk.engine.apply(Cancel(-1))
    began_at = clock.now
    disk.finish(text(20, 1))
    assert clock.now - began_at < 0.1
    disk.hung = False
    clock.now += restorer.RETRY_SECONDS
    disk.finish()
    disk.engine.release_memory()
    assert disk.finish(text(160, 0)) == [156]


@every_kind
def test_an_engine_that_releases_its_pool_at_once_writes_its_pages_first(disk, kind):
    class Inbox(SimpleQueue):
        """The writer makes progress only while the engine waits. The test ends when it would wait for ever."""

        def get(self, timeout):
            while timeout and self.empty() and disk.jobs:
                disk.run_job()
            if timeout is None:
                raise EOFError
            if self.empty():
                raise Empty
            return super().get()

    prompt = text(103, 0)
    disk.start(step_tokens=16, **kind)
    inbox = Inbox()
    inbox.put([generate(next(IDS), prompt, max_tokens=1)])
    with pytest.raises(EOFError):
        disk.engine.serve(inbox, lambda _: None, release_after=0)
    disk.start(step_tokens=16, **kind)
    assert disk.finish(prompt) == [100]


def test_a_prompt_that_the_disk_lacks_starts_in_its_first_step(disk):
    disk.start()
    disk.engine.apply(generate(0, text(40, 0), max_tokens=1))
    assert [update.finish for update in disk.step()] == ["length"]


def test_a_short_sequence_leaves_the_disk_alone(disk, monkeypatch):
    monkeypatch.setattr(cache, "MIN_TOKENS", 50)
    disk.start(state_pages=2)
    disk.finish(text(40, 0))
    assert not disk.files()
    disk.finish(text(40, 0), max_tokens=20)
    assert len(disk.files()) == 14 + 2


@every_kind
@pytest.mark.parametrize("bidirectional", [False, True], ids=["causal", "bidirectional"])
def test_a_new_engine_finds_an_image_on_the_disk_and_never_mistakes_another_for_it(disk, kind, bidirectional):
    def cached_and_views(name, length):
        disk.start(new_backend=partial(VisionBackend, view_tokens=30, bidirectional=bidirectional), **kind)
        server = PixelServer(disk.engine, disk.backend)
        request = with_images(generate(0, text(length, 0), 1, branch_points=(16, 40)), [span(17, 30, name)])
        disk.engine.apply(request)
        updates = []
        while not disk.engine.idle or disk.jobs:
            while disk.jobs:
                disk.run_job()
            updates += disk.step()
            server.serve()
        assert answer(updates, request) == expected(as_seen(request))
        return updates[0].cached_tokens, len(disk.backend.views)

    assert cached_and_views("cat", 61) == (0, 1)
    assert cached_and_views("cat", 61) == (60, 0)
    assert cached_and_views("dog", 61) == (16, 1)
    cached, views = cached_and_views("cat", 48)  # Its last whole page ends inside the image.
    assert cached in ((16, 17) if bidirectional else (40, 44)) and views == 1
