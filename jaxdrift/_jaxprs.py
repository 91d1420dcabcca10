"""What several readers of JAX's traces need to know about them."""

from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import core

# From an equation and a value for each of its inputs, one for each of its outputs.
Rule = Callable[[Any, list[Any]], list[Any]]

# Operations that only call a function, with the name of the parameter that holds its trace.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}


def called(equation: Any) -> tuple[Any, list[Any]]:
    """The operations of the function that an equation in `CALLS` calls, and their constants."""
    inner = equation.params[CALLS[equation.primitive.name]]
    return getattr(inner, "jaxpr", inner), list(getattr(inner, "consts", ()))


def within(*equations: Any) -> Iterator[Any]:
    """The equations, and all those in the functions and loops that they call."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from within(*inner.eqns)


def bind(equation: Any, *inputs: Any) -> list[Any]:
    """The equation's outputs for these inputs."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def propagate(jaxpr: Any, inputs: list[Any], apply: Rule, literal: Any = lambda x: x) -> list[Any]:
    """What reaches the outputs from the constants and inputs, if each equation does `apply`."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(variable: Any) -> Any:
        return literal(variable.val) if isinstance(variable, core.Literal) else known[variable]

    for equation in jaxpr.eqns:
        outputs = apply(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))
