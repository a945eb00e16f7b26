"""SmolVLM through a real server, on real photos. A ceiling on tokens keeps the views few. The benchmark has none."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.images import LANDSCAPE, MODEL, PHOTOS, TOWER_RUNS, Transformers, photo, question_about
from tests.support.server import HELLO, refusal, serving

TEXT_LAYER = "base_model.model.model.text_model.layers.0.self_attn.q_proj"
TOWER_LAYER = "base_model.model.model.vision_model.encoder.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def server():
    with serving(MODEL, "--image-max-tokens=192", "--allow-lora-loading", "--memory=2GiB") as server:
        yield server


@pytest.fixture(scope="module")
def oracle():
    return Transformers("float32")


@pytest.mark.parametrize(
    ("cut", "views", "settings"),
    [(PHOTOS["portrait"], 3, {"size": {"longest_edge": 1024}}), (LANDSCAPE, 1, {"do_image_splitting": False})],
)
def test_a_photo_gets_transformers_answer_and_a_follow_up_finds_it_cached(server, oracle, cut, views, settings):
    jpeg = photo(*cut)
    messages = question_about(jpeg)
    runs = server.metric(TOWER_RUNS)
    reply = server.chat(messages, max_tokens=8)
    [choice] = reply.choices
    assert (reply.prompt_token_ids, choice.token_ids) == oracle.answer(jpeg, 8, **settings)

    later = [{"role": "assistant", "content": choice.message.content}, {"role": "user", "content": "Why?"}]
    usage = server.chat(messages + later, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens - 32
    assert server.metric(TOWER_RUNS) == runs + views


@pytest.mark.parametrize("trained_on_images", [False, True])
def test_an_adapter_that_changes_the_tower_takes_only_text(server, tmp_path, trained_on_images):
    tensors = {}
    for layer, width, value in (TEXT_LAYER, 576, 0.01), (TOWER_LAYER, 768, 0.01 * trained_on_images):
        tensors[f"{layer}.lora_A.weight"] = np.full((2, width), 0.01, np.float32)
        tensors[f"{layer}.lora_B.weight"] = np.full((width, 2), value, np.float32)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    adapter = {"lora_name": tmp_path.name, "lora_path": str(tmp_path)}
    assert server.http.post("/v1/load_lora_adapter", json=adapter).status_code == 200

    def ask(messages):
        body = {"model": tmp_path.name, "messages": messages, "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body)

    assert ask(HELLO).status_code == 200
    response = ask(question_about(photo(*LANDSCAPE)))
    if trained_on_images:
        assert "changes the vision tower" in refusal(response)["message"]
    else:
        assert response.status_code == 200
