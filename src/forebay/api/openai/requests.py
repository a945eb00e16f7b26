"""The body of each route. Null is the same as leaving a field out, and unknown fields are ignored."""

from collections.abc import Sequence
from typing import Any

from forebay.api.openai.fields import TopCount, chat_logprobs, convert
from forebay.api.openai.generation_body import GenerationBody
from forebay.api.openai.prompt_body import Messages, PromptBody
from forebay.api.openai.unimplemented import Body
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import Chat, ModelInput


class Completion(GenerationBody, kw_only=True):
    prompt: str | list[Any]
    logprobs: TopCount | None = None

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        self.refuse_splitting()
        if self.tools or self.tool_choice not in (None, "none", "auto"):
            name = "tools" if self.tools else "tool_choice"
            raise InvalidRequest(f"A completion takes no {name}. Use /v1/chat/completions.", name)

    def own_settings(self) -> dict[str, Any]:
        wanted = [top for top in (self.prompt_logprobs, self.logprobs if self.echo else None) if top is not None]
        return {"logprobs": self.logprobs, "prompt_logprobs": max(wanted, default=None)}

    def inputs(self) -> Sequence[ModelInput]:
        """Return prompts that are all texts or all lists of ids."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        first = self.prompt[0] if self.prompt else None
        if not isinstance(first, str | list):
            return [convert(self.prompt, list[int], "prompt")]
        batch: list[ModelInput] = convert(
            self.prompt, list[str] if isinstance(first, str) else list[list[int]], "prompt"
        )
        return batch


class ChatCompletion(GenerationBody, kw_only=True):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    def own_settings(self) -> dict[str, Any]:
        if self.echo:
            raise InvalidRequest("Forebay does not implement echo for chats. Use /v1/completions.", "echo")
        return {"logprobs": chat_logprobs(self.logprobs, self.top_logprobs)}


class Tokenize(PromptBody, kw_only=True):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool | None = None

    def input(self) -> str | Chat:
        if self.prompt is not None and self.messages is None:
            self.refuse_splitting()
            return self.prompt
        if self.messages is not None and self.prompt is None:
            return self.to_chat(self.messages)
        raise InvalidRequest("Send either prompt or messages.", "prompt")


class Detokenize(Body, kw_only=True):
    tokens: list[int]


class Unload(Body, kw_only=True):
    lora_name: str


class Load(Unload, kw_only=True):
    lora_path: str
    load_inplace: bool | None = None
