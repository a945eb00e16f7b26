"""A reference for each kernel, in plain NumPy and float64."""

import math

import numpy as np

from forebay.models.layers import Activation

ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    Activation.GELU_TANH: lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.GELU: lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
}


def rounded(x, dot):
    """Activations as a product takes them."""
    if dot != "int8":
        return x.astype(dot)
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    top = np.abs(blocks).max(-1, keepdims=True)
    levels = np.rint(blocks * (np.float32(127) / top).astype(float))
    return (levels * top / 127).reshape(len(x), -1)[:, : x.shape[1]]


def linear(x, weights, biases, activation, gated):
    parts = [x.astype(float) @ w.astype(float).T + b for w, b in zip(weights, biases, strict=True)]
    act = ACTIVATIONS[activation]
    return act(parts[0]) * parts[1] if gated else act(np.hstack(parts))


def norm(x, gain, eps, bias=None):
    x = x.astype(float)
    if bias is not None:
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain + (0 if bias is None else bias)


def rotate(x, frequencies, magnitude):
    """x is [tokens, heads, size], at positions from 0."""
    angles = (np.arange(len(x), dtype=np.float32)[:, None, None] * np.float32(frequencies)).astype(float)
    a, b, rest = np.split(x.astype(float), [len(frequencies), 2 * len(frequencies)], axis=-1)
    cos = magnitude * np.cos(angles)
    sin = magnitude * np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def stored(x, format):
    """Keys or values as the cache keeps them."""
    if format.name == "float32":
        return x
    x = x.astype(np.float32)
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(2 ** (format.bits - 1) - 1)
    return np.rint(x / scale) * scale.astype(float)


def attention(q, k, v, scale, window, cap=None, causal=True, sinks=None, bias=0):
    group = q.shape[1] // k.shape[1]
    k, v = (np.repeat(part.astype(float), group, axis=1).transpose(1, 0, 2) for part in (k, v))
    behind = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = q.transpose(1, 0, 2) @ k.transpose(0, 2, 1) * scale + bias
    scores = cap * np.tanh(scores / cap) if cap else scores
    scores = np.where(((behind >= 0) | (not causal)) & (behind < (window or len(q))), scores, -np.inf)
    if sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (len(sinks), len(q), 1))], -1)
    return (np.exp(log_softmax(scores))[..., : len(q)] @ v).transpose(1, 0, 2).reshape(len(q), -1)


def log_softmax(x):
    x = x.astype(float) - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def adjusted(logits, params, prompt, output, banned=()):
    logits = logits.astype(float)
    for token, bias in params.logit_bias.items():
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
    for token in set(output):
        logits[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty
    logits[list(banned)] = -np.inf
    return logits


def distribution(logits, params):
    """The chance of each token, by sorting."""
    p = np.exp(log_softmax(logits / params.temperature))
    p[p < params.min_p * p.max()] = 0
    order = np.argsort(-p)
    if params.top_k > 0:
        p[order[params.top_k :]] = 0
    before = np.cumsum(p[order]) - p[order]
    p[order[1:][before[1:] >= params.top_p * p.sum()]] = 0
    p /= p.sum()
    if params.typical_p < 1:
        [kept] = np.nonzero(p)
        surprise = -np.log(p[kept])
        order = kept[np.argsort(np.abs(surprise - surprise @ p[kept]))]
        p[order[np.cumsum(p[order]) - p[order] >= params.typical_p]] = 0
    return p / p.sum()


def noise(seed, position, vocab):
    """Exponential noise for each token. Saved seeds must keep their meaning, so this rule is fixed."""

    def splitmix(state, index):
        x = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    key = splitmix(splitmix(seed, 0), position)
    return -np.log1p(-(np.array([splitmix(key, token) >> 11 for token in range(vocab)]) + 0.5) / 2**53)
