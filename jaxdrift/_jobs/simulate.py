"""The verb that simulates runs at finite N."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import is_traced, warn
from .._core.model import AbstractModel
from .._core.verbs import Prepared, verb
from .._jax.trees import on_device
from .._results.moments import Moments, Statistic
from .._results.runs import Runs
from .._results.status import Status, first_of
from .._simulation.segments import Records
from .collectors import quantities
from .differentiated import traced_runs
from .enclosure import ENCLOSURE
from .job import Job, make_job
from .recorded_errors import needs_witnesses, with_resolved_errors
from .resuming import check_checkpoint
from .rounding import rounds_steps, unless_rounded
from .tiles import run_tiles
from .witnesses import witnesses

# Conditions for each run or for all of them, each with the status that it gives.
Failures = list[tuple[Array | bool, Status]]


@verb
def simulate(
    model: AbstractModel,
    alphas: Any,
    *,
    N: int | None = None,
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
    data: Any = None,
    test: Any = None,
) -> Prepared[Any]:
    """Independent runs in N dimensions, recorded after round(αN) examples.

    Unless given, runs = 1 (or one for each of a batch of starts), seed = 0, dtype = float64 and
    first_run = 0. Run r depends only on (seed, r, engine, dtype); `first_run` is the first r, so
    that separate jobs can share a study.

    `start` is a `State`, a batch of them, a `RandomStart`, a `Curve`, or earlier `Runs`, which go
    on unbroken with their own runs, seed, engine and dtype. `engine` is "overlaps", whose cost
    does not depend on N, or "weights", which holds real vectors and can return them
    (`keep_weights=True`). Both sample the same law. "diffusion" takes leaps of many examples, in a
    time that does not depend on N, and exact steps wherever a leap would be wrong.
    A run that diverges is NaN from there on.

    With `data`, a table with a row for each example, the inputs are its rows, drawn at random.
    Its columns are centred, and all scaled by one factor to a mean variance of 1. N is their
    number, the model's spectrum is ignored, and the error is the rows' mean `loss` without noise.
    `.test_error` is the same on the held-out rows of the table `test`.

    The result is `Runs`, or with `keep_runs=False` just their `Moments`, in bounded memory. With
    `checkpoint=path` the same call resumes after Ctrl-C or a kill.

    Runs have derivatives at fixed random numbers, in both modes. Those are refused where they would
    be biased: if the step jumps, as for LVQ1 and ReLU, or in a field that acts through jumps.

    >>> simulate(jd.LVQ(eta=1, delta=1), [0, 5], N=100, runs=64).error.shape
    (64, 2)
    """
    job = make_job(
        model,
        alphas,
        N,
        runs,
        seed,
        engine,
        dtype,
        start,
        first_run,
        keep_weights,
        keep_runs,
        data,
        test,
    )
    if checkpoint is not None and job.traced:
        raise TypeError("checkpoint cannot be used under jit or vmap, nor under grad")
    check_checkpoint(checkpoint, job.arguments)

    def run() -> Any:
        if enclosure := ENCLOSURE.get():
            enclosure.jobs.append(job)
        return solve(job.model)[0] if job.data else with_resolved_errors(solve, job)

    def solve(model: AbstractModel) -> tuple[Runs | Moments, Records | None]:
        if job.traced:
            marks, valid, carry, found = _traced(job._replace(model=model))
        else:
            marks = np.round(np.append(job.clock, job.alphas) * job.engine.N).astype(int)
            valid, (carry, found) = np.True_, run_tiles(job, model, marks, progress, checkpoint)

        # JAX would compile each of these small steps for each number of runs and of times.
        xp = jnp if job.traced else np
        shared = {
            "model": job.model,
            "N": job.engine.N,
            "engine": job.engine.name,
            "start": job.start,
            "input_table": job.data,
        }
        shared |= on_device({"alpha": job.alphas, "examples": marks[1:]})
        # Runs that are too slow have raised an error already, unless the call is traced.
        is_too_slow = job.traced and job.engine.is_too_slow(carry)
        failures = [(~valid, Status.invalid_input), (is_too_slow, Status.inaccurate)]
        if job.keep_runs:
            result, by_run = _runs(xp, job, failures, carry, found, shared), found
        else:
            mean, std, witnessed = found
            by_run = jax.tree.map(lambda x: x.swapaxes(0, 1), witnessed)
            result = _moments(xp, job, failures, mean, std, shared)
        return unless_rounded(job, result, by_run) if rounds_steps(job) else result, by_run

    return Prepared(run)


def _runs(
    xp: Any, job: Job, failures: Failures, carry: Any, found: Records, shared: dict[str, Any]
) -> Runs:
    dead = xp.isnan(found.error[:, -1])
    code = first_of(*failures, (dead, Status.diverged), xp=xp)
    _warn_of(dead.sum(), job, "are NaN from there on (see .ok)")
    resume = {"seed": job.seed, "first_run": job.first_run}
    resume["carry"] = carry if job.keep_carry else None
    return Runs(**shared, **on_device({"code": code, **resume, **found._asdict()}))


def _moments(
    xp: Any,
    job: Job,
    failures: Failures,
    mean: dict[str, Any],
    std: dict[str, Any],
    shared: dict[str, Any],
) -> Moments:
    dead, _ = xp.round(job.runs * mean.pop("diverged")).astype(int), std.pop("diverged")
    of_any_run = [(xp.any(holds), status) for holds, status in failures]
    code = first_of(*of_any_run, (dead[-1] > 0, Status.diverged), xp=xp)
    _warn_of(dead[-1], job, "make the moments NaN from there on (see .diverged)")
    fields = {"_mean": Statistic(mean), "_std": Statistic(std), "diverged": dead, "code": code}
    fields |= {"seed": job.seed, "first_run": job.first_run}
    return Moments(runs=job.runs, dtype=job.engine.dtype.name, **on_device(fields), **shared)


def _traced(job: Job) -> tuple[Any, Any, Any, Any]:
    marks, valid, carry, found = traced_runs(job)
    if not job.keep_runs:
        values = {name: x.astype(float) for name, x in quantities(found, jnp).items()}
        means = {name: x.mean(axis=0) for name, x in values.items()}
        deviations = {name: x.std(axis=0, ddof=1) for name, x in values.items()}
        by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), found)
        found = means, deviations, witnesses(by_time, jnp) if needs_witnesses(job) else None
    return marks, valid, carry, found


def _warn_of(diverged: Any, job: Job, consequence: str) -> None:
    # A sweep reports its failures through their status instead.
    if not is_traced(diverged) and diverged and not ENCLOSURE.get():
        advice = "lower eta or add weight decay (gamma)"
        warn(f"{diverged} of {job.runs} runs diverged and {consequence}; {advice}", RuntimeWarning)
