"""Figures over a model's fields: sweeps, and an optimiser's path."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import NullFormatter

from .._base.checks import choice
from .._results.base import error_name
from .._results.optimum import Optimum
from .failures import causes, hatch_cells, mark_points
from .motions import MOVING, colour_kinds, mark_kinds
from .plotted import name_of_function
from .style import BASELINE, COLOURS, axes_or_new, finish, line, spans_decades, symbol, text

_MANY_POINTS = 12  # on a line, whose markers would then crowd it


def sweep(
    grid: xarray.Dataset,
    quantity: str | Callable[[xarray.Dataset], xarray.DataArray] | None = None,
    *,
    ax: Axes | None = None,
    lines: bool = False,
    **style: Any,
) -> Axes:
    """A sweep's `quantity`, by default its error or value: a line for one axis, a map for two.

    `quantity` may be a function of the grid. The last axis runs to the right. With `lines=True`
    there is a line for each value of the first of two axes. Cells that have failed, or are infinite
    or NaN, are hatched on a map and marked above a line, and the legend names their `status`.
    A sweep of `attractor` has a marker where the flow does not rest, and `quantity="kind"` colours
    its map by the kinds. `style` goes to Matplotlib.

    >>> grid = jd.sweep(jd.asymptote, jd.LVQ(eta=1), {"delta": [0.1, 1], "eta": [0.5, 1, 2]})
    >>> sweep(grid, lines=True).figure.savefig("sweep.png")
    """
    if not isinstance(grid, xarray.Dataset):
        raise TypeError(
            f"grid must be the Dataset that jaxdrift.sweep returns, got a {type(grid).__name__}; "
            "name its quantity as the second argument"
        )
    if callable(quantity):
        function, quantity = quantity, name_of_function(quantity)
        if not isinstance(found := function(grid), xarray.DataArray):
            raise TypeError(f"quantity must return a DataArray, got a {type(found).__name__}")
        grid = grid.assign({quantity: found})
    names = sorted(map(str, grid.data_vars), key=lambda name: name.endswith("status"))
    quantity = choice("quantity", quantity or ("error" if "error" in names else names[0]), names)
    if quantity == "kind":
        return _map_of_kinds(grid, ax)
    values = grid[quantity].where(np.isfinite(grid[quantity]))
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{quantity} must have one or two dimensions, got {values.dims}; pick with .sel or "
            "reduce with .mean first"
        )
    cause = causes(grid, quantity)
    if "task" in values.dims:  # tasks count from 1, and get a line each
        numbers = np.arange(values.sizes["task"]) + 1
        values, lines = values.assign_coords(task=numbers).transpose("task", ...), True
    ax, (*outer, across) = axes_or_new(ax), map(str, values.dims)
    x, cause = values[across].values, cause.transpose(*values.dims).values
    x = np.array(list(map(text, x))) if x.dtype == object else x  # as on a stacked axis
    # Only `fluctuations` has the variable "reliable", and its quantities are deviations.
    is_deviation = "reliable" in names and quantity not in ("reliable", "status")
    name = f"deviation of {_name(grid, quantity)}" if is_deviation else _name(grid, quantity)
    baseline = _baseline(grid) if quantity == "error" else None
    # Near divergence a replay's error is huge, and would hide all other cells.
    scale = "log" if "baseline" in grid and spans_decades(values.values) else "linear"
    # Beside the marks, the legend says what the rest of the figure shows.
    kinds = _kinds(grid, values)
    data_label = name if cause.any() or np.isin(kinds, MOVING).any() else None
    if outer and not lines:
        y = values[outer[0]].values
        # Cells are drawn halfway to their neighbours in the scale that the axis has.
        mesh = ax.pcolormesh(_edges(x), _edges(y), values.values, cmap="cividis", norm=scale)
        mesh.set(rasterized=True, **style)
        remark = "" if baseline is None else f"\n(baseline: {baseline:.3g})"
        ax.figure.colorbar(mesh, ax=ax, label=name + remark)
        ax.set_yscale("log" if _is_geometric(y) else "linear")
        if data_label:
            ax.add_artist(Rectangle((x[0], y[0]), 0, 0, facecolor=mesh.cmap(0.2), label=data_label))
            hatch_cells(ax, _edges(x), _edges(y), cause)
            mark_kinds(ax, x, y[:, None], kinds)
    else:
        marked = {"marker": "o", "markersize": 4} if len(x) < _MANY_POINTS else {}
        for row in (rows := list(values) if outer else [values]):
            label = f"{symbol(outer[0])} = {text(row[outer[0]].item())}" if outer else data_label
            if outer and row.isnull().all():
                label = f"{label} (no finite value)"
            ax.plot(x, row.values, label=label, **line(len(ax.lines)))[0].set(**marked | style)
        if scale == "log":
            ax.set_yscale(scale)
        # The marks come after all lines, in the legend too.
        for drawn, why in zip(ax.lines[-len(rows) :], np.atleast_2d(cause), strict=True):
            mark_points(ax, drawn, why)
        mark_kinds(ax, x, values.values, kinds)
        if baseline is not None:
            ax.axhline(baseline, label="baseline", **BASELINE)
    if _is_geometric(x):
        ax.set_xscale("log")
        ax.xaxis.set_minor_formatter(NullFormatter())
    return finish(ax, across, outer[0] if outer and not lines else name)


def _kinds(grid: xarray.Dataset, values: xarray.DataArray) -> np.ndarray:
    """The kind of attractor in each cell of the values, or "" if the sweep has no kinds."""
    if "lyapunov" not in grid or "kind" not in grid or set(grid.kind.dims) - set(values.dims):
        return np.array("")
    return grid.kind.broadcast_like(values).transpose(*values.dims).values


def _map_of_kinds(grid: xarray.Dataset, ax: Axes | None) -> Axes:
    if grid.kind.ndim != 2:
        raise ValueError(
            f"a map of the kinds needs two dimensions, got {grid.kind.dims}; along one, the kinds "
            "are marked on any other quantity"
        )
    ax, (up, across) = axes_or_new(ax), map(str, grid.kind.dims)
    x, y = grid[across].values, grid[up].values
    colour_kinds(ax, _edges(x), _edges(y), grid.kind.values)
    failed = causes(grid.assign(kind=xarray.zeros_like(grid.kind, float)), "kind")
    hatch_cells(ax, _edges(x), _edges(y), failed.values)
    ax.set_xscale("log" if _is_geometric(x) else "linear")
    ax.set_yscale("log" if _is_geometric(y) else "linear")
    finish(ax, across, up)
    if ax.get_legend() is None:  # a single kind needs its name too
        ax.legend(fontsize="small")
    return ax


def _name(grid: xarray.Dataset, quantity: str) -> str:
    """The quantity's symbol. An error on a user's own rows is no generalisation error."""
    call = json.loads(grid.attrs.get("jaxdrift_sweep", "{}")).get("dict", {})
    table = call.get("keywords", {}).get("dict", {}).get("data")
    if quantity in ("error", "error_mean") and table:
        return error_name(table)
    if "baseline" not in grid or quantity not in ("error", "test_error"):
        return symbol(quantity)
    measure = grid.attrs.get("measure", "error")
    return f"{measure} on {'the stream' if quantity == 'error' else 'held-out rows'}"


def _baseline(grid: xarray.Dataset) -> float | None:
    """The error of repeating the latest target, if the cells are replays that share it."""
    values = np.unique(grid["baseline"]) if "baseline" in grid else ()
    return float(values[0]) if len(values) == 1 else None


def path(optimum: Optimum, *, ax: Axes | None = None) -> Axes:
    """The optimiser's steps: the objective against one field, or the second against the first.

    For arrays, modules and schedules it is the objective against the step. For a path on a map,
    draw the sweep first and pass its axes.

    >>> path(jd.optimize(jd.LVQ(eta=1, delta=0.1), "eta")).figure.savefig("path.png")
    """
    if not isinstance(optimum, Optimum) or optimum.value.ndim:
        raise TypeError(f"optimum must be one result of jaxdrift.optimize, got {optimum!r}")
    steps = optimum.history.params | {"objective": optimum.history.value}
    if any(getattr(x, "ndim", 0) != 1 for x in steps.values()) or optimum.hessian is None:
        ax = axes_or_new(ax)
        ax.plot(steps["objective"], "o-", color=COLOURS[1], markersize=3)
        ax.locator_params("x", integer=True)
        return finish(ax, "step", "objective")
    x, y = (*optimum.over, "objective")[:2]
    ax = axes_or_new(ax)
    ax.plot(steps[x], steps[y], "o-", color=COLOURS[1], markersize=4, label="steps")
    best = optimum.params | {"objective": optimum.value}
    ax.plot(best[x], best[y], "*", color="white", mec="black", markersize=14, label="optimum")
    return finish(ax, x, y)


def _is_geometric(x: np.ndarray) -> bool:
    if x.dtype.kind not in "if" or len(x) < 3 or x.min() <= 0 or x.max() < 10 * x.min():
        return False
    return bool(np.allclose(x[1:] / x[:-1], x[1] / x[0], rtol=0.05))


def _edges(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "if" or len(x) < 2 or len(set(np.sign(np.diff(x)))) > 1:
        raise ValueError(
            f"a map needs axes of two or more sorted numbers, got {x}; pass lines=True"
        )
    u = np.log(x) if _is_geometric(x) else x
    padded = np.pad(u, 1, mode="reflect", reflect_type="odd")
    middles = (padded[1:] + padded[:-1]) / 2
    return np.exp(middles) if _is_geometric(x) else middles
