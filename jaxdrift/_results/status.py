"""How a solve ended, and what becomes of a failed one."""

import enum
from types import ModuleType

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from .._jax.derivatives import batched_alike


class Status(enum.IntEnum):
    """Why a result is NaN, if it is. In a batch, compare: `result.status == Status.diverged`.

    >>> jd.asymptote(jd.LVQ(eta=1, delta=0.1, prior=0.85), throw=False).status
    <Status.diverged: 1>
    """

    ok = 0
    diverged = 1
    oscillates = 2
    not_converged = 3
    invalid_input = 4
    inaccurate = 5

    def __str__(self) -> str:
        return self.name.replace("_", " ")


class SolveError(RuntimeError):
    """A solve has no answer. `status` says why.

    >>> try:
    ...     jd.asymptote(jd.LVQ(eta=1, delta=0.1, prior=0.85))
    ... except SolveError as error:
    ...     print(error.status)
    diverged
    """

    def __init__(self, message: str, status: Status = Status.not_converged) -> None:
        super().__init__(message)
        self.status = status


def first_of(
    *cases: tuple[ArrayLike, Status | ArrayLike],
    otherwise: Status | ArrayLike = Status.ok,
    xp: ModuleType = jnp,
) -> Int[Array, "..."]:
    """The status of the first (condition, status) whose condition holds."""

    def code(status: Status | ArrayLike) -> Array:
        return xp.asarray(status.value if isinstance(status, Status) else status, jnp.int32)

    result = code(otherwise)
    for condition, status in reversed(cases):
        result = xp.where(condition, code(status), result)
    return result


def nan_unless[T](ok: Bool[Array, "*first"], values: T, inputs: object) -> T:
    """`values` where ok; otherwise NaN, with NaN derivatives of every order in all of `inputs`.

    `where(ok, values, nan)` would have the gradient zero, which stalls an optimiser in silence.
    `ok` may have the first axes of the values. Booleans among those become false.
    """
    total = sum(jnp.sum(leaf) for leaf in jax.tree.leaves(inputs))
    factor = jnp.exp(jnp.where(ok, 0, jnp.nan) * _change_of(jnp.asarray(total, float)))

    def marked(value: Array) -> Array:
        shaped = factor.reshape(factor.shape + (1,) * (value.ndim - factor.ndim))
        return (
            value & ~jnp.isnan(shaped)
            if value.dtype == bool
            else value * shaped.astype(value.dtype)
        )

    return jax.tree.map(marked, values)


@jax.custom_jvp
@batched_alike
def _change_of(x: Array) -> Array:
    """Zero, with the derivative of x, even where x is NaN or infinite."""
    return jnp.zeros_like(x)


_change_of.defjvp(lambda primals, tangents: (_change_of(*primals), tangents[0]))
