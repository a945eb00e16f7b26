"""Model folders with every kind of tokenizer that the supported models use."""

import json
from pathlib import Path

import tokenizers
from hypothesis import settings, strategies
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.checkpoints import GPT2, SMOL

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
FRAGMENTS = ["the", " water", " ", "  ", "\n", "12", "é", "水", "🌊", "\ufffd", "<s>", "</s>", "<|im_end|>", "<思 考>"]
TEXTS = strategies.lists(strategies.sampled_from(FRAGMENTS) | strategies.text(max_size=3), max_size=10).map("".join)

CORPUS = ["the water waits in the basin until the turbines can take it, café 12 and then  the water flows"] * 4
HUB = {"smollm2": SMOL, "gpt2": GPT2}


def sentencepiece(metaspace: bool = False, byte_fallback: bool = True) -> tokenizers.Tokenizer:
    """Llama 2 adds the opening space in a normalizer, and Mistral in a pre-tokenizer."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=70, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    fallback = [f"<0x{byte:02X}>" for byte in range(256) if byte_fallback]
    pieces = ["<unk>", "<s>", "</s>", *fallback, *learnt["vocab"], "▁▁"]
    merges = [*map(tuple, learnt["merges"]), ("▁", "▁")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    backend.add_special_tokens(pieces[:3])
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps) if byte_fallback else decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend


def byte_level() -> tokenizers.Tokenizer:
    """Like Llama 3's, with a post-processor that adds BOS."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<think>", "<思 考>"])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return backend


def write_folder(folder: Path, backend: tokenizers.Tokenizer, model_type: str = "llama", **config) -> Path:
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


BUILT = {
    "llama2": lambda folder: write_folder(folder, sentencepiece(), tokenizer_class="LlamaTokenizer"),
    "mistral": lambda folder: write_folder(
        folder, sentencepiece(True), "mistral", tokenizer_class="LlamaTokenizer", unk_token="<unk>"
    ),
    "metaspace": lambda folder: write_folder(folder, sentencepiece(True, byte_fallback=False)),
    "llama3": lambda folder: write_folder(folder, byte_level()),
}
