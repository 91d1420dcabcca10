"""A search without derivatives, for a rough objective on which the descents have stalled.

It is a direct search: it polls the neighbours of the best point, moves to the first that is lower,
and looks closer once none is. It asks for one value at a time, so that it can share the descents'
compiled objective. Optimistix's Nelder–Mead would compile that again, and knows no bounds.

No fixed set of directions finds the floor of a sharp, narrow valley. But the gradients on its walls
differ by a vector across it. So further neighbours lie downhill at right angles to all such
differences that the others have shown. That only suggests where to look: values alone decide.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._jax.trees import select
from .box import Box, Vector
from .descent import Descent, rounding_error

# The largest and the least distance of a neighbour, in the box's coordinates, where 1 is about a
# factor e in a field.
_FARTHEST, _NEAREST = 1.0, 1e-6
_CLOSER = 3  # the factor by which the distance falls when no neighbour is lower
_BASES = 16  # random bases, which take turns
# For each field, the neighbours at one distance: in fixed directions, and along a valley.
_FIXED, _GUIDED = 4, 2
# Curvature changes a gradient by about its size times the distance. This much more shows a kink.
_KINK = 10


class Poll(NamedTuple):
    """A direct search under way."""

    distance: Float[Array, ""]
    turn: Int[Array, ""]  # counts through the directions
    # The neighbours in a row that were not lower, and whether the objective was NaN at any.
    misses: Int[Array, ""]
    met_nan: Bool[Array, ""]
    is_done: Bool[Array, ""]
    # In the box's coordinates: the latest finite gradient at this distance, or NaN before the
    # first, and the projection on the directions that cross none of the kinks seen.
    gradient: Vector
    along_kinks: Float[Array, "n n"]

    @classmethod
    def begin(cls, n: int) -> "Poll":
        zero, no = jnp.zeros((), int), jnp.array(False)
        return cls(
            distance=jnp.asarray(_FARTHEST, float),
            turn=zero,
            misses=zero,
            met_nan=no,
            is_done=no,
            gradient=jnp.full(n, jnp.nan, float),
            along_kinks=jnp.eye(n),
        )

    @property
    def found_minimum(self) -> Bool[Array, ""]:
        """Whether the nearest neighbours all have values, and none of those is lower."""
        return self.is_done & ~self.met_nan

    def neighbour(self, box: Box, best: Descent) -> Vector:
        """The coordinates at which the objective is wanted next."""
        n, at = len(best.u), box.values(best.u)
        rounds, place = jnp.divmod(self.turn, (_FIXED + _GUIDED) * n)
        directions = jnp.asarray(_directions(n))
        fixed = best.u + self.distance * directions[rounds % _BASES, place % (_FIXED * n)]
        # This step is straight in the fields, as many valleys are.
        slope = self.along_kinks @ self.gradient
        step = -self.distance * box.stretch(at) * slope / jnp.linalg.norm(slope)
        is_guided = (place >= _FIXED * n) & jnp.isfinite(step).all()
        return jnp.clip(jnp.where(is_guided, box.coordinates(at + step), fixed), *box.ends)

    def advance(
        self, box: Box, best: Descent, value: Array, gradient: Vector
    ) -> tuple["Poll", Descent]:
        """The poll and the best point, once the objective at `neighbour` is known."""
        u, at = self.neighbour(box, best), box.values(best.u)
        fresh = Poll.begin(len(u))._replace(turn=self.turn)
        is_lower = jnp.isfinite(value) & (value < best.value - rounding_error(best.value))
        # After a gain the same direction is tried again, with a longer step.
        farther = jnp.minimum(2 * self.distance, _FARTHEST)
        gained = self._replace(distance=farther, misses=fresh.misses, met_nan=fresh.met_nan)

        gradient = jnp.where(box.active_bounds(at, gradient), 0, gradient) * box.stretch(at)
        missed = self._replace(
            turn=self.turn + 1,
            misses=self.misses + 1,
            met_nan=self.met_nan | ~jnp.isfinite(value),
            gradient=jnp.where(jnp.isfinite(gradient).all(), gradient, self.gradient),
            along_kinks=self._along_kinks_with(gradient),
        )
        # A closer round begins with the fixed directions, whose gradients guide the others.
        count = (_FIXED + _GUIDED) * len(u)
        next_round = (self.turn // count + 1) * count
        closer = fresh._replace(distance=self.distance / _CLOSER, turn=next_round)
        done = missed._replace(is_done=jnp.array(True))
        exhausted = select(closer.distance < _NEAREST, done, closer)
        missed = select(missed.misses == count, exhausted, missed)
        return select(is_lower, gained, missed), select(is_lower, best.moved_to(u, value), best)

    def _along_kinks_with(self, gradient: Vector) -> Float[Array, "n n"]:
        """`along_kinks`, after a further gradient, which may lie across a new kink."""
        across = self.along_kinks @ (gradient - self.gradient)
        length = jnp.linalg.norm(across)
        is_kink = length > _KINK * self.distance * jnp.linalg.norm(gradient)
        return self.along_kinks - jnp.where(is_kink, jnp.outer(across, across) / length**2, 0)


def _directions(n: int) -> Float[np.ndarray, "bases directions n"]:
    """Both ways along each field and then along each vector of a random basis."""
    rotations = np.linalg.qr(np.random.default_rng(0).normal(size=(_BASES, n, n)))[0]
    bases = np.stack([np.broadcast_to(np.eye(n), rotations.shape), rotations], axis=1)
    return np.stack([bases, -bases], axis=3).reshape(_BASES, _FIXED * n, n)
