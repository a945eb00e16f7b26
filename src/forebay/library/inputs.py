"""Checks and copies the inputs of `LLM` on the caller's thread, and then tokenizes them on the loop."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forebay.config.validation import check_text, typed
from forebay.inputs.chat.image_parts import images_then_text
from forebay.inputs.chat.messages import Turn, as_messages, map_strings, replace_surrogates
from forebay.inputs.tools import Choice, read_tools
from forebay.library.images import ImagesInMessages, read_images
from forebay.library.perf_metrics import CallTimes
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import Chat, CheckedRequest, ModelInput, ModelRequest, Prompt
from forebay.serving.sampling import Sampling, copy_sampling
from forebay.serving.service import ModelService

Text = str | Sequence[int]
"""A text is given as a string or as its token ids."""
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class PreparedInput:
    request: CheckedRequest
    times: CallTimes


def read_texts(given: object) -> tuple[list[ModelInput], bool]:
    """Return the inputs, and whether they came as a list."""
    value = typed("prompt", given, str | list[Any])
    if isinstance(value, list) and not (value and isinstance(value[0], int)):
        if value and isinstance(value[0], dict):
            raise InvalidRequest("The prompt holds messages. Pass them to chat instead.", "prompt")
        return list(typed("prompt", value, list[str | list[int]])), True
    return [typed("prompt", value, str | list[int])], False


def read_chats(
    given: object,
    *,
    images: object = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    chat_template_kwargs: object = None,
    tools: object = None,
    tool_choice: object = None,
    parallel_tool_calls: object = None,
    split_special_tokens: object = True,
) -> tuple[list[Chat], bool]:
    """Return the chats, and whether they came as a list. A text stands for a chat of one message from the user."""
    if images is not None:
        if not isinstance(given, str):
            raise InvalidRequest("images goes with one text. In messages, give each image as a part.", "images")
        given = [user_message(given, images)]
    objects = ImagesInMessages()
    value = typed("messages", objects.take_out(given), str | list[Any])
    many = isinstance(value, list) and (not value or isinstance(value[0], str | list))
    chats = [[user_message(chat)] if isinstance(chat, str) else chat for chat in (value if many else [value])]
    for chat in chats:
        typed("messages", chat, list[Turn])
        objects.put_back(chat)
    common = Chat(
        messages=[],
        add_generation_prompt=not continue_final_message if add_generation_prompt is None else add_generation_prompt,
        continue_final_message=continue_final_message,
        split_special_tokens=typed("split_special_tokens", split_special_tokens, bool),
        variables=typed("chat_template_kwargs", chat_template_kwargs or {}, dict[str, Any]),
        tools=read_tools(
            map_strings(typed("tools", tools, list[dict[str, Any]] | None), replace_surrogates),
            typed("tool_choice", tool_choice, Choice | None),
            typed("parallel_tool_calls", parallel_tool_calls, bool | None),
        ),
        may_call=tool_choice != "none",
    )
    return [replace(common, messages=as_messages(chat)) for chat in chats], many


def user_message(text: str, images: object = None) -> dict[str, Any]:
    return {"role": "user", "content": images_then_text(read_images(images), text)}


def read_one(given: object) -> ModelInput:
    """Read one text, one list of ids, or one chat."""
    is_chat = isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], Mapping)
    inputs, many = read_chats(given) if is_chat else read_texts(given)
    if many:
        raise InvalidRequest("This takes one text, one list of token ids, or one list of messages.", "prompt")
    return inputs[0]


def read_samplings(given: Any, count: int) -> list[Sampling]:
    """Return the settings of each input. They are copies, since the caller may go on to change a list in its own."""
    each = list(given) if isinstance(given, list | tuple) else [Sampling() if given is None else given] * count
    if len(each) != count or not all(isinstance(sampling, Sampling) for sampling in each):
        raise InvalidRequest(
            f"sampling must be a Sampling, or a list with one for each of the {count} inputs.", "sampling"
        )
    distinct = {id(sampling): sampling for sampling in each}  # Inputs that share settings share the copy too.
    copies = {key: copy_sampling(sampling) for key, sampling in distinct.items()}
    return [copies[id(sampling)] for sampling in each]


async def prepare_all(
    service: ModelService, inputs: Sequence[ModelInput], samplings: list[Sampling], prefix_id: str | None
) -> list[PreparedInput]:
    """Make a request of each input. One bad input refuses them all, before the engine spends work on the others."""
    began_at = time.monotonic()
    soft_prompt = await service.find_soft_prompt(typed("prefix_id", prefix_id, str | None))
    prepared = []
    for index, (each, sampling) in enumerate(zip(inputs, samplings, strict=True)):
        request = ModelRequest(inputs=[each], task=sampling, when_full="wait")
        try:
            tokenizing_since = time.monotonic()
            prompts = await _tokenize(service, each, sampling.lora)
            times = CallTimes(began_at, time.monotonic() - tokenizing_since)
            prepared.append(PreparedInput(service.check(request, prompts, soft_prompt), times))
        except InvalidRequest as error:
            if len(inputs) > 1:
                error.args = (f"Input {index}: {error}",)
            raise
        await asyncio.sleep(0)  # Other requests' pieces flow meanwhile.
    return prepared


async def _tokenize(service: ModelService, given: ModelInput, lora: str | None) -> list[Prompt]:
    try:
        return await service.tokenize([given], lora=lora)
    except UnicodeEncodeError as error:
        check_text("prompt", error.object)
        raise
