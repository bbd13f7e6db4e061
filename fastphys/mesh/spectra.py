"""Power spectra of fields."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastphys._core.arrays import Array, narrowed
from fastphys._core.device import module_of, moved
from fastphys._core.inputs import as_numbers, as_sides, require_finite
from fastphys._core.ranks import as_ranks, shared_real
from fastphys._core.slabs import Slabs
from fastphys.mesh._binning import Request
from fastphys.mesh._shells import shell_means
from fastphys.mesh.schemes import order_of


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Power in shells of |k|. An empty shell has no modes, and NaN for `k` and `power`."""

    k: Array  #: the mean |k| of each shell's modes
    power: Array  #: the mean of V |δ_k|², where δ_k is the mean of δ exp(-ikx)
    modes: Array  #: how many modes a shell holds; k and -k both count
    bins: Array  #: the shells' edges


def power_spectrum(
    field: ArrayLike,
    other: ArrayLike | None = None,
    *,
    box: ArrayLike,
    scheme: str | None = None,
    bins: ArrayLike | None = None,
    comm: Any = None,
) -> Spectrum:
    """The power of a periodic 1-, 2- or 3-D field, or its cross power with `other`.

    The field is taken as given, and is normally an overdensity. `scheme` names the assignment
    that made it, whose window is then divided out. `bins` is the shells' edges in k, each shell
    holding its lower edge and the last its upper one too; by default they are one fundamental
    wide, never empty, and end at the Nyquist wavenumber. The mean, at k = 0, is left out.
    With `comm`, each rank passes its slab along x, in rank order, and gets the whole spectrum.
    """
    with as_ranks(comm) as ranks:
        fields = {"field": as_numbers(field, "field", xp := module_of(field))}
        own = fields["field"].shape
        slabs = Slabs.given(ranks, own[0] if own else 0)
        shape = (slabs.planes, *own[1:])
        if not 1 <= len(own) <= 3 or math.prod(shape) < 2:
            raise ValueError(f"field has shape {own}; expected a grid of 1 to 3 axes")
        if other is not None:
            fields["other"] = as_numbers(other, "other", xp)
            if fields["other"].shape != own:
                raise ValueError(f"other has shape {fields['other'].shape}; expected {own}")
        order = 0 if scheme is None else order_of(scheme)
        request = Request(slabs, xp, shape, as_sides(box, len(shape)), order, len(fields))
        ranks.require_same(spectrum=request[2:])
        reals = [shared_real(ranks, values) for values in fields.values()]
        try:
            found = shell_means(fields.values, request, bins, np.result_type(*reals).type)
        except OverflowError:
            for name, values in fields.items():
                require_finite(values, name)
            ranks.wait()
            raise ValueError("the power of field overflows float64; expected other units") from None
    k, power = narrowed(found.k, reals[0]), narrowed(found.powers[0], reals[0])
    return Spectrum(*(moved(values, xp) for values in (k, power, found.modes, found.edges)))
