import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastphys as fp
from fastphys.gravity import Direct
from tests.references import direct_field, plummer_sphere, rms_error

BOUNDS = {np.float64: 2e-14, np.float32: 3e-6}
each_dtype = pytest.mark.parametrize("real", BOUNDS)


def on_x(*xs):
    return [[x, 0, 0] for x in xs]


@each_dtype
@pytest.mark.parametrize("kernel", ["plummer", "spline"])
@pytest.mark.parametrize("each_softened", [False, True])
@given(
    count=st.integers(2, 70) | st.integers(70, 900),
    softening=st.sampled_from([0.01, 0.4]),
    tracers=st.sampled_from([0, 0.5]),
    threads=st.integers(1, 7),
    probes=st.sampled_from([None, 1, 37]),
)
def test_field_equals_a_long_double_sum(
    real, kernel, each_softened, count, softening, tracers, threads, probes
):
    rng = np.random.default_rng(count)
    x, masses = plummer_sphere(count, rng).astype(real), rng.uniform(0.1, 1, count)
    masses[2:][rng.random(count - 2) < tracers] = 0
    softening = softening * rng.integers(0, 3, count) if each_softened else softening
    at = probes and rng.normal(size=(probes, 3)).astype(real)
    with fp.threads(threads):
        field = Direct(softening=softening, kernel=kernel, G=2.5).field(x, masses, at=at)
    for values, truth in zip(field, direct_field(x, masses, softening, kernel, 2.5, at)):
        assert values.dtype == real
        assert values.shape == truth.shape
        assert rms_error(values, truth) < BOUNDS[real]


@each_dtype
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_large_sums_keep_their_accuracy(real, threads, rng):
    x, masses = rng.random((30_011, 3)).astype(real), rng.random(30_011)
    sample = rng.choice(len(x), 60)
    truth = direct_field(x, masses, only=sample)
    with fp.threads(threads):
        acceleration, potential = Direct().acceleration(x, masses), Direct().potential(x, masses)
    assert rms_error(acceleration[sample], truth[0]) < BOUNDS[real]
    assert rms_error(potential[sample], truth[1]) < BOUNDS[real]
    forces = masses[:, None] * acceleration
    assert np.abs(forces.sum(0)).max() < BOUNDS[real] * np.abs(forces).sum() / 100


@each_dtype
@pytest.mark.parametrize("softening", [0, 0.05])
@pytest.mark.parametrize("on_sources", [0, 0.02, 1])
def test_many_probes_on_and_off_the_sources(real, softening, on_sources, rng):
    x, masses = rng.random((900, 3)).astype(real), rng.random(900)
    at = np.where(rng.random((900, 1)) < on_sources, x, rng.random(x.shape, real))[:859]
    field = Direct(softening=softening, kernel="spline").field(x, masses, at=at)
    for values, truth in zip(field, direct_field(x, masses, softening, "spline", at=at)):
        assert rms_error(values, truth) < BOUNDS[real]


def test_hand_worked_cases():
    assert_allclose(Direct().potential(on_x(0, 1, 10), [1, 1, 1]), [-1.1, -10 / 9, -19 / 90])
    assert_allclose(Direct().acceleration(on_x(0, 0, 1), 1), on_x(1, 1, -2))
    assert [part.tolist() for part in Direct(softening=1).field(on_x(5), 1)] == [on_x(0), [0]]
    acceleration, potential = Direct(softening=4).field(on_x(0), 1, at=on_x(3, 0))
    assert_allclose(acceleration, on_x(-0.024, 0))
    assert_allclose(potential, [-0.2, -0.25])
    spline = Direct(softening=0.5, kernel="spline")
    assert_allclose(spline.field(on_x(0), 1, at=on_x(0, 1.41))[1], [-2, -1 / 1.41], rtol=1e-15)
    mixed = Direct(softening=[0, 0, 0.1]).field(on_x(0, 0.5, 9), [1, 1, 0])[0]
    assert mixed[:2].tolist() == on_x(4, -4)


@each_dtype
@pytest.mark.parametrize("softening", [0, 1e-6])
def test_coincident_particles_in_a_cluster(real, softening, rng):
    x = plummer_sphere(600, rng).astype(real)
    x[rng.choice(600, 150)] = x[0]
    for values, truth in zip(
        Direct(softening=softening).field(x, 1), direct_field(x, 1, softening)
    ):
        assert rms_error(values, truth) < BOUNDS[real]


@each_dtype
@pytest.mark.parametrize(
    ("length", "mass", "G"), [(3e16, 2e30, 6.674e-11), (3e21, 2e45, 6.674e-8), (1e-15, 1e-27, 1.0)]
)
def test_any_units(real, length, mass, G, rng):
    x = (length * plummer_sphere(200, rng)).astype(real)
    for values, truth in zip(Direct(G=G).field(x, mass), direct_field(x, mass, G=G)):
        assert rms_error(values, truth) < BOUNDS[real]


@each_dtype
@pytest.mark.parametrize("extreme", ["escaper", "far escaper", "dominant mass", "tiny softening"])
def test_extreme_ranges(real, extreme, rng):
    x, masses, softening = plummer_sphere(100, rng).astype(real), np.ones(100), 0
    if extreme == "dominant mass":
        masses[0], masses[1:] = 1e20, 1e-25
    elif extreme == "tiny softening":
        x[1], softening = x[0], 1e-28
    else:
        x[0], masses[0] = (1e15, 1) if extreme == "escaper" else (1e30, 1)
    field, truth = Direct(softening=softening).field(x, masses), direct_field(x, masses, softening)
    first = extreme == "far escaper"  # whose own acceleration is below float32's range
    assert rms_error(field[0][first:], truth[0][first:]) < BOUNDS[real]
    assert rms_error(field[1], truth[1]) < BOUNDS[real]


def test_overflow_is_an_error():
    with pytest.raises(ValueError, match="overflows float32"):
        Direct().acceleration(np.float32(on_x(0, 1)), 1e45)


def test_tracers_cost_nothing_as_sources(rng):
    x, masses = rng.normal(size=(1_000_005, 3)), np.zeros(1_000_005)  # 1e12 pairs would not end
    masses[::250_000] = 1
    truth = direct_field(x[::250_000], 1, at=x[1:50])[0]
    assert rms_error(Direct().acceleration(x, masses)[1:50], truth) < 2e-14


def test_empty_input():
    acceleration, potential = Direct().field(np.empty((0, 3)), 1, at=on_x(1))
    assert_array_equal(acceleration, on_x(0))
    assert_array_equal(potential, [0])
    assert Direct().acceleration([], []).shape == (0, 3)
    assert Direct().potential(on_x(1), 1, at=np.empty((0, 3))).shape == (0,)


def test_softening_is_copied_and_must_match():
    softening = np.ones(2)
    solver = Direct(softening=softening)
    softening[:] = 9
    assert solver.softening.tolist() == [1, 1]
    assert not solver.softening.flags.writeable
    with pytest.raises(ValueError, match=r"softening has shape \(2,\); expected \(3,\)"):
        solver.acceleration(on_x(0, 1, 2), 1)
