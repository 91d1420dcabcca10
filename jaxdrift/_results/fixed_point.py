"""A state at which the flow rests."""

from jaxtyping import Array, Bool, Complex, Float

from .._models.state import State
from .base import AbstractOverlaps, Variables, short


class FixedPoint(AbstractOverlaps):
    """`error`, `R` (K, M), `Q` (K, K), `state` and `specialization` at a fixed point.

    `eigenvalues` are those of the flow's Jacobian in R and one triangle of Q, by falling real
    part. `escape_rate` is the largest real part: among the specialising modes at an unspecialised
    point, and among all modes elsewhere. `stable` counts zero eigenvalues as stable.
    """

    eigenvalues: Complex[Array, " n"]
    escape_rate: Float[Array, ""]
    stable: Bool[Array, ""]

    @property
    def state(self) -> State:
        return State(self.R, self.Q)

    def variables(self) -> Variables:
        runs = ("run",) * (self.code.ndim - self.model.eta.ndim)
        return self.overlap_variables(*runs) | {
            "eigenvalues": ((*runs, "mode"), self.eigenvalues),
            "escape_rate": (runs, self.escape_rate),
            "stable": (runs, self.stable),
            "status": (runs, self.code),
        }

    def summary(self) -> str:
        text = f"error {short(self.error)}, specialization {short(self.specialization)}"
        return text if self.code.ndim else f"{text}, {'stable' if self.stable else 'unstable'}"
