"""Which of a user's operations could make the flow jump along a curve, and what moves them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from .._jaxprs import CALLS, bind, called, within
from . import fields
from .state import State
from .step import Example
from .timeline import value_at
from .user_code import dynamics, is_built_in, trial_example

# Their derivative leaves out the steps that they make.
_STEPPING = frozenset(
    """argmax argmin atan2 ceil eq floor ge gt le le_to lt lt_to ne rem round
    sign""".split()  # noqa: SIM905
)
# Those that also vary between their steps, with what tells their branches apart.
_BRANCHES = {"rem": lambda x, y: jnp.trunc(x / y), "atan2": lambda y, x: (y < 0) & (x < 0)}

# The inputs of a trace that a value depends on: "alpha", "state", "label", "fields", or a number's
# index.
Sources = frozenset[Any]


class Suspects(NamedTuple):
    in_time: bool = False
    in_state: bool = False
    # The sum of the numbers on which the time of such a jump depends.
    movers: Any = 0.0
    # What those operations give at a state and an α. It changes where one of them steps.
    outcomes: Callable[[State, Any], Array] = lambda state, alpha: jnp.zeros(0)


def with_declared_at(model: Any, alpha: Any) -> Any:
    """The model in which the schedules that declare their jumps hold their values at that α."""
    schedules = {path: s for path, (s, _) in model.schedules().items() if hasattr(s, "jumps")}
    return fields.with_values(
        model, {path: jnp.asarray(s(alpha), float) for path, s in schedules.items()}
    )


def suspects(model: Any, state: State) -> Suspects:
    """An operation that also reads an example's fields is left out: the average smooths it."""
    if is_built_in(model) and not with_declared_at(model, 0.0).schedules():
        return Suspects()

    def code(model: Any, state: State, example: Any, alpha: Any) -> Any:
        # `at` would also compare each value with its range, which is no jump.
        held = with_declared_at(model, 0.0)
        values = {path: value_at(s, alpha) for path, (s, _) in held.schedules().items()}
        return dynamics(fields.with_values(held, values).at(alpha), example, state, alpha)

    example = trial_example(model)
    trace = jax.make_jaxpr(code)(model, state, example, 0.0)
    numbers = [*trace.consts, *jax.tree.leaves(model)]
    kinds = ["state"] * len(jax.tree.leaves(state)), Example("fields", "fields", "label", "fields")  # pyright: ignore[reportArgumentType]
    names = [*range(len(numbers)), *jax.tree.leaves(kinds), "alpha"]
    found: list[tuple[Any, Sources]] = []
    _propagate(trace.jaxpr, [frozenset([name]) for name in names], found)
    steps = [sources for _, sources in found if "fields" not in sources]
    smoothed = {id(equation) for equation, sources in found if "fields" in sources}

    def outcomes(state: State, alpha: Any) -> Array:
        def of_cluster(label: Array) -> Array:
            inputs = jax.tree.leaves((numbers, state, example._replace(label=label), alpha))
            _evaluate(trace.jaxpr, jax.lax.stop_gradient(inputs), smoothed, seen := [jnp.zeros(0)])
            return jnp.concatenate(seen)

        clusters = len(model.mixture().priors)
        return jax.vmap(of_cluster)(jnp.arange(clusters, dtype=example.label.dtype)).ravel()

    in_state = any("state" in sources for sources in steps)
    in_time = frozenset().union(*(sources for sources in steps if "alpha" in sources))
    # When the state reaches a threshold depends on everything.
    movers = [x for i, x in enumerate(numbers) if in_state or i in in_time]
    total = sum(jnp.sum(x) for x in movers if jnp.issubdtype(jnp.result_type(x), jnp.floating))
    return Suspects(bool(in_time), in_state, total, outcomes)


def _propagate(jaxpr: Any, inputs: list[Sources], steps: list[Any]) -> list[Sources]:
    """The sources of the outputs. Each stepping operation is added to `steps`, with its own."""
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
                steps.extend((equation, sources) for sources in outputs[:1])
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _evaluate(jaxpr: Any, inputs: list[Any], ignored: set[int], seen: list[Array]) -> list[Any]:
    """The outputs. What each stepping operation gives is added to `seen`."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else known[variable]

    for equation in jaxpr.eqns:
        name, values = equation.primitive.name, list(map(read, equation.invars))
        if name in CALLS:
            inner, consts = called(equation)
            outputs = _evaluate(inner, consts + values, ignored, seen)
        else:
            outputs = bind(equation, *values)
            if _is_stepping(equation) and id(equation) not in ignored:
                outcome = _BRANCHES[name](*values) if name in _BRANCHES else outputs[0]
                seen.append(jnp.ravel(outcome).astype(float))
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_stepping(equation: Any) -> bool:
    if equation.primitive.name == "convert_element_type":
        old, new = equation.invars[0].aval.dtype, equation.params["new_dtype"]
        return jnp.issubdtype(old, jnp.floating) and not jnp.issubdtype(new, jnp.inexact)
    return equation.primitive.name in _STEPPING
