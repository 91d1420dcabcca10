"""The verb that simulates runs at finite N."""

import os
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import checks_passed, flag, integer, is_traced, times, under_transformation, warn
from .._host import check_memory
from .._models.base import AbstractModel, check_model
from .._models.state import EndOfRuns, RandomStart, StateAt
from .._results.moments import Moments, Statistic
from .._results.runs import Paused, Resume, Runs
from .._results.starts import resolve_start
from .._results.status import Status, first_of
from . import devices, random
from .checkpoint import check_path
from .collectors import quantities
from .limits import check_rates, choose_engine
from .one_loop import in_one_loop
from .tiles import Job, run_tiles, tile_width

_MEAN, _DEVIATION = partial(jnp.mean, axis=0), partial(jnp.std, axis=0, ddof=1)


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
    check_model(model)
    model.check_simulable()
    check_path(checkpoint)
    keep_runs = flag("keep_runs", keep_runs)
    if flag("keep_weights", keep_weights):
        if not keep_runs:
            raise ValueError("keep_weights=True needs keep_runs=True")
        if engine == "overlaps":
            raise ValueError("keep_weights=True needs engine='weights', got engine='overlaps'")
        engine = "weights" if engine == "auto" else engine

    if isinstance(start, EndOfRuns) and seed is None:
        warn(
            "start=runs.final begins again at α = 0, where the default seed repeats the random "
            "numbers that led to it and so biases the result. "
            "Pass start=runs to go on, or a new seed",
        )
    start = start.paused if isinstance(start, Runs) else start
    if isinstance(start, Paused):
        _check_continuation(model, start, N, engine, dtype)
        engine, dtype, clock, since = start.engine, start.dtype, start.alpha, np.inf
        (old_seed, old_first, origin), batch = start.resume, start.runs
    else:
        start = _fresh_start(model, start)
        origin, clock = (
            (start, 0.0) if isinstance(start, RandomStart) else resolve_start(model, start)
        )
        old_seed, old_first, since = 0, 0, clock
        batch = len(origin.Q) if origin.Q.ndim == 3 else None
    runs = integer("runs", (batch or 1) if runs is None else runs, 1)
    if batch not in (None, runs):
        raise ValueError(f"runs must be {batch}, the number of runs in start, got {runs}")
    seed = random.index("seed", old_seed if seed is None else seed)
    first_run = random.index("first_run", old_first if first_run is None else first_run)
    name, stepper = choose_engine(model, engine, N, np.float64 if dtype is None else dtype)
    alphas = times(alphas, clock)
    model.timeline.check(clock, alphas[-1])
    check_rates(model, stepper, clock, alphas[-1])
    if not is_traced(alphas) and alphas[-1] * N > random.most_examples():
        raise ValueError(
            f"alphas[-1] * N must be at most {random.most_examples():.3g} examples, "
            f"got {alphas[-1]:g} * {N}"
        )

    if batch is None:
        origin = jax.tree.map(lambda x: x[None], origin)
    keep = keep_runs and (keep_weights or name == "overlaps")
    job = Job(stepper, model, seed, first_run, runs, origin, None, since, keep_runs, keep)
    traced = under_transformation(model, alphas, origin, clock, seed, first_run)
    _check_size(job, len(alphas), traced)
    checks_passed()

    if traced:
        if checkpoint is not None:
            raise TypeError("checkpoint cannot be used under jit or vmap")
        keys = random.run_keys(seed, first_run + jnp.arange(runs))
        marks, valid, carry, found = in_one_loop(stepper, model, keys, origin, clock, since, alphas)
        if not keep_runs:
            values = {name: x.astype(float) for name, x in quantities(found, jnp).items()}
            found = [{k: f(x) for k, x in values.items()} for f in (_MEAN, _DEVIATION)]
    else:
        marks, valid = np.round(np.append(clock, alphas) * stepper.N).astype(int), True
        carry, found = run_tiles(job._replace(marks=marks), progress, checkpoint)
    shared = {"model": model, "N": stepper.N, "engine": name, "start": start}
    shared |= {"alpha": jnp.asarray(alphas), "examples": jnp.asarray(marks[1:])}
    seed, first_run, carry, found = jax.tree.map(jnp.asarray, (seed, first_run, carry, found))
    if keep_runs:
        dead = jnp.isnan(found.error[:, -1])
        code = first_of((jnp.logical_not(valid), Status.invalid_input), (dead, Status.diverged))
        _warn_of(dead.sum(), runs, "are NaN from there on (see .ok)")
        resume = Resume(seed, first_run, carry if keep else None)
        result = Runs(code=code, resume=resume, **shared, **found._asdict())
        return result.raise_if_failed(False, {})
    dead = jnp.round(runs * found[0].pop("diverged")).astype(int)
    del found[1]["diverged"]
    code = first_of((~jnp.all(valid), Status.invalid_input), (dead[-1] > 0, Status.diverged))
    _warn_of(dead[-1], runs, "make the moments NaN from there on (see .diverged)")
    shared |= {"mean": Statistic(found[0]), "std": Statistic(found[1]), "diverged": dead}
    return Moments(
        code=code, seed=seed, first_run=first_run, runs=runs, dtype=stepper.dtype.name, **shared
    )


def _warn_of(diverged: Any, runs: int, consequence: str) -> None:
    if not is_traced(diverged) and diverged:
        warn(
            f"{diverged} of {runs} runs diverged and {consequence}; "
            "lower eta or add weight decay (gamma)",
            RuntimeWarning,
        )


def _fresh_start(model: AbstractModel, start: Any) -> StateAt | RandomStart:
    if not isinstance(start, RandomStart):
        return StateAt(*resolve_start(model, start))
    if start.Q.shape != (model.shape[0],) * 2:
        raise ValueError(f"start must have Q of shape {(model.shape[0],) * 2}, got {start.Q.shape}")
    return start


def _check_continuation(
    model: AbstractModel, start: Paused, N: Any, engine: Any, dtype: Any
) -> None:
    given = {
        "N": (N, start.N),
        "the model's (K, M)": (model.shape, start.shape),
        "engine": (start.engine if engine == "auto" else engine, start.engine),
        "dtype": (start.dtype if dtype is None else dtype, np.dtype(start.dtype)),
    }
    fresh = "pass start.final and a new seed to begin anew from its order parameters"
    for name, (new, old) in given.items():
        if old != new:
            raise ValueError(f"{name} must be {old} to go on from start, got {new}; {fresh}")
    if start.resume.carry is None:
        raise ValueError(f"start has no weights to go on from: use keep_weights=True, or {fresh}")
    if missing := model.start().extras.keys() - start.resume.carry.extras.keys():
        raise ValueError(f"start holds no {missing.pop()}, which this model trains; {fresh}")


def _check_size(job: Job, T: int, traced: bool) -> None:
    (K, M), engine, runs = job.model.shape, job.engine, job.runs
    record, footprint = (K * (K + M) + 4) * engine.dtype.itemsize, engine.footprint(job.model)
    at_once = devices.threads() * jax.local_device_count() * tile_width(engine, job.model, runs)
    # A result is held twice while it moves to the device.
    returned = 2 * (T * record + 16) * (runs if job.keep_runs or traced else 8)
    check_memory(
        f"{runs:,} runs at N = {engine.N:,} with {T:,} recorded times",
        returned
        + job.keep_carry * runs * footprint // 3
        + (runs if traced else at_once) * footprint,
        "record fewer times, pass keep_runs=False, or use the overlaps engine",
    )
