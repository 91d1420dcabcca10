"""The verb that simulates runs at finite N."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checks import flag, integer, is_traced, times, times_valid, under_transformation
from .._host import check_memory, cores
from .._models.base import AbstractModel, check_model
from .._models.state import EndOfRuns, RandomStart, State, realisable
from .._results.runs import Resume, Runs
from .._results.starts import resolve_start
from .._results.status import Status, first_of
from .._trees import select
from . import random
from .engine import AbstractEngine
from .limits import check_rates, choose_engine, rates_valid
from .segments import Records, begin, segment
from .tiles import run_tiles, tile_width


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
    progress: bool | None = None,
) -> Runs:
    """Independent runs in N dimensions, recorded after round(αN) examples.

    Unless given, runs = 1 (or one for each of a batch of starts), seed = 0, dtype = float64 and
    first_run = 0. Run r depends only on (seed, r, engine, dtype); `first_run` is the first r, so
    that separate jobs can share a study.

    `start` is a `State`, a batch of them, a `RandomStart`, a `Curve`, or earlier `Runs`, which go
    on unbroken with their own runs, seed, engine and dtype. `engine` is "overlaps", whose cost
    does not depend on N, or "weights", which holds real vectors and can return them
    (`keep_weights=True`). Both sample the same law. A run that diverges is NaN from there on.

    >>> simulate(jd.LVQ(eta=1, delta=1), [0, 5], N=100, runs=64).error.shape
    (64, 2)
    """
    check_model(model)
    model.check_simulable()
    if flag("keep_weights", keep_weights):
        if engine == "overlaps":
            raise ValueError("keep_weights=True needs engine='weights', got engine='overlaps'")
        engine = "weights" if engine == "auto" else engine

    if isinstance(start, EndOfRuns) and seed is None:
        warnings.warn(
            "start=runs.final begins again at α = 0, where the default seed repeats the random "
            "numbers that led to it and so biases the result. "
            "Pass start=runs to go on, or a new seed",
            stacklevel=2,
        )
    if isinstance(start, Runs):
        _check_continuation(model, start, N, engine, dtype)
        engine, dtype, clock = start.engine, start.error.dtype, start.alpha[-1]
        (old_seed, old_first, origin), batch = start.resume, len(start.code)
    else:
        origin, clock = _origin(model, start)
        old_seed, old_first, batch = 0, 0, len(origin.Q) if origin.Q.ndim == 3 else None
    runs = integer("runs", (batch or 1) if runs is None else runs, 1)
    if batch not in (None, runs):
        raise ValueError(f"runs must be {batch}, the number of runs in start, got {runs}")
    seed = random.index("seed", old_seed if seed is None else seed)
    first_run = random.index("first_run", old_first if first_run is None else first_run)
    name, stepper = choose_engine(model, engine, N, np.float64 if dtype is None else dtype)
    check_rates(model, stepper)
    alphas = times(alphas, clock)
    if not is_traced(alphas) and alphas[-1] * N > random.most_examples():
        raise ValueError(
            f"alphas[-1] * N must be at most {random.most_examples():.3g} examples, "
            f"got {alphas[-1]:g} * {N}"
        )

    keep = keep_weights or name == "overlaps"
    traced = under_transformation(model, alphas, origin, clock, seed, first_run)
    _check_size(model, stepper, runs, len(alphas), keep, traced)
    if batch is None:
        spread = jnp.broadcast_to if traced else np.broadcast_to
        origin = jax.tree.map(lambda x: spread(x, (runs, *x.shape)), origin)
    keys = random.run_keys(seed, first_run, runs)

    if traced:
        marks, valid, carry, records = _in_one_loop(stepper, model, keys, origin, clock, alphas)
    else:
        marks, valid = np.round(np.append(clock, alphas) * stepper.N).astype(int), True
        carry, records = run_tiles(stepper, model, keys, origin, marks, keep, progress)
    dead = jnp.isnan(records.error[:, -1])
    code = first_of((jnp.logical_not(valid), Status.invalid_input), (dead, Status.diverged))
    if not traced and dead.any():
        warnings.warn(
            f"{dead.sum()} of {runs} runs diverged and are NaN from there on (see .ok); "
            "lower eta or add weight decay (gamma)",
            RuntimeWarning,
            stacklevel=2,
        )
    resume = Resume(seed, first_run, carry if keep else None)
    arrays = {"alpha": alphas, "examples": marks[1:], "resume": resume, **records._asdict()}
    return Runs(
        model=model, code=code, N=stepper.N, engine=name, **jax.tree.map(jnp.asarray, arrays)
    )


def _origin(model: AbstractModel, start: Any) -> tuple[State | RandomStart, Any]:
    if not isinstance(start, RandomStart):
        return resolve_start(model, start)
    if start.Q.shape != (model.shape[0],) * 2:
        raise ValueError(f"start must have Q of shape {(model.shape[0],) * 2}, got {start.Q.shape}")
    return start, 0.0


def _check_continuation(model: AbstractModel, start: Runs, N: Any, engine: Any, dtype: Any) -> None:
    given = {
        "N": (N, start.N),
        "the model's (K, M)": (model.shape, start.model.shape),
        "engine": (start.engine if engine == "auto" else engine, start.engine),
        "dtype": (start.error.dtype if dtype is None else dtype, start.error.dtype),
    }
    fresh = "pass start.final and a new seed to begin anew from its order parameters"
    for name, (new, old) in given.items():
        if old != new:
            raise ValueError(f"{name} must be {old} to go on from start, got {new}; {fresh}")
    if start.resume.carry is None:
        raise ValueError(f"start has no weights to go on from: use keep_weights=True, or {fresh}")


def _check_size(
    model: AbstractModel, engine: AbstractEngine, runs: int, T: int, keep: bool, traced: bool
) -> None:
    K, M = model.shape
    # A result is held twice while it moves to the device.
    returned = 2 * runs * (T * (K * (K + M) + 3) * engine.dtype.itemsize + 16)
    kept = keep * runs * engine.footprint(model) // 3
    at_once = runs if traced else min(runs, cores() * tile_width(engine, model, runs))
    check_memory(
        f"{runs:,} runs at N = {engine.N:,} with {T:,} recorded times",
        returned + kept + at_once * engine.footprint(model),
        "record fewer times, split the runs with first_run=, or use the overlaps engine",
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _in_one_loop(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    origin: Any,
    clock: Any,
    alphas: Array,
) -> tuple[Array, Array, Any, Records]:
    valid = times_valid(alphas, clock) & (alphas[-1] * engine.N <= random.most_examples())
    marks = jnp.round(jnp.where(valid, jnp.append(clock, alphas), 0) * engine.N).astype(int)
    valid &= model.valid() & rates_valid(model, engine)
    if isinstance(origin, RandomStart):
        valid &= realisable(State(jnp.zeros_like(origin.Q), origin.Q))
    elif isinstance(origin, State):
        valid &= realisable(origin)
    carry = begin(engine, model.shape[1], keys, origin)
    carry = jax.vmap(lambda ok, one: select(ok, one, jax.tree.map(lambda x: x * jnp.nan, one)))(
        jnp.broadcast_to(valid, keys[0].shape), carry
    )
    carry, records = segment(engine, model, keys, carry, marks, len(alphas))
    return marks, valid, carry, jax.tree.map(lambda x: x.swapaxes(0, 1), records)


@_in_one_loop.defjvp
def _refuse_derivative(*_: Any) -> Any:
    # Along one run, a rule with a jump has a derivative whose mean is not the mean's derivative.
    raise TypeError("simulate has no derivatives; differentiate integrate or asymptote instead")
