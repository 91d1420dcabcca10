"""Derivatives of a fixed point, of any order, from the implicit function theorem.

On a continuum of fixed points the Jacobian is singular. A quantity then has a derivative in a field
only if it is constant along the continuum and the continuum survives a change of that field. All
other derivatives are NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .chart import Chart, Point
from .locate import Located
from .polish import SINGULAR, equation, equation_jacobian
from .relax import VANISHED

Matrix = Float[Array, "n n"]


class _Null(NamedTuple):
    """The null vectors of the equation's Jacobian, as columns. The other columns are zero."""

    left: Matrix
    right: Matrix


def measure_at(
    measure: Callable[[AbstractModel, Point], Any],
    model: AbstractModel,
    chart: Chart,
    located: Located,
    past: Any,
) -> Any:
    """measure(model, x) at the root, as a differentiable function of the model.

    `past` holds the numbers that led there, which matter only on a continuum.
    """
    root, null = located.root, _null_space(jax.lax.stop_gradient(model), chart, located)
    values = measure(model, root.x + chart.scale(root.x) * _shift(chart, model, located, null))
    return jax.tree.map(jnp.add, values, _undefined(measure, chart, model, located, null, past))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def known_jacobian(chart: Chart, model: AbstractModel, x: Point, value: Matrix) -> Matrix:
    """The flow's Jacobian at x, as the solver left it. Only derivatives compile it anew."""
    return value


@known_jacobian.defjvp
def _known_jacobian_jvp(chart: Chart, primals: Any, tangents: Any) -> tuple[Matrix, Matrix]:
    change = jax.jvp(jax.jacfwd(chart.flow, 1), primals[:2], tangents[:2])[1]
    return known_jacobian(chart, *primals), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _shift(chart: Chart, model: AbstractModel, located: Located, null: _Null) -> Point:
    """Zero, with the derivatives of the root of `equation`. It does not move along a continuum."""
    return jnp.zeros_like(located.root.x)


@_shift.defjvp
def _shift_jvp(chart: Chart, primals: Any, tangents: Any) -> tuple[Point, Point]:
    model, located, null = primals
    root, y = located.root, _shift(chart, *primals)
    J = known_jacobian(chart, model, root.x + chart.scale(root.x) * y, located.jacobian)
    A = equation_jacobian(model, chart, root, J) + null.left @ null.right.T
    fields, rebuild = ravel_pytree(model)
    forces = jax.jacfwd(lambda fields: equation(rebuild(fields), chart, root, y))(fields)
    return y, -jnp.linalg.solve(A, forces) @ ravel_pytree(tangents[0])[0]


def _null_space(model: AbstractModel, chart: Chart, located: Located) -> _Null:
    """A singular value s counts as zero if it is tiny, or if the root is multiple.

    Rounding leaves the root in doubt by 10⁻¹⁶/s, over which a multiple root's s changes.
    """
    A = equation_jacobian(model, chart, located.root, located.jacobian)
    U, s, Vt = jnp.linalg.svd(jnp.nan_to_num(A))
    h, n = 1e-4, len(s)
    ends = jax.vmap(functools.partial(equation, model, chart, located.root))(
        h * jnp.vstack([Vt, -Vt])
    )
    curvature = abs(jnp.sum(U.T * (ends[:n] + ends[n:]), axis=1)) / h**2
    zero = (s < 100 * SINGULAR) | (1e-16 * curvature > 1e-2 * s**2)
    return _Null(U * zero, Vt.T * zero)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _undefined(
    measure: Any, chart: Chart, model: AbstractModel, located: Located, null: _Null, past: Any
) -> Any:
    """Zeros whose derivative is NaN for each quantity and field that have none."""
    shapes = jax.eval_shape(measure, model, located.root.x)
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)


def _undefined_jvp(measure: Any, chart: Chart, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # On the kink of a perfect solution the null vectors are unknown. All that is sure there is that
    # the error stays zero under a field that leaves the solution perfect.
    model, located, null, _ = primals
    fixed, root, kinked = jax.lax.stop_gradient(model), located.root, located.kinked
    origin, scale = jnp.zeros_like(root.x), chart.scale(root.x)

    def is_loose(value: Array, gradient: Array) -> Array:
        along, whole = (jnp.linalg.norm(g, axis=-1) for g in (gradient @ null.right, gradient))
        return jnp.where(kinked, abs(value) > VANISHED, along > 1e-6 * jnp.maximum(1, whole))

    # Without learning every Q is a fixed point, and the least η picks one, if only at second order.
    frozen = fixed.eta == 0
    gradients = jax.jacfwd(lambda y: measure(fixed, root.x + scale * y))(origin)
    loose = jax.tree.map(is_loose, measure(fixed, root.x), gradients)
    result = zeros = _undefined(measure, chart, *primals)
    forces = jax.jacfwd(lambda model: equation(model, chart, root, origin))(fixed)
    for force, tangent in zip(*map(jax.tree.leaves, (forces, tangents[0])), strict=True):
        if isinstance(tangent, SymbolicZero):
            continue
        force = force.reshape(len(origin), -1)
        whole, lifted = (jnp.linalg.norm(f, axis=0) for f in (force, null.left.T @ force))
        lifts = jnp.where(kinked | frozen, whole > 1e-4, lifted > 1e-6 * whole + 1e-12)
        result = jax.tree.map(
            lambda total, loose, lifts=lifts, tangent=tangent: (
                total + jnp.where(loose[..., None] | lifts, jnp.nan, 0) @ tangent.ravel()
            ),
            result,
            loose,
        )
    moved = [x for x in jax.tree.leaves(tangents[3]) if not isinstance(x, SymbolicZero)]
    if moved:
        change = sum(jnp.sum(x) for x in moved)
        result = jax.tree.map(
            lambda x, loose: x + jnp.where(loose, jnp.nan, 0) * change, result, loose
        )
    return zeros, result


_undefined.defjvp(_undefined_jvp, symbolic_zeros=True)
