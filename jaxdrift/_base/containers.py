"""Converts lists, masked arrays and the containers of pandas and xarray to NumPy's floats."""

from collections.abc import Hashable, Iterable
from numbers import Real
from typing import TYPE_CHECKING

import jax
import numpy as np

if TYPE_CHECKING:
    import pandas
    import xarray
    from typing_extensions import TypeIs

# The standard order of a result's named axes. `None` stands for any other name.
_AXES = (
    *("run", "alpha", "point", "example"),
    *("task", "student", "other_student", "teacher", None, "component"),
)


def is_pandas(value: object) -> "TypeIs[pandas.DataFrame | pandas.Series]":
    """Whether it is a table or a column of pandas, which need not be imported to tell."""
    return hasattr(value, "iloc")


def from_arrow(value: object) -> object:
    """A table or a column of PyArrow as pandas's, and any other value as it is."""
    convert = getattr(value, "to_pandas", None)
    return convert() if convert and type(value).__module__.startswith("pyarrow") else value


def _is_xarray(value: object) -> "TypeIs[xarray.DataArray]":
    return hasattr(value, "dims")


def in_standard_order[Dim: Hashable](dims: Iterable[Dim]) -> list[Dim]:
    """Sorts axis names: batches first, then as in `_AXES`, and others like "R_0" by name."""

    def rank(dim: Hashable) -> tuple[int, str]:
        place = _AXES.index(dim if dim in _AXES else None)
        return -1 if str(dim).startswith("batch_") else place, str(dim)

    return sorted(dims, key=rank)


def with_gaps(name: str, value: object) -> np.ma.MaskedArray:
    """`value` as floats, masked where one is missing. xarray's axes get the standard order."""
    if _is_xarray(value) and (known := [dim for dim in value.dims if dim in _AXES]):
        value = value.transpose(..., *in_standard_order(known))
    try:
        array = np.ma.asarray(value) if _holds_masks(value) else np.asarray(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers, got {value!r}") from None
    gaps = np.ma.getmaskarray(array)
    if array.dtype == object and array.ndim:  # as from a nullable pandas table
        gaps = gaps | np.asarray(getattr(value, "isna", lambda: False)())
        if all(isinstance(x, Real) and not isinstance(x, bool) for x in array[~gaps]):
            array = np.where(gaps, np.nan, array).astype(float)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be real numbers, got {value!r}")
    return np.ma.masked_array(np.asarray(array, float), gaps)


def without_gaps(name: str, value: object) -> np.ndarray:
    plain = type(value) in (float, np.ndarray) or isinstance(value, jax.Array)
    if plain and getattr(value, "dtype", float) == np.dtype(float):
        return np.array(value)
    array = with_gaps(name, value)
    if array.mask.any():
        place = f" at {np.argwhere(array.mask)[0].tolist()}" if array.ndim else ""
        raise ValueError(f"{name} must have a number in every cell, but is masked or empty{place}")
    return np.array(array.data)


def _holds_masks(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, np.ma.MaskedArray) for part in parts)
