"""Solves for a cycle by shooting: Newton's method on the state after one period.

The Jacobian of that map is the monodromy matrix. Its eigenvalues, the Floquet multipliers, tell
whether the cycle attracts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jaxtyping import Array, Bool, Float, Int

from .._core.measure import measure
from .._core.model import AbstractModel
from .chart import Chart, Point
from .solvers import Solver
from .step_control import Unknowns
from .stretch import Path, Problem, Rider, solve_stretch

Scalar = Float[Array, ""]

_SAMPLES = 1680  # of one period. It has many divisors.
_MOST_TURNS = 100  # how often an orbit may turn out to have gone round a shorter one
# Distances are in the units of `Chart.scale`. Newton's method ends on a step this short, and
# ignores directions with a smaller singular value, which are those of a continuum.
_CONVERGED, _SINGULAR = 1e-7, 1e-8
_CLOSED = 1e-8  # the most by which a solved orbit may miss its beginning
_MOST_STEPS = 8
_REPEATS = 1e-5  # share of its width, to which an orbit that repeats within a period does so
_NEUTRAL = 1e-6  # a multiplier counts as 1 up to this. The flow's own direction has that one.
_LOOSER = 1e-2  # on the errors of the monodromy matrix, which needs fewer digits than the orbit
_SOLVER = Solver(max_steps=4_000_000)


class Cycle(NamedTuple):
    x: Point  # at the α from which it was sought
    period: Scalar
    errors: Float[Array, " samples"]  # evenly spaced over a whole number of periods
    multiplier: Scalar  # the largest size of one
    is_solved: Bool[Array, ""]

    @classmethod
    def unsolved(cls, x: Point, period: Scalar) -> "Cycle":
        return cls(x, period, jnp.zeros(_SAMPLES), jnp.zeros(()), jnp.array(False))

    @property
    def attracts(self) -> Bool[Array, ""]:
        return self.is_solved & (self.multiplier <= 1 + _NEUTRAL)


def solve_late(
    model: AbstractModel,
    chart: Chart,
    solver: Solver,
    rider: Rider,
    x: Point,
    ts: Float[Array, " T"],
    limit: Scalar,
) -> Path:
    """Integrates from x at ts[0] to ts[-1], after the model's last jump. It stops where the state's
    extent passes `limit`.
    """
    problem = Problem(
        model=model,
        chart=chart,
        solver=solver,
        stop=lambda x: chart.extent(x) > limit,
        finds_crossing=False,
        rider=rider,
        longest_step=model.timeline.longest_step(jnp.inf),
        suspects=(None, None),
        first_R=None,
    )
    return solve_stretch(problem, Unknowns(x, rider.first), ts[0], ts[-1], ts)


def errors_along(model: AbstractModel, chart: Chart, points: Array, ts: Array) -> Array:
    return jax.lax.map(
        lambda one: measure(model, chart.state(one[0]), one[1])["error"], (points, ts)
    )


class _Shot(NamedTuple):
    """Newton's method under way."""

    x: Point
    period: Scalar
    points: Float[Array, "samples n"]  # of the last orbit that was followed, without its end
    monodromy: Float[Array, "n n"]
    steps: Int[Array, ""]
    is_solved: Bool[Array, ""]
    goes_on: Bool[Array, ""]


def find_cycle(
    model: AbstractModel,
    chart: Chart,
    x0: Point,
    alpha: Scalar,
    period: Scalar,
    reach: Scalar,
    forcing: Scalar | None,
) -> Cycle:
    """The cycle within `reach` of x0, which holds at `alpha`, and with about that period.

    Under a schedule with the period `forcing`, the period is a multiple of that and stays as it is.
    Otherwise it is a further unknown, and the point moves at right angles to the flow.
    """
    n, scale = len(x0), chart.scale(model.at(alpha), x0)
    shares = np.linspace(0, 1, _SAMPLES + 1)

    def rate(now: AbstractModel, x: Point, tangents: Array, alpha: Scalar) -> Array:
        J = jax.jacfwd(chart.flow, 1)(now, x, alpha)
        return (J * scale / scale[:, None]) @ tangents

    rider = Rider(jnp.eye(n), rate, norm=lambda error: _LOOSER * optimistix.rms_norm(error))

    def newton(shot: _Shot) -> _Shot:
        ts = alpha + shot.period * shares
        path = solve_late(model, chart, _SOLVER, rider, shot.x, ts, jnp.array(jnp.inf))
        monodromy, miss = path.riders[-1], (path.points[-1] - shot.x) / scale
        A, right_side = monodromy - np.eye(n), -miss
        velocity = chart.flow(model.at(alpha), shot.x, alpha) / scale
        speed = jnp.linalg.norm(velocity)
        if forcing is None:
            # The unknowns are the point and the distance by which the orbit's end moves along it.
            along = velocity / speed
            A = jnp.block([[A, along[:, None]], [along, jnp.zeros(1)]])
            right_side = jnp.append(right_side, 0)
        step = jnp.linalg.lstsq(jnp.nan_to_num(A), right_side, _SINGULAR)[0]
        x = shot.x + scale * step[:n]
        period = shot.period if forcing is not None else shot.period + step[n] / speed
        is_near = (jnp.max(abs(x - x0) / scale) <= reach) & (abs(period / shot.period - 1) < 0.5)
        is_near &= path.code == 0
        has_ended = jnp.max(abs(step)) <= _CONVERGED
        is_solved = is_near & has_ended & (jnp.max(abs(miss)) <= _CLOSED)
        goes_on = is_near & ~is_solved & (shot.steps < _MOST_STEPS)
        return _Shot(x, period, path.points[:-1], monodromy, shot.steps + 1, is_solved, goes_on)

    no, count = jnp.array(False), jnp.zeros((), int)
    first = _Shot(x0, period, jnp.zeros((_SAMPLES, n)), jnp.eye(n), count, no, ~no)
    last = jax.lax.while_loop(lambda shot: shot.goes_on, newton, first)
    turns = _count_turns(last.points / scale, None if forcing is None else period / forcing)
    multiplier = jnp.max(abs(jnp.linalg.eigvals(jnp.nan_to_num(last.monodromy))))
    errors = errors_along(model, chart, last.points, alpha + last.period * shares[:-1])
    return Cycle(last.x, last.period / turns, errors, multiplier ** (1 / turns), last.is_solved)


def _count_turns(points: Float[Array, "samples n"], forcings: Scalar | None) -> Int[Array, ""]:
    """How often the orbit goes round its shortest period, which holds whole `forcings` too."""
    counts, harmonics = np.arange(1, _MOST_TURNS + 1), np.arange(_SAMPLES // 2 + 1)
    # An orbit that goes round d times has only the harmonics that are multiples of d.
    sizes = jnp.max(abs(jnp.fft.rfft(points, axis=0, norm="forward")), axis=1)
    others = jnp.max(jnp.where(harmonics % counts[:, None] != 0, sizes, 0), axis=1)
    repeats = others <= _REPEATS * jnp.max(sizes[1:]) + _CLOSED
    if forcings is not None:
        repeats &= jnp.round(forcings) % counts == 0
    return jnp.max(jnp.where(repeats, counts, 1))


def extremes_of(errors: Float[Array, " samples"]) -> Float[Array, "2"]:
    """The least and the largest value of a periodic function, by parabolas through its samples."""
    places = jnp.stack([jnp.argmin(errors), jnp.argmax(errors)])
    before, here, after = (errors[(places + shift) % len(errors)] for shift in (-1, 0, 1))
    bend = before + after - 2 * here
    return here - jnp.where(bend == 0, 0, (after - before) ** 2 / (8 * bend))
