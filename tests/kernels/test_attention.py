from functools import partial
from itertools import product

import numpy as np
import pytest

from forebay.backends.cpu import attention_plan
from forebay.backends.cpu.operands import operand
from forebay.backends.cpu.program import RowCount
from forebay.backends.cpu.target import PAGE
from forebay.backends.protocol import Chunk
from forebay.models.layers import Alibi, Attention, RelativeBias, Rotary
from forebay.models.weights.formats import FLOAT32, INT8, INT16
from tests.kernels import reference
from tests.kernels.rig import Rig, page_layout

KERNELS = "write_kv", "attend"
WAYS = {operand(*way).name: way for way in product((INT16, INT8, FLOAT32), (True, False))}
every_way = pytest.mark.parametrize(("format", "rounding"), WAYS.values(), ids=WAYS)


class Layer:
    """One attention layer, whose sequences have their pages scattered through a pool that is full of NaN.

    A page is filled with NaN again as soon as it has left the window.
    """

    def __init__(
        self, heads, kv_heads, size, format, rounding=False, window=None, causal=True, sinks=None, threads=2, **options
    ):
        layout = page_layout(heads, kv_heads, size, window=window, causal=causal)
        self.rig = Rig(layout, format, rounding, planned_threads=threads)
        if "buckets" in options:
            options["position_bias"] = RelativeBias(self.rig.arrays.add(options.pop("buckets")), 128, not causal)
        self.layer = Attention(
            layer=2,
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=size**-0.5,
            window=window,
            causal=causal,
            sinks=None if sinks is None else self.rig.arrays.add(sinks),
            **options,
        )
        self.qkv = self.rig.ops.value(self.layer.first_value + kv_heads * size)
        self.out = self.rig.ops.attention(self.qkv, self.layer)

    def random(self, tokens):
        return np.random.default_rng(tokens).normal(size=(tokens, self.qkv.width)).astype(np.float32)

    def parts(self, qkv):
        layer = self.layer
        return np.split(qkv.reshape(len(qkv), -1, layer.head_size), [layer.heads, layer.heads + layer.kv_heads], axis=1)

    def run(self, sequences, longest_chunk=640, seed=0, images=()):
        """Every sequence has the `images`, and a chunk that would end inside one takes all of it."""
        rng = np.random.default_rng(seed)
        ends = np.cumsum([-(-len(qkv) // PAGE) for qkv in sequences])
        tables = [table.tolist() for table in np.split(rng.permutation(ends[-1]), ends)]
        pages = self.rig.kv.pages[: ends[-1]].view(np.float32)
        pages[:] = np.nan
        results = [np.empty((0, self.out.width), np.float32) for _ in sequences]
        while live := [i for i in rng.permutation(len(sequences)) if len(results[i]) < len(sequences[i])]:
            chunks = []
            for i in live:
                count = longest_chunk if seed == 0 else rng.choice([1, rng.integers(1, longest_chunk)])
                start = len(results[i])
                length = len(sequences[i])
                pages[tables[i][: max(0, start + 1 - (self.layer.window or length)) // PAGE]] = np.nan
                end = int(min(length, start + count))
                own = [image for image in images if start <= image[0] < end]
                end = max([end, *(stop for _, stop in own)])
                chunks.append(Chunk([0] * length, start, end, [[0] * 20, tables[i]], bidirectional=own))
            rows = [sequences[i][chunk.start : chunk.end] for i, chunk in zip(live, chunks, strict=True)]
            got = self.rig.run({self.qkv: np.vstack(rows)}, self.out, *self.rig.fill(chunks), threads=1 + seed)
            for i, part in zip(live, np.split(got, np.cumsum([len(r) for r in rows])), strict=False):
                results[i] = np.vstack([results[i], part])
        return results


@every_way
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "tokens", "window"),
    [
        (9, 3, 64, 600, None),
        (2, 2, 19, 300, None),
        (7, 1, 80, 530, 40),
        (4, 2, 8, 600, 300),
        (1, 1, 2, 70, 1),
        (53, 1, 6, 35, None),
        (2, 1, 1030, 40, None),
    ],
)
def test_attention_matches_the_reference(heads, kv_heads, size, tokens, window, format, rounding):
    layer = Layer(heads, kv_heads, size, format, rounding, window)
    qkv = layer.random(tokens)
    q, k, v = layer.parts(qkv)
    expected = reference.attention(q, reference.stored(k, format), reference.stored(v, format), size**-0.5, window)
    # The reference rounds K and V as the cache does, which leaves float32 roundings of values below 8.
    # Rounding moves each of a span's 256 weights by up to 2**-16 of their sum: 1.4e-4 in all, 7 times that at worst.
    np.testing.assert_allclose(layer.run([qkv])[0], expected, rtol=0, atol=1e-3 if rounding else 1e-5)


@every_way
@pytest.mark.parametrize("size", [2, 128])
def test_no_sum_overflows_when_everything_points_one_way(size, format, rounding):
    layer = Layer(1, 1, size, format, rounding=rounding)
    qkv = np.ones((600, 3 * size), np.float32)
    qkv[1::2, size:] = -1
    expected = reference.attention(*layer.parts(qkv), size**-0.5, None)
    np.testing.assert_allclose(layer.run([qkv])[0], expected, rtol=0, atol=4e-3)  # Equal weights all round one way.


def test_a_sequence_that_is_split_over_threads_matches_the_reference():
    layer = Layer(2, 1, 16, INT16, rounding=True, threads=64)
    qkv = layer.random(1100)
    q, *kv = layer.parts(qkv)
    expected = reference.attention(q, *(reference.stored(each, INT16) for each in kv), 16**-0.5, None)
    np.testing.assert_allclose(layer.run([qkv], 120)[0], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("cap", "window"), [(0.7, None), (50.0, 40)])
def test_capped_scores_match_the_reference(cap, window):
    layer = Layer(4, 2, 24, INT16, rounding=True, window=window, cap=cap)
    qkv = layer.random(300)
    q, k, v = layer.parts(qkv)
    q *= 3
    expected = reference.attention(q, reference.stored(k, INT16), reference.stored(v, INT16), 24**-0.5, window, cap)
    np.testing.assert_allclose(layer.run([qkv])[0], expected, rtol=0, atol=1e-3)


def test_sinks_of_any_size_match_the_reference_wherever_the_text_is_cut():
    sinks = np.array([-300, 0, 4, 300], np.float32)
    layer = Layer(4, 2, 24, INT16, rounding=True, window=100, sinks=sinks)
    qkv = layer.random(300)
    q, *kv = layer.parts(qkv)
    expected = reference.attention(q, *(reference.stored(each, INT16) for each in kv), 24**-0.5, 100, sinks=sinks)
    [whole] = layer.run([qkv])
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-3)
    assert np.array_equal(layer.run([qkv], 90, seed=1)[0], whole)


BUCKETS = np.random.default_rng(0).normal(0, 3, (4, 32)).astype(np.float32)
SLOPES = 0.7, 0.1, 0.02, 0.001


def test_alibi_matches_the_reference_wherever_the_text_is_cut():
    layer = Layer(4, 2, 24, INT16, rounding=True, position_bias=Alibi(SLOPES))
    qkv = layer.random(600)
    q, *kv = layer.parts(qkv)
    q[5] = 0  # Only the bias tells this query's keys apart.
    bias = np.array(SLOPES)[:, None, None] * np.arange(600)
    expected = reference.attention(q, *(reference.stored(each, INT16) for each in kv), 24**-0.5, None, bias=bias)
    [whole] = layer.run([qkv])
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-3)
    assert np.array_equal(layer.run([qkv], 90, seed=1)[0], whole)


@pytest.mark.parametrize("causal", [True, False])
def test_a_relative_bias_matches_the_reference(causal):
    layer = Layer(4, 2, 24, INT16, rounding=True, causal=causal, buckets=BUCKETS)
    qkv = layer.random(600)
    q, *kv = layer.parts(qkv)
    by_offset = BUCKETS[:, layer.layer.position_bias.buckets(600)]
    bias = by_offset[:, 600 + np.arange(600) - np.arange(600)[:, None]]
    stored = (reference.stored(each, INT16) for each in kv)
    expected = reference.attention(q, *stored, 24**-0.5, None, causal=causal, bias=bias)
    np.testing.assert_allclose(layer.run([qkv])[0], expected, rtol=0, atol=1e-3)


def test_a_gate_scales_its_heads_result():
    options = {"format": INT16, "rounding": True, "rotary": Rotary((0.3,) * 4)}
    gated = Layer(4, 2, 24, gated=True, **options)
    qkv = gated.random(530)
    pairs, kv = np.split(qkv, [gated.layer.first_key], axis=1)
    queries, gates = (pairs.reshape(530, 4, 2, 24)[:, :, half].reshape(530, -1) for half in (0, 1))
    [plain] = Layer(4, 2, 24, **options).run([np.hstack([queries, kv])])
    np.testing.assert_allclose(gated.run([qkv], 130)[0], plain / (1 + np.exp(-gates)), rtol=1e-5)


def test_an_encoders_tokens_see_all_of_their_own_sequence():
    layer = Layer(3, 3, 20, INT16, rounding=True, causal=False)
    sequences = [layer.random(tokens) for tokens in (1, 290, 33)]
    for qkv, found in zip(sequences, layer.run(sequences), strict=True):
        q, *kv = layer.parts(qkv)
        expected = reference.attention(q, *(reference.stored(each, INT16) for each in kv), 20**-0.5, None, causal=False)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
        assert np.array_equal(found, layer.run([qkv])[0])


@pytest.mark.parametrize("window", [None, 40, 270])
def test_an_images_tokens_see_each_other_with_the_same_bits_wherever_the_text_is_cut(window):
    images = [(3, 20), (20, 21), (240, 530), (560, 600)]
    options = {"format": INT16, "rounding": True, "window": window}
    layer = Layer(4, 2, 24, bidirectional_images=True, threads=1, **options)
    qkv = layer.random(600)
    q, *kv = layer.parts(qkv)
    visible = np.tri(600, dtype=bool)
    for start, end in images:
        visible[start:end, start:end] = True
    stored = (reference.stored(each, INT16) for each in kv)
    expected = reference.attention(q, *stored, 24**-0.5, window, causal=False, bias=np.where(visible, 0, -np.inf))
    [whole] = layer.run([qkv], images=images)
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-3)

    divided = Layer(4, 2, 24, bidirectional_images=True, threads=64, **options)
    for seed in (1, 2):
        assert all(np.array_equal(found, whole) for found in divided.run([qkv, qkv], 30, seed, images))
    causal = Layer(4, 2, 24, **options)
    assert np.array_equal(causal.run([qkv], images=images)[0], layer.run([qkv])[0])


