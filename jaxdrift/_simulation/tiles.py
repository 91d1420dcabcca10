"""Drives a simulation from Python, in tiles of runs and segments of time.

A tile fits the caches of its devices. A segment lasts a fraction of a second, so that Ctrl-C is
heard, progress is seen and checkpoints are written. Neither changes any run.
"""

import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._fingerprint import computation, fingerprint
from .._host import in_parallel, progress_bar
from .._models.base import AbstractModel
from . import devices, random
from .checkpoint import Checkpoint, opened
from .collectors import Arrays, EveryRun, RunningMoments
from .devices import FIRST_AXIS, SECOND_AXIS, SHARED
from .engine import AbstractEngine
from .job import Job, tile_width
from .old_jax import one_kernel_options
from .segments import begin, segment

_SLOTS = 32  # records in a segment
_SEGMENT_NANOSECONDS = 2e8
_CHECKPOINT_SECONDS = 2.0


def run_tiles(job: Job, marks: np.ndarray, progress: bool | None, path: Any) -> tuple[Any, Any]:
    """The last carries, if kept, and the records at marks[1:] or their moments."""
    job = job._replace(start=None, origin=jax.tree.map(np.asarray, job.origin))
    share = devices.own_share(job.runs, job)
    collector = EveryRun(share, job.runs) if job.keep_runs else RunningMoments()
    total = len(share) * int(marks[-1] - marks[0])
    with (
        opened(path, lambda: _identity(job)) as checkpoint,
        progress_bar("simulating", total, progress) as tick,
    ):
        size = tile_width(job.engine, job.model, job.runs) * jax.local_device_count()
        tiles = _Tiles(
            job, marks, checkpoint.settle("runs in a tile", size), collector, checkpoint, tick
        )
        shapes = tiles.carry_shapes if job.keep_carry else None
        carries = jax.tree.map(lambda s: np.empty((len(share), *s.shape[1:]), s.dtype), shapes)

        def collect(tile: range, found: tuple[Arrays, Arrays]) -> None:
            collector.add(tile, found[1])
            for whole, part in zip(jax.tree.leaves(carries), found[0], strict=True):
                whole[tile.start - share.start : tile.stop - share.start] = part

        pieces = (share[first : first + tiles.size] for first in range(0, len(share), tiles.size))
        in_parallel(tiles.finish, pieces, devices.threads(), collect)
    return jax.tree.map(lambda x: devices.joined(x, job.runs), carries), collector.result()


class _Tiles:
    """Takes one tile of `size` runs after another to its end. Several threads may do so at once."""

    def __init__(
        self,
        job: Job,
        marks: np.ndarray,
        size: int,
        collector: Any,
        checkpoint: Checkpoint,
        tick: Any,
    ) -> None:
        self.job, self.marks, self.size, self.collector = job, marks, size, collector
        self.checkpoint, self.tick = checkpoint, tick
        width = -(-size // jax.local_device_count())
        self.slots = np.arange(width * jax.local_device_count())
        self.stride = max(
            1, int(_SEGMENT_NANOSECONDS / (min(width, 128) * job.engine.cost(job.model)))
        )
        self.begin, self.advance = _programs(job.engine)
        arguments = self._arguments(range(1))
        keys, self.carry_shapes = self.begin.eval_shape(*arguments)
        slots = np.zeros(_SLOTS + 1, int)
        shapes = self.advance.eval_shape(job.model, keys, self.carry_shapes, slots, 0, 0.0)[1]
        collector.prepare(shapes, len(marks) - 1)

    def finish(self, tile: range, cancelled: threading.Event) -> tuple[Arrays, Arrays]:
        """The last carry, if it is kept, and the collector's digest of the records."""
        job, marks, key = self.job, self.marks, f"tile {tile.start}"
        position, done, carry, digests = marks[0], 0, None, []
        if saved := self.checkpoint.get(key):
            position, done, held = saved[0]
            carry, digests = saved[1 : 1 + held], [saved[1 + held :]]
            self.tick(len(tile) * int(position - marks[0]))
            if done == len(marks) - 1:
                return carry, digests[0]
        keys, first = self.begin(*self._arguments(tile))
        if carry is not None:
            carry = [self._padded(x) for x in carry]
        carry = first if carry is None else jax.tree.unflatten(jax.tree.structure(first), carry)

        def save(with_carry: bool) -> tuple[Arrays, Arrays]:
            held = [np.asarray(x)[: len(tile)] for x in jax.tree.leaves(carry) if with_carry]
            digests[:] = [[np.concatenate(parts) for parts in zip(*digests, strict=True)]]
            self.checkpoint.put(key, [[position, done, len(held)], *held, *digests[0]])
            return held, digests[0]

        due = time.monotonic() + _CHECKPOINT_SECONDS
        for stops, new in _segments(marks, position, done, self.stride):
            padded = np.pad(stops, (0, _SLOTS + 1 - len(stops)), mode="edge")
            since = float(job.since if position == marks[0] and not done else np.inf)
            carry, found = self.advance(job.model, keys, carry, padded, len(stops) - 1, since)
            found = jax.tree.map(lambda x, new=new: np.asarray(x)[:new, : len(tile)].copy(), found)
            if new or not digests:
                digests.append(self.collector.digest(found))
            position, done = stops[-1], done + new
            self.tick(len(tile) * int(stops[-1] - stops[0]))
            if done < len(marks) - 1 and cancelled.is_set():
                return save(with_carry=True)
            if done < len(marks) - 1 and self.checkpoint and time.monotonic() >= due:
                save(with_carry=True)
                due = time.monotonic() + _CHECKPOINT_SECONDS
        return save(job.keep_carry)

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        """The last tile is filled up with copies of its last run."""
        return rows[np.minimum(self.slots, len(rows) - 1)]

    def _arguments(self, tile: range) -> tuple[Any, ...]:
        job = self.job
        start = jax.tree.map(
            lambda x: self._padded(x[tile.start : tile.stop] if len(x) > 1 else x), job.origin
        )
        return job.model, job.seed, self._padded(job.first_run + np.array(tile)), start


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


def _identity(job: Job) -> str:
    """The job's numbers and its program, which holds whatever a user's functions compute."""

    def one_run(model: AbstractModel, origin: Any, marks: Any) -> Any:
        keys, carry = _begin(job.engine, model, 0, marks[:1], origin)
        return segment(job.engine, model, keys, carry, marks, 1, 0.0)

    origin = jax.tree.map(lambda x: x[:1], job.origin)
    return fingerprint(job, computation(one_run, job.model, origin, np.arange(2)))


def _segments(
    marks: np.ndarray, position: int, done: int, stride: int
) -> Iterator[tuple[np.ndarray, int]]:
    """Each further segment's marks, and the number of records that it adds."""
    while done < len(marks) - 1:
        ahead = marks[done + 1 : done + 1 + _SLOTS]
        new = int(np.searchsorted(ahead, position + stride, side="right"))
        stops = np.concatenate([[position], ahead[:new] if new else [position + stride]])
        yield stops, new
        position, done = stops[-1], done + new
