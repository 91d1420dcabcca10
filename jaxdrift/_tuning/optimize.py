"""The verb that finds the best constant values of a model's fields."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._checks import check_truth, flag, integer, is_traced, require_float64
from .._core.functions import name_of
from .._core.model import AbstractModel, checked, checked_for_theory
from .._core.state import StateAt
from .._host import check_memory
from .._programs.program import HostProgram
from .._programs.traced import Traced
from .._results.coarseness import warn_if_coarse
from .._results.optimum import History, Optimum, Search
from .._results.starts import single_start
from .._results.status import Status, nan_unless
from .._theory.fixed_points import at_asymptote
from .._verbs import Prepared, verb
from .box import Box, make_box, names
from .search import Found, Objective, search
from .sensitivity import differentiable
from .training import train

_MOST_SCANNED = 10  # numbers, of which the scan takes 2ⁿ combinations
# The numbers up to which there is a Hessian, if each has its own path and if not.
_MOST_SINGLE, _MOST_WHOLE = 64, 8

_ADVICE = {
    Status.diverged: (
        "the objective has no minimum: it keeps falling as a field grows, or it or its derivative "
        "is NaN wherever it was tried. Set bounds, or give the model values at which the objective "
        "is finite. If a field moves a jump in time, write that jump with schedules.steps"
    ),
    Status.not_converged: (
        "the search ended where the gradient does not vanish, as at a kink, a jump or the edge of "
        "divergence, so the objective has no smooth minimum there. Look at it with sweep. Runs "
        "have no derivative at delta = 0, so give that a lower bound"
    ),
}

_ADVICE_FOR_MANY = {
    Status.diverged: (
        "the objective or its derivative is NaN at the model's own values, or it keeps falling as "
        "a number grows. Begin from other values, such as smaller weights or more decay, or set "
        "bounds"
    ),
    Status.not_converged: (
        "the objective was still falling after max_steps steps, at a jump or at the edge of where "
        "it is finite; or it has no slope at the start. Raise max_steps, set bounds or begin from "
        "random values; the .history of a failed search has every step"
    ),
}


class _AsymptoticError(eqx.Module):
    start: StateAt

    def __call__(self, model: AbstractModel) -> Array:
        return at_asymptote(lambda now, x: now.measure(x)["error"], model, self.start)[0]


@verb
def optimize(
    model: AbstractModel,
    over: str | Sequence[str] = ("eta", "gamma"),
    *,
    objective: Callable[[Any], Any] | None = None,
    bounds: Mapping[str, Any] | None = None,
    start: Any = None,
    scan: bool = True,
    max_steps: int | None = None,
    progress: bool | None = None,
    throw: bool = True,
) -> Prepared[Optimum]:
    """The values of the fields `over` that minimise `objective(model)`, found by gradient.

    The objective defaults to the error of the asymptote from `start`. `bounds` maps fields to
    (low, high); by default eta ≥ 10⁻⁶ and the others keep to their ranges. The search begins at
    the model's own values, at the best point of a coarse scan, and to each side of the best
    minimum. With `scan=False` it only descends from the model's values to the nearest minimum.

    A path that names an array or a module, such as a network in a rule, stands for all its numbers.
    For many numbers there is no scan and no Hessian: one descent from the model's values takes up
    to `max_steps` steps, and shows its `progress` as `simulate` does.

    >>> best = optimize(jd.LVQ(eta=1, delta=0.1), over="eta")
    >>> round(float(best.params["eta"]), 3), round(float(best.value), 6)
    (1.589, 0.21154)
    """
    over, scan = names(over), flag("scan", scan)
    # A user's objective has the verbs that it calls check the averages.
    model = checked_for_theory(model, over) if objective is None else checked(model)
    require_float64("The theory")
    check_truth("throw", throw)
    model = model.exposing(over)
    check_truth("progress", progress)
    box = make_box(model, over, bounds, whole=True)
    count, is_many = len(box.low), _is_many(box)
    scan = scan and not is_many and count <= _MOST_SCANNED
    steps = (2000 if is_many else 100) if max_steps is None else integer("max_steps", max_steps, 1)
    options = {"scan": scan} | ({} if max_steps is None else {"max_steps": steps})
    check_memory(f"the history of max_steps = {steps:,}", 8 * 8 * steps * count, "lower max_steps")
    if objective is None:
        model.timeline.check_settles()
    elif start is not None:
        raise ValueError("start is for the default objective; pass it on within your own")
    function = (
        _AsymptoticError(single_start(model, start))
        if objective is None
        else as_objective(objective, model)
    )

    def run() -> Optimum:
        arrays, static = eqx.partition((function, model, box), eqx.is_array)
        own, now, within = eqx.combine(jax.lax.stop_gradient(arrays), static)
        fixed = own, now, within
        found = train(*fixed, steps, progress) if is_many else search(*fixed, scan, steps)
        start = function.start if isinstance(function, _AsymptoticError) else None
        goal = "asymptote" if objective is None else name_of(objective)
        result = _describe(function, model, box, found, start, goal, tuple(options.items()))
        result = result.trimmed()
        state = model.start() if start is None else start
        if model.quadrature_order(state) and not is_traced(result) and result.ok:
            value = function if objective is None else objective
            warn_if_coarse(
                result.model, state, result.judged(), lambda finer: {"value": value(finer)}
            )
        return result.raise_if_failed(throw, _ADVICE_FOR_MANY if is_many else _ADVICE, model)

    return Prepared(run)


def _is_many(box: Box) -> bool:
    """A matrix counts as many, since its entries may not be free to vary one by one."""
    are_single = [(path, ()) for path in box.over] == list(box.shapes)
    most = _MOST_SINGLE if are_single else _MOST_WHOLE
    return len(box.low) > most or any(len(shape) > 1 for _, shape in box.shapes)


def as_objective(objective: Any, *example: Any) -> Objective:
    """The objective as a pytree of the arrays that it closes over."""
    if not callable(objective):
        raise TypeError(f"objective must be a function of the model, got {objective!r}")

    def scalar(*args: Any) -> Array:
        value = objective(*args)
        if not isinstance(value, float | Array) or jnp.ndim(value):
            raise TypeError(
                f"objective must return one real number, such as .error.mean(), got {value!r}"
            )
        return jnp.asarray(value, float)

    return Traced(scalar, *example)


@HostProgram
def _describe(
    objective: Objective,
    model: AbstractModel,
    box: Box,
    found: Found,
    start: Any,
    goal: str,
    options: Any,
) -> Optimum:
    at, value, (hessian, path) = differentiable(objective, model, box, found)
    ok, inputs = found.code == Status.ok, eqx.filter((objective, model), eqx.is_inexact_array)
    at, value, hessian = nan_unless(ok, (at, value, hessian), inputs)
    return Optimum(
        model=box.write(model, at),
        code=found.code,
        value=value,
        at_bound=jax.tree.map(
            lambda x: x > 0, box.parts(model, 1.0 * ((at <= box.low) | (at >= box.high)))
        ),
        hessian=hessian,
        history=History(jax.vmap(box.parts, (None, 0))(model, path[:, :-1]), path[:, -1]),
        flat=found.shape and jnp.where(ok, found.shape.flat, 0),
        over=box.over,
        search=Search(box.read(model), box.low, box.high, start, goal, options),
    )
