"""Dependency analysis: the inputs of a trace from which each of its values is computed."""

import functools
from collections.abc import Callable
from typing import Never

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import Array

from .jaxprs import CALLS, interpret, interpret_call, operation, within
from .operations import is_smooth_function

# The inputs of a trace that a value depends on, under names that the caller chooses, such as
# "alpha", "state" or the index of one of the model's numbers.
type Sources[Name] = frozenset[Name]
# Equations, each with the sources of its inputs.
type Notes[Name] = list[tuple[JaxprEqn, Sources[Name]]]


def reads(function: Callable[[Array], object], argument: Array) -> bool:
    """Whether any of the function's results is computed from its argument."""
    jaxpr = jax.make_jaxpr(lambda x: function(x))(argument).jaxpr
    inputs = [*[frozenset()] * len(jaxpr.constvars), frozenset(["argument"])]
    return any(sources_of(jaxpr, inputs, [], lambda _: False))


def sources_of[Name](
    jaxpr: Jaxpr,
    inputs: list[Sources[Name]],
    noted: Notes[Name],
    is_noted: Callable[[JaxprEqn], bool],
) -> list[Sources[Name]]:
    """The sources of the trace's outputs, from the sources of its constants and arguments.

    Each operation that `is_noted`, or loop that holds one, is added to `noted` with the sources of
    its inputs. Of a quotient's inputs only the divisor counts there, since it makes the pole.
    """

    def rule(
        noted: Notes[Name], equation: JaxprEqn, sources: list[Sources[Name]]
    ) -> list[Sources[Name]]:
        name, combined = operation(equation), frozenset().union(*sources)
        if name in CALLS:
            inner_rule = functools.partial(rule, [] if is_smooth_function(equation) else noted)
            return interpret_call(equation, sources, inner_rule, _no_sources)
        if any(map(is_noted, within(equation, skipped=is_smooth_function))):
            noted.append((equation, sources[1] if name == "div" else combined))
        return [combined] * len(equation.outvars)

    return interpret(jaxpr, inputs, functools.partial(rule, noted), _no_sources)


def _no_sources(*_: object) -> Sources[Never]:
    return frozenset()
