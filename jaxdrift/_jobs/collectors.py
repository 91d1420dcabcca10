"""What is kept of a simulation's tiles: every run, or running means and deviations."""

from typing import Any

import jax
import numpy as np

from .._core.state import heaviest, specialization
from .._simulation.segments import Records
from . import devices
from .job import Job
from .recorded_errors import needs_witnesses
from .witnesses import witnesses

Arrays = list[np.ndarray]


def collector_for(job: Job, share: range) -> "EveryRun | RunningMoments | WitnessedMoments":
    """The collector for `share`, which is this process's part of the job's runs."""
    if job.keep_runs:
        return EveryRun(share, job.runs)
    return WitnessedMoments() if needs_witnesses(job) else RunningMoments()


class EveryRun:
    """Keeps the records of every run. `share` is this process's part of all `runs`."""

    def __init__(self, share: range, runs: int) -> None:
        self._share, self._runs = share, runs
        self._arrays: Arrays = []

    def prepare(self, shapes: Records, T: int) -> None:
        """Allocates the arrays for T times, given the shapes of one segment's records."""
        leaves, self._structure = jax.tree.flatten(shapes)
        self._arrays = [np.empty((len(self._share), T, *s.shape[2:]), s.dtype) for s in leaves]

    def digest(self, records: Records) -> Arrays:
        """What to keep of records with the axes (times, runs, …). The times stay first."""
        return jax.tree.leaves(records)

    def add(self, tile: range, digest: Arrays) -> None:
        first = tile.start - self._share.start
        for whole, part in zip(self._arrays, digest, strict=True):
            whole[first : first + len(tile)] = part.swapaxes(0, 1)

    def result(self) -> Any:
        whole = [devices.joined(array, self._runs) for array in self._arrays]
        return jax.tree.unflatten(self._structure, whole)


def quantities(records: Records, xp: Any) -> dict[str, Any]:
    """The quantities whose moments are taken. The mean of "diverged" is the share of such runs."""
    return {
        "error": records.error,
        "R": records.R,
        "Q": records.Q,
        "specialization": specialization(heaviest(records.R, records.hidden_overlaps, xp), xp),
        "diverged": xp.isnan(records.error),
        **records.observables,
        **records.extras,
    }


class RunningMoments:
    """Merges the tiles' means and sums of squares in order (Chan, Golub and LeVeque, 1983)."""

    def prepare(self, shapes: Records, T: int) -> None:
        none = jax.tree.map(lambda s: np.zeros((T, 1, *s.shape[2:])), shapes)
        self._names, self._count, self._sums = list(quantities(none, np)), 0, self.digest(none)

    def digest(self, records: Records) -> Arrays:
        values = (x.astype(float) for x in quantities(records, np).values())
        return [np.stack([x.mean(axis=1), x.var(axis=1) * x.shape[1]], axis=1) for x in values]

    def add(self, tile: range, digest: Arrays) -> None:
        self._merge(len(tile), digest)

    def _merge(self, count: int, digest: Arrays) -> None:
        total = self._count + count
        for ours, theirs in zip(self._sums, digest, strict=True):
            gap, weight = theirs[:, 0] - ours[:, 0], count / max(total, 1)
            ours[:, 0] += weight * gap
            ours[:, 1] += theirs[:, 1] + self._count * weight * gap**2
        self._count = total

    def result(self) -> Any:
        """The means and the deviations, by name, and no witnesses."""
        counts = devices.gathered(np.array(self._count))
        parts = [devices.gathered(sums) for sums in self._sums]
        self._count, self._sums = 0, [np.zeros_like(sums) for sums in self._sums]
        for process, count in enumerate(counts):
            self._merge(count, [part[process] for part in parts])
        sums = dict(zip(self._names, self._sums, strict=True))
        freedom = self._count - 1 or np.nan
        means = {name: x[:, 0] for name, x in sums.items()}
        return means, {name: np.sqrt(x[:, 1] / freedom) for name, x in sums.items()}, None


class WitnessedMoments:
    """`RunningMoments`, and the `witnesses` of all runs. A digest begins with the witnesses."""

    def prepare(self, shapes: Records, T: int) -> None:
        self._moments = RunningMoments()
        self._moments.prepare(shapes, T)
        none = jax.tree.map(lambda s: np.zeros((T, 1, *s.shape[2:]), s.dtype), shapes)
        # These only give the shapes, in a process that has no runs.
        self._arrays, self._structure = jax.tree.flatten(witnesses(none, np))
        self._has_runs = False

    def digest(self, records: Records) -> Arrays:
        return [*jax.tree.leaves(witnesses(records, np)), *self._moments.digest(records)]

    def add(self, tile: range, digest: Arrays) -> None:
        found, sums = digest[: len(self._arrays)], digest[len(self._arrays) :]
        self._moments.add(tile, sums)
        if self._has_runs:
            found = jax.tree.leaves(self._joined([self._arrays, found]))
        self._arrays, self._has_runs = found, True

    def result(self) -> Any:
        """The means and the deviations, by name, and the witnesses."""
        mean, std, _ = self._moments.result()
        have_runs = devices.gathered(np.array(self._has_runs))
        parts = zip(*(devices.gathered(x)[have_runs] for x in self._arrays), strict=True)
        return mean, std, self._joined(list(map(list, parts)))

    def _joined(self, parts: list[Arrays]) -> Records:
        arrays = [np.concatenate(each, axis=1) for each in zip(*parts, strict=True)]
        return witnesses(jax.tree.unflatten(self._structure, arrays), np)
