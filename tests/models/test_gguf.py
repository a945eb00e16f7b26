"""GGUF files, against the gguf package's own decoding and against transformers."""

import io
import json

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers

from benchmarks.backend import all_logits, divergence
from benchmarks.quality import TEXT as PROSE
from forebay.errors import StartupError
from forebay.models.gguf import vocabulary
from forebay.models.gguf.blocks import KINDS
from forebay.models.hub import locate
from tests.support.checkpoints import GPT2, SMOL, hub_folder, save_random
from tests.support.engines import open_backend
from tests.support.gguf_files import Kind, encoded, smol_vocabulary, write_gguf
from tests.support.server import HELLO, forebay, serving

IDS = np.random.default_rng(0).integers(0, 211, 150).tolist()
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
TEXT = "It's 2026-12-25;  naïve   cafés cost $1234.50\n\n\t😀 日本語 <|im_end|><|endoftext|> I'LL go "


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.models.gguf.folder.cache_folder", lambda: tmp_path / "cache")


def logits(path, model, **precision):
    with open_backend(path, **precision) as backend:
        return model(torch.tensor([IDS])).logits[0].detach().numpy(), all_logits(backend, IDS)


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.split])
def test_blocks_decode_as_the_gguf_package_decodes_them(name):
    data = encoded(np.random.default_rng(0).normal(size=(5, 512)).astype(np.float32), Kind[name])
    blocks, kept = KINDS[name].decode(data), KINDS[name].format
    factors, expected = blocks.factors.astype(np.float32), gguf.dequantize(data, Kind[name])
    scales = np.repeat(factors[..., : kept.scales], 32 // kept.scales, axis=-1)
    values = scales * (blocks.codes.astype(np.float32) - kept.zero) + kept.offset * factors[..., -1:]
    rounding = 2**-10 * np.abs(expected).max() * name.endswith("K")  # Of a scale and an offset, to float16.
    np.testing.assert_allclose(values.reshape(5, 512), expected, rtol=0, atol=rounding)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 18}),
        ("gpt2", {}),
    ],
)
def test_every_family(tmp_path, family, config):
    model = save_random(tmp_path, family, "float32", **config)
    np.testing.assert_allclose(*logits(write_gguf(tmp_path / "model.gguf", model), model), atol=3e-4)


@pytest.mark.parametrize("scaling", ["llama3", "yarn"])
def test_scaled_rotary_embeddings(tmp_path, scaling):
    own = {"factor": 4.0, "original_max_position_embeddings": 175}
    own |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if scaling == "llama3" else {}
    model = save_random(tmp_path, dtype="float32", rope_parameters={"rope_type": scaling, "rope_theta": 5000.0} | own)
    divisors = (5000 ** -(np.arange(5) / 5) / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    yarn = {
        f"llama.rope.scaling.{k}": v for k, v in {"type": "yarn", "factor": 4.0, "original_context_length": 175}.items()
    }
    extra = {"metadata": yarn} if scaling == "yarn" else {"more": {"rope_freqs.weight": divisors}}
    np.testing.assert_allclose(*logits(write_gguf(tmp_path / "model.gguf", model, **extra), model), atol=3e-4)


def test_a_file_of_mixed_kinds_stays_quantized(tmp_path):
    kinds = {
        "q_": "Q4_K",
        "k_": "Q4_K",
        "v_": "Q6_K",
        "o_": "Q5_K",
        "gate": "Q4_0",
        "up": "Q8_0",
        "down": "BF16",
        "embed": "F16",
    }
    model = save_random(tmp_path, dtype="float32", **WIDE)
    path = write_gguf(
        tmp_path / "blob", model, lambda name: Kind[next((v for k, v in kinds.items() if f".{k}" in name), "Q6_K")]
    )
    assert divergence(*logits(path, model)) < 1e-3
    with open_backend(path) as backend:
        assert backend.footprint.weights < 1.1 * path.stat().st_size
    with pytest.raises(StartupError, match=r"quantized already.*--quantize"), open_backend(path, quantize="int4"):
        pass


def test_a_server_takes_its_tokenizer_and_template_from_the_file(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    path, tokenizer = (
        write_gguf(tmp_path / "my model.gguf", model, metadata=smol_vocabulary()),
        transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL)),
    )
    with serving(path, "--threads", 1, "--max-model-len", 200) as server:
        assert server.post("/tokenize", prompt=TEXT)["tokens"] == tokenizer.encode(TEXT)
        prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)[0].tolist()
        assert prompt + server.chat().choices[0].token_ids == expected
    assert "weights" in forebay("plan", path)[1]


