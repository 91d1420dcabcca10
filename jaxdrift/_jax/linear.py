"""A derivative with one program for forward mode and another for reverse mode, as JAX primitives.

JAX's own `linear_call` cannot be batched, or differentiated in its coefficients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

Leaves = list[Array]
# For each argument of a primitive, the axis along which `vmap` has batched it, if any.
Axes = Sequence[int | None]
Map = Callable[[Leaves, Leaves], Leaves]


def linearly(
    apply: Map, transpose: Map, known: Leaves, changes: Leaves, outputs: Leaves, like: Leaves
) -> tuple[Leaves, Leaves]:
    """A function's `outputs`, and the changes of its real outputs, whose shapes `like` gives.

    apply(known, changes) gives both in one list, and is linear in the changes. Forward mode takes
    the outputs from there, so that the argument `outputs` need not be computed. Reverse mode keeps
    that argument, and later calls transpose(known, weights).
    """
    shapes = [(x.shape, x.dtype) for x in map(jax.typeof, (*outputs, *like))]
    linear = _Linear(apply, transpose, len(known), len(outputs), shapes)
    found = _linear_p.bind(*known, *changes, linear=linear)
    return list(map(_either_p.bind, outputs, found)), found[len(outputs) :]


@dataclass(frozen=True, eq=False)
class _Linear:
    apply: Map
    transpose: Map
    known: int  # the number of arguments before the changes
    outputs: int  # the number of results before their changes
    shapes: list[tuple[tuple[int, ...], Any]]  # and dtypes, of all results

    def __call__(self, *arguments: Array) -> Leaves:
        return self.apply(list(arguments[: self.known]), list(arguments[self.known :]))


_linear_p = core.Primitive("jaxdrift_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(lambda *arguments, linear: linear(*arguments))
_linear_p.def_abstract_eval(lambda *_, linear: [ShapedArray(*x) for x in linear.shapes])
mlir.register_lowering(_linear_p, mlir.lower_fun(_linear_p.impl, multiple_results=True))


def _linear_jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], linear: _Linear
) -> tuple[Leaves, Leaves]:
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def restricted(varied: dict[int, Array]) -> Leaves:
        return linear(*(varied.get(i, x) for i, x in enumerate(primals)))

    changes = jax.jvp(restricted, ({i: primals[i] for i in moving},), (moving,))[1]
    return _linear_p.bind(*primals, linear=linear), changes


def _linear_transpose(
    weights: Sequence[Array | ad.Zero], *arguments: Array, linear: _Linear
) -> Sequence[Array | None]:
    known, changes = list(arguments[: linear.known]), arguments[linear.known :]
    found = linear.transpose(known, list(map(ad.instantiate_zeros, weights[linear.outputs :])))
    wanted = map(ad.is_undefined_primal, changes)
    return [None] * len(known) + [x if w else None for x, w in zip(found, wanted, strict=True)]


def _linear_batch(arguments: Sequence[Array], axes: Axes, linear: _Linear) -> tuple[Leaves, Axes]:
    pairs, n = list(zip(arguments, axes, strict=True)), linear.known
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    changes = [batching.bdim_at_front(x, axis, size) for x, axis in pairs[n:]]
    apply, transpose = (jax.vmap(f, (list(axes[:n]), 0)) for f in (linear.apply, linear.transpose))
    shapes = [((size, *shape), dtype) for shape, dtype in linear.shapes]
    batched = _Linear(apply, transpose, n, linear.outputs, shapes)
    return _linear_p.bind(*arguments[:n], *changes, linear=batched), [0] * len(shapes)


ad.primitive_jvps[_linear_p] = _linear_jvp
ad.primitive_transposes[_linear_p] = _linear_transpose
batching.primitive_batchers[_linear_p] = _linear_batch

# Takes two equal arrays and evaluates to the second. Differentiation and partial evaluation take
# the first, which has derivatives and does not depend on the changes.
_either_p = core.Primitive("jaxdrift_either")
_either_p.def_impl(lambda first, second: second)
_either_p.def_abstract_eval(lambda first, second: first)
mlir.register_lowering(_either_p, lambda context, first, second: [second])


def _either_batch(arguments: Sequence[Array], axes: Axes) -> tuple[Array, int | None]:
    (first, second), (axis, other) = arguments, axes
    if axis is None and other is not None:  # the members of the second are then all equal
        second, other = jax.lax.index_in_dim(second, 0, other, keepdims=False), None
    return _either_p.bind(first, second) if axis == other else first, axis


def _either_under_checkpoint(
    saveable: Callable[..., object],
    unknown: Sequence[bool],
    at_hand: Sequence[bool],
    equation: core.JaxprEqn,
) -> Any:
    """Splits the equation for `jax.checkpoint`: it is known or deferred as its first input is."""
    first = equation.replace(invars=equation.invars[:1] * 2)
    return *((None, first) if unknown[0] else (first, None)), unknown[:1], unknown[:1], []


ad.primitive_jvps[_either_p] = lambda primals, tangents: (primals[0], tangents[0])
batching.primitive_batchers[_either_p] = _either_batch
partial_eval.custom_partial_eval_rules[_either_p] = lambda trace, first, second: first
partial_eval.partial_eval_jaxpr_custom_rules[_either_p] = _either_under_checkpoint
