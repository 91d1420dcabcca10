"""Chooses each move of a run: a leap of some length, or exact steps where no leap can be trusted.

Each run chooses its own moves, from the model and from its own past. A record in the middle of a
move takes a shorter one from the same start, which the run then forgets. So a run depends neither
on the recorded times nor on the other runs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.bands import Tracked
from .._core.flow import fastest_rate
from .._core.model import AbstractModel
from .._core.state import RUNAWAY
from .._jax.trees import select
from .._user_code.dependence import suspects
from .._user_code.scanner import first_change
from . import leap
from .leap import Dynamics, Each, Points
from .tails import Tails

# The first leap after a start or a break: in units of the fastest time, and at most in α.
_FIRST, _FIRST_AT_MOST = 0.02, 0.05
_LONGEST = 1.5  # the longest leap, in units of the flow's fastest time
# The two limits of `_most_examples`: on the added kurtosis, and on an event's squared share. With
# these the runs agree with exact ones, and an ordinary learner's leaps are seldom shortened.
_ADDED_KURTOSIS, _EVENT_SIZE = 0.5, 0.004
# Exact steps between two tries cost at most as much as this many leaps.
_STRETCH = 8
_BOLDER = 4  # how much longer than its accuracy suggests a leap may be, if it is only a try
# A run may sample this many steps in each of the model's fastest times, and as many in advance
# while it looks for a rare step. With more it is too slow: a fastest time would take it seconds.
_MOST_SAMPLES = 200_000
# Within a leap a scheduled rate may change by this share, or by so much times the leap's length.
_RATE_CHANGE, _RATE_SLACK = 0.25, 0.01
_HORIZON = 16  # times 1 + α: the span for which a leap takes the timeline's longest step
_ULPS = 4e-16  # a relative change that passes the rounding of a time
ENDLESS = 2**62  # examples


class Loop(NamedTuple):
    """The runs as they leap: the fields of `Leaps`, with each state as a vector."""

    now: Points
    anchor: Points
    probe: Points
    position: Array
    length: Each
    streak: Array
    tails: Tails
    has_arrived: Bool[Array, " runs"]
    # Whether the next leap has been tried whole, and found accurate.
    is_approved: Bool[Array, " runs"]


def tried(dynamics: Dynamics, ends: "Ends", old: Loop, last: Array) -> Loop:
    """The runs after each has tried its next move.

    A leap that passes the example `last` is first tried whole, as it would be without a record
    there. If it is accurate, the next call takes its part up to `last`.
    """
    N, (low, high, next_break) = dynamics.N, ends.of(old.position)
    fastest, slope, probe = leap.fastest_time(dynamics, old.anchor, old.probe, low)
    first_length = ends.first_length(low)
    length = jnp.where(old.length > 0, old.length, first_length)
    length = jnp.minimum(jnp.fmin(length, _LONGEST * fastest), ends.longest(low))
    # However slow the flow is, its noise has added up for no longer than the run has lasted.
    usual_time = first_length / _FIRST
    fastest = jnp.fmin(fastest, low + usual_time)
    trusted = _most_examples(dynamics, old.tails, fastest * N)
    examples = jnp.minimum(length * N, trusted)
    is_exact = examples < dynamics.fewest
    steps = _exact_steps(dynamics, examples, old.position, usual_time * N)

    # A run that takes exact steps still tries a short leap, to learn when it can leap again.
    trial = jnp.minimum(_BOLDER * length * N, dynamics.fewest)
    examples = jnp.where(is_exact, trial, examples)
    examples = jnp.clip(jnp.round(examples), 1, ENDLESS).astype(int)
    end = old.position + jnp.minimum(examples, next_break - old.position)
    end, high = ends.landed(low, high, end)
    is_whole = end == old.position + examples
    is_part = old.is_approved & (end > last) & ~is_exact
    span = (jnp.where(is_part, last, end) - old.position) / N
    new = leap.leap(dynamics, old.anchor, slope, span, lambda u: jnp.minimum(low + u * span, high))
    is_accurate = new.is_accurate & ends.is_steady(low, jnp.minimum(low + span, high))
    following = jnp.where(is_accurate, new.growth, 0.5) * span
    following = jnp.where(is_exact & is_accurate, jnp.maximum(following, length), following)

    end = jnp.where(is_exact, jnp.minimum(old.position + steps, next_break), end)
    stop = jnp.where(is_exact & ~old.has_arrived, jnp.minimum(end, last), old.position)
    x = jnp.where(is_exact, dynamics.stepped(old.anchor, old.position, stop), new.x)
    is_part |= is_exact & (end > last)

    # Exact steps age the samples only as much as the try, or too few would be left to judge by.
    tails = old.tails.with_leap(new.noises.residuals, span / fastest)
    tails = select(jnp.isfinite(tails.fourths).all(axis=0), tails, old.tails)
    # After a break the steps may be of another size, and the next leap starts afresh.
    is_whole &= end < next_break
    following = jnp.where(is_whole, following, 0)
    tails = tails._replace(scale=jnp.where(is_whole, tails.scale, 0))
    overdrawn = (
        old.streak + dynamics.samples - _MOST_SAMPLES * (end - old.position) / (usual_time * N)
    )
    streak = jnp.maximum(overdrawn, 0).astype(int)
    probe = jnp.nan_to_num(leap.mixed(probe, new.noises.first))

    yes = jnp.ones_like(is_part)
    moved = Loop(x, x, probe, end, following, streak, tails, end == last, ~yes)
    found = select(end <= last, moved, old._replace(is_approved=yes))
    shorter = old._replace(length=jnp.minimum(span, length) / 2)
    found = select(is_accurate | is_exact, found, shorter)
    found = select(is_part, old._replace(now=x, has_arrived=yes), found)
    is_lost = ~(jnp.max(abs(found.now), axis=0) <= RUNAWAY)
    now = jnp.where(is_lost, jnp.nan, found.now)
    return found._replace(now=now, has_arrived=found.has_arrived | is_lost)


def _most_examples(dynamics: Dynamics, tails: Tails, in_fastest_time: Each) -> Each:
    """The most examples that a leap's samples can stand for, given those in a fastest time.

    Let the latter hold E effective events. If a sample stands for s examples, then E/s events are
    sampled in that time, and each is magnified by √s. So sampling adds about s/E to the kurtosis of
    the noise. And an event changes a running mean, such as an optimiser's, by about the share √s/E
    of itself, which must be small for the flow to be linear across it.
    """
    events = in_fastest_time / tails.rarity(dynamics.samples, dynamics.overlaps)
    return dynamics.samples * jnp.minimum(_ADDED_KURTOSIS * events, _EVENT_SIZE * events**2)


def _exact_steps(dynamics: Dynamics, in_leap: Each, position: Array, in_usual_time: Each) -> Array:
    """The number of exact steps that a run takes before it tries to leap again."""
    # The other runs wait meanwhile, so a run that can nearly leap takes few steps. So does one that
    # has just begun.
    steps = dynamics.fewest * jnp.clip(dynamics.fewest / (in_leap + 1), 1, _STRETCH).astype(int)
    steps = jnp.minimum(steps, position + dynamics.samples)
    # Where N is too large for exact steps to make headway, the run only gathers samples.
    makes_headway = steps * _MOST_SAMPLES >= dynamics.samples * in_usual_time
    return jnp.where(makes_headway, steps, 1)


def fastest_rates(model: AbstractModel, alphas: Array) -> Array:
    """The flow's fastest rate at each of these times."""
    return jnp.vectorize(lambda alpha: fastest_rate(model.at(alpha)))(alphas)


