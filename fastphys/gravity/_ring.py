"""Direct sums on several ranks: every other rank's particles visit, a bounded number at a time."""

from collections.abc import Iterator

import numpy as np

from fastphys._core.arrays import Array
from fastphys._core.inputs import as_input
from fastphys._core.ranks import Ranks, shared_real
from fastphys.gravity._encounters import encounter_rates

_MOST_VISITORS = 2**14


def visitors(
    ranks: Ranks, vectors: tuple[Array, ...], masses: Array, softening: Array
) -> Iterator[tuple[list[Array], Array, Array]]:
    """Others' (N, 3) `vectors`, of one dtype, with a mass and a softening for each particle."""
    counts, count = ranks.gather(len(vectors[0])), len(vectors[0])
    numbers = [np.broadcast_to(x.astype(np.float64), count) for x in (masses, softening)]
    own = [*vectors, *numbers]
    for turn in range(1, ranks.size):
        host, sender = (ranks.rank + turn) % ranks.size, (ranks.rank - turn) % ranks.size
        for first in range(0, max(counts), _MOST_VISITORS):
            rows = min(max(counts[sender] - first, 0), _MOST_VISITORS)
            theirs = [np.empty((rows, *x.shape[1:]), x.dtype) for x in own]
            sent = [(host, x[first : first + _MOST_VISITORS]) for x in own]
            ranks.exchange(sent, [(sender, x) for x in theirs])
            if rows:
                yield theirs[:-2], theirs[-2], theirs[-1]


def rates_among_ranks(
    ranks: Ranks, motion: tuple[Array, Array], masses: Array, softening: Array, G: float
) -> Array:
    """`encounter_rates`. Tides add up over the visits, and of fly-bys the quickest counts."""
    real, count = shared_real(ranks, motion[0]), len(motion[0])
    own = tuple(as_input(x, real) for x in motion)

    def parts(x: Array, v: Array, m: Array, eps: Array) -> tuple[Array, Array]:
        still, moving = encounter_rates(x, 0 * v, m, eps, G), encounter_rates(x, v, m, eps, 0.0)
        return still[len(x) - count :], moving[len(x) - count :]

    tides, flyby = parts(own[0], own[1], masses, softening) if count else (np.zeros(0), np.zeros(0))
    tracers = *own, np.zeros(count), np.broadcast_to(softening, count)
    for theirs, m, eps in visitors(ranks, own, masses, softening):
        more, quickest = parts(*map(np.concatenate, zip((*theirs, m, eps), tracers)))
        tides, flyby = tides + more, np.maximum(flyby, quickest)
    return tides + flyby
