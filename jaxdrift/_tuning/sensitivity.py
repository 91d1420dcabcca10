"""Derivatives of an optimum in the other fields, in the bounds and in the objective's numbers.

The envelope theorem gives those of the value, and the implicit function theorem those of the
location. Only the numbers that vary are differentiated, since an objective may refuse others.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._core.model import AbstractModel
from .._jax.derivatives import batched_alike, without_derivative
from .box import Box, Vector
from .curvature import Stencil
from .search import Found, Objective

# The objective, from a pytree of all that it depends on and the values within the box.
Value = Callable[[Any, Vector], Array]


def differentiable(
    objective: Objective, model: AbstractModel, box: Box, found: Found
) -> tuple[Vector, Array, Any]:
    """The optimum's location and value with derivatives, and (hessian, path) with NaN ones."""
    task, rest = (objective, model, box), (found.hessian, found.path)
    if found.hessian is not None:
        at, value, rest = _optimum(task, box, found)
        # A minimum that was found by polling may lie on a kink or a jump.
        numbers = jax.tree.leaves(eqx.filter(task, eqx.is_inexact_array))
        mark = without_derivative(jnp.isnan(found.hessian).all(), sum(map(jnp.sum, numbers)))
        return at + mark, value + mark, rest
    value, (at, rest) = enveloped(_value, task, box, found.at, found.value, (found.at, rest))
    return at, value, rest


def _value(task: tuple[Objective, AbstractModel, Box], values: Vector) -> Array:
    objective, model, box = task
    return objective(box.write(model, values))


@eqx.filter_custom_jvp
@batched_alike
def enveloped(
    function: Value, task: Any, box: Box, at: Vector, value: Array, rest: Any
) -> tuple[Array, Any]:
    """The least value, with its derivatives; and the rest of the result, which has none."""
    return value, rest


@enveloped.def_jvp
def _enveloped_jvp(primals: Any, tangents: Any) -> Any:
    function, task, box, at, _, rest = primals
    gradients, change = _varied(function, task, tangents[1], _held(box, tangents[2], at))
    slope = gradients(jax.lax.stop_gradient(at))[1]
    return enveloped(*primals), (slope @ change, _undefined(rest, change))


@eqx.filter_custom_jvp
@batched_alike
def _optimum(task: Any, box: Box, found: Found) -> tuple[Vector, Array, Any]:
    return found.at, found.value, (found.hessian, found.path)


@_optimum.def_jvp
def _optimum_jvp(primals: Any, tangents: Any) -> Any:
    task, box, found = primals
    result = at, _, rest = _optimum(*primals)
    free = found.shape.free
    held = jnp.where(free, 0, _held(box, tangents[1], found.at))
    gradients, change = _varied(_value, task, tangents[0], held)
    stencil = Stencil.around(jax.lax.stop_gradient(box), found.at)._replace(centre=at)
    in_values, in_all = jax.lax.map(gradients, stencil.points)
    H = jnp.where(free[:, None] & free, stencil.slopes(in_values), jnp.eye(len(at)))
    response = -jnp.linalg.solve(H, jnp.where(free[:, None], stencil.slopes(in_all), 0))
    # Along a flat direction the location is arbitrary.
    response = jnp.where(jnp.any(found.shape.flat != 0, axis=0)[:, None], jnp.nan, response)
    return result, (held + response @ change, in_all[0] @ change, _undefined(rest, change))


def _held(box: Box, changes: Box, at: Vector) -> Vector:
    """The change of those values that lie on a bound."""
    low, high = (0 if x is None else x for x in (changes.low, changes.high))
    return jnp.where(at <= box.low, low, jnp.where(at >= box.high, high, 0.0))


def _varied(function: Value, task: Any, changes: Any, held: Vector) -> tuple[Any, Array]:
    """A function that gives the gradients at a point, in the box's values alone and in all numbers
    that vary; and the tangent of those numbers.
    """
    varies = jax.tree.map(lambda _, change: eqx.is_inexact_array(change), task, changes)
    moving, fixed = eqx.partition(task, varies)

    def gradients(point: Vector) -> tuple[Vector, Array]:
        both = jax.grad(lambda x: function(eqx.combine(x[0], fixed), x[1]))((moving, point))
        return both[1], ravel_pytree(both)[0]

    return gradients, ravel_pytree((eqx.filter(changes, eqx.is_inexact_array), held))[0]


def _undefined(values: Any, change: Array) -> Any:
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) * jnp.sum(change), values)
