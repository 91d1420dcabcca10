"""The slides on Straat et al., arXiv:2005.10531: erf beside ReLU, in the limit of small η.

At eta = 1 with `small_eta=True`, α, δ and γ are the slides' scaled ηα, δ/η and γ/η.
"""

import dataclasses
import functools

import jax
import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Claim, Study, agreement, claim, deviations, numbers, with_rates

_NAMES = {"erf": "erf", "relu": "ReLU"}
_ALPHA, _DELTA, _GAMMA = (rf"$\tilde\{name}$" for name in ("alpha", "delta", "gamma"))
_TIME = r"escape time $\tilde\alpha_P$"


def _model(activation: str, delta: float = 0) -> jd.SCM:
    return jd.SCM(eta=1, delta=delta, activation=activation, small_eta=True)


def slides_curves() -> Study:
    eta = 0.05
    settings = {"erf": (280, [0, 0.01, 0.07]), "relu": (90, [0, 0.1, 0.3])}
    curves, runs = {}, {}
    for name, (horizon, deltas) in settings.items():
        alphas = np.linspace(0, horizon, 201)
        curves[name] = [jd.integrate(_model(name, delta), alphas) for delta in deltas]

        def simulate(
            delta: jax.Array | np.ndarray, name: str = name, alphas: np.ndarray = alphas
        ) -> jd.Runs:
            model = jd.SCM(eta=eta, delta=eta * delta, activation=name)
            return jd.simulate(model, alphas[::10] / eta, N=500, runs=10)

        batch = jax.vmap(simulate)(np.array(deltas, float))
        members = [jax.tree.map(lambda x, i=i: x[i], batch) for i in range(len(deltas))]
        runs[name] = [_on_scaled_clock(member, eta) for member in members]

    def draw(*axes: Axes) -> None:
        for ax, (name, (_, deltas)) in zip(axes, settings.items(), strict=True):
            labels = [f"{_DELTA} = {delta}" for delta in deltas] + [""] * len(deltas)
            jd.plot.curves(*curves[name], *runs[name], ax=ax, labels=labels)
            top = 1.45 * float(curves[name][-1].error[-1])
            ax.set(xlabel=_ALPHA, ylim=(-top / 40, top))
            ax.set_title(
                rf"{_NAMES[name]}. Lines: $N \to \infty$. "
                rf"Dots: 10 runs at $N = 500$, $\eta = {eta}$,"
                "\nwith their deviation; noise ends their plateau early",
                fontsize="medium",
            )
            ax.legend(fontsize="small", ncols=3, loc="upper right")

    series, claims = [], []
    for name in settings:
        series += [("theory", numbers(curve)) for curve in curves[name]]
        series += [("simulation, scaled", numbers(one)) for one in runs[name]]
        # Without drift the error falls to rounding, where a standard error means nothing.
        z = [deviations(*pair) for pair in zip(curves[name][1:], runs[name][1:], strict=True)]
        setting = f"{_NAMES[name]} with drift, 10 runs, N = 500; they leave the plateau early"
        claims.append(agreement(setting, np.concatenate(z)))
    return Study(series, (1, 2), draw, claims)


def _on_scaled_clock(runs: jd.Runs, eta: float) -> jd.Runs:
    model = runs.model.replace(
        eta=1, delta=round(float(runs.model.delta) / eta, 12), small_eta=True
    )
    return dataclasses.replace(runs, model=model, alpha=eta * runs.alpha)


def _outcome(model: jd.SCM, field: str, values: np.ndarray) -> xarray.Dataset:
    """The asymptote, the plateau's error and the escape time along one field."""
    grid = jd.sweep(jd.asymptote, model, {field: values})[["error", "specialization"]]
    grid["plateau_error"] = jd.sweep(jd.plateau, model, {field: values}).error
    grid["escape_time"] = jd.sweep(jd.escape_time, model, {field: values}).value
    return with_rates(grid, model)


def _draw_errors(ax: Axes, grid: xarray.Dataset) -> None:
    jd.plot.sweep(grid, "plateau_error", ax=ax, label="plateau", ls="--", color="#D55E00")
    jd.plot.sweep(grid, "error", ax=ax, label="asymptote", ls="-", color="#0072B2")


def _draw_escape(ax: Axes, grid: xarray.Dataset) -> None:
    jd.plot.sweep(grid, "escape_time", ax=ax).set(yscale="log", ylabel=_TIME)


