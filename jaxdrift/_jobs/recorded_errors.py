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
from .._core.state import State
from .._core.tracking import tracked
from .._jax.program import HostProgram
from .._results.moments import Moments, Statistic
from .._results.resolution import QuadratureWarning, allowed_difference, excess_of, resolved
from .._results.runs import Runs
from .._results.status import Status, nan_unless
from .enclosure import ENCLOSURE
from .job import Job

_LOOKS = 12  # records, beside the extreme ones, at which the error's quadrature is checked


def with_resolved_errors(solve: Callable[[Any], Runs | Moments], job: Job) -> Runs | Moments:
    """solve(model), at a quadrature order that a finer one confirms on a sample of the records."""
    # The extras that the runs have decide whether the error is a quadrature.
    like = job.model.start()
    like = with_fields(like, extras=like.extras | getattr(job.origin, "extras", {}))
    fail = functools.partial(_without_coarse_errors, like)
    return resolved(solve, job.model, like, _errors_at_both_orders, fail)


def _errors_at_both_orders(result: Runs | Moments, *models: AbstractModel) -> tuple[Any, Any]:
    if isinstance(result, Runs):
        error, states = result.error, result._states()
    else:
        mean = result.mean.values
        names = mean.keys() & {*models[0].start().extras, "readout", "thresholds"}
        error, states = mean["error"], State(mean["R"], mean["Q"], **{k: mean[k] for k in names})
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
