"""The fields that shape a prompt, and their translation to a `Chat`."""

from typing import Annotated, Any, Literal

from msgspec import Struct

from forebay.api.openai.fields import convert, open_schema, refuse
from forebay.api.openai.unimplemented import Body
from forebay.inputs.chat.messages import Message, Turn, as_messages
from forebay.inputs.tools import Choice, Tools, read_tools
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import Chat

Messages = list[Annotated[Message, open_schema(Turn)]]


class Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: int | None = None


class ThinkingSwitch(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class PromptBody(Body, kw_only=True):
    """The fields that shape a prompt."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    split_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Any = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    enable_thinking: bool | None = None
    thinking: ThinkingSwitch | bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Choice | None = None
    parallel_tool_calls: bool | None = None

    def effort(self) -> str | None:
        return (self.reasoning and self.reasoning.effort) or self.reasoning_effort

    def wants_thinking(self) -> bool | None:
        """Return the value of the first field that turns thinking on or off, if the request has any."""
        if self.effort() == "none":
            return False
        thinking = self.thinking.type != "disabled" if isinstance(self.thinking, ThinkingSwitch) else self.thinking
        switches = (self.enable_thinking, thinking, self.reasoning.enabled if self.reasoning else None)
        return next((on for on in switches if on is not None), None)

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        if self.reasoning:
            refuse("reasoning.max_tokens", self.reasoning.max_tokens)
            refuse("reasoning.exclude", self.reasoning.exclude, False)
        if isinstance(self.thinking, ThinkingSwitch):
            refuse("thinking.budget_tokens", self.thinking.budget_tokens)

    def refuse_splitting(self) -> None:
        """Call this for a request that has a plain prompt."""
        if self.split_special_tokens:
            raise InvalidRequest(
                "split_special_tokens applies only to messages. Leave it out, or send a chat.", "split_special_tokens"
            )

    def chat_tools(self) -> Tools | None:
        return read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)

    def to_chat(self, messages: list[Message]) -> Chat:
        convert(messages, list[Turn], "messages")
        variables = {
            "documents": self.documents,
            "reasoning_effort": self.effort(),
            "enable_thinking": self.wants_thinking(),
        }
        variables = {name: value for name, value in variables.items() if value is not None}
        return Chat(
            as_messages(messages),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            template=self.chat_template,
            variables=variables | (self.chat_template_kwargs or {}),
            add_special_tokens=bool(self.add_special_tokens),
            tools=self.chat_tools(),
            may_call=self.tool_choice != "none",
            split_special_tokens=self.split_special_tokens is not False,
        )
