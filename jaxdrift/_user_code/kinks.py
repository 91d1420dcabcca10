"""Where a user's rule or activation is not smooth, which its quadrature must know."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks import FINITE, numbers
from .._core.functions import Function

# Where a function is tried when a model is made. None is a round number, where 0/0 may lurk.
SAMPLES = np.linspace(-12, 12, 48) * 1.001
_SCAN = np.sinh(np.linspace(-5, 5.001, 4096))


def check_kinks(kinks: Any) -> tuple[float, ...] | None:
    if kinks is None:
        return None
    values = np.atleast_1d(numbers("kinks", kinks))
    return tuple(np.unique(FINITE.array("kinks", values, (values.size,))).tolist())


def declared_kinks(function: Any, kinks: tuple[float, ...] | None) -> Float[Array, " n"]:
    """Those given to the model, those found, and a module's, which may move with its numbers."""
    fixed = sorted({*(kinks or ()), *(function.found if isinstance(function, Function) else ())})
    own = getattr(getattr(function, "fn", function), "kinks", ())
    return jnp.concatenate([jnp.asarray(x, float).ravel() for x in (fixed, own)])


def undeclared(function: Any, kinks: Any, values: Callable[[Any, Array], Array]) -> list[float]:
    """Where values(function, x) jumps, other than at the kinks that are known."""
    with jax.ensure_compile_time_eval():
        known = declared_kinks(function, kinks)
    return [x for x in jumps(function, values) if not np.any(abs(np.asarray(known) - x) < 1e-8)]


def jumps(function: Any, values: Callable[[Any, Array], Array]) -> list[float]:
    """The first few, from a scan that zooms in on each step that stands out from its neighbours."""

    def steps(x: np.ndarray) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            y = np.asarray(values(function, jnp.asarray(x)))
        return abs(np.diff(y, axis=0)).reshape(len(x) - 1, -1).max(axis=1)

    size, found = steps(_SCAN), []
    around = np.maximum(np.roll(size, 1), np.roll(size, -1))
    for i in np.flatnonzero(size > 1.5 * around + 1e-7)[:12]:
        x, left = _SCAN, 0.0
        for _ in range(3):
            x = np.linspace(x[i], x[i + 1], len(_SCAN))
            i, left = np.argmax(finer := steps(x)), finer.max()
        found += [round(float(x[i]), 10) + 0.0] * bool(left > 1e-7)
    return found


def adopted(name: str, function: Any, places: list[float]) -> Any:
    """A plain function keeps the places found. A module's would go stale as it is tuned."""
    if isinstance(function, Function):
        return Function(function.fn, tuple(places))
    if places:
        raise ValueError(
            f"{name} is not smooth at {', '.join(f'{x:g}' for x in places)}; give "
            f"{type(function).__name__} a property kinks that returns such places from its fields"
        )
    return function
