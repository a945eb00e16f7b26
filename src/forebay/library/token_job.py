"""A request of `Executor` or `BatchManager`, whose events become responses."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from forebay.backends.scores import Score
from forebay.library.host import Host
from forebay.library.job import RequestJob
from forebay.library.post_processors import PostProcessedRequest, PostProcessors
from forebay.library.requests import AcceptedRequest, FinishReason, Response, Result
from forebay.library.statistics import RequestStage, RequestStats
from forebay.runtime.errors import ForebayError
from forebay.serving.output import TokenEvent


@dataclass
class _Choice:
    """One returned sequence or beam. The lists hold what has not been sent yet."""

    index: int
    generated: int = 0
    cumulative_logprob: float = 0.0
    finish: FinishReason = FinishReason.NOT_FINISHED
    ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)


class TokenJob(RequestJob):
    """Sampled sequences have results of their own, and beams share each result."""

    def __init__(
        self,
        host: Host,
        id: int,
        accepted: AcceptedRequest,
        exclude_input: bool,
        post_processors: PostProcessors,
        respond: Callable[["TokenJob", Response], None],
    ) -> None:
        super().__init__(host)
        self.id = id
        self.accepted = accepted
        self.computed = 0
        """The number of tokens that were computed by the end of the last step that the request was in."""
        self._post_processors = post_processors
        self._respond = respond
        self._scored = accepted.checked.sampling.logprobs is not None
        self._searching = (accepted.checked.sampling.beam_width or 1) > 1
        self._echo = not (accepted.streaming or exclude_input)
        self._choices = {index: _Choice(index) for index in range(accepted.checked.sampling.n)}
        """The choices that have not had their last result."""
        self._failure: ForebayError | None = None

    def reached(self, by_sequence: Mapping[int, int]) -> int | None:
        """Return how far a step gets the furthest of the request's sequences, or None if it has none of them."""
        return max((by_sequence[output.id] for output in self.outputs if output.id in by_sequence), default=None)

    def watching(self) -> AbstractContextManager[None]:
        accepted = self.accepted
        if accepted.post_processor is None:
            return nullcontext()
        request = PostProcessedRequest(self.id, accepted.client_id, accepted.post_processor, accepted.lead, self._fail)
        return self._post_processors.serving(request, self.outputs)

    def on_event(self, event: TokenEvent) -> None:
        choice = self._choices[event.output.index]
        choice.texts.append(event.text)
        if event.token is not None:
            choice.ids.append(event.token)
            choice.generated += 1
            if self._scored:
                choice.scores.append(event.score)
                choice.cumulative_logprob += choice.scores[-1].logprob
        choice.finish = _finish_reason(event)
        # The last result waits for `on_done`, by when the request has left the queue.
        if self._searching:
            beams = list(self._choices.values())
            if self.accepted.streaming and all(beam.ids and not beam.finish for beam in beams):
                self._send(beams)
        elif len(self._choices) > 1 if choice.finish else self.accepted.streaming:
            self._send([choice])

    def on_done(self, error: BaseException | None) -> None:
        error = self._failure or error
        if error:
            self._respond(self, Response(self.id, None, str(error) or repr(error)))
            return
        choices = list(self._choices.values())
        for choice in choices:
            choice.finish = choice.finish or FinishReason.CANCELLED
        for together in [choices] if self._searching else [[choice] for choice in choices]:
            self._send(together)

    def stats(self, scheduled: Mapping[int, int], paused: Collection[int]) -> RequestStats:
        generated = max((len(output.tokens) for output in self.outputs), default=0)
        input_length = len(self.accepted.checked.prompts[0].ids)
        if self.outputs and all(output.finish for output in self.outputs):
            stage = RequestStage.GENERATION_COMPLETE
        elif generated or self.computed > input_length:  # Beams may run for long before they agree on a token.
            stage = RequestStage.GENERATION_IN_PROGRESS
        elif self.computed:
            stage = RequestStage.CONTEXT_IN_PROGRESS
        else:
            stage = RequestStage.QUEUED
        return RequestStats(
            id=self.id,
            stage=stage,
            context_prefill_position=min(self.computed, input_length),
            num_generated_tokens=generated,
            scheduled=self.reached(scheduled) is not None,
            paused=any(output.id in paused for output in self.outputs),
        )

    def _fail(self, error: ForebayError) -> None:
        self._failure = self._failure or error
        self.cancel()

    def _send(self, choices: list[_Choice]) -> None:
        """Send one result, for a sampled sequence or for all beams."""
        for choice in choices:
            if choice.finish:
                del self._choices[choice.index]
        first, *others = map(self._take_result, choices)
        self._respond(self, Response(self.id, replace(first, others=tuple(others))))

    def _take_result(self, choice: _Choice) -> Result:
        output = self.outputs[choice.index] if self.outputs and choice.finish else None
        prompt_scored = self.accepted.checked.sampling.prompt_logprobs is not None
        cumulative_logprob = choice.cumulative_logprob if self._scored else None
        if output and output.beam_logprob is not None:
            cumulative_logprob = output.beam_logprob
        result = Result(
            output_ids=[*self.accepted.lead, *choice.ids] if self._echo else choice.ids,
            text="".join(choice.texts),
            sequence_length=len(self.accepted.lead) + choice.generated,
            finish_reason=choice.finish,
            logprobs=choice.scores if self._scored else None,
            cum_log_prob=cumulative_logprob,
            prompt_logprobs=list(output.prompt_scores) if output and prompt_scored else None,
            sequence_index=0 if self._searching else choice.index,
            sequences_left=len(self._choices),
        )
        choice.ids = []
        choice.texts = []
        choice.scores = []
        return result


def _finish_reason(event: TokenEvent) -> FinishReason:
    if not event.finish:
        return FinishReason.NOT_FINISHED
    if event.finish == "length":
        return FinishReason.LENGTH
    by_id = event.output.cutoff == "stop" and event.output.stop_string is None
    return FinishReason.END_ID if by_id else FinishReason.STOP_WORDS
