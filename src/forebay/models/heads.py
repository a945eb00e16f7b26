"""Decides whether a checkpoint generates, embeds or classifies, and gives its model the head for that."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from forebay.models import pooling_files
from forebay.models.config import SERVED_TASKS, Count, unsupported
from forebay.models.files import TOKENIZER, how_to_restore, parse, read_settings, read_text
from forebay.models.layers import Weight
from forebay.models.model import LanguageHead, Model
from forebay.models.pooling import Dense, LogOdds, PairTemplate, PoolingHead, ScoreActivation
from forebay.runtime.errors import StartupError

CLASSIFIER = "ForSequenceClassification"
_CHAT_TEMPLATE = "chat_template.jinja"
_JUDGE = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
QWEN3_RERANKER = PairTemplate(
    prefix=f'<|im_start|>system\n{_JUDGE} Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n",
    suffix="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    instruction="Given a web search query, retrieve relevant passages that answer the query",
)
"""The prompt that the model was trained on. Its original checkpoint does not hold it."""


class _LabelConfig(msgspec.Struct):
    id2label: dict[str, str | int | float | bool] | None = None
    num_labels: Count = 2
    problem_type: str | None = None
    pad_token_id: int | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        names = self.id2label or {}
        return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(len(names) or self.num_labels))


class _Answers(msgspec.Struct):
    yes: int
    no: int


class _TokenizerModel(msgspec.Struct):
    vocab: _Answers


class _TokenizerFile(msgspec.Struct):
    model: _TokenizerModel


def asks_for_pooling(folder: Path, config: dict[str, Any]) -> bool:
    """Returns whether the folder shows that the model gives vectors, even if its family is one of decoders."""
    return bool(pooling_files.module_kinds(folder)) or _names_classifier(config) or _is_qwen3_reranker(folder, config)


def head_files(folder: Path) -> list[str]:
    """Returns the patterns of the files, other than config.json, that building the folder's head reads."""
    config = read_settings(folder / "config.json")
    if "LogitScore" in pooling_files.module_kinds(folder) or _is_qwen3_reranker(folder, config):
        return [*pooling_files.FILES, TOKENIZER, _CHAT_TEMPLATE]
    return pooling_files.FILES


def with_head(
    model: Model, folder: Path, config: dict[str, Any], classifier: Callable[[int], PoolingHead] | None
) -> Model:
    """Returns a family's model with the checkpoint's head. `classifier` builds an encoder's for so many labels."""
    kinds = pooling_files.module_kinds(folder)
    if isinstance(model.head, LanguageHead) and model.causal and not asks_for_pooling(folder, config):
        return model
    if model.encoder:
        raise StartupError(f"This encoder-decoder is an embedding model, a classifier or a reranker. {SERVED_TASKS}")
    fields = parse(config if _names_classifier(config) else {}, _LabelConfig)
    is_reranker = _is_qwen3_reranker(folder, config)
    head = PoolingHead(outputs=model.shape.hidden)  # As in sentence-transformers, a bare encoder gets the mean.
    if _names_classifier(config) and kinds in ([], ["Transformer"]):
        count = len(fields.labels)
        head = (classifier or partial(_score_head, model, fields))(count)
        head = replace(head, labels=fields.labels, outputs=count)
    elif is_reranker and "Pooling" not in kinds:
        head = _yes_or_no_head(model, folder)
    elif kinds:
        head = pooling_files.read_modules(folder, head)
    if model.causal and head.mode != "lasttoken":
        raise StartupError(
            f"This decoder has the pooling mode {head.mode}, but Forebay pools only a decoder's last token. "
            "Use a model that has lasttoken."
        )
    if kinds or head.classifies:
        head = pooling_files.read_input_settings(folder, head)
    if head.classifies:
        activation = pooling_files.named_activation(folder, config) or _usual_activation(head, fields)
        head = replace(head, activation=activation)
    if is_reranker and head.task == "rerank":
        # Its later revisions name the identity for sentence-transformers, but hold the same weights as the first.
        head = replace(head, activation="sigmoid", template=QWEN3_RERANKER)
    positions = model.shape.context
    context = min(config.get("max_model_len") or head.max_tokens or positions, positions)
    return replace(model, head=replace(head, norm=model.head.norm), shape=replace(model.shape, context=context))


def _names_classifier(config: dict[str, Any]) -> bool:
    names = parse(config.get("architectures") or [], list[str], "architectures in config.json")
    return any(name.endswith(CLASSIFIER) for name in names)


def _usual_activation(head: PoolingHead, config: _LabelConfig) -> ScoreActivation:
    if head.outputs == 1 or config.problem_type == "multi_label_classification":
        return "sigmoid"
    return "identity" if config.problem_type == "regression" else "softmax"


def _score_head(model: Model, config: _LabelConfig, labels: int) -> PoolingHead:
    """Returns the classifier that transformers puts on every decoder."""
    score = Dense.named("score", model.shape.hidden, labels, bias=False)
    return PoolingHead("lasttoken", layers=(score,), pad_id=config.pad_token_id)


def _is_qwen3_reranker(folder: Path, config: dict[str, Any]) -> bool:
    """The original checkpoint's files are those of a chat model, so only its name tells. Later ones hold the prompt."""
    if config.get("model_type") != "qwen3":
        return False
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    if re.search("qwen3[-_]reranker", name, re.IGNORECASE):
        return True
    file = folder / _CHAT_TEMPLATE
    template = (
        read_text(file) if file.exists() else read_settings(folder / "tokenizer_config.json").get("chat_template")
    )
    return _JUDGE in str(template)


def _yes_or_no_head(model: Model, folder: Path) -> PoolingHead:
    assert isinstance(model.head, LanguageHead)
    [output] = model.head.output.weights
    path = folder / TOKENIZER
    try:
        answers = msgspec.json.decode(read_text(path), type=_TokenizerFile).model.vocab
    except msgspec.DecodeError as error:
        raise StartupError(f"Cannot find the tokens yes and no in {path}: {error}. {how_to_restore(path)}") from None

    def row(token: int) -> Weight:
        if not 0 <= token < model.shape.vocab:
            raise unsupported("vocab_size", model.shape.vocab, f"It must include the tokenizer's token {token}.")
        return Weight(output.name, (1, model.shape.hidden), before=token, after=model.shape.vocab - token - 1)

    return PoolingHead("lasttoken", outputs=1, layers=(LogOdds(row(answers.yes), row(answers.no)),), labels=("yes",))
