"""Follows the flow until it comes to rest, diverges or ends on a cycle.

The error of a step is held below a share of that step's own length, and no step is much longer than
an e-fold of the fastest growing mode. So the flow leaves a plateau in its true direction however
small the asymmetry is, and the number of steps goes with the number of e-folds, whatever the time
scales are.
"""

from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._averages.guards import ratio
from .._core.flow import fastest_rate
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.step import inputs_of
from .._jax.products import diagonal, product
from .._jax.trees import select
from .._results.status import Status, first_of
from .chart import Chart, Point
from .rosenbrock import Rodas4

_RUNNING = -1  # in place of a status

# The length of steps. Distances are in the units of `Chart.scale`.
_FIRST_STEP = 0.1  # in units of the fastest time
_SHORTEST_STEP = 1e-40  # in the same units. A solver that needs less is stuck.
# A step's allowed error is this share of its length, of which no more than `_LONG_STEP` counts.
_SHARE, _LONG_STEP = 1e-2, 0.1
# To that is added this share of the distance to the edge of the realisable states, within limits:
# the least is rounding, and the largest is well within the reach of Newton's method.
_SHARE_OF_ROOM, _LEAST_TOLERANCE, _LARGEST_TOLERANCE = 1e-2, 1e-14, 1e-5
# The flow's rounding errors add up over a long step, and excuse an error of at most this.
_MOST_ROUNDING = 1e-3
# The usual control of steps: a margin of safety, and limits on the ratio of one step to the last.
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.85, 0.2, 4
# Limits on a mode's growth over one step, read from the solver's resolvent. Above the first, a step
# counts towards `_WATCH`; above the second it is rejected. Steps go `_AIM` of the way to a pole.
_GROWING, _TOO_FAST, _AIM = 1.3, 1.6, 0.33
_NO_POLE = 1e-3  # a step that has gone a smaller share of the way to one needs no limit
_WATCH = 100  # steps of an e-fold each, after which a mode that has not shown itself is absent

# How the flow ends.
_RUNAWAY = 1e6  # times the natural size of Q; far beyond it the averages lose their digits
_BUSY = 1e-3  # a step that moves further shows that the flow is still under way
# The flow has had time enough once its rounding errors alone could have moved it this far.
_TIMELESS = 1e3
VANISHED = 1e-13  # an error below this is a rounding error
_NEARLY_AT_REST = 1e-7  # share of the flow's terms that is left where the error has vanished
_STALL = 200  # steps; a smooth flow reaches perfect learning in fewer

# The pace is the distance moved per e-fold of α. It is noted at marks that lie this factor apart in
# α, over which even a slow convergence shows.
_MARK_SPACING = 30
_HALTED = 1e-5  # a slower pace leaves less of the way than Newton's method can do
_STEADY = 0.4  # a pace that changes by less than this share from mark to mark is that of log α
# A pace below `_SLOW` that has fallen to the share `_SLOWING` over two marks converges as a power.
_SLOW, _SLOWING = 1e-3, 0.6

_ROUND = 300  # steps between two tests for a cycle, which is enough for several turns
_MAX_STEPS = 100 * _ROUND
# In a round, a cycle covers more than `_WINDING` widths of the box around it, as a path that only
# crosses the box does not. A spiral changes that width by more than the share `_SAME_WIDTH`, and a
# path shorter than `_LEAST_CYCLE` may be the solver's own jitter.
_WINDING, _SAME_WIDTH, _LEAST_CYCLE = 3, 0.005, 1e-4

Scalar = Float[Array, ""]


class _Pace(NamedTuple):
    """The distance moved per e-fold of α: now, one step ago, and at the last two marks.

    This falls on the way to any fixed point. Under growth like log α it does not, although the flow
    itself sinks into its rounding errors.
    """

    now: Scalar
    last: Scalar
    earlier: Scalar
    marked: Scalar
    marked_at: Scalar

    def update(self, now: Scalar, alpha: Scalar) -> "_Pace":
        new = self._replace(now=now, last=self.now)
        moved_on = new._replace(earlier=self.marked, marked=now, marked_at=alpha)
        return select(alpha > _MARK_SPACING * self.marked_at, moved_on, new)

    @property
    def steady(self) -> Bool[Array, ""]:
        past = jnp.stack([self.last, self.marked, self.earlier])
        return (self.now > _HALTED) & jnp.all(abs(self.now - past) < _STEADY * past)

    @property
    def halted(self) -> Bool[Array, ""]:
        return (self.now <= _HALTED) | ((self.now < _SLOW) & (self.now < _SLOWING * self.earlier))


