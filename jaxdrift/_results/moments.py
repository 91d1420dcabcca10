"""Statistics over runs that were not kept."""

from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int

from .._base.input_table import TableNote
from .axes import quantity_dims
from .base import AbstractResult, Variables, short


class Statistic(eqx.Module):
    """`error` (T), `R` (T, K, M), `Q`, `specialization` and the model's other quantities."""

    values: dict[str, Array]

    def __getattr__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self, "values")[name]
        except KeyError:
            raise AttributeError(f"there is no quantity {name!r}") from None


class Moments(AbstractResult):
    """The `mean`, the deviation between runs `std` and the mean's standard error `sem`.

    Each has the fields of a `Curve`, as in `.mean.error`. All are NaN from the time at which the
    first run diverged, and `diverged` (T) counts such runs. R and Q are not aligned.
    """

    alpha: Float[Array, " T"]
    examples: Int[Array, " T"]
    mean: Statistic
    std: Statistic
    diverged: Int[Array, " T"]
    seed: Int[Array, ""]
    first_run: Int[Array, ""]
    start: Any
    dtype: str = eqx.field(static=True)
    runs: int = eqx.field(static=True)
    N: int = eqx.field(static=True)
    engine: str = eqx.field(static=True)
    # The shape and the digest of the table of inputs that the runs learnt from, if any.
    input_table: TableNote | None = eqx.field(default=None, static=True, metadata={"format": 2})

    answers: ClassVar = "mean", "std"
    noted: ClassVar = "N", "engine", "runs", "seed"

    @property
    def sem(self) -> Statistic:
        return jax.tree.map(lambda x: x / self.runs**0.5, self.std)

    def variables(self) -> Variables:
        return {
            f"{name}_{kind}": (
                ("alpha", *quantity_dims(self.model, name, value.shape[self.alpha.ndim :])),
                value,
            )
            for kind, statistic in (("mean", self.mean), ("std", self.std))
            for name, value in statistic.values.items()
        } | {"diverged": (("alpha",), self.diverged), "status": ((), self.code)}

    def summary(self) -> str:
        return (
            f"{self.runs} runs {'on data ' * bool(self.input_table)}at N = {self.N}, "
            f"up to α = {short(self.alpha[-1])}, "
            f"last error {short(self.mean.error[-1])} ± {self.sem.error[-1]:.2g}"
        )
