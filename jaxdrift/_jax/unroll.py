"""Rewrites a function of small arrays as scalar operations.

Under `vmap` each scalar becomes a row of runs, and the whole function a chain of elementwise
operations that XLA fuses and vectorises. Arrays with axes of length 2 run at less than half that
speed. The rewriting lets a model, and the engine too, state a step with ordinary arrays.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jaxtyping import Array, ArrayLike

from .derivatives import batched_alike
from .jaxprs import CALLS, array_type, bind, interpret, interpret_call, operation
from .operations import is_elementwise

# A traced scalar, or a NumPy scalar if it is known while tracing.
Scalar = Array | np.generic
# An array of objects, each a `Scalar`.
Entries = np.ndarray
# Takes a list of traced scalars, and returns them in a form that XLA computes only once.
Store = Callable[[list[Array]], list[Array]]
# The scalars of each of several arrays, in the form that JAX takes for a pytree.
Lists = list[list[Array]]

# By its place among the inputs, the number that changes nothing: 0 + x, x + 0, x − 0, 1 · x, x · 1.
_NEUTRAL = {"add": {0: 0, 1: 0}, "sub": {1: 0}, "mul": {0: 1, 1: 1}}


def _broadcast(
    x: Entries, shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: object
) -> Entries:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), shape)


def _slice(
    x: Entries,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> Entries:
    return x[(*map(slice, start_indices, limit_indices, strides or (1,) * x.ndim), ...)]


def _sum(x: Entries, axes: tuple[int, ...], **_: object) -> Entries:
    x = np.moveaxis(x, axes, range(len(axes)))
    terms = [x[(*index, ...)] for index in np.ndindex(x.shape[: len(axes)])]
    return functools.reduce(functools.partial(_apply_to_entries, jax.lax.add_p, {}), terms)


def _pad(x: Entries, value: Entries, padding_config: Sequence[tuple[int, int, int]]) -> Entries:
    """Pads the entries' indices, with −1 for the value. The padding may be negative."""
    with jax.ensure_compile_time_eval():
        places = jax.lax.pad(np.arange(x.size).reshape(x.shape), -1, padding_config)
    return np.append(x, value)[np.asarray(places), ...]


