"""The verb that simulates runs at finite N."""

import functools
import os
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import ArrayLike

from .._base.checks import flag, integer, is_known_true, is_traced, require, times, warn
from .._base.host import on_device
from .._base.input_table import TableNote, note_of
from .._core.model import AbstractModel
from .._core.orders import quadrature_order
from .._core.step import check_has_runs
from .._core.verbs import Prepared, verb
from .._results.moments import Moments, Statistic
from .._results.runs import Runs
from .._results.status import Status, first_of
from .._simulation.engine import AbstractEngine
from .._simulation.limits import (
    ENGINES,
    check_engine_name,
    check_rates,
    choose_engine,
    examples_condition,
    float_type,
)
from .._simulation.on_data import check_for_a_table, table_engine, without_spectrum
from .._simulation.origin import RunsStart, inherited_options, read_start
from .._simulation.segments import Records
from .._user_code.admission import admit_for_theory, admit_model
from .._user_code.contract import check_loss
from .._user_code.reading import is_traced_call, read_anew
from .differentiated import run_traced
from .enclosure import ENCLOSURE
from .job import Job, Outcome, Summary
from .recorded_errors import solve_with_resolved_errors
from .resuming import FileName, check_checkpoint
from .rounding import check_rounding
from .tiles import check_job_fits, run_tiles


@verb
def simulate(
    model: AbstractModel,
    alphas: npt.ArrayLike,
    *,
    N: int | None = None,
    runs: int | None = None,
    seed: ArrayLike | None = None,
    engine: str = "auto",
    dtype: npt.DTypeLike | None = None,
    start: RunsStart = None,
    first_run: ArrayLike | None = None,
    keep_weights: bool = False,
    keep_runs: bool = True,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    data: npt.ArrayLike | None = None,
    test: npt.ArrayLike | None = None,
) -> Prepared[Any]:
    """Independent runs in N dimensions, recorded after round(αN) examples.

    Unless given, runs = 1 (or one for each of a batch of starts), seed = 0, dtype = float64 and
    first_run = 0. Run r depends only on (seed, r, engine, dtype); `first_run` is the first r, so
    that separate jobs can share the runs.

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
    keep_runs, keep_weights = flag("keep_runs", keep_runs), flag("keep_weights", keep_weights)
    if keep_weights and not keep_runs:
        raise ValueError("keep_weights=True needs keep_runs=True")
    earlier_engine, earlier_dtype = inherited_options(start, has_table=data is not None)
    name = _engine_name(engine, earlier_engine, keep_weights, has_table=data is not None)
    dtype = earlier_dtype if dtype is None else dtype
    if data is None:
        model, chosen = _for_gaussian_inputs(model, name, N, dtype, test)
        table_note = test_note = None
    else:
        model, chosen, table_note = _for_a_table(model, data, N, dtype, test)
        test_note = None if test is None or is_traced(test) else note_of(test, "test")

    recorded, origin, runs_in_start = read_start(model, chosen, start, seed, first_run)
    runs = integer("runs", (runs_in_start or 1) if runs is None else runs, 1)
    if runs_in_start not in (None, runs):
        raise ValueError(f"runs must be {runs_in_start}, the number of runs in start, got {runs}")
    record_at = times(alphas, origin.alpha)
    model.timeline.check(origin.alpha, record_at[-1])
    check_rates(model, chosen, origin.alpha, record_at[-1])
    require([examples_condition(chosen, record_at[-1])])

    takes_quadrature = quadrature_order(model, origin.typical_state(model)) is not None
    job = Job(
        engine=chosen,
        model=model,
        runs=runs,
        start=recorded,
        origin=origin,
        alphas=record_at,
        keep_runs=keep_runs,
        keep_carry=keep_weights or (keep_runs and not chosen.holds_vectors),
        data=table_note,
        test=test_note,
        is_traced=is_traced_call(model, chosen, recorded, origin, record_at),
        checks_quadrature=takes_quadrature and data is None,  # a table's error is a mean over rows
    )
    check_job_fits(job)
    if checkpoint is not None:
        if job.is_traced:
            raise TypeError("checkpoint cannot be used under jit or vmap, nor under grad")
        check_checkpoint(checkpoint, job.arguments)

    def run() -> Runs | Moments:
        if enclosure := ENCLOSURE.get():
            enclosure.jobs.append(job)
        solve = functools.partial(_solve, job, progress, checkpoint)
        return solve_with_resolved_errors(solve, job) if job.checks_quadrature else solve(model)[0]

    return Prepared(run)


def _engine_name(engine: object, earlier: str, keep_weights: bool, has_table: bool) -> str:
    """The engine that the options ask for, or "auto" if they leave it to N and the model."""
    name = check_engine_name(engine)
    if not (has_table or keep_weights):
        return check_engine_name(earlier) if name == "auto" else name
    if name not in ("auto", "weights"):
        option = "data=" if has_table else "keep_weights=True"
        raise ValueError(f"{option} needs engine='weights', got engine={name!r}")
    return "weights"


def _for_gaussian_inputs(
    model: AbstractModel, name: str, N: object, dtype: object, test: object
) -> tuple[AbstractModel, AbstractEngine]:
    """The checked model and its engine."""
    follows_flow = name in ENGINES and ENGINES[name].follows_flow
    model = admit_for_theory(model) if follows_flow else admit_model(model)
    check_has_runs(model)
    if test is not None:
        raise ValueError("test= needs data=: without a table, .error is that on new inputs already")
    if N is None:
        raise TypeError("simulate needs N, the number of inputs, or else data")
    return model, choose_engine(model, name, N, dtype)


def _for_a_table(
    model: AbstractModel, data: object, N: object, dtype: object, test: object
) -> tuple[AbstractModel, AbstractEngine, TableNote]:
    """The checked model, the engine that holds the table, and what a result notes of the table."""
    model = admit_model(without_spectrum(model))
    check_has_runs(model)
    check_for_a_table(model)
    check_loss(model, "data=")
    engine, note = table_engine(data, N, float_type(dtype), test)
    engine.check_room(model, engine.N)
    return read_anew(model, with_loss=True), engine, note


def _solve(
    job: Job, progress: bool | None, checkpoint: FileName | None, model: AbstractModel
) -> tuple[Runs | Moments, Records | None]:
    """The result and its `Outcome.records`. `model` is the job's, perhaps at a finer order."""
    if job.is_traced:
        xp, outcome = jnp, run_traced(job._replace(model=model))
    else:  # with NumPy, since JAX would compile each small step for each number of runs and times
        xp, outcome = np, run_tiles(job, model, progress, checkpoint)
    if outcome.summary is None:
        result = _as_runs(job, outcome, xp)
    else:
        result = _as_moments(job, outcome, outcome.summary, xp)
    if job.engine.rounds_steps:
        assert outcome.records is not None
        result = check_rounding(job, result, outcome.records, xp)
    return result, outcome.records


