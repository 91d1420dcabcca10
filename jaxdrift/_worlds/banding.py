"""Gathers many eigenvalues into a few bands that give nearly the same learning curve.

At any time the error is led by the modes that are just being learnt, so the eigenvalues are cut
into groups that are equally narrow on a logarithmic scale. Each group then becomes two bands with
its mean, variance and skewness: Gauss's quadrature, but with whole numbers of coordinates.
"""

import itertools

import numpy as np

# Of the mean. Modes far below this take 10⁵ units of α to learn, and share ever wider groups.
_SLOW = 1e-5
_HALVINGS = 50
_ALIKE = 1e-9  # relative; eigenvalues closer than this are one

# A band's variance, its number of eigenvalues, and the teachers' share in those.
Band = tuple[float, int, float]


def in_bands(
    eigenvalues: np.ndarray, weights: np.ndarray, bands: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The variances, fractions and teachers' shares, from falling eigenvalues and their shares."""
    end = int(np.count_nonzero(eigenvalues)) if bands > 1 else len(eigenvalues)
    zeros = [_whole(eigenvalues[end:], weights[end:])] if end < len(eigenvalues) else []
    if (bands := bands - len(zeros)) == 1:
        found = [_whole(eigenvalues[:end], weights[:end])]
    else:
        groups = itertools.pairwise(_borders(eigenvalues[:end], _SLOW * eigenvalues.mean(), bands))
        found = [band for a, b in groups for band in _pair(eigenvalues[a:b], weights[a:b])]
    variances, counts, teacher = map(np.array, zip(*found, *zeros, strict=True))
    return variances, counts / len(eigenvalues), teacher / weights.sum()


def _borders(values: np.ndarray, slow: float, bands: int) -> list[int]:
    """Those of groups that are as narrow as so many bands allow."""
    rising = -np.log(values + slow)

    def cost(borders: list[int]) -> int:
        return sum(2 - _are_alike(values[a:b]) for a, b in itertools.pairwise(borders))

    def cover(width: float) -> list[int]:
        borders = [0]
        while len(borders) <= bands + 1 and borders[-1] < len(rising):
            borders.append(int(np.searchsorted(rising, rising[borders[-1]] + width, "right")))
        return borders

    low, high = 0.0, float(np.ptp(rising)) + 1
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if cost(cover(middle)) <= bands else (middle, high)
    borders = cover(high)
    # A band that is left over takes the first eigenvalue of a group.
    for a, b in itertools.pairwise(borders):
        if not _are_alike(values[a:b]) and cost(more := sorted({*borders, a + 1})) <= bands:
            borders = more
    return borders


def _are_alike(values: np.ndarray) -> bool:
    return bool(values[0] - values[-1] <= _ALIKE * values[0])


def _whole(values: np.ndarray, weights: np.ndarray) -> Band:
    return float(values.mean()), len(values), float(weights.sum())


def _pair(values: np.ndarray, weights: np.ndarray) -> list[Band]:
    """The teachers' shares keep the variance of their fields."""
    if _are_alike(values):
        return [_whole(values, weights)]
    n, mean, deviation = len(values), values.mean(), values.std()
    skewness = np.mean(((values - mean) / deviation) ** 3)
    upper = int(np.clip(round(n * (1 - skewness / np.hypot(2, skewness)) / 2), 1, n - 1))
    # Rounding that number must not put the lower band below the least eigenvalue.
    low = max(mean - deviation * np.sqrt(upper / (n - upper)), values[-1])
    high = low + (mean - low) * n / upper
    share = float(np.clip(weights @ (values - low) / (high - low), 0, weights.sum()))
    return [(high, upper, share), (low, n - upper, weights.sum() - share)]