def test_gpt2s_vocabulary():
    stored = json.loads((hub_folder(GPT2) / "tokenizer.json").read_text())["model"]
    words = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(stored["vocab"], key=stored["vocab"].get),
        "merges": stored["merges"],
    }
    words["token_type"] = [1] * (len(stored["vocab"]) - 1) + [3]
    built = vocabulary.tokenizer({f"tokenizer.ggml.{key}": value for key, value in words.items()})
    assert built.encode(TEXT).ids == transformers.AutoTokenizer.from_pretrained(hub_folder(GPT2)).encode(TEXT)


def test_a_sentencepiece_vocabulary():
    settings = {"model_type": "bpe", "vocab_size": 900, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.split(". ")),
        model_writer=(file := io.BytesIO()),
        remove_extra_whitespaces=False,
        minloglevel=2,
        **settings,
    )
    oracle, ids = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()), range(900)
    words = {
        "model": "llama",
        "tokens": oracle.id_to_piece(list(ids)),
        "scores": oracle.get_score(list(ids)),
        "bos_token_id": 1,
    }
    words["token_type"] = [2, 3, 3, *(6 if oracle.is_byte(id) else 1 for id in ids[3:])]
    built = vocabulary.tokenizer({f"tokenizer.ggml.{key}": value for key, value in words.items()})
    for text in (TEXT, " " + PROSE[:2000]):
        assert built.encode(text).ids == oracle.encode(text, add_bos=True)
        assert built.decode(oracle.encode(text)) == text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metadata": {"llama.expert_count": 8}}, "mixture of experts"),
        ({"metadata": {"tokenizer.ggml.pre": "other"}}, "tokenizer.ggml.pre is 'other'"),
        ({"metadata": {"split.count": 3}}, "--merge"),
        ({"metadata": {"llama.feed_forward_length": 9}}, "metadata implies"),
        ({"more": {"blk.0.extra.weight": np.ones(4, np.float32)}}, "blk.0.extra.weight"),
        ({"kind_of": lambda name: Kind.TQ2_0}, "stored as TQ2_0"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, change, cause):
    path = write_gguf(tmp_path / "model.gguf", save_random(tmp_path, dtype="float32", **WIDE), **change)
    with pytest.raises(StartupError, match=cause):
        locate(str(path), None)


def test_a_file_is_described_again_when_it_or_the_cache_changes(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", save_random(tmp_path / "source", dtype="float32"))
    sound = (index := locate(str(path), None) / "gguf.json").read_bytes()
    for damage in index.unlink, lambda: index.write_bytes(sound.replace(b'"offset":', b'"offset":1')):
        damage()
        assert (locate(str(path), None) / "gguf.json").read_bytes() == sound
    with pytest.raises(StartupError, match=r"Name one, such as .*model\.gguf"):
        locate(str(tmp_path), None)
    for damaged in (path.read_bytes()[:-100], b"version 1 of a pointer to a large file"):
        path.write_bytes(damaged)
        with pytest.raises(StartupError, match="cut off, damaged or not GGUF"):
            locate(str(path), None)


def test_descriptions_are_few_and_need_no_cache(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "model.gguf", save_random(tmp_path / "source", dtype="float32"))
    monkeypatch.setattr("forebay.models.gguf.folder.MOST_FOLDERS", 1)
    (tmp_path / "cache/gguf/old/config.json").mkdir(parents=True)
    cached = locate(str(path), None)
    assert list(cached.parent.iterdir()) == [cached]
    monkeypatch.setattr("forebay.models.gguf.folder.cache_folder", lambda: path)
    assert (locate(str(path), None) / "gguf.json").read_bytes() == (cached / "gguf.json").read_bytes()
    monkeypatch.setattr("tempfile.tempdir", str(path))
    with pytest.raises(StartupError, match=r"Cannot write to .* or to TMPDIR.*FOREBAY_CACHE_DIR"):
        locate(str(path), None)
