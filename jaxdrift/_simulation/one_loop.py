"""A simulation under a JAX transformation: all runs in one device loop."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._base.checks import all_hold, time_conditions
from .._core.configured import is_valid
from .._core.model import AbstractModel
from .._jax.modes import in_both_modes
from .._results.carries import Carry
from .engine import AbstractEngine
from .limits import examples_condition, rate_conditions
from .origin import Origin, Positions
from .segments import Records, nan_for_runs, segment
from .smoothness import guard_runs, mark_singular_starts


class TracedRuns(NamedTuple):
    marks: Int[Array, " T+1"]  # the numbers of examples at the start and at each record
    is_valid: Bool[Array, " runs"]  # whether a run's input is
    carry: Carry
    records: Records


def in_one_loop(
    engine: AbstractEngine, model: AbstractModel, origin: Origin, runs: Positions, alphas: Array
) -> TracedRuns:
    """These runs, from an origin that holds just them or is the same for all."""
    arrays, settings = eqx.partition(engine, eqx.is_array)
    return _in_one_loop(settings, arrays, model, origin, runs, alphas)


@functools.partial(jax.jit, static_argnums=0)
def _in_one_loop(
    settings: AbstractEngine,
    arrays: AbstractEngine,
    model: AbstractModel,
    origin: Origin,
    runs: Positions,
    alphas: Array,
) -> TracedRuns:
    engine = eqx.combine(settings, arrays)
    # Numbers that a schedule or the step closes over are found only in the values they give.
    everything = arrays, model, model.at(0.0), origin.state, origin.carry
    zero = guard_runs(engine, model, origin.alpha, alphas, everything)
    fixed_model, fixed_origin, fixed_alphas = jax.lax.stop_gradient((model, origin, alphas))
    marks, valid = _marks(engine, fixed_model, fixed_origin, fixed_alphas)
    valid = jnp.broadcast_to(valid, runs.shape)
    opening, keys = fixed_origin.opening_ranks(fixed_model, engine.N), origin.keys(runs)

    engine = dataclasses.replace(engine.for_any_N(model), is_reversible=True)
    factors = mark_singular_starts(model, origin).factor(engine, model, runs)
    factors = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(runs), *x.shape[1:])), factors)
    carry = nan_for_runs(valid, factors.realise(engine, model, keys))
    carry, records = in_both_modes(segment, engine, model, keys, carry, marks, len(alphas), opening)
    records = jax.tree.map(lambda x: x.swapaxes(0, 1) + zero.astype(x.dtype), records)
    return TracedRuns(marks, valid, carry, records)


def _marks(
    engine: AbstractEngine, model: AbstractModel, origin: Origin, alphas: Array
) -> tuple[Array, Array]:
    """The numbers of examples at the start and at each record, and whether the input is valid."""
    first, last = origin.alpha, alphas[-1]
    valid = all_hold([*time_conditions(alphas, first), examples_condition(engine, last)])
    marks = jnp.round(jnp.where(valid, jnp.append(first, alphas), 0) * engine.N).astype(int)
    valid &= is_valid(model, first, last) & all_hold(rate_conditions(model, engine, first, last))
    return marks, valid & origin.is_valid(engine, model)
