"""`LLM`, and conversations with it."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, overload

from forebay.config.validation import check_text, typed
from forebay.inputs.chat.control_tokens import ESCAPE
from forebay.library import inputs
from forebay.library.batch import PendingBatch
from forebay.library.handle import Handle
from forebay.library.host import Host
from forebay.library.inputs import Messages, PreparedInput, Text
from forebay.library.mailbox import Mailbox
from forebay.library.outputs import Output, Piece
from forebay.library.perf_metrics import StepRecorder
from forebay.library.retrieval import RetrievalCalls
from forebay.library.streaming import Streamer, check_streamer
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import ModelInput
from forebay.serving.resources.loras import LoraRegistry
from forebay.serving.sampling import Sampling

Samplings = Sampling | Sequence[Sampling] | None
Streamers = Streamer | Sequence[Streamer] | None


class LLM(RetrievalCalls):
    """A model, run by an engine in a process of its own. Any thread may use it, and all requests share steps.

    `model` is a hub id or a folder. The options are those of `forebay serve`, such as memory="2GiB".
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._host = Host(self, model, options)
        self._recorder = StepRecorder(self._host.service, self._host.options)
        self._host.post_if_open(partial(self._host.service.engine.on_report.append, self._recorder.on_report))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine's process. Unfinished requests fail with `Closed`."""
        self._host.close()

    @property
    def max_model_len(self) -> int:
        return self._host.service.limits.max_model_len

    @property
    def load_time(self) -> float:
        """The milliseconds that opening the model took."""
        return 1000 * self._host.load_seconds

    @overload
    def generate(  # type: ignore[overload-overlap]  # A str is a Sequence[str] too.
        self,
        prompt: Text,
        sampling: Sampling | None = None,
        *,
        streamer: Streamer | None = None,
        prefix_id: str | None = None,
    ) -> Output: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Text],
        sampling: Samplings = None,
        *,
        streamer: Streamers = None,
        prefix_id: str | None = None,
        progress: bool | None = None,
    ) -> list[Output]: ...

    def generate(
        self,
        prompt: Text | Sequence[Text],
        sampling: Samplings = None,
        *,
        streamer: Streamers = None,
        prefix_id: str | None = None,
        progress: bool | None = None,
    ) -> Output | list[Output]:
        """Continue a text or a list of token ids, or each in a list of those.

        For a list, `sampling` and `streamer` may be lists too. A single streamer gets one input after another.
        There is a progress bar for a list that has no streamer, unless `progress` says otherwise.
        """
        return self._complete(*inputs.read_texts(prompt), sampling, streamer, prefix_id, progress)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: str | Messages,
        sampling: Sampling | None = None,
        *,
        images: Any = None,
        streamer: Streamer | None = None,
        prefix_id: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        split_special_tokens: bool = True,
    ) -> Output: ...

    @overload
    def chat(
        self,
        messages: Sequence[str | Messages],
        sampling: Samplings = None,
        *,
        streamer: Streamers = None,
        prefix_id: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        split_special_tokens: bool = True,
        progress: bool | None = None,
    ) -> list[Output]: ...

    def chat(
        self,
        messages: str | Messages | Sequence[str | Messages],
        sampling: Samplings = None,
        *,
        images: Any = None,
        streamer: Streamers = None,
        prefix_id: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        split_special_tokens: bool = True,
        progress: bool | None = None,
    ) -> Output | list[Output]:
        """Answer a user's text or a list of messages, or each in a list of those. Otherwise it is like `generate`.

        `images` go with a single text. Each is a path, a file's bytes, a pillow image or an array of uint8 pixels.
        """
        chats = inputs.read_chats(
            messages,
            images=images,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            split_special_tokens=split_special_tokens,
        )
        return self._complete(*chats, sampling, streamer, prefix_id, progress)

    def apply_chat_template(
        self,
        messages: str | Messages,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        split_special_tokens: bool = True,
    ) -> str:
        """Return the text of the prompt that `chat` would answer."""
        chats, many = inputs.read_chats(
            messages,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            split_special_tokens=split_special_tokens,
        )
        if many:
            raise InvalidRequest("This takes one text, or one list of messages.", "messages")
        prompts = self._host.service.prompts
        rendering = self._host.call(partial(prompts.render, chats[0], prompts.templates))
        if rendering.controls and ESCAPE in rendering.text:
            raise InvalidRequest(
                "The messages spell out a special token, which a prompt's text cannot tell from the template's own. "
                "Pass them to chat, or set split_special_tokens=False if you trust them.",
                "messages",
            )
        return rendering.text

    def start_chat(self, system: str | None = None) -> "Conversation":
        return Conversation(self, system)

    def add_request(
        self, prompt: Text | Messages, sampling: Sampling | None = None, *, prefix_id: str | None = None
    ) -> Handle:
        """Start a request, and return once it has been checked. Raise `Overloaded` if the queue is full."""
        handle, start = self._handle(prompt, sampling, prefix_id, wait_for_room=False)
        self._host.call(start)
        return handle

    def stream(
        self, prompt: Text | Messages, sampling: Sampling | None = None, *, prefix_id: str | None = None
    ) -> Iterator[Piece]:
        """Give a request's pieces as they come. Leaving the iteration early cancels the request."""
        handle, start = self._handle(prompt, sampling, prefix_id, wait_for_room=True)
        with handle:
            self._host.call(start)
            yield from handle

    async def stream_async(
        self, prompt: Text | Messages, sampling: Sampling | None = None, *, prefix_id: str | None = None
    ) -> AsyncIterator[Piece]:
        handle, start = self._handle(prompt, sampling, prefix_id, wait_for_room=True)
        with handle:
            await self._host.call_async(start)
            async for piece in handle:
                yield piece

    async def generate_async(
        self, prompt: Text | Messages, sampling: Sampling | None = None, *, prefix_id: str | None = None
    ) -> Output:
        """Return a request's whole output. Cancelling the task cancels the request."""
        handle, start = self._handle(prompt, sampling, prefix_id, wait_for_room=True)
        with handle:
            await self._host.call_async(start)
            return await handle

    def load_lora(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Make an adapter's folder or hub id available to `Sampling(lora=name)`."""
        name = typed("name", name, str)
        source = typed("path", path, str)
        self._host.call(partial(self._loras().load, name, source, replace))

    def unload_lora(self, name: str) -> None:
        async def unload() -> None:
            self._loras().unload(name)

        name = typed("name", name, str)
        self._host.call(unload)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text = typed("text", text, str)
        check_text("text", text)
        return self._host.service.tokenizer.encode(text, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        token_ids = typed("token_ids", token_ids, list[int])
        self._host.service.limits.check_ids(token_ids, "token_ids")
        return self._host.service.tokenizer.decode(token_ids, skip_special_tokens)

    def _loras(self) -> LoraRegistry:
        loras = self._host.service.loras
        if not loras:
            raise InvalidRequest("This model takes no adapters. Open it with allow_lora_loading=True.", "lora")
        return loras

    def _handle(
        self, prompt: object, sampling: object, prefix_id: str | None, wait_for_room: bool
    ) -> tuple[Handle, Callable[[], Coroutine[Any, Any, None]]]:
        """Return a handle, and the function that starts its request.

        The handle exists first, so that the request is cancelled wherever its caller is interrupted.
        """
        given = [inputs.read_one(prompt)]
        samplings = inputs.read_samplings(sampling, 1)
        mailbox = Mailbox(self._host, self._recorder)
        service = self._host.service

        async def start() -> None:
            [prepared] = await inputs.prepare_all(service, given, samplings, prefix_id)
            if not wait_for_room:
                service.check_capacity(prepared.request.sequence_count)
            mailbox.start_prepared(prepared, asyncio.Lock())

        return Handle(mailbox, self), start

    def _complete(
        self,
        given: Sequence[ModelInput],
        many: bool,
        sampling: Samplings,
        streamer: Streamers,
        prefix_id: str | None,
        progress: bool | None,
    ) -> Output | list[Output]:
        samplings = inputs.read_samplings(sampling, len(given))
        streamers = _read_streamers(streamer, samplings)
        requests = self._host.call(partial(inputs.prepare_all, self._host.service, given, samplings, prefix_id))
        mailboxes = [Mailbox(self._host, self._recorder) for _ in requests]
        if progress is None:
            progress = many and not streamers
        batch = PendingBatch(mailboxes, streamers)
        outputs = batch.run(lambda: self._host.call(partial(_start_all, requests, mailboxes)), progress)
        return outputs if many else outputs[0]


async def _start_all(requests: list[PreparedInput], mailboxes: list[Mailbox]) -> None:
    """Start the requests in order, and empty both lists, so that each request's memory is freed as it finishes."""
    line = asyncio.Lock()
    for request, mailbox in zip(requests, mailboxes, strict=True):
        mailbox.start_prepared(request, line)
    requests.clear()
    mailboxes.clear()


def _read_streamers(given: Any, samplings: Sequence[Sampling]) -> list[Streamer]:
    if given is None:
        return []
    each = type(given) in (list, tuple)
    streamers = list(given) if each else [given]
    if each and (len(streamers) != len(samplings) or len(set(map(id, streamers))) < len(streamers)):
        raise InvalidRequest(
            f"Give one streamer, or a different one for each of the {len(samplings)} inputs.", "streamer"
        )
    for streamer in streamers:
        check_streamer(streamer)
    if any(sampling.n > 1 for sampling in samplings):
        raise InvalidRequest(
            "A streamer takes one choice, but n is above 1. Use stream, whose pieces say whose they are.", "n"
        )
    return streamers


class Conversation:
    """A chat that keeps its `history`, a list of messages that may be edited between turns."""

    def __init__(self, llm: LLM, system: str | None = None) -> None:
        self.history: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
        self._llm = llm
        self._lock = threading.Lock()

    def send(
        self, text: str, sampling: Sampling | None = None, *, images: Any = None, streamer: Streamer | None = None
    ) -> Output:
        """Answer a message. It and its answer join the history, unless the streamer cancels or anything is raised."""
        with self._lock:
            question = inputs.user_message(text, images)
            output = self._llm.chat([*self.history, question], sampling, streamer=streamer)
            if output.finish_reason != "cancelled":
                self.history += [question, {"role": "assistant", "content": output.text}]
            return output
