"""Raises the order of a quadrature until a finer one confirms the result.

The result itself is worked out again and compared. A comparison of the averages would miss the
small ones, which can decide where a slow flow ends.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.checks import is_traced, known_any, warn
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.orders import accuracy, quadrature_order, raised, refined, takes_points
from .._core.state import State
from .._core.verbs import note_limited_means
from .base import AbstractResult, Judged
from .status import Status

# Takes a result, its model and a finer model, and gives the numbers to compare at both orders.
Comparison = Callable[[Any, Any, Any], tuple[Judged, Judged]]

_ABSOLUTE = 1e-8
# The finer result has an error too, so a difference may use up only this share of the accuracy.
_MARGIN = 0.5


class QuadratureWarning(UserWarning):
    """A finer quadrature changes the result noticeably."""


def resolved[Result: AbstractResult](
    solve: Callable[[Any], Result],
    model: AbstractModel,
    start: State,
    compare: Comparison | None = None,
    fail: Callable[[Result, Any, Any, Any], Result] | None = None,
    resume: Callable[[Any, Result], Result] | None = None,
) -> Result:
    """solve(model), at an order that a finer one confirms, or else with the status `inaccurate`.

    By default the whole result is computed again at the finer order. Under `jit` the outcome of the
    comparison is not known in time to raise the order, so there the first order must do.

    fail(result, verdict, its model, the finer one) may mark just a part of the result as failed.
    resume(finer model, result) may reach the finer result from the coarser one, at less cost.
    """
    if quadrature_order(model, start) is None:
        return solve(model)
    is_named, tolerance = model.order is not None, allowed_difference(model, start)
    current, finer = model, refined(model, start)
    result, second = solve(model), None
    if is_named and is_traced(result):
        return result
    while True:
        if compare:
            old, new = jax.lax.stop_gradient(compare(result, current, finer))
        else:
            fixed = jax.lax.stop_gradient(finer)
            second = resume(fixed, jax.lax.stop_gradient(result)) if resume else solve(fixed)
            old, new = jax.lax.stop_gradient((result.judged(), second.judged()))
        excess = {name: excess_of(name, old[name], new[name], tolerance) for name in old}
        # Each member of a batch of starts has its own verdict, unless `compare` has pooled them.
        members = () if compare else result.code.shape
        coarse = sum(x.reshape(*members, -1).max(axis=-1) > 1 for x in excess.values()) > 0
        if is_named:
            _warn_if_coarse(model, start, old, new, excess)
            break
        if (verdict := known_any(coarse)) is False:
            break
        if verdict is None or (finest := raised(finer, start)) is None:
            if verdict is None:
                note_limited_means()
            if fail:
                result = fail(result, coarse, current, finer)
            else:
                result = result.failing(coarse, Status.inaccurate)
            break
        current, finer = finer, finest
        result = solve(current) if second is None or is_traced(result) else second
    if takes_points(model, start) and second is not None and hasattr(result, "quadrature_error"):
        result = with_fields(result, quadrature_error=abs(new["error"] - old["error"]))
    return with_fields(result, model=with_fields(result.model, order=model.order))


def allowed_difference(model: AbstractModel, start: State) -> float:
    """The relative difference that is allowed between the results of two orders."""
    return _MARGIN * accuracy(model, start)


def excess_of(name: str, old: Any, new: Any, tolerance: float) -> Any:
    """|old − new| in units of the allowed difference. Two NaN agree, as do two infinities."""
    xp: Any = jnp if is_traced(old, new) else np
    old, new = xp.asarray(old), xp.asarray(new)
    # An overlap is judged against the largest of its matrix.
    size = abs(new).max(axis=(-2, -1), keepdims=True) if name in ("R", "Q") else abs(new)
    with np.errstate(invalid="ignore"):
        excess = xp.nan_to_num(abs(old - new) / (tolerance * size + _ABSOLUTE), nan=np.inf)
    return xp.where((old == new) | (xp.isnan(old) & xp.isnan(new)), 0, excess)


def _warn_if_coarse(model: Any, start: State, old: Judged, new: Judged, excess: Judged) -> None:
    for name in [name for name in excess if excess[name].max() > 1][:1]:
        before, after = (np.asarray(x[name]).flat[np.argmax(excess[name])] for x in (old, new))
        warn(
            f"the quadrature of order {model.order} is too coarse: order "
            f"{refined(model, start).order} changes {name} from {before:.6g} to {after:.6g}. Leave "
            "order out, and it is chosen for you",
            QuadratureWarning,
        )
