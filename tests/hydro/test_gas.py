import copy
import os
import pickle
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastphys as fp
from fastphys.hydro import Gas, Inflow, exact_riemann
from tests.flows import sedov


def fields(gas):
    return np.array([gas.density, gas.pressure, *gas.velocity, *gas.scalars])


@pytest.mark.parametrize(
    "shape", [(1,), (33,), (70, 3), (9, 128), (40, 2, 5), (3, 50, 1), (4, 3, 61)]
)
@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_fields_come_back_as_they_went_in(shape, real, rng):
    given = rng.uniform(0.1, 1, (4 + len(shape), *shape)).astype(real)
    box = np.arange(2, 2 + len(shape))
    gas = Gas(given[0], given[2:-2], given[1], box=box, gamma=1.4, scalars=given[-2:])
    assert_array_equal(fields(gas), given, strict=True)
    assert not gas.density.flags.writeable
    assert_allclose(gas.centers[-1], (np.arange(shape[-1]) + 0.5) * box[-1] / shape[-1])
    rho, p, *rest = given.astype(float).reshape(len(given), -1)
    totals, amounts = gas.totals(), box.prod() * (rho * rest).mean(axis=1)
    energy = (p / 0.4 + rho * np.square(rest[:-2]).sum(axis=0) / 2).mean() * box.prod()
    assert_allclose([totals.mass, totals["energy"]], [rho.mean() * box.prod(), energy], rtol=1e-13)
    assert_allclose([*totals.momentum, *totals.scalars], amounts, rtol=1e-13)


def test_numbers_broadcast():
    ramp = np.arange(3.0)[:, None]
    for velocity, expected in (2, [2, 2]), ([1, 2], [1, 2]), ([ramp, 2], [ramp, 2]):
        gas = Gas(np.ones((3, 2), int), velocity, ramp + 1, box=1, scalars=[0.25, 0.75])
        assert_array_equal(
            fields(gas), np.broadcast_arrays(np.ones((3, 2)), ramp + 1, *expected, 0.25, 0.75)
        )
    assert Gas([1, 2, 3], [4, 5, 6], 1, box=1).velocity.tolist() == [[4, 5, 6]]


def test_steps_and_times():
    gas = Gas(np.ones(100), 3, 0.6, box=1)
    assert gas.step() == gas.time == pytest.approx(0.8 * 0.01 / 4)
    assert gas.step(1e-3) == 1e-3
    assert (gas.advance(0), gas.advance(0.0199), gas.advance(1e-9)) == (0, 10, 2)
    assert gas.time == pytest.approx(0.0229 + 1e-9, rel=1e-14)
    assert Gas(np.ones(100), 3, 0.6, box=1, cfl=0.4).step() == pytest.approx(1e-3)


def test_a_refused_step_changes_nothing():
    gas = sedov((20, 20))
    before = fields(gas)
    with pytest.raises(ValueError, match=r"dt is 1\.0.*cell \(8, 9\) at time 0"):
        gas.step(1.0)
    with pytest.raises(fp.StepError, match=r"collapsed at time 0.*\(8, 9\)"):
        gas.advance(1e20)
    assert_array_equal(fields(gas), before)


@pytest.mark.parametrize("shape", [(40, 3), (5, 64)])
def test_a_failed_step_names_the_cell_and_is_never_read(shape):
    gas = Gas(np.ones(shape), 0, 1, box=1)
    spoilt = np.ones(shape)
    spoilt[4, 2] = np.nan
    gas._store.put(1, spoilt)
    for action in gas.step, gas.step, gas.totals, lambda: gas.density, lambda: pickle.dumps(gas):
        with pytest.raises(fp.StepError, match=r"from time 0\.0 failed in cell \(\d+, \d+\)"):
            action()
    assert gas._engine._store.cell_at(0) == (0, 0)


@pytest.mark.parametrize("reconstruction", ["plm", "weno5"])
@pytest.mark.parametrize(
    "twin_of", [copy.copy, copy.deepcopy, Gas.replace, lambda gas: pickle.loads(pickle.dumps(gas))]
)
def test_a_copy_goes_its_own_way_with_the_same_bits(reconstruction, twin_of):
    gas = sedov((40, 13), boundary=["reflect", Inflow(1, 0, 1e-8)], reconstruction=reconstruction)
    for _ in range(7):
        gas.step()
    twin, before = twin_of(gas), fields(gas)
    twin.advance(0.01)
    assert_array_equal(fields(gas), before)
    gas.advance(0.01)
    assert_array_equal(fields(gas), fields(twin))
    assert gas.time == twin.time


