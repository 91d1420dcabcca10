"""The eigenvalues of the flow's Jacobian, with first and second derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Complex, Float

from .._core.bands import Layout, Tracked

# Below this share, a coupling of modes or a difference among overlaps counts as none. A fixed point
# has more digits than that, and a real difference is far larger.
_NEGLIGIBLE = 1e-6
_COINCIDE = 1e-9  # share of the largest eigenvalue, within which two differ only by rounding


def modes(
    state: Tracked, layout: Layout, J: Float[Array, "n n"]
) -> tuple[Complex[Array, " n"], Float[Array, ""]]:
    """All eigenvalues by falling real part, and the escape rate.

    J is the flow's Jacobian in the full chart, not the unspecialised one.
    """
    M, bands = layout.M, layout.band_count
    R = state.R.reshape(-1, M)  # a row for each student, block of the frame and task
    values = eigenvalues(J)
    if M == 1:
        return values, values[0].real
    # Specialising modes change the differences within the rows of R. Where the flow cannot tell
    # the teachers apart, those modes are coupled to no others.
    apart = np.kron(np.kron(np.eye(len(R)), scipy.linalg.helmert(M).T), np.eye(bands))
    apart = np.pad(apart, ((0, len(J) - len(apart)), (0, 0)))
    block = apart.T @ J @ apart
    uncoupled = jnp.max(abs(J @ apart - apart @ block)) <= _NEGLIGIBLE * jnp.max(abs(J))
    unspecialised = jnp.max(jnp.ptp(R, axis=1)) <= _NEGLIGIBLE * jnp.max(abs(R))
    return values, jnp.where(uncoupled & unspecialised, eigenvalues(block)[0], values[0]).real


@jax.custom_jvp
def eigenvalues(J: Float[Array, "n n"]) -> Complex[Array, " n"]:
    return _decompose(J)[0]


@eigenvalues.defjvp
def _eigenvalues_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Perturbation theory to second order, which JAX's own rule stops short of.

    Symmetry makes eigenvalues coincide, and no field of a model couples such a pair.
    """
    (J,), (dJ,) = primals, tangents
    values, V = _decompose(jax.lax.stop_gradient(J))
    inverse = jnp.linalg.inv(V)
    gaps = values[:, None] - values
    distinct = abs(gaps) > _COINCIDE * jnp.max(abs(values))
    weights = jnp.where(distinct, 1 / jnp.where(distinct, gaps, 1), 0)
    B, dB = inverse @ (J - jax.lax.stop_gradient(J)) @ V, inverse @ dJ @ V
    return eigenvalues(J), jnp.diagonal(dB) + jnp.sum(weights * (B * dB.T + dB * B.T), axis=1)


def _decompose(J: Array) -> tuple[Array, Array]:
    values, V = jnp.linalg.eig(jnp.nan_to_num(J))
    ranking = jnp.argsort(-values.real)
    return values[ranking], V[:, ranking]
