"""What is kept of a simulation's records: every run, or their means and deviations."""

from types import ModuleType
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .._core.live import measure_live_units
from .._core.state import Numbers, heaviest, specialization
from .._simulation.segments import Records
from . import devices
from .job import Job, Summary

type Arrays = list[np.ndarray]
# The `records` and the `summary` of an `Outcome`.
type Kept = tuple[Records | None, Summary | None]


class Collector(Protocol):
    """Gathers the tiles of a plain call, in order."""

    def prepare(self, shapes: Records, T: int) -> None:
        """Makes room for T times, given the shapes of one segment's records."""

    def condense(self, records: Records) -> Arrays:
        """What to keep of records with the axes (times, runs, …). The times stay first."""
        ...

    def add(self, tile: range, condensed: Arrays) -> None:
        """Takes in what was kept of all records of these runs."""

    def result(self) -> Kept:
        """What is kept of the runs of all processes."""
        ...


def collector_for(job: Job, share: range) -> Collector:
    """The collector for `share`, which is this process's part of the job's runs."""
    if job.keep_runs:
        return EveryRun(share, job.runs)
    moments = RunningMoments(job.model.exchangeable)
    return WitnessedMoments(moments) if _needs_witnesses(job) else moments


def collect_traced(job: Job, records: Records) -> Kept:
    """What a collector gives, from traced records of all runs with the axes (runs, times, …)."""
    if job.keep_runs:
        return records, None
    quantities = _quantities(records, job.model.exchangeable, jnp)
    values = {name: jnp.asarray(x, float) for name, x in quantities.items()}
    summary = Summary(
        mean={name: x.mean(axis=0) for name, x in values.items()},
        std={name: x.std(axis=0, ddof=1) for name, x in values.items()},
    )
    if not _needs_witnesses(job):
        return None, summary
    return _swap_axes(pick_witnesses(_swap_axes(records), jnp)), summary


def _needs_witnesses(job: Job) -> bool:
    """Whether a check needs real runs. The mean of the runs' states is no state of any run."""
    return job.checks_quadrature or job.engine.rounds_steps


def pick_witnesses(records: Records, xp: ModuleType) -> Records:
    """The few runs that stand for all: at each time the first run, the one with the longest
    students and the one with the least error.

    The axes are (times, runs, …). The witnesses of joined witnesses are those of all runs.
    """
    # In single precision runs that differ only by rounding tie, so every machine picks the same.
    with np.errstate(over="ignore", invalid="ignore"):  # runs on their way to diverge
        ranked = xp.trace(records.Q, axis1=-2, axis2=-1), -records.error
        scores = [xp.nan_to_num(x.astype(np.float32), nan=-np.inf) for x in ranked]
    longest, best = (xp.argmax(x, axis=1) for x in scores)
    runs = xp.stack([xp.zeros_like(longest), longest, best], axis=1)
    return jax.tree.map(lambda x: x[xp.arange(len(runs))[:, None], runs], records)


def _swap_axes(records: Records) -> Records:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), records)


class EveryRun:
    """Keeps the records of every run. `share` is this process's part of all `runs`."""

    def __init__(self, share: range, runs: int) -> None:
        self._share, self._runs = share, runs
        self._arrays: Arrays = []

    def prepare(self, shapes: Records, T: int) -> None:
        leaves, self._structure = jax.tree.flatten(shapes)
        self._arrays = [np.empty((len(self._share), T, *s.shape[2:]), s.dtype) for s in leaves]

    def condense(self, records: Records) -> Arrays:
        return jax.tree.leaves(records)

    def add(self, tile: range, condensed: Arrays) -> None:
        first = tile.start - self._share.start
        for whole, part in zip(self._arrays, condensed, strict=True):
            whole[first : first + len(tile)] = part.swapaxes(0, 1)

    def result(self) -> Kept:
        whole = [devices.join_shares(array, self._runs) for array in self._arrays]
        return jax.tree.unflatten(self._structure, whole), None


