"""The waves that a blur nearly only scales: Fourier's if it wraps, and otherwise cosines."""

from functools import reduce
from typing import Any

import numpy as np

from fastphys._core import fft
from fastphys._core.arrays import Array, Real, Shape
from fastphys._core.fft.layout import copies
from fastphys._core.memory import pointer
from fastphys._core.threads import parallel, portion, share_count
from fastphys.imaging._elementwise import dot

_LEAST_BALANCE = 1e-5  # that is chosen: no real frame obeys its boundary better, noise or none
_ROBUSTNESS = 0.3  # at 1, cross-validation now and then smooths far too little (Lukas 2006)
#: A ratio's bin is the bits of its float32 but for so many, which leaves four bins an octave.
_DROPPED_BITS = 21
_BIN_MIDDLES = (2 * np.arange(255 * 4, dtype=np.int32) + 1 << _DROPPED_BITS - 1).view(np.float32)


def _is_even(psf: Array) -> bool:
    """Whether a PSF is its own mirror image about its centre along each axis, to rounding."""
    odd = np.pad(psf, [(0, 1 - size % 2) for size in psf.shape])
    return all(np.abs(odd - np.flip(odd, axis)).max() < 1e-14 for axis in range(psf.ndim))


def _autocorrelation(psf: Array) -> Array:
    spans = tuple(fft.quick_size(2 * size) for size in psf.shape)
    padded = np.pad(psf, [(0, span - size) for span, size in zip(spans, psf.shape)])
    return np.fft.fftshift(fft.irfftn(np.abs(fft.rfftn(padded)) ** 2, spans))


def _laid(taps: Array, axis: int, size: int, wraps: bool) -> Array:
    """Taps about place 0 of an axis that wraps, or their even part from 0 to `size`."""
    period, lines = size if wraps else 2 * size, taps.swapaxes(0, axis)
    places = (np.arange(len(lines)) - len(lines) // 2) % period
    if not wraps:
        lines = (lines.T * np.where(places % size, 0.5, 1).astype(taps.dtype)).T
        places = np.minimum(places, period - places)
    result = np.zeros((*taps.shape[:axis], size + (not wraps), *taps.shape[axis + 1 :]), taps.dtype)
    np.add.at(result.swapaxes(0, axis), places, lines)
    return result


@parallel
def _tally(start: int, stop: int, waves: Any, per_peak: float, modes: Array, sums: Array) -> None:
    """Each part's [bin, (modes, power)], by the ratio of gain to curvature. Arrays are in rows."""
    gain, curvature, copies = waves
    for part in range(start, stop):
        for row in range(*portion(part, len(sums), 0, len(modes))):
            for i in range(len(copies)):
                ratio = np.float32(gain[row, i] * per_peak / max(curvature[row, i], 1e-30))
                total = pointer(sums[part], 2 * (ratio.view(np.int32) >> _DROPPED_BITS))
                total[0] += copies[i]
                total[1] += copies[i] * (modes[row, i].real ** 2 + modes[row, i].imag ** 2)


class Waves:
    """`gain` is the mean square of the factor by which the blur scales each, and `curvature` the
    square of the Laplacian's.
    """

    def __init__(self, psf: Array, shape: Shape, boundary: str, real: Real) -> None:
        self._shape, self._wraps = shape, boundary == "wrap"
        self._response, is_even = self._transform(psf.astype(real)), _is_even(psf)
        #: Whether the blur does nothing but scale them.
        self.are_exact = self._wraps or (is_even and boundary == "reflect")
        if self._wraps or is_even:
            self.gain = np.abs(self._response)
            self.gain *= self.gain
        else:  # cosines see its mean over every reflection
            self.gain = self._transform(_autocorrelation(psf)).astype(real)
        self._peak = float(self.gain.max())
        np.maximum(self.gain, 1e-15 * self._peak, out=self.gain)
        periods = shape if self._wraps else tuple(2 * n for n in shape)
        halves = (np.pi * np.arange(n) / period for n, period in zip(self.gain.shape, periods))
        bends = np.ix_(*((2 * np.sin(half)).astype(real) ** 2 for half in halves))
        self.curvature: Array = reduce(np.add, bends)
        self.curvature *= self.curvature
        #: How many modes each along the last axis stands for.
        self._copies = (copies(shape[-1]) if self._wraps else np.ones(shape[-1])).astype(real)

    def _transform(self, taps: Array) -> Array:
        """One axis at a time, so that all but the last are small."""
        for axis, size in reversed(list(enumerate(self._shape))):
            taps = _laid(taps, axis, size, self._wraps)
            if not self._wraps:
                taps = fft.even_transform(taps, (axis,)).swapaxes(0, axis)[:size].swapaxes(0, axis)
            elif axis == taps.ndim - 1:
                taps = fft.rfftn(taps, (axis,))
            else:
                taps = fft.fftn(taps, (axis,), overwrite=True)
        return taps

    def filtered(self, modes: Array, weight: float) -> Array:
        """`modes`, in place, as they would be without the blur if the waves were exact."""
        stiffness = weight * self.curvature
        stiffness += self.gain
        modes *= np.reciprocal(stiffness, out=stiffness)
        if not self._wraps:
            return np.multiply(modes, self._response, out=modes)
        np.multiply(np.conjugate(modes, out=modes), self._response, out=modes)
        return np.conjugate(modes, out=modes)

    def forward(self, image: Array) -> Array:
        return fft.rfftn(image) if self._wraps else fft.cosine_transform(image)

    def inverse(self, modes: Array) -> Array:
        """It may overwrite `modes`."""
        if self._wraps:
            return fft.irfftn(modes, self._shape)
        return fft.cosine_transform(modes, inverse=True)

    def overlap(self, a: Array, b: Array) -> float:
        """Of two images, from their modes, up to a factor."""
        return dot(a * self._copies if self._wraps else a, b)

    def cross_validated(self, modes: Array) -> float:
        """The balance that best predicts each pixel from the rest (Golub, Heath & Wahba 1979)."""
        gain, curvature, rows = (
            x.reshape(-1, modes.shape[-1]) for x in (self.gain, self.curvature, modes)
        )
        sums = np.zeros((share_count(seconds := 2e-9 * modes.size), len(_BIN_MIDDLES), 2))
        _tally(len(sums), seconds, (gain, curvature, self._copies), 1 / self._peak, rows, sums)
        counts, power = sums.sum(axis=0).T
        (used,), balances = counts.nonzero(), np.geomspace(_LEAST_BALANCE, 1e6, 221)
        kept = 1 / (1 + balances[:, None] / _BIN_MIDDLES[used])
        terms = (kept**2, counts), ((1 - kept) ** 2, power), (1 - kept, counts)
        noise, misfit, freedom = (np.einsum("ij,j", x, y[used]) for x, y in terms)
        caution = _ROBUSTNESS + (1 - _ROBUSTNESS) * noise / counts.sum()
        scores = caution * misfit / (freedom + 1e-30) ** 2
        return self._peak * float(balances[::-1][scores[::-1].argmin()])
