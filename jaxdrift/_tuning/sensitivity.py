"""Derivatives of an optimum in the other fields, in the bounds and in the objective's own numbers.

The value's follow from the envelope theorem and the place's from the implicit function theorem.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._models.base import AbstractModel
from .box import Box, Vector
from .curvature import Stencil
from .search import Found, Objective


def differentiable(
    objective: Objective, model: AbstractModel, box: Box, found: Found
) -> tuple[Vector, Array, Any]:
    """The place, the value, and (hessian, path), whose derivatives are NaN."""
    numbers, rest = eqx.partition(objective, eqx.is_inexact_array)
    others, static = eqx.partition(rest, eqx.is_array)

    @jax.custom_jvp
    def optimum(numbers: Any, model: AbstractModel, box: Box, fixed: tuple[Found, Any]) -> Any:
        return fixed[0].at, fixed[0].value, (fixed[0].hessian, fixed[0].path)

    @optimum.defjvp
    def optimum_jvp(primals: Any, tangents: Any) -> Any:
        numbers, model, box, (found, others) = primals
        result = at, _, extras = optimum(*primals)
        free, bounds = found.shape.free, tangents[2]
        held = jnp.where(free, 0, jnp.where(found.at <= box.low, bounds.low, bounds.high))
        change = ravel_pytree((tangents[0], box.write(tangents[1], held)))[0]

        def gradients(point: Vector) -> tuple[Vector, Array]:
            whole = jax.grad(lambda both: eqx.combine(both[0], others, static)(both[1]))(
                (numbers, box.write(model, point))
            )
            return box.read(whole[1]), ravel_pytree(whole)[0]

        stencil = Stencil.around(jax.lax.stop_gradient(box), found.at)._replace(centre=at)
        own, every = jax.lax.map(gradients, stencil.points)
        H = jnp.where(free[:, None] & free, stencil.slopes(own), jnp.eye(len(at)))
        response = -jnp.linalg.solve(H, jnp.where(free[:, None], stencil.slopes(every), 0))
        # Along a flat direction the place is arbitrary.
        response = jnp.where(jnp.any(found.shape.flat != 0, axis=0)[:, None], jnp.nan, response)
        undefined = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) * jnp.sum(change), extras)
        return result, (held + response @ change, every[0] @ change, undefined)

    return optimum(numbers, model, box, (found, others))
