"""Chooses each move of a run: a leap of some length, or exact steps where no leap can be trusted.

Each run chooses its own moves, from the model and from its own past. A move begins at the run's
*anchor*. A record in the middle of a move takes a shorter one from there, which the run then
forgets. So a run depends neither on the recorded times nor on the other runs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from .._core.bands import Tracked
from .._core.flow import fastest_rate
from .._core.model import AbstractModel
from .._core.state import RUNAWAY
from .._jax.trees import select
from .._user_code.dependence import suspects
from .._user_code.scanner import first_change
from . import leap
from .leap import Dynamics, Each, Points
from .tails import Residuals, Tails

# The *fastest time* is the inverse of the flow's fastest rate. The *usual time* is the estimate of
# it from the model's rates alone, which does not depend on the state.

# The first leap after a start or a break: in units of the fastest time, and at most in α.
_FIRST, _FIRST_AT_MOST = 0.02, 0.05
_LONGEST = 1.5  # the longest leap, in units of the fastest time
# The two limits of `_most_examples`: on the added kurtosis, and on an event's squared share. With
# these the runs agree with exact ones, and an ordinary learner's leaps are seldom shortened.
_ADDED_KURTOSIS, _EVENT_SIZE = 0.5, 0.004
# The exact steps between two trial leaps cost at most as much as this many leaps.
_MOST_STEPS_IN_LEAPS = 8
_TRIAL_FACTOR = 4  # how much longer than its accuracy suggests a leap may be, if it is only a trial
# A run's budget of sampled steps for each usual time. It may overdraw that by as many while it
# looks for a rare step. With more it is too slow: a usual time would take it seconds.
_BUDGET = 200_000
# Within a leap a scheduled rate may change by this share, or by so much times the leap's length.
_RATE_CHANGE, _RATE_SLACK = 0.25, 0.01
_RATE_CHECKS = 17  # the times within a leap at which those rates are compared
_HORIZON = 16  # times 1 + α: the span for which a leap takes the timeline's longest step
_ULPS = 4e-16  # a relative change that passes the rounding of a time
ENDLESS = 2**62  # examples

type Flags = Bool[Array, " runs"]
type Examples = Int[Array, " runs"]


class Loop(NamedTuple):
    """The runs as they leap: the fields of `Leaps`, with each state as a vector."""

    now: Points
    anchor: Points
    probe: Points
    position: Examples
    length: Each
    overdraft: Examples
    tails: Tails
    has_arrived: Flags
    # Whether `now` is the end of a partial leap that has failed its test of accuracy.
    is_doubted: Flags


class _Plan(NamedTuple):
    """Each run's next move. A run that takes exact steps still makes a short trial leap, which it
    discards, to learn when it can leap again.
    """

    is_exact: Flags
    leap_end: Examples
    end: Examples  # of the leap, or else of the exact steps
    # Whether a break, or a jump of a user's function, cuts the move short or ends it.
    meets_break: Flags
    # The times between which the leap reads the model.
    earliest: Each
    latest: Each
    length: Each  # in α: the leap that the accuracy alone would allow
    fastest_time: Each
    usual_time: Each
    slope: Points  # the flow at the anchor
    probe: Points


def try_move(dynamics: Dynamics, ends: "Ends", old: Loop, last: Array) -> Loop:
    """The runs after each has tried its next move towards the example `last`.

    Of a leap that passes `last` only the part up to there is taken, which must not change the run's
    later course. So if that part is inaccurate, the next call tries the whole leap, as the run
    would without a record. If the whole passes its test, the part stands too.
    """
    plan = dynamics.store(_plan_move(dynamics, ends, old))
    is_partial_leap = (plan.leap_end > last) & ~plan.is_exact & ~old.is_doubted
    span = (jnp.where(is_partial_leap, last, plan.leap_end) - old.position) / dynamics.N

    def alpha_at(share: Array | float) -> Each:
        return jnp.minimum(plan.earliest + share * span, plan.latest)

    new = dynamics.store(leap.leap(dynamics, old.anchor, plan.slope, span, alpha_at))
    is_accurate = new.is_accurate & ends.is_steady(plan.earliest, alpha_at(1))
    stop = jnp.where(plan.is_exact & ~old.has_arrived, jnp.minimum(plan.end, last), old.position)
    x = jnp.where(plan.is_exact, dynamics.take_steps(old.anchor, old.position, stop), new.x)

    # The four outcomes: the move is made, made in part, rejected, or confirms a doubted part.
    always = jnp.ones_like(is_accurate)
    made = Loop(
        now=x,
        anchor=x,
        probe=jnp.nan_to_num(leap.perturb_probe(plan.probe, new.noises.first)),
        position=plan.end,
        length=_next_length(plan, span, new.growth, is_accurate),
        overdraft=_next_overdraft(dynamics, plan, old),
        tails=_next_tails(plan, span, old.tails, new.noises.residuals),
        has_arrived=plan.end == last,
        is_doubted=~always,
    )
    is_good = is_accurate | plan.is_exact
    made_in_part = old._replace(now=x, has_arrived=is_good, is_doubted=~is_good)
    shorter = leap.SHRINKAGE * jnp.minimum(span, plan.length)
    rejected = old._replace(now=old.anchor, length=shorter, is_doubted=~always)
    confirmed = old._replace(has_arrived=always, is_doubted=~always)
    runs = select(is_good, select(plan.end <= last, made, confirmed), rejected)
    runs = select(is_partial_leap | (plan.is_exact & (plan.end > last)), made_in_part, runs)

    has_diverged = ~(jnp.max(abs(runs.now), axis=0) <= RUNAWAY) & ~runs.is_doubted
    now = jnp.where(has_diverged, jnp.nan, runs.now)
    return runs._replace(now=now, has_arrived=runs.has_arrived | has_diverged)


def _plan_move(dynamics: Dynamics, ends: "Ends", old: Loop) -> _Plan:
    """The longest leap that the accuracy, the samples and the timeline allow, or exact steps if
    that leap would cost more than they do.
    """
    N, (earliest, latest, next_break) = dynamics.N, ends.of(old.position)
    fastest, slope, probe = leap.fastest_time(dynamics, old.anchor, old.probe, earliest)
    first_length = ends.first_length(earliest)
    length = jnp.where(old.length > 0, old.length, first_length)
    length = jnp.minimum(jnp.fmin(length, _LONGEST * fastest), ends.longest(earliest))
    usual_time = first_length / _FIRST
    # However slow the flow is, its noise has added up for no longer than the run has lasted.
    fastest = jnp.fmin(fastest, earliest + usual_time)
    allowed = jnp.minimum(length * N, _most_examples(dynamics, old.tails, fastest * N))
    is_exact = allowed < dynamics.fewest
    steps = _exact_steps(dynamics, allowed, old.position, usual_time * N)

    trial = jnp.minimum(_TRIAL_FACTOR * length * N, dynamics.fewest)
    examples = jnp.clip(jnp.round(jnp.where(is_exact, trial, allowed)), 1, ENDLESS).astype(int)
    leap_end = old.position + jnp.minimum(examples, next_break - old.position)
    leap_end, latest = ends.stop_at_jump(earliest, latest, leap_end)
    end = jnp.where(is_exact, jnp.minimum(old.position + steps, next_break), leap_end)
    return _Plan(
        is_exact=is_exact,
        leap_end=leap_end,
        end=end,
        meets_break=(leap_end != old.position + examples) | (end >= next_break),
        earliest=earliest,
        latest=latest,
        length=length,
        fastest_time=fastest,
        usual_time=usual_time,
        slope=slope,
        probe=probe,
    )


def _next_length(plan: _Plan, span: Each, growth: Each, is_accurate: Flags) -> Each:
    """The length of the leap that follows one of that span. After a break it is a first one."""
    length = jnp.where(is_accurate, growth, leap.SHRINKAGE) * span
    # A trial that was short for other reasons says nothing against the earlier length.
    length = jnp.where(plan.is_exact & is_accurate, jnp.maximum(length, plan.length), length)
    return jnp.where(plan.meets_break, 0, length)


def _next_tails(plan: _Plan, span: Each, old: Tails, residuals: Residuals) -> Tails:
    # Exact steps age the samples only as much as the trial, or too few would be left to judge by.
    tails = old.with_leap(residuals, span / plan.fastest_time)
    tails = select(jnp.isfinite(tails.fourths).all(axis=0), tails, old)
    # After a break the steps may be of another size.
    return tails._replace(scale=jnp.where(plan.meets_break, 0, tails.scale))


def _next_overdraft(dynamics: Dynamics, plan: _Plan, old: Loop) -> Examples:
    """A move spends one leap's samples, and earns the budget for the time that it covers."""
    earned = _BUDGET * (plan.end - old.position) / (plan.usual_time * dynamics.N)
    return jnp.maximum(old.overdraft + dynamics.samples - earned, 0).astype(int)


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
    steps = dynamics.fewest * jnp.clip(
        dynamics.fewest / (in_leap + 1), 1, _MOST_STEPS_IN_LEAPS
    ).astype(int)
    steps = jnp.minimum(steps, position + dynamics.samples)
    # Where N is too large for exact steps to make headway, the run only gathers samples.
    makes_headway = steps * _BUDGET >= dynamics.samples * in_usual_time
    return jnp.where(makes_headway, steps, 1)


