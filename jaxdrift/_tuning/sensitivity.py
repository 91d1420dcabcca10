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
type Value[Inputs] = Callable[[Inputs, Vector], Array]
# What the optimum of constant fields depends on.
type _Inputs = tuple[Objective, AbstractModel, Box]


def with_derivatives(
    objective: Objective, model: AbstractModel, box: Box, found: Found
) -> tuple[Vector, Array, Any]:
    """The optimum's location and value with derivatives, and (hessian, path) with NaN ones."""
    inputs, rest = (objective, model, box), (found.hessian, found.path)
    if found.hessian is not None:
        at, value, rest = _optimum(inputs, box, found)
        # A minimum that was found by polling may lie on a kink or a jump.
        numbers = jax.tree.leaves(eqx.filter(inputs, eqx.is_inexact_array))
        mark = without_derivative(jnp.isnan(found.hessian).all(), sum(map(jnp.sum, numbers)))
        return at + mark, value + mark, rest
    value, (at, rest) = least_value(_value, inputs, box, found.at, found.value, (found.at, rest))
    return at, value, rest


def _value(inputs: _Inputs, values: Vector) -> Array:
    objective, model, box = inputs
    return objective(box.write(model, values))


@eqx.filter_custom_jvp
@batched_alike
def least_value[Inputs, Rest](
    function: Value[Inputs], inputs: Inputs, box: Box, at: Vector, value: Array, rest: Rest
) -> tuple[Array, Rest]:
    """The least value, with its derivatives; and the rest of the result, which has none."""
    return value, rest


@least_value.def_jvp
def _least_value_jvp[Inputs, Rest](
    primals: tuple[Value[Inputs], Inputs, Box, Vector, Array, Rest],
    tangents: tuple[None, Inputs, Box, Vector, Array, Rest],
) -> tuple[tuple[Array, Rest], tuple[Array, Rest]]:
    function, inputs, box, at, _, rest = primals
    gradients, change = _make_gradients(
        function, inputs, tangents[1], _change_on_bounds(box, tangents[2], at)
    )
    slope = gradients(jax.lax.stop_gradient(at))[1]
    return least_value(*primals), (slope @ change, _nan_tangents(rest, change))


@eqx.filter_custom_jvp
@batched_alike
def _optimum(inputs: _Inputs, box: Box, found: Found) -> tuple[Vector, Array, Any]:
    return found.at, found.value, (found.hessian, found.path)


@_optimum.def_jvp
def _optimum_jvp(primals: tuple[_Inputs, Box, Found], tangents: tuple[_Inputs, Box, Found]) -> Any:
    inputs, box, found = primals
    result = at, _, rest = _optimum(*primals)
    free = found.shape.free
    held = jnp.where(free, 0, _change_on_bounds(box, tangents[1], found.at))
    gradients, change = _make_gradients(_value, inputs, tangents[0], held)
    stencil = Stencil.around(jax.lax.stop_gradient(box), found.at)._replace(centre=at)
    in_values, in_all = jax.lax.map(gradients, stencil.points)
    H = jnp.where(free[:, None] & free, stencil.slopes(in_values), jnp.eye(len(at)))
    response = -jnp.linalg.solve(H, jnp.where(free[:, None], stencil.slopes(in_all), 0))
    # Along a flat direction the location is arbitrary.
    response = jnp.where(jnp.any(found.shape.flat != 0, axis=0)[:, None], jnp.nan, response)
    return result, (held + response @ change, in_all[0] @ change, _nan_tangents(rest, change))


def _change_on_bounds(box: Box, changes: Box, at: Vector) -> Vector:
    """The change of those values that lie on a bound."""
    low, high = (0 if x is None else x for x in (changes.low, changes.high))
    return jnp.where(at <= box.low, low, jnp.where(at >= box.high, high, 0.0))


def _make_gradients[Inputs](
    function: Value[Inputs], inputs: Inputs, changes: Inputs, held: Vector
) -> tuple[Callable[[Vector], tuple[Vector, Array]], Array]:
    """A function that gives the gradients at a point, in the box's values alone and in all numbers
    that vary; and the tangent of those numbers.
    """
    varies = jax.tree.map(lambda _, change: eqx.is_inexact_array(change), inputs, changes)
    moving, fixed = eqx.partition(inputs, varies)

    def gradients(point: Vector) -> tuple[Vector, Array]:
        both = jax.grad(lambda x: function(eqx.combine(x[0], fixed), x[1]))((moving, point))
        return both[1], ravel_pytree(both)[0]

    return gradients, ravel_pytree((eqx.filter(changes, eqx.is_inexact_array), held))[0]


def _nan_tangents[Values](values: Values, change: Array) -> Values:
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) * jnp.sum(change), values)
