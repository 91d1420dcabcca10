"""Refines a fixed point to full precision by Newton's method, and states the equation it solves.

Where students coincide and part only at second order, the root is double: Newton's method gets half
the digits and the Jacobian is singular. Holding those students identical makes it simple again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.bands import Bands, Tracked, combine_rows
from .._core.model import AbstractModel
from .._jax.products import diagonal, product, transpose
from .._jax.trees import select
from .chart import LEAST_SIZE, Chart, Point

SINGULAR = 1e-12  # singular values of the scaled Jacobian below this are rounding errors
# Students may be identical if their `separations` are below this: `relax` gets no nearer to a
# double root.
_CLOSE = 1e-5
# They are held so only if the Jacobian's least singular value is below this, as at a double root.
_DOUBLE_ROOT = 1e-14
# Newton's method ends on a step that is a rounding error, or so long that it leaves this root.
_CONVERGED, _ASTRAY = 1e-14, 1e-3
_MOST_STEPS = 16  # a simple root needs about four
# Points whose flow is below this share of its rounding errors are equally good. The last is kept.
_AS_GOOD = 0.1


class Root(NamedTuple):
    x: Point
    # The matrix that replaces each student by the mean of the students held identical to it.
    merge: Float[Array, "K K"]


def separations(chart: Chart, x: Point) -> Float[Array, "K K"]:
    """The squared distances between students, relative to the longest one. Differences in their
    extras and in an optimiser's vectors count too.
    """
    state, K = chart.state(x), chart.layout.K
    Q = sum(state.Q[i : i + K, i : i + K] for i in range(0, chart.layout.rows, K))
    lengths = diagonal(jnp.asarray(Q))
    apart = (lengths[:, None] + lengths - 2 * Q) / jnp.maximum(jnp.max(lengths), LEAST_SIZE)
    for extra in chart.extras:
        for axis in extra.students:
            rows = jnp.moveaxis(state.extras[extra.name], axis, 0).reshape(K, -1)
            apart += jnp.sum((rows[:, None] - rows) ** 2, axis=2)
    return apart


def equation(model: AbstractModel, chart: Chart, root: Root, y: Point) -> Point:
    """The flow at root.x + scale · y, in units of its terms, with merged students held together."""
    fixed = jax.lax.stop_gradient(model)
    scale = chart.scale(model, root.x)
    x = root.x + scale * y
    held = _merge_students(chart, root.merge, x)
    # The rows get the units of `_scale_jacobian`, which are larger where drift has made R small.
    unit = chart.terms(fixed, scale)
    return _merge_students(chart, root.merge, chart.flow(model, held)) / unit - (x - held) / scale


def equation_jacobian(model: AbstractModel, chart: Chart, root: Root, J: Array) -> Array:
    """The Jacobian of `equation` in y, from the flow's Jacobian J."""
    A = _scale_jacobian(model, chart, root.x, J)
    P = jax.jacfwd(lambda x: _merge_students(chart, root.merge, x))(root.x)
    return product(product(P, A), P) + P - jnp.eye(len(J))


def _scale_jacobian(model: AbstractModel, chart: Chart, x: Point, J: Array) -> Array:
    scale = chart.scale(model, x)
    return J * scale / chart.terms(jax.lax.stop_gradient(model), scale)[:, None]


class Polished(NamedTuple):
    root: Root
    slope: Point
    jacobian: Float[Array, "n n"]


class _Newton(NamedTuple):
    """Newton's method under way."""

    root: Root
    best: Polished
    least_flow: Float[Array, ""]  # at `best`, in units of its rounding errors
    steps: Int[Array, ""]
    is_done: Bool[Array, ""]


def polish(model: AbstractModel, chart: Chart, x0: Point) -> Polished:
    """The root next to x0.

    Newton's method is written out, since the singular values decide whether to merge students and
    the caller needs the Jacobian: Optimistix's solver would compile that three times.
    """
    apart = jnp.eye(chart.layout.K)
    close = (abs(separations(chart, x0)) < _CLOSE).astype(float)
    together = close / jnp.sum(close, axis=1, keepdims=True)
    scale = chart.scale(model, x0)
    unit = chart.terms(model, scale)

    def newton(carry: _Newton) -> _Newton:
        (x, merge), best, least, count, _ = carry
        J, slope = jax.jacfwd(lambda x: (chart.flow(model, x),) * 2, has_aux=True)(x)
        left = jnp.max(abs(slope) / chart.noise(model, x))
        # Among rounding errors the steps can wander, so the best point is kept.
        better = (count == 0) | (left <= jnp.maximum(least, _AS_GOOD))
        best, least = select(better, (Polished(Root(x, merge), slope, J), left), (best, least))

        A = equation_jacobian(model, chart, Root(x0, merge), J)
        U, s, Vt = jnp.linalg.svd(jnp.nan_to_num(A))
        residual = _merge_students(chart, merge, slope) / unit
        step = -(jnp.where(s > SINGULAR, 1 / s, 0) * (residual @ U)) @ Vt
        ended = (
            ~(jnp.max(abs(step)) > _CONVERGED)
            | (jnp.max(abs(step)) > _ASTRAY)
            | (count == _MOST_STEPS)
        )
        # If holding the students together was wrong, it begins again with them apart.
        retry = jax.lax.cond(
            ended & jnp.any(merge != apart),
            lambda: (
                (least > 1)
                | ~(jnp.linalg.svdvals(_scale_jacobian(model, chart, x0, J))[-1] < _DOUBLE_ROOT)
            ),
            lambda: jnp.array(False),
        )
        root = select(
            retry, Root(x0, apart), Root(_merge_students(chart, merge, x + scale * step), merge)
        )
        return _Newton(root, best, least, jnp.where(retry, 0, count + 1), ended & ~retry)

    root = Root(_merge_students(chart, together, x0), together)
    nothing = Polished(root, x0, jnp.outer(x0, x0))
    first = _Newton(
        root, nothing, least_flow=jnp.zeros(()), steps=jnp.zeros((), int), is_done=jnp.array(False)
    )
    return jax.lax.while_loop(lambda carry: ~carry.is_done, newton, first).best


def _merge_students(chart: Chart, merge: Float[Array, "K K"], x: Point) -> Point:
    state = chart.state(x)
    extras, blocks = dict(state.extras), len(chart.layout.vectors)
    for name, _, students, _ in chart.extras:
        for axis in students:
            last = jnp.moveaxis(extras[name], axis, -1)
            extras[name] = jnp.moveaxis(jnp.sum(merge * last[..., None, :], axis=-1), -1, axis)
    merge = merge if blocks == 1 else jnp.kron(np.eye(blocks), merge)
    Q = combine_rows(merge, transpose(combine_rows(merge, state.bands.Q)))
    return chart.point(Tracked(Bands(combine_rows(merge, state.bands.R), Q), extras))
