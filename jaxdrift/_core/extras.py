"""The shapes and defaults of a state's *extras*, its numbers beyond R and Q, such as a readout.

With *heads*, each task has a separate copy of the learner's extras.
"""

import jax.numpy as jnp

from .fields import with_fields
from .optimizer import of_learner, optimizer_of, signal_shape
from .state import State
from .step import Learner

Shape = tuple[int, ...]


def own_shape(model: Learner, name: str) -> Shape:
    """An extra's shape without heads. It is (K,) if the default start lacks that extra."""
    if name in optimizer_of(model).numbers:
        return signal_shape(model)
    declared = model.start().extras
    return declared[name].shape if name in declared else model.shape[:1]


def head_shape(model: Learner, name: str) -> Shape:
    """The leading shape of an extra: (tasks,) if each head has a copy of it, and else ()."""
    tasks = model.tasks
    if tasks is None or not tasks.heads or name in optimizer_of(model).numbers:
        return ()
    return (tasks.count,)


def complete_extras(model: Learner, state: State, name: str = "state") -> State:
    """The state with defaults for the extras that it lacks, and a copy of each for every head.

    An optimiser's numbers stay as they are, since their defaults depend on the world.
    """
    defaults, optional = model.start().extras, model.traits().optional_extras
    learnt = State(state.R, state.Q, **of_learner(model, state.extras))
    extras = state.extras | learnt.with_defaults(defaults, optional).extras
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
