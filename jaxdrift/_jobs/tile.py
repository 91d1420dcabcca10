"""Advances one tile, a batch of runs, in segments that take a fraction of a second each."""

import functools
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.host import compiler_options
from .._core.bands import Tracked
from .._core.model import AbstractModel
from .._core.state import RandomStart
from .._jax.program import HostProgram, Program
from .._results.status import SolveError, Status
from .._simulation import random
from .._simulation.chi import Chi
from .._simulation.engine import AbstractEngine
from .._simulation.limits import ENGINES
from .._simulation.segments import factored, segment, start_lengths
from . import devices
from .collectors import Arrays
from .devices import FIRST_AXIS, SECOND_AXIS
from .job import Job

_SLOTS = 32  # records in a segment
_SEGMENT_NANOSECONDS = 2e8
# Leaps may take far longer than their usual cost. So their first segment is this much shorter, and
# each later one is sized by the time that the last one took, within this factor of growth.
_FIRST_SHORTER, _GROWTH = 16, 16
_TOO_SLOW = (
    "the runs would take too long at N = {N:,}: this model learns from too few of its examples, or "
    "moves too fast, for long leaps to be right, and there are too many examples for exact steps. "
    "Lower N, use `integrate` and `fluctuations`, or wait for engine='overlaps'"
)


class Progress(NamedTuple):
    """How far a tile has come. A checkpoint holds one for each tile."""

    position: int  # in examples
    done: int  # records
    carry: Arrays
    digest: Arrays  # what the collector keeps of those records

    def packed(self) -> list[Any]:
        return [[self.position, self.done, len(self.carry)], *self.carry, *self.digest]

    @classmethod
    def unpacked(cls, arrays: Arrays) -> "Progress":
        position, done, held = arrays[0].tolist()
        return cls(position, done, arrays[1 : 1 + held], arrays[1 + held :])


