"""Gaussian averages by nodes that move with the kinks, so that their derivatives are right too."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, ArrayLike, Float

from .guards import at_least
from .normal import density

_REACH = 9.0  # standard deviations, beyond which a kink does not matter
_MAP = 4.0  # the scale of the substitution z = 4 atanh t
LARGEST_ORDER = 512  # of a rule for one dimension
# The floor of a variance. At zero, the square root would lose the derivative in the variance.
LEAST_VARIANCE = 1e-14
_LEAST_SCALE = 1e-6  # the floor is relative to a variance, or to this if the variance is smaller
_CELLS = 2**30  # along each axis, in which Sobol's points lie
_MOVING_WITHIN = 5  # standard deviations; too few points lie beyond to move with a kink there

# The places of one entry's kinks, or a function that gives them from the earlier entries.
type Kinks = Array | Callable[[Array], Array]


@functools.cache
def legendre(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's nodes and weights on [0, 1]."""
    return scipy.special.roots_sh_legendre(order)[:2]


def split(cuts: Array, order: int, axis: int = -1) -> tuple[Array, Array]:
    """Nodes and weights for a standard normal, `order` of them between any two sorted cuts.

    The nodes are Gauss–Legendre's in t, where z = 4 atanh t. They replace the cuts along `axis`,
    and any other axes make a batch.
    """
    axis %= cuts.ndim
    before, after = cuts.shape[:axis], cuts.shape[axis + 1 :]
    edge = jnp.full((*before, 1, *after), _REACH)
    t = jnp.tanh(jnp.concatenate([-edge, jnp.clip(cuts, -_REACH, _REACH), edge], axis) / _MAP)
    t = jnp.expand_dims(t, axis + 1)
    u, w = (x.reshape(-1, *[1] * len(after)) for x in legendre(order))
    width = jnp.diff(t, axis=axis)
    t = jax.lax.slice_in_dim(t, 0, -1, axis=axis) + width * u
    z = _MAP / 2 * jnp.log((1 + t) / (1 - t))
    weights = width * w * _MAP / (1 - t**2) * density(z)
    return z.reshape(*before, -1, *after), weights.reshape(*before, -1, *after)


def factor(C: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Cholesky's lower factor, with finite derivatives for a singular matrix too."""
    columns = []
    for j in range(len(C)):
        column = C[:, j] - sum(earlier * earlier[j] for earlier in columns)
        root = jnp.sqrt(at_least(column[j], LEAST_VARIANCE * (_LEAST_SCALE + abs(C[j, j]))))
        place = np.arange(len(C))
        columns.append(jnp.where(place > j, column / root, jnp.where(place == j, root, 0)))
    return jnp.stack(columns, axis=1)


def _cuts(F: Array, kinks: Kinks, z: list[Array], nodes: int) -> Float[Array, "kinks nodes"]:
    """Where z_j meets the kinks of entry j of F z, which may be a function of the earlier ones."""
    j, none = len(z), jnp.zeros(nodes)
    if callable(kinks):
        kinks = jax.vmap(kinks, -1, -1)(F[:j, :j] @ jnp.reshape(jnp.array(z), (j, nodes)))
    else:
        kinks = kinks[:, None]
    return (kinks - sum((F[j, l] * z[l] for l in range(j)), none)) / F[j, j]


def places(
    border: ArrayLike | Sequence[ArrayLike] | Callable[..., object], earlier: Array | None = None
) -> Array:
    """A border as sorted values. It may be a number, a list, or a function of earlier fields."""
    return jnp.sort(jnp.asarray(border(earlier) if callable(border) else border, float).ravel())


def nested_nodes(
    F: Array, kinks: Sequence[Kinks | None], order: int, piece: Array | int | None = None
) -> tuple[Array, Array]:
    """Nodes z, of shape (n, nodes), and weights, split wherever an entry of F z has a kink.

    An entry whose kinks are None has one node, at 0. With a `piece` below `order`, the first entry
    has only that node between any two of its kinks.
    """
    z, weights = [], jnp.ones(1)
    for entry_kinks in kinks:
        if entry_kinks is None:
            z.append(jnp.zeros_like(weights))
            continue
        new, w = split(_cuts(F, entry_kinks, z, len(weights)), order, axis=0)
        if piece is not None and not z:
            new, w = (x.reshape(-1, order, 1)[:, piece] for x in (new, w))
        new, weights = jax.lax.optimization_barrier((new, w * weights))
        z = [jnp.broadcast_to(x, new.shape).ravel() for x in (*z, new)]
        weights = weights.ravel()
    return jnp.stack(z), weights


def scattered_nodes(
    F: Array, kinks: Sequence[Kinks], points: Float[Array, "n nodes"]
) -> tuple[Array, Array]:
    """Nodes and weights like those of `nested_nodes`, from standard normal points in any dimension.

    The points keep their values, but get the derivative that keeps each on its side of every kink
    as that moves. The weights get the Jacobian of this motion.
    """
    z, weights = list(points), jnp.full(points.shape[1], 1 / points.shape[1])

    def move(z: Array, cuts: Array) -> tuple[Array, Array]:
        fixed = jax.lax.stop_gradient(cuts)
        shifts = jnp.where(abs(fixed) < _MOVING_WITHIN, cuts - fixed, 0)
        return jax.jvp(lambda z: z + jnp.interp(z, fixed, shifts), (z,), (jnp.ones(()),))

    for j, entry_kinks in enumerate(kinks):
        if callable(entry_kinks) or len(entry_kinks):
            new, stretch = jax.vmap(move, -1)(z[j], _cuts(F, entry_kinks, z[:j], len(weights)))
            z[j], weights = new, weights * stretch * jnp.exp((z[j] ** 2 - new**2) / 2)
    return jnp.stack(z), weights


@functools.lru_cache(16)
def sobol(dimensions: int, points: int, seed: int = 0) -> Float[np.ndarray, "dimensions points"]:
    """Scrambled points within the unit cube. Their number is rounded down to a power of two."""
    from scipy.stats import qmc

    cube = qmc.Sobol(dimensions, seed=seed).random_base2(points.bit_length() - 1)  # pyright: ignore[reportCallIssue]
    return cube.T + 0.5 / _CELLS  # in the middle of their cells, so that none is 0


def scrambled_copies(dimensions: int, points: int, copies: int) -> list[Float[Array, "copies _"]]:
    """Each coordinate of as many sets of Sobol's points, whose errors are independent.

    A set has some fixed bits of all its points flipped, which keeps them evenly spread.
    """
    cells = (sobol(dimensions, points) * _CELLS).astype(np.int32)
    flips = np.random.default_rng(points).integers(
        _CELLS, size=(dimensions, copies, 1), dtype=np.int32
    )
    return [
        (jnp.bitwise_xor(*pair).astype(float) + 0.5) / _CELLS
        for pair in zip(cells, flips, strict=True)
    ]
