"""Teachers that flee from the students, at the speed δ."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._averages.guards import inverse_root
from .._core.authorship import trusted
from .._core.moves import Move
from .._core.parts import AbstractDrift, Surroundings
from .._jax.products import gram, product

_ROUNDING = 50  # machine epsilons, by which the overlaps may be off


@trusted
class Adversary(AbstractDrift):
    """The teachers climb the error's gradient. This is greedy, not the worst in the long run."""

    _name: ClassVar = "adversarial"
    reacts: ClassVar = True

    def move(self, amount: Array, around: Surroundings) -> Move:
        direction, squared_length, vanishes = _steepest(around)
        mean_square = jnp.where(vanishes, 1, squared_length / around.rows)
        size = jnp.where(vanishes, 0, amount * inverse_root(mean_square))
        return Move(size * direction.own, size * direction.others)

    def is_undecided(self, around: Surroundings) -> Bool[Array, ""]:
        return _steepest(around)[2]


def _steepest(around: Surroundings) -> tuple[Move, Array, Bool[Array, ""]]:
    """The error's gradient among orthonormal frames E, its squared length, and if that vanishes.

    With G = ∂ε/∂R the plain gradient is X = Gᵀ W, from which sym(X Eᵀ) E is taken away.
    """
    state = around.state()
    R, Q = state.R, state.Q
    # XLA would work out the gradient anew for each term of the sums below.
    G = jax.lax.optimization_barrier(jax.grad(around.error)(R).astype(R.dtype))
    inside = product(G.T, R)
    outside = jnp.sum(gram(G) * (Q - gram(R)))
    squared_length = outside + jnp.sum(((inside - inside.T) / 2) ** 2)
    rounding = _ROUNDING * float(jnp.finfo(R.dtype).eps) * jnp.sum(gram(G) * Q)
    return Move(-(inside + inside.T) / 2, G.T), squared_length, squared_length <= rounding
