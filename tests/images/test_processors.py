"""Each family's views and text are those of transformers' processor, and a ceiling on tokens always holds."""

import io
import json
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from forebay.inputs.images import Image, load_processor
from forebay.models.preprocessor import read_preprocessor
from forebay.runtime.errors import StartupError

QWEN = {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 300**2}}
TOWER = {"patch_size": 16, "image_size": 64}
TILES = {"size": {"longest_edge": 200}, "max_image_size": {"longest_edge": 64}}
CASES = {
    "idefics3": ("Idefics3", {"scale_factor": 2, "vision_config": TOWER}, TILES),
    "idefics3-unsplit": ("Idefics3", {"vision_config": TOWER}, TILES | {"do_image_splitting": False}),
    "smolvlm": ("SmolVLM", {"vision_config": TOWER}, TILES | {"size": {"longest_edge": 256}}),
    "qwen3_vl": ("Qwen2VL", {}, QWEN),
    "qwen3_5": ("Qwen2VL", {}, QWEN | {"max_pixels": 200**2, "image_mean": [0.1, 0.2, 0.3]}),
    "gemma3": ("Gemma3", {"vision_config": {"image_size": 96}}, {"size": {"height": 96, "width": 96}}),
    "gemma4": ("Gemma4", {"vision_config": {"patch_size": 4}}, {"patch_size": 4, "max_soft_tokens": 140}),
}
"""Each has the prefix of transformers' image processor, the model's config, and the processor's."""
EXTREME_SIZES = [(1, 1), (10_000, 3), (3, 10_000), (65_535, 1), (9000, 8000)]


def write_folder(folder, name, **changes):
    _, config, settings = CASES[name]
    (folder / "config.json").write_text(json.dumps(config | {"model_type": name.partition("-")[0]}))
    if name == "gemma4":  # Newer checkpoints nest the settings.
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings | changes}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings | changes))
    return folder


def random_image(rng, width, height):
    picture = PIL.Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
    file = io.BytesIO()
    picture.save(file, "BMP")
    return picture, Image.from_bytes(file.getvalue())


def their_views(prefix, output):
    """Returns transformers' pixel values as pictures of [height, width, 3], put together again from any patches."""
    values = np.asarray(output["pixel_values"])
    if prefix == "Qwen2VL":
        _, rows, columns = output["image_grid_thw"][0]
        patches = values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
        return [patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * 16, columns * 16, 3)]
    if prefix == "Gemma4":
        columns, rows = output["image_position_ids"][0].max(axis=0) + 1
        patches = values[0, : rows * columns].reshape(rows, columns, 4, 4, 3)
        return [patches.swapaxes(1, 2).reshape(rows * 4, columns * 4, 3)]
    return list(values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1))


def their_text(prefix, oracle, output):
    """Returns what transformers puts in the placeholder's place. The stand-in has what a real tokenizer would give."""
    gemma3_image = f"\n\n<start_of_image>{'<image_soft_token>' * 256}<end_of_image>\n\n"
    tiled = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "image_seq_len": 4}
    family, fields = {
        "Idefics3": ("Idefics3", tiled | {"global_image_tag": "<global-img>"}),
        "SmolVLM": ("SmolVLM", tiled | {"global_image_token": "<global-img>"}),
        "Qwen2VL": ("Qwen3VL", {"image_token": "<|image_pad|>", "image_processor": oracle}),
        "Gemma3": ("Gemma3", {"full_image_sequence": gemma3_image}),
        "Gemma4": ("Gemma4", {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}),
    }[prefix]
    return getattr(transformers, f"{family}Processor").replace_image_token(SimpleNamespace(**fields), output, 0)


@pytest.mark.parametrize("name", CASES)
def test_pixels_and_text_are_those_of_transformers(tmp_path, name):
    processor = load_processor(write_folder(tmp_path, name))
    scale, offset = read_preprocessor(tmp_path).normalization()
    prefix, _, settings = CASES[name]
    oracle = getattr(transformers, f"{prefix}ImageProcessorPil").from_pretrained(tmp_path)
    options = {"return_row_col_info": True} if "max_image_size" in settings else {}
    rng = np.random.default_rng(0)
    for width, height in [(1, 1), (900, 5), (5, 900), (256, 256), *(2 ** rng.uniform(2, 9, (25, 2))).astype(int)]:
        picture, image = random_image(rng, width, height)
        layout = processor.layout(image.width, image.height)
        output = oracle(picture, input_data_format="channels_first", **options)
        for ours, theirs in zip(processor.pixels(image, layout), their_views(prefix, output), strict=True):
            np.testing.assert_allclose(ours * np.array(scale) + offset, theirs, atol=1e-5)
        *pieces, last = layout.text.split(processor.image_token)
        runs = (piece + processor.image_token * view.tokens for piece, view in zip(pieces, layout.views, strict=True))
        assert "".join(runs) + last == their_text(prefix, oracle, output)


