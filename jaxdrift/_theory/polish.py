"""The last digits of a fixed point, and the equation that defines it.

Where students coincide and part only at second order, the root is double: Newton's method gets half
the digits and the Jacobian is singular. Holding those students identical makes it simple again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .._models.state import State
from .._products import product
from .._trees import select
from .chart import Chart, Point

SINGULAR = 1e-12  # singular values of the scaled Jacobian below this are rounding errors


class Root(NamedTuple):
    x: Point
    # Replaces each student by the mean of those that are held identical to it.
    merge: Float[Array, "K K"]


def separations(state: State) -> Float[Array, "K K"]:
    """The squared distances between students, relative to the longest one."""
    lengths = jnp.diagonal(state.Q)
    apart = (lengths[:, None] + lengths - 2 * state.Q) / jnp.maximum(jnp.max(lengths), 1e-60)
    return sum(((x[:, None] - x) ** 2 for x in state.extras.values()), apart)


def equation(model: AbstractModel, chart: Chart, root: Root, y: Point) -> Point:
    """The flow at root.x + scale · y, in units of its terms, with merged students held together."""
    fixed = jax.lax.stop_gradient(model)
    scale = chart.scale(root.x)
    x = root.x + scale * y
    held = _merged(chart, root.merge, x)
    # In all rows the same unit as the Jacobian's, which is larger where drift has made R small.
    unit = chart.terms(fixed, scale)
    return _merged(chart, root.merge, chart.flow(model, held)) / unit - (x - held) / scale


def equation_jacobian(model: AbstractModel, chart: Chart, root: Root, J: Array) -> Array:
    """That of `equation` in y, from the flow's."""
    A = _scaled(model, chart, root.x, J)
    P = jax.jacfwd(lambda x: _merged(chart, root.merge, x))(root.x)
    return product(product(P, A), P) + P - jnp.eye(len(J))


def _scaled(model: AbstractModel, chart: Chart, x: Point, J: Array) -> Array:
    scale = chart.scale(x)
    return J * scale / chart.terms(jax.lax.stop_gradient(model), scale)[:, None]


class Polished(NamedTuple):
    root: Root
    slope: Point
    jacobian: Float[Array, "n n"]


def polish(model: AbstractModel, chart: Chart, x0: Point) -> Polished:
    """The root next to x0.

    These are Newton's steps, written out since the singular values decide whether to merge and the
    caller needs the Jacobian: Optimistix's would compile it three times.
    """
    apart = jnp.eye(chart.K)
    close = (abs(separations(chart.state(x0))) < 1e-5).astype(float)
    together = close / jnp.sum(close, axis=1, keepdims=True)
    scale = chart.scale(x0)
    unit = chart.terms(model, scale)

    def newton(carry: tuple[Root, Polished, Array, Array, Array]) -> Any:
        (x, merge), best, least, count, _ = carry
        J, slope = jax.jacfwd(lambda x: (chart.flow(model, x),) * 2, has_aux=True)(x)
        left = jnp.max(abs(slope) / chart.noise(model, x))
        # Among rounding errors the steps can wander, so the best point is kept.
        better = (count == 0) | (left <= jnp.maximum(least, 0.1))
        best, least = select(better, (Polished(Root(x, merge), slope, J), left), (best, least))

        A = equation_jacobian(model, chart, Root(x0, merge), J)
        U, s, Vt = jnp.linalg.svd(jnp.nan_to_num(A))
        residual = _merged(chart, merge, slope) / unit
        step = -(jnp.where(s > SINGULAR, 1 / s, 0) * (residual @ U)) @ Vt
        ended = ~(jnp.max(abs(step)) > 1e-14) | (jnp.max(abs(step)) > 1e-3) | (count == 16)
        retry = jax.lax.cond(
            ended & jnp.any(merge != apart),
            lambda: (least > 1) | ~(jnp.linalg.svdvals(_scaled(model, chart, x0, J))[-1] < 1e-14),
            lambda: jnp.array(False),
        )
        root = select(retry, Root(x0, apart), Root(_merged(chart, merge, x + scale * step), merge))
        return root, best, least, jnp.where(retry, 0, count + 1), ended & ~retry

    root = Root(_merged(chart, together, x0), together)
    nothing = Polished(root, x0, jnp.outer(x0, x0))
    first = root, nothing, jnp.zeros(()), jnp.zeros((), int), jnp.array(False)
    return jax.lax.while_loop(lambda carry: ~carry[-1], newton, first)[1]


def _merged(chart: Chart, merge: Float[Array, "K K"], x: Point) -> Point:
    state = chart.state(x)
    extras = {name: jnp.sum(merge * values, axis=1) for name, values in state.extras.items()}
    Q = product(product(merge, state.Q), merge.T)
    return chart.point(State(product(merge, state.R), Q, **extras))
