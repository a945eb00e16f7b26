"""Gets a request what it needs before an engine can run it: its grammar, its adapter, and room for its output."""

import asyncio
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from forebay.engine.messages import Drop, EncoderInput, Generate, GrammarRef, LoraRef, Pool, PromptEmbedsRef, Submit
from forebay.engine.reasoning_limit import ReasoningLimit
from forebay.memory.accounts import Account
from forebay.runtime.errors import EngineFailure
from forebay.serving.beams import as_searches
from forebay.serving.config_rules import with_config_rules
from forebay.serving.generation import Generation
from forebay.serving.limits import ModelLimits, check_fits
from forebay.serving.output import SequenceOutput, TextAllowance
from forebay.serving.request import CheckedRequest, Pooling, PromptEmbeds
from forebay.serving.resources.adapters import Adapters
from forebay.serving.resources.grammars import Grammars
from forebay.serving.sampling import sampling_params
from forebay.serving.supervision.engine_client import EngineClient
from forebay.serving.token_ids import known_ids

REPLACED = "The request's adapter was replaced while it ran, and the engine then restarted. Send it again."


@dataclass
class RequestPreparer:
    engine: EngineClient
    output_account: Account
    adapters: Adapters
    grammars: Grammars
    limits: ModelLimits
    _attempts: dict[Generation, tuple[asyncio.Timeout, ExitStack]] = field(default_factory=dict)
    """Each request that is being prepared has a timeout that can interrupt it, and the resources that it has so far."""
    _allowances: set[TextAllowance] = field(default_factory=set)

    async def prepare(self, generation: Generation) -> list[Submit]:
        """Return the unfinished sequences, which must be sent at once. There are none if the attempt was abandoned."""
        with suppress(TimeoutError), ExitStack() as held:
            async with asyncio.timeout(None) as timeout:
                self._attempts[generation] = timeout, held
                try:
                    return await self._gather(generation, held)
                finally:
                    self._attempts.pop(generation, None)
        return []

    def abandon(self, generation: Generation) -> None:
        if generation in self._attempts:
            timeout, _ = self._attempts.pop(generation)
            timeout.reschedule(0)

    def abandon_all(self) -> list[Generation]:
        """Give up after the engine has crashed. Return the requests that were uploading to it, which are suspects."""
        uploading = [generation for generation, (_, held) in self._attempts.items() if held in self.engine.uploads]
        for generation in list(self._attempts):
            self.abandon(generation)
        return uploading

    def _eos_ids(self, request: CheckedRequest) -> tuple[int, ...]:
        reply_format = request.prompts[0].reply_format
        eos_ids = reply_format.eos_ids(self.limits.eos_ids) if reply_format else self.limits.eos_ids
        return tuple(known_ids(eos_ids, self.limits.vocab))

    async def _gather(self, generation: Generation, held: ExitStack) -> list[Submit]:
        """Take the resources in the order of their accounts, so that requests cannot deadlock."""
        request = generation.request
        grammar = None
        matcher_bytes = 0  # This is a matcher's size at first. Its growth is planned with the KV pages.
        if request.grammar:
            grammar_id, matcher_bytes = await self.grammars.pin(request.grammar, held)
            grammar = GrammarRef(grammar_id, self._eos_ids(request) or (self.limits.pad_id,))
        soft_prompt = None
        if request.soft_prompt and self.adapters.soft_prompts:
            soft_prompt = await self.adapters.soft_prompts.pin(request.soft_prompt, held)
        lora = None
        if generation.lora_folder and self.adapters.loras:
            scale = request.sampling.lora_scale
            lora = await self.adapters.loras.pin(
                generation.lora_folder, held, scale, for_images=request.image_bytes > 0
            )
        if not generation.admitted:
            await self._admit(generation, request.output_bytes + matcher_bytes * request.sequence_count)
        embeds = [await self._upload(each.embeds, held) if each.embeds else soft_prompt for each in request.prompts]

        self.engine.check()
        if generation not in self._attempts:  # The timeout that abandons an attempt takes a turn of the loop to fire.
            return []
        digests = [each.digest for each in (soft_prompt, lora) if each]
        if generation.sent_digests not in (None, digests):
            raise EngineFailure(REPLACED)
        generation.sent_digests = digests
        generation.while_running.push(held.pop_all())
        return self._build_sequences(generation, embeds, lora, grammar)

    async def _admit(self, generation: Generation, size: int) -> None:
        check_fits(self.output_account, size, "answers")
        client = generation.client.id
        if not self.output_account.has_room(size, client):  # No text is kept while a request waits.
            for allowance in self._allowances:
                allowance.release()
        charge = await self.output_account.reserve(size, generation.request.sampling.priority, client)
        if generation not in self._attempts:
            # The next attempt may wait for an adapter's cache slot, and holding this charge then could deadlock.
            charge.release()
            return
        generation.while_open.enter_context(charge)
        allowance = TextAllowance(self.output_account, generation.outputs)
        generation.text_allowance = allowance
        self._allowances.add(allowance)
        generation.while_open.callback(self._allowances.remove, allowance)
        generation.while_open.callback(allowance.release)

    async def _upload(self, embeds: PromptEmbeds, held: ExitStack) -> PromptEmbedsRef:
        id = self.engine.new_id()
        held.callback(self.engine.send, [Drop(id)])
        with self.engine.uploading(held):
            await self.engine.send_prompt_embeds(id, embeds.rows)
        return PromptEmbedsRef(id, len(embeds.rows), embeds.digest, embeds.positions)

    def _build_sequences(
        self,
        generation: Generation,
        embeds: list[PromptEmbedsRef | None],
        lora: LoraRef | None,
        grammar: GrammarRef | None,
    ) -> list[Submit]:
        """Describe each unfinished sequence to the engine, with whatever an earlier engine has made of it."""
        request = generation.request
        sampling = request.sampling
        quirks = request.quirks
        config = self.limits.config_for(quirks)
        eos_ids = () if sampling.ignore_eos else self._eos_ids(request)
        stop_ids = tuple(dict.fromkeys((*sampling.stop_token_ids, *eos_ids)))
        stop_words = tuple(map(tuple, sampling.stop_words_ids))
        bad_words = tuple(map(tuple, sampling.bad_words_ids))
        banned_ids = tuple(config.suppress_tokens or ())
        banned_first_ids = tuple(config.begin_suppress_tokens or ())
        first_scored = 0 if quirks.score_soft_prompt else request.soft_prompt_length
        prompts = [output.padded_prompt() for output in generation.outputs[:: sampling.n]]
        spans = [
            tuple(replace(span, start=request.soft_prompt_length + span.start) for span in prompt.spans)
            for prompt in request.prompts
        ]
        params = sampling_params(sampling, self.limits.defaults)

        def task(output: SequenceOutput) -> Generate | Pool:
            if isinstance(request.task, Pooling):
                prompt = request.prompts[output.prompt_index]
                return Pool(second_segment=prompt.second_segment, pooled_from=prompt.pooled_from, raw=request.task.raw)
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
            length = self.limits.decoder_length(output.prompt)
            return with_config_rules(generate, sampling, config, length, eos_ids)

        sequences = [
            Submit(
                id=output.id,
                prompt=prompts[output.prompt_index],
                task=task(output),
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
            for output in generation.unfinished_outputs()
        ]
        if request.beams:
            sequences = as_searches(sequences, generation.unfinished_outputs(), request.beams)
        return [_with_encoder(each, request) for each in sequences] if request.decoder_prompt else sequences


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
    if budget is None or budget >= output.max_tokens or request.beams:
        return None
    if not reply or reply.thinking not in ("possible", "begun"):
        return None
    closer = reply.tokens.get(reply.reasoning.closer.strip())
    if closer is None:
        return None
    opener = "" if reply.thinking == "begun" else reply.reasoning.opener.rstrip()
    return ReasoningLimit(budget, tuple(output.tokenizer.encode(opener, False)), closer)
