"""Checks the quadrature behind the errors that runs record. Only leaps use one for more."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from .._base.checks import is_traced, warn
from .._core.fields import with_fields
from .._core.flow import fastest_rate, flow
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.orders import quadrature_order
from .._core.state import State, with_hidden
from .._core.tracking import tracked
from .._jax.program import HostProgram
from .._results.moments import Moments, Statistic
from .._results.resolution import QuadratureWarning, allowed_difference, excess_of, resolved
from .._results.runs import Runs
from .._results.status import Status, nan_unless
from .._simulation.segments import Records
from .enclosure import ENCLOSURE
from .job import Job
from .rounding import rounds_steps

_LOOKS = 12  # records, beside the extreme ones, at which the error's quadrature is checked


# Gives a model's result, and records of real runs with the axes (runs, times, …): all of them, or
# the `witnesses` of moments. The mean of the runs' states is no state of any run.
Solve = Callable[[AbstractModel], tuple[Runs | Moments, Records | None]]


def needs_witnesses(job: Job) -> bool:
    """Whether the job keeps no runs, although it has a quadrature or rounding to check on them."""
    if job.keep_runs:
        return False
    if rounds_steps(job):
        return True
    if job.data:
        return False
    return quadrature_order(job.model, _state_like_the_runs(job)) is not None


def with_resolved_errors(solve: Solve, job: Job) -> Runs | Moments:
    """solve(model), at a quadrature order that a finer one confirms on a sample of the records."""
    records = None

    def result_of(model: AbstractModel) -> Runs | Moments:
        nonlocal records
        result, records = solve(model)
        return result

    def compare(result: Runs | Moments, *models: AbstractModel) -> tuple[Any, Any]:
        assert records is not None
        return _errors_at_both_orders(result, records, *models)

    like = _state_like_the_runs(job)
    fail = functools.partial(_without_coarse_errors, like)
    return resolved(result_of, job.model, like, compare, fail)


def _state_like_the_runs(job: Job) -> State:
    """A state with the runs' extras, which decide whether the error is a quadrature."""
    start = job.model.start()
    return with_fields(start, extras=start.extras | getattr(job.origin, "extras", {}))


def _errors_at_both_orders(
    result: Runs | Moments, records: Records, *models: AbstractModel
) -> tuple[Any, Any]:
    error = records.error
    states = with_hidden(State(records.R, records.Q, **records.extras), records.hidden_overlaps)
    xp: Any = jnp if is_traced(error, states) else np
    sizes = xp.trace(xp.asarray(states.Q), axis1=-2, axis2=-1).ravel()
    # Long students are the hardest to average, and a small error needs the most digits.
    extremes = [xp.nan_to_num(x.ravel(), nan=-np.inf) for x in (sizes, -xp.asarray(error))]
    evenly = np.linspace(0, error.size - 1, _LOOKS).astype(int)
    looks = xp.unravel_index(
        xp.append(xp.stack(list(map(xp.argmax, extremes))), evenly), error.shape
    )
    picked = jax.tree.map(lambda x: xp.asarray(x, float)[looks], states)
    alphas, with_flow = xp.asarray(result.alpha)[looks[-1]], result.engine == "diffusion"
    old, new = ({"error": _errors(x, picked, alphas, with_flow)} for x in models)
    return old, new


@HostProgram
def _errors(model: AbstractModel, states: State, alphas: Any, with_flow: bool) -> Any:
    """For each state a row with the error, the loss if that is recorded, and perhaps the flow."""
    model, states, alphas = jax.lax.stop_gradient((model, states, alphas))

    def one(each: tuple[State, Any]) -> Any:
        found = measure(model, *each)
        row = jnp.append(found["error"], found["observables"].get("loss", jnp.zeros(0)))
        if not with_flow:
            return row
        # The flow vanishes at rest, so it is judged against the size of its terms.
        now, state = model.at(each[1]), tracked(model, *each)
        slopes = ravel_pytree(flow(now, state, each[1]))[0]
        return jnp.append(row, abs(slopes) + fastest_rate(now) * jnp.max(state.Q))

    return jax.lax.map(one, (states, alphas))


def _without_coarse_errors(
    like: State, result: Runs | Moments, is_coarse: Any, *models: AbstractModel
) -> Runs | Moments:
    """Replaces inaccurate errors by NaN. Each run is judged separately, and keeps its overlaps."""
    if isinstance(result, Runs):
        shape, tolerance = result.error.shape, allowed_difference(models[0], like)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]).astype(float), result._states())
        alphas = jnp.broadcast_to(result.alpha, shape).ravel()

        def judged() -> Any:
            old, new = (
                _errors(x, flat, alphas, result.engine == "diffusion").reshape(*shape, -1)
                for x in models
            )
            return (excess_of("error", old, new, tolerance) > 1).any(axis=-1)

        coarse = jax.lax.cond(is_coarse, judged, lambda: jnp.zeros(shape, bool))
        failed = coarse.any(axis=-1)
        values = _marked(coarse, result.observables | {"error": result.error}, models[0])
        changes = {"error": values.pop("error"), "observables": values}
    else:
        failed = jnp.asarray(is_coarse)
        changes = {
            name: Statistic(_marked(failed, getattr(result, name).values, models[0]))
            for name in ("_mean", "_std")
        }
    if not is_traced(failed) and np.any(failed) and not ENCLOSURE.get():
        warn(
            "the error of some runs is NaN (see .ok), as no affordable quadrature gives it "
            "accurately; name an order= to accept a coarse one",
            QuadratureWarning,
        )
    code = jnp.where(failed & result.ok, Status.inaccurate.value, result.code)
    return with_fields(result, code=code, **changes)


def _marked(coarse: Any, values: dict[str, Any], model: AbstractModel) -> dict[str, Any]:
    averaged = {name: x for name, x in values.items() if name in ("error", "loss")}
    return values | nan_unless(~coarse, averaged, model)
