"""What `fit` takes from a `Replay`: the mean losses of blocks of rows, its start and its delay."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from .._core.fields import with_fields
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import State
from .._core.world import layout_of
from .._jax.program import HostProgram
from .._jobs.same_learning import LEARNING_FIELDS, learns_as_replayed
from .._jobs.stream_start import starts_at_zero
from .._results.base import short
from .._results.curve import Curve
from .._results.replayed import Replay
from .._results.runs import Runs

_LEAST_COLUMNS = 10  # with fewer, a curve for N → ∞ says little, even when corrected for N
_MOST_BLOCKS, _FEWEST_BLOCKS = 200, 20
# In its first blocks a curve may fall so fast that a block's mean is not its middle's value.
_SKIPPED_BLOCKS = 3
# Rows within one delay of one another share the teachers' latest steps. A block spans this many
# delays, so that neighbouring blocks hardly do.
_DELAYS_IN_A_BLOCK = 2


class Blocks(NamedTuple):
    alphas: np.ndarray  # at the blocks' middles, by the examples that had been learnt
    losses: np.ndarray
    start: State | None
    lag: float  # the delay, in units of α


def observe_blocks(model: AbstractModel, result: Replay, over: Collection[str]) -> Blocks:
    """Raises if the theory does not describe this replay."""
    if cause := _why_unfit(model, result, over):
        raise ValueError(f"fit cannot measure this stream, since {cause}")
    N, delay, count = result.N, result.delay, result.count
    length = max(count // _MOST_BLOCKS, N, _DELAYS_IN_A_BLOCK * delay)
    first = int(result.bookmark.visited) - count
    skipped = max(delay + _SKIPPED_BLOCKS * length - first, 0)
    if (blocks := (count - skipped) // length) < _FEWEST_BLOCKS:
        raise ValueError(
            f"fit needs {skipped + _FEWEST_BLOCKS * length:,} or more rows of a stream with {N} "
            f"columns and a delay of {delay}, and this replay has {count:,}"
        )
    rows = np.arange(count - blocks * length, count).reshape(blocks, length)
    alphas = (first + rows.mean(axis=1) - delay) / N
    return Blocks(alphas, np.asarray(result.losses)[rows].mean(axis=1), _start(model, N), delay / N)


def _why_unfit(model: AbstractModel, result: Replay, over: Collection[str]) -> str | None:
    tune = "Tune with replay, which assumes nothing"
    if result.batch or not result.ok:
        return "it is a batch of replays" if result.batch else f"its replay is {result.status}"
    if result.each_row is None:
        return "its replay has kept no losses; leave out keep_rows=False"
    if result.N < _LEAST_COLUMNS:
        return f"it has {result.N} columns, and the theory needs {_LEAST_COLUMNS} or more. {tune}"
    baselines = result.baseline, result.running_baseline
    for name, error in zip(result.baseline_names, baselines, strict=True):
        if error is not None and float(error) <= float(result.error):
            return (
                f"its baseline wins: {name} gives {short(error)}, and the learner "
                f"{short(result.error)}. So its rows are not independent given the teachers, or "
                f"the learner does not learn them. {tune}"
            )
    if result.encoding.has_indicators:
        return f"it has categories or booleans, and the theory's inputs are Gaussian. {tune}"
    if gaps := sum(result.encoding.gaps):
        return (
            f"it has gaps, {gaps:,} in all, and the loss that they add would pass for drift. Leave "
            "out the rows or the columns that have them"
        )
    if result.why_no_theory:
        return f"{result.why_no_theory}; replay it once, in order, from the default start"
    if not learns_as_replayed(model, result, over):
        return f"it was learnt by {result.model_text()}, and not as {model} learns"
    changing = {path.partition(".")[0] for path in model.schedules()} - LEARNING_FIELDS
    if result.delay and (model.drift != "random" or model.switches or changing):
        return "with a delay it knows only a constant world with random drift; replay without one"
    return None


def _start(model: AbstractModel, N: int) -> State | None:
    """The state of a replay's default students, unless that is the model's own start."""
    K = model.shape[0]
    if not starts_at_zero(model.at(0.0), jnp.zeros((K, N))):
        return None
    return State(np.zeros((K, layout_of(model).teachers)), np.zeros((K, K)))


def after_lag[Result: Curve | Runs](result: Result, lag: ArrayLike | None) -> Result:
    """The result as it would be if its students rested, while the teachers drift for that long.

    A learner whose targets come late takes the same steps as any other, but meets later teachers.
    """
    if lag is None:
        return result
    return with_fields(result, **_measure_later(result.model, result._states(), result.alpha, lag))


@HostProgram
def _measure_later(
    model: AbstractModel, states: State, alphas: jax.Array, lag: ArrayLike
) -> dict[str, object]:
    kept = jnp.exp(-model.delta * lag)  # each teacher's overlap with its past

    def at_one_time(state: State, alpha: jax.Array) -> dict[str, object]:
        if hidden := state._hidden:
            bands = hidden.bands and hidden.bands._replace(R=kept * hidden.bands.R)
            hidden = with_fields(hidden, frame=kept * hidden.frame, bands=bands)
        return measure(model, with_fields(state, R=kept * state.R, _hidden=hidden), alpha)

    def along_one_run(states: State) -> dict[str, object]:
        return jax.vmap(at_one_time)(states, alphas)

    are_runs = states.Q.ndim > 3
    return jax.lax.map(along_one_run, states) if are_runs else along_one_run(states)
