"""Chats and texts as ids, below every API."""

import asyncio
from dataclasses import replace

import msgspec
import pytest

from forebay.api.openai.requests import Tokenize
from forebay.api.openai.responses.request import CreateResponse
from forebay.inputs.chat.templates import ChatTemplates
from forebay.inputs.tokenizer import Tokenizer
from forebay.library.inputs import read_chats
from forebay.memory.ledger import Ledger
from forebay.memory.limits import TOKENIZING_EXPANSION
from forebay.models.config import GenerationConfig
from forebay.runtime.errors import InvalidRequest
from forebay.serving.limits import ModelLimits
from forebay.serving.prompts import PromptBuilder
from tests.support.checkpoints import SMOL, TEXT, hub_folder

MAX_TEXT = 4096


@pytest.fixture(scope="module")
def prompts():
    folder = hub_folder(SMOL)
    tokenizer = Tokenizer(folder)
    limits = ModelLimits(
        vocab=tokenizer.size,
        hidden_size=8,
        max_model_len=512,
        eos_ids=frozenset(),
        pad_id=0,
        defaults=GenerationConfig(),
    )
    account = Ledger({"tokenizing": MAX_TEXT * TOKENIZING_EXPANSION}, 0, None).accounts["tokenizing"]
    prompts = PromptBuilder(tokenizer, ChatTemplates(folder, tokenizer.special_tokens), limits, account, True)
    yield prompts
    prompts.close()


@pytest.mark.parametrize("text", [TEXT * 500, "水は高きより低きに流れる。" * 5000], ids=["ascii", "wide"])
def test_a_text_over_the_limit_is_taken_if_only_its_end_is_kept(prompts, text):
    [prompt] = asyncio.run(prompts.from_texts([text], True, keep=300))
    assert list(prompt.ids) == prompts.tokenizer.encode(text, True)[-300:]


def test_the_kept_end_must_be_64_tokens_clear_of_the_cut(prompts):
    text = "Once upon a time " * MAX_TEXT
    readable = len(prompts.tokenizer.encode(text[-prompts._max_text_bytes :], True))
    [prompt] = asyncio.run(prompts.from_texts([text], True, keep=readable - 64))
    assert len(prompt.ids) == readable - 64
    with pytest.raises(InvalidRequest, match="more text than"):
        asyncio.run(prompts.from_texts([text], True, keep=readable - 63))


def test_an_end_that_is_itself_over_the_limit_is_refused(prompts):
    with pytest.raises(InvalidRequest, match="more text than"):
        asyncio.run(prompts.from_texts(["-" * 10**6], True, keep=300))


def python_chat(messages, template, split):
    [chat], _ = read_chats(messages, split_special_tokens=split)
    return replace(chat, template=template)


def tokenize_chat(messages, template, split):
    body = {"messages": messages, "chat_template": template, "split_special_tokens": split}
    return msgspec.convert(body, Tokenize).input()


def response_chat(messages, template, split):
    body = {"input": messages, "chat_template": template, "split_special_tokens": split}
    response = msgspec.convert(body, CreateResponse)
    return response.as_chat(response.input_items(takes_images=False))


@pytest.mark.parametrize("read", [python_chat, tokenize_chat, response_chat])
@pytest.mark.parametrize("split", [True, False])
def test_every_api_passes_on_extra_fields_and_parts(prompts, read, split):
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]},
        {"type": "refusal", "refusal": "No"},
        {"type": "text", "text": "Hello", "language": "de"},
    ]
    template = (
        "{% for m in messages %}{{ m.mood }}{% for p in m.content %}"
        "[{{ p.type }} {{ p[p.type] }} {{ p.language }}]{% endfor %}{% endfor %}"
    )
    chat = read([{"role": "assistant", "content": parts, "mood": "<|im_end|>"}], template, split)
    ids = asyncio.run(prompts.from_chat(chat, prompts.templates)).ids
    assert prompts.tokenizer.decode(ids) == "<|im_end|>[thinking Hmm ][refusal No ][text Hello de]"
    assert (prompts.tokenizer.eos_token_id in ids) is not split


def test_half_an_emoji_from_python_is_replaced(prompts):
    tools = [{"type": "function", "function": {"name": "f", "description": "b\ud83c"}}]
    [chat], _ = read_chats([{"role": "user", "content": "a\ud83c"}], tools=tools)
    text = prompts.tokenizer.decode(asyncio.run(prompts.from_chat(chat, prompts.templates)).ids)
    assert "a\ufffd" in text and "b\ufffd" in text
