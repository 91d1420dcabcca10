"""The best values of some of a model's fields."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks import is_traced
from .._models import fields
from .base import AbstractResult, Variables, short


class History(NamedTuple):
    """The accepted steps of the descent that found the optimum.

    Under a JAX transformation it has a fixed length and ends in NaN.
    """

    params: dict[str, Float[Array, " steps"]]
    value: Float[Array, " steps"]


class Search(eqx.Module):
    """What an optimum was asked for. With the model and `over` it repeats the search."""

    guess: Float[Array, " n"]
    low: Float[Array, " n"]
    high: Float[Array, " n"]
    start: Any
    objective: str = eqx.field(static=True)
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True)


class AbstractSearchResult(AbstractResult):
    """A result whose `model` has the best values of the fields `over`."""

    over: eqx.AbstractVar[tuple[str, ...]]

    @property
    def params(self) -> dict[str, Array]:
        return {path: fields.read(self.model, path) for path in self.over}


class Optimum(AbstractSearchResult):
    """The best `model`, its objective `value`, and `params` and `at_bound` by field.

    `hessian` is the objective's, in the fields of `over` and in that order.
    """

    value: Float[Array, ""]
    at_bound: dict[str, Bool[Array, ""]]
    hessian: Any
    history: History
    # Unit rows along which the objective is flat, and rows of zeros.
    flat: Any
    search: Search
    over: tuple[str, ...] = eqx.field(static=True)

    def trimmed(self) -> Self:
        """Without the NaN at the end of its history, unless a transformation is at work."""
        if is_traced(self):
            return self
        steps = np.isfinite(self.history.value).sum()
        history = jax.tree.map(lambda x: jax.device_put(np.asarray(x)[:steps]), self.history)
        return eqx.tree_at(lambda result: result.history, self, history)

    def flat_directions(self) -> np.ndarray:
        """Unit vectors, of shape (n, len(over)), along which the optimum is not unique."""
        if self.flat.ndim > 2:
            raise ValueError(
                "the number of flat directions can differ within a batch; take one member first, "
                "as in jax.tree.map(lambda x: x[0], result)"
            )
        flat = np.asarray(self.flat)
        return flat[np.linalg.norm(flat, axis=1) > 0]

    def variables(self) -> Variables:
        return {
            "value": ((), self.value),
            **{f"best_{path}": ((), value) for path, value in self.params.items()},
            "at_bound": (("field",), jnp.stack([self.at_bound[p] for p in self.over], axis=-1)),
            "hessian": (("field", "other_field"), self.hessian),
            "flat_directions": ((), (abs(self.flat).sum(axis=-1) > 0).sum(axis=-1)),
            "status": ((), self.code),
        }

    def coordinates(self) -> Variables:
        return {name: ((name,), np.array(self.over)) for name in ("field", "other_field")}

    def summary(self) -> str:
        places = ", ".join(
            f"{path} = {short(value)}{' (at a bound)' if self.at_bound[path] else ''}"
            for path, value in self.params.items()
        )
        flat = "; others are as good (see flat_directions)" if len(self.flat_directions()) else ""
        return f"{short(self.value)} at {places}{flat}"
