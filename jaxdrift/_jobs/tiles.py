"""Drives a simulation from Python, in tiles (batches of runs) and segments of time.

A tile fits the caches of its devices, and a segment takes a fraction of a second. Between two
segments Python handles Ctrl-C, updates the progress bar and writes checkpoints. How the work is
divided changes no run.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from .._base.host import check_memory, compiler_options
from .._base.progress import progress_bar
from .._core.model import AbstractModel
from .._core.world import has_hidden_overlaps, layout_of
from .._jax.fingerprint import fingerprint
from .._jax.program import Program
from .._results.status import SolveError, Status
from .._simulation import random
from .._simulation.engine import WIDEST_ON_A_CORE, AbstractEngine
from .._simulation.origin import Factored
from .._simulation.segments import Records, segment
from .._user_code.reading import last_reading
from . import devices
from .checkpoint import Checkpoint
from .collectors import Arrays, Collector, collector_for
from .devices import FIRST_AXIS, SECOND_AXIS
from .enclosure import ENCLOSURE, Enclosure
from .job import Job, Outcome
from .resuming import Call, FileName, open_checkpoint

# The bytes that a tile may work in: a core's cache, and a part of an accelerator's memory.
_CORE_BYTES, _ACCELERATOR_BYTES = 2**20, 2**32
_WIDEST_ON_AN_ACCELERATOR = 2**22  # runs; more would not keep it any busier
_SLOTS = 32  # records in a segment
_SEGMENT_NANOSECONDS = 2e8
# An engine may take far longer than its `cost`. So the first segment is this much shorter, and
# each later one is sized by the time that the last one took, within this factor of growth.
_FIRST_SHORTER, _GROWTH = 16, 16
# The time between two writes of a tile, and so about the most work that a kill can cost.
_CHECKPOINT_SECONDS = 2.0
# For the estimate of a job's memory: moments take as much as this many runs' records, a run has
# this many bytes beside its records, and a carry is this share of an engine's `footprint`.
_RUNS_FOR_MOMENTS, _BYTES_BESIDE_RECORDS, _CARRY_SHARE = 8, 16, 1 / 3


def run_tiles(
    job: Job, model: AbstractModel, progress: bool | None, path: FileName | None
) -> Outcome:
    """Runs a plain call. `model` is `job.model`, or the same with a finer quadrature."""
    job = job._replace(origin=jax.tree.map(np.asarray, job.origin))
    marks = np.round(np.append(job.origin.alpha, job.alphas) * job.engine.N).astype(int)
    devices.agree_on(job._asdict() | {"start": None})
    share, enclosure = devices.own_share(job.runs), ENCLOSURE.get() or Enclosure()
    collector = collector_for(job, share)
    with (
        _checkpoint_of(job, model.order, path, enclosure) as checkpoint,
        progress_bar("simulating", len(share) * int(marks[-1] - marks[0]), progress) as tick,
    ):
        if model.order != job.model.order:
            job = job._replace(model=model)
        size = tile_size(job)
        if checkpoint:  # the saved tiles keep their size, also with other cores or devices
            size = checkpoint.setdefault("runs in a tile", size)
        plan = Plan(job, marks, size, collector)
        shapes = plan.carry_shapes if job.keep_carry else None
        carries = jax.tree.map(lambda s: np.empty((len(share), *s.shape[1:]), s.dtype), shapes)

        def finish(runs: range, cancelled: threading.Event) -> Progress:
            events = cancelled, enclosure.cancelled
            return _finish(plan, runs, checkpoint, tick, lambda: any(x.is_set() for x in events))

        def collect(runs: range, last: Progress) -> None:
            collector.add(runs, last.condensed)
            for whole, part in zip(jax.tree.leaves(carries), last.carry, strict=True):
                whole[runs.start - share.start : runs.stop - share.start] = part

        tiles = (share[first : first + size] for first in range(0, len(share), size))
        devices.in_parallel(finish, tiles, devices.threads(), collect)
    carry = jax.tree.map(lambda x: devices.join_shares(x, job.runs), carries)
    return Outcome(marks, carry, *collector.result())


def tile_size(job: Job) -> int:
    """The runs in a tile. Each device has a power of two, so that few programs are compiled."""
    engine, model = job.engine, job.model
    widest = _WIDEST_ON_AN_ACCELERATOR if engine.accelerator else WIDEST_ON_A_CORE
    room = _ACCELERATOR_BYTES if engine.accelerator else _CORE_BYTES
    fits = max(1, room // engine.footprint(model))
    each = -(-job.runs // devices.count())
    # Threads share the runs, as long as each has enough of them to be efficient.
    each = min(each, max(-(-each // devices.threads()), engine.narrowest(model)))
    if engine.has_fixed_tiles and not engine.accelerator:
        each = engine.narrowest(model)
    width = min(widest, 1 << (fits.bit_length() - 1), 1 << (each - 1).bit_length())
    return width * devices.local_count()


def check_job_fits(job: Job) -> None:
    """Raises if the result and the tiles that are at work would exhaust the memory."""
    engine, T, footprint = job.engine, len(job.alphas), job.engine.footprint(job.model)
    # Each accelerator has a memory of its own, and works on its share of a tile.
    sharing = devices.local_count() if engine.accelerator else 1
    at_work = job.runs if job.is_traced else devices.threads() * tile_size(job) // sharing
    recorded = job.runs if job.keep_runs or job.is_traced else _RUNS_FOR_MOMENTS
    each = T * _numbers_in_record(job.model) * engine.dtype.itemsize + _BYTES_BESIDE_RECORDS
    carries = int(_CARRY_SHARE * job.runs * footprint) if job.keep_carry else 0
    check_memory(
        f"{job.runs:,} runs at N = {engine.N:,} with {T:,} recorded times",
        # A result is held twice while it moves to the device.
        2 * recorded * each + carries + at_work * footprint,
        "record fewer times, pass keep_runs=False, or use the overlaps engine",
    )


def _numbers_in_record(model: AbstractModel) -> int:
    layout = layout_of(model)
    numbers = layout.K * (layout.K + layout.teachers) + 4  # with the error and a few observables
    numbers += layout.tasks * sum(x.size for x in model.start().extras.values())
    numbers += layout.bands * (layout.tracked**2 + 3)  # with each band's three shares
    if has_hidden_overlaps(model):
        numbers += (layout.rows + layout.teachers + 1) * layout.frame
    if layout.rows > layout.K:
        numbers += layout.rows**2
    return numbers


class Progress(NamedTuple):
    """How far a tile has come. A checkpoint holds one for each tile."""

    position: int  # in examples
    done: int  # records
    carry: Arrays
    condensed: Arrays  # what the collector keeps of those records

    def pack(self) -> Arrays:
        counts = np.array([self.position, self.done, len(self.carry)])
        return [counts, *self.carry, *self.condensed]

    @classmethod
    def unpack(cls, arrays: Arrays) -> "Progress":
        position, done, held = arrays[0].tolist()
        return cls(position, done, arrays[1 : 1 + held], arrays[1 + held :])


class Plan:
    """What the tiles of `size` runs share. They record at marks[1:], in examples."""

    def __init__(self, job: Job, marks: np.ndarray, size: int, collector: Collector) -> None:
        self.job, self.marks, self.collector = job, marks, collector
        width = -(-size // devices.local_count())
        self._places = np.arange(width * devices.local_count())
        # A stride is the examples in a segment.
        examples = _SEGMENT_NANOSECONDS / job.engine.tile_cost(job.model, width)
        self.stride = max(1, int(min(examples, marks[-1])))
        self.least_stride = max(1, int(min(job.engine.least_segment(), self.stride)))
        self.first_stride = max(self.least_stride, int(min(examples / _FIRST_SHORTER, self.stride)))
        self.opening_ranks = np.asarray(job.origin.opening_ranks(job.model, job.engine.N))
        self._engine = job.engine.for_any_N(job.model)
        self._shared_factors = self._factor(range(1)) if job.origin.is_shared else None
        self._segment = _WITH_LONG_SUMS if job.engine.holds_vectors else _WITH_SHORT_SUMS
        span = np.zeros(_SLOTS + 1, int), np.int64(0), self.opening_ranks

        def prepare_segment(begun: tuple[random.Words, object]) -> None:
            # On several devices it needs the shardings, which only the compiler knows.
            if devices.local_count() == 1:
                self._segment.prepare(self._engine, job.model, *begun, *span)

        # Compiles once for all threads, and here, where Ctrl-C can interrupt.
        first = self._first_arguments(range(1))
        keys, self.carry_shapes = _begin.shapes(*first, meanwhile=prepare_segment)
        records = self._segment.shapes(self._engine, job.model, keys, self.carry_shapes, *span)[1]
        collector.prepare(records, len(marks) - 1)

    def begin(self, runs: range) -> tuple[random.Words, object]:
        """The keys and the first carry of these runs."""
        return _begin(*self._first_arguments(runs))

    def advance[Carry](
        self, keys: random.Words, carry: Carry, marks: np.ndarray, count: int, opens: bool
    ) -> tuple[Carry, Records]:
        """Calls `segment`. With `opens`, it makes the switches that are due at the start."""
        marks = np.pad(marks, (0, _SLOTS + 1 - len(marks)), mode="edge")
        ranks = self.opening_ranks if opens else np.full_like(self.opening_ranks, -1)
        span = marks, np.int64(count), ranks
        return self._segment(self._engine, self.job.model, keys, carry, *span)

    def pad(self, rows: np.ndarray) -> np.ndarray:
        """Fills up the last tile with copies of its last run."""
        return rows[np.minimum(self._places, len(rows) - 1)]

    def _first_arguments(self, runs: range) -> tuple[object, ...]:
        origin, factors = self.job.origin, self._shared_factors or self._factor(runs)
        run_numbers = origin.first_run + self.pad(np.array(runs))
        return self._engine, self.job.model, origin.seed, run_numbers, factors

    def _factor(self, runs: range) -> Factored:
        positions = self.pad(np.array(runs))
        factors = self.job.origin.select(positions).factor(self._engine, self.job.model, positions)
        return jax.tree.map(lambda x: self.pad(np.asarray(x)), factors)


class Tile:
    def __init__(self, plan: Plan, runs: range, saved: Progress | None = None) -> None:
        self._plan, self._runs, self._stride = plan, runs, plan.first_stride
        self._keys, self._carry = plan.begin(runs)
        self._position, self._done, self._kept = int(plan.marks[0]), 0, []
        if saved:
            self._position, self._done, self._kept = saved.position, saved.done, [saved.condensed]
            structure = jax.tree.structure(self._carry)
            self._carry = jax.tree.unflatten(structure, map(plan.pad, saved.carry))

    @property
    def is_finished(self) -> bool:
        return self._done == len(self._plan.marks) - 1

    def advance(self) -> int:
        """Takes one segment, and returns the number of its examples."""
        plan, first = self._plan, self._position
        ahead = plan.marks[self._done + 1 : self._done + 1 + _SLOTS]
        count = int(np.searchsorted(ahead, first + self._stride, side="right"))
        stops = np.concatenate([[first], ahead[:count] if count else [first + self._stride]])
        opens, began = first == plan.marks[0] and not self._done, time.monotonic()
        self._carry, records = plan.advance(self._keys, self._carry, stops, count, opens)
        keeps_up, explain = plan.job.engine.keeps_up(self._carry)
        if not keeps_up:
            raise SolveError(explain(), Status.inaccurate)
        records = jax.tree.map(lambda x: self._fetch(x, count), records)
        nanoseconds = 1e9 * (time.monotonic() - began) + 1
        factor = min(_SEGMENT_NANOSECONDS / nanoseconds, _GROWTH)
        self._stride = max(plan.least_stride, min(int(factor * self._stride), plan.stride))
        if count or not self._kept:
            self._kept.append(plan.collector.condense(records))
        self._position, self._done = int(stops[-1]), self._done + count
        return self._position - first

    def _fetch(self, slots: jax.Array, filled: int) -> np.ndarray:
        """Copies the filled slots to NumPy. Only those are transferred from an accelerator."""
        rows: Any = slots.block_until_ready()
        if self._plan.job.engine.accelerator:
            rows = np.reshape([slots[i] for i in range(filled)], (filled, *slots.shape[1:]))
        return np.asarray(rows, slots.dtype)[:filled, : len(self._runs)].copy()

    def progress(self, with_carry: bool) -> Progress:
        leaves = jax.tree.leaves(self._carry) if with_carry else []
        carry = [np.asarray(x)[: len(self._runs)] for x in leaves]
        self._kept = [[np.concatenate(parts) for parts in zip(*self._kept, strict=True)]]
        return Progress(self._position, self._done, carry, self._kept[0])


@contextlib.contextmanager
def _checkpoint_of(
    job: Job, order: int | None, path: FileName | None, enclosure: Enclosure
) -> Iterator[Checkpoint | None]:
    """Where the tiles at that order of quadrature are saved, if anywhere."""
    section = f"order {order}"
    if path is not None:
        with open_checkpoint(path, _identify(job)) as opened:
            yield opened.checkpoint.section(section)
    elif enclosure.checkpoint and (call := _identify(job)).code is not None:
        # The name says what the tiles are, so they are right whatever function has made this call.
        yield enclosure.checkpoint.section(fingerprint(call)).section(section)
    else:
        yield None


def _identify(job: Job) -> Call:
    reading = last_reading(job.model)
    return Call(job.arguments(), code=None if reading.identities else reading.digest)


def _finish(
    plan: Plan,
    runs: range,
    checkpoint: Checkpoint | None,
    tick: Callable[[float], None],
    is_cancelled: Callable[[], bool],
) -> Progress:
    """Takes one tile from where it was saved to its end. Several threads may do so at once."""
    key, saved = f"tile {runs.start}", None
    if checkpoint and (arrays := checkpoint.get(key)):
        saved = Progress.unpack(arrays)
        tick(len(runs) * int(saved.position - plan.marks[0]))
        if saved.done == len(plan.marks) - 1:
            return saved
    tile, due = Tile(plan, runs, saved), time.monotonic() + _CHECKPOINT_SECONDS
    while not is_cancelled():
        tick(len(runs) * tile.advance())
        if tile.is_finished:
            last = tile.progress(plan.job.keep_carry)
            if checkpoint:
                checkpoint.put(key, last.pack())
            return last
        if checkpoint and (is_cancelled() or time.monotonic() >= due):
            checkpoint.put(key, tile.progress(with_carry=True).pack())
            due = time.monotonic() + _CHECKPOINT_SECONDS
    raise CancelledError


@functools.partial(Program, options=compiler_options)
def _begin(
    engine: AbstractEngine, model: AbstractModel, seed: Array, run_numbers: Array, factors: Factored
) -> tuple[random.Words, object]:
    def on_one_device(run_numbers: Array, factors: Factored) -> tuple[random.Words, object]:
        keys = random.run_keys(seed, run_numbers)
        return keys, factors.realise(engine, model, keys)

    return devices.shard_over_devices(on_one_device)(run_numbers, factors)


def _segment[Carry](
    engine: AbstractEngine, model: AbstractModel, keys: random.Words, carry: Carry, *span: Array
) -> tuple[Carry, Records]:
    def on_one_device(keys: random.Words, carry: Carry) -> tuple[Carry, Records]:
        return segment(engine, model, keys, carry, *span)

    return devices.shard_over_devices(on_one_device, (FIRST_AXIS, SECOND_AXIS))(keys, carry)


_WITH_LONG_SUMS = Program(_segment, compiler_options)
_WITH_SHORT_SUMS = Program(_segment, functools.partial(compiler_options, short_sums=True))
