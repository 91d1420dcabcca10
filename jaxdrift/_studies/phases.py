"""Where the soft committee machine specialises, at finite η, and where it learns best."""

import functools

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

import jaxdrift as jd

from .study import Study, labelled

_PHASES = {"specialised": "#FFF3C4", "unspecialised": "#9CC9E8", "divergent": "#6B6B6B"}
_SIDE = 48


def phases() -> Study:
    # The name, and the largest η, δ and γ.
    settings = {"erf": ("erf", 5, 0.1, 0.08), "relu": ("ReLU", 1.6, 0.25, 0.3)}
    panels = []
    for activation, (name, *tops) in settings.items():
        model = jd.SCM(eta=0.5, activation=activation)
        eta, delta, gamma = ((np.arange(_SIDE) + 0.5) * top / _SIDE for top in tops)
        for field, values, title in (
            ("eta", eta, r"$\gamma = 0$"),
            ("gamma", gamma, r"$\eta = 0.5$"),
        ):
            plane = jd.sweep(jd.asymptote, model, {field: values, "delta": delta})
            best = jd.sweep(
                functools.partial(jd.optimize, over=field), model, {"delta": delta[1::3]}
            )
            line = labelled(best.rename(value="error"), model, "error", f"best_{field}")
            plane = labelled(
                plane.assign(phase=_phase(plane)), model, "error", "specialization", "phase"
            )
            panels.append((f"{name}, {title}", field, plane, line.drop_vars(field)))

    def draw(*axes: Axes) -> None:
        for ax, (title, field, plane, line) in zip(axes, panels, strict=True):
            _draw_plane(ax, field, plane, line)
            ax.set_title(title)

    series = [
        (name, data)
        for _, _, *both in panels
        for name, data in zip(("plane", "optimum"), both, strict=True)
    ]
    return Study(series, (2, 2), draw, [])


def _phase(plane: xarray.Dataset) -> xarray.DataArray:
    phase = xarray.where(plane.specialization > 1e-6, "specialised", "unspecialised")
    phase = phase.where(plane.status == jd.Status.ok, "unresolved")
    return phase.where(plane.status != jd.Status.diverged, "divergent")


def _draw_plane(ax: Axes, field: str, plane: xarray.Dataset, line: xarray.Dataset) -> None:
    regions = [plane.phase.values == phase for phase in _PHASES]
    codes = np.select(regions, range(len(_PHASES)), np.nan)
    colours = ListedColormap(list(_PHASES.values()))
    mesh = ax.pcolormesh(plane.delta, plane[field], codes, cmap=colours, vmin=-0.5, vmax=2.5)
    mesh.set_rasterized(True)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    levels = ax.contour(
        plane.delta, plane[field], plane.error, _levels(plane), colors="0.35", linewidths=0.5
    )
    # Matplotlib's own choice of places can cut a label at the frame.
    longest = [max(segments, key=len) for segments in levels.allsegs]
    places = [segment[np.argsort(segment[:, 1])[len(segment) * 2 // 3]] for segment in longest]
    ax.clabel(levels, fontsize="x-small", fmt="%g", manual=places)
    # Dots, since the optimum jumps where it changes phase.
    (dots,) = ax.plot(
        line.delta, line[f"best_{field}"], "o", ms=3.5, color="#B22200", label=rf"best $\{field}$"
    )
    shown = [
        Patch(color=colour, label=phase)
        for (phase, colour), region in zip(_PHASES.items(), regions, strict=True)
        if region.any()
    ]
    ax.legend(
        handles=[*shown, dots, *ax.plot([], color="0.35", lw=0.5, label=r"$\epsilon_g^\infty$")],
        fontsize="x-small",
        loc="upper center",
        bbox_to_anchor=(0.5, -0.15),
        ncols=5,
        frameon=False,
        columnspacing=1,
        handlelength=1.2,
    )
    ax.set(xlabel=r"$\delta$", ylabel=rf"$\{field}$")


def _levels(plane: xarray.Dataset) -> list[float]:
    quantiles = np.nanquantile(plane.error, [0.1, 0.3, 0.5, 0.7, 0.9])
    return sorted({float(f"{value:.2g}") for value in quantiles})
