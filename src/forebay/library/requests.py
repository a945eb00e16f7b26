"""The requests and responses of `Executor` and `BatchManager`, and the checks on a request."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from forebay.backends.scores import Score
from forebay.config.validation import typed
from forebay.engine.messages import Ids
from forebay.library.post_processors import BATCHED
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import CheckedRequest, ModelRequest, Prompt, PromptEmbeds
from forebay.serving.sampling import Sampling
from forebay.serving.service import ModelService


@dataclass(frozen=True)
class Request:
    """A request of token ids. It is checked and copied when it is handed over."""

    input_ids: Sequence[int] = ()
    sampling: Sampling = field(default_factory=Sampling)
    id: int | None = None
    """The caller chooses this for a BatchManager. An Executor gives its own."""
    streaming: bool = False
    prompt_embedding_table: ArrayLike | None = None
    """The shape is [rows, hidden size]. An input id of the vocabulary's size plus i stands for row i."""
    draft_tokens: Sequence[int] = ()
    """A draft of how the output begins. It is checked in one step, and cannot change the output."""
    beam_width: int = 1
    num_return_sequences: int | None = None
    """By default this is the number of beams, or without beams `sampling.n`."""
    logits_post_processor_name: str | None = None
    client_id: int | None = None
    """The logits post-processor is given this."""

    BATCHED_POST_PROCESSOR_NAME: ClassVar[str] = BATCHED


class FinishReason(IntEnum):
    NOT_FINISHED = 0
    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    CANCELLED = 5


@dataclass(frozen=True)
class Result:
    """More of one sampled sequence, or of all returned beams. The fields describe the best beam."""

    output_ids: list[int]
    """A stream's result has the next token. Any other has all of them, after the input unless that is excluded."""
    text: str
    """The text of the new tokens."""
    sequence_length: int
    """The length of the input and the output so far."""
    finish_reason: FinishReason
    logprobs: list[Score] | None
    cum_log_prob: float | None
    """The log probability of the output so far. Except in a finished beam, it needs `Sampling.logprobs`."""
    prompt_logprobs: list[Score] | None
    """Only a sequence's last result has these."""
    sequence_index: int = 0
    sequences_left: int = 0
    """The number of the request's sequences that have results still to come."""
    others: tuple["Result", ...] = ()
    """The further beams, from better to worse."""

    @property
    def is_final(self) -> bool:
        """Whether this is the request's last result."""
        return self.is_sequence_final and not self.sequences_left

    @property
    def is_sequence_final(self) -> bool:
        return self.finish_reason is not FinishReason.NOT_FINISHED

    @property
    def output_token_ids(self) -> list[list[int]]:
        """Like the next three, this has an entry for each beam, or one entry without beams."""
        return [beam.output_ids for beam in (self, *self.others)]

    @property
    def cum_log_probs(self) -> list[float] | None:
        sums = [beam.cum_log_prob for beam in (self, *self.others) if beam.cum_log_prob is not None]
        return sums or None

    @property
    def log_probs(self) -> list[list[float]] | None:
        if self.logprobs is None:
            return None
        return [[score.logprob for score in beam.logprobs or ()] for beam in (self, *self.others)]

    @property
    def finish_reasons(self) -> list[FinishReason]:
        return [beam.finish_reason for beam in (self, *self.others)]


@dataclass(frozen=True)
class Response:
    """A result or else an error, which is always final."""

    request_id: int
    result: Result | None
    error_msg: str = ""

    def has_error(self) -> bool:
        return self.result is None

    @property
    def is_final(self) -> bool:
        return self.result is None or self.result.is_final


@dataclass(frozen=True)
class AcceptedRequest:
    checked: CheckedRequest
    lead: Ids
    """The ids that the output continues: the input as the caller gave it, or none if it goes to an encoder."""
    streaming: bool
    post_processor: str | None
    client_id: int | None


