"""Gaussian averages by nodes that move with the kinks, so that their derivatives are right too."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from .guards import at_least
from .step import Example, Inputs, Nodes

_REACH = 9.0  # standard deviations, beyond which a kink does not matter
_MAP = 4.0
# Added to variances. It keeps the derivative in a variance of zero, which its root would lose.
LEAST_VARIANCE = 1e-14


def density(z: Any) -> Array:
    return jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


def cumulative(z: Array) -> Array:
    return jax.lax.erfc(-z / math.sqrt(2)) / 2


@functools.cache
def legendre(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's nodes and weights on [0, 1]."""
    return scipy.special.roots_sh_legendre(order)[:2]


def split(cuts: Float[Array, "*batch cuts"], order: int) -> tuple[Array, Array]:
    """Nodes and weights for a standard normal, `order` of them between any two sorted cuts.

    They are Gauss–Legendre's in t, where z = 4 atanh t.
    """
    edge = jnp.ones((*cuts.shape[:-1], 1))
    t = jnp.concatenate([-edge * _REACH, jnp.clip(cuts, -_REACH, _REACH), edge * _REACH], axis=-1)
    t, (u, w) = jnp.tanh(t / _MAP)[..., None], legendre(order)
    width = jnp.diff(t, axis=-2)
    t = t[..., :-1, :] + width * u
    z = _MAP / 2 * jnp.log((1 + t) / (1 - t))
    weights = width * w * _MAP / (1 - t**2) * density(z)
    return z.reshape(*cuts.shape[:-1], -1), weights.reshape(*cuts.shape[:-1], -1)


def factor(C: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Cholesky's lower factor, with finite derivatives for a singular matrix too."""
    columns = []
    for j in range(len(C)):
        column = C[:, j] - sum(earlier * earlier[j] for earlier in columns)
        root = jnp.sqrt(at_least(column[j], LEAST_VARIANCE * (1e-6 + abs(C[j, j]))))
        place = np.arange(len(C))
        columns.append(jnp.where(place > j, column / root, jnp.where(place == j, root, 0)))
    return jnp.stack(columns, axis=1)


def _cuts(F: Array, kinks: Any, z: Float[Array, "nodes j"]) -> Float[Array, "nodes kinks"]:
    """Where z_j meets the kinks of entry j of F z, which may be a function of the earlier ones."""
    j = z.shape[1]
    if callable(kinks):
        kinks = jax.vmap(kinks)(z @ F[:j, :j].T)
    return (kinks - jnp.sum(z * F[j, :j], axis=1, keepdims=True)) / F[j, j]


def places(border: Any, earlier: Array | None = None) -> Array:
    """A border as sorted values. It may be a number, a list, or a function of earlier fields."""
    return jnp.sort(jnp.asarray(border(earlier) if callable(border) else border, float).ravel())


def nested(F: Array, kinks: Sequence[Any], order: int) -> tuple[Array, Array]:
    """Nodes z, of shape (nodes, n), and weights, split wherever an entry of F z has a kink."""
    z, weights = jnp.zeros((1, 0)), jnp.ones(1)
    for own in kinks:
        new, w = split(_cuts(F, own, z), order)
        z = jnp.hstack([jnp.repeat(z, w.shape[1], axis=0), new.reshape(-1, 1)])
        weights = (weights[:, None] * w).ravel()
    return z, weights


def scattered(F: Array, kinks: Sequence[Any], points: int) -> tuple[Array, Array]:
    """The same from Sobol's points, for any dimension.

    Each point is moved by nothing, but with the derivative that keeps it on its side of every
    kink; its weight makes up for that.
    """
    z, weights = list(jnp.asarray(_sobol(len(F), points)).T), jnp.full(points, 1 / points)

    def moved(z: Array, cuts: Array) -> tuple[Array, Array]:
        fixed = jax.lax.stop_gradient(cuts)
        shifts = jnp.where(abs(fixed) < 5, cuts - fixed, 0)
        return jax.jvp(lambda z: z + jnp.interp(z, fixed, shifts), (z,), (jnp.ones(()),))

    for j, own in enumerate(kinks):
        if callable(own) or len(own):
            earlier = jnp.stack(z, axis=1)[:, :j]
            new, stretch = jax.vmap(moved)(z[j], _cuts(F, own, earlier))
            z[j], weights = new, weights * stretch * jnp.exp((z[j] ** 2 - new**2) / 2)
    return jnp.stack(z, axis=1), weights


@functools.cache
def _sobol(dimensions: int, points: int) -> np.ndarray:
    from scipy.stats import qmc

    return scipy.special.ndtri(qmc.Sobol(dimensions, seed=0).random(points) + 2.0**-31)  # pyright: ignore[reportCallIssue]


def over_mixture(
    inputs: Inputs, C: Array, K: int, noises: int, borders: Sequence[Any], rule: Any
) -> Nodes:
    """The nodes of rule(F, kinks) for each cluster. `borders` are those of h, b and the noises."""
    n = len(C)
    borders = [*borders, *[()] * (n + noises - len(borders))]

    def cluster(label: Array, prior: Array, mean: Array, variance: Array) -> Nodes:
        centre = jnp.sum(mean[:, None] * C[K:], axis=0)
        F = jax.scipy.linalg.block_diag(jnp.sqrt(variance) * factor(C), jnp.eye(noises))
        centres = jnp.append(centre, jnp.zeros(noises))

        def centred(j: int, earlier: Any = None) -> Array:
            return (
                places(borders[j], earlier if earlier is None else earlier + centres[:j])
                - centres[j]
            )

        z, w = rule(
            F,
            [
                functools.partial(centred, j) if callable(x) else centred(j)
                for j, x in enumerate(borders)
            ],
        )
        x = centre + sum(z[:, j, None] * F[:n, j] for j in range(n))
        example = Example(x[:, :K], x[:, K:], jnp.full(len(w), label), z[:, n:])
        return Nodes(prior * w, example, jnp.full(len(w), variance))

    return flattened(jax.vmap(cluster)(jnp.arange(len(inputs.priors), dtype=np.int32), *inputs))


def flattened(nodes: Nodes) -> Nodes:
    """One axis for those of `nodes.weights`."""
    count, axes = nodes.weights.size, nodes.weights.ndim
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[axes:]), nodes)
