"""Walks through JAX's traces (jaxprs), and interprets them.

A trace is a list of equations, each of which applies one operation to earlier values. `interpret`
runs through it with a rule in place of the operations. Every analysis or rewriting of a trace in
this package is such a rule.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jaxtyping import Array, ArrayLike

from .._base.checks import is_traced

# What an interpretation makes of an equation: from a value for each of its inputs, a value for
# each of its outputs.
type EquationRule[T] = Callable[[JaxprEqn, list[T]], list[T]]
# What it makes of a constant in the trace, from the constant and its abstract value (aval).
type Constant[T] = Callable[[ArrayLike, AbstractValue], T]

JAX, PACKAGE = Path(jax.__file__).parent, Path(__file__).parents[1]

CUSTOM_RULES = "custom_jvp_call", "custom_vjp_call"
# Operations that only call a function.
CALLS = "jit", "closed_call", "eval_jaxpr", "remat2", "checkpoint", *CUSTOM_RULES
# JAX's high-level operations, such as `custom_root` and `searchsorted`, all are this one primitive.
# Its parameter is an object that expands to a body of plain operations and has its own derivative.
HIGH_LEVEL = "call_hi_primitive"
# By the object's class, what some of them stand for under JAX's coming defaults. The body of
# `Scan3` writes into arrays, which no interpretation here follows, so it stays a single operation.
_HIGH_LEVEL_NAMES = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "checkpoint",
    "Scan3": HIGH_LEVEL,
}
# An array of up to this many numbers counts as part of the code, and not as a user's data.
_FEW = 8
# So does a pattern of 0 and ±1, such as a mask or an identity matrix, up to this size.
_PATTERN = 64


class Callee(NamedTuple):
    """A function that a trace calls."""

    name: str = ""
    file: str = ""

    def is_in(self, *folders: Path) -> bool:
        return bool(self.file) and any(map(Path(self.file).is_relative_to, folders))


def operation(equation: JaxprEqn) -> str:
    """The name of an equation's operation, which is the same under all of JAX's settings.

    A high-level operation counts as a call with a derivative of its own, so that one which is new
    in JAX, or a user's, is looked into. One that gives only whole numbers is a single step.
    """
    if (name := equation.primitive.name) != HIGH_LEVEL:
        return name
    default = "custom_jvp_call" if any(map(is_real, equation.outvars)) else HIGH_LEVEL
    return _HIGH_LEVEL_NAMES.get(type(*equation.params.values()).__name__, default)


def array_type(variable: Var | Literal) -> ShapedArray:
    assert isinstance(variable.aval, ShapedArray)
    return variable.aval


def is_real(variable: Var | Literal) -> bool:
    return jax.numpy.issubdtype(getattr(variable.aval, "dtype", bool), np.inexact)


def is_call(equation: JaxprEqn) -> bool:
    """Whether an equation's results are those of one function, which `trace_of_callee` gives."""
    return operation(equation) in (*CALLS, HIGH_LEVEL)


def trace_of_callee(equation: JaxprEqn) -> tuple[Jaxpr, list[Any]]:
    """The trace of the function that an equation calls, and its constants."""
    if equation.primitive.name == HIGH_LEVEL:
        inner = _expand(equation)
    else:
        inner = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
    return inner, list(inner.consts)


@functools.lru_cache(1024)
def _expand(equation: JaxprEqn) -> Jaxpr:
    """The trace of a high-level operation's body."""
    (call,) = equation.params.values()
    expand = jax.make_jaxpr(lambda *x: call.expand(*jax.tree.unflatten(call.in_tree, x)))
    return expand(*(x.aval for x in equation.invars))


def bodies(equation: JaxprEqn) -> list[Jaxpr]:
    """The traces of the functions, loops and branches that an equation calls."""
    if is_call(equation):
        return [trace_of_callee(equation)[0]]
    return list(jaxprs_in_params(equation.params))


def within(
    *equations: JaxprEqn, skipped: Callable[[JaxprEqn], bool] = lambda _: False
) -> Iterator[JaxprEqn]:
    """The equations and, recursively, their `bodies`. A `skipped` one is left out with its body."""
    for equation in equations:
        if not skipped(equation):
            yield equation
            for inner in bodies(equation):
                yield from within(*inner.eqns, skipped=skipped)


def drop_unused(jaxpr: Jaxpr) -> Jaxpr:
    """The trace without the equations whose results none of its outputs depends on."""
    used, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if used.intersection(map(id, equation.outvars)):
            used.update(map(id, equation.invars))
            equations.append(equation)
    return jaxpr.replace(eqns=equations[::-1])


def callee(equation: JaxprEqn) -> Callee:
    """The function that an equation calls. Its name and file are empty if there is none."""
    if operation(equation) not in CALLS:
        return Callee()
    inner = trace_of_callee(equation)[0]
    if equation.primitive.name == HIGH_LEVEL:
        # Its body was traced in this file, so only a single call within it can say whose it is.
        return callee(inner.eqns[0]) if len(inner.eqns) == 1 else Callee()
    name, _, file = inner.debug_info.func_src_info.partition(" at ")
    return Callee(name, file)


def bind(equation: JaxprEqn, *inputs: ArrayLike) -> list[Array]:
    """The equation's outputs for these inputs."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def _unchanged(value: ArrayLike, _: AbstractValue) -> Any:
    return value


def interpret[T](
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    rule: EquationRule[T],
    constant: Constant[T] = _unchanged,
) -> list[T]:
    """The trace's outputs, if `rule` stands for each equation and `constant` for each literal.

    `inputs` has a value for each of the trace's constants, and then for each of its arguments.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(x: Var | Literal) -> T:
        return constant(x.val, x.aval) if isinstance(x, Literal) else values[x]

    for equation in jaxpr.eqns:
        outputs = rule(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def interpret_call[T](
    equation: JaxprEqn,
    inputs: Sequence[T],
    rule: EquationRule[T],
    constant: Constant[T] = _unchanged,
) -> list[T]:
    """The outputs of an equation in `CALLS`, from interpreting the function that it calls."""
    inner, consts = trace_of_callee(equation)
    constants = [constant(x, var.aval) for x, var in zip(consts, inner.constvars, strict=True)]
    return interpret(inner, [*constants, *inputs], rule, constant)


def callbacks(jaxpr: Jaxpr) -> list[Any]:
    """The Python functions whose results the trace uses. Their code is not in the trace."""
    calls = (x for x in within(*jaxpr.eqns) if "callback" in x.params and x.outvars)
    return [getattr(x.params["callback"], "callback_func", x.params["callback"]) for x in calls]


def holds_data(trace: Jaxpr, own_constants: bool = True) -> bool:
    """Whether a trace reads an array that may be a user's data, which must not be put on a disk.

    Without `own_constants`, only the constants of the functions that it calls count.
    """
    equations = drop_unused(trace).eqns
    used = {*map(id, trace.outvars), *(id(x) for each in equations for x in each.invars)}
    constants = zip(trace.constvars, trace.consts, strict=True)
    arrays = [x for variable, x in constants if own_constants and id(variable) in used]
    for equation in within(*equations, skipped=lambda x: callee(x).is_in(PACKAGE)):
        if is_call(equation):
            arrays += trace_of_callee(equation)[1]
    return any(
        x.size > _PATTERN or (x.size > _FEW and not np.isin(x, (-1, 0, 1)).all())
        for x in arrays
        if not is_traced(x)
    )
