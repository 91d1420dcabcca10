"""The Gaussian averages of the softmax p and of the log-sum-exp, for logits of any steepness.

Only the logits' differences matter. Given all of them but the last, that class's probability is a
logistic function of one Gaussian variable. The logistic function is a mixture of normal
distribution functions (Stefanski, Stat. Probab. Lett. 11, 69, 1991), whose averages have closed
forms. So two classes need no nodes, three a line of them, and four a plane.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from .guards import inverse_root
from .quadrature import cumulative, density, factor, sobol

MOST_ON_A_GRID = 4  # classes; more take quasi-random points
# Far from a border between classes, the nodes lie this many times further apart in z than in u.
_STRETCH = 1.3


class Logistic(NamedTuple):
    """⟨p⟩, ⟨p pᵀ⟩, and ⟨−log p_k⟩ for each class k."""

    mean: Float[Array, " K"]
    square: Float[Array, "K K"]
    surprise: Float[Array, " K"]


def moments(mean: Float[Array, " K"], C: Float[Array, "K K"], order: int) -> Logistic:
    """The averages for logits x ~ N(mean, C). `order` is the number of nodes in each dimension, or
    beyond `MOST_ON_A_GRID` classes of quasi-random points.
    """
    K = len(mean)
    F = factor((C[1:, 1:] - C[1:, :1]) - (C[:1, 1:] - C[0, 0]))
    x, last, weights = _nodes(mean[1:] - mean[0], F, order)
    total = jax.nn.logsumexp(x, axis=0)
    q = jnp.exp(x - total)  # the earlier classes' shares of what the last one leaves
    resolution = order if K <= MOST_ON_A_GRID else 8 + order.bit_length()
    wins, slope, softplus = _averaged_logistic(last - total, F[-1, -1] ** 2, resolution)

    def mean_of(y: Array) -> Array:
        return y @ weights

    across = mean_of(q * slope)
    among = (q * ((1 - wins - slope) * weights)) @ q.T
    square = jnp.block([[among, across[:, None]], [across, mean_of(wins - slope)]])
    p = jnp.append(mean_of(q * (1 - wins)), mean_of(wins))
    return Logistic(p, square, mean_of(total + softplus - jnp.vstack([x, last])))


def _nodes(mean: Array, F: Array, order: int) -> tuple[Array, Array, Array]:
    """At each node: all logits but the last, of which the first is 0, and the last one's mean.
    Then the nodes' weights.
    """
    n, x, centres, weights = len(mean), jnp.zeros((1, 1)), mean[:, None], jnp.ones(1)
    if n >= MOST_ON_A_GRID:
        x = centres + F[:, :-1] @ scipy.special.ndtri(sobol(n - 1, order, seed=order))
        return jnp.pad(x[:-1], ((1, 0), (0, 0))), x[-1], jnp.full(x.shape[1], 1 / x.shape[1])
    for j in range(n - 1):
        border = (jax.nn.logsumexp(x, axis=0) - centres[j]) / F[j, j]
        z, w = _crowded_nodes(border, F[j, j], order)
        centres = (centres[:, None] + F[:, j, None, None] * z).reshape(n, -1)
        x, weights = jnp.vstack([jnp.tile(x, order), centres[j]]), (w * weights).ravel()
    return x, centres[-1], weights


def _crowded_nodes(border: Float[Array, " m"], steepness: Array, order: int) -> tuple[Array, Array]:
    """Nodes z and weights for a standard normal, of shape (order, m), which crowd at each border.

    It is the trapezoid rule in u, with z = border + A asinh(ε sinh u). That spacing is even far
    from the border, and there shrinks by ε, to the width of a logistic function of that steepness.
    """
    reach = min(4.6 + order / 14, 8.5)
    epsilon = inverse_root(1 + (steepness * _STRETCH / math.pi) ** 2)
    border = jnp.clip(border, -reach, reach)
    low, high = (jnp.arcsinh(jnp.sinh((x - border) / _STRETCH) / epsilon) for x in (-reach, reach))
    growth = jnp.exp(low + (high - low) * np.linspace(0, 1, order)[:, None])
    inner, inner_slope = epsilon * (growth - 1 / growth) / 2, (growth + 1 / growth) / 2
    z = border + _STRETCH * jnp.arcsinh(inner)
    weights = density(z) * inner_slope * inverse_root(1 + inner**2)
    return z, weights / jnp.sum(weights, axis=0)


def _averaged_logistic(mean: Array, variance: Array, order: int) -> tuple[Any, Any, Any]:
    """⟨σ⟩, ⟨σ′⟩ and ⟨log(1 + eˣ)⟩ for the logistic function σ, with x ~ N(mean, variance)."""
    widths, weights = _mixture(order)
    scale = inverse_root(variance + widths**2)
    z = scale[:, None] * mean
    below, bell = cumulative(z), density(z)
    wins = weights @ below
    return wins, (weights * scale) @ bell, mean * wins + (weights / scale) @ bell


@functools.cache
def _mixture(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Widths r and weights w with σ(x) = Σ w Φ(x/r): the trapezoid rule in log r, where r/2 has
    Kolmogorov's distribution. A higher order also reaches further into the tails of σ.
    """
    step, most = 6.5 / order, min(5.5 + order / 12, 14)
    widths = np.exp(np.arange(math.log(most), math.log(0.55 - min(order, 75) / 300), -step))
    k = np.arange(1, 41)[:, None]
    weights = -np.sum((-1.0) ** k * (k * widths) ** 2 * np.exp(-((k * widths) ** 2) / 2), axis=0)
    return widths, weights / weights.sum()
