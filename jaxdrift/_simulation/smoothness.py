"""Refuses the derivatives of runs that would be biased.

At fixed random numbers a run is a function of the model. The mean of its derivative is the mean's
derivative only if that function is continuous: a derivative does not see the jumps that it moves.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._checks import is_traced
from .._core.fields import given
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.state import RandomStart, State
from .._core.step import Example
from .._core.world import drift_of, has_spectrum
from .._derivatives import varying, without_derivative
from .._products import gram
from .._user_code.continuity import Flaw, flaws, traced_code
from .._user_code.dependence import movers_of_jumps
from .._user_code.reading import overrides

_INSTEAD = (
    "You can also differentiate integrate or asymptote, or take finite differences of simulate "
    "with one seed"
)
_SINGULAR = 1e-12  # of the largest eigenvalue


def refusals(model: AbstractModel, times: Any, everything: Any, reads_loss: bool) -> Array:
    """Zero, whose derivative raises where that of the runs would be biased.

    `everything` has all the numbers that a run depends on.
    """
    timeline, now = model.timeline, model.at(0.0)
    causes = {
        "the recorded times, which are rounded to whole examples": times,
        "the time of a switch or of a schedule's jump": timeline.breaks()[0],
        "a number that a function of α compares with α (schedules.linear has such derivatives)": [
            movers_of_jumps(s) for s, _ in timeline.schedules.values() if not hasattr(s, "jumps")
        ],
    }
    if len(priors := now.mixture().priors) > 1:
        causes["a prior, which decides each example's label"] = priors
    if (tasks := given(now, "tasks")) is not None and tasks.count > 1:
        causes["a task's weight, which decides each example's task"] = tasks.weights
    if has_spectrum(model):
        causes["a band's fraction, which is rounded"] = given(now, "spectrum").fractions

    def refuse(cause: str, *_: Any) -> NoReturn:
        raise TypeError(
            f"simulate has no derivatives in {cause}: that can act on a run through jumps, which "
            f"a derivative does not see. Name the fields to vary, not a whole model. {_INSTEAD}"
        )

    each = (_checked(functools.partial(refuse, cause), x) for cause, x in causes.items())
    return sum(each, _of_the_step(now, everything, reads_loss))


def _of_the_step(now: AbstractModel, everything: Any, reads_loss: bool) -> Array:
    def methods(example: Example, state: State, alpha: Array) -> dict[str, Any]:
        found = {"step": now.learn(example, state, alpha), "inputs": now.mixture(alpha)[1:]}
        if reads_loss or optimizer_of(now).numbers:
            found["loss"] = now.loss(example, state, alpha)  # pyright: ignore[reportAttributeAccessIssue]
        for name in "error", "observables":
            if overrides(now, name):
                found[name] = getattr(now, name)(state, alpha)
        if overrides(now, "error") and drift_of(now).reacts:
            found["error's gradient"] = jax.grad(now.error)(state, alpha).R
        return found

    code, numbers = traced_code(now, methods)
    known, learner = [None if is_traced(x) else x for x in numbers], type(now).__name__

    def is_biased(numbers: list[Any], moving: list[bool], order: int) -> Any:
        found = flaws(code, known, moving[: len(known)], order)
        for flaw in (flaw for flaw in found if flaw.numbers == "positive"):
            raise TypeError(_explanation(learner, flaw, order))
        traced = [x for x, value in zip(numbers, known, strict=False) if value is None]
        own = ravel_pytree(traced)[0]
        occurs = {"signed": jnp.any(own < 0), "some zero": jnp.any(own == 0)}
        return jnp.any(jnp.array([occurs[x] for x in {flaw.numbers for flaw in found}], bool))

    return _checked(is_biased, (numbers, everything))


def _explanation(learner: str, flaw: Flaw, order: int) -> str:
    where = "in a field that is differentiated" if flaw.in_numbers else "in h, b or the state"
    why = (
        f"{'jumps' if order == 1 else 'has a kink'} {where}, so the derivative along a run would "
        "be biased. Use a smooth rule or activation, such as RSLVQ or erf"
        if flaw.jumps
        else f"has a derivative {where} that is not its true one. Remove any stop_gradient or "
        "custom derivative from it"
    )
    kind = "derivatives" if order == 1 else f"derivatives of order {order}"
    return f"simulate has no {kind} for this {learner}: its {flaw.method} {why}. {_INSTEAD}"


def _checked(
    is_biased: Callable[[list[Any], list[bool], int], Any], numbers: Any, order: int = 1
) -> Array:
    """Zero. Its derivative in any of the numbers is NaN if `is_biased`, which may also raise.

    That gets the numbers, which of them vary, and the derivative's order.
    """
    zero = jax.custom_jvp(lambda numbers: jnp.zeros(()))

    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        moving = varying(tangents[0])
        total = sum(jnp.sum(x) for x, moves in zip(tangents[0], moving, strict=True) if moves)
        biased = any(moving) and is_biased(primals[0], moving, order)
        slope = jnp.where(biased, jnp.nan, 0) + _checked(is_biased, primals[0], order + 1)
        return zero(*primals), slope * jnp.asarray(total, float)

    zero.defjvp(derivative, symbolic_zeros=True)
    return zero(jax.tree.leaves(numbers))


def marked(model: AbstractModel, start: State | RandomStart) -> State | RandomStart:
    """A batch of starts, with NaN for the derivative in any whose students are linearly dependent
    beside the teachers. A run moves like the root of a change from there.
    """
    K = model.shape[0]
    S = start.Q if isinstance(start, RandomStart) else start.Q - jax.vmap(gram)(start.R)
    values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(S[:, :K, :K]))
    singular = values[:, 0] <= _SINGULAR * jnp.max(start.Q, axis=(1, 2))
    total = jnp.sum(start.Q, axis=(1, 2)) + jnp.sum(getattr(start, "R", start.Q), axis=(1, 2))
    return eqx.tree_at(
        lambda x: x.Q, start, start.Q + without_derivative(singular, total)[:, None, None]
    )
