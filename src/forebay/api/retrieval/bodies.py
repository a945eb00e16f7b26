"""Request bodies. Null is the same as leaving a field out, and unknown fields are ignored."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from forebay.api.openai.embeddings import read_truncation
from forebay.api.openai.fields import convert, refuse
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import ModelInput, ModelRequest, Pair, Pooling, Quirks
from forebay.serving.retrieval import make_pairs
from forebay.serving.service import ModelService

Count = Annotated[int, Meta(ge=0)]
"""0 means no limit."""
Texts = str | Annotated[list[str], Meta(min_length=1)]
Inputs = str | Annotated[list[Any], Meta(min_length=1)]


class RetrievalBody(Struct, kw_only=True):
    """The fields that all these routes take. Truncation and activation each have vLLM's name and TEI's."""

    model: str | None = None
    priority: int | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncate: bool | None = None
    use_activation: bool | None = None
    raw_scores: bool | None = None
    truncation_side: Any = None
    truncation_direction: Any = None
    chat_template_kwargs: Any = None

    def refuse_unimplemented(self) -> None:
        refuse("truncation_side", self.truncation_side, "right")
        refuse("truncation_direction", self.truncation_direction, "right", "Right")
        refuse("chat_template_kwargs", self.chat_template_kwargs, {})

    @property
    def raw(self) -> bool:
        return self.raw_scores is True or self.use_activation is False

    def task(self) -> Pooling:
        return Pooling(self.priority or 0, prompt_name=self.prompt_name)

    def request(
        self, service: ModelService, inputs: Sequence[ModelInput], field: str, truncates: bool = True
    ) -> ModelRequest:
        """`truncates` is the route's default for an input that is too long."""
        truncate_to = read_truncation(self.truncate_prompt_tokens, service)
        if truncate_to is None and (truncates if self.truncate is None else self.truncate):
            truncate_to = service.limits.max_model_len
        quirks = Quirks(input_field=field, truncation_setting="truncate to true")
        return ModelRequest(inputs=inputs, task=self.task(), truncate_to=truncate_to, quirks=quirks)


class PairsBody(RetrievalBody, kw_only=True):
    instruction: str | None = None
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None

    def task(self) -> Pooling:
        return Pooling(
            self.priority or 0,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            max_query_tokens=self.max_tokens_per_query,
            max_document_tokens=self.max_tokens_per_doc,
        )


class Rerank(PairsBody, kw_only=True):
    query: str
    documents: Annotated[list[str | dict[str, Any]], Meta(min_length=1)] | None = None
    top_n: Count | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_chunks_per_doc: Any = None
    relevant_spans: Any = None

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        refuse("max_chunks_per_doc", self.max_chunks_per_doc, 1)
        refuse("relevant_spans", self.relevant_spans)

    def document_texts(self) -> list[str]:
        if self.documents is None:
            raise InvalidRequest("documents is required. Send a list of texts.", "documents")
        fields = dict.fromkeys(self.rank_fields or ["text"])
        order = {name: place for place, name in enumerate(fields)}
        return [_document_text(each, order, index) for index, each in enumerate(self.documents)]


def _document_text(document: str | dict[str, Any], order: dict[str, int], index: int) -> str:
    """An object gives its one ranked field, or a line for each of several. `order` has each ranked field's place."""
    if isinstance(document, str):
        return document
    names = sorted(filter(order.__contains__, document), key=order.__getitem__)
    if not names or not all(isinstance(document[name], str) for name in names):
        field = f"documents[{index}]"
        raise InvalidRequest(f"{field} needs a string in its field text, or in those that rank_fields names.", field)
    text: str = document[names[0]] if len(order) == 1 else "\n".join(f"{name}: {document[name]}" for name in names)
    return text


class RerankEither(Rerank, kw_only=True):
    """The body of /rerank, which is TEI's if it has `texts`."""

    texts: Annotated[list[str], Meta(min_length=1)] | None = None
    return_text: bool | None = None


class ScorePairs(PairsBody, kw_only=True):
    """vLLM has several names for each of the two sides."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    def pairs(self) -> tuple[list[Pair], str]:
        """Return the pairs, and the name of the field that has the documents."""
        queries, _ = self._one_of("queries", "text_1", "data_1")
        documents, field = self._one_of("documents", "text_2", "data_2", "items")
        return make_pairs(queries, documents, field), field

    def _one_of(self, *names: str) -> tuple[list[str], str]:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequest(f"Give exactly one of {', '.join(names)}.", given[-1] if given else names[0])
        value = getattr(self, given[0])
        return [value] if isinstance(value, str) else value, given[0]


class Classify(RetrievalBody, kw_only=True):
    input: Inputs
    add_special_tokens: bool | None = None


class TeiEmbed(RetrievalBody, kw_only=True):
    inputs: Inputs
    normalize: bool | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        refuse("use_activation", self.use_activation, True)


class TeiPredict(RetrievalBody, kw_only=True):
    inputs: Inputs

    def batch(self) -> tuple[list[ModelInput], bool]:
        """Return the inputs, and whether they came as a batch. A list of two strings is one pair."""
        if isinstance(self.inputs, str):
            return [self.inputs], False
        is_batch = isinstance(self.inputs[0], list)
        given = convert(self.inputs, list[list[str]] if is_batch else list[str], "inputs")
        inputs: list[ModelInput] = []
        for texts in given if is_batch else [given]:
            if len(texts) not in (1, 2):
                raise InvalidRequest(
                    f'An input has {len(texts)} texts, but must be a text or a pair. Write a batch as [["a"], ["b"]].',
                    "inputs",
                )
            inputs.append(Pair(*texts) if len(texts) == 2 else texts[0])
        return inputs, is_batch
