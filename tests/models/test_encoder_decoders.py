"""T5 and BART on the CPU back end: transformers' numbers, the same bits however the encoder is cut, and loading."""

import json
import random
import re
import shutil
from collections import defaultdict
from itertools import count, pairwise

import numpy as np
import peft
import pytest
import torch
import transformers

from benchmarks.backend import all_logits
from forebay.backends.protocol import Chunk, CostModel, EncoderChunk, SamplingParams
from forebay.engine.loop import Engine
from forebay.engine.messages import (
    AddPromptEmbeds,
    BeamChoice,
    Beams,
    Cancel,
    EncoderInput,
    Ids,
    PromptEmbedsRef,
    Resize,
)
from forebay.models.model import tensors
from forebay.models.registry import build_model, read_model
from forebay.models.weights.checkpoint import open_weights
from forebay.models.weights.gguf.architectures import find_architecture
from forebay.runtime.errors import StartupError
from tests.models.test_against_transformers import NARROW, WIDE, rewrite_config
from tests.models.test_trainer_checkpoints import configure, refusal, retensor
from tests.support import quantized
from tests.support.checkpoints import TEXT, hub_folder
from tests.support.encoder_decoders import ENCODER_DECODERS, encode, expected_logits, save_encoder_decoder, tiles
from tests.support.engines import answer, complete, generate, open_backend
from tests.support.loras import add_lora

RNG = np.random.default_rng(0)
INPUT = RNG.integers(0, 211, 600).tolist()
"""It is longer than a step, so the back end has to cut it."""
OUTPUT = RNG.integers(0, 211, 150).tolist()
FIRST_PAGE = 20
"""The decoder takes the pages below this."""
SHARED = "shared.weight"
ENCODER = "encoder.embed_tokens.weight"
DECODER = "decoder.embed_tokens.weight"
HEAD = "lm_head.weight"


def logits(backend, ids, cuts=()):
    return all_logits(backend, OUTPUT, **encode(backend, ids, FIRST_PAGE, cuts))


def error(folder, oracle, ids=INPUT[:45], **options):
    with open_backend(folder, activations="float32", **options) as backend:
        return np.abs(logits(backend, ids) - expected_logits(oracle, ids, OUTPUT)).max()


def reloaded(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ENCODER_DECODERS}
    return {name: (folder, save_encoder_decoder(folder, name)) for name, folder in folders.items()}


@pytest.fixture
def saved(originals, tmp_path):
    """Gives a copy of an entry's folder, and its oracle."""
    return lambda name: (shutil.copytree(originals[name][0], tmp_path / name), originals[name][1])


def test_flan_t5_gives_transformers_greedy_tokens():
    folder = hub_folder("google/flan-t5-small")
    oracle = reloaded(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(f"{task}: {TEXT[:190]}") for task in ("Translate to German", "Summarize")]
    greedy = SamplingParams(temperature=0)
    requests = [generate(id, [0], 24, greedy, encoder=EncoderInput(Ids(prompt))) for id, prompt in enumerate(prompts)]
    with open_backend(folder) as backend:
        updates = complete(Engine(backend, 32, 2), requests)
    for id, prompt in enumerate(prompts):
        tokens = answer(updates[id])["tokens"]
        # One pass over the whole output gives the oracle's greedy choice at every position.
        assert len(tokens) == 24 and tokens == expected_logits(oracle, prompt, [0, *tokens[:-1]]).argmax(-1).tolist()


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_every_family_and_option(originals, name):
    assert error(*originals[name], INPUT) < WIDE
    assert error(*originals[name], INPUT[:1]) < WIDE


@pytest.mark.parametrize("family", ["t5", "mt5", "umt5", "bart"])
def test_a_field_that_config_json_leaves_out_has_transformers_default(family):
    assert build_model({"model_type": family}) == build_model(transformers.AutoConfig.for_model(family).to_dict())


