"""Label each pixel of a four-band image: spheroid, disc, irregular, point source or background.

The network is a U-Net of batch-norm, convolution and ReLU blocks, as in Morpheus (Hausen and
Robertson 2020), but far smaller. Its training and test fields are simulated, and blurred with
`fp.imaging`; a pixel's true label is the kind of source that gives it the most light. The galaxies
are toys, so for science on a real image, first make `source` and `simulate` resemble that survey.

The labels of your FITS image, or else of a simulated one, go into morphology_labels.fits.
"""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from astropy.io import fits
from astropy.stats import sigma_clipped_stats
from astropy.wcs import WCS
from matplotlib.colors import ListedColormap
from torch import nn
from training import step_time, train_one_cycle

import fastphys as fp
import fastphys.torch

CLASSES = ["background", "spheroid", "disc", "irregular", "point source"]
FIELD, STAMP, PATCH, BATCH = 192, 49, 48, 8  # three sides in pixels, and the patches in a step
MARGIN = 24  # the network sees 23 pixels to each side; a multiple of 4, as it halves twice


def source(kind, rng):
    """A stamp (4, STAMP, STAMP) before blurring, blue to red, in units of the sky's noise."""
    y, x = np.indices((STAMP, STAMP)) - STAMP // 2 - rng.uniform(-0.5, 0.5, (2, 1, 1))
    size, flattening = rng.uniform(2, 5), rng.uniform(0.55 if kind == "spheroid" else 0.3, 1)
    turned = (x + 1j * y) * np.exp(2j * np.pi * rng.random())
    place = (turned.real + 1j * turned.imag / flattening) / size  # in half-light radii
    radius = np.abs(place)
    if kind == "spheroid":  # de Vaucouleurs' law
        light = np.exp(-7.67 * np.hypot(radius, 0.1) ** 0.25)
    elif kind == "disc":  # exponential, with two spiral arms
        arms = np.cos(2 * np.angle(place) - 4 * np.log(radius + 0.1))
        light = np.exp(-1.68 * radius) * (1 + rng.uniform(0, 0.6) * arms)
    elif kind == "irregular":  # clumps in a faint envelope
        clumps = rng.normal(0, 0.7, (rng.integers(3, 8), 2)) @ [1, 1j]
        light = sum(rng.uniform(0.3, 1) * np.exp(-12 * abs(place - at) ** 2) for at in clumps)
        light += 0.15 * np.exp(-0.5 * radius**2)
    else:
        light = np.maximum(1 - abs(x), 0) * np.maximum(1 - abs(y), 0)
    light *= np.clip(STAMP // 2 - np.hypot(x, y), 0, 8)  # fades out before the stamp's edge
    redness = rng.normal({"spheroid": 0.3, "disc": 0.1, "irregular": -0.1}.get(kind, 0.1), 0.2)
    flux = 10 ** rng.uniform(2.3, 3.5) * np.exp(redness * np.linspace(-1.5, 1.5, 4))
    return flux[:, None, None] * light / light.sum()


def simulate(rng):
    """A noisy field (4, FIELD, FIELD), and its true labels."""
    scene = np.zeros((len(CLASSES), 4, FIELD + STAMP, FIELD + STAMP), np.float32)
    for label in rng.integers(1, len(CLASSES), rng.integers(15, 40)):
        y, x = rng.integers(FIELD, size=2)
        scene[label, :, y : y + STAMP, x : x + STAMP] += source(CLASSES[label], rng)
    radius = np.hypot(*np.indices((15, 15)) - 7)
    for band, width in enumerate(rng.uniform(1.8, 2.6) * np.linspace(0.85, 1.15, 4)):
        psf = (1 + (radius / width) ** 2) ** -3  # Moffat's profile, wider in the red
        blur = fp.imaging.PSF(psf / psf.sum(), scene.shape[2:])
        scene[1:, band] = blur.apply(scene[1:, band])
    scene = scene[..., STAMP // 2 :, STAMP // 2 :][..., :FIELD, :FIELD]
    image, light = scene.sum(axis=0), scene.mean(axis=1)
    light[0] = 1  # a pixel is background unless some kind of source outshines the noise
    return np.float32(rng.normal(image, np.sqrt(1 + image / 50))), light.argmax(axis=0)


def prepare(image):
    """Each band less its sky, in units of its noise, on a soft log scale. NaN becomes sky."""
    image = np.ma.masked_invalid(image)
    _, sky, noise = sigma_clipped_stats(image, axis=(1, 2))
    if not np.all(noise > 0):
        raise SystemExit(f"the bands' noise is {noise}; expected a noisy sky in each")
    scaled = ((image - sky[:, None, None]) / noise[:, None, None]).filled(0)
    return torch.tensor(np.arcsinh(scaled / 3), dtype=torch.float32)


def blocks(*widths):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2 = blocks(4, 16, 16), blocks(16, 32, 32)
        self.bottom = blocks(32, 64, 32)
        self.up2, self.up1 = blocks(64, 32, 16), blocks(32, 16, 16)
        self.last = nn.Conv2d(16, len(CLASSES), 1)
        self.halve, self.twice = nn.MaxPool2d(2), nn.Upsample(scale_factor=2)

    def forward(self, x):
        full = self.down1(x)
        half = self.down2(self.halve(full))
        half = self.up2(torch.cat([half, self.twice(self.bottom(self.halve(half)))], dim=1))
        return self.last(self.up1(torch.cat([full, self.twice(half)], dim=1)))


def patches(fields, rng):
    """Random cuts of the fields, and of their labels."""
    images, labels = [], []
    for index in rng.integers(len(fields), size=BATCH):
        (y, x), turns = rng.integers(FIELD - PATCH, size=2), int(rng.integers(4))
        for cuts, whole in zip((images, labels), fields[index]):
            cuts.append(whole[..., y : y + PATCH, x : x + PATCH].rot90(turns, (-2, -1)))
    return torch.stack(images), torch.stack(labels)


def train_step(network, optimiser, images, labels):
    weights = torch.tensor([0.3, 1, 1, 1, 1])  # most pixels are background
    loss = nn.functional.cross_entropy(network(images), labels, weights)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


@torch.no_grad()
def classify(network, image, tile):
    """Probabilities (5, H, W). Tiles overlap by all that a pixel sees, so they leave no seams."""
    (height, width), tile = image.shape[1:], tile + -tile % 4
    padded = nn.functional.pad(prepare(image), (0, -width % 4, 0, -height % 4))
    result = torch.empty(len(CLASSES), *padded.shape[1:])
    for y, x in itertools.product(range(0, height, tile), range(0, width, tile)):
        top, left = max(y - MARGIN, 0), max(x - MARGIN, 0)
        scores = network(padded[None, :, top : y + tile + MARGIN, left : x + tile + MARGIN])[0]
        inner = scores[:, y - top :, x - left :][:, :tile, :tile]
        result[:, y : y + tile, x : x + tile] = inner.softmax(dim=0)
    return result[:, :height, :width].numpy()


def read_bands(paths):
    """Four bands from a cube, from extensions or from four files, and their sky coordinates."""
    bands, headers = [], []
    for path in paths:
        with fits.open(path) as file:
            for part in file:
                if part.is_image and len(part.shape) >= 2 and part.name not in ("ERR", "DQ", "WHT"):
                    bands += list(np.array(part.data, float).reshape(-1, *part.shape[-2:]))
                    headers.append(WCS(part.header, file).celestial.to_header(relax=True))
    shapes = [band.shape for band in bands]
    if len(shapes) != 4 or len(set(shapes)) != 1:
        raise SystemExit(f"found {len(shapes)} bands, of shapes {set(shapes)}; expected 4 alike")
    return np.stack(bands), headers[0]


def draw(image, maps, path):
    figure, axes = plt.subplots(1, 1 + len(maps), figsize=(9, 3.6), layout="constrained")
    colours = ListedColormap(["white", "C3", "C0", "C2", "black"])
    axes[0].imshow(np.dstack(prepare(image).numpy()[[3, 2, 0]] / 3).clip(0, 1), origin="lower")
    for ax, labels in zip(axes[1:], maps.values()):
        ax.imshow(labels, cmap=colours, vmin=0, vmax=4, origin="lower", interpolation="nearest")
    for ax, title in zip(axes, ["image", *maps]):
        ax.set(title=title, xticks=[], yticks=[])
    keys = [plt.Rectangle((0, 0), 1, 1, fc=colour, ec="gray") for colour in colours.colors]
    figure.legend(keys, CLASSES, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", help="FITS, with four bands in all, from blue to red")
    parser.add_argument("--tile", type=int, default=512, help="a tile's side, in pixels")
    parser.add_argument("--quick", action="store_true", help="train briefly, on a few fields")
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER")
    args = parser.parse_args()
    if args.tile < 1:
        parser.error(f"--tile is {args.tile}; expected a positive number")
    args.output.mkdir(parents=True, exist_ok=True)
    steps, training_count, test_count = (220, 24, 8) if args.quick else (3000, 250, 40)
    own, header = read_bands(args.files) if args.files else (None, None)

    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    simulated = (simulate(rng) for _ in range(training_count))
    fields = [(prepare(image), torch.tensor(labels)) for image, labels in simulated]
    network, batch = UNet(), patches(fields, rng)
    print(f"step without accelerate: {step_time(train_step, network, *batch):.1f} ms")
    fastphys.torch.accelerate(network)
    print(f"step with accelerate: {step_time(train_step, network, *batch):.1f} ms")

    train_one_cycle(train_step, network, lambda: patches(fields, rng), steps, peak_rate=6e-3)
    network.eval()  # batch norm now uses fixed statistics, not each tile's own

    rng = np.random.default_rng(1000)  # for the test, and nothing else
    images, truth = map(np.array, zip(*(simulate(rng) for _ in range(test_count))))
    found = np.array([classify(network, image, args.tile).argmax(axis=0) for image in images])
    for label, name in enumerate(CLASSES):  # intersection over union
        true, said = truth == label, found == label
        print(f"{name} IoU: {np.sum(true & said) / np.sum(true | said):.3f}")

    image, maps = (images[0], {"truth": truth[0]}) if own is None else (own, {})
    probabilities = classify(network, image, args.tile)
    labels = fits.PrimaryHDU(np.uint8(probabilities.argmax(axis=0)), header)
    labels.header.update({f"CLASS{label}": name for label, name in enumerate(CLASSES)})
    planes = [fits.ImageHDU(plane, header, name) for plane, name in zip(probabilities, CLASSES)]
    fits.HDUList([labels, *planes]).writeto(args.output / "morphology_labels.fits", overwrite=True)
    draw(image, {**maps, "network": labels.data}, args.output / "morphology.png")


if __name__ == "__main__":
    main()
