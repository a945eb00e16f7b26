"""Each Triton kernel against the plain one. The kernels that sample tokens are in test_sampling.py."""

from itertools import accumulate, product

import numpy as np
import pytest
import torch

from benchmarks.gpu.shapes import SHAPES, random_model
from forebay.backends.loading import BackendConfig
from forebay.backends.protocol import Chunk
from forebay.backends.step_batch import StepBatch
from forebay.backends.torch.batch import StepPacker, TorchBatch
from forebay.backends.torch.operands import AttentionOperands, LoraOperands, NormWeights
from forebay.backends.torch.sizes import PAGE, Sizes
from forebay.config.options import Placement
from forebay.models.layers import Activation, Attention
from tests.backends.comparing import compare, dtype_fixture, nans, run  # noqa: F401
from tests.kernels import reference
from tests.kernels.rig import page_layout, random_lora
from tests.support.devices import ON_GPU

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("even_sums")]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 211, 60), (70, 64, 200)])
@pytest.mark.parametrize("biased", [False, True])
def test_product(dtype, rows, outputs, inputs, biased):
    x = torch.randn(rows, inputs).to(dtype)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if biased else None
    for out in (nans(rows, outputs, dtype=dtype), nans(rows, outputs)):
        compare("linear", out, x, weight, bias, True)
    alone = run("linear", nans(1, outputs), x[-1:], weight, bias, True)[0]
    assert torch.equal(alone, run("linear", nans(rows, outputs), x, weight, bias, True)[0][-1:])


@pytest.mark.parametrize(
    ("inputs", "outputs", "max_rank"), [(60, [45, 3, 130], 17), (200, [4200, 9], 17), (9, [33, 1], 100)]
)
def test_adapters(dtype, inputs, outputs, max_rank):
    rng = np.random.default_rng(0)
    shapes = [(count, inputs) for count in [5, *outputs]]
    first, second = (
        random_lora(rng, shapes, ranks[: len(shapes)])[0] for ranks in ([2, max_rank, 1, 4], [0, 0, 16, 0])
    )
    columns = torch.tensor([(0, 5), *zip(accumulate([0, *outputs]), outputs, strict=False)])
    runs = torch.tensor([[0, 16, 0], [18, 3, len(first)], [0, 0, 0]])
    layer = LoraOperands(
        torch.tensor(list(first + second), dtype=torch.uint8), runs, columns, 1, len(outputs), max_rank
    )
    out = torch.randn(22, sum(outputs)).to(dtype)
    x = torch.randn(22, inputs).to(dtype)
    x[16] = torch.nan
    together = run("adapt", out, x, layer)[0]
    alone = run("adapt", out[7:8], x[7:8], layer._replace(runs=torch.tensor([[0, 1, 0]])))[0]
    assert torch.equal(alone[0], together[7]) and torch.equal(together[16:18], out[16:18])
    compare("adapt", out, x, layer, ulps=8 if ON_GPU else 1)  # TF32 cuts the product with A to 11 bits.


@pytest.mark.parametrize("width", [1, 57, 4096, 5120])
@pytest.mark.parametrize(("adds", "centres"), [(False, False), (True, False), (True, True)])
def test_norm(dtype, width, adds, centres):
    layer = NormWeights(torch.randn(width), torch.randn(width) if centres else None, 1e-5)
    total, added = (nans(3, width), torch.randn(3, width).to(dtype)) if adds else (None, None)
    compare("norm", nans(3, width, dtype=dtype), total, 100 * torch.randn(3, width) + 30, added, layer)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("halves", [1, 2])
def test_activation(dtype, activation, halves):
    x = 3 * torch.randn(3, 1100 * halves)
    x[0, :2] = torch.tensor([-300, 300])
    compare("activate", nans(3, 1100, dtype=dtype), x.to(dtype), activation, 0.25)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "turned", "normed"),
    [(6, 2, 10, 10, True), (3, 3, 19, 0, False), (32, 8, 128, 128, False), (1, 1, 2, 2, True), (4, 2, 11, 6, True)],
)
def test_rotary_and_kv_write(dtype, heads, kv_heads, size, turned, normed):
    qkv = torch.randn(5, (heads + 2 * kv_heads) * size).to(dtype)
    slots = torch.tensor([191, 0, 63, 64, 130])
    norms = [NormWeights(torch.randn(size), None, 1e-6) for _ in range(2)] if normed else []
    kv = nans(3, 2, kv_heads, PAGE, size, dtype=dtype)
    cos_sin = torch.randn(5, turned) if turned else None
    layer = Attention(layer=0, heads=heads, kv_heads=kv_heads, head_size=size, scale=1)
    compare(
        "write_kv", nans(5, heads * size, dtype=dtype), kv, qkv, slots, AttentionOperands(layer, 1, cos_sin, *norms)
    )


