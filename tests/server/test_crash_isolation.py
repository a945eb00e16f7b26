"""Which request is blamed for the engine's crashes, and when restarting stops, without an engine."""

import asyncio
from unittest.mock import Mock

import pytest

from forebay.serving.dispatcher import Dispatcher
from forebay.serving.supervision.crash_isolation import CrashRecord, RestartLimit


def record_after(exits):
    """Each letter is a crash or a kill. A capital is one that came while the request was isolated."""
    record = CrashRecord()
    for letter in exits:
        record.add(killed=letter in "kK", unfinished=[], isolated=letter.isupper())
    return record


@pytest.mark.parametrize(
    ("exits", "verdict"),
    [
        ("kk", "innocent"),
        ("kkk", "suspect"),
        ("c", "suspect"),
        ("cccckkkk", "suspect"),
        ("kkcKK", "suspect"),
        ("cC", "poison"),
        ("kkkKKK", "poison"),
    ],
)
def test_only_a_second_strike_in_isolation_fails_a_request(exits, verdict):
    record = record_after(exits)
    assert (record.is_suspect, record.is_poison) == (verdict != "innocent", verdict == "poison")


def test_two_more_tokens_in_every_choice_clear_a_suspect():
    choices = [Mock(progress=1, finish=None), Mock(progress=0, finish=None)]
    record = CrashRecord()
    record.add(killed=False, unfinished=choices, isolated=False)
    for choice in choices * 2:
        assert record.is_suspect and not record.cleared.is_set()
        choice.progress += 1
        record.note_progress(choice)
    assert not record.is_suspect and record.cleared.is_set()


@pytest.mark.parametrize("exits", ["ccccc", "k" * 15, "kckckcc"])
def test_restarting_stops_at_five_strikes(exits):
    limit = RestartLimit()
    for letter in exits:
        assert not limit.reached
        limit.add(killed=letter == "k")
    assert limit.reached and limit.exits == len(exits)


def test_each_further_crash_lengthens_the_wait_before_a_restart():
    limit = RestartLimit()
    for seconds in (0, 0.5, 1, 1.5):
        limit.add(killed=False)
        assert limit.backoff_seconds == seconds


def test_a_suspect_is_resumed_before_the_others():
    resumed = []

    async def prepare(generation):
        resumed.append(generation.label)
        generation.crash_record.cleared.set()

    engine = Mock(on_report=[], on_crash=[], on_restart=[], on_shutdown=[])
    dispatcher = Dispatcher(engine, Mock(prepare=prepare), Mock())
    for id, (label, exits) in enumerate({"innocent": "k", "suspect": "c"}.items()):
        generation = Mock(label=label, crash_record=record_after(exits), outputs=[Mock(id=id)])
        dispatcher._suspended[generation] = generation.crash_record
    asyncio.run(dispatcher._resume())
    assert resumed == ["suspect", "innocent"]
