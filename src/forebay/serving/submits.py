"""Translates a checked request into the `Submit` messages that describe its sequences to the engine."""

from collections.abc import Iterator

from msgspec.structs import replace

from forebay.engine.messages import EncoderInput, Generate, GrammarRef, LoraRef, Pool, PromptEmbedsRef, Submit
from forebay.engine.reasoning_limit import ReasoningLimit
from forebay.serving.beams import as_searches
from forebay.serving.config_rules import with_config_rules
from forebay.serving.generation import Generation
from forebay.serving.limits import ModelLimits
from forebay.serving.output import SequenceOutput
from forebay.serving.request import CheckedRequest, Pooling, Prompt
from forebay.serving.sampling import sampling_params
from forebay.serving.token_ids import known_ids


def build_submits(
    generation: Generation,
    limits: ModelLimits,
    embeds: list[PromptEmbedsRef | None],
    lora: LoraRef | None,
    grammar: GrammarRef | None,
) -> list[Submit]:
    """Describe each unfinished sequence, with whatever an earlier engine has made of it. `embeds` go by prompt."""
    request = generation.request
    sampling = request.sampling
    outputs = generation.unfinished_outputs()
    tasks: list[Generate | Pool]
    if isinstance(request.task, Pooling):
        tasks = [_pool_task(request.prompts[output.prompt_index], request.task) for output in outputs]
    else:
        tasks = list(_generate_tasks(request, outputs, limits, grammar))
    prompts = [output.padded_prompt() for output in generation.outputs[:: sampling.n]]
    spans = [
        tuple(replace(span, start=request.soft_prompt_length + span.start) for span in prompt.spans)
        for prompt in request.prompts
    ]
    sequences = [
        Submit(
            id=output.id,
            prompt=prompts[output.prompt_index],
            task=task,
            priority=sampling.priority,
            client=generation.client.id,
            group=generation.outputs[0].id,
            cache_scope=generation.client.cache_scope,
            cache_salt=sampling.cache_salt,
            embeddings=embeds[output.prompt_index],
            adapter=lora,
            images=spans[output.prompt_index],
            branch_points=tuple(
                request.soft_prompt_length + point for point in request.prompts[output.prompt_index].branch_points
            ),
        )
        for output, task in zip(outputs, tasks, strict=True)
    ]
    if request.beams:
        sequences = as_searches(sequences, outputs, request.beams)
    return [_with_encoder(each, request) for each in sequences] if request.decoder_prompt else sequences


def eos_ids_of(request: CheckedRequest, limits: ModelLimits) -> tuple[int, ...]:
    """Return the model's EOS tokens, as the format of the request's reply changes them."""
    reply_format = request.prompts[0].reply_format
    eos_ids = reply_format.eos_ids(limits.eos_ids) if reply_format else limits.eos_ids
    return tuple(known_ids(eos_ids, limits.vocab))


def _pool_task(prompt: Prompt, pooling: Pooling) -> Pool:
    return Pool(second_segment=prompt.second_segment, pooled_from=prompt.pooled_from, raw=pooling.raw)


def _generate_tasks(
    request: CheckedRequest, outputs: list[SequenceOutput], limits: ModelLimits, grammar: GrammarRef | None
) -> Iterator[Generate]:
    sampling = request.sampling
    quirks = request.quirks
    config = limits.config_for(quirks)
    eos_ids = () if sampling.ignore_eos else eos_ids_of(request, limits)
    stop_ids = tuple(dict.fromkeys((*sampling.stop_token_ids, *eos_ids)))
    stop_words = tuple(map(tuple, sampling.stop_words_ids))
    bad_words = tuple(map(tuple, sampling.bad_words_ids))
    banned_ids = tuple(config.suppress_tokens or ())
    banned_first_ids = tuple(config.begin_suppress_tokens or ())
    first_scored = 0 if quirks.score_soft_prompt else request.soft_prompt_length
    params = sampling_params(sampling, limits.defaults)
    for output in outputs:
        generate = Generate(
            max_tokens=output.max_tokens,
            params=replace(params, seed=output.seed),
            min_tokens=sampling.min_tokens,
            stop_ids=stop_ids,
            stop_words=stop_words,
            bad_words=bad_words,
            banned_ids=banned_ids,
            banned_first_ids=banned_first_ids,
            no_repeat_ngram_size=sampling.no_repeat_ngram_size or 0,
            length_penalty=quirks.eos_penalty,
            logprobs=sampling.logprobs,
            final_scores=quirks.final_scores,
            prompt_logprobs=sampling.prompt_logprobs,
            scored_from=first_scored + (0 if request.beams else len(output.prompt_scores)),
            grammar=grammar,
            draft=tuple(request.prompts[output.prompt_index].draft),
            output=output.tokens or None,
            post_processed=request.post_processed,
            reasoning_limit=_reasoning_limit(request, output),
        )
        yield with_config_rules(generate, sampling, config, limits.decoder_length(output.prompt), eos_ids)


def _with_encoder(sequence: Submit, request: CheckedRequest) -> Submit:
    """Move a sequence's prompt to the encoder, and divide the rows of any soft prompt between the two stacks."""
    for_encoder = sequence.embeddings
    for_decoder = None
    prefix = request.soft_prompt
    if for_encoder and prefix and prefix.decoder_length:
        for_decoder = replace(for_encoder, length=prefix.decoder_length, first_row=prefix.length)
        for_encoder = replace(for_encoder, length=prefix.length) if prefix.length else None
    encoder = EncoderInput(sequence.prompt, for_encoder)
    return replace(sequence, prompt=request.decoder_prompt, embeddings=for_decoder, encoder=encoder)


def _reasoning_limit(request: CheckedRequest, output: SequenceOutput) -> ReasoningLimit | None:
    reply = output.reply_format
    budget = request.reasoning_budget
    if budget is None or budget >= output.max_tokens:
        return None
    if not reply or reply.thinking not in ("possible", "begun"):
        return None
    opener = "" if reply.thinking == "begun" else reply.reasoning.opener.rstrip()
    closer = reply.reasoning.closer.strip()
    opener_ids = tuple(output.tokenizer.encode(opener, False))
    if closer in reply.tokens:
        return ReasoningLimit(budget, opener_ids, (reply.tokens[closer],))
    closer_ids = tuple(output.tokenizer.encode(closer, False))
    return ReasoningLimit(budget, opener_ids, closer_ids, (opener.encode(), closer.encode())) if closer_ids else None
