"""Tells the user where a finer quadrature would change a result.

The result itself is worked out again and compared. A comparison of the averages would miss the
small ones, which can decide where a slow flow ends.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .._checks import under_transformation, warn
from .._core.model import AbstractModel
from .._core.state import State

_RELATIVE, _ABSOLUTE = 1e-4, 1e-8
_LOOKS = 12

# Numbers by name. Those of "R" and "Q" are judged against the largest entry of their matrix.
Judged = Mapping[str, Any]


class QuadratureWarning(UserWarning):
    """A finer quadrature gives a noticeably different result."""


def warn_if_coarse(
    model: AbstractModel, state: State, found: Judged, again: Callable[[Any], Judged]
) -> Judged | None:
    """`again(model)` works out `found` anew, from states like `state`. Returns that, if it did."""
    order = model.quadrature_order(state)
    if order is None or under_transformation(model, state, found):
        return None
    if not any(np.isfinite(x).any() for x in found.values()):
        return None
    finer = model._refined(state)
    for name, fine in (second := again(finer)).items():
        coarse, fine = np.asarray(found[name]), np.asarray(fine)
        size = (
            abs(fine).max(axis=(-2, -1), keepdims=True)
            if name[-2:].strip() in ("R", "Q")
            else abs(fine)
        )
        with np.errstate(invalid="ignore"):
            excess = abs(coarse - fine) / (_RELATIVE * size + _ABSOLUTE)
        excess = np.where(np.isnan(coarse) | (coarse == fine), 0, np.nan_to_num(excess, nan=np.inf))
        if excess.max(initial=0) > 1:
            worst = np.argmax(excess)
            old, new = coarse.flat[worst], fine.flat[worst]
            change = f"{name} from {old:.6g} to {new:.6g}"
            if model._takes_points(state):
                message = (
                    f"{order} quasi-random points leave {name} in doubt by about "
                    f"{abs(new - old):.1g}: {finer.order} others change {change}. Give the model "
                    "more with order="
                )
            else:
                message = (
                    f"the quadrature of order {order} is too coarse: order {finer.order} changes "
                    f"{change}. Give the model a higher order=, and declare its jumps, kinks and "
                    "steep places with kinks= or, in a model of your own, in borders(state)"
                )
            warn(message, QuadratureWarning)
            break
    return second


def warn_if_errors_are_coarse(model: AbstractModel, states: State, alphas: Any) -> None:
    """For runs, whose steps are exact: only the error that they record is an average."""
    if model.quadrature_order(states) is None or under_transformation(model, states, alphas):
        return
    states = jax.tree.map(lambda x: np.asarray(x, float), states)
    sizes = np.trace(states.Q, axis1=-2, axis2=-1)
    looks = [np.unravel_index(flat, sizes.shape) for flat in some_of(sizes)]

    def errors(model: AbstractModel) -> Judged:
        times = np.broadcast_to(alphas, sizes.shape)
        each = (_error(model, jax.tree.map(lambda x, i=i: x[i], states), times[i]) for i in looks)
        return {"error": np.array(list(each))}

    warn_if_coarse(model, states, errors(model), errors)


def some_of(values: np.ndarray) -> list[int]:
    """The flat indices of the least, the largest and a few others among the finite values."""
    finite = np.flatnonzero(np.isfinite(values))
    if not len(finite):
        return []
    ends = [np.argmin(values.flat[finite]), np.argmax(values.flat[finite])]
    spread = np.linspace(0, len(finite) - 1, _LOOKS).astype(int)
    return list(dict.fromkeys(finite[[*ends, *spread]].tolist()))


@jax.jit
def _error(model: AbstractModel, state: State, alpha: Any) -> Any:
    return model.measure(state, alpha)["error"]
