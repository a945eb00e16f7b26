"""Qwen3-VL and Qwen3.5 with pictures, on the CPU back end: their towers, M-RoPE and DeepStack."""

from dataclasses import replace
from itertools import count, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace as replace_fields
from safetensors.numpy import load_file, save_file

from benchmarks.backend import all_logits, page_tables, with_state
from forebay.backends.cpu.backend import LOGIT_ROWS
from forebay.backends.protocol import Chunk, ImageGrid, SamplingParams
from forebay.backends.rotary_positions import ImageGrids
from forebay.engine.cache.policies import max_utilization
from forebay.engine.loop import Engine
from forebay.engine.messages import Ids
from forebay.models.model import tensors
from forebay.models.registry import build_model, read_model
from forebay.models.weights.checkpoint import open_weights
from forebay.models.weights.formats import FP8, dequantize
from forebay.runtime.errors import StartupError
from tests.engine.test_beams import search
from tests.models.test_against_transformers import WIDE, error
from tests.support.engines import answer, complete_with_views, generate, open_backend
from tests.support.quantized import fp8, quantize_folder
from tests.support.qwen_vl import MAX_VIEW_TOKENS, MODELS, oracle_inputs, prompt_with_pictures, save_qwen_vl
from tests.support.towers import assert_same_bits_however_cut, run_tower

GREEDY = SamplingParams(temperature=0)
NEW = 12
TEXT = np.random.default_rng(0).integers(3, 200, 40).tolist()


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    oracle, processor = save_qwen_vl(folder, request.param)
    prompt = prompt_with_pictures(folder)
    inputs = oracle_inputs(processor, prompt)
    with open_backend(folder, activations="float32", max_view_tokens=MAX_VIEW_TOKENS) as backend:
        yield SimpleNamespace(folder=folder, oracle=oracle, inputs=inputs, prompt=prompt, backend=backend)


def logits_in_chunks(backend, prompt, lengths):
    """Returns the logits at every position, from chunks whose lengths are drawn from `lengths`."""
    ids, hidden = prompt.ids, backend.shape.hidden
    grids = ImageGrids(ImageGrid(span.start, *span.grid) for span in prompt.spans)
    places = np.concatenate([np.arange(span.start, span.end) for span in prompt.spans])
    outputs = np.vstack(run_tower(backend, prompt.views))
    cuts = np.random.default_rng(0).choice(lengths, len(ids)).cumsum()
    rows = []
    for start, end in pairwise([0, *cuts[cuts < len(ids)].tolist(), len(ids)]):
        inside = (start <= places) & (places < end)
        chunk = replace(
            grids.attach(Chunk([*ids, 0], start, end, page_tables(backend, len(ids)), scored=range(start, end))),
            embedded_positions=places[inside].tolist(),
            embeddings=outputs[inside, :hidden].tobytes(),
            deepstack=outputs[inside, hidden:].tobytes(),
        )
        backend.run([with_state(backend, chunk)])
        rows.append(backend.logits.buffer[: end - start, : backend.shape.vocab].copy())
    return np.vstack(rows)


def greedy(prompt, id=0, **fields):
    return generate(id, Ids(prompt.ids), NEW, GREEDY, logprobs=2, images=prompt.spans, **fields)


def transformers_tokens(served, **settings):
    made = served.oracle.generate(**served.inputs, max_new_tokens=NEW, eos_token_id=None, do_sample=False, **settings)
    return made[:, len(served.prompt.ids) :].tolist()


def test_logits_are_those_of_transformers_and_the_same_bits_however_cut(served):
    with torch.no_grad():
        expected = served.oracle(**served.inputs).logits[0].numpy()
    found = logits_in_chunks(served.backend, served.prompt, [LOGIT_ROWS])
    assert np.abs(found - expected).max() < WIDE
    for lengths in range(1, 2), range(1, 20):
        assert np.array_equal(logits_in_chunks(served.backend, served.prompt, lengths), found)


def test_greedy_tokens_and_beams_are_those_of_transformers(served):
    prompt = served.prompt
    beams = replace_fields(search(10, prompt.ids, NEW, 3, 3, params=GREEDY), images=prompt.spans)
    updates = complete_with_views(Engine(served.backend, 200, 8), [greedy(prompt), beams], prompt.views)
    tokens = [[token for update in updates[id] for token in update.tokens] for id in sorted(updates)]
    assert tokens == transformers_tokens(served) + transformers_tokens(served, num_beams=3, num_return_sequences=3)