def test_replace_changes_only_what_it_is_given():
    gas = sedov((8, 8), np.float32)
    gas.step()
    other = gas.replace(density=2.0, scalars=[0.5])
    assert (other.density == 2).all() and (other.scalars == 0.5).all()
    assert_array_equal(other.pressure, gas.pressure, strict=True)
    assert (other.time, gas.scalars.shape) == (gas.time, (0, 8, 8))


@pytest.mark.parametrize("reconstruction", ["plm", "weno5"])
def test_thread_counts_change_no_bit(reconstruction):
    results = []
    for count in 1, 2, 7:
        with fp.threads(count):
            gas = sedov((26, 20, 31), reconstruction=reconstruction)
            gas.advance(0.005)
        results.append(fields(gas))
    assert_array_equal(results[1:], results[:-1])


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_leaves_a_whole_step():
    gas = sedov((90, 90, 90))
    gas.step()
    twin = copy.copy(gas)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        gas.advance(1e3)
    assert gas.time > twin.time
    assert gas.totals().mass == pytest.approx(1, rel=1e-13)
    assert gas.totals().energy == pytest.approx(twin.totals().energy, rel=1e-13)


ONES = np.ones((4, 3))
BAD_CALLS = {
    r"density\[0, 0\] is 0": lambda: Gas(0 * ONES, 0, 1, box=1),
    r"density has shape \(\)": lambda: Gas(1, 0, 1, box=1),
    "pressure is -1": lambda: Gas(ONES, 0, -1, box=1),
    r"pressure has shape \(3,\)": lambda: Gas(ONES, 0, ONES[0], box=1),
    r"velocity has shape \(4, 3\); expected \(2, 4, 3\)": lambda: Gas(ONES, ONES, 1, box=1),
    r"velocity has shape \(3,\)": lambda: Gas(ONES, [0, 0, 0], 1, box=1),
    "velocity has 1 components": lambda: Gas(ONES, [ONES], 1, box=1),
    r"velocity\[1\] is nan": lambda: Gas(ONES, [0, np.nan], 1, box=1),
    r"scalars\[0\] is -0.1": lambda: Gas(ONES, 0, 1, box=1, scalars=[-0.1]),
    "span more than float32": lambda: Gas(np.float32([1e-30, 1e30]), 0, 1e-30, box=1),
    "gamma is 1.0": lambda: Gas(ONES, 0, 1, box=1, gamma=1),
    "cfl is 1.5": lambda: Gas(ONES, 0, 1, box=1, cfl=1.5),
    "riemann is 'roe'": lambda: Gas(ONES, 0, 1, box=1, riemann="roe"),
    "reconstruction is 'ppm'": lambda: Gas(ONES, 0, 1, box=1, reconstruction="ppm"),
    "boundary is 'wall'": lambda: Gas(ONES, 0, 1, box=1, boundary="wall"),
    "each of 2 axes": lambda: Gas(ONES, 0, 1, box=1, boundary=["reflect"] * 3),
    "both ends": lambda: Gas(ONES[0], 0, 1, box=1, boundary=("periodic", "reflect")),
    "velocity of 2 components": lambda: Gas(ONES, 0, 1, box=1, boundary=Inflow(1, [1], 1)),
    "expected 0 scalars": lambda: Gas(ONES, 0, 1, box=1, boundary=Inflow(1, 1, 1, [1])),
    "density is -1": lambda: Inflow(-1, 0, 1),
    "duration is -1": lambda: Gas(ONES, 0, 1, box=1).advance(-1.0),
    "dt is nan": lambda: Gas(ONES, 0, 1, box=1).step(np.nan),
    "no field is called 'box'": lambda: Gas(ONES, 0, 1, box=1).replace(box=2),
    r"density has shape \(2, 3\)": lambda: Gas(ONES, 0, 1, box=1).replace(density=ONES[:2]),
    "right is .*positive": lambda: exact_riemann([1, 0, 1], [1, 0, -1], 0, gamma=1.4),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message]()
