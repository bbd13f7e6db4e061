"""Other hydro codes, each set up to carry the sound wave of `tests.flows` round a periodic box."""

import contextlib
import io
import os
import subprocess

import numpy as np
import pytest

from bench.peers import THREADS


def astronomix(density, velocity, pressure, box, duration, *, weno):
    """A function that returns the final density."""
    code = pytest.importorskip("astronomix")
    import jax
    from astronomix.option_classes import simulation_config as options

    jax.config.update("jax_enable_x64", density.dtype == np.float64)
    ndim, wrap = density.ndim, options.BoundarySettings1D(*[code.PERIODIC_BOUNDARY] * 2)
    scheme = {"solver_mode": code.FINITE_DIFFERENCE}
    if not weno:
        scheme = {
            "solver_mode": code.FINITE_VOLUME,
            "split": options.SPLIT,
            "time_integrator": options.MUSCL,
            "riemann_solver": code.HLLC,
            "limiter": code.MINMOD,
        }
    cfl = 1.5 if weno else 0.95
    config = code.SimulationConfig(
        dimensionality=ndim,
        box_size=options.StaticFloatVector(*map(float, box)),
        num_cells=options.StaticIntVector(*density.shape),
        boundary_settings=wrap if ndim == 1 else options.BoundarySettings(wrap, wrap, wrap),
        **scheme,
    )
    state = jax.numpy.array([density, *velocity, pressure], density.dtype)
    with contextlib.redirect_stdout(io.StringIO()):
        config = code.finalize_config(config, state.shape)
    variables, run = (
        code.get_registered_variables(config),
        code.SimulationParams(C_cfl=cfl, t_end=duration),
    )
    return lambda: np.asarray(code.time_integration(state, config, run, variables)[0])


def athena(shape, box, folder):
    """A function that runs one period, and returns the mean error of density over the amplitude.

    FASTPHYS_ATHENA names an executable configured with ``--prob=linear_wave --flux=hllc -omp``.
    """
    if not (executable := os.environ.get("FASTPHYS_ATHENA")):
        pytest.skip("FASTPHYS_ATHENA names no executable")
    sizes, sides = (*shape, 1)[:3], (*box, 1.0)[:3]
    mesh, block = {"num_threads": THREADS}, {}
    for axis, size, side in zip((1, 2, 3), sizes, sides):
        mesh |= {f"nx{axis}": size, f"x{axis}min": 0.0, f"x{axis}max": side}
        mesh |= {f"ix{axis}_bc": "periodic", f"ox{axis}_bc": "periodic"}
        block[f"nx{axis}"] = size // THREADS if axis == len(shape) else size  # long rows vectorise
    sections = {
        "job": {"problem_id": "wave"},
        "time": {"cfl_number": 0.999 / len(shape), "tlim": 1.0, "ncycle_out": 0},
        "mesh": mesh,
        "meshblock": block,
        "hydro": {"gamma": 5 / 3},
        "problem": {"compute_error": "true", "wave_flag": 4, "amp": 1e-6, "vflow": 0.0},
    }
    lines = [
        line
        for name, entries in sections.items()
        for line in (f"<{name}>", *(f"{key} = {value}" for key, value in entries.items()))
    ]
    (folder / "input").write_text("\n".join(lines) + "\n")

    def run():
        subprocess.run([executable, "-i", "input"], cwd=folder, check=True, capture_output=True)
        return np.loadtxt(folder / "linearwave-errors.dat", ndmin=2)[-1, 5] / 1e-6

    return run
