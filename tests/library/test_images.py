"""The images that a process's owner gives: in Python, to `forebay chat`, and in a batch file."""

import base64
import io
import json
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from PIL import Image

from forebay import LLM, InvalidRequest
from forebay.cli import terminal
from forebay.inputs.images.local import read_image
from forebay.serving.registry import open_registry
from forebay.serving.startup import Startup
from tests.support.embedded import greedy
from tests.support.in_process import EngineThread
from tests.support.server import run_in_process
from tests.support.vision import save_fake_vision

PIXELS = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
QUESTION = "What is it?"
TEXT = {"type": "text", "text": QUESTION}
FAKE_ENGINE = partial(EngineThread, script=[])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_fake_vision(tmp_path_factory.mktemp("vision"))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0, "max_new_tokens": 4}))
    Image.fromarray(PIXELS).save(folder / "a photo.png")
    return folder


@pytest.fixture(scope="module")
def vlm(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forebay.library.host.Startup", partial(Startup, new_engine=FAKE_ENGINE))
        llm = LLM(folder, memory="8GiB", threads=1)
    with llm:
        yield llm


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_every_kind_of_object_keeps_its_upright_pixels(folder):
    turned = Image.fromarray(np.rot90(PIXELS))
    turned.getexif()[0x0112] = 6
    path = folder / "a photo.png"
    for given in path, str(path), path.read_bytes(), PIXELS, PIXELS[None], Image.open(path), turned:
        assert np.array_equal(Image.open(io.BytesIO(read_image(given, "image").data)), PIXELS)
    assert read_image(Image.fromarray(PIXELS).convert("CMYK"), "image").width == 60
    for bad in PIXELS / 255, PIXELS.transpose(2, 0, 1), 3, b"text", folder, folder / "missing.png":
        with pytest.raises(InvalidRequest):
            read_image(bad, "image")


def test_every_call_takes_images(vlm, folder):
    path = folder / "a photo.png"
    expected = vlm.chat(QUESTION, greedy(3), images=[str(path)])
    assert len(expected.prompt_token_ids) > len(vlm.chat(QUESTION, greedy(1)).prompt_token_ids)
    chats = [
        user({"type": "image", "image": path}, TEXT),
        user({"type": "image", "image": PIXELS}, TEXT),
        user({"type": "image_pil", "image_pil": Image.open(path)}, TEXT),
    ]
    conversation = vlm.start_chat()
    outputs = [
        *vlm.chat(chats, greedy(3), progress=False),
        vlm.add_request(chats[1], greedy(3)).read_all(),
        conversation.send(QUESTION, greedy(3), images=PIXELS),
    ]
    assert [output.prompt_token_ids for output in outputs] == [expected.prompt_token_ids] * 5
    assert conversation.send("Why?", greedy(1)).cached_tokens > 0
    assert "<image>" in vlm.apply_chat_template(chats[0]) and chats[0][0]["content"][0]["image"] is path


def test_a_string_in_a_message_is_neither_a_path_nor_fetched_by_default(vlm, folder):
    with pytest.raises(InvalidRequest, match="The image is"):
        vlm.chat(user({"type": "image", "image": str(folder / "a photo.png")}))
    with pytest.raises(InvalidRequest, match="fetches no URLs"):
        vlm.chat(QUESTION, images="http://")
    with pytest.raises(InvalidRequest, match="images goes with one text"):
        vlm.chat(user(TEXT), images=[PIXELS])


def test_the_terminal_takes_an_image_by_flag_and_by_command(vlm, folder, monkeypatch, capsys):
    path = folder / "a photo.png"
    expected = vlm.chat(QUESTION, images=[path]).text + "\n"
    monkeypatch.setattr(terminal, "open_service", partial(terminal.open_service, new_engine=FAKE_ENGINE))
    command = "chat", folder, "--memory", "8GiB", "--threads", 1
    monkeypatch.setattr("sys.stdin", None)
    assert run_in_process(*command, QUESTION, "--image", path) == expected
    lines = ["/image missing.png", f"/image {path}", QUESTION, "/clear", f"/image '{path}'", QUESTION, None]
    monkeypatch.setattr("sys.stdin", io.StringIO())
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr(terminal, "_read_line", partial(next, iter(lines)))
    assert run_in_process(*command) == expected * 2 and "Cannot read 'missing.png'" in capsys.readouterr().err


def test_a_batch_line_may_be_longer_than_a_text_models_body(vlm, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        import_module("forebay.cli.batch"), "open_registry", partial(open_registry, new_engine=FAKE_ENGINE)
    )
    padded = (folder / "a photo.png").read_bytes() + bytes(13 << 20)
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(padded).decode()}"}}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": user(part, TEXT)}}
    (source := tmp_path / "in.jsonl").write_text(json.dumps(line))
    (folder / "model.safetensors").touch()
    run_in_process("batch", source, "-o", tmp_path / "out.jsonl", "--model", folder, "--memory", "8GiB")
    [choice] = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == vlm.chat(QUESTION, images=[PIXELS]).text
