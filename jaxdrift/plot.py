"""Figures of results.

Each function draws on `ax` (a new one by default), returns it, and changes no global setting.
Series differ in line style or marker as well as in colour, so that they can be told apart in grey.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes

from ._checks import choice
from ._results.curve import Curve
from ._results.optimum import Optimum
from ._results.runs import Runs

__all__ = ["curves", "overlaps", "path", "sweep"]

# Okabe and Ito's palette for the colour-blind, less its yellow.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9"
_DASHES = "-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2))
_MARKERS = "osD^v"
_SYMBOLS = {
    "alpha": r"$\alpha$",
    "eta": r"$\eta$",
    "delta": r"$\delta$",
    "gamma": r"$\gamma$",
    "offset": r"$\lambda$",
    "prior": "$p_1$",
    "variances.0": "$v_1$",
    "variances.1": "$v_2$",
    "error": r"$\epsilon_g$",
    "specialization": "specialisation $S$",
    "escape_rate": "escape rate",
    "best_eta": r"best $\eta$",
    "best_gamma": r"best $\gamma$",
    **{name: f"${name}$" for name in "KMN"},
}


def curves(
    *results: Curve | Runs,
    ax: Axes | None = None,
    quantity: str = "error",
    labels: Sequence[str] | None = None,
    errorbars: str = "std",
) -> Axes:
    """Learning curves: theory as lines, and runs as their mean with error bars.

    `quantity` is "error" or "specialization". The bars show the deviation between runs ("std") or
    the mean's standard error ("sem"). Theory and runs of one model share a colour.
    """
    choice("quantity", quantity, ["error", "specialization"])
    choice("errorbars", errorbars, ["std", "sem"])
    styles, labels = _series(results, labels)
    ax = _axes(ax)
    for result, style, label in zip(results, styles, labels, strict=True):
        _draw(ax, result, getattr(result, quantity), style, label, errorbars)
    return _finish(ax, "alpha", quantity)


def overlaps(*results: Curve | Runs, ax: Axes | None = None, which: str = "R") -> Axes:
    """Each R_im, or with `which="Q"` each Q_ik, over time. Runs, aligned and averaged, are dots."""
    choice("which", which, ["R", "Q"])
    _series(results, None)
    ax = _axes(ax)
    for number, result in enumerate(results):
        values = np.asarray(
            getattr(result.aligned() if isinstance(result, Runs) else result, which)
        )
        entries = [(i, k) for i, k in np.ndindex(values.shape[-2:]) if which == "R" or i <= k]
        for style, (i, k) in enumerate(entries):
            label = f"${which}_{{{i + 1}{k + 1}}}$" if number == 0 and len(entries) <= 12 else None
            _draw(ax, result, values[..., i, k], style, label, "std")
    return _finish(ax, "alpha", "$R_{im}$" if which == "R" else "$Q_{ik}$")


def sweep(
    grid: xarray.Dataset,
    quantity: str | None = None,
    *,
    ax: Axes | None = None,
    lines: bool = False,
    **style: Any,
) -> Axes:
    """A sweep's `quantity`, by default its error or value: a line for one axis, a map for two.

    The last axis runs to the right. With `lines=True` there is a line for each value of the first
    of two axes. Failed cells leave gaps. `style` goes to Matplotlib.
    """
    if not isinstance(grid, xarray.Dataset):
        raise TypeError(f"grid must be the Dataset that jaxdrift.sweep returns, got {grid!r}")
    names = [str(name) for name in grid.data_vars]
    quantity = choice("quantity", quantity or ("error" if "error" in names else names[0]), names)
    values = grid[quantity].where(np.isfinite(grid[quantity]))
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{quantity} must have one or two dimensions, got {values.dims}; pick with .sel or "
            "reduce with .mean first"
        )
    ax, (*outer, across) = _axes(ax), map(str, values.dims)
    x = values[across].values
    if outer and not lines:
        y = values[outer[0]].values
        # Cells are drawn halfway to their neighbours in the scale that the axis has.
        mesh = ax.pcolormesh(_edges(x), _edges(y), values.values, cmap="cividis")
        mesh.set(rasterized=True, **style)
        ax.figure.colorbar(mesh, ax=ax, label=_symbol(quantity))
        ax.set_yscale("log" if _geometric(y) else "linear")
    else:
        for row in values if outer else [values]:
            label = f"{_symbol(outer[0])} = {_text(row[outer[0]].item())}" if outer else None
            if label and row.isnull().all():
                label += " (no finite value)"
            ax.plot(x, row.values, label=label, **_line(len(ax.lines)))[0].set(**style)
    if _geometric(x):
        ax.set_xscale("log")
    return _finish(ax, across, outer[0] if outer and not lines else quantity)


def path(optimum: Optimum, *, ax: Axes | None = None) -> Axes:
    """The optimiser's steps: the objective against one field, or the second against the first.

    For a path on a map, draw the sweep first and pass its axes.
    """
    if not isinstance(optimum, Optimum) or optimum.value.ndim:
        raise TypeError(f"optimum must be one result of jaxdrift.optimize, got {optimum!r}")
    steps = optimum.history.params | {"objective": optimum.history.value}
    x, y = (*optimum.over, "objective")[:2]
    ax = _axes(ax)
    ax.plot(steps[x], steps[y], "o-", color=_COLOURS[1], markersize=4, label="steps")
    best = optimum.params | {"objective": optimum.value}
    ax.plot(best[x], best[y], "*", color="white", mec="black", markersize=14, label="optimum")
    return _finish(ax, x, y)


def _series(results: Sequence[Any], labels: Sequence[str] | None) -> tuple[list[int], list[str]]:
    """A style for each result, and a label that names the fields in which the models differ."""
    for result in results or [None]:
        if not isinstance(result, Curve | Runs) or result.alpha.ndim != 1:
            raise TypeError(f"each result must be one Curve or Runs, got {result!r}")
    fields = [
        {name: float(value) for name, value in result.model.parameters().items()}
        | result.model.settings()
        for result in results
    ]
    if labels is not None and (isinstance(labels, str) or len(labels) != len(results)):
        raise ValueError(
            f"labels must be a list of {len(results)}, one for each result, got {labels!r}"
        )
    styles, taken, names = [], {}, []
    for result, own in zip(results, fields, strict=True):
        # A second result of the same kind and model, as from another N, gets a style of its own.
        keys = ((tuple(own.items()), n) for n in itertools.count())
        key = next(key for key in keys if type(result) not in taken.get(key, ()))
        taken.setdefault(key, []).append(type(result))
        styles.append(list(taken).index(key))
        differing = [
            name for name in own if any(other.get(name, own[name]) != own[name] for other in fields)
        ]
        words = [f"{_symbol(name)} = {_text(own[name])}" for name in differing]
        if isinstance(result, Runs):
            words.append(f"{len(result.code)} run{'s' * (len(result.code) > 1)}, $N$ = {result.N}")
        names.append(", ".join(words) or "theory")
    return styles, names if labels is None else list(labels)


def _draw(
    ax: Axes, result: Curve | Runs, values: Any, style: int, label: str | None, bars: str
) -> None:
    alpha, values = np.asarray(result.alpha), np.atleast_2d(values)
    if isinstance(result, Curve):
        ax.plot(alpha, values.T, **_line(style))[0].set_label(label)
        return
    # A mean over the survivors alone would mislead, so it ends where the first run diverges.
    spread = values.std(axis=0, ddof=1) if len(values) > 1 else np.zeros(len(alpha))
    spread /= np.sqrt(len(values)) if bars == "sem" else 1
    every = np.s_[:: -(-len(alpha) // 40)]
    ax.errorbar(
        alpha[every],
        values.mean(axis=0)[every],
        spread[every] if len(values) > 1 else None,
        fmt=_MARKERS[style % len(_MARKERS)],
        color=_COLOURS[style % len(_COLOURS)],
        markerfacecolor="white",
        markersize=4,
        elinewidth=0.8,
        label=label,
    )


def _line(style: int) -> dict[str, Any]:
    return {"color": _COLOURS[style % len(_COLOURS)], "linestyle": _DASHES[style % len(_DASHES)]}


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _finish(ax: Axes, x: str, y: str) -> Axes:
    ax.set(xlabel=_symbol(x), ylabel=_symbol(y))
    if len(ax.get_legend_handles_labels()[0]) > 1:
        ax.legend(fontsize="small")
    return ax


def _symbol(name: str) -> str:
    return _SYMBOLS.get(name, name)


def _text(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _geometric(x: np.ndarray) -> bool:
    if x.dtype.kind not in "if" or len(x) < 3 or x.min() <= 0 or x.max() < 10 * x.min():
        return False
    return bool(np.allclose(x[1:] / x[:-1], x[1] / x[0], rtol=0.05))


def _edges(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "if" or len(x) < 2 or len(set(np.sign(np.diff(x)))) > 1:
        raise ValueError(
            f"a map needs axes of two or more sorted numbers, got {x}; pass lines=True"
        )
    u = np.log(x) if _geometric(x) else x
    padded = np.pad(u, 1, mode="reflect", reflect_type="odd")
    middles = (padded[1:] + padded[:-1]) / 2
    return np.exp(middles) if _geometric(x) else middles
