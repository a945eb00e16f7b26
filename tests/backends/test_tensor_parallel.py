"""Any number of ranks gives the bits of one, and each rank holds only its slice. The ranks here are threads."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import astuple, replace
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.shapes import SHAPES
from forebay.backends import choice
from forebay.backends.loading import BackendConfig
from forebay.backends.protocol import SamplingParams
from forebay.backends.torch.devices import Device, check_gpu_count
from forebay.bench.limits import Limits
from forebay.config.options import Options, Placement
from forebay.engine.loop import Engine
from forebay.engine.messages import (
    AddPromptEmbeds,
    BeamChoice,
    Beams,
    EncoderInput,
    Ids,
    LoraRef,
    ProcessedLogits,
    PromptEmbedsRef,
)
from forebay.models.sharding import Shard
from forebay.runtime.errors import StartupError
from tests.models import test_quantized_models as quantized
from tests.support.checkpoints import DELTA_NET, FAMILIES, MAMBA, SPECIAL_TOKENS, save_encoder, save_random
from tests.support.devices import loader_for
from tests.support.encoder_decoders import save_encoder_decoder
from tests.support.engines import answer, complete, generate
from tests.support.loras import add_lora, save_lora
from tests.support.mixtures import MIXTURES
from tests.support.pooling import vectors
from tests.support.ranks import open_ranks
from tests.support.server import plan

# Four ranks must repeat the two KV heads. Neither the vocabulary nor the MLPs' widths can be divided evenly.
HEADS = {"num_attention_heads": 4, "head_dim": 16}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
KEY_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MODELS = {
    "biases": ("llama", HEADS | {"attention_bias": True, "mlp_bias": True}),
    "fused and transposed": ("gpt2", {"n_embd": 60, "n_head": 4}),
    "ALiBi and interleaved heads": ("bloom", {"num_attention_heads": 4}),
    "shared KV and embeddings by layer": ("gemma4_text", FAMILIES["gemma4"][1] | HEADS),
    "experts and sinks": ("gpt_oss", MIXTURES["gpt_oss"][1] | HEADS),
    "delta net and a gated shared expert": (
        "qwen3_next",
        DELTA_NET | HEADS | KEY_HEADS | EXPERTS | {"shared_expert_intermediate_size": 17},
    ),
    "mamba": (
        "granitemoehybrid",
        MAMBA | {"layer_types": ["mamba", "attention"], "num_attention_heads": 4, "hidden_size": 72},
    ),
}
PROMPT = np.random.default_rng(0).integers(3, 211, 70).tolist()


def answers(backend, lora=False):
    """Run a scored prompt, a soft prompt, beams and perhaps an adapter together."""
    engine = Engine(backend, 80, 8)
    rows = np.random.default_rng(1).standard_normal((4, backend.shape.hidden), np.float32)
    engine.apply(AddPromptEmbeds(1, len(rows), rows.tobytes()))
    sampled = SamplingParams(seed=2**64 - 1, top_p=0.9, repetition_penalty=1.2, logit_bias={5: 1.5})
    requests = [
        generate(0, Ids(PROMPT), 3, SamplingParams(temperature=0), logprobs=5, prompt_logprobs=2),
        generate(1, Ids(PROMPT[:9]), 3, sampled, logprobs=5, embeddings=PromptEmbedsRef(1, len(rows), b"rows")),
        generate(2, Ids(PROMPT[:9]), 3, sampled, logprobs=5),
        generate(3, Ids(PROMPT[:9]), 3, sampled, logprobs=5, adapter=LoraRef(2, b"lora") if lora else None),
        generate(4, Ids(PROMPT[:9]), 3, logprobs=0, beams=Beams(3, 1, (BeamChoice(4, 0),))),
    ]
    if backend.costs.encoder_passes:  # The prompts and the soft prompt are then the encoder's.
        requests = [
            replace(each, prompt=Ids([0, 7]), embeddings=None, encoder=EncoderInput(each.prompt, each.embeddings))
            for each in requests
        ]
    updates = complete(engine, requests)
    found = [answer(updates[request.id], request) for request in requests]
    assert all(each["finish"] == "length" for each in found)
    assert found[1] != found[2] and (found[3] != found[2]) == lora
    alone = replace(requests[2], id=5)  # Without beams beside it, its steps overlap.
    assert answer(complete(engine, [alone])[5], alone) == found[2]
    return found


def weight_bytes(backend):
    weights = backend.buffers.weights
    leaves = tree_leaves([list(each.values()) for each in (weights.linears, weights.norms, weights.vectors)])
    return sum(leaf.untyped_storage().nbytes() for leaf in leaves if torch.is_tensor(leaf))


def check(folder, counts, adapter=None, **options):
    results = {}
    for ranks in (1, *counts):
        with open_ranks(folder, ranks, **options) as (backend, shards):
            if adapter:
                add_lora(backend, 7, folder, adapter, ranks)
                add_lora(backend, 2, folder, adapter, ranks)
                backend.drop_lora(7)
            results[ranks] = answers(backend, bool(adapter)), max(map(weight_bytes, shards))
    expected, whole = results.pop(1)
    for ranks, (found, held) in results.items():
        assert found == expected, ranks
        assert held <= (1 / ranks + 0.1) * whole, ranks


@pytest.mark.parametrize("name", MODELS)
def test_the_same_bits_from_slices(tmp_path, name):
    family, config = MODELS[name]
    save_random(tmp_path, family, **config)
    attention = ["q_proj", "o_proj"]
    targets = {"gpt_oss": attention, "granitemoehybrid": attention, "qwen3_next": ["in_proj_qkvz", "out_proj"]}
    check(tmp_path, [2, 4], save_lora(tmp_path, tmp_path / "lora", target_modules=targets.get(family, "all-linear")))


@pytest.mark.parametrize(("name", "counts"), [("flan-t5", [2, 4]), ("bart", [2])])
def test_encoder_decoders(tmp_path, name, counts):
    save_encoder_decoder(tmp_path, name)
    check(tmp_path, counts, save_lora(tmp_path, tmp_path / "lora"))


@pytest.mark.parametrize(
    ("family", "config"),
    [("bert", {}), ("modernbert", {"local_attention": 20, **dict.fromkeys(SPECIAL_TOKENS, 1)})],
    ids=["bert", "modernbert"],
)
def test_classifiers(tmp_path, family, config):
    save_encoder(tmp_path, family, "bfloat16", "AutoModelForSequenceClassification", **config)
    found = []
    for ranks in 1, 2:
        with open_ranks(tmp_path, ranks) as (backend, _):
            found.append(vectors(backend, [PROMPT], second_segment=9))
    assert np.array_equal(*found)


def test_weights_that_are_quantized_while_loading(tmp_path):
    save_random(tmp_path, tie_word_embeddings=True)
    check(tmp_path, [2], quantize="int4")


@pytest.mark.parametrize("case", [quantized.DENSE["gptq-fused"], quantized.MIXTURES["mxfp4"]], ids=["gptq", "mxfp4"])
def test_quantized_checkpoints(tmp_path, case):
    folder, _ = quantized.save_quantized(tmp_path, "float16", *case)
    check(folder, [2])


def test_followers_go_on_from_the_tokens_that_a_post_processor_chose(folder):
    def run(ranks):
        requests = [generate(id, Ids(PROMPT[:9]), 4, logprobs=2, post_processed=not id) for id in range(2)]
        with open_ranks(folder, ranks) as (backend, _):
            engine = Engine(backend, 8, 2)
            sampled = []

            def post_process():
                for id, position, values in map(astuple, engine._post_processing.take_logits()):
                    engine.apply(ProcessedLogits(id, position, np.frombuffer(values, np.float32)[::-1].tobytes()))
                sampled.extend(engine._post_processing.advance())

            updates = complete(engine, requests, after_step=post_process)
        return answer(sampled, requests[0]), answer(updates[1], requests[1])

    processed, plain = run(1)
    assert len(processed["tokens"]) == 4 and processed["tokens"] != plain["tokens"]
    assert run(2) == (processed, plain)


def test_every_output_has_one_rank_and_all_ranks_have_as_many():
    for ranks in range(1, 9):
        for count in range(1, 40):
            shares = [[row for run in Shard(rank, ranks).outputs(count) for row in run] for rank in range(ranks)]
            assert {len(share) for share in shares} == {Shard(0, ranks).share(count)}
            rows = np.ravel(shares)
            assert rows[:count].tolist() == list(range(count)) and rows.max() < count


def test_the_host_is_charged_for_all_ranks(folder):
    one, two = (loader_for(folder, Device(), tensor_parallel_size=ranks).footprint for ranks in (1, 2))
    assert one.weights <= two.weights < 1.01 * one.weights
    assert two.page == one.page + 4 * one.layout.page_tokens  # Each rank keeps the tokens' ids.
    assert two.workspace > 2 * one.workspace


def test_a_benchmarks_limits_count_one_ranks_share_of_a_page(folder, monkeypatch):
    loader = loader_for(folder, Device(), tensor_parallel_size=2)
    monkeypatch.setattr(loader, "roofline", lambda: None)
    with open_ranks(folder, 2) as (_, shards):
        assert Limits.measure(loader, 2).page_bytes == shards[0].page_bytes


def test_planning_for_two_gpus(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3.1-8B"]))
    on_small_gpus = partial(plan, tmp_path, "--memory", "16GiB", "--gpu-memory", "14GiB")
    with pytest.raises(StartupError, match="does not fit"):
        on_small_gpus()
    printed = on_small_gpus("--tensor-parallel-size", 2)
    assert "of each of the 2 ranks" in printed and "7,659 MiB" in printed  # That is half of 8,030,261,248 weights.


def test_what_cannot_be_cut_is_refused_by_name(folder, tmp_path, monkeypatch):
    def choose(ranks, draft=None):
        config = BackendConfig(Placement(tensor_parallel_size=ranks), 1, 4, 1 << 28)
        return choice.choose(choice.open_model(folder), draft and choice.open_model(draft), config)

    for ranks in (3, 4):
        with pytest.raises(StartupError, match=r"6 attention heads with 2 KV heads .* Give one of 1, 2, 6"):
            choose(ranks)
    save_random(tmp_path, "gpt2")
    with pytest.raises(StartupError, match="The draft model cannot be cut"):
        choose(2, tmp_path)
    for options, flag in [({"backend": "cpu"}, "--backend cpu"), ({"kv_cache_dir": tmp_path}, "--kv-cache-dir")]:
        with pytest.raises(StartupError, match=f"{flag} .*--tensor-parallel-size"):
            Options(tensor_parallel_size=2, **options)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    check_gpu_count(2, 2)
    with pytest.raises(StartupError, match="needs cuda:3 to cuda:4, but the last GPU here is cuda:3"):
        check_gpu_count(3, 2)
