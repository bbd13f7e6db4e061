"""The fit of a thin sample, and of a pupil's aberrations, to defocused images."""

import math
from collections.abc import Callable

import numpy as np

from fastphys._core import fft
from fastphys._core.arrays import Array, real_of
from fastphys._core.fft.layout import copies
from fastphys._core.jit import kernel
from fastphys._core.memory import pointer
from fastphys._core.simd import like, sqrt
from fastphys._core.threads import parallel_python, thread_count, threads
from fastphys.imaging import optics
from fastphys.imaging._descent import minimised
from fastphys.imaging._elementwise import dot
from fastphys.imaging._problem import filled


@kernel
def _compare(wave: Array, amplitudes: Array, seen: Array) -> float:
    """Half the squared misfit of an image's flat wave, which is replaced by the gradient."""
    parts, total = pointer(wave, 0), 0.0
    for i in range(len(seen)):
        size = sqrt(parts[2 * i] * parts[2 * i] + parts[2 * i + 1] * parts[2 * i + 1])
        error = size - amplitudes[i] if seen[i] else like(size, 0)
        share, total = error / (size + like(size, 1e-20)), total + error * error
        parts[2 * i], parts[2 * i + 1] = parts[2 * i] * share, parts[2 * i + 1] * share
    return total / 2


def _phasor(angle: Array) -> Array:
    """exp(i angle), several times quicker than by NumPy's complex exponential."""
    result = np.empty(angle.shape, np.result_type(angle, np.complex64))
    result.real, result.imag = np.cos(angle), np.sin(angle)
    return result


