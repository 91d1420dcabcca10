"""A user's function as the operations that it traces to now.

JAX knows a program by its function, which may read variables that have changed since. Two of these
are equal if they compute the same, so a program is reused exactly when it is still right.
"""

import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend import core

from .._checks import is_traced
from .._fingerprint import array_bytes


class Traced(eqx.Module):
    """It takes arguments like those that it was traced with."""

    closed_over: list[jax.Array]
    operations: "_Operations" = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        # A new lambda, since JAX remembers a function's trace.
        trace, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
        self.closed_over = list(map(_unplaced, trace.consts))
        self.operations = _Operations(trace.jaxpr, shapes)

    def __call__(self, *arguments: Any) -> Any:
        own = self.operations
        found = eval_jaxpr(own.jaxpr, self.closed_over, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(own.shapes), found)


def _unplaced(array: Any) -> jax.Array:
    """Free to go to whichever devices the program runs on."""
    if not is_traced(array) and getattr(array, "committed", False):
        return jax.device_put(jax.device_get(array))
    return jnp.asarray(array)


class _Operations:
    def __init__(self, jaxpr: Any, shapes: Any) -> None:
        self.jaxpr, self.shapes = jaxpr, shapes
        self._key = _key(jaxpr), jax.tree.structure(shapes)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Operations) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> Any:
        raise TypeError("a trace means nothing to another process")


# Our verbs' traces are long, and JAX gives the same ones again.
_KEYS: weakref.WeakKeyDictionary[Any, frozenset[Any]] = weakref.WeakKeyDictionary()


def _key(jaxpr: Any) -> frozenset[Any]:
    """A set of one tuple, since a frozenset remembers its hash."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    places = {variable: i for i, variable in enumerate(inputs)}

    def read(x: Any) -> Any:
        return (array_bytes(x.val), x.aval) if isinstance(x, core.Literal) else places[x]

    steps: list[Any] = [tuple(x.aval for x in inputs)]
    for equation in jaxpr.eqns:
        params = tuple((name, _parameter(x)) for name, x in equation.params.items())
        steps.append((equation.primitive, params, *map(read, equation.invars)))
        for variable in equation.outvars:
            places[variable] = len(places)
    return frozenset([(*steps, *map(read, jaxpr.outvars))])


def _parameter(value: Any) -> Any:
    """Functions, such as callbacks and rules for derivatives, count by their identity."""
    if hasattr(value, "eqns"):
        if (key := _KEYS.get(value)) is None:
            key = _KEYS[value] = _key(getattr(value, "jaxpr", value))
        return key, *map(array_bytes, getattr(value, "consts", ()))
    if isinstance(value, tuple):
        return tuple(map(_parameter, value))
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


class _Identity:
    """Holds on to the value, so that no other can take its address."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Identity) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)
