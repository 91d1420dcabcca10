"""The one loop that repeats a solve, with better settings each time, until its result will do.

A compiled solve never retries: it returns a result with a status code. The driver shows that result
to a list of *remedies*, such as another solver or a finer quadrature. The first that has doubts and
knows better settings gets another solve, which all of them then review anew.

The driver decides what a JAX transformation means for all that. Under `jit` a doubt is not known in
time to act on it, so the first settings must do, and the doubt becomes the result's status.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtyping import ArrayLike

from .._base.checks import known_any, may_be_traced, on_host
from .._core.model import AbstractModel
from .base import AbstractResult
from .status import Status


class Settings[Solver](NamedTuple):
    """What may change from one solve to the next."""

    model: AbstractModel  # with the `order` of its quadrature
    solver: Solver  # None for a solve that has no choice of solver


class Attempt[Solver, Result](NamedTuple):
    settings: Settings[Solver]
    result: Result


class Review[Solver, Result](NamedTuple):
    """What a remedy makes of an attempt."""

    # The attempt's result, with anything that the remedy has to add.
    result: Result
    # Flags, of which any that is true calls for another solve.
    doubts: ArrayLike = False
    # Makes the next attempt, or gives None if no better settings are left. Each retry must use some
    # up, so that the driver ends.
    retry: Callable[[], Attempt[Solver, Result] | None] = lambda: None
    # Marks the result as failed where doubts remain, if its status does not say so already.
    mark: Callable[[Result], Result] = lambda result: result


type Solve[Solver, Result] = Callable[[Settings[Solver]], Result]
# A remedy may itself solve with other settings, in order to compare the results.
type Remedy[Solver, Result] = Callable[
    [Attempt[Solver, Result], Solve[Solver, Result]], Review[Solver, Result]
]


def drive[Solver, Result](
    solve: Solve[Solver, Result],
    settings: Settings[Solver],
    remedies: Sequence[Remedy[Solver, Result]],
    shortcut: Settings[Solver] | None = None,
) -> Result:
    """The result of the first attempt that no remedy can improve on.

    `shortcut` has cheaper settings that usually do, and from which a remedy leads to `settings`.
    A plain call begins with those.
    """
    if shortcut is not None and not may_be_traced(settings):
        settings = shortcut
    attempt, waiting = Attempt(settings, solve(settings)), list(remedies)
    while waiting:
        review = waiting.pop(0)(attempt, solve)
        has_doubts = known_any(review.doubts)  # None if they are not known yet
        if has_doubts and (better := review.retry()) is not None:
            attempt, waiting = better, list(remedies)
        elif has_doubts is False:
            attempt = attempt._replace(result=review.result)
        else:
            attempt = attempt._replace(result=review.mark(review.result))
    return attempt.result


def has_status(result: AbstractResult, status: Status) -> ArrayLike:
    """A flag for each member of the result. A plain call needs no JAX operation for it."""
    return on_host(result.code) == status.value