class Plan:
    """What the tiles of `size` runs share. They record at marks[1:], in examples."""

    def __init__(self, job: Job, marks: np.ndarray, size: int, collector: Any) -> None:
        self.job, self.marks, self.size, self.collector = job, marks, size, collector
        width = -(-size // devices.local_count())
        self._slots = np.arange(width * devices.local_count())
        examples = _SEGMENT_NANOSECONDS / job.engine.tile_cost(job.model, width)
        self.stride = max(1, int(min(examples, marks[-1])))
        self.least_stride = max(1, int(min(job.engine.least_segment(), self.stride)))
        self.first_stride = max(self.least_stride, int(min(examples / _FIRST_SHORTER, self.stride)))
        self.parts = job.engine.for_any_N(job.model), job.model
        alike = isinstance(job.origin, Tracked) and len(job.origin.Q) == 1
        self._common = self._start_of(range(1)) if alike else None
        # Compiles once for all threads, and here, where Ctrl-C can interrupt.
        keys, self.carry_shapes = _begin.shapes(*self.first_arguments(range(1)))
        span = np.zeros(_SLOTS + 1, int), np.int64(0), job.switch_ranks
        self.segment = _SEGMENTS[job.engine.name]
        records = self.segment.shapes(*self.parts, keys, self.carry_shapes, *span)[1]
        collector.prepare(records, len(marks) - 1)

    def first_arguments(self, runs: range) -> tuple[Any, ...]:
        """The arguments of `_begin` for these runs."""
        job = self.job
        fresh, start = (
            isinstance(job.origin, Tracked | RandomStart),
            self._common or self._start_of(runs),
        )
        return *self.parts, fresh, job.seed, self.padded(job.first_run + np.array(runs)), start

    def _start_of(self, runs: range) -> Any:
        """The runs' start, factored on the host: a GPU's eigenvectors may have other signs, which
        would give other runs, and its solver fails on large batches.
        """
        job, start = self.job, self.job.origin
        numbers = self.padded(job.first_run + np.array(runs))
        if any(len(x) > 1 for x in jax.tree.leaves(start)):
            start = jax.tree.map(lambda x: self.padded(x[runs.start : runs.stop]), start)
        if isinstance(start, Tracked | RandomStart):
            needed = numbers if isinstance(start, RandomStart) else numbers[:1]
            chi = start_lengths(job.model, job.engine.N)
            start = _factored(*self.parts, job.seed, needed, start, chi)
        return jax.tree.map(lambda x: self.padded(np.asarray(x)), start)

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """The last tile is filled up with copies of its last run."""
        return rows[np.minimum(self._slots, len(rows) - 1)]


class Tile:
    def __init__(self, plan: Plan, runs: range, saved: Progress | None = None) -> None:
        self._plan, self._runs = plan, runs
        self._keys, self._carry = _begin(*plan.first_arguments(runs))
        self._position, self._done, self._digests = int(plan.marks[0]), 0, []
        self._stride = plan.first_stride
        if saved:
            self._position, self._done, self._digests = saved.position, saved.done, [saved.digest]
            structure = jax.tree.structure(self._carry)
            self._carry = jax.tree.unflatten(structure, map(plan.padded, saved.carry))

    @property
    def finished(self) -> bool:
        return self._done == len(self._plan.marks) - 1

    def advance(self) -> int:
        """Takes one segment, and returns the number of its examples."""
        plan, job, first = self._plan, self._plan.job, self._position
        ahead = plan.marks[self._done + 1 : self._done + 1 + _SLOTS]
        new = int(np.searchsorted(ahead, first + self._stride, side="right"))
        stops = np.concatenate([[first], ahead[:new] if new else [first + self._stride]])
        padded = np.pad(stops, (0, _SLOTS + 1 - len(stops)), mode="edge")
        at_start = first == plan.marks[0] and not self._done
        ranks = job.switch_ranks if at_start else np.full_like(job.switch_ranks, -1)
        began = time.monotonic()
        self._carry, records = plan.segment(
            *plan.parts, self._keys, self._carry, padded, np.int64(new), ranks
        )
        if job.engine.is_too_slow(self._carry):
            raise SolveError(_TOO_SLOW.format(N=job.engine.N), Status.inaccurate)
        records = jax.tree.map(lambda x: self._fetched(x, new), records)
        factor = min(_SEGMENT_NANOSECONDS / (1e9 * (time.monotonic() - began) + 1), _GROWTH)
        self._stride = max(plan.least_stride, min(int(factor * self._stride), plan.stride))
        if new or not self._digests:
            self._digests.append(plan.collector.digest(records))
        self._position, self._done = int(stops[-1]), self._done + new
        return self._position - first

    def _fetched(self, slots: jax.Array, filled: int) -> np.ndarray:
        """Copies the filled slots to NumPy. Only those are transferred from an accelerator."""
        rows: Any = slots.block_until_ready()
        if self._plan.job.engine.accelerator:
            rows = np.reshape([slots[i] for i in range(filled)], (filled, *slots.shape[1:]))
        return np.asarray(rows, slots.dtype)[:filled, : len(self._runs)].copy()

    def progress(self, with_carry: bool) -> Progress:
        held = [
            np.asarray(x)[: len(self._runs)] for x in jax.tree.leaves(self._carry) if with_carry
        ]
        self._digests = [[np.concatenate(parts) for parts in zip(*self._digests, strict=True)]]
        return Progress(self._position, self._done, held, self._digests[0])


@HostProgram
def _factored(
    engine: AbstractEngine, model: AbstractModel, seed: Any, run: Any, start: Any, chi: Chi
) -> Any:
    return factored(engine, model, random.run_keys(seed, run), start, chi)


@functools.partial(Program, options=compiler_options)
def _begin(
    engine: AbstractEngine, model: AbstractModel, fresh: bool, seed: Any, run: Any, start: Any
) -> Any:
    """The keys and the carry. `start` is an earlier carry unless it is fresh."""

    def part(run: Any, start: Any) -> Any:
        keys = random.run_keys(seed, run)
        return keys, engine.realise(model, keys, start) if fresh else start

    return devices.sharded(part)(run, start)


def _segment(
    engine: AbstractEngine, model: AbstractModel, keys: Any, carry: Any, *span: Any
) -> Any:
    def part(keys: Any, carry: Any) -> Any:
        return segment(engine, model, keys, carry, *span)

    return devices.sharded(part, (FIRST_AXIS, SECOND_AXIS))(keys, carry)


# The program for each engine. Only the weights engine has long sums.
_SEGMENTS = {
    name: Program(_segment, functools.partial(compiler_options, name != "weights"))
    for name in ENGINES
}
