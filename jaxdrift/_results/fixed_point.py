"""A state at which the flow rests."""

from typing import ClassVar, NamedTuple, Self

import equinox as eqx
from jaxtyping import Array, Bool, Complex, Float

from .._core.fields import with_fields
from .._core.state import Start, State
from .base import Judged, Variables, short
from .quantities import AbstractOverlaps


class Modes(NamedTuple):
    """Eigenvectors as changes of the state, one for each eigenvalue along the first axis."""

    R: Complex[Array, "n K M"]
    Q: Complex[Array, "n K K"]
    extras: dict[str, Complex[Array, "n ..."]]


class FixedPoint(AbstractOverlaps):
    """`error`, `R` (K, M), `Q` (K, K), `state` and `specialization` at a fixed point.

    `eigenvalues` are those of the flow's Jacobian in R and one triangle of Q, by falling real
    part. `escape_rate` is the largest real part: among the specialising modes at an unspecialised
    point, and among all modes elsewhere. `stable` counts zero eigenvalues as stable.
    `eigenvectors.R[i]` and `.Q[i]` are the changes of R and Q in mode i.

    >>> end = jd.asymptote(jd.SCM(eta=0.5, delta=0.005))
    >>> bool(end.stable), end.eigenvalues.shape, end.eigenvectors.R.shape
    (True, (7,), (7, 2, 2))
    """

    eigenvalues: Complex[Array, " n"]
    escape_rate: Float[Array, ""]
    stable: Bool[Array, ""]
    # With the model, the start and the verb reproduce the result.
    start: Start
    verb: str = eqx.field(static=True)
    # None in a file of release 0.3.0 or earlier.
    eigenvectors: Modes | None = eqx.field(default=None, kw_only=True)

    answers: ClassVar = (
        *AbstractOverlaps.answers,
        *("eigenvalues", "eigenvectors", "escape_rate", "stable"),
    )

    @property
    def batch(self) -> tuple[int, ...]:
        return self.start.alpha.shape

    @property
    def state(self) -> State:
        return self._states()

    def as_cell(self) -> Self:
        return with_fields(self, eigenvectors=None)

    def numbers_to_confirm(self) -> Judged:
        # R and Q may be any point of a continuum, where the escape rate is a rounding error.
        return super().numbers_to_confirm() | (
            {"escape_rate": self.escape_rate} if self.verb == "plateau" else {}
        )

    def variables(self) -> Variables:
        runs = ("run",) * (self.code.ndim - len(self.batch))
        return self.overlap_variables(*runs) | {
            "eigenvalues": ((*runs, "mode"), self.eigenvalues),
            "escape_rate": (runs, self.escape_rate),
            "stable": (runs, self.stable),
            "status": (runs, self.code),
        }

    def summary(self) -> str:
        text = f"error {self._error_text(...)}, specialization {short(self.specialization)}"
        return text if self.code.ndim else f"{text}, {'stable' if self.stable else 'unstable'}"
