import copy
import os
import pickle
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastphys as fp
from fastphys.gravity import Direct, ParticleMesh
from fastphys.simulation import loop as module


def spring(x, time):
    return (0.5 - x) * (1 + time)


def cloud(real=np.float64, **options):
    rng = np.random.default_rng(3)
    x, v = rng.uniform(0.3, 0.7, (40, 3)).astype(real), rng.normal(0, 0.1, (40, 3))
    particles = fp.Particles(x, v, rng.random(40) / 400, rng.permutation(40) + 2**40)
    return fp.Simulation(particles, **options)


RUNS = {
    "direct": lambda: cloud(gravity=Direct(softening=0.02)),
    "fourth": lambda: cloud(
        gravity=Direct(softening=np.linspace(0.01, 0.1, 40)), integrator="fourth"
    ),
    "periodic": lambda: cloud(np.float32, gravity=ParticleMesh((8, 9, 10), box=(1, 1, 2), G=30)),
    "isolated": lambda: cloud(gravity=ParticleMesh(12, box=1, periodic=False, scheme="tsc", G=3)),
    "external": lambda: cloud(gravity=Direct(softening=0.02), external=spring),
    "cosmology": lambda: fp.cosmology.simulation(fp.cosmology.Cosmology(), n=8, box=50, mesh=16),
}


@pytest.fixture(params=["copying", "in place"])
def either_size(request, monkeypatch):
    if request.param == "in place":
        monkeypatch.setattr(module, "MOST_PARTICLES_TO_COPY", 0)
        monkeypatch.setattr(module, "run_orbits", lambda *_: None)
    return request.param


def assert_same(one, other):
    assert (one.time, one.last_dt, one.particles.box) == (
        other.time,
        other.last_dt,
        other.particles.box,
    )
    for name in "positions", "velocities", "masses", "ids":
        assert_array_equal(
            getattr(one.particles, name), getattr(other.particles, name), strict=True
        )


def stop_after(steps):
    calls = iter(range(1, 10**9))
    return lambda simulation: next(calls) == steps


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("options", [{"steps": 13}, {"dt": 0.041}, {}])
def test_a_loaded_run_continues_bit_for_bit(name, options, either_size, tmp_path):
    unbroken, broken = RUNS[name](), RUNS[name]()
    unbroken.run(0.5, **options)
    broken.run(0.5, callback=stop_after(3), checkpoint=tmp_path / "run.hdf5", **options)
    assert broken.time < 0.5
    again = {"external": spring} if name == "external" else {}
    copies = copy.deepcopy(broken), pickle.loads(pickle.dumps(broken))
    for resumed in broken, *copies, fp.Simulation.load(tmp_path / "run.hdf5", **again):
        resumed.run(0.5, **options)
        assert_same(resumed, unbroken)
    assert os.listdir(tmp_path) == ["run.hdf5"]


def test_load_takes_replacements_and_asks_for_functions(tmp_path):
    RUNS["external"]().save(tmp_path / "run.hdf5")
    with pytest.raises(ValueError, match=r"run\.hdf5 .*external=\.\.\."):
        fp.Simulation.load(tmp_path / "run.hdf5")
    loaded = fp.Simulation.load(tmp_path / "run.hdf5", external=None, gravity=Direct(G=5))
    assert loaded.gravity.G == 5


@pytest.mark.parametrize(
    ("start", "until", "options", "count"),
    [
        (0, 0.3, {"dt": 0.1}, 3),
        (1e6, 1e6 + 0.3, {"dt": 0.1}, 3),
        (0.1, 1, {"dt": 0.4}, 3),
        (1, 1, {}, 0),
    ],
)
def test_until_is_hit_exactly(start, until, options, count):
    simulation, times = cloud(time=start), []
    before = simulation.particles
    simulation.run(until, callback=lambda s: times.append(s.time), **options)
    assert (len(times), simulation.time, simulation.particles.time) == (count, until, until)
    expected = before.positions + (until - start) * before.velocities
    assert_allclose(simulation.particles.positions, expected)


def test_state_is_copied_in_and_never_changes(either_size):
    x = np.eye(3)
    particles = fp.Particles(x, x, 1)
    simulation, seen = fp.Simulation(particles, gravity=Direct()), []
    x[:] = 9
    simulation.run(
        0.1, steps=3, callback=lambda s: seen.append((s.particles, s.particles.positions.copy()))
    )
    for kept, expected in [(particles, np.eye(3)), *seen]:
        assert_array_equal(kept.positions, expected)
        for array in kept.positions, kept.velocities, kept.masses, kept.ids:
            assert not array.flags.writeable


