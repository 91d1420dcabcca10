"""The figure of a model's schedules and switches."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from .._base.checks import choice, times
from .._core.model import AbstractModel
from .._results.base import AbstractResult
from .._results.schedule_optimum import ScheduleOptimum
from .style import axes_or_new, line, symbol

_FAR_APART = 10  # a ratio of two schedules' sizes, at which one scale would flatten the smaller


def schedules(
    source: AbstractModel | AbstractResult,
    alphas: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    fields: Sequence[str] | None = None,
) -> Axes:
    """The schedules of a model or of a result's model, with its switches as vertical lines.

    `alphas` default to the result's own times, or to those of the model's jumps. `fields` picks
    some. Of two that differ much in size, the second gets an axis on the right.

    >>> model = jd.LVQ(eta=jd.schedules.steps([20], [2, 0.5]))
    >>> schedules(model, range(41)).figure.savefig("schedule.png")
    """
    model = source if isinstance(source, AbstractModel) else getattr(source, "model", None)
    if not isinstance(model, AbstractModel) or getattr(source, "batch", ()):
        raise TypeError(f"source must be one model or result, got {source!r}")
    found = {path: schedule for path, (schedule, _) in model.timeline.schedules.items()}
    if not found and not model.switches:
        raise ValueError(f"{model} has no schedules and no switches")
    fields = [fields] if isinstance(fields, str) else list(found) if fields is None else fields
    shown = _times_to_show(source, model) if alphas is None else times(alphas, 0)
    values = {
        path: jax.vmap(found[choice("each of fields", path, found)])(jnp.asarray(shown))
        for path in fields
    }
    sizes = [np.median(abs(x)) + 0.01 * np.max(abs(x)) for x in values.values()]
    ax = axes_or_new(ax)
    # Tasks' weights, or the clusters' variances, are to be compared with one another.
    are_two_fields = len({path.split(".")[0] for path in values}) == len(sizes) == 2
    apart = are_two_fields and max(sizes) > _FAR_APART * min(sizes)
    axes, lines = [ax, ax.twinx()] if apart else [ax] * len(values), []
    taken = len(ax.get_legend_handles_labels()[0])
    for style, (axis, path) in enumerate(zip(axes, values, strict=True), taken):
        lines += axis.plot(shown, values[path], label=symbol(path), **line(style))
        axis.set_ylabel(symbol(path) if apart else ", ".join(map(symbol, values)))
    for switch in model.switches:
        ax.axvline(float(switch.alpha), color="grey", linewidth=0.8)
    if len(lines) > 1:
        # Matplotlib would avoid the lines of only one of two axes.
        ax.legend(
            handles=lines, fontsize="small", ncols=4, loc="lower right", bbox_to_anchor=(1, 1)
        )
    ax.set_xlabel(symbol("alpha"))
    return ax


def _times_to_show(source: AbstractModel | AbstractResult, model: AbstractModel) -> np.ndarray:
    known = source.times if isinstance(source, ScheduleOptimum) else getattr(source, "alpha", None)
    breaks = np.asarray(model.timeline.breaks()[0])
    periods = [float(getattr(s, "period", 0)) for s, _ in model.timeline.schedules.values()]
    end = (
        max(1.2 * breaks.max(initial=0), 3 * max(periods, default=0))
        if known is None
        else known[-1]
    )
    if not end:
        raise ValueError("a function of α has no times of its own; pass alphas")
    return np.union1d(np.linspace(0, float(end), 1001), breaks[(breaks > 0) & (breaks < end)])