@pytest.mark.parametrize(("size", "turned"), [(2, 2), (10, 10), (64, 64), (80, 80), (136, 136), (11, 6), (128, 96)])
def test_rotary_matches_the_reference(size, turned):
    frequencies = tuple(10_000 ** (-np.arange(0, turned, 2) / turned))
    layer = Layer(4, 2, size, FLOAT32, rotary=Rotary(frequencies, 1.1))
    qkv = layer.random(300)
    q, k, v = layer.parts(qkv)
    q, k = (reference.rotate(part, frequencies, 1.1) for part in (q, k))
    np.testing.assert_allclose(layer.run([qkv])[0], reference.attention(q, k, v, size**-0.5, None), rtol=0, atol=1e-5)


@every_way
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"), [(9, 3, 64, None), (2, 2, 22, 5), (5, 1, 40, 100), (9, 3, 64, 270)]
)
def test_bits_do_not_depend_on_cuts_neighbours_pages_or_threads(heads, kv_heads, size, window, format, rounding):
    layer = Layer(heads, kv_heads, size, format, rounding, window, rotary=Rotary((0.3,) * (size // 2)))
    sequences = [layer.random(tokens) * 2 for tokens in (560, 257, 33)]
    alone = [layer.run([qkv])[0] for qkv in sequences]
    for seed in (1, 2):
        for together, expected in zip(layer.run(sequences, 90, seed), alone, strict=True):
            assert np.array_equal(together, expected)


def forked(layer, rng):
    """Return sequences of which most start with a part of an earlier one, and tables that share those parts' pages."""
    sequences = []
    tables = []
    free = iter(rng.permutation(250).tolist())
    for parent, pages, tokens in [(0, 0, 1400), (0, 33, 1090), (0, 32, 1030), (0, 9, 1300), (3, 37, 1290), (0, 0, 600)]:
        qkv = layer.random(tokens) * 2
        table = tables[parent][:pages] if pages else []
        if pages:
            qkv[: pages * PAGE] = sequences[parent][: pages * PAGE]
        sequences.append(qkv)
        tables.append(table + [next(free) for _ in range(pages * PAGE, tokens, PAGE)])
    return sequences, tables


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "options", "format", "rounding"),
    [
        (2, 2, 8, {}, INT16, True),
        (3, 1, 40, {"sinks": np.array([-300, 2, 300], np.float32), "cap": 5.0}, INT16, True),
        (4, 2, 8, {"buckets": BUCKETS}, INT16, True),
        (2, 1, 6, {"window": 1100}, INT8, True),
        (3, 1, 6, {"window": 1100}, FLOAT32, False),
    ],
)
def test_bits_do_not_depend_on_shared_prefixes_or_splitting(
    heads, kv_heads, size, options, format, rounding, monkeypatch
):
    rng = np.random.default_rng(size)
    make = partial(Layer, heads, kv_heads, size, format, rounding, rotary=Rotary((0.3,) * (size // 2)), **options)
    single = make(threads=1)
    sequences, tables = forked(single, rng)
    single.rig.kv.pages[:250].view(np.float32)[:] = np.nan

    def run(layer, spans):
        chunks = [Chunk([0] * stop, start, stop, [[0] * 50, tables[i]]) for i, start, stop in spans]
        counts = layer.rig.fill(chunks)
        rows = np.vstack([sequences[i][start:stop] for i, start, stop in spans])
        return layer.rig.run({layer.qkv: rows}, layer.out, *counts), counts[RowCount.PARTIAL_ATTENTION_JOBS]

    alone = []
    for i, qkv in enumerate(sequences):
        starts = range(0, len(qkv), 640)
        results, partial_jobs = zip(*(run(single, [(i, s, min(s + 640, len(qkv)))]) for s in starts), strict=True)
        assert not any(partial_jobs)
        alone.append(np.vstack(results))
    assert np.isfinite(alone[0]).all()

    # One thread only shares. With little room for partial results, pieces grow and some prefixes are not shared.
    for threads, room in [(1, 64), (3, 2), (64, 64)]:
        monkeypatch.setattr(attention_plan, "PARTIALS_PER_THREAD", room)
        layer = make(threads=threads)
        layer.rig.kv.pages[:250] = single.rig.kv.pages[:250]
        divided = 0
        for _ in range(12):
            spans = []
            for i in rng.permutation(len(sequences))[: rng.choice([1, 3, 6])]:
                start = rng.choice([1023, rng.integers(500, 1400), 1400]).clip(max=len(sequences[i]) - 1)
                spans.append((i, int(start), int(min(start + rng.choice([1, 1, 3, 30]), len(sequences[i])))))
            found, partial_jobs = run(layer, spans)
            assert np.array_equal(found, np.vstack([alone[i][start:stop] for i, start, stop in spans]))
            divided += partial_jobs > 0
        assert divided


@every_way
@pytest.mark.parametrize("extreme", [0, 1e-42, 1e38, np.inf, np.nan])
def test_an_extreme_key_or_value_does_not_reach_earlier_tokens(extreme, format, rounding):
    layer = Layer(1, 1, 16, format, rounding=rounding)
    qkv = layer.random(10)
    before = layer.run([qkv])[0]
    qkv[9, 16:] = extreme
    after = layer.run([qkv])[0]
    assert np.array_equal(after[:9], before[:9])
    assert extreme != 0 or np.isfinite(after).all()
