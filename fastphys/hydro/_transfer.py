"""Loops between blocks and ordinary arrays, and over all of the gas."""

from collections.abc import Callable
from functools import cache
from typing import Any

from fastphys._core.arrays import Array
from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer, pointer
from fastphys._core.threads import parallel, portion
from fastphys.hydro._bundles import Grid, bundle_at, surveyor
from fastphys.hydro._layout import DENSITY, PRESSURE, VELOCITY, Scheme

PUT, ADD, GET, MULTIPLY = range(4)


@cache
def transfer_loop(width: int) -> Callable[..., None]:
    """Put or add an array, times a scale, into a variable, get it out, or scale it; by pencils."""

    @jitable
    def move(
        action: int, lanes: Pointer, values: Pointer, step: int, count: int, scale: float
    ) -> None:
        if action == GET:
            for i in range(count):
                values[i * step] = lanes[i] * scale
        elif action == MULTIPLY:
            for i in range(width):
                lanes[i] *= scale
        elif action == ADD:
            for i in range(count):
                lanes[i] += values[i * step] * scale
        else:
            for i in range(width):
                lanes[i] = values[min(i, count - 1) * step] * scale

    def transfer(
        start: int, stop: int, arrays: Any, action: int, variable: int, field: Any
    ) -> None:
        grid, (memory, strides, scale) = Grid(*arrays), field
        length = grid.axes[2].length
        for number in range(start, stop):
            x, y = divmod(number, grid.axes[1].length)
            blocks, line = bundle_at(grid, 0, 2, number), x * strides[0] + y * strides[1]
            for z in range(0, length, width):
                lanes = pointer(blocks.cells, z // width * blocks.stride + variable * width)
                values = pointer(memory, line + z * strides[2])
                if strides[2] == 1 and z + width <= length:  # constants make this vector code
                    move(action, lanes, values, 1, width, scale)
                else:
                    move(action, lanes, values, strides[2], min(width, length - z), scale)

    return parallel(transfer)


@cache
def survey_loop(scheme: Scheme) -> Callable[..., None]:
    """Fill a row of findings for each item, which stands for an equal part of the gas."""
    survey = surveyor(scheme)

    def survey_parts(start: int, stop: int, arrays: Any, findings: Array) -> None:
        grid = Grid(*arrays)
        for part in range(start, stop):
            first, last = portion(part, len(findings), 0, grid.axes[2].bundles)
            for number in range(first, last):
                survey(grid, 2, number, pointer(findings[part], 0))

    return parallel(survey_parts)


@parallel
def sum_pencils(start: int, stop: int, arrays: Any, ndim: int, sums: Array) -> None:
    """Each pencil's mass, energy, momenta and masses of species, in the order of the variables."""
    grid = Grid(*arrays)
    width, per_pressure = grid.cells.shape[3], 1 / (grid.status[0].gamma - 1)
    for number in range(start, stop):
        blocks, total = bundle_at(grid, 0, 2, number), sums[number]
        for z in range(grid.axes[2].length):
            cell = pointer(blocks.cells, z // width * blocks.stride + z % width)
            rho, energy = 1.0 * cell[DENSITY * width], per_pressure * cell[PRESSURE * width]
            for variable in range(VELOCITY, len(total)):
                amount = rho * cell[variable * width]
                total[variable] += amount
                energy += amount * cell[variable * width] / 2 if variable < VELOCITY + ndim else 0
            total[DENSITY] += rho
            total[PRESSURE] += energy
