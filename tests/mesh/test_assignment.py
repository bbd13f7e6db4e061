import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastphys as fp
from fastphys.mesh import deposit, interpolate
from tests import references

each_scheme = pytest.mark.parametrize("scheme", references.ORDERS)


@each_scheme
@pytest.mark.parametrize("ndim", [1, 2, 3])
@given(data=st.data(), count=st.integers(0, 600), offset=st.sampled_from([0, 0.5, -41.3]))
def test_deposit_equals_b_splines_and_interpolate_is_its_adjoint(scheme, ndim, data, count, offset):
    rng = np.random.default_rng(count)
    shape = data.draw(st.tuples(*[st.integers(1, 13)] * ndim))
    options = {"box": rng.uniform(0.5, 3, ndim), "scheme": scheme, "offset": offset}
    x, weights, field = rng.uniform(-7, 7, (count, ndim)), rng.normal(size=count), rng.random(shape)
    mesh = deposit(x, weights, shape=shape, **options)
    assert_allclose(mesh, references.deposit(x, weights, shape, **options), atol=1e-11)
    assert_allclose(weights @ interpolate(field, x, **options), (mesh * field).sum(), atol=1e-11)


@pytest.mark.parametrize("scheme", ["cic", "tsc"])
@pytest.mark.parametrize("threads", [1, 2, 5, 40])
@pytest.mark.parametrize("arrangement", ["shuffled", "sorted", "clump", "few cells"])
def test_every_way_of_sharing_out_the_work(scheme, threads, arrangement, rng):
    shape = (9, 10, 11) if arrangement == "few cells" else (170, 160, 161)
    x = rng.normal(0, 0.02 if arrangement == "clump" else 1, (200_003, 3)).astype(np.float32)
    x = x[np.argsort(x[:, 0] % 1)] if arrangement == "sorted" else x
    weights = rng.random(len(x))
    truth = references.deposit(x, weights, shape, 1, scheme)
    with fp.threads(threads):
        mesh = deposit(x, weights, shape=shape, box=1, scheme=scheme)
        values = interpolate(mesh, x, box=1, scheme=scheme)
    assert mesh.dtype == values.dtype == np.float32
    assert mesh.min() >= 0
    assert_allclose(mesh, truth, rtol=1e-5, atol=1e-6)
    assert_allclose(weights @ values, (truth * mesh).sum(), rtol=1e-6)


@pytest.mark.parametrize("shape", [(3_000_000,), (1500, 1400)])
def test_large_grids_of_fewer_axes(shape, rng):
    x = rng.random((100_000, len(shape))).astype(np.float32)
    assert_allclose(deposit(x, shape=shape, box=1), references.deposit(x, 1, shape, 1), atol=1e-6)


@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("x", [1, -1, 3, -1e-8, 2.0**40, 2.0**100])
def test_positions_wrap_from_anywhere(real, x):
    origin = deposit(np.zeros((1, 3)), shape=6, box=2.5)
    assert_allclose(deposit(np.full((1, 3), 2.5 * x, real), shape=6, box=2.5), origin, atol=1e-6)


@pytest.mark.parametrize("size", [4, 200])
def test_a_float32_cell_does_not_stop_counting(size):
    assert deposit(np.zeros((20_000_000, 3), np.float32), shape=size, box=1)[0, 0, 0] == 2e7


def test_a_streamed_float32_cell_does_not_stop_counting():
    out = np.zeros((50, 50, 50), np.float32)
    out[0, 0, 0] = 2**24
    deposit(np.zeros((1000, 3), np.float32), shape=50, box=1, out=out)
    assert out[0, 0, 0] == 2**24 + 1000


@pytest.mark.parametrize("layout", ["plain", "fortran", "big-endian", "float32"])
def test_out_is_added_into(layout, rng):
    x, dtype = rng.random((900, 3)), {"big-endian": ">f8", "float32": "f4"}.get(layout, "f8")
    out = np.ones((9, 8, 7), dtype, order="F" if layout == "fortran" else "C")
    for part in np.split(x, 3):
        assert deposit(part, shape=out.shape, box=1, out=out) is out
    assert_allclose(out, 1 + references.deposit(x, 1, out.shape, 1), rtol=1e-6)


def test_components_and_contrast(rng):
    x, weights = rng.random((700, 2)), rng.random((700, 3))
    meshes = deposit(x, weights, shape=(6, 5), box=1, contrast=True)
    values = interpolate(meshes, x, box=1)
    for component, mesh in enumerate(meshes):
        truth = references.deposit(x, weights[:, component], (6, 5), 1)
        assert_allclose(mesh, truth / truth.mean() - 1, atol=1e-13)
        assert_array_equal(values[:, component], interpolate(mesh, x, box=1))
    with pytest.raises(ValueError, match="positive total"):
        deposit(x, 0, shape=(6, 5), box=1, contrast=True)
    with pytest.raises(ValueError, match="contrasts don't add"):
        deposit(x, weights, shape=(6, 5), box=1, contrast=True, out=meshes)


def test_float32_positions_with_weights_beyond_float32(rng):
    x = rng.random((500, 3)).astype(np.float32)
    expected = deposit(x, shape=5, box=1, contrast=True)
    assert_allclose(
        deposit(x * 2**88, 2e45, shape=5, box=2.0**88, contrast=True), expected, atol=1e-6
    )
    with pytest.raises(ValueError, match="overflow float32"):
        deposit(x, 2e45, shape=5, box=1)


def test_interpolation_is_exact_for_a_linear_field(rng):
    x = rng.uniform(3, 7, 50)
    for scheme in "cic", "tsc", "pcs":
        assert_allclose(
            interpolate(np.arange(0.25, 10, 0.5), x, box=10, scheme=scheme, offset=0.5), x
        )
