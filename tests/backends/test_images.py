"""Every family with a vision tower, through the engine: transformers' numbers on both back ends, and the same bits."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from forebay.backends.protocol import SamplingParams
from forebay.backends.torch import sizes
from forebay.backends.torch.devices import Device
from forebay.engine.loop import Engine
from forebay.engine.messages import Ids, ImageSpan
from tests.models import test_gemma_images as gemma
from tests.support import qwen_vl
from tests.support.devices import DEVICES, DTYPES, GPU, ON_GPU, Metered, loader_for, open_torch, triton_device
from tests.support.engines import answer, complete_with_views, generate, open_backend
from tests.support.gemmas import GEMMAS, save_gemma
from tests.support.ranks import open_ranks
from tests.support.towers import IMAGE_TOKEN, assert_same_bits_however_cut, random_view, run_tower, save_idefics

FAMILIES = ["idefics3", "qwen3_vl", "qwen3_5", *GEMMAS]
VARIED = ["qwen3_vl", "gemma4-standardized"]
"""Between them these have M-RoPE, DeepStack, attention in both directions, and both ways of merging patches."""
VIEW_TOKENS = 80
PARAMS = SamplingParams(temperature=0, logit_bias={IMAGE_TOKEN: 30}, repetition_penalty=1000)
"""The placeholder would be the first token of every answer, if the penalty did not count those in the prompt."""


class Saved(NamedTuple):
    """A checkpoint in float16, and a prompt with pictures for it."""

    folder: Path
    ids: list[int]
    spans: tuple[ImageSpan, ...]
    views: list[np.ndarray]
    oracle: Callable[[list[int]], np.ndarray]
    """Returns transformers' log probabilities of the tokens after the first, for the prompt and a continuation."""


def logprobs_of(model, inputs):
    ids = inputs["input_ids"][0]
    with torch.no_grad():
        return model(**inputs).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def spans_of(bounds, views):
    return tuple(
        ImageSpan(start, end - start, bytes([index]), view.shape[:2], (1, end - start), index)
        for index, ((start, end), view) in enumerate(zip(bounds, views, strict=True))
    )


def saved_idefics(folder, name):
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')
    model = save_idefics(folder, name, dtype="float16")
    views = [random_view(78, 78)]
    pixels = torch.tensor(np.array(views) / 255, dtype=torch.float32).permute(0, 3, 1, 2)[None]

    def oracle(ids):
        return logprobs_of(model, {"input_ids": torch.tensor([ids]), "pixel_values": pixels})

    return Saved(folder, [5, 6, *[IMAGE_TOKEN] * 169, 7, 8], spans_of([(2, 171)], views), views, oracle)


def saved_qwen(folder, name):
    model, processor = qwen_vl.save_qwen_vl(folder, name, "float16")
    prompt = qwen_vl.prompt_with_pictures(folder)

    def oracle(ids):
        return logprobs_of(model, qwen_vl.oracle_inputs(processor, prompt._replace(ids=ids)))

    return Saved(folder, prompt.ids, prompt.spans, prompt.views, oracle)


def saved_gemma(folder, name):
    model = save_gemma(folder, name, "float16")
    prompt = gemma.prompt_for(folder)

    def oracle(ids):
        return gemma.expected_logprobs(model, prompt._replace(ids=ids))

    return Saved(folder, prompt.ids, spans_of(prompt.spans, prompt.views), prompt.views, oracle)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @cache
    def save(name):
        saver = saved_gemma if name in GEMMAS else saved_qwen if name in qwen_vl.MODELS else saved_idefics
        return saver(tmp_path_factory.mktemp(name), name)

    return save


def answers(backend, saved, others=()):
    """Run the prompt with pictures, after any other requests have begun. Returns all the answers, with its own last."""
    request = generate(9, Ids(saved.ids), 5, PARAMS, logprobs=0, prompt_logprobs=0, images=saved.spans)
    requests = [*others, request]
    engine = Engine(backend, 80, 8)
    updates = complete_with_views(engine, requests, saved.views, steps_between=1)
    return [answer(updates[each.id], each) for each in requests]


def opened(kind, folder):
    if kind == "CPU kernels":
        return open_backend(folder, max_view_tokens=VIEW_TOKENS)
    return nullcontext(open_torch(folder, DEVICES[kind](), max_view_tokens=VIEW_TOKENS))