@pytest.mark.parametrize("name", ["flan-t5", "bart-scaled"])
def test_prefixes_replace_the_embeddings_of_either_stack(originals, name):
    folder, oracle = originals[name]
    ids = INPUT[:80]
    rows = 38  # They span two pages, which different steps embed.
    prefixes = torch.randn(2, rows, 60, generator=torch.Generator().manual_seed(0))
    fields = [{"embedded_positions": range(rows), "embeddings": prefix.numpy().tobytes()} for prefix in prefixes]
    with torch.no_grad():
        inputs = torch.cat([prefixes[0], oracle.get_encoder().embed_tokens(torch.tensor(ids[rows:]))])
        outputs = torch.cat([prefixes[1], oracle.get_decoder().embed_tokens(torch.tensor(OUTPUT[rows:45]))])
        expected = oracle(inputs_embeds=inputs[None], decoder_inputs_embeds=outputs[None]).logits[0].numpy()
    with open_backend(folder) as backend:
        encoded = encode(backend, ids, FIRST_PAGE, cuts=[1], **fields[0])
        found = all_logits(backend, OUTPUT[:45], **encoded, **fields[1])
    assert np.abs(found - expected).max() < WIDE


@pytest.mark.parametrize(("name", "options"), [("flan-t5", {"dtype": "bfloat16"}), ("bart", {"quantize": "int8"})])
def test_the_same_bits_however_inputs_are_cut_and_batched(originals, name, options):
    rng = np.random.default_rng(0)
    inputs = [INPUT, INPUT[:512], INPUT[5:70], INPUT[:32], INPUT[9:10]]
    with open_backend(originals[name][0], threads=1, **options) as backend:
        alone = [logits(backend, ids) for ids in inputs]
    with open_backend(originals[name][0], **options) as backend:
        for steps in 1, 2, 5, 23:
            backend.kv.pages[:100].view(np.uint8)[:] = 0xFF  # Every float that has not been written is NaN.
            pages = iter(rng.permutation(range(FIRST_PAGE, 100)).tolist())
            tables = [[next(pages) for _ in range(0, len(ids), backend.page_tokens)] for ids in inputs]
            totals = [tiles(backend, ids) for ids in inputs]
            cuts = [pairwise([0, *sorted(rng.integers(0, total, steps - 1).tolist()), total]) for total in totals]
            for spans in zip(*cuts, strict=True):
                chunks = [EncoderChunk(*each, *span) for *each, span in zip(inputs, tables, spans, strict=True)]
                backend.encode([chunk for chunk in chunks if chunk.start < chunk.end])
                backend.run([])
            for ids, table, expected in zip(inputs, tables, alone, strict=True):
                found = all_logits(backend, OUTPUT, encoder_table=table, encoder_length=len(ids))
                assert np.array_equal(found, expected)


