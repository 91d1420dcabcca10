"""Figures 4 and 5 of Straat et al., Entropy 20, 775 (2018): the erf machine under drift."""

import numpy as np
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Study, claim, numbers, with_rates


def fig4() -> Study:
    alphas = np.linspace(0, 800, 201)
    models = [jd.SCM(eta=0.5, delta=delta) for delta in (0, 0.005, 0.03)]
    curves = [jd.integrate(model, alphas) for model in models]
    start = jd.RandomStart(models[0].start().Q)
    runs = [
        jd.simulate(model, alphas[::5], N=500, runs=64, start=start, seed=number)
        for number, model in enumerate(models)
    ]
    ends = jd.sweep(jd.asymptote, models[0], {"delta": [0.005, 0.03]})

    def draw(left: Axes, right: Axes) -> None:
        jd.plot.curves(*curves, *runs, ax=left, errorbars="sem").set_ylim(-0.002, 0.075)
        for each, line in zip(runs, left.lines, strict=False):
            band = np.quantile(each.error, [0.1, 0.9], axis=0)
            left.fill_between(each.alpha, *band, color=line.get_color(), alpha=0.2, linewidth=0)
        left.legend(fontsize="x-small", ncols=2)
        left.set_title("shaded: the middle 80% of the runs", fontsize="medium")
        for curve, line in zip(curves, left.lines, strict=False):
            both = right.plot(
                alphas, curve.R[:, 0], color=line.get_color(), ls=line.get_linestyle()
            )
            both[0].set_label(line.get_label())
        right.set(xlabel=r"$\alpha$", ylabel="$R_{11}$ (upper) and $R_{12}$ (lower)")
        right.legend(fontsize="small")

    weak, strong = ends.specialization.values
    specialises = claim(
        "The erf machine specialises at δ = 0.005 and not at 0.03",
        f"final specialisation {weak:.3f} and {strong:.3f}",
        weak > 0.1,
        strong < 1e-6,
    )
    series = [("theory", numbers(curve)) for curve in curves]
    return Study(
        series + [("simulation", numbers(run)) for run in runs], (1, 2), draw, [specialises]
    )


def fig5() -> Study:
    model = jd.SCM(eta=0.5, delta=0.015)
    axes = {"delta": np.linspace(0, 0.04, 161), "gamma": np.linspace(0, 0.02, 161)}
    grids = {
        (verb.__name__, field): jd.sweep(verb, model, {field: values})
        for verb in (jd.asymptote, jd.plateau)
        for field, values in axes.items()
    }

    def draw(left: Axes, right: Axes) -> None:
        for (name, field), grid in grids.items():
            jd.plot.sweep(grid, ax=left if field == "delta" else right, label=name)
        for ax in left, right:
            ax.locator_params("x", nbins=5)
        left.set_title(r"erf, $\eta = 0.5$, $\gamma = 0$")
        right.set_title(r"erf, $\eta = 0.5$, $\delta = 0.015$")

    small = grids["asymptote", "delta"].error[1:5]
    exponent = np.polyfit(np.log(small.delta), np.log(small), 1)[0]
    decay = grids["asymptote", "gamma"]
    lost = decay.gamma[decay.specialization < 1e-6]
    claims = [
        claim(
            "The erf machine's error is linear in small δ",
            f"as δ^{exponent:.3f} for δ from 0.00025 to 0.001",
            abs(exponent - 1) < 0.05,
        ),
        claim(
            "Some decay lowers the final error, and too much prevents specialisation "
            "(erf, η = 0.5, δ = 0.015)",
            f"{decay.error[0]:.5f} at γ = 0 and {decay.error.min():.5f} at "
            f"γ = {decay.error.idxmin():.4f}; unspecialised from γ = {lost.min():.4f}",
            decay.error.min() < decay.error[0],
            lost.size > 0,
        ),
    ]
    series = [
        (name, with_rates(grid, model, "error", "specialization"))
        for (name, _), grid in grids.items()
    ]
    return Study(series, (1, 2), draw, claims)
