"""A simulation under a JAX transformation: all runs in one device loop."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._base.checks import times_valid
from .._core.bands import Tracked
from .._core.configured import is_valid
from .._core.model import AbstractModel
from .._core.state import RandomStart
from .._jax.modes import in_both_modes
from . import random
from .diffusion_engine import DiffusionEngine
from .engine import AbstractEngine
from .limits import origin_valid, rates_valid
from .on_data import TableEngine
from .segments import Records, factored, nan_for_runs, segment, start_lengths
from .smoothness import marked, refusals


def in_one_loop(engine: AbstractEngine, *arguments: Any) -> tuple[Array, Array, Any, Records]:
    """The marks (see `_marks`), whether each run's input is valid, the last carry, the records."""
    arrays, settings = eqx.partition(engine, eqx.is_array)
    return _in_one_loop(settings, arrays, *arguments)


@functools.partial(jax.jit, static_argnums=0)
def _in_one_loop(
    settings: AbstractEngine,
    arrays: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    origin: Any,
    clock: Any,
    opening: Any,
    alphas: Array,
) -> tuple[Array, Array, Any, Records]:
    engine = eqx.combine(settings, arrays)
    # Numbers that a schedule or the step closes over are found only in the values they give.
    everything = arrays, model, model.at(0.0), origin
    use = {TableEngine: "table", DiffusionEngine: "leaps"}.get(type(engine), "runs")  # pyright: ignore[reportArgumentType]
    zero = refusals(model, (clock, alphas), everything, use)
    marks, valid = _marks(engine, *jax.lax.stop_gradient((model, origin, clock, alphas)))
    valid = jnp.broadcast_to(valid, keys[0].shape)
    chi, engine = start_lengths(model, engine.N), engine.for_any_N(model)
    carry, engine = origin, dataclasses.replace(engine, is_reversible=True)
    if isinstance(origin, Tracked | RandomStart):
        factors = factored(engine, model, keys, marked(model, origin), chi)
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(valid), *x.shape[1:])), factors)
        carry = engine.realise(model, keys, each)
    carry = nan_for_runs(valid, carry)
    carry, records = in_both_modes(segment, engine, model, keys, carry, marks, len(alphas), opening)
    records = jax.tree.map(lambda x: x.swapaxes(0, 1) + zero.astype(x.dtype), records)
    return marks, valid, carry, records


def _marks(
    engine: AbstractEngine, model: AbstractModel, origin: Any, clock: Any, alphas: Array
) -> tuple[Array, Array]:
    """The numbers of examples at the start and at each record, and whether the input is valid."""
    valid = times_valid(alphas, clock) & (alphas[-1] * engine.N <= engine.most_examples())
    marks = jnp.round(jnp.where(valid, jnp.append(clock, alphas), 0) * engine.N).astype(int)
    valid &= is_valid(model, clock, alphas[-1]) & rates_valid(model, engine, clock, alphas[-1])
    return marks, valid & origin_valid(model, engine.N, origin)
