"""Request bodies, and their translation to a `ModelRequest`. Null is the same as leaving a field out."""

import re
from collections import defaultdict, deque
from itertools import count
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from forebay.api.chats import chat_with_prefill
from forebay.api.ollama.options import OllamaOptions
from forebay.api.openai.fields import TopCount, chat_logprobs, refuse
from forebay.inputs.chat.image_parts import ImageSource, Part, image_part, images_then_text
from forebay.inputs.chat.messages import Message
from forebay.inputs.tools import read_tools
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import Chat, ModelInput, ModelRequest
from forebay.serving.sampling import make_constraint

_ZERO_DURATION = re.compile(r"0+(\.0*)?[a-zµ]*")


class OllamaBody(Struct, kw_only=True):
    model: str | None = None

    def refuse_unimplemented(self) -> None:
        """Only the bodies that generate text have such fields."""


class OllamaShow(OllamaBody, kw_only=True):
    name: str | None = None
    """Older clients name the model here."""

    def __post_init__(self) -> None:
        self.model = self.model or self.name


class OllamaEmbed(OllamaBody, kw_only=True):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Meta(ge=0)] | None = None


class OllamaEmbeddings(OllamaBody, kw_only=True):
    prompt: str | None = None


class GeneratingBody(OllamaBody, kw_only=True):
    """The fields that /api/chat and /api/generate share."""

    stream: bool | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    options: OllamaOptions | None = None
    keep_alive: float | str | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    @property
    def is_empty(self) -> bool:
        """Whether the call has no prompt, and so only loads or unloads its model."""
        raise NotImplementedError

    @property
    def asks_to_unload(self) -> bool:
        is_zero = self.keep_alive == 0 or bool(_ZERO_DURATION.fullmatch(str(self.keep_alive)))
        return self.is_empty and is_zero

    def to_request(self, given: ModelInput, lora: str | None) -> ModelRequest:
        logprobs = chat_logprobs(self.logprobs, self.top_logprobs)
        sampling = (self.options or OllamaOptions()).to_sampling(logprobs, lora)
        schema = {"type": "object"} if self.format == "json" else self.format
        constraint = make_constraint("json_schema", schema, "format", strict=False) if schema else None
        return ModelRequest(inputs=[given], task=sampling, constraint=constraint)

    def template_variables(self) -> dict[str, Any]:
        if isinstance(self.think, str):
            return {"enable_thinking": self.think != "none", "reasoning_effort": self.think}
        return {} if self.think is None else {"enable_thinking": self.think}


class OllamaGenerate(GeneratingBody, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    images: list[str] | None = None
    suffix: str | None = None
    template: str | None = None
    context: list[int] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.images)

    def refuse_unimplemented(self) -> None:
        refuse("suffix", self.suffix, "")
        refuse("template", self.template, "")
        refuse("context", self.context, [])
        if self.raw and self.system:
            raise InvalidRequest("A raw prompt has no place for system. Write it into the prompt.", "system")
        if self.raw and self.images:
            raise InvalidRequest("Images need the chat template, which places them. Leave raw out.", "images")

    def to_input(self, has_template: bool) -> ModelInput:
        """A model that has no chat template continues the prompt as it is."""
        if self.raw or not (has_template or self.system or self.images):
            return self.prompt or ""
        contents = {"system": self.system, "user": _content(self.prompt, self.images, "images")}
        messages = [{"role": role, "content": content} for role, content in contents.items() if content]
        return Chat(messages, variables=self.template_variables())


class OllamaFunction(Struct):
    name: str
    arguments: dict[str, Any] | None = None
    index: int | None = None


class OllamaToolCall(Struct):
    function: OllamaFunction
    id: str | None = None


class OllamaMessage(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[OllamaToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChat(GeneratingBody, kw_only=True):
    messages: list[OllamaMessage] | None = None
    tools: list[dict[str, Any]] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def to_chat(self) -> Chat:
        return chat_with_prefill(
            _chat_messages(self.messages or []),
            variables=self.template_variables(),
            tools=read_tools(self.tools, None, None),
        )


def _chat_messages(given: list[OllamaMessage]) -> list[Message]:
    """Many templates pair a result with its call by an id, which Ollama's clients seldom send.

    So a call without one is numbered, and a result without one answers the next call of its tool in the last reply.
    """
    numbers = count()
    unanswered: defaultdict[str | None, deque[str]] = defaultdict(deque)
    messages = []
    for index, each in enumerate(given):
        content = _content(each.content, each.images, f"messages[{index}].images")
        message: Message = {"role": each.role.lower(), "content": content}
        if each.thinking:
            message["reasoning_content"] = each.thinking
        if each.tool_calls:
            unanswered.clear()
            message["tool_calls"] = []
            for call in each.tool_calls:
                id = call.id or f"call{next(numbers):05}"
                function = {"name": call.function.name, "arguments": call.function.arguments}
                message["tool_calls"].append({"id": id, "type": "function", "function": function})
                unanswered[call.function.name].append(id)
                unanswered[None].append(id)  # Results that name no tool answer the calls in order.
        if message["role"] == "tool":
            ids = unanswered[each.tool_name] or unanswered[None]
            next_id = ids.popleft() if ids else None
            message |= {"name": each.tool_name or None, "tool_call_id": each.tool_call_id or next_id}
        messages.append(message)
    return messages


def _content(text: str | None, images: list[str] | None, field: str) -> str | list[Part]:
    parts = [image_part(ImageSource(image), f"{field}[{index}]") for index, image in enumerate(images or ())]
    return images_then_text(parts, text or "")
