"""The objective's shape around a point: its Hessian, and whether the point is a minimum.

The Hessian comes from differences of exact gradients. That serves objectives that have only
reverse-mode derivatives, as those of `integrate` do, and is good to 10⁻⁵.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .box import TINY, Box, Vector

_OFFSET = 1e-4  # of the stencil, in the box's coordinates, where its error is near the least
# A change of the objective below this share of it, or below `_ROUNDING`, is within its errors.
_SLIGHT, _ROUNDING = 1e-9, 1e-13
_FLAT = 1e-4  # an eigenvalue of the scaled Hessian below this is within ten times its error of zero


class Stencil(NamedTuple):
    """Two offsets along each field, both on the inner side where a bound is near."""

    centre: Vector
    a: Vector
    b: Vector

    @classmethod
    def around(cls, box: Box, centre: Vector) -> "Stencil":
        h = jnp.minimum(_OFFSET * box.stretch(centre), (box.high - box.low) / 4)
        a = jnp.where(centre + h > box.high, -2 * h, h)
        return cls(centre, a, jnp.where(centre - h < box.low, 2 * h, -h))

    @property
    def points(self) -> Float[Array, "1+2n n"]:
        return self.centre + jnp.vstack([0 * self.a, jnp.diag(self.a), jnp.diag(self.b)])

    def slopes(self, samples: Float[Array, "1+2n m"]) -> Float[Array, "n m"]:
        """The derivatives along each field, to second order, from values at `points`."""
        a, b = self.a[:, None], self.b[:, None]
        at_a, at_b = jnp.split(samples[1:] - samples[0], 2)
        return (b**2 * at_a - a**2 * at_b) / (a * b * (b - a))


class Shape(NamedTuple):
    minimum: Bool[Array, ""]
    # The fields without an active bound.
    free: Bool[Array, " n"]
    # Unit rows along which the objective is flat, and rows of zeros.
    flat: Float[Array, "n n"]


def classify(box: Box, at: Vector, value: Array, gradient: Vector, hessian: Array) -> Shape:
    """Classifies a point. Bounds count only if it is no minimum without them, since a flat valley
    may end on one.
    """
    choices = jnp.stack([jnp.ones(len(at), bool), ~box.active_bounds(at, gradient)])
    both = jax.vmap(lambda free: _classify_within(box.stretch(at), value, gradient, hessian, free))(
        choices
    )
    return jax.tree.map(lambda x: jnp.where(both.minimum[0], x[0], x[1]), both)


def _classify_within(
    stretch: Vector, value: Array, gradient: Vector, hessian: Array, free: Array
) -> Shape:
    curvature, slight = abs(jnp.diagonal(hessian)), _SLIGHT * abs(value) + _ROUNDING
    idle = (curvature * stretch**2 < 10 * slight) & (abs(gradient) * stretch < slight)

    # In units that give each field the curvature 1, flatness does not depend on their scales.
    curves = free & ~idle
    unit = jnp.where(curves, 1 / jnp.sqrt(curvature + TINY), stretch)
    H = jnp.where(curves[:, None] & curves, unit[:, None] * hessian * unit, jnp.diag(1.0 * ~free))
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(H))
    flat = abs(values) < _FLAT
    gain = jnp.sum(
        (jnp.where(curves, unit * gradient, 0) @ vectors) ** 2 / jnp.maximum(values, _FLAT)
    )
    minimum = jnp.all(jnp.isfinite(H)) & jnp.all(values > -_FLAT) & (gain <= 10 * slight)

    directions = vectors.T * unit
    directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)
    return Shape(minimum, free, jnp.where(flat[:, None], directions, 0))
