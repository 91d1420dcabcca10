"""How vectors move. The flow, the fluctuations and both engines interpret these statements."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float


class Move(NamedTuple):
    """The rows X gain own · X + others · Y + √fresh U.

    For the students, Y has the rows a_k ξ of their step. For the frame, Y are the students, and U
    are random orthonormal vectors perpendicular to it, one for each row that diffuses. A
    coefficient is a number, a number for each row, or a matrix.
    """

    own: Any
    others: Any = None
    fresh: Any = None

    def change(self, X: Float[Array, "rows n"], Y: Any) -> Float[Array, "rows n"]:
        """All but the noise. X and Y may be vectors, or their overlaps with any other vectors."""
        own = applied(self.own, X)
        return own if self.others is None else own + applied(self.others, Y)


def applied(coefficients: Any, X: Float[Array, "rows n"]) -> Any:
    if getattr(coefficients, "ndim", 0) < 2:
        return (coefficients[:, None] if getattr(coefficients, "ndim", 0) else coefficients) * X
    # Spelt out, since a sum over a short axis does not vectorise along a long one.
    terms = (coefficients[:, j, None] * X[j] for j in range(len(X)))
    return sum(terms, next(terms))


def random_turn(one_minus_cos: Any) -> Move:
    """Each vector turns by the same angle towards a fresh direction.

    It is given 1 − cos and not the cosine, which would round to 1 at large N.
    """
    return Move(-one_minus_cos, fresh=one_minus_cos * (2 - one_minus_cos))
