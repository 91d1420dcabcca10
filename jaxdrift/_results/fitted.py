"""The result of `fit`: the values of a model's fields that best explain observed errors."""

from typing import ClassVar

import equinox as eqx
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from .._base.checks import Range
from .._core.fields import range_at
from .base import Judged, Variables, short
from .optimum import AbstractSearchResult, Search


class Fit(AbstractSearchResult):
    """The best `model`, and its `params` with their `stderr` by field.

    A field that the data cannot determine is in `undetermined`, and its `stderr` is infinite.
    `error` (T) is the model's curve and `observed` (runs, T) the data, NaN where masked. `misfit`
    is the largest distance between the two, in standard errors of the mean. In a fit of losses,
    `loss` (T) is the curve that was fitted.

    >>> runs = jd.simulate(jd.LVQ(eta=1, delta=0.1), np.linspace(0.5, 8, 16), N=1000, runs=256)
    >>> found = jd.fit(jd.LVQ(eta=1), runs.alpha, runs.error, over="delta")
    >>> round(float(found.params["delta"]), 2), found.error.shape
    (0.1, (16,))
    """

    alpha: Float[Array, " T"]
    error: Float[Array, " T"]
    observed: Float[Array, "runs T"]
    stderr: dict[str, Float[Array, ""]]
    covariance: Float[Array, "n n"]
    misfit: Float[Array, ""]
    # The standard errors' degrees of freedom: the number of runs that they come from, less one.
    freedom: Array
    search: Search
    over: tuple[str, ...] = eqx.field(static=True)
    loss: Float[Array, " T"] | None = None

    answers: ClassVar = "error", "loss", "stderr", "covariance", "misfit"

    @property
    def quantity(self) -> str:
        """What was fitted: "error" or "loss"."""
        return "error" if self.loss is None else "loss"

    def numbers_to_confirm(self) -> Judged:
        return {"error": self.error, self.quantity: getattr(self, self.quantity)}

    @property
    def undetermined(self) -> tuple[str, ...]:
        return tuple(path for path in self.over if np.isinf(np.asarray(self.stderr[path])))

    def interval(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        """Confidence intervals by field, from Student's t, which allows for few runs. They are cut
        at the ends of the field's range.
        """
        level = Range(0, 1, open_low=True, open_high=True).scalar("level", level)
        t = scipy.special.stdtrit(max(int(self.freedom), 1), (1 + level) / 2)

        def interval_of(path: str) -> tuple[float, float]:
            ends = float(self.params[path]) + t * float(self.stderr[path]) * np.array([-1, 1])
            allowed = range_at(self.model, path)
            low, high = np.clip(ends, allowed.low, allowed.high)
            return float(low), float(high)

        return {path: interval_of(path) for path in self.over}

    def variables(self) -> Variables:
        return {
            **{f"best_{path}": ((), x) for path, x in self.params.items()},
            **{f"stderr_{path}": ((), x) for path, x in self.stderr.items()},
            **{name: (("alpha",), x) for name, x in self.numbers_to_confirm().items()},
            "observed_mean": (("alpha",), np.nanmean(self.observed, axis=-2)),
            "misfit": ((), self.misfit),
            "status": ((), self.code),
        }

    def summary(self) -> str:
        def text(path: str, value: Array) -> str:
            if path in self.undetermined:
                return f"{path} undetermined"
            return f"{path} = {short(value)} ± {self.stderr[path]:.2g}"

        return ", ".join(text(*item) for item in self.params.items())
