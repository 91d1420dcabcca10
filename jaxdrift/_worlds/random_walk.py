"""Teachers that wander at random: freely, or around an anchor."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import root
from .._base.checks import Range
from .._core.authorship import trusted
from .._core.fields import real
from .._core.moves import Move
from .._core.parts import AbstractDrift, Surroundings, extremes


@trusted
class RandomWalk(AbstractDrift):
    """The teachers' overlap with their past is e^(−δα)."""

    _name: ClassVar = "random"
    diffusing: ClassVar = 1

    def move(self, amount: Array, around: Surroundings) -> Move:
        return Move.random_turn(amount)


@trusted
class Anchored(AbstractDrift):
    """A random drift that keeps returning: that `share` of each teacher never moves.

    A teacher's overlap with its past is share + (1 − share) e^(−δα).

    >>> model = jd.LVQ(eta=1, delta=0.5, drift=Anchored(0.5))
    >>> round(float(jd.asymptote(model).error), 8)
    0.22652118
    """

    share: Any = real(Range(0, 1, singular_ends=True))

    blocks: ClassVar = ("wanderers", "anchors")
    diffusing: ClassVar = 1

    def move(self, amount: Array, around: Surroundings) -> Move:
        turn, wanders = Move.random_turn(amount), np.arange(around.rows) < around.rows // 2
        return turn._replace(own=turn.own * wanders.astype(amount.dtype))

    def mix(self) -> Float[Array, "2"]:
        return root(jnp.stack([1 - self.share, self.share]))

    def edges(self) -> list[tuple[Array, Any]]:
        shares = extremes(self.share)
        return [(jnp.any((shares <= 0) | (shares >= 1)), self.share)]
