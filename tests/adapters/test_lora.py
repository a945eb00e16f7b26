"""Reading PEFT's LoRA folders. What the back ends make of a blob is in tests/backends/test_lora.py."""

import dataclasses
import json
import os
import shutil
import tracemalloc

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file

from forebay.models.adapters import lora as module
from forebay.models.adapters.files import FileReplaced
from forebay.models.adapters.lora import CONFIG, PICKLED, WEIGHTS, LoraReader
from forebay.models.adapters.lora_config import UNSUPPORTED, LoraConfig
from forebay.models.hub import locate
from forebay.models.registry import build_model, read_model
from forebay.runtime.errors import InvalidRequest
from tests.support.checkpoints import SMALL, save_random
from tests.support.gguf_files import Kind, write_gguf
from tests.support.loras import peft_model, save_lora

A, B = (f"base_model.model.model.layers.1.self_attn.q_proj.lora_{side}.weight" for side in "AB")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    save_random(base)
    save_lora(base, base / "lora")
    return base


@pytest.fixture
def reader(base):
    return LoraReader(read_model(base), 8, base)


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base / "lora", tmp_path / "lora")


def configure(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))


def retensor(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def blob(reader, folder):
    return b"".join(reader.parts(reader.measure(reader.locate(folder))))


def refused(reader, folder, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        blob(reader, folder)
    assert refusal.value.field == "lora_path"


def test_every_option_of_peft_has_been_considered():
    """The harmless options only matter in training, or show in the tensors."""
    harmless = """task_type auto_mapping peft_version base_model_name_or_path revision inference_mode target_modules
        exclude_modules lora_dropout fan_in_fan_out layers_to_transform layers_pattern megatron_core loftq_config
        eva_config corda_config astra_config lora_ga_config qalora_group_size runtime_config ensure_weight_tying"""
    checked_apart = {"peft_type", "bias", "init_lora_weights", "target_parameters"}
    known = {*harmless.split(), *UNSUPPORTED, *LoraConfig.__struct_fields__, *checked_apart}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= known


INITS = ["pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        *(({name: [1]}, f"sets {name}") for name in UNSUPPORTED),
        *(({"init_lora_weights": name}, f"{name}, which changes the base") for name in INITS),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"task_type": "FEATURE_EXTRACTION"}, "task_type FEATURE_EXTRACTION"),
        ({"bias": "lora_only"}, "bias to lora_only"),
        ({"r": 0}, r"damaged adapter_config.json: .*\$\.r"),
        ({"r": 5}, r"shape \[4, 83\] .* imply \[5, 83\]"),
        ({"lora_alpha": float("nan")}, "alpha that is not finite"),
        ({"lora_alpha": 1e300}, "more than 16 bits can hold"),
        ({"alpha_pattern": {"(": 1}}, "is invalid"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too long to match"),
        ({"rank_pattern": {".*" * 12 + "x": 1}}, "too long to match"),
        ({"notes": "x" * 100_000}, r"of over \d+ bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_configs_that_are_refused(reader, folder, fields, words):
    configure(folder, **fields)
    refused(reader, folder, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {}, "adapts no module"),
        (lambda t: t | {A.replace("layers.1", "layers.2"): t[A]}, "layers.2.* matches no module"),
        (lambda t: t | {A.replace("lora_A.weight", "lora_magnitude_vector"): t[A]}, "magnitude.* matches no module"),
        (lambda t: {key: t[key] for key in t if key != B}, "exactly one lora_A and one lora_B"),
        (lambda t: t | {key.replace("model.model", "model"): t[key] for key in (A, B)}, "exactly one"),
        (lambda t: t | {key.replace(".weight", ".other.weight"): t[key] for key in (A, B)}, "several adapters"),
        (lambda t: t | {"base_model.model.model.norm.weight": np.ones(60, np.float32)}, "norm.weight, which differs"),
        (lambda t: t | {B: t[B][1:]}, r"shape \[59, 4\] .* imply \[60, 4\]"),
        (lambda t: t | {A: t[A].astype(np.int8)}, "as I8"),
        (lambda t: t | {B: t[B] * np.nan}, "NaN or infinite"),
        (lambda t: t | {A: t[A].astype(float) * 1e100}, "NaN or infinite"),
    ],
)
def test_tensors_that_are_refused(reader, folder, change, words):
    retensor(folder, change)
    refused(reader, folder, words)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head cannot be adapted"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* cannot be adapted"),
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"v_proj": 9}}, "rank 9, but --max-lora-rank is 8"),
    ],
)
def test_what_peft_saves_that_is_refused(reader, base, tmp_path, options, words):
    refused(reader, save_lora(base, tmp_path, **options), words)


def test_folders_that_are_refused(reader, folder):
    whole = (folder / WEIGHTS).read_bytes()
    for damaged in (b"", whole[:100], whole[:-1], b"\xff" * 100):
        (folder / WEIGHTS).write_bytes(damaged)
        refused(reader, folder, "ave it again")
    for damaged in (b"", b"[]", b"\xff{", b"[" * 50_000):
        (folder / CONFIG).write_bytes(damaged)
        refused(reader, folder, "damaged adapter_config.json")
    (folder / WEIGHTS).rename(folder / PICKLED)
    refused(reader, folder, "only adapter_model.bin")
    (folder / PICKLED).unlink()
    os.mkfifo(folder / WEIGHTS)
    refused(reader, folder, "no adapter_model.safetensors")
    for name in ("absent", "nul\0", "long" * 2000):
        refused(reader, folder / name, "no adapter_config.json")


