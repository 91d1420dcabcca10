"""Gaussian averages in closed form, for the `averages` and `error` of your own learners.

The fields x have the mean zero and the covariance C, which may be singular, so a field may stand
twice. `activation` is "erf", for g(x) = erf(x/√2), "relu" or "linear". Leading axes make a batch.
All work under `jit`, `vmap` and `grad`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from ._averages import orthants
from ._averages.closed_form import AbstractClosedForm
from ._base.checks import FINITE, choice, integer, is_traced, numbers
from ._learners.activations import CLOSED_FORMS

__all__ = ["I2", "I3", "I4", "J2", "orthant"]

_ROUNDED = 1e-6  # share of its largest entry by which a covariance may be asymmetric or indefinite
_NO_VARIANCE = 1e-100  # an entry with less is taken as constant
_CERTAIN = 40  # standard deviations, at which a normal probability is 0 or 1 in float64


def I2(activation: str, C: ArrayLike) -> Float[Array, "*batch"]:
    """⟨g(x_1) g(x_2)⟩, for a 2 × 2 matrix.

    >>> round(float(I2("erf", [[1, 1], [1, 1]])), 8)
    0.33333333
    """
    return _average(_I2, activation, C, 2)


def J2(activation: str, C: ArrayLike) -> Float[Array, "*batch"]:
    """⟨g′(x_1) g′(x_2)⟩, for a 2 × 2 matrix.

    >>> round(float(J2("relu", np.eye(2))), 8)
    0.25
    """
    return _average(_J2, activation, C, 2)


def I3(activation: str, C: ArrayLike) -> Float[Array, "*batch"]:
    """⟨g′(x_1) x_2 g(x_3)⟩, for a 3 × 3 matrix.

    >>> round(float(I3("relu", np.ones((3, 3)))), 8)
    0.5
    """
    return _average(_I3, activation, C, 3)


def I4(activation: str, C: ArrayLike) -> Float[Array, "*batch"]:
    """⟨g′(x_1) g′(x_2) g(x_3) g(x_4)⟩, for a 4 × 4 matrix.

    >>> round(float(I4("erf", np.ones((4, 4)))), 8)
    0.05912497
    """
    return _average(_I4, activation, C, 4)


def orthant(mean: ArrayLike, C: ArrayLike, points: int = 2**14) -> Float[Array, "*batch"]:
    """The probability that every entry of x ~ N(mean, C) is positive.

    Up to three entries it is right to 10⁻¹⁰. With more it is a mean over that many quasi-random
    `points`, by default right to about 10⁻⁵.

    >>> round(float(orthant([0, 0], [[1, 0.5], [0.5, 1]])), 8)
    0.33333333
    """
    means = numbers("mean", mean)
    if not means.ndim or not means.shape[-1]:
        raise ValueError(f"mean must be a list of one or more numbers, got {means}")
    means = FINITE.array("mean", means, means.shape)
    return _orthant(means, _covariance(C, means.shape[-1]), integer("points", points, 16, 2**24))


@functools.partial(jax.jit, static_argnums=2)
def _orthant(mean: Array, C: Array, points: int) -> Array:
    def one(mean: Array, C: Array) -> Array:
        varies = jnp.diagonal(C) > _NO_VARIANCE
        C = jnp.where(varies[:, None] & varies, (C + C.T) / 2, np.eye(len(C)))
        # An entry that does not vary is positive for sure, or for sure not.
        mean = jnp.where(varies, mean, jnp.where(mean > 0, _CERTAIN, -_CERTAIN) + 0 * mean)
        z, r, _ = orthants.standardise(mean, C)
        return orthants.probabilities(z[None], r[None], points)[0]

    return jnp.vectorize(one, signature="(n),(n,n)->()")(mean, C)


def _I2(form: AbstractClosedForm, C: Array) -> Array:
    return form.I2(C)[0, 1]


def _J2(form: AbstractClosedForm, C: Array) -> Array:
    return form.second_moment(C, jnp.zeros(2), 2, jnp.ones(()), False)[0, 1]


def _I3(form: AbstractClosedForm, C: Array) -> Array:
    return form.response(C, jnp.array([0.0, 0, 1]), 1)[0] @ C[:, 1]


def _I4(form: AbstractClosedForm, C: Array) -> Array:
    """I4 from the averages of (g_3 + g_4)² and of (g_3 − g_4)²."""
    signs = jnp.array([[0.0, 0, 1, 1], [0, 0, 1, -1]])
    both = jax.vmap(lambda s: form.second_moment(C, s, 2, jnp.zeros(()), False)[0, 1])(signs)
    return (both[0] - both[1]) / 4


def _average(average: Callable[..., Array], activation: str, C: ArrayLike, n: int) -> Array:
    return _for_each(average, choice("activation", activation, CLOSED_FORMS), _covariance(C, n))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _for_each(average: Callable[..., Array], activation: str, C: Array) -> Array:
    def one(C: Array) -> Array:
        return average(CLOSED_FORMS[activation], (C + C.T) / 2)

    return jnp.vectorize(one, signature="(n,n)->()")(C)


def _covariance(matrix: ArrayLike, n: int) -> Any:
    C = numbers("C", matrix)
    if C.shape[-2:] != (n, n):
        raise ValueError(
            f"C must have shape ({n}, {n}), or leading axes for a batch, got {C.shape}"
        )
    if is_traced(FINITE.array("C", C, C.shape)):
        return C
    slack = _ROUNDED * abs(C).max(axis=(-2, -1))
    asymmetric = abs(C - C.swapaxes(-2, -1)).max(axis=(-2, -1)) > slack
    if len(bad := C[asymmetric | (np.linalg.eigvalsh(C)[..., 0] < -slack)]):
        raise ValueError(f"C must be symmetric and positive semidefinite, got {bad[0].tolist()}")
    return C
