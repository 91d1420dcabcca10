"""The verb that estimates a model's fields from observed curves of the error or the loss.

The estimate is that of least squares on the mean curve. Each run moves it by a linear function of
the run's whole curve, and the spread of those moves gives the standard errors, whatever the
correlations along a run are.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import NumbersLike, choice, flag, integer, on_host, times, warn
from .._base.host import on_device
from .._core.configured import expose_fields
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.state import Numbers, Start
from .._core.step import check_has_runs
from .._core.verbs import Prepared, verb
from .._jax.program import HostProgram
from .._jobs.simulate import simulate
from .._results.base import Judged
from .._results.curve import Curve
from .._results.fitted import Fit
from .._results.optimum import Search
from .._results.replayed import Replay
from .._results.resolution import solve_at_confirmed_order
from .._results.starts import StartLike, single_start
from .._results.status import Status, first_of
from .._simulation.limits import choose_engine
from .._theory.curves import solve_curves
from .._theory.size import check_size
from .._theory.solvers import STEPS_IN_A_SEARCH, Solver, default_solver
from .._user_code.admission import admit_for_theory
from .._user_code.contract import check_loss
from .._user_code.reading import is_traced_call
from .box import TINY, Bounds, Box, check_over, make_box
from .observations import check_observations, with_gaps_filled, with_sampling_noise
from .stream_fit import after_lag, observe_blocks
from .stream_world import SIGNIFICANT, check_world

_MISFIT = 6.0  # standard errors between the curve and the data, above which a fit warns

_QUANTITIES = "error", "loss"
_FEWEST_LOSSES = 8  # of a single curve, whose scatter must show its own sampling noise

# The default `runs`: so many for each observed one that their mean adds little noise of its own.
_LEAST_RUNS, _RUNS_FOR_EACH = 256, 4

# The least squares, in the box's coordinates and in units of the data's norm.
_INSIDE = 1e-6  # the distance of a start from the bounds
_LEAST_SLOPE = 1e-13  # a descent ends on a smaller gradient, so that exact data give all digits
_EQUAL_COSTS, _NO_COST = 1e-6, 1e-20  # relative and absolute; among equal minima the first stays
# A field's effect, or a share of it that other fields cannot cancel, is within the errors of a
# curve's derivatives below these.
_NO_EFFECT, _CANCELS = 1e-9, 1e-6

# The correction for finite N ends once it moves the estimate by less than this share of a standard
# error. It begins only if the bias is that many times the noise of the simulated mean.
_SETTLED, _SIGNIFICANT = 0.25, 3
_MOST_CORRECTIONS = 6  # each leaves only a share of order 1/N of the last one's error

# With this many runs, a deviation is believed down to this share of the typical one.
_MANY_RUNS, _LEAST_DEVIATION = 30, 0.01
_ROUNDING = 1e-12  # a residual that is no misfit even where all runs agree

_ADVICE = {
    Status.diverged: "the curve, or a run simulated for the standard errors, diverges; set bounds",
    Status.not_converged: "the least squares did not converge; set bounds or fit fewer fields",
}


@verb
def fit(
    model: AbstractModel,
    alphas: NumbersLike | Replay,
    errors: NumbersLike | None = None,
    over: str | Sequence[str] = ("delta",),
    *,
    quantity: str = "error",
    N: int | None = None,
    bounds: Bounds | None = None,
    start: StartLike = None,
    runs: int | None = None,
    seed: int = 2**31 - 1,
    scan: bool = True,
    throw: bool = True,
) -> Prepared[Fit]:
    """The values of the fields `over` that best explain `errors`, of shape (T) or (runs, T).

    With `quantity="loss"` they are the losses that the learner has observed, noise included.
    The masked cells of a masked array, and the empty ones of a nullable table, are left out.
    Standard errors come from the spread between the runs given. For a single one they come from
    `runs` that are simulated at its `N`, with that `seed`. Given `N`, the estimate is also
    corrected where the mean of such runs differs significantly from the curve for N → ∞.

    `fit(model, result, over=…)` fits the losses of a `Replay`, which gives N, the start and any
    delay. It refuses a stream that the theory does not describe, such as one whose targets have
    another mean or variance than the model's.

    >>> data = jd.simulate(jd.LVQ(eta=1, delta=0.2), np.arange(20), N=1000, runs=32)
    >>> low, high = fit(jd.LVQ(eta=1), data.alpha, data.error).interval(0.99)["delta"]
    >>> low < 0.2 < high
    True
    """
    stream, lag = alphas if isinstance(alphas, Replay) else None, None
    if stream is not None and errors is not None:  # as in fit(model, result, "delta")
        over, errors = cast(Sequence[str], errors), None
    check_size("fit", model, alphas if stream is None else ())
    model = admit_for_theory(model, over := check_over(over))
    if is_traced_call(model, alphas, errors):
        raise TypeError("fit cannot run under jit, vmap or grad")
    if stream is not None:
        if N is not None or start is not None:
            raise ValueError("a Replay gives its own N and start; leave those out")
        blocks, quantity, N = observe_blocks(model, stream, over), "loss", stream.N
        alphas, errors, start = blocks.alphas, blocks.losses, blocks.start
        lag = np.float64(blocks.lag) if blocks.lag else None
        if over == ("delta",):  # on which the stream's moments do not depend
            check_world([model], stream)
    elif errors is None:
        raise TypeError("fit needs the errors at those alphas, or a Replay in place of both")
    model, is_loss = expose_fields(model, over), choice("quantity", quantity, _QUANTITIES) == "loss"
    if is_loss:
        check_loss(model.at(0.0), 'fit(quantity="loss")')
    box, start = make_box(model, over, bounds), single_start(model, start)
    scan, seed = flag("scan", scan), integer("seed", seed, 0)
    alphas, with_nan = check_observations(times(alphas, start.alpha), errors)
    model.timeline.check(start.alpha, alphas[-1])
    observed = with_gaps_filled(with_nan)
    runs = integer(
        "runs", max(_LEAST_RUNS, _RUNS_FOR_EACH * len(observed)) if runs is None else runs, 2
    )
    is_noisy = is_loss and len(observed) == 1 and N is not None
    if is_noisy and len(alphas) < _FEWEST_LOSSES:
        raise ValueError(
            f"a single curve of losses must have {_FEWEST_LOSSES} or more times, so that its noise "
            f"can be measured, got {len(alphas)}; average over fewer examples for each"
        )
    if N is not None:
        check_has_runs(model)
        N = choose_engine(model, "auto", N, float).N

    solver = default_solver(model, start, alphas[-1])
    solver = dataclasses.replace(solver, max_steps=STEPS_IN_A_SEARCH, adjoint=diffrax.ForwardMode())

    def solve(model: AbstractModel) -> Fit:
        mean = observed.mean(axis=0)
        guess, candidates, ends = _starts_and_ends(model, box, scan)
        observed_at = jnp.asarray(alphas)
        theory = _Theory(model, box, on_host(ends), start, observed_at, solver, quantity, lag)
        best = theory.closest(mean, np.asarray(candidates))
        spread, extra, bias = observed if len(observed) > 1 else None, None, np.zeros(len(alphas))
        if N is not None and best.status == Status.ok:
            size: int = N

            def simulate_at(u: np.ndarray) -> np.ndarray:
                found = simulate(theory.at(u), alphas, N=size, runs=runs, seed=seed, start=start)
                return np.asarray(getattr(after_lag(found, lag), quantity))

            def add_noise(runs: np.ndarray, curve: np.ndarray) -> np.ndarray:
                return with_sampling_noise(runs, mean - curve, seed) if is_noisy else runs

            best, spread, extra, bias = _correct_for_finite_N(
                theory, best, mean, spread, simulate_at, add_noise
            )

        freedom = 0 if spread is None else len(spread) - 1
        # Neighbouring second differences overlap, so they count about half.
        freedom = min(freedom, len(alphas) // 2 - 1) if is_noisy else freedom
        error = _curve_and_slopes(theory, best.u)[2]
        covariance = _mean_covariance(best, spread, len(observed))
        covariance += 0 if extra is None else _mean_covariance(best, extra, len(extra))
        stderr = np.where(best.undetermined, np.inf, np.sqrt(np.diag(covariance)))
        failed = np.nan if best.status else 1.0
        return Fit(
            model=theory.at(best.u * failed),
            code=first_of(otherwise=best.status),
            alpha=theory.alphas,
            error=jnp.asarray(np.asarray(error) * failed),
            loss=jnp.asarray(best.curve * failed) if is_loss else None,
            observed=jnp.asarray(with_nan),
            stderr=on_device(dict(zip(over, stderr * failed, strict=True))),
            covariance=jnp.asarray(covariance * failed),
            misfit=jnp.asarray(_misfit(best.curve + bias - mean, spread, len(observed)) * failed),
            freedom=jnp.asarray(freedom),
            search=Search(
                guess,
                box.low,
                box.high,
                start,
                "least squares",
                (("N", N), ("runs", runs), ("seed", seed), ("scan", scan)),
            ),
            over=over,
        )

    def compare(best: Fit, _: AbstractModel, finer: AbstractModel) -> tuple[Judged, Judged]:
        at_best = with_fields(best.model, order=finer.order)
        found = _curve(at_best, start, best.alpha, solver, lag)
        return best.numbers_to_confirm(), {
            name: getattr(found, name) for name in best.numbers_to_confirm()
        }

    def run() -> Fit:
        if (result := solve_at_confirmed_order(solve, model, start, compare)).ok:
            if stream is not None and over != ("delta",):
                check_world(_plausible_models(result, box), stream)
            _warn_of_doubts(result)
        return result.raise_if_failed(throw, _ADVICE, model)

    return Prepared(run)


class _Best(NamedTuple):
    u: np.ndarray
    curve: np.ndarray
    # The derivative of the fitted fields in the data, of shape (fields, T).
    response: np.ndarray
    undetermined: np.ndarray
    status: Status


class _Theory(NamedTuple):
    model: AbstractModel
    box: Box
    ends: tuple[Numbers, Numbers]  # of the box, in its coordinates
    start: Start
    alphas: Array
    solver: Solver
    quantity: str
    lag: np.float64 | None  # a replay's delay, in units of α

    def at(self, u: Numbers) -> AbstractModel:
        return _place(self.model, self.box, u).model

    def values(self, u: Numbers) -> np.ndarray:
        return np.asarray(_place(self.model, self.box, u).values)

    def closest(self, target: np.ndarray, candidates: np.ndarray) -> _Best:
        """Descends from the first of the candidates, and from the two that fit best."""
        from scipy.optimize import least_squares

        size, cache = np.linalg.norm(target) or 1.0, {}

        def evaluate(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if u.tobytes() not in cache:
                cache[u.tobytes()] = tuple(map(np.asarray, _curve_and_slopes(self, u)[:2]))
            return cache[u.tobytes()]

        def residual(u: np.ndarray) -> np.ndarray:
            curve, slopes = evaluate(u)
            return np.where(np.isfinite(slopes).all(axis=1), (curve - target) / size, np.nan)

        low, high = self.ends
        # Just inside the bounds, where no slope vanishes by symmetry.
        inside = np.clip(candidates, low + _INSIDE, high - _INSIDE)
        costs = np.array([np.sum(residual(u) ** 2) for u in inside])
        found = [
            least_squares(
                residual,
                inside[i],
                lambda u: evaluate(u)[1] / size,  # pyright: ignore[reportArgumentType]
                (low, high),
                gtol=_LEAST_SLOPE,
            )
            for i in dict.fromkeys([0, *np.argsort(costs)[:2]])
            if np.isfinite(costs[i])
        ]
        n, T = len(low), len(target)
        if not found:
            return _Best(inside[0], target, np.zeros((n, T)), np.zeros(n, bool), Status.diverged)
        least = min(one.cost for one in found)
        best = next(one for one in found if one.cost <= least * (1 + _EQUAL_COSTS) + _NO_COST)
        curve, slopes = evaluate(best.x)

        # A direction is flat if the fields' effects cancel along it, or if they have none.
        lengths = np.linalg.norm(slopes, axis=0)
        units = np.where(lengths > _NO_EFFECT * size, 1 / np.maximum(lengths, TINY), 0)
        inverse = np.linalg.pinv(slopes * units, rcond=_CANCELS)
        undetermined = np.diag(inverse @ (slopes * units)) < 1 - _CANCELS
        stretch = np.asarray(_place(self.model, self.box, best.x).stretch)
        status = Status.ok if best.success else Status.not_converged
        return _Best(best.x, curve, (stretch * units)[:, None] * inverse, undetermined, status)


class _Place(NamedTuple):
    """A point of the box."""

    model: AbstractModel
    values: Array
    stretch: Array  # d values / du


# These two are programs since JAX would else compile each of their operations, in every process.
@HostProgram
def _place(model: AbstractModel, box: Box, u: Numbers) -> _Place:
    values = box.values(u)
    return _Place(box.write(model, values), values, box.stretch(values))


@HostProgram
def _starts_and_ends(
    model: AbstractModel, box: Box, scan: bool
) -> tuple[Array, Array, tuple[Array, Array]]:
    """The model's own values; the coordinates of those and of any scan; and the box's ends."""
    guess = jnp.clip(box.read(model), box.low, box.high)
    starts = [box.coordinates(guess), box.grid()] if scan else [box.coordinates(guess)]
    return guess, jnp.vstack(starts), box.ends


def _curve(
    model: AbstractModel, start: Start, alphas: Array, solver: Solver, lag: np.float64 | None
) -> Curve:
    found = solve_curves(model, start, alphas, solver)
    return after_lag(Curve(model=model, alpha=alphas, start=start, options=(), **found), lag)


@HostProgram
def _curve_and_slopes(theory: _Theory, u: Numbers) -> tuple[Array, Array, Array]:
    """The fitted quantity, its derivatives in u, and the error."""

    def curve(values: Array) -> tuple[Array, tuple[Array, Array]]:
        model = theory.box.write(theory.model, values)
        found = _curve(model, theory.start, theory.alphas, theory.solver, theory.lag)
        fitted = getattr(found, theory.quantity)
        return fitted, (fitted, found.error)

    values = theory.box.values(u)
    slopes, (fitted, error) = jax.jacfwd(curve, has_aux=True)(values)
    return fitted, slopes * theory.box.stretch(values), error


def _correct_for_finite_N(
    theory: _Theory,
    best: _Best,
    mean: np.ndarray,
    spread: np.ndarray | None,
    simulate_at: Callable[[np.ndarray], np.ndarray],
    add_noise: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[_Best, np.ndarray, np.ndarray | None, np.ndarray]:
    """Moves the estimate until simulated runs, and not the flow, explain the data.

    Also returns the runs for the standard errors, the simulated runs if they moved the estimate,
    and the simulated mean's distance from the flow. add_noise(runs, their mean) makes simulated
    runs stand for a single observed one.
    """
    count, used = 1 if spread is None else len(spread), None
    for _ in range(_MOST_CORRECTIONS):
        runs = simulate_at(best.u)
        bias = runs.mean(axis=0) - best.curve
        spread_runs = add_noise(runs, best.curve + bias) if spread is None else spread
        if np.isnan(runs).any():
            return best._replace(status=Status.diverged), spread_runs, used, bias
        stderr, noise = (
            np.sqrt(np.diag(_mean_covariance(best, *x)))
            for x in ((spread_runs, count), (runs, len(runs)))
        )
        # A bias that the simulation's own noise could explain is left alone.
        least = np.maximum(_SETTLED * stderr, _SIGNIFICANT * noise if used is None else 0)
        new = theory.closest(mean - bias, best.u[None])
        moved = abs(theory.values(new.u) - theory.values(best.u))
        if np.all((moved <= least) | best.undetermined):
            return best if used is None else new, spread_runs, used, bias
        best, used = new, runs
    return best._replace(status=Status.not_converged), spread_runs, used, bias  # pyright: ignore[reportPossiblyUnboundVariable]


def _mean_covariance(best: _Best, runs: np.ndarray | None, count: int) -> np.ndarray:
    """The covariance of the fields, if they are fitted to the mean of `count` runs like these."""
    if runs is None:
        return np.full((len(best.u),) * 2, np.nan)
    return np.atleast_2d(np.cov(best.response @ runs.T)) / count


def _misfit(residual: np.ndarray, runs: np.ndarray | None, count: int) -> float:
    if runs is None:
        return np.nan
    # A few runs can agree by chance at one time, but not at all times.
    deviations = runs.std(axis=0, ddof=1)
    deviations = np.maximum(
        deviations, np.median(deviations) * (1 if len(runs) < _MANY_RUNS else _LEAST_DEVIATION)
    )
    return np.max(abs(residual) / (deviations / count**0.5 + _ROUNDING))


def _plausible_models(result: Fit, box: Box) -> list[AbstractModel]:
    """The best model, and those with one field at either end of what the data allow."""
    best = np.array([float(result.params[path]) for path in result.over])
    reach = SIGNIFICANT * np.array([float(result.stderr[path]) for path in result.over])
    moves = np.diag(np.where(np.isfinite(reach), reach, 0))
    points = np.clip(np.vstack([best, best + moves, best - moves]), box.low, box.high)
    return [box.write(result.model, jnp.asarray(point)) for point in points]


def _warn_of_doubts(result: Fit) -> None:
    if result.undetermined:
        warn(
            f"the data cannot determine {', '.join(result.undetermined)}: other values explain "
            "them as well, so the standard error is infinite"
        )
    if not result.freedom:
        warn("a single curve gives no standard errors, which are NaN; pass its N, or more runs")
    if result.misfit > _MISFIT:
        few = "; with so few runs that can be chance" if result.freedom < 3 else ""
        warn(
            f"the best curve misses the data by up to {result.misfit:.0f} standard errors, so the "
            f"estimate is not to be trusted; check the other fields and the start, or pass N{few}"
        )
