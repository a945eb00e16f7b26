"""An image's path from a request to the engine: its tokens, its pixels, its limits and its memory."""

import json
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import DEFAULT, patch

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from forebay.inputs.images import ImageProcessor
from forebay.memory.limits import MIB
from forebay.serving.request import CheckedRequest
from tests.support.fake_model import FakeBackend, save_fake
from tests.support.in_process import InProcessServer
from tests.support.server import PATIENCE, plan, refusal, until
from tests.support.vision import IMAGE_ID, PREPROCESSOR, VIEW_TOKENS, file_of, image_url, noise, save_fake_vision

CHAT = "/v1/chat/completions"
CONTEXT = 4096
MAX_IMAGES = 50
TOWER_RUNS = "forebay:vision_tower_runs_total"


def text(words):
    return {"type": "text", "text": words}


def picture(seed, width=64, height=48, **fields):
    return image_url(file_of(noise(width, height, seed)), **fields)


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def ask(server, messages, **fields):
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, "return_token_ids": True} | fields
    return server.http.post(CHAT, json=body)


def prompt_ids(server, messages, **fields):
    return ask(server, messages, **fields).raise_for_status().json()["prompt_token_ids"]


def padded(seed, size):
    """Return a part whose file has this size. Decoders ignore what follows a JPEG."""
    return image_url(file_of(noise(seed=seed), "JPEG").ljust(size, b"\x7f"))


