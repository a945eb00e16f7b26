"""What a generation adds to its request's span: the gen_ai attributes, and the spans `queue`, `prefill` and `decode`.

The spans are made when the generation closes, from times that its outputs keep anyway, so a token costs nothing. A
request has one span of each kind however many sequences it has, and each phase ends when the first sequence leaves it.
"""

import time
from functools import partial

from forebay.backends.protocol import SamplingParams
from forebay.runtime.spans import Span
from forebay.serving.generation import Generation
from forebay.serving.request import Chat, ModelRequest, Pair
from forebay.serving.sampling import Sampling


def describe_request(span: Span, request: ModelRequest, model: str) -> None:
    """Add what is known before a request is checked, so that a refused one has it too."""
    task = request.task
    adapter = task.lora if isinstance(task, Sampling) else None
    span.set(
        {
            "gen_ai.request.model": adapter or model,
            "gen_ai.response.model": model,
            "gen_ai.prompt": _prompt_text(request) if span.includes_prompts else None,
        }
    )


def follow_generation(span: Span, generation: Generation, params: SamplingParams) -> None:
    """`params` are the request's settings with the model's defaults filled in."""
    request = generation.request
    span.set({"gen_ai.request.id": generation.id})
    if isinstance(request.task, Sampling):
        span.set(
            {
                "gen_ai.request.n": request.task.n,
                "gen_ai.request.max_tokens": max(request.max_tokens),
                "gen_ai.request.temperature": float(params.temperature),
                "gen_ai.request.top_p": float(params.top_p),
            }
        )
    generation.on_close.append(partial(_record_outcome, span))


def _prompt_text(request: ModelRequest) -> str | None:
    """Return the first input's text. For a chat, that is the text of its last message, and for a pair the query."""
    given: object = request.inputs[0] if request.inputs else None
    if isinstance(given, Chat):
        given = given.messages[-1].get("content") if given.messages else None
        if isinstance(given, list):
            given = next((part["text"] for part in given if isinstance(part, dict) and "text" in part), None)
    if isinstance(given, Pair):
        return given.query
    return given if isinstance(given, str) else None


def _record_outcome(span: Span, generation: Generation) -> None:
    outputs = generation.outputs
    prompt_tokens = sum(len(prompt.ids) for prompt in generation.request.prompts)
    output_tokens = sum(len(output.tokens) for output in outputs)
    cached_tokens = sum(output.cached_tokens for output in outputs[:: len(outputs) // len(generation.request.prompts)])
    span.set(
        {
            "gen_ai.usage.prompt_tokens": prompt_tokens,
            "gen_ai.usage.input_tokens": prompt_tokens,
            "gen_ai.usage.completion_tokens": output_tokens,
            "gen_ai.usage.output_tokens": output_tokens,
            "gen_ai.usage.cache_read.input_tokens": cached_tokens,
            "gen_ai.usage.num_sequences": len(outputs),
            "gen_ai.response.finish_reasons": sorted({output.finish or "abort" for output in outputs}),
        }
    )

    # A time that a sequence has not reached is still equal to its time of arrival.
    arrived_at = outputs[0].arrived_at
    admitted = [output.admitted_at for output in outputs if output.admitted_at != output.arrived_at]
    answering = [output for output in outputs if output.first_token_at != output.arrived_at]
    ran_to_finish = all(output.finish and output.last_token_at != output.arrived_at for output in outputs)
    ended_at = max(output.last_token_at for output in outputs) if ran_to_finish else time.monotonic()
    admitted_at = max(arrived_at, min(admitted, default=ended_at))
    first_token_at = max(admitted_at, min((output.first_token_at for output in answering), default=ended_at))

    latencies = {"e2e": ended_at - arrived_at, "time_in_queue": admitted_at - arrived_at}
    span.child("queue", arrived_at).end(admitted_at)
    if admitted:
        latencies["time_in_model_inference"] = ended_at - admitted_at
        latencies["time_in_model_prefill"] = first_token_at - admitted_at
        span.child("prefill", admitted_at).end(first_token_at)
    if any(output.progress for output in outputs):
        latencies["time_to_first_token"] = first_token_at - arrived_at
        latencies["time_in_model_decode"] = ended_at - first_token_at
        span.child("decode", first_token_at).end(ended_at)
    span.set({f"gen_ai.latency.{name}": seconds for name, seconds in latencies.items()})
