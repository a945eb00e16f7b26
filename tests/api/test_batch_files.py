"""How a batch reads its input and resumes its output, with stand-in answers."""

import json
import random
import tracemalloc

import pytest

from forebay.api.batch.lines import MAX_LINE_LENGTH, BatchLine, parse
from forebay.runtime.errors import StartupError
from tests.support.batches import fill, line, results


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


def test_a_file_as_windows_saves_it_is_the_same_batch(source, target):
    source.write_bytes(b"\n".join(lines := [line("a"), line("é")]) + b"\n")
    assert fill(source, target) == ["a", "é"]
    clean = target.read_bytes()
    target.unlink()
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n \r\n".join(lines))
    assert fill(source, target) == ["a", "é"] and target.read_bytes() == clean
    for encoding in "utf-16", "utf-16-le", "utf-16-be":
        target.unlink()
        source.write_text("".join(f"{each.decode()}\n" for each in lines), encoding, newline="\r\n")
        assert fill(source, target) == ["a", "é"] and target.read_bytes() == clean
    source.write_bytes(source.read_bytes()[:-1])
    with pytest.raises(StartupError, match=r"UTF-16.*cut off or mixed. Save it as UTF-8"):
        fill(source, target)


def test_any_cut_edit_or_failure_leaves_each_line_once_and_repeats_no_finished_work(source, target):
    chance, prompts, done = random.Random(0), dict.fromkeys(["a", 'b"\\', "c", "\x01" * 1024, "é"], ""), set()
    for _ in range(150):
        edited = chance.choice(list(prompts))
        prompts[edited] = str(chance.random()) * chance.choice([1, 1000])
        source.write_bytes(b"\n".join([b"bad", *(line(name, prompt=text) for name, text in prompts.items())]))
        ran = fill(source, target, status=lambda: chance.choice([200, 200, 200, 500]))
        assert set(ran) == prompts.keys() - done | {edited}
        found = results(target)
        assert len(found) == len(prompts) + 1
        assert {each["custom_id"]: each["response"]["body"]["prompt"] for each in found if not each["error"]} == prompts

        whole = target.read_bytes().splitlines(keepends=True)
        torn = whole[count := chance.randrange(len(whole))]
        target.write_bytes(b"".join(whole[:count]) + torn[: chance.choice([chance.randrange(40), -1, len(torn) // 2])])
        done = {each["custom_id"] for each in found[:count] if (each["response"] or {}).get("status_code") == 200}
    assert sorted(target.parent.iterdir()) == [source, target]


def test_an_output_that_holds_something_else_is_left_alone(source, target):
    source.write_bytes(line("a") + b"\n" + line("b"))
    fill(source, target)
    ours = target.read_bytes()
    source.write_bytes(line("a"))
    for content, cause in [
        (ours, "result for 'b'"),
        (b"My notes", "not a result"),
        (line("a") + b"\n", "not a result"),
    ]:
        target.write_bytes(content)
        with pytest.raises(StartupError, match=cause):
            fill(source, target)
        assert target.read_bytes() == content
    (link := target.with_name("link")).hardlink_to(source)
    for path, cause in {link: "is the input", target.parent: "regular file", link / "x": "Cannot write"}.items():
        with pytest.raises(StartupError, match=cause):
            fill(source, path)


def test_memory_follows_neither_the_count_of_lines_nor_an_over_long_one(source, target):
    def peak():
        tracemalloc.start()
        try:
            fill(source, target), fill(source, target)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    source.write_bytes(line("a"))
    fill(source, target.with_name("first.jsonl"))  # The first run imports modules, which would count.
    source.write_bytes(b"\n".join(line(f"{i:1000}", stream=True) for i in range(2000)))
    assert peak() < 1 << 20
    with source.open("wb") as file:
        file.write(b'{"a"')  # A file that begins with zeros is taken for UTF-32.
        file.truncate(4 * MAX_LINE_LENGTH)
    assert peak() < 3 * MAX_LINE_LENGTH and results(target)[0]["error"]["code"] == "line_too_long"


def test_a_line_is_held_once_and_bad_utf8_is_found_anywhere_in_it():
    text = "é" * (4 << 20)
    data = f'{{"custom_id": "a", "method": "POST", "url": "/score", "body": {{"prompt": "{text}"}}}}'.encode()
    tracemalloc.start()
    try:
        request = parse(BatchLine(1, 0, len(data), data, True))
        assert tracemalloc.get_traced_memory()[1] < len(data)
    finally:
        tracemalloc.stop()
    assert json.loads(bytes(request.body)) == {"prompt": text}
    last = data.rindex("é".encode())
    broken = data[:last] + b"\xff" + data[last + 1 :]
    assert f"(byte {last})" in parse(BatchLine(1, 0, len(broken), broken, True)).message
