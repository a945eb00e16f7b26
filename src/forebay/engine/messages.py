"""The messages between the server and the engine's process. They carry token ids and numbers, and no prompt's text."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import msgspec

from forebay.backends.loading import BackendConfig
from forebay.backends.protocol import PoolingParams, SamplingParams
from forebay.engine.reasoning_limit import ReasoningLimit
from forebay.memory.plan import Footprint

Finish = Literal["stop", "words", "length", "error", "stuck"]
"""Why a sequence finished: a stop id, a stop word, its length, NaN logits, or a grammar that cannot go on."""
Words = tuple[tuple[int, ...], ...]
if TYPE_CHECKING:
    _Array = array[int]
else:
    _Array = array


class Ids(_Array):
    """Token ids at 4 bytes each, where a list takes 40."""

    __slots__ = ()

    def __new__(cls, ids: Iterable[int] | bytes = ()) -> Self:
        return cast(Self, super().__new__(cls, "i", ids))


class TraceConfig(msgspec.Struct, frozen=True):
    """A file to write, and the first and last step of each stretch that goes in it."""

    path: str
    stretches: list[tuple[int, int]]


class DiskCacheConfig(msgspec.Struct, frozen=True):
    folder: str
    max_bytes: int


class Start(msgspec.Struct, frozen=True, tag=True):
    """The first message. The engine answers with `Measured`, before anything large is in memory."""

    folder: str
    config: BackendConfig
    evict: bool
    lockstep: bool
    lookup: bool
    draft_folder: str | None
    trace: TraceConfig | None
    first_step: int = 0
    disk_cache: DiskCacheConfig | None = None


class LoadWeights(msgspec.Struct, frozen=True, tag=True):
    """The second message. The engine answers with `Ready`."""

    vocabulary: list[bytes]
    """The bytes of each token, for grammars to match. A special token has none."""


class PromptEmbedsRef(msgspec.Struct, frozen=True, array_like=True):
    """Embeddings that the engine holds. They replace the tokens at `places`, or else a prompt's first `length`."""

    id: int
    length: int
    digest: bytes
    """A hash of the rows and the places."""
    places: Ids | None = None
    first_row: int = 0
    """The rows before this one belong to the other stack of an encoder-decoder."""


class EncoderInput(msgspec.Struct, frozen=True, array_like=True):
    """The input of an encoder-decoder's encoder. If the decoder has embeddings too, both have the same id."""

    tokens: Ids
    embeddings: PromptEmbedsRef | None = None


class ImageSpan(msgspec.Struct, frozen=True, array_like=True):
    """The placeholder tokens for one view of an image. The vision tower's output for that view replaces them."""

    start: int
    length: int
    digest: bytes
    """A hash of all that decides the view's pixels: the image's bytes, the view and the processor's settings."""
    size: tuple[int, int]
    """The view's height and width in pixels."""
    grid: tuple[int, int]
    """The rows and columns that the tokens form."""
    image: int = 0
    """The index of the image in the prompt. The engine asks for the views of one image together."""

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def pixel_bytes(self) -> int:
        return 3 * self.size[0] * self.size[1]


class LoraRef(msgspec.Struct, frozen=True, array_like=True):
    """A LoRA adapter that the engine holds."""

    id: int
    digest: bytes


class GrammarRef(msgspec.Struct, frozen=True, array_like=True):
    """A grammar that the engine holds."""

    id: int
    eos_ids: tuple[int, ...]
    """The tokens that finish an output to which the grammar can add nothing."""


class BeamChoice(msgspec.Struct, frozen=True, array_like=True):
    """A result that a beam search reports, as the sequence `id`."""

    id: int
    rank: int
    """The best beam has rank 0."""
    known_tokens: int = 0
    """An earlier engine has reported this many tokens. The search begins again, and leaves those out."""


class Beams(msgspec.Struct, frozen=True):
    """The settings of a beam search. The `Submit` has the id of its first choice, and a `Cancel` of that ends it."""

    width: int
    returned: int
    choices: tuple[BeamChoice, ...] = ()
    length_penalty: float = 1
    early_stopping: bool | Literal["never"] = False
    groups: int = 1
    diversity_penalty: float = 0
    stop_strings: tuple[bytes, ...] = ()


