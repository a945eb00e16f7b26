"""Gemma 3 and 4 with images on the CPU back end: transformers' numbers, and the same bits however the work is cut."""

import base64
import copy
import io
import re
import shutil
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from benchmarks.backend import page_tables
from forebay.backends.choice import open_model
from forebay.backends.protocol import Chunk
from forebay.backends.scores import Scores
from forebay.inputs.images import Image, load_processor
from forebay.models.model import tensors
from forebay.models.registry import all_families, build_model
from forebay.runtime.errors import StartupError
from tests.models.test_against_transformers import WIDE
from tests.support.engines import open_backend
from tests.support.gemmas import BEGIN_IMAGE, END_IMAGE, GEMMAS, SOFT_TOKENS, oracle_inputs, save_gemma, save_tokenizer
from tests.support.in_process import InProcessServer
from tests.support.loras import add_lora, save_lora
from tests.support.towers import IMAGE_TOKEN, assert_same_bits_however_cut, random_view, run_tower

PICTURES = [PIL.Image.fromarray(random_view(*size)) for size in ((37, 91), (130, 50))]


class Prompt(NamedTuple):
    ids: list[int]
    spans: list[tuple[int, int]]
    views: list[np.ndarray]


@pytest.fixture(scope="module", params=GEMMAS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_gemma(folder, request.param)


def png(picture):
    file = io.BytesIO()
    picture.save(file, "png")
    return file.getvalue()


def prompt_for(folder):
    """The pictures go through Forebay's own processor. The second image lies across two of attention's spans."""
    processor = load_processor(folder)
    rng = np.random.default_rng(0)
    prompt = Prompt([], [], [])
    for picture, text in zip(PICTURES, (5, 150), strict=True):
        image = Image.from_bytes(png(picture), "image")
        layout = processor.layout(image.width, image.height)
        prompt.ids.extend(rng.integers(3, 200, text).tolist())
        prompt.spans.append((len(prompt.ids), len(prompt.ids) + layout.views[0].tokens))
        prompt.ids.extend([IMAGE_TOKEN] * layout.views[0].tokens)
        prompt.views.extend(processor.pixels(image, layout, [0]))
    prompt.ids.extend(rng.integers(3, 200, 6).tolist())
    return prompt


def logprobs(backend, prompt, embeddings, cuts=(), block_cuts=(), lora=None):
    """Returns the log probability of each of the prompt's tokens but the first.

    Chunks end at the `cuts`. One that begins with an image is suspended before each of the `block_cuts`.
    """
    ids = prompt.ids
    positions = np.flatnonzero(np.equal(ids, IMAGE_TOKEN))
    spans = prompt.spans if backend.costs.bidirectional_images else []
    scores = bytearray()
    for start, end in pairwise([0, *cuts, len(ids) - 1]):
        own = (start <= positions) & (positions < end)
        chunk = Chunk(
            ids,
            start,
            end,
            page_tables(backend, len(ids)),
            scored=range(start, end),
            embedded_positions=positions[own].tolist(),
            embeddings=embeddings[own].tobytes(),
            bidirectional=[span for span in spans if start <= span[0] < end],
            lora=lora,
        )
        suspends = block_cuts and any(start == first for first, _ in spans)
        scores += (run_in_blocks(backend, chunk, block_cuts) if suspends else backend.run([chunk])[0]).scores
    return np.array([score.logprob for score in Scores(0, scores)])


def run_in_blocks(backend, chunk, block_cuts):
    """Another sequence shares each step, and overwrites all the buffers that the chunk uses."""
    tables = [table[-3:] for table in page_tables(backend, 2 * len(chunk.tokens))]
    other = Chunk(range(3, 99), 0, 90, tables, scored=range(90))
    alone = backend.run([other])
    for first, stop in pairwise([0, *block_cuts, backend.costs.blocks]):
        output, *beside = backend.run([replace(chunk, blocks=range(first, stop)), other])
        assert beside == alone and bool(output.scores) == (stop == backend.costs.blocks)
    return output


def assert_same_bits_between_any_blocks(backend, prompt, embeddings, lora=None):
    whole = logprobs(backend, prompt, embeddings, lora=lora)
    assert backend.costs.blocks == 3
    for block_cuts in [1], [2], [1, 2]:
        found = logprobs(backend, prompt, embeddings, np.ravel(prompt.spans).tolist(), block_cuts, lora)
        assert np.array_equal(found, whole)
    return whole


def expected_logits(oracle, ids):
    """The masks are those for a static cache. `gemma4_unified`'s default ones differ from Google's, and Gemma 4's."""
    inputs = oracle_inputs(oracle, ids, PICTURES)
    types = {name: value for name, value in inputs.items() if name.endswith("token_type_ids")}
    positions = torch.arange(len(ids))[None]
    masks = oracle.create_masks_for_generate(oracle.config, torch.zeros(1, len(ids), 1), None, None, positions, **types)
    with torch.no_grad():
        return oracle(**inputs, attention_mask=masks).logits[0]


def expected_logprobs(oracle, prompt):
    return expected_logits(oracle, prompt.ids).log_softmax(-1)[range(len(prompt.ids) - 1), prompt.ids[1:]].numpy()


def test_two_images_give_transformers_scores_at_every_position(saved):
    folder, oracle = saved
    prompt = prompt_for(folder)
    with open_backend(folder, activations="float32", max_view_tokens=SOFT_TOKENS) as backend:
        found = logprobs(backend, prompt, np.vstack(run_tower(backend, prompt.views)))
        assert backend.costs.bidirectional_images != folder.name.startswith("gemma4-clamped")
    assert np.abs(found - expected_logprobs(oracle, prompt)).max() < WIDE


def test_the_same_bits_however_the_tower_and_the_prompt_are_cut(saved):
    folder, _ = saved
    prompt = prompt_for(folder)
    with open_backend(folder, threads=1, max_view_tokens=SOFT_TOKENS) as backend:
        outputs = [run_tower(backend, [view])[0] for view in prompt.views]
        whole = logprobs(backend, prompt, np.vstack(outputs))
    with open_backend(folder, threads=3, max_view_tokens=SOFT_TOKENS) as backend:
        assert_same_bits_however_cut(backend, prompt.views, outputs)
        uncut = prompt.spans if backend.costs.bidirectional_images else []
        allowed = [cut for cut in range(1, len(prompt.ids) - 1) if not any(a < cut < b for a, b in uncut)]
        for cuts in np.ravel(prompt.spans).tolist(), allowed[::7]:
            assert np.array_equal(logprobs(backend, prompt, np.vstack(outputs), cuts), whole)
        if uncut:
            assert_same_bits_between_any_blocks(backend, prompt, np.vstack(outputs))


def test_a_suspended_image_keeps_its_adapter_and_its_per_layer_embeddings(tmp_path):
    folder = tmp_path / "model"
    save_gemma(folder, "gemma4-clamped", use_bidirectional_attention="vision")
    adapter = save_lora(folder, tmp_path / "lora", target_modules=r".*language_model.*(_proj|_projection|_gate)")
    prompt = prompt_for(folder)
    with open_backend(folder, lora_rank=4, dtype="float32", max_view_tokens=SOFT_TOKENS) as backend:
        add_lora(backend, 0, folder, adapter)
        embeddings = np.vstack(run_tower(backend, prompt.views))
        adapted, plain = (assert_same_bits_between_any_blocks(backend, prompt, embeddings, id) for id in (0, None))
    assert not np.allclose(adapted, plain)


def test_a_chat_gets_transformers_greedy_answer_whatever_prefix_is_cached(saved):
    folder, oracle = saved
    save_tokenizer(folder, oracle.config.model_type)
    first, second = (
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png(each)).decode()}"}}
        for each in PICTURES
    )
    words = list(range(3, 43))

    def chat(*question, **fields):
        before, after = ({"type": "text", "text": " ".join(map(str, ids))} for ids in (words, question))
        messages = [{"role": "user", "content": [before, first, second, after]}]
        return server.chat(messages, ignore_eos=True, logprobs=True, logit_bias={IMAGE_TOKEN: -100}, **fields)

    with InProcessServer(folder, real=True, activations="float32") as server:
        cold = chat(7, 8, 9)
        chat(*words, cache_salt="other")
        warm = chat(7, 8, 9, cache_salt="other")
    images = ([BEGIN_IMAGE, *[IMAGE_TOKEN] * (end - start), END_IMAGE] for start, end in prompt_for(folder).spans)
    ids = [*words, *chain(*images), 7, 8, 9]
    assert cold.prompt_token_ids == ids
    answer = cold.choices[0].token_ids
    logits = expected_logits(oracle, ids + answer[:-1])[-8:]
    logits[:, IMAGE_TOKEN] -= 100
    assert answer == logits.argmax(-1).tolist()
    # The last page that the two questions share ends inside the second image.
    assert warm.usage.prompt_tokens_details.cached_tokens > 0 and warm.choices[0].logprobs == cold.choices[0].logprobs


