"""Results that have numbers for the error and the overlaps."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
from jaxtyping import Array

from .._base.checks import array_module, on_host
from .._base.host import on_device
from .._core.authorship import has_user_code
from .._core.fields import with_fields
from .._core.live import LIVE, measure_live_units
from .._core.state import Hidden, Numbers, State, heaviest, specialization, with_hidden
from .axes import quantity_dims
from .base import AbstractResult, Judged, Variables, short
from .losses import loss_from_error, loss_from_states


def averages_among(values: dict[str, Array]) -> dict[str, Array]:
    """The quantities that may come from a quadrature, and that a finer one must confirm."""
    return {name: x for name, x in values.items() if name in ("error", "loss", "class_errors")}


class AbstractQuantities(AbstractResult):
    """A result with numbers for the error and the state. Extras and observables are attributes."""

    error: Array
    R: Array
    Q: Array
    observables: dict[str, Array]
    extras: dict[str, Array]

    answers: ClassVar = "error", "R", "Q", "observables", "extras"

    def quantity_variables(self, *dims: str, **more: Numbers) -> Variables:
        values = {"error": self.error, "R": self.R, "Q": self.Q, **more}
        values |= self.observables | self.extras
        lead = self.error.ndim
        return {
            name: ((*dims, *quantity_dims(self.model, name, x.shape[lead:])), x)
            for name, x in values.items()
        }

    def __getattr__(self, name: str) -> Any:
        for field in "observables", "extras":
            if name in (values := object.__getattribute__(self, field)):
                return values[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


class AbstractOverlaps(AbstractQuantities):
    """A result that holds states. Its `loss` is the mean of what the learner observes.

    A committee machine's `live_units` are those whose |u| √Q is above a tenth of the largest, and
    `live_specialization` is the `specialization` of those alone.
    """

    hidden_overlaps: Hidden | None = eqx.field(default=None, kw_only=True)
    # The estimated uncertainty of `error`, if the theory averaged over quasi-random points.
    quadrature_error: Array | None = eqx.field(default=None, kw_only=True)

    @property
    def specialization(self) -> Array:
        """The mean over students of the largest R_im less the second largest.

        With several tasks it is measured on the task with the largest weight.
        """
        return specialization(self._heaviest())

    def __getattr__(self, name: str) -> Any:
        if name not in ("loss", *LIVE) or name in self.observables | self.extras:
            return super().__getattr__(name)
        if name in LIVE:
            live = self._live_units()
            return on_device(live[name]) if live else super().__getattr__(name)
        found = loss_from_error(self, self.error)
        return loss_from_states(self, self._states()) if found is None else found

    def _live_units(self) -> dict[str, Numbers]:
        """`live_units` and `live_specialization`, if the students are the units of one network."""
        if not self.model.exchangeable:
            return {}
        R, hidden = on_host((self.R, self.hidden_overlaps))
        return measure_live_units(heaviest(R, hidden, array_module(R)), self.Q, self.extras)

    def _free_loss(self) -> dict[str, Array]:
        """The loss by name, if it is not held already and costs no more than an addition."""
        found = (
            None if "loss" in self.observables | self.extras else loss_from_error(self, self.error)
        )
        return {} if found is None else {"loss": found}

    def storable(self) -> Self:
        loss = self._free_loss() if has_user_code(self.model) else {}
        return with_fields(self, observables=self.observables | loss)

    def numbers_to_confirm(self) -> Judged:
        return averages_among({"error": self.error} | self.observables)

    def _heaviest(self) -> Array:
        return heaviest(self.R, self.hidden_overlaps)

    def overlap_variables(self, *dims: str) -> Variables:
        variables = self.quantity_variables(
            *dims, specialization=self.specialization, **self._free_loss() | self._live_units()
        )
        doubt = self.quadrature_error
        return variables if doubt is None else variables | {"quadrature_error": (dims, doubt)}

    def _error_text(self, index: Any) -> str:
        doubt = self.quadrature_error
        return short(self.error[index]) + ("" if doubt is None else f" ± {doubt[index].max():.1g}")

    def _states(self) -> State:
        return with_hidden(State(self.R, self.Q, **self.extras), self.hidden_overlaps)

    def _last(self) -> State:
        """The state at the last time."""
        before = (slice(None),) * (self.error.ndim - 1)
        parts = self.R, self.Q, self.extras, self.hidden_overlaps
        R, Q, extras, hidden = jax.tree.map(lambda x: x[*before, -1], parts)
        return with_hidden(State(R, Q, **extras), hidden)
