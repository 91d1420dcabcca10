"""Takes the numbers that a figure over time shows out of each kind of result."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._base.checks import choice, integer
from .._core.live import LIVE
from .._results.branch_points import Branch, Branches
from .._results.curve import Curve
from .._results.final_motion import Attractor
from .._results.fitted import Fit
from .._results.fixed_point import FixedPoint
from .._results.moments import Moments
from .._results.replayed import Replay
from .._results.runs import Runs
from .._results.spread import Fluctuations
from .series import Series, series_of

# The results that can be drawn over time.
type OverTime = Curve | Runs | Moments | FixedPoint | Attractor | Fluctuations | Fit | Replay
type Drawn = OverTime | Branch | Branches
# A quantity's name, or a function that takes its values from a result.
type Quantity = str | Callable[..., ArrayLike]

_MOST_POINTS = 2000  # of a moving mean, which is more than a figure resolves


class Data(NamedTuple):
    series: Series
    alpha: Any
    values: Any
    # The length of the bars to each side, or the range around a level.
    spread: Any = None


def quantity_of(result: Drawn, wanted: Quantity | None) -> tuple[str, Any]:
    """The name and the values of a quantity, which is given by its name or as a function."""
    if callable(wanted):
        return name_of_function(wanted), _apply(wanted, result)
    name = choice(
        "quantity",
        getattr(result, "quantity", "error") if wanted is None else wanted,
        _names(result),
    )
    if isinstance(result, Replay):
        return name, result.errors if name == "error" else result.losses
    return name, getattr(result.mean if isinstance(result, Moments) else result, name)


def name_of_function(function: object) -> str:
    return getattr(function, "__name__", "<lambda>").replace("<lambda>", "value")


def _names(result: Drawn) -> list[str]:
    if isinstance(result, Fit):
        return [result.quantity]
    if isinstance(result, Replay):
        return ["error", "loss"]
    if isinstance(result, Fluctuations):
        return ["error", *result.observables, *result.extras]
    if isinstance(result, Moments):
        return [name for name in result.mean.values if name not in ("R", "Q")]
    if isinstance(result, Attractor):
        return ["error"]
    usual = "error", "loss", "specialization", *(LIVE if result.model.exchangeable else ())
    return list(dict.fromkeys([*usual, *result.observables, *result.extras]))


def _apply(function: Callable[..., ArrayLike], result: Drawn) -> np.ndarray:
    if isinstance(result, Moments | Fluctuations | Fit):
        raise TypeError(
            f"quantity must be a name for {type(result).__name__}, which holds no single runs or "
            "states that a function could take"
        )
    shape = (result.count,) if isinstance(result, Replay) else result.error.shape
    if (values := np.asarray(function(result), float)).shape[: len(shape)] != shape:
        raise ValueError(
            f"quantity must give an array whose shape begins with {shape} for this "
            f"{type(result).__name__}, got {values.shape}"
        )
    return values


def data_of(
    result: Curve | Runs | Moments | FixedPoint | Attractor | Fluctuations | Fit,
    quantity: str,
    values: ArrayLike,
    label: str | None,
    bars: str = "std",
) -> Iterator[Data]:
    """A line, a level, a band or a row of dots for each entry of the values."""
    values = np.asarray(values)

    def series(kind: str, entry: tuple[int, ...] = ()) -> Series:
        return series_of(result, kind, quantity, entry, label)

    def dots(mean: ArrayLike, std: ArrayLike, runs: int | np.ndarray) -> Iterator[Data]:
        mean, spread = np.asarray(mean), np.asarray(std) / np.sqrt(runs if bars == "sem" else 1)
        for entry in np.ndindex(mean.shape[1:]):
            bar = spread[:, *entry] if np.max(runs) > 1 else None
            yield Data(series("dots", entry), result.alpha, mean[:, *entry], bar)

    if isinstance(result, Moments):
        yield from dots(values, getattr(result.std, quantity), result.runs)
    elif isinstance(result, Attractor):
        yield Data(series("level"), None, float(values), np.asarray(result.error_range))
    elif isinstance(result, FixedPoint):
        for entry in np.ndindex(values.shape[result.error.ndim :]):
            yield Data(series("level", entry), None, float(values[..., *entry]))
    elif isinstance(result, Fluctuations):  # it ends where the prediction fails
        for entry in np.ndindex(values.shape[1:]):
            band = np.where(result.reliable, values[:, *entry], np.nan)
            yield Data(series("band", entry), result.alpha, band)
    elif isinstance(result, Runs):
        # A mean over the survivors alone would mislead, so it ends where the first run diverges.
        deviation = values.std(axis=0, ddof=min(1, len(values) - 1))
        yield from dots(values.mean(axis=0), deviation, len(values))
    else:
        for entry in np.ndindex(values.shape[result.error.ndim :]):
            yield Data(series("line", entry), result.alpha, values[..., *entry].T)
    if isinstance(result, Fit):
        observed, label = np.ma.masked_invalid(np.asarray(result.observed)), None
        yield from dots(
            observed.mean(axis=0), observed.std(axis=0, ddof=1).filled(0), observed.count(axis=0)
        )


def has_passes(result: object) -> bool:
    """Whether it is a replay with several epochs."""
    errors = result.training_errors if isinstance(result, Replay) else None
    return errors is not None and len(errors) > 1


def errors_after_passes(result: Replay, label: str | None) -> Iterator[Data]:
    """The errors on the training rows and on any test rows, at the end of each pass."""
    for rows, errors in ("training", result.training_errors), ("test", result.test_errors):
        if errors is not None:
            before = int(result.bookmark.visited) - result.count
            ends = before + result.count / len(errors) * (1 + np.arange(len(errors)))
            series = series_of(result, "mean", "error", (), label and f"{label}, {rows} rows")
            series.remark = f"{rows} rows"
            yield Data(series, ends / result.N, np.asarray(errors))


def moving_means(
    result: Replay, quantity: str, values: ArrayLike, label: str | None, window: int | None
) -> Iterator[Data]:
    """Means over `window` rows, each at its middle, and beside an error those of the baselines."""
    count, values = result.count, np.asarray(values)
    window = max(count // 10, 1) if window is None else integer("window", window, 1, count)
    rows = int(result.bookmark.visited) - count + np.arange(count)

    def smooth(x: np.ndarray) -> np.ndarray:
        sums = np.cumsum(np.append(0, x))
        return (sums[window:] - sums[:-window])[:: -(-count // _MOST_POINTS)] / window

    alpha = smooth(rows) / result.N
    for entry in np.ndindex(values.shape[1:]):
        series = series_of(result, "mean", quantity, entry, label)
        series.remark = f"mean of {window:,} rows" if window > 1 else "each row"
        yield Data(series, alpha, smooth(values[:, *entry]))
    is_error = quantity in ("error", "loss") and np.allclose(values, result.errors, equal_nan=True)
    if not is_error or np.isnan(float(result.baseline)):
        return
    both = zip(result.baseline_names, (result.baselines, result.running_baselines), strict=True)
    for style, (name, errors) in enumerate(both):
        # The first rows have no earlier target, and count in no mean.
        is_known = ~np.isnan(errors := np.asarray(errors))
        shares = np.where((shares := smooth(is_known)) > 0, shares, np.nan)
        name += f", delay = {result.delay}" if result.delay else ""
        series = series_of(result, "baseline", quantity, (), name)
        series.style = style
        yield Data(series, alpha, smooth(np.where(is_known, errors, 0)) / shares)
