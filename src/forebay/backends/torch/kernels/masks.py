"""Ruling out the tokens that a draw's mask does not allow."""

import triton
import triton.language as tl
from torch import Tensor

from forebay.backends import scores

BLOCK = 2048
MASKED = tl.constexpr(scores.MASKED)


@triton.jit
def _restrict(logits: tl.tensor, masks: tl.tensor, vocab: int, width: int, BLOCK: tl.constexpr) -> None:
    own, token = masks + tl.program_id(0) * width, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + tl.load(own) * vocab + token
    barred = (tl.load(own + 1 + token // 32, token < vocab, -1) >> token % 32) & 1 == 0
    tl.store(at, tl.load(at, barred, 0.0) * 0.0 + MASKED, barred)


def restrict(logits: Tensor, masks: Tensor) -> None:
    vocab = logits.shape[1]
    _restrict[len(masks), triton.cdiv(vocab, BLOCK)](logits, masks, vocab, masks.shape[1], BLOCK)
