"""The names of a quantity's axes, and what becomes of them when the students are renumbered."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._checks import is_traced
from .._models.base import AbstractModel
from .._models.state import State
from .._models.trials import generic_state
from .._models.user_code import overrides

_OVERLAPS = {"R": ("student", "teacher"), "Q": ("student", "other_student")}


def quantity_dims(model: AbstractModel, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    """The names of the axes of one value of a quantity."""
    known = _OVERLAPS | model.observable_dims
    if name not in known and shape == model.shape[:1]:
        return observable_dims(model).get(name, ("student",))
    return known.get(name, tuple(f"{name}_{i}" for i in range(len(shape))))


def observable_dims(model: AbstractModel) -> dict[str, tuple[str, ...]]:
    """Those that the model declares, and those of observables with K entries that it does not.

    Such an observable is the students' if it moves with them, and may be the teachers' if it stays.
    """
    K, M = model.shape
    if K == 1 or not overrides(model, "observables") or is_traced(model):
        return model.observable_dims
    batch = np.ndim(jax.tree.leaves(model.gamma)[0]) if not callable(model.gamma) else 0
    now = jax.tree.map(lambda x: np.asarray(x)[(0,) * batch], model).at(0.0)
    state, order = generic_state(now.start()), jnp.roll(jnp.arange(K), 1)
    before, after = (now.observables(x, 0.0) for x in (state, renumbered(state, order)))
    found = {}
    for name, value in before.items():
        if np.shape(value) == (K,) and np.allclose(after[name], np.asarray(value)[order]):
            found[name] = ("student",)
        elif np.shape(value) == (K,) and np.allclose(after[name], value):
            found[name] = ("teacher" if K == M else f"{name}_0",)
    return found | model.observable_dims


def renumbered(state: State, order: Int[Array, "*batch K"]) -> State:
    """Student i of the new state is student order[i]."""
    return State(
        in_order(state.R, _OVERLAPS["R"], order),
        in_order(state.Q, _OVERLAPS["Q"], order),
        **{name: in_order(x, ("student",), order) for name, x in state.extras.items()},
    )


def in_order(values: Any, dims: tuple[str, ...], order: Int[Array, "*batch K"]) -> Array:
    """`values`, whose last axes are `dims`, with its students in that order."""
    for axis, dim in enumerate(dims):
        if dim in ("student", "other_student"):
            shape = [order.shape[-1] if i == axis else 1 for i in range(len(dims))]
            index = order.reshape(*order.shape[:-1], *shape)
            values = jnp.take_along_axis(values, index, axis=axis - len(dims))
    return values
