"""Which LVQ rule tracks a drift best, when each has its own best learning rate and decay."""

import functools

import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Study


def lvq_rules() -> Study:
    rules = ["lvq1", "lvq+", "lvq+-", "lfm", jd.RSLVQ(1)]
    # At γ = 0 some rules have a continuum of fixed points, and no derivative in γ.
    tuned = functools.partial(jd.optimize, bounds={"eta": (1e-2, 10), "gamma": (1e-4, 10)})
    over = {"rule": rules, "prior": [0.5, 0.7], "delta": np.geomspace(0.003, 1, 8)}
    best = jd.sweep(tuned, jd.LVQ(eta=1, gamma=0.1), over).rename(value="error")
    best = best.assign_coords(rule=[*rules[:-1], "RSLVQ, s = 1"])
    table = best[["error", "best_eta", "best_gamma", "status"]]
    # Where several rules are as good as the best to 10⁻⁴, all of them count.
    table["is_best"] = table.error <= table.error.min("rule") * (1 + 1e-4)

    def draw(*axes: Axes) -> None:
        for top, bottom, prior in zip(axes[:2], axes[2:], best.prior.values, strict=True):
            errors = best.error.sel(prior=prior)
            jd.plot.sweep(xarray.Dataset({"error": errors}), ax=top, lines=True)
            top.set(
                title=f"$p_1$ = {prior}", ylabel=r"$\epsilon_g^\infty$ at the best $\eta$, $\gamma$"
            )
            excess = xarray.Dataset({"excess over the best rule": errors - errors.min("rule")})
            jd.plot.sweep(excess, ax=bottom, lines=True).set_yscale("symlog", linthresh=1e-3)
            bottom.set_ylim(bottom=-1e-4)
            bottom.legend().remove()

    return Study([("optimum", table)], (2, 2), draw, [])