def fastest_rates(model: AbstractModel, alphas: Array) -> Array:
    """The flow's fastest rate at each of these times."""
    return jnp.vectorize(lambda alpha: fastest_rate(model.at(alpha)))(alphas)


def has_given_up(overdraft: Examples) -> Flags:
    """Whether a run's moves have been so short that it would take too long."""
    return overdraft > _BUDGET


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

    def is_steady(self, low: Each, high: Each) -> Flags | bool:
        """Whether the rates change so little between these times that a leap's noise is right."""
        if not self._model.schedules():
            return True
        times = low + (high - low) * np.linspace(0, 1, _RATE_CHECKS)[:, None]
        rates = fastest_rates(self._model, times)
        change = jnp.ptp(rates, axis=0)
        return (change <= _RATE_CHANGE * rates.max(axis=0)) | (change * (high - low) <= _RATE_SLACK)

    def stop_at_jump(self, low: Each, high: Each, end: Array) -> tuple[Array, Each]:
        """The leap's end and its latest time, brought forward to any jump of a user's function."""
        if (suspect := self._suspect) is None:
            return end, high

        def search(low: Array, high: Array) -> tuple[Array, Array, Array]:
            return first_change(lambda alpha: suspect.branch(self._state, alpha), low, high)

        changes, before, after = jax.vmap(search)(low, jnp.minimum(end / self._N, high))
        first_after = jnp.floor(after * self._N * (1 + _ULPS)).astype(int) + 1
        end = jnp.where(changes, jnp.minimum(first_after, end), end)
        return end, jnp.where(changes, before, high)
