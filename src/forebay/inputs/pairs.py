"""How a cross-encoder's two texts become one sequence of tokens, and what is cut when they do not fit."""

from dataclasses import dataclass
from typing import Protocol

from forebay.inputs.chat.control_tokens import ControlTokens
from forebay.inputs.tokenizer import Tokenizer
from forebay.models.pooling import PairTemplate


@dataclass(frozen=True)
class PairFrame:
    """The tokens that go before the query, between the two texts, and after the document."""

    opening: list[int]
    middle: list[int]
    closing: list[int]
    second_segment: int | None = None
    """The position at which token type 1 would begin if the query were empty."""

    @property
    def length(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)


class PairFormat(Protocol):
    """The two texts are tokenized apart, so a query is tokenized once for all of its documents."""

    frame: PairFrame

    def encode_query(self, prompt: str | None, query: str) -> list[int]: ...

    def encode_document(self, document: str) -> list[int]: ...

    def fit(self, query: int, document: int, room: int) -> tuple[int, int] | None:
        """Return how many tokens each text keeps so that both fit in `room`, or None if they cannot."""


class TokenizerPairs:
    """A pair as the tokenizer encodes it, such as BERT's `[CLS] query [SEP] document [SEP]`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        sample = tokenizer.backend.encode("a", "a")
        own = [place for place, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        query = own[: len(own) // 2]
        document = own[len(own) // 2 :]
        self.frame = PairFrame(
            opening=sample.ids[: query[0]],
            middle=sample.ids[query[-1] + 1 : document[0]],
            closing=sample.ids[document[-1] + 1 :],
            second_segment=sample.type_ids.index(1) - len(query) if 1 in sample.type_ids else None,
        )

    def encode_query(self, prompt: str | None, query: str) -> list[int]:
        return self._tokenizer.encode((prompt or "") + query, False)

    def encode_document(self, document: str) -> list[int]:
        return self._tokenizer.encode(document, False)

    def fit(self, query: int, document: int, room: int) -> tuple[int, int] | None:
        """Cut the longer text first, as transformers' `longest_first` does. An odd token goes to the longer text."""
        if room < 2:
            return None
        shorter = min(query, document, room // 2)
        longer = min(max(query, document), room - shorter)
        return (longer, shorter) if query > document else (shorter, longer)


class TemplatePairs:
    """A pair inside a prompt that asks a language model to judge it, as Qwen3-Reranker's does.

    Only the template writes added tokens. Any that the instruction, the query or the document spells out stay text.
    """

    def __init__(self, tokenizer: Tokenizer, template: PairTemplate) -> None:
        self._template = template
        self._controls = ControlTokens(tokenizer, set(tokenizer.added_ids), set())
        self.frame = PairFrame(tokenizer.encode(template.prefix, False), [], tokenizer.encode(template.suffix, False))

    def encode_query(self, prompt: str | None, query: str) -> list[int]:
        """The template has a space before the document, and that space belongs to the document's first token."""
        return self._encode(self._template.body(prompt or self._template.instruction, query, "").removesuffix(" "))

    def encode_document(self, document: str) -> list[int]:
        return self._encode(f" {document}")

    def fit(self, query: int, document: int, room: int) -> tuple[int, int] | None:
        """Cut only the document. Cutting the query would remove the template's words that follow it."""
        return (query, min(document, room - query)) if query < room else None

    def _encode(self, text: str) -> list[int]:
        return self._controls.encode(self._controls.token_escaper().text(text), False)
