"""The probability that all entries of a Gaussian vector are positive.

The functions work on standardised entries z_i + ζ_i, where the ζ have unit variances and the
correlations r. Values and derivatives stay finite where r is singular.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._jax.products import diagonal
from .guards import inverse_root
from .normal import cumulative, density, fast_cumulative, fast_quantile
from .quadrature import factor, legendre, scrambled_copies

Means = Float[Array, " n"]
Correlations = Float[Array, "n n"]
Each = Float[Array, " orthants"]

EXACT = 3  # entries, up to which the probability is one integral
_PERFECT = 1 - 1e-14  # a larger correlation is 1, but for rounding
# Independent variance added to each entry, so that identical entries share their border evenly.
_JITTER = 1e-24

# Nodes for Plackett's integral over t, as 1 − t = u¹². They crowd towards t = 1, near which the
# integrand varies on the scale of the smallest eigenvalue of r.
_POWER, NODES = 12, 128
_u, _weights = legendre(NODES)
_GAP, _WEIGHTS = _u**_POWER, _POWER * _u ** (_POWER - 1) * _weights


def standardise(mean: Means, C: Correlations) -> tuple[Means, Correlations, Means]:
    """z, r, and the reciprocals of the deviations. The variances must be above zero."""
    scale = inverse_root(jnp.diagonal(C))
    r = (C + C.T) / 2 * (scale[:, None] * scale)
    return mean * scale, jnp.where(abs(r) > _PERFECT, jnp.sign(r), r), scale


def probabilities(
    z: Float[Array, "orthants n"], r: Float[Array, "orthants n n"], points: int
) -> Each:
    """The probability of each orthant.

    Beyond `EXACT` entries it is a mean over quasi-random `points`, which is most accurate if the
    entries that are least likely to be positive come first. Each orthant has points of its own, so
    that their errors partly cancel in a sum.
    """
    n = z.shape[1]
    if n < 2:
        return jnp.prod(cumulative(z), axis=1)
    if n <= EXACT:
        return jax.vmap(_by_plackett)(z, r)
    return jax.vmap(_by_genz)(z, r, scrambled_copies(n - 1, points, len(z)))


def first_slopes(
    z: Float[Array, "orthants n"], r: Float[Array, "orthants n n"], points: int
) -> Each:
    """The derivative of each probability in the first z: that entry's density at zero, times the
    probability of the others there.
    """
    return density(z[:, 0]) * probabilities(*jax.vmap(_on_first_border)(z, r), points)


def _on_first_border(z: Means, r: Correlations) -> tuple[Array, Array]:
    """The z and r of the other entries, if the first is zero."""
    along = r[0, 1:]
    shared = along[:, None] * along
    mean, C = z[1:] - along * z[0], r[1:, 1:] - shared
    # Conditioning leaves only rounding errors of a perfectly correlated entry.
    gone = abs(along) == 1
    mean = jnp.where(gone & (abs(mean) < _JITTER**0.5), 0, mean)
    C = jnp.where(gone[:, None] | gone, 0, C) + _JITTER * (shared + np.eye(len(C)))
    return standardise(mean, C)[:2]


@jax.custom_jvp
def _by_plackett(z: Means, r: Correlations) -> Float[Array, ""]:
    """Integrates the derivative in r, from independent entries along the correlations t r.

    Plackett, Biometrika 41, 351 (1954).
    """
    i, j = np.triu_indices(len(z), 1)
    along = _slopes_in_r(z, r, _GAP) @ _WEIGHTS
    return jnp.clip(jnp.prod(cumulative(z)) + jnp.sum(r[i, j] * along), 0, 1)


@_by_plackett.defjvp
def _by_plackett_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (z, r), (dz, dr), (i, j) = primals, tangents, np.triu_indices(len(primals[0]), 1)
    # At a perfect correlation the slope may be infinite, and is left out.
    in_r = jnp.where(abs(r[i, j]) < 1, _slopes_in_r(z, r, np.array([_JITTER]))[:, 0], 0)
    turns = (np.arange(len(z))[:, None] + np.arange(len(z))) % len(z)  # each entry is first once
    in_z = first_slopes(z[turns], r[turns[:, :, None], turns[:, None]], 0)
    return _by_plackett(z, r), jnp.sum(in_z * dz) + jnp.sum(in_r * dr[i, j])


def _slopes_in_r(z: Means, r: Correlations, gap: np.ndarray) -> Float[Array, "pairs gaps"]:
    """For each pair its density at zero, times the probability for any third entry given that.

    The correlations are (1 − gap) r. Everything is a polynomial in the gap, so that a tiny one
    keeps its digits.
    """
    (i, j), t = np.triu_indices(len(z), 1), 1 - gap
    rij, zi, zj = r[i, j, None], z[i, None], z[j, None]
    room = (1 - rij) * (1 + rij)
    left = room + rij**2 * gap * (2 - gap)
    apart = (zi - rij * zj) + gap * rij * zj
    pair = jnp.exp(-(zj**2 + apart**2 / left) / 2) * inverse_root(left) / (2 * math.pi)
    if len(z) == 2:
        return pair
    k = 3 - i - j
    rik, rjk, zk = r[i, k, None], r[j, k, None], z[k, None]
    # The third entry's mean is (adj(r) z)_k / left, and its variance is det(r) / left.
    adjugate = room * zk + (rij * rjk - rik) * zi + (rij * rik - rjk) * zj
    mean = gap**2 * zk + gap * t * (2 * zk - rik * zi - rjk * zj) + t**2 * adjugate
    # Each pair gives a formula for det(r). The least correlated pair's loses fewest digits.
    dets = (1 - rik) * (1 + rik) * (1 - rjk) * (1 + rjk) - (rij - rik * rjk) ** 2
    det = jnp.maximum(dets[jnp.argmax(room[:, 0])], 0)
    det = gap**3 + 3 * gap**2 * t + gap * t**2 * jnp.sum(room) + t**3 * det
    return pair * cumulative(inverse_root(det * left) * mean)


def _by_genz(z: Means, r: Correlations, uniforms: list[Array]) -> Float[Array, ""]:
    """Draws each entry above zero given the earlier ones, and multiplies the chances of that.

    Genz, J. Comput. Graph. Stat. 1, 141 (1992).
    """
    F = factor(r)
    scale = 1 / diagonal(F)
    # In units of each entry's deviation given the earlier ones.
    z, F = scale * z, scale[:, None] * F
    total = chance = fast_cumulative(z[0])
    drawn: list[Array] = []
    for j, uniform in enumerate(uniforms, start=1):
        drawn.append(fast_quantile(uniform * chance))
        chance = fast_cumulative(z[j] - sum(F[j, l] * x for l, x in enumerate(drawn)))
        total *= chance
    return jnp.mean(total)
