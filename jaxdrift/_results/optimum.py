"""The best values of some of a model's fields."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._base.checks import is_traced
from .._core import fields
from .._core.fields import write
from .base import AbstractResult, Variables, index_dims, short
from .status import Status, nan_unless

_SHOWN = 8  # the most numbers of one field that a summary prints


class History(NamedTuple):
    """The accepted steps of the descent that found the optimum.

    Every array in `params` has a first axis of steps, also within a module. Under a JAX
    transformation that axis has a fixed length and is padded with NaN.
    """

    params: dict[str, Any]
    value: Float[Array, " steps"]


class Search(eqx.Module):
    """The arguments of a search. With the model and `over`, they reproduce it."""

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
    def params(self) -> dict[str, Any]:
        return {path: fields.part_at(self.model, path) for path in self.over}

    def fail_where(self, where: ArrayLike, status: Status) -> Self:
        best = {k: x for path in self.over for k, x in fields.arrays_at(self.model, path).items()}
        best = {k: x for k, x in best.items() if not k.endswith(".times")}  # a schedule's knots
        model = write(self.model, nan_unless(~jnp.asarray(where), best, self.model))
        return fields.with_fields(super().fail_where(where, status), model=model)


class Optimum(AbstractSearchResult):
    """The best `model`, its objective `value`, and `params` and `at_bound` by field.

    `hessian` is the objective's, in the numbers of `over` and in that order. For many numbers it is
    None, and only `value` has derivatives. It is NaN if the optimum is `derivative_free`.

    >>> best = jd.optimize(jd.LVQ(eta=1, delta=0.1), "eta")
    >>> round(float(best.model.eta), 2), bool(best.at_bound["eta"])
    (1.59, False)
    """

    value: Float[Array, ""]
    at_bound: dict[str, Any]
    hessian: Any
    history: History
    # Unit rows along which the objective is flat, padded with rows of zeros.
    flat: Any
    search: Search
    over: tuple[str, ...] = eqx.field(static=True)

    answers: ClassVar = "value", "hessian"

    @property
    def derivative_free(self) -> Bool[Array, "*batch"]:
        """Whether the objective is not smooth at this optimum, which was found as a point that has
        no lower neighbour. The Hessian and all derivatives are then NaN.
        """
        if self.hessian is None:
            return jnp.zeros_like(self.ok)
        return self.ok & jnp.isnan(self.hessian).all(axis=(-2, -1))

    def trimmed(self) -> Self:
        """A copy without the NaN that pad the history. Under a JAX transformation they stay."""
        if is_traced(self):
            return self
        steps = np.isfinite(np.asarray(self.history.value)).sum()
        history = jax.tree.map(lambda x: jax.device_put(np.asarray(x)[:steps]), self.history)
        return eqx.tree_at(lambda result: result.history, self, history)

    def flat_directions(self) -> np.ndarray:
        """Unit vectors, of shape (n, len(hessian)), along which the optimum is not unique."""
        if self.flat is None:
            raise TypeError("this optimum has no Hessian, and so no flat directions")
        if self.flat.ndim > 2:
            raise ValueError(
                "the number of flat directions can differ within a batch; take one member first, "
                "as in jax.tree.map(lambda x: x[0], result)"
            )
        if self.derivative_free:
            raise ValueError(
                "this optimum was found without derivatives, so its flat directions are not known; "
                "look around it with sweep"
            )
        flat = np.asarray(self.flat)
        return flat[np.linalg.norm(flat, axis=1) > 0]

    def variables(self) -> Variables:
        best = {
            f"best_{path}": (index_dims(path, x.ndim - len(self.batch)), x)
            for path, x in self._arrays().items()
        }
        held = [
            x.reshape(*self.batch, -1) for k in self.over for x in jax.tree.leaves(self.at_bound[k])
        ]
        at_bound = jnp.concatenate(held, axis=-1)
        if self.hessian is None:
            details = {"numbers_at_bound": ((), at_bound.sum(axis=-1))}
        else:
            details = {
                "at_bound": (("field",), at_bound),
                "hessian": (("field", "other_field"), self.hessian),
                "flat_directions": ((), (abs(self.flat).sum(axis=-1) > 0).sum(axis=-1)),
                "derivative_free": ((), self.derivative_free),
            }
        return {"value": ((), self.value), **best, **details, "status": ((), self.code)}

    def coordinates(self) -> Variables:
        if self.hessian is None:
            return {}
        names = [
            ".".join([path, *map(str, index)])
            for path, x in self._arrays().items()
            for index in np.ndindex(x.shape[len(self.batch) :])
        ]
        return {name: ((name,), np.array(names)) for name in ("field", "other_field")}

    def summary(self) -> str:
        def place(path: str) -> str:
            values = np.concatenate(
                [np.ravel(x) for x in fields.arrays_at(self.model, path).values()]
            )
            held = sum(np.sum(x) for x in jax.tree.leaves(self.at_bound[path]))
            if len(values) == 1:
                return f"{path} = {short(values[0])}{' (at a bound)' * bool(held)}"
            text = short(values) if len(values) <= _SHOWN else f"{len(values):,} numbers"
            return f"{path} = {text}{f' ({held} at a bound)' * bool(held)}"

        found = f"{short(self.value)} at {', '.join(map(place, self.over))}"
        if self.hessian is None:
            return f"{found}, after {len(self.history.value) - 1} steps"
        if self.derivative_free:
            return f"{found}; found without derivatives, as the objective is not smooth there"
        if len(self.flat_directions()):
            return f"{found}; others are as good (see flat_directions)"
        return found

    def _arrays(self) -> dict[str, Array]:
        return {k: x for path in self.over for k, x in fields.arrays_at(self.model, path).items()}
