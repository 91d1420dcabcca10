"""Keeps a rounding error under a root from turning a user's schedule into NaN.

XLA compiles 1 − α/T as one fused 1 − α·(1/T), which can be −10⁻¹⁷ at α = T. A schedule that takes
its root, as Optax's polynomial one does, would be NaN there although its formula is not.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxtyping import Array, ArrayLike

from .._base.checks import Range
from .jaxprs import bind, interpret, interpret_call, operation, within

# The operations that are finite at the edge of their domain, with the first argument's domain.
_DOMAINS = {
    "sqrt": Range(0),
    "pow": Range(0),
    "asin": Range(-1, 1),
    "acos": Range(-1, 1),
    "acosh": Range(1, math.inf),
}


def forgive_rounding(schedule: Callable[[Array], ArrayLike]) -> Callable[[Array], ArrayLike]:
    """The same schedule, in which an argument that rounding has put outside of one of `_DOMAINS`
    is moved back to the edge.
    """

    def value(alpha: Array) -> ArrayLike:
        # A new lambda, since JAX remembers a function's trace.
        trace = jax.make_jaxpr(lambda alpha: jnp.asarray(schedule(alpha)))(alpha)
        if not _has_root(*trace.jaxpr.eqns):
            return schedule(alpha)
        return interpret(trace.jaxpr, [*trace.consts, alpha], _within_domain)[0]

    return value


def _has_root(*equations: JaxprEqn) -> bool:
    return any(operation(equation) in _DOMAINS for equation in within(*equations))


def _within_domain(equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
    name = operation(equation)
    if name == "jit" and _has_root(equation):
        return interpret_call(equation, inputs, _within_domain)
    if name in _DOMAINS and jnp.issubdtype(jnp.result_type(inputs[0]), jnp.floating):
        inputs[0] = _DOMAINS[name].snapped(jnp.asarray(inputs[0]))
    return bind(equation, *inputs)
