import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from forebay.runtime.errors import StartupError
from tests.support.checkpoints import save_random
from tests.support.engines import open_backend


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_random(folder, "qwen2", "float32", shard_size="60KB")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def refusal(folder, **options):
    with pytest.raises(StartupError) as caught, open_backend(folder, **options):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba.*MambaForCausalLM"),
        ({"architectures": ["Qwen2ForTokenClassification"]}, "Qwen2ForTokenClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method.*bitsandbytes"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.*short_factor"),
        ({"rope_scaling": {"type": "mrope"}}, "rope_scaling.*mrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0}}, "alpha"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ({"rope_scaling": {"type": "default", "xdrope_section": [1, 2, 2]}}, "xdrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 0}}, "original_max_position_embeddings"),
        ({"rope_scaling": {"type": "yarn", "rope_theta": 1}}, "rope_theta"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention.*layer_types"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"hidden_size": "60"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"intermediate_size": 84}, r"gate_proj.weight has shape \[83, 60\].*\[84, 60\]"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lack model.layers.2"),
        ({"num_hidden_layers": 1, "layer_types": None}, "hold model.layers.1"),
        ({"model_type": "llama", "architectures": None}, "hold .*_proj.bias"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, change, named):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert re.search(named, refusal(folder))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "model-00002*"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_file_that_is_cut_off_is_named(folder, name, kept):
    [path] = folder.glob(name)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    assert str(path) in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model-00002*"])
def test_a_missing_file_is_named(folder, name):
    [path] = folder.glob(name)
    path.unlink()
    assert str(path) in refusal(folder)


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    assert "convert those to safetensors" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "dtype", "message"),
    [
        (lambda array: array.astype(np.int8), "auto", "is stored as I8"),
        (lambda array: array * 1e6, "float16", "too large for float16"),
        (lambda array: (array * 1e6).astype(ml_dtypes.bfloat16), "float16", "too large for float16"),
    ],
)
def test_weights_that_cannot_be_represented_are_named(folder, change, dtype, message):
    name = "model.embed_tokens.weight"
    path = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    arrays = {key: array.copy() for key, array in load_file(path).items()}
    save_file(arrays | {name: change(arrays[name])}, path)
    assert re.search(f"{name} .*{message}", refusal(folder, dtype=dtype))
