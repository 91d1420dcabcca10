"""How closely each optimiser tracks a drifting linear teacher, beside the best that can be done."""

import functools
from collections.abc import Mapping

import numpy as np
import optax
import scipy.optimize
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Claim, Study, claim

_N, _NOISE, _BANDS, _RUNS = 256, 0.3, 8, 8
_DELTAS = np.geomspace(0.003, 0.3, 5)
_LEARNER = jd.SCM(0.3, K=1, M=1, activation="linear", noise_std=_NOISE, gamma=0.01)
_START = jd.State([[0.9]], [[0.9]])
# The runs' error is averaged over these times, by which the slowest band has settled.
_ALPHAS = np.linspace(80, 160, 81)
_PLAIN, _ADAM, _SIGNS, _BOUND = "plain descent", "Adam", "sign descent", "Kalman filter"
_MEMORY = {"optimizer.memory": (0.05, 100)}
# Each optimiser that has a flow, with the bounds of its own numbers.
_OPTIMIZERS = {
    _PLAIN: (None, {}),
    "momentum": (jd.Momentum(0.3), _MEMORY),
    "averaging": (jd.Averaging(0.3, pull=1), _MEMORY | {"optimizer.pull": (0, 20)}),
    _ADAM: (jd.RMSprop(2), {}),  # its memory has no effect on a fixed point
}
_WORTHWHILE = 0.01  # a smaller share of the error counts as no gain
_FINITE_N = 0.05  # the share by which runs at this N may miss the limit N → ∞


def _inputs() -> dict[str, jd.Spectrum]:
    """White inputs are written with the same bands, so that both share their compiled programs."""
    law = jd.Spectrum.power_law(1, _N, bands=_BANDS)
    sizes = np.round(_N * np.asarray(law.shares().fractions))
    sizes[sizes.argmax()] += _N - sizes.sum()
    return {
        "white inputs": jd.Spectrum(np.ones(law.count), sizes),
        "power law": jd.Spectrum(law.variances, sizes),
    }


def _tune(model: jd.SCM, name: str) -> jd.Optimum:
    optimizer, own = _OPTIMIZERS[name]
    bounds = {"eta": (0.001, 30), "gamma": (0, 10), **own}
    model = model.replace(optimizer=optimizer, eta=0.1)
    return jd.optimize(model, list(bounds), bounds=bounds, start=_START, scan=False)


def _sign_descent(model: jd.SCM) -> tuple[float, jd.SCM]:
    """The least error of sign descent for N → ∞, and the model that has it.

    A coordinate of variance λ is pulled to its teacher at the rate (2/π) η √λ/σ, where σ² is the
    residual's variance, and its steps have the variance η² whatever the error is.
    """
    variances, fractions, _ = map(np.asarray, model.spectrum.shares())

    def error(logs: np.ndarray) -> float:
        eta, gamma = np.exp(logs)

        def excess(error: float) -> float:
            pull = 2 / np.pi * eta * np.sqrt(variances / (2 * error + _NOISE**2))
            R = pull / (pull + float(model.delta) + gamma)
            Q = (2 * pull * R + eta**2) / (2 * (pull + gamma))
            return fractions @ (variances * (Q - 2 * R + 1)) / 2 - error

        return float(scipy.optimize.brentq(excess, 0, 1e6))  # pyright: ignore[reportArgumentType]

    best = scipy.optimize.minimize(error, np.log([0.1, float(model.delta)]), method="Nelder-Mead")
    return best.fun, model.replace(eta=np.exp(best.x[0]), gamma=np.exp(best.x[1]))


def _simulate_late_error(
    model: jd.AbstractModel, optimizer: optax.GradientTransformation
) -> tuple[float, float]:
    """The late mean error of runs with an Optax transformation, and its standard error."""
    runs = jd.simulate(model.replace(optimizer=optimizer), _ALPHAS, N=_N, runs=_RUNS, start=_START)
    means = np.asarray(runs.error).mean(axis=1)
    return means.mean(), means.std(ddof=1) / _RUNS**0.5


