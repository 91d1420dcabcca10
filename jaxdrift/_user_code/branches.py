"""The branch of a user's function: which of its smooth pieces an argument lies in.

A function's *branch* is a list of numbers, read off its trace: the sign of every value that it
computes, and the outcome of every comparison and rounding. It is constant between the places at
which the function can jump or have a kink. A pulse has the same value on both sides, but not the
same branch: `abs(α − 500) < 1` differs in the sign of α − 500, and `α % 100 < 1` in the quotient.
So the bisection in `scanner` finds a pulse however narrow it is.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import Array

from .._jax.jaxprs import (
    CALLS,
    bind,
    interpret,
    interpret_call,
    is_real,
    operation,
    trace_of_callee,
    within,
)
from .._jax.operations import is_smooth_function, may_bend, may_jump

# The branch at a point of a line.
Branch = Callable[[Any], Array]

# For operations that step or repeat, the index of the monotonic piece that an argument lies in.
_PIECES: dict[str, Callable[..., Array]] = {
    "rem": lambda x, y: jnp.trunc(x / y),
    **dict.fromkeys(["sin", "cos", "tan"], lambda x: jnp.floor(x / (math.pi / 2))),
}
_ROUNDING = "floor", "ceil", "round"
_COMPARISONS = "lt", "le", "gt", "ge", "max", "min"
# An array with more entries is taken for a lookup table, whose signs would only bloat the branch.
_TABLE_SIZE = 64
# A slope below this share of the compared values counts as zero, since rounding may set its sign.
_FLAT_SLOPE = 1e-7


def branch_along(jaxpr: Jaxpr, inputs: Callable[[Array], list[Array]]) -> Branch:
    """The branch along a line, for a trace whose constants and arguments at x are inputs(x)."""
    counted = abrupt_operations(jaxpr)
    return lambda x: branch_of(jaxpr, inputs(x), counted)


def branch_of(
    jaxpr: Jaxpr, inputs: list[Array], counted: Container[JaxprEqn] | None = None
) -> Array:
    """A trace's branch at its constants and arguments, from the `counted` equations or from all."""
    found = [jnp.zeros(0)]

    def rule(equation: JaxprEqn, values: list[Array]) -> list[Any]:
        name = operation(equation)
        if name in CALLS:
            return interpret_call(equation, values, rule)
        outputs = bind(equation, *values)
        if counted is not None and equation not in counted:
            return outputs
        if name == "cond":
            found.extend(
                branch_of(x.jaxpr, [*x.consts, *values[1:]]) for x in equation.params["branches"]
            )
        elif name == "scan" and any(map(is_real, equation.outvars)):
            # A loop whose results are all whole numbers needs no look inside: they are its branch.
            found.append(_branch_of_loop(equation, values))
        elif name in _PIECES and is_real(equation.outvars[0]):
            found.append(_PIECES[name](*values))
        elif name in ("max", "min"):
            found.append(values[0] > values[1])
        real = [x for x, variable in zip(values, equation.invars, strict=True) if is_real(variable)]
        # Of a table, only the entries that are read count.
        most = max([_TABLE_SIZE, *map(jnp.size, outputs)])
        found.extend(jnp.real(x) > 0 for x in real if jnp.size(x) <= most)
        # Every bit of a number would be a branch of its own.
        if real and name != "bitcast_convert_type":
            found.extend(
                jnp.real(x) > 0 if is_real(variable) and name not in _ROUNDING else x
                for variable, x in zip(equation.outvars, outputs, strict=True)
            )
        return outputs

    interpret(jaxpr, inputs, rule)
    return jnp.concatenate([jnp.nan_to_num(jnp.ravel(x).astype(float)) for x in found])


def _branch_of_loop(equation: JaxprEqn, values: list[Array]) -> Array:
    """The branches of all rounds of a scan, whose scanned arrays lose an axis in its body."""
    body, consts = trace_of_callee(equation)

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    carried, end = (
        unscanned(equation.outvars, body.outvars),
        unscanned(equation.invars, body.invars),
    )
    fixed, counted = consts + values[: end - carried], abrupt_operations(body)

    def one_round(carry: list[Array], scanned: list[Array]) -> tuple[list[Any], Array]:
        inputs = [*fixed, *carry, *scanned]
        outputs = interpret(body, inputs, lambda x, values: bind(x, *values))
        return outputs[:carried], branch_of(body, inputs, counted)

    length, reverse = equation.params["length"], equation.params["reverse"]
    return jax.lax.scan(one_round, values[end - carried : end], values[end:], length, reverse)[1]


def trends_of(jaxpr: Jaxpr, inputs: list[Array], counted: Container[JaxprEqn]) -> Array:
    """For each comparison, whether the gap between its sides rises or falls with the last input.

    This reveals a pulse with the same signs on both sides, like `α * α - 1001 * α + 250500 < 0`.
    """

    def sides(last: Array) -> list[tuple[Array, Array]]:
        found = []

        def rule(equation: JaxprEqn, values: list[Array]) -> list[Any]:
            if (name := operation(equation)) in CALLS:
                return interpret_call(equation, values, rule)
            if name in _COMPARISONS and equation in counted and is_real(equation.invars[0]):
                found.append((values[0] - values[1], abs(values[0]) + abs(values[1])))
            try:
                return bind(equation, *values)
            except (NotImplementedError, ValueError):  # the operation has no derivative
                return bind(equation, *jax.lax.stop_gradient(values))

        interpret(jaxpr, [*inputs[:-1], last], rule)
        return found

    last = jnp.asarray(inputs[-1], float)
    values, slopes = jax.jvp(sides, (last,), (1 + abs(last),))
    trends = (
        jnp.where(abs(slope) > _FLAT_SLOPE * size, jnp.sign(slope), 0).ravel()
        for (_, size), (slope, _) in zip(values, slopes, strict=True)
    )
    return jnp.concatenate([jnp.zeros(0), *trends])


def abrupt_operations(jaxpr: Jaxpr) -> set[Any]:
    """The equations whose branches suffice to find a trace's jumps and kinks.

    The set is empty if the trace can have neither.
    """
    every = list(within(*jaxpr.eqns, skipped=is_smooth_function))
    abrupt = {x for x in every if may_jump(x) or may_bend(x)}
    # A pulse can lie around the turning point of one of these operations, as in x² < ε.
    turning = {x for x in every if operation(x) in ("square", "integer_pow", "cond", *_PIECES)}
    return abrupt and abrupt | turning
