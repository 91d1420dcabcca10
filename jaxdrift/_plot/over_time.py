"""Figures of results over α: learning curves and overlaps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.container import ErrorbarContainer
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from .._base.checks import choice
from .._results.curve import Curve
from .._results.final_motion import Attractor
from .._results.fitted import Fit
from .._results.fixed_point import FixedPoint
from .._results.moments import Moments
from .._results.replayed import Replay
from .._results.runs import Runs
from .._results.spread import Fluctuations
from .plotted import (
    Data,
    OverTime,
    Quantity,
    data_of,
    errors_after_passes,
    has_passes,
    moving_means,
    quantity_of,
)
from .series import choose_styles, drawn_on, write_labels
from .style import BASELINES, MARKERS, axes_or_new, finish, line, spans_decades

_MOST_DOTS = 40
# Matplotlib's keywords that only error bars take, and those that a band takes too.
_FOR_BARS = "capsize", "capthick", "ecolor", "elinewidth", "errorevery", "barsabove"
_FOR_BANDS = "color", "zorder", "rasterized"


def curves(
    *results: OverTime,
    ax: Axes | None = None,
    quantity: Quantity | Sequence[Quantity] | None = None,
    labels: Sequence[str] | None = None,
    errorbars: str = "std",
    window: int | None = None,
    **style: Any,
) -> Axes:
    """Learning curves: theory as lines, and runs as their mean with error bars.

    `quantity` is by default the error. It may be "loss", "specialization", another with one or more
    numbers at each time, such as "class_errors", a function that takes such numbers from a result,
    or a list of those. The bars show the deviation between runs ("std") or the mean's standard
    error ("sem"). Theory and runs of one model share a colour, also over several calls on one `ax`.

    A fixed point is a level, an `Attractor` its mean within its range, a `Fit` its curve with its
    data, and `Fluctuations` a band around their model's curve if that is drawn. A `Replay` is a
    moving mean over `window` rows, by default a tenth of them, beside its baselines. With several
    `epochs` it is by default its training and test error after each pass. `style` goes to
    Matplotlib.

    >>> model = jd.LVQ(eta=1, delta=0.1)
    >>> theory, runs = jd.integrate(model, range(11)), jd.simulate(model, [5], N=100, runs=64)
    >>> curves(theory, runs).figure.savefig("curves.png")
    """
    choice("errorbars", errorbars, ["std", "sem"])
    _check(results, (Curve, Runs, Moments, FixedPoint, Attractor, Fluctuations, Fit, Replay))
    quantities: Sequence[Any] = (
        quantity if isinstance(quantity, list | tuple) and quantity else [quantity]
    )
    data: list[Data] = []
    by_pass = quantity is None and window is None and all(map(has_passes, results))
    for result, label in zip(results, _labels(labels, style, len(results)), strict=True):
        for wanted in quantities:
            if by_pass and isinstance(result, Replay):
                data += errors_after_passes(result, label)
                continue
            name, values = quantity_of(result, wanted)
            if isinstance(result, Replay):
                data += moving_means(result, name, values, label, window)
            else:
                data += data_of(result, name, values, label, errorbars)
    ax = _draw(ax, data, style)
    every = [series for _, series in drawn_on(ax)]
    ylabel = ", ".join(dict.fromkeys(series.symbol for series in every))
    alone = all(series.kind == "band" for series in every)
    replays = [x for x in results if isinstance(x, Replay)]
    if len(units := {_unit_above(x, by_pass) for x in replays}) == 1:
        _count_above(ax, *units.pop())
    if replays and spans_decades(np.concatenate([np.ravel(one.values) for one in data])):
        ax.set_yscale("log")  # a regression's first rows would hide all the others
    return finish(ax, "alpha", f"deviation of {ylabel}" if alone else ylabel)


def _unit_above(result: Replay, by_pass: bool) -> tuple[str, float]:
    """The unit of a replay's second scale of time, and how many of those make one unit of α."""
    if by_pass and result.training_errors is not None:
        return "pass", result.N * len(result.training_errors) / result.count
    return "row", result.N


def _count_above(ax: Axes, unit: str, in_alpha: float) -> None:
    """Adds a second scale of time. Streams of different widths have no common one."""
    name = f"{unit} {in_alpha}"
    if earlier := [x for x in ax.child_axes if x.get_xlabel() in ("row", "pass")]:
        earlier[0].set_visible(earlier[0].get_visible() and earlier[0].get_gid() == name)
        return
    scales: Any = (lambda alpha: alpha * in_alpha, lambda count: count / in_alpha)
    above = ax.secondary_xaxis("top", functions=scales)
    above.set(xlabel=unit, gid=name)
    above.xaxis.set_major_formatter(EngFormatter(sep=""))  # 200k, since 200000 would overprint


