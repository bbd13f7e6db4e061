"""Time to solution of an oblique sound wave, and rates of cell updates."""

import numpy as np
import pytest

import fastphys as fp
from bench import hydro_peers
from tests.flows import centres, sedov, sound_wave

AMPLITUDES = {"float64": 1e-6, "float32": 1e-3}


class Wave:
    def __init__(self, shape, dtype, duration):
        self.amplitude, self.duration = AMPLITUDES[dtype], duration
        *fields, self.box = sound_wave(shape, self.amplitude)
        self.fields = [field.astype(dtype) for field in fields]
        self.name = f"{' × '.join(map(str, shape))}, {dtype}"

    def run(self, **options):
        gas = fp.hydro.Gas(*self.fields, box=self.box, **options)
        gas.advance(self.duration)
        return gas.density

    def error(self, density):
        phase = 2 * np.pi * (centres(density.shape).sum(axis=0) - self.duration)
        return np.abs((density - 1.0) / self.amplitude - np.sin(phase)).mean()

    def astronomix(self, race, case, target, weno=False):
        def solver(duration):
            return hydro_peers.astronomix(*self.fields, self.box, duration, weno=weno)

        solver(1e-6)()  # compiles
        return race("hydro", case, "astronomix", solver(self.duration), target=target, once=True)


@pytest.mark.parametrize("contender", ["fastphys", "astronomix"])
@pytest.mark.parametrize(
    ("shape", "dtype", "duration", "target"),
    [
        ((160, 80, 80), "float64", 0.12, 36),
        ((160, 80, 80), "float32", 0.12, 60),
        ((700, 350), "float64", 0.12, 20),
        ((200,), "float64", 10.0, None),
    ],
)
def test_against_astronomix(race, shape, dtype, duration, target, contender):
    wave = Wave(shape, dtype, duration)
    case = f"{wave.name}, {duration:g} periods"
    if contender == "fastphys":
        return race("hydro", case, contender, wave.run, target=target)
    assert wave.error(wave.run()) <= wave.error(wave.astronomix(race, case, target)) < 0.1


@pytest.mark.parametrize("contender", ["fastphys", "astronomix"])
def test_weno_to_an_error_of_1e_4(race, contender):
    """Each on the coarsest grid, in steps of 4, that reaches it."""
    case, wave = "WENO5 to an error of 10⁻⁴", Wave((48, 24, 24), "float64", 1.0)
    if contender == "astronomix":
        assert wave.error(wave.astronomix(race, case, 5, weno=True)) < 1e-4
        return
    wave = Wave((44, 22, 22), "float64", 1.0)
    assert wave.error(wave.run(reconstruction="weno5")) < 1e-4
    race("hydro", case, contender, lambda: wave.run(reconstruction="weno5"), target=5)


@pytest.mark.parametrize("contender", ["fastphys", "Athena++"])
@pytest.mark.parametrize(
    ("shape", "ours", "target"), [((160, 80, 80), (160, 80, 80), 10), ((700, 350), (770, 385), 6)]
)
def test_against_athena(race, shape, ours, target, contender, tmp_path):
    """On fine 2-D grids, fastphys needs a tenth more cells along each axis for the same error."""
    wave, case = Wave(ours, "float64", 1.0), f"{Wave(shape, 'float64', 1.0).name}, one period"
    athena = hydro_peers.athena(shape, wave.box, tmp_path)
    if contender == "fastphys":
        return race("hydro", case, contender, wave.run, target=target)
    error = race("hydro", case, contender, athena, target=target, once=True)
    assert wave.error(wave.run()) <= error < 0.1


def blast(shape, dtype, **options):
    gas = sedov(shape, dtype, **options)
    for _ in range(40):
        gas.step()
    return gas


def wave_gas(shape, dtype, speed=0, **options):
    density, velocity, pressure, box = sound_wave(shape, 0.01)
    return fp.hydro.Gas(density.astype(dtype), velocity + speed, pressure, box=box, **options)


FLOWS = {
    "200": lambda real: wave_gas((200,), real),
    "513 × 500": lambda real: wave_gas((513, 500), real),
    "2048²": lambda real: wave_gas((2048, 2048), real),
    "31³": lambda real: wave_gas((31, 31, 31), real),
    "101³": lambda real: wave_gas((101, 101, 101), real),
    "256³": lambda real: wave_gas((256, 256, 256), real),
    "2000 × 30 × 4": lambda real: wave_gas((2000, 30, 4), real),
    "101³, a blast": lambda real: blast((101, 101, 101), real),
    "101³, dual energy": lambda real: wave_gas((101, 101, 101), real, speed=50),
    "101³, 3 species": lambda real: wave_gas((101, 101, 101), real, scalars=[0.2, 0.3, 0.5]),
    "101³, HLL": lambda real: wave_gas((101, 101, 101), real, riemann="hll"),
    "101³, WENO5": lambda real: wave_gas((101, 101, 101), real, reconstruction="weno5"),
}


@pytest.mark.parametrize("dtype", AMPLITUDES)
@pytest.mark.parametrize("flow", FLOWS)
def test_rates(race, flow, dtype):
    gas = FLOWS[flow](dtype)
    mass, cells = gas.totals().mass, gas.density.size
    if cells > 1000:
        race("rates", flow, dtype, gas.step, updates=cells)
    else:
        duration = 1000 * gas.step()
        steps = gas.replace().advance(duration)
        race("rates", flow, dtype, lambda: gas.replace().advance(duration), updates=cells * steps)
    assert gas.totals().mass == pytest.approx(mass, rel=1e-5)
