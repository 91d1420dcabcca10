"""The shapes and defaults of a state's *extras*, its numbers beyond R and Q, such as a readout.

With *heads*, each task has a separate copy of the learner's extras.
"""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from .details import details_of
from .fields import with_fields
from .optimizer import optimizer_of
from .state import State

Shape = tuple[int, ...]


def default_extras(model: Any) -> tuple[dict[str, Any], Collection[str]]:
    """The extras of the default start, and the names of any others that a state may hold."""
    return details_of(model)._extras() or (model.start().extras, ())


def own_shape(model: Any, name: str) -> Shape:
    """An extra's shape without heads. It is (K,) if the default start lacks that extra."""
    if name in optimizer_of(model).numbers:
        return ()
    declared = model.start().extras
    return declared[name].shape if name in declared else model.shape[:1]


def head_shape(model: Any, name: str) -> Shape:
    """The leading shape of an extra: (tasks,) if each head has a copy of it, and else ()."""
    tasks = model.tasks
    if tasks is None or not tasks.heads or name in optimizer_of(model).numbers:
        return ()
    return (tasks.count,)


def completed(model: Any, state: State, name: str = "state") -> State:
    """The state with defaults for the extras that it lacks, and a copy of each for every head.

    An optimiser's numbers stay as they are, since their defaults depend on the world.
    """
    numbers = {k: x for k, x in state.extras.items() if k in optimizer_of(model).numbers}
    of_learner = {k: x for k, x in state.extras.items() if k not in numbers}
    extras = (
        State(state.R, state.Q, **of_learner).with_defaults(*default_extras(model)).extras | numbers
    )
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
