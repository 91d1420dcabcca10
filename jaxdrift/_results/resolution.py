"""The remedy that raises the order of a quadrature until a finer one confirms the result.

The result itself is worked out again and compared. A comparison of the averages would miss the
small ones, which can decide where a slow flow ends.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from .._base.checks import array_module, is_traced, warn
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.orders import accuracy, quadrature_order, raise_order, refine_order, takes_points
from .._core.state import State
from .base import AbstractResult, Judged
from .driver import Attempt, Review, Settings, Solve, drive
from .status import Status

# Takes a result, its model and a finer model, and gives the numbers to compare at both orders.
type Compare[Result] = Callable[[Result, AbstractModel, AbstractModel], tuple[Judged, Judged]]
# Takes a result, whether it is too coarse, its model and the finer one, and marks it as failed.
type Fail[Result] = Callable[[Result, ArrayLike, AbstractModel, AbstractModel], Result]
# Takes a finer model and the coarser result, and gives the finer result.
type Refine[Result] = Callable[[AbstractModel, Result], Result]

_ABSOLUTE = 1e-8  # the absolute accuracy that the manual promises of a quadrature
# The finer result has an error too, so a difference may use up only this share of the accuracy.
_MARGIN = 0.5


class QuadratureWarning(UserWarning):
    """A finer quadrature changes the result noticeably.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     curve = jd.integrate(jd.LVQ(eta=1, rule=jd.RSLVQ(0.5), order=3), [5])
    >>> [warning.category.__name__ for warning in caught]
    ['QuadratureWarning']
    """


@dataclass(frozen=True)
class ConfirmOrder[Result: AbstractResult]:
    """A `Remedy` for a coarse quadrature. A result that no finer order confirms is `inaccurate`.

    An order that the user has named is used as it is, with a warning if it is too coarse.
    """

    model: AbstractModel  # as the user gave it
    start: State | None
    # By default the whole result is computed again at the finer order, and fails as a whole. These
    # may compare less, mark just a part as failed, and reach the finer result at less cost.
    compare: Compare[Result] | None = None
    fail: Fail[Result] | None = None
    refine: Refine[Result] | None = None

    def __call__[Solver](
        self, attempt: Attempt[Solver, Result], solve: Solve[Solver, Result]
    ) -> Review[Solver, Result]:
        (current, solver), result = attempt
        model, start, is_named = self.model, self.start, self.model.order is not None
        if quadrature_order(model, start) is None or (is_named and is_traced(result)):
            return Review(result)
        # The first comparison takes a short stride, since it usually confirms the result.
        finer = (
            refine_order(model, start)
            if current.order == model.order
            else raise_order(current, start)
        )
        assert finer is not None  # `retry` goes only to orders that have a finer one

        second = None
        if self.compare:
            old, new = jax.lax.stop_gradient(self.compare(result, current, finer))
        else:
            fixed = jax.lax.stop_gradient(finer)
            if self.refine:
                second = self.refine(fixed, jax.lax.stop_gradient(result))
            else:
                second = solve(Settings(fixed, solver))
            old, new = jax.lax.stop_gradient(
                (result.numbers_to_confirm(), second.numbers_to_confirm())
            )
        tolerance = allowed_difference(model, start)
        excess = {name: excess_of(name, old[name], new[name], tolerance) for name in old}

        noted = with_fields(result, model=with_fields(result.model, order=model.order))
        if takes_points(model, start) and second is not None and hasattr(noted, "quadrature_error"):
            noted = with_fields(noted, quadrature_error=abs(new["error"] - old["error"]))
        if is_named:
            _warn_if_coarse(model, finer, old, new, excess)
            return Review(noted)

        # Each member of a batch of starts has its own verdict, unless `compare` has pooled them.
        members = () if self.compare else result.code.shape
        is_coarse = sum(x.reshape(*members, -1).max(axis=-1) > 1 for x in excess.values()) > 0

        def retry() -> Attempt[Solver, Result] | None:
            if raise_order(finer, start) is None:
                return None
            settings = Settings(finer, solver)
            # The second result has no derivatives, so it serves only a plain call.
            if second is None or is_traced(result):
                return Attempt(settings, solve(settings))
            return Attempt(settings, second)

        def mark(result: Result) -> Result:
            if self.fail:
                return self.fail(result, is_coarse, current, finer)
            return result.fail_where(is_coarse, Status.inaccurate)

        return Review(noted, is_coarse, retry, mark)


def solve_at_confirmed_order[Result: AbstractResult](
    solve: Callable[[AbstractModel], Result],
    model: AbstractModel,
    start: State | None,
    compare: Compare[Result] | None = None,
    fail: Fail[Result] | None = None,
    refine: Refine[Result] | None = None,
) -> Result:
    """Drives solve(model), for which `ConfirmOrder` is the only remedy."""
    remedy = ConfirmOrder(model, start, compare, fail, refine)
    return drive(lambda settings: solve(settings.model), Settings(model, None), [remedy])


def allowed_difference(model: AbstractModel, start: State | None) -> float:
    """The relative difference that is allowed between the results of two orders."""
    return _MARGIN * accuracy(model, start)


def excess_of(name: str, old: ArrayLike, new: ArrayLike, tolerance: float) -> Array | np.ndarray:
    """|old − new| in units of the allowed difference. Two NaN agree, as do two infinities."""
    xp = array_module(old, new)
    before, after = xp.asarray(old), xp.asarray(new)
    # An overlap is judged against the largest of its matrix.
    size = abs(after).max(axis=(-2, -1), keepdims=True) if name in ("R", "Q") else abs(after)
    with np.errstate(invalid="ignore"):
        excess = xp.nan_to_num(abs(before - after) / (tolerance * size + _ABSOLUTE), nan=np.inf)
    return xp.where((before == after) | (xp.isnan(before) & xp.isnan(after)), 0, excess)


def _warn_if_coarse(
    model: AbstractModel,
    finer: AbstractModel,
    old: Judged,
    new: Judged,
    excess: dict[str, Array | np.ndarray],
) -> None:
    name = next((name for name in excess if excess[name].max() > 1), None)
    if name is None:
        return
    before, after = (np.asarray(x[name]).flat[np.argmax(excess[name])] for x in (old, new))
    warn(
        f"the quadrature of order {model.order} is too coarse: order {finer.order} changes {name} "
        f"from {before:.6g} to {after:.6g}. Leave order out, and it is chosen for you",
        QuadratureWarning,
    )
