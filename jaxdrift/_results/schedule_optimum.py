"""The best schedules for some of a model's fields."""

from typing import ClassVar

from jaxtyping import Array, Float

from .._core import fields
from .base import Variables, short
from .optimum import Optimum


class ScheduleOptimum(Optimum):
    """An `Optimum` whose `model` holds schedules. `params` and `at_bound` are given at the knots.

    The knots lie at `times`. `constants` are the best constant values, with the objective
    `constant_value`. There is no Hessian, and only `value` has derivatives.

    >>> best = jd.optimize_schedule(jd.LVQ(eta=1, delta=0.1), "eta", horizon=50, knots=10)
    >>> float(best.times[-1]), best.params["eta"].shape
    (50.0, (10,))
    """

    times: Float[Array, " knots"]
    constants: dict[str, Float[Array, ""]]
    constant_value: Float[Array, ""]

    answers: ClassVar = "value", "constants", "constant_value"

    @property
    def params(self) -> dict[str, Array]:
        return {path: fields.read(self.model, f"{path}.values") for path in self.over}

    def variables(self) -> Variables:
        return {
            "value": ((), self.value),
            **{f"best_{path}": (("alpha",), x) for path, x in self.params.items()},
            **{f"{path}_at_bound": (("alpha",), x) for path, x in self.at_bound.items()},
            "constant_value": ((), self.constant_value),
            **{f"constant_{path}": ((), x) for path, x in self.constants.items()},
            "status": ((), self.code),
        }

    def coordinates(self) -> Variables:
        return {"alpha": (("alpha",), self.times)}

    def summary(self) -> str:
        constants = ", ".join(f"{path} = {short(x)}" for path, x in self.constants.items())
        return (
            f"{short(self.value)} with {len(self.times)} knots up to α = {short(self.times[-1])}; "
            f"the best constants, {constants}, give {short(self.constant_value)}"
        )
