"""Refuses the derivatives of runs that would be biased.

At fixed random numbers a run is a function of the model. The mean of its derivative is the mean's
derivative only if that function is continuous: a derivative misses the effect of a moving jump.
"""

import dataclasses
import functools
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike

from .._base.checks import is_traced
from .._core.authorship import overrides
from .._core.model import AbstractModel
from .._core.optimizer import signal_of, uses_optax
from .._core.state import State
from .._core.step import Example, has_method, inputs_of, loss_of, step_of, traits_of, with_target
from .._core.timeline import Schedule, value_at
from .._core.transformation import optax_steps, trial_steps
from .._core.world import drift_of, has_spectrum
from .._jax.dataflow import sources_of
from .._jax.derivatives import checked_derivative, without_derivative
from .._jax.jaxprs import operation
from .._jax.operations import may_jump, may_step
from .._jax.products import gram
from .._user_code.branches import branch_along
from .._user_code.continuity import Flaw, flaws, schedule_values, trace_learner
from .._user_code.dependence import numbers_feeding
from .._user_code.scanner import find_jumps
from .engine import AbstractEngine
from .origin import Origin

type _Verb = Literal["simulate", "replay"]

_ROUNDINGS = "sign", "round", "floor", "ceil"
_SMOOTH = {"simulate": "RSLVQ or erf", "replay": "Softmax or erf"}
_INSTEAD = {
    "simulate": (
        "You can also differentiate integrate or asymptote, or take finite differences of simulate "
        "with one seed"
    ),
    "replay": "You can also compare settings with sweep",
}
# An eigenvalue below this share of the largest overlap cannot be told from 0 after rounding.
_SINGULAR = 1e-12
_MOST_CHANGES = 64  # of a schedule's branch that are examined, which limits the work
# A schedule is compared this share of α before and after a change of branch, clear of rounding.
_MARGIN = 1e-13
_MIN_HEIGHT = 1e-7  # share of a schedule's value, far above what a slope adds across the margin


def guard_runs(
    engine: AbstractEngine,
    model: AbstractModel,
    first: ArrayLike,
    alphas: Array,
    everything: object,
) -> Array:
    """Zero, whose derivative raises wherever the derivative of the runs would be biased.

    The runs begin at the time `first`. `everything` has all the numbers that they depend on.
    """

    def refuse(*_: object) -> NoReturn:
        raise TypeError(f"{engine.why_no_derivatives}. {_INSTEAD['simulate']}")

    if engine.why_no_derivatives:
        return checked_derivative(refuse, (everything, first, alphas))
    step = _check_step(model, everything, "simulate", reads_loss=engine.measures_loss)
    return step + _check_fields(model, first, alphas, "simulate")


def guard_replay(model: AbstractModel, span: tuple[Array, Array], everything: object) -> Array:
    """`guard_runs` for a replay that learns during that span of α."""
    step = _check_step(model, everything, "replay", reads_loss=True)
    return step + _check_fields(model, span[0], jnp.stack(span), "replay")


def _check_fields(model: AbstractModel, first: ArrayLike, alphas: Array, verb: _Verb) -> Array:
    """Zero, whose derivative raises in any number that acts on a run through jumps."""
    timeline, now = model.timeline, model.at(0.0)
    functions = [s for s, _ in timeline.schedules.values() if not hasattr(s, "jumps")]
    causes = {
        "the recorded times, which are rounded to whole examples": (first, alphas),
        "the time of a switch or of a schedule's jump": timeline.breaks()[0],
        "a number that a function of α compares with α (schedules.linear has such derivatives)": [
            numbers_feeding(s, may_step) for s in functions
        ],
    }
    if verb == "simulate" and len(priors := inputs_of(now).priors) > 1:
        causes["a prior, which decides each example's label"] = priors
    if (tasks := now.tasks) is not None and tasks.count > 1:
        causes["a task's weight, which decides each example's task"] = tasks.weights
    for name in now.traits().chances:
        causes[f"the rate of {name}, a chance for each example"] = getattr(now, name)
    if has_spectrum(model):
        causes["a band's fraction, which is rounded"] = now.spectrum.fractions

    def refuse(cause: str, *_: object) -> NoReturn:
        raise TypeError(
            f"{verb} has no derivatives in {cause}: that can act on a run through jumps, "
            "which a derivative does not see. Name the fields to vary, not a whole model. "
            + _INSTEAD[verb]
        )

    each = (checked_derivative(functools.partial(refuse, cause), x) for cause, x in causes.items())
    at_poles = (_check_poles(s, first, alphas[-1]) for s in functions)
    return jnp.asarray(sum([*each, *at_poles]))


def _check_poles(schedule: Schedule, first: ArrayLike, last: ArrayLike) -> Array | int:
    """Zero, with a NaN derivative if the schedule jumps with no comparison, as x / abs(x) does."""
    if not (causes := numbers_feeding(schedule, may_jump)):
        return 0
    trace = jax.make_jaxpr(lambda alpha: value_at(schedule, alpha))(0.0)
    numbers, first, last = jax.lax.stop_gradient((list(trace.consts), first, last))
    found = find_jumps(
        lambda alpha: eval_jaxpr(trace.jaxpr, numbers, alpha)[0],
        branch_along(trace.jaxpr, lambda alpha: [*numbers, alpha]),
        (first, last),
        most=_MOST_CHANGES,
        margin=lambda alpha: _MARGIN * alpha,
        height=lambda sides: abs(sides[1] - sides[0]) > _MIN_HEIGHT * abs(sides[1]),
    )
    return without_derivative(jnp.any(found.heights), sum(jnp.sum(x).astype(float) for x in causes))


