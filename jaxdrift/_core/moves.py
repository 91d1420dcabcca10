"""`Move`, a linear change of vectors, which the flow, the fluctuations and the engines apply."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._jax.products import inner

# Of a move's size. Float32's rounding of a cosine leaves less than this of the frame's overlaps.
_NOT_ORTHONORMAL = 1e-3


class Move(NamedTuple):
    """The rows X gain own · X + others · Y + √fresh U in one step.

    In a drift's move, X is the frame and Y are the learner's rows. U are random orthonormal vectors
    perpendicular to the frame, one for each row that diffuses. `own` and `fresh` are a number or a
    number for each row; `own` may also be a matrix, as `others` is.

    >>> Move.random_turn(0.5)
    Move(own=-0.5, others=None, fresh=0.75)
    """

    own: Any
    others: Any = None
    fresh: Any = None

    @classmethod
    def random_turn(cls, one_minus_cos: Array | float) -> "Move":
        """Each row turns towards a fresh direction, by one angle or by an angle of its own.

        The argument is 1 − cos and not the cosine, which would round to 1 at large N.
        """
        return cls(-one_minus_cos, fresh=one_minus_cos * (2 - one_minus_cos))

    def change(self, X: Float[Array, "rows n"], Y: Any) -> Float[Array, "rows n"]:
        """The gain without the noise. X and Y may be vectors, or their overlaps with any others."""
        from_X = apply_coefficients(self.own, X)
        return from_X if self.others is None else from_X + apply_coefficients(self.others, Y)


def apply_coefficients(coefficients: Any, X: Float[Array, "rows n"]) -> Any:
    if getattr(coefficients, "ndim", 0) < 2:
        return (coefficients[:, None] if getattr(coefficients, "ndim", 0) else coefficients) * X
    # Spelt out, since a sum over a short axis does not vectorise along a long one.
    terms = (coefficients[:, j, None] * X[j] for j in range(len(X)))
    return sum(terms, next(terms))


def fresh_variances(move: Move, diffusing: int, rows: int) -> Float[Array, " rows"]:
    """The move's `fresh` for each row of the frame: zero beyond the first `diffusing` rows."""
    return jnp.where(np.arange(rows) < diffusing, 0.0 if move.fresh is None else move.fresh, 0)


def gram_change(
    move: Move, diffusing: int, R: Float[Array, "learner rows"], is_rate: bool
) -> Array:
    """What the move adds to the overlaps of an orthonormal frame, relative to its own size.

    R has the learner's overlaps with the frame. Terms of second order in `others` are left out,
    and for a rate those in `own` too.
    """
    rows = R.shape[1]
    own = apply_coefficients(move.own, jnp.eye(rows, dtype=R.dtype))
    half = own if move.others is None else own + apply_coefficients(move.others, R)
    change = half + half.T + jnp.eye(rows, dtype=R.dtype) * fresh_variances(move, diffusing, rows)
    change += 0 if is_rate else inner(own, own)
    return change / (jnp.max(abs(own)) + jnp.max(abs(half)) + jnp.finfo(R.dtype).tiny)


def nan_unless_orthonormal(move: Move, diffusing: int, R: Array, is_rate: bool) -> Move:
    """A user's drift is tried before it is used, but may go wrong at other states or times."""
    holds = jnp.max(abs(gram_change(move, diffusing, R, is_rate))) <= _NOT_ORTHONORMAL
    holds &= jnp.min(fresh_variances(move, diffusing, R.shape[1])) >= 0
    return jax.tree.map(lambda x: x * jnp.where(holds, 1, jnp.nan).astype(R.dtype), move)
