"""`forebay chat`, through pipes and on a terminal."""

import io
import json
import os
import pty
import select
import shutil
import signal
import subprocess

import pytest

from forebay.cli import terminal
from forebay.outputs.parser import BlockEvent, ContentBlock
from forebay.runtime.errors import InvalidRequest
from tests.support.server import FOREBAY, PATIENCE, environment, forebay, run_in_process


@pytest.fixture
def brief(tiny, tmp_path):
    """The tiny model, greedy, with answers of four tokens."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0, "max_new_tokens": 4}))
    return folder


def typing(keys, *arguments):
    """Run a conversation whose input is a terminal. Return its output without the prompts, and its errors."""
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", 0) as keyboard, os.fdopen(theirs, "rb", 0) as device:
        keyboard.write(keys + b"\x04")
        command = [*FOREBAY, "chat", *map(str, arguments)]
        done = subprocess.run(command, stdin=device, env=environment(), capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().replace("> ", ""), done.stderr.decode()


def answer(server, *texts):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return server.chat([{"role": "system", "content": "Be brief."}, *turns], max_tokens=4).choices[0].message.content


def test_a_conversation_remembers_turns_until_cleared(brief, server):
    output, errors = typing(b"One\n\nTwo\n/clear\nTwo \xff\n", brief, "--system", "Be brief.")
    first = answer(server, "One")
    expected = first, answer(server, "One", first, "Two"), answer(server, "Two \ufffd"), ""
    assert output == "".join(f"{line}\n" for line in expected) and "cut at the length limit" in errors


def test_a_full_context_forgets_old_turns_and_survives_a_long_line(brief):
    _, errors = typing(b"word " * 99 + b"\nHello" * 4 + b"\n", brief, "--max-model-len", 64)
    assert errors.index("maximum context length is 64") < errors.index("oldest turns are forgotten")


def test_a_question_about_a_piped_text_prints_only_the_answer(brief, server):
    status, output, _ = forebay("chat", brief, "Why?", "--system", "Be brief.", stdin=b"One\n/clear\nTwo\n")
    assert (status, output) == (0, answer(server, "One\n/clear\nTwo\n\nWhy?") + "\n")


def test_a_text_longer_than_the_context_fails_and_prints_no_answer(brief):
    status, output, errors = forebay("chat", brief, "--max-model-len", 64, stdin=b"word " * 99)
    assert (status, output) == (1, "") and "maximum context length is 64" in errors.splitlines()[-1]


def pipe_in(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", None if data is None else io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("piped", "question", "message"),
    [(b"", "Why?", "Why?"), (None, "Why?", "Why?"), ("\ufeff  é\n\nb\r\n".encode(), None, "  é\n\nb")],
)
def test_a_question_or_a_text_may_come_alone(monkeypatch, piped, question, message):
    pipe_in(monkeypatch, piped)
    assert terminal.read_message(question) == message


@pytest.mark.parametrize(
    ("piped", "arguments", "problem"),
    [
        (b"caf\xe9 au lait", ["Why?"], "Standard input is not UTF-8 text: byte 4 "),
        (b"", [os.fsdecode(b"\xff")], "The question is not UTF-8"),
        (b" \n", [], "nothing to answer"),
        (b"a" * 101, [], "Standard input is longer than"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_looked_for(monkeypatch, piped, arguments, problem):
    monkeypatch.setattr(terminal, "MAX_PIPED_BYTES", 100)
    pipe_in(monkeypatch, piped)
    with pytest.raises(InvalidRequest, match=problem):
        run_in_process("chat", "/no/such/model", *arguments)


def test_reasoning_stays_out_of_the_output(capsys):
    for index, kind in enumerate(("reasoning", "content")):
        for stage, text in (("begin", ""), ("delta", f"{kind}\x1b"), ("end", "")):
            terminal.print_part(BlockEvent(stage, ContentBlock(kind, index), text))
    assert capsys.readouterr() == ("content", "(Reasoning: reasoning)\n\n")


def test_a_model_without_a_template_is_told_how_to_get_one(own_tiny):
    path = own_tiny / "tokenizer_config.json"
    config = json.loads(path.read_text())
    del config["chat_template"]
    path.write_text(json.dumps(config))
    status, _, errors = forebay("chat", own_tiny, "Hello")
    assert status == 1 and "--chat-template FILE" in errors.splitlines()[-1]


@pytest.mark.parametrize("command", ["chat", "plan"])
def test_a_reader_that_leaves_ends_it_quietly(tiny, command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*FOREBAY, command, tiny], env=environment(), **pipes) as process:
        process.stdout.close()
        _, errors = process.communicate(b"Hello\n", PATIENCE)
    assert process.returncode == 0 and b"BrokenPipe" not in errors


def test_on_a_terminal_ctrl_c_stops_an_answer_and_ctrl_d_leaves(tiny):
    ours, theirs = pty.openpty()
    process = subprocess.Popen([*FOREBAY, "chat", tiny], env=environment(), stdin=theirs, stdout=theirs, stderr=theirs)

    def read_until(enough):
        screen = b""
        while not enough(screen):
            assert select.select([ours], [], [], PATIENCE)[0], screen
            screen += os.read(ours, 4096)
        assert b"Traceback" not in screen and b"length limit" not in screen

    try:
        read_until(lambda screen: screen.endswith(b"> "))
        for _ in range(2):
            os.write(ours, b"Hello\n")
            read_until(lambda screen: len(screen) > 200)
            process.send_signal(signal.SIGINT)
            read_until(lambda screen: screen.endswith(b"> ") and b"\n" in screen[-16:])
        os.write(ours, b"\x04")
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
