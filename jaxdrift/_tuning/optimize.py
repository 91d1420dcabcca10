"""The verb that finds the best constant values of a model's fields."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._checks import check_truth, checks_passed, flag, is_traced, require_float64
from .._models.base import AbstractModel, checked, checked_for_theory
from .._models.functions import name_of
from .._models.state import StateAt
from .._programs.program import HostProgram
from .._programs.traced import Traced
from .._results.coarseness import warn_if_coarse
from .._results.optimum import History, Optimum, Search
from .._results.starts import single_start
from .._results.status import Status, nan_unless
from .._theory.fixed_points import at_asymptote
from .box import Box, make_box, names
from .search import Found, Objective, search
from .sensitivity import differentiable

_ADVICE = {
    Status.diverged: (
        "the objective has no minimum: it keeps falling as a field grows, or it or its derivative "
        "is NaN wherever it was tried. Set bounds, or give the model values at which the objective "
        "is finite. If a field moves a jump in time, write that jump with schedules.steps"
    ),
    Status.not_converged: (
        "the search ended where the gradient does not vanish, as at a kink, a jump or the edge of "
        "divergence, so the objective has no smooth minimum there. Look at it with sweep"
    ),
}


class _AsymptoticError(eqx.Module):
    start: StateAt

    def __call__(self, model: AbstractModel) -> Array:
        return at_asymptote(lambda model, state: model.error(state), model, self.start)[0]


def optimize(
    model: AbstractModel,
    over: str | Sequence[str] = ("eta", "gamma"),
    *,
    objective: Callable[[Any], Any] | None = None,
    bounds: Mapping[str, Any] | None = None,
    start: Any = None,
    scan: bool = True,
    throw: bool = True,
) -> Optimum:
    """The values of the fields `over` that minimise `objective(model)`, found by gradient.

    The objective defaults to the error of the asymptote from `start`. `bounds` maps fields to
    (low, high); by default eta ≥ 10⁻⁶ and the others keep to their ranges. The search begins at
    the model's own values, at the best point of a coarse scan, and to each side of the best
    minimum. With `scan=False` it only descends from the model's values to the nearest minimum.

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
    box = make_box(model, over, bounds)
    if objective is None:
        model.timeline.check_settles()
    elif start is not None:
        raise ValueError("start is for the default objective; pass it on within your own")
    function = (
        _AsymptoticError(single_start(model, start))
        if objective is None
        else as_objective(objective, model)
    )
    checks_passed()
    arrays, static = eqx.partition((function, model, box), eqx.is_array)
    fixed = eqx.combine(jax.lax.stop_gradient(arrays), static)
    found = search(fixed[0], fixed[1], fixed[2], scan)
    start = function.start if isinstance(function, _AsymptoticError) else None
    goal = "asymptote" if objective is None else name_of(objective)
    search_began = Search(box.read(model), box.low, box.high, start, goal, (("scan", scan),))
    result = _describe(function, model, box, found, search_began).trimmed()
    if not is_traced(result) and result.ok:
        value = function if objective is None else objective
        state = model.start() if start is None else start
        warn_if_coarse(result.model, state, result.judged(), lambda finer: {"value": value(finer)})
    return result.raise_if_failed(throw, _ADVICE, model)


def as_objective(objective: Any, *example: Any) -> Objective:
    """The objective as a pytree of the arrays that it closes over."""
    if not callable(objective):
        raise TypeError(f"objective must be a function of the model, got {objective!r}")

    def scalar(*args: Any) -> Array:
        value = objective(*args)
        if not isinstance(value, float | Array) or jnp.ndim(value):
            raise TypeError(f"objective must return one real number, such as .error, got {value!r}")
        return jnp.asarray(value, float)

    return Traced(scalar, *example)


@HostProgram
def _describe(
    objective: Objective, model: AbstractModel, box: Box, found: Found, search: Search
) -> Optimum:
    at, value, (hessian, path) = differentiable(objective, model, box, found)
    ok, inputs = found.code == Status.ok, eqx.filter((objective, model), eqx.is_inexact_array)
    at, value, hessian = nan_unless(ok, (at, value, hessian), inputs)
    return Optimum(
        model=box.write(model, at),
        code=found.code,
        value=value,
        at_bound=dict(zip(box.over, (at <= box.low) | (at >= box.high), strict=True)),
        hessian=hessian,
        history=History(dict(zip(box.over, path.T[:-1], strict=True)), path[:, -1]),
        flat=jnp.where(ok, found.shape.flat, 0),
        over=box.over,
        search=search,
    )
