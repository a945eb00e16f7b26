"""Clients and requests take turns on the threads that tokenize."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from forebay.memory.ledger import Ledger
from forebay.serving.client import CLIENT, Client
from forebay.serving.prompts import BATCH_SIZE, PromptBuilder


@pytest.mark.parametrize(
    ("requests", "texts", "hog"), [(100, 1, 1), (2, 50, 0)], ids=["another client's requests", "its own client's texts"]
)
def test_a_text_does_not_wait_for_all_of_a_hog(requests, texts, hog):
    order = []

    async def tokenize(prompts, client, texts):
        CLIENT.set(Client(client, b""))
        return await prompts.tokenize_each(texts, lambda text: order.append(text[0]) or len(text), "prompt")

    async def run():
        account = Ledger({"tokenizing": 1 << 40}, 0, None)["tokenizing"]
        with closing(PromptBuilder(SimpleNamespace(weigh=len), None, None, account, False)) as prompts:
            hogs = [tokenize(prompts, hog, ["h" * BATCH_SIZE] * texts) for _ in range(requests)]
            return await asyncio.gather(*hogs, tokenize(prompts, 0, ["s" * 8000, "t"]))

    assert asyncio.run(run()) == [[BATCH_SIZE] * texts] * requests + [[8000, 1]]
    assert order.index("s") < 10