class _Orbit(NamedTuple):
    """Detects cycles: the box around this round's path, its length, and the last box's width."""

    low: Point
    high: Point
    length: Scalar
    last_width: Scalar

    def update(self, x: Point, moved: Scalar) -> "_Orbit":
        low, high = jnp.minimum(self.low, x), jnp.maximum(self.high, x)
        return _Orbit(low, high, self.length + moved, self.last_width)

    def close(self, x: Point, scale: Point) -> tuple["_Orbit", Bool[Array, ""]]:
        """The next round's orbit, and whether this one went round in a box as wide as the last."""
        width = jnp.max(self.high - self.low)
        winds = self.length > _WINDING * jnp.max((self.high - self.low) / scale)
        steady = abs(width - self.last_width) < _SAME_WIDTH * width
        return _Orbit(x, x, jnp.zeros(()), width), winds & steady & (self.length > _LEAST_CYCLE)


class _Walk(NamedTuple):
    """The state of `relax` between two steps. `h` is the length of the next."""

    x: Point
    alpha: Scalar
    h: Scalar
    busy_until: Scalar
    pace: _Pace
    orbit: _Orbit
    watched: Int[Array, ""]  # the steps that have counted towards `_WATCH`
    steps: Int[Array, ""]
    # Whether it has reached the kink of `is_perfect`.
    stalled: Bool[Array, ""]
    code: Int[Array, ""]


def is_perfect(model: AbstractModel, chart: Chart, x: Point, slope: Point) -> Bool[Array, ""]:
    """Whether the error has vanished and the flow nearly so.

    Spare ReLU students then close their last angles like 1/α, on a kink of the flow where no solver
    can follow them to the end.
    """
    error = measure(model, chart.state(x))["error"]
    return (error < VANISHED) & jnp.all(abs(slope) < _NEARLY_AT_REST * chart.terms(model, x))


def _least_tolerance(chart: Chart, x: Point) -> Scalar:
    """The least tolerance of a step. Smaller motions are not followed: steps grow into Newton's.

    It shrinks near the edge of the realisable states, so that no step jumps over that edge.
    """
    state = chart.state(x)
    lengths = diagonal(state.Q)
    outside = lengths - jnp.sum(state.R**2, axis=1)
    across = lengths[:, None] - ratio(state.Q**2, lengths)
    room = jnp.min(jnp.where(np.eye(len(lengths), dtype=bool), outside, across)) / chart.size(x)
    return jnp.clip(_SHARE_OF_ROOM * room, _LEAST_TOLERANCE, _LARGEST_TOLERANCE)


def _spectral_radius(A: Float[Array, "n n"]) -> Scalar:
    """Estimated from the trace of A¹⁶, which non-normality does not inflate as it does a norm."""
    for _ in range(3):
        A = product(A, A)
    return abs(jnp.sum(A * A.T)) ** (1 / 16)


class Rest(NamedTuple):
    x: Point
    # When the flow last moved much.
    busy_until: Scalar
    # Whether it ended on the kink of `is_perfect`.
    kinked: Bool[Array, ""]
    code: Int[Array, ""]


class _Trial(NamedTuple):
    """A step that has been tried."""

    x: Point
    slope: Point
    scale: Point
    # The step's length, in units of `scale`.
    moved: Scalar
    growth: Scalar
    accepted: Bool[Array, ""]
    next_h: Scalar


def runaway_extent(model: AbstractModel, first_extent: Scalar | float) -> Scalar:
    """The `Chart.extent` beyond which a state counts as having diverged."""
    _, means, variances = inputs_of(model)
    natural = (1 + model.eta) * (1 + jnp.max(variances) + jnp.max(means**2))
    return _RUNAWAY * jnp.maximum(first_extent, natural)


