"""A simulation under a JAX transformation: all runs in one device loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._checks import times_valid
from .._models.base import AbstractModel
from .._models.state import RandomStart, State, realisable
from .._trees import select
from . import random
from .engine import AbstractEngine
from .limits import rates_valid
from .segments import Records, factored, segment, start_lengths


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def in_one_loop(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    origin: Any,
    clock: Any,
    opening: Any,
    alphas: Array,
) -> tuple[Array, Array, Any, Records]:
    """The marks, whether each run's input was valid, the last carry and the records."""
    valid = times_valid(alphas, clock) & (alphas[-1] * engine.N <= random.most_examples())
    marks = jnp.round(jnp.where(valid, jnp.append(clock, alphas), 0) * engine.N).astype(int)
    valid &= model.valid(clock, alphas[-1]) & rates_valid(model, engine, clock, alphas[-1])
    if isinstance(origin, RandomStart):
        valid &= realisable(State(jnp.zeros_like(origin.Q), origin.Q))
    elif isinstance(origin, State):
        valid &= realisable(origin)
    valid = jnp.broadcast_to(valid, keys[0].shape)
    chi, engine = start_lengths(model, engine.N), engine.for_any_N(model)
    carry = origin
    if isinstance(origin, State | RandomStart):
        factors = factored(engine, model, keys, origin, chi)
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(valid), *x.shape[1:])), factors)
        carry = engine.realise(keys, each)
    carry = jax.vmap(lambda ok, one: select(ok, one, jax.tree.map(lambda x: x * jnp.nan, one)))(
        valid, carry
    )
    carry, records = segment(engine, model, keys, carry, marks, len(alphas), opening)
    return marks, valid, carry, jax.tree.map(lambda x: x.swapaxes(0, 1), records)


@in_one_loop.defjvp
def _refuse_derivative(*_: Any) -> Any:
    # Along one run, a rule with a jump has a derivative whose mean is not the mean's derivative.
    raise TypeError("simulate has no derivatives; differentiate integrate or asymptote instead")
