"""Drives a simulation from Python, in tiles (batches of runs) and segments of time.

A tile fits the caches of its devices. Between two segments Python handles Ctrl-C, updates the
progress bar and writes checkpoints. How the work is divided changes no run.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import jax
import numpy as np

from .._core.model import AbstractModel
from .._jax.fingerprint import fingerprint
from .._user_code.reading import last_reading
from . import devices
from .checkpoint import Checkpoint
from .collectors import collector_for
from .enclosure import ENCLOSURE, Enclosure
from .job import Job, tile_size
from .progress import progress_bar
from .resuming import Call, FileName, open_checkpoint
from .tile import Plan, Progress, Tile

# The time between two writes of a tile, and so about the most work that a kill can cost.
_CHECKPOINT_SECONDS = 2.0


def run_tiles(
    job: Job, model: AbstractModel, marks: np.ndarray, progress: bool | None, path: FileName | None
) -> tuple[Any, Any]:
    """The last carries, if kept, and the records at marks[1:] or their moments.

    `model` is `job.model`, or the same with a finer quadrature of its error.
    """
    origin, ranks = jax.tree.map(np.asarray, (job.origin, job.switch_ranks))
    job, enclosure = job._replace(origin=origin, switch_ranks=ranks), ENCLOSURE.get() or Enclosure()
    devices.agree_on(job._replace(start=None))
    share = devices.own_share(job.runs)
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

        def collect(runs: range, found: Progress) -> None:
            collector.add(runs, found.digest)
            for whole, part in zip(jax.tree.leaves(carries), found.carry, strict=True):
                whole[runs.start - share.start : runs.stop - share.start] = part

        tiles = (share[first : first + plan.size] for first in range(0, len(share), plan.size))
        devices.in_parallel(finish, tiles, devices.threads(), collect)
    return jax.tree.map(lambda x: devices.joined(x, job.runs), carries), collector.result()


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
        saved = Progress.unpacked(arrays)
        tick(len(runs) * int(saved.position - plan.marks[0]))
        if saved.done == len(plan.marks) - 1:
            return saved
    tile, due = Tile(plan, runs, saved), time.monotonic() + _CHECKPOINT_SECONDS
    while not is_cancelled():
        tick(len(runs) * tile.advance())
        if tile.finished:
            last = tile.progress(plan.job.keep_carry)
            if checkpoint:
                checkpoint.put(key, last.packed())
            return last
        if checkpoint and (is_cancelled() or time.monotonic() >= due):
            checkpoint.put(key, tile.progress(with_carry=True).packed())
            due = time.monotonic() + _CHECKPOINT_SECONDS
    raise CancelledError
