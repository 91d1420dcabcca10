"""The predicted spread between runs."""

from typing import ClassVar

import equinox as eqx
from jaxtyping import Array, Bool, Float

from .._core.state import Start
from .base import Variables, short
from .quantities import AbstractQuantities


class Fluctuations(AbstractQuantities):
    """The standard deviations of `error` (T), `R` (T, K, M) and `Q` between runs at that `N`.

    `reliable` (T) is false from the time at which the approximation fails.

    >>> spread = jd.fluctuations(jd.LVQ(eta=1, delta=0.1), [1, 8], N=100)
    >>> [round(float(x), 3) for x in spread.error]
    [0.018, 0.009]
    """

    alpha: Float[Array, " T"]
    reliable: Bool[Array, " T"]
    start: Start
    N: int = eqx.field(static=True)

    answers: ClassVar = *AbstractQuantities.answers, "reliable"
    noted: ClassVar = ("N",)

    def variables(self) -> Variables:
        flags = {"reliable": (("alpha",), self.reliable), "status": ((), self.code)}
        return self.quantity_variables("alpha") | flags

    def summary(self) -> str:
        doubt = "" if self.reliable.all() else " (not reliable)"
        return (
            f"N = {self.N}, up to α = {short(self.alpha[-1])}, last deviation of the error "
            f"{short(self.error[-1])}{doubt}"
        )
