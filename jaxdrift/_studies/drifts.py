"""How the least error grows with δ, for each kind of drift."""

import numpy as np
import xarray
from matplotlib.axes import Axes
from scipy.special import ndtr

import jaxdrift as jd

from .study import Study, claim

_DRIFTS = {
    "random": "random",
    "anchored": jd.Anchored(0.5),
    "rotation": "rotation",
    "adversarial": "adversarial",
}
# Each learner, its error without drift, and the exponents that a balance of lag and noise gives.
# Lag adds δ/η to the error behind a diffusing teacher, and (δ/η)² behind a steadily moving one.
# LVQ's own noise adds η; the erf machine's noise vanishes with its error.
_LEARNERS = {
    "LVQ1": (jd.LVQ(0.3), ndtr(-1), (1 / 2, 1 / 2, 2 / 3, 2 / 3)),
    "erf": (jd.SCM(1), 0.0, (1, 1, 2, 2)),
}


def drifts() -> Study:
    deltas, found, claims = np.geomspace(2e-4, 0.02, 7), [], []
    for learner, (model, floor, exponents) in _LEARNERS.items():
        for (name, drift), expected in zip(_DRIFTS.items(), exponents, strict=True):
            world = model.replace(drift=drift)
            best = [jd.optimize(world.replace(delta=x), "eta", scan=False) for x in deltas]
            excess = np.array([one.value for one in best]) - floor
            exponent = np.polyfit(np.log(deltas[:3]), np.log(excess[:3]), 1)[0]
            columns = {"excess_error": excess, "best_eta": [one.params["eta"] for one in best]}
            labels = {"delta": deltas, "learner": learner, "drift": name, "exponent": exponent}
            found.append(xarray.Dataset({k: ("delta", x) for k, x in columns.items()}, labels))
            claims.append(
                claim(
                    f"Under weak {name} drift {learner}'s least error grows like δ^{expected:.2g}",
                    f"the exponent is {exponent:.3f} for δ from {deltas[0]:g} to {deltas[2]:.2g}",
                    abs(exponent / expected - 1) < 0.05,
                )
            )

    def draw(*axes: Axes) -> None:
        for learner, top, bottom in zip(_LEARNERS, axes[:2], axes[2:], strict=True):
            tables = [data for data in found if data.learner == learner]
            for data, style in zip(tables, ("o-", "s--", "D-.", "^:"), strict=True):
                label = rf"{data.drift.item()}, $\delta^{{{data.exponent.item():.2f}}}$"
                top.loglog(deltas, data.excess_error, style, markersize=4, label=label)
                bottom.semilogx(deltas, data.best_eta, style, markersize=4)
            top.set(title=learner, ylabel=r"least $\epsilon_g^\infty$, less that at $\delta$ = 0")
            top.legend(fontsize="small")
            bottom.set(xlabel=r"$\delta$", ylabel=r"best $\eta$")

    return Study([("optimum", data) for data in found], (2, 2), draw, claims)
