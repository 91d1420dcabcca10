"""The names of a quantity's axes, and what becomes of them when the students are renumbered."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._base.checks import is_traced
from .._core.authorship import is_trusted, overrides
from .._core.fields import with_fields, without_parts
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.state import State
from .._user_code.symmetry import extra_dims
from .._user_code.trials import generic_model, generic_state

Dims = dict[str, tuple[str, ...]]

_OVERLAPS = {"R": ("student", "teacher"), "Q": ("student", "other_student")}
_OF_SQUARES = "student", "band"  # the axes of an optimiser's numbers, unless they are single


def quantity_dims(model: AbstractModel, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    """The names of the axes of one value of a quantity."""
    if name in _OVERLAPS:
        return _OVERLAPS[name]
    known, tasks = extra_dims(model) | model.observable_dims, model.tasks
    if tasks is not None and name == "task_errors":
        return ("task",)
    if is_trusted(optimizer := optimizer_of(model)) and name in optimizer.numbers:
        return _OF_SQUARES[: len(shape)]
    if name in known:  # an extra has a task axis if each task has its own head
        return ("task",) * (len(shape) - len(known[name])) + known[name]
    if tasks is not None and shape == (tasks.count, model.shape[0]):
        return "task", "student"
    if shape == model.shape[:1]:
        return observable_dims(model).get(name, ("student",))
    return tuple(f"{name}_{i}" for i in range(len(shape)))


def dims_of_extras(model: AbstractModel, state: State) -> Dims:
    """The names of the axes of each of the state's extras, without those of a batch."""
    declared = dict.fromkeys(("readout", "thresholds"), ("student",))
    declared |= extra_dims(model) | model.observable_dims
    shapes = {name: x.shape[state.R.ndim - 2 :] for name, x in state.extras.items()}
    known = {name: declared.get(name, _OF_SQUARES[: len(shape)]) for name, shape in shapes.items()}
    return {name: ("task",) * (len(shapes[name]) - len(x)) + x for name, x in known.items()}


def observable_dims(model: AbstractModel) -> Dims:
    """The observables' axes: as the model declares them, or inferred for those with K entries.

    An axis is the students' if renumbering them permutes it, and may be the teachers' if it stays.
    """
    K, M = model.shape
    if K == 1 or not overrides(model, "observables") or is_traced(model):
        return model.observable_dims
    now = generic_model(without_parts(model))
    state, numbering = generic_state(now.start()), jnp.roll(jnp.arange(K), 1)
    states = state, renumber_state(state, numbering, dims_of_extras(now, state))
    before, after = (now.observables(x, 0.0) for x in states)
    found = {}
    for name, value in before.items():
        if np.shape(value) == (K,) and np.allclose(after[name], np.asarray(value)[numbering]):
            found[name] = ("student",)
        elif np.shape(value) == (K,) and np.allclose(after[name], value):
            found[name] = ("teacher" if K == M else f"{name}_0",)
    return found | model.observable_dims


def renumber_state(state: State, numbering: Int[Array, "*batch K"], dims: Dims) -> State:
    """Student i of the new state is student numbering[i]. `dims` are those of the extras."""
    R, Q = (
        in_order(state.R, _OVERLAPS["R"], numbering),
        in_order(state.Q, _OVERLAPS["Q"], numbering),
    )
    if hidden := state._hidden:
        whole = (
            hidden.gram if hidden.gram is None else in_order(hidden.gram, _OVERLAPS["Q"], numbering)
        )
        frame = in_order(hidden.frame, _OVERLAPS["R"], numbering)
        if bands := hidden.bands:
            reordered = {
                name: in_order(getattr(bands, name), (*x, "band"), numbering)
                for name, x in _OVERLAPS.items()
            }
            bands = bands._replace(**reordered)
        hidden = with_fields(hidden, frame=frame, gram=whole, bands=bands)
    extras = {name: in_order(x, dims[name], numbering) for name, x in state.extras.items()}
    return with_fields(state, R=R, Q=Q, extras=extras, _hidden=hidden)


def in_order(values: Array, dims: tuple[str, ...], numbering: Int[Array, "*batch K"]) -> Array:
    """`values`, whose last axes are `dims`, with its students in that order.

    Along an axis that also has an optimiser's rows, each block of K is put in that order.
    """
    for axis, dim in enumerate(dims, -len(dims)):
        if dim in ("student", "other_student"):
            blocks = range(0, values.shape[axis], numbering.shape[-1])
            rows = jnp.concatenate([first + numbering for first in blocks], axis=-1)
            shape = [rows.shape[-1] if i == axis else 1 for i in range(-len(dims), 0)]
            values = jnp.take_along_axis(values, rows.reshape(*rows.shape[:-1], *shape), axis=axis)
    return values
