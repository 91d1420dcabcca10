"""What a third and a fourth prototype gain under drift, if one cluster is wider than the other."""

import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Study, agreement, claim, deviations

# The wide cluster has the label 0.
_LABELS = {
    "1 + 1": (0, 1),
    "2 + 1": (0, 0, 1),
    "1 + 2": (0, 1, 1),
    "3 + 1": (0, 0, 0, 1),
}
_DELTAS, _SHOWN = np.geomspace(0.003, 0.3, 5), 2
_BOUNDS = {"eta": (0.01, 10), "gamma": (1e-4, 2)}
_WORTHWHILE = 0.01  # a smaller share of the error counts as no gain


def _tune(labels: tuple[int, ...]) -> list[jd.Optimum]:
    model = jd.Prototypes(1, labels=labels, variances=(1, 0.25))
    guesses = (model.replace(eta=3 * delta**0.5, delta=delta, gamma=delta / 2) for delta in _DELTAS)
    return [jd.optimize(x, list(_BOUNDS), bounds=_BOUNDS) for x in guesses]


def prototypes() -> Study:
    best = {name: _tune(labels) for name, labels in _LABELS.items()}
    errors = {name: np.array([one.value for one in optima]) for name, optima in best.items()}
    alphas, pairs = np.linspace(0, 100, 201), {}
    for name in "1 + 1", "2 + 1", "3 + 1":
        model = best[name][_SHOWN].model
        pairs[name] = jd.integrate(model, alphas), jd.simulate(model, alphas[::20], N=2000, runs=32)

    def draw(least: Axes, course: Axes) -> None:
        for (name, values), style in zip(errors.items(), ("o-", "s--", "x:", "^-."), strict=True):
            least.semilogx(_DELTAS, values, style, markersize=4, label=name)
        least.set(xlabel=r"$\delta$", ylabel=r"least $\epsilon_g^\infty$")
        least.legend(title="for the wide + the narrow cluster", fontsize="small")
        for name, pair in pairs.items():
            jd.plot.curves(*pair, ax=course, labels=[name, ""])
        course.set(title=rf"$\delta$ = {_DELTAS[_SHOWN]:g}; 32 runs, $N$ = 2000", ylim=(0.14, 0.26))

    def gains(statement: str, more: str, fewer: str) -> tuple[str, str, np.ndarray]:
        gain = 1 - errors[more] / errors[fewer]
        words = (f"{-x:+.1%} at δ = {d:.2g}" for x, d in zip(gain[::2], _DELTAS[::2], strict=True))
        return statement, "the error changes by " + ", ".join(words), gain > _WORTHWHILE

    found = [
        gains("A third prototype gains, for the wide cluster", "2 + 1", "1 + 1"),
        gains("A third prototype gains, for the narrow cluster", "1 + 2", "1 + 1"),
        gains("A fourth prototype gains more, for the wide cluster", "3 + 1", "2 + 1"),
    ]
    claims = [claim(statement, computed, *parts) for statement, computed, parts in found]
    z = np.concatenate([deviations(*pair) for pair in pairs.values()])
    claims.append(agreement("32 runs, N = 2000", z))

    def table(name: str) -> xarray.Dataset:
        columns = {f"best_{path}": [one.params[path] for one in best[name]] for path in _BOUNDS}
        data = {k: ("delta", np.array(x)) for k, x in ({"error": errors[name]} | columns).items()}
        return xarray.Dataset(data, {"delta": _DELTAS})

    return Study([(name, table(name)) for name in _LABELS], (1, 2), draw, claims)
