"""Figures 1 to 3 of Straat et al., Entropy 20, 775 (2018): LVQ1 under drift."""

import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Study, agreement, claim, deviations, numbers, with_rates

_ALPHAS = np.linspace(0, 20, 201)


def fig1() -> Study:
    model = jd.LVQ(eta=0, offset=1.5, variances=(0.64, 1.44), prior=0.4)
    stream = jd.sample(model, N=200, examples=500)
    labels, B = np.asarray(stream.targets), np.asarray(stream.B)
    chosen = np.concatenate([np.flatnonzero(labels == 0)[:120], np.flatnonzero(labels == 1)[:180]])
    inputs, labels = np.asarray(stream.inputs)[chosen], labels[chosen]
    planes = {"B": B, "w": np.linalg.qr(np.random.default_rng(0).normal(size=(200, 2)))[0].T}

    def draw(*axes: Axes) -> None:
        for ax, (name, plane) in zip(axes, planes.items(), strict=True):
            for label, (marker, colour) in enumerate([("^", "#0072B2"), ("s", "#D55E00")]):
                face = "none" if label else colour
                points = plane @ inputs[labels == label].T
                ax.plot(*points, marker, color=colour, mfc=face, ms=4, label=f"class {label + 1}")
                ax.plot(*plane @ (1.5 * B[label]), marker, color=colour, mec="k", ms=12, zorder=3)
            ax.set(xlabel=rf"${name}_1 \cdot \xi$", ylabel=rf"${name}_2 \cdot \xi$", aspect="equal")
            ax.set(xlim=(-5, 5), ylim=(-4, 6))
        axes[0].set_title("on the cluster centres")
        axes[1].set_title("on a random plane")
        axes[1].legend(fontsize="small")

    columns = {
        f"{name}_{i + 1}": inputs @ plane[i] for name, plane in planes.items() for i in (0, 1)
    }
    table = xarray.Dataset({k: ("example", v) for k, v in ({"label": labels} | columns).items()})
    return Study([("inputs", table)], (1, 2), draw, [])


def fig2() -> Study:
    model = jd.LVQ(eta=1, delta=1)
    curves = [jd.integrate(model.replace(eta=eta), _ALPHAS) for eta in (0.5, 1, 2, 5)]
    runs = jd.simulate(model, _ALPHAS[::10], N=1000, runs=25)
    over = {"delta": [0, 0.01, 0.1, 0.5, 1], "eta": np.geomspace(1e-3, 30, 120)}
    ends = jd.sweep(jd.asymptote, model, over)

    def draw(left: Axes, right: Axes) -> None:
        jd.plot.curves(*curves, runs, ax=left).set_title(r"$\delta = 1$")
        jd.plot.sweep(ends, ax=right, lines=True).set_ylabel(r"$\epsilon_g^\infty$")

    series = [("theory", numbers(curve)) for curve in curves]
    series += [("simulation", numbers(runs)), ("asymptote", with_rates(ends, model, "error"))]
    return Study(
        series, (1, 2), draw, [agreement("LVQ1, 25 runs, N = 1000", deviations(curves[1], runs))]
    )


def fig3() -> Study:
    model = jd.LVQ(eta=2, delta=1)
    deltas = np.concatenate([[0, 1e-4, 1e-3], np.linspace(0.005, 0.1, 20)])
    best = jd.sweep(lambda model: jd.optimize(model, "eta"), model, {"delta": deltas})
    error = best.value.values
    curves = [jd.integrate(model.replace(gamma=gamma), _ALPHAS / 4) for gamma in (0, 2, 5)]
    ends = jd.sweep(jd.asymptote, model, {"gamma": [0, 2, 5]})

    def draw(left: Axes, right: Axes) -> None:
        fine = np.linspace(0, 0.1**0.5, 100) ** 2
        left.plot(
            fine, 0.158 + 0.166 * np.sqrt(fine), "k--", label=r"$0.158 + 0.166\,\sqrt{\delta}$"
        )
        jd.plot.sweep(best, ax=left, ls="", marker="o", mfc="white", label=r"at the best $\eta$")
        left.plot(0, error[0], "o", color="black")
        left.set_ylabel(r"$\epsilon_g^\infty$")
        jd.plot.curves(*curves, ax=right).set_title(r"$\eta = 2$, $\delta = 1$")

    exponent, intercept = np.polyfit(np.log(deltas[1:]), np.log(error[1:] - error[0]), 1)
    none, some, much = ends.error.values
    claims = [
        claim(
            "LVQ1's best error is about 0.158 at δ = 0",
            f"{error[0]:.5f}",
            abs(error[0] - 0.158) < 1e-3,
        ),
        claim(
            "LVQ1's best error grows as 0.166 √δ",
            f"as {np.exp(intercept):.3f} δ^{exponent:.3f} for δ from 0.0001 to 0.1",
            abs(exponent - 0.5) < 0.02,
            abs(np.exp(intercept) / 0.166 - 1) < 0.05,
        ),
        claim(
            "Decay helps LVQ1 at η = 2, δ = 1, and γ = 2 beats γ = 5",
            f"errors {none:.4f}, {some:.4f}, {much:.4f} at γ = 0, 2, 5",
            max(some, much) < none,
            some < much,
        ),
    ]
    optimum = with_rates(best.rename(value="error"), model, "error", "best_eta").drop_vars("eta")
    series = [("optimum", optimum), ("asymptote", with_rates(ends, model, "error"))]
    return Study(series + [("theory", numbers(curve)) for curve in curves], (1, 2), draw, claims)
