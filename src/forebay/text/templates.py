"""Renders a chat as a prompt, as transformers' apply_chat_template does.

Whatever goes wrong while rendering is an InvalidRequest that names the field at fault. Threads may share an instance.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from forebay.errors import InvalidRequest, StartupError
from forebay.text.content import TwoWayContent, as_parts, as_string
from forebay.text.dialects import END_THINK, THINK
from forebay.text.messages import Message, normalize
from forebay.text.replies import Calling, Thinking
from forebay.text.sandbox import GLOBAL_NAMES, BadTemplate, CompiledTemplate, Refusal, compile_template
from forebay.text.template_files import DEFAULT, TOOL_USE, read_override, stored_templates
from forebay.text.tool_prompts import adapt
from forebay.text.tools import Tools

ContentFormat = Literal["auto", "string", "openai"]

_RESERVED = GLOBAL_NAMES | {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
# Shows where a continued message ends in the prompt. Its space goes missing if the template trims messages.
_END_MARK = "FOREBAY_CONTINUES_FROM_HERE "


class ChatTemplates:
    def __init__(
        self,
        folder: Path,
        special_tokens: dict[str, str],
        override: Path | None = None,
        content_format: ContentFormat = "auto",
    ) -> None:
        self._sources = stored_templates(folder)
        self._special_tokens = special_tokens
        self._content_format = content_format
        self._compiled: dict[str, CompiledTemplate] = {}
        """Kept here, so that requests' own templates can neither evict these nor make them wait for the compiler."""
        self._for_tools = TOOL_USE if TOOL_USE in self._sources and override is None else DEFAULT
        if override is not None:
            self._sources[DEFAULT] = read_override(override)
            try:
                self._compiled[DEFAULT] = compile_template(self._sources[DEFAULT])
            except BadTemplate as error:
                raise StartupError(f"{override}, {error}. Correct the template or drop --chat-template.") from error

    @property
    def default(self) -> str | None:
        """The source of the template that serves a request without one of its own."""
        return self._sources.get(DEFAULT)

    def render(
        self,
        messages: list[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template: str | None = None,
        variables: dict[str, Any] | None = None,
        tools: Tools | None = None,
    ) -> str:
        """`template` is the name of a stored template, or else Jinja source."""
        variables = variables or {}
        _check_request(messages, add_generation_prompt, continue_final_message, variables)
        compiled = self._choose(template, tools)
        chat = adapt(normalize(messages, compiled.knows_developer_role), tools, compiled)
        final_text = _mark_end(chat[-1]) if continue_final_message else None
        context: dict[str, Any] = dict(self._special_tokens, tools=None, documents=None)
        context["add_generation_prompt"] = add_generation_prompt
        if tools and compiled.tools_variable:
            context[compiled.tools_variable] = tools.given
        try:
            prompt = self._run(compiled, chat, context | variables)
        except Exception as error:  # A template can make Python raise anything.
            refused = isinstance(error, Refusal)
            if variables and self._can_run(compiled, chat, context):
                field = "chat_template_kwargs"
            else:
                field = "messages" if refused or template is None or template in self._sources else "chat_template"
            cause = f"refused the request: {error}" if refused else f"failed with {type(error).__name__}: {error}"
            # The cause can quote the template, whose escapes can spell a lone surrogate.
            cause = cause.encode(errors="replace").decode()
            raise InvalidRequest(f"The chat template {cause.rstrip('.')}. Check {field}.", field) from error
        return prompt if final_text is None else _cut_at_end_mark(prompt, final_text)

    def expect(
        self, prompt: str, continued: Message | None, template: str | None, tools: Tools | None
    ) -> tuple[Thinking, Calling | None]:
        """What may follow a prompt that `render` made, perhaps by leaving its last message to be continued."""
        compiled, thinking = self._choose(template, tools), _thinking(prompt, continued)
        calling = Calling.of(tools, compiled.dialect) if tools and tools.callable else None
        return thinking if compiled.thinks else "no", calling

    def _choose(self, template: str | None, tools: Tools | None) -> CompiledTemplate:
        if template is not None:
            return self._compile_requested(template)
        if (name := self._for_tools if tools else DEFAULT) not in self._compiled:
            self._compiled[name] = self._compile_stored(name)
        return self._compiled[name]

    def _compile_stored(self, name: str) -> CompiledTemplate:
        remedy = "Start Forebay with --chat-template FILE, or send a plain prompt, as to /v1/completions."
        if name not in self._sources:
            raise InvalidRequest(f"This model has no default chat template. {remedy}", "messages")
        try:
            return compile_template(self._sources[name])
        except BadTemplate as error:
            raise InvalidRequest(f"This model's chat template is broken ({error}). {remedy}", "messages") from error

    def _compile_requested(self, template: str) -> CompiledTemplate:
        try:
            return compile_template(self._sources.get(template, template))
        except BadTemplate as error:
            raise InvalidRequest(f"chat_template is not a valid Jinja template ({error}).", "chat_template") from error

    def _run(self, compiled: CompiledTemplate, chat: list[Message], context: dict[str, Any]) -> str:
        if self._content_format == "openai":
            return _fill(compiled, chat, [as_parts(message["content"]) for message in chat], context)
        if self._content_format == "string" or not compiled.reads_parts:
            return _fill(compiled, chat, [as_string(message["content"]) for message in chat], context)
        contents = [TwoWayContent(message["content"]) for message in chat]
        if lists := [content for content in contents if content.poses_as_list]:
            with suppress(Exception):
                prompt = _fill(compiled, chat, contents, context)
                if all(content.read_as_list for content in lists):
                    return prompt
            # Parts that the template never looked into belong to a role for which it wants a string. It may have
            # dropped or refused them for not being one.
            for content in lists:
                content.poses_as_list = content.read_as_list
        return _fill(compiled, chat, contents, context)

    def _can_run(self, compiled: CompiledTemplate, chat: list[Message], context: dict[str, Any]) -> bool:
        try:
            self._run(compiled, chat, context)
        except Exception:
            return False
        return True


def _check_request(
    messages: list[Message], add_generation_prompt: bool, continue_final_message: bool, variables: dict[str, Any]
) -> None:
    if not messages:
        raise InvalidRequest("messages is empty. Send at least one message.", "messages")
    if reserved := sorted(_RESERVED.intersection(variables)):
        raise InvalidRequest(
            f"chat_template_kwargs may not set {', '.join(reserved)}: the server does. Leave that out.",
            "chat_template_kwargs",
        )
    if continue_final_message and add_generation_prompt:
        raise InvalidRequest(
            "continue_final_message leaves the last turn open, and add_generation_prompt starts another. "
            "Set add_generation_prompt to false.",
            "continue_final_message",
        )
    if continue_final_message and messages[-1].get("content") in (None, []):
        raise InvalidRequest("The final message has no content to continue. Give it some.", "continue_final_message")


def _thinking(prompt: str, continued: Message | None) -> Thinking:
    if continued:
        said = as_string(continued["content"])
        return "begun" if said.rfind(THINK) > said.rfind(END_THINK) else "no"
    end = prompt.rstrip()
    return "begun" if end.endswith(THINK) else "no" if end.endswith(END_THINK) else "possible"


def _fill(compiled: CompiledTemplate, chat: list[Message], contents: list[Any], context: dict[str, Any]) -> str:
    messages = [message | {"content": content} for message, content in zip(chat, contents, strict=True)]
    prompt = compiled.jinja.render(context, messages=messages)
    prompt.encode()  # Escapes in a template or in tool arguments can spell a lone surrogate, which no tokenizer takes.
    return prompt


def _mark_end(message: Message) -> str:
    """Appends the mark to the message's last text, and returns that text as it was."""
    content = message["content"]
    *earlier, last = as_parts(content)
    marked = last["text"] + _END_MARK
    message["content"] = marked if isinstance(content, str) else [*earlier, last | {"text": marked}]
    return last["text"]


def _cut_at_end_mark(prompt: str, final_text: str) -> str:
    head, mark, rest = prompt.rpartition(_END_MARK.rstrip())
    if not mark or final_text.strip() not in prompt:
        raise InvalidRequest(
            "The chat template drops or rewrites the final message, so it cannot be continued. "
            "Send the prompt to /v1/completions instead.",
            "continue_final_message",
        )
    return head if rest.startswith(" ") else head.rstrip()
