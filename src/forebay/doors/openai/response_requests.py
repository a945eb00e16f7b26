"""The body of /v1/responses, as the chat that it amounts to. Nothing is stored, so all that refers back is refused."""

from typing import Any

from msgspec import Struct

from forebay.doors.openai.requests import Constraints, Generate, Schema, refuse, schema_format
from forebay.errors import InvalidRequest
from forebay.serving.prompts import Chat
from forebay.text.messages import Part, Turn
from forebay.text.tools import Choice

_TEXT_PARTS = "input_text", "output_text", "reasoning_text", "summary_text", "text"
REFUSED: dict[str, tuple[object, ...]] = {
    "previous_response_id": (),
    "conversation": (),
    "store": (False,),
    "background": (False,),
    "prompt": (),
    "context_management": ([],),
    "max_tool_calls": (),
    "truncation": ("disabled",),
    "include": ([], ["reasoning.encrypted_content"]),  # Reasoning comes in the clear, and can be sent back so.
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "echo": (False,),
    "n": (1,),
}


class Item(Struct):
    type: str | None = None
    role: str | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None


class Format(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: Format | None = None
    verbosity: str | None = None


class CreateResponse(Generate, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    text: TextOptions | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: Any = None
    conversation: Any = None
    store: Any = None
    background: Any = None
    prompt: Any = None
    context_management: Any = None
    max_tool_calls: Any = None
    truncation: Any = None
    include: Any = None
    top_logprobs: Any = None

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        for name, harmless in REFUSED.items():
            refuse(name, getattr(self, name), *harmless)
        refuse("text.verbosity", self.text and self.text.verbosity, "medium")
        refuse("reasoning.summary", self.reasoning and self.reasoning.summary, "auto")

    def constraints(self) -> Constraints:
        format = self.text and self.text.format
        return super().constraints() | (schema_format("text.format", format.type, format.schema) if format else {})

    def offer(self) -> tuple[list[dict[str, Any]] | None, Choice | None]:
        def nested(flat: dict[str, Any]) -> dict[str, Any]:
            function = {key: value for key, value in flat.items() if key != "type" and value is not None}
            return {"type": flat.get("type", "function"), "function": function}

        choice = nested(self.tool_choice) if isinstance(self.tool_choice, dict) else self.tool_choice
        return list(map(nested, self.tools or ())), choice

    def as_chat(self) -> Chat:
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        turns = [Turn("system", self.instructions)] if self.instructions else []
        for index, item in enumerate(items):
            _add(turns, item, f"input[{index}]")
        return self.chat(turns)

    def repeated(self) -> dict[str, object]:
        """The fields that a response gives back."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.effort(), "summary": None},
            "temperature": self.temperature,
            "text": {"format": (self.text and self.text.format) or Format("text")},
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "top_p": self.top_p,
        }


def _add(turns: list[Turn], item: Item, field: str) -> None:
    """Reasoning, a message and calls are separate items, but one turn of the assistant's."""

    def needed(name: str) -> Any:
        if (value := getattr(item, name)) is None:
            raise InvalidRequest(f"{field}.{name} is missing. Add it.", f"{field}.{name}")
        return _as_text(value, f"{field}.{name}")

    def assistant(*unsaid: str) -> Turn:
        if not turns or turns[-1].role != "assistant" or any(getattr(turns[-1], name) for name in unsaid):
            turns.append(Turn("assistant"))
        return turns[-1]

    match item.type or "message":
        case "message" if item.role == "assistant":
            assistant("content").content = needed("content")
        case "message":
            turns.append(Turn(needed("role"), needed("content")))
        case "reasoning":
            if text := needed("content") if item.content else needed("summary") if item.summary else "":
                assistant("reasoning", "content", "tool_calls").reasoning = text
        case "function_call":
            function = {"name": needed("name"), "arguments": needed("arguments")}
            turn = assistant()
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append({"id": needed("call_id"), "type": "function", "function": function})
        case "function_call_output":
            turns.append(Turn("tool", needed("output"), tool_call_id=needed("call_id")))
        case kind:
            raise InvalidRequest(
                f"Forebay does not implement items of type {kind[:64]}. "
                "Send messages, reasoning, function calls and their outputs, each in full.",
                f"{field}.type",
            )


def _as_text(content: str | list[Part], field: str) -> str:
    if isinstance(content, str):
        return content
    for place, part in enumerate(content):
        if part.type not in _TEXT_PARTS or part.text is None:
            where = f"{field}[{place}]"
            raise InvalidRequest(f'{where} is not text. Send parts as {{"type": "input_text", "text": ...}}.', where)
    return "\n".join(part.text or "" for part in content)