def relax(model: AbstractModel, chart: Chart, x0: Point) -> Rest:
    """Where the flow from x0 rests, which may be a saddle."""
    limit = runaway_extent(model, chart.extent(x0))

    def step(walk: _Walk) -> _Walk:
        trial = _try_step(model, chart, walk)
        new = select(trial.accepted, _advance(walk, trial), walk)
        new = _judge(model, chart, limit, walk, trial, new._replace(steps=walk.steps + 1))
        return new._replace(h=trial.next_h, watched=walk.watched + (trial.growth > _GROWING))

    h, zero, inf = _FIRST_STEP / fastest_rate(model), jnp.zeros(()), jnp.full((), jnp.inf)
    count, running = jnp.zeros((), int), first_of(otherwise=_RUNNING)
    first = _Walk(
        x=x0,
        alpha=h,
        h=h,
        busy_until=h,
        pace=_Pace(now=zero, last=inf, earlier=inf, marked=inf, marked_at=h),
        orbit=_Orbit(low=x0, high=x0, length=zero, last_width=zero),
        watched=count,
        steps=count,
        stalled=jnp.array(False),
        code=running,
    )
    last = jax.lax.while_loop(lambda walk: walk.code == _RUNNING, step, first)
    return Rest(last.x, last.busy_until, last.stalled, last.code)


def _try_step(model: AbstractModel, chart: Chart, walk: _Walk) -> _Trial:
    x, h, term = walk.x, walk.h, diffrax.ODETerm(lambda _, x, __: chart.flow(model, x))
    x1, error, _, (slope, resolvent), _ = Rodas4().step(term, 0.0, h, x, None, None, False)
    scale = jnp.maximum(chart.scale(model, x), chart.scale(model, x1))
    moved = jnp.max(abs(x1 - x) / scale)
    allowed = (_SHARE * jnp.minimum(moved, _LONG_STEP) + _least_tolerance(chart, x)) * scale
    allowed += jnp.minimum(h * chart.noise(model, x1), _MOST_ROUNDING * scale)
    excess = jnp.max(abs(error) / allowed)
    excess = jnp.where(jnp.isfinite(excess + jnp.sum(slope)), excess, jnp.inf)
    # The error goes as h⁴ and its allowance as h.
    factor = jnp.clip(_SAFETY * excess ** (-1 / 3), _LEAST_FACTOR, _MOST_FACTOR)

    # A long implicit step would damp or flip a growing mode that is still too small to see.
    growth, watching = _spectral_radius(resolvent * scale / scale[:, None]), walk.watched < _WATCH
    careful = jnp.minimum(factor, _AIM / jnp.maximum(1 - 1 / growth, _NO_POLE))
    factor = jnp.nan_to_num(jnp.where(watching, careful, factor), nan=_LEAST_FACTOR)
    accepted = (excess <= 1) & ~(watching & (growth > _TOO_FAST))
    return _Trial(
        x=x1,
        slope=slope,
        scale=scale,
        moved=moved,
        growth=growth,
        accepted=accepted,
        next_h=h * factor,
    )


def _advance(walk: _Walk, trial: _Trial) -> _Walk:
    alpha = walk.alpha + walk.h
    return walk._replace(
        x=trial.x,
        alpha=alpha,
        busy_until=jnp.where(trial.moved > _BUSY, alpha, walk.busy_until),
        pace=walk.pace.update(trial.moved / jnp.log1p(walk.h / walk.alpha), alpha),
        orbit=walk.orbit.update(trial.x, trial.moved),
    )


def _judge(
    model: AbstractModel, chart: Chart, limit: Scalar, old: _Walk, trial: _Trial, new: _Walk
) -> _Walk:
    """The new walk, with a status that says whether and how it has ended."""
    noise, ends_round = chart.noise(model, trial.x), new.steps % _ROUND == 0
    orbit, cycles = new.orbit.close(new.x, trial.scale)
    quiet = trial.accepted & jnp.all(abs(trial.slope) <= noise)
    timeless = trial.accepted & jnp.all(new.alpha * noise > _TIMELESS * trial.scale)
    stalled = jax.lax.cond(
        trial.accepted & (new.steps > _STALL),
        lambda: is_perfect(model, chart, trial.x, trial.slope),
        lambda: jnp.array(False),
    )
    grows = chart.extent(trial.x) > chart.extent(old.x)
    code = first_of(
        (chart.extent(new.x) > limit, Status.diverged),
        (quiet & new.pace.steady & grows, Status.diverged),
        ((quiet | timeless) & new.pace.halted, Status.ok),
        (stalled, Status.ok),
        (ends_round & cycles, Status.oscillates),
        (
            (new.steps >= _MAX_STEPS) | ~(old.h * fastest_rate(model) > _SHORTEST_STEP),
            Status.not_converged,
        ),
        otherwise=_RUNNING,
    )
    return new._replace(orbit=select(ends_round, orbit, new.orbit), stalled=stalled, code=code)
