"""Draw the pictures of docs/hydro.md: ``python -m bench.pictures``."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import fastphys as fp
from tests.flows import TUBES, centres, sedov, tube, vortex, wave_error

IMAGES = Path(__file__).parent.parent / "docs/images"
SCHEMES = {"plm": "C0", "weno5": "C3"}


def sod(figure):
    left, right, jump, time, _ = TUBES["Sod"]
    x, plots = np.linspace(0, 1, 2000), figure.subplots(1, 3)
    exact = fp.hydro.exact_riemann(left, right, (x - jump) / time, gamma=1.4)
    for scheme, colour in SCHEMES.items():
        gas = tube(left, right, jump, (100,), reconstruction=scheme)
        gas.advance(time)
        for plot, values in zip(plots, (gas.density, gas.velocity[0], gas.pressure)):
            plot.plot(gas.centers[0], values, ".", color=colour, markersize=3, label=scheme)
    for plot, values, name in zip(plots, exact, ("density", "velocity", "pressure")):
        plot.plot(x, values, color="0.3", linewidth=0.7, label="exact")
        plot.set(xlabel="x", title=name)
    plots[0].legend(frameon=False)


def blast(figure):
    gas, (cut, profile) = sedov((128, 128, 128)), figure.subplots(1, 2, width_ratios=(1, 1.6))
    gas.advance(0.075)
    image = cut.imshow(gas.density[:, :, 64].T, "magma", origin="lower", extent=(0, 1, 0, 1))
    figure.colorbar(image, label="density")
    radii = np.linalg.norm(centres(gas.shape) - 0.5, axis=0).ravel()[::37]
    profile.plot(radii, gas.density.ravel()[::37], ",", color="C0")
    profile.axvline(1.1517 * gas.time**0.4, color="0.3", linestyle=":", label="Sedov's radius")
    profile.set(xlim=(0, 0.5), xlabel="radius", ylabel="density")
    profile.legend(frameon=False)


def kelvin_helmholtz(figure):
    x, y = centres((384, 384))
    inside = (np.tanh((y - 0.25) / 0.0125) - np.tanh((y - 0.75) / 0.0125)) / 2
    velocity = [inside - 0.5, 0.01 * np.sin(4 * np.pi * x)]
    for plot, scheme in zip(figure.subplots(1, 2), SCHEMES):
        gas = fp.hydro.Gas(
            1 + inside, velocity, 2.5, box=1, scalars=[inside.clip(0)], reconstruction=scheme
        )
        gas.advance(2.0)
        plot.imshow(gas.scalars[0].T, "RdBu_r", origin="lower", extent=(0, 1, 0, 1))
        plot.set(title=scheme, xticks=[], yticks=[])


def vortex_error(cells, **options):
    gas = fp.hydro.Gas(*vortex(cells), box=16, gamma=1.4, **options)
    gas.advance(2.0)
    return np.abs(gas.density - vortex(cells, 2.0)[0]).mean()


def convergence(figure):
    problems = {
        "sound wave, 1-D": ((8, 16, 32, 64), lambda n, **o: wave_error((n,), 1e-8, **o)),
        "sound wave, oblique in 3-D": (
            (12, 24, 48, 96),
            lambda n, **o: wave_error((n, n // 2, n // 2), 1e-8, **o),
        ),
        "isentropic vortex": ((40, 80, 160, 320), vortex_error),
    }
    for plot, (name, (sizes, error)) in zip(figure.subplots(1, 3), problems.items()):
        for scheme, colour in SCHEMES.items():
            errors = [error(size, reconstruction=scheme) for size in sizes]
            label = f"{scheme}: order {np.log2(errors[-2] / errors[-1]):.1f}"
            plot.loglog(sizes, errors, "o-", color=colour, label=label)
        plot.set(title=name, xlabel="cells along x", ylabel="L1 error of density")
        plot.set_xticks(sizes, map(str, sizes))
        plot.set_xticks([], minor=True)
        plot.legend(frameon=False)


if __name__ == "__main__":
    for draw, height in (sod, 3), (blast, 3.4), (kelvin_helmholtz, 5.2), (convergence, 3.2):
        figure = Figure(figsize=(10, height), layout="constrained")
        draw(figure)
        figure.savefig(IMAGES / f"{draw.__name__}.png", dpi=85)
