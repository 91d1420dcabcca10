"""Statistics over runs that were not kept."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int

from .._base.input_table import TableNote
from .._core.authorship import has_user_code
from .._core.fields import with_fields
from .axes import quantity_dims
from .base import AbstractResult, Variables, error_name, short
from .losses import loss_from_error
from .runs import RecordedStart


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

    >>> moments = jd.simulate(jd.LVQ(eta=1, delta=0.1), [8], N=20, runs=20_000, keep_runs=False)
    >>> round(float(moments.mean.error[0]), 2), moments.std.R.shape
    (0.22, (1, 2, 2))
    """

    alpha: Float[Array, " T"]
    examples: Int[Array, " T"]
    _mean: Statistic
    _std: Statistic
    diverged: Int[Array, " T"]
    seed: Int[Array, ""]
    first_run: Int[Array, ""]
    start: RecordedStart
    dtype: str = eqx.field(static=True)
    runs: int = eqx.field(static=True)
    N: int = eqx.field(static=True)
    engine: str = eqx.field(static=True)
    # The shape and the digest of the table of inputs that the runs learnt from, if any.
    input_table: TableNote | None = eqx.field(default=None, static=True)

    answers: ClassVar = "_mean", "_std"
    noted: ClassVar = "N", "engine", "runs", "seed"

    @property
    def mean(self) -> Statistic:
        loss = loss_from_error(self, self._mean.error)
        is_new = "loss" not in self._mean.values
        return (
            Statistic({**self._mean.values, "loss": loss})
            if loss is not None and is_new
            else self._mean
        )

    @property
    def std(self) -> Statistic:
        """A loss that is the error plus a constant has the error's deviation."""
        known = self._std.values
        return Statistic({name: known.get(name, known["error"]) for name in self.mean.values})

    def storable(self) -> Self:
        return (
            with_fields(self, _mean=self.mean, _std=self.std) if has_user_code(self.model) else self
        )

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
            f"{self.runs} runs at N = {self.N}, "
            f"up to α = {short(self.alpha[-1])}, "
            f"last {error_name(self.input_table)} {short(self.mean.error[-1])} "
            f"± {self.sem.error[-1]:.2g}"
        )