class Fit:
    """The misfit of amplitudes, as a function of the sample's logarithm and the aberrations.

    Defocus shows long waves of phase only faintly. So the unknowns are changes from the present
    estimate, each wave scaled by how well a weak sample's would show.
    """

    def __init__(self, amplitudes: Array, turns: Array, pupil: Array, terms: Array) -> None:
        self._seen, self._real = np.isfinite(amplitudes), real_of(amplitudes)
        self._amplitudes = np.nan_to_num([*map(filled, amplitudes)], nan=1)
        self._turns, self._pupil, self._terms = turns, pupil, terms.astype(self._real)
        self._carry = pupil * _phasor((turns % math.tau).astype(self._real))
        self._half = np.s_[..., : pupil.shape[1] // 2 + 1]
        self._k = np.fft.fftfreq(pupil.shape[0])[:, None], np.fft.rfftfreq(pupil.shape[1])
        self._k2 = self._k[0] ** 2 + self._k[1] ** 2 + 1e-30  # in cycles a pixel
        self._is_odd = np.array([optics.zernike_orders(4 + j)[1] % 2 for j in range(len(terms))])
        self.logarithm = np.zeros(pupil.shape, self._carry.dtype)
        self.aberrations = np.zeros(len(terms))

    def _lens(self, aberrations: Array) -> Array:
        return _phasor(np.einsum("t,tyx->yx", aberrations.astype(self._real), self._terms))

    def _by_terms(self, modes: Array, slope: Array) -> Array:
        """The gradient of the aberrations that turn some `modes`, from theirs."""
        turning = np.ascontiguousarray((slope * modes.conj()).imag)
        return np.array([dot(term, turning) for term in self._terms]) / turning.size

    def _evaluate(self, logarithm: Array, lens: Array) -> tuple[float, Array, Array, Array]:
        """Half the squared misfit and its gradient; and the pupil's modes and their gradient."""
        sample = _phasor(logarithm.imag)
        sample *= np.exp(logarithm.real.clip(max=10))
        modes, count = fft.fftn(sample), len(self._carry)
        modes *= lens
        totals, backs = np.zeros(count), np.empty_like(self._carry)

        def compare(share: int, start: int, stop: int) -> None:
            with threads(each):
                for z in range(start, stop):
                    wave = fft.ifftn(np.multiply(modes, self._carry[z], out=backs[z]))
                    image = self._amplitudes[z].ravel(), self._seen[z].ravel()
                    totals[z] = _compare(wave.view(self._real), *image)
                    backs[z] = fft.fftn(wave, overwrite=True)
                    backs[z] *= self._carry[z].conj()

        each = max(thread_count() // count, 1)
        parallel_python(compare, count, 1e-8 * backs.size)
        back = backs.sum(axis=0)
        return float(totals.sum()), fft.ifftn(back * lens.conj()) * sample.conj(), modes, back

    def _gains(self, frees_amplitude: bool) -> list[Array]:
        turns, pupil = self._turns[self._half], self._pupil[self._half]
        of_phase, of_amplitude = (np.square(wave(turns)).sum(axis=0) for wave in (np.sin, np.cos))
        # A long wave also shows by shifting the sample's own pattern, by this many pixels.
        for image, shift in zip(self._amplitudes, turns / (np.pi * np.sqrt(self._k2))):
            slope2 = sum(np.mean((image - np.roll(image, 2, axis)) ** 2) for axis in (0, 1)) / 4
            of_phase += 1 / (1 / (slope2 * shift**2 + 1e-12) + 1 / (image.var() + 1e-12))
        gains = [pupil / np.sqrt(of_phase + 1e-9)]
        gains[0][0, 0] = 0
        return gains + [pupil / np.sqrt(of_amplitude + 0.1 * len(turns))] * frees_amplitude

    def start_from_transport(self, frees_amplitude: bool) -> None:
        """The long waves, from how light flows sideways, which is linear in a strong phase too
        (Teague 1983). Each image counts for the waves that it has not yet turned by a radian.
        """
        turns, shape = self._turns[self._half], self._pupil.shape
        modes = np.array([fft.rfftn(image**2) for image in self._amplitudes])
        weights = np.exp(-(turns**2))
        total, doubt = weights.sum(axis=0) + 1e-30, 0.01 * (1 - weights.min(axis=0)) ** 2 + 1e-12
        middle = (weights * turns).sum(axis=0) / total * frees_amplitude
        slopes = (weights * (turns - middle) * modes).sum(axis=0)
        slopes /= (weights * (turns - middle) ** 2).sum(axis=0) + doubt
        if frees_amplitude:
            focused = (weights * (modes - slopes * turns)).sum(axis=0) / (total + doubt)
            light = fft.irfftn(focused * self._pupil[self._half], shape).clip(0.05)
            self.logarithm += np.log(light) / 2
            flows = (fft.irfftn(1j * k * slopes, shape) / light for k in self._k)
            slopes = sum(-1j * k * fft.rfftn(flow) for k, flow in zip(self._k, flows)) / self._k2
        self.logarithm += 1j * fft.irfftn(-slopes / 2, shape)

    def _term_gains(self) -> Array:
        """A matrix that makes the terms independent: on long waves, many look alike."""
        sample = np.exp(self.logarithm)
        size = np.abs(fft.fftn(sample - sample.mean())) * math.sqrt(
            len(self._turns) / 2 / sample.size
        )
        strength = np.where(self._is_odd, min(self.logarithm.imag.std(), 1) / 2, 1)
        bends = (self._terms - self._terms[:, :1, :1]) * size * strength[:, None, None]
        values, vectors = np.linalg.eigh(np.tensordot(bends, bends, ((1, 2), (1, 2))))
        return vectors / np.sqrt(values + 1e-3)

    def improve(
        self, iterations: int, frees_amplitude: bool, frees_terms: bool, tick: Callable[[], object]
    ) -> None:
        """The mean amplitude is always free. Unknowns are orthonormal modes of each free field.

        A weak sample can hide odd aberrations, so the fit changes the two together.
        """
        shape, real, kind = self._pupil.shape, self._real, self._carry.dtype
        gains, norms = np.array(self._gains(frees_amplitude)), copies(shape[1]) / self._pupil.size
        to_modes, to_unknowns = ((gains * norms**power).astype(real) for power in (-0.5, 0.5))
        term_gains = self._term_gains() if frees_terms else np.zeros((len(self._terms), 0))
        mean_gain, fixed_lens = self._amplitudes.size**-0.5, self._lens(self.aberrations)

        def unpack(unknowns: Array) -> tuple[Array, Array, Array, Array]:
            """The logarithm and the aberrations; and if those are free, its modes and skew."""
            fields, (mean, *terms) = np.split(unknowns, [2 * gains.size])
            logarithm, changes = self.logarithm + real(mean * mean_gain), term_gains @ terms
            changed = fields.view(kind).reshape(gains.shape) * to_modes
            for part, field in zip((logarithm.imag, logarithm.real), fft.irfftn(changed, shape)):
                part += field
            modes = skew = logarithm
            if frees_terms:
                skew = self._lens(-changes * self._is_odd)
                modes = fft.fftn(logarithm) * skew
                logarithm = fft.ifftn(modes.copy())
            return logarithm, self.aberrations + changes, modes, skew

        def objective(unknowns: Array) -> tuple[float, Array]:
            logarithm, aberrations, modes, skew = unpack(unknowns)
            lens = self._lens(aberrations) if frees_terms else fixed_lens
            total, slope, *in_pupil = self._evaluate(logarithm, lens)
            by_terms = np.zeros(len(aberrations))
            if frees_terms:
                slope = fft.fftn(slope, overwrite=True)
                by_terms = self._by_terms(*in_pupil) - self._is_odd * self._by_terms(modes, slope)
                slope = fft.ifftn(slope * skew.conj())
            fields = fft.rfftn(np.array([slope.imag, slope.real][: len(gains)]), (1, 2))
            others = [slope.real.sum(dtype=np.float64) * mean_gain], by_terms @ term_gains
            parts = (fields * to_unknowns).ravel().view(real), *others
            return total, np.concatenate(parts, dtype=real, casting="same_kind")

        start = np.zeros(2 * gains.size + 1 + term_gains.shape[1], real)
        found = minimised(objective, start, iterations, tick)
        self.logarithm, self.aberrations, *_ = unpack(found)

    def misfit(self) -> float:
        squares = np.square(self._amplitudes * self._seen).sum(dtype=np.float64)
        total = self._evaluate(self.logarithm, self._lens(self.aberrations))[0]
        return math.sqrt(2 * total / squares)
