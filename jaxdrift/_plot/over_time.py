"""Figures over α: learning curves, overlaps and schedules."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from .._checks import choice, times
from .._models.base import AbstractModel
from .._results.curve import Curve
from .._results.fit import Fit
from .._results.fixed_point import FixedPoint
from .._results.fluctuations import Fluctuations
from .._results.moments import Moments
from .._results.runs import Runs
from .._results.schedule_optimum import ScheduleOptimum
from .style import COLOURS, MARKERS, axes_or_new, finish, line, symbol, text


def curves(
    *results: Curve | Runs | Moments | FixedPoint | Fluctuations | Fit,
    ax: Axes | None = None,
    quantity: str = "error",
    labels: Sequence[str] | None = None,
    errorbars: str = "std",
) -> Axes:
    """Learning curves: theory as lines, and runs as their mean with error bars.

    `quantity` is "error", "specialization", or another with one or more numbers at each time, such
    as "class_errors". The bars show the deviation between runs ("std") or the mean's standard
    error ("sem"). Theory and runs of one model share a colour. A fixed point is a level, a `Fit`
    its curve with its data, and `Fluctuations` a band around their model's curve if that is given.
    """
    choice("errorbars", errorbars, ["std", "sem"])
    styles, names = _series(results, (Curve, Runs, Moments, FixedPoint, Fluctuations, Fit), labels)
    for result in results:
        choice("quantity", quantity, _quantities(result))
    ax = axes_or_new(ax)
    centres = {s: x for s, x in zip(styles, results, strict=True) if isinstance(x, Curve)}
    for result, style, label in zip(results, styles, names, strict=True):
        if isinstance(result, FixedPoint):
            level = line(style) | {"linestyle": (0, (1, 3)), "linewidth": 1}
            ax.axhline(float(getattr(result, quantity)), label=label, **level)
        elif isinstance(result, Fluctuations):
            _band(ax, result, centres.get(style), quantity, style, label)
        elif isinstance(result, Fit):
            ax.plot(result.alpha, result.error, label=_estimates(result), **line(style))
            _dots(ax, result.alpha, *_moments(result.observed), style, "observed", errorbars)
        else:
            entries = np.shape(_values(result, quantity)[0])[1 + _has_runs(result) :]
            for number, entry in enumerate(np.ndindex(entries)):
                own = f"{_entry(quantity, entry)}, {label}" if entry else label
                _draw(
                    ax,
                    result,
                    quantity,
                    entry,
                    style * np.prod(entries, dtype=int) + number,
                    own,
                    errorbars,
                )
    alone = not centres and all(isinstance(result, Fluctuations) for result in results)
    return finish(ax, "alpha", f"deviation of {symbol(quantity)}" if alone else quantity)


def overlaps(*results: Curve | Runs, ax: Axes | None = None, which: str = "R") -> Axes:
    """Each R_im, or with `which="Q"` each Q_ik, over time. Runs, aligned and averaged, are dots."""
    choice("which", which, ["R", "Q"])
    names = _series(results, (Curve, Runs), None)[1]
    ax = axes_or_new(ax)
    for number, result in enumerate(results):
        result = result.aligned() if isinstance(result, Runs) else result
        shape = getattr(result, which).shape[-2:]
        entries = [(i, k) for i, k in np.ndindex(shape) if which == "R" or i <= k]
        for style, entry in enumerate(entries):
            label = _entry(which, entry) if number == 0 and len(entries) <= 12 else None
            label = names[number] if number and not style and isinstance(result, Runs) else label
            _draw(ax, result, which, entry, style, label, "std")
    return finish(ax, "alpha", "$R_{im}$" if which == "R" else "$Q_{ik}$")


def schedules(
    source: Any, alphas: Any = None, *, ax: Axes | None = None, fields: Sequence[str] | None = None
) -> Axes:
    """The schedules of a model or of a result's model, with its switches as vertical lines.

    `alphas` default to the result's own times, or to those of the model's jumps. `fields` picks
    some. Of two that differ much in size, the second gets an axis on the right.
    """
    model = source if isinstance(source, AbstractModel) else getattr(source, "model", None)
    if not isinstance(model, AbstractModel) or getattr(source, "batch", ()):
        raise TypeError(f"source must be one model or result, got {source!r}")
    found = {path: schedule for path, (schedule, _) in model.timeline.schedules.items()}
    if not found and not model.switches:
        raise ValueError(f"{model} has no schedules and no switches")
    fields = [fields] if isinstance(fields, str) else list(found) if fields is None else fields
    alphas = _times_to_show(source, model) if alphas is None else times(alphas, 0)
    values = {
        path: jax.vmap(found[choice("each of fields", path, found)])(alphas) for path in fields
    }
    sizes = [np.median(abs(x)) + 0.01 * np.max(abs(x)) for x in values.values()]
    ax = axes_or_new(ax)
    apart = len(sizes) == 2 and max(sizes) > 10 * min(sizes)
    axes, lines = [ax, ax.twinx()] if apart else [ax] * len(values), []
    for style, (own, path) in enumerate(zip(axes, values, strict=True)):
        lines += own.plot(alphas, values[path], label=symbol(path), **line(style))
        own.set_ylabel(symbol(path) if apart else ", ".join(map(symbol, values)))
    for switch in model.switches:
        ax.axvline(float(switch.alpha), color="grey", linewidth=0.8)
    if len(lines) > 1:
        # Matplotlib would avoid the lines of only one of two axes.
        ax.legend(
            handles=lines, fontsize="small", ncols=4, loc="lower right", bbox_to_anchor=(1, 1)
        )
    ax.set_xlabel(symbol("alpha"))
    return ax


def _times_to_show(source: Any, model: AbstractModel) -> np.ndarray:
    own = source.times if isinstance(source, ScheduleOptimum) else getattr(source, "alpha", None)
    breaks = np.asarray(model.timeline.breaks()[0])
    periods = [float(getattr(s, "period", 0)) for s, _ in model.timeline.schedules.values()]
    end = max(1.2 * breaks.max(initial=0), 3 * max(periods, default=0)) if own is None else own[-1]
    if not end:
        raise ValueError("a function of α has no times of its own; pass alphas")
    return np.union1d(np.linspace(0, float(end), 1001), breaks[(breaks > 0) & (breaks < end)])


def _series(
    results: Sequence[Any], kinds: tuple[type, ...], labels: Sequence[str] | None
) -> tuple[list[int], list[str]]:
    """A style for each result, and a label that names the fields in which the models differ."""
    for result in results or [None]:
        if not isinstance(result, kinds) or getattr(result, "batch", ()):
            raise TypeError(f"each result must be one Curve or Runs, got {result!r}")
    if labels is not None and (isinstance(labels, str) or len(labels) != len(results)):
        raise ValueError(
            f"labels must be a list of {len(results)}, one for each result, got {labels!r}"
        )
    fields = [{k: text(x) for k, x in result.model.described().items()} for result in results]
    styles, taken, names = [], {}, []
    for result, own in zip(results, fields, strict=True):
        # A second result of the same kind and model, as from another N, gets a style of its own.
        keys = ((tuple(own.items()), n) for n in itertools.count())
        key = next(key for key in keys if type(result) not in taken.get(key, ()))
        taken.setdefault(key, []).append(type(result))
        styles.append(list(taken).index(key))
        differing = [k for k in sorted(own) if any(x.get(k, own[k]) != own[k] for x in fields)]
        words = [_setting(name, own[name]) for name in differing]
        if isinstance(result, Runs | Moments):
            runs = len(result.code) if isinstance(result, Runs) else result.runs
            words.append(f"{runs} run{'s' * (runs > 1)}, $N$ = {result.N}")
        elif isinstance(result, Fluctuations):
            words.append(f"predicted, $N$ = {result.N}")
        elif isinstance(result, FixedPoint):
            words.append(result.verb.replace("_", " "))
        names.append(", ".join(words) or "theory")
    return styles, names if labels is None else list(labels)


def _setting(name: str, value: str) -> str:
    if name == "switches":
        return f"{value.count('Switch')} switch{'es' * (value.count('Switch') != 1)}"
    return f"{symbol(name)} = {value if len(value) < 24 else value.partition('(')[0] or value}"


def _quantities(result: Any) -> list[str]:
    if isinstance(result, Fit | Fluctuations):
        return ["error"]
    if isinstance(result, FixedPoint | Moments):
        own = result.mean.values if isinstance(result, Moments) else ["error", "specialization"]
        return [name for name in own if name not in ("R", "Q")]
    return ["error", "specialization", *result.observables, *result.extras]


def _estimates(fit: Fit) -> str:
    return ", ".join(f"{symbol(k)} = {x:.4g} ± {fit.stderr[k]:.2g}" for k, x in fit.params.items())


def _entry(name: str, entry: tuple[int, ...]) -> str:
    letter = {"class_errors": r"\epsilon", "readout": "u", "thresholds": r"\theta"}.get(name, name)
    index = "".join(str(i + 1) for i in entry)
    return f"${letter}_{{{index}}}$" if letter != name or len(name) == 1 else f"{name} {index}"


def _has_runs(result: Any) -> bool:
    return isinstance(result, Curve) and result.error.ndim == 2


def _values(result: Any, quantity: str) -> tuple[np.ndarray, Any, int]:
    """The values or their mean; and for runs their deviation and number."""
    if isinstance(result, Moments):
        return getattr(result.mean, quantity), getattr(result.std, quantity), result.runs
    values = np.asarray(getattr(result, quantity))
    return (values, None, 0) if isinstance(result, Curve) else _moments(values)


def _moments(values: Any) -> tuple[np.ndarray, np.ndarray, int]:
    # A mean over the survivors alone would mislead, so it ends where the first run diverges.
    return (
        np.mean(values, axis=0),
        np.std(values, axis=0, ddof=min(1, len(values) - 1)),
        len(values),
    )


def _draw(
    ax: Axes, result: Any, name: str, entry: Any, style: Any, label: str | None, bars: str
) -> None:
    values, spread, runs = _values(result, name)
    if runs:
        _dots(ax, result.alpha, values[:, *entry], spread[:, *entry], runs, style, label, bars)
    else:
        ax.plot(result.alpha, values[..., *entry].T, **line(style))[0].set_label(label)


def _dots(
    ax: Axes, alpha: Any, mean: Any, spread: Any, runs: int, style: int, label: Any, bars: str
) -> None:
    every = np.s_[:: -(-len(alpha) // 40)]
    spread = np.asarray(spread)[every] / (np.sqrt(runs) if bars == "sem" else 1)
    ax.errorbar(
        np.asarray(alpha)[every],
        np.asarray(mean)[every],
        spread if runs > 1 else None,
        fmt=MARKERS[style % len(MARKERS)],
        color=COLOURS[style % len(COLOURS)],
        markerfacecolor="white",
        markersize=4,
        elinewidth=0.8,
        label=label,
    )


def _band(
    ax: Axes, spread: Fluctuations, curve: Curve | None, quantity: str, style: int, label: str
) -> None:
    """It ends where the prediction fails."""
    width = np.where(spread.reliable, getattr(spread, quantity), np.nan)
    if curve is None:
        ax.plot(spread.alpha, width, label=label, **line(style))
        return
    centre = np.interp(spread.alpha, curve.alpha, getattr(curve, quantity), np.nan, np.nan)
    colour = line(style)["color"]
    ax.fill_between(
        spread.alpha, centre - width, centre + width, color=colour, alpha=0.2, lw=0, label=label
    )
