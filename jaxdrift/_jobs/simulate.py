"""The verb that simulates runs at finite N."""

import os
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._base.checks import is_traced, warn
from .._core.model import AbstractModel
from .._core.verbs import Prepared, verb
from .._jax.trees import on_device
from .._results.carries import Leaps
from .._results.moments import Moments, Statistic
from .._results.runs import Resume, Runs
from .._results.status import Status, first_of
from .._simulation.leap_lengths import has_given_up
from .._simulation.segments import Records
from .collectors import quantities
from .differentiated import traced_runs
from .enclosure import ENCLOSURE
from .job import Job, make_job
from .recorded_errors import with_resolved_errors
from .resuming import check_checkpoint
from .tiles import run_tiles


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
    time that does not depend on N, and refuses an N too small for that.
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
        return solve(job.model) if job.data else with_resolved_errors(solve, job)

    def solve(model: AbstractModel) -> Runs | Moments:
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
        if job.keep_runs:
            return _runs(xp, job, valid, carry, found, shared)
        return _moments(xp, job, valid, found[0], found[1], shared)

    return Prepared(run)


def _runs(
    xp: Any, job: Job, valid: Any, carry: Any, found: Records, shared: dict[str, Any]
) -> Runs:
    dead = xp.isnan(found.error[:, -1])
    gave_up = has_given_up(carry.streak) if isinstance(carry, Leaps) else False
    cases = (~valid, Status.invalid_input), (gave_up, Status.inaccurate), (dead, Status.diverged)
    code = first_of(*cases, xp=xp)
    _warn_of(dead.sum(), job, "are NaN from there on (see .ok)")
    resume = Resume(job.seed, job.first_run, carry if job.keep_carry else None)
    return Runs(**shared, **on_device({"code": code, "resume": resume, **found._asdict()}))


def _moments(
    xp: Any, job: Job, valid: Any, mean: dict[str, Any], std: dict[str, Any], shared: dict[str, Any]
) -> Moments:
    dead, _ = xp.round(job.runs * mean.pop("diverged")).astype(int), std.pop("diverged")
    code = first_of((~valid.all(), Status.invalid_input), (dead[-1] > 0, Status.diverged), xp=xp)
    _warn_of(dead[-1], job, "make the moments NaN from there on (see .diverged)")
    fields = {"_mean": Statistic(mean), "_std": Statistic(std), "diverged": dead, "code": code}
    fields |= {"seed": job.seed, "first_run": job.first_run}
    return Moments(runs=job.runs, dtype=job.engine.dtype.name, **on_device(fields), **shared)


def _traced(job: Job) -> tuple[Any, Any, Any, Any]:
    marks, valid, carry, found = traced_runs(job)
    if not job.keep_runs:
        values = {name: x.astype(float) for name, x in quantities(found, jnp).items()}
        means = {name: x.mean(axis=0) for name, x in values.items()}
        found = means, {name: x.std(axis=0, ddof=1) for name, x in values.items()}
    return marks, valid, carry, found


def _warn_of(diverged: Any, job: Job, consequence: str) -> None:
    # A sweep reports its failures through their status instead.
    if not is_traced(diverged) and diverged and not ENCLOSURE.get():
        what, advice = "diverged", "lower eta or add weight decay (gamma)"
        if job.engine.name == "diffusion":
            what, advice = (
                f"{what}, or moved too fast for leaps,",
                f"{advice}, or use engine='overlaps'",
            )
        warn(f"{diverged} of {job.runs} runs {what} and {consequence}; {advice}", RuntimeWarning)
