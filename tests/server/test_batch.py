"""`forebay batch`, as a real process."""

import json
import resource
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from forebay.api.batch.lines import MAX_LINE_LENGTH
from forebay.runtime.errors import ForebayError
from tests.support.batches import line, results
from tests.support.checkpoints import MINILM, hub_folder
from tests.support.embedded import kill_for_good
from tests.support.server import (
    ENDLESS,
    EOS,
    EXACT,
    FOREBAY,
    FORGED,
    HELLO,
    PATIENCE,
    ended,
    environment,
    forebay,
    run_in_process,
    until,
)

FLAGS = "--threads", 1, *EXACT


def said(body):
    return body.get("choices") or body["output"][0]["content"]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@contextmanager
def running(*arguments):
    command = [*FOREBAY, "batch", *map(str, arguments)]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_lines(process, target, count):
    until(lambda: process.poll() is not None or (target.exists() and target.read_bytes().count(b"\n") >= count))
    assert process.poll() is None, process.stderr.read()


def last_words(process):
    errors = process.communicate(timeout=PATIENCE)[1]
    assert "Traceback" not in errors and errors.count("forebay:") == 1, errors
    return process.returncode, errors.splitlines()[-1]


def test_lines_are_answered_as_over_http_and_bad_ones_are_reported_by_number(server, tiny, source, target):
    good = [line(f"n{i}", n=3, seed=i, temperature=1, model=server.name) for i in range(12)]  # They meet 429s.
    good += [line('é"\n\u2028', "/v1/chat/completions", messages=HELLO), line("large", max_tokens=200, logprobs=20)]
    good += [line("response", "/v1/responses", prompt=None, input="Hello", max_output_tokens=4)]
    typed = {"url": "/v1/chat/completions", "messages": FORGED, "return_token_ids": True}
    good += [line("typed", **typed), line("unsplit", **typed, split_special_tokens=False)]
    bad = {
        b'{"custom_id": "cut", ': "not a JSON object",
        b"[" * 100_000: "not a JSON object",
        b'{"body": ' + b"[" * 100_000: "not a JSON object",
        line("latin").replace(b"Once", b"\xe9"): "not UTF-8",
        line(7): "custom_id",
        line("n0"): "Line 1 has the custom_id",
        line("get", method="GET"): '"GET"',
        line("route", "/tokenize"): '"/tokenize"',
        b'{"custom_id": "bare", "method": "POST", "url": "/v1/completions"}': "body is missing",
        line("stream", stream=True): "cannot stream",
        line("cold", temperature=-1): "temperature",
        line("other", model="other"): "does not exist",
        line("long", prompt="a" * MAX_LINE_LENGTH): "64 MiB",
    }
    source.write_bytes(b"\n".join([*good[:2], b"", *bad, *good[2:]]))
    flags = "--model", tiny, "--served-model-name", server.name, "--max-num-seqs", 4, "--max-queued", 2
    status, _, errors = forebay("batch", source, "-o", target, *flags, *FLAGS)

    assert status == 3 and "Traceback" not in errors and "100%" in errors and "17 succeeded and 13 failed" in errors
    found = results(target)
    assert len({each["id"] for each in found}) == len(found) == len(good) + len(bad)
    failed = {each["error"]["line"]: each for each in found if each["error"]}
    for number, cause in enumerate(bad.values(), 4):
        assert cause in (message := failed[number]["error"]["message"]) and f"Line {number}: {message}" in errors
    assert [failed[number]["response"]["status_code"] for number in (14, 15)] == [400, 404]
    by_id = {each["custom_id"]: each["response"] for each in found}
    assert [by_id[name]["body"]["prompt_token_ids"].count(EOS) for name in ("typed", "unsplit")] == [2, 3]
    for request in map(json.loads, good):
        response = by_id[request["custom_id"]]
        assert response["status_code"] == 200 and response["request_id"]
        assert said(response["body"]) == said(server.post(request["url"], **request["body"]))


def test_it_resumes_after_a_kill_a_full_disk_ctrl_c_and_a_lost_engine(own_tiny, source, target):
    tiny = own_tiny

    def start(count):
        """With an endless last line, so that it is still running when it is stopped."""
        lines = [line(f"n{i}", model=str(tiny)) for i in range(count)] + [line("last", n=8, **ENDLESS)]
        source.write_bytes(b"\n".join(lines))
        return running(source, "-o", target, *FLAGS)

    def whole_lines():
        return set(target.read_bytes().split(b"\n")[:-1])

    with start(300) as process:
        wait_for_lines(process, target, 1)
        [engine] = psutil.Process(process.pid).children()
        process.kill()
    until(lambda: ended(engine))
    kept = whole_lines()
    with target.open("ab") as file:
        file.write(min(kept)[:100])

    with start(320) as process:
        until(psutil.Process(process.pid).children)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (target.stat().st_size + 2000,) * 2)
        status, words = last_words(process)
    assert status == 1 and "disk" in words and len(results(target)) > len(kept)

    with start(330) as process:
        wait_for_lines(process, target, 330)
        with pytest.raises(ForebayError, match="Another batch"):
            run_in_process("batch", source, "-o", target)
        kill_for_good(psutil.Process(process.pid).children()[0], tiny)
        status, words = last_words(process)
    assert status == 1 and "engine" in words and "again" in words

    with start(330) as process:
        until(psutil.Process(process.pid).children)
        process.send_signal(signal.SIGINT)
        status, words = last_words(process)
    assert status == 130 and "Stopped" in words

    source.write_bytes(source.read_bytes().rpartition(b"\n")[0])
    status, _, errors = forebay("batch", source, "-o", target, *FLAGS, "--memory", "1MiB")  # No model fits in that.
    assert status == 0, errors
    assert kept <= whole_lines()
    assert sorted(each["custom_id"] for each in results(target)) == sorted(f"n{i}" for i in range(330))


def test_embeddings_and_reranking(source, target):
    folder = str(hub_folder(MINILM))
    texts = {"cat": "A cat sat.", "both": ["Tax law", "A cat sat."]}
    lines = [line(name, "/v1/embeddings", model=folder, input=text) for name, text in texts.items()]
    lines += [line("ranked", "/v1/rerank", model=folder, query="Cats", documents=texts["both"])]
    lines += [line("refused", "/rerank", model=folder, query="Cats", documents=[])]
    source.write_bytes(b"\n".join(lines))
    _, _, errors = forebay("batch", source, "-o", target, *FLAGS)
    bodies = {each["custom_id"]: each["response"]["body"] for each in results(target)}
    found = {name: [each["embedding"] for each in bodies[name]["data"]] for name in texts}
    assert found["cat"][0] == found["both"][1] != found["both"][0]
    assert [each["index"] for each in bodies["ranked"]["results"]] == [1, 0]
    assert bodies["refused"]["error"] in errors


def test_the_model_must_be_clear_and_an_adapter_is_not_one(source, target):
    for names, cause in ("x", "No line"), ("xyz", "both y and z"):
        source.write_bytes(b"\n".join(line(name, model=name) for name in names))
        with pytest.raises(ForebayError, match=cause) as refused:
            run_in_process("batch", source, "-o", target, "--lora-modules", "x=folder")
        assert "--model" in str(refused.value) and not target.exists()
