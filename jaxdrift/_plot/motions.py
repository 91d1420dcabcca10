"""Marks the kinds of attractor in a sweep."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Rectangle

# A marker, and a colour for a map of the kinds alone. The colours differ in lightness too.
_LOOKS = {
    "point": (None, "#F2F2F2"),
    "cycle": ("o", "#9CC9E8"),
    "quasiperiodic": ("D", "#E69F00"),
    "chaos": ("*", "#7A2E00"),
}
MOVING = [kind for kind, (marker, _) in _LOOKS.items() if marker]


def mark_kinds(ax: Axes, x: np.ndarray, y: np.ndarray, kinds: np.ndarray) -> None:
    """Puts a marker at each place (x, y) whose attractor is no point."""
    x, y, kinds = np.broadcast_arrays(x, y, kinds)
    for kind, (marker, _) in _LOOKS.items():
        if marker and (is_it := kinds == kind).any():
            label = "_" if kind in ax.get_legend_handles_labels()[1] else kind
            size = 70 if kind == "chaos" else 22
            look = {"edgecolors": "black", "linewidths": 0.7, "zorder": 3}
            ax.scatter(x[is_it], y[is_it], size, "white", marker=marker, label=label, **look)


def colour_kinds(ax: Axes, x: np.ndarray, y: np.ndarray, kinds: np.ndarray) -> None:
    """Colours each cell of a map, whose edges are `x` and `y`, by its kind."""
    numbers = np.select([kinds == kind for kind in _LOOKS], range(len(_LOOKS)), np.nan)
    colours = ListedColormap([colour for _, colour in _LOOKS.values()])
    ax.pcolormesh(x, y, numbers, cmap=colours, vmin=-0.5, vmax=len(_LOOKS) - 0.5, rasterized=True)
    for kind, (_, colour) in _LOOKS.items():
        if (kinds == kind).any():
            ax.add_artist(Rectangle((x[0], y[0]), 0, 0, facecolor=colour, label=kind))
