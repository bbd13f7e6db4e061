"""SciPy's transforms, on the threads that the caller allows."""

import numpy as np

from fastphys._core.arrays import Array, Shape
from fastphys._core.ranks import ALONE
from fastphys._core.slabs import Slabs
from fastphys._core.threads import thread_count


def rfftn(field: Array, axes: Shape | None = None) -> Array:
    from scipy import fft

    return fft.rfftn(field, axes=axes, workers=thread_count())


def irfftn(modes: Array, shape: Shape) -> Array:
    """The inverse of `rfftn`. It may overwrite `modes`."""
    from scipy import fft

    return fft.irfftn(modes, shape, overwrite_x=True, workers=thread_count())


def fftn(wave: Array, axes: Shape | None = None, overwrite: bool = False) -> Array:
    from scipy import fft

    return fft.fftn(wave, axes=axes, overwrite_x=overwrite, workers=thread_count())


def ifftn(modes: Array) -> Array:
    """The inverse of `fftn`. It may overwrite `modes`."""
    from scipy import fft

    return fft.ifftn(modes, overwrite_x=True, workers=thread_count())


def cosine_transform(field: Array, inverse: bool = False) -> Array:
    """The orthonormal transform of a field that is mirrored in the faces of its box.

    The inverse may overwrite its input.
    """
    from scipy import fft

    transform = fft.idctn if inverse else fft.dctn
    return transform(field, norm="ortho", overwrite_x=inverse, workers=thread_count())


def even_transform(half: Array, axes: Shape) -> Array:
    """The transform of a field that is even along `axes`, from and to its points 0..n/2."""
    from scipy import fft

    return fft.dctn(half, type=1, axes=axes, overwrite_x=True, workers=thread_count())


def slab_rfftn(field: Array, slabs: Slabs) -> Array:
    """`rfftn` of a cube, from a rank's slab along x to its slab along ky."""
    from scipy import fft

    if slabs.ranks is ALONE:
        return rfftn(field)
    modes = _transposed(fft.rfft2(field, workers=thread_count()), slabs)
    return fft.fft(modes, axis=0, overwrite_x=True, workers=thread_count())


def slab_irfftn(modes: Array, slabs: Slabs) -> Array:
    """The inverse of `slab_rfftn`. It may overwrite `modes`."""
    from scipy import fft

    if slabs.ranks is ALONE:
        return irfftn(modes, (slabs.planes,) * 3)
    modes = fft.ifft(modes, axis=0, overwrite_x=True, workers=thread_count())
    modes = _transposed(modes.swapaxes(0, 1), slabs).swapaxes(0, 1)
    return fft.irfft2(modes, (slabs.planes,) * 2, overwrite_x=True, workers=thread_count())


def _transposed(values: Array, slabs: Slabs) -> Array:
    """From a slab along the first axis to one along the second."""
    result = np.empty((slabs.planes, slabs.thickness, values.shape[2]), values.dtype)
    parts = [(rank, part.swapaxes(0, 1)) for rank, part in slabs.parts(values.swapaxes(0, 1))]
    slabs.ranks.exchange(parts, slabs.parts(result))
    return result


def quick_size(least: int) -> int:
    """The smallest even size from `least` up that has only small prime factors."""
    from scipy import fft

    return 2 * fft.next_fast_len(-(-least // 2), real=True)
