import numpy as np
import pytest

from forebay.models.layers import Activation, Clamp, Linear, Norm
from tests.kernels import reference
from tests.kernels.rig import Rig


@pytest.mark.parametrize(("width", "runs"), [(1, 1), (7, 5), (64, 1), (577, 1), (48, 3)])
@pytest.mark.parametrize(("centred", "base", "adds"), [(False, 0, False), (True, 0, False), (False, 1, True)])
def test_norms_match_the_reference(width, runs, centred, base, adds):
    rng = np.random.default_rng(width)
    rig = Rig()
    x = rng.normal(3, 2, (21, runs, width)).astype(np.float32)
    x[0] = 0
    gain, bias = rng.normal(size=(2, width)).astype(np.float32)
    value = rig.ops.value(runs * width)
    layer = Norm(rig.arrays.add(gain), 1e-5, rig.arrays.add(bias) if centred else None, base)
    out = rig.ops.norm(value, layer, value if adds else None)
    got = rig.run({value: x.reshape(21, -1)}, out, 21)
    expected = (reference.norm(x, gain + base, 1e-5, bias if centred else None) + adds * x).reshape(21, -1)
    np.testing.assert_allclose(got, expected, rtol=0, atol=4e-6)  # A few float32 roundings of values below 16.


@pytest.mark.parametrize(("width", "runs"), [(7, 1), (1100, 1), (48, 3)])
@pytest.mark.parametrize(("centred", "base"), [(True, 0), (False, 1)])
def test_a_norm_has_the_same_bits_inside_a_product(width, runs, centred, base):
    rng = np.random.default_rng(width)
    rig = Rig()
    gain, bias = map(rig.arrays.add, rng.normal(size=(2, width)).astype(np.float32))
    norm = Norm(gain, 1e-5, bias if centred else None, base)
    layer = Linear((rig.arrays.add(rng.normal(size=(70, runs * width)).astype(np.float32)),))
    value = rig.ops.value(runs * width)
    fused = rig.ops.linear(value, layer, norm=norm)
    assert len(rig.ops.program.instructions) == (1 if runs == 1 else 2)
    apart = rig.ops.linear(rig.ops.norm(value, norm), layer)
    found = rig.run({value: rng.normal(3, 2, (50, runs * width))}, fused, 50)
    assert np.array_equal(found, apart.buffer[:50, :70])


def test_clamps_lay_their_results_side_by_side():
    rig = Rig()
    first, second = (np.random.default_rng(width).normal(size=(5, width)).astype(np.float32) for width in (19, 40))
    low, high, unbounded = (rig.arrays.add(np.array([bound], np.float32)) for bound in (-0.5, 0.25, np.inf))
    first[0, 0] = np.nan  # A fault must stay visible.
    values = rig.ops.value(19), rig.ops.value(40)
    out = rig.ops.clamp([(values[0], Clamp(low, high)), (values[1], Clamp(low, unbounded, Activation.RELU))])
    found = rig.run({values[0]: first, values[1]: second}, out, 5)
    np.testing.assert_array_equal(found, np.hstack([first.clip(-0.5, 0.25), second.clip(0)]))