def _check_step(model: AbstractModel, everything: object, verb: _Verb, reads_loss: bool) -> Array:
    """Zero, whose derivative raises if the learner's code jumps or has a false derivative.

    A flaw that needs a negative or zero number gives NaN instead, if the model has such a number.
    """
    if traits_of(model).is_smooth:
        return jnp.zeros(())
    now = model.at(0.0)

    def methods(example: Example, state: State, alpha: Array) -> dict[str, Any]:
        if verb == "replay":  # a row's target is given, so it is held fixed along each line
            fixed = example._replace(b=2 * jnp.sin(alpha * jnp.arange(1, len(example.b) + 1)))
            example = example._replace(target=with_target(now, fixed, alpha).target)
        found = {
            "step": step_of(now, example, state, alpha),
            "schedule": schedule_values(model, alpha),
        }
        if uses_optax(now):
            found["optimizer"] = _optax_steps(now, example, state)
        if (reads_loss or signal_of(now) == "loss") and has_method(now, "loss"):
            found["loss"] = loss_of(now, example, state, alpha)
        if verb == "replay":
            return found | _numeric_answer(now, example, state, alpha)
        found["inputs"] = inputs_of(now, alpha)[1:]
        for name in "error", "observables":
            if overrides(now, name):
                found[name] = getattr(now, name)(state, alpha)
        if overrides(now, "error") and drift_of(now).reacts:
            found["error's gradient"] = jax.grad(now.error)(state, alpha).R
        return found

    code, numbers = trace_learner(now, methods)
    known, learner = [None if is_traced(x) else x for x in numbers], type(now).__name__

    def is_biased(numbers: list[Array], moving: list[bool], order: int) -> Array:
        if _takes_signs(now):
            found = [Flaw("optimizer", jumps=True, in_numbers=False, signs="positive")]
        else:
            found = flaws(code, known, moving[: len(known)], order)
        # `_check_fields` deals with the numbers that move a schedule's jump.
        found = [flaw for flaw in found if not (flaw.jumps and flaw.method == "schedule")]
        if certain := [flaw for flaw in found if flaw.signs == "positive"]:
            raise TypeError(_explanation(verb, learner, certain[0], order))
        traced = [x for x, value in zip(numbers, known, strict=False) if value is None]
        entries = ravel_pytree(traced)[0]
        occurs = {"signed": jnp.any(entries < 0), "some zero": jnp.any(entries == 0)}
        return jnp.any(jnp.array([occurs[x] for x in {flaw.signs for flaw in found}], bool))

    return checked_derivative(is_biased, (numbers, everything))


def _optax_steps(now: AbstractModel, example: Example, state: State) -> Any:
    """Two of Optax's steps, on students and gradients that are made of the scanned numbers."""
    W, gradient = (
        jnp.hstack([state.R, state.Q]),
        example.h[:, None] * jnp.append(example.b, example.h),
    )
    return trial_steps(now, W, jnp.ones_like(W), gradient)


def _takes_signs(now: AbstractModel) -> bool:
    """Whether an Optax transformation rounds what it gets. A scan of its first steps would miss
    that where it acts only later, as at the end of a batch.
    """
    if not uses_optax(now):
        return False
    W, found = jnp.ones((2, 3)), []
    steps = optax_steps(now, W)
    state = jax.eval_shape(steps.first_state, W, 0)
    jaxpr = jax.make_jaxpr(steps.updated)(W, state, W).jaxpr
    sources = [()] * len(jaxpr.constvars) + [["W"], *[()] * len(state), ["W"]]
    sources_of(jaxpr, list(map(frozenset, sources)), found, lambda x: operation(x) in _ROUNDINGS)
    return any(read for _, read in found)


def _numeric_answer(
    now: AbstractModel, example: Example, state: State, alpha: Array
) -> dict[str, Any]:
    """The learner's prediction, unless it is a label, whose derivative `replay` makes NaN."""
    if not has_method(now, "predict"):
        return {}
    answer = jnp.asarray(now.predict(with_target(now, example, alpha), state, alpha))
    return {"predict": answer} if answer.dtype.kind == "f" else {}


def _explanation(verb: _Verb, learner: str, flaw: Flaw, order: int) -> str:
    where = "in a field that is differentiated" if flaw.in_numbers else "in h, b or the state"
    smooth = f"rule or activation, such as {_SMOOTH[verb]}"
    if flaw.method == "optimizer":
        where, smooth = "in the gradient", "one, such as optax.adam"
    why = (
        f"{'jumps' if order == 1 else 'has a kink'} {where}, so the derivative along a run would "
        f"be biased. Use a smooth {smooth}"
        if flaw.jumps
        else f"has a derivative {where} that is not its true one. Remove any stop_gradient or "
        "custom derivative from it"
    )
    kind = "derivatives" if order == 1 else f"derivatives of order {order}"
    return f"{verb} has no {kind} for this {learner}: its {flaw.method} {why}. {_INSTEAD[verb]}"


def mark_singular_starts(model: AbstractModel, origin: Origin) -> Origin:
    """The same origin, with a NaN derivative for any new run whose Q − RRᵀ is singular. From such a
    start a run moves like the square root of a small change.
    """
    if (start := origin.state) is None:
        return origin
    K, S = model.shape[0], start.Q - jax.vmap(gram)(start.R)
    values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(S[:, :K, :K]))
    singular = values[:, 0] <= _SINGULAR * jnp.max(start.Q, axis=(1, 2))
    zero = without_derivative(singular, jnp.sum(start.Q, (1, 2)) + jnp.sum(start.R, (1, 2)))
    state = jax.tree.map(lambda x: x + zero.reshape(-1, *[1] * (x.ndim - 1)), start)
    return dataclasses.replace(origin, state=state)
