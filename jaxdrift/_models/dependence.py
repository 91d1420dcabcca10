"""Which of a user's operations could make the flow jump along a curve, and what moves them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from .._jaxprs import CALLS, called, within
from . import fields
from .state import State
from .timeline import value_at
from .user_code import dynamics, is_built_in, trial_example

# Their derivative leaves out the steps that they make.
_STEPPING = frozenset(
    """argmax argmin atan2 ceil eq floor ge gt le le_to lt lt_to ne rem round
    sign""".split()  # noqa: SIM905
)

# The inputs of a trace that a value depends on: "alpha", "state", "example", or a number's index.
Sources = frozenset[Any]


class Suspects(NamedTuple):
    in_time: bool = False
    in_state: bool = False
    # The sum of the numbers on which the time of such a jump depends.
    movers: Any = 0.0


def with_declared_at(model: Any, alpha: Any) -> Any:
    """The model in which the schedules that declare their jumps hold their values at that α."""
    schedules = {path: s for path, (s, _) in model.schedules().items() if hasattr(s, "jumps")}
    return fields.with_values(
        model, {path: jnp.asarray(s(alpha), float) for path, s in schedules.items()}
    )


def suspects(model: Any, state: State) -> Suspects:
    """An operation that also reads the example is left out: the average smooths its jump."""
    if is_built_in(model) and not with_declared_at(model, 0.0).schedules():
        return Suspects()

    def code(model: Any, state: State, example: Any, alpha: Any) -> Any:
        # `at` would also compare each value with its range, which is no jump.
        held = with_declared_at(model, 0.0)
        values = {path: value_at(s, alpha) for path, (s, _) in held.schedules().items()}
        return dynamics(fields.with_values(held, values).at(alpha), example, state, alpha)

    arguments = model, state, trial_example(model), 0.0
    trace = jax.make_jaxpr(code)(*arguments)
    numbers = [*trace.consts, *jax.tree.leaves(model)]
    kinds = zip(("state", "example", "alpha"), arguments[1:], strict=True)
    names = [*range(len(numbers)), *(name for name, x in kinds for _ in jax.tree.leaves(x))]
    steps: list[Sources] = []
    _propagate(trace.jaxpr, [frozenset([name]) for name in names], steps)

    steps = [sources for sources in steps if "example" not in sources]
    in_state = any("state" in sources for sources in steps)
    in_time = frozenset().union(*(sources for sources in steps if "alpha" in sources))
    # When the state reaches a threshold depends on everything.
    movers = [x for i, x in enumerate(numbers) if in_state or i in in_time]
    total = sum(jnp.sum(x) for x in movers if jnp.issubdtype(jnp.result_type(x), jnp.floating))
    return Suspects(bool(in_time), in_state, total)


def _propagate(jaxpr: Any, inputs: list[Sources], steps: list[Sources]) -> list[Sources]:
    """The sources of the outputs. Those of each stepping operation are added to `steps`."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(variable: Any) -> Sources:
        return frozenset() if isinstance(variable, core.Literal) else known[variable]

    for equation in jaxpr.eqns:
        sources = list(map(read, equation.invars))
        if equation.primitive.name in CALLS:
            inner, consts = called(equation)
            outputs = _propagate(inner, [frozenset()] * len(consts) + sources, steps)
        else:
            outputs = [frozenset().union(*sources)] * len(equation.outvars)
            if any(map(_is_stepping, within(equation))):
                steps.extend(outputs[:1])
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_stepping(equation: Any) -> bool:
    if equation.primitive.name == "convert_element_type":
        old, new = equation.invars[0].aval.dtype, equation.params["new_dtype"]
        return jnp.issubdtype(old, jnp.floating) and not jnp.issubdtype(new, jnp.inexact)
    return equation.primitive.name in _STEPPING
