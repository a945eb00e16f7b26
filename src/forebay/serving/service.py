"""A started model. A request takes a place in the queue, waits there for the memory to finish, and then runs."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from forebay.engine.messages import Cancel, Drop, Embeddings, Guidance, Report
from forebay.errors import EngineFailure, ForebayError, InvalidRequest, Overloaded, TooLarge
from forebay.memory.ledger import Charge, Ledger
from forebay.memory.plan import MemoryPlan
from forebay.serving import costs
from forebay.serving.adapters import Adapters
from forebay.serving.choice import Choice
from forebay.serving.generation import Generation
from forebay.serving.grammars import Grammars
from forebay.serving.link import Link
from forebay.serving.loras import lora_is_off
from forebay.serving.metrics import Metrics
from forebay.serving.prompts import Prompts
from forebay.serving.request import Prompt, Sampling, Table
from forebay.serving.soft_prompts import SoftPrompt, store_is_off
from forebay.sizes import format_size
from forebay.text.grammars import LONGEST


class Service:
    def __init__(
        self,
        name: str,
        source: str,
        plan: MemoryPlan,
        link: Link,
        ledger: Ledger,
        prompts: Prompts,
        adapters: Adapters,
        grammars: Grammars,
        capacity: int,
    ) -> None:
        self.name, self.source, self.prompts, self.rules = name, source, prompts, prompts.rules
        self.plan, self.capacity, self.created = plan, capacity, int(time.time())
        self.limits, self.link, self.ledger, self._grammars = plan.limits, link, ledger, grammars
        self.soft_prompts, self.loras = adapters.soft_prompts, adapters.loras
        self.metrics = Metrics(name, plan, ledger, self.soft_prompts, lambda: self._sequences - len(self._live))
        if self.loras:
            self.metrics.watch_loras(capacity, self._unfinished)
        self._sequences = self._next_id = 0
        self._room = asyncio.Event()
        self._live: dict[int, tuple[Choice, Generation]] = {}
        """The sequences that the engine has been given and has not finished."""
        self._starting: dict[Generation, asyncio.Timeout] = {}
        link.on_report.append(self._on_report)
        link.on_fault.append(self._fail_all)

    def check_room(self, sequences: int, field: str = "n") -> None:
        """Doors call this before preparing prompts too, so that an overloaded server refuses cheaply."""
        self.link.check()
        if sequences > self.capacity:
            raise TooLarge(
                f"The request has {sequences} sequences (prompts times n), and this server holds {self.capacity}. "
                "Send it in parts.",
                field,
            )
        if self._sequences + sequences > self.capacity:
            raise Overloaded(f"The queue is full, with {self._sequences} sequences in the server. Retry shortly.")

    async def take_room(self, size: int, what: str) -> Charge:
        """In the queue's account, which refuses and never waits, since its callers still hold a decoded request."""
        self._check_size("queue", size, what)
        if not (queue := self.ledger["queue"]).has_room(size):
            raise Overloaded(f"The queue is full, with {format_size(queue.used)} of requests in it. Retry shortly.")
        return await queue.reserve(size)

    async def find_soft_prompt(self, id: str | None) -> SoftPrompt | None:
        if id is None:
            return None
        if not self.soft_prompts:
            raise store_is_off()
        return await self.soft_prompts.find(id)

    def check(
        self, prompts: list[Prompt], sampling: Sampling, prefix: int, usual_tokens: int | None = None
    ) -> tuple[list[int], int, int]:
        """Refuse what could never run. Returns each prompt's max_tokens, and the bytes for `queue` and for `output`."""
        most_tokens = self.rules.check(prompts, sampling, prefix, usual_tokens)
        lengths = [prefix + len(prompt.ids) for prompt in prompts]
        output, queued = (
            costs.output(lengths, most_tokens, sampling, self.rules.width),
            costs.queued(prompts, lengths, sampling),
        )
        if grammar := prompts[0].grammar(sampling):
            if grammar.length > LONGEST:
                field = grammar.field
                raise TooLarge(
                    f"{field} has {grammar.length} characters, and the limit is {LONGEST}. Shorten it.", field
                )
            queued += costs.grammar(grammar.length)
        queued += sum(prompt.style.size for prompt in prompts if prompt.style)
        if self._find_lora(sampling) and prefix:
            raise InvalidRequest("A request cannot have both a soft prompt and a LoRA adapter. Leave one out.", "lora")
        self._check_size("output", output, "answers")
        self._check_size("queue", queued, "prompts and settings")
        return most_tokens, queued, output

    async def enqueue(
        self,
        prompts: list[Prompt],
        sampling: Sampling,
        soft_prompt: SoftPrompt | None = None,
        *,
        usual_tokens: int | None = None,
        door_bytes: int = 0,
    ) -> Generation:
        """Take `n` choices for each prompt: all of them, or none. Choice i of prompt p has index p * n + i.

        `door_bytes` is what the caller keeps for its answer. It enters the result at once, and then calls `start`.
        """
        count, prefix = len(prompts) * sampling.n, soft_prompt.length if soft_prompt else 0
        most_tokens, queued, output = self.check(prompts, sampling, prefix, usual_tokens)
        charge = await self.take_room(door_bytes + queued, "prompts and settings")
        now = time.monotonic()
        try:
            self.check_room(count)
            lora, grammar = self._find_lora(sampling), prompts[0].grammar(sampling)
            requests = self.rules.submissions(self._next_id, prompts, most_tokens, sampling, prefix)
            choices = [
                Choice(i, request, prefix, sampling, self.prompts.tokenizer, now, prompts[i // sampling.n].style)
                for i, request in enumerate(requests)
            ]
        except BaseException:
            charge.release()
            raise
        self._next_id += count
        self._sequences += count
        generation = Generation(choices, soft_prompt, [prompt.table for prompt in prompts], output, self._close)
        generation.lora, generation.grammar = lora, grammar
        generation.while_kept.callback(self._room.set)
        generation.while_kept.enter_context(charge)
        return generation

    async def enqueue_when_room(
        self,
        prompts: list[Prompt],
        sampling: Sampling,
        soft_prompt: SoftPrompt | None = None,
        usual_tokens: int | None = None,
    ) -> Generation:
        """For callers that would rather wait than be refused."""
        while True:
            try:
                self.check_room(len(prompts) * sampling.n)
                return await self.enqueue(prompts, sampling, soft_prompt, usual_tokens=usual_tokens)
            except Overloaded:
                self._room.clear()
                await self._room.wait()

    async def start(self, generation: Generation, deadline: float | None = None) -> None:
        """Wait for its grammar, its adapter and room for its whole output, then hand it to the engine.

        At the `deadline`, on the monotonic clock, whatever is unfinished ends as it stands.
        """
        seconds = None if deadline is None else deadline - time.monotonic()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds) as self._starting[generation]:
                    await self._submit(generation)
        finally:
            del self._starting[generation]
        generation.check()
        if deadline is not None:
            timer = asyncio.get_running_loop().call_later(deadline - time.monotonic(), self._expire, generation)
            generation.while_running.callback(timer.cancel)

    async def _submit(self, generation: Generation) -> None:
        choices, held, size = generation.choices, generation.while_running, generation.output_bytes
        soft = adapter = guidance = None
        if generation.grammar:
            id, matcher = await self._grammars.pin(generation.grammar, held)
            guidance = Guidance(id, tuple(self.rules.eos_ids) or (self.rules.pad_id,))
            size += costs.matchers(matcher, [choice.request.max_tokens for choice in choices])
            self._check_size("output", size, "answers")
        if generation.soft_prompt and self.soft_prompts:
            soft = await self.soft_prompts.pin(generation.soft_prompt, held)
        if generation.lora and self.loras:
            adapter = await self.loras.pin(generation.lora, held)
        charge = await self.ledger["output"].reserve(size, choices[0].request.priority)
        generation.while_kept.enter_context(charge)
        each = len(choices) // len(generation.tables)
        given = [await self._send_table(table, generation) if table else soft for table in generation.tables]
        self.link.check()
        self._live |= {choice.request.id: (choice, generation) for choice in choices}
        self.link.send(
            [replace(c.request, embeddings=given[c.index // each], adapter=adapter, guidance=guidance) for c in choices]
        )

    async def _send_table(self, table: Table, generation: Generation) -> Embeddings:
        id = next(self.link.ids)
        generation.while_running.callback(self.link.send, [Drop(id)])
        await self.link.send_rows(id, table.rows)
        return Embeddings(id, len(table.rows), table.digest, table.places)

    def _find_lora(self, sampling: Sampling) -> Path | None:
        if sampling.lora is None:
            return None
        if not self.loras:
            raise lora_is_off()
        return self.loras.find(sampling.lora)

    def _unfinished(self) -> list[Choice]:
        starting = [choice for generation in self._starting for choice in generation.choices]
        return [*starting, *(choice for choice, _ in self._live.values())]

    def _check_size(self, account: str, size: int, what: str) -> None:
        if size > (most := self.ledger[account].largest):
            raise TooLarge(
                f"The request's {what} could take {format_size(size)}, and this server gives one request "
                f"{format_size(most)}. Ask for fewer choices, tokens or logprobs at once, or raise --memory.",
                "n",
            )

    def _stop(self, generation: Generation, choices: list[Choice]) -> None:
        """The one way out for unfinished choices, whether or not the engine has them."""
        if running := [Cancel(choice.request.id) for choice in choices if self._live.pop(choice.request.id, None)]:
            self.link.send(running)
        generation.unfinished -= len(choices)
        self._sequences -= len(choices)
        if not generation.unfinished:
            generation.while_running.close()

    def _abort(self, generation: Generation) -> None:
        if generation.unfinished:
            self.metrics.on_abort(generation.unfinished)
            self._stop(generation, [choice for choice in generation.choices if not choice.finish])

    def _close(self, generation: Generation) -> None:
        self._abort(generation)
        self.link.after_commands(generation.while_kept.close)

    def _expire(self, generation: Generation) -> None:
        late = [choice for choice in generation.choices if not choice.finish]
        self._abort(generation)
        for choice in late:
            choice.end("time")
            generation.announce(choice)

    def _fail(self, generation: Generation, error: ForebayError) -> None:
        generation.fail(error)
        self._abort(generation)

    def _fail_all(self, reason: str) -> None:
        self._room.set()
        for generation in {generation for _, generation in self._live.values()}:
            self._fail(generation, EngineFailure(reason))
        for generation, wait in self._starting.items():
            generation.fail(EngineFailure(reason))
            if not wait.expired():
                wait.reschedule(0)

    def _on_report(self, report: Report) -> None:
        self.metrics.on_report(report)
        for update in report.updates:
            if update.id not in self._live:  # It crossed with its cancellation.
                continue
            choice, generation = self._live[update.id]
            before = len(choice.tokens), choice.last_at
            try:
                if not choice.advance(update):
                    continue
            except ForebayError as failure:
                self._fail(generation, failure)
                continue
            self.metrics.on_tokens(choice, *before)
            generation.announce(choice)
            if update.finish:
                del self._live[update.id]
            if choice.finish:
                self._stop(generation, [choice])