def _quantities(records: Records, has_units: bool, xp: ModuleType) -> dict[str, Numbers]:
    """The quantities whose moments are taken. The mean of "diverged" is the share of such runs."""
    R = heaviest(records.R, records.hidden_overlaps, xp)
    return {
        "error": records.error,
        "R": records.R,
        "Q": records.Q,
        "specialization": specialization(R, xp),
        **(measure_live_units(R, records.Q, records.extras) if has_units else {}),
        "diverged": xp.isnan(records.error),
        **records.observables,
        **records.extras,
    }


class RunningMoments:
    """Merges the tiles' means and sums of squares in order (Chan, Golub and LeVeque, 1983)."""

    def __init__(self, has_units: bool) -> None:
        self._has_units = has_units  # whether the students are the units of one network

    def prepare(self, shapes: Records, T: int) -> None:
        none = jax.tree.map(lambda s: np.zeros((T, 1, *s.shape[2:])), shapes)
        self._names = list(_quantities(none, self._has_units, np))
        self._count, self._sums = 0, self.condense(none)

    def condense(self, records: Records) -> Arrays:
        values = (x.astype(float) for x in _quantities(records, self._has_units, np).values())
        return [np.stack([x.mean(axis=1), x.var(axis=1) * x.shape[1]], axis=1) for x in values]

    def add(self, tile: range, condensed: Arrays) -> None:
        self._merge(len(tile), condensed)

    def _merge(self, count: int, condensed: Arrays) -> None:
        total = self._count + count
        for ours, theirs in zip(self._sums, condensed, strict=True):
            gap, weight = theirs[:, 0] - ours[:, 0], count / max(total, 1)
            ours[:, 0] += weight * gap
            ours[:, 1] += theirs[:, 1] + self._count * weight * gap**2
        self._count = total

    def result(self) -> Kept:
        counts = devices.gather_from_processes(np.array(self._count))
        parts = [devices.gather_from_processes(sums) for sums in self._sums]
        self._count, self._sums = 0, [np.zeros_like(sums) for sums in self._sums]
        for process, count in enumerate(counts):
            self._merge(count, [part[process] for part in parts])
        sums = dict(zip(self._names, self._sums, strict=True))
        freedom = self._count - 1 or np.nan
        mean: dict[str, Any] = {name: x[:, 0] for name, x in sums.items()}
        std: dict[str, Any] = {name: np.sqrt(x[:, 1] / freedom) for name, x in sums.items()}
        return None, Summary(mean, std)


class WitnessedMoments:
    """`RunningMoments`, and the witnesses of all runs, which come first in what it keeps."""

    def __init__(self, moments: RunningMoments) -> None:
        self._moments = moments

    def prepare(self, shapes: Records, T: int) -> None:
        self._moments.prepare(shapes, T)
        none = jax.tree.map(lambda s: np.zeros((T, 1, *s.shape[2:]), s.dtype), shapes)
        # These only give the shapes, in a process that has no runs.
        self._arrays, self._structure = jax.tree.flatten(pick_witnesses(none, np))
        self._has_runs = False

    def condense(self, records: Records) -> Arrays:
        return [*jax.tree.leaves(pick_witnesses(records, np)), *self._moments.condense(records)]

    def add(self, tile: range, condensed: Arrays) -> None:
        found, sums = condensed[: len(self._arrays)], condensed[len(self._arrays) :]
        self._moments.add(tile, sums)
        if self._has_runs:
            found = jax.tree.leaves(self._join([self._arrays, found]))
        self._arrays, self._has_runs = found, True

    def result(self) -> Kept:
        _, summary = self._moments.result()
        have_runs = devices.gather_from_processes(np.array(self._has_runs))
        parts = zip(
            *(devices.gather_from_processes(x)[have_runs] for x in self._arrays), strict=True
        )
        return _swap_axes(self._join(list(map(list, parts)))), summary

    def _join(self, parts: list[Arrays]) -> Records:
        arrays = [np.concatenate(each, axis=1) for each in zip(*parts, strict=True)]
        return pick_witnesses(jax.tree.unflatten(self._structure, arrays), np)
