"""Chooses the length of each leap, and keeps or repeats it.

Each run chooses its own leaps, from the model and from its own state. A record in the middle of a
leap takes a shorter one from the same start, which the run then forgets. So a run depends neither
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
from .leap import SAMPLES, Dynamics, Each, Points

# The first leap after a start or a break: in units of the fastest time, and at most in α.
_FIRST, _FIRST_AT_MOST = 0.02, 0.05
# A leap is too short if the flow's fastest rate allows it fewer than `_FEW` examples, or if its
# accuracy allows fewer than `_STUCK`. A run gives up after 30 of those in a row, or after 300 that
# have less than the share `_CRAWL` of their usual length.
_PATIENCE, _FEW, _STUCK, _CRAWL = 300, 20, 3, 1e-4
# A sampled step stands for many, and is magnified by the root of their number. Leaps are so short
# that a typical large step then has at most this share of the state's squared size, where the
# model is still linear. That binds if the learner seldom does much. The estimate of that step
# forgets the second share in each leap.
_LINEAR, _FORGETS = 3e-4, 0.005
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
    tails: Array
    has_arrived: Bool[Array, " runs"]
    # Whether the next leap has been tried whole, and found accurate.
    is_approved: Bool[Array, " runs"]


def tried(dynamics: Dynamics, ends: "Ends", old: Loop, last: Array) -> Loop:
    """The runs after each has tried its next leap.

    A leap that passes the example `last` is first tried whole, as it would be without a record
    there. If it is accurate, the next call takes its part up to `last`.
    """
    low, high, next_break = ends.of(old.position)
    allowed, slope, probe = leap.longest(dynamics, old.anchor, old.probe, low)
    length = jnp.where(old.length > 0, old.length, ends.first_length(low))
    length = jnp.minimum(jnp.fmin(length, allowed), ends.longest(low))
    examples = jnp.clip(jnp.round(length * dynamics.N), 1, ENDLESS).astype(int)
    end = old.position + jnp.minimum(examples, next_break - old.position)
    end, high = ends.landed(low, high, end)
    is_part = old.is_approved & (end > last)
    taken = jnp.where(is_part, last, end) - old.position
    span = taken / dynamics.N
    new = leap.leap(dynamics, old.anchor, slope, span, lambda u: jnp.minimum(low + u * span, high))

    # After a leap that a break has cut short, the next one starts afresh.
    is_whole = (end == old.position + examples) & (end < next_break)
    is_hurried = (allowed * dynamics.N < _FEW) | (is_whole & (examples < _STUCK))
    crawls = is_whole & (length < _CRAWL * jnp.fmin(allowed, 1))
    streak = jnp.where(is_hurried | crawls, old.streak + jnp.where(is_hurried, 10, 1), 0)
    tails = (1 - _FORGETS) * old.tails + new.noises.tails
    following = jnp.where(is_whole, new.growth * length, ends.first_length(ends.of(end)[0]))
    following = jnp.fmin(following, _linear_length(new, slope, tails, dynamics.N))
    probe = leap.mixed(probe, new.noises.first)
    yes = jnp.ones_like(is_part)
    moved = Loop(new.x, new.x, probe, end, following, streak, tails, end == last, ~yes)
    found = select(end <= last, moved, old._replace(is_approved=yes))
    is_accurate = new.is_accurate & ends.is_steady(low, jnp.minimum(low + span, high))
    found = select(is_accurate | (taken <= 1), found, old._replace(length=length / 2))
    found = select(is_part, old._replace(now=new.x, has_arrived=yes), found)
    is_lost = ~(jnp.max(abs(found.now), axis=0) <= RUNAWAY) | ~jnp.isfinite(slope).all(axis=0)
    is_lost |= has_given_up(found.streak)
    now = jnp.where(is_lost, jnp.nan, found.now)
    return found._replace(now=now, has_arrived=found.has_arrived | is_lost)


def _linear_length(new: leap.Leap, slope: Points, tails: Array, N: Array) -> Each:
    """The longest next leap that magnifies no large step beyond `_LINEAR`."""
    # If the samples' mean misses the flow by more than their scatter explains, then they have
    # missed a rare step, which is larger than that gap by its rarity.
    gap = jnp.sum((new.noises.mean - slope) ** 2, axis=0) - 4 * new.noises.tails[0] / SAMPLES**2
    large = jnp.fmax(tails[1] / tails[0], (2 * SAMPLES) ** 2 * jnp.maximum(gap, 0))
    return SAMPLES * jnp.maximum(_LINEAR * N * (1 + jnp.sum(new.x**2, axis=0)) / large, 1 / N)


def fastest_rates(model: AbstractModel, alphas: Array) -> Array:
    """The flow's fastest rate at each of these times."""
    return jnp.vectorize(lambda alpha: fastest_rate(model.at(alpha)))(alphas)


def has_given_up(streak: Any) -> Any:
    """Whether a run's flow has been too fast for leaps at this N."""
    return streak > _PATIENCE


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