class Generate(msgspec.Struct, frozen=True, tag=True):
    """The task of sampling tokens after the prompt, and perhaps of scoring the prompt."""

    max_tokens: int
    params: SamplingParams = SamplingParams()
    min_tokens: int = 0
    stop_ids: tuple[int, ...] = ()
    stop_words: Words = ()
    bad_words: Words = ()
    banned_ids: tuple[int, ...] = ()
    """Unlike `bad_words`, these do not depend on the last token, so steps can still overlap."""
    banned_first_ids: tuple[int, ...] = ()
    """These are banned only as the first token of the output."""
    delayed_ids: tuple[int, ...] = ()
    delayed_until: int = 0
    """The delayed ids are banned until the output has this many tokens."""
    no_repeat_ngram_size: int = 0
    """No run of this many tokens may occur twice in the prompt and the output. With 0, any may."""
    input_no_repeat_ngram_size: int = 0
    """No run of this many tokens may be copied from the input, which in an encoder-decoder is the encoder's."""
    forced_first: int | None = None
    forced_last: int | None = None
    """The output's first token, and its last if it reaches `max_tokens`. A task with a grammar has neither."""
    reasoning_limit: ReasoningLimit | None = None
    length_penalty: tuple[int, float] | None = None
    """A length and a factor. For each token past that length, the stop ids are favoured by a further factor."""
    logprobs: int | None = None
    final_scores: bool = False
    """Whether logprobs come from the distribution that was sampled, and not from the model's own."""
    prompt_logprobs: int | None = None
    scored_from: int = 0
    """With `prompt_logprobs`, the prompt's tokens after this position are scored."""
    grammar: GrammarRef | None = None
    draft: tuple[int, ...] = ()
    """The sender's draft of how the output begins."""
    output: Ids | None = None
    """The output so far, if the sequence is resumed after an engine crashed."""
    post_processed: bool = False
    """Whether the engine reports the `Logits` for each token, and samples from the `ProcessedLogits` that answer."""
    beams: Beams | None = None
    """A task with beams has no grammar, draft, earlier output or post-processor, and its temperature is 0."""

    @property
    def bans_ngrams(self) -> bool:
        return bool(self.no_repeat_ngram_size or self.input_no_repeat_ngram_size)

    def forced_at(self, generated: int) -> int | None:
        """The token that must follow so many generated tokens, if there is one."""
        if self.is_cut_at(generated):
            return self.forced_last
        return None if generated else self.forced_first

    def is_cut_at(self, generated: int) -> bool:
        """Whether the next token is the forced last one. It finishes the output for its length, even if it is EOS."""
        return self.forced_last is not None and generated == self.max_tokens - 1


class Pool(PoolingParams, frozen=True, tag=True):
    """The task of turning the prompt into one vector: an embedding, or a classifier's logits. The head says how."""


class Submit(msgspec.Struct, frozen=True, tag=True):
    """One sequence. The sender has checked it: the engine trusts every id and length, and the choice of task."""

    id: int
    prompt: Ids
    task: Generate | Pool
    priority: int = 0
    client: int = 0
    """The engine is shared fairly between clients, and then between a client's requests."""
    group: int | None = None
    """The id of the first sequence of the same request. None makes the sequence a request of its own."""
    cache_scope: bytes = b""
    cache_salt: str = ""
    """Sequences share cached pages only if they have the same scope, which the server sets, and the same salt."""
    embeddings: PromptEmbedsRef | None = None
    adapter: LoraRef | None = None
    branch_points: tuple[int, ...] = ()
    """Positions at which later prompts are expected to depart from this one. A recurrent state is kept for each."""
    encoder: EncoderInput | None = None
    """An encoder-decoder needs this. The `prompt` and the `embeddings` are then the decoder's."""
    images: tuple[ImageSpan, ...] = ()
    """The views of the prompt's images, in order. The engine asks for their pixels only if it needs them."""


class Cancel(msgspec.Struct, frozen=True, tag=True):
    id: int


class ProcessedLogits(msgspec.Struct, frozen=True, tag=True):
    """The answer to `Logits`. Every value is finite."""

    id: int
    position: int
    values: bytes


class Pixels(msgspec.Struct, frozen=True, tag=True):
    """The answer to a `PixelRequest`. If the image cannot be decoded, the server cancels the sequence instead."""

    id: int
    """The id of the `PixelRequest`. The engine ignores an answer that it no longer needs."""
    views: list[bytes]
    """For each span that was asked for, uint8 RGB values in the order [height, width, 3]."""


class AddPromptEmbeds(msgspec.Struct, frozen=True, tag=True):
    """A part of some prompt embeddings, as `count` rows of float32."""

    id: int
    count: int
    rows: bytes


class AddLora(msgspec.Struct, frozen=True, tag=True):
    id: int
    ranks: tuple[int, ...]


class FillLora(msgspec.Struct, frozen=True, tag=True):
    id: int
    offset: int
    data: bytes


class AddGrammar(msgspec.Struct, frozen=True, tag=True):
    """A grammar to compile. No sequence may use it until a report lists it as compiled."""

    id: int
    definition: str


class Drop(msgspec.Struct, frozen=True, tag=True):
    """Frees embeddings, an adapter or a grammar, once every sequence that uses it has finished or been cancelled."""

    id: int


class Resize(msgspec.Struct, frozen=True, tag=True):
    """Sets the size of the KV pool, of which `guaranteed_pages` will never be taken back."""

    pages: int
    guaranteed_pages: int


