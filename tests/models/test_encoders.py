import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from forebay.models.pooling import PoolingHead
from forebay.models.pooling_files import MODES
from forebay.models.registry import read_model
from forebay.runtime.errors import StartupError
from tests.support.checkpoints import MINILM, SPECIAL_TOKENS, TEXT, hub_folder, save_encoder, save_pooling
from tests.support.devices import TRITON, open_torch, triton_device
from tests.support.engines import open_backend
from tests.support.pooling import TOLERANCES, opened, texts, vectors

POOLS = {"cls": lambda h: h[0], "mean": lambda h: h.mean(0), "max": lambda h: h.max(0), "lasttoken": lambda h: h[-1]}


@pytest.fixture(params=TOLERANCES)
def kind(request):
    return request.param


def expected(oracle, sequences, mode="mean"):
    with torch.no_grad():
        return np.array([POOLS[mode](oracle(torch.tensor([ids])).last_hidden_state[0].numpy()) for ids in sequences])


def error(backend, oracle, sequences):
    return np.abs(vectors(backend, sequences) - expected(oracle, sequences)).max()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("bert", {"saver": "AutoModelForMaskedLM", "hidden_act": "relu", "type_vocab_size": 3, "layer_norm_eps": 0.01}),
        ("roberta", {"saver": "AutoModelForMaskedLM", "type_vocab_size": 1}),
        ("xlm-roberta", {"pad_token_id": 3, "hidden_act": "gelu_new"}),
    ],
    ids=str,
)
def test_every_family_in_a_batch_and_at_its_full_context(tmp_path, kind, family, config):
    oracle = save_encoder(tmp_path, family, **config)
    context = 700 - (0 if family == "bert" else oracle.config.pad_token_id + 1)
    assert read_model(tmp_path).shape.context == context
    with opened(kind, tmp_path) as backend:
        for sequences in texts(70, 1, 300, 33), texts(context):
            assert error(backend, oracle, sequences) < TOLERANCES[kind]


LOCAL = {"local_attention": 20, "num_hidden_layers": 4, **dict.fromkeys(SPECIAL_TOKENS, 1)}
BIASED = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "global_attn_every_n_layers": 2}
TWO_WAY_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 90, "sliding_window_pattern": 2}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mpnet", {"saver": "AutoModelForMaskedLM"}),
        ("distilbert", {"saver": "AutoModelForMaskedLM", "hidden_dim": 83}),
        ("modernbert", {"saver": "AutoModelForMaskedLM", **LOCAL}),
        ("modernbert", LOCAL | BIASED | {"local_rope_theta": 500.0}),
        ("nomic_bert", {"saver": "AutoModelForMaskedLM"}),
        ("gemma3_text", TWO_WAY_GEMMA | {"head_dim": 10, "num_key_value_heads": 2, "query_pre_attn_scalar": 10}),
    ],
    ids=["mpnet", "distilbert", "modernbert", "modernbert with biases", "nomic_bert", "EmbeddingGemma"],
)
def test_the_other_families_and_their_bits_in_a_batch(tmp_path, kind, family, config):
    """Each token's state is checked through the last one's and the maximum, which a mean over many would hide."""
    oracle = save_encoder(tmp_path, family, **config)
    sequences = texts(30, 1, 540)
    for mode in "max", "lasttoken":
        save_pooling(tmp_path, pooling_mode=mode)
        with opened(kind, tmp_path) as backend:
            found = vectors(backend, sequences)
            assert np.array_equal(found[0], vectors(backend, sequences[:1])[0])
        assert np.abs(found - expected(oracle, sequences, mode)).max() < 2 * TOLERANCES[kind]


