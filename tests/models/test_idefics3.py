"""Idefics3 and SmolVLM on the CPU back end: transformers' numbers, the same bits however a view is cut, and loading."""

import copy
import json
import re
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from benchmarks.backend import all_logits, page_tables
from forebay.backends.choice import choose, open_model
from forebay.backends.cpu import weight_cache
from forebay.backends.loading import BackendConfig
from forebay.backends.precision import FormatChoice
from forebay.backends.protocol import Chunk, CostModel
from forebay.cli.planner import declare
from forebay.config.options import Options, Placement, Precision
from forebay.models.layers import Linear
from forebay.models.model import find_all, tensors
from forebay.models.registry import all_families, build_model, has_tower, read_model
from forebay.models.trace import ModelTrace
from forebay.runtime.errors import StartupError
from tests.models.test_against_transformers import WIDE
from tests.support import quantized
from tests.support.engines import open_backend
from tests.support.towers import (
    IDEFICS,
    IMAGE_TOKEN,
    assert_same_bits_however_cut,
    random_view,
    run_tower,
    save_idefics,
)

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in IDEFICS}
    for folder in folders.values():
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return {name: (folder, save_idefics(folder, name)) for name, folder in folders.items()}


def views_of(name, count):
    side = IDEFICS[name]["vision_config"]["image_size"]
    return [random_view(side, side, seed) for seed in range(count)]


