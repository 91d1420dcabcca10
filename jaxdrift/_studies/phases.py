"""Where the soft committee machine specialises, at finite η, and where it learns best."""

import functools
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.patches import Patch

import jaxdrift as jd

from .study import Study, with_rates

_PHASES = {
    "specialised": "#FFF3C4",
    "unspecialised": "#9CC9E8",
    "divergent": "#6B6B6B",
    "unresolved": "white",
}
# This phase is not outlined but fills the rest, since it ends in a wedge thinner than a cell.
_BACKGROUND = "unspecialised"
_SIDE = 48
_PROBES = 9  # further solves between two neighbouring cells of different phases

# The place (field, δ) of a phase's edge, by the indices (row, column) halfway between two cells.
Borders = dict[tuple[float, float], tuple[float, float]]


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
            line = with_rates(best.rename(value="error"), model, "error", f"best_{field}")
            plane = with_rates(
                plane.assign(phase=_phase(plane)), model, "error", "specialization", "phase"
            )
            drawn = [x for x in _PHASES if x != _BACKGROUND and (plane.phase == x).any()]
            borders = {phase: _borders(model, field, plane, phase) for phase in drawn}
            panels.append((f"{name}, {title}", field, borders, plane, line.drop_vars(field)))

    def draw(*axes: Axes) -> None:
        for ax, (title, field, borders, plane, line) in zip(axes, panels, strict=True):
            _draw_phases(ax, field, plane, borders)
            _draw_errors(ax, field, plane, line)
            ax.set_title(title)

    series = [
        (name, data)
        for _, _, _, *both in panels
        for name, data in zip(("plane", "optimum"), both, strict=True)
    ]
    return Study(series, (2, 2), draw, [])


def _phase(plane: xarray.Dataset) -> xarray.DataArray:
    phase = xarray.where(plane.specialization > 1e-6, "specialised", "unspecialised")
    phase = phase.where(plane.status == jd.Status.ok, "unresolved")
    return phase.where(plane.status != jd.Status.diverged, "divergent")


def _borders(model: jd.SCM, field: str, plane: xarray.Dataset, phase: str) -> Borders:
    """Finds where the phase ends between each of its cells and a neighbour outside."""
    names, inside, borders = (field, "delta"), plane.phase.values == phase, {}
    axes, shares = [plane[name].values for name in names], np.linspace(0, 1, _PROBES + 2)
    for along, step in enumerate(np.eye(2)):
        pairs = np.moveaxis(inside, along, 0)
        for cell in np.argwhere(np.moveaxis(pairs[1:] != pairs[:-1], 0, along)):
            place: list[Any] = [values[i] for values, i in zip(axes, cell, strict=True)]
            probes = place[along] + shares * np.diff(axes[along])[cell[along]]
            at_cell = model.replace(**dict(zip(names, place, strict=True)))
            found = _phase(jd.sweep(jd.asymptote, at_cell, {names[along]: probes[1:-1]})).values
            last = np.argmax([*((found == phase) != inside[*cell]), True])
            place[along] = probes[last : last + 2].mean()
            borders[*(cell + step / 2)] = place[0], place[1]
    return borders


def _draw_phases(ax: Axes, field: str, plane: xarray.Dataset, borders: dict[str, Borders]) -> None:
    """Matplotlib outlines each phase halfway between cells; the outlines move to `borders`."""
    rows, deltas = plane[field].values, plane.delta.values

    def move(edge: Borders, column: float, row: float) -> Any:
        row, column = round(2 * row) / 2, round(2 * column) / 2
        return edge.get((row, column), (rows[int(row)], deltas[int(column)]))[::-1]

    for phase, edge in borders.items():
        inside = (plane.phase.values == phase).astype(float)
        area = ax.contourf(inside, [0.5, 2], colors=_PHASES[phase])
        outline = ax.contour(inside, [0.5], colors="black", linewidths=0.9, zorder=3)
        for path in *area.get_paths(), *outline.get_paths():
            points = [move(edge, *point) for point in np.asarray(path.vertices)]
            path.vertices = np.reshape(points, (-1, 2))
    ax.set(facecolor=_PHASES[_BACKGROUND], xlim=deltas[[0, -1]], ylim=rows[[0, -1]])


def _draw_errors(ax: Axes, field: str, plane: xarray.Dataset, line: xarray.Dataset) -> None:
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
    patches = [
        Patch(color=colour, label=phase)
        for phase, colour in _PHASES.items()
        if (plane.phase == phase).any()
    ]
    ax.legend(
        handles=[*patches, dots, *ax.plot([], color="0.35", lw=0.5, label=r"$\epsilon_g^\infty$")],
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
