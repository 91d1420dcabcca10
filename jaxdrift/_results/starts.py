"""What `start=` may be, and where on the clock it stands."""

from typing import Any

from .._checks import FINITE
from .._models.base import AbstractModel
from .._models.state import RandomStart, State, StateAt, check_realisable
from .curve import Curve
from .fixed_point import FixedPoint
from .runs import Runs


def single_start(model: AbstractModel, start: Any) -> StateAt:
    found = resolve_start(model, start)
    if found.R.ndim > 2:
        raise ValueError(f"start must be one State, got a batch of {len(found.R)}; use jax.vmap")
    return found


def resolve_start(model: AbstractModel, start: Any, name: str = "start") -> StateAt:
    """The checked state, or batch of states, with the α at which it holds."""
    if start is None:
        return StateAt(model.start(), 0.0)
    clock, made = 0.0, None
    if isinstance(start, Curve | Runs):
        made = start.made if model.switches else None
        start, clock = start.final, start.alpha[..., -1]
    elif isinstance(start, StateAt):
        clock, made = start.alpha, start.made
    elif isinstance(start, FixedPoint):
        start = start.state
    elif isinstance(start, RandomStart):
        raise TypeError(
            f"{name} cannot be a RandomStart here: it is for simulate. For N → ∞ it is "
            "State(R=0, Q), whose exact symmetry only a finite N breaks"
        )
    elif not isinstance(start, State):
        raise TypeError(f"{name} must be a State, a Curve or Runs, got {start!r}")
    K, M = model.shape
    R, Q = start.R, start.Q
    if R.shape[-2:] != (K, M) or R.ndim > 3 or not R.size or Q.shape != (*R.shape[:-1], K):
        raise ValueError(
            f"{name} must have R of shape {(K, M)} and Q of shape {(K, K)} for this model, or one "
            f"more axis for a batch, got {R.shape} and {Q.shape}"
        )
    check_realisable(name, R, Q)
    for extra, values in start.extras.items():
        FINITE.array(f"the {extra} of {name}", values, R.shape[:-1])
    parts = {"R": R, "Q": Q, **start.extras}
    state = model.complete(State(**{k: x.astype(float) for k, x in parts.items()}))
    return StateAt(state, clock, made)