@pytest.mark.parametrize("kind", ["CPU kernels", "CPU tensors", GPU])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_and_its_answer_have_transformers_scores(checkpoints, name, kind):
    saved = checkpoints(name)
    with opened(kind, saved.folder) as backend:
        [found] = answers(backend, saved)
    assert len(found["tokens"]) == 5 and IMAGE_TOKEN not in found["tokens"]
    logprobs = [score.logprob for score in found["prompt_scores"] + found["scores"]]
    errors = np.abs(logprobs - saved.oracle(saved.ids + found["tokens"]))
    assert errors.max() < 0.06 and errors.mean() < 0.004  # Float16 gives up to 0.03 and 0.002.


@pytest.mark.parametrize("kind", ["stream", GPU])
@pytest.mark.parametrize("name", VARIED)
def test_bits_depend_on_neither_cuts_nor_graphs_nor_neighbours(checkpoints, name, kind, few_graphs):
    saved = checkpoints(name)
    backend = open_torch(saved.folder, DEVICES[kind](), max_view_tokens=VIEW_TOKENS, batch_invariant=True)
    text = generate(0, Ids(saved.ids[:4]), 12, PARAMS, logprobs=0)
    _, together = answers(backend, saved, [text])
    plain = Device() if kind == "stream" else triton_device()
    backend = open_torch(saved.folder, plain, max_view_tokens=VIEW_TOKENS, batch_invariant=True)
    backend._graphs = {}
    backend.tower._buffers.kv.pages[:] = np.nan
    assert_same_bits_however_cut(backend, saved.views[1:])
    assert answers(backend, saved) == [together]


@pytest.mark.parametrize("name", VARIED)
def test_a_step_that_is_retried_in_pieces_gives_the_same_bits(checkpoints, name):
    """Pieces of 20 tokens cut Qwen's images, and must grow to hold each of Gemma's."""
    saved = checkpoints(name)
    backend = open_torch(saved.folder, Device(), max_view_tokens=VIEW_TOKENS, batch_invariant=True)
    whole = answers(backend, saved)
    backend._piece_tokens, backend._shrunk_at = 20, np.inf
    assert answers(backend, saved) == whole


@pytest.mark.parametrize("name", VARIED)
def test_two_ranks_give_the_bits_of_one_and_only_the_first_holds_the_tower(checkpoints, name):
    saved = checkpoints(name)
    found = []
    for ranks in 1, 2:
        with open_ranks(saved.folder, ranks, VIEW_TOKENS) as (backend, shards):
            found.append(answers(backend, saved))
    assert found[0] == found[1]
    assert shards[0].tower_pages and not shards[1].tower_pages

    def weights(ranks, tokens):
        return loader_for(saved.folder, Device(), tensor_parallel_size=ranks, max_view_tokens=tokens).footprint.weights

    assert weights(2, VIEW_TOKENS) - weights(2, 0) == weights(1, VIEW_TOKENS) - weights(1, 0) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES if ON_GPU else ["gemma4-standardized"])
def test_the_tower_on_the_triton_kernels(checkpoints, name):
    """The interpreter is slow, so it gets a view of one token."""
    saved = checkpoints(name)
    views = saved.views if ON_GPU else [saved.views[0][:6, :6]]
    found, expected = (
        np.vstack(run_tower(open_torch(saved.folder, device, max_view_tokens=VIEW_TOKENS, dtype=DTYPES[-1]), views))
        for device in (triton_device(), Device())
    )
    assert np.linalg.norm(found - expected) < 8 * torch.finfo(getattr(torch, DTYPES[-1])).eps * np.linalg.norm(expected)


def test_loading_measures_the_towers_workspace_and_planning_covers_it(checkpoints, few_graphs, monkeypatch):
    monkeypatch.setattr(sizes, "GPU_STEP_TOKENS", 256)
    saved = checkpoints("qwen3_vl")
    with Metered(256 << 20) as device:
        loader = loader_for(saved.folder, device, max_view_tokens=VIEW_TOKENS)
        loaded = loader.load()
        used = device.memory_used()
        run_tower(loaded.backend, saved.views, steps=3)
    assert device.memory_used() - used < 512  # Several views have a few more entries in their page tables.
    assert loaded.footprint.gpu.workspace <= loader.footprint.gpu.workspace
