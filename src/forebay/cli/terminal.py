"""`forebay chat`: one answer to a question or a piped text, or else a conversation in the terminal."""

import asyncio
import io
import os
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from forebay.config.options import Options
from forebay.config.sizes import format_size
from forebay.inputs.chat.image_parts import Part, image_part, images_then_text
from forebay.inputs.images.local import read_image
from forebay.outputs.parser import BlockEvent
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import Chat, ModelRequest
from forebay.serving.sampling import Sampling
from forebay.serving.service import ModelService
from forebay.serving.startup import open_service

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A terminal would take these characters as commands, so they are removed from the model's text."""
MAX_PIPED_BYTES = 16 << 20
"""This is about four million tokens. A shorter text that does not fit is refused once the model's context is known."""
Message = dict[str, Any]


def run(
    model: str, options: Options, question: str | None, system: str | None, image_files: Sequence[Path] = ()
) -> None:
    """The input is read first, so that a bad one is refused before a model is downloaded or loaded."""
    opening = [{"role": "system", "content": _decode(os.fsencode(system), "--system")}] if system else []
    is_conversation = question is None and sys.stdin is not None and sys.stdin.isatty()
    images = list(map(_read_image_file, image_files))
    message = None if is_conversation else read_message(question, may_be_empty=bool(images))
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    stack = AsyncExitStack()
    with asyncio.Runner() as runner:
        service = runner.run(stack.enter_async_context(open_service(model, options)))
        try:
            if service.prompts.templates.default is None:
                raise InvalidRequest(f"{model} has no chat template. Give one with --chat-template FILE.")
            service.limits.check_images(len(images), "--image")
            if message is None:
                _converse(runner, service, opening, images)
            else:
                runner.run(_answer(service, opening, [], images_then_text(images, message)))
        finally:
            runner.run(stack.aclose())


def read_message(question: str | None, may_be_empty: bool = False) -> str:
    """Return any piped text, followed by the question."""
    piped = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(piped) > MAX_PIPED_BYTES:
        raise InvalidRequest(f"Standard input is longer than {format_size(MAX_PIPED_BYTES)}. Send a part of it.")
    parts = _decode(piped, "Standard input").strip("\r\n"), _decode(os.fsencode(question or ""), "The question")
    message = "\n\n".join(part for part in parts if part.strip())
    if not (message or may_be_empty):
        raise InvalidRequest("There is nothing to answer. Give a question after MODEL, or pipe a text in.")
    return message


def _decode(data: bytes, name: str) -> str:
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{name} is not UTF-8 text: byte {error.start + 1} is invalid. Convert it first, for example with iconv."
        ) from None


def _read_image_file(path: Path) -> Part:
    return image_part(read_image(path, str(path)), str(path))


def _typed_path(text: str) -> Path:
    """A terminal quotes or escapes the path of a file that is dropped on it, and a person types spaces as they are."""
    with suppress(ValueError):
        [unquoted] = shlex.split(text)
        return Path(unquoted)
    return Path(text)


def _converse(runner: asyncio.Runner, service: ModelService, opening: list[Message], images: list[Part]) -> None:
    """The `images` go with the next message."""
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing and history)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print("Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves.", file=sys.stderr)
    if service.limits.images:
        print("/image FILE adds an image to your next message.", file=sys.stderr)
    turns: list[Message] = []
    while (line := _read_line()) is not None:
        command, _, argument = line.partition(" ")
        try:
            if line == "/clear":
                turns.clear()
                images.clear()
            elif command == "/image":
                service.limits.check_images(len(images) + 1, "/image")
                images.append(_read_image_file(_typed_path(argument.strip())))
                print("(The image goes with your next message.)", file=sys.stderr)
            elif line:
                content = images_then_text(images, line)
                images.clear()
                runner.run(_answer(service, opening, turns, content))
        except KeyboardInterrupt:
            print(flush=True)
        except InvalidRequest as error:
            print(error, file=sys.stderr)


def _read_line() -> str | None:
    try:
        return input("> ").strip()
    except (EOFError, KeyboardInterrupt):
        print()
        return None


async def _answer(
    service: ModelService, opening: list[Message], turns: list[Message], content: str | list[Part]
) -> None:
    """Print the answer to a message as it comes, and add both to the `turns`."""
    question = {"role": "user", "content": content}
    answer = {"role": "assistant", "content": ""}
    # Old turns are dropped once less than a quarter of the context is left for the answer.
    for dropped in range(0, len(turns) + 1, 2):
        chat = Chat([*opening, *turns[dropped:], question])
        try:
            [prompt] = await service.tokenize([chat])
        except InvalidRequest:  # There may be too many images. Any other fault is raised again by `submit`.
            continue
        if len(prompt.ids) <= service.limits.max_model_len * 3 // 4:
            break
    with await service.submit(ModelRequest(inputs=[chat], task=Sampling())) as generation:
        if dropped:
            print("(The context is full, so the oldest turns are forgotten.)", file=sys.stderr)
        turns[:] = [*turns[dropped:], question, answer]
        async for event in generation:
            for part in event.blocks:
                print_part(part)
                if part.block.kind == "content":
                    answer["content"] += part.text
            if event.finish:
                print(flush=True)
            if event.finish == "length":
                print("(The answer was cut at the length limit.)", file=sys.stderr)


def print_part(part: BlockEvent) -> None:
    """Reasoning goes to standard error, so that standard output has only the answer."""
    text = CONTROL.sub("", part.text)
    if part.block.kind == "reasoning":
        print({"begin": "(Reasoning: ", "delta": text, "end": ")\n\n"}[part.stage], end="", file=sys.stderr, flush=True)
    else:
        print(text, end="", flush=True)
