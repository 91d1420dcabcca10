"""Checks the error curves that a user passes to `fit`, and arranges them as (runs, times)."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.ndimage

from .._base.checks import NumbersLike, warn
from .._base.containers import with_gaps
from .._core.state import show

if TYPE_CHECKING:
    import xarray

_SAME_TIME = 1e-6  # the relative difference of times that have passed through float32 or a text
_NEIGHBOURS = 15  # times over which the sampling noise of observed losses is averaged


def check_observations(alphas: np.ndarray, errors: Any) -> tuple[np.ndarray, np.ndarray]:
    """The times that have data, and the errors there as (runs, T), with NaN in the gaps."""
    rows = isinstance(errors, list | tuple) and all(np.ndim(row) == 1 for row in errors)
    if rows and len(lengths := {len(row) for row in errors}) > 1:
        raise ValueError(f"the curves in errors must have equal lengths, got {sorted(lengths)}")
    errors, T = with_gaps("errors", _with_time_last(alphas, errors)), len(alphas)
    if errors.ndim not in (1, 2) or errors.shape[-1] != T or not errors.count():
        raise ValueError(
            f"errors must have shape ({T},) or (runs, {T}), a value for each of alphas, got "
            f"{errors.shape}{'' if errors.count() else ' without any number'}"
        )
    if not (are_finite := np.isfinite(errors.filled(0))).all():
        index = np.argwhere(~are_finite)[0]
        raise ValueError(
            f"errors must be finite, without NaN, got errors{index.tolist()} = {errors[*index]}; "
            "to leave such cells out, pass numpy.ma.masked_invalid(errors)"
        )
    errors = np.atleast_2d(errors.filled(np.nan))
    if T > 1 and _equal_times(errors[0], alphas):
        raise ValueError("the first row of errors holds the times; pass the errors alone")
    errors = errors[~np.isnan(errors).all(axis=1)]
    counts = np.sum(~np.isnan(errors), axis=0)
    # A lone value has no spread, and would count as exact in the standard errors.
    kept = counts >= min(2, len(errors))
    if not kept.any():
        raise ValueError("the runs in errors share no time, so their spread is unknown; pass one")
    if len(lone := alphas[~kept & (counts > 0)]):
        warn(f"errors has only one run's value at α = {show(lone)}, which the fit leaves out")
    return alphas[kept], errors[:, kept][~np.isnan(errors[:, kept]).all(axis=1)]


def with_gaps_filled(errors: np.ndarray) -> np.ndarray:
    """Whole curves with the same mean, whose spread gives that mean's standard error."""
    present, mean = ~np.isnan(errors), np.nanmean(errors, axis=0)
    if present.all():
        return errors
    n, counts = len(errors), present.sum(axis=0)
    stretch = np.sqrt(n * (n - 1) / (counts * (counts - 1)))
    return mean + np.where(present, errors - mean, 0) * stretch


def with_sampling_noise(runs: np.ndarray, residual: np.ndarray, seed: int) -> np.ndarray:
    """Makes simulated curves of the expected loss as rough as an observed one with this residual.

    An observed loss is a mean over some examples, whose noise is new at each time. White noise of
    the variance s² has second differences of the variance 6s², and a smooth misfit adds little.
    """

    def roughness(curves: np.ndarray) -> np.ndarray:
        squares = np.mean(np.diff(curves, 2) ** 2, axis=0) / 6
        return np.pad(scipy.ndimage.uniform_filter1d(squares, _NEIGHBOURS), 1, "edge")

    variance = np.maximum(roughness(residual[None]) - roughness(runs - runs.mean(axis=0)), 0)
    return runs + np.sqrt(variance) * np.random.default_rng(seed).normal(size=runs.shape)


def _with_time_last(alphas: np.ndarray, errors: Any) -> Any:
    """Puts the time axis of an xarray or pandas table last, and checks it against `alphas`."""
    if hasattr(errors, "dims") and getattr(errors, "ndim", 0):
        # Asked for a dimension without coordinates, xarray would make up 0, 1, 2, …
        labels = dict(getattr(errors, "coords", {}))
        if "alpha" in labels:
            _check_times(np.atleast_1d(labels["alpha"]), alphas)
            errors = errors if labels["alpha"].ndim else errors.expand_dims("alpha")
        return errors.transpose(..., _time_dimension(alphas, errors, labels)).values
    if hasattr(errors, "columns") and hasattr(errors, "index"):
        down = _equal_times(errors.index, alphas) and not _equal_times(errors.columns, alphas)
        by_position = _equal_times(errors.index, np.arange(len(errors))) and errors.shape[1] == len(
            alphas
        )
        errors = errors.T if errors.index.name == "alpha" or (down and not by_position) else errors
    if (axes := getattr(errors, "axes", None)) and axes[-1].name == "alpha":
        _check_times(axes[-1], alphas)
    return errors


def _time_dimension(
    alphas: np.ndarray, errors: "xarray.DataArray", labels: Mapping[Hashable, "xarray.DataArray"]
) -> Hashable:
    """The dimension of a DataArray along which time runs, by its name, coordinates or length."""
    if "alpha" in errors.dims:
        return "alpha"
    if "alpha" in labels:
        return labels["alpha"].dims[0]
    others = [dim for dim in errors.dims if dim != "run"]
    if not others:
        raise ValueError("errors has only the dimension run; it needs one for the times, alpha")
    fitting = [dim for dim in others if errors.sizes[dim] == len(alphas)]
    # Runs may be numbered 0, 1, 2, … too, so such coordinates say nothing.
    telling = not _equal_times(np.arange(len(alphas)), alphas)
    labelled = [dim for dim in fitting if telling and _equal_times(labels.get(dim, ()), alphas)]
    return (labelled or fitting or others)[-1]


def _check_times(labels: NumbersLike, alphas: np.ndarray) -> None:
    if not _equal_times(labels := np.asarray(labels), alphas):
        first, second = (np.array2string(x, threshold=6, precision=7) for x in (labels, alphas))
        raise ValueError(f"errors has the times {first}, which must be alphas, {second}")


def _equal_times(labels: NumbersLike, alphas: np.ndarray) -> bool:
    labels = np.asarray(labels)
    numeric = labels.shape == alphas.shape and labels.dtype.kind in "iuf"
    return numeric and np.allclose(labels, alphas, rtol=_SAME_TIME, atol=0)
