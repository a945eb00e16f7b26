"""A server that guesses gives the answers of one that does not."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import GPT2, SMOL, hub_folder
from tests.support.server import forebay, serving
from tests.support.tgis import connect

REPEATS = "One fish, two fish, red fish, blue fish. " * 3 + "One"
REQUESTS = [
    {},
    {"temperature": 0.3, "seed": 1, "logprobs": 2},
    {"temperature": 1, "top_p": 0.5, "seed": 2, "n": 2},
    {"frequency_penalty": 0.1, "repetition_penalty": 1.02, "logit_bias": {"5": 2}},
    {"stop": "red fi", "logprobs": 0},
    {"stop": ["blue", "."], "min_tokens": 14, "include_stop_str_in_output": True},
    {"stop": ", red", "max_tokens": 9},
    {"stop": " two", "stop_token_ids": [2382, 4461], "min_tokens": 12},
    {"echo": True, "logprobs": 1, "max_tokens": 7},
]


def answers(server, clients=1):
    def ask(fields):
        whole = server.complete(REPEATS, **{"max_tokens": 30} | fields)
        streamed = [c.choices[0] for c in server.complete(REPEATS, True, **{"max_tokens": 30} | fields | {"n": 1})]
        assert "".join(choice.text for choice in streamed) == whole.choices[0].text
        return whole.choices, whole.usage.completion_tokens

    with ThreadPoolExecutor(clients) as pool, connect(server) as tgis:
        return list(pool.map(ask, REQUESTS)), tgis.generate(REPEATS, new=30).text


def test_lookup_is_on_by_default_and_changes_nothing(smol):
    with serving(hub_folder(SMOL), "--speculate", "off", "--activations", "float32", "--grpc-port", 0) as plain:
        expected = answers(plain, clients=9)
        assert plain.metric("spec_decode_num_draft_tokens_total") == 0
    before = smol.metric("spec_decode_num_accepted_tokens_total")
    assert answers(smol) == expected
    assert smol.metric("spec_decode_num_accepted_tokens_total") > before + 100
    assert answers(smol, clients=3) == expected


def test_a_draft_model_changes_nothing_and_is_charged(deep, tiny):
    def planned(server):
        return [server.metric("forebay:memory_planned_bytes", account=name) for name in ("weights", "workspace")]

    with serving(deep, "--speculate", "off", "--grpc-port", 0, "--threads", 1) as plain:
        expected, alone = answers(plain), planned(plain)
    with serving(deep, "--speculate", "off", "--draft-model", tiny, "--grpc-port", 0, "--threads", 1) as server:
        assert answers(server) == answers(server, clients=3) == expected
        drafts, drafted, accepted = (
            server.metric(f"spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        assert 0 < drafts <= drafted and 0 < accepted <= drafted
        assert planned(server)[0] - alone[0] >= 2 * 49152 * 60 * 2 and planned(server)[1] > alone[1]
        server.wait_until_idle()


def test_the_plan_counts_the_draft_models_kv():
    def bytes_per_token(*flags):
        _, plan, _ = forebay("plan", hub_folder(SMOL), "--memory", "64GiB", *flags)
        size, tokens = re.search(r"KV floor +([\d.]+) GiB +([\d,]+) tokens", plan).groups()
        return float(size) / int(tokens.replace(",", ""))

    assert bytes_per_token("--draft-model", hub_folder(SMOL)) == pytest.approx(2 * bytes_per_token(), rel=0.01)


def test_a_draft_model_with_another_tokenizer_is_refused(tiny):
    status, _, errors = forebay("serve", tiny, "--draft-model", hub_folder(GPT2), "--port", 0)
    assert status == 1 and "another tokenizer" in errors and "Traceback" not in errors