def test_a_callback_may_replace_the_particles(either_size):
    def switch_off(simulation):
        simulation.particles = simulation.particles.replace(masses=0, velocities=np.zeros((40, 3)))

    simulation, once = RUNS["direct"](), RUNS["direct"]()
    simulation.run(0.3, steps=3, callback=switch_off)
    once.run(0.3, steps=3, callback=stop_after(1))
    assert_array_equal(simulation.particles.positions, once.particles.positions)


def test_periodic_runs_stay_in_the_box():
    x, v = np.float32([[0, 0.5, 0.9]]), [[-1e-12, 7.25, 0.1]]
    simulation = fp.Simulation(fp.Particles(x, v, 0), gravity=ParticleMesh(4, box=1))
    simulation.run(1, steps=1)
    assert_allclose((simulation.particles.positions + 0.5) % 1, [[0.5, 0.25, 0.5]], atol=1e-6)
    assert 0 <= simulation.particles.positions.min() <= simulation.particles.positions.max() < 1


def test_energy():
    pair = fp.Particles([[0, 0, 0], [3, 0, 0]], [[0, 2, 0], [0, 0, 0]], [1, 10])
    assert fp.Simulation(pair, gravity=Direct(softening=4)).energy() == pytest.approx(2 - 10 / 5)
    with pytest.raises(TypeError, match="external has no potential"):
        RUNS["external"]().energy()
    with pytest.raises(ValueError, match="expanding"):
        RUNS["cosmology"]().energy()


@pytest.mark.parametrize("options", [{"steps": 10}, {}])
def test_a_state_that_turns_nan_is_never_kept(options, either_size, tmp_path):
    def failing(x, time):
        return np.where((np.arange(40)[:, None] == 17) & (time > 0.25), np.nan, -x)

    simulation, path = cloud(external=failing), tmp_path / "run.hdf5"
    simulation.save(path)
    good = path.read_bytes()
    with pytest.raises(fp.StepError, match=r"time 0\.[23].*particle 17"):
        simulation.run(1, checkpoint=path, **options)
    assert path.read_bytes() == good
    if either_size == "in place":
        for action in lambda: simulation.save(path), lambda: simulation.run(1):
            with pytest.raises(fp.StepError, match="half moved"):
                action()
    else:
        assert 0.2 <= simulation.time <= 0.25
        assert np.isfinite(simulation.particles.velocities).all()


def test_leaving_a_closed_box_names_the_particle():
    with pytest.raises(fp.StepError, match=r"time 50.*positions\[\d+\].*outside the box"):
        RUNS["isolated"]().run(50, steps=1)


def test_checkpoints_are_periodic_and_their_path_is_checked_first(tmp_path):
    simulation, path, saved = RUNS["direct"](), tmp_path / "run.hdf5", []
    with pytest.raises(FileNotFoundError):
        simulation.run(1, checkpoint=tmp_path / "nowhere" / "run.hdf5")
    assert simulation.time == 0
    simulation.run(
        1,
        steps=4,
        checkpoint=path,
        checkpoint_seconds=1e-12,
        callback=lambda _: saved.append(fp.Simulation.load(path).time),
    )
    assert [*saved, fp.Simulation.load(path).time] == [0, 0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize("where", ["external", "callback"])
def test_ctrl_c_saves_a_state_that_resumes(where, either_size, tmp_path):
    def run(simulation, interrupt, **options):
        def slow_down(simulation):
            interrupt("callback", simulation.time)
            simulation.particles = simulation.particles.replace(
                velocities=0.9 * simulation.particles.velocities
            )

        simulation.run(1, steps=10, callback=slow_down, **options)
        return simulation

    def press(place, time):
        if place == where and time > 0.35:
            signal.raise_signal(signal.SIGINT)

    pressed = cloud(external=lambda x, t: press("external", t) or spring(x, t))
    with pytest.raises(KeyboardInterrupt):
        run(pressed, press, checkpoint=tmp_path / "run.hdf5")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    loaded = fp.Simulation.load(tmp_path / "run.hdf5", external=spring)
    assert 0.25 < loaded.time < 0.45
    assert_same(run(loaded, lambda *_: None), run(cloud(external=spring), lambda *_: None))


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_saves_and_ends_the_program(python, tmp_path):
    script = """
        import os, signal, threading
        from tests.simulation.test_simulation import RUNS
        RUNS["direct"]().run(1, steps=1)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
        RUNS["direct"]().run(1e9, dt=0.01, checkpoint="run.hdf5")
    """
    python(script, expect=-signal.SIGTERM)
    assert 0 < fp.Simulation.load(tmp_path / "run.hdf5").time < 1e9


def test_progress_shows_only_when_wanted(capsys):
    cloud().run(1, steps=3)
    assert capsys.readouterr().err == ""
    cloud().run(1, steps=3, progress=True)
    assert "100%" in capsys.readouterr().err