def slides_drift() -> Study:
    grids, critical = {}, {}
    for name, top in {"erf": 0.08, "relu": 0.3}.items():
        grids[name] = _outcome(_model(name), "delta", np.linspace(0, top, 81))

        critical[name] = float(jd.critical(_model(name), "delta"))

    def draw(*axes: Axes) -> None:
        for upper, lower, (name, grid) in zip(axes[:2], axes[2:], grids.items(), strict=True):
            _draw_errors(upper, grid)
            _draw_escape(lower, grid)
            for ax in upper, lower:
                ax.axvline(
                    critical[name],
                    color="k",
                    ls=":",
                    label=rf"$\tilde\delta_c$ = {critical[name]:.4f}",
                )
                ax.set(xlabel=_DELTA, xlim=(0, grid.delta.max()))
            upper.set_title(_NAMES[name])
            upper.legend(fontsize="small")

    times = {name: grid.escape_time[grid.delta < critical[name]] for name, grid in grids.items()}
    lengthens = claim(
        "Drift lengthens plateaus",
        "; ".join(
            f"{_NAMES[name]}: from {time[0]:.0f} to {time[-1]:.0f} at δ̃ = {time.delta[-1]:.3f}, "
            f"and for ever from δ̃ = {critical[name]:.4f}"
            for name, time in times.items()
        ),
        *(np.all(np.diff(time) > 0) for time in times.values()),
    )
    series = [("fixed points", grid) for grid in grids.values()]
    series.append(
        (
            "critical",
            xarray.Dataset(
                {"delta": ("activation", list(critical.values()))}, {"activation": list(critical)}
            ),
        )
    )
    return Study(series, (2, 2), draw, [lengthens])


def slides_decay() -> Study:
    settings = {"erf": (0.03, 0.04), "relu": (0.2, 1.25)}
    grids, best = {}, {}
    for name, (delta, top) in settings.items():
        model = _model(name, delta)
        grids[name] = _outcome(model, "gamma", np.linspace(0, top, 81))
        over = {"delta": np.linspace(0.05, 1, 20) * 2 * delta}
        optima = jd.sweep(functools.partial(jd.optimize, over="gamma"), model, over)
        best[name] = with_rates(
            optima.rename(value="error"), model, "error", "best_gamma"
        ).drop_vars("gamma")

    def draw(*axes: Axes) -> None:
        for row, (name, (delta, top)) in zip((axes[:4], axes[4:]), settings.items(), strict=True):
            _draw_errors(row[0], grids[name])
            jd.plot.sweep(grids[name], "specialization", ax=row[1])
            _draw_escape(row[2], grids[name])
            for ax in row[:3]:
                ax.set(xlabel=_GAMMA, xlim=(0, top), title=f"{_NAMES[name]}, {_DELTA} = {delta}")
            jd.plot.sweep(best[name], "best_gamma", ax=row[3], ls="", marker="o")
            row[3].set(xlabel=_DELTA, ylabel=f"best {_GAMMA}", title=_NAMES[name])

    series = [("fixed points", grid) for grid in grids.values()]
    series += [("optimum", grid) for grid in best.values()]
    return Study(series, (2, 4), draw, _decay_claims(grids["erf"], grids["relu"]))


def _decay_claims(erf: xarray.Dataset, relu: xarray.Dataset) -> list[Claim]:
    def lost(grid: xarray.Dataset) -> xarray.DataArray:
        return grid.gamma[grid.specialization < 1e-6]

    shorter = (relu.escape_time < relu.escape_time[0])[1:]
    higher = (relu.specialization > relu.specialization[0])[1:]
    escaping = erf.isel(gamma=np.isfinite(erf.escape_time.values))
    return [
        claim(
            "Some decay lowers the final error, and too much prevents specialisation (small η)",
            "; ".join(
                f"{name}: {grid.error[0]:.4f} at γ̃ = 0 and {grid.error.min():.4f} at "
                f"{grid.error.idxmin():.3f}, unspecialised from {lost(grid).min():.3f}"
                for name, grid in {"erf": erf, "ReLU": relu}.items()
            ),
            *(grid.error.min() < grid.error[0] for grid in (erf, relu)),
            *(lost(grid).size > 0 for grid in (erf, relu)),
        ),
        claim(
            "Decay shortens the ReLU plateau and raises its specialisation (δ̃ = 0.2)",
            f"shorter for γ̃ up to {shorter.gamma.where(shorter).max():.2f} and higher up to "
            f"{higher.gamma.where(higher).max():.2f}, of the γ̃ up to {relu.gamma.max():.2f} tried",
            *(shorter & higher).values,
        ),
        claim(
            "Decay lengthens the erf plateau and lowers its specialisation (δ̃ = 0.03)",
            f"from {escaping.escape_time[0]:.0f} to {escaping.escape_time[-1]:.0f}, and from "
            f"{escaping.specialization[0]:.3f} to {escaping.specialization[-1]:.3f}, as γ̃ rises to "
            f"{escaping.gamma[-1]:.3f}",
            *(np.diff(escaping.escape_time) > 0),
            *(np.diff(escaping.specialization) < 0),
        ),
    ]