def test_a_tower_loads_under_the_names_of_either_version_of_transformers(saved, tmp_path):
    folder, oracle = saved
    copied = shutil.copytree(folder, tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    published = {
        re.sub(r"vision_tower\.(?=(emb|enc|post))", "vision_tower.vision_model.", name): stored[name] for name in stored
    }
    in_memory = {name: tensor.numpy().copy() for name, tensor in oracle.state_dict().items()}
    model, source = open_model(folder, max_view_tokens=SOFT_TOKENS)
    for weights in [in_memory, published] if oracle.config.model_type == "gemma3" else [in_memory]:
        save_file(weights, copied / "model.safetensors")
        _, other = open_model(copied, max_view_tokens=SOFT_TOKENS)
        assert all(np.array_equal(other.read(each)[:], source.read(each)[:]) for each in tensors(model.tower))


def with_tower(config, max_view_tokens=280):
    added = {"max_view_tokens": max_view_tokens, "pixel_scaling": ((1, 1, 1), (0, 0, 0))}
    return all_families()[config["model_type"]].with_tower(build_model(config), config | added)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "gemma4_unified"])
def test_a_field_that_config_json_leaves_out_has_transformers_default(model_type):
    vision = {"image_size": 512} if model_type == "gemma3" else {}
    given = {"model_type": model_type, "text_config": {}, "vision_config": vision}
    assert with_tower(given) == with_tower(transformers.AutoConfig.for_model(**copy.deepcopy(given)).to_dict())


def test_a_step_holds_the_largest_image_beside_every_streams_token():
    config = {"model_type": "gemma4", "text_config": {"use_bidirectional_attention": "vision"}, "vision_config": {}}
    assert with_tower(config, 1120).min_step_tokens(sequences=8) == 1128
    assert with_tower(config | {"text_config": {}}, 1120).min_step_tokens(sequences=8) == 1
    assert not build_model(config).bidirectional_images


def test_an_image_that_is_longer_than_the_position_table_is_refused_at_startup():
    with pytest.raises(StartupError, match=r"position_embedding_size to 800.*840 positions.*--image-max-tokens"):
        with_tower({"model_type": "gemma4", "vision_config": {"position_embedding_size": 800}})
