"""Tells the user where a model's quadrature is too coarse for the states that it reached."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checks import under_transformation, warn
from .._models.base import AbstractModel
from .._models.fields import with_fields
from .._models.state import State

_TOLERANCE = 1e-4
_LOOKS = 12


class QuadratureWarning(UserWarning):
    """A finer quadrature gives noticeably different averages."""


def warn_if_coarse(
    model: AbstractModel, batch: int, states: State, alphas: Any, flow: bool
) -> None:
    """Looks at some of the states. The first `batch` of their leading axes are the model's."""
    order = model.quadrature_order(states)
    if order is None:
        return
    states, model = jax.tree.map(np.asarray, (states, model))
    sizes = np.trace(states.Q, axis1=-2, axis2=-1)
    finite, alphas = np.flatnonzero(np.isfinite(sizes)), np.broadcast_to(alphas, sizes.shape)
    if not len(finite):
        return

    def change(flat: int) -> float:
        index = np.unravel_index(flat, sizes.shape)
        own = jax.tree.map(lambda x: x[index[:batch]], model)
        state = jax.tree.map(lambda x: x[index].astype(float), states)
        return float(_change(own, state, np.float64(alphas[index]), order, flow))

    chosen = {*finite[np.linspace(0, len(finite) - 1, _LOOKS).astype(int)], np.nanargmax(sizes)}
    if not (worst := np.max([change(flat) for flat in chosen])) <= _TOLERANCE:
        warn(
            f"the quadrature of order {order} is too coarse: a finer one changes the averages by "
            f"{worst:.1g} of their size. Give the model a higher order=, and declare its "
            "jumps and kinks with kinks= or, in a model of your own, in borders(state)",
            QuadratureWarning,
        )


def warn_if_coarse_from(model: AbstractModel, start: State, alpha: Any, flow: bool = True) -> None:
    """For verbs that keep no states: looks at the start, and at students that have learnt."""
    if model.quadrature_order(start) is None or under_transformation(model, start, alpha):
        return
    K, M = model.shape
    first = jax.tree.map(lambda x: np.asarray(x)[(0,) * (start.R.ndim - 2)], start)
    learnt = State(0.9 * np.eye(K, M), np.eye(K), **first.extras)
    warn_if_coarse(model, 0, jax.tree.map(lambda *x: np.stack(x), first, learnt), alpha, flow)


@jax.jit(static_argnums=(3, 4))
def _change(model: AbstractModel, state: State, alpha: Array, order: int, flow: bool) -> Array:
    now = model.at(alpha)
    both = now, with_fields(now, order=order + order // 3 + 1)
    coarse, fine = (one.error(state, alpha) for one in both)
    change = abs(coarse - fine) / (abs(fine) + 1e-3)
    if flow:
        slopes = (jax.tree.leaves(one.flow(state, alpha)) for one in both)
        size = now.rate() * jnp.maximum(jnp.max(state.Q), 1e-3) ** 0.5
        for x, y in zip(*slopes, strict=True):
            change = jnp.maximum(change, jnp.max(abs(x - y)) / (0.3 * size))
    return change
