"""Loads a model folder's tokenizer.json, which alone decides how text is split. Some families may have older files.

The other files name the special tokens, and may declare tokens that it lacks. Their tokenizer_class, legacy,
add_prefix_space, add_bos_token and add_eos_token change no ids. transformers rebuilds some tokenizers from the class,
which drops steps that the model was trained with, such as SmolLM2's splitting of digits. The one correction
here is T5's, where transformers is the one that agrees with the training.
"""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from forebay.inputs.older_tokenizers import from_merges, from_sentencepiece, from_word_pieces
from forebay.models.files import TOKENIZER, WORD_PIECES, how_to_restore, read_settings, read_text, tokenizer_files
from forebay.runtime.errors import StartupError

_CLASS_OF_MODEL = {
    "gpt2": "GPT2Tokenizer",
    "bart": "BartTokenizer",
    **dict.fromkeys(("t5", "mt5", "umt5"), "T5Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
}
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_T5_CLASSES = "T5Tokenizer", "MT5Tokenizer"
_T5_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_DEFAULT_TOKENS = {
    **dict.fromkeys(_T5_CLASSES, _T5_TOKENS),
    "BartTokenizer": _T5_TOKENS | {"bos_token": "<s>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": _QWEN_TOKENS,
    "Qwen3_5Tokenizer": _QWEN_TOKENS,
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
# Tokens that the vocabulary lacks get their ids in this order, ahead of any with other names.
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_IF_MISSING = (
    "Download the model again. If it comes without this file, make one with transformers: "
    "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the tokenizer, and its special tokens by name."""
    settings = read_settings(folder / "tokenizer_config.json")
    tokenizer = _parse(folder, settings)
    if "added_tokens_decoder" not in settings:
        settings |= read_settings(folder / "special_tokens_map.json")
    try:
        class_name = _class_name(settings, read_settings(folder / "config.json"))
        if class_name in _T5_CLASSES:
            _strip_trailing_spaces(tokenizer)
        named = _named_tokens(_default_tokens(tokenizer, class_name) | settings)
        _add_tokens(tokenizer, _numbered_tokens(settings, folder), named, settings)
        tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(
            f"tokenizer_config.json, special_tokens_map.json or added_tokens.json in {folder} "
            f"has a malformed entry ({error!r}). {how_to_restore(folder)}"
        ) from error
    return tokenizer, {name: token.content for name, token in named.items()}


def _parse(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    paths = [folder / name for name in tokenizer_files(folder)]
    try:
        match paths:
            case [pieces] if pieces.name == WORD_PIECES and pieces.exists():
                tokenizer = from_word_pieces(pieces, settings)
            case [model] if model.name != TOKENIZER and model.exists():
                tokenizer = from_sentencepiece(model, settings)
            case [vocabulary, merges] if vocabulary.exists():
                tokenizer = from_merges(vocabulary, merges, settings)
            case _:
                tokenizer = Tokenizer.from_str(read_text(folder / TOKENIZER, _IF_MISSING))
    except StartupError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        damaged = " or ".join(map(str, paths))
        raise StartupError(f"{damaged} is damaged: {error}. {how_to_restore(paths[0])}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE | models.Unigram):
        tokenizer.model._resize_cache(0)  # Clients could fill its cache of words with 80 MiB that no account covers.
    return tokenizer


def _class_name(settings: dict[str, Any], model: dict[str, Any]) -> str:
    declared = settings.get("tokenizer_class") or model.get("tokenizer_class")
    name: str = declared or _CLASS_OF_MODEL.get(model.get("model_type", ""), "")
    return name.removesuffix("Fast")


def _strip_trailing_spaces(tokenizer: Tokenizer) -> None:
    """SentencePiece drops whitespace at the end of a text and before a special token. Flan-T5's file does not."""
    if tokenizer.normalizer is not None and isinstance(tokenizer.model, models.Unigram):
        tokenizer.normalizer = normalizers.Sequence([tokenizer.normalizer, normalizers.Strip(left=False, right=True)])


def _default_tokens(tokenizer: Tokenizer, class_name: str) -> dict[str, str]:
    """The special tokens that a folder may leave unnamed, because its tokenizer class in transformers names them."""
    defaults = _DEFAULT_TOKENS.get(class_name, {})
    return {name: token for name, token in defaults.items() if tokenizer.token_to_id(token) is not None}


def _token(entry: str | dict[str, Any], **flags: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry} | flags)


def _named_tokens(settings: dict[str, Any]) -> dict[str, AddedToken]:
    entries = dict.fromkeys(_STANDARD_NAMES) | {name: settings[name] for name in settings if name.endswith("_token")}
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, dict):
        entries |= extra
    return {name: _token(entry, special=True) for name, entry in entries.items() if isinstance(entry, str | dict)}


def _numbered_tokens(settings: dict[str, Any], folder: Path) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in settings:
        return {int(number): _token(entry) for number, entry in settings["added_tokens_decoder"].items()}
    special = {token.content for token in _unnamed_tokens(settings)}
    listed = read_settings(folder / "added_tokens.json")
    return {number: _token(text, special=text in special) for text, number in listed.items()}


def _unnamed_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    entries = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return [_token(entry, special=True) for entry in entries] if isinstance(entries, list) else []


def _add_tokens(
    tokenizer: Tokenizer, numbered: dict[int, AddedToken], named: dict[str, AddedToken], settings: dict[str, Any]
) -> None:
    in_file = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    tokens = [numbered[number] for number in sorted(numbered)]
    special = {token.content for token in (*named.values(), *tokens) if token.special}
    tokens += [*in_file.values(), *named.values(), *_unnamed_tokens(settings)]
    # The first declaration of a token decides how it is matched, unless tokenizer.json has one.
    declared: dict[str, AddedToken] = {}
    for token in tokens:
        declared.setdefault(token.content, in_file.get(token.content, token))
    for token in declared.values():
        if token.content in special:
            token.special = True
    tokenizer.add_tokens(list(declared.values()))
