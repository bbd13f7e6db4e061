"""The alternatives, each at its quickest settings for the same result.

Those that aren't installed are skipped.
"""

import importlib

import numba
import numpy as np
import pytest
import scipy.fft

THREADS = numba.config.NUMBA_NUM_THREADS


def _plain_sum(x, y, z, masses, softening2, out):
    zero = x.dtype.type(0)
    for i in numba.prange(len(x)):
        ax = ay = az = zero
        for j in range(len(x)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            r2 = dx * dx + dy * dy + dz * dz + softening2
            pull = masses[j] / (r2 * np.sqrt(r2))
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


_PLAIN = {
    p: numba.njit(parallel=p, fastmath=True, error_model="numpy")(_plain_sum) for p in (False, True)
}


def plain_loop(positions, masses, softening, parallel):
    """Separate coordinate arrays and no branch, so that LLVM vectorises it."""
    out = np.empty_like(positions)
    x, y, z = np.ascontiguousarray(positions.T)
    _PLAIN[parallel](x, y, z, masses, positions.dtype.type(softening**2), out)
    return out


def pytreegrav_sum(positions, masses, supports, parallel):
    import pytreegrav

    return pytreegrav.Accel(positions, masses, supports, method="bruteforce", parallel=parallel)


def rebound_leapfrog(positions, velocities, masses, softening, dt):
    simulation = pytest.importorskip("rebound").Simulation()
    for mass, (x, y, z), (vx, vy, vz) in zip(masses, positions, velocities):
        simulation.add(m=mass, x=x, y=y, z=z, vx=vx, vy=vy, vz=vz)
    simulation.integrator, simulation.dt, simulation.softening = "leapfrog", dt, softening
    return simulation


def pysco(module):
    pytest.importorskip("pysco")
    return importlib.import_module(module)  # PySCo puts its own folder on the path


def abacus(module):
    return pytest.importorskip(f"abacusnbody.analysis.{module}")


def depositor(contender, scheme, size):
    """A function of positions in a unit box, and the offset of its grid."""
    if contender.startswith("PySCo"):
        name = "TSC_seq" if contender.endswith("serial") else scheme.upper()
        function = getattr(pysco("mesh"), name)
        return lambda x: function(x, size), 0.5
    if scheme == "tsc":
        parallel = abacus("tsc").tsc_parallel
        return lambda x: parallel(x, size, 1.0, wrap=False), 0.0
    serial = abacus("cic").cic_serial

    def deposit(x):
        mesh = np.zeros((size,) * 3, np.float32)
        serial(x, mesh, 1.0)
        return mesh

    return deposit, 0.0


def pysco_force(contender, scheme, size):
    """The four-point gradient of the potential of a unit mean density, by PySCo's FFT solver."""
    mesh, fourier = pysco("mesh"), pysco("fourier")
    deposit, _ = depositor(contender, scheme, size)
    gather = getattr(mesh, f"inv{scheme.upper()}_vec")

    def force(x):
        modes = fourier.fft_3D_real(deposit(x), THREADS)
        fourier.inverse_laplacian(modes)
        return gather(mesh.derivative5(fourier.ifft_3D_real(modes, THREADS)), x)

    return force


def spectrum(contender, size, order):
    """A function from a field in a unit box to its power in shells one fundamental wide."""
    if contender == "PySCo":
        fourier = pysco("fourier")
        return lambda field: (
            fourier.fourier_grid_to_Pk(fourier.fft_3D_real(field, THREADS), order)[1] / size**6
        )
    bin_modes = abacus("power_spectrum").calc_pk_from_deltak
    edges = 2 * np.pi * np.arange(0.5, size / 2)
    gain = np.float32(np.sinc(np.fft.fftfreq(size)) ** -order)

    def power(field):
        modes = scipy.fft.rfftn(field, workers=THREADS)
        if order:  # as in its `get_field_fft`, but multiplying, which is quicker
            modes *= gain[:, None, None] * gain[:, None] * gain[: size // 2 + 1]
        return bin_modes(modes, 1.0, edges, np.array([0.0, 1.0]))["power"] / size**6

    return power