def accept(request: Request, service: ModelService, max_input_len: int | None, max_draft_len: int) -> AcceptedRequest:
    """Check and copy a request, and refuse one that could never run. Any thread may call this."""
    ids = typed("input_ids", request.input_ids, list[int])
    draft = typed("draft_tokens", request.draft_tokens, list[int])
    streaming = typed("streaming", request.streaming, bool)
    post_processor = typed("logits_post_processor_name", request.logits_post_processor_name, str | None)
    client_id = typed("client_id", request.client_id, int | None)
    sampling = _read_sampling(request)
    _check_length("input_ids", ids, "max_input_len", max_input_len)
    _check_length("draft_tokens", draft, "max_draft_len", max_draft_len)

    limits = service.limits
    table = request.prompt_embedding_table
    padded = ids if table is None else [token if token < limits.vocab else limits.pad_id for token in ids]
    model_request = ModelRequest(
        inputs=[padded], task=sampling, when_full="wait", post_processed=post_processor is not None
    )
    # The length is checked first, since the embeddings take a row for each position that uses the table.
    checked = service.check(model_request, [Prompt(padded, "input_ids", draft)])
    if table is not None:
        embeds = _read_table(table, ids, limits.vocab, limits.hidden_size)
        checked = service.check(model_request, [Prompt(padded, "input_ids", draft, embeds)])
    lead = Ids(() if limits.has_encoder else ids)
    return AcceptedRequest(checked, lead, streaming, post_processor, client_id)


def _read_sampling(request: Request) -> Sampling:
    """Return a copy of the settings, with the request's beams and sequences, and TensorRT-LLM's defaults for beams."""
    sampling = request.sampling
    if not isinstance(sampling, Sampling):
        raise InvalidRequest(f"sampling is a {type(sampling).__name__}, but must be a Sampling.", "sampling")
    width = _merge_count("beam_width", request.beam_width, 1, "beam_width", sampling.beam_width) or 1
    n = None if sampling.n == 1 else sampling.n
    returned = _merge_count("num_return_sequences", request.num_return_sequences, None, "n", n) or width
    if width > 1:
        sampling = replace(
            sampling,
            beam_width=width,
            length_penalty=sampling.length_penalty or 0,
            early_stopping=True if sampling.early_stopping is None else sampling.early_stopping,
        )
    return replace(sampling, beam_width=width, n=returned)


def _merge_count(name: str, given: object, default: int | None, setting_name: str, setting: int | None) -> int | None:
    """Return a count that either the request or its `Sampling` may give."""
    count: int | None = typed(name, given, int | None)
    if count == default:
        return setting
    if count is not None and count < 1:
        raise InvalidRequest(f"{name} is {count}, but must be at least 1.", name)
    if setting not in (None, count):
        raise InvalidRequest(f"{name} is {count}, but sampling.{setting_name} is {setting}. Leave one out.", name)
    return count


def _check_length(field: str, tokens: list[int], option: str, limit: int | None) -> None:
    if limit is not None and len(tokens) > limit:
        raise InvalidRequest(f"{field} has {len(tokens)} tokens, but {option} is {limit}. Shorten it.", field)


def _read_table(given: ArrayLike, ids: list[int], vocab: int, width: int) -> PromptEmbeds:
    def refusal(problem: str) -> InvalidRequest:
        return InvalidRequest(f"prompt_embedding_table {problem}.", "prompt_embedding_table")

    try:
        with np.errstate(over="ignore"):
            table = np.asarray(given, np.float32)
    except Exception as error:  # A tensor's own library may raise anything.
        raise refusal(f"cannot be read as float32 ({error}). Give a NumPy array") from None
    if table.ndim == 3 and len(table) == 1:  # TensorRT-LLM's callers give it a batch axis.
        table = table[0]
    if table.ndim != 2 or table.shape[1] != width:
        raise refusal(f"has shape {list(table.shape)}, but this model takes [rows, {width}]")
    positions = Ids(position for position, token in enumerate(ids) if token >= vocab)
    if not positions:
        raise refusal(f"is not used by the input. Put {vocab} + i in input_ids where row i belongs")
    if max(ids) >= vocab + len(table):
        raise refusal(f"has {len(table)} rows, but input_ids has {max(ids)}, which is row {max(ids) - vocab}")
    rows = table[[ids[position] - vocab for position in positions]]
    if not np.isfinite(rows).all():
        raise refusal("holds NaN or infinite values")
    digest = hashlib.sha256(b"table" + positions.tobytes() + hashlib.sha256(rows.data).digest()).digest()
    return PromptEmbeds(positions, rows, digest)
