"""BART's limit may be twice its positions, since it covers both stacks. Neither stack may then run out of positions."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from forebay.models.adapters.prefix_store import PrefixVersion
from forebay.models.config import GenerationConfig
from forebay.runtime.errors import Code, InvalidRequest, StartupError
from forebay.serving.limits import ModelLimits
from forebay.serving.request import ModelRequest, Prompt, SoftPrompt, SoftPromptFile
from forebay.serving.sampling import Sampling
from tests.support.server import plan

POSITIONS = 100
LIMITS = ModelLimits(
    vocab=10,
    hidden_size=8,
    max_model_len=2 * POSITIONS,
    eos_ids=frozenset(),
    pad_id=1,
    defaults=GenerationConfig(),
    positions=POSITIONS,
    decoder_start=2,
)


def check(tokens, encoder_rows=0, decoder_rows=0):
    stacks = enumerate((encoder_rows, decoder_rows))
    files = [SoftPromptFile(PrefixVersion(Path(), "", (), bool(stack)), rows, 0) for stack, rows in stacks if rows]
    request = ModelRequest(inputs=[], task=Sampling(max_tokens=1000))
    return LIMITS.check(request, [Prompt([3] * tokens)], SoftPrompt("", tuple(files)), 1 << 20)


def test_the_output_ends_at_the_decoders_last_position():
    assert check(5).max_tokens == check(POSITIONS).max_tokens == [POSITIONS]
    checked = check(5, decoder_rows=4)
    assert (list(checked.decoder_prompt), checked.max_tokens) == ([1, 1, 1, 1, 2], [POSITIONS - 4])


def test_a_constrained_output_follows_the_first_token_that_the_config_forces():
    limits = replace(LIMITS, defaults=GenerationConfig(forced_bos_token_id=0))

    def start_and_room(**fields):
        request = ModelRequest(inputs=[], task=Sampling(max_tokens=1000, **fields))
        checked = limits.check(request, [Prompt([3])], None, 1 << 20)
        return list(checked.decoder_prompt), checked.max_tokens

    assert start_and_room() == ([2], [POSITIONS])
    assert start_and_room(regex="a+") == ([2, 0], [POSITIONS - 1])


@pytest.mark.parametrize(("tokens", "encoder_rows"), [(POSITIONS + 1, 0), (POSITIONS - 1, 2)])
def test_an_input_past_the_encoders_last_position_is_refused(tokens, encoder_rows):
    with pytest.raises(InvalidRequest, match=f"{POSITIONS} tokens for its encoder") as caught:
        check(tokens, encoder_rows)
    assert caught.value.code is Code.CONTEXT_LENGTH_EXCEEDED


def test_a_decoders_prefix_is_no_input():
    with pytest.raises(InvalidRequest, match="is empty"):
        check(0, decoder_rows=2)


def test_the_plan_allows_both_stacks_to_be_full(tmp_path):
    config = {"model_type": "bart", "architectures": ["BartForConditionalGeneration"], "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": POSITIONS}))
    assert f"Context: {2 * POSITIONS} tokens" in plan(tmp_path, "--memory", "4GiB")
    assert f"Context: {POSITIONS} tokens" in plan(tmp_path, "--memory", "4GiB", "--tgis-default-length")
    assert f"Context: {2 * POSITIONS} tokens" in plan(tmp_path, "--memory", "4GiB", "--max-model-len", 2 * POSITIONS)
    with pytest.raises(StartupError, match="--max-model-len"):
        plan(tmp_path, "--memory", "4GiB", "--max-model-len", 2 * POSITIONS + 1)
