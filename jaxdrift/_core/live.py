"""Which units of a committee machine are alive, and how specialised those are."""

from collections.abc import Mapping

from .._base.checks import array_module, on_host
from .state import Numbers

# A unit is alive while its size |u| √Q, which scales its part of the output, is above this share
# of the largest unit's. Weight decay takes a spare one to zero exponentially.
_ALIVE = 0.1
LIVE = "live_units", "live_specialization"


def measure_live_units(R: Numbers, Q: Numbers, extras: Mapping[str, Numbers]) -> dict[str, Numbers]:
    """The number of live units, and their mean specialisation. R is that of one task."""
    R, Q, readout = on_host((R, Q, extras.get("readout")))
    xp = array_module(R, Q, readout)
    squares = Q.diagonal(0, -2, -1)
    if readout is not None:  # with a head for each task, a unit lives if any task uses it
        squares = squares * (readout**2 if readout.ndim == squares.ndim else (readout**2).max(-2))
    largest = squares.max(axis=-1, keepdims=True)
    is_alive = xp.where(xp.isnan(largest), xp.nan, squares > _ALIVE**2 * largest)
    ordered, count = xp.sort(R, axis=-1), is_alive.sum(axis=-1)
    gaps = ordered[..., -1] - ordered[..., -2] if R.shape[-1] > 1 else xp.nan * squares
    mean = (is_alive * gaps).sum(axis=-1) / xp.where(count > 0, count, xp.nan)
    return dict(zip(LIVE, (count, mean), strict=True))
