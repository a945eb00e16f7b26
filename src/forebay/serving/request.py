"""A request as the service takes it, whichever API it came through."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay.engine.messages import Beams, Ids, ImageSpan
from forebay.inputs.images import Image, Layout
from forebay.inputs.tools import Tools
from forebay.models.adapters.prefix_store import PrefixVersion
from forebay.outputs.grammars import Constraint, Grammar
from forebay.outputs.reply_format import ReplyFormat
from forebay.serving.sampling import Sampling


@dataclass(frozen=True)
class Chat:
    """Messages, with the settings for rendering them through a chat template."""

    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False
    """This is off by default because templates write their own special tokens."""
    tools: Tools | None = None
    may_call: bool = True
    """This is false for a tool_choice of "none", which a client may send without its tools."""
    split_special_tokens: bool = True
    """Whether control tokens that the chat's strings spell out are tokenized as plain text."""

    @property
    def expected_tools(self) -> Tools | None:
        """The tools that govern the reply. Earlier calls show a model the markup for calls, as a list of tools does."""
        if self.tools is None and not self.may_call and any(message.get("tool_calls") for message in self.messages):
            return Tools([], [], "none", parallel=False)
        return self.tools


@dataclass(frozen=True, slots=True)
class Pair:
    """Two texts that a cross-encoder reads together."""

    query: str
    document: str


ModelInput = str | Sequence[int] | Chat | Pair
"""An input is a text, its token ids, a chat, or a pair. Only pooling takes pairs."""


@dataclass(frozen=True)
class Pooling:
    """The task of turning each input into a vector: an embedding, or a classifier's logits."""

    priority: int = 0
    prompt_name: str | None = None
    """This names one of the model's prompts, which goes before each text or query in place of its default prompt."""
    instruction: str | None = None
    """The caller's own text for that prompt. A reranker that has a template takes it as the template's instruction."""
    query_count: int | None = None
    """If set, the inputs are this many queries and then documents. Each kind gets the model's prompt for it."""
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    """The two texts of a pair are cut to these lengths, before the pair as a whole is truncated."""
    raw: bool = False
    """Whether an embedding is left unnormalized, even if the model normalizes."""


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """The details in which one protocol's rules differ from another's."""

    input_field: str = "prompt"
    """Errors call a text or a list of ids by this name."""
    truncation_setting: str = "truncate_prompt_tokens to -1"
    """The error for an input that is too long to pool ends with "set", and these words."""
    default_max_tokens: int | None = None
    """This applies if neither the request nor the model's generation config sets a limit."""
    eos_penalty: tuple[int, float] | None = None
    """After this many tokens, each further token multiplies the preference for EOS by this factor."""
    limits_first: bool = False
    """Stop strings count from the token that reaches min_tokens, and not in a token that finishes the sequence."""
    include_stop_token: bool = False
    """The text includes the EOS or stop token that finished the sequence."""
    final_scores: bool = False
    """Generated tokens are scored by the distribution that they were drawn from, not by the model's own."""
    score_soft_prompt: bool = False
    """A soft prompt's positions are scored too, as if they held the padding token."""
    count_long_inputs: bool = False
    """A text that clearly cannot fit is tokenized all the same, because the error must give its number of tokens."""
    generation_config: bool = True
    """The model's generation config may suppress and force tokens, forbid repeats, set lengths and ask for beams."""


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """Everything that an API asks of a model. A `Sampling` task also holds the priority and the LoRA adapter."""

    inputs: Sequence[ModelInput]
    """The inputs are all of one kind, except that texts and pairs may be mixed."""
    task: Sampling | Pooling
    soft_prompt: str | None = None
    """The id of a soft prompt that goes before each input."""
    constraint: Constraint | None = None
    """A protocol that has its own names for constraints gives one here, instead of in the `Sampling`."""
    add_special_tokens: bool = True
    """This applies to texts. A chat has its own setting."""
    truncate_to: int | None = None
    """Sampling keeps this many of a text's last tokens, and pooling keeps this many of an input's first."""
    deadline: float | None = None
    """At this time on the monotonic clock, sequences finish as they stand, or with their first token unless queued."""
    when_full: Literal["refuse", "wait"] = "refuse"
    kept_bytes: int = 0
    """The caller keeps this much for its answer, such as prompts to echo. It is charged with the request."""
    post_processed: bool = False
    """Whether the caller answers the `Logits` that the engine reports for each token."""
    reasoning_budget: int | None = None
    """A chat's reasoning is closed after this many tokens."""
    quirks: Quirks = Quirks()