class Announce(msgspec.Struct, frozen=True, tag=True):
    """Asks the engine to report the start of every later step too."""


class Profile(msgspec.Struct, frozen=True, tag=True):
    """Sets whether each step reports its time by layer."""

    on: bool


class LimitThreads(msgspec.Struct, frozen=True, tag=True):
    """Sets the most threads that a step may use, while other models need cores too. None lifts the limit."""

    threads: int | None


ResourceCommand = AddPromptEmbeds | AddLora | FillLora | AddGrammar | Drop
Command = Submit | Cancel | ProcessedLogits | Pixels | ResourceCommand | Resize | Announce | Profile | LimitThreads


class Measured(msgspec.Struct, frozen=True, tag=True):
    footprint: Footprint
    runtime: int


class Ready(msgspec.Struct, frozen=True, tag=True):
    footprint: Footprint
    runtime: int
    step_seconds: float
    """The time of a step with one token."""


class StartFailed(msgspec.Struct, frozen=True, tag=True):
    message: str


class BeamUpdate(msgspec.Struct, frozen=True, array_like=True):
    """How far a beam search has got, and in a choice's last update, how the search scored that choice."""

    length: int
    score: float | None = None
    logprob: float | None = None


class SequenceUpdate(msgspec.Struct, array_like=True):
    """The additions of one step to a sequence. Scores are packed, and a prompt's arrive in order."""

    id: int
    tokens: list[int]
    scores: bytes
    prompt_scores: bytes
    finish: Finish | None
    cached_tokens: int
    admitted_at: float
    """The time of the first admission, on the monotonic clock, which processes share."""
    drafted: int
    """The number of draft tokens that the step verified. Each of `tokens` but the first follows an accepted one."""
    vector: bytes = b""
    beam: BeamUpdate | None = None
    """A beam search updates every choice for each token, but gives only the tokens that all its beams agree on."""


class Logits(msgspec.Struct, frozen=True, array_like=True):
    """A sequence's float32 logits for the token at a position of its output."""

    id: int
    position: int
    values: bytes


class PixelRequest(msgspec.Struct, frozen=True, array_like=True):
    """Asks for some views of one image. The server must answer with `Pixels`, unless the sequence ends first.

    The engine has set memory aside for the answer, so the server's charge ends once the command has been applied.
    """

    id: int
    sequence: int
    spans: tuple[int, ...]
    """Indices into the sequence's `Submit.images`."""


class DraftPass(msgspec.Struct, frozen=True, array_like=True):
    """One forward pass of the draft model, and the sequences that it drafted a token for."""

    seconds: float
    sequences: list[int]


class StepStats(msgspec.Struct, frozen=True, array_like=True):
    """Sequences that only had their last token to compute are `decodes`, and the others `prompts`."""

    seconds: float
    decodes: int
    prompts: int
    prompt_tokens: int
    layers: dict[str, float]
    """The seconds in each layer, while profiling."""
    draft_passes: list[DraftPass] = []
    pages_held: int = 0
    """Unlike the report's own figure, this includes the pages of the sequences that the step finished."""


class StepStarted(msgspec.Struct, frozen=True, array_like=True):
    number: int
    """Steps count from 0."""
    reached: dict[int, int]
    """For each sequence in the step, how many of its tokens will then have been computed."""
    paused: list[int]
    """The sequences that wait after a preemption."""


class DiskCacheStats(msgspec.Struct, array_like=True):
    """The first four figures count from the previous report."""

    restored_tokens: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    failures: int = 0
    stored_bytes: int = 0
    writing: bool = False
    """Whether some pages have yet to reach the disk."""


class EngineReport(msgspec.Struct, frozen=True, tag=True):
    """The engine sends this after every step and after any other change, so it doubles as a heartbeat."""

    updates: list[SequenceUpdate] = []
    step: StepStats | None = None
    applied: int = 0
    """The number of commands carried out so far."""
    running: int = 0
    waiting: int = 0
    pages_held: int = 0
    pages_touched: int = 0
    preemptions: int = 0
    begun: StepStarted | None = None
    compiled: dict[int, str] = {}
    """The grammars that are done since the last report, each with its error if it has one."""
    prefilled: dict[int, int] = {}
    """For each sequence that the step left in the middle of its prompt, how many tokens it has computed.

    While an encoder runs, this is its share of the work, in tokens of the input.
    """
    expected_seconds: float = 0
    """The expected time of a long step that is about to begin, so that the step is not mistaken for a stall."""
    disk_cache: DiskCacheStats | None = None
    logits: list[Logits] = []
    set_aside: list[int] = []
    """The sequences that have just given up their places, because their post-processors are slow."""
    pixel_requests: list[PixelRequest] = []
    tower_runs: int = 0
    """How many views the vision tower has finished since the last report."""


def decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, data: Ids(data))
