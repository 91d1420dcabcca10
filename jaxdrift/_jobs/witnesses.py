"""The few runs that stand for all in the check of a quadrature, where the runs are not kept."""

from typing import Any

import jax
import numpy as np

from .._simulation.segments import Records


def witnesses(records: Records, xp: Any) -> Records:
    """At each time the first run, the one with the longest students and the one with the least
    error. The axes are (times, runs, …). The witnesses of joined witnesses are those of all runs.
    """
    # In single precision runs that differ only by rounding tie, so every machine picks the same.
    with np.errstate(over="ignore", invalid="ignore"):  # runs on their way to diverge
        ranked = xp.trace(records.Q, axis1=-2, axis2=-1), -records.error
        scores = [xp.nan_to_num(x.astype(np.float32), nan=-np.inf) for x in ranked]
    longest, best = (xp.argmax(x, axis=1) for x in scores)
    runs = xp.stack([xp.zeros_like(longest), longest, best], axis=1)
    return jax.tree.map(lambda x: x[xp.arange(len(runs))[:, None], runs], records)
