"""Checks a request against one model's limits. `charges.py` has the estimates of its memory.

The engine trusts every id and length, so whatever could be wrong with a request has to be refused here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from forebay.config.sizes import format_size
from forebay.engine.messages import Beams, Ids
from forebay.inputs.images import Image
from forebay.memory.kv_layout import MAX_LENGTH, KvLayout
from forebay.models.config import GenerationConfig
from forebay.models.pooling import PoolingHead
from forebay.outputs.grammars import MAX_GRAMMAR_LENGTH, Constraint, Grammar
from forebay.runtime.errors import Code, InvalidRequest, Reason, TooLarge
from forebay.serving.beams import KvRoom, asks_for_beams, choose_beams, too_wide
from forebay.serving.charges import (
    LOGIT_BYTES,
    POOLED_SEQUENCE_BYTES,
    POOLED_VALUE_BYTES,
    SEQUENCE_BYTES,
    SETTING_BYTES,
    fit_output,
    output_charge,
    queue_charge,
)
from forebay.serving.config_rules import configured_ids, default_max_tokens
from forebay.serving.request import CheckedRequest, ModelRequest, Pooling, Prompt, Quirks, SoftPrompt
from forebay.serving.sampling import WORD_LISTS, Sampling, constraint_of
from forebay.serving.token_ids import first_unknown_id

_UNPLANNED = KvRoom(KvLayout(1, 1), MAX_LENGTH)
_NO_SOFT_PROMPT = SoftPrompt("", ())


@dataclass(frozen=True, kw_only=True)
class ImageLimits:
    """The bounds on one request's images."""

    max_count: int
    max_pixels: int
    """The most pixels in one image's file."""
    max_bytes: int
    """The most that all the files may take together."""
    max_decoding_bytes: int

    def check_size(self, image: Image, decoding_bytes: int, field: str) -> None:
        size = f"{image.width} x {image.height} pixels"
        if image.width * image.height > self.max_pixels:
            raise InvalidRequest(
                f"The image has {size}, but the limit is {self.max_pixels:,} in all. Scale it down, or raise "
                "--image-max-pixels.",
                field,
            )
        if decoding_bytes > self.max_decoding_bytes:
            raise InvalidRequest(
                f"The image has {size}, and decoding it could take {format_size(decoding_bytes)}. This server has "
                f"{format_size(self.max_decoding_bytes)} for that. Scale it down, or raise --memory.",
                field,
            )


