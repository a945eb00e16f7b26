"""The kernels in plain PyTorch. They run on CPU tensors, and the Triton kernels are tested against them.

They work in float64, where the order of a sum almost never reaches the bits of a result.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forebay.backends.scores import LOWEST, MASKED
from forebay.backends.torch.batch import TorchBatch
from forebay.backends.torch.operands import (
    MIN_GAP,
    AttentionOperands,
    FloatSetting,
    IntSetting,
    LoraOperands,
    NormWeights,
    RowSettings,
)
from forebay.backends.torch.plain_products import add_up as add_up
from forebay.backends.torch.plain_products import grouped_linear as grouped_linear
from forebay.backends.torch.plain_products import linear as linear
from forebay.backends.torch.plain_products import look_up as look_up
from forebay.backends.torch.plain_products import route as route
from forebay.backends.torch.plain_recurrent import convolve as convolve
from forebay.backends.torch.plain_recurrent import gated_norm as gated_norm
from forebay.backends.torch.plain_recurrent import scan as scan
from forebay.backends.torch.sizes import PAGE
from forebay.models.adapters.lora_layout import LINE, STRIP, padded
from forebay.models.experts import ClampedGlu
from forebay.models.layers import Activation


def adapt(out: Tensor, x: Tensor, layer: LoraOperands) -> None:
    inputs = x.shape[1]
    width = padded(inputs)
    for first, count, offset in layer.runs.tolist():
        if not count:
            continue
        rows = slice(first, first + count)
        blob = layer.pool[offset:]
        for weight in range(layer.first, layer.first + layer.weights):
            place, rank = blob[16 * weight :][:16].view(torch.int64).tolist()
            if not rank:
                continue
            start, outputs = layer.columns[weight].tolist()
            factor = blob[place:][:4].view(torch.float32)
            matrices = blob[place + LINE :].view(torch.float16)[: rank * (width + padded(outputs))].double()
            a = matrices[: rank * width].view(rank, width)[:, :inputs]
            b = matrices[rank * width :].view(-1, rank, STRIP).transpose(0, 1).flatten(1)[:, :outputs]
            out[rows, start : start + outputs] += (x[rows].double() @ a.T * factor) @ b


def norm(out: Tensor, total: Tensor | None, x: Tensor, added: Tensor | None, layer: NormWeights) -> None:
    if total is not None and added is not None:
        x = total.copy_(x + added)
    out.copy_(_normed(x.double(), layer))


def activate(out: Tensor, x: Tensor, activation: Activation | ClampedGlu, scale: float = 1.0) -> None:
    x, *gate = x.double().split(out.shape[1], 1)
    match activation:
        case ClampedGlu(limit, alpha):
            x = x.clamp(max=limit)
            x = x * (alpha * x).sigmoid() * (gate.pop().clamp(-limit, limit) + 1)
        case Activation.SILU:
            x = functional.silu(x)
        case Activation.GELU_TANH:
            x = functional.gelu(x, approximate="tanh")
        case Activation.RELU:
            x = x.relu()
        case Activation.GELU:
            x = functional.gelu(x)
    out.copy_(scale * (x * gate[0] if gate else x))


def write_kv(queries: Tensor, kv: Tensor, qkv: Tensor, slots: Tensor, operands: AttentionOperands) -> None:
    layer = operands.layer

    def heads(first: int, count: int, stride: int = layer.head_size) -> Tensor:
        return qkv[:, first : first + count * stride].double().view(len(qkv), count, stride)[..., : layer.head_size]

    def prepared(x: Tensor, head_norm: NormWeights | None) -> Tensor:
        x = _normed(x, head_norm) if head_norm else x
        return x if operands.cos_sin is None else _rotated(x, operands.cos_sin)

    q = prepared(heads(0, layer.heads, layer.query_stride), operands.query_norm).flatten(1)
    queries.copy_(q if operands.query_factors is None else q * operands.query_factors[:, None])
    if layer.writes_kv:
        k = prepared(heads(layer.first_key, layer.kv_heads), operands.key_norm)
        v = heads(layer.first_value, layer.kv_heads)
        if layer.value_norm_eps is not None:
            v = functional.rms_norm(v, [layer.head_size], eps=layer.value_norm_eps)
        kv[slots // PAGE, :, :, slots % PAGE] = torch.stack([k, v], 1).to(kv)


def attend(
    out: Tensor,
    queries: Tensor,
    kv: Tensor,
    batch: TorchBatch,
    tables: Tensor,
    origins: Tensor,
    operands: AttentionOperands,
) -> None:
    layer = operands.layer
    out, queries = (each.view(len(out), -1, operands.group, layer.head_size) for each in (out, queries))
    last_keys = batch.last_keys(layer)
    for first, count, part, *_ in batch.items.tolist():
        if not count or part:  # A tile's first item does the work of all its parts.
            continue
        query = torch.arange(first, first + count)
        token = query // out.shape[2]
        head = query % out.shape[2]
        end = int(last_keys[token[-1]]) + 1
        window = layer.max_visible or end
        first_page = max(0, int(batch.last_visible[token[0]]) + 1 - window) // PAGE
        origin = int(origins[token[0]])
        pages = kv[tables[origin + first_page : origin + -(-end // PAGE)]]
        positions = torch.arange(first_page * PAGE, end)
        k, v = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : len(positions)].double()  # [kv_heads, keys, size]
        q = queries[token, :, head].double().transpose(0, 1)  # [tiles, queries, size]
        scores = (q.reshape(len(k), -1, layer.head_size) @ k.mT).view(len(q), count, -1) * layer.scale
        scores = (scores / layer.cap).tanh() * layer.cap if layer.cap else scores
        offsets = positions - batch.positions[token, None]
        if operands.biases is not None:
            reach = operands.biases.shape[1] // 2
            by_offset = operands.biases.view(len(q), operands.group, -1)
            scores += by_offset[:, head[:, None], offsets.clamp(-reach, reach) + reach]
        if operands.slopes is not None:
            scores += operands.slopes.view(len(q), -1)[:, head, None].double() * offsets
        behind = batch.last_visible[token, None] - positions
        scores.masked_fill_((positions > last_keys[token, None]) | (behind >= window), -math.inf)
        results = (scores.softmax(-1).view(len(v), -1, len(positions)) @ v).view(q.shape)
        if operands.sinks is not None:
            sinks = operands.sinks.view(len(q), -1)[:, head]
            results *= (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
        out[token, :, head] = results.transpose(0, 1).to(out)


def penalize(logits: Tensor, counts: Tensor, rows: RowSettings, tables: Tensor, tokens: Tensor) -> None:
    for row, ints, floats in zip(logits, rows.ints.tolist(), rows.floats.tolist(), strict=True):
        at = torch.arange(ints[IntSetting.POSITION] + 1)
        own = tokens[tables[ints[IntSetting.TABLE_ORIGIN] + at // PAGE] * PAGE + at % PAGE]
        seen = own[own >= 0]
        penalty = floats[FloatSetting.REPETITION]
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty).clamp(LOWEST / 2, -LOWEST / 2)
        generated, times = own[(own >= 0) & (at >= ints[IntSetting.PROMPT_LENGTH])].unique(return_counts=True)
        row[generated] -= floats[FloatSetting.FREQUENCY] * times + floats[FloatSetting.PRESENCE]


def restrict(logits: Tensor, masks: Tensor) -> None:
    for mask in masks.numpy():
        row = logits[mask[0]]
        bits = np.unpackbits(mask[1:].view(np.uint8), count=logits.shape[1], bitorder="little")
        row.copy_(row.where(torch.from_numpy(bits.view(bool)), row * 0 + MASKED))


def sample(tokens: Tensor, logits: Tensor, adjusted: Tensor, rows: RowSettings) -> None:
    for index, (ints, floats) in enumerate(zip(rows.ints.tolist(), rows.floats.tolist(), strict=True)):
        row = adjusted[index]
        token = ints[IntSetting.TOKEN]
        if token < 0 and row.isfinite().all():
            token = int(row.argmax())
            if floats[FloatSetting.SCALE]:
                gaps = (row - row[token]) * floats[FloatSetting.SCALE]
                kept = _kept(gaps, floats)
                times = _noise(ints[IntSetting.SEED], ints[IntSetting.POSITION], len(row)) / gaps.double().exp2()
                token = int(times.where(kept, math.inf).argmin())
                filtered = floats[FloatSetting.MIN_GAP : FloatSetting.TYPICAL_P + 1] != [MIN_GAP, 0, 1, 1]
                row = (gaps * math.log(2)).clamp(min=LOWEST).where(kept | (not filtered), LOWEST)
            if ints[IntSetting.FINAL]:
                logits[index] = row
        tokens[index] = token


def score(records: Tensor, logits: Tensor, tokens: Tensor, rows: RowSettings) -> None:
    for record, row, token, top in zip(
        records, logits, tokens.tolist(), rows.ints[:, IntSetting.TOP].tolist(), strict=True
    ):
        record[0, 0] = 0
        if top >= 0 and token >= 0 and row.isfinite().all():
            [near] = (row >= row.topk(min(top + 1, len(row))).values[-1]).nonzero().T
            ids = torch.cat([torch.tensor([token]), near[row[near].sort(descending=True, stable=True).indices[:top]]])
            record[:, 1].view(torch.float32).fill_(-math.inf)[: len(ids)] = row.double().log_softmax(0)[ids]
            record[: len(ids), 0] = ids
            record[0, 0] = 1 + (row > row[token]).sum()


def _normed(x: Tensor, layer: NormWeights) -> Tensor:
    if layer.bias is not None:
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + layer.eps).sqrt() * layer.gain
    return x if layer.bias is None else x + layer.bias


def _rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    a, b, rest = x.tensor_split([cos_sin.shape[1] // 2, cos_sin.shape[1]], -1)
    cos, sin = cos_sin[:, None].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _kept(gaps: Tensor, floats: list[float]) -> Tensor:
    def best(merits: Tensor, measures: Tensor, goal: float | Tensor) -> Tensor:
        """Select the fewest tokens that reach the goal, and their ties."""
        ranked, order = merits.sort(descending=True)
        return merits >= ranked[min(int((measures[order].cumsum(0) < goal).sum()), len(order) - 1)]

    weights = gaps.double().exp2()
    kept = gaps >= floats[FloatSetting.MIN_GAP]
    if floats[FloatSetting.TOP_K]:
        kept &= best(gaps, torch.ones_like(weights), floats[FloatSetting.TOP_K])
    if floats[FloatSetting.TOP_P] < 1:
        kept &= best(gaps, weights, floats[FloatSetting.TOP_P] * weights[kept].sum())
    if floats[FloatSetting.TYPICAL_P] < 1:
        mass = weights[kept].sum()
        mean = weights[kept] @ gaps[kept].double() / mass
        kept &= best(-(gaps - mean).abs().where(kept, math.inf), weights, floats[FloatSetting.TYPICAL_P] * mass)
    return kept


def _noise(seed: int, position: int, vocab: int) -> Tensor:
    def mix(state: int | np.ndarray, index: int | np.ndarray) -> np.ndarray:
        x = state + (np.array(index, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        return np.asarray(x ^ x >> 31)

    bits = mix(mix(mix(seed % 2**64, 0), position), np.arange(vocab)) >> 11
    return torch.from_numpy(-np.log1p(-(bits + 0.5) / 2**53))
