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
from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .chart import Chart, Point
from .locate import Located
from .polish import SINGULAR, Root, equation


class _Null(NamedTuple):
    """The null vectors of the scaled Jacobian, as columns. The other columns are zero."""

    left: Float[Array, "n n"]
    right: Float[Array, "n n"]
    # On the kink of a perfect solution the null vectors are unknown. All that is sure is that the
    # error stays zero under a field that leaves the solution perfect.
    kinked: Any


def measure_at(
    measure: Callable[[AbstractModel, Point], Any],
    model: AbstractModel,
    chart: Chart,
    located: Located,
) -> Any:
    """measure(model, x) at the root, as a differentiable function of the model."""
    fixed = jax.lax.stop_gradient(model)
    root = located.root
    null = _null_space(fixed, chart, root, located.kinked)
    y = jax.lax.custom_root(
        lambda y: equation(model, chart, root, y) + null.left @ (null.right.T @ y),
        jnp.zeros_like(root.x),
        solve=lambda _, y: y,
        tangent_solve=lambda linear, b: jnp.linalg.solve(jax.jacfwd(linear)(b), b),
    )
    values = measure(model, root.x + chart.scale(root.x) * y)
    return jax.tree.map(jnp.add, values, _undefined(measure, chart, model, root, null))


def _null_space(model: AbstractModel, chart: Chart, root: Root, kinked: Any) -> _Null:
    """A singular value is zero if it is tiny, or is itself in doubt within the root's rounding."""

    def decompose(y: Point, _: None) -> tuple[Point, Any]:
        A = jax.jacfwd(lambda y: equation(model, chart, root, y))(y)
        U, s, Vt = jnp.linalg.svd(jnp.nan_to_num(A))
        doubt = jnp.where(s > SINGULAR, jnp.minimum(1e-16 / jnp.maximum(s, SINGULAR), 1e-6), 0)
        return doubt @ Vt, (U, s, Vt)

    _, (U, s, Vt) = jax.lax.scan(decompose, jnp.zeros_like(root.x), length=2)
    zero = (s[0] < 100 * SINGULAR) | ((s[0] < 1e-4) & (abs(s[1] - s[0]) > 1e-3 * s[0]))
    return _Null(U[0] * zero, Vt[0].T * zero, kinked)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _undefined(measure: Any, chart: Chart, model: AbstractModel, root: Root, null: _Null) -> Any:
    """Zeros whose derivative is NaN for each quantity and field that have none."""
    shapes = jax.eval_shape(measure, model, root.x)
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)


def _undefined_jvp(measure: Any, chart: Chart, primals: Any, tangents: Any) -> tuple[Any, Any]:
    model, root, null = primals
    fixed = jax.lax.stop_gradient(model)
    origin, scale = jnp.zeros_like(root.x), chart.scale(root.x)

    def varies(gradient: Array) -> Array:
        along = jnp.linalg.norm(gradient @ null.right, axis=-1)
        return ~(along <= 1e-6 * jnp.maximum(1, jnp.linalg.norm(gradient, axis=-1)))

    gradients = jax.jacfwd(lambda y: measure(fixed, root.x + scale * y))(origin)
    loose = jax.tree.map(
        lambda value, gradient: jnp.where(
            null.kinked, abs(value) > 1e-13, varies(gradient) & jnp.any(null.right != 0)
        ),
        measure(fixed, root.x),
        gradients,
    )
    zeros = _undefined(measure, chart, model, root, null)
    result = zeros
    forces = jax.jacfwd(lambda model: equation(model, chart, root, origin))(fixed)
    for force, tangent in zip(*map(jax.tree.leaves, (forces, tangents[0])), strict=True):
        if isinstance(tangent, SymbolicZero):
            continue
        force = force.reshape(len(origin), -1)
        whole, lifted = (jnp.linalg.norm(f, axis=0) for f in (force, null.left.T @ force))
        lifts = jnp.where(null.kinked, whole > 1e-4, lifted > 1e-6 * whole + 1e-12)
        result = jax.tree.map(
            lambda total, loose, lifts=lifts, tangent=tangent: (
                total + jnp.where(loose[..., None] | lifts, jnp.nan, 0) @ tangent.ravel()
            ),
            result,
            loose,
        )
    return zeros, result


_undefined.defjvp(_undefined_jvp, symbolic_zeros=True)
