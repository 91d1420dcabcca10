"""Teachers that go round on fixed circles, at the angular speed δ."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.authorship import trusted
from .._core.moves import Move
from .._core.parts import AbstractDrift, Surroundings


@trusted
class Rotation(AbstractDrift):
    """The overlaps are taken in a frame that turns with the teachers, where fixed points exist."""

    _name: ClassVar = "rotation"
    blocks: ClassVar = ("teachers", "headings")

    def move(self, amount: Array, around: Surroundings) -> Move:
        same = np.eye(around.rows, dtype=amount.dtype)
        ahead = np.eye(around.rows, k=around.rows // 2, dtype=amount.dtype)
        one_minus_cos = 2 * jnp.sin(amount / 2) ** 2
        return Move(jnp.sin(amount) * (ahead - ahead.T) - one_minus_cos * same)