@pytest.mark.parametrize("name", IDEFICS)
def test_an_image_gives_transformers_embeddings_and_logits(saved, name):
    folder, oracle = saved[name]
    views = views_of(name, 2)
    pixels = torch.tensor((np.array(views) / 255 - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2)[None]
    with open_backend(folder, max_view_tokens=1) as backend:
        embeddings = np.vstack(run_tower(backend, views))
        ids = [5, 6, *[IMAGE_TOKEN] * len(embeddings), 7, 8, 9]
        placed = {"embedded_positions": range(2, len(ids) - 3), "embeddings": embeddings.tobytes()}
        last = range(len(ids) - 3, len(ids))
        backend.run([Chunk([*ids, 0], 0, len(ids), page_tables(backend, len(ids)), scored=last, **placed)])
        logits = backend.logits.buffer[:3, : backend.shape.vocab].copy()
    with torch.no_grad():
        expected = oracle(input_ids=torch.tensor([ids]), pixel_values=pixels)
    assert np.abs(embeddings - np.vstack(list(expected.image_outputs.pooler_output))).max() < WIDE
    assert np.abs(logits - expected.logits[0, -3:].numpy()).max() < WIDE


@pytest.mark.parametrize(("name", "dtype"), [("idefics3", "auto"), ("smolvlm", "bfloat16")])
def test_the_same_bits_however_views_are_cut_and_at_any_thread_count(saved, name, dtype):
    views = views_of(name, 3)
    with open_backend(saved[name][0], threads=1, max_view_tokens=1, dtype=dtype) as backend:
        alone = [run_tower(backend, [view])[0] for view in views]
    with open_backend(saved[name][0], threads=3, max_view_tokens=1, dtype=dtype) as backend:
        backend._tower._kv.pages.view(np.uint8)[:] = 0xFF  # Every float that has not been written is NaN.
        assert_same_bits_however_cut(backend, views, alone)


@pytest.mark.parametrize("name", IDEFICS)
def test_a_field_that_config_json_leaves_out_has_transformers_default(name):
    def build(config):
        added = {"max_view_tokens": 1, "pixel_scaling": ((1, 1, 1), (0, 0, 0))}
        return all_families()[name].with_tower(build_model(config), config | added)

    given = {"model_type": name, "scale_factor": 1, "text_config": {"model_type": "llama"}, "vision_config": {}}
    assert build(given) == build(transformers.AutoConfig.for_model(**copy.deepcopy(given)).to_dict())


def test_a_tower_is_planned_from_the_config_alone_and_costs_nothing_when_left_out(saved, tmp_path):
    folder = saved["idefics3"][0]
    shutil.copy(folder / "config.json", tmp_path)

    def footprint(folder, tokens):
        files = open_model(folder, declared=folder == tmp_path, max_view_tokens=tokens)
        return choose(files, None, BackendConfig(Placement(device="cpu"), 1, 4, 1 << 28)).footprint

    text, loaded, planned = footprint(folder, 0), footprint(folder, 1), footprint(tmp_path, 1)
    assert (planned.weights, planned.workspace) == (loaded.weights, loaded.workspace)
    tower = sum(4 * each.size for each in tensors(read_model(folder, None, 1).tower))
    assert tower <= loaded.weights - text.weights < 2 * tower
    assert loaded.workspace > text.workspace and (loaded.page, loaded.layout) == (text.page, text.layout)


def test_a_views_cost_is_its_multiply_adds(saved):
    model = read_model(saved["smolvlm"][0], None, 1)
    vision, costs = model.shape.vision, CostModel.of(model)
    patches = 27 * 27
    products = patches * (27 * 66 + 3 * (4 * 66 * 66 + 2 * 66 * 75 + 2 * 66 * patches) + 66 * 60)
    cuts = [0, 1, 30, vision.tiles((82, 82))]
    work = sum(costs.tower_work(vision, (82, 82), start, end) for start, end in pairwise(cuts))
    assert work * ModelTrace(model).body.products == pytest.approx(products)


def test_quantizing_leaves_the_tower_in_floats(saved):
    model, source = open_model(saved["idefics3"][0], max_view_tokens=1)
    choice = FormatChoice(source, Precision(quantize="int4"))
    assert not any(choice.for_weight(each).scales for layer in find_all(model.tower, Linear) for each in layer.weights)
    assert all(choice.for_weight(each).scales for each in model.adaptable_weights)


def test_a_quantized_checkpoint_may_leave_its_tower_in_floats(saved, tmp_path):
    plain, folder = saved["idefics3"][0], tmp_path / "quantized"
    settings = quantized.compressed_config("int-quantized", num_bits=8, strategy="channel")
    packers = {r"text_model.*_proj\.weight$": quantized.compressed_integers(8, None, packed=False)}
    quantized.quantize_folder(plain, folder, settings, packers)
    for declared in False, True:
        model, source = open_model(folder, declared=declared, max_view_tokens=1)
        assert {each for each in tensors(model) if source.format_of(each).scales} == set(model.adaptable_weights)


def test_cached_weights_give_the_same_bits_with_and_without_the_tower(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "MIN_BYTES", 0)
    monkeypatch.setattr(weight_cache, "cache_folder", lambda: tmp_path)
    views = views_of("idefics3", 1)
    results = []
    for tokens in 1, 0, 1:
        with open_backend(saved["idefics3"][0], cache_bytes=1 << 30, max_view_tokens=tokens) as backend:
            results.append((all_logits(backend, [5, 6, 7]), run_tower(backend, views) if tokens else None))
    assert len(list(tmp_path.glob("weights/*"))) == 2
    first, text_only, cached = results
    assert np.array_equal(first[0], text_only[0]) and all(map(np.array_equal, first, cached))


def test_a_checkpoint_that_was_saved_without_its_tower_is_a_text_model(saved, tmp_path):
    folder = shutil.copytree(saved["idefics3"][0], tmp_path / "model")
    assert has_tower(folder)
    stored = load_file(folder / "model.safetensors")
    save_file(
        {name: each for name, each in stored.items() if re.search("text_model|lm_head", name)},
        folder / "model.safetensors",
    )
    assert not has_tower(folder) and open_model(folder, max_view_tokens=1).model.shape.vision is None


def test_a_tower_with_more_layers_than_its_config_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved["idefics3"][0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] -= 1
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"vision_model\.encoder\.layers\.2.*no use for.*add --language-model-only"):
        open_model(folder, max_view_tokens=1)
    assert open_model(folder).model.tower is None


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("preprocessor_config.json", {"resample": 9}),
        ("preprocessor_config.json", {"do_resize": False}),
        ("config.json", {"vision_config": IDEFICS["idefics3"]["vision_config"] | {"hidden_act": "unknown"}}),
    ],
)
def test_a_tower_that_cannot_be_served_names_the_flag_that_serves_the_text(saved, tmp_path, file, fields):
    folder = shutil.copytree(saved["idefics3"][0], tmp_path / "model")
    (folder / "preprocessor_config.json").write_text(json.dumps({"max_image_size": {"longest_edge": 78}}))
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))
    with pytest.raises(StartupError, match=f"{next(iter(fields))}|hidden_act") as refusal:
        declare(str(folder), Options())
    assert str(refusal.value).count("--language-model-only") == 1
    assert declare(str(folder), Options(language_model_only=True))[0].model.tower is None
