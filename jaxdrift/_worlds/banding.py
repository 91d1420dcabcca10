"""Gathers many eigenvalues into a few bands that give nearly the same learning curve.

At any time the error is led by the modes that are just being learnt, so the eigenvalues are cut
into groups that are equally narrow on a logarithmic scale. Each group then becomes two bands with
its mean, variance and skewness: Gauss's quadrature, but with whole numbers of coordinates.

Unless the user names a number of bands, groups are then halved until the bands pass a test. A
linear unit with a small η has the error Σ w λ exp(−2λt) at the time t = ηα, where w is the share of
student minus teacher in each mode. The sum over the bands must match that over all eigenvalues at
every t. The errors that drift, decay and noise leave are integrals of such sums, so they match too.
"""

import functools
import itertools

import numpy as np

_FIRST_BANDS = 32  # the default begins with these, and keeps them if they pass
# The sums must match to this share. It leaves a margin to the 1% that the manual promises for a
# curve, since a large η feeds the error back into the steps, and so amplifies the mismatch.
_TOLERANCE = 0.007
# Below this share of its start, a sum's tolerance shrinks no further. The promise ends at 10⁻¹⁰,
# but at 99% of the largest stable η a curve lies a hundred times above its sum.
_LEAST_ERROR = 1e-12
_TIME_STEP = 0.1  # in log t. The mismatch varies on a scale of 0.2 or more
# In log λ. The test's exact sums merge eigenvalues this close, which changes them by under 0.03%.
_RESOLUTION = 0.003
_BLOCK = 2**20  # terms of those sums that are in memory at once
# Relative to the mean λ. Modes far below take 10⁵ units of α to learn, and begin in wider groups.
_SLOW = 1e-5
_HALVINGS = 50
_ALIKE = 1e-9  # relative; eigenvalues closer than this are one

# A band's variance, its number of eigenvalues, and the teachers' share in those.
Band = tuple[float, int, float]


def in_bands(
    eigenvalues: np.ndarray, weights: np.ndarray, bands: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The variances, fractions and teachers' shares, from falling eigenvalues and their shares.

    There are at most that many `bands`, or for None as many as the test needs.
    """
    count = bands or _FIRST_BANDS
    end = int(np.count_nonzero(eigenvalues)) if count > 1 else len(eigenvalues)
    zeros = [_whole(eigenvalues[end:], weights[end:])] if end < len(eigenvalues) else []
    if (count := count - len(zeros)) == 1:
        found = [_whole(eigenvalues[:end], weights[:end])]
    else:
        borders = _borders(eigenvalues[:end], _SLOW * eigenvalues.mean(), count)
        if bands is None:
            borders = _halve_groups(eigenvalues[:end], weights[:end], borders)
        groups = itertools.pairwise(borders)
        found = [band for a, b in groups for band in _pair(eigenvalues[a:b], weights[a:b])]
    variances, counts, teacher = map(np.array, zip(*found, *zeros, strict=True))
    return variances, counts / len(eigenvalues), teacher / weights.sum()


def _halve_groups(values: np.ndarray, weights: np.ndarray, borders: list[int]) -> list[int]:
    """Halves the group with the largest mismatch, on the scale of log λ, until the test passes."""
    rising = -np.log(values)
    # Student minus teacher lies along the teachers or, like a start or noise, evenly in all modes.
    errors = np.stack([weights * values, values])
    least = np.maximum(_LEAST_ERROR * errors.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    # The times run from before the fastest mode moves, to when the last one that counts is learnt.
    counts = np.any(np.cumsum(errors[:, ::-1], axis=1) > _TOLERANCE * least, axis=0)
    first, last = np.log(_TOLERANCE / 10), np.log(-np.log(_TOLERANCE * _LEAST_ERROR) / 2)
    log_times = np.arange(first + rising[0], last + rising[counts.sum() - 1], _TIME_STEP)

    @functools.cache
    def sums(a: int, b: int) -> np.ndarray:
        """The test's sums for one group, on the axes (exact or banded, row of `errors`, time)."""
        variances, sizes, shares = np.array(_pair(values[a:b], weights[a:b])).T
        exact = [_left(*_merge_modes(rising[a:b], x), log_times) for x in errors[:, a:b]]
        banded = [_left(-np.log(variances), w * variances, log_times) for w in (shares, sizes)]
        return np.array([exact, banded])

    while True:
        exact, banded = np.stack([sums(a, b) for a, b in itertools.pairwise(borders)], axis=-1)
        faults = (banded - exact) / np.maximum(exact.sum(axis=-1), least)[..., None]
        faults = faults.reshape(-1, len(borders) - 1)  # a column for each group
        worst = faults[np.argmax(abs(faults.sum(axis=1)))]
        if abs(worst.sum()) <= _TOLERANCE:
            return borders
        group = int(np.argmax(worst * np.sign(worst.sum())))
        a, b = borders[group : group + 2]
        middle = int(np.searchsorted(rising, (rising[a] + rising[b - 1]) / 2))
        borders = [*borders[: group + 1], middle, *borders[group + 1 :]]


def _merge_modes(rising: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merges modes of nearly equal −log λ and adds their errors, so that a million sum quickly."""
    cells = ((rising - rising[0]) / _RESOLUTION).astype(int)
    totals, moments = np.bincount(cells, errors), np.bincount(cells, errors * rising)
    return moments[totals > 0] / totals[totals > 0], totals[totals > 0]


def _left(rising: np.ndarray, errors: np.ndarray, log_times: np.ndarray) -> np.ndarray:
    """The error left at each time, from modes with −log λ = `rising` and these initial errors."""
    with np.errstate(over="ignore"):  # a mode with λt = ∞ has been learnt
        blocks = np.array_split(log_times, 1 + len(log_times) * len(rising) // _BLOCK)
        return np.concatenate([np.exp(-2 * np.exp(t[:, None] - rising)) @ errors for t in blocks])


def _borders(values: np.ndarray, slow: float, bands: int) -> list[int]:
    """The indices that cut the eigenvalues into the narrowest groups that `bands` bands allow."""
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
    """Two bands for one group. The teachers' share is split to keep their fields' variance."""
    if _are_alike(values):
        return [_whole(values, weights)]
    # Squares of tiny eigenvalues would underflow. A power of two scales them without rounding.
    n, mean, power = len(values), values.mean(), np.frexp(values[0])[1]
    deviation = np.ldexp(np.ldexp(values, -power).std(), power)
    skewness = np.mean(((values - mean) / deviation) ** 3)
    upper = int(np.clip(round(n * (1 - skewness / np.hypot(2, skewness)) / 2), 1, n - 1))
    # Rounding that number must not put the lower band below the least eigenvalue.
    low = max(mean - deviation * np.sqrt(upper / (n - upper)), values[-1])
    high = low + (mean - low) * n / upper
    share = float(np.clip(weights @ (values - low) / (high - low), 0, weights.sum()))
    return [(high, upper, share), (low, n - upper, weights.sum() - share)]
