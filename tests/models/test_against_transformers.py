import copy
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.t5.modeling_t5 import T5Attention

from benchmarks.backend import all_logits
from forebay.backends.protocol import SamplingParams
from forebay.engine.loop import Engine
from forebay.models.families.bloom import alibi_slopes
from forebay.models.layers import RelativeBias, Weight
from forebay.models.registry import build_model, read_model
from tests.support.checkpoints import (
    FAMILIES,
    GEMMA,
    GEMMA3_ROPE,
    GPT2,
    LLAMA3,
    PHI4,
    SMALL,
    SMOL,
    TEXT,
    YARN,
    hub_folder,
    rope,
    save_random,
)
from tests.support.engines import answer, complete, generate, open_backend

WIDE = 3e-4
NARROW = 2e-3
"""In float32 only the order of sums differs. 16-bit weights widen exactly, but their KV is rounded by 3e-5."""


def expected_logits(oracle, ids):
    with torch.no_grad():
        return oracle(torch.tensor([ids])).logits[0].numpy()


def error(folder, oracle, ids=None, **options):
    ids = ids or np.random.default_rng(0).integers(0, 211, 300).tolist()
    with open_backend(folder, activations="float32", **options) as backend:
        return np.abs(all_logits(backend, ids) - expected_logits(oracle, ids)).max()


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models_give_the_same_logits_and_greedy_text(name):
    folder = hub_folder(name)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(TEXT[:90])
    with open_backend(folder, activations="float32") as backend:
        for ids in tokenizer.encode(TEXT * 4), np.random.default_rng(0).integers(1000, 30_000, 200).tolist():
            assert np.abs(all_logits(backend, ids) - expected_logits(oracle, ids)).max() < 0.02
        updates = complete(Engine(backend, 8, 1), [generate(0, prompt, 48, SamplingParams(temperature=0))])
    tokens = answer(updates[0])["tokens"]
    # One pass over the whole text gives the oracle's greedy choice at every position.
    assert len(tokens) == 48 and tokens == expected_logits(oracle, prompt + tokens[:-1])[-48:].argmax(-1).tolist()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_and_option(tmp_path, name):
    family, config = FAMILIES[name]
    assert error(tmp_path, save_random(tmp_path, family, "float32", **config)) < WIDE


@pytest.mark.parametrize("name", FAMILIES)
def test_a_field_that_config_json_leaves_out_has_transformers_default(name):
    family, fields = FAMILIES[name]
    # Every default number of KV heads divides 96.
    sizes = {"vocab_size": 211, "hidden_size": 960, "intermediate_size": 83}
    sparse = sizes | {"num_hidden_layers": 2, "num_attention_heads": 96} | copy.deepcopy(fields)
    complete = transformers.AutoConfig.for_model(family, **copy.deepcopy(sparse)).to_dict()
    assert build_model(sparse | {"model_type": family}) == build_model(complete)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        LLAMA3 | {"rope_type": "llama3"},
        YARN | {"attention_factor": 0.9, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"truncate": None},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    ],
)
def test_rotary_scaling(tmp_path, scaling):
    assert error(tmp_path, save_random(tmp_path, "llama", "float32", **rope(**scaling))) < WIDE


@pytest.mark.parametrize(("family", "dtype"), [("llama", "bfloat16"), ("gpt2", "float16")])
def test_sharded_16_bit_weights(tmp_path, family, dtype):
    oracle = save_random(tmp_path, family, dtype, shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert error(tmp_path, oracle) < NARROW
    assert error(tmp_path, oracle, dtype="float32") < WIDE


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_weights_keep_their_width_unless_told_otherwise(tmp_path, name):
    oracle = save_random(tmp_path, dtype="float32")
    with open_backend(tmp_path) as wide, open_backend(tmp_path, dtype=name) as narrow:
        assert 0.5 <= narrow.footprint.weights / wide.footprint.weights < 0.53
    for weight in oracle.parameters():
        if weight.ndim == 2:
            weight.data = weight.data.to(getattr(torch, name)).float()
    assert error(tmp_path, oracle, dtype=name) < NARROW


@pytest.mark.parametrize(
    ("family", "config", "scaling"),
    [
        ("llama", rope(), None),
        ("llama", rope(rope_type="linear", factor=3.0), {"type": "linear", "factor": 3}),
        ("llama", rope(rope_type="llama3", **LLAMA3), {"rope_type": "llama3", **LLAMA3}),
        ("qwen2", rope(**YARN) | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, YARN),
    ],
)
def test_configs_as_transformers_4_writes_them(tmp_path, family, config, scaling):
    oracle = save_random(tmp_path, family, "float32", **config)
    saved = json.loads((tmp_path / "config.json").read_text())
    old = {key: value for key, value in saved.items() if key not in ("rope_parameters", "layer_types", "dtype")}
    old |= {"rope_theta": 5000, "rope_scaling": scaling, "torch_dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(old, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert error(tmp_path, oracle) < WIDE


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_base_models_tensor_names(tmp_path, family):
    oracle = save_random(tmp_path, family, "float32")
    config = (tmp_path / "config.json").read_text()
    oracle.transformer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(config)
    assert error(tmp_path, oracle) < WIDE


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_a_tied_pair_under_either_name_or_both(tmp_path, names):
    oracle = save_random(tmp_path, "llama", "float32", tie_word_embeddings=True)
    arrays = {name: array.copy() for name, array in load_file(tmp_path / "model.safetensors").items()}
    table = arrays.pop("model.embed_tokens.weight")
    save_file(arrays | dict.fromkeys(names, table), tmp_path / "model.safetensors")
    assert error(tmp_path, oracle) < WIDE


def test_gpt2_under_the_other_families_field_names(tmp_path):
    oracle = save_random(tmp_path, "gpt2", "float32", n_embd=48)
    config = json.loads((tmp_path / "config.json").read_text())
    config["num_attention_heads"] = config.pop("n_head")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert error(tmp_path, oracle) < WIDE


def test_yarn_lengthens_the_context(tmp_path):
    oracle = save_random(tmp_path, "qwen2", "float32", max_position_embeddings=175, **rope(**YARN))
    assert read_model(tmp_path).shape.context == 700
    assert error(tmp_path, oracle) < WIDE


def rewrite_config(folder, dropped, **fields):
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in saved.items() if k not in dropped} | fields))