@pytest.mark.parametrize(
    ("tensor", "value", "changes"), [("lora_B.weight", 0, False), ("lora_B.weight", 0.1, True), ("weight", 0, True)]
)
def test_matrices_for_a_tower_change_it_only_once_they_are_trained(reader, folder, tensor, value, changes):
    module = "base_model.model.model.vision_model.encoder.layers.0.self_attn.q_proj"
    retensor(folder, lambda t: t | {f"{module}.lora_A.weight": t[A], f"{module}.{tensor}": np.full_like(t[B], value)})
    assert reader.measure(reader.locate(folder)).changes_tower == changes


def test_the_same_adapter_saved_in_other_ways_gives_the_same_blob(reader, folder):
    expected = blob(reader, folder)
    images = "base_model.model.model.vision_tower.fc1.lora_A.weight"
    retensor(folder, lambda t: {key.replace(".layers", ".language_model.layers"): t[key] for key in t} | {images: t[A]})
    assert blob(reader, folder) == expected
    (folder / CONFIG).write_bytes(b"\xef\xbb\xbf" + (folder / CONFIG).read_bytes().replace(b"\n", b"\r\n"))
    assert blob(reader, folder) == expected
    retensor(folder, lambda t: {key: t[key] * 2.0 ** (30 if "lora_A" in key else -30) for key in t})  # Past float16.
    assert blob(reader, folder) == expected


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: key.replace(".weight", ".default.weight"),
        lambda key: f"module.{key}",
        lambda key: f"_orig_mod.{key}",
        lambda key: f"pretrained_model.{key}",
        lambda key: key.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
    ],
)
def test_the_names_that_trainers_leave(reader, folder, rename):
    plain = blob(reader, folder)
    configure(folder, alpha_pattern={"^model.layers.1.self_attn.q_proj": 32})
    expected = blob(reader, folder)
    value_head = {"v_head.summary.bias": np.ones(1)}
    retensor(folder, lambda tensors: {rename(key): value for key, value in tensors.items()} | value_head)
    assert blob(reader, folder) == expected != plain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_whole_state_dict_with_untouched_copies_of_the_model(reader, base, folder, dtype):
    expected = blob(reader, folder)
    state = peft_model(base, folder).state_dict()
    state = {key: value if ".lora_" in key else value.to(dtype) for key, value in state.items()}
    safetensors.torch.save_file(state, folder / WEIGHTS)
    assert blob(reader, folder) == expected
    state["base_model.model.lm_head.weight"][-1, -1] += 0.01
    safetensors.torch.save_file(state, folder / WEIGHTS)
    refused(reader, folder, "lm_head.weight, which differs from the model's")


def test_copies_of_tied_embeddings_are_compared_with_a_checkpoint_or_a_gguf_file(tmp_path, monkeypatch):
    def reader_of(name):
        model = locate(str(tmp_path / name), None)
        return LoraReader(read_model(model), 8, model)

    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "cache"))
    model = save_random(tmp_path / "base", tie_word_embeddings=True, hidden_size=96)
    folder = save_lora(tmp_path / "base", tmp_path / "lora")
    expected = blob(reader_of("base"), folder)
    peft_model(tmp_path / "base", folder).save_pretrained(folder, save_embedding_layers=True)
    assert "base_model.model.lm_head.weight" in load_file(folder / WEIGHTS)
    write_gguf(tmp_path / "plain.gguf", model, lambda name: Kind.F16)
    write_gguf(tmp_path / "quantized.gguf", model, lambda name: Kind.Q8_0 if "embd" in name else Kind.F16)
    assert blob(reader_of("base"), folder) == blob(reader_of("plain.gguf"), folder) == expected
    refused(reader_of("quantized.gguf"), folder, "cannot be compared.*save_embedding_layers=False")


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_file_that_changes_is_noticed_at_any_stage(reader, folder, name, monkeypatch):
    monkeypatch.setattr(module, "PART_BYTES", 1000)
    files = reader.locate(folder)
    lora = reader.measure(files)
    begun = reader.parts(lora)
    assert {files} == {reader.locate(folder)} and len(next(begun)) == 1000
    (folder / name).write_bytes((folder / name).read_bytes()[:-500])
    assert files != reader.locate(folder)
    for stage in (lambda: reader.measure(files), lambda: next(reader.parts(lora)), lambda: list(begun)):
        with pytest.raises(FileReplaced):
            stage()


def test_reading_stays_within_its_stated_memory(folder):
    reader = LoraReader(build_model(SMALL | {"model_type": "llama", "intermediate_size": 30_000}), 64)
    key = "base_model.model.model.layers.{}.mlp.up_proj.lora_{}.weight".format
    shapes = {"A": (64, 60), "B": (30_000, 64)}
    save_file({key(layer, side): np.ones(shapes[side]) for layer in (0, 1) for side in "AB"}, folder / WEIGHTS)
    configure(folder, r=64)
    tracemalloc.start()
    lora = reader.measure(reader.locate(folder))
    sizes = list(map(len, reader.parts(lora)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == lora.size and max(sizes) == module.PART_BYTES
    assert reader.reading_bytes / 4 < peak < reader.reading_bytes
