"""The bifurcation diagram: a quantity of the fixed points against a field."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from .._results.branch_points import Branch, Branches
from .plotted import quantity_of
from .style import COLOURS, axes_or_new, finish

_MARKERS = {"fold": "o", "pitchfork": "D", "transcritical": "s", "hopf": "*"}
_STABLE: dict[str, Any] = {"linestyle": "-", "linewidth": 2, "zorder": 2.2}
_UNSTABLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1}
_NEAR_DIVERGENCE = 0.05  # the share of the range before it, which does not set the frame


def branches(
    result: Branches | Branch,
    quantity: str | Callable[..., ArrayLike] = "error",
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The bifurcation diagram: stable parts solid, unstable ones dashed, the bifurcations marked.

    Each branch has a colour. A mark is filled where a stable state begins or ends. `quantity` is
    a name, such as "specialization", or a function that takes an array from the result.
    `style` goes to Matplotlib, for the lines.

    >>> diagram = jd.branches(jd.SCM(eta=0.5), "delta", (0.02, 0.03))
    >>> branches(diagram, "specialization").figure.savefig("diagram.png")
    """
    if not isinstance(result, Branches | Branch):
        raise TypeError(f"result must be what jaxdrift.branches returns, got {result!r}")
    name, found = quantity_of(result, quantity)
    x, stable = np.asarray(result.values), np.asarray(result.stable)
    y = np.asarray(found).reshape(len(x), -1 if len(x) else 0)
    numbers = np.asarray(result.branch) if isinstance(result, Branches) else np.zeros(len(x), int)
    ax = axes_or_new(ax)
    for number in np.unique(numbers):
        colour = {"color": COLOURS[number % len(COLOURS)]}
        for part, is_stable in _parts(np.flatnonzero(numbers == number), stable):
            look = colour | (_STABLE if is_stable else _UNSTABLE)
            for line in ax.plot(x[part], y[part], **look):
                line.set(**style)
    _name_once(ax, "stable", bool(stable.any()), color="black", **_STABLE)
    _name_once(ax, "unstable", not stable.all(), color="black", **_UNSTABLE)
    for point in result.bifurcations if isinstance(result, Branches) else ():
        place = np.flatnonzero((numbers == point.branch) & (x == point.value))[0]
        mark: dict[str, Any] = {"marker": _MARKERS[point.kind], "linestyle": "none", "zorder": 3}
        mark |= {"color": "black", "markersize": 9 if point.kind == "hopf" else 5}
        fill = "black" if stable[place] else "white"
        ax.plot(np.full(y.shape[1], point.value), y[place], markerfacecolor=fill, **mark)
        _name_once(ax, point.kind.replace("hopf", "Hopf"), True, **mark)
    _leave_out_divergences(ax, x, y, numbers, result)
    return finish(ax, result.field, name)


def _leave_out_divergences(
    ax: Axes, x: np.ndarray, y: np.ndarray, numbers: np.ndarray, result: Branches | Branch
) -> None:
    """Lets a diverging branch leave the frame, which it would otherwise have to itself."""
    is_shown = np.isfinite(y).all(axis=1)
    for number, ends in enumerate(result.ends if isinstance(result, Branches) else [result.ends]):
        is_on_it = numbers == number
        for value, end in zip(x[is_on_it][[0, -1]], ends, strict=True):
            if end == "diverged":
                is_shown &= ~is_on_it | (abs(x - value) > _NEAR_DIVERGENCE * np.ptp(x))
    if is_shown.any() and 0 < 2 * (span := np.ptp(y[is_shown])) < np.nanmax(y) - np.nanmin(y):
        margin = ax.get_ymargin() * span
        ax.set_ylim(y[is_shown].min() - margin, y[is_shown].max() + margin)


def _parts(places: np.ndarray, stable: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Cuts a branch where its stability changes. Neighbouring parts share that point."""
    between = stable[places[1:]] & stable[places[:-1]]
    for steps in np.split(np.arange(len(between)), np.flatnonzero(np.diff(between)) + 1):
        if len(steps):
            yield places[steps[0] : steps[-1] + 2], bool(between[steps[0]])


def _name_once(ax: Axes, label: str, is_drawn: bool, **look: Any) -> None:
    if is_drawn and label not in ax.get_legend_handles_labels()[1]:
        ax.plot([], [], label=label, **look)
