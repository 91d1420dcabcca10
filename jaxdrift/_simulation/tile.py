"""One tile of runs on its way through time, in segments that last a fraction of a second."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from .._models.base import AbstractModel
from . import devices, random
from .collectors import Arrays
from .devices import FIRST_AXIS, SECOND_AXIS, SHARED
from .engine import AbstractEngine
from .job import Job
from .old_jax import one_kernel_options
from .segments import begin, segment

_SLOTS = 32  # records in a segment
_SEGMENT_NANOSECONDS = 2e8


class Progress(NamedTuple):
    """How far a tile has come. A checkpoint holds one for each tile."""

    position: int  # in examples
    done: int  # records
    carry: Arrays
    digest: Arrays  # the collector's, of those records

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
        width = -(-size // jax.local_device_count())
        self._slots = np.arange(width * jax.local_device_count())
        cost = min(width, 128) * job.engine.cost(job.model)
        self.stride = max(1, int(_SEGMENT_NANOSECONDS / cost))
        self.begin, self.advance = _programs(job.engine)
        keys, self.carry_shapes = self.begin.eval_shape(*self.first_arguments(range(1)))
        arguments = keys, self.carry_shapes, np.zeros(_SLOTS + 1, int), 0, job.switch_ranks
        collector.prepare(self.advance.eval_shape(job.model, *arguments)[1], len(marks) - 1)

    def first_arguments(self, runs: range) -> tuple[Any, ...]:
        job = self.job
        start = jax.tree.map(
            lambda x: self.padded(x[runs.start : runs.stop] if len(x) > 1 else x), job.origin
        )
        return job.model, job.seed, self.padded(job.first_run + np.array(runs)), start

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """The last tile is filled up with copies of its last run."""
        return rows[np.minimum(self._slots, len(rows) - 1)]


class Tile:
    def __init__(self, plan: Plan, runs: range, saved: Progress | None = None) -> None:
        self._plan, self._runs = plan, runs
        self._keys, self._carry = plan.begin(*plan.first_arguments(runs))
        self._position, self._done, self._digests = int(plan.marks[0]), 0, []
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
        new = int(np.searchsorted(ahead, first + plan.stride, side="right"))
        stops = np.concatenate([[first], ahead[:new] if new else [first + plan.stride]])
        padded = np.pad(stops, (0, _SLOTS + 1 - len(stops)), mode="edge")
        at_start = first == plan.marks[0] and not self._done
        ranks = job.switch_ranks if at_start else np.full_like(job.switch_ranks, -1)
        self._carry, records = plan.advance(
            job.model, self._keys, self._carry, padded, len(stops) - 1, ranks
        )
        records = jax.tree.map(lambda x: np.asarray(x)[:new, : len(self._runs)].copy(), records)
        if new or not self._digests:
            self._digests.append(plan.collector.digest(records))
        self._position, self._done = int(stops[-1]), self._done + new
        return self._position - first

    def progress(self, with_carry: bool) -> Progress:
        held = [
            np.asarray(x)[: len(self._runs)] for x in jax.tree.leaves(self._carry) if with_carry
        ]
        self._digests = [[np.concatenate(parts) for parts in zip(*self._digests, strict=True)]]
        return Progress(self._position, self._done, held, self._digests[0])


def _begin(engine: AbstractEngine, model: AbstractModel, seed: Any, run: Any, start: Any) -> Any:
    keys = random.run_keys(seed, run)
    return keys, begin(engine, model, keys, start)


@functools.cache
def _programs(engine: AbstractEngine) -> tuple[Any, Any]:
    first = functools.partial(_begin, engine)
    later = functools.partial(segment, engine)
    return (
        devices.sharded(first, (SHARED, SHARED, FIRST_AXIS, FIRST_AXIS), FIRST_AXIS),
        devices.sharded(
            later,
            (SHARED, FIRST_AXIS, FIRST_AXIS, *[SHARED] * 3),
            (FIRST_AXIS, SECOND_AXIS),
            **one_kernel_options(),
        ),
    )