def test_nomic_bert_under_either_set_of_names(tmp_path):
    oracle = save_encoder(tmp_path, "nomic_bert", rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    safetensors.torch.save_file(oracle.state_dict(), tmp_path / "model.safetensors")
    older = {"model_type": "nomic_bert", "vocab_size": 211, "n_embd": 60, "n_inner": 83, "n_layer": 2, "n_head": 6}
    older |= {"rotary_emb_base": 300, "activation_function": "swiglu", "max_trained_positions": 99, "prenorm": False}
    (tmp_path / "config.json").write_text(json.dumps(older))
    with opened("cpu", tmp_path) as backend:
        assert backend.shape.context == 99
        assert error(backend, oracle, texts(40)) < TOLERANCES["cpu"]
    (tmp_path / "config.json").write_text(json.dumps(older | {"moe_every_n_layers": 2}))
    with pytest.raises(StartupError, match="moe_every_n_layers"):
        read_model(tmp_path)


@pytest.mark.parametrize("mode", MODES)
def test_every_pooling_mode(tmp_path, kind, mode):
    oracle = save_encoder(tmp_path)
    sequences = texts(40, 1, 7)
    save_pooling(tmp_path, "Normalize", pooling_mode=mode)
    wanted = expected(oracle, sequences, mode)
    with opened(kind, tmp_path) as backend:
        found = vectors(backend, sequences)
    assert np.abs(found * np.linalg.norm(wanted, axis=1)[:, None] - wanted).max() < TOLERANCES[kind]


@pytest.mark.parametrize("device", [TRITON])
@pytest.mark.parametrize(("family", "config"), [("bert", {}), ("modernbert", LOCAL | {"num_hidden_layers": 2})])
def test_the_gpu_kernels(tmp_path, device, family, config):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 99}
    oracle = save_encoder(tmp_path, family, dtype="float16", **sizes, **config)
    assert error(open_torch(tmp_path, triton_device()), oracle, texts(70, 1, 9)) < TOLERANCES["torch"]


def test_a_vector_has_the_same_bits_alone_and_in_a_batch(tmp_path):
    oracle = save_encoder(tmp_path, dtype="bfloat16")
    sequences = texts(270, 3, 65, 1, 32)
    with open_backend(tmp_path) as backend:
        assert error(backend, oracle, sequences) < 0.05  # Its activations may be rounded to 8 bits of precision.
        assert np.array_equal(vectors(backend, sequences), [vectors(backend, [ids])[0] for ids in sequences])


def test_real_weights(kind):
    folder = hub_folder(MINILM)
    assert read_model(folder).head == PoolingHead("mean", normalized=True, max_tokens=256, outputs=384)
    sequences = transformers.AutoTokenizer.from_pretrained(folder)([TEXT, "A weir."]).input_ids
    wanted = expected(transformers.AutoModel.from_pretrained(folder), sequences)
    with opened(kind, folder) as backend:
        found = vectors(backend, sequences)
    assert np.abs(found - wanted / np.linalg.norm(wanted, axis=1)[:, None]).max() < TOLERANCES[kind] / 10


@pytest.mark.parametrize("mode", MODES)
def test_the_flags_of_older_folders(tmp_path, mode):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    flags = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
    save_pooling(tmp_path, **{f"pooling_mode_{flag}": name == mode for name, flag in flags.items()})
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 40, "do_lower_case": true}')
    assert read_model(tmp_path).head == PoolingHead(mode, lower_case=True, max_tokens=40, outputs=768)


def test_the_context_is_the_tuned_length_unless_more_is_asked_for(tmp_path):
    save_encoder(tmp_path)
    save_pooling(tmp_path, pooling_mode="cls")
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 50}')
    assert [read_model(tmp_path, asked).shape.context for asked in (None, 90, 9000)] == [50, 90, 700]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling"}, {"type": "Router"}], "Router"),
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": "../other"}], "inside the model's"),
        ("modules.json", [{"type": "models.StaticEmbedding"}], "StaticEmbedding"),
        ("modules.json", {"type": "models.Transformer"}, "modules.json"),
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": "absent"}], "absent/config.json"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name 'query'"),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "'cls', 'mean'"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, "max_tokens"),
        ("1_Pooling/config.json", {"pooling_mode_mean_sqrt_len_tokens": True}, "mean_sqrt_len_tokens"),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "max_seq_length"),
    ],
)
def test_other_pooling_is_refused_by_name(tmp_path, file, content, cause):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    save_pooling(tmp_path, pooling_mode="mean")
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=cause):
        read_model(tmp_path)


def test_local_attention_has_the_same_bits_on_any_number_of_threads(tmp_path):
    save_encoder(tmp_path, "modernbert", "bfloat16", **LOCAL | {"local_attention": 520})
    found = []
    for threads, sequences in (1, texts(660)), (5, texts(660, 33)):
        with open_backend(tmp_path, threads=threads) as backend:
            found.append(vectors(backend, sequences)[0])
    assert np.array_equal(*found)
