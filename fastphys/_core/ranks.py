"""The ranks of an MPI communicator, which work together and fail together.

Every public call on several ranks runs in a ``with ranks:`` block. All that ranks say to each other
starts with a `gather`, and so does the end of a block. A rank that fails goes straight to that end,
and hands its error to whichever `gather` the others have reached; so none is left waiting.
"""

import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Self, TypeVar

import numpy as np

from fastphys._core.arrays import Array, Real, real_of, require_memory
from fastphys._core.copies import copy_into
from fastphys._core.device import require_cpu
from fastphys._core.inputs import described
from fastphys._core.threads import share_machine, usable_cores

T = TypeVar("T")
#: Another rank's number, and an array that goes to it or that it fills.
Message = tuple[int, Array]

_MOST_BYTES = 2**30  # in one piece of a message: MPI counts in 32 bits
#: In which launchers tell a process how many there are.
_LAUNCH_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"


class Ranks:
    """One process by itself. Code that is written for this serves any number."""

    comm: Any = None
    rank, size = 0, 1
    #: How many share this machine, and the most threads that any has.
    on_machine, threads = 1, 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        return "ALONE"

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def gather(self, value: T) -> list[T]:
        """Every rank's small `value`, in their order."""
        return [value]

    def wait(self) -> None:
        """Until all are here, or raise the error of one that has failed."""
        self.gather(None)

    def sum(self, value: Any) -> Any:
        """In a fixed order, so that all ranks get the same bits."""
        first, *others = self.gather(value)
        return sum(others, first)

    def max(self, value: T) -> T:
        return max(self.gather(value))  # type: ignore[type-var]

    def any(self, flag: object) -> bool:
        return any(self.gather(bool(flag)))

    def highest(self, values: Array) -> tuple[float, int]:
        """The highest of the ranks' non-negative values, and its index; -1 if another has it."""
        index = int(values.argmax()) if len(values) else -1
        peaks = self.gather(float(values[index]) if len(values) else 0.0)
        return peaks[owner := int(np.argmax(peaks))], index if owner == self.rank else -1

    def on_first(self, action: Callable[[], T]) -> T:
        """What `action` returns on the first rank, which alone runs it."""
        self.wait()
        return self.gather(action() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def require_same(self, **settings: Any) -> None:
        """Ranks that disagree would wait for messages that never come."""
        everyone = self.gather(settings)
        for rank, theirs in enumerate(everyone):
            for name, value in theirs.items():
                if value != everyone[0][name]:
                    raise ValueError(
                        f"{name} is {everyone[0][name]} on rank 0 and {value} on rank {rank}; "
                        "expected the same on all"
                    )

    def require_memory(self, size: float, purpose: str) -> None:
        """For `size` bytes that are spread evenly over the ranks."""
        require_memory(size * self.on_machine / self.size, purpose)

    def exchange(self, sends: Iterable[Message], receives: Iterable[Message]) -> None:
        """Arrays may have any layout. Those between two ranks are matched in their order."""
        for (_, source), (_, target) in zip(sends, receives):
            copy_into(target, source)


ALONE = Ranks()


class _Communicator(Ranks):
    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self.comm, self._own = comm, comm.Dup()  # so that our messages never meet the user's
        self.rank, self.size = comm.rank, comm.size
        self._depth = 0
        #: The depth of the block in which a rank failed, and the error, until that block ends.
        self._failure: tuple[int, BaseException] | None = None
        machine = MPI.Get_processor_name()
        beside = [
            cores for name, cores in self.gather((machine, usable_cores())) if name == machine
        ]
        users = Counter(core for cores in beside for core in cores)
        fair_share = sum(1 / users[core] for core in usable_cores())
        self.on_machine = len(beside)
        self.threads = self.max(share_machine(max(int(fair_share + 1e-6), 1)))
        _abort_on_uncaught_errors()

    def __reduce__(self) -> Any:
        raise TypeError("what is spread over ranks can't be pickled; use Simulation.save")

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        try:
            if self._failure is None:
                self._share(None, error)
            if self._failure is not None and error is None:
                raise self._failure[1]
        finally:
            if self._failure is not None and self._failure[0] >= self._depth:
                self._failure = None
            self._depth -= 1

    def _share(self, value: Any, error: BaseException | None) -> list[Any]:
        report = None if error is None else (self._depth, _packed(error))
        values, reports = zip(*self._own.allgather((value, report)))
        if failed := [(report[0], rank) for rank, report in enumerate(reports) if report]:
            depth, rank = min(failed)
            theirs = pickle.loads(reports[rank][1])
            for copy in (theirs, error) if rank == self.rank else (theirs,):
                if copy is not None and len(failed) < self.size:
                    copy.add_note(f"This happened on rank {rank} of {self.size}.")
            self._failure = depth, theirs
        return list(values)

    def gather(self, value: T) -> list[T]:
        values = [] if self._failure else self._share(value, None)
        if self._failure:
            error = self._failure[1]
            self._failure = self._failure if self._depth else None
            raise error
        return values

    def exchange(self, sends: Iterable[Message], receives: Iterable[Message]) -> None:
        from mpi4py import MPI

        sends, receives = list(sends), list(receives)
        super().exchange(*([m for m in both if m[0] == self.rank] for both in (sends, receives)))
        outgoing = [(rank, _contiguous(x, True)) for rank, x in sends if rank != self.rank]
        incoming = [(rank, _contiguous(x, False), x) for rank, x in receives if rank != self.rank]
        self.wait()  # nothing can fail between here and the end of the messages
        MPI.Request.Waitall(
            [self._own.Irecv(piece, rank) for rank, x, _ in incoming for piece in _pieces(x)]
            + [self._own.Isend(piece, rank) for rank, x in outgoing for piece in _pieces(x)]
        )
        for _, received, target in incoming:
            if received is not target:
                copy_into(target, received)


def _contiguous(array: Array, filled: bool) -> Array:
    if array.flags.c_contiguous:
        return array
    result = np.empty(array.shape, array.dtype)
    if filled:
        copy_into(result, array)
    return result


def _pieces(array: Array) -> Sequence[Array]:
    memory = array.reshape(-1).view(np.uint8)
    return [memory[start : start + _MOST_BYTES] for start in range(0, len(memory), _MOST_BYTES)]


def _packed(error: BaseException) -> bytes:
    try:
        pickle.loads(packed := pickle.dumps(error))
    except Exception:  # a user's error may hold anything
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return packed


@cache
def _abort_on_uncaught_errors() -> None:
    """A script that dies between our calls would leave the other ranks waiting in the next."""
    from mpi4py.run import set_abort_status

    usual = sys.excepthook

    def report(*error: Any) -> None:
        usual(*error)
        set_abort_status(1)

    sys.excepthook = report


@cache
def _attribute() -> int:
    from mpi4py import MPI

    return MPI.Comm.Create_keyval(delete_fn=lambda _, __, ranks: ranks._own.Free())


def as_ranks(comm: Any) -> Ranks:
    """From an mpi4py communicator or None. All of its ranks must call this."""
    if comm is None:
        return ALONE
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(f"comm is {described(comm)}; expected an mpi4py communicator")
    if comm.size == 1:
        return ALONE
    if (ranks := comm.Get_attr(_attribute())) is None:
        comm.Set_attr(_attribute(), ranks := _Communicator(comm))
    return ranks


def shared_real(ranks: Ranks, array: Array) -> Real:
    """The widest dtype of the ranks' main arrays. Empty ones count only if all are."""
    if ranks is not ALONE:
        require_cpu(array, "an array", "a call with comm")
    _, is_double = ranks.max((array.size > 0, real_of(array) is np.float64))
    return np.float64 if is_double else np.float32


def launched_ranks() -> Ranks:
    """The processes that mpiexec or srun started together with this one."""
    count = next((int(os.environ[name]) for name in _LAUNCH_SIZES if name in os.environ), 1)
    if count == 1:
        return ALONE
    try:
        from mpi4py import MPI
    except ImportError:
        raise ImportError(f"{count} ranks need mpi4py: pip install mpi4py") from None
    if MPI.COMM_WORLD.size != count:
        raise ImportError(
            f"{count} ranks were started, and mpi4py sees {MPI.COMM_WORLD.size}; "
            "expected the launcher of the MPI library that mpi4py uses"
        )
    return as_ranks(MPI.COMM_WORLD)
