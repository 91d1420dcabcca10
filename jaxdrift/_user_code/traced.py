"""A user's function, frozen as the operations that it traces to now.

JAX knows a compiled program by its function, which may read variables that have changed since. Two
`Traced` functions are equal if they compute the same, so a program is reused exactly when it is
still right.
"""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr
from jaxtyping import ArrayLike

from .._base.checks import is_traced
from .._core.verbs import collect_report
from .._jax.fingerprint import Cache, operations_digest
from .._jax.jaxprs import holds_data

# Our verbs' traces are long, and JAX returns the same objects again, so their digests are kept.
_DIGESTS: Cache = weakref.WeakKeyDictionary()


class Traced(eqx.Module):
    """A function's trace. Call it with arguments of the shapes that it was traced with."""

    closed_over: list[jax.Array]
    operations: "_Operations" = eqx.field(static=True)
    holds_data: bool = eqx.field(static=True)

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        # A new lambda, since JAX remembers a function's trace.
        with collect_report() as report:
            trace, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
        # The trace's constants become a program's arguments, but inner functions keep theirs.
        self.holds_data = report.holds_data or holds_data(trace, own_constants=False)
        self.closed_over = list(map(_release_from_device, trace.consts))
        self.operations = _Operations(trace.jaxpr, shapes)

    def __call__(self, *arguments: object) -> Any:
        operations = self.operations
        found = eval_jaxpr(operations.jaxpr, self.closed_over, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(operations.shapes), found)


def _release_from_device(array: ArrayLike) -> jax.Array:
    """The array without a fixed device, so that it can go wherever the program runs."""
    if not is_traced(array) and getattr(array, "committed", False):
        return jax.device_put(jax.device_get(array))
    return jnp.asarray(array)


class _Operations:
    """The static part of a `Traced` function, which compares by its digest."""

    def __init__(self, jaxpr: Jaxpr, shapes: Any) -> None:
        self.jaxpr, self.shapes = jaxpr, shapes
        self._key = operations_digest(jaxpr, _DIGESTS), jax.tree.structure(shapes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Operations) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a trace means nothing to another process")
