"""Encoder-decoders on the PyTorch back end: against transformers, and bit for bit however their work is cut."""

import copy

import numpy as np
import peft
import pytest
import torch
from msgspec.structs import replace

from benchmarks.backend import divergence, page_tables
from forebay.backends.protocol import Chunk, SamplingParams
from forebay.backends.torch import sizes
from forebay.backends.torch.devices import Device
from forebay.engine.loop import Engine
from forebay.engine.messages import EncoderInput, Ids
from tests.support.devices import DEVICES, DTYPES, GPU, ON_GPU, Metered, loader_for, open_torch, triton_device
from tests.support.encoder_decoders import ENCODER_DECODERS, encode, expected_logits, save_encoder_decoder
from tests.support.engines import answer, complete, generate
from tests.support.loras import add_lora

INPUT = np.random.default_rng(0).integers(0, 211, 600).tolist()
OUTPUT = np.random.default_rng(1).integers(0, 211, 60).tolist()


def logits_after(backend, ids, output, cuts=(), **fields):
    """The chunks of both stacks get the `fields`."""
    named = encode(backend, ids, 2, cuts, **fields) | fields
    tables = page_tables(backend, len(output))
    backend.submit([Chunk([*output, 0], 0, len(output), tables, scored=range(len(output)), **named)])()
    return backend.buffers.logits[: len(output)].cpu().numpy().copy()


def check(backend, oracle, ids, output, slack=1):
    """The back end may be no further from float32 than transformers is at 16 bits."""
    narrow = copy.deepcopy(oracle).to(backend.buffers.dtype)
    with torch.no_grad():
        theirs = narrow(torch.tensor([ids]), decoder_input_ids=torch.tensor([output])).logits[0].float().numpy()
    exact = expected_logits(oracle, ids, output)
    assert 0 < divergence(exact, logits_after(backend, ids, output)) < slack * divergence(exact, theirs) < 0.01


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_every_family_and_option(tmp_path, name):
    oracle = save_encoder_decoder(tmp_path, name, "float16")
    check(open_torch(tmp_path, Device()), oracle, INPUT[:150], OUTPUT)


@pytest.mark.gpu
def test_on_the_triton_kernels(tmp_path):
    oracle = save_encoder_decoder(tmp_path, "flan-t5", DTYPES[-1], num_layers=1, num_decoder_layers=1)
    check(open_torch(tmp_path, triton_device()), oracle, INPUT[: 600 if ON_GPU else 13], OUTPUT[:7], slack=1.5)


def test_an_mlp_may_exceed_the_range_of_float16(tmp_path):
    oracle = save_encoder_decoder(tmp_path, "flan-t5", "float16")
    peaks = []
    for name, module in oracle.named_modules():
        if name.endswith(("wi_0", "wi_1")):
            module.weight.data *= 256
        elif name.endswith(".wo"):
            module.register_forward_hook(lambda _, x, out: peaks.append(min(x[0].abs().max(), out.abs().max())))
    oracle.save_pretrained(tmp_path)
    exact = expected_logits(oracle, INPUT[:50], OUTPUT)
    assert min(peaks) > torch.finfo(torch.float16).max
    found = logits_after(open_torch(tmp_path, Device(), dtype="float16"), INPUT[:50], OUTPUT)
    assert divergence(exact, found) < 1e-4


def test_an_adapter_and_prefixes_change_both_stacks_as_in_peft(tmp_path):
    oracle = save_encoder_decoder(tmp_path, "flan-t5", "float16")
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(oracle, config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    prefix = torch.randn(6, 60)
    with torch.no_grad():
        source, target = (torch.cat([prefix, oracle.shared(torch.tensor(ids[6:]))]) for ids in (INPUT[:70], OUTPUT))
        expected = adapted(inputs_embeds=source[None], decoder_inputs_embeds=target[None]).logits[0].numpy()
    backend = open_torch(tmp_path, Device(), lora_rank=4)
    add_lora(backend, 0, tmp_path, tmp_path / "lora")
    fields = {"lora": 0, "embedded_positions": range(6), "embeddings": prefix.numpy().tobytes()}
    found = logits_after(backend, INPUT[:70], OUTPUT, cuts=(1, 5), **fields)
    assert divergence(expected, found) < 1e-3 * divergence(expected, logits_after(backend, INPUT[:70], OUTPUT))


@pytest.mark.parametrize("kind", ["stream", GPU])
@pytest.mark.parametrize("name", ["flan-t5", "bart"])
def test_bits_depend_on_neither_cuts_nor_graphs_nor_neighbours(tmp_path, name, kind, few_graphs):
    """The longest input exceeds a step, and the shortest are graphs unless they are cut."""
    save_encoder_decoder(tmp_path, name, "bfloat16")
    backend = open_torch(tmp_path, DEVICES[kind](), batch_invariant=True)
    for length, cuts in (600, (1, 13, 29, 47)), (70, (2, 5, 8)), (3, (1, 3)):
        whole = logits_after(backend, INPUT[:length], OUTPUT[:5])
        backend.buffers.kv.pages[:20] = np.nan
        assert np.isfinite(whole).all()
        assert np.array_equal(logits_after(backend, INPUT[:length], OUTPUT[:5], cuts), whole)

    params = SamplingParams(repetition_penalty=1.3, seed=1)
    requests = [
        replace(generate(id, [backend.shape.decoder_start], 5, params, logprobs=2), encoder=EncoderInput(Ids(ids)))
        for id, ids in enumerate([INPUT[:9], INPUT[5:300], INPUT[100:165]])
    ]
    alone = [answer(complete(Engine(backend, 32, 8), [each])[each.id], each) for each in requests]
    together = complete(Engine(backend, 32, 8), requests, steps_between=1)
    assert [answer(together[each.id], each) for each in requests] == alone


def test_loading_measures_the_workspace_of_an_encoder_that_is_wider_than_its_decoder(tmp_path, few_graphs, monkeypatch):
    monkeypatch.setattr(sizes, "GPU_STEP_TOKENS", 1024)
    save_encoder_decoder(tmp_path, "bart", "bfloat16", encoder_layers=1, encoder_ffn_dim=3000)
    with Metered(256 << 20) as device:
        loaded = loader_for(tmp_path, device).load()
        used = device.memory_used()
        encode(loaded.backend, INPUT, 2, cuts=(10, 20))
    assert device.memory_used() == used
    assert loaded.footprint.gpu.workspace > 2 * 1024 * 3000 * 2