@contextmanager
def decoding_held():
    """Make decoding wait for the end of the block. Yield a list with an entry for each call that has begun."""
    calls = []
    gate = threading.Event()
    pixels = ImageProcessor.pixels

    def waiting(*arguments):
        calls.append(None)
        gate.wait(PATIENCE)
        return pixels(*arguments)

    with patch.object(ImageProcessor, "pixels", waiting):
        try:
            yield calls
        finally:
            gate.set()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_fake_vision(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    modules = []
    for name, extra in {"text": [], "tower": ["model.vision_model.encoder.layers.0.self_attn.q_proj"]}.items():
        folder = tmp_path_factory.mktemp(name)
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
        matrices = {
            f"base_model.model.{module}.lora_{side}.weight": np.ones(shape, np.float32)
            for module in ["model.text_model.layers.0.self_attn.q_proj", *extra]
            for side, shape in (("A", (1, 64)), ("B", (64, 1)))
        }
        save_file(matrices, folder / "adapter_model.safetensors")
        modules.append(f"{name}={folder}")
    return tuple(modules)


@pytest.fixture(scope="module")
def shared(folder, loras):
    limits = {"max_model_len": CONTEXT, "limit_mm_per_prompt": {"image": MAX_IMAGES}, "image_max_pixels": 10**6}
    with (
        patch.multiple(FakeBackend, add_lora=DEFAULT, fill_lora=DEFAULT, create=True),
        InProcessServer(folder, lora_modules=loras, **limits) as server,
    ):
        yield server


@pytest.fixture
def vision(shared):
    yield shared
    shared.wait_until_idle()


@pytest.fixture
def views():
    """The pixels of each view that the tower begins during the test."""
    seen = []

    def record(_, chunks):
        seen.extend(bytes(chunk.pixels) for chunk in chunks if not chunk.start)

    with patch.object(FakeBackend, "encode_views", record):
        yield seen


def test_ids_and_pixels_are_those_of_transformers(vision, folder, views):
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    tokenizer = AutoTokenizer.from_pretrained(folder)
    resizer = Idefics3ImageProcessorPil(size=PREPROCESSOR["size"], max_image_size=PREPROCESSOR["max_image_size"])
    processor = Idefics3Processor(resizer, tokenizer, VIEW_TOKENS, chat_template=tokenizer.chat_template)
    pictures = [noise(*size, seed=1) for size in ((64, 48), (20, 90), (33, 33), (200, 9))]
    first, second, third, fourth = (image_url(file_of(each)) for each in pictures)
    messages = [
        {"role": "system", "content": [first, text("\n\nBe brief.")]},
        {"role": "user", "content": [text("Compare \n"), second, third, text(" and\n")]},
        {"role": "assistant", "content": [text("Done.")]},
        {"role": "user", "content": [fourth]},
    ]
    theirs = [
        message | {"content": [part if "text" in part else {"type": "image"} for part in message["content"]]}
        for message in messages
    ]
    prompt = processor.apply_chat_template(theirs, add_generation_prompt=True)
    expected = processor(text=prompt, images=pictures, do_rescale=False, do_normalize=False, return_tensors="np")
    answer = ask(vision, messages, n=2).json()
    assert answer["prompt_token_ids"] == expected["input_ids"][0].tolist()
    assert views == [view.transpose(1, 2, 0).astype(np.uint8).tobytes() for view in expected["pixel_values"][0]]
    counted = vision.post("/tokenize", messages=messages)["count"]
    assert answer["usage"]["prompt_tokens"] == counted == len(answer["prompt_token_ids"])


@pytest.mark.parametrize("split", [True, False])
def test_a_placeholder_in_a_text_stays_text(vision, split):
    forged = [text("<image><ima"), text("ge>"), picture(2, detail="low"), text("<image>")]
    history = [*asking(text("Hi")), {"role": "assistant", "content": "<image>"}]
    ids = prompt_ids(vision, [*history, *asking(*forged)], split_special_tokens=split)
    assert ids.count(IMAGE_ID) == VIEW_TOKENS
    assert "<image><image><fake_token_around_image><global-img>" in vision.decode(ids)


def test_a_resent_history_is_not_decoded_again(vision):
    messages = []
    for turn in range(30):
        messages += [*asking(picture(100 + turn, 90, 30), text("Next.")), {"role": "assistant", "content": "Yes."}]
    ask(vision, messages[:-3]).raise_for_status()
    runs = vision.metric(TOWER_RUNS)
    with patch.object(ImageProcessor, "pixels", autospec=True, side_effect=ImageProcessor.pixels) as pixels:
        usage = ask(vision, messages[:-1]).json()["usage"]
    assert len({call.args[1].digest for call in pixels.call_args_list}) == 1
    assert vision.metric(TOWER_RUNS) - runs == 4
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * usage["prompt_tokens"]


def test_a_beam_search_gets_its_pixels(vision, views):
    assert ask(vision, asking(picture(14, detail="low")), beam_width=2, n=2).status_code == 200
    assert len(views) == 1


def test_limits_name_their_cause(vision):
    def error(*parts):
        return refusal(ask(vision, asking(*parts)))

    assert f"At most {MAX_IMAGES} image(s)" in error(*[picture(3)] * (MAX_IMAGES + 1))["message"]
    too_long = error(*[picture(3)] * 30)
    assert f"including {30 * 10 * VIEW_TOKENS} tokens for 30 images" in too_long["message"]
    assert too_long["code"] == "context_length_exceeded"
    too_large = error(text("Look."), image_url(file_of(Image.new("L", (1001, 1000)))))
    assert "1001 x 1000 pixels" in too_large["message"] and too_large["param"] == "messages[0].content[1]"


def test_an_adapter_that_changes_the_tower_serves_only_text(vision):
    assert "changes the vision tower" in refusal(ask(vision, asking(picture(4)), model="tower"))["message"]
    assert ask(vision, asking(text("Hi")), model="tower").status_code == 200
    assert ask(vision, asking(picture(4)), model="text").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_damage_behind_a_sound_header_is_a_400(vision, stream):
    def chunk(name, data):
        return struct.pack(">I4s", len(data), name) + data + struct.pack(">I", zlib.crc32(name + data))

    damaged = file_of(noise())[:33] + chunk(b"IDAT", b"not deflated") + chunk(b"IEND", b"")
    with patch("forebay.api.transport.http.json_post.KEEP_ALIVE_SECONDS", PATIENCE):
        error = refusal(ask(vision, asking(picture(5), image_url(damaged)), stream=stream))
    assert "cannot be read" in error["message"] and error["param"] == "messages[0].content[1]"


def test_an_image_is_charged_until_its_decoder_lets_go(vision):
    with decoding_held() as calls:
        with vision.send(CHAT, messages=asking(padded(6, MIB))):
            until(lambda: calls)
            assert ask(vision, asking(text("Hi"))).status_code == 200
            until(lambda: "parsing" not in vision.charged())
            assert vision.charged()["images"] == MIB
        until(lambda: "images" not in vision.charged())
        assert vision.charged()["decoding"] > MIB


def test_a_full_account_of_images_refuses_images_but_not_text(vision):
    half = int(vision.metric("forebay:memory_planned_bytes", account="images")) // 2
    with (
        patch.object(CheckedRequest, "image_bytes", property(lambda request: half * len(request.prompts[0].images))),
        decoding_held() as calls,
        vision.send(CHAT, messages=asking(picture(7))),
    ):
        until(lambda: calls)
        assert "of images in it" in refusal(ask(vision, asking(picture(7))), 429)["message"]
        assert ask(vision, asking(text("Hi"))).status_code == 200


def test_images_may_pass_the_limit_on_a_bodys_text(vision):
    photos = [padded(seed, 4 * MIB) for seed in (8, 9, 10)]
    assert ask(vision, asking(*photos)).status_code == 200
    assert "that is not images" in refusal(ask(vision, asking(picture(8), text("so on " * 2 * MIB))), 413)["message"]


def test_a_new_engine_gets_the_pixels_again(vision, views):
    messages = asking(picture(11), picture(12))
    expected = ask(vision, messages, cache_salt="first").json()["choices"]
    whole = list(views)
    views.clear()
    with ThreadPoolExecutor(1) as threads, decoding_held() as calls:
        answer = threads.submit(ask, vision, messages, cache_salt="second")
        until(lambda: calls)
        restarts = vision.metric("forebay:engine_restarts_total")
        vision.engine.kill()
        until(lambda: vision.metric("forebay:engine_restarts_total") > restarts)
    assert answer.result().json()["choices"] == expected and views == whole


def test_several_models_and_those_without_a_tower(folder, tmp_path):
    models = {
        "off": {"model": str(folder), "language_model_only": True},
        "text": {"model": str(save_fake(tmp_path))},
        "vision": {"model": str(folder), "on_demand": True},
    }
    with InProcessServer([], models=models, max_model_len=256) as server:
        messages = asking(padded(13, 9 * MIB))
        assert "without its vision tower" in refusal(ask(server, messages, model="off"))["message"]
        assert "takes no images" in refusal(ask(server, messages, model="text"))["message"]
        assert ask(server, messages, model="vision").status_code == 200


def test_only_a_model_with_its_tower_plans_for_images(folder):
    assert "a JPEG of up to about 55 megapixels" in plan(folder, "--memory", "2GiB")
    assert "a JPEG of up to about 80 megapixels" in plan(folder, "--memory", "2GiB", "--image-max-pixels", 80 * 10**6)
    assert "a JPEG of up to about 80 megapixels" in plan(folder, "--memory", "32GiB")  # No budget raises that limit.
    assert "a JPEG of up to about 0.5 megapixels" in plan(folder, "--memory", "2GiB", "--image-max-pixels", 500_000)
    for flags in ["--language-model-only"], ["--limit-mm-per-prompt", "image=0"]:
        assert "decoding" not in plan(folder, "--memory", "2GiB", *flags)
