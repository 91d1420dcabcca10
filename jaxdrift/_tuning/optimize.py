"""The verb that finds the best constant values of a model's fields."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._base.checks import flag, integer, is_traced, require_float64
from .._core.configured import expose_fields
from .._core.fields import with_fields
from .._core.functions import name_of
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.orders import quadrature_order
from .._core.state import Start
from .._core.verbs import Prepared, verb
from .._jax.derivatives import stop_gradients
from .._jax.program import HostProgram
from .._results.base import Judged
from .._results.optimum import History, Optimum, Search
from .._results.resolution import solve_at_confirmed_order
from .._results.starts import StartLike, single_start
from .._results.status import Status, nan_unless
from .._theory.fixed_points import at_asymptote
from .._theory.size import WITH_JACOBIAN, check_size
from .._user_code.admission import admit_for_any_verb, admit_for_theory
from .box import Bounds, Box, Limits, check_over, make_box
from .descent import check_history_fits
from .objective import UserObjective
from .search import MOST_SCANNED, Found, Objective, search
from .sensitivity import with_derivatives
from .training import train

# The most numbers that get a Hessian, if `over` names each singly and if it names whole arrays.
_MOST_SINGLE, _MOST_WHOLE = 64, 8
_STEPS, _STEPS_FOR_MANY = 100, 2000  # the defaults of max_steps

_ADVICE = {
    Status.diverged: (
        "the objective has no minimum: it keeps falling as a field grows, or it or its derivative "
        "is NaN wherever it was tried. Set bounds, or give the model values at which the objective "
        "is finite. If a field moves a jump in time, write that jump with schedules.steps. A "
        "replay's share of wrong labels has no derivative, so take its .loss, or use sweep"
    ),
    Status.not_converged: (
        "the search found no minimum: the objective falls up to the edge of where it is finite, "
        "or was still falling after max_steps steps. Look at it with sweep, and set bounds inside "
        "that edge, or raise max_steps"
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
    start: Start
    limits: ClassVar[Limits] = ()

    def __call__(self, model: AbstractModel) -> Array:
        return at_asymptote(lambda now, x: measure(now, x)["error"], model, self.start)[0]


@verb
def optimize[Model: AbstractModel](
    model: Model,
    over: str | Sequence[str] = ("eta", "gamma"),
    *,
    objective: Callable[[Model], ArrayLike] | None = None,
    bounds: Bounds | None = None,
    start: StartLike = None,
    scan: bool = True,
    max_steps: int | None = None,
    progress: bool | None = None,
    throw: bool = True,
) -> Prepared[Optimum]:
    """The values of the fields `over` that minimise `objective(model)`, found by gradient.

    The objective defaults to the error of the asymptote from `start`. `bounds` maps fields to
    (low, high); by default eta ≥ 10⁻⁶ and the others keep to their ranges. The search begins at
    the model's own values, at the best point of a coarse scan, and to each side of the best
    minimum. With `scan=False` it only descends from the model's values to the nearest minimum. If
    the descents stall, as on a rough objective, it goes on without derivatives until no neighbour
    is lower, and the result is `derivative_free`.

    A path that names an array or a module, such as a network in a rule, stands for all its numbers.
    For many numbers there is no scan and no Hessian: one descent from the model's values takes up
    to `max_steps` steps, and shows its `progress` as `simulate` does.

    >>> best = optimize(jd.LVQ(eta=1, delta=0.1), over="eta")
    >>> round(float(best.params["eta"]), 3), round(float(best.value), 6)
    (1.589, 0.21154)
    """
    if objective is None:
        check_size("optimize", model, matrices=WITH_JACOBIAN)
    over, scan = check_over(over), flag("scan", scan)
    # With a user's objective, the verbs that it calls check the averages.
    model = admit_for_theory(model, over) if objective is None else admit_for_any_verb(model)
    require_float64("The theory")
    model = expose_fields(model, over)
    box = make_box(model, over, bounds, whole=True)
    count, is_many = len(box.low), _is_many(box)
    scan = scan and not is_many and count <= MOST_SCANNED
    steps = _STEPS_FOR_MANY if is_many else _STEPS
    if max_steps is not None:
        steps = integer("max_steps", max_steps, 1)
    options = {"scan": scan} | ({} if max_steps is None else {"max_steps": steps})
    check_history_fits(steps, count)
    if objective is None:
        model.timeline.check_settles()
        start = single_start(model, start)
    elif start is not None:
        raise ValueError("start is for the default objective; pass it on within your own")

    def function_of(model: AbstractModel) -> _AsymptoticError | UserObjective:
        if objective is not None:
            return UserObjective(objective, model)
        assert start is not None
        return _AsymptoticError(start)

    def solve(function: _AsymptoticError | UserObjective, trial: AbstractModel) -> Optimum:
        allowed = box.within(function.limits)
        goal = "asymptote" if objective is None else name_of(objective)

        def arguments(found: Found) -> tuple[object, ...]:
            return function, trial, allowed, found, start, goal, tuple(options.items())

        def meanwhile(shapes: Found) -> None:
            _describe.prepare(*arguments(shapes))

        fixed = function, trial, allowed
        if is_traced(fixed):
            fixed = stop_gradients(fixed)
        if is_many:
            found = train(*fixed, steps, progress)
        else:
            found = search(*fixed, scan, steps, objective is None, meanwhile)
        return _describe(*arguments(found)).trimmed()

    run = prepare_search(solve, function_of, model, start)
    advice = _ADVICE_FOR_MANY if is_many else _ADVICE
    return Prepared(lambda: run().raise_if_failed(throw, advice, model))


def prepare_search[Goal: Callable[..., Array], Best: Optimum](
    solve: Callable[[Goal, AbstractModel], Best],
    objective_of: Callable[[AbstractModel], Goal],
    model: AbstractModel,
    start: Start | None,
    *arguments: Start | Array,
) -> Callable[[], Best]:
    """Prepares solve(objective, model), at an order of quadrature that confirms the best value.

    `arguments` are those of the objective after the model.
    """
    # Fixing the quadrature's order spares the verbs in the objective from checking it.
    first = with_fields(model, order=quadrature_order(model, start) or model.order)
    first_objective = objective_of(first)

    def search_at_its_order(trial: AbstractModel) -> Best:
        if trial is model:
            return solve(first_objective, first)
        return solve(objective_of(trial), trial)

    def compare(best: Best, _: AbstractModel, finer: AbstractModel) -> tuple[Judged, Judged]:
        at_best = with_fields(jax.lax.stop_gradient(best.model), order=finer.order)
        return best.numbers_to_confirm(), {
            "value": _evaluate(objective_of(at_best), at_best, *arguments)
        }

    return lambda: solve_at_confirmed_order(search_at_its_order, model, start, compare)


@HostProgram
def _evaluate(objective: Callable[..., Array], *arguments: object) -> Array:
    return objective(*arguments)


def _is_many(box: Box) -> bool:
    """Whether there are too many numbers for a Hessian. Any matrix counts as too many, since its
    entries may not be free to vary one by one.
    """
    are_single = [(path, ()) for path in box.over] == list(box.shapes)
    most = _MOST_SINGLE if are_single else _MOST_WHOLE
    return len(box.low) > most or any(len(shape) > 1 for _, shape in box.shapes)


@HostProgram
def _describe(
    objective: Objective,
    model: AbstractModel,
    box: Box,
    found: Found,
    start: Start | None,
    goal: str,
    options: tuple[tuple[str, object], ...],
) -> Optimum:
    at, value, (hessian, path) = with_derivatives(objective, model, box, found)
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
