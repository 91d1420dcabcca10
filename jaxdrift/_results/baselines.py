"""Two predictions of a stream's targets that ignore its inputs, and that a learner should beat.

One repeats the latest known target. The *running* one is the commonest label so far, or the mean so
far. A label stands as its index, and `labels` is None for targets that are numbers.
"""

from collections.abc import Hashable

import numpy as np
from jaxtyping import Array, Float

from .._base.checks import array_module

type Labels = tuple[Hashable, ...] | None
type Values = Float[Array | np.ndarray, " rows"]
# The number of targets with each label; or the number of targets, and their sum.
type Totals = Float[Array | np.ndarray, " n"]


def errors_of(predictions: Values, targets: Values, labels: Labels) -> Values:
    """½(y − ŷ)², or with `labels` 1 for a wrong one. NaN stays NaN."""
    miss = predictions - targets
    return miss**2 / 2 if labels is None else (miss != 0) + 0 * miss


def mean_of_known(errors: Values) -> Float[Array | np.ndarray, ""]:
    """A baseline's mean error, over the rows for which it has a prediction."""
    xp = array_module(errors)
    is_known = ~xp.isnan(errors)
    with np.errstate(all="ignore"):
        return xp.sum(errors, axis=-1, where=is_known) / xp.count_nonzero(is_known, axis=-1)


def latest_errors(earlier: Values, targets: Values, delay: int, labels: Labels) -> Values:
    """Each row's error if the latest known target is repeated, or NaN before there is any.

    `earlier` has the target that was learnt last, and then those that wait to be learnt.
    """
    known = array_module(earlier, targets).concatenate([earlier, targets], axis=-1)
    return _errors_when_due(known, targets, delay, labels)


def running_errors(
    totals: Totals, earlier: Values, targets: Values, delay: int, labels: Labels
) -> Values:
    """The same for the running baseline, which goes on from the `totals` of the learnt targets."""
    xp = array_module(totals, earlier, targets)
    coming = xp.concatenate([earlier[..., 1:], targets], axis=-1)

    def sums_so_far(first: Values, terms: Values) -> Values:
        return xp.cumsum(xp.concatenate([first[..., None], terms], axis=-1), axis=-1)

    with np.errstate(all="ignore"):
        if labels is None:
            counts = totals[..., :1] + np.arange(coming.shape[-1] + 1)
            guesses = sums_so_far(totals[..., 1], coming) / counts
        else:
            # The largest key tells the commonest label, and among equally common ones the first.
            L, keys = len(labels), 0
            for index in range(L):
                counts = sums_so_far(totals[..., index].astype(int), coming == index)
                keys = xp.maximum(keys, counts * L + (L - 1 - index))
            guesses = xp.where(keys < L, np.nan, L - 1 - keys % L)
    return _errors_when_due(guesses, targets, delay, labels)


def _errors_when_due(guesses: Values, targets: Values, delay: int, labels: Labels) -> Values:
    """`guesses` has a prediction from before any of the waiting and new targets is known, and one
    from after each of them.
    """
    count = targets.shape[-1]
    waiting = guesses.shape[-1] - 1 - count
    unknown = np.full((*targets.shape[:-1], min(delay - waiting, count)), np.nan)
    predictions = array_module(guesses).concatenate([unknown, guesses], axis=-1)[..., :count]
    with np.errstate(all="ignore"):
        return errors_of(predictions, targets, labels)


def first_totals(labels: Labels) -> np.ndarray:
    return np.zeros(2 if labels is None else len(labels))


def add_targets(totals: Totals, targets: Values, labels: Labels) -> Totals:
    xp = array_module(totals, targets)
    if labels is None:
        return totals + xp.stack([len(targets), xp.sum(targets)])
    return totals + xp.stack([xp.count_nonzero(targets == index) for index in range(len(labels))])
