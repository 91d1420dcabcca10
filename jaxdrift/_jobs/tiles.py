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

from .._jax.fingerprint import fingerprint
from .._user_code.reading import last_reading
from . import devices
from .checkpoint import Checkpoint
from .collectors import collector_for
from .enclosure import ENCLOSURE, Enclosure
from .job import Job, tile_size
from .numbers import version_of
from .progress import progress_bar
from .resuming import Study, opened
from .saved_tiles import SIZE_KEY, reproduces, tile_key
from .threads import in_parallel
from .tile import Plan, Progress, Tile

_CHECKPOINT_SECONDS = 2.0


def run_tiles(
    job: Job, model: Any, marks: np.ndarray, progress: bool | None, path: Any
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
        _checkpoint(job, marks, share, path, enclosure) as checkpoint,
        progress_bar("simulating", len(share) * int(marks[-1] - marks[0]), progress) as tick,
    ):
        if model.order != job.model.order:
            job, checkpoint = job._replace(model=model), checkpoint.within(f"order {model.order}")
        plan = Plan(job, marks, checkpoint.settle(SIZE_KEY, tile_size(job)), collector)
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
        in_parallel(finish, tiles, devices.threads(), collect)
    return jax.tree.map(lambda x: devices.joined(x, job.runs), carries), collector.result()


@contextlib.contextmanager
def _checkpoint(
    job: Job, marks: np.ndarray, share: range, path: Any, enclosure: Enclosure
) -> Iterator[Checkpoint]:
    """The checkpoint at `path`, or else a section of the enclosing sweep's checkpoint."""

    def code() -> str | None:
        reading = last_reading(job.model)
        return None if reading.identities else reading.digest

    def outdated(checkpoint: Checkpoint) -> list[str] | None:
        return [] if reproduces(job, marks, share, checkpoint) else None

    if path is None and enclosure.checkpoint and code() is not None:
        yield enclosure.checkpoint.within(fingerprint(job.arguments(), code()))
        return
    if path is None:
        yield Checkpoint()
        return
    with opened(path, Study(job.arguments, version_of(job), code, outdated)) as checkpoint:
        yield checkpoint


def _finish(
    plan: Plan,
    runs: range,
    checkpoint: Checkpoint,
    tick: Callable[[float], None],
    cancelled: Callable[[], bool],
) -> Progress:
    """Takes one tile from where it was saved to its end. Several threads may do so at once."""
    arrays = checkpoint.get(tile_key(runs))
    saved = None if arrays is None else Progress.unpacked(arrays)
    if saved:
        tick(len(runs) * int(saved.position - plan.marks[0]))
        if saved.done == len(plan.marks) - 1:
            return saved
    tile, due = Tile(plan, runs, saved), time.monotonic() + _CHECKPOINT_SECONDS
    while not cancelled():
        tick(len(runs) * tile.advance())
        if tile.finished:
            checkpoint.put(tile_key(runs), (last := tile.progress(plan.job.keep_carry)).packed())
            return last
        if checkpoint and (cancelled() or time.monotonic() >= due):
            checkpoint.put(tile_key(runs), tile.progress(with_carry=True).packed())
            due = time.monotonic() + _CHECKPOINT_SECONDS
    raise CancelledError
