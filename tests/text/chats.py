"""Real chat templates, demanding ones of our own, and random chats for them."""

import json
import random
from itertools import count
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support.checkpoints import SMOL
from tests.support.tool_templates import OBJECT, TEMPLATES, function

HUB_TEMPLATES = {
    "smollm2": SMOL,
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "granite3": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TOOLS = [function("gauge", place={"type": "string"}), {"type": "function", "function": {"name": "wait"}}]

_LIST_TOOLS = "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}"
_TURN = "<{{ m.role }}>{{ m.content }}"


def _each(body):
    return _LIST_TOOLS + "{% for m in messages %}" + body + "{% endfor %}"


def _with_calls(call):
    return _each(
        "{{ 'result' if m.role == 'tool' }}" + _TURN + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% endfor %}"
    )  # fmt: skip


OWN_TEMPLATES = TEMPLATES | {
    "one call or content": _each(
        "{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
        "{% set f = m.tool_calls[0].function %}" + OBJECT + "{% elif m.role == 'tool' %}<result>{{ m.content }}"
        "{% else %}" + _TURN + "{% endif %}"
    ),
    "alternating": _each(
        "{{ raise_exception('alternate') if m.role != ['user', 'assistant'][loop.index0 % 2] }}" + _TURN
    ),
    "system first": "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    + _each("{% if m.role in ['user', 'assistant'] %}" + _TURN + "{% endif %}"),
    "string arguments": _with_calls("{{ f.name + f.arguments }}"),
    "always tools": "{% for t in tools %}{{ t.function.parameters.properties | map('trim') | list }}{% endfor %}"
    + _with_calls("{% for key, value in f.arguments.items() %}{{ value }}{% endfor %}"),
    "first part": _each("<{{ m.role }}>{{ m.content[0].text }}"),
    "counts parts": _each("<{{ m.role }}>{{ m.content[0].text if m.content | length == 1 }}"),
    "last message": "{{ messages[-1].content }}",
}


def hub_text_files(name) -> Path:
    """A hub model's tokenizer and templates, without its weights."""
    return Path(snapshot_download(name, allow_patterns=["tokenizer*.json", "special*.json", "chat_template*"]))


def random_chat(chance: random.Random, suffix=""):
    """Returns messages, their texts in order, and the texts in their calls. Each text ends in the suffix."""
    numbers = count()
    texts = []
    in_calls = []

    def text(into=texts):
        into.append(f"word{next(numbers)}x{suffix}")
        return into[-1]

    def content():
        if chance.random() < 0.7:
            return text()
        return [{"type": "text", "text": text()} for _ in range(chance.randint(1, 2))]

    def call():
        whole = json.dumps({"place": text(in_calls)})
        arguments = chance.choice([whole, whole, whole[:-2], in_calls[-1], json.dumps([in_calls[-1]])])
        return {
            "id": f"call_{next(numbers)}",
            "type": "function",
            "function": {"name": "gauge", "arguments": arguments},
        }

    messages = []
    for _ in range(chance.randint(1, 6)):
        match chance.choice(["system", "developer", "user", "user", "assistant", "calls", "refusal", "critic"]):
            case "calls":
                said = content() if chance.random() < 0.5 else None
                calls = [call() for _ in range(chance.randint(1, 3))]
                messages.append({"role": "assistant", "content": said, "tool_calls": calls})
                for each in chance.sample(calls, len(calls)):
                    messages.append({"role": "tool", "tool_call_id": each["id"], "content": content()})
            case "refusal" if chance.random() < 0.5:
                messages.append({"role": "assistant", "content": None, "refusal": text()})
            case "refusal":
                parts = [{"type": "thinking", "thinking": "Hmm."}, {"type": "refusal", "refusal": text()}]
                messages.append({"role": "assistant", "content": parts})
            case role:
                messages.append({"role": role, "content": content()})
    return messages, texts, in_calls
