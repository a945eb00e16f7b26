"""The Triton kernels against the plain ones, for the options of attention that only some families use."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from forebay.backends.torch.operands import AttentionOperands, NormWeights
from forebay.backends.torch.sizes import PAGE
from forebay.models.layers import Attention, HeadShape, KvSource
from tests.backends.comparing import compare, dtype_fixture, nans  # noqa: F401
from tests.backends.test_triton import Contexts

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("even_sums")]


@pytest.mark.parametrize("source", KvSource)
def test_gated_and_scaled_queries_with_each_source_of_kv(dtype, source):
    layer = Attention(
        layer=0, heads=6, kv_heads=2, head_size=10, scale=1, gated=True, value_norm_eps=0.1, kv_source=source
    )
    norms = [NormWeights(torch.randn(10), None, eps) for eps in (1e-6, 0.5)]
    operands = AttentionOperands(layer, 3, torch.randn(3, 6), *norms, query_factors=torch.randn(3))
    qkv = torch.randn(3, layer.first_value + (20 if layer.writes_kv else 0)).to(dtype)
    kv = nans(2, 2, 2, PAGE, 10, dtype=dtype)
    compare("write_kv", nans(3, 60, dtype=dtype), kv, qkv, torch.tensor([70, 0, 63]), operands)
    assert kv.isnan().all() != layer.writes_kv


def test_a_towers_keys_and_values_are_written_without_queries(dtype):
    layer = Attention(layer=0, heads=0, kv_heads=3, head_size=72, scale=1, value_norm_eps=0.1)
    operands = AttentionOperands(layer, 1, torch.randn(3, 72), key_norm=NormWeights(torch.randn(72), None, 1e-6))
    rows = torch.randn(3, 2 * 3 * 72).to(dtype)
    kv = nans(2, 2, 3, PAGE, 72, dtype=dtype)
    compare("write_kv", rows[:, :0], kv, rows, torch.tensor([70, 0, 63]), operands)
    assert kv.isfinite().sum() == rows.numel()


@pytest.mark.parametrize(("size", "spans"), [(10, [(0, 3), (520, 521)]), (512, [(250, 270)])])
def test_sinks_in_a_layer_whose_group_is_larger_than_a_tiles(dtype, size, spans):
    """The contexts are split. Heads of 512 also take each tile and each page in two blocks."""
    contexts = Contexts(dtype, 4, 1, size, [end for _, end in spans], window=70)
    contexts.layout = replace(contexts.layout, head_shapes={0: HeadShape(4, 2, 8), 1: HeadShape(4, 1, size)})
    *arguments, operands = contexts.arguments([(index, *span) for index, span in enumerate(spans)])
    assert operands.group == 2 and arguments[3].merges.any()
    compare("attend", *arguments, operands._replace(sinks=torch.tensor([-30.0, 2.0, 5.0, 7.0])), ulps=2)


@pytest.mark.parametrize(
    ("kind", "causal", "spans"),
    [("slopes", True, [(0, 3), (520, 521)]), ("biases", True, [(60, 70), (520, 521)]), ("biases", False, [(0, 70)])],
)
def test_position_biases(dtype, kind, causal, spans):
    contexts = Contexts(dtype, 4, 2, 10, [end for _, end in spans], causal=causal)
    *arguments, operands = contexts.arguments([(index, *span) for index, span in enumerate(spans)])
    bias = torch.tensor([0.5, 0.1, 0.02, 0.001]) if kind == "slopes" else 2 * torch.randn(4, 41)
    compare("attend", *arguments, operands._replace(**{kind: bias}), ulps=2)


@pytest.mark.parametrize(("window", "both_ways"), [(None, True), (30, True), (30, False)])
def test_an_images_tokens_see_one_another(dtype, window, both_ways):
    """The second image is longer than a tile and than the window, and crosses a page. The context is split."""
    start, end, images = 295, 375, [(297, 300), (300, 372)]
    contexts = Contexts(dtype, 1, 1, 10, [end], window=window, bidirectional_images=both_ways)
    arguments = contexts.arguments([(0, start, end)], images=images)
    assert arguments[3].merges.any()
    compare("attend", *arguments, ulps=2)

    behind = torch.arange(end)[:, None] - torch.arange(end)
    mask = behind >= 0
    for first, stop in images if both_ways else ():
        mask[first:stop, first:stop] = True
    keys, values = contexts.stored[0][:, :, 0].double().unbind(1)
    expected = scaled_dot_product_attention(
        contexts.queries[0].double(), keys, values, mask & (behind < (window or end))
    )
    error = torch.finfo(dtype).eps
    torch.testing.assert_close(arguments[0][: end - start].double(), expected[start:], rtol=error, atol=error)


def test_a_context_with_fewer_pages_than_its_tile_has_parts(dtype):
    """A decoder's short self-attention takes the parts that were planned for its long cross-attention."""
    out, queries, kv, batch, *others = Contexts(dtype, 2, 2, 10, [800]).arguments([(0, 799, 800)])
    assert batch.merges[0, 3] == 4
    compare("attend", out, queries, kv, batch._replace(last_visible=torch.tensor([2])), *others, ulps=2)
    assert out.isfinite().all()
