"""Renders a chat as a prompt, as transformers' apply_chat_template does, but loses no message (`folding.py`).

Whatever goes wrong while rendering is an InvalidRequest that names the field at fault. Threads may share an instance.
"""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

from forebay.inputs.chat.content import TwoWayContent, as_parts, as_string
from forebay.inputs.chat.control_tokens import ControlTokens, Escaper, find_control_tokens, find_reply_markup, unescape
from forebay.inputs.chat.detection import Parsers, detect_formats
from forebay.inputs.chat.folding import choose_rewrites, rewritten
from forebay.inputs.chat.layout import ChatLayout, Rewrite, TemplateFormats
from forebay.inputs.chat.messages import (
    THOUGHT_FIELDS,
    Message,
    is_named_call,
    map_strings,
    normalize,
    replace_surrogates,
)
from forebay.inputs.chat.sandbox import (
    GLOBAL_NAMES,
    JSON_TOOLS_VARIABLE,
    BadTemplate,
    CompiledTemplate,
    Refusal,
    compile_template,
)
from forebay.inputs.chat.template_files import DEFAULT, TOOL_USE, read_override, stored_templates
from forebay.inputs.formats.description import ReasoningFormat, Thinking
from forebay.inputs.formats.markup import write
from forebay.inputs.images import ImageProcessor
from forebay.inputs.tokenizer import Tokenizer
from forebay.inputs.tools import Tools
from forebay.runtime.errors import InvalidRequest, StartupError

log = logging.getLogger(__name__)
ContentFormat = Literal["auto", "string", "openai"]

MAX_SHAPES = 128
"""How many sequences of roles keep their chosen rewrites."""
MAX_SHAPE_LENGTH = 16
"""The most messages in such a sequence."""
_RESERVED = GLOBAL_NAMES | {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
# Shows where a continued message ends in the prompt. Its space goes missing if the template trims messages.
_END_MARK = "FOREBAY_CONTINUES_FROM_HERE "
_PLAIN_CHAT = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]


