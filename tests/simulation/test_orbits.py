import numpy as np
import pytest
import rebound
from numpy.testing import assert_allclose, assert_array_equal

import fastphys as fp
from fastphys.gravity import Direct, ParticleMesh
from tests.references import plummer_sphere

each_integrator = pytest.mark.parametrize("integrator", ["leapfrog", "fourth"])


def binary(eccentricity):
    """Two bodies at apocentre, with a period of 2π."""
    reach, speed = 1 + eccentricity, np.sqrt((1 - eccentricity) / (1 + eccentricity))
    shares = np.array([[0.3], [-0.7]])
    return fp.Particles(shares * [reach, 0, 0], shares * [0, speed, 0], [0.7, 0.3])


class Sun:
    def __call__(self, x, time):
        return -x / np.linalg.norm(x, axis=1, keepdims=True) ** 3

    def potential(self, x, time):
        return -1 / np.linalg.norm(x, axis=1)


def energy_errors(simulation, times, **options):
    first, errors = simulation.energy(), []
    for time in times:
        simulation.run(time, **options)
        errors.append(simulation.energy() / first - 1)
    return np.array(errors)


@pytest.mark.parametrize(("integrator", "order"), [("leapfrog", 2), ("fourth", 4)])
def test_orbits_converge_to_ias15(integrator, order):
    truth = rebound.Simulation()
    truth.add(m=1)
    for a, e in (1, 0.1), (1.7, 0.3), (3, 0.2):
        truth.add(m=1e-3, a=a, e=e, inc=0.1 * a, f=a)
    start = [[p.xyz for p in truth.particles], [p.vxyz for p in truth.particles]]
    particles = fp.Particles(*start, [p.m for p in truth.particles])
    truth.integrate(10)
    errors = []
    for steps in 200, 400, 800:
        simulation = fp.Simulation(particles, gravity=Direct(), integrator=integrator)
        simulation.run(10, steps=steps)
        errors.append(
            np.abs(simulation.particles.positions - [p.xyz for p in truth.particles]).max()
        )
    assert_allclose(-np.diff(np.log2(errors)), order, atol=0.1)


@each_integrator
def test_energy_does_not_drift_with_equal_steps(integrator):
    simulation = fp.Simulation(binary(0.5), gravity=Direct(), integrator=integrator)
    errors = np.abs(energy_errors(simulation, 5.0 * np.arange(1, 1201), dt=0.01))
    assert errors[-300:].max() < 1.05 * errors[:300].max() < 1e-3


@each_integrator
@pytest.mark.parametrize(("eccentricity", "softening"), [(0.9, 0), (0.9, 0.01), (0, 0)])
def test_default_steps_keep_the_energy_of_an_eccentric_orbit(integrator, eccentricity, softening):
    gravity = Direct(softening=softening)
    simulation = fp.Simulation(binary(eccentricity), gravity=gravity, integrator=integrator)
    assert np.abs(energy_errors(simulation, np.pi * np.arange(1, 201))).max() < 1e-3


def test_default_steps_follow_an_external_field():
    comet = fp.Particles([[1.9, 0, 0]], [[0, np.sqrt(0.1 / 1.9), 0]], 1)
    errors = energy_errors(fp.Simulation(comet, external=Sun()), np.pi * np.arange(1, 11))
    assert np.abs(errors).max() < 1e-3
    assert abs(errors[-1]) < 1e-3 * 5 / 100  # any drift, over 5 of the 100 periods promised


def test_default_steps_catch_a_quick_fly_by():
    particles = fp.Particles([[0, 0, 0], [-1e3, 1, 0]], [[0, 0, 0], [300, 0, 0]], [1, 0])
    simulation = fp.Simulation(particles, gravity=Direct())
    simulation.run(7)
    assert_allclose(simulation.particles.velocities[1, 1], -2 / 300, rtol=0.01)


def cold_cube(gravity):
    x = np.random.default_rng(2).uniform(15, 25, (1000, 3))
    return fp.Simulation(fp.Particles(x, 0 * x, 0.1), gravity=gravity)


def test_default_steps_keep_the_energy_of_a_cold_collapse():
    assert np.abs(energy_errors(cold_cube(Direct(softening=0.1)), [1, 2, 2.5])).max() < 1e-3


def test_default_steps_on_a_mesh_match_short_ones():
    default, short = (cold_cube(ParticleMesh(32, box=40, periodic=False)) for _ in range(2))
    default.run(2.5)
    short.run(2.5, steps=400)
    errors = default.particles.positions - short.particles.positions
    assert np.sqrt(np.mean(errors**2)) < 0.02 * 40 / 32


@pytest.mark.parametrize(
    ("options", "integrator", "bound"),
    [({"steps": 100}, "leapfrog", 1e-3), ({"steps": 100}, "fourth", 1e-7), ({}, "leapfrog", 1e-3)],
)
def test_a_field_that_changes_with_time(options, integrator, bound):
    rest = fp.Particles([[0, 0, 0]], [[0, 0, 0]], 1)
    simulation = fp.Simulation(rest, external=lambda x, t: [np.sin(t), 0, 0], integrator=integrator)
    simulation.run(7, **options)
    assert_allclose(simulation.particles.positions[0], [7 - np.sin(7), 0, 0], rtol=bound)


@each_integrator
def test_running_backwards_retraces_the_orbit(integrator):
    simulation = fp.Simulation(binary(0.5), gravity=Direct(), integrator=integrator)
    simulation.run(9, dt=0.01)
    simulation.run(0, dt=0.01)
    assert simulation.time == 0
    assert simulation.last_dt == pytest.approx(-0.01)
    assert_allclose(simulation.particles.positions, binary(0.5).positions, atol=1e-11)


@each_integrator
@pytest.mark.parametrize("options", [{"steps": 9}, {}])
@pytest.mark.parametrize(
    ("count", "real"), [(5, np.float64), (19, np.float32), (600, np.float64), (70, np.float32)]
)
def test_a_callback_changes_no_bit(integrator, options, count, real, rng):
    x, masses = plummer_sphere(count, rng).astype(real), rng.integers(0, 3, count) / count
    particles, ends = fp.Particles(x, rng.normal(0, 0.3, x.shape), masses), []
    for callback in None, lambda simulation: None:
        simulation = fp.Simulation(particles, gravity=Direct(softening=0.05), integrator=integrator)
        simulation.run(0.3, callback=callback, **options)
        ends.append([simulation.particles.positions, simulation.particles.velocities])
    assert_array_equal(*ends, strict=True)


@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("centre", [0, 100])
def test_a_collision_names_the_time_and_the_particles(real, centre):
    x = np.array([[0, 1e4, 0], [-0.5, 0, 0], [0.5, 0, 0]], real) + centre
    simulation = fp.Simulation(fp.Particles(x, 0 * x, [0, 0.5, 0.5]), gravity=Direct())
    with pytest.raises(fp.StepError, match=r"time 1\.11.*particle [12] .*particle [12]"):
        simulation.run(5)
    assert np.isfinite(simulation.particles.velocities).all()


def test_a_system_that_flies_far_apart():
    particles = fp.Particles(np.float32([[0, 0, 0], [1, 0, 0]]), [[0, 0, 0], [1e3, 0, 0]], [1, 0])
    simulation = fp.Simulation(particles, gravity=Direct())
    simulation.run(1e9)
    assert_allclose(simulation.particles.positions[1, 0], 1e12, rtol=1e-4)
