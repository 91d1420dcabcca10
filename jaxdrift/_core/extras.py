"""The further numbers of a state: their shapes, and their copies for the heads."""

from typing import Any

import jax.numpy as jnp

from .fields import given, with_fields
from .optimizer import optimizer_of
from .state import State

Shape = tuple[int, ...]


def own_shape(model: Any, name: str) -> Shape:
    """That of an extra without heads. One that the default start lacks has a number a student."""
    if name in optimizer_of(model).numbers:
        return ()
    declared = model.start().extras
    return declared[name].shape if name in declared else model.shape[:1]


def head_shape(model: Any, name: str) -> Shape:
    """The axis of tasks that comes before an extra's own, if it has one."""
    tasks = given(model, "tasks")
    if tasks is None or not tasks.heads or name in optimizer_of(model).numbers:
        return ()
    return (tasks.count,)


def completed(model: Any, state: State, name: str = "state") -> State:
    """With the learner's default for each extra that it lacks, and a copy of each for every head.

    An optimiser's numbers stay as they are, since their defaults depend on the world.
    """
    numbers = {k: x for k, x in state.extras.items() if k in optimizer_of(model).numbers}
    own = {k: x for k, x in state.extras.items() if k not in numbers}
    extras = model.complete(State(state.R, state.Q, **own)).extras | numbers
    batch, whole = state.R.shape[:-2], {}
    for key, x in sorted(extras.items()):
        heads, shape = head_shape(model, key), own_shape(model, key)
        if (found := x.shape[len(batch) :]) not in (shape, heads + shape):
            allowed = f"{shape}, or {heads + shape} for all heads" if heads else shape
            raise ValueError(f"the {key} of {name} must have shape {allowed}, got {found}")
        if found != heads + shape:
            x = jnp.broadcast_to(jnp.expand_dims(x, len(batch)), batch + heads + shape)
        whole[key] = x
    return with_fields(state, extras=whole)
