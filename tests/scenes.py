"""Images with their optics, shared by the tests, the benchmarks and the manual's pictures."""

import numpy as np
from scipy import ndimage
from skimage import data, io

from fastphys import imaging


def gaussian(size, sigma, ndim=2):
    psf = np.exp(-((np.indices((size,) * ndim) - size // 2) ** 2).sum(axis=0) / (2 * sigma**2))
    return psf / psf.sum()


def diffusercam(folder):
    """A lensless camera's frame and PSF, less their dark level."""
    file = np.load(folder / "diffusercam.npz")
    dark = file["psf"][5:15, 5:15].mean()
    return [np.float32(file[name] - dark).clip(0) for name in ("capture", "psf")]


def dapi(folder):
    """A widefield stack, and the ideal PSF of its microscope."""
    optics = {"wavelength": 461, "numerical_aperture": 1.45, "refractive_index": 1.512}
    psf = imaging.widefield_psf((39, 81, 81), spacing=(300, 130, 130), **optics)
    return np.float32(io.imread(folder / "dapi_widefield.tif")), psf


def deep_field(folder):
    """The sky, DECam's PSFs spread over it, and a simulated exposure."""
    sky = 20 * np.float32(data.hubble_deep_field()[..., 1])
    psfs = np.load(folder / "decam_psf_grid.npz")["psfs"]
    op = imaging.VaryingPSF(psfs / psfs.sum(axis=(2, 3), keepdims=True), sky.shape)
    return sky, op, np.float32(np.random.default_rng(0).poisson(op.apply(sky).clip(0)))


def beads(count=14, depths=12, size=96):
    """Beads in a volume, a double-helix PSF whose lobes turn with depth, and a simulated image."""
    rng, (y, x) = np.random.default_rng(3), np.indices((21, 21)) - 10
    lobes = np.array([
        np.exp(-((y - 6 * np.sin(angle)) ** 2 + (x - 6 * np.cos(angle)) ** 2) / 4)
        for angle in np.arange(depths) * np.pi / depths
    ])  # fmt: skip
    volume = np.zeros((depths, size, size))
    volume[rng.integers(0, depths, count), *rng.integers(10, size - 10, (2, count))] = 200
    op = imaging.DepthPSF(lobes + lobes[:, ::-1, ::-1], (size, size))
    return volume, op, 1.0 * rng.poisson(op.apply(volume) + 1)


def defocused(transmission, defocus, wavelength, pixel_size, pupil=1):
    """Intensities, by the angular spectrum in air."""
    y, x = np.meshgrid(*(np.fft.fftfreq(n, pixel_size) for n in transmission.shape), indexing="ij")
    kz = 2 * np.pi * np.sqrt(wavelength**-2 - y * y - x * x + 0j)
    carry = np.exp(1j * np.multiply.outer(defocus, kz.real)) * (kz.imag == 0)
    return np.abs(np.fft.ifft2(np.fft.fft2(transmission) * pupil * carry)) ** 2


def defocused_cell():
    """A real cell's phase at 3 rad; 7 simulated planes of 1e4 photons a pixel; the optics."""
    phase = data.cell() / np.ptp(data.cell()) * 3
    optics = {"defocus": [-30, -10, -3, 0, 3, 10, 30], "wavelength": 0.55, "pixel_size": 0.107}
    stack = np.random.default_rng(0).poisson(1e4 * defocused(np.exp(1j * phase), **optics))
    return phase - phase.mean(), np.float32(stack), optics


def two_cuts(stack):
    """The middle plane, above a section along z that is to scale."""
    side = ndimage.zoom(stack[:, :, stack.shape[2] // 2], (300 / 130, 1), order=1)
    return np.vstack([stack[len(stack) // 2].T, side])


def by_depth(volume):
    """A volume from above, with a colour for each depth."""
    hues = np.linspace(0, 1.6 * np.pi, len(volume))[:, None] - np.arange(3) * 2 * np.pi / 3
    image = np.tensordot(ndimage.gaussian_filter(volume, (0, 1, 1)), 1 + np.cos(hues), (0, 0))
    return (image / 50).clip(0, 1)