@pytest.mark.parametrize("served", ["qwen3_vl", "qwen3_5"], indirect=True)
def test_positions_survive_cache_hits_drafts_and_preemption(served, monkeypatch):
    backend, prompt = served.backend, served.prompt
    request = greedy(prompt)
    engine = Engine(backend, 200, 8, lookup=True, clock=count().__next__)
    alone = answer(complete_with_views(engine, [request], prompt.views)[0], request)

    again = complete_with_views(engine, [greedy(prompt, draft=(*alone["tokens"][:6], 7, 8))], prompt.views)[0]
    assert answer(again, request) == alone
    assert any(span.start < again[-1].cached_tokens < span.end for span in prompt.spans)
    assert max(len(update.tokens) for update in again) > 1

    monkeypatch.setattr(max_utilization, "admits", lambda cache, _, __, pages: pages <= cache.available)
    pages = 2 * (-(-len(prompt.ids) // backend.page_tokens) + backend.state_pages)
    engine = Engine(backend, pages, 8, clock=count().__next__)
    updates = complete_with_views(engine, [greedy(prompt, id, cache_salt=str(id)) for id in range(2)], prompt.views)
    assert [answer(own, request) for own in updates.values()] == [alone, alone]
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("served", ["qwen3_vl"], indirect=True)
def test_text_has_the_same_bits_with_and_without_the_tower(served):
    logits_in_chunks(served.backend, served.prompt, [LOGIT_ROWS])  # No feature or position of this may stay behind.
    with open_backend(served.folder, activations="float32") as text_only:
        assert np.array_equal(all_logits(served.backend, TEXT), all_logits(text_only, TEXT))


@pytest.mark.parametrize("served", ["qwen3_vl"], indirect=True)
def test_the_tower_gives_the_same_bits_however_cut(served):
    assert_same_bits_however_cut(served.backend, served.prompt.views)


@pytest.mark.parametrize("served", ["qwen3_vl_moe"], indirect=True)
def test_experts_stored_as_published_or_as_transformers_keeps_them(served, tmp_path):
    stored = load_file(served.folder / "model.safetensors")
    (tmp_path / "config.json").write_bytes((served.folder / "config.json").read_bytes())
    for _ in range(2):
        experts = {name: tensor for name, tensor in stored.items() if ".experts." in name}
        assert {name.rpartition(".")[2] for name in experts} == {"gate_up_proj", "down_proj"}
        stored |= {name: np.ascontiguousarray(tensor.swapaxes(1, 2)) for name, tensor in experts.items()}
        save_file(stored, tmp_path / "model.safetensors")
        served.oracle.model.rope_deltas = None
        assert error(tmp_path, served.oracle, TEXT) < WIDE


@pytest.mark.parametrize("served", ["qwen3_vl_moe"], indirect=True)
def test_fp8_experts_as_published_have_transposed_codes_and_scales(served, tmp_path):
    def pack(rng, name, rows, inputs):
        parts, values = fp8((16, 32), "_scale_inv")(rng, name, rows, inputs)
        return {key: part.T for key, part in parts.items()}, values

    settings = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    plain = quantize_folder(served.folder, tmp_path, settings, {r"\.experts\.": pack})
    model = read_model(tmp_path)
    source = open_weights(tmp_path, model)
    gate, up, down = [weight for weight in tensors(model) if weight.experts][:3]
    name = "model.language_model.layers.0.mlp.experts"
    expected = *np.split(plain[f"{name}.gate_up_proj"][3], 2), plain[f"{name}.down_proj"][3]
    for weight, values in zip((gate, up, down), expected, strict=True):
        found = dequantize(source.read(weight.of_expert(3))[:], FP8)[:, : weight.shape[1]]
        np.testing.assert_allclose(found, values, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe"])
def test_fields_that_config_json_leaves_out_have_transformers_defaults(model_type):
    text = {"vocab_size": 211, "hidden_size": 960, "intermediate_size": 83}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 96}
    complete = transformers.AutoConfig.for_model(model_type, text_config=dict(text)).to_dict()
    assert build_model({"model_type": model_type, "text_config": text}) == build_model(complete)


def test_qwen2_5_vl_is_refused_with_the_nearest_that_run():
    with pytest.raises(StartupError, match=r"vision tower is not implemented.*Qwen3-VL"):
        build_model({"model_type": "qwen2_5_vl"})
