"""The verb that simulates runs at finite N."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import checks_passed, is_traced, warn
from .._models.base import AbstractModel
from .._results.coarseness import warn_if_coarse_from
from .._results.moments import Moments, Statistic
from .._results.runs import Resume, Runs
from .._results.status import Status, first_of
from . import random
from .checkpoint import check_path
from .collectors import quantities
from .job import Job, make_job
from .one_loop import in_one_loop
from .tiles import run_tiles


def simulate(
    model: AbstractModel,
    alphas: Any,
    *,
    N: int,
    runs: int | None = None,
    seed: Any = None,
    engine: str = "auto",
    dtype: Any = None,
    start: Any = None,
    first_run: Any = None,
    keep_weights: bool = False,
    keep_runs: bool = True,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Any:
    """Independent runs in N dimensions, recorded after round(αN) examples.

    Unless given, runs = 1 (or one for each of a batch of starts), seed = 0, dtype = float64 and
    first_run = 0. Run r depends only on (seed, r, engine, dtype); `first_run` is the first r, so
    that separate jobs can share a study.

    `start` is a `State`, a batch of them, a `RandomStart`, a `Curve`, or earlier `Runs`, which go
    on unbroken with their own runs, seed, engine and dtype. `engine` is "overlaps", whose cost
    does not depend on N, or "weights", which holds real vectors and can return them
    (`keep_weights=True`). Both sample the same law. A run that diverges is NaN from there on.

    The result is `Runs`, or with `keep_runs=False` just their `Moments`, in bounded memory. With
    `checkpoint=path` the same call resumes after Ctrl-C or a kill.

    >>> simulate(jd.LVQ(eta=1, delta=1), [0, 5], N=100, runs=64).error.shape
    (64, 2)
    """
    check_path(checkpoint)
    job = make_job(
        model, alphas, N, runs, seed, engine, dtype, start, first_run, keep_weights, keep_runs
    )
    checks_passed()
    if job.traced:
        if checkpoint is not None:
            raise TypeError("checkpoint cannot be used under jit or vmap")
        marks, valid, carry, found = _traced(job)
    else:
        marks, valid = np.round(np.append(job.clock, job.alphas) * job.engine.N).astype(int), True
        carry, found = run_tiles(job, marks, progress, checkpoint)

    shared = {"model": model, "N": job.engine.N, "engine": job.engine.name, "start": job.start}
    shared |= {"alpha": jnp.asarray(job.alphas), "examples": jnp.asarray(marks[1:])}
    seed, first_run, carry, found = jax.tree.map(
        jnp.asarray, (job.seed, job.first_run, carry, found)
    )
    if job.keep_runs:
        dead = jnp.isnan(found.error[:, -1])
        code = first_of((jnp.logical_not(valid), Status.invalid_input), (dead, Status.diverged))
        _warn_of(dead.sum(), job.runs, "are NaN from there on (see .ok)")
        resume = Resume(seed, first_run, carry if job.keep_carry else None)
        return Runs(code=code, resume=resume, **shared, **found._asdict()).raise_if_failed(
            False, {}
        )
    warn_if_coarse_from(model, model.start(), job.clock, flow=False)
    mean, std = found
    dead, _ = jnp.round(job.runs * mean.pop("diverged")).astype(int), std.pop("diverged")
    code = first_of((~jnp.all(valid), Status.invalid_input), (dead[-1] > 0, Status.diverged))
    _warn_of(dead[-1], job.runs, "make the moments NaN from there on (see .diverged)")
    shared |= {"mean": Statistic(mean), "std": Statistic(std), "diverged": dead, "runs": job.runs}
    return Moments(code=code, seed=seed, first_run=first_run, dtype=job.engine.dtype.name, **shared)


def _traced(job: Job) -> tuple[Any, Any, Any, Any]:
    keys = random.run_keys(job.seed, job.first_run + jnp.arange(job.runs))
    marks, valid, carry, found = in_one_loop(
        job.engine, job.model, keys, job.origin, job.clock, job.since, job.alphas
    )
    if not job.keep_runs:
        values = {name: x.astype(float) for name, x in quantities(found, jnp).items()}
        means = {name: x.mean(axis=0) for name, x in values.items()}
        found = means, {name: x.std(axis=0, ddof=1) for name, x in values.items()}
    return marks, valid, carry, found


def _warn_of(diverged: Any, runs: int, consequence: str) -> None:
    if not is_traced(diverged) and diverged:
        warn(
            f"{diverged} of {runs} runs diverged and {consequence}; "
            "lower eta or add weight decay (gamma)",
            RuntimeWarning,
        )