def overlaps(
    *results: Curve | Runs, ax: Axes | None = None, which: str = "R", **style: Any
) -> Axes:
    """Each R_im, or with `which="Q"` each Q_ik, over time. Runs, aligned and averaged, are dots.

    >>> curve = jd.integrate(jd.SCM(eta=0.5, delta=0.005), range(0, 800, 4))
    >>> overlaps(curve, which="Q").figure.savefig("overlaps.png")
    """
    choice("which", which, ["R", "Q"])
    _check(results, (Curve, Runs))
    curves = [x for x in results if isinstance(x, Curve) and x.R.ndim == 3]

    def align(runs: Runs) -> Runs:
        """With several tasks, numbering by the teachers may differ from the curve's numbering."""
        alike = (x for x in curves if x.R.shape[1:] == runs.R.shape[2:])
        return runs.aligned(next(alike, None) if "task_errors" in runs.observables else None)

    results = tuple(align(x) if isinstance(x, Runs) else x for x in results)
    data = [
        one
        for result, label in zip(results, _labels(None, style, len(results)), strict=True)
        for one in data_of(result, which, getattr(result, which), label)
        if which == "R" or one.series.entry[0] <= one.series.entry[1]
    ]
    return finish(_draw(ax, data, style), "alpha", "$R_{im}$" if which == "R" else "$Q_{ik}$")


def _check(results: Sequence[object], kinds: tuple[type, ...]) -> None:
    for result in results or [None]:
        has_many_starts = isinstance(result, FixedPoint) and result.code.ndim
        if not isinstance(result, kinds) or getattr(result, "batch", ()) or has_many_starts:
            names = ", ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"each result must be one of {names}, and no batch, got {result!r}")


def _labels(
    labels: Sequence[object] | None, style: dict[str, object], count: int
) -> Sequence[str | None]:
    """Matplotlib's `label` serves for a single result."""
    labels = [style.pop("label")] if labels is None and "label" in style else labels
    if labels is None:
        return [None] * count
    if isinstance(labels, str) or len(labels) != count or "label" in style:
        raise ValueError(f"labels must be a list of {count}, one for each result, got {labels!r}")
    return ["" if label is None else str(label) for label in labels]


def _draw(ax: Axes | None, data: list[Data], style: dict[str, Any]) -> Axes:
    style = normalize_kwargs(style, Line2D)
    for_bars = {name: style.pop(name) for name in _FOR_BARS if name in style}
    Line2D([], [], **style)  # an unknown keyword fails before anything is drawn
    ax = axes_or_new(ax)
    choose_styles(ax, [one.series for one in data])
    lines = {x.style: artist.get_data() for artist, x in drawn_on(ax) if x.kind == "line"}
    lines |= {
        one.series.style: (one.alpha, one.values) for one in data if one.series.kind == "line"
    }
    # If the call draws a line, the user's `linestyle` is meant for that and not for the dots.
    has_line = any(one.series.kind == "line" for one in data)
    for_dots = {k: x for k, x in style.items() if k != "linestyle" or not has_line} | for_bars
    for one in data:
        series, alpha, values, spread = one
        look = line(series.style)
        if series.kind == "dots":
            artist = _dots(ax, one, for_dots)
        elif series.kind == "baseline":
            drawn = (x.get_ydata() for x, other in drawn_on(ax) if other.kind == "baseline")
            if any(np.array_equal(x, values, equal_nan=True) for x in drawn):
                continue  # several learners on one stream share it
            artist = ax.plot(alpha, values, **BASELINES[series.style])[0]
        elif series.kind == "level":
            artist = ax.axhline(values, **look | {"linestyle": (0, (1, 3)), "linewidth": 1} | style)
            if spread is not None:
                ax.axhspan(*spread, color=artist.get_color(), alpha=0.15, linewidth=0)
        elif series.kind == "band" and series.style in lines:
            centre = np.interp(alpha, *lines[series.style], np.nan, np.nan)  # pyright: ignore[reportCallIssue]
            options = {name: x for name, x in (look | style).items() if name in _FOR_BANDS}
            artist = ax.fill_between(
                alpha, centre - values, centre + values, alpha=0.2, lw=0, **options
            )
        else:
            artist = ax.plot(alpha, values, **look | style)[0]
        vars(artist)["jaxdrift"] = series
    write_labels(ax)
    return ax


def _dots(ax: Axes, data: Data, style: Mapping[str, object]) -> ErrorbarContainer:
    series, alpha, mean, spread = data
    every = np.s_[:: -(-len(alpha) // _MOST_DOTS)]
    usual = {
        "marker": MARKERS[series.style % len(MARKERS)],
        "markerfacecolor": "white",
        "markersize": 4,
    }
    usual |= line(series.style) | {"linestyle": "none", "elinewidth": 0.8}
    bars = None if spread is None else spread[every]
    return ax.errorbar(np.asarray(alpha)[every], mean[every], bars, **{**usual, **style})