def _cell(
    real: Mapping[str, optax.GradientTransformation], spectrum: jd.Spectrum, delta: float
) -> xarray.Dataset:
    model = _LEARNER.replace(spectrum=spectrum, delta=delta)
    optima = {name: _tune(model, name) for name in _OPTIMIZERS}
    best = {name: (float(x.value), x.model) for name, x in optima.items()}
    best[_SIGNS] = _sign_descent(model)
    rows = {_BOUND: {"error": float(jd.kalman_bound(model))}}
    for name, (error, tuned) in best.items():
        settings = (
            optima[name].params if name in optima else {"eta": tuned.eta, "gamma": tuned.gamma}
        )
        rows[name] = {"error": error} | {path: float(x) for path, x in settings.items()}
        if name in real:
            rows[name] |= dict(
                zip(("runs", "runs_sem"), _simulate_late_error(tuned, real[name]), strict=True)
            )
    each = [xarray.Dataset(row).expand_dims(optimizer=[name]) for name, row in rows.items()]
    return xarray.concat(each, "optimizer", data_vars="all").expand_dims(delta=[delta])


def _comparison(name: str, tables: dict[str, xarray.Dataset]) -> Claim:
    errors = {inputs: table.error for inputs, table in tables.items()}
    ratios = {k: x.sel(optimizer=name) / x.sel(optimizer=_PLAIN) for k, x in errors.items()}
    words = (f"{x.min():.2f} to {x.max():.2f} times its error on {k}" for k, x in ratios.items())
    return claim(
        f"{name[0].upper()}{name[1:]} tracks better than plain descent",
        ", ".join(words),
        *(x.min() < 1 - _WORTHWHILE for x in ratios.values()),
    )


def tracking() -> Study:
    real = {_ADAM: optax.adam(1.0, b2=1 - 1 / (2 * _N)), _SIGNS: optax.sign_sgd(1.0)}
    tables = {
        name: xarray.concat(list(map(functools.partial(_cell, real, spectrum), _DELTAS)), "delta")
        for name, spectrum in _inputs().items()
    }

    def draw(*axes: Axes) -> None:
        for column, (inputs, table) in enumerate(tables.items()):
            bound = table.error.sel(optimizer=_BOUND)
            for ax, unit in (axes[column], 1), (axes[2 + column], bound):
                ax.plot(_DELTAS, bound / unit, color="0.6", linewidth=4, label=_BOUND)
                for name, dashes in zip(
                    [*_OPTIMIZERS, _SIGNS], ["-", "--", "-.", ":", "-"], strict=True
                ):
                    row = table.sel(optimizer=name) / unit
                    (line,) = ax.plot(_DELTAS, row.error, dashes, label=name)
                    ax.errorbar(
                        _DELTAS, row.runs, row.runs_sem, fmt="o", mfc="white", c=line.get_color()
                    )
                ax.set(xscale="log", xlabel=r"$\delta$", title=inputs)
            axes[column].set(yscale="log", ylabel=r"least $\epsilon_g$")
            axes[2 + column].set(ylabel="over the Kalman filter's")
        axes[2].legend(loc="center", ncols=2, fontsize="small", title=f"dots: Optax at $N$ = {_N}")

    both = xarray.concat(list(tables.values()), "inputs")
    over_bound = both.error.drop_sel(optimizer=_BOUND) / both.error.sel(optimizer=_BOUND)
    misses = abs(both.runs - both.error) / both.error
    claims = [_comparison(name, tables) for name in [*_OPTIMIZERS, _SIGNS][1:]]
    claims += [
        claim(
            "No optimiser beats the Kalman filter",
            f"their errors are {over_bound.min():.2f} to {over_bound.max():.2f} times its",
            over_bound.min() > 1,
        ),
        claim(
            f"Optax's Adam and sign descent at N = {_N} have the errors of N → ∞",
            f"they differ by {misses.median():.1%} in the median, and {misses.max():.1%} at most",
            misses.median() < _FINITE_N,
            misses.max() < _FINITE_N,
        ),
    ]
    return Study(list(tables.items()), (2, 2), draw, claims)
