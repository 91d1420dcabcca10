"""Keeps a legend off the data: in a free part of the axes if there is one, or else below them."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import LineCollection, QuadMesh
from matplotlib.legend import Legend
from matplotlib.path import Path
from matplotlib.transforms import Bbox, ScaledTranslation

_PLACES: tuple[Any, ...] = (
    *("upper right", "upper left", "lower left", "lower right"),
    *("center right", "center left", "lower center", "upper center", "center"),
)
_CLEARANCE = 3 / 72  # inches, for the size of a marker


def add_legend(ax: Axes) -> None:
    """Adds a legend if there are several labelled artists."""
    for artist in ax.artists:
        if isinstance(artist, _Keeper):
            artist.remove()
    if len(ax.get_legend_handles_labels()[0]) < 2:
        return
    ax.autoscale_view()
    if not _move_off_the_data(ax, legend := _legend(ax, 1)):
        columns = max(1, int(ax.bbox.width // _legend(ax, 1, "x-small").get_window_extent().width))
        _move_below(ax, legend := _legend(ax, columns, "x-small"))
        if ax.figure.get_layout_engine() is None:  # pyright: ignore[reportAttributeAccessIssue]
            _make_room(ax, legend)
    ax.add_artist(_Keeper(ax, legend))


class _Keeper(Artist):
    """An invisible artist that moves the legend if new limits or a resize put it over the data."""

    def __init__(self, ax: Axes, legend: Legend) -> None:
        super().__init__()
        self._ax, self._legend = ax, legend
        self.set_clip_on(False)

    def get_tightbbox(self, renderer: RendererBase | None = None) -> None:
        """Matplotlib calls this as it lays a figure out, and then makes room for the legend."""
        if self._is_in_the_way() and not _move_off_the_data(self._ax, self._legend):
            _move_below(self._ax, self._legend)

    def draw(self, renderer: RendererBase) -> None:
        self.get_tightbbox(renderer)

    def _is_in_the_way(self) -> bool:
        if self._ax.get_legend() is not self._legend:
            return False
        box = self._legend.get_window_extent()
        return box.overlaps(self._ax.bbox) and _covers_data(self._ax, box)


def _legend(ax: Axes, columns: int, size: str = "small") -> Legend:
    return ax.legend(loc=_PLACES[0], ncols=columns, fontsize=size, columnspacing=1)


def _move_off_the_data(ax: Axes, legend: Legend) -> bool:
    """Moves the legend to a free place within the axes, and returns whether there was one."""
    legend.set_bbox_to_anchor(None)
    for place in _PLACES:
        legend.set_loc(place)
        box = legend.get_window_extent()
        if ax.bbox.count_contains(box.corners()) == 4 and not _covers_data(ax, box):
            return True
    return False


def _move_below(ax: Axes, legend: Legend) -> None:
    labels = ax.xaxis.get_tightbbox() or ax.bbox
    inches = max(0, ax.bbox.y0 - labels.y0) / ax.figure.dpi
    down = ScaledTranslation(0, -inches, ax.figure.dpi_scale_trans)
    legend.set_bbox_to_anchor((0.5, 0), ax.transAxes + down)
    legend.set_loc("upper center")


def _make_room(ax: Axes, legend: Legend) -> None:
    """Shortens the axes to fit the legend below them, for a figure without a layout engine."""
    spec, figure = ax.get_subplotspec(), ax.figure
    box = ax.get_position() if spec is None else spec.get_position(figure)  # pyright: ignore[reportArgumentType]
    needed = (ax.bbox.y0 - legend.get_window_extent().y0 + 2) / figure.bbox.height
    labels = needed - 1.1 * legend.get_window_extent().height / figure.bbox.height
    bottom = min(max(box.y0 - labels, 0) + needed, box.y1 - 0.3 * box.height)
    ax.set_position((box.x0, bottom, box.width, box.y1 - bottom))
    ax.set_in_layout(True)


def _covers_data(ax: Axes, box: Bbox) -> bool:
    box = box.padded(_CLEARANCE * ax.figure.dpi)
    for line in ax.lines:
        path = line.get_transform().transform_path(line.get_path())
        joined = line.get_linestyle() != "None" and np.isfinite(np.asarray(path.vertices)).any()
        if box.count_contains(path.vertices) or (joined and _crosses(path, box, False)):
            return True
    for collection in ax.collections:
        if isinstance(collection, QuadMesh):
            return True
        points = collection.get_offset_transform().transform(collection.get_offsets())
        paths = map(collection.get_transform().transform_path, collection.get_paths())
        filled = not isinstance(collection, LineCollection)
        if box.count_contains(points) or any(_crosses(path, box, filled) for path in paths):
            return True
    return False


def _crosses(path: Path, box: Bbox, filled: bool) -> bool:
    vertices = np.asarray(path.vertices)
    finite = np.isfinite(vertices).all(axis=1)
    return bool(finite.any()) and Path(vertices[finite]).intersects_bbox(box, filled)
