"""Follows the flow until it rests, runs away or goes round.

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

from .._models.base import AbstractModel
from .._models.guards import ratio
from .._results.status import Status, first_of
from .._trees import product, select
from .chart import Chart, Point
from .rosenbrock import Rodas4

_SHARE = 1e-2  # of a step's length
_RUNAWAY = 1e6  # times the natural size of Q; far beyond it the averages lose their digits
_ROUND = 300  # steps between two looks for a cycle
_MAX_STEPS = 100 * _ROUND
_WATCH = 100  # steps of an e-fold each, after which a mode that has not shown itself is absent
_STALL = 200  # steps; a smooth flow reaches perfect learning in fewer
_RUNNING = -1
VANISHED = 1e-13  # an error below this is a rounding error

Scalar = Float[Array, ""]


class _Pace(NamedTuple):
    """The distance moved in one e-fold of time: now, and at least 30 times earlier.

    It falls on the way to any fixed point. Under growth like log α it does not, although the flow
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
        return select(alpha > 30 * self.marked_at, moved_on, new)

    @property
    def steady(self) -> Bool[Array, ""]:
        past = jnp.stack([self.last, self.marked, self.earlier])
        return (self.now > 1e-5) & jnp.all(abs(self.now - past) < 0.4 * past)

    @property
    def halted(self) -> Bool[Array, ""]:
        return (self.now <= 1e-5) | ((self.now < 1e-3) & (self.now < 0.6 * self.earlier))


class _Orbit(NamedTuple):
    """The box that holds this round's path, the path's length, and the last round's width."""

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
        winds = self.length > 3 * jnp.max((self.high - self.low) / scale)
        steady = abs(width - self.last_width) < 0.005 * width
        return _Orbit(x, x, jnp.zeros(()), width), winds & steady & (self.length > 1e-4)


class _Walk(NamedTuple):
    x: Point
    alpha: Scalar
    h: Scalar
    busy_until: Scalar
    pace: _Pace
    orbit: _Orbit
    watched: Int[Array, ""]
    steps: Int[Array, ""]
    code: Int[Array, ""]


def is_perfect(model: AbstractModel, chart: Chart, x: Point, slope: Point) -> Bool[Array, ""]:
    """Whether the error has vanished and the flow nearly so.

    Spare ReLU students then close their last angles like 1/α, on a kink of the flow where no solver
    can follow them to the end.
    """
    return (model.error(chart.state(x)) < VANISHED) & jnp.all(
        abs(slope) < 1e-7 * chart.terms(model, x)
    )


def _floor(chart: Chart, x: Point) -> Scalar:
    """Smaller motions are not followed, and steps then grow into Newton's.

    It shrinks near the edge of the states that vectors can have, so that no step jumps over it.
    """
    state = chart.state(x)
    lengths = jnp.diagonal(state.Q)
    outside = lengths - jnp.sum(state.R**2, axis=1)
    across = lengths[:, None] - ratio(state.Q**2, lengths)
    room = jnp.min(jnp.where(np.eye(chart.K, dtype=bool), outside, across)) / chart.size(x)
    return jnp.clip(1e-2 * room, 1e-14, 1e-5)


def _spectral_radius(A: Float[Array, "n n"]) -> Scalar:
    """From the trace of a high power, which non-normality does not inflate as it does a norm."""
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


def relax(model: AbstractModel, chart: Chart, x0: Point) -> Rest:
    """Where the flow from x0 rests, which may be a saddle."""
    solver, term = Rodas4(), diffrax.ODETerm(lambda _, x, __: chart.flow(model, x))
    _, means, variances = model.mixture()
    natural = (1 + model.eta) * (1 + jnp.max(variances) + jnp.max(means**2))
    limit = _RUNAWAY * jnp.maximum(chart.extent(x0), natural)

    def step(walk: _Walk) -> _Walk:
        x, h = walk.x, walk.h
        x1, error, _, (slope, resolvent), _ = solver.step(term, 0.0, h, x, None, None, False)
        scale = jnp.maximum(chart.scale(x), chart.scale(x1))
        noise = chart.noise(model, x1)
        moved = jnp.max(abs(x1 - x) / scale)
        allowed = (_SHARE * jnp.minimum(moved, 0.1) + _floor(chart, x)) * scale
        excess = jnp.max(abs(error) / (allowed + jnp.minimum(h * noise, 1e-3 * scale)))
        excess = jnp.where(jnp.isfinite(excess + jnp.sum(slope)), excess, jnp.inf)
        # A long implicit step would damp or flip a growing mode that is still too small to see.
        growth = _spectral_radius(resolvent * scale / scale[:, None])
        watching = walk.watched < _WATCH
        accepted = (excess <= 1) & ~(watching & (growth > 1.6))
        factor = jnp.clip(0.85 * excess ** (-1 / 3), 0.2, 4)
        factor = jnp.where(
            watching, jnp.minimum(factor, 0.33 / jnp.maximum(1 - 1 / growth, 1e-3)), factor
        )

        alpha = walk.alpha + h
        pace = walk.pace.update(moved / jnp.log1p(h / walk.alpha), alpha)
        busy_until = jnp.where(moved > 1e-3, alpha, walk.busy_until)
        ahead = _Walk(x1, alpha, h, busy_until, pace, walk.orbit.update(x1, moved), *walk[-3:])
        new = select(accepted, ahead, walk)

        steps = walk.steps + 1
        orbit, cycles = new.orbit.close(new.x, scale)
        looks = steps % _ROUND == 0
        quiet = accepted & jnp.all(abs(slope) <= noise)
        # By this time a flow as large as its rounding errors would have gone a long way.
        timeless = accepted & jnp.all(alpha * noise > 1e3 * scale)
        stalled = jax.lax.cond(
            steps > _STALL, lambda: is_perfect(model, chart, x1, slope), lambda: jnp.array(False)
        )
        grows = chart.extent(x1) > chart.extent(x)
        code = first_of(
            (chart.extent(new.x) > limit, Status.diverged),
            (quiet & pace.steady & grows, Status.diverged),
            ((quiet | timeless) & pace.halted, Status.ok),
            (accepted & stalled, Status.ok),
            (looks & cycles, Status.oscillates),
            ((steps >= _MAX_STEPS) | ~(h * model.rate() > 1e-40), Status.not_converged),
            otherwise=_RUNNING,
        )
        h, watched = h * jnp.nan_to_num(factor, nan=0.2), walk.watched + (growth > 1.3)
        return new._replace(
            h=h, watched=watched, orbit=select(looks, orbit, new.orbit), steps=steps, code=code
        )

    h, zero, inf = 0.1 / model.rate(), jnp.zeros(()), jnp.full((), jnp.inf)
    count = jnp.zeros((), int)
    pace, orbit = _Pace(zero, inf, inf, inf, h), _Orbit(x0, x0, zero, zero)
    first = _Walk(x0, h, h, h, pace, orbit, count, count, first_of(otherwise=_RUNNING))
    last = jax.lax.while_loop(lambda walk: walk.code == _RUNNING, step, first)
    kinked = (last.steps > _STALL) & (model.error(chart.state(last.x)) < VANISHED)
    return Rest(last.x, last.busy_until, kinked, last.code)
