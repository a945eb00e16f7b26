"""Checkpoints as trainers leave them answer as in transformers, and those for other tasks are refused by name."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forebay.backends.choice import open_model
from forebay.backends.protocol import CostModel
from forebay.models.hub import locate
from forebay.models.registry import read_model
from forebay.models.weights import extents
from forebay.models.weights.checkpoint import open_weights
from forebay.runtime.errors import StartupError
from tests.models.test_against_transformers import WIDE, error
from tests.models.test_encoders import expected, texts, vectors
from tests.support.checkpoints import GEMMA, save_encoder, save_pooling, save_random
from tests.support.engines import open_backend

IDS = list(range(5, 45))
EMBEDDINGS = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, save_random(folder, "llama", "float32", tie_word_embeddings=True)


@pytest.fixture
def oracle(original):
    return original[1]


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def retensor(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in change(load_file(path)).items()}
    save_file(tensors, path, {"format": "pt"})


def refusal(folder):
    with pytest.raises(StartupError) as caught:
        open_model(locate(str(folder), None))
    return str(caught.value)


def test_the_class_name_that_fsdp_leaves(folder, oracle):
    configure(folder, architectures=["FSDPLlamaForCausalLM"])
    assert error(folder, oracle, IDS) < WIDE


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("gpt2", {}), ("gemma3_text", GEMMA)])
def test_a_tied_model_saved_without_its_head(tmp_path, family, config):
    oracle = save_random(tmp_path / "whole", family, "float32", tie_word_embeddings=True, **config)
    oracle.base_model.save_pretrained(tmp_path / "headless")
    assert error(tmp_path / "headless", oracle, IDS) < WIDE


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"_forward_module.model.{name}",
        lambda name: f"pretrained_model.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: name.replace(".mlp", "._orig_mod.mlp"),
        lambda name: name.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
    ],
)
def test_the_names_that_wrappers_add(folder, oracle, rename):
    retensor(folder, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    assert error(folder, oracle, IDS) < WIDE


def test_a_value_head_and_equal_copies_are_left_out(folder, oracle):
    head = {"v_head.summary.weight": torch.ones(1, 60), "v_head.summary.bias": torch.ones(1)}
    retensor(folder, lambda t: t | head | {"lm_head.weight": t[EMBEDDINGS], f"module.{EMBEDDINGS}": t[EMBEDDINGS]})
    model = read_model(folder)
    assert model.head.output == model.embedding.tokens
    assert error(folder, oracle, IDS) < WIDE


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", "model.embeddings.position_ids"),
        ("llama", "vision_tower.fc1.weight"),
        ("gpt2", "transformer.h.0.attn.masked_bias"),
        ("gpt2", "multi_modal_projector.linear.weight"),
        ("bert", "embeddings.position_ids"),
    ],
)
def test_any_family_leaves_out_derived_buffers_and_vision_parts(tmp_path, family, name):
    (save_encoder if family == "bert" else save_random)(tmp_path, family)
    retensor(tmp_path, lambda tensors: tensors | {name: torch.ones(4)})
    assert open_weights(tmp_path, read_model(tmp_path)).files


def test_a_family_leaves_out_the_tensors_that_it_declares(tmp_path):
    save_encoder(tmp_path, "bert")
    retensor(tmp_path, lambda tensors: tensors | {"cls.predictions.bias": torch.ones(4)})
    model = read_model(tmp_path)
    assert open_weights(tmp_path, model).files
    with pytest.raises(StartupError, match=r"hold cls\.predictions\.bias, which the model .* has no use for"):
        open_weights(tmp_path, replace(model, ignored_tensors=()))


def test_a_head_that_was_trained_under_a_config_that_ties_it(folder, monkeypatch):
    def with_head(tensors):
        head = tensors[EMBEDDINGS].clone()
        head[-1, -1] += 1  # Only the last chunk differs.
        return tensors | {"lm_head.weight": head}

    monkeypatch.setattr(extents, "CHUNK_VALUES", 1000)
    retensor(folder, with_head)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert not torch.equal(oracle.lm_head.weight, oracle.model.embed_tokens.weight)
    assert error(folder, oracle, IDS) < WIDE


def test_a_whole_file_is_served_beside_a_stale_index(folder, oracle):
    index = folder / "model.safetensors.index.json"
    for content in "{", json.dumps({"weight_map": {EMBEDDINGS: "model-00001-of-00001.safetensors"}}):
        index.write_text(content)
        assert error(folder, oracle, IDS) < WIDE


def test_a_whole_file_beside_shards_is_served_only_if_they_agree(folder, oracle):
    oracle.save_pretrained(folder, max_shard_size="100KB")
    assert (folder / "model.safetensors").exists() and len(list(folder.glob("model-*.safetensors"))) > 1
    assert error(folder, oracle, IDS) < WIDE
    retensor(folder, lambda tensors: tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]})
    assert "a whole set of shards, with different weights" in refusal(folder)


def test_an_encoder_with_its_pretraining_heads_and_the_old_names_of_its_norms(tmp_path):
    def old(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    oracle = save_encoder(tmp_path, saver="AutoModelForPreTraining")
    retensor(tmp_path, lambda tensors: {old(name): tensor for name, tensor in tensors.items()})
    with open_backend(tmp_path, activations="float32") as backend:
        np.testing.assert_allclose(vectors(backend, texts(9)), expected(oracle, texts(9)), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lm_head.bias", "no use for"),
        ("lm_head.dense.weight", "no use for"),
        ("pooler.dense.weight", "no use for"),
        ("module.model.norm.weight", "the same weight, with different values"),
        ("model.layers.0.mlp.up_proj.lora_A.default.weight", "not merged"),
        ("score.weight", "a classifier, a reward model or a reranker"),
        ("v_head.weight", "a classifier, a reward model or a reranker"),
        ("value_head.weight", "a classifier, a reward model or a reranker"),
    ],
)
def test_weights_that_would_change_the_answer_are_named(folder, name, cause):
    configure(folder, architectures=["LlamaModel"])
    retensor(folder, lambda tensors: tensors | {name: torch.full([60], 3.0)})
    message = refusal(folder)
    assert name in message and cause in message


def test_an_adapter_beside_the_weights_is_named(folder):
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").touch()
    assert "both whole weights and an adapter" in refusal(folder)
    (folder / "model.safetensors").unlink()
    assert "only an adapter" in refusal(folder)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_classifier_is_refused_if_its_config_does_not_name_its_class(tmp_path, family):
    save_encoder(tmp_path, family, saver="AutoModelForSequenceClassification", num_labels=1)
    configure(tmp_path, architectures=None)
    assert "a reranker" in refusal(tmp_path)


def test_an_untied_model_saved_without_its_head_is_refused(tmp_path):
    save_random(tmp_path / "whole").model.save_pretrained(tmp_path / "headless")
    assert "saved without its head" in refusal(tmp_path / "headless")


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "LlamaModel"])
def test_a_decoder_that_embeds_is_not_served_as_a_generator(folder, architecture):
    configure(folder, architectures=[architecture])
    save_pooling(folder, "Normalize", pooling_mode="lasttoken")
    assert CostModel.of(read_model(folder)).pools