class ChatTemplates:
    def __init__(
        self,
        folder: Path,
        special_tokens: dict[str, str],
        override: Path | None = None,
        content_format: ContentFormat = "auto",
        parsers: Parsers | None = None,
        fallback: str | None = None,
        images: ImageProcessor | None = None,
    ) -> None:
        """`fallback` is the source of the template to use if the folder has none. A vision model gives `images`."""
        self._images = images
        self._image_tokens = {images.placeholder, images.image_token} if images else set()
        self._image_controls: ControlTokens | None = None
        self._parsers = parsers or Parsers()
        self._formats: WeakKeyDictionary[CompiledTemplate, TemplateFormats] = WeakKeyDictionary()
        self._sources = stored_templates(folder) or ({DEFAULT: fallback} if fallback else {})
        self._special_tokens = special_tokens
        self._content_format = content_format
        self._overridden = override is not None
        self._of_adapters: WeakValueDictionary[frozenset[tuple[str, str]], ChatTemplates] = WeakValueDictionary()
        """Adapters' templates by their sources, since many adapters come with the same ones."""
        self._compiled: dict[str, CompiledTemplate] = {}
        """The stored templates. Requests' own templates can neither evict these nor make them wait for the compiler."""
        self._controls: dict[str, ControlTokens] = {}
        """The control tokens of each stored template, by its source."""
        self._rewrites_by_shape: dict[tuple[object, ...], frozenset[Rewrite]] = {}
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

    def for_adapter(self, folder: Path) -> "ChatTemplates":
        """The templates that a trainer saved beside a LoRA adapter replace the model's, but not the operator's."""
        if self._overridden:
            return self
        own = ChatTemplates(
            folder,
            self._special_tokens,
            content_format=self._content_format,
            parsers=self._parsers,
            images=self._images,
        )
        if not own._sources or own._sources == self._sources:
            return self
        return self._of_adapters.setdefault(frozenset(own._sources.items()), own)

    def render(
        self,
        messages: list[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template: str | None = None,
        variables: dict[str, Any] | None = None,
        tools: Tools | None = None,
        controls: ControlTokens | None = None,
    ) -> str:
        """`template` is the name of a stored template, or else Jinja source.

        With `controls`, the chat's strings are escaped, and the prompt is for `controls.encode`.
        Messages with images must come from a `TaggedChat`, which then places the images in the prompt.
        """
        variables = variables or {}
        _check_request(messages, add_generation_prompt, continue_final_message, variables)
        compiled = self._choose(template, tools)
        formats = self._formats_of(compiled)
        effort = variables.get("reasoning_effort")
        if isinstance(effort, str) and effort in formats.reasoning.efforts:
            variables = variables | {"reasoning_effort": formats.reasoning.efforts[effort]}
        layout = ChatLayout(
            template=compiled,
            formats=formats,
            messages=normalize(messages, compiled.knows_developer_role),
            variables=variables,
            tools=tools.given if tools else None,
            may_call=bool(tools and tools.callable),
            image_placeholder=self._images.placeholder if self._images else None,
        )
        _check_calls(layout)
        try:
            return self._render(layout, controls, add_generation_prompt, continue_final_message)
        except InvalidRequest:
            raise
        except Exception as error:  # A template can make Python raise anything.
            refused = isinstance(error, Refusal)
            if variables and self._can_run(replace(layout, variables={}), add_generation_prompt):
                field = "chat_template_kwargs"
            else:
                field = "messages" if refused or template is None or template in self._sources else "chat_template"
            cause = f"refused the request: {error}" if refused else f"failed with {type(error).__name__}: {error}"
            cause = replace_surrogates(unescape(cause))
            raise InvalidRequest(f"The chat template {cause.rstrip('.')}. Check {field}.", field) from error

    def control_tokens(self, tokenizer: Tokenizer, template: str | None, tools: Tools | None) -> ControlTokens:
        """The tokens that only the template of such a chat may write."""
        compiled = self._choose(template, tools)
        controls = self._controls.get(compiled.source)
        if controls is None:
            formats = self._formats_of(compiled)
            tokens = find_control_tokens(tokenizer, "".join((compiled.source, *self._sources.values())), formats)
            plain = ChatLayout(
                template=compiled, formats=formats, messages=_PLAIN_CHAT, variables={}, tools=None, may_call=False
            )
            try:
                plain_prompt = self._fold_and_run(plain, True)
            except Exception:  # A template can make Python raise anything.
                plain_prompt = compiled.source
            markup = find_reply_markup(tokenizer, tokens, formats, plain_prompt)
            controls = ControlTokens(tokenizer, tokens | self._image_tokens, markup - self._image_tokens)
            if compiled.source in self._sources.values():  # Requests' own templates would fill the memory.
                self._controls[compiled.source] = controls
        return controls

    def image_control_tokens(self, tokenizer: Tokenizer) -> ControlTokens:
        """The tokens of images alone. Even a client that may write other control tokens may not write these."""
        self._image_controls = self._image_controls or ControlTokens(tokenizer, self._image_tokens, set())
        return self._image_controls

    def expected_reply(
        self, prompt: str, continued: Message | None, template: str | None, tools: Tools | None
    ) -> tuple[Thinking, TemplateFormats]:
        """Returns whether the reply to a rendered prompt begins with reasoning, and the formats in which it is written.

        `continued` is the chat's last message, if the prompt leaves that open for the model to continue.
        """
        formats = self._formats_of(self._choose(template, tools))
        reasoning = formats.reasoning
        if reasoning.unprompted and not any(sign in prompt for sign in reasoning.signs):
            formats = replace(formats, reasoning=reasoning.unprompted)
        return _thinking(formats.reasoning, prompt, continued), formats

    def _formats_of(self, compiled: CompiledTemplate) -> TemplateFormats:
        formats = self._formats.get(compiled)
        if formats is None:
            formats = detect_formats(compiled, self._run, self._parsers)
            self._formats[compiled] = formats
            if compiled.source in self._sources.values():
                names = formats.tools.names[0], next(iter(formats.reasoning.names), "none")
                log.info("Replies are parsed as with --tool-call-parser %s --reasoning-parser %s.", *names)
        return formats

    def _choose(self, template: str | None, tools: Tools | None) -> CompiledTemplate:
        if template is not None:
            return self._compile_requested(template)
        name = self._for_tools if tools and tools.given else DEFAULT
        if name not in self._compiled:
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

    def _render(
        self,
        layout: ChatLayout,
        controls: ControlTokens | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        write = partial(self._write, add_generation_prompt, continue_final_message)
        if controls is None or (
            layout.is_plain and not any(controls.has_opener(message["content"]) for message in layout.messages)
        ):
            return write(layout, self._rewrites(layout, add_generation_prompt))
        tokens = controls.token_escaper()
        escaped = _escaped(layout, controls, tokens)
        rewrites = self._rewrites(escaped, add_generation_prompt)
        prompt = write(escaped, rewrites)
        openers = controls.opener_escaper()
        cautious_layout = _escaped(layout, controls, openers)
        if openers.count == tokens.count:
            return prompt
        # A template can make a control token of harmless strings, by joining parts or by deleting from a text.
        # Escaping every opener rules that out, but also hides markup that the template may be looking for, so that
        # prompt is used only where it has other control tokens.
        cautious = write(cautious_layout, rewrites)
        return prompt if controls.written_in(prompt) == controls.written_in(cautious) else cautious

    def _rewrites(self, layout: ChatLayout, add_generation_prompt: bool) -> frozenset[Rewrite]:
        """Choosing takes as long as rendering, so the choice is kept for short plain chats with the same roles."""
        run = partial(self._run, add_generation_prompt=add_generation_prompt)
        source = layout.template.source
        if len(layout.messages) > MAX_SHAPE_LENGTH or not layout.is_plain or source not in self._sources.values():
            return choose_rewrites(layout, run)
        roles = [(each["role"], bool(each["content"]), each["content"].isspace()) for each in layout.messages]
        shape = (source, add_generation_prompt, *roles)
        rewrites = self._rewrites_by_shape.get(shape)
        if rewrites is None:
            if len(self._rewrites_by_shape) >= MAX_SHAPES:
                self._rewrites_by_shape.clear()
            rewrites = choose_rewrites(layout, run)
            self._rewrites_by_shape[shape] = rewrites
        return rewrites

    def _write(
        self,
        add_generation_prompt: bool,
        continue_final_message: bool,
        layout: ChatLayout,
        rewrites: Collection[Rewrite],
    ) -> str:
        folded = rewritten(layout, rewrites)
        if not continue_final_message:
            prompt = self._run(folded, add_generation_prompt)
            skips_thought = add_generation_prompt and layout.variables.get("enable_thinking") is False
            return prompt + layout.formats.reasoning.empty_thought if skips_thought else prompt
        *earlier, last = folded.messages
        prompt = self._run(folded.with_messages([*earlier, _with_end_mark(last)]), add_generation_prompt)
        final_part = as_parts(layout.messages[-1]["content"])[-1]
        final_text = "" if final_part["type"] == "image" else as_string([final_part])
        return _cut_at_end_mark(prompt, replace_surrogates(final_text))

    def _run(self, layout: ChatLayout, add_generation_prompt: bool) -> str:
        compiled = layout.template
        chat = layout.messages
        context: dict[str, Any] = dict(self._special_tokens, tools=None, documents=None)
        context["add_generation_prompt"] = add_generation_prompt
        if compiled.tools_variable == JSON_TOOLS_VARIABLE:
            functions = [tool["function"] for tool in layout.tools or ()]
            context[JSON_TOOLS_VARIABLE] = json.dumps(functions, ensure_ascii=False, indent=4)
            context["datetime"] = datetime.now().strftime("%b %d %Y")
        elif layout.tools is not None and compiled.tools_variable:
            context[compiled.tools_variable] = layout.tools
        context |= layout.variables
        if self._content_format == "openai":
            return _fill(layout, [as_parts(message["content"]) for message in chat], context)
        if self._content_format == "string" or not compiled.reads_parts:
            return _fill(layout, [as_string(message["content"]) for message in chat], context)
        contents = [TwoWayContent(message["content"]) for message in chat]
        lists = [content for content in contents if content.poses_as_list]
        if lists:
            with suppress(Exception):
                prompt = _fill(layout, contents, context)
                if all(content.read_as_list for content in lists):
                    return prompt
            # Parts that the template never looked into belong to a role for which it wants a string. It may have
            # dropped or refused them for not being one.
            for content in lists:
                content.poses_as_list = content.read_as_list
        return _fill(layout, contents, context)

    def _fold_and_run(self, layout: ChatLayout, add_generation_prompt: bool) -> str:
        return self._run(rewritten(layout, self._rewrites(layout, add_generation_prompt)), add_generation_prompt)

    def _can_run(self, layout: ChatLayout, add_generation_prompt: bool) -> bool:
        try:
            self._fold_and_run(layout, add_generation_prompt)
        except Exception:
            return False
        return True


def _check_request(
    messages: list[Message], add_generation_prompt: bool, continue_final_message: bool, variables: dict[str, Any]
) -> None:
    if not messages:
        raise InvalidRequest("messages is empty. Send at least one message.", "messages")
    reserved = sorted(_RESERVED.intersection(variables))
    if reserved:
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


def _check_calls(layout: ChatLayout) -> None:
    for index, message in enumerate(layout.messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            if not is_named_call(call) and (layout.tools or "function" in call):
                field = f"messages[{index}].tool_calls[{number}]"
                raise InvalidRequest(f"{field} needs a function with a name.", field)


def _escaped(layout: ChatLayout, controls: ControlTokens, escaper: Escaper) -> ChatLayout:
    def escaped_message(message: Message) -> Message:
        reply_fields = ("content", *THOUGHT_FIELDS) if message["role"] == "assistant" else ()
        return {
            escaper.text(key): map_strings(value, escaper.reply if key in reply_fields else escaper.text)
            for key, value in message.items()
        }

    def names_a_token(name: str, value: object) -> bool:
        """A variable such as eos_token is there to give the template a token."""
        return name.endswith("_token") and isinstance(value, str) and controls.written_in(value) == [value]

    variables = {
        name: value if names_a_token(name, value) else map_strings(value, escaper.text)
        for name, value in layout.variables.items()
    }
    return replace(layout.map(escaped_message), variables=variables, tools=map_strings(layout.tools, escaper.text))


def _thinking(reasoning: ReasoningFormat, prompt: str, continued: Message | None) -> Thinking:
    opener = reasoning.opener.strip()
    closer = reasoning.closer.strip()
    if continued:
        said = as_string(continued["content"])
        return "begun" if not reasoning.separator and said.rfind(opener) > said.rfind(closer) else "answering"
    end = prompt.rstrip()
    answer = write(reasoning.answer, {}).strip()
    if answer and end.endswith(answer):
        return "answering"
    if not opener:
        return "no"
    if end.endswith(opener):
        return "begun"
    # In a series of messages, the closer of a thought also ends every other turn.
    return "no" if end.endswith(closer) and not reasoning.separator else "possible"


def _fill(layout: ChatLayout, contents: list[Any], context: dict[str, Any]) -> str:
    messages = [message | {"content": content} for message, content in zip(layout.messages, contents, strict=True)]
    if layout.null_content:
        messages = [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in messages]
    return replace_surrogates(layout.template.jinja.render(context, messages=messages))


def _with_end_mark(message: Message) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": content + _END_MARK}
    *earlier, last = content
    text_field = last["type"]
    if text_field == "image":
        return message | {"content": [*content, {"type": "text", "text": _END_MARK}]}
    return message | {"content": [*earlier, last | {text_field: last[text_field] + _END_MARK}]}


def _cut_at_end_mark(prompt: str, final_text: str) -> str:
    head, mark, rest = prompt.rpartition(_END_MARK.rstrip())
    if not mark or final_text.strip() not in prompt:
        raise InvalidRequest(
            "The chat template drops or rewrites the final message, so it cannot be continued. "
            "Send the prompt to /v1/completions instead.",
            "continue_final_message",
        )
    return head if rest.startswith(" ") else head.rstrip()
