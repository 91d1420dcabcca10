"""What the checks of a user's optimiser and of a user's drift have in common."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from .._base.checks import is_traced
from .._core.authorship import overrides
from .._jax.jaxprs import operation, within
from .._jax.operations import find_misleading, is_smooth_function, may_step

# As a share of a part's shortest time scale. Over this step, a move must be rate × step.
SHORT_STEP = 1e-6


def differs(found: ArrayLike, expected: ArrayLike, relative: float = 1e-9) -> bool:
    """Whether two arrays differ by more than that share of the largest entry, or are not finite."""
    if is_traced(found, expected):
        raise TypeError(
            "an optimizer or a drift of your own cannot be checked while it reads a traced number "
            "from outside; make that number one of its fields"
        )
    found, expected = np.asarray(found), np.asarray(expected)
    with np.errstate(invalid="ignore"):
        return not np.max(abs(found - expected)) <= relative * np.max(abs(expected)) < np.inf


def check_continuous(
    part: Any, name: str, method: Callable[[Any], Any], *arguments: object
) -> None:
    """Refuses a method whose derivative may mislead, since no derivative would then be right."""
    if not overrides(part, name):
        return
    equations = jax.make_jaxpr(lambda part, *rest: method(part)(*rest))(part, *arguments).eqns
    steps = filter(may_step, within(*equations, skipped=is_smooth_function))
    if refused := [*steps, *find_misleading(*equations)]:
        raise ValueError(
            f"{type(part).__name__}.{name} must be continuous and have JAX's own derivatives, but "
            f"it uses the operation {operation(refused[0])!r}. Write it with smooth functions, "
            "abs, minimum and maximum"
        )
