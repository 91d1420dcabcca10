"""The best values of some of a model's fields."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .base import AbstractResult, Variables, short


class History(NamedTuple):
    """The accepted steps of the descent that found the optimum.

    Under a JAX transformation it has a fixed length and ends in NaN.
    """

    params: dict[str, Float[Array, " steps"]]
    value: Float[Array, " steps"]


class Optimum(AbstractResult):
    """The best `model`, its objective `value`, and `params` and `at_bound` by field.

    `hessian` is the objective's, in the fields of `over` and in that order.
    """

    value: Float[Array, ""]
    at_bound: dict[str, Bool[Array, ""]]
    hessian: Float[Array, "n n"]
    history: History
    # Unit rows along which the objective is flat, and rows of zeros.
    flat: Float[Array, "n n"]
    over: tuple[str, ...] = eqx.field(static=True)

    @property
    def params(self) -> dict[str, Array]:
        parameters = self.model.parameters()
        return {path: parameters[path] for path in self.over}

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
