"""Forward mode and higher derivatives for functions whose loops have only a reverse mode.

A loop of unknown length needs checkpoints to run backwards, so it is a `custom_vjp`, and JAX has no
forward mode for that. Without the `custom_vjp` it has only forward mode. Here a derivative is one
linear operation, which runs the plain loop if it is evaluated and the checkpointed one if it is
transposed. Higher derivatives come from whole Jacobians in forward mode, and so does that of a
`probed` function in a single number.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.custom_derivatives import zero_from_primal
from jax.extend.core import Jaxpr, JaxprEqn
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .derivatives import batched_alike, generic_direction, which_vary
from .jaxprs import CALLS, bind, interpret, interpret_call, operation, within
from .linear import Leaves, linearly

Function = Callable[[Leaves], Leaves]
# A function in the form in which it is differentiated, given which of its inputs vary.
Form = Callable[[list[bool]], Function]


def in_both_modes[Result](
    function: Callable[..., Result], *arguments: object, probed: bool = False
) -> Result:
    """function(*arguments), differentiable in forward and in reverse mode and to any order.

    The function must return a pytree of arrays. Call this within a `jit`. With `probed`, JAX
    differentiates the values of the function's `jvp` in one generic direction of all inputs that
    vary. A `custom_jvp` rule within can so adapt the work to the derivatives that are being taken.
    """
    trace, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    real = [jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(shapes)]

    def plain(inputs: Leaves) -> Leaves:
        return eval_jaxpr(trace.jaxpr, inputs)

    @functools.cache
    def trace_form(*moving: bool) -> Jaxpr:
        def call(inputs: Leaves) -> Leaves:
            if not probed:
                return plain(inputs)
            varied = _pick(inputs, moving)
            direction = [generic_direction(x, seed) for seed, x in enumerate(varied)]
            return _jvp(plain, inputs, list(moving), direction)[0]

        return jax.make_jaxpr(call)([variable.aval for variable in trace.jaxpr.constvars])

    def reverse(moving: list[bool]) -> Function:
        form = trace_form(*moving)
        return lambda inputs: eval_jaxpr(form.jaxpr, form.consts, *inputs)

    def forward(moving: list[bool]) -> Function:
        form = trace_form(*moving)
        return lambda inputs: interpret(form.jaxpr, [*form.consts, *inputs], _without_custom_vjps)

    def derivative(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Leaves, Leaves]:
        inputs, moving = primals[0], which_vary(tangents[0])
        changes = _pick(tangents[0], moving)
        if probed and sum(x.size for x in changes) == 1:
            outputs, changes = _in_one_number(forward, real, inputs, moving, changes)
        else:
            outputs, changes = _in_many_numbers(forward, reverse, real, inputs, moving, changes)
        zeros = [zero_from_primal(x, symbolic_zeros=True) for x in outputs]
        return outputs, _substitute(zeros, real, changes)

    whole = jax.custom_jvp(batched_alike(plain))
    whole.defjvp(derivative, symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), whole(list(trace.consts)))


def _in_one_number(
    forward: Form, real: list[bool], inputs: Leaves, moving: list[bool], changes: Leaves
) -> tuple[Leaves, Leaves]:
    """The outputs and the changes of the `real` ones, from their Jacobian in forward mode.

    That serves reverse mode too, and is quicker to compile and to run than the checkpointed loop.
    The other outputs must be flags, which pass through it as numbers.
    """

    def as_numbers(moving: list[bool]) -> Function:
        return lambda inputs: [x.astype(float) for x in forward(moving)(inputs)]

    outputs, changes = _jvp(_by_jacobians(as_numbers, moving), inputs, moving, changes)
    outputs = [x if is_real else x != 0 for x, is_real in zip(outputs, real, strict=True)]
    return outputs, _pick(changes, real)


def _in_many_numbers(
    forward: Form,
    reverse: Form,
    real: list[bool],
    inputs: Leaves,
    moving: list[bool],
    changes: Leaves,
) -> tuple[Leaves, Leaves]:
    """The outputs and the changes of the `real` ones, as a linear operation with both modes."""
    fixed, count = jax.lax.stop_gradient(inputs), len(inputs)

    def real_outputs(moving: list[bool]) -> Function:
        return lambda inputs: _pick(forward(moving)(inputs), real)

    def solve(varied: Leaves) -> tuple[Leaves, Leaves]:
        outputs = reverse(moving)(_substitute(fixed, moving, varied))
        return _pick(outputs, real), outputs

    differentiable = _by_jacobians(real_outputs, moving)
    values, pullback, outputs = jax.vjp(solve, _pick(fixed, moving), has_aux=True)
    residuals, structure = jax.tree.flatten(pullback)

    # In these two, `both` holds the inputs and then the tangents or cotangents.
    def push_forward(both: Leaves) -> Leaves:
        return _jvp(differentiable, both[:count], moving, both[count:])[1]

    def pull_back(both: Leaves) -> Leaves:
        restricted = _restrict(differentiable, both[:count], moving)
        return jax.vjp(restricted, _pick(both[:count], moving))[1](both[count:])[0]

    def apply(known: Leaves, changes: Leaves) -> Leaves:
        both = known[:count] + changes
        stopped = jax.lax.stop_gradient(both)
        again, found = _jvp(forward(moving), stopped[:count], moving, stopped[count:])
        return again + _with_derivatives_of(push_forward, both, _pick(found, real))

    def transpose(known: Leaves, weights: Leaves) -> Leaves:
        (found,) = structure.unflatten(known[count:])(jax.lax.stop_gradient(weights))
        return _with_derivatives_of(pull_back, known[:count] + weights, found)

    outputs = _substitute(outputs, real, _with_derivatives_of(differentiable, inputs, values))
    return linearly(apply, transpose, [*inputs, *residuals], changes, outputs, values)


def _without_custom_vjps(equation: JaxprEqn, inputs: Leaves) -> Leaves:
    """Evaluates an equation with the plain function in place of each `custom_vjp` within it."""

    def rewrite(body: Jaxpr) -> Jaxpr:
        def call(*arguments: Array) -> Leaves:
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
        params[key] = rewrite(params[key])
    if "branches" in params:
        params["branches"] = tuple(map(rewrite, params["branches"]))
    return equation.primitive.bind(*inputs, **params)


def _by_jacobians(form: Form, varied: list[bool]) -> Function:
    """Gives a function that has only forward mode both modes, to any order.

    `varied` marks the inputs that the derivatives so far have varied.
    """
    whole = jax.custom_jvp(lambda inputs: form(varied)(inputs))

    def derivative(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Leaves, Leaves]:
        moving = which_vary(tangents[0])

        def with_jacobians(all_varied: list[bool]) -> Function:
            def function(inputs: Leaves) -> Leaves:
                flat, rebuild = ravel_pytree(_pick(inputs, moving))
                restricted = _restrict(form(all_varied), inputs, moving)
                twice = jax.jacfwd(lambda x: (restricted(rebuild(x)),) * 2, has_aux=True)
                jacobians, values = twice(flat)
                return values + jacobians

            return function

        either = [before or now for before, now in zip(varied, moving, strict=True)]
        both = _by_jacobians(with_jacobians, either)(primals[0])
        change, half = ravel_pytree(_pick(tangents[0], moving))[0], len(both) // 2
        return both[:half], [J @ change.astype(J.dtype) for J in both[half:]]

    whole.defjvp(derivative, symbolic_zeros=True)
    return whole


def _with_derivatives_of(function: Function, inputs: Leaves, values: Leaves) -> Leaves:
    """The known values of function(inputs). Only their derivatives call the function."""
    whole = jax.custom_jvp(batched_alike(lambda inputs, values: values))

    def derivative(
        primals: tuple[Leaves, Leaves], tangents: tuple[Leaves, Leaves]
    ) -> tuple[Leaves, Leaves]:
        moving = which_vary(tangents[0])
        return whole(*primals), _jvp(function, primals[0], moving, _pick(tangents[0], moving))[1]

    whole.defjvp(derivative, symbolic_zeros=True)
    return whole(inputs, values)


def _pick[T](items: Sequence[T], where: Sequence[bool]) -> list[T]:
    return [x for x, chosen in zip(items, where, strict=True) if chosen]


def _substitute[T](items: Sequence[T], where: Sequence[bool], new: Sequence[T]) -> list[T]:
    """The items, with the `new` ones in those places where the flag is true."""
    rest = iter(new)
    return [next(rest) if chosen else x for x, chosen in zip(items, where, strict=True)]


def _restrict(function: Function, inputs: Leaves, moving: list[bool]) -> Function:
    """The function of the `moving` inputs alone, with the others held at their values."""
    return lambda varied: function(_substitute(inputs, moving, varied))


def _jvp(
    function: Function, inputs: Leaves, moving: list[bool], changes: Sequence[Array | np.ndarray]
) -> tuple[Leaves, Leaves]:
    return jax.jvp(_restrict(function, inputs, moving), (_pick(inputs, moving),), (changes,))