def test_neox_as_transformers_4_writes_it(tmp_path):
    oracle = save_random(tmp_path, "gpt_neox", "float32", rotary_pct=0.6, rotary_emb_base=300)
    rewrite_config(tmp_path, ["rope_parameters"], rotary_pct=0.6, rotary_emb_base=300)
    arrays = {name: array.copy() for name, array in load_file(tmp_path / "model.safetensors").items()}
    assert "embed_out.weight" in arrays
    arrays["gpt_neox.layers.0.attention.bias"] = np.tri(700, dtype=bool)[None, None]
    arrays["gpt_neox.layers.0.attention.masked_bias"] = np.array(-1e9, np.float32)
    save_file(arrays, tmp_path / "model.safetensors")
    assert error(tmp_path, oracle) < WIDE


def test_bloom_under_its_first_field_names_and_past_its_trained_length(tmp_path):
    oracle = save_random(tmp_path, "bloom", "float32")
    rewrite_config(tmp_path, ["hidden_size", "n_head"], n_embed=60, num_attention_heads=6, seq_length=100)
    assert read_model(tmp_path).shape.context == 100
    assert error(tmp_path, oracle, max_model_len=300) < WIDE


@pytest.mark.parametrize("heads", [1, 6, 16, 20, 112])
def test_alibis_slopes(heads):
    expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    np.testing.assert_allclose(alibi_slopes(heads), expected, rtol=1e-5)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (12, 50), (64, 256), (320, 800), (32, 1024)])
def test_the_buckets_of_a_relative_bias(buckets, max_distance, bidirectional):
    bias = RelativeBias(Weight("table", (1, buckets)), max_distance, bidirectional)
    offsets = torch.arange(-2 * max_distance, 2 * max_distance + 1)
    expected = T5Attention._relative_position_bucket(offsets, bidirectional, buckets, max_distance).tolist()
    assert list(bias.buckets(2 * max_distance)) == expected
    assert (bias.bucket(-max_distance), bias.bucket(max_distance)) == (expected[0], expected[-1])


def test_gemma3_as_transformers_4_writes_it(tmp_path):
    oracle = save_random(
        tmp_path, "gemma3_text", "float32", sliding_window_pattern=2, rope_parameters=GEMMA3_ROPE, **GEMMA
    )
    old = {"rope_theta": 5000, "rope_local_base_freq": 300, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    rewrite_config(tmp_path, ("rope_parameters", "layer_types"), sliding_window_pattern=2, **old)
    assert error(tmp_path, oracle) < WIDE


def test_the_text_of_a_gemma3_that_also_reads_images(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(text_config=SMALL | GEMMA, vision_config=vision, mm_tokens_per_image=4)
    config.text_config.initializer_range = 0.2
    torch.manual_seed(0)
    oracle = transformers.Gemma3ForConditionalGeneration(config).eval()
    oracle.save_pretrained(tmp_path)
    assert error(tmp_path, oracle) < WIDE


def test_longrope_takes_its_long_factors_only_for_a_long_context(tmp_path):
    oracle = save_random(tmp_path, "phi3", "float32", original_max_position_embeddings=100, **PHI4)
    assert read_model(tmp_path).shape.context == 100
    assert error(tmp_path, oracle, list(range(100))) < WIDE
    assert read_model(tmp_path, 101).shape.context == 700
    assert error(tmp_path, oracle, max_model_len=300) < 2 * WIDE  # Its frequencies round differently.


def test_dynamic_scaling_grows_its_base_only_for_a_long_context(tmp_path):
    oracle = save_random(
        tmp_path, dtype="float32", max_position_embeddings=100, **rope(rope_type="dynamic", factor=4.0)
    )
    assert [read_model(tmp_path, asked).shape.context for asked in (None, 100, 101, 9000)] == [100, 100, 400, 400]
    assert error(tmp_path, oracle, list(range(100))) < WIDE
    assert error(tmp_path, oracle, max_model_len=300) < 2 * WIDE  # Its frequencies round differently.


def test_dynamic_scaling_gives_the_same_bits_wherever_a_prompt_is_cut(tmp_path):
    save_random(tmp_path, max_position_embeddings=40, **rope(rope_type="dynamic", factor=4.0))
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 211, 130).tolist()
    with open_backend(tmp_path, max_model_len=160) as backend:
        whole = all_logits(backend, ids)
        assert np.array_equal(all_logits(backend, ids[:30]), whole[:30])
        for cut in rng.integers(1, 130, 6).tolist():
            assert np.array_equal(all_logits(backend, ids, first=cut), whole[cut:])


def test_attn_factor_multiplies_yarns_magnitude(tmp_path):
    """transformers ignores the field, so it is given the product. DeepSeek-R1-0528-Qwen3-8B cancels the magnitude."""
    oracle = save_random(tmp_path, "qwen3", "float32", **rope(**YARN, attention_factor=1.0))
    scaling = YARN | {"attn_factor": 1 / (1 + 0.1 * np.log(4)), "extrapolation_factor": 1}
    rewrite_config(tmp_path, ["rope_parameters"], rope_theta=5000, rope_scaling=scaling)
    assert error(tmp_path, oracle) < WIDE
