"""Checks the quadrature behind the errors that runs record. An engine's flow is checked too."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike

from .._base.checks import array_module, is_known_true, warn
from .._core.fields import with_fields
from .._core.flow import fastest_rate, flow
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import State
from .._core.tracking import to_tracked
from .._jax.program import HostProgram
from .._results.base import Judged
from .._results.moments import Moments, Statistic
from .._results.quantities import averages_among
from .._results.resolution import (
    QuadratureWarning,
    allowed_difference,
    excess_of,
    solve_at_confirmed_order,
)
from .._results.runs import Runs
from .._results.status import Status, nan_unless
from .._simulation.segments import Records
from .enclosure import ENCLOSURE
from .job import Job

_LOOKS = 12  # records, beside the extreme ones, at which the error's quadrature is checked


# Gives a model's result, and its `Outcome.records`.
type Solve = Callable[[AbstractModel], tuple[Runs | Moments, Records | None]]


def solve_with_resolved_errors(solve: Solve, job: Job) -> Runs | Moments:
    """solve(model), at a quadrature order that a finer one confirms on a sample of the records."""
    records = None

    def result_of(model: AbstractModel) -> Runs | Moments:
        nonlocal records
        result, records = solve(model)
        return result

    def compare(result: Runs | Moments, *models: AbstractModel) -> tuple[Judged, Judged]:
        assert records is not None
        return _errors_at_both_orders(job, records, *models)

    like = job.origin.typical_state(job.model)
    fail = functools.partial(_without_coarse_errors, job)
    return solve_at_confirmed_order(result_of, job.model, like, compare, fail)


def _errors_at_both_orders(
    job: Job, records: Records, *models: AbstractModel
) -> tuple[Judged, Judged]:
    error, states = records.error, records.states()
    xp = array_module(error, states)
    sizes = xp.trace(xp.asarray(states.Q), axis1=-2, axis2=-1).ravel()
    # Long students are the hardest to average, and a small error needs the most digits.
    extremes = [xp.nan_to_num(x.ravel(), nan=-np.inf) for x in (sizes, -xp.asarray(error))]
    evenly = np.linspace(0, error.size - 1, _LOOKS).astype(int)
    looks = xp.unravel_index(
        xp.append(xp.stack(list(map(xp.argmax, extremes))), evenly), error.shape
    )
    picked = jax.tree.map(lambda x: xp.asarray(x, float)[looks], states)
    alphas, with_flow = xp.asarray(job.alphas)[looks[-1]], job.engine.follows_flow
    old, new = ({"error": _errors(x, picked, alphas, with_flow)} for x in models)
    return old, new


@HostProgram
def _errors(model: AbstractModel, states: State, alphas: Array, with_flow: bool) -> Array:
    """For each state a row with the error, any other recorded averages, and perhaps the flow."""
    model, states, alphas = jax.lax.stop_gradient((model, states, alphas))

    def one(state: State, alpha: Array) -> Array:
        found = measure(model, state, alpha)
        row = ravel_pytree(averages_among({"error": found["error"]} | found["observables"]))[0]
        if not with_flow:
            return row
        # The flow vanishes at rest, so it is judged against the size of its terms.
        now, whole = model.at(alpha), to_tracked(model, state, alpha)
        slopes = ravel_pytree(flow(now, whole, alpha))[0]
        return jnp.append(row, abs(slopes) + fastest_rate(now) * jnp.max(whole.Q))

    return jax.lax.map(lambda pair: one(*pair), (states, alphas))


def _without_coarse_errors(
    job: Job, result: Runs | Moments, is_coarse: ArrayLike, *models: AbstractModel
) -> Runs | Moments:
    """Replaces inaccurate errors by NaN. Each run is judged separately, and keeps its overlaps."""
    if isinstance(result, Runs):
        like = job.origin.typical_state(job.model)
        shape, tolerance = result.error.shape, allowed_difference(models[0], like)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]).astype(float), result._states())
        alphas = jnp.broadcast_to(result.alpha, shape).ravel()

        def judge_each() -> ArrayLike:
            old, new = (
                _errors(x, flat, alphas, job.engine.follows_flow).reshape(*shape, -1)
                for x in models
            )
            return (excess_of("error", old, new, tolerance) > 1).any(axis=-1)

        coarse = jax.lax.cond(is_coarse, judge_each, lambda: jnp.zeros(shape, bool))
        failed = coarse.any(axis=-1)
        values = _nan_where_coarse(coarse, result.observables | {"error": result.error}, models[0])
        changes = {"error": values.pop("error"), "observables": values}
    else:
        failed = jnp.asarray(is_coarse)
        changes = {
            name: Statistic(_nan_where_coarse(failed, getattr(result, name).values, models[0]))
            for name in ("_mean", "_std")
        }
    if is_known_true(failed) and not ENCLOSURE.get():
        warn(
            "the error of some runs is NaN (see .ok), as no affordable quadrature gives it "
            "accurately; name an order= to accept a coarse one",
            QuadratureWarning,
        )
    code = jnp.where(failed & result.ok, Status.inaccurate.value, result.code)
    return with_fields(result, code=code, **changes)


def _nan_where_coarse(
    coarse: Array, values: dict[str, Array], model: AbstractModel
) -> dict[str, Array]:
    return values | nan_unless(~coarse, averages_among(values), model)
