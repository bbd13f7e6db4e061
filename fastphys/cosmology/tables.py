"""Tables of the linear power spectrum."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastphys._core.arrays import Array
from fastphys._core.inputs import as_numbers, require_non_negative


def power_function(table: Any, lowest: float, highest: float) -> Callable[[Array], Array]:
    """P(k) from ``(k, P)`` or a file, interpolated in logarithms, for k in the given range."""
    is_file = isinstance(table, str | os.PathLike)
    name = f"the table in {table}" if is_file else "power"
    columns = as_numbers(_read_rows(Path(table)).T if is_file else table, name).astype(np.float64)
    if columns.ndim != 2 or len(columns) != 2 or columns.shape[1] < 2:
        raise ValueError(f"{name} has shape {columns.shape}; expected (k, P) of two or more rows")
    require_non_negative(columns[0], f"{name}: k")
    require_non_negative(columns[1], f"{name}: P")
    k, power = columns[:, ::-1] if columns[0, 0] > columns[0, -1] else columns
    if (stalls := np.diff(k) <= 0).any():
        raise ValueError(
            f"{name} repeats or turns back at k = {k[1:][stalls][0]:g}; expected one spectrum"
        )
    first = k[k > 0][0]
    if first > lowest * (1 + 1e-9) or k[-1] < highest * (1 - 1e-9):
        raise ValueError(
            f"{name} covers k = {first:.4g} to {k[-1]:.4g} h/Mpc; "
            f"this box and n need {lowest:.4g} to {highest:.4g}"
        )
    log_k, log_power = np.log(k[k > 0]), np.log(np.maximum(power[k > 0], 1e-300))
    return lambda wavenumbers: np.exp(np.interp(np.log(wavenumbers), log_k, log_power))


def _read_rows(path: Path) -> Array:
    """Two columns of numbers, under any titles, split by spaces, commas or semicolons."""
    rows: list[list[float]] = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        text = line.partition("#")[0]
        cells = text.split(";" if ";" in text else "," if "," in text else None)
        cells = [cell for cell in (cell.strip().strip('"') for cell in cells) if cell]
        try:
            row = [float(cell) for cell in cells]
        except ValueError:
            if not rows and cells[0][0] not in "0123456789.":
                continue
            row = []
        if len(row) == 2:
            rows.append(row)
        elif cells:
            raise ValueError(
                f"{path}, line {number}, is {line.strip()[:80]!r}; expected two numbers with "
                "decimal points: k in h/Mpc and P in (Mpc/h)^3"
            )
    if not rows:
        raise ValueError(f"{path} has no rows of numbers; expected k and P as UTF-8 text")
    return np.array(rows)
