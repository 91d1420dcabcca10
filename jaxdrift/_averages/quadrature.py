"""Gaussian averages by nodes that move with the kinks, so that their derivatives are right too."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, ArrayLike, Float

from .guards import at_least
from .normal import density

_REACH = 9.0  # standard deviations, beyond which a kink does not matter
# The share by which nodes that crowd at a cut lie closer there. It was measured on ReLU machines.
# A larger one resolves sharper kinks, but leaves too few nodes for the tails.
_CROWDING = 0.3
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


def split(cuts: Array, order: int, axis: int = -1, crowds: bool = False) -> tuple[Array, Array]:
    """Nodes and weights for a standard normal, `order` of them between any two sorted cuts.

    The nodes are Gauss–Legendre's in t, where z = scale · atanh t. They replace the cuts along
    `axis`, and any other axes make a batch. With `crowds` they shift towards the outermost cuts.
    """
    # A low order would waste its few nodes on tails that are far below its error. These choices
    # were the most accurate for ReLU machines.
    reach = min(4.5 + order / 6, _REACH)
    scale = 1.75 + reach / 4
    axis %= cuts.ndim
    before, after = cuts.shape[:axis], cuts.shape[axis + 1 :]
    edge = jnp.full((*before, 1, *after), reach)
    t = jnp.tanh(jnp.concatenate([-edge, jnp.clip(cuts, -reach, reach), edge], axis) / scale)
    t = jnp.expand_dims(t, axis + 1)
    u, w = legendre(order)
    bends = np.zeros((cuts.shape[axis] + 1, 1))  # of u, in each interval
    if crowds and len(bends) > 1:
        bends[0], bends[-1] = -_CROWDING, _CROWDING
    u, w = u + bends * u * (u - 1), w * (1 + bends * (2 * u - 1))
    u, w = (x.reshape(*x.shape, *[1] * len(after)) for x in (u, w))
    width = jnp.diff(t, axis=axis)
    t = jax.lax.slice_in_dim(t, 0, -1, axis=axis) + width * u
    z = scale / 2 * jnp.log((1 + t) / (1 - t))
    weights = width * w * scale / (1 - t**2) * density(z)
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


def _cuts(kinks: Kinks, x: Float[Array, "entries nodes"], j: int, deviation: Array) -> Array:
    """The z_j at which entry j of F z meets each of its kinks, as (kinks, nodes).

    `x` is F z without z_j and the later ones. The kinks may be a function of its earlier entries.
    """
    kinks = jax.vmap(kinks, -1, -1)(x[:j]) if callable(kinks) else kinks[:, None]
    return (kinks - x[j]) / deviation


def places(
    border: ArrayLike | Sequence[ArrayLike] | Callable[..., object], earlier: Array | None = None
) -> Array:
    """A border as sorted values. It may be a number, a list, or a function of earlier fields."""
    return jnp.sort(jnp.asarray(border(earlier) if callable(border) else border, float).ravel())


def nested_nodes(
    F: Array, kinks: Mapping[int, Kinks], order: int, piece: Array | int | None = None
) -> tuple[Float[Array, "entries nodes"], Float[Array, " nodes"]]:
    """The nodes F z and their weights for a standard normal z, split wherever an entry has a kink.

    `kinks` has them for the entries that are integrated over, in the sequence of F's columns. Those
    rows of F make a lower triangle. With a `piece` below `order`, the first of them has only that
    node between any two of its kinks.
    """
    x, weights = jnp.zeros((len(F), 1)), jnp.ones(1)
    for j, (entry, entry_kinks) in enumerate(kinks.items()):
        # A later entry that closely follows this one has an almost sharp kink near this one's.
        crowds = j < len(kinks) - 1
        z, w = split(_cuts(entry_kinks, x, entry, F[entry, j]), order, axis=0, crowds=crowds)
        if piece is not None and j == 0:
            z, w = (y.reshape(-1, order, 1)[:, piece] for y in (z, w))
        # Stored before they are flattened, or XLA would compute each entry's index by a division.
        x = x[:, None] + F[:, j, None, None] * jax.lax.optimization_barrier(z)
        x, weights = jax.lax.optimization_barrier((x, w * weights))
        x, weights = x.reshape(len(F), -1), weights.ravel()
    return x, weights


def scattered_nodes(
    F: Array, kinks: Sequence[Kinks], points: Float[Array, "n nodes"]
) -> tuple[Array, Array]:
    """Nodes and weights like those of `nested_nodes`, from standard normal points in any dimension.

    The points keep their values, but get the derivative that keeps each on its side of every kink
    as that moves. The weights get the Jacobian of this motion.
    """
    x, weights = jnp.zeros(points.shape), jnp.full(points.shape[1], 1 / points.shape[1])

    def move(z: Array, cuts: Array) -> tuple[Array, Array]:
        fixed = jax.lax.stop_gradient(cuts)
        shifts = jnp.where(abs(fixed) < _MOVING_WITHIN, cuts - fixed, 0)
        return jax.jvp(lambda z: z + jnp.interp(z, fixed, shifts), (z,), (jnp.ones(()),))

    for j, (z, entry_kinks) in enumerate(zip(points, kinks, strict=True)):
        if callable(entry_kinks) or len(entry_kinks):
            moved, stretch = jax.vmap(move, -1)(z, _cuts(entry_kinks, x, j, F[j, j]))
            z, weights = moved, weights * stretch * jnp.exp((z**2 - moved**2) / 2)
        x += F[:, j, None] * z
    return x, weights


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