def test_decoders_of_several_inputs_share_the_step_that_encodes_them(originals):
    inputs = [INPUT[:300], *(INPUT[index : 2 * index] for index in range(1, 70))]  # More than the back end's sequences.
    with open_backend(originals["flan-t5"][0]) as backend:
        tables = [range(100 + 10 * index, 100 + 10 * index - (-len(ids) // 32)) for index, ids in enumerate(inputs)]
        decoded = [0, 0, 0, 1, 40, 69]
        alone = [logits(backend, inputs[index])[:2] for index in decoded]
        backend.encode(
            [EncoderChunk(ids, table, 0, tiles(backend, ids)) for ids, table in zip(inputs, tables, strict=True)]
        )
        fields = [{"encoder_table": tables[index], "encoder_length": len(inputs[index])} for index in decoded]
        backend.run([Chunk(OUTPUT, 0, 2, [[page]], scored=range(2), **own) for page, own in enumerate(fields)])
        assert np.array_equal(backend.logits.buffer[:12, :211], np.vstack(alone))


def random_request(rng, id):
    """It may have beams, and a prefix for both stacks. Inputs often repeat, so requests share their pages."""
    source = INPUT[: rng.choice([600, 590, 300, 33, 32, 1])]
    beams = Beams(3, 1, (BeamChoice(id, 0),)) if rng.random() < 0.3 else None
    params = SamplingParams(temperature=0) if beams else SamplingParams(seed=id)
    fields = {"logprobs": 1, "beams": beams, "client": id % 3}
    if rng.random() < 0.6:
        return generate(id, [0], rng.choice([1, 5, 70]), params, encoder=EncoderInput(Ids(source)), **fields)
    encoder = EncoderInput(Ids([0] * 40 + source), PromptEmbedsRef(1, 40, b"prefix"))
    embeddings = PromptEmbedsRef(1, 34, b"prefix", first_row=40)
    return generate(id, [0] * 35, rng.choice([1, 5, 40]), params, encoder=encoder, embeddings=embeddings, **fields)


@pytest.mark.parametrize("name", ["flan-t5", "bart"])
def test_the_same_bits_in_a_tight_pool_that_is_resized_in_the_middle_of_encoders(originals, name):
    rng = random.Random(name)
    requests = [random_request(rng, id) for id in range(24)]
    rows = np.random.default_rng(0).normal(size=(74, 60)).astype(np.float32)

    def start(backend, pages):
        engine = Engine(backend, pages, 6, lookup=True, clock=count(step=0.001).__next__)
        engine.apply(AddPromptEmbeds(1, len(rows), rows.tobytes()))
        return engine

    with open_backend(originals[name][0], threads=1) as backend:
        alone = {each.id: answer(complete(start(backend, 100), [each])[each.id], each) for each in requests}
        engine = start(backend, 64)
        engine.step_time.work_budget = lambda owed, streaming: owed + rng.choice([5, 100, 400])
        pending = list(requests)
        updates = defaultdict(list)
        interrupted = 0
        while pending or not engine.idle:
            if pending and rng.random() < 0.2:
                engine.apply(pending.pop())
            running = engine.scheduler.running
            encoding = [id for id, each in running.items() if any(beam.encoder_gap for beam in each.beams)]
            if rng.random() < 0.1:
                engine.apply(Resize(rng.choice([32, 64]), 32))
                interrupted += any(id not in running for id in encoding)
            elif encoding and not interrupted:  # Chance alone might never preempt an encoder.
                engine.apply(Resize(32, 32))
                interrupted += any(id not in running for id in encoding)
                engine.apply(Resize(64, 32))
            elif encoding and (len(alone) == len(requests) or rng.random() < 0.02):
                engine.apply(Cancel(encoding[0]))
                del alone[encoding[0]]
            for update in engine.step():
                updates[update.id].append(update)
    assert {id: answer(updates[id], requests[id]) for id in alone} == alone
    assert interrupted and len(requests) / 2 < len(alone) < len(requests)


def test_the_cost_of_encoding_is_its_multiply_adds_however_it_is_cut():
    costs = CostModel.of(build_model({"model_type": "t5", "num_layers": 3, "num_decoder_layers": 2}))
    square = 512 * 512
    decoder = 2 * 14 * square - 9 * square  # The last layer's final product and its MLP belong to the head.
    expected = 100 * (3 * 12 * square + 2 * 2 * square + 3 * 2 * 512 * 100) / decoder
    assert costs.encoding(100, 32, 0, 20) == pytest.approx(expected)
    assert sum(costs.encoding(100, 32, *span) for span in pairwise([0, 3, 4, 15, 20])) == pytest.approx(expected)
    assert costs.work(0, 1, 0, 100) - costs.work(0, 1, 0) == pytest.approx(2 * 2 * 512 * 100 / decoder)


@pytest.mark.parametrize("name", ["flan-t5", "bart"])
def test_a_lora_adapter_changes_both_stacks_as_in_peft(saved, name):
    folder, _ = saved(name)
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(reloaded(folder), config).eval()
    for tensor, weight in adapted.named_parameters():
        if ".lora_" in tensor:
            weight.data = weight.data.half().float()  # Forebay keeps adapters in float16.
    adapted.save_pretrained(folder / "lora")
    expected = expected_logits(adapted, INPUT[:70], OUTPUT)
    with open_backend(folder, lora_rank=4) as backend:
        add_lora(backend, 0, folder, folder / "lora")
        found = all_logits(backend, OUTPUT, lora=0, **encode(backend, INPUT[:70], FIRST_PAGE, cuts=[4], lora=0))
        assert np.abs(found - expected).max() < NARROW
        assert np.abs(logits(backend, INPUT[:70]) - expected).max() > 1


def test_activations_beyond_the_range_of_float16_do_no_harm(tmp_path):
    save_encoder_decoder(tmp_path, "flan-t5", "float16")
    retensor(tmp_path, lambda stored: {name: each * (100 if "Dense" in name else 1) for name, each in stored.items()})
    oracle = reloaded(tmp_path)
    peaks = []
    oracle.encoder.final_layer_norm.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max()))
    assert error(tmp_path, oracle) < NARROW and peaks[0] > 10 * np.finfo(np.float16).max.item()


def test_a_gated_layer_whose_weights_differ_in_type_is_scaled_once(saved):
    folder, _ = saved("flan-t5")
    retensor(folder, lambda stored: {name: each.half() if "wi_1" in name else each for name, each in stored.items()})
    assert error(folder, reloaded(folder)) < NARROW


@pytest.mark.parametrize(("name", "tied"), [("t5", True), ("flan-t5", False), ("mt5", False)])
def test_a_t5_config_as_transformers_4_writes_it(saved, name, tied):
    folder, oracle = saved(name)
    rewrite_config(folder, ("scale_decoder_outputs", "dense_act_fn", "is_gated_act"), tie_word_embeddings=tied)
    assert error(folder, oracle) < WIDE


@pytest.mark.parametrize("names", [[DECODER], [ENCODER], [HEAD], [SHARED, ENCODER, DECODER, HEAD]])
def test_a_shared_table_is_loaded_once_under_any_of_its_names(saved, names):
    def rename(stored):
        table = stored.pop(SHARED)
        return stored | dict.fromkeys(names, table)

    folder, oracle = saved("t5")
    retensor(folder, rename)
    assert error(folder, oracle) < WIDE
    assert sum(tensor.shape == (211, 60) for tensor in tensors(read_model(folder))) == 1


def test_a_bart_that_was_saved_without_its_head(saved):
    folder, oracle = saved("bart")
    oracle.model.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["BartModel"]
    assert error(folder, reloaded(folder)) < WIDE


def test_an_untied_t5_without_its_head_is_refused(saved):
    folder, _ = saved("flan-t5")
    configure(folder, tie_word_embeddings=False)
    retensor(folder, lambda stored: {name: each for name, each in stored.items() if name != HEAD})
    assert f"lack {HEAD}" in refusal(folder)


@pytest.mark.parametrize("name", ["t5", "flan-t5", "mt5", "bart"])
def test_config_json_alone_tells_a_memory_plan_of_every_table(saved, name):
    folder, _ = saved(name)

    def tables():
        return sum(tensor.shape == (211, 60) for tensor in tensors(read_model(folder)))

    stored = tables()
    (folder / "model.safetensors").unlink()
    assert tables() == stored


@pytest.mark.parametrize("name", ["flan-t5", "bart"])
def test_a_quantized_checkpoint_has_the_formats_that_a_memory_plan_expects(saved, tmp_path, name):
    plain, _ = saved(name)
    folder = tmp_path / "quantized"
    settings = quantized.compressed_config("int-quantized", num_bits=8, strategy="channel")
    projections = r"\.([qkvo]|wi_\d|wo|\w+_proj|fc\d)\.weight$"
    quantized.quantize_folder(
        plain, folder, settings, {projections: quantized.compressed_integers(8, None, packed=False)}
    )
    model = read_model(folder)
    stored, declared = (
        {tensor.name for tensor in tensors(model) if source.format_of(tensor).scales}
        for source in (open_weights(folder, model), open_weights(folder, model, declared=True))
    )
    assert declared == stored == {tensor.name for tensor in tensors(model) if re.search(projections, tensor.name)}


def test_the_start_token_and_the_context(saved):
    folder, _ = saved("t5")
    configure(folder, n_positions=512)
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 7}))
    assert read_model(folder).shape.decoder_start == 7
    assert [read_model(folder, asked).shape.context for asked in (None, 4096)] == [512, 4096]
    assert (
        build_model({"model_type": "bart", "decoder_start_token_id": None, "bos_token_id": 5}).shape.decoder_start == 5
    )


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "t5", "architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ({"model_type": "t5", "feed_forward_proj": "gated-mish"}, "feed_forward_proj"),
        ({"model_type": "t5", "relative_attention_max_distance": 16}, "relative_attention_max_distance"),
        ({"model_type": "t5", "decoder_start_token_id": 32_128}, "decoder_start_token_id"),
        ({"model_type": "bart", "architectures": ["BartForQuestionAnswering"]}, "lacks that head"),
        (
            {"model_type": "bart", "architectures": ["BartForCausalLM"], "is_encoder_decoder": False},
            "is_encoder_decoder",
        ),
        ({"model_type": "bart", "decoder_attention_heads": 7}, "decoder_attention_heads"),
        ({"model_type": "mbart", "is_encoder_decoder": True}, "mbart.*The encoder-decoders that run"),
        ({"model_type": "llama", "is_encoder_decoder": True}, "is_encoder_decoder"),
    ],
)
def test_what_cannot_run_is_refused_by_name(config, named):
    with pytest.raises(StartupError, match=named):
        build_model(config)


def test_a_t5_in_gguf_is_refused_by_name():
    with pytest.raises(StartupError, match="T5 runs only from safetensors"):
        find_architecture("t5")
