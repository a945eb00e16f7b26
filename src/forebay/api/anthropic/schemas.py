"""The types that describe responses in the OpenAPI document. Responses are written in pieces, and never take them."""

from typing import Literal

from msgspec import Struct

from forebay.api.anthropic.blocks import TextBlock, ThinkingBlock, ToolUseBlock


class AnthropicFault(Struct):
    type: str
    message: str


class AnthropicError(Struct):
    type: Literal["error"]
    error: AnthropicFault


class MessageUsage(Struct):
    """The prompt's length is the sum of the three counts of input tokens."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageResult(Struct):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Struct):
    input_tokens: int
