"""Turn a coarse cosmological simulation's density into a fine one's, with a 3-D network.

One seed gives the same large-scale modes at any resolution, so runs of 32³ and 64³ particles make
a pair: an input on 32³ cells, and its answer on 64³. The network trains on a few pairs, and is
then compared with interpolation on a seed that it never saw. All the data are simulated.

Any field can be given the right power spectrum by rescaling its modes. So the script also prints
the correlation with the fine run's modes, which no such rescaling changes.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scipy.ndimage
import torch
from torch import nn
from training import step_time, train_one_cycle

import fastphys as fp
import fastphys.torch

BOX, COARSE, FINE = 128.0, 32, 64  # Mpc/h, and particles and cells along a side
CHANNELS, BATCH, TEST_SEED = 16, 2, 1000


def density(n, seed, power):
    """ρ / mean at z = 0. Values are at cell centres, so eight fine cells fill a coarse one."""
    cosmo = fp.cosmology.Cosmology()
    sim = fp.cosmology.simulation(cosmo, n=n, box=BOX, mesh=2 * n, seed=seed, power=power)
    sim.run(until=1.0, steps=10, progress=False)
    return 1 + fp.mesh.deposit(sim.particles.positions, shape=n, box=BOX, offset=0.5, contrast=True)


def convolution(inputs, outputs):
    return nn.Conv3d(inputs, outputs, 3, padding=1, padding_mode="circular")  # the box is periodic


class Network(nn.Module):
    """Shares each coarse cell's mass among fine cells, and corrects its amount."""

    def __init__(self):
        super().__init__()
        self.first, self.last = convolution(1, CHANNELS), convolution(CHANNELS, 8)
        self.blocks = nn.ModuleList(convolution(CHANNELS, CHANNELS) for _ in range(4))

    def forward(self, coarse):
        logarithm = torch.log(coarse + 0.1)
        y = self.first(logarithm)
        for block in self.blocks:
            y = y + block(y.relu())
        eighths = torch.exp(logarithm + self.last(y.relu()))
        # The eight channels become the 2 × 2 × 2 fine cells inside each coarse one.
        cells = eighths.unflatten(1, (2, 2, 2)).permute(0, 4, 1, 5, 2, 6, 3)
        fine = cells.reshape(-1, 1, FINE, FINE, FINE)
        return fine / fine.mean((2, 3, 4), keepdim=True)  # the total mass is known


def train_step(network, optimiser, coarse, fine):
    # The Poisson deviance is least for the mean density, and is not ruled by a few clusters.
    guess = network(coarse)
    loss = (guess - fine * guess.log()).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def random_batch(pairs, rng):
    """Pairs under any of the cube's 48 symmetries, as two tensors (batch, channel, x, y, z)."""
    views = []
    for index in rng.integers(len(pairs), size=BATCH):
        order, flips = rng.permutation(3), np.flatnonzero(rng.integers(2, size=3))
        views.append([np.flip(rho.transpose(order), flips) for rho in pairs[index]])
    return [torch.tensor(np.array(fields))[:, None] for fields in zip(*views)]


def compare(field, fine):
    """The wavenumbers, P(k) over the fine run's, and the correlation of their modes."""
    own, true, cross = (
        fp.mesh.power_spectrum(a, b, box=BOX)
        for a, b in [(field, None), (fine, None), (field, fine)]
    )
    return true.k, own.power / true.power, cross.power / np.sqrt(own.power * true.power)


def draw(fields, curves, path):
    layout = [[name for name in fields for _ in range(2)], ["ratio"] * 3 + ["correlation"] * 3]
    figure, axes = plt.subplot_mosaic(layout, figsize=(9, 6), layout="constrained")
    for name, field in fields.items():
        slab = field[:, :, :4].mean(axis=2).clip(0.1)
        axes[name].imshow(slab.T, origin="lower", norm="log", vmin=0.1, vmax=30, cmap="magma")
        axes[name].set(title=name, xticks=[], yticks=[])
    for name, (k, ratio, correlation) in curves.items():
        axes["ratio"].semilogx(k, ratio, label=name)
        axes["correlation"].semilogx(k, correlation, label=name)
    for name, label in ("ratio", "P(k) / fine run's"), ("correlation", "correlation with fine run"):
        axes[name].axhline(1, color="gray", linewidth=0.5)
        axes[name].axvline(np.pi * COARSE / BOX, color="gray", ls=":", label="coarse Nyquist")
        axes[name].set(xlabel="k [h/Mpc]", ylabel=label, ylim=(0, None))
    axes["ratio"].legend()
    figure.savefig(path)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--power", metavar="FILE", help="a linear P(k) from CAMB or CLASS")
    parser.add_argument("--quick", action="store_true", help="train briefly, on one pair")
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    seeds, steps = (1, 60) if args.quick else (12, 1500)

    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    pairs = [[density(n, seed, args.power) for n in (COARSE, FINE)] for seed in range(seeds)]
    network, batch = Network(), random_batch(pairs, rng)
    print(f"step without accelerate: {step_time(train_step, network, *batch):.1f} ms")
    fastphys.torch.accelerate(network)
    print(f"step with accelerate: {step_time(train_step, network, *batch):.1f} ms")

    train_one_cycle(train_step, network, lambda: random_batch(pairs, rng), steps, peak_rate=5e-3)

    coarse, fine = (density(n, TEST_SEED, args.power) for n in (COARSE, FINE))
    with torch.no_grad():
        learnt = network(torch.tensor(coarse)[None, None])[0, 0].numpy()
    cubic = scipy.ndimage.zoom(coarse, 2, order=3, mode="grid-wrap", grid_mode=True)
    guesses = {"cubic interpolation": cubic, "network": learnt}
    curves = {name: compare(field, fine) for name, field in guesses.items()}
    for name, (_, ratio, correlation) in curves.items():  # means over the shells of k
        print(f"{name} P(k) error: {100 * np.abs(ratio - 1).mean():.1f} %")
        print(f"{name} correlation: {correlation.mean():.3f}")
    draw({**guesses, "fine run": fine}, curves, args.output / "super_resolution.png")


if __name__ == "__main__":
    main()
