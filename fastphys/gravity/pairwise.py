"""What solvers of softened pairs in vacuum have in common."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastphys._core.arrays import Array, read_only
from fastphys._core.device import to_host
from fastphys._core.inputs import as_choice, as_input, as_number, as_numbers, require_non_negative
from fastphys.gravity.softening import LAWS
from fastphys.gravity.solver import Solver


class PairSolver(Solver):
    def __init__(
        self, *, softening: ArrayLike = 0.0, kernel: str = "plummer", G: float = 1.0
    ) -> None:
        lengths = as_numbers(to_host(softening), "softening")
        if lengths.ndim > 1:
            raise ValueError(f"softening has shape {lengths.shape}; expected (N,) or one number")
        require_non_negative(lengths, "softening")
        self._each_softened = lengths.ndim == 1
        self._softening = as_input(np.array(lengths, np.float64, ndmin=1))
        self._kernel = as_choice(kernel, "kernel", LAWS)
        # Unsoftened, the laws are the same, and Plummer's has no core to test for.
        self._law = self._kernel if lengths.any() else "plummer"
        self._G = as_number(G, "G", positive=True)

    @property
    def softening(self) -> float | Array:
        """The Plummer-equivalent length, or one for each particle."""
        return read_only(self._softening) if self._each_softened else float(self._softening[0])

    @property
    def kernel(self) -> str:
        """``"plummer"`` or ``"spline"``."""
        return self._kernel

    @property
    def G(self) -> float:
        """Newton's constant, in the units of the input."""
        return self._G

    def _settings(self) -> dict[str, Any]:
        return {"softening": self.softening, "kernel": self.kernel, "G": self.G}

    def _require_count(self, count: int) -> None:
        if self._each_softened and len(self._softening) != count:
            raise ValueError(
                f"softening has shape {self._softening.shape}; expected ({count},), "
                "one for each particle, or one number"
            )
