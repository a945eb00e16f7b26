"""Gets a request what it needs before an engine can run it: its grammar, its adapter, and room for its output."""

import asyncio
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from forebay.engine.messages import Drop, GrammarRef, PromptEmbedsRef, Submit
from forebay.memory.accounts import Account
from forebay.runtime.errors import EngineFailure
from forebay.serving.charges import check_fits
from forebay.serving.generation import Generation
from forebay.serving.limits import ModelLimits
from forebay.serving.output_text import TextAllowance
from forebay.serving.request import PromptEmbeds
from forebay.serving.resources.adapters import Adapters
from forebay.serving.resources.grammars import Grammars
from forebay.serving.submits import build_submits, eos_ids_of
from forebay.serving.supervision.engine_client import EngineClient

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

    async def _gather(self, generation: Generation, held: ExitStack) -> list[Submit]:
        """Take the resources in the order of their accounts, so that requests cannot deadlock."""
        request = generation.request
        grammar = None
        matcher_bytes = 0  # This is a matcher's size at first. Its growth is planned with the KV pages.
        if request.grammar:
            grammar_id, matcher_bytes = await self.grammars.pin(request.grammar, held)
            grammar = GrammarRef(grammar_id, eos_ids_of(request, self.limits) or (self.limits.pad_id,))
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
        return build_submits(generation, self.limits, embeds, lora, grammar)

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
