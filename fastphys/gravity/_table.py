"""Particles packed for pair sums: a row for each quantity, sources first, in units near one.

The sources (particles with mass) fill slots from 0, and the targets that only feel them (tracers
or probes) follow from the next block. Lengths and masses are scaled by powers of two, which is
exact, so that any system of units fits float32 and the choice of scale changes no bit.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fastphys._core.arrays import Array, Real, round_up
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, carve, load, pointer
from fastphys._core.simd import absolute, lane_sum, like, maximum

#: Slots come in blocks: a whole number of vectors, and of cache lines, on every processor.
BLOCK = 16
X, Y, Z, MASS, EPS2, VX, VY, VZ = range(8)
#: Rows of the sums: three of acceleration and one of potential, for a slot's actions and again
#: for its reactions, which another thread may be adding to.
POTENTIAL, REACTION = 3, 4

#: What `pack` can find.
FINE, BAD_INPUT, NEEDS_FLOAT64 = 0, -1, -2

# With lengths up to 2^16 and masses from 2^-70, m / r^3 does not underflow float32. Overflow
# needs no such care, because it shows in the result.
_LENGTH_BITS, _MASS_BITS = 10, 20
LONGEST, _LIGHTEST, _LEAST_SOFTENING = 2.0**16, 2.0**-70, 2.0**-60
FAR = 2.0**17  # where empty slots sit, so that they meet no particle
_LINES_A_BLOCK = 2 * (8 + 8 + 1)  # at most: values, sums and origins


class Table(NamedTuple):
    values: Pointer  #: rows X to VZ
    sums: Pointer
    origin: Pointer  #: each slot's index in the caller's arrays
    pitch: int  #: slots in a row
    sources: int
    first_target: int
    end: int  #: of the targets
    length_scale: float
    mass_scale: float


def new_buffer(particles: int) -> Array:
    """Room for a table, in one allocation because small calls are ruled by overhead."""
    words = 8 * (2 + _LINES_A_BLOCK * (particles // BLOCK + 4))
    return np.empty(words)


@jitable
def scale_for(largest: float, bits: int) -> float:
    return math.ldexp(1.0, min(bits - math.frexp(largest)[1], 1000))


@jitable
def scales_of(extent: float, heaviest: float) -> tuple[float, float]:
    """The factors from lengths and from masses to a table's."""
    return scale_for(extent, _LENGTH_BITS), scale_for(heaviest, _MASS_BITS)


def underflows(lightest: float, least_softening: float) -> bool:
    """Whether a table's least mass or softening, of those above zero, is too small for float32."""
    return lightest < _LIGHTEST or least_softening < _LEAST_SOFTENING


@subroutine
def largest_magnitude(values: Pointer, count: int) -> float:
    """The largest magnitude among numbers, or NaN if one is not finite."""
    largest = poison = 0.0
    whole = count - count % 4
    if whole:
        most = spoilt = like(load(values, 0, 4), 0)
        for i in range(0, whole, 4):
            x = load(values, i, 4)
            most, spoilt = maximum(absolute(x), most), spoilt + (x - x)
        largest, poison = max(most[0], most[1], most[2], most[3]), lane_sum(spoilt)
    for i in range(whole, count):
        largest, poison = max(largest, abs(values[i])), poison + (values[i] - values[i])
    return largest + poison


@jitable
def _largest(array: Array) -> float:
    return largest_magnitude(pointer(array, 0), array.size)


class Packing(NamedTuple):
    view: Callable[[Array], Table]
    pack: Callable[[Array, Array, Array, Array, Array], int]
    place: Callable[[Table, Pointer, Pointer], bool]


@cache
def packing(real: Real) -> Packing:
    """The functions that fill and read a table of `real`s."""
    single = real is np.float32

    @jitable
    def view(buffer: Array) -> Table:
        """The table in a buffer, whose first cache line holds its counts and scales."""
        blocks = (buffer.size // 8 - 2) // _LINES_A_BLOCK
        blocks -= 1 - blocks % 2  # an odd pitch keeps the rows in different cache sets
        head = carve(buffer, 0, np.float64)
        sources, first_target, end = int(head[0]), int(head[1]), int(head[2])
        values, sums = carve(buffer, 1, real), carve(buffer, 1 + 16 * blocks, np.float64)
        origin = carve(buffer, 1 + 32 * blocks, np.intp)
        pitch = BLOCK * blocks
        return Table(values, sums, origin, pitch, sources, first_target, end, head[3], head[4])

    @subroutine
    def place(table: Table, sources: Pointer, targets: Pointer) -> bool:
        """Copy positions in. False if one is not finite, or has outgrown the table's scale."""
        fits = True
        for start, stop, points in (
            (np.intp(0), table.sources, sources),
            (table.first_target, table.end, targets),
        ):
            for slot in range(start, stop):
                for axis in range(3):
                    x = points[3 * table.origin[slot] + axis] * table.length_scale
                    table.values[axis * table.pitch + slot] = x
                    fits &= abs(x) < LONGEST
        return fits

    @jitable
    def fill(table: Table, slot: int, index: int, mass: float, eps: float) -> None:
        table.origin[slot] = index
        table.values[MASS * table.pitch + slot] = mass
        table.values[EPS2 * table.pitch + slot] = eps * eps

    @subroutine
    def pack(buffer: Array, positions: Array, masses: Array, softening: Array, at: Array) -> int:
        """Fill a buffer. The targets are `at`, or the tracers if `at` is empty.

        `softening` may go on past the particles, for the probes.
        """
        extent = _largest(positions) + _largest(at) + _largest(softening)
        heaviest = _largest(masses)
        if not extent + heaviest < np.inf:
            return BAD_INPUT
        count, mass_step, eps_step = len(positions), masses.size > 1, softening.size > 1
        sources, eps_count = 0, softening.size * eps_step
        for i in range(count):
            if masses[i * mass_step] < 0:
                return BAD_INPUT
            sources += masses[i * mass_step] > 0
        head = carve(buffer, 0, np.float64)
        head[0], head[1] = sources, round_up(sources, BLOCK)
        head[2] = head[1] + (len(at) if len(at) else count - sources)
        head[3], head[4] = scales_of(extent, heaviest)
        table = view(buffer)

        for end in table.first_target, round_up(table.end, BLOCK):  # pad each part's last block
            for row in range(VZ + 1 if end else 0):
                for slot in range(BLOCK):
                    table.values[row * table.pitch + end - BLOCK + slot] = FAR * (row <= Z)
        source, target, underflow = 0, table.first_target, False
        for i in range(count):
            mass = masses[i * mass_step] * table.mass_scale
            eps = softening[i * eps_step] * table.length_scale
            underflow |= 0 < eps < _LEAST_SOFTENING
            if masses[i * mass_step] > 0:
                underflow |= mass < _LIGHTEST
                fill(table, source, i, mass, eps)
                source += 1
            elif not len(at):
                fill(table, target, i, 0.0, eps)
                target += 1
        for i in range(len(at)):
            eps = softening[count + i] * table.length_scale if count + i < eps_count else 0.0
            fill(table, target + i, i, 0.0, eps)
        place(table, pointer(positions, 0), pointer(at if len(at) else positions, 0))
        return NEEDS_FLOAT64 if single and underflow else FINE

    return Packing(view, pack, place)
