"""The Gaussian averages of the softmax p and of the log-sum-exp, for logits of any steepness.

Only the logits' differences matter. Given all of them but the last, that class's probability is a
logistic function of one Gaussian variable. The logistic function is a mixture of normal
distribution functions (Stefanski, Stat. Probab. Lett. 11, 69, 1991), whose averages have closed
forms. So two classes need no nodes, three a line of them, and four a plane. More classes take
quasi-random points in all dimensions.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special
from jaxtyping import Array, Float

from .guards import inverse_root
from .normal import density, fast_cumulative
from .quadrature import factor, sobol

MOST_ON_A_GRID = 4  # classes; more take quasi-random points
# Far from a border between classes, the nodes lie this many times further apart in z than in u.
_STRETCH = 1.3
# Quasi-random points in n dimensions have the variance 1 + this / √n, and weights that undo it. So
# more of them lie in the tails, from which a small loss comes.
_WIDENING = 0.7
# Marks a row that XLA must keep, and not work out again for each row that is made from it.
_store = jax.lax.optimization_barrier


class Logistic(NamedTuple):
    """⟨p⟩, ⟨p pᵀ⟩, and ⟨−log p_k⟩ for each class k. A leading axis is for the clusters."""

    mean: Float[Array, "*M K"]
    square: Float[Array, "*M K K"]
    surprise: Float[Array, "*M K"]


def moments(
    means: Float[Array, "M K"], variances: Float[Array, " M"], C: Float[Array, "K K"], order: int
) -> Logistic:
    """The averages for logits x ~ N(means[σ], variances[σ] C) in each cluster σ. `order` is the
    number of nodes in each dimension, or beyond `MOST_ON_A_GRID` classes of quasi-random points.
    """
    # The means and the factors of the logits' differences from the first.
    apart = means[:, 1:] - means[:, :1]
    F = jnp.sqrt(variances)[:, None, None] * factor((C[1:, 1:] - C[1:, :1]) - (C[:1, 1:] - C[0, 0]))
    if len(C) < MOST_ON_A_GRID:
        return jax.vmap(functools.partial(_on_a_grid, order=order))(apart, F)
    # With many nodes the clusters go one by one, which keeps the nodes in a core's cache.
    if len(C) == MOST_ON_A_GRID:
        return jax.lax.map(lambda each: _on_a_grid(*each, order=order), (apart, F))
    # Each cluster takes the points' coordinates in another order and with other signs, so that the
    # clusters' errors partly cancel.
    rng = np.random.default_rng(order)
    turns = np.array([rng.permutation(np.diag(rng.choice([-1.0, 1], len(C) - 1))) for _ in F])
    return jax.lax.map(lambda each: _at_points(*each, points=order), (apart, F @ turns))


def _at_points(mean: Array, F: Array, points: int) -> Logistic:
    """The averages for the logits 0 and mean + F z, over quasi-random z."""
    z, weights = _widened_points(len(mean), points)
    mean = jnp.pad(mean, (1, 0))
    x = mean[:, None] + jnp.pad(F, ((1, 0), (0, 0))) @ z
    largest = _store(jax.lax.stop_gradient(functools.reduce(jnp.maximum, x)))
    odds = jnp.exp(x - largest)
    total = jnp.ones(len(x)) @ odds
    p = odds * _store(1 / total)
    # The points have the mean 0 exactly, so that of the logits is known.
    surprise = (largest + jnp.log(total)) @ weights - mean
    return Logistic(p @ weights, (p * weights) @ p.T, jnp.maximum(surprise, 0))


@functools.lru_cache(4)
def _widened_points(dimensions: int, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Sobol's points and their weights for a standard normal, whose mean and covariance they have
    exactly if they are enough for that.
    """
    excess = _WIDENING / math.sqrt(dimensions)
    z = scipy.special.ndtri(sobol(dimensions, points, seed=points))
    weights = scipy.special.softmax(-excess * np.sum(z**2, axis=0) / 2)
    z = z - (z @ weights)[:, None]
    if len(weights) <= dimensions:
        return z * math.sqrt(1 + excess), weights
    spread = np.linalg.cholesky((z * weights) @ z.T)
    return scipy.linalg.solve_triangular(spread, z, lower=True), weights


def _on_a_grid(mean: Array, F: Array, order: int) -> Logistic:
    """The averages for the logits 0 and mean + F z, with the last z in closed form."""
    x, last, weights = _nodes(mean, F, order)
    total = _log_sum_exp(x)
    q = jnp.exp(x - total)  # the earlier classes' shares of what the last one leaves
    wins, slope, softplus = _averaged_logistic(last - total, F[-1, -1] ** 2, order)

    def mean_of(y: Array) -> Array:
        return y @ weights

    across = mean_of(q * slope)
    among = mean_of(q[:, None] * q * (1 - wins - slope))
    square = jnp.block([[among, across[:, None]], [across, mean_of(wins - slope)]])
    p = jnp.append(mean_of(q * (1 - wins)), mean_of(wins))
    return Logistic(p, square, mean_of(total + softplus - jnp.vstack([x, last])))


def _log_sum_exp(x: Float[Array, "few nodes"]) -> Float[Array, " nodes"]:
    """Spelt out, since XLA's sums along a first axis do not vectorise."""
    if len(x) == 1:
        return x[0]
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, x))
    return _store(largest + jnp.log(sum(jnp.exp(row - largest) for row in x)))


def _nodes(mean: Array, F: Array, order: int) -> tuple[Array, Array, Array]:
    """At each node: all logits but the last, of which the first is 0, and the last one's mean.
    Then the nodes' weights.
    """
    n, x, centres, weights = len(mean), jnp.zeros((1, 1)), mean[:, None], jnp.ones(1)
    for j in range(n - 1):
        border = (_log_sum_exp(x) - centres[j]) / F[j, j]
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
    z = _store(border + _STRETCH * jnp.arcsinh(inner))
    weights = density(z) * inner_slope * inverse_root(1 + inner**2)
    return z, weights / jnp.sum(weights, axis=0)


def _averaged_logistic(mean: Array, variance: Array, order: int) -> tuple[Array, Array, Array]:
    """⟨σ⟩, ⟨σ′⟩ and ⟨log(1 + eˣ)⟩ for the logistic function σ, with x ~ N(mean, variance)."""
    widths, weights = _mixture(order)
    scale = inverse_root(variance + widths**2)
    z = scale[:, None] * _store(mean)
    below, bell = fast_cumulative(z), density(z)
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
