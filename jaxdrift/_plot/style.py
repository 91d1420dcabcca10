"""Colours, symbols and labels that all figures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from .legend import add_legend

# Okabe and Ito's palette for the colour-blind, less its yellow.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9"
_DASHES = "-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2))
_WIDE = 100  # a ratio of values that calls for a logarithmic scale
MARKERS = "osD^v"
BASELINE: dict[str, Any] = {
    "color": "0.55",
    "linestyle": (0, (4, 2)),
    "linewidth": 1.2,
    "zorder": 1.9,
}
# Of a replay's two baselines: the latest target, and the running one.
BASELINES: tuple[dict[str, Any], ...] = BASELINE, BASELINE | {"linestyle": (0, (1, 1.5))}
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
    "test_error": "error on held-out rows",
    "specialization": "specialisation $S$",
    "live_units": "live units",
    "live_specialization": "specialisation of the live units",
    "lyapunov": "Lyapunov exponent",
    "escape_rate": "escape rate",
    "best_eta": r"best $\eta$",
    "best_gamma": r"best $\gamma$",
    "error_mean": r"$\epsilon_g$",
    "class_errors": r"$\epsilon_\sigma$",
    "task_errors": "each task's error",
    "teacher_overlaps": "teachers' overlap",
    "tasks.similarity": "similarity",
    "drift.share": r"anchored share $\rho$",
    "optimizer.memory": "memory $m$",
    "optimizer.pull": "pull",
    "optimizer.power": "power",
    "optimizer.b1": r"$\beta_1$",
    "optimizer.b2": r"$\beta_2$",
    "running_loss": r"running loss $\ell$",
    "second_moment": r"second moment $\nu$",
    "dropout": "dropout $p$",
    "noise_std": r"$\sigma_\mathrm{noise}$",
    "readout_eta": r"$\eta_u$",
    "threshold_eta": r"$\eta_\theta$",
    "rule.softness": "softness $s$",
    **{name: f"${name}$" for name in "KMN"},
}


def line(style: int) -> dict[str, Any]:
    return {"color": COLOURS[style % len(COLOURS)], "linestyle": _DASHES[style % len(_DASHES)]}


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def finish(ax: Axes, x: str, y: str) -> Axes:
    ax.set(xlabel=symbol(x), ylabel=symbol(y))
    add_legend(ax)
    return ax


def spans_decades(values: ArrayLike) -> bool:
    """Whether the finite values are positive, and too far apart for a linear scale."""
    array = np.asarray(values)
    finite = array[np.isfinite(array)]
    return bool(finite.size and 0 < _WIDE * finite.min() < finite.max())


def symbol(name: str) -> str:
    task = name.removeprefix("tasks.weights.")
    return f"weight of task {int(task) + 1}" if task.isdigit() else _SYMBOLS.get(name, name)


def text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
