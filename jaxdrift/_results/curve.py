"""The learning curve for N → ∞."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float

from .._core.state import Start, State
from .._core.timeline import made_among
from .base import Judged, Variables, short
from .quantities import AbstractOverlaps


class Curve(AbstractOverlaps):
    """`error` (T), `R` (T, K, M), `Q` (T, K, K) and `specialization` (T) at the times `alpha`.

    For LVQ there is `class_errors` (T, 2) too. With tasks there is `task_errors` (T, tasks), and
    R has the teachers of all tasks side by side. A batch of starts adds a leading axis of runs.

    >>> curve = jd.integrate(jd.LVQ(eta=1, delta=0.1), [0, 1, 10])
    >>> curve.error.shape, curve.R.shape, curve.class_errors.shape
    ((3,), (3, 2, 2), (3, 2))
    """

    alpha: Float[Array, " T"]
    # The start and the solver's options. With the model, they reproduce the curve.
    start: Start
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    @property
    def final(self) -> State:
        return self._last()

    @property
    def made(self) -> Array:
        """The switches made up to the last time, in the form that `Switch.ahead` takes."""
        return made_among(self.model.switches, lambda alpha: alpha <= self.alpha[..., -1:])

    def numbers_to_confirm(self) -> Judged:
        return super().numbers_to_confirm() | {"R": self.R, "Q": self.Q}

    def variables(self) -> Variables:
        runs = ("run",) * (self.code.ndim - len(self.batch))
        return self.overlap_variables(*runs, "alpha") | {"status": (runs, self.code)}

    def summary(self) -> str:
        return (
            f"{len(self.alpha)} times up to α = {short(self.alpha[-1])}, "
            f"last error {self._error_text((..., -1))}"
        )
