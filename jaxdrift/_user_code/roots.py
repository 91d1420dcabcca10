"""Keeps a rounding error under a root from turning a user's schedule into NaN.

XLA compiles 1 − α/T as one fused 1 − α·(1/T), which can be −10⁻¹⁷ at α = T. A schedule that takes
its root, as Optax's polynomial one does, would be NaN there although its formula is not.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._checks import Range
from .._jaxprs import bind, called, propagate, within

# Of the first argument of operations that are finite at the edge of their domain.
_DOMAINS = {
    "sqrt": Range(0),
    "pow": Range(0),
    "asin": Range(-1, 1),
    "acos": Range(-1, 1),
    "acosh": Range(1, math.inf),
}


def forgiving(schedule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The same function, with such arguments moved back to the edge."""

    def value(alpha: Any) -> Any:
        # A new lambda, since JAX remembers a function's trace.
        trace = jax.make_jaxpr(lambda alpha: jnp.asarray(schedule(alpha)))(alpha)
        if not _has_root(*trace.jaxpr.eqns):
            return schedule(alpha)
        return propagate(trace.jaxpr, [*trace.consts, alpha], _forgiven)[0]

    return value


def _has_root(*equations: Any) -> bool:
    return any(equation.primitive.name in _DOMAINS for equation in within(*equations))


def _forgiven(equation: Any, inputs: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if name == "jit" and _has_root(equation):
        inner, consts = called(equation)
        return propagate(inner, consts + inputs, _forgiven)
    if name in _DOMAINS and jnp.issubdtype(jnp.result_type(inputs[0]), jnp.floating):
        inputs[0] = _DOMAINS[name].snapped(jnp.asarray(inputs[0]))
    return bind(equation, *inputs)
