"""What the kernels of a tree walk share."""

from typing import Any, NamedTuple

from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer, pointer
from fastphys.gravity._moments import CELL

#: A list's entry is a node's number times this, plus that of a periodic image; 0 is unshifted.
IMAGES = 32
#: Particles in a leaf, or in a node whose pairs are summed.
MOST_AT_ONCE = 128


class Style(NamedTuple):
    """All that a walk is compiled for."""

    order: int
    law: str
    each_softened: bool
    periodic: bool


class Rules(NamedTuple):
    eps2: float  #: where all particles have the same
    cutoff: float  #: of the short range in a periodic box
    reach: float  #: beyond which it is too weak to matter
    widest: float  #: both radii of an interaction, over its distance: the series diverges at one
    rounding: float  #: of a place in float32, in radii of a leaf, over the tolerance
    allowance: float  #: an interaction's squared relative errors, summed over its targets
    blur: float  #: its widest range of squared softenings, over the squared distance
    wants_potential: bool


class Scene(NamedTuple):
    points: Pointer  #: a row for each of x, y, z and mass, and for squared softenings that differ
    pitch: int
    links: Pointer
    cells: Pointer
    moments: Pointer
    least_eps2: Pointer  #: of each node
    shifts: Pointer  #: a row like a cell's for each image
    images: int
    rules: Rules


class Target(NamedTuple):
    """A node, or a single particle, on which sources act."""

    centre: tuple[float, float, float]
    radius: float
    weight: float  #: the sum over its particles of one over the squared acceleration
    least_eps2: float
    most_eps2: float
    start: int
    stop: int


@jitable
def scene_of(arrays: Any) -> Scene:
    points, links, cells, moments, least_eps2, shifts, rules = arrays
    return Scene(
        pointer(points, 0),
        points.shape[1],
        pointer(links, 0),
        pointer(cells, 0),
        pointer(moments, 0),
        pointer(least_eps2, 0),
        pointer(shifts, 0),
        len(shifts),
        Rules(*rules),
    )


@jitable
def link_of(scene: Scene, entry: int) -> Pointer:
    return pointer(scene.links, entry // IMAGES * 4)


@jitable
def cell_of(scene: Scene, entry: int) -> Pointer:
    return pointer(scene.cells, entry // IMAGES * CELL)


@jitable
def shift_of(scene: Scene, entry: int) -> Pointer:
    return pointer(scene.shifts, entry % IMAGES * CELL)
