import numpy as np
import pytest
import torch
import transformers

from forebay.backends.protocol import Draw, Sampler
from tests.kernels.test_sampling import logits_for, pick


@pytest.mark.parametrize("typical_p", [0.2, 0.9, 1.0])
@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.05, 0, 1.0), (1.5, 30, 1.0), (0.8, 60, 0.9)])
def test_final_scores_are_those_after_transformers_warpers(temperature, top_k, top_p, typical_p):
    logits, tokens = logits_for(211) + 20, [3, 5, 8]
    warpers = [transformers.RepetitionPenaltyLogitsProcessor(1.5), transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    warpers += [transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    scores = transformers.LogitsProcessorList(warpers)(torch.tensor([tokens]), torch.tensor(logits[None]))[0]
    expected = dict(enumerate(scores.log_softmax(-1).tolist()))
    sampler = Sampler(repetition_penalty=1.5, temperature=temperature, top_k=top_k, top_p=top_p, typical_p=typical_p)
    [outcome] = pick(logits, [Draw(sampler, 3, top=80, final=True)], tokens)
    possible = sorted((token for token in expected if expected[token] > -np.inf), key=expected.get, reverse=True)
    assert outcome.score.top == [(token, pytest.approx(expected[token], abs=1e-4)) for token in possible[:80]]
    assert outcome.score.rank == possible.index(outcome.token) + 1
