"""Helpers for rules of differentiation, and marks for derivatives that do not exist."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Bool


def which_vary(tangents: Sequence[object]) -> list[bool]:
    """Which of a rule's tangents are not known to be zero."""
    return [not isinstance(x, SymbolicZero) and eqx.is_inexact_array(x) for x in tangents]


def stop_gradients[Tree](tree: Tree) -> Tree:
    """`stop_gradient` for a pytree that may also have leaves that are no arrays."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)


def generic_direction(like: Array, seed: int = 0) -> np.ndarray:
    """Fixed numbers near 1 in that array's shape, with no symmetry or pattern among them."""
    return np.random.default_rng(seed).uniform(0.5, 1.5, jnp.shape(like)).astype(like.dtype)


def batched_alike[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Wraps a function so that `vmap` batches all its results if it batches any argument.

    `grad` of `vmap` needs a `custom_jvp` function to be batched as its rule is. A rule reads
    arguments that the function itself may ignore, as when the function returns zeros.
    """

    @functools.wraps(function)
    def tied(*arguments: object) -> Result:
        arrays = filter(eqx.is_inexact_array, jax.tree.leaves(arguments))
        anything = sum(jnp.sum(jnp.real(x)) for x in arrays) > 0
        # XLA drops a choice between equal values, and the sum with it.
        return jax.tree.map(lambda x: jnp.where(anything, x, x), function(*arguments))

    return tied


@jax.custom_jvp
@batched_alike
def without_derivative(where: Bool[Array, "..."], x: Array) -> Array:
    """Zeros whose derivative in x is NaN where the condition holds. Add them to a result."""
    return jnp.where(where, 0, jnp.zeros_like(x))


@without_derivative.defjvp
def _without_derivative_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return without_derivative(*primals), jnp.where(primals[0], jnp.nan, 0) * tangents[1]


def checked_derivative(
    is_biased: Callable[[list[Array], list[bool], int], ArrayLike], numbers: object, order: int = 1
) -> Array:
    """Zero. Its derivative in any of the numbers is NaN if `is_biased`, which may also raise.

    `is_biased` gets the numbers, which of them vary, and the derivative's order.
    """
    zero = jax.custom_jvp(batched_alike(lambda numbers: jnp.zeros(())))

    def derivative(
        primals: tuple[list[Array]], tangents: tuple[list[Array]]
    ) -> tuple[Array, Array]:
        moving = which_vary(tangents[0])
        total = sum(jnp.sum(x) for x, moves in zip(tangents[0], moving, strict=True) if moves)
        biased = any(moving) and is_biased(primals[0], moving, order)
        slope = jnp.where(biased, jnp.nan, 0) + checked_derivative(is_biased, primals[0], order + 1)
        return zero(*primals), slope * jnp.asarray(total, float)

    zero.defjvp(derivative, symbolic_zeros=True)
    return zero(jax.tree.leaves(numbers))


@contextlib.contextmanager
def with_classic_custom_jvp() -> Iterator[None]:
    """Under `jax_custom_jvp3` a rule gets its constants as Python numbers, on which the reverse
    mode of Equinox's loops fails. Both forms give the same derivatives, so it does not matter that
    other threads see this setting too.
    """
    if not jax.config.values.get("jax_custom_jvp3"):
        yield
        return
    jax.config.update("jax_custom_jvp3", False)
    try:
        yield
    finally:
        jax.config.update("jax_custom_jvp3", True)
