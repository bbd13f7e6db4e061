"""The loop over steps, and its care that a run's state is whole or known to be broken."""

import copy
import time as wall_clock
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from fastphys._core.errors import StepError
from fastphys._core.inputs import asks_to_stop
from fastphys._core.progress import progress_bar
from fastphys._core.ranks import ALONE, Ranks
from fastphys._core.slabs import Slabs
from fastphys.simulation.gas_stepper import GasStepper, can_undo
from fastphys.simulation.hdf5 import FilePath
from fastphys.simulation.orbits import run_orbits
from fastphys.simulation.schedule import Schedule, count_steps
from fastphys.simulation.signals import Signals
from fastphys.simulation.state import Physics, State
from fastphys.simulation.stepper import Stepper

Callback = Callable[[Any], Any] | None

#: Larger runs step in place, because a copy to fall back on would cost too much memory.
MOST_PARTICLES_TO_COPY = 2**22


class RunLoop(ABC):
    _physics: Physics
    _ranks: Ranks
    _state: State
    _stepper: Stepper
    #: Whether a user may hold the particles' arrays.
    _shared: bool
    #: What a step left half moved.
    _broken: set[str]

    @abstractmethod
    def save(self, path: FilePath) -> None: ...

    @property
    def time(self) -> float:
        """The time now; with a cosmology, the scale factor."""
        return self._state.time

    @property
    def _is_large(self) -> bool:
        return len(self._state.particles) > MOST_PARTICLES_TO_COPY

    def _count_particles(self) -> None:
        """Default ids go on from rank to rank."""
        self._first = Slabs.given(self._ranks, len(self._state.particles)).start

    def _require_whole(self) -> None:
        if self._broken:
            parts = " and ".join(sorted(self._broken))
            raise StepError(
                f"the step from time {self.time} was cut short and left the {parts} half moved; "
                f"load a checkpoint or assign new {parts}"
            )

    def _schedule(self, until: float, dt: float | None, steps: int | None) -> None:
        """Start a schedule, unless these arguments describe the one that is under way."""
        total, current = count_steps(self.time, until, dt, steps), self._state.schedule
        same_end = current is not None and current.until == until
        if current and same_end and current.total == count_steps(current.start, until, dt, steps):
            return
        schedule = None if until == self.time else Schedule(self.time, until, total)
        self._state = self._state._replace(schedule=schedule)

    def _run_schedule(
        self, signals: Signals, callback: Callback, checkpoint: FilePath | None, *settings: Any
    ) -> None:
        try:
            self._loop(signals, callback, checkpoint, *settings)
        except KeyboardInterrupt:
            if checkpoint is not None and not self._broken and self._ranks is ALONE:
                with signals.held():
                    self.save(checkpoint)
            raise

    def _loop(
        self,
        signals: Signals,
        callback: Callback,
        checkpoint: FilePath | None,
        interval: float,
        progress: bool | None,
    ) -> None:
        saved_at, stop, signalled, ranks = wall_clock.monotonic(), False, False, self._ranks
        self._refresh_external()
        self._count_particles()
        with progress_bar(progress if ranks.rank == 0 else False) as report:
            while (schedule := self._state.schedule) is not None and not (stop or signalled):
                is_due = wall_clock.monotonic() - saved_at > interval
                if checkpoint is not None and ranks.any(is_due):
                    self.save(checkpoint)
                    saved_at = wall_clock.monotonic()
                stop = self._advance(signals, callback)
                if ranks is not ALONE:  # which hold their signals, so that all stop at one step
                    stop, signalled = ranks.any(stop), ranks.any(signals.has_caught)
                    self._count_particles()
                if report:
                    done = (self.time - schedule.start) / (schedule.until - schedule.start)
                    report(done, f"{'a' if self._physics.cosmology else 't'} = {self.time:.4g}")
        if checkpoint is not None:
            self.save(checkpoint)
        if signalled:
            raise KeyboardInterrupt

    def _refresh_external(self) -> None:
        """The user's code may have changed what `external` returns."""
        if self._physics.external is not None:
            self._stepper.forget()

    def _advance(self, signals: Signals, callback: Callback) -> bool:
        """Take a step, or many small ones, and say whether the callback wants to stop."""
        state, stepper, is_large = self._state, self._stepper, self._is_large
        following = None if callback or state.gas else run_orbits(stepper, state)
        flows = isinstance(stepper, GasStepper) and not callback and stepper.can_flow(state)
        step = None if following or flows else stepper.plan(state)
        if step and not is_large and state.gas is None:
            following = stepper.take(state, *step, in_place=False)
        del state  # which would keep large particles alive
        with signals.held():  # a checkpoint between a step and its callback would skip the latter
            self._state = following or self._take_in_place(step, is_large)
            if callback is None:
                return False
            verdict = callback(self)
            self._refresh_external()
            return asks_to_stop(verdict)

    def _own_particles(self) -> None:
        """Give the state arrays that nobody else holds."""
        acceleration = self._stepper.recall(self._state)
        self._stepper.forget()
        self._state = self._state._replace(particles=copy.copy(self._state.particles))
        own = self._state.particles
        own._positions = own._positions.copy()  # one at a time, to keep the peak low
        own._velocities = own._velocities.copy()
        if acceleration is not None:
            self._stepper.remember(own._positions, acceleration)
        self._shared = False

    def _take_in_place(self, step: tuple[float, float] | None, is_large: bool) -> State:
        """A step that overwrites gas or large particles. Without a `step`, the gas takes many."""
        if is_large and (self._shared or self._physics.external is not None):
            self._own_particles()
        stepper, gas = self._stepper, self._state.gas
        at_risk = {"particles": is_large, "gas": gas is not None and not can_undo(gas)}
        self._broken = {name for name, holds in at_risk.items() if holds}
        if step is None:
            assert isinstance(stepper, GasStepper)
            state = stepper.flow(self._state)
        else:
            state = stepper.take(self._state, *step, in_place=is_large)
        self._broken = set()
        return state