def has_given_up(streak: Any) -> Any:
    """Whether a run's moves have been so short that it would take too long."""
    return streak > _MOST_SAMPLES


class Ends:
    """Where leaps must end: at the model's breaks, and where a user's function of α may jump."""

    def __init__(self, model: AbstractModel, N: Array, state: Tracked) -> None:
        self._model, self._N, self._state = model, N, state
        self._times = jnp.concatenate(
            [jnp.zeros(1), model.timeline.breaks()[0], jnp.full(1, jnp.inf)]
        )
        self._positions = jnp.round(jnp.minimum(self._times * N, ENDLESS)).astype(int)
        self._suspect = suspects(model, state)[0]

    def of(self, position: Array) -> tuple[Each, Each, Array]:
        """The times within which the model is read after that many examples, and the next break."""
        index = jnp.searchsorted(self._positions, position, side="right")
        # A schedule has its next value at a break already.
        high = self._times[index] * (1 - _ULPS)
        return (
            jnp.clip(position / self._N, self._times[index - 1], high),
            high,
            self._positions[index],
        )

    def first_length(self, alphas: Each) -> Each:
        return jnp.minimum(_FIRST / fastest_rates(self._model, alphas), _FIRST_AT_MOST)

    def longest(self, alphas: Each) -> Each:
        """The longest leap that misses no feature of a schedule, as far as the model can tell."""
        return jax.vmap(self._model.timeline.longest_step)(_HORIZON * (1 + alphas))

    def is_steady(self, low: Each, high: Each) -> Any:
        """Whether the rates change so little between these times that a leap's noise is right."""
        if not self._model.schedules():
            return True
        times = low + (high - low) * np.linspace(0, 1, 17)[:, None]
        rates = fastest_rates(self._model, times)
        change = jnp.ptp(rates, axis=0)
        return (change <= _RATE_CHANGE * rates.max(axis=0)) | (change * (high - low) <= _RATE_SLACK)

    def landed(self, low: Each, high: Each, end: Array) -> tuple[Array, Each]:
        """The leap's end and its latest time, brought forward to any jump of a user's function."""
        if (suspect := self._suspect) is None:
            return end, high

        def search(low: Array, high: Array) -> Any:
            return first_change(lambda alpha: suspect.branch(self._state, alpha), low, high)

        changes, before, after = jax.vmap(search)(low, jnp.minimum(end / self._N, high))
        first_after = jnp.floor(after * self._N * (1 + _ULPS)).astype(int) + 1
        return jnp.where(changes, jnp.minimum(first_after, end), end), jnp.where(
            changes, before, high
        )
