"""An activation function whose averages have closed forms."""

import abc

from jaxtyping import Array, Float


class AbstractClosedForm(abc.ABC):
    """g, and its averages over x = (h, b) ~ N(0, C), whose first K entries are the students.

    With signs s = −1 for students and +1 for teachers, the residual is e = Σ_a s_a g(x_a).
    """

    @abc.abstractmethod
    def g(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def slope(self, x: Array) -> Array:
        """g′."""

    @abc.abstractmethod
    def I2(self, C: Float[Array, "n n"]) -> Float[Array, "n n"]:
        """⟨g_a g_b⟩."""

    @abc.abstractmethod
    def response(
        self, C: Float[Array, "n n"], s: Float[Array, " n"], K: int
    ) -> Float[Array, "K n"]:
        """⟨∂(g′_i e)/∂x_j⟩. Times C it is ⟨g′_i x_j e⟩, the signed sum of I3."""

    @abc.abstractmethod
    def second_moment(
        self, C: Array, s: Array, K: int, noise: Array, orthogonal: bool, kept: Array | None = None
    ) -> Float[Array, "K K"]:
        """⟨g′_i g′_k (e² + noise)⟩: the signed sum of I4, plus the label's variance times J2.

        `orthogonal` promises that the teachers are orthogonal. With dropout, `kept` is the chance
        that each unit is in e, and the average is that given that students i and k are.
        """


def weight_moments(s: Array, kept: Array) -> tuple[Array, Array]:
    """The mean and the variance of each unit's weight in e, if it is kept with that chance."""
    return s * kept, s**2 * kept * (1 - kept)
