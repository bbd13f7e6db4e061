"""Estimate galaxies' redshifts from five magnitudes: linear regression against a small network.

Without a catalogue, the galaxies are simulated: toy spectra with a break at 4000 Å, redshifted
through five filters like u, g, r, i and z. Half of the galaxies train, and half are held out.

A catalogue is a CSV or FITS table, or an npz, with columns u, g, r, i, z and redshift in any letter
case. An npz may hold `magnitudes` (N, 5) instead, and its train_ and test_ arrays are pooled.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from astropy.table import Table
from torch import nn
from training import step_time

import fastphys as fp
import fastphys.torch

BANDS = {"u": 3550, "g": 4700, "r": 6200, "i": 7500, "z": 8900}  # central wavelengths in Å
REDSHIFT_NAMES = "redshift", "specz", "zspec", "z_spec", "spec_z"
BATCH = 256


def simulate(count, rng):
    """Rows of five magnitudes and a redshift."""
    redshift = 0.01 + 0.6 * rng.beta(2, 3, count)
    age = rng.random((count, 1))  # old stars make a spectrum redder, and its break deeper
    slope = 0.5 + age + rng.normal(0, 0.1, (count, 1))
    observed = np.geomspace(3000, 10_500, 200)
    emitted = observed / (1 + redshift[:, None]) / 4000
    spectra = emitted**slope * (1 - (0.1 + 0.25 * age) * (1 - np.tanh(30 * (emitted - 1))))
    filters = np.exp(-((np.log(observed[:, None] / list(BANDS.values())) / 0.1) ** 4))

    grid, cosmo = np.linspace(0, 1, 1001), fp.cosmology.Cosmology()
    comoving = np.cumsum(299_792 / cosmo.hubble(1 / (1 + grid))) * grid[1] / cosmo.h  # Mpc
    modulus = 25 + 5 * np.log10(np.interp(redshift, grid, comoving) * (1 + redshift))
    magnitudes = -2.5 * np.log10(spectra @ filters / filters.sum(axis=0))
    magnitudes += rng.normal(modulus - 21, 1.0)[:, None]
    return np.column_stack([rng.normal(magnitudes, [0.08, 0.02, 0.02, 0.02, 0.03]), redshift])


def read_columns(path):
    """Pairs of a name and an array."""
    if path.suffix.lower() == ".npz":
        with np.load(path) as file:
            return list(file.items())
    if path.suffix.lower() in (".fits", ".fit"):
        return list(Table.read(path).items())
    # Spreadsheets save empty rows as separators alone. SkyServer and NumPy start lines with #.
    lines = [line.lstrip("# ") for line in path.read_text("utf-8-sig", "replace").splitlines()]
    delimiter = max(",;\t", key="".join(lines).count)
    lines = [line for line in lines if delimiter in line and line.strip(delimiter + " ")]
    if not lines:
        raise ValueError("it has no rows of values between commas, semicolons or tabs")
    return list(Table.read(lines, format="ascii.csv", delimiter=delimiter, guess=False).items())


def read_catalogue(path):
    """Rows of five magnitudes and a redshift, with NaN for an empty cell."""
    columns = {}
    for name, values in read_columns(path):
        name = name.strip().lower()
        if name in columns:
            raise ValueError(f"two columns are called {name}; call the redshift's redshift")
        columns[name] = values
    for name in "magnitudes", *BANDS, *REDSHIFT_NAMES:
        if parts := [columns[key] for key in (f"train_{name}", f"test_{name}") if key in columns]:
            columns[name] = np.concatenate(parts)
    redshift = next((name for name in REDSHIFT_NAMES if name in columns), "redshift")
    names = ["magnitudes", redshift] if "magnitudes" in columns else [*BANDS, redshift]
    if missing := [name for name in names if name not in columns]:
        raise ValueError(f"it has no {', '.join(missing)}; its columns are {', '.join(columns)}")
    rows = np.ma.column_stack([np.ma.array(columns[name], dtype=float) for name in names])
    if rows.shape[1] != 6:
        raise ValueError(f"magnitudes has shape {columns['magnitudes'].shape}; expected (N, 5)")
    return np.asarray(rows.filled(np.nan))


def train_step(network, optimiser, inputs, redshifts):
    loss = nn.functional.smooth_l1_loss(network(inputs)[:, 0], redshifts, beta=0.3)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def fit_network(inputs, redshifts, new_inputs, steps):
    mean, spread = redshifts.mean(), redshifts.std()
    x, y, new = (torch.tensor(a).float() for a in (inputs, (redshifts - mean) / spread, new_inputs))
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(5, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)
    )
    batch = x[:BATCH], y[:BATCH]
    print(f"step without accelerate: {step_time(train_step, network, *batch):.2f} ms")
    fastphys.torch.accelerate(network)  # harmless, but no gain: this network has no convolutions
    print(f"step with accelerate: {step_time(train_step, network, *batch):.2f} ms")

    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for batch in torch.randint(len(x), (steps, BATCH)):
        train_step(network, optimiser, x[batch], y[batch])
        schedule.step()
    return mean + spread * network(new)[:, 0].detach().numpy()


def draw(truth, estimates, path):
    figure, axes = plt.subplots(1, 2, figsize=(8, 4), sharey=True, layout="constrained")
    limits = 0, 1.1 * np.quantile(truth, 0.999)
    for ax, (name, estimate) in zip(axes, estimates.items()):
        ax.plot(truth, estimate, ".", markersize=1.5, alpha=0.5)
        ax.plot(limits, limits, color="black", linewidth=0.7)
        ax.set(title=name, xlabel="true redshift", xlim=limits, ylim=limits)
    axes[0].set(ylabel="photometric redshift")
    figure.savefig(path)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("catalogue", nargs="?", type=Path, help="a CSV, FITS or npz file")
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    rng = np.random.default_rng(0)
    try:
        rows = read_catalogue(args.catalogue) if args.catalogue else simulate(10_000, rng)
    except (OSError, ValueError) as error:
        raise SystemExit(f"can't use {args.catalogue}: {error}") from None
    # Surveys mark a missing value with a number such as 99 or −9999.
    usable = np.all((rows[:, :5] > 0) & (rows[:, :5] < 40) & (rows[:, 5:] >= 0), axis=1)
    print(f"galaxies left out: {np.sum(~usable)}")
    if usable.sum() < 100:
        raise SystemExit(
            f"{usable.sum()} rows have magnitudes from 0 to 40 and a redshift; too few"
        )
    rows = rng.permutation(rows[usable])
    train, test = slice(len(rows) // 2), slice(len(rows) // 2, None)

    # One magnitude and four colours say what five magnitudes do, and are far less correlated.
    inputs, redshifts = np.column_stack([rows[:, 2], np.diff(rows[:, :5])]), rows[:, 5]
    inputs = (inputs - inputs[train].mean(axis=0)) / inputs[train].std(axis=0)
    design = np.column_stack([inputs, np.ones(len(rows))])
    steps = 1000 if args.quick else 5000
    estimates = {
        "linear regression": design[test] @ np.linalg.lstsq(design[train], redshifts[train])[0],
        "network": fit_network(inputs[train], redshifts[train], inputs[test], steps),
    }

    truth = redshifts[test]
    print(f"held-out galaxies: {len(truth)}")
    for name, estimate in estimates.items():
        error = (estimate - truth) / (1 + truth)
        scatter = 1.4826 * np.median(np.abs(error - np.median(error)))  # σ, if they are Gaussian
        print(f"{name} rms error: {np.sqrt(np.mean(error**2)):.4f}")
        print(f"{name} robust scatter: {scatter:.4f}")
        print(f"{name} errors over 0.05: {100 * np.mean(np.abs(error) > 0.05):.1f} %")
    draw(truth, estimates, args.output / "photometric_redshifts.png")


if __name__ == "__main__":
    main()
