"""A GGUF file's vocabulary as a tokenizer.json and a tokenizer_config.json."""

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forebay.errors import StartupError
from forebay.models.gguf.config import Json, under

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN = ("llama-bpe", "llama3", "llama-v3"), ("qwen2", "deepseek-r1-qwen")
SPLITTERS = "gpt-2", "smollm", *_LLAMA3, *_QWEN
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPECIAL = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}


def tokenizer(metadata: Json) -> Tokenizer:
    words = under("tokenizer.ggml.", metadata)
    if (kind := words.get("model")) not in ("gpt2", "llama"):
        raise StartupError(f"Its tokenizer is {kind!r}, and Forebay reads gpt2 and llama.")
    pieces = words["tokens"]
    built = (_byte_level if kind == "gpt2" else _sentence_piece)(words, {piece: id for id, piece in enumerate(pieces)})
    kinds = zip(pieces, words.get("token_type", ()), strict=False)
    built.add_tokens(
        [AddedToken(piece, special=_SPECIAL[own], normalized=False) for piece, own in kinds if own in _SPECIAL]
    )
    adds = {
        "bos": words.get("add_bos_token", kind == "llama" or words.get("pre") in _LLAMA3),
        "eos": words.get("add_eos_token"),
    }
    added = [(name, words[f"{name}_token_id"]) for name in adds if adds[name]]
    specials = [{"id": name, "ids": [id], "tokens": [pieces[id]]} for name, id in added]
    template = ["bos"] * bool(adds["bos"]) + ["$A"] + ["eos"] * bool(adds["eos"])
    built.post_processor = processors.TemplateProcessing(single=template, special_tokens=specials)
    return built


def tokenizer_config(metadata: Json) -> Json:
    words, templates = under("tokenizer.ggml.", metadata), under("tokenizer.chat_template.", metadata)
    if "tokenizer.chat_template" in metadata:
        templates["default"] = metadata["tokenizer.chat_template"]
    named = {
        name: words["tokens"][words[f"{key}_token_id"]] for name, key in _NAMED.items() if f"{key}_token_id" in words
    }
    return {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": templates} | named


def _byte_level(words: Json, ids: dict[str, int]) -> Tokenizer:
    if (splitter := words.get("pre")) not in SPLITTERS:
        raise StartupError(f"Its tokenizer.ggml.pre is {splitter!r}, and Forebay knows {', '.join(SPLITTERS)}.")
    merges = [tuple(merge.split(" ")) for merge in words["merges"]]
    built = Tokenizer(models.BPE(ids, merges, ignore_merges=splitter in _LLAMA3))
    steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Digits(individual_digits=True)] * (splitter == "smollm")
    if own_rule := splitter in (*_LLAMA3, *_QWEN):
        steps = [pre_tokenizers.Split(Regex(_WORDS % (r"\p{N}" if splitter in _QWEN else r"\p{N}{1,3}")), "isolated")]
    if splitter in _QWEN:
        built.normalizer = normalizers.NFC()
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not own_rule)
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence([*steps, letters]), decoders.ByteLevel()
    return built


def _sentence_piece(words: Json, ids: dict[str, int]) -> Tokenizer:
    """It has scores in place of merges: any two pieces join, in the order of the score of what they make."""
    ranked = sorted(ids, key=lambda piece: -words["scores"][ids[piece]])
    cuts = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    unknown, prefix = words["tokens"][words.get("unknown_token_id", 0)], words.get("add_space_prefix", True)
    built = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    built.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=int(prefix)),
    ]
    built.decoder = decoders.Sequence(steps)
    return built