def test_the_sizes_of_photos_are_those_of_transformers(tmp_path):
    """The real checkpoints' settings make pictures too large to compare many, so this compares only sizes."""
    sizes = np.random.default_rng(0).integers(50, 9000, (2000, 2)).tolist()
    qwen = load_processor(write_folder(tmp_path, "qwen3_vl", min_pixels=2**16, max_pixels=2**24), 2**14)
    for width, height in sizes:
        (view,) = qwen.layout(width, height).views
        assert (view.height, view.width) == smart_resize(height, width, 32, 2**16, 2**24)
    for edge in (2048, 1500, 5000):
        settings = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": 64}}
        tiling = load_processor(write_folder(tmp_path, "idefics3", **settings))
        oracle = transformers.Idefics3ImageProcessorPil(**settings)
        oracle.resize = lambda image, size, resample: size
        module = transformers.models.idefics3.image_processing_pil_idefics3
        for width, height in sizes[:30]:
            scaled = module.get_resize_output_image_size(SimpleNamespace(shape=(height, width)), edge)
            tiled = oracle.resize_for_vision_encoder(SimpleNamespace(shape=scaled), 64)
            assert tiling.layout(width, height).resizes == (scaled[::-1], (tiled.width, tiled.height))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("ceiling", [None, 300, 70, 20])
def test_no_layout_passes_the_ceiling(tmp_path, name, ceiling):
    write_folder(tmp_path, name)
    if ceiling and ceiling < {"gemma3": 256, "gemma4": 70}.get(name, 0):
        with pytest.raises(StartupError, match="--image-max-tokens is"):
            load_processor(tmp_path, ceiling)
        return
    processor = load_processor(tmp_path, ceiling)
    sizes = (2 ** np.random.default_rng(0).uniform(0, 14, (200, 2))).astype(int).tolist()
    for width, height in EXTREME_SIZES + sizes:
        layout = processor.layout(width, height)
        assert 0 < processor.layout(width, height, low_detail=True).tokens <= layout.tokens
        assert layout.tokens <= processor.max_image_tokens <= (ceiling or processor.max_image_tokens)
        assert all(0 < view.tokens <= processor.max_view_tokens for view in layout.views)


def test_low_detail_and_qwens_default_ceiling(tmp_path):
    qwen = load_processor(write_folder(tmp_path, "qwen3_vl", max_pixels=2**24))
    assert qwen.layout(1920, 1080).views[0].grid == (34, 60)
    assert qwen.layout(4000, 4000).views[0].grid == (45, 45)
    assert qwen.layout(4000, 4000, low_detail=True).views[0].grid == (16, 16)
    assert len(load_processor(write_folder(tmp_path, "idefics3")).layout(900, 900, low_detail=True).views) == 1
    assert load_processor(write_folder(tmp_path, "gemma4")).layout(900, 900, low_detail=True).views[0].grid == (8, 8)


def test_views_with_other_pixels_have_other_digests(tmp_path):
    processor = load_processor(write_folder(tmp_path, "idefics3"))
    rng = np.random.default_rng(0)
    digests = []
    for _, image in (random_image(rng, 90, 70), random_image(rng, 90, 70)):
        for layout in (processor.layout(90, 70), processor.layout(90, 70, low_detail=True)):
            digests += [processor.digest(image, layout, index) for index in range(len(layout.views))]
    assert len(set(digests)) == len(digests) > 20


def test_a_model_that_was_saved_without_its_processor_gets_its_familys_settings(tmp_path):
    (write_folder(tmp_path, "qwen3_vl") / "preprocessor_config.json").unlink()
    assert read_preprocessor(tmp_path).normalization() == ((2 / 255,) * 3, (-1,) * 3)
    assert load_processor(tmp_path).layout(10, 10).tokens == 64
    (write_folder(tmp_path, "idefics3") / "preprocessor_config.json").unlink()
    assert len(load_processor(tmp_path).layout(10, 10).views) == 17
