"""Power laws of the error, for inputs whose eigenvalues fall like j^(−a).

A linear unit learns mode j by the time 1/(ηλ_j), so the modes that are left hold an error
∝ (ηα)^(−κ), with κ = 1 − 1/a. Under drift the time that it has is 1/δ, which leaves (δ/η)^κ. Label
noise adds a term ∝ η, and at the best η both that and the error grow like δ^(κ/(1 + κ)).
"""

import itertools
import warnings
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

import jaxdrift as jd

from .study import Study, claim

_N, _DECAYS = 10**6, (1.5, 2, 3)
_ALPHAS, _DELTAS = np.geomspace(1e-7, 10, 41), np.geomspace(1e-3, 1, 7)
_FITTED = slice(20, 31)  # α from 0.001 to 0.1: many modes have been learnt, and many have not
_UNITS = {"erf": "-", "relu": "--"}
# Each quantity's axis, and its symbol.
_PANELS = {
    "error": ("alpha", r"$\epsilon_g$ without drift"),
    "least_error": ("delta", r"least $\epsilon_g^\infty$"),
    "best_eta": ("delta", r"best $\eta$"),
}


def scaling_laws() -> Study:
    found, claims = [], []
    for unit, a in itertools.product(_UNITS, _DECAYS):
        kappa = 1 - 1 / a
        exact = -kappa, kappa / (1 + kappa), kappa / (1 + kappa)
        tables = [
            _fit_exponent(name, y, unit=unit, decay=a, exact_exponent=power)
            for name, y, power in zip(_PANELS, _laws(unit, a), exact, strict=True)
        ]
        fitted = np.array([data.exponent for data in tables])
        claims.append(
            claim(
                f"For a = {a:g} the {unit} unit has the linear unit's exact exponents, "
                "α^{:.3f} for the error, δ^{:.3f} for the least error and δ^{:.3f} for the best "
                "η".format(*exact),
                "{:.3f}, {:.3f} and {:.3f}".format(*fitted),
                *(abs(fitted / exact - 1) < 0.1),
            )
        )
        found += zip(_PANELS, tables, strict=True)

    def draw(*axes: Axes) -> None:
        for (name, (axis, symbol)), ax in zip(_PANELS.items(), axes, strict=True):
            for data in (data for quantity, data in found if quantity == name):
                unit, a = data.unit.item(), data.decay.item()
                label = f"{unit}, a = {a:g}: {data.exponent.item():.2f}"
                label += f" ({data.exact_exponent.item():.2f})"
                style = f"C{_DECAYS.index(a)}{_UNITS[unit]}"
                ax.loglog(data[axis], data[name], style, label=label)
            ax.set(xlabel=f"$\\{axis}$", ylabel=symbol)
            ax.legend(fontsize="x-small", title="exponent (linear unit)", title_fontsize="x-small")
        axes[0].axvspan(*_ALPHAS[_FITTED][[0, -1]], color="0.93")

    return Study(found, (1, 3), draw, claims)


def _laws(activation: str, a: float) -> tuple[Any, Any, Any]:
    with warnings.catch_warnings():
        # The warning is about runs, which stray where few modes matter. Here is theory alone.
        warnings.filterwarnings("ignore", "the spectrum of")
        spectrum = jd.Spectrum.power_law(a, _N)
    model = jd.SCM(0.5, K=1, M=1, activation=activation, spectrum=spectrum)
    curve = jd.integrate(model, _ALPHAS, start=jd.State([[0]], [[0.01]]), solver="stiff", rtol=1e-7)
    noisy, bounds = model.replace(noise_std=0.5, eta=0.01), {"eta": (1e-6, 1)}
    best = [jd.optimize(noisy.replace(delta=x), "eta", scan=False, bounds=bounds) for x in _DELTAS]
    return curve.error, [one.value for one in best], [one.params["eta"] for one in best]


def _fit_exponent(name: str, values: ArrayLike, **labels: object) -> xarray.Dataset:
    axis, y = _PANELS[name][0], np.array(values)
    x, window = (_ALPHAS, _FITTED) if axis == "alpha" else (_DELTAS, slice(None))
    exponent = np.polyfit(np.log(x[window]), np.log(y[window]), 1)[0]
    return xarray.Dataset({name: (axis, y)}, {axis: x, "exponent": exponent, **labels})
