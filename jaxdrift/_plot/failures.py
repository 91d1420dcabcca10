"""Marks the cells of a sweep that have failed or have no finite value, and names the cause."""

from collections.abc import Iterator

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path

from .._results.status import Status

# A cause is the value of a `Status`, or one of these. "failed" is for any other number in place of
# a status, such as the mean of several.
_INFINITE, _NAN, _FAILED = -1, -2, -3
_NAMES = {status.value: str(status) for status in Status if status is not Status.ok}
_NAMES |= {_INFINITE: "infinite", _NAN: "no value (NaN)", _FAILED: "failed"}
# A hatch, a marker and a colour for each cause in turn. The first two tell them apart in grey.
_LOOKS = (
    ("xxx", "X", "#D55E00"),
    ("ooo", "D", "#009E73"),
    ("///", "s", "#CC79A7"),
    ("+++", "P", "#000000"),
    ("|||", "^", "#0072B2"),
    ("...", "v", "#555555"),
    ("\\\\\\", "*", "#E69F00"),
    ("---", "<", "#56B4E9"),
    ("**", ">", "#000000"),
)
_ROW = 0.04  # the height of a row of marks, as a share of the axes
_MOST_ROWS = 6  # further lines share those


def causes(grid: xarray.Dataset, quantity: str) -> xarray.DataArray:
    """Why each of the quantity's cells is to be marked, or 0 where it is not."""
    values = grid[quantity]
    status = xarray.zeros_like(values, float)
    # Longer names come later and win: "end_error" takes "end_status" if it exists, else "status".
    for name in sorted(map(str, grid.variables), key=len):
        variable = grid[name]
        is_status = f"_{name}".endswith("_status") and variable.dtype.kind in "iuf"
        if is_status and quantity.startswith(name.removesuffix("status")):
            # One failed run makes a failed cell.
            worst = variable.max([dim for dim in variable.dims if dim not in values.dims])
            status = status.where(worst.isnull(), worst)
    status = status.where(status.isin(list(Status)), _FAILED)
    # A curve is sound up to the time at which it fails. A mean may hold just the survivors.
    if "alpha" in values.coords:
        status = status.where(~np.isfinite(values) | (status == _FAILED), 0)
    unexplained = np.isinf(values) * _INFINITE + values.isnull() * _NAN
    return status.where(status != 0, unexplained).astype(int).transpose(*values.dims)


def hatch_cells(ax: Axes, x: np.ndarray, y: np.ndarray, cause: np.ndarray) -> None:
    """Hatches the cells of a map, whose edges are `x` and `y`."""
    for name, cells, (hatch, _, colour) in _each(cause):
        # Neighbours in a row share one rectangle, which keeps a large map quick to draw.
        rows, ends = np.nonzero(np.diff(cells, prepend=False, append=False))
        left, right, bottom, top = x[ends[::2]], x[ends[1::2]], y[rows[::2]], y[rows[::2] + 1]
        corners = np.array([[left, bottom], [right, bottom], [right, top], [left, top]])
        outline = Path.make_compound_path_from_polys(corners.transpose(2, 0, 1))
        colours = {"facecolor": to_rgba(colour, 0.15), "edgecolor": colour}
        ax.add_artist(PathPatch(outline, hatch=hatch, linewidth=0, label=name, **colours))


def mark_points(ax: Axes, line: Line2D, cause: np.ndarray) -> None:
    """Marks a line's failed points in its colour, in a row of their own at the top of the axes."""
    if not cause.any():
        return
    row = len({marks.get_gid() for marks in ax.collections if _is_row(marks.get_gid())})
    x, height = np.asarray(line.get_xydata())[:, 0], 1 - _ROW * (row % _MOST_ROWS + 0.5)
    # The grey strip sets the marks apart from the scale, on which they have no value.
    strip = Rectangle((0, height - _ROW / 2), 1, _ROW, color="0.92", linewidth=0, zorder=0)
    ax.add_artist(strip).set_transform(ax.transAxes)
    for name, points, (_, marker, _) in _each(cause):
        if name not in ax.get_legend_handles_labels()[1]:
            ax.scatter([], [], 25, "black", marker=marker, linewidths=0, label=name)
        # The places are set afterwards, so that their height does not count as data.
        marks = ax.scatter([], [], 25, color=line.get_color(), marker=marker, linewidths=0)
        marks.set(offsets=np.c_[x, np.full(len(x), height)][points], gid=f"failures {row}")
        marks.set_offset_transform(ax.get_xaxis_transform())
    ax.update_datalim(np.c_[x, x], updatey=False)
    # A margin keeps the lines clear of the rows. It is a share of the data's range, on both sides.
    free = _ROW * (min(row + 1, _MOST_ROWS) + 0.7)
    ax.set_ymargin(max(ax.get_ymargin(), free / (1 - 2 * free)))
    line.sticky_edges.y.append(0)  # so that the margin below positive values ends at 0


def _is_row(gid: str | None) -> bool:
    return str(gid).startswith("failures ")


def _each(cause: np.ndarray) -> Iterator[tuple[str, np.ndarray, tuple[str, str, str]]]:
    """The name, the cells and the look of each cause that occurs."""
    for number, (code, name) in enumerate(_NAMES.items()):
        if (cells := cause == code).any():
            yield name, cells, _LOOKS[number % len(_LOOKS)]
