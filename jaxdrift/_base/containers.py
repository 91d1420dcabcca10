"""Converts lists, masked arrays and the containers of pandas and xarray to NumPy's floats."""

from numbers import Real
from typing import Any

import jax
import numpy as np

# The standard order of a result's named axes. `None` stands for any other name.
_AXES = "run", "alpha", "example", "task", "student", "other_student", "teacher", None, "component"


def in_standard_order(dims: tuple[Any, ...]) -> list[Any]:
    """Sorts axis names: batches first, then as in `_AXES`, and others like "R_0" by name."""

    def rank(dim: Any) -> tuple[int, str]:
        place = _AXES.index(dim if dim in _AXES else None)
        return -1 if str(dim).startswith("batch_") else place, str(dim)

    return sorted(dims, key=rank)


def with_gaps(name: str, value: Any) -> np.ma.MaskedArray:
    """`value` as floats, masked where one is missing. xarray's axes get the standard order."""
    if known := tuple(dim for dim in getattr(value, "dims", ()) if dim in _AXES):
        value = value.transpose(..., *in_standard_order(known))
    try:
        array = np.ma.asarray(value) if _holds_masks(value) else np.asarray(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers, got {value!r}") from None
    gaps = np.ma.getmaskarray(array)
    if array.dtype == object and array.ndim:  # as from a nullable pandas table
        gaps = gaps | np.asarray(value.isna() if hasattr(value, "isna") else False)
        if all(isinstance(x, Real) and not isinstance(x, bool) for x in array[~gaps]):
            array = np.where(gaps, np.nan, array).astype(float)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be real numbers, got {value!r}")
    return np.ma.masked_array(np.asarray(array, float), gaps)


def without_gaps(name: str, value: Any) -> np.ndarray:
    plain = type(value) in (float, np.ndarray) or isinstance(value, jax.Array)
    if plain and getattr(value, "dtype", float) == np.dtype(float):
        return np.array(value)
    array = with_gaps(name, value)
    if array.mask.any():
        place = f" at {np.argwhere(array.mask)[0].tolist()}" if array.ndim else ""
        raise ValueError(f"{name} must have a number in every cell, but is masked or empty{place}")
    return np.array(array.data)


def _holds_masks(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, np.ma.MaskedArray) for part in parts)
