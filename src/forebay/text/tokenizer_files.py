"""Builds a `tokenizers.Tokenizer` from a model folder, so that it gives the ids that transformers' AutoTokenizer gives.

tokenizer.json is not the whole story: the files beside it declare more tokens, and the tokenizer class that they name
overrules parts of it. Their add_bos_token and add_eos_token count for nothing, here as there: the post-processor in
tokenizer.json decides.
"""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from forebay.errors import StartupError
from forebay.models.json_files import read_settings
from forebay.models.reading import how_to_restore, read_text

_CLASS_OF_MODEL = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
# Tokens that the vocabulary lacks get their ids in this order, ahead of any with other names.
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by name."""
    tokenizer = _parse(folder / "tokenizer.json")
    settings = read_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_settings(folder / "special_tokens_map.json")
    try:
        class_name = _class_name(tokenizer, settings, read_settings(folder / "config.json"))
        _apply_class(tokenizer, class_name, settings)
        named = _named_tokens(_DEFAULT_TOKENS.get(class_name, {}) | settings)
        _add_tokens(tokenizer, _numbered_tokens(tokenizer, settings, folder), named, settings)
        tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(
            f"tokenizer_config.json, special_tokens_map.json or added_tokens.json in {folder} "
            f"has a malformed entry ({error!r}). {how_to_restore(folder)}"
        ) from error
    return tokenizer, {name: token.content for name, token in named.items()}


def _parse(path: Path) -> Tokenizer:
    source = read_text(
        path,
        "Download the model again. If it comes without this file, make one with transformers: "
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder).",
    )
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"{path} is damaged: {error}. {how_to_restore(path)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE | models.Unigram):
        tokenizer.model._resize_cache(0)  # Clients could fill its cache of words with 80 MiB that no account covers.
    return tokenizer


def _class_name(tokenizer: Tokenizer, settings: dict[str, Any], model: dict[str, Any]) -> str:
    """The class that AutoTokenizer would choose; empty where it distrusts the one declared."""
    model_type = model.get("model_type", "")
    declared = settings.get("tokenizer_class") or model.get("tokenizer_class") or _CLASS_OF_MODEL.get(model_type, "")
    name: str = declared.removesuffix("Fast")
    if model_type in ("mistral", "phi3") or (
        name == "LlamaTokenizer" and isinstance(tokenizer.decoder, decoders.ByteLevel)
    ):
        return ""
    return name


def _apply_class(tokenizer: Tokenizer, class_name: str, settings: dict[str, Any]) -> None:
    """These two classes keep the vocabulary and merges of tokenizer.json, but split text in their own way."""
    prefix_space = settings.get("add_prefix_space")
    if class_name == "GPT2Tokenizer":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif class_name == "LlamaTokenizer":
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        strip = decoders.Strip(" ", left=0 if scheme == "never" else 1)
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip]
        )


def _token(entry: str | dict[str, Any], **flags: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry} | flags)


def _named_tokens(settings: dict[str, Any]) -> dict[str, AddedToken]:
    entries = dict.fromkeys(_STANDARD_NAMES) | {name: settings[name] for name in settings if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        entries |= extra
    return {name: _token(entry, special=True) for name, entry in entries.items() if isinstance(entry, str | dict)}


def _numbered_tokens(tokenizer: Tokenizer, settings: dict[str, Any], folder: Path) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in settings:
        return {int(number): _token(entry) for number, entry in settings["added_tokens_decoder"].items()}
    special = {token.content for token in _unnamed_tokens(settings)}
    listed = read_settings(folder / "added_tokens.json")
    tokens = {number: _token(text, special=text in special) for text, number in listed.items()}
    return tokens | dict(tokenizer.get_added_tokens_decoder())


def _unnamed_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    entries = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return [_token(entry, special=True) for entry in entries] if isinstance(entries, list) else []


def _add_tokens(
    tokenizer: Tokenizer, numbered: dict[int, AddedToken], named: dict[str, AddedToken], settings: dict[str, Any]
) -> None:
    tokens = [numbered[number] for number in sorted(numbered)]
    has_name = {token.content for token in named.values()}
    for token in tokens:
        if token.content in has_name:
            token.special = True
    # Adding a token again would overwrite the flags of its fuller declaration.
    known = {token.content for token in (*tokens, *tokenizer.get_added_tokens_decoder().values())}
    tokens += [token for token in (*named.values(), *_unnamed_tokens(settings)) if token.content not in known]
    tokenizer.add_tokens(tokens)
