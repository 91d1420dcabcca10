"""One figure for whichever results there are, with a panel for each kind."""

import functools
import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxdrift as jd

from .._base.atomic import replace_atomically
from .._core.functions import Missing
from .._io.result_tables import WITHIN
from .._plot.plotted import has_passes
from .._results.base import AbstractResult
from .tuned import Comparison

Panel = Callable[..., object]

_MOST_POINTS = 2000  # of a stream, which show its last state and are quick to draw
_TITLE_WIDTH = 50  # characters
_FEW_VALUES = 6  # an axis with no more is drawn as lines, and not as a map


def draw(
    results: Sequence[AbstractResult | xarray.Dataset],
    path: Path,
    log: bool = False,
    comparison: Comparison | None = None,
) -> None:
    """Saves the figure. `log` makes the first panel's vertical axis logarithmic. The replays among
    the results may be those of a `comparison`.
    """
    panels = list(_panels(results, comparison))
    rows, columns = -(-len(panels) // 3), min(len(panels), 3) if len(panels) != 4 else 2
    figure = Figure(figsize=(5.2 * columns, 3.9 * rows), layout="constrained")
    for number, panel in enumerate(panels):
        panel(ax=figure.add_subplot(rows, columns, number + 1))
    if log:
        figure.axes[0].set_yscale("log")
    with replace_atomically(path) as draft:
        figure.savefig(draft, dpi=150)


def _panels(
    results: Sequence[AbstractResult | xarray.Dataset], comparison: Comparison | None
) -> Iterator[Panel]:
    def all_of(*kinds: type) -> list[Any]:
        return [x for x in results if type(x) in kinds and not x.batch]

    curves, ends = all_of(jd.Curve, jd.Runs, jd.Moments), all_of(jd.FixedPoint, jd.Attractor)
    if curves:
        yield functools.partial(jd.plot.curves, *curves, *(x for x in ends if x.error.ndim == 0))
    replays = [x for x in all_of(jd.Replay) if x.each_row or has_passes(x)]
    if replays and comparison and (comparison.tuned or comparison.tuning_rows):
        yield comparison.draw
    elif replays:
        yield functools.partial(jd.plot.curves, *replays)
    for quantity in "test_error", "task_errors", "running_loss":
        if having := [x for x in curves if hasattr(getattr(x, "mean", x), quantity)]:
            yield functools.partial(jd.plot.curves, *having, quantity=quantity)
    if states := all_of(jd.Curve, jd.Runs):
        same = [x for x in states if repr(x.model) == repr(states[0].model)]
        title = "of the first model" if len(same) < len(states) else ""
        yield lambda ax: jd.plot.overlaps(*same, ax=ax).set_title(title)
    schedules = [s for s, _ in curves[0].model.schedules().values()] if curves else []
    if schedules and not any(isinstance(schedule, Missing) for schedule in schedules):
        alphas = np.linspace(0, float(curves[0].alpha[-1]), 501)
        yield functools.partial(jd.plot.schedules, curves[0].model, alphas)
    drawn = {id(x) for x in curves + replays + (ends if curves else [])}
    for result in results:
        if isinstance(result, xarray.Dataset):
            yield functools.partial(_sweep, result)
        elif id(result) not in drawn:
            plain = result.batch or not np.any(result.ok)
            yield functools.partial(_text if plain else _PANELS.get(type(result), _text), result)


def _sweep(grid: xarray.Dataset, ax: Axes) -> None:
    """Plots a sweep, averaged over runs. Axes before the last two are held at their last value."""
    name = next((x for x in ("error", "error_mean", "value") if x in grid), next(iter(grid)))
    values = grid[name].mean("run", skipna=False) if "run" in grid[name].dims else grid[name]
    spare = [*(dim for dim in values.dims[:-2]), *(dim for dim in values.dims if dim in WITHIN)]
    values = values.isel(dict.fromkeys(spare, -1))
    axes = [values[dim].values for dim in values.dims]
    mapped = all(
        x.dtype.kind in "if" and len(x) > _FEW_VALUES and np.all(np.diff(x) > 0) for x in axes
    )
    selected = grid.isel(dict.fromkeys(spare, -1)).assign({name: values.variable})  # with status
    jd.plot.sweep(selected, str(name), ax=ax, lines=not mapped or "alpha" in values.dims)
    verb = json.loads(grid.attrs.get("jaxdrift_sweep", "{}")).get("dict", {}).get("fn", "")
    ax.set_title(
        verb
        + " "
        + ", ".join(f"{dim} = {values[dim].item()}" for dim in spare if dim in values.coords)
    )


def _stream(stream: jd.Stream, ax: Axes) -> None:
    fields, targets = (
        np.asarray(stream.inputs @ stream.B.T)[-_MOST_POINTS:],
        stream.targets[-_MOST_POINTS:],
    )
    points = ax.scatter(fields[:, 0], fields[:, -1], s=8, c=targets, cmap="cividis")
    ax.figure.colorbar(points, ax=ax, label="target")
    ax.set(xlabel=r"$B_1 \cdot \xi$", ylabel=rf"$B_{{{len(stream.B)}}} \cdot \xi$")


def _eigenvalues(point: jd.FixedPoint, ax: Axes) -> None:
    values = np.ravel(point.eigenvalues)
    ax.axvline(0, color="grey", linewidth=0.8)
    ax.plot(np.real(values), np.imag(values), "o")
    ax.set(xlabel=r"Re $\lambda$", ylabel=r"Im $\lambda$")
    ax.set_title(f"{point.verb}: {point.summary()}", fontsize="small")


def _attractor(end: jd.Attractor, ax: Axes) -> None:
    jd.plot.curves(end, ax=ax).set(xticks=[], xlabel="")
    ax.set_title(textwrap.fill(end.summary(), _TITLE_WIDTH), fontsize="small")


def _text(result: AbstractResult, ax: Axes) -> None:
    ax.text(0.5, 0.5, repr(result).splitlines()[0], ha="center", wrap=True)
    ax.set_axis_off()


_PANELS: dict[type, Panel] = {
    jd.Stream: _stream,
    jd.FixedPoint: _eigenvalues,
    jd.Branch: jd.plot.branches,
    jd.Branches: jd.plot.branches,
    jd.Attractor: _attractor,
    jd.Optimum: jd.plot.path,
    jd.ScheduleOptimum: jd.plot.schedules,
    jd.Fluctuations: jd.plot.curves,
    jd.Fit: jd.plot.curves,
}
