import ml_dtypes
import numpy as np
import pytest

from forebay.backends.protocol import Chunk
from forebay.models.ops import Activation, Linear
from tests.kernels import reference
from tests.kernels.rig import Rig

WIDTHS = [ml_dtypes.bfloat16, np.float16, np.float32]


def product(dtype, inputs, outputs, activation=Activation.NONE, gated=False, transposed=False):
    """Returns a function of x and a residual, and its reference."""
    rng, rig = np.random.default_rng(inputs), Rig()
    weights = [(rng.normal(size=(n, inputs)) / inputs**0.5).astype(dtype) for n in outputs]
    biases = [rng.normal(size=n).astype(np.float32) for n in outputs]
    tensors = tuple(rig.arrays.add(weight, transposed) for weight in weights)
    layer = Linear(tensors, tuple(map(rig.arrays.add, biases)), activation, gated)
    left, residual = rig.ops.value(inputs), rig.ops.value(layer.outputs)
    out = rig.ops.linear(left, layer, residual)
    return (
        lambda x, r, threads=2: rig.run({left: x, residual: r}, out, len(x), threads=threads),
        lambda x, r: reference.linear(x, weights, biases, activation, gated) + r,
    )


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, [1]), (13, 64, [64]), (29, 77, [45, 3, 19]), (230, 1025, [33]), (5, 2500, [70])],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_products_match_the_reference(dtype, rows, inputs, outputs, transposed):
    run, expected = product(dtype, inputs, outputs, transposed=transposed)
    x, residual = normal(rows, inputs), normal(rows, sum(outputs))
    # Weights widen exactly, so the error is that of `inputs` float32 roundings of sums below 8, adding up at random.
    np.testing.assert_allclose(run(x, residual), expected(x, residual), rtol=0, atol=8 * 2**-23 * (1 + inputs**0.5))


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("spread", [1, 300])
def test_activations_match_the_reference_however_large_their_input(activation, gated, spread):
    run, expected = product(ml_dtypes.bfloat16, 1, [50, 50] if gated else [50], activation, gated)
    x, residual = normal(40, 1) * spread, np.zeros((40, 50))
    np.testing.assert_allclose(run(x, residual), expected(x, residual), rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_row_has_the_same_bits_in_a_tile_of_any_height_on_any_number_of_threads(dtype):
    run, _ = product(dtype, 1100, [70, 70], Activation.SILU, gated=True)
    x, residual = normal(200, 1100), normal(200, 70)
    whole = run(x, residual)
    for rows in range(1, 27):
        assert np.array_equal(run(x[-rows:], residual[-rows:], threads=1 + rows % 5), whole[-rows:])


@pytest.mark.parametrize("dtype", WIDTHS)
def test_embeddings_come_out_of_packed_weights_exactly(dtype):
    rig, words, places = Rig(), normal(101, 37).astype(dtype), normal(130, 37).astype(dtype)
    out = rig.ops.embed_tokens(Linear((rig.arrays.add(words),)))
    out = rig.ops.embed_positions(Linear((rig.arrays.add(places),)), out)
    tokens = np.random.default_rng(0).permutation(101).tolist()
    got = rig.run({}, out, *rig.batch.fill([Chunk([0] * 20 + tokens, 20, 121, range(4))]))
    assert np.array_equal(got, words[tokens].astype(np.float32) + places[20:121].astype(np.float32))
