"""Watches a flow that does not rest, until it can tell what kind of motion that is.

It integrates over windows of time, each twice as long as the last, together with one tangent whose
growth is the largest Lyapunov exponent (Benettin et al., 1980). After each window:

- if the state has come close to an earlier one, `orbits.py` tries to solve for a cycle;
- a tangent that has grown steadily, for very many e-folds, shows chaos;
- a tangent that has not grown over very many turns, in a motion that is as it was in the window
  before, shows that it is quasiperiodic.

Nothing here is differentiated. Distances are in the units of `Chart.scale`.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jaxtyping import Array, Bool, Float, Int

from .._core.flow import fastest_rate
from .._core.model import AbstractModel
from .._jax.trees import select
from .._results.final_motion import Motion
from .._results.status import Status, first_of
from .chart import Chart, Point
from .locate import kick, leading_eigenvalue
from .orbits import Cycle, errors_along, extremes_of, find_cycle, solve_late
from .polish import SINGULAR
from .relax import runaway_extent
from .solvers import Solver
from .stretch import Rider

Scalar = Float[Array, ""]

# The first and the longest window, in units of the flow's fastest time, or of a shorter period.
_FIRST_WINDOW, _LONGEST_WINDOW = 1e3, 3e7
_SOLVER = Solver(rtol=1e-8, atol=1e-10, max_steps=4_000_000)
_LOOSER = 1e-4  # on the errors of the tangent, of whose growth three digits are enough
_KICK = 1e-5  # each window begins with a push, so that no symmetry holds the flow on a saddle

# A window's samples lie in batches, whose means give the standard errors. Each sample is moved
# within its place by a multiple of the golden ratio, so that they keep step with no period.
_BATCHES, _BATCH = 16, 512
_PLACES = np.arange(_BATCHES * _BATCH)
_SHARES = (_PLACES + _PLACES * (math.sqrt(5) - 1) / 2 % 1) / len(_PLACES)
# A return to the last state is sought at these shares of the window before it. They are so dense
# that a period of any length is resolved alike.
_LOOK_BACK = np.geomspace(1e-5, 0.5, 2048)
_MOST_FORCINGS = 32  # under periodic schedules it is sought up to this many periods before
_IN_PHASE = 1e-9  # share of its period, to which a schedule must be where it was

# A state has returned if it is within this share of the motion's width. The share shrinks by this
# factor when the cycle there repels, since the next return may be that of a doubled period.
_RETURNED, _STRICTER = 0.03, 0.3
_REACH = 0.3  # share of the width by which Newton's method may move the state
# A forced cycle may have no width at all. This much is then within its reach.
_LEAST_WIDTH = 1e-3
_AT_REST = 1e-6  # a narrower motion is the solver's own jitter
_NEUTRAL = 1e-9  # share of the fastest rate, up to which an eigenvalue counts as zero

# Chaos needs this many e-folds in a window, and this many standard errors of their rate.
_CHAOTIC_E_FOLDS, _SIGNIFICANT = 150, 6
# Quasiperiodic motion needs this many turns with fewer e-folds than this. Shear alone gives one.
_MANY_TURNS, _FEW_E_FOLDS = 500, 4
_STEADY = 0.02  # and its mean and its spread may change by this share of the spread
_FEW_TURNS, _CLOSELY = 10, 3e-3  # nor may it return within so few turns, and about so closely
_MOST_FAST_PERIODS = 200  # of the fastest schedule in a cycle, which its samples still resolve
_RUNNING = -1  # in place of a status


class Watched(NamedTuple):
    """The findings, which are those of an `Attractor`. x holds at that time."""

    motion: Int[Array, ""]
    error: Scalar
    error_range: Float[Array, "2"]
    error_stderr: Scalar
    period: Scalar
    lyapunov: Scalar
    x: Point
    time: Scalar
    code: Int[Array, ""]


class _Watch(NamedTuple):
    """What passes from one window to the next."""

    found: Watched
    tangent: Point
    length: Scalar
    windows: Int[Array, ""]  # so far
    # The mean and the standard deviation of the last window's states.
    centre: Point
    deviations: Point
    returned: Scalar  # the present value of `_RETURNED`


class _Window(NamedTuple):
    """The samples of a window, and the states from its end backwards with their ages."""

    ts: Float[Array, " samples"]
    points: Float[Array, "samples n"]
    e_folds: Float[Array, " batches"]  # of the tangent
    recent: Float[Array, "back n"]
    ages: Float[Array, " back"]
    tangent: Point
    code: Int[Array, ""]


def periods_of(model: AbstractModel) -> list[Array]:
    return [s.period for s, _ in model.schedules().values() if hasattr(s, "period")]


def watch(model: AbstractModel, chart: Chart, x0: Point, alpha: Scalar, go: Array) -> Watched:
    """The motion from x0 at that α, after which the model is constant or periodic.

    Unless `go` is true, it does nothing.
    """
    periods, now = periods_of(model), model.at(alpha)
    unit = functools.reduce(jnp.minimum, periods, 1 / fastest_rate(now))
    length = functools.reduce(jnp.maximum, [2 * x for x in periods], _FIRST_WINDOW * unit)
    longest = jnp.maximum(_LONGEST_WINDOW * unit, 16 * length)
    limit = runaway_extent(now, chart.extent(x0))

    def next_window(last: _Watch) -> _Watch:
        if periods:  # it ends where the longest period has the phase of α = 0
            forcing, begin = functools.reduce(jnp.maximum, periods), last.found.time
            last = last._replace(length=jnp.ceil((begin + last.length) / forcing) * forcing - begin)
        new = _judge(model, chart, last, _follow_window(model, chart, last, limit))
        gives_up = (new.found.code == _RUNNING) & ~(new.length <= longest)
        code = first_of((gives_up, Status.not_converged), otherwise=new.found.code)
        return new._replace(found=new.found._replace(code=code))

    nan, count = jnp.full((), jnp.nan), jnp.zeros((), int)
    code = first_of((go, _RUNNING), otherwise=Status.not_converged)
    nothing = Watched(count, nan, jnp.full(2, jnp.nan), nan, nan, nan, x0, alpha, code)
    generic = jnp.sin(np.arange(1.0, len(x0) + 1) ** 2)
    first = _Watch(nothing, generic, length, count, x0, nan * x0, jnp.array(_RETURNED))
    return jax.lax.while_loop(lambda x: x.found.code == _RUNNING, next_window, first).found


def _follow_window(model: AbstractModel, chart: Chart, last: _Watch, limit: Scalar) -> _Window:
    begin, length = last.found.time, last.length
    x = last.found.x + kick(model.at(begin), chart, last.found.x, jnp.array(_KICK), last.windows)
    if periods := periods_of(model):
        ages = functools.reduce(jnp.maximum, periods) * np.arange(_MOST_FORCINGS + 1)
    else:
        ages = length * np.append(0, _LOOK_BACK)
    samples = length * _SHARES
    times = begin + jnp.concatenate([samples, jnp.maximum(length - ages, 0)])
    ranking = jnp.argsort(times)

    def rate(now: AbstractModel, x: Point, value: Array, alpha: Scalar) -> Array:
        """The rates of the tangent, which is kept at its length, and of its e-folds."""
        tangent = value[:-1]
        change = jax.jvp(lambda x: chart.flow(now, x, alpha), (x,), (tangent,))[1]
        growth = tangent @ change / (tangent @ tangent)
        return jnp.append(change - growth * tangent, growth)

    first = jnp.append(last.tangent / jnp.linalg.norm(last.tangent), 0)
    rider = Rider(first, rate, norm=lambda error: _LOOSER * optimistix.rms_norm(error))
    path = solve_late(model, chart, _SOLVER, rider, x, times[ranking], limit)
    points, riders = (values[jnp.argsort(ranking)] for values in (path.points, path.riders))
    count = len(samples)
    return _Window(
        ts=times[:count],
        points=points[:count],
        e_folds=jnp.diff(riders[: count + 1 : _BATCH, -1]),
        recent=points[count:],
        ages=jnp.where(ages <= length, ages, jnp.nan),
        tangent=riders[count, :-1],
        code=path.code,
    )


def _judge(model: AbstractModel, chart: Chart, last: _Watch, window: _Window) -> _Watch:
    """What the window shows. The status stays `_RUNNING` if that is not yet clear."""
    x, end, periods = window.recent[0], last.found.time + last.length, periods_of(model)
    scale = chart.scale(model.at(end), x)
    points = window.points / scale
    width = jnp.max(jnp.ptp(points[-len(points) // 4 :], axis=0))
    centre, deviations = jnp.mean(window.points, axis=0), jnp.std(window.points, axis=0)
    spread = jnp.linalg.norm(deviations / scale)

    e_folds = jnp.sum(window.e_folds)
    grows = e_folds > _SIGNIFICANT * _standard_error(window.e_folds) * _BATCHES
    is_chaos = grows & (e_folds > _CHAOTIC_E_FOLDS)
    if periods:
        forcing = functools.reduce(jnp.maximum, periods)
        turns, rests = last.length / forcing, jnp.array(False)
        width = jnp.maximum(width, _LEAST_WIDTH)
        age = _age_of_forced_return(window, scale, periods, last.returned * width)
    else:
        forcing = None
        velocities = jax.lax.map(functools.partial(chart.flow, model), window.points[::_BATCHES])
        turns = last.length * _rms(velocities / scale) / (2 * np.pi * spread)
        rests = (width < _AT_REST) & (window.e_folds[-1] < 1)
        age = _age_of_return(window, scale, last.returned * width)
    change = _rms(jnp.stack([centre - last.centre, deviations - last.deviations]) / scale)
    is_quasiperiodic = (turns > _MANY_TURNS) & (e_folds < _FEW_E_FOLDS)
    is_steady = is_quasiperiodic & (change < _STEADY * spread)
    # A slow spiral, as beside a Hopf point, seems steady too. But it all but closes in every turn.
    is_quasiperiodic = is_steady & ~(age < _FEW_TURNS * last.length / turns)

    cycle = jax.lax.cond(
        jnp.isfinite(age) & (window.code == Status.ok) & ~grows & ~rests,
        lambda: find_cycle(model, chart, x, end, age, _REACH * width, forcing),
        lambda: Cycle.unsolved(x, age),
    )
    kind = jnp.where(is_chaos, Motion.chaos.value, Motion.quasiperiodic.value)
    found = _describe_samples(model, chart, window, kind, e_folds / last.length, end)
    found = select(cycle.attracts, _describe_cycle(cycle, end, is_forced=bool(periods)), found)
    if not periods:
        found = jax.lax.cond(rests, lambda: _describe_point(model, chart, x, end), lambda: found)
        # A point that repels very slowly also seems to rest, so the watch goes on.
        rests &= found.lyapunov <= _NEUTRAL * fastest_rate(model)
    is_too_long = cycle.period > _MOST_FAST_PERIODS * functools.reduce(
        jnp.minimum, periods, jnp.inf
    )
    code = first_of(
        (window.code != Status.ok, window.code),
        (cycle.attracts & is_too_long, Status.inaccurate),
        (rests | cycle.attracts | is_chaos | is_quasiperiodic, Status.ok),
        otherwise=_RUNNING,
    )
    # On a thin torus the state misses its last turn by little, but by more than on a slow spiral.
    may_be_thin = is_steady & (last.returned > _CLOSELY)
    return _Watch(
        found=found._replace(code=code),
        tangent=window.tangent,
        length=2 * last.length,
        windows=last.windows + 1,
        centre=centre,
        deviations=deviations,
        returned=last.returned * jnp.where(cycle.is_solved | may_be_thin, _STRICTER, 1),
    )


def _age_of_return(window: _Window, scale: Point, distance: Scalar) -> Scalar:
    """How long ago the state was last within that distance of where it is now, or NaN.

    That is where it crossed the plane through the last state at right angles to its motion.
    """
    offsets = (window.recent - window.recent[0]) / scale
    heights = -offsets @ offsets[1]
    later, earlier = heights[1:-1], heights[2:]
    share = (later / (later - earlier))[:, None]
    misses = jnp.max(abs((1 - share) * offsets[1:-1] + share * offsets[2:]), axis=1)
    ages = (1 - share[:, 0]) * window.ages[1:-1] + share[:, 0] * window.ages[2:]
    return _least_where((earlier < 0) & (later >= 0) & (misses < distance), ages)


def _age_of_forced_return(
    window: _Window, scale: Point, periods: list[Array], distance: Scalar
) -> Scalar:
    """The same under periodic schedules, all of which must have returned too."""
    misses = jnp.max(abs(window.recent[1:] - window.recent[0]) / scale, axis=1)
    turns = window.ages[1:, None] / jnp.stack(periods)
    in_phase = jnp.all(abs(turns - jnp.round(turns)) < _IN_PHASE, axis=1)
    return _least_where(in_phase & (misses < distance), window.ages[1:])


def _least_where(holds: Bool[Array, " n"], values: Float[Array, " n"]) -> Scalar:
    return jnp.nanmin(jnp.where(holds, values, jnp.nan))


def _describe_samples(
    model: AbstractModel, chart: Chart, window: _Window, kind: Array, lyapunov: Scalar, end: Scalar
) -> Watched:
    # The first batch still shows the push.
    errors = errors_along(model, chart, window.points[_BATCH:], window.ts[_BATCH:])
    return Watched(
        motion=kind.astype(int),
        error=jnp.mean(errors),
        error_range=jnp.stack([jnp.min(errors), jnp.max(errors)]),
        error_stderr=_standard_error(jnp.mean(errors.reshape(-1, _BATCH), axis=1)),
        period=jnp.full((), jnp.nan),
        lyapunov=lyapunov,
        x=window.recent[0],
        time=end,
        code=first_of(),
    )


def _describe_cycle(cycle: Cycle, end: Scalar, is_forced: bool) -> Watched:
    return Watched(
        motion=jnp.array(Motion.cycle.value, int),
        error=jnp.mean(cycle.errors),
        error_range=extremes_of(cycle.errors),
        error_stderr=jnp.zeros(()),
        period=cycle.period,
        # A push along a free cycle neither grows nor decays.
        lyapunov=jnp.log(cycle.multiplier) / cycle.period if is_forced else jnp.zeros(()),
        x=cycle.x,
        time=end,
        code=first_of(),
    )


def _describe_point(model: AbstractModel, chart: Chart, x: Point, end: Scalar) -> Watched:
    """The fixed point next to x, as after chaos that has died out. One step of Newton's will do."""
    J, slope = jax.jacfwd(lambda x: (chart.flow(model, x),) * 2, has_aux=True)(x)
    x -= jnp.linalg.lstsq(J, slope, SINGULAR)[0]
    error = errors_along(model, chart, x[None], end[None])[0]
    return describe_rest(error, leading_eigenvalue(J).real, x, end)


def describe_rest(error: Scalar, lyapunov: Scalar, x: Point, time: Scalar) -> Watched:
    return Watched(
        motion=jnp.array(Motion.point.value, int),
        error=error,
        error_range=jnp.stack([error, error]),
        error_stderr=jnp.zeros(()),
        period=jnp.full((), jnp.nan),
        lyapunov=lyapunov,
        x=x,
        time=time,
        code=first_of(),
    )


def _standard_error(batches: Float[Array, " batches"]) -> Scalar:
    """The standard error of the mean of the batches."""
    return jnp.std(batches, ddof=1) / math.sqrt(len(batches))


def _rms(vectors: Float[Array, "samples n"]) -> Scalar:
    return jnp.sqrt(jnp.mean(jnp.sum(vectors**2, axis=1)))