def _as_runs(job: Job, outcome: Outcome, xp: ModuleType) -> Runs:
    assert outcome.records is not None
    diverged = xp.isnan(outcome.records.error[:, -1])
    _warn_of_divergence(diverged.sum(), job, "are NaN from there on (see .ok)")
    arrays = {
        **outcome.records._asdict(),
        "code": _status(outcome.is_invalid, outcome.is_too_slow, diverged, xp),
        "carry": outcome.carry if job.keep_carry else None,
    }
    return Runs(**_common_fields(job, outcome), **on_device(arrays))


def _as_moments(job: Job, outcome: Outcome, summary: Summary, xp: ModuleType) -> Moments:
    mean, std = (dict(moments) for moments in summary)
    diverged = xp.round(job.runs * mean["diverged"]).astype(int)
    del mean["diverged"], std["diverged"]
    _warn_of_divergence(diverged[-1], job, "make the moments NaN from there on (see .diverged)")
    code = _status(xp.any(outcome.is_invalid), xp.any(outcome.is_too_slow), diverged[-1] > 0, xp)
    arrays = {"_mean": Statistic(mean), "_std": Statistic(std), "diverged": diverged, "code": code}
    dtype = job.engine.dtype.name
    return Moments(**_common_fields(job, outcome), **on_device(arrays), runs=job.runs, dtype=dtype)


def _common_fields(job: Job, outcome: Outcome) -> dict[str, Any]:
    """The fields that both `Runs` and `Moments` have."""
    arrays = {
        "alpha": job.alphas,
        "examples": outcome.marks[1:],
        "seed": job.origin.seed,
        "first_run": job.origin.first_run,
    }
    return on_device(arrays) | {
        "model": job.model,
        "N": job.engine.N,
        "engine": job.engine.name,
        "start": job.start,
        "input_table": job.data,
    }


def _status(
    is_invalid: ArrayLike, is_too_slow: ArrayLike, diverged: ArrayLike, xp: ModuleType
) -> ArrayLike:
    return first_of(
        (is_invalid, Status.invalid_input),
        (is_too_slow, Status.inaccurate),
        (diverged, Status.diverged),
        xp=xp,
    )


def _warn_of_divergence(count: ArrayLike, job: Job, consequence: str) -> None:
    # A sweep reports its failures through their status instead.
    if is_known_true(count) and not ENCLOSURE.get():
        advice = "lower eta or add weight decay (gamma)"
        warn(f"{count} of {job.runs} runs diverged and {consequence}; {advice}", RuntimeWarning)
