"""The kernels between the products: the residual's sum with its norm, the activation, and rotary with the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from forebay.backends.torch.operands import AttentionOperands, NormWeights
from forebay.models.experts import ClampedGlu
from forebay.models.layers import Activation

BLOCK = 1024


@triton.jit
def _norm(
    out: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    added: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    eps: float,
    width: int,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * width + column
    inside = column < width
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if added is not None:
        row += tl.load(added + at, inside, 0.0).to(tl.float32)
        tl.store(total + at, row, inside)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row, 0) / width, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row, 0) / width + eps) * tl.load(gain + column, inside, 0.0)
    if bias is not None:
        row += tl.load(bias + column, inside, 0.0)
    tl.store(out + at, row, inside)


def norm(out: Tensor, total: Tensor | None, x: Tensor, added: Tensor | None, layer: NormWeights) -> None:
    width = x.shape[1]
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 256, 1), 16)
    _norm[(len(x),)](out, total, x, added, layer.gain, layer.bias, layer.eps, width, padded, num_warps=warps)


@triton.jit
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    width: int,
    scale: float,
    limit: float,
    alpha: float,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = x + row * width * (2 if GATED else 1) + column
    inside = column < width
    y = tl.load(own, inside, 0.0).to(tl.float32)
    if KIND == "SILU":
        y = y * tl.sigmoid(y)
    elif KIND == "GELU_TANH":
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # Twice the root of 2 / pi.
    elif KIND == "RELU":
        y = tl.where(y < 0, 0.0, y)
    elif KIND == "GELU":
        y = y * (0.5 + 0.5 * tl.erf(y * 0.7071067811865476))
    elif KIND == "CLAMPED_GLU":
        y = tl.where(y > limit, limit, y)
        y = y * tl.sigmoid(alpha * y)
    if GATED:
        up = tl.load(own + width, inside, 0.0).to(tl.float32)
        y *= tl.clamp(up, -limit, limit, tl.PropagateNan.ALL) + 1 if KIND == "CLAMPED_GLU" else up
    tl.store(out + row * width + column, y * scale, inside)


def activate(out: Tensor, x: Tensor, activation: Activation | ClampedGlu, scale: float = 1.0) -> None:
    width = out.shape[1]
    if isinstance(activation, ClampedGlu):
        kind = float(activation.limit), float(activation.alpha), "CLAMPED_GLU"
    else:
        kind = 0.0, 0.0, activation.name
    _activate[len(x), triton.cdiv(width, BLOCK)](out, x, width, float(scale), *kind, x.shape[1] > width, BLOCK)


@triton.jit
def _move_heads(
    out: tl.tensor,
    stride: int,
    x: tl.tensor,
    cos_sin: tl.tensor,
    gain: tl.tensor,
    eps: float,
    factors: tl.tensor,
    X_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Copy one token's heads, normalized if there is an `eps`, and rotated and scaled if asked.

    A head's first HALF values pair with the next HALF.
    """
    head = tl.arange(0, PADDED_HEADS)[:, None]
    i = tl.arange(0, PADDED)[None, :]
    inside = (head < HEADS) & (i < SIZE)
    partner = tl.where(i < HALF, i + HALF, i - HALF)
    own = tl.load(x + head * X_STRIDE + i, inside, 0.0).to(tl.float32)
    if eps is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
        if gain is not None:
            own *= factor * tl.load(gain + i, i < SIZE, 0.0)
        else:
            own *= factor
    if cos_sin is not None:
        other = tl.load(x + head * X_STRIDE + partner, inside, 0.0).to(tl.float32)
        if gain is not None:
            other *= factor * tl.load(gain + partner, i < SIZE, 0.0)
        angle = cos_sin + tl.program_id(0) * (2 * HALF) + i % HALF
        rotates = i < 2 * HALF
        cos = tl.load(angle, rotates, 1.0)
        sin = tl.load(angle + HALF, rotates, 0.0)
        own = own * cos + other * tl.where(i < HALF, -sin, sin)
    if factors is not None:
        own *= tl.load(factors + tl.program_id(0))
    tl.store(out + head * stride + i, own, inside)


@triton.jit
def _write_kv(
    queries: tl.tensor,
    kv: tl.tensor,
    qkv: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    factors: tl.tensor,
    query_gain: tl.tensor,
    query_eps: float,
    key_gain: tl.tensor,
    key_eps: float,
    value_eps: float,
    page_stride: int,
    WIDTH: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    FIRST_VALUE: tl.constexpr,
    WRITES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    q = qkv + token * WIDTH
    if HEADS > 0:
        own = queries + token * (HEADS * SIZE)
        _move_heads(
            own, SIZE, q, cos_sin, query_gain, query_eps, factors, QUERY_STRIDE, HEADS, SIZE, PADDED_HEADS, PADDED, HALF
        )
    if WRITES:
        slot = tl.load(slots + token)
        k = q + HEADS * QUERY_STRIDE
        v = q + FIRST_VALUE
        keys = kv + slot // PAGE * page_stride + slot % PAGE * SIZE
        values = keys + KV_HEADS * PAGE * SIZE
        stride = PAGE * SIZE
        _move_heads(keys, stride, k, cos_sin, key_gain, key_eps, None, SIZE, KV_HEADS, SIZE, PADDED_KV, PADDED, HALF)
        _move_heads(values, stride, v, None, None, value_eps, None, SIZE, KV_HEADS, SIZE, PADDED_KV, PADDED, HALF)


def write_kv(queries: Tensor, kv: Tensor, qkv: Tensor, slots: Tensor, operands: AttentionOperands) -> None:
    layer = operands.layer
    cos_sin = operands.cos_sin
    norms = ((each.gain, each.eps) if each else (None, None) for each in (operands.query_norm, operands.key_norm))
    padded_heads, padded_kv_heads, padded = map(triton.next_power_of_2, layer.head_shape)
    _write_kv[(len(qkv),)](
        *(queries, kv, qkv, slots, cos_sin, operands.query_factors, *next(norms), *next(norms)),
        *(layer.value_norm_eps, kv.stride(0), qkv.stride(0), layer.query_stride, layer.first_value, layer.writes_kv),
        *(layer.heads, layer.kv_heads, kv.shape[3], layer.head_size, padded_heads, padded_kv_heads, padded),
        0 if cos_sin is None else cos_sin.shape[1] // 2,
        num_warps=4 if max(padded_heads, padded_kv_heads) * padded <= 8192 else 8,
    )
