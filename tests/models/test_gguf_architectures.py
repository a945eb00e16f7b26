"""Each architecture's GGUF file gives the logits of the model that it was converted from."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from benchmarks.backend import all_logits
from forebay.models.hub import locate
from forebay.models.model import tensors
from forebay.models.registry import read_model
from forebay.models.weights.formats import dequantize
from forebay.models.weights.gguf.weights import GgufWeights
from forebay.runtime.errors import StartupError
from tests.support.checkpoints import DELTA_NET, FAMILIES, GRANITE, MAMBA, save_random
from tests.support.engines import open_backend
from tests.support.gguf_files import Kind, logits, write_gguf
from tests.support.loras import add_lora, peft_logits, save_lora
from tests.support.mixtures import MIXTURES

pytestmark = pytest.mark.usefixtures("describing_in_process")
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 21}
QWEN_MIXTURE = DELTA_NET | EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 17}
LFM2 = {"layer_types": ["conv", "full_attention"]}
MODELS = {
    "llama": {"attention_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 18},
    "gpt2": {},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"num_local_experts": 5},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": EXPERTS | {"num_experts": 5, "norm_topk_prob": True},
    "glm4_moe": EXPERTS
    | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
    | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": QWEN_MIXTURE,
    "qwen3_next": QWEN_MIXTURE,
    "lfm2": LFM2 | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": LFM2 | EXPERTS | {"num_experts": 5, "num_dense_layers": 1},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 3},
    "ministral3": FAMILIES["ministral3"][1],
    "gpt_oss": {"num_local_experts": 6, "head_dim": 16, "sliding_window": 45},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 45, "num_hidden_layers": 7},
    "gemma4_text": FAMILIES["gemma4"][1],
    "gemma4_text-experts": MIXTURES["gemma4"][1],
}
"""Each name is a model type, and then perhaps a dash and a variant."""


def saved(folder, name):
    return save_random(folder, name.partition("-")[0], "float32", **MODELS[name])


@pytest.mark.parametrize("name", MODELS)
def test_every_architecture(tmp_path, name):
    model = saved(tmp_path, name)
    np.testing.assert_allclose(*logits(write_gguf(tmp_path / "model.gguf", model), model), atol=3e-4)


def test_transformers_reads_the_same_model_from_a_file_of_qwen35(tmp_path):
    """This checks the tests' own converter too, on the architecture that it changes most."""
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_hidden_layers": 2}
    model = save_random(tmp_path / "source", "qwen3_5_text", "float32", **DELTA_NET | sizes)
    metadata = {"qwen35.full_attention_interval": 2, "qwen35.rope.dimension_sections": [2, 1, 1, 0]}
    metadata["tokenizer.ggml.tokens"] = ["a", "b", "ab", *(f"t{number}" for number in range(208))]
    path = write_gguf(tmp_path / "model.gguf", model, metadata=metadata)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    np.testing.assert_allclose(*logits(path, oracle), atol=3e-4)


def test_a_layer_that_shares_kv_may_keep_its_projections_and_no_other_layer_a_spare_one(tmp_path):
    model = saved(tmp_path, "gemma4_text")
    spare = np.ones((32, 60), np.float32)
    locate(str(write_gguf(tmp_path / "kept.gguf", model, more={"blk.3.attn_k.weight": spare})), None)
    with pytest.raises(StartupError, match=r"holds blk\.2\.attn_k\.bias"):
        locate(str(write_gguf(tmp_path / "spare.gguf", model, more={"blk.2.attn_k.bias": spare[0]})), None)


def fused(path, whole, *pieces):
    """Returns the tensors by which a file with fused tensors differs from this one."""
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    changes = {}
    for first in (name for name in stored if f".{pieces[0]}." in name):
        names = [first.replace(pieces[0], piece) for piece in pieces]
        changes |= dict.fromkeys(names)
        changes[first.replace(pieces[0], whole)] = np.concatenate([stored[name] for name in names])
    return changes


def test_fused_queries_keys_and_values_must_have_exactly_the_models_rows(tmp_path):
    model = saved(tmp_path, "llama")
    more = fused(write_gguf(tmp_path / "apart.gguf", model), "attn_qkv", "attn_q", "attn_k", "attn_v")
    np.testing.assert_allclose(*logits(write_gguf(tmp_path / "fused.gguf", model, more=more), model), atol=3e-4)
    for rows in (99, 101):
        wrong = more | {"blk.1.attn_qkv.bias": np.ones(rows, np.float32)}
        with pytest.raises(StartupError, match=f"has {rows} rows, but its metadata implies 100"):
            locate(str(write_gguf(tmp_path / "wrong.gguf", model, more=wrong)), None)


def test_layers_that_predict_further_tokens_are_ignored(tmp_path):
    model = saved(tmp_path, "glm4_moe")
    metadata = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    more = dict.fromkeys(["blk.2.attn_norm.weight", "blk.2.nextn.enorm.weight"], np.ones(60, np.float32))
    path = write_gguf(tmp_path / "model.gguf", model, metadata=metadata, more=more)
    np.testing.assert_allclose(*logits(path, model), atol=3e-4)


def test_an_adapter_for_the_checkpoint_fits_a_file_whose_heads_are_reordered_and_fused(tmp_path):
    model = saved(tmp_path, "qwen3_5_text")
    apart = write_gguf(tmp_path / "apart.gguf", model)
    more = fused(apart, "attn_qkv_gate", "attn_qkv", "attn_gate") | fused(
        apart, "ssm_beta_alpha", "ssm_beta", "ssm_alpha"
    )
    path = write_gguf(tmp_path / "fused.gguf", model, more=more)
    lora = save_lora(tmp_path, tmp_path / "lora")
    ids = list(range(60))
    with open_backend(path, lora_rank=4) as backend:
        add_lora(backend, 0, locate(str(path), None), lora)
        np.testing.assert_allclose(all_logits(backend, ids, lora=0), peft_logits(tmp_path, lora, ids), atol=0.02)


@pytest.mark.parametrize("kind", [Kind.Q8_0, Kind.Q3_K], ids=lambda kind: kind.name)
def test_quantized_columns_follow_their_value_heads(tmp_path, kind):
    """Q8_0's blocks can be moved. Q3_K's share a scale with those of other heads, so its inputs are reordered."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 8, "linear_value_head_dim": 32}
    model = save_random(tmp_path, "qwen3_5_text", "float32", **DELTA_NET | heads)
    path = write_gguf(tmp_path / "model.gguf", model, lambda name: kind if "ssm_out" in name else Kind.F32)
    folder = locate(str(path), None)
    needed = tensors(read_model(folder))
    source = GgufWeights(folder, needed)
    [weight] = [each for each in needed if "linear_attn.out_proj" in each.name]
    assert source.format_of(weight).reordered == (kind is Kind.Q3_K)
    found = dequantize(source.read(weight)[:], source.format_of(weight))
    np.testing.assert_array_equal(found, model.state_dict()[weight.name].numpy())
