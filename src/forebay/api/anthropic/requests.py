"""Request bodies, and their translation to a `ModelRequest`.

Unknown fields are ignored, since Claude Code sends new ones with each release and does not retry a refusal.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from forebay.api.anthropic.blocks import AnthropicMessage, TextBlock, to_chat_messages
from forebay.api.chats import chat_with_prefill
from forebay.inputs.tools import Choice, Tools, read_tools
from forebay.runtime.errors import InvalidRequest, quoted
from forebay.serving.request import Chat, ModelRequest
from forebay.serving.sampling import Sampling, make_constraint

HOSTED_TOOLS = "web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset"
"""The types of the tools that Anthropic runs itself begin with these. They are left out of the prompt."""


class AnthropicTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return (self.type or "").startswith(HOSTED_TOOLS)

    def as_function(self) -> dict[str, Any]:
        if self.type not in (None, "custom"):
            raise InvalidRequest(
                f"Only Claude knows the tool {quoted(self.type)}. Define it with a name and an input_schema.", "tools"
            )
        function = {"name": self.name, "description": self.description or "", "parameters": self.input_schema or {}}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_choice(self) -> Choice:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Struct):
    """Any type but "disabled" turns thinking on."""

    type: str
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class CountMessageTokens(Struct, kw_only=True):
    """The fields that shape a prompt."""

    model: str | None = None
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1)]
    system: str | list[TextBlock] | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None

    def refuse_unimplemented(self) -> None:
        hosted = [tool.name for tool in self.tools or () if tool.is_hosted]
        choice = self.tool_choice
        if hosted and choice:
            all_hosted = len(hosted) == len(self.tools or ())
            if (choice.type == "tool" and choice.name in hosted) or (choice.type == "any" and all_hosted):
                raise InvalidRequest(
                    "tool_choice demands a tool that only Anthropic's servers can run. Choose one of your own.",
                    "tool_choice",
                )

    @property
    def wants_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    def to_chat(self) -> Chat:
        variables: dict[str, Any] = {"enable_thinking": self.wants_thinking}
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return chat_with_prefill(
            to_chat_messages(self.system, self.messages),
            variables=variables,
            tools=self._tools(),
            may_call=not (self.tool_choice and self.tool_choice.type == "none"),
        )

    def _tools(self) -> Tools | None:
        functions = [tool.as_function() for tool in self.tools or () if not tool.is_hosted]
        choice = self.tool_choice or AnthropicToolChoice("auto")
        return read_tools(functions, choice.as_choice(), not choice.disable_parallel_tool_use)


class CreateMessage(CountMessageTokens, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)]
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None
    """This is the older place of `output_config.format`."""

    def to_request(self, lora: str | None) -> ModelRequest:
        sampling = Sampling(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop_sequences or (),
            lora=lora,
        )
        wanted = (self.output_config and self.output_config.format) or self.output_format
        constraint = make_constraint("json_schema", wanted.schema, "output_config.format") if wanted else None
        budget = self.thinking.budget_tokens if self.thinking else None
        return ModelRequest(inputs=[self.to_chat()], task=sampling, constraint=constraint, reasoning_budget=budget)