class Contexts:
    """Sequences of some lengths, in scattered pages. Every slot that none has written holds NaN."""

    def __init__(self, dtype, heads, kv_heads, size, lengths, **options):
        self.layer = Attention(layer=1, heads=heads, kv_heads=kv_heads, head_size=size, scale=size**-0.5, **options)
        self.layout = page_layout(heads, kv_heads, size, PAGE, self.layer.window, self.layer.causal)
        ends = list(accumulate(-(-length // PAGE) for length in lengths))
        self.pages = torch.randperm(ends[-1] + 2).tensor_split(ends)
        self.kv = nans(ends[-1] + 2, 2, kv_heads, PAGE, size, dtype=dtype)
        self.queries = [torch.randn(length, heads * size).to(dtype) for length in lengths]
        self.stored = [torch.randn(length, 2, kv_heads, size).to(dtype) for length in lengths]
        for pages, stored in zip(self.pages, self.stored, strict=False):
            at = torch.arange(len(stored))
            self.kv[pages[at // PAGE], :, :, at % PAGE] = stored

    def arguments(self, spans, invariant=False, images=()):
        """Each span is a sequence, and the start and end of its chunk. Pages before a chunk's window get NaN."""
        kv = self.kv.clone()
        unwritten = self.pages[-1][:1].tolist() * 20
        chunks = []
        for index, start, end in spans:
            kv[self.pages[index][: max(0, start + 1 - (self.layer.window or end)) // PAGE]] = torch.nan
            own = [image for image in images if start <= image[0] < end]
            chunks.append(Chunk([0] * end, start, end, [unwritten, self.pages[index].tolist()], bidirectional=own))
        step = StepBatch(chunks, self.layout)
        sizes = Sizes(random_model(SHAPES["tiny"]), BackendConfig(Placement(batch_invariant=invariant), 1, 8, 0), 512)
        sizes.layout = self.layout
        shape, flat = StepPacker(step, sizes, []).pack(0, step.rows, 0)
        batch = TorchBatch.within(torch.from_numpy(flat), shape)
        queries = nans(shape.tokens, self.queries[0].shape[1], dtype=kv.dtype)
        out = queries.clone()
        queries[: step.rows] = torch.cat([self.queries[index][start:end] for index, start, end in spans])
        operands = AttentionOperands(self.layer, self.layout.queries_per_kv_head)
        return out, queries, kv, batch, torch.from_numpy(step.page_tables), batch.table_origins[1], operands

    def expected(self, sequence):
        """Return the attention of a whole sequence, by NumPy."""
        layer = self.layer
        keys, values = self.stored[sequence].double().numpy().swapaxes(0, 1)
        queries = self.queries[sequence].double().numpy().reshape(len(keys), layer.heads, layer.head_size)
        return reference.attention(queries, keys, values, layer.scale, layer.window, layer.cap, layer.causal)


STEPS = {
    "decodes": [(0, 1), (63, 64), (64, 65), (199, 200)],
    "draft tokens": [(62, 66), (5, 6), (127, 129)],
    "mixed": [(0, 70), (130, 131), (100, 123), (0, 1)],
    "long decodes": [(1099, 1100), (3, 4), (512, 513)],
    "a long chunk": [(600, 625), (300, 301)],
}

HEADS = {
    "narrow": (6, 2, 10, None, None),
    "capped window": (4, 1, 128, 300, 2.0),
    "short window": (2, 2, 64, 7, None),
    "wide": (18, 1, 256, None, None),
}
"""Each entry is the heads, KV heads, head size, window and cap."""
INTERPRETED = [
    ("decodes", "wide"),
    ("draft tokens", "short window"),
    ("mixed", "narrow"),
    ("long decodes", "narrow"),
    ("long decodes", "capped window"),
    ("a long chunk", "short window"),
]
"""The interpreter is slow, so it takes every step and every kind of head, but not every pair."""


@pytest.mark.parametrize(("step", "kind"), list(product(STEPS, HEADS)) if ON_GPU else INTERPRETED)
def test_attention(dtype, step, kind):
    heads, kv_heads, size, window, cap = HEADS[kind]
    contexts = Contexts(dtype, heads, kv_heads, size, [end for _, end in STEPS[step]], window=window, cap=cap)
    arguments = contexts.arguments([(i, *span) for i, span in enumerate(STEPS[step])])
    assert bool(arguments[3].merges.any()) == ("long" in step)
    compare("attend", *arguments, ulps=2)  # The weights are rounded too, for the matrix units.
    assert arguments[0][: sum(end - start for start, end in STEPS[step])].isfinite().all()

    start, end = STEPS[step][0]
    if end * heads < 5000:  # The plain kernel reads the same batch, so it has a reference of its own.
        found = arguments[0][: end - start].double()
        error = torch.finfo(dtype).eps
        np.testing.assert_allclose(found, contexts.expected(0)[start:], rtol=error, atol=error)


def test_an_encoders_attention(dtype):
    contexts = Contexts(dtype, 2, 2, 10, [70, 3], causal=False)
    arguments = contexts.arguments([(0, 0, 70), (1, 0, 3)])
    compare("attend", *arguments, ulps=2)
    error = torch.finfo(dtype).eps
    np.testing.assert_allclose(arguments[0][:70].double(), contexts.expected(0), rtol=error, atol=error)


@pytest.mark.parametrize("window", [None, 70])
def test_invariant_attention_gives_a_token_the_same_bits_in_any_step(dtype, window):
    contexts = Contexts(dtype, 3, 1, 16, [330, 90], window=window)

    def attended(*spans):
        return run("attend", *contexts.arguments(spans, invariant=True))[0]

    whole = attended((0, 240, 330))
    assert torch.equal(attended((1, 0, 90), (0, 250, 263))[90:103], whole[10:23])
    for position in (255, 256, 329):
        assert torch.equal(attended((0, position, position + 1))[0], whole[position - 240])
