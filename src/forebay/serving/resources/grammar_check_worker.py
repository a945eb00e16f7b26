"""The process that compiles new grammars first, so that none can exhaust the engine's memory, time or stack.

Its arguments are BYTES, SECONDS and the descriptor of a socket. It sends one message when its limits are in place, and
then answers each `Grammar` with a `Verdict`. The system kills it if one grammar takes more than the limits allow.
"""

import json
import os
import re
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import psutil
from llguidance import LLTokenizer, grammar_from, regex_to_lark

from forebay.engine.grammar import compile_grammar
from forebay.memory import heap
from forebay.outputs import structural_tags
from forebay.outputs.grammars import Constraint, Grammar, Verdict
from forebay.outputs.schemas.rewrite import BEYOND_A_GRAMMAR, escape_options, rewrite
from forebay.runtime.framing import frame, read_frames

WHITESPACE = r"[ ]|\n[ \t]{0,32}"
"""Only this may stand between two tokens of JSON. Small models would otherwise write whitespace for ever."""
KIND_NAMES = {
    "json_schema": "JSON schema",
    "regex": "regular expression",
    "choice": "list of choices",
    "grammar": "grammar",
    "structural_tag": "format",
}
TOKEN_IDS = re.compile(r"<\[[-,^\d]+\]>")
"""A vocabulary of single bytes stands in for the model's here, and its first special token for any token id."""
STACK_BYTES = 1 << 20
"""The engine's threads have much more stack than this."""
MAX_ERROR_LENGTH = 400
PLAINER_ERRORS = {
    "NoExtensionBias": "no text matches it",
    "coerce_one_of": f"a oneOf whose branches may overlap {BEYOND_A_GRAMMAR}",
    "unknown special token": "a token must be named by its id, as <[2]>",
}
"""These replace llguidance's errors that would mean nothing to a user, or would list the stand-in's tokens."""
WARM_UP = {"properties": {"a": {"pattern": r"^\s$", "maxLength": 1}, "b": {"minimum": 1}, "c": {"$ref": "#"}}}
"""Compiling this schema pages the library in, which would otherwise be charged to the first grammar."""


def define(grammar: Grammar) -> str:
    """Translate a grammar into the JSON that llguidance compiles."""
    # With no forcing, a model may spell fixed text in whatever tokens it likes best.
    top = {"lark_grammar": '%llguidance {"no_forcing": true}\n' + grammar.lark}
    return json.dumps({"grammars": [top, *_define_parts(grammar, "g")]})


def _define_parts(grammar: Grammar, prefix: str) -> Iterator[dict[str, Any]]:
    for index, part in enumerate(grammar.parts):
        name = f"{prefix}{index}"
        if part.kind == "structural_tag":
            inner = structural_tags.translate(part, f"{name}_")
            yield {"name": name, "lark_grammar": inner.lark}
            yield from _define_parts(inner, f"{name}_")
        else:
            yield {"name": name} | _define_part(part)


def _define_part(part: Constraint) -> dict[str, Any]:
    source = part.source.removeprefix("\ufeff")
    match part.kind:
        case "regex":
            return {"lark_grammar": f"start: /{regex_to_lark(source, use_ascii='d')}/"}
        case "choice":
            # All choices form one lexeme, since a lexeme for each of thousands is too much work for a mask.
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in json.loads(source))
            return {"lark_grammar": "start: CHOICE\nCHOICE: " + choices.replace("\x7f", r"\u007f")}
        case "grammar":
            return {"lark_grammar": grammar_from("grammar", source.replace("\r\n", "\n"))}
        case _:
            return {"json_schema": _define_schema(json.loads(source), part.strict)}


def _define_schema(schema: Any, strict: bool) -> Any:
    if schema is True:
        schema = {}
    options = schema.get("x-guidance", {}) if isinstance(schema, dict) else None
    if not isinstance(options, dict):
        raise ValueError("it must be an object")
    rewritten = rewrite(schema, strict)
    return rewritten | {"x-guidance": escape_options(rewritten) | options | {"whitespace_pattern": WHITESPACE}}


def judge(vocabulary: LLTokenizer, grammar: Grammar) -> Verdict:
    """Compile the grammar, and measure the time and memory that this takes."""
    try:
        definition = define(grammar)
        heap.trim()
        resident = heap.resident()
        began = time.process_time()
        matcher = compile_grammar(vocabulary, TOKEN_IDS.sub("<[256]>", definition))
        matcher.compute_bitmask()
        error = matcher.get_error()
    except (ValueError, RecursionError) as fault:
        error = str(fault)
    if error:
        return _explain(vocabulary, grammar, error)
    seconds = time.process_time() - began
    compile_bytes = max(0, heap.resident() - resident)

    heap.trim()
    resident = heap.resident()
    copies = [matcher.deep_copy() for _ in range(2)]
    matcher_bytes = max(0, heap.resident() - resident) // len(copies)
    return Verdict(definition, compile_bytes, matcher_bytes, seconds)


def _explain(vocabulary: LLTokenizer, grammar: Grammar, error: str) -> Verdict:
    """Turn llguidance's error into a message that names the part at fault."""
    if len(grammar.parts) > 1:
        for part in grammar.parts:
            verdict = judge(vocabulary, Grammar("start: @g0", (part,)))
            if verdict.error:
                return verdict
    kind = grammar.parts[0].kind if grammar.parts else "grammar"
    field = grammar.parts[0].field if grammar.parts else "tools"
    error = next((plainer for sign, plainer in PLAINER_ERRORS.items() if sign in error), error)
    cause = " ".join(error[:MAX_ERROR_LENGTH].encode(errors="replace").decode().split()).rstrip(".")
    remedy = "Mend it."
    if BEYOND_A_GRAMMAR in error:
        remedy = "Remove it, or have only the rest enforced by using a tool or a response_format without strict."
    return Verdict(error=f"{field} has a {KIND_NAMES[kind]} that cannot be enforced: {cause}. {remedy}", field=field)


def serve(max_bytes: int, max_seconds: float, parent: socket.socket) -> None:
    vocabulary = LLTokenizer("byte")
    judge(vocabulary, Grammar("start: @g0", (Constraint("json_schema", json.dumps(WARM_UP), ""),)))
    max_address_space = psutil.Process().memory_info().vms + max_bytes
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (max_address_space, max_address_space))
    # Python's tracebacks still reach the server's log. What Rust prints when a grammar runs into a limit does not.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    parent.sendall(frame("ready"))
    try:
        for message in read_frames(parent):
            signal.setitimer(signal.ITIMER_PROF, max_seconds)
            answer = frame(judge(vocabulary, msgspec.msgpack.decode(message, type=Grammar)))
            signal.setitimer(signal.ITIMER_PROF, 0)
            parent.sendall(answer)
    except MemoryError:
        os.abort()  # Rust does the same, so the server has one signal to look for.


def main() -> None:
    max_bytes, max_seconds, descriptor = sys.argv[1:]
    heap.keep_compact()
    threading.stack_size(STACK_BYTES)
    parent = socket.socket(fileno=int(descriptor))
    threading.Thread(target=serve, args=(int(max_bytes), float(max_seconds), parent)).start()


if __name__ == "__main__":
    main()
