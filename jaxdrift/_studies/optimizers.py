"""Which optimiser tracks best, each with the settings that suit the world."""

from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Claim, Study, agreement, claim, deviations

# One noisy unit, so that plateaus play no part. It begins with its teacher's length.
_LEARNER, _START = jd.SCM(1, K=1, M=1, noise_std=0.3), jd.State([[0.9]], [[1]])
_ALPHAS = np.linspace(0, 400, 801)
_WORLDS = {
    "random drift": {"delta": 0.005},
    "rotation": {"delta": 0.02, "drift": "rotation"},
    "switches": {"switches": [jd.Switch(alpha, 0.5) for alpha in (100, 200, 300)]},
}
_PLAIN = "plain descent"
_MEMORY = {"optimizer.memory": (0.1, 100)}
# Each optimiser, with the bounds of its parameters.
_OPTIMIZERS = {
    _PLAIN: (None, {}),
    "momentum": (jd.Momentum(1), _MEMORY),
    "averaging": (jd.Averaging(1, 0.1), _MEMORY | {"optimizer.pull": (0, 10)}),
    "feedback": (jd.Feedback(1, 0.3), _MEMORY | {"optimizer.power": (0, 1)}),
    "spherical": (jd.Spherical(), {}),
}
_WORTHWHILE = 0.01  # a smaller share of the error counts as no gain


def _mean_error(model: jd.SCM) -> Any:
    return jd.integrate(model, _ALPHAS, start=_START).error.mean()


def _tune(world: str, name: str) -> jd.Optimum:
    optimizer, bounds = _OPTIMIZERS[name]
    model, bounds = (
        _LEARNER.replace(optimizer=optimizer, **_WORLDS[world]),
        {"eta": (0.01, 30), **bounds},
    )
    goal: dict[str, Any] = {"objective": _mean_error} if model.switches else {"start": _START}
    return jd.optimize(model, list(bounds), bounds=bounds, scan=False, **goal)


def _verdict(name: str, best: dict[str, dict[str, jd.Optimum]]) -> Claim:
    gains = {
        world: float(1 - optima[name].value / optima[_PLAIN].value)
        for world, optima in best.items()
    }
    words = (
        f"{gain:.0%} less error under {world}" if gain > _WORTHWHILE else f"no gain under {world}"
        for world, gain in gains.items()
    )
    return claim(
        f"{name.capitalize()} tracks better than plain descent",
        ", ".join(words),
        *(gain > _WORTHWHILE for gain in gains.values()),
    )


def optimizers() -> Study:
    best = {world: {name: _tune(world, name) for name in _OPTIMIZERS} for world in _WORLDS}
    models = [best["switches"][name].model for name in (_PLAIN, "feedback")]
    curves = [jd.integrate(model, _ALPHAS, start=_START) for model in models]
    runs = jd.simulate(models[1], _ALPHAS[5::20], N=1000, runs=32, start=_START)

    def draw(*axes: Axes) -> None:
        for ax, (world, optima) in zip(axes, best.items(), strict=False):
            bars = ax.barh(list(optima), [float(x.value) for x in optima.values()], color="0.7")
            ax.bar_label(bars, fmt="%.5f", label_type="center")
            ax.axvline(float(optima[_PLAIN].value), color="k", linestyle=":")
            ax.invert_yaxis()
            mean = "mean" if world == "switches" else "asymptotic"
            ax.set(title=world, xlabel=rf"least {mean} $\epsilon_g$")
        jd.plot.curves(
            *curves, runs, ax=axes[3], labels=[_PLAIN, "feedback", "32 runs, $N$ = 1000"]
        )
        axes[3].set(yscale="log", title="switches")

    def row(name: str, optimum: jd.Optimum) -> xarray.Dataset:
        values = {"error": optimum.value, **optimum.params}
        return xarray.Dataset(
            {k: ("optimizer", [float(x)]) for k, x in values.items()}, {"optimizer": [name]}
        )

    series = [(world, row(*each)) for world, optima in best.items() for each in optima.items()]
    claims = [_verdict(name, best) for name in _OPTIMIZERS if name != _PLAIN]
    claims.append(agreement("feedback, 32 runs, N = 1000", deviations(curves[1], runs)))
    return Study(series, (2, 2), draw, claims)
