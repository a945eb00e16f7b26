"""Builds the tokenizer of a checkpoint that has no tokenizer.json, as transformers does from the same files."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forebay.runtime.errors import StartupError

DEFAULT_SENTINELS = 100
"""T5's tokenizer appends this many `<extra_id_N>` tokens, unless its settings say otherwise, as mT5's do."""


def from_sentencepiece(path: Path, settings: dict[str, Any]) -> Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    proto = ModelProto.FromString(path.read_bytes())
    if proto.trainer_spec.model_type != TrainerSpec.UNIGRAM or not proto.pieces:
        raise ValueError("it is not a Unigram model")
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(settings.get("extra_ids", DEFAULT_SENTINELS)))]
    pieces = [(each.piece, each.score) for each in proto.pieces] + [(sentinel, 0.0) for sentinel in sentinels]
    tokenizer = Tokenizer(models.Unigram(pieces, proto.trainer_spec.unk_id, byte_fallback=False))
    if proto.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    kinds = ModelProto.SentencePiece
    tokenizer.add_special_tokens([*(each.piece for each in proto.pieces if each.type == kinds.CONTROL), *sentinels])
    tokenizer.add_tokens(
        [AddedToken(each.piece, normalized=False) for each in proto.pieces if each.type == kinds.USER_DEFINED]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", tokenizer.token_to_id("</s>"))]
    )
    return tokenizer


def from_merges(vocabulary: Path, merges: Path, settings: dict[str, Any]) -> Tokenizer:
    prefix_space = bool(settings.get("add_prefix_space"))
    tokenizer = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    ids = tokenizer.get_vocab()
    tokenizer.post_processor = processors.RobertaProcessing(
        ("</s>", ids["</s>"]), ("<s>", ids["<s>"]), add_prefix_space=prefix_space
    )
    if "<mask>" in ids:  # It stands for a word together with the space before it.
        tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    return tokenizer


def from_word_pieces(vocabulary: Path, settings: dict[str, Any]) -> Tokenizer:
    tokenizer_class = str(settings.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")
    if tokenizer_class not in ("BertTokenizer", "DistilBertTokenizer"):
        raise StartupError(
            f"{vocabulary} is for a {tokenizer_class}, which Forebay does not implement. Choose a model that has a "
            "tokenizer.json."
        )
    tokenizer = Tokenizer(models.WordPiece.from_file(str(vocabulary), unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    ids = tokenizer.get_vocab()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    tokenizer.add_special_tokens([token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token in ids])
    return tokenizer
