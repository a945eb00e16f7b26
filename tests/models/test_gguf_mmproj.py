"""A GGUF model with its mmproj file is the multimodal model that they were converted from."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from forebay.backends.choice import open_model
from forebay.inputs.images import load_processor
from forebay.models.hub import locate
from forebay.models.layers import Attention
from forebay.models.model import find_all, tensors
from forebay.models.preprocessor import read_preprocessor
from forebay.models.registry import has_tower
from forebay.models.weights.formats import dequantize
from forebay.models.weights.gguf.index import gguf_note
from forebay.models.weights.gguf.mmproj_files import best_mmproj, mmproj_beside
from forebay.runtime.errors import StartupError
from tests.support.checkpoints import GEMMA
from tests.support.gemmas import GEMMAS, save_gemma
from tests.support.gguf_files import Kind
from tests.support.mmproj_files import write_mmproj, write_text_model
from tests.support.qwen_vl import MODELS, VISION
from tests.support.towers import SIGLIP, save_idefics, save_multimodal

pytestmark = pytest.mark.usefixtures("describing_in_process")
NAMES = ["idefics3", *MODELS, *GEMMAS]


def save(folder, name):
    """A file cannot record every config, so these keep to what the published models have."""
    if name == "idefics3":
        return save_idefics(folder, vision_config=SIGLIP | {"image_size": 12, "hidden_size": 96})
    if name == "gemma3":
        text = GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": GEMMA["head_dim"]}
        vision = SIGLIP | {"image_size": 24, "vision_use_head": False}
        return save_multimodal(folder, name, text, vision_config=vision, mm_tokens_per_image=4)
    if name in GEMMAS:
        return save_gemma(folder, name)
    text, vision = MODELS[name]
    vision = {field: sorted(layers)[:2] for field, layers in vision.items()}
    return save_multimodal(folder, name, text, vision_config=VISION | vision)


def assert_same_model(source_folder, folder, atol=1e-6):
    (expected, stored), (model, converted) = (open_model(each, max_view_tokens=70) for each in (source_folder, folder))
    assert " at 0x" not in repr(model.tower)  # The disk cache's identity hashes this.
    assert (model.shape.vision, tensors(model)) == (expected.shape.vision, tensors(expected))
    for ours, theirs in zip(find_all(model, Attention), find_all(expected, Attention), strict=True):
        rounded = ("query_norm", "key_norm", "value_norm_eps")  # A file has each epsilon as a float32.
        assert replace(ours, **{field: getattr(theirs, field) for field in rounded}) == theirs
    for weight in tensors(model):
        weight = weight.of_expert(1) if weight.experts else weight
        found = converted.read(weight)[:]
        kind = converted.format_of(weight)
        values = dequantize(found, kind) if kind.scales else found.astype(np.float32)
        np.testing.assert_allclose(values, stored.read(weight)[:], atol=atol, rtol=1e-5, err_msg=weight.name)


@pytest.mark.parametrize("name", NAMES)
def test_every_projector_type(tmp_path, name):
    model = save(tmp_path / "source", name)
    write_mmproj(tmp_path / "mmproj-F32.gguf", model)
    folder = locate(str(write_text_model(tmp_path / "model.gguf", model)), None, mmproj="auto")
    assert gguf_note(folder) is None
    assert_same_model(tmp_path / "source", folder)
    assert load_processor(folder).image_token in (folder / "tokenizer.json").read_text()
    assert read_preprocessor(folder).normalization()[1] == ((0, 0, 0) if "gemma4" in name else (-0.5, -1, -1.5))


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics")
    model = save(folder, "idefics3")
    return folder, model, write_text_model(folder / "model.gguf", model)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.Q8_0])
def test_an_mmproj_keeps_its_type_and_may_have_the_old_names_and_an_audio_encoder(tmp_path, idefics, kind):
    def older(tensors):
        swapped = {
            name.replace("_up", "_*").replace("_down", "_up").replace("_*", "_down"): each
            for name, each in tensors.items()
        }
        return swapped | {"a.blk.0.ln1.weight": np.ones(4, np.float32)}

    source, model, text = idefics
    folder = locate(str(text), None, mmproj=str(write_mmproj(tmp_path / "tower", model, kind, change=older)))
    assert_same_model(source, folder, atol=0.01)
    built, weights = open_model(folder, max_view_tokens=4)
    assert weights.format_of(built.tower.blocks[0].parts[1].body.first.weights[0]).bits == (
        8 if kind == Kind.Q8_0 else 16
    )
    assert json.loads((folder / "preprocessor_config.json").read_text())["size"] == {"longest_edge": 48}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"clip.projector_type": "pixtral"}}, "projector type is 'pixtral'"),
        ({"metadata": {"clip.projector_type": "gemma3"}}, "not for a llama model"),
        ({"metadata": {"clip.vision.projection_dim": 7}}, "width 7"),
        ({"metadata": {"clip.has_vision_encoder": False}}, "no vision tower"),
        ({"metadata": {"clip.vision.block_count": 2}}, "holds v.blk.2"),
        ({"metadata": {"clip.vision.block_count": 4}}, "lacks v.blk.3"),
        ({"metadata": {"clip.vision.image_size": 18}}, "v.position_embd.weight has shape"),
        ({"metadata": {"clip.vision.embedding_length": "wide"}}, "It is damaged"),
        (None, "cut off"),
    ],
)
def test_an_mmproj_that_does_not_fit_is_refused_if_named_and_left_out_if_found(tmp_path, idefics, changes, message):
    _, model, text = idefics
    text = str(shutil.copy(text, tmp_path))
    mmproj = write_mmproj(tmp_path / "mmproj.gguf", model, **changes or {})
    if not changes:
        mmproj.write_bytes(mmproj.read_bytes()[:-1000])
    with pytest.raises(StartupError, match=message):
        locate(text, None, mmproj=str(mmproj))
    folder = locate(text, None, mmproj="auto")
    assert message in gguf_note(folder) and not has_tower(folder)


def test_an_mmproj_is_not_looked_for_without_images_and_is_only_for_gguf(tmp_path, idefics):
    source, model, text = idefics
    text = str(shutil.copy(text, tmp_path))
    mmproj = str(write_mmproj(tmp_path / "mmproj.gguf", model))
    assert has_tower(locate(text, None, mmproj="auto")) and not has_tower(locate(text, None))
    plain = str(write_text_model(tmp_path / "plain.gguf", model, markers=["<pad>"]))
    for name, given, message in [
        (str(source), mmproj, "for a GGUF"),
        (text, "/none", "not a file"),
        (plain, mmproj, "lacks <image>"),
    ]:
        with pytest.raises(StartupError, match=message):
            locate(name, None, mmproj=given)


def test_the_nearest_folder_and_then_the_nearest_bits_choose_on_the_hub():
    files = ["mmproj-F32.gguf", "mmproj-m-Q8_0.gguf", "mmproj-f16.gguf", "Q2/mmproj-F32.gguf", "mmproj.md"]
    assert best_mmproj("m-UD-Q4_K_XL.gguf", files) == "mmproj-m-Q8_0.gguf"
    assert best_mmproj("BF16/m-BF16-00001-of-00002.gguf", files) == "mmproj-f16.gguf"
    assert best_mmproj("Q2/m-Q2_K.gguf", files) == "Q2/mmproj-F32.gguf"
    assert best_mmproj("m-Q2_K.gguf", files[3:]) is None


def test_in_a_folder_of_several_models_an_mmproj_must_bear_the_models_name(tmp_path):
    def found(*names):
        for name in names:
            (tmp_path / name).touch()
        mmproj = mmproj_beside(tmp_path / "Seer-4B-Q4_K_M.gguf")
        return mmproj and mmproj.path.name

    assert found("Seer-4B-Q4_K_M.gguf", "Seer-4B-UD-IQ2_XXS.gguf", "mmproj-F16.gguf") == "mmproj-F16.gguf"
    assert found("Seer-4B-tuned-Q4_K_M.gguf", "mmproj-Seer-4B-tuned-Q8_0.gguf") is None
    assert found("seer-4b.mmproj-f32.gguf") == "seer-4b.mmproj-f32.gguf"
