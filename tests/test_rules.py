"""The rules that hold for every function, checked over one table of operations."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastphys as fp
from fastphys.gravity import Direct, ParticleMesh
from fastphys.mesh import deposit, interpolate, particle_power_spectrum, power_spectrum

_rng = np.random.default_rng(1)
POINTS, FIELD = _rng.integers(0, 1000, (3000, 3)), _rng.integers(0, 99, (48, 48, 48))
MESH_SOLVER = ParticleMesh(48, box=1000)
TREE_PM = fp.gravity.TreePM(32, box=1000, softening=1)


def short_run(positions):
    particles = fp.Particles(positions, np.zeros((len(POINTS), 3)), 1.0)
    simulation = fp.Simulation(particles, gravity=MESH_SOLVER)
    simulation.run(10, steps=2)
    return simulation.particles.positions


def short_flow(density):
    gas = fp.hydro.Gas(density, 1, 50, box=1)
    gas.advance(0.002)
    return gas.density


#: Their NaN pixels are no error.
WITH_GAPS = {
    "layer": (lambda x: fp.nn.conv(x, FIELD[:16, :, :3, None].repeat(3, 3)), FIELD, "x"),
    "convolve": (lambda image: fp.imaging.convolve(image, FIELD[:9, :9, :9]), FIELD, "image"),
    "restore": (
        lambda image: fp.imaging.richardson_lucy(image, FIELD[:3, :3, :3], iterations=2),
        FIELD,
        "observed",
    ),
}
#: The call, its main array, and that argument's name.
OPERATIONS = {
    "direct": (lambda x: Direct().acceleration(x, 1), POINTS, "positions"),
    "tree": (lambda x: fp.gravity.Tree().acceleration(x, 1), POINTS, "positions"),
    "tree and mesh": (lambda x: TREE_PM.acceleration(x, 1), POINTS, "positions"),
    "mesh gravity": (lambda x: MESH_SOLVER.acceleration(x, 1), POINTS, "positions"),
    "deposit": (lambda x: deposit(x, shape=48, box=1000), POINTS, "positions"),
    "interpolate": (lambda x: interpolate(np.float32(FIELD), x, box=999), POINTS, "positions"),
    "spectrum": (lambda field: power_spectrum(field, box=1).power, FIELD, "field"),
    "catalogue": (
        lambda x: particle_power_spectrum(x, shape=24, box=1000).power,
        POINTS,
        "positions",
    ),
    "gas": (short_flow, FIELD + 1, "density"),
    "run": (short_run, POINTS, "positions"),
} | WITH_GAPS
each_operation = pytest.mark.parametrize(
    ("call", "sample", "name"), OPERATIONS.values(), ids=OPERATIONS
)


class WithUnits(np.ndarray):
    unit = "kpc"


def unaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    shifted[...] = array
    return shifted


@each_operation
@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_every_form_of_array_gives_the_same_bits(call, sample, name, real, tmp_path):
    plain = sample.astype(real)
    expected = call(plain)
    np.save(tmp_path / "array.npy", plain)
    forms = [
        np.asfortranarray(plain),
        plain.repeat(2, axis=1)[:, ::2],
        plain.astype(plain.dtype.newbyteorder()),
        np.load(tmp_path / "array.npy", mmap_mode="r"),
        np.ma.masked_array(plain),
        unaligned(plain),
        *([plain.astype(np.float16)] if real is np.float32 else [sample, sample.tolist()]),
    ]
    assert expected.dtype == real
    assert_array_equal(plain, sample)
    for form in forms:
        result = call(form)
        assert_array_equal(result, expected, strict=True)
        assert not np.shares_memory(result, expected)


@pytest.mark.parametrize("operation", sorted(OPERATIONS.keys() - WITH_GAPS.keys()))
def test_bad_arrays_are_refused_by_name(operation):
    call, sample, name = OPERATIONS[operation]

    def spoilt(value):
        array = sample.astype(float)
        array[(5, 1, 0)[: array.ndim]] = value
        return array

    for bad, error, cause in [
        (spoilt(np.nan), ValueError, r"\[5, 1.* is nan"),
        (spoilt(-np.inf), ValueError, "is -inf"),
        (sample * 1j, TypeError, "complex"),
        (sample.view(WithUnits), TypeError, "units"),
        (list(sample.view(WithUnits)), TypeError, "units"),
        (np.ma.masked_equal(sample, sample.max()), ValueError, "masked"),
        (scipy.sparse.eye_array(3), TypeError, "expected real numbers"),
        (None, TypeError, "expected real numbers"),
        ([[1, 2, 3], [1]], ValueError, "regular"),
        (np.ones((2, 3, 3, 3)), ValueError, r"\(2, 3, 3, 3\)"),
    ]:
        with pytest.raises(error, match=f"{name}.*{cause}"):
            call(bad)


X = np.ones((2, 3))
BAD_CALLS = {
    r"masses\[1\] is -1": lambda: Direct().acceleration(X, [1, -1]),
    "masses is nan": lambda: MESH_SOLVER.potential(X, np.nan),
    r"masses has shape \(3,\)": lambda: MESH_SOLVER.field(X, [1, 1, 1]),
    r"at\[0, 2\] is inf": lambda: Direct().acceleration(X, 1, at=[[0, 0, np.inf]]),
    r"at has shape \(3,\)": lambda: Direct().acceleration(X, 1, at=[0, 0, 1]),
    "softening is -1": lambda: Direct(softening=-1),
    "kernel is 'cubic'": lambda: Direct(kernel="cubic"),
    "G is nan": lambda: Direct(G=np.nan),
    "shape is 0": lambda: ParticleMesh(0, box=1),
    "shape is 8.5": lambda: ParticleMesh(8.5, box=1),
    "expected one size or three": lambda: ParticleMesh((8, 8), box=1),
    "box is -1": lambda: ParticleMesh(8, box=-1),
    "periodic is 'no'": lambda: ParticleMesh(8, box=1, periodic="no"),
    "scheme is 'sph'": lambda: deposit(X, shape=4, box=1, scheme="sph"),
    r"box has shape \(2,\)": lambda: deposit(X, shape=4, box=(1, 1)),
    "box is 1e-320": lambda: deposit(X, shape=4, box=1e-320),
    "offset is inf": lambda: deposit(X, shape=4, box=1, offset=np.inf),
    r"weights\[1\] is nan": lambda: deposit(X, [1, np.nan], shape=4, box=1),
    r"out has shape \(2, 3\)": lambda: deposit(X, shape=4, box=1, out=X),
    "out is int": lambda: deposit(X, shape=4, box=1, out=np.zeros((4, 4, 4), int)),
    r"field\[0, 0\] is nan": lambda: interpolate(X * np.nan, [[0, 0]], box=1),
    "rising edges": lambda: power_spectrum(FIELD, box=1, bins=[2, 1]),
    r"other has shape \(2, 3\)": lambda: power_spectrum(FIELD, X, box=1),
    r"velocities has shape \(1, 3\)": lambda: fp.Particles(X, X[:1], 1),
    "ids has dtype float64": lambda: fp.Particles(X, X, 1, [0.5, 1]),
    "no field is called 'mass'": lambda: fp.Particles(X, X, 1).replace(mass=1),
    "gravity=": lambda: fp.Simulation(fp.Particles(X, X, 1), Direct()),
    "gravity is the class Direct": lambda: fp.Simulation(fp.Particles(X, 0, 1), gravity=Direct),
    r"velocities has shape \(\)": lambda: fp.Particles(X, 1, 1),
    "shape is a cube": lambda: deposit(X[:, :2], shape=4, box=1),
    "`apply` takes an image": lambda: fp.imaging.PSF(X, X.shape) @ X,
    "particles is None": lambda: fp.Simulation(),
    "integrator is 'euler'": lambda: fp.Simulation(fp.Particles(X, X, 1), integrator="euler"),
    "at most one": lambda: fp.Simulation(fp.Particles(X, X, 1)).run(1, dt=1, steps=1),
    "dt is 0": lambda: fp.Simulation(fp.Particles(X, X, 1)).run(1, dt=0),
    "asks for .* steps": lambda: fp.Simulation(fp.Particles(X, X, 1)).run(1, dt=1e-300),
    "omega_b is 0.5": lambda: fp.cosmology.Cosmology(omega_b=0.5),
    "h is 70": lambda: fp.cosmology.Cosmology(h=70),
    "a is 0": lambda: fp.cosmology.Cosmology().growth([1, 0]),
    "dtype is 'int8'": lambda: fp.cosmology.simulation(fp.cosmology.Cosmology(), dtype="int8"),
    "n is 0": lambda: fp.threads(0).__enter__(),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message]()


@pytest.mark.parametrize(
    "call",
    [
        lambda: deposit(X, shape=30_000, box=1),
        lambda: ParticleMesh(30_000, box=1),
        lambda: short_flow(np.broadcast_to(1.0, (30_000,) * 3)),
        lambda: power_spectrum(np.broadcast_to(1.0, (30_000,) * 3), box=1),
        lambda: Direct().acceleration(np.broadcast_to(1.0, (10**13, 3)), 1),
        lambda: fp.cosmology.simulation(fp.cosmology.Cosmology(), n=30_000),
    ],
)
def test_too_large_a_request_says_what_it_needs(call):
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GiB"):
        call()


@each_operation
def test_other_thread_counts_differ_by_rounding(call, sample, name):
    expected = call(sample)
    for count in 1, 3, 16:
        with fp.threads(count):
            assert_allclose(call(sample), expected, atol=1e-12 * np.abs(expected).max())


def run_operation(name):
    call, sample, _ = OPERATIONS[name]
    return call(sample)


def test_calls_from_several_threads_give_the_same_bits():
    expected = {name: run_operation(name) for name in OPERATIONS}
    with ThreadPoolExecutor(4) as pool:
        names = sorted([*OPERATIONS] * 8)
        for name, result in zip(names, pool.map(run_operation, names)):
            assert_array_equal(result, expected[name])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_gives_the_same_bits():
    expected = {name: run_operation(name) for name in OPERATIONS}

    def compare():
        for name in OPERATIONS:
            assert_array_equal(run_operation(name), expected[name])

    child = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_a_new_process_gives_the_same_bits(python, tmp_path, layer):
    script = """
        from tests.test_rules import OPERATIONS, run_operation
        np.savez("results.npz", **{name: run_operation(name) for name in OPERATIONS})
    """
    python(script, NUMBA_THREADING_LAYER=layer)
    for name, result in np.load(tmp_path / "results.npz").items():
        assert_array_equal(result, run_operation(name))


def test_a_name_in_the_wrong_place_is_pointed_to():
    assert {"imaging", "nn", "plot"} <= set(dir(fp))
    with pytest.raises(AttributeError, match=r"it is fastphys\.hydro\.Gas"):
        fp.Gas  # noqa: B018


def test_particles_at_rest():
    assert_array_equal(fp.Particles(np.float32(X), 0, 1).velocities, np.float32(0 * X), strict=True)
