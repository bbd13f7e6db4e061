"""A run: particles, what moves them, and the loop over steps."""

import time as wall_clock
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fastphys._background import Cosmology
from fastphys._background.cosmology import LATEST
from fastphys._core.errors import StepError
from fastphys._core.inputs import as_choice, as_number, as_numbers, require_finite
from fastphys._core.progress import progress_bar
from fastphys.gravity import Direct, Solver
from fastphys.simulation import restart
from fastphys.simulation.hdf5 import FilePath, require_writable
from fastphys.simulation.orbits import run_orbits
from fastphys.simulation.particles import Particles, as_box
from fastphys.simulation.schedule import INTEGRATORS, Schedule, count_steps
from fastphys.simulation.signals import Signals
from fastphys.simulation.stepper import External, Physics, State, Stepper

CHECKPOINT_SECONDS = 600.0
#: Larger runs step in place, because a copy to fall back on would cost too much memory.
MOST_PARTICLES_TO_COPY = 2**22


class Simulation:
    """Particles that move under `gravity` and an `external` field.

    ``external(positions, time)`` returns accelerations for (N, 3) points. `integrator` is
    ``"leapfrog"`` or ``"fourth"``; both are symplectic. With a `cosmology`, time is the scale
    factor, positions are in comoving Mpc/h and velocities in peculiar km/s, and the particles
    stand for all the matter in a periodic box.
    """

    def __init__(
        self,
        particles: Particles | None = None,
        gas: None = None,
        gravity: Solver | None = None,
        *,
        external: External | None = None,
        integrator: str = "leapfrog",
        cosmology: Cosmology | None = None,
        time: float = 0.0,
    ) -> None:
        for name, value, fits, expected in (
            ("gas", gas, False, "None; pass a solver as gravity=..."),
            ("gravity", gravity, isinstance(gravity, Solver), "a solver from fastphys.gravity"),
            ("external", external, callable(external), "a function of positions and time"),
            ("cosmology", cosmology, isinstance(cosmology, Cosmology), "a Cosmology"),
        ):
            if value is not None and not fits:
                raise TypeError(f"{name} is a {type(value).__name__}; expected {expected}")
        if cosmology is not None and gravity is not None and gravity._period is None:
            raise ValueError(f"gravity is {gravity}; a cosmology expects a periodic solver")
        integrator = as_choice(integrator, "integrator", INTEGRATORS)
        self._physics = Physics(gravity, external, integrator, cosmology)
        self._stepper = Stepper(self._physics)
        start = self._as_time(time, "time")
        self._state = State(self._as_own(particles, start), start)
        self._shared = True  # whether a user may hold the state's arrays
        self._broken = False

    def _as_time(self, value: float, name: str) -> float:
        time = as_number(value, name)
        if self.cosmology is not None and not 0 < time <= LATEST:
            raise ValueError(f"{name} is {time}; expected a scale factor above 0, up to {LATEST:g}")
        return time

    def _as_own(self, particles: Any, time: float) -> Particles:
        if not isinstance(particles, Particles):
            raise TypeError(f"particles is a {type(particles).__name__}; expected Particles")
        if isinstance(self.gravity, Direct):
            self.gravity._require_count(len(particles))
        arrays = particles._positions, particles._velocities, particles._masses, particles._ids
        return Particles._adopt(*arrays, as_box(self._physics.period) or particles.box, time)

    def _require_whole(self) -> None:
        if self._broken:
            raise StepError(
                f"the step from time {self.time} was cut short and left the particles half moved; "
                "load a checkpoint or assign new particles"
            )

    @property
    def particles(self) -> Particles:
        """The particles now, which later steps leave unchanged. Assign to replace them."""
        self._require_whole()
        self._shared = True
        return self._state.particles

    @particles.setter
    def particles(self, particles: Particles) -> None:
        self._state = self._state._replace(particles=self._as_own(particles, self.time))
        self._shared, self._broken = True, False
        self._stepper.forget()

    @property
    def gas(self) -> None:
        return None

    @property
    def gravity(self) -> Solver | None:
        return self._physics.gravity

    @property
    def cosmology(self) -> Cosmology | None:
        return self._physics.cosmology

    @property
    def time(self) -> float:
        return self._state.time

    @property
    def last_dt(self) -> float | None:
        """The last step, negative if it went backwards; None before the first."""
        return self._state.last_dt

    def run(
        self,
        until: float,
        *,
        dt: float | None = None,
        steps: int | None = None,
        callback: Callable[[Self], Any] | None = None,
        checkpoint: FilePath | None = None,
        progress: bool | None = None,
    ) -> None:
        """Step to the time `until` exactly, forwards or backwards.

        Steps are equal if `dt` (the longest step) or `steps` is given, and otherwise chosen for
        accuracy. ``callback(simulation)`` runs after each step, may assign the particles, and
        stops the run by returning True. `checkpoint` is a path that is saved every ten minutes,
        at the end, and on Ctrl-C or SIGTERM. The same call takes up a run that was stopped.
        """
        self._require_whole()
        if callback is not None and not callable(callback):
            raise TypeError(f"callback is a {type(callback).__name__}; expected a function")
        if checkpoint is not None:
            require_writable(checkpoint)
        self._schedule(self._as_time(until, "until"), dt, steps)
        large = len(self._state.particles) > MOST_PARTICLES_TO_COPY
        with Signals(large or checkpoint is not None) as signals:
            try:
                self._loop(signals, callback, checkpoint, progress)
            except KeyboardInterrupt:
                if checkpoint is not None and not self._broken:
                    with signals.held():
                        self.save(checkpoint)
                raise

    def _schedule(self, until: float, dt: float | None, steps: int | None) -> None:
        """Start a schedule, unless these arguments describe the one that is under way."""
        total, current = count_steps(self.time, until, dt, steps), self._state.schedule
        same_end = current is not None and current.until == until
        if current and same_end and current.total == count_steps(current.start, until, dt, steps):
            return
        schedule = None if until == self.time else Schedule(self.time, until, total)
        self._state = self._state._replace(schedule=schedule)

    def _loop(
        self,
        signals: Signals,
        callback: Callable[[Self], Any] | None,
        checkpoint: FilePath | None,
        progress: bool | None,
    ) -> None:
        saved_at, stop = wall_clock.monotonic(), False
        self._refresh_external()
        with progress_bar(progress) as report:
            while (schedule := self._state.schedule) is not None and not stop:
                if (
                    checkpoint is not None
                    and wall_clock.monotonic() - saved_at > CHECKPOINT_SECONDS
                ):
                    self.save(checkpoint)
                    saved_at = wall_clock.monotonic()
                stop = self._advance(signals, callback)
                if report:
                    done = (self.time - schedule.start) / (schedule.until - schedule.start)
                    report(done, f"{'a' if self.cosmology else 't'} = {self.time:.4g}")
        if checkpoint is not None:
            self.save(checkpoint)

    def _refresh_external(self) -> None:
        """The user's code may have changed what `external` returns."""
        if self._physics.external is not None:
            self._stepper.forget()

    def _advance(self, signals: Signals, callback: Callable[[Self], Any] | None) -> bool:
        """Take a step, or many small ones, and say whether the callback wants to stop."""
        stepper, in_place = self._stepper, len(self._state.particles) > MOST_PARTICLES_TO_COPY
        following = None if callback else run_orbits(stepper, self._state)
        step = None if following else stepper.plan(self._state)
        if step and not in_place:
            following = stepper.take(self._state, *step, in_place=False)
        with signals.held():  # a checkpoint between a step and its callback would skip the latter
            self._state = following or self._take_in_place(*step)  # type: ignore[misc]
            if callback is None:
                return False
            verdict = callback(self)
            self._refresh_external()
            return isinstance(verdict, bool | np.bool_) and bool(verdict)

    def _take_in_place(self, dt: float, end: float) -> State:
        if self._shared or self._physics.external is not None:
            acceleration = self._stepper.recall(self._state)
            self._stepper.forget()
            self._state = self._state._replace(
                particles=self._as_own(self._state.particles, self.time)
            )
            own = self._state.particles
            own._positions = own._positions.copy()  # one at a time, to keep the peak low
            own._velocities = own._velocities.copy()
            if acceleration is not None:
                self._stepper.remember(own._positions, acceleration)
            del acceleration
        self._shared, self._broken = False, True
        state = self._stepper.take(self._state, dt, end, in_place=True)
        self._broken = False
        return state

    def energy(self) -> float:
        """Kinetic plus softened potential energy, with ``external.potential(positions, time)``."""
        self._require_whole()
        particles, external = self._state.particles, self._physics.external
        if self.cosmology is not None:
            raise ValueError("energy is not conserved in an expanding box, and so is not defined")
        velocities = particles._velocities
        per_mass = np.einsum("ij,ij->i", velocities, velocities, dtype=np.float64) / 2
        if external is not None:
            if (depth := getattr(external, "potential", None)) is None:
                raise TypeError("external has no potential(positions, time), which energy needs")
            name = "external.potential's result"
            potential = as_numbers(depth(particles.positions, self.time), name)
            if potential.shape != per_mass.shape:
                raise ValueError(f"{name} has shape {potential.shape}; expected {per_mass.shape}")
            require_finite(potential, name)
            per_mass += potential
        if self.gravity is not None:
            per_mass += self.gravity.potential(particles._positions, particles.masses) / 2
        return float((particles.masses * per_mass).sum())

    def save(self, path: FilePath) -> None:
        """Write one HDF5 file, atomically: a Gadget snapshot, and all that `load` needs."""
        self._require_whole()
        restart.write(path, self._physics, self._state)

    @classmethod
    def load(cls, path: FilePath, **replacements: Any) -> Self:
        """The simulation that `save` wrote, which continues bit for bit.

        `replacements` are arguments of the constructor. Functions aren't stored, so a run with
        an `external` field needs it again.
        """
        arguments, last_dt, schedule = restart.read(path, replacements)
        simulation = cls(**arguments)
        if "time" not in replacements:
            simulation._state = simulation._state._replace(last_dt=last_dt, schedule=schedule)
        simulation._shared = "particles" in replacements
        return simulation

    def __repr__(self) -> str:
        count = len(self._state.particles)
        return f"<Simulation: {count} particles at time {self.time:g}, gravity={self.gravity}>"