@dataclass(frozen=True, kw_only=True)
class ModelLimits:
    """The bounds of one model, and the defaults that it gives to a request."""

    vocab: int
    hidden_size: int
    model_type: str = ""
    """The family's name in config.json."""
    max_model_len: int
    eos_ids: frozenset[int]
    pad_id: int
    defaults: GenerationConfig
    """The model's generation config after `usable_config`, so the tokens of its rules are all in the vocabulary."""
    pooling: PoolingHead | None = None
    positions: int = MAX_LENGTH
    """The most tokens in one stack. An encoder-decoder's `max_model_len` covers both of its stacks, so may be more."""
    decoder_start: int | None = None
    """The token with which an encoder-decoder's decoder begins."""
    drops_first_space: bool = False
    """Whether an output's first token has a space that its text leaves out. A grammar must then allow for it."""
    kv: KvRoom = _UNPLANNED
    images: ImageLimits | None = None
    """This is None if the model takes no images."""
    tower_is_off: bool = False
    """Whether the checkpoint has a vision tower that the operator chose not to load."""

    @property
    def has_encoder(self) -> bool:
        """Whether the model is an encoder-decoder."""
        return self.decoder_start is not None

    def decoder_prompt(self, soft_prompt: SoftPrompt | None) -> Ids:
        """Return an encoder-decoder's start token, after a padding token for each row of the decoder's prefix."""
        if self.decoder_start is None:
            return Ids()
        return Ids([*[self.pad_id] * (soft_prompt.decoder_length if soft_prompt else 0), self.decoder_start])

    def decoder_length(self, prompt: Sequence[int]) -> int:
        """Return how many tokens the decoder starts from, without those of a soft prompt."""
        return 1 if self.has_encoder else len(prompt)

    def config_for(self, quirks: Quirks) -> GenerationConfig:
        """Return the generation config from which a protocol takes beams, and rules for tokens and lengths."""
        return self.defaults if quirks.generation_config else GenerationConfig()

    def check_task(self, pooling: bool) -> None:
        if self.pooling and not pooling:
            routes = "/v1/rerank or /classify" if self.pooling.labels else "/v1/embeddings"
            raise InvalidRequest(f"This model is for retrieval, and generates no text. Use {routes}.", "model")
        if pooling and not self.pooling:
            raise InvalidRequest(
                "This model generates text, and gives no embeddings or scores. Serve an embedding model, a reranker "
                "or a classifier.",
                "model",
            )

    def check_images(self, count: int, field: str) -> None:
        """Refuse a request with so many images. Call this before any is fetched or read."""
        if not count:
            return
        if self.tower_is_off:
            raise InvalidRequest(
                "This model is served without its vision tower, so it takes no images. Leave them out, or start the "
                "server without --language-model-only and with --limit-mm-per-prompt above 0.",
                field,
            )
        if not self.images:
            raise InvalidRequest("This model takes no images. Leave them out, or serve a vision model.", field)
        if count > self.images.max_count:
            raise InvalidRequest(
                f"At most {self.images.max_count} image(s) may be provided in one prompt, and this one has {count}. "
                "Send fewer, or raise --limit-mm-per-prompt.",
                field,
                Code.CONTEXT_LENGTH_EXCEEDED,  # Agents then shorten their history.
            )

    def check_ids(self, ids: Sequence[int], field: str) -> None:
        bad = first_unknown_id(ids, self.vocab)
        if bad is not None:
            raise InvalidRequest(f"{field} has token id {bad}, but ids run from 0 to {self.vocab - 1}.", field)

    def too_long(self, size: str, field: str, setting: str | None = None) -> InvalidRequest:
        """Make the error for an overflow, which lowering a `setting` might avoid. Clients know its first sentence."""
        alternative = f" or lower {setting}" if setting else ""
        return InvalidRequest(
            f"This model's maximum context length is {self.max_model_len} tokens. However, the request has {size}. "
            f"Shorten the {field}{alternative}.",
            setting or field,
            Code.CONTEXT_LENGTH_EXCEEDED,
        )

    def check(
        self, request: ModelRequest, prompts: list[Prompt], soft_prompt: SoftPrompt | None, max_output_bytes: int
    ) -> CheckedRequest:
        """Check a request's tokenized inputs and its settings, and work out its memory."""
        task = request.task
        self.check_task(pooling=isinstance(task, Pooling))
        sampling = Sampling(max_tokens=0, priority=task.priority) if isinstance(task, Pooling) else task
        if self.has_encoder and sampling.prompt_logprobs is not None:
            raise InvalidRequest(
                "This model is an encoder-decoder, which predicts none of its input's tokens. "
                "Leave out prompt_logprobs, or with echo leave out logprobs.",
                "prompt_logprobs",
            )
        prefix = soft_prompt or _NO_SOFT_PROMPT
        constraint = request.constraint or constraint_of(sampling)
        grammar = _grammar(prompts[0], constraint)
        if grammar and self.drops_first_space:
            grammar = grammar.after_space()
        opening = self._forced_opening(request.quirks) if grammar else Ids()
        max_tokens = [self._max_tokens(each, sampling, prefix, len(opening), request.quirks) for each in prompts]
        self._check_all_ids(prompts, sampling)
        beams = choose_beams(request, sampling, prompts, grammar, self.config_for(request.quirks), len(self.eos_ids))
        if beams:
            beams, max_tokens = self._fit_beams(beams, sampling, prompts, prefix, max_tokens)
        width = beams.width if beams else 0

        lengths = [prefix.counted_length + len(prompt.ids) for prompt in prompts]
        if self.pooling:
            sequence_bytes = POOLED_SEQUENCE_BYTES
            output_bytes = POOLED_VALUE_BYTES * self.pooling.outputs * len(prompts)
        else:
            sequence_bytes = SEQUENCE_BYTES + SETTING_BYTES * configured_ids(self.defaults)
            logit_bytes = sampling.n * len(prompts) * self.vocab * LOGIT_BYTES if request.post_processed else 0
            max_output_bytes -= logit_bytes
            if grammar:
                max_output_bytes //= 2  # The rest is for the grammar's matchers, whose size is not known yet.
            max_tokens = fit_output(lengths, max_tokens, sampling, width, max_output_bytes)
            output_bytes = logit_bytes + output_charge(lengths, max_tokens, sampling, width)
        return CheckedRequest(
            prompts=[each if isinstance(each.ids, Ids) else replace(each, ids=Ids(each.ids)) for each in prompts],
            task=task,
            sampling=sampling,
            max_tokens=max_tokens,
            soft_prompt=soft_prompt,
            pad_id=self.pad_id,
            decoder_prompt=Ids([*self.decoder_prompt(soft_prompt), *opening]),
            constraint=constraint,
            grammar=grammar,
            queue_bytes=request.kept_bytes + queue_charge(prompts, lengths, sampling, width, grammar, sequence_bytes),
            output_bytes=output_bytes,
            deadline=request.deadline,
            when_full=request.when_full,
            quirks=request.quirks,
            post_processed=request.post_processed,
            reasoning_budget=request.reasoning_budget,
            beams=beams,
        )

    def _forced_opening(self, quirks: Quirks) -> Ids:
        """Return any first token that an encoder-decoder's generation config forces, such as BART's `<s>`.

        The model writes badly without it, and no grammar allows it. So under a grammar it joins the decoder's prompt.
        """
        token = self.config_for(quirks).forced_bos_token_id
        return Ids([token] if self.has_encoder and token is not None else [])

    def _max_tokens(
        self, prompt: Prompt, sampling: Sampling, soft_prompt: SoftPrompt, opening_length: int, quirks: Quirks
    ) -> int:
        input_length = soft_prompt.length + len(prompt.ids)
        if not input_length:
            raise InvalidRequest(f"{prompt.field} is empty. Send at least one token.", prompt.field)
        if self.positions < min(input_length, self.max_model_len):
            raise InvalidRequest(
                f"This model's maximum context length is {self.positions} tokens for its encoder. However, the request "
                f"has {input_length}. Shorten the {prompt.field}.",
                prompt.field,
                Code.CONTEXT_LENGTH_EXCEEDED,
            )
        prefix = soft_prompt.counted_length
        room = min(self.max_model_len - prefix - len(prompt.ids), self.positions - soft_prompt.decoder_length)
        room -= opening_length
        ceiling = sampling.max_tokens
        if ceiling is None:
            configured = default_max_tokens(self.config_for(quirks), self.decoder_length(prompt.ids), self.has_encoder)
            default = self.defaults.max_new_tokens or configured or quirks.default_max_tokens
            ceiling = max(default or room, sampling.min_tokens, 1)
        if sampling.min_tokens > ceiling:
            message = f"min_tokens is {sampling.min_tokens}, but must be at most max_tokens."
            raise InvalidRequest(message, "min_tokens").because(Reason.MIN_TOKENS_OVER_MAX)
        needed = max(sampling.min_tokens, min(ceiling, 1))
        if needed > room:
            size = f"{len(prompt.ids)} prompt tokens" + (f" after a prefix of {prefix}" if prefix else "")
            if prompt.images:
                tokens = sum(each.layout.tokens for each in prompt.images)
                size += f", including {describe_images(len(prompt.images), tokens)},"
            setting = "min_tokens" if room > 0 else None
            raise self.too_long(
                f"{size} and needs room for {needed + opening_length} more", prompt.field, setting
            ).because(
                Reason.NO_ROOM_FOR_MIN_TOKENS if room > 0 else Reason.INPUT_TOO_LONG,
                input_tokens=len(prompt.ids),
                prefix_tokens=prefix,
                min_tokens=sampling.min_tokens,
                limit=self.max_model_len,
            )
        return min(ceiling, room)

    def _fit_beams(
        self, beams: Beams, sampling: Sampling, prompts: list[Prompt], soft_prompt: SoftPrompt, max_tokens: list[int]
    ) -> tuple[Beams | None, list[int]]:
        """Lower each prompt's limit to what the KV pool has room for in all beams.

        A request that chose both its beams and its limit is refused instead. A checkpoint's beams give way if even
        the shortest output does not fit.
        """
        fitted = []
        for prompt, ceiling in zip(prompts, max_tokens, strict=True):
            input_length = soft_prompt.length + len(prompt.ids)
            if self.has_encoder:
                fitting = self.kv.max_tokens(beams.width, soft_prompt.decoder_length + 1, input_length, ceiling)
            else:
                fitting = self.kv.max_tokens(beams.width, input_length, 0, ceiling)
            shortest = max(sampling.min_tokens, 1)
            needed = ceiling if ceiling == sampling.max_tokens else shortest
            if asks_for_beams(sampling) and fitting < needed:
                raise too_wide(beams.width, needed, fitting if fitting >= shortest else None)
            if fitting < shortest:
                return None, max_tokens
            fitted.append(fitting)
        return beams, fitted

    def _check_all_ids(self, prompts: list[Prompt], sampling: Sampling) -> None:
        for prompt in prompts:
            self.check_ids(prompt.ids, prompt.field)
            self.check_ids(prompt.draft, "draft_tokens")
        for field in WORD_LISTS:
            self.check_ids([token for word in getattr(sampling, field) for token in word], field)
        self.check_ids(sampling.stop_token_ids, "stop_token_ids")
        self.check_ids(list(sampling.logit_bias), "logit_bias")


def describe_images(count: int, tokens: int) -> str:
    return f"{tokens} tokens for {count} image{'s' if count > 1 else ''}"


def _grammar(prompt: Prompt, constraint: Constraint | None) -> Grammar | None:
    grammar = prompt.reply_format.grammar(constraint) if prompt.reply_format else Grammar.of(constraint)
    if grammar and grammar.length > MAX_GRAMMAR_LENGTH:
        raise TooLarge(
            f"{grammar.field} has {grammar.length} characters, and the limit is {MAX_GRAMMAR_LENGTH}. Shorten it.",
            grammar.field,
        )
    return grammar