# Operations that rearrange or add up entries, written for NumPy's arrays of objects.
_RULES: dict[str, Callable[..., Entries]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "iota": lambda dtype, shape, dimension, **_: _split(np.indices(shape, dtype)[dimension]),
    "pad": _pad,
    "reduce_sum": _sum,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "slice": _slice,
    "squeeze": lambda x, dimensions: np.squeeze(x, dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def unroll_arrays[Result](
    function: Callable[..., Result], store: Store = lambda x: x
) -> Callable[..., Result]:
    """The same function, computed with scalars.

    An operation without a rule here is left as it is, on whole arrays. At each
    `optimization_barrier` the scalars pass through `store`.
    """

    def by_scalars(*args: object) -> Result:
        trace, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        arguments = list(map(_split, jax.tree.leaves(args)))
        inputs = [*map(_split, trace.consts), *arguments]
        results = interpret(
            trace.jaxpr, inputs, functools.partial(_rewrite_equation, store), _constant
        )
        return jax.tree.unflatten(
            jax.tree.structure(shapes), map(_join, results, jax.tree.leaves(shapes))
        )

    return by_scalars


def _rewrite_equation(store: Store, equation: JaxprEqn, inputs: list[Entries]) -> list[Entries]:
    """The rule of the rewriting: an equation's outputs, entry by entry where that is possible."""
    primitive, params = equation.primitive, equation.params
    avals = list(map(array_type, equation.invars))
    if operation(equation) == "custom_jvp_call":
        return _with_its_rule(equation, inputs, store)
    if operation(equation) in CALLS:
        return _inline_call(equation, inputs, store)
    if primitive.name == "optimization_barrier":
        return _store_traced(inputs, store)
    if is_elementwise(equation):
        return [_apply_to_entries(primitive, params, *inputs)]
    if primitive.name == "reduce_sum" and not avals[0].size:
        return [_split(np.zeros(array_type(equation.outvars[0]).shape, avals[0].dtype))]
    if primitive.name == "psum":  # a sum over an axis of `vmap`, which is elementwise here
        total = functools.partial(jax.lax.psum, axis_name=params["axes"])
        return [_entries([total(jnp.asarray(y)) for y in x.flat], x.shape) for x in inputs]
    if primitive.name == "split":
        return np.split(inputs[0], np.cumsum(params["sizes"])[:-1], params["axis"])
    if primitive.name == "unstack":
        rows = np.moveaxis(inputs[0], params["axis"], 0)
        return [rows[i, ...] for i in range(len(rows))]
    if primitive.name in _RULES:
        return [_RULES[primitive.name](*inputs, **params)]
    return list(map(_split, bind(equation, *map(_join, inputs, avals))))


def _inline_call(equation: JaxprEqn, inputs: list[Entries], store: Store) -> list[Entries]:
    return interpret_call(equation, inputs, functools.partial(_rewrite_equation, store), _constant)


def _constant(value: ArrayLike, aval: AbstractValue) -> Entries:
    assert isinstance(aval, ShapedArray)
    return _split(value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype))


def _with_its_rule(equation: JaxprEqn, inputs: list[Entries], store: Store) -> list[Entries]:
    """A `custom_jvp` function as scalars, whose derivative still comes from its rule.

    Differentiating its operations can give another derivative: for `softplus` at 0, they give the
    slope 0 and not ½.
    """
    in_avals, out_avals = (
        list(map(array_type, side)) for side in (equation.invars, equation.outvars)
    )

    def arrays(lists: Lists, avals: list[ShapedArray]) -> list[Entries]:
        return [_entries(x, aval.shape) for x, aval in zip(lists, avals, strict=True)]

    def scalars(arrays: Iterable[Entries]) -> Lists:
        return [list(map(jnp.asarray, array.flat)) for array in arrays]

    def whole(lists: Lists) -> Lists:
        return scalars(map(_split, bind(equation, *map(_join, arrays(lists, in_avals), in_avals))))

    @jax.custom_jvp
    @batched_alike
    def call(lists: Lists) -> Lists:
        return scalars(_inline_call(equation, arrays(lists, in_avals), store))

    call.defjvp(lambda primals, tangents: (call(*primals), jax.jvp(whole, primals, tangents)[1]))
    return arrays(call(scalars(inputs)), out_avals)


def _entries(scalars: Sequence[Scalar], shape: tuple[int, ...]) -> Entries:
    entries = np.empty(len(scalars), object)
    for index, scalar in enumerate(scalars):
        entries[index] = scalar
    return entries.reshape(shape)


def _store_traced(arrays: list[Entries], store: Store) -> list[Entries]:
    traced = {id(x): x for array in arrays for x in array.flat if not isinstance(x, np.generic)}
    kept = dict(zip(traced, store(list(traced.values())), strict=True))
    results = [np.empty(array.shape, object) for array in arrays]
    for array, result in zip(arrays, results, strict=True):
        for index in np.ndindex(array.shape):
            result[index] = kept.get(id(array[index]), array[index])
    return results


def _apply_to_entries(
    primitive: Primitive, params: Mapping[str, object], *inputs: Entries
) -> Entries:
    arrays = np.broadcast_arrays(*inputs)
    result = np.empty(arrays[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = _apply_to_scalars(
            primitive, params, [array.item(index) for array in arrays]
        )
    return result


def _apply_to_scalars(
    primitive: Primitive, params: Mapping[str, object], inputs: list[Scalar]
) -> Scalar:
    """One scalar operation, simplified where an input is known while tracing.

    Known zeros, as of a triangular matrix, are carried through products, which XLA may not do.
    """
    known: list[Any] = [x for x in inputs if isinstance(x, np.generic)]
    if primitive.name == "select_n" and isinstance(inputs[0], np.generic):
        return inputs[1 + int(inputs[0])]
    if primitive.name == "convert_element_type" and known:
        return known[0].astype(params["new_dtype"])
    if primitive.name == "mul" and 0 in known:
        return known[known.index(0)]
    for i, neutral in _NEUTRAL.get(primitive.name, {}).items():
        if isinstance(inputs[i], np.generic) and inputs[i] == neutral:
            return inputs[1 - i]
    return primitive.bind(
        *(np.asarray(x) if isinstance(x, np.generic) else x for x in inputs), **params
    )


def _split(array: ArrayLike) -> Entries:
    array = array if isinstance(array, jax.Array) else np.asarray(array)
    entries = np.empty(array.shape, object)
    for index in np.ndindex(array.shape):
        entries[index] = array[index]
    return entries


def _join(entries: Entries, like: ShapedArray) -> jax.Array:
    if not entries.size:
        return jnp.zeros(like.shape, like.dtype)
    if not entries.ndim:
        return jnp.asarray(entries[()])
    return jnp.stack([jnp.asarray(x) for x in entries.flat]).reshape(entries.shape)
