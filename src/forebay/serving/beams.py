"""Decides whether a request runs as a beam search and whether that fits, and describes the search to the engine.

A request that asks for beams is refused if one of its settings cannot act in a search. A checkpoint's own `num_beams`
is only a default: a request with such a setting is sampled instead.
"""

from bisect import bisect_right
from itertools import groupby
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from forebay.backends.scores import MAX_ALTERNATIVES
from forebay.engine.messages import BeamChoice, Beams, Generate, Submit
from forebay.memory.kv_layout import KvLayout
from forebay.memory.plan import MemoryPlan
from forebay.models.config import GenerationConfig
from forebay.outputs.grammars import Grammar
from forebay.runtime.errors import InvalidRequest, TooLarge
from forebay.serving.output import SequenceOutput
from forebay.serving.request import ModelRequest, Prompt
from forebay.serving.sampling import MAX_BEAM_WIDTH, MAX_LENGTH_PENALTY, Sampling

T = TypeVar("T")
_UNFILTERED = {"top_p": (None, 1), "top_k": (None, -1, 0), "min_p": (None, 0), "typical_p": (0, 1)}
"""The values at which each of the filters for sampling does nothing."""


class KvRoom(NamedTuple):
    """The pages that one search may hold."""

    layout: KvLayout
    pages: int

    @classmethod
    def of(cls, plan: MemoryPlan) -> "KvRoom":
        """A search gets half of the guaranteed pool, or as much as one full-length request if that is more.

        The scheduler never takes a client's only running sequence away, so a larger search could shut others out.
        """
        return cls(plan.layout, max(plan.pages // 2, plan.request_pages))

    def max_tokens(self, width: int, prompt: int, encoder_input: int, ceiling: int) -> int:
        """Return the longest output, up to the `ceiling`, for which so many beams fit."""
        pages = self.pages - self.layout.pages_for(encoder_input)
        lengths = range(prompt + 1, prompt + ceiling + 1)
        return bisect_right(lengths, pages, key=lambda length: self.layout.search_pages(prompt, length, width))


def asks_for_beams(sampling: Sampling) -> bool:
    return (sampling.beam_width or 1) > 1 or _asks_for_groups(sampling)


def _asks_for_groups(sampling: Sampling) -> bool:
    return (sampling.num_beam_groups or 1) > 1 or bool(sampling.diversity_penalty)


def choose_beams(
    request: ModelRequest,
    sampling: Sampling,
    prompts: list[Prompt],
    grammar: Grammar | None,
    config: GenerationConfig,
    eos_count: int,
) -> Beams | None:
    """Return the search that a request gets, if any. It has no choices or stop strings yet."""
    width = sampling.beam_width or min(config.num_beams or 1, MAX_BEAM_WIDTH)
    if width <= 1:
        _refuse_without_beams(sampling)
        return None
    if sampling.max_tokens == 0:
        return None
    conflict = _conflict(request, sampling, prompts, grammar) or _excess(sampling, width, eos_count)
    if asks_for_beams(sampling):
        if conflict:
            raise conflict
    elif conflict or sampling.temperature or (config.do_sample and sampling.temperature is None):
        return None
    length_penalty = _first_given(sampling.length_penalty, config.length_penalty, 1.0)
    beams = Beams(
        width=width,
        returned=sampling.n,
        length_penalty=min(max(length_penalty, -MAX_LENGTH_PENALTY), MAX_LENGTH_PENALTY),
        early_stopping=_first_given(sampling.early_stopping, config.early_stopping, False),
    )
    return _with_groups(beams, sampling, config)


def too_wide(width: int, wanted: int, fitting: int | None) -> TooLarge:
    remedy = f"Lower the width, set max_tokens to {fitting}" if fitting else "Lower the width, shorten the prompt"
    return TooLarge(
        f"A beam_width of {width} does not fit in a search's share of the KV cache with this prompt and {wanted} "
        f"more tokens. {remedy}, or raise --memory.",
        "beam_width",
    )


def as_searches(sequences: list[Submit], outputs: list[SequenceOutput], beams: Beams) -> list[Submit]:
    """Replace the sequences of each prompt by one search. The `outputs` are those of the sequences."""
    stops = outputs[0].sampling.stop
    tokenizer = outputs[0].tokenizer
    # The engine knows no text for a special token, so a stop string that spells one becomes a stop word.
    spelled = tuple((token,) for token in tokenizer.special_ids if tokenizer.piece(token) in stops) if stops else ()
    beams = replace(beams, stop_strings=tuple(stop.encode(errors="surrogatepass") for stop in stops))
    searches = []
    for _, group in groupby(zip(sequences, outputs, strict=True), key=lambda pair: pair[1].prompt_index):
        pairs = list(group)
        choices = tuple(BeamChoice(each.id, each.index % beams.returned, len(each.tokens)) for _, each in pairs)
        first, _ = pairs[0]
        assert isinstance(first.task, Generate)
        task = replace(
            first.task,
            params=replace(first.task.params, temperature=0),
            stop_words=first.task.stop_words + spelled,
            output=None,
            beams=replace(beams, choices=choices),
        )
        searches.append(replace(first, task=task))
    return searches


def _first_given(requested: T | None, configured: T | None, default: T) -> T:
    return next(value for value in (requested, configured, default) if value is not None)


def _refuse_without_beams(sampling: Sampling) -> None:
    """A caller that sets the width to 1 knows that there is no search, so its length penalty may pass."""
    needs_beams = {
        "num_beam_groups": (sampling.num_beam_groups or 1) > 1,
        "diversity_penalty": sampling.diversity_penalty,
        "length_penalty": sampling.length_penalty not in (None, 1) and sampling.beam_width is None,
    }
    for name, is_set in needs_beams.items():
        if is_set:
            raise InvalidRequest(f"{name} acts only in a beam search. Set beam_width above 1, or leave it out.", name)


def _conflict(
    request: ModelRequest, sampling: Sampling, prompts: list[Prompt], grammar: Grammar | None
) -> InvalidRequest | None:
    """Return the refusal of the first setting that cannot act in a search. At temperature 0 no filter acts anyway."""
    names = []
    if sampling.temperature not in (None, 0, 1):
        names.append("temperature")
    if sampling.temperature != 0:
        names += [name for name, neutral in _UNFILTERED.items() if getattr(sampling, name) not in neutral]
    if grammar:
        names.append(grammar.field)
    if any(prompt.draft for prompt in prompts):
        names.append("draft_tokens")
    if request.post_processed:
        names.append("logits_post_processor")
    if request.reasoning_budget is not None:
        names.append("thinking.budget_tokens")
    if not names:
        return None
    return InvalidRequest(f"{names[0]} cannot act in a beam search. Leave it out, or do without beams.", names[0])


def _excess(sampling: Sampling, width: int, eos_count: int) -> InvalidRequest | None:
    if sampling.n > width:
        return InvalidRequest(f"n is {sampling.n}, but a search returns at most its {width} beams. Lower it.", "n")
    stop_ids = len(sampling.stop_token_ids) + eos_count
    if width + stop_ids > MAX_ALTERNATIVES:
        return InvalidRequest(
            f"A search has {width} beams and {stop_ids} stop_token_ids and EOS tokens, but the limit is "
            f"{MAX_ALTERNATIVES} in all. Use fewer of either.",
            "stop_token_ids" if sampling.stop_token_ids else "beam_width",
        )
    return None


def _with_groups(beams: Beams, sampling: Sampling, config: GenerationConfig) -> Beams:
    """Check the groups as OpenVINO GenAI does. Those of the checkpoint are left out if they do not suit the width."""
    groups = _first_given(sampling.num_beam_groups, config.num_beam_groups, 1)
    configured_penalty = config.diversity_penalty if groups > 1 else None
    penalty = _first_given(sampling.diversity_penalty, configured_penalty, 0.0)
    if groups < 1 or beams.width % groups:
        message = f"num_beam_groups is {groups}, but must divide the beam_width of {beams.width}."
        error = InvalidRequest(message, "num_beam_groups")
    elif (groups > 1) != (penalty > 0):
        message = (
            "diversity_penalty must be above 0 if num_beam_groups is above 1, and otherwise 0. Set both or neither."
        )
        error = InvalidRequest(message, "diversity_penalty")
    else:
        return replace(beams, groups=groups, diversity_penalty=penalty)
    if _asks_for_groups(sampling):
        raise error
    return beams
