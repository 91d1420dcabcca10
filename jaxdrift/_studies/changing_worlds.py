"""What the paper leaves open: class priors that move, and rates that are free to change."""

import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Study, agreement, claim, deviations, numbers


def virtual_drift() -> Study:
    priors = {
        "linear": jd.schedules.linear([20, 200], [0.5, 0.8]),
        "sudden": jd.schedules.steps([100], [0.25, 0.75]),
        "periodic": jd.schedules.periodic(0.5, 0.3, 50),
    }
    alphas, cases = np.linspace(0, 200, 401), []
    for gamma in 0, 0.05:
        for name, prior in priors.items():
            model = jd.LVQ(eta=1, gamma=gamma, variances=(0.4, 0.4), prior=prior)
            runs = jd.simulate(model, alphas[::16], N=1000, runs=64)
            cases.append((name, gamma, jd.integrate(model, alphas), runs))

    def draw(*axes: Axes) -> None:
        for ax, (name, gamma, curve, runs) in zip(axes, cases, strict=True):
            jd.plot.curves(curve, runs, ax=ax, quantity="class_errors", labels=["theory", "runs"])
            ax.plot(alphas, curve.error, color="black", linewidth=1, label=r"$\epsilon_g$")
            ax.set(title=rf"{name} change of $p_1$, $\gamma$ = {gamma}", ylim=(0, 0.62))
            ax.legend(fontsize="small", ncols=3, loc="upper center")

    def table(result: jd.Curve | jd.Runs) -> xarray.Dataset:
        errors = np.asarray(result.class_errors).reshape(-1, len(result.alpha), 2).mean(axis=0)
        columns = {f"class_errors_{i}": ("alpha", errors[:, i]) for i in (0, 1)}
        prior = result.model.prior(result.alpha)
        return numbers(result).assign(columns | {"prior": ("alpha", prior)})

    series = [
        (f"{name}, {kind}", table(result))
        for name, _, *both in cases
        for kind, result in zip(("theory", "simulation"), both, strict=True)
    ]
    z = np.concatenate([deviations(curve, runs) for _, _, curve, runs in cases])
    return Study(series, (2, 3), draw, [agreement("moving priors, 64 runs, N = 1000", z)])


def optimal_schedules() -> Study:
    # A switch with the overlap 1 changes nothing, and lets both cases share one compiled program.
    cases = {
        "through a plateau": (jd.SCM(0.5, delta=0.005, switches=[jd.Switch(300, 1)]), 600),
        "after a switch": (jd.SCM(0.5, delta=0.001, switches=[jd.Switch(300, 0.3)]), 600),
    }
    bounds, found = {"eta": (0.01, 2), "gamma": (0, 0.1)}, []
    for name, (model, horizon) in cases.items():
        best = jd.optimize_schedule(model, horizon=horizon, bounds=bounds)
        alphas = np.linspace(0, horizon, 601)
        models = best.model, model.replace(**best.constants)
        found.append((name, best, *(jd.integrate(one, alphas) for one in models)))

    def draw(*axes: Axes) -> None:
        for (name, best, *curves), top, bottom in zip(found, axes[:2], axes[2:], strict=True):
            jd.plot.curves(*curves, ax=top, labels=["best schedules", "best constants"])
            top.set(title=name, yscale="log")
            real = [switch for switch in best.model.switches if switch.overlap < 1]
            jd.plot.schedules(best.model.replace(switches=real), best.times, ax=bottom)

    def table(curve: jd.Curve) -> xarray.Dataset:
        rates = [curve.model.at(alpha) for alpha in np.asarray(curve.alpha[::5])]
        columns = {k: ("alpha", [float(getattr(x, k)) for x in rates]) for k in ("eta", "gamma")}
        return xarray.Dataset(
            columns | {"error": ("alpha", curve.error[::5])}, {"alpha": curve.alpha[::5]}
        )

    series = [
        (f"{name}, {kind}", table(curve))
        for name, _, *curves in found
        for kind, curve in zip(("schedules", "constants"), curves, strict=True)
    ]
    claims = [
        claim(
            f"Schedules lower the mean error {name}",
            f"{best.value:.5f} against {best.constant_value:.5f} for the best constants",
            best.value < 0.999 * best.constant_value,
        )
        for name, best, *_ in found
    ]
    return Study(series, (2, 2), draw, claims)
