"""Polynomials that stand in for special functions where those are slow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

_HIGHEST_DEGREE = 64  # of the interpolation, whose series is then cut off
_ROUNDING = 4e-15  # smaller coefficients of that series are only its rounding errors


def fit(
    function: Callable[[np.ndarray], np.ndarray],
    low: float,
    high: float,
    tolerance: float | np.floating,
) -> list[float]:
    """Coefficients, by rising power, of a smooth function of order 1 on [low, high]."""
    series = np.polynomial.Chebyshev.interpolate(
        function, _HIGHEST_DEGREE, (low, high)
    ).coef.astype(float)
    degree = np.argmax(np.maximum(abs(series[:-1]), abs(series[1:])) < max(tolerance, _ROUNDING))
    shorter = np.polynomial.Chebyshev(series[:degree], (low, high))
    return shorter.convert(kind=np.polynomial.Polynomial).coef.tolist()


def horner(coefficients: Sequence[float], x: Array) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def chebyshev(coefficients: Sequence[float | Array], x: Array) -> Array:
    """Clenshaw's sum of a Chebyshev series."""
    last: Any = 0.0
    before: Any = 0.0
    for coefficient in coefficients[:0:-1]:
        last, before = 2 * x * last + (coefficient - before), last
    return x * last + (coefficients[0] - before)
