"""The body of /v1/responses, the chat that it amounts to, and the shape of its result."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Struct

from forebay.api.openai.fields import convert, open_schema, refuse
from forebay.api.openai.generation_body import GenerationBody
from forebay.api.openai.output_formats import Constraints, Schema, format_constraints
from forebay.api.openai.responses.items import Item, to_messages, without_attachments
from forebay.api.openai.responses.tools import Toolbox
from forebay.api.openai.unimplemented import UNIMPLEMENTED_IN_RESPONSES
from forebay.api.transport.routes import Json
from forebay.inputs.tools import Tools
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import Chat

LOGPROBS = "message.output_text.logprobs"
"""Any other value of `include` concerns hosted tools, images or encrypted reasoning, which no response has."""
VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
"""Open models have no setting for verbosity, so one of these sentences is added to the instructions."""


class Format(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class CreateResponse(GenerationBody, kw_only=True):
    input: str | list[Annotated[dict[str, Any], open_schema(Item)]]
    instructions: str | None = None
    text: TextOptions | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    include: list[str] | None = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None
    context_management: Any = None
    truncation: Any = None
    top_logprobs: Any = None

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        for name, harmless in UNIMPLEMENTED_IN_RESPONSES.items():
            refuse(name, getattr(self, name), *harmless)
        if LOGPROBS in (self.include or ()):
            raise InvalidRequest(f"Forebay does not implement {LOGPROBS} in include. Leave it out.", "include")

    def constraints(self) -> Constraints:
        constraints = super().constraints()
        if self.text and self.text.format:
            constraints |= format_constraints("text.format", self.text.format.type, self.text.format.schema)
        return constraints

    def is_strict(self, field: str) -> bool:
        if field != "text.format":
            return super().is_strict(field)
        return bool(self.text and self.text.format and self.text.format.strict)

    def chat_tools(self) -> Tools | None:
        return Toolbox(self.tools or []).for_chat(self.tool_choice, self.parallel_tool_calls)

    def input_items(self, takes_images: bool) -> list[tuple[str, Json]]:
        """Return each item of the input, after the name of its field."""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        convert(items, list[Item], "input")
        return [(f"input[{index}]", without_attachments(item, takes_images)) for index, item in enumerate(items)]

    def as_chat(self, conversation: Iterable[tuple[str, Json]]) -> Chat:
        """`conversation` is `input_items`, with the stored items that the request refers to."""
        instructions = "\n\n".join(filter(None, (self.instructions, VERBOSITY.get(self._verbosity()))))
        system = [{"role": "system", "content": instructions}] if instructions else []
        return self.to_chat([*system, *to_messages(conversation)])

    def echoed_fields(self, toolbox: Toolbox) -> dict[str, object]:
        """Return the fields that a response gives back."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": self.previous_response_id,
            "reasoning": {"effort": self.effort(), "summary": None},
            "temperature": self.temperature,
            "text": {"format": (self.text and self.text.format) or Format("text"), "verbosity": self._verbosity()},
            "tool_choice": self.tool_choice or "auto",
            "tools": toolbox.offered,
            "top_p": self.top_p,
        }

    def _verbosity(self) -> str:
        return (self.text and self.text.verbosity) or "medium"


class OutputItem(Struct):
    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    id: str
    status: Literal["completed", "incomplete"]
    role: Literal["assistant"] = "assistant"
    content: list[Json] = []
    summary: list[Json] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseResult(Struct):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    usage: ResponseUsage
    error: None
    incomplete_details: dict[str, str] | None
    previous_response_id: str | None
    store: bool
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: dict[str, str | None]
    temperature: float | None
    text: Json
    tool_choice: str | Json
    tools: list[Json]
    top_p: float | None


class DeletedResponse(Struct):
    id: str
    object: Literal["response"]
    deleted: bool
