"""Turns the inputs of an embedding model, a reranker or a classifier into token ids, as sentence-transformers does."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from forebay.config.sizes import format_size
from forebay.engine.messages import Ids
from forebay.inputs.pairs import PairFormat, TemplatePairs, TokenizerPairs
from forebay.memory.accounts import Account
from forebay.models.pooling import PoolingHead
from forebay.runtime.errors import Code, InvalidRequest, TooLarge, quoted
from forebay.serving.charges import PROMPT_TOKEN_BYTES
from forebay.serving.prompts import PromptBuilder
from forebay.serving.request import ModelRequest, Pair, Pooling, Prompt
from forebay.serving.token_ids import first_unknown_id

MAX_INSTRUCTION_LENGTH = 1024
"""An instruction is tokenized again with each different query, so its characters need a limit."""
QUERY_PROMPTS = ("query",)
DOCUMENT_PROMPTS = "document", "passage", "corpus"
"""sentence-transformers' `encode_query` and `encode_document` look for prompts by these names."""


class _Start(NamedTuple):
    """The first tokens of one text of a pair."""

    ids: Ids
    length: int
    """The number of tokens that were found, which may be more than were kept."""


class PoolingPrompts:
    def __init__(self, builder: PromptBuilder, queue: Account) -> None:
        self._builder = builder
        self._tokenizer = builder.tokenizer
        self._limits = builder.limits
        self._queue = queue

    async def build(self, request: ModelRequest, task: Pooling) -> list[Prompt]:
        context = self._limits.max_model_len
        if request.truncate_to and request.truncate_to > context:
            raise InvalidRequest(
                f"truncate_prompt_tokens is {request.truncate_to}, but the context is {context}. Lower it, or give -1.",
                "truncate_prompt_tokens",
            )
        prompt = self._choose_prompt(task)
        texts = [each for each in request.inputs if isinstance(each, str)]
        pairs = [each for each in request.inputs if isinstance(each, Pair)]
        if self._head.template and len(pairs) < len(request.inputs):
            raise InvalidRequest("This model scores only pairs of a query and a document. Use /v1/rerank.", "model")
        if task.query_count is not None:
            if task.prompt_name is None:
                prompt = self._first_prompt(QUERY_PROMPTS)
            prompts = await self._from_texts(texts[: task.query_count], prompt or "", request)
            prompts += await self._from_texts(texts[task.query_count :], self._first_prompt(DOCUMENT_PROMPTS), request)
        elif texts or pairs:
            of_texts = iter(await self._from_texts(texts, prompt or "", request) if texts else ())
            of_pairs = iter(await self._from_pairs(pairs, prompt, request, task) if pairs else ())
            prompts = [next(of_pairs if isinstance(each, Pair) else of_texts) for each in request.inputs]
        else:
            prompts = self._from_ids(request, task)
        return prompts if self._head.pad_id is None else list(map(self._without_padding, prompts))

    def instruction_bytes(self, request: ModelRequest, task: Pooling) -> int:
        """Return the most that the ids of an instruction take in `build`, which repeats it for each input."""
        tokens = len((task.instruction or "")[:MAX_INSTRUCTION_LENGTH].encode())
        return Ids().itemsize * min(tokens, self._limits.max_model_len) * len(request.inputs)

    @property
    def _head(self) -> PoolingHead:
        assert self._limits.pooling
        return self._limits.pooling

    @cached_property
    def _pair_format(self) -> PairFormat:
        template = self._head.template
        return TemplatePairs(self._tokenizer, template) if template else TokenizerPairs(self._tokenizer)

    def _choose_prompt(self, task: Pooling) -> str | None:
        """Return the text that goes before each text or query."""
        if task.instruction is not None:
            if task.prompt_name is not None:
                raise InvalidRequest("instruction replaces the prompt of prompt_name. Leave one out.", "instruction")
            if len(task.instruction) > MAX_INSTRUCTION_LENGTH:
                raise InvalidRequest(
                    f"instruction has over {MAX_INSTRUCTION_LENGTH} characters. Shorten it.", "instruction"
                )
            return task.instruction
        prompts = self._head.prompts
        name = self._head.default_prompt if task.prompt_name is None else task.prompt_name
        if name is not None and name not in prompts:
            remedy = f"Use {' or '.join(map(repr, prompts))}." if prompts else "It has none, so leave prompt_name out."
            raise InvalidRequest(f"This model has no prompt named {quoted(name)}. {remedy}", "prompt_name")
        return None if name is None else prompts[name]

    def _first_prompt(self, names: Iterable[str]) -> str:
        """Return the first of these prompts that the model has, or else its default prompt, if it has one."""
        prompts = self._head.prompts
        return prompts.get(next((name for name in names if name in prompts), self._head.default_prompt or ""), "")

    def _from_ids(self, request: ModelRequest, task: Pooling) -> list[Prompt]:
        """Ids are a whole encoding already, so the default prompt does not apply to them."""
        if task.prompt_name is not None or task.instruction is not None:
            raise InvalidRequest("A prompt cannot be added to token ids. Send text, or no prompt.", "prompt_name")
        id_lists: Sequence[Any] = request.inputs
        self._check_own_ids(id_lists, request.add_special_tokens, request.quirks.input_field)
        return [self._truncated(ids, request) for ids in id_lists]

    async def _from_texts(self, texts: list[str], prompt: str, request: ModelRequest) -> list[Prompt]:
        def encode(text: str) -> list[int]:
            return self._tokenizer.encode(self._cased(prompt + text), request.add_special_tokens)

        pooled_from = 0
        if prompt and not self._head.include_prompt:
            alone = encode("")
            closes = bool(alone) and alone[-1] in self._tokenizer.special_ids
            pooled_from = len(alone) - closes

        def as_prompt(text: str) -> tuple[Prompt, int]:
            ids = encode(text)
            return self._truncated(ids, request, pooled_from), len(ids)

        return await self._builder.tokenize_starts(texts, as_prompt, request.quirks.input_field, request.truncate_to)

    def _truncated(self, ids: Sequence[int], request: ModelRequest, pooled_from: int = 0) -> Prompt:
        """Keep an input's first tokens, with any closing token last."""
        if not request.truncate_to:
            self._check_length(len(ids), request)
        kept = Ids(ids[: request.truncate_to])
        if request.add_special_tokens and kept and ids[-1] in self._tokenizer.special_ids:
            kept[-1] = ids[-1]
        return Prompt(kept, request.quirks.input_field, pooled_from=min(pooled_from, len(kept) - 1))

    async def _from_pairs(
        self, pairs: list[Pair], prompt: str | None, request: ModelRequest, task: Pooling
    ) -> list[Prompt]:
        field = request.quirks.input_field
        form = self._pair_format
        frame = form.frame
        limit = request.truncate_to or self._limits.max_model_len
        if task.max_query_tokens and self._head.template:
            raise InvalidRequest("This model's template cannot cut a query. Shorten it.", "max_tokens_per_query")
        encode_query = partial(form.encode_query, prompt and self._cased(prompt))
        queries = await self._starts(
            (each.query for each in pairs), encode_query, field, limit, task.max_query_tokens, whole=True
        )
        # Where both texts of a pair are cut, the longer keeps the odd token, so their whole lengths matter.
        whole = any(query.length > limit for query in queries.values())
        documents = await self._starts(
            (each.document for each in pairs), form.encode_document, field, limit, task.max_document_tokens, whole
        )

        prompts = []
        tokens = 0
        for pair in pairs:
            query = queries[pair.query]
            document = documents[pair.document]
            if not request.truncate_to:
                self._check_length(frame.length + query.length + document.length, request)
            kept = form.fit(query.length, document.length, limit - frame.length)
            if not kept:
                raise InvalidRequest(
                    f"A pair may have {limit} tokens, which leaves no room for a document after the query and this "
                    f"model's own {frame.length}. Shorten the query, or truncate less.",
                    "query",
                    Code.CONTEXT_LENGTH_EXCEEDED,
                )
            ids = Ids(frame.opening)
            ids.extend(query.ids[: kept[0]])
            ids.extend(frame.middle)
            ids.extend(document.ids[: kept[1]])
            ids.extend(frame.closing)
            tokens += len(ids)
            self._check_total(tokens, field)
            second_segment = None if frame.second_segment is None else frame.second_segment + kept[0]
            prompts.append(Prompt(ids, field, second_segment=second_segment))
        return prompts

    async def _starts(
        self,
        texts: Iterable[str],
        encode: Callable[[str], list[int]],
        field: str,
        keep: int,
        cut_to: int | None,
        whole: bool,
    ) -> dict[str, _Start]:
        """Find the first `keep` tokens of each different text. With `cut_to`, a text counts as no longer than that."""

        def start(text: str) -> tuple[_Start, int]:
            ids = encode(self._cased(text))
            return _Start(Ids(ids[:keep]), min(len(ids), cut_to or len(ids))), len(ids)

        distinct = list(dict.fromkeys(texts))
        starts = await self._builder.tokenize_starts(distinct, start, field, keep, whole)
        return dict(zip(distinct, starts, strict=True))

    def _without_padding(self, prompt: Prompt) -> Prompt:
        """A decoder classifies by its last token that is not padding, as in transformers."""
        end = len(prompt.ids)
        while end > 1 and prompt.ids[end - 1] == self._head.pad_id:
            end -= 1
        return replace(prompt, ids=prompt.ids[:end])

    def _cased(self, text: str) -> str:
        return text.lower() if self._head.lower_case else text

    def _check_length(self, length: int, request: ModelRequest) -> None:
        context = self._limits.max_model_len
        if length > context:
            raise InvalidRequest(
                f"This model's maximum context length is {context} tokens. However, an input has at least {length}. "
                f"Shorten it, or set {request.quirks.truncation_setting}.",
                request.quirks.input_field,
                Code.CONTEXT_LENGTH_EXCEEDED,
            )

    def _check_total(self, tokens: int, field: str) -> None:
        """A query is repeated in each pair, so a small body can make more tokens than the queue's account holds."""
        if PROMPT_TOKEN_BYTES * tokens > self._queue.largest:
            raise TooLarge(
                f"The request's pairs take more than the {format_size(self._queue.largest)} that this server gives "
                f"one request. Send the {field} in parts, or raise --memory.",
                field,
            )

    def _check_own_ids(self, id_lists: Sequence[list[int]], add_special_tokens: bool, field: str) -> None:
        """Refuse ids that come from another tokenizer, since they would be embedded as some unrelated text."""
        opening, closing = self._tokenizer.added_around if add_special_tokens else ([], [])
        for index, ids in enumerate(id_lists):
            if not ids:  # `ModelLimits.check` refuses it as empty.
                continue
            if first_unknown_id(ids, self._limits.vocab) is not None:
                fault = f"has a token id outside 0 to {self._limits.vocab - 1}"
            elif ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
                fault = f"lacks the start and end tokens, {opening} and {closing}"
            else:
                continue
            raise InvalidRequest(
                f"{field}[{index}] is not this model's encoding of a text: it {fault}. Send text, or the ids that "
                "/tokenize returns. With LangChain's OpenAIEmbeddings, which sends tiktoken's ids, set "
                "check_embedding_ctx_length=False. To embed ids that have no special tokens, set add_special_tokens "
                "to false.",
                field,
            )
