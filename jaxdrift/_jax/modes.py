"""Forward mode and higher derivatives for functions whose loops have only a reverse mode.

A loop of unknown length needs checkpoints to run backwards, so it is a `custom_vjp`, and JAX has no
forward mode for that. Without the `custom_vjp` it has only forward mode. Here a derivative is one
linear operation, which runs the plain loop if it is evaluated and the checkpointed one if it is
transposed. Higher derivatives come from whole Jacobians in forward mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.custom_derivatives import zero_from_primal
from jax.flatten_util import ravel_pytree

from .derivatives import batched_alike, varying
from .jaxprs import CALLS, bind, interpret, interpret_call, operation, within
from .linear import linearly

Arrays = list[Any]
Function = Callable[[Arrays], Arrays]


def in_both_modes(function: Callable[..., Any], *arguments: Any) -> Any:
    """function(*arguments), differentiable in forward and in reverse mode and to any order.

    The function must return a pytree of arrays. Call this within a `jit`.
    """
    trace, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    real = [jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(shapes)]

    def reverse(inputs: Arrays) -> Arrays:
        return eval_jaxpr(trace.jaxpr, inputs)

    def forward(inputs: Arrays) -> Arrays:
        return interpret(trace.jaxpr, inputs, _without_custom_vjps)

    differentiable = _by_jacobians(lambda inputs: _chosen(forward(inputs), real))

    def derivative(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        inputs, fixed, moving = primals[0], jax.lax.stop_gradient(primals[0]), varying(tangents[0])

        def solve(varied: Arrays) -> tuple[Arrays, Arrays]:
            outputs = reverse(_placed(fixed, moving, varied))
            return _chosen(outputs, real), outputs

        values, pullback, outputs = jax.vjp(solve, _chosen(fixed, moving), has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        count = len(inputs)

        # In these two, `both` holds the inputs and then the tangents or cotangents.
        def push_forward(both: Arrays) -> Arrays:
            return _jvp(differentiable, both[:count], moving, both[count:])[1]

        def pull_back(both: Arrays) -> Arrays:
            restricted = _restricted(differentiable, both[:count], moving)
            return jax.vjp(restricted, _chosen(both[:count], moving))[1](both[count:])[0]

        def apply(known: Arrays, changes: Arrays) -> Arrays:
            both = known[:count] + changes
            stopped = jax.lax.stop_gradient(both)
            again, found = _jvp(forward, stopped[:count], moving, stopped[count:])
            return again + _derived_from(push_forward, both, _chosen(found, real))

        def transpose(known: Arrays, weights: Arrays) -> Arrays:
            (found,) = structure.unflatten(known[count:])(jax.lax.stop_gradient(weights))
            return _derived_from(pull_back, known[:count] + weights, found)

        outputs = _placed(outputs, real, _derived_from(differentiable, inputs, values))
        changes = _chosen(tangents[0], moving)
        outputs, changes = linearly(
            apply, transpose, [*inputs, *residuals], changes, outputs, values
        )
        zeros = [zero_from_primal(x, symbolic_zeros=True) for x in outputs]
        return outputs, _placed(zeros, real, changes)

    whole = jax.custom_jvp(batched_alike(reverse))
    whole.defjvp(derivative, symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), whole(list(trace.consts)))


def _without_custom_vjps(equation: Any, inputs: Arrays) -> Arrays:
    """Evaluates an equation with the plain function in place of each `custom_vjp` within it."""

    def rewritten(body: Any) -> Any:
        def call(*arguments: Any) -> Arrays:
            return interpret(body.jaxpr, [*body.consts, *arguments], _without_custom_vjps)

        return jax.make_jaxpr(call)(*(variable.aval for variable in body.jaxpr.invars))

    name = operation(equation)
    has_custom_vjp = any(operation(x) == "custom_vjp_call" for x in within(equation))
    if not has_custom_vjp or name == "custom_jvp_call":
        return bind(equation, *inputs)
    if name in CALLS:
        return interpret_call(equation, inputs, _without_custom_vjps)
    params = dict(equation.params)
    for key in params.keys() & {"jaxpr", "body_jaxpr", "cond_jaxpr"}:
        params[key] = rewritten(params[key])
    if "branches" in params:
        params["branches"] = tuple(map(rewritten, params["branches"]))
    return equation.primitive.bind(*inputs, **params)


def _by_jacobians(function: Function) -> Function:
    """Gives a function that has only forward mode both modes, to any order."""
    whole = jax.custom_jvp(function)

    def derivative(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        moving = varying(tangents[0])

        def with_jacobians(inputs: Arrays) -> Arrays:
            flat, rebuild = ravel_pytree(_chosen(inputs, moving))
            restricted = _restricted(function, inputs, moving)
            jacobians, values = jax.jacfwd(lambda x: (restricted(rebuild(x)),) * 2, has_aux=True)(
                flat
            )
            return values + jacobians

        both = _by_jacobians(with_jacobians)(primals[0])
        change, half = ravel_pytree(_chosen(tangents[0], moving))[0], len(both) // 2
        return both[:half], [J @ change.astype(J.dtype) for J in both[half:]]

    whole.defjvp(derivative, symbolic_zeros=True)
    return whole


def _derived_from(function: Function, inputs: Arrays, values: Arrays) -> Arrays:
    """The known values of function(inputs). Only their derivatives call the function."""
    whole = jax.custom_jvp(batched_alike(lambda inputs, values: values))

    def derivative(primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
        moving = varying(tangents[0])
        return whole(*primals), _jvp(function, primals[0], moving, _chosen(tangents[0], moving))[1]

    whole.defjvp(derivative, symbolic_zeros=True)
    return whole(inputs, values)


def _chosen(items: Sequence[Any], where: Sequence[bool]) -> Arrays:
    return [x for x, chosen in zip(items, where, strict=True) if chosen]


def _placed(items: Sequence[Any], where: Sequence[bool], new: Sequence[Any]) -> Arrays:
    rest = iter(new)
    return [next(rest) if chosen else x for x, chosen in zip(items, where, strict=True)]


def _restricted(function: Function, inputs: Arrays, moving: list[bool]) -> Function:
    """The function of the `moving` inputs alone, with the others held at their values."""
    return lambda varied: function(_placed(inputs, moving, varied))


def _jvp(function: Function, inputs: Arrays, moving: list[bool], changes: Arrays) -> Any:
    return jax.jvp(_restricted(function, inputs, moving), (_chosen(inputs, moving),), (changes,))
