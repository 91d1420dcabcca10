"""Rewrites a function of small arrays as scalar operations.

Under `vmap` each scalar becomes a row of runs, and the whole function a chain of elementwise
operations that XLA fuses and vectorises. Arrays with axes of length 2 run at less than half that
speed. The rewriting lets a model, and the engine too, state a step with ordinary arrays.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jaxprs import CALLS, bind, called

# An array of objects, each a NumPy scalar (known while tracing) or a traced scalar.
Entries = np.ndarray
Store = Callable[[Any], Any]

_ELEMENTWISE = frozenset(
    """abs add add_any and bitcast_convert_type shift_left shift_right_arithmetic
    shift_right_logical atan atan2 copy copy_p cosh exp2 floor
    rem round sinh clamp convert_element_type cos div eq erf erfc exp expm1 ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow rsqrt select_n sign sin sqrt
    square stop_gradient sub tanh xor""".split()  # noqa: SIM905
)


def _broadcast(x: Entries, shape: tuple[int, ...], broadcast_dimensions: Any, **_: Any) -> Entries:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), shape)


def _slice(x: Entries, start_indices: Any, limit_indices: Any, strides: Any) -> Entries:
    return x[(*map(slice, start_indices, limit_indices, strides or (1,) * x.ndim), ...)]


def _sum(x: Entries, axes: tuple[int, ...], **_: Any) -> Entries:
    x = np.moveaxis(x, axes, range(len(axes)))
    terms = [x[(*index, ...)] for index in np.ndindex(x.shape[: len(axes)])]
    return functools.reduce(functools.partial(_each, jax.lax.add_p, {}), terms)


_RULES: dict[str, Callable[..., Entries]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "iota": lambda dtype, shape, dimension, **_: _split(np.indices(shape, dtype)[dimension]),
    "reduce_sum": _sum,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "slice": _slice,
    "squeeze": lambda x, dimensions: np.squeeze(x, dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def unrolled(function: Callable[..., Any], store: Store = lambda x: x) -> Callable[..., Any]:
    """The same function. An operation without a rule here is left as it is, on whole arrays.

    At each `optimization_barrier` the scalars pass through `store`.
    """

    def rewritten(*args: Any) -> Any:
        trace, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        inputs = [_split(leaf) for leaf in jax.tree.leaves(args)]
        results = _evaluate(trace.jaxpr, trace.consts, inputs, store)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), map(_join, results, jax.tree.leaves(shapes))
        )

    return rewritten


def _evaluate(jaxpr: Any, consts: Any, args: list[Entries], store: Store) -> list[Entries]:
    values = dict(zip(jaxpr.constvars, map(_split, consts), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(variable: Any) -> Entries:
        if isinstance(variable, core.Literal):
            aval: Any = variable.aval
            return _split(np.asarray(variable.val, aval.dtype))
        return values[variable]

    for equation in jaxpr.eqns:
        primitive, params, inputs = equation.primitive, equation.params, map(read, equation.invars)
        avals = [variable.aval for variable in equation.invars]
        if primitive.name in CALLS:
            outputs = _evaluate(*called(equation), list(inputs), store)
        elif primitive.name == "optimization_barrier":
            outputs = _stored(list(inputs), store)
        elif primitive.name in _ELEMENTWISE:
            outputs = [_each(primitive, params, *inputs)]
        elif primitive.name == "reduce_sum" and not avals[0].size:
            outputs = [_split(np.zeros(equation.outvars[0].aval.shape, avals[0].dtype))]
        elif primitive.name in _RULES:
            outputs = [_RULES[primitive.name](*inputs, **params)]
        else:
            outputs = map(_split, bind(equation, *map(_join, inputs, avals)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _stored(arrays: list[Entries], store: Store) -> list[Entries]:
    traced = {id(x): x for array in arrays for x in array.flat if not isinstance(x, np.generic)}
    kept = dict(zip(traced, store(list(traced.values())), strict=True))
    results = [np.empty(array.shape, object) for array in arrays]
    for array, result in zip(arrays, results, strict=True):
        for index in np.ndindex(array.shape):
            result[index] = kept.get(id(array[index]), array[index])
    return results


def _each(primitive: Any, params: dict[str, Any], *inputs: Entries) -> Entries:
    arrays = np.broadcast_arrays(*inputs)
    result = np.empty(arrays[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = _scalar(primitive, params, [array[index] for array in arrays])
    return result


def _scalar(primitive: Any, params: dict[str, Any], inputs: list[Any]) -> Any:
    """Carries known zeros, as of a triangular matrix, through products, which XLA may not."""
    known: list[Any] = [x for x in inputs if isinstance(x, np.generic)]
    if primitive.name == "select_n" and isinstance(inputs[0], np.generic):
        return inputs[1 + int(inputs[0])]
    if primitive.name == "convert_element_type" and known:
        return known[0].astype(params["new_dtype"])
    if primitive.name == "mul" and 0 in known:
        return known[known.index(0)]
    # x + 0, 0 + x, x − 0, x · 1 and 1 · x
    neutral = {"add": 0, "sub": 0, "mul": 1}.get(primitive.name)
    for i in () if neutral is None else (1,) if primitive.name == "sub" else (0, 1):
        if isinstance(inputs[i], np.generic) and inputs[i] == neutral:
            return inputs[1 - i]
    return primitive.bind(
        *(np.asarray(x) if isinstance(x, np.generic) else x for x in inputs), **params
    )


def _split(array: Any) -> Entries:
    array = array if isinstance(array, jax.Array) else np.asarray(array)
    entries = np.empty(array.shape, object)
    for index in np.ndindex(array.shape):
        entries[index] = array[index]
    return entries


def _join(entries: Entries, like: Any) -> jax.Array:
    if not entries.size:
        return jnp.zeros(like.shape, like.dtype)
    if not entries.ndim:
        return jnp.asarray(entries[()])
    return jnp.stack([jnp.asarray(x) for x in entries.flat]).reshape(entries.shape)
