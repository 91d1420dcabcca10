"""Tells whether a checkpoint's tiles belong to a job, by simulating some of them again."""

import jax
import numpy as np

from .checkpoint import Checkpoint
from .collectors import collector_for
from .job import Job
from .tile import Plan, Progress, Tile

SIZE_KEY = "runs in a tile"
# If a tile would take longer than this, only its first run is repeated.
_QUICK_NANOSECONDS = 5e9


def tile_key(runs: range) -> str:
    return f"tile {runs.start}"


def reproduces(job: Job, marks: np.ndarray, share: range, checkpoint: Checkpoint) -> bool:
    keys = set(checkpoint.keys()) - {"study", SIZE_KEY}
    if not keys:
        return True
    if (size := checkpoint.get(SIZE_KEY)) is None:
        return False
    size = int(size[0])
    tiles = [share[first : first + size] for first in range(0, len(share), size)]
    tiles = [runs for runs in tiles if tile_key(runs) in keys]

    def saved(runs: range) -> Progress:
        return Progress.unpacked(checkpoint.get(tile_key(runs)) or [])

    if len(tiles) < len(keys) or not all(_fits(job, marks, runs, saved(runs)) for runs in tiles):
        return False
    furthest = max(tiles, key=lambda runs: saved(runs)[:2])
    starts_differ = any(len(x) > 1 for x in jax.tree.leaves(job.origin))
    nanoseconds = size * (saved(furthest).position - marks[0]) * job.engine.cost(job.model)
    if job.keep_runs and not starts_differ and nanoseconds > _QUICK_NANOSECONDS:
        return _repeats(job, marks, 1, furthest[:1], _first_run(saved(furthest)))
    # Moments do not say how many runs the last tile had.
    whole = {furthest} if job.keep_runs else {furthest, tiles[-1]}
    begun = set(tiles) - whole if starts_differ else set()
    return all(_repeats(job, marks, size, runs, saved(runs)) for runs in whole) and all(
        _repeats(job, marks, size, runs, _first_record(marks, saved(runs))) for runs in begun
    )


def _fits(job: Job, marks: np.ndarray, runs: range, saved: Progress) -> bool:
    """Whether a tile of this job could have stopped with this progress."""
    T = len(marks) - 1
    if saved.done > T or not marks[saved.done] <= saved.position <= marks[min(saved.done + 1, T)]:
        return False
    counted = not job.keep_runs or saved.digest[0].shape[1] == len(runs)
    return counted and bool(saved.carry) == (job.keep_carry or saved.done < T)


def _first_run(saved: Progress) -> Progress:
    carry, digest = [x[:1] for x in saved.carry], [x[:, :1] for x in saved.digest]
    return saved._replace(carry=carry, digest=digest)


def _first_record(marks: np.ndarray, saved: Progress) -> Progress:
    return Progress(marks[1], 1, [], [x[:1] for x in saved.digest]) if saved.done else saved


def _repeats(job: Job, marks: np.ndarray, size: int, runs: range, saved: Progress) -> bool:
    marks = np.append(marks[: saved.done + 1], saved.position)
    tile = Tile(Plan(job, marks, size, collector_for(job, runs[:0])), runs)
    while not tile.finished:
        tile.advance()
    again = tile.progress(with_carry=bool(saved.carry))
    new = [*again.carry, *(x[: saved.done] for x in again.digest)]
    old = [*saved.carry, *saved.digest]
    # Other software rounds differently, and the escape from a plateau magnifies that.
    tolerance = np.finfo(job.engine.dtype).eps ** 0.5
    return len(old) == len(new) and all(
        (x.shape, x.dtype) == (y.shape, y.dtype) and np.allclose(x, y, tolerance, tolerance, True)
        for x, y in zip(old, new, strict=True)
    )