class SoftPromptFile(NamedTuple):
    version: PrefixVersion
    length: int
    stored_bytes: int


@dataclass(frozen=True)
class SoftPrompt:
    """A soft prompt that has been found and measured, but perhaps not loaded."""

    id: str
    files: tuple[SoftPromptFile, ...]
    """The engine holds their rows end to end. Those for the input come first."""

    @property
    def versions(self) -> tuple[PrefixVersion, ...]:
        return tuple(file.version for file in self.files)

    @property
    def length(self) -> int:
        """The number of rows that go before the input."""
        return sum(file.length for file in self.files if not file.version.for_decoder)

    @property
    def decoder_length(self) -> int:
        """The number of rows that go before an encoder-decoder's start token."""
        return sum(file.length for file in self.files if file.version.for_decoder)

    @property
    def counted_length(self) -> int:
        """The tokens that it takes from the context. As in TGIS, a decoder's rows count with the start token."""
        return self.length + (self.decoder_length + 1 if self.decoder_length else 0)


@dataclass(frozen=True)
class PromptEmbeds:
    """Embeddings that come with a prompt. Each row replaces the token at one of the `positions`."""

    positions: Ids
    rows: NDArray[np.float32]
    digest: bytes


@dataclass(frozen=True)
class PromptImage:
    """An image in a prompt. It stays compressed, since the engine may ask for its pixels again."""

    image: Image
    layout: Layout
    field: str
    """Errors call the image by this name."""
    spans: tuple[ImageSpan, ...]
    """The place of each of the layout's views in the prompt's ids."""


@dataclass(frozen=True)
class Prompt:
    """A tokenized input."""

    ids: Sequence[int]
    field: str = "prompt"
    """Errors call the input by this name."""
    draft: Sequence[int] = ()
    """The caller's draft of how the output begins."""
    embeds: PromptEmbeds | None = None
    reply_format: ReplyFormat | None = None
    """A chat has this if its reply can hold reasoning or tool calls."""
    branch_points: tuple[int, ...] = ()
    """Positions in `ids` at which a chat's later prompts are expected to differ."""
    second_segment: int | None = None
    """The position from which a pair's tokens have the token type 1."""
    pooled_from: int = 0
    """Pooling leaves out the tokens before this position."""
    images: tuple[PromptImage, ...] = ()

    @property
    def spans(self) -> list[ImageSpan]:
        return [span for image in self.images for span in image.spans]

    def find_views(self, spans: Sequence[int]) -> tuple[PromptImage, list[int]]:
        """Return the image that these indices into `spans` belong to, and their indices among its views."""
        index = self.spans[spans[0]].image
        first = sum(len(image.spans) for image in self.images[:index])
        return self.images[index], [span - first for span in spans]


@dataclass(frozen=True, kw_only=True)
class CheckedRequest:
    """A request that has been tokenized and is known to fit the model. It keeps none of the inputs' text."""

    prompts: list[Prompt]
    task: Sampling | Pooling
    sampling: Sampling
    """The service treats pooling as a sequence that generates no tokens, so that task has these settings too."""
    max_tokens: list[int]
    """Each prompt's limit, lowered to what the context and the memory have room for."""
    soft_prompt: SoftPrompt | None
    pad_id: int
    """This token stands in for each of the soft prompt's positions."""
    decoder_prompt: Ids
    """The tokens from which an encoder-decoder's decoder starts. Other models have none, and continue the input."""
    constraint: Constraint | None
    grammar: Grammar | None
    """The grammar combines the constraint with the format of a chat's reply."""
    queue_bytes: int
    output_bytes: int
    deadline: float | None
    when_full: Literal["refuse", "wait"]
    quirks: Quirks
    post_processed: bool = False
    reasoning_budget: int | None = None
    beams: Beams | None = None
    """The search that each prompt gets, if the request or the model's generation config asks for one."""

    @property
    def sequence_count(self) -> int:
        return len(self.prompts) * self.sampling.n

    @property
    def image_bytes(self) -> int:
        """The size of the images' files. A prompt's equal images share one."""
        return sum({id(each.image): len(each.image.data) for prompt in self.prompts for each in prompt.images}.values())

    @property
    def soft_prompt_length(self) -> int:
        """The number of the soft prompt's positions that go before each input."""
        return self.soft_prompt.length if self.soft_prompt else 0
