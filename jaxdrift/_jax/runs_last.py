"""`vmap` over a last axis of runs, which keeps that axis last in every operation.

JAX's own `vmap` moves the mapped axis to the front. XLA's innermost loops then run along axes of a
few entries, and do not vectorise: a step on small matrices takes several times as long.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn
from jaxtyping import Array, ArrayLike

from .jaxprs import CALLS, CUSTOM_RULES, array_type, bind, interpret, interpret_call, operation
from .operations import is_elementwise

# Operations that count their axes from the front, so that a further last one changes nothing.
_ALONG_GIVEN_AXES = frozenset(
    """argmax argmin concatenate reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    rev split squeeze stack unstack""".split()  # noqa: SIM905
)


class _Value(NamedTuple):
    array: ArrayLike
    has_runs: bool  # whether it has the last axis, or else is the same for all runs


def map_over_runs[Result](
    function: Callable[..., Result], shared: int = 0
) -> Callable[..., Result]:
    """`jax.vmap` over the last axis of all results and arguments, but for the first `shared` ones.

    An operation without a rule here goes through `jax.vmap`.
    """

    def mapped(*args: object) -> Result:
        arrays, structure = jax.tree.flatten(args[shared:])
        runs = arrays[0].shape[-1]
        one_run = (jax.ShapeDtypeStruct(x.shape[:-1], x.dtype) for x in arrays)
        trace, shapes = jax.make_jaxpr(
            functools.partial(function, *args[:shared]), return_shape=True
        )(*structure.unflatten(one_run))
        inputs = [*(_Value(x, False) for x in trace.consts), *(_Value(x, True) for x in arrays)]
        results = interpret(trace.jaxpr, inputs, functools.partial(_apply, runs), _constant)
        return jax.tree.unflatten(jax.tree.structure(shapes), [_spread(x, runs) for x in results])

    return mapped


def _constant(value: ArrayLike, _: AbstractValue) -> _Value:
    return _Value(value, False)


def _apply(runs: int, equation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    """An equation's outputs for all runs."""
    name, arrays = operation(equation), [x.array for x in inputs]
    if not any(x.has_runs for x in inputs):
        return [_Value(x, False) for x in bind(equation, *arrays)]
    if name in CALLS and name not in CUSTOM_RULES:
        return interpret_call(equation, inputs, functools.partial(_apply, runs), _constant)
    if name == "optimization_barrier":
        return [
            _Value(x, old.has_runs) for x, old in zip(bind(equation, *arrays), inputs, strict=True)
        ]
    if is_elementwise(equation):
        shape = array_type(equation.outvars[0]).shape
        outputs = bind(equation, *(_spread(x, runs, shape) for x in inputs))
    elif name in _ALONG_GIVEN_AXES:
        outputs = bind(equation, *(_spread(x, runs) for x in inputs))
    elif name in _RULES and not any(x.has_runs for x in inputs[1:]):
        outputs = [_RULES[name](*arrays, **equation.params)]
    else:
        axes = [-1 if x.has_runs else None for x in inputs]
        outputs = jax.vmap(functools.partial(bind, equation), axes, -1)(*arrays)
    return [_Value(x, True) for x in outputs]


def _spread(value: _Value, runs: int, shape: tuple[int, ...] | None = None) -> Array:
    """The value with its axis of runs, and broadcast to one run's `shape` if that is given."""
    own = np.shape(value.array)[: -1 if value.has_runs else None]
    shape = own if shape is None else shape
    axes = [*range(len(own)), len(shape)] if value.has_runs else range(len(own))
    return jax.lax.broadcast_in_dim(value.array, (*shape, runs), axes)


def _broadcast(
    x: Array, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object
) -> Array:
    return jax.lax.broadcast_in_dim(x, (*shape, x.shape[-1]), (*broadcast_dimensions, len(shape)))


def _transpose(x: Array, permutation: Sequence[int]) -> Array:
    return jnp.transpose(x, (*permutation, len(permutation)))


def _reshape(
    x: Array, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: object
) -> Array:
    return (x if dimensions is None else _transpose(x, dimensions)).reshape(*new_sizes, x.shape[-1])


def _slice(
    x: Array,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> Array:
    return jax.lax.slice(
        x, (*start_indices, 0), (*limit_indices, x.shape[-1]), strides and (*strides, 1)
    )


def _pad(x: Array, value: Array, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    return jax.lax.pad(x, value, (*padding_config, (0, 0, 0)))


# Operations whose parameters have an entry for each axis.
_RULES: dict[str, Callable[..., Array]] = {
    "broadcast_in_dim": _broadcast,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": _transpose,
}
