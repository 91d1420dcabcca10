"""The modes of the flow's Jacobian. Its eigenvalues have first and second derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Complex, Float

from .._core.bands import Layout, Tracked
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.tracking import public_state
from .._core.world import World
from .._jax.derivatives import without_derivative
from .._results.fixed_point import Modes
from .chart import Chart, Point

# Below this share, a coupling of modes or a difference among overlaps counts as none. A fixed point
# has more digits than that, and a real difference is far larger.
_NEGLIGIBLE = 1e-6
_COINCIDE = 1e-9  # share of the largest eigenvalue, within which two differ only by rounding


def modes(
    model: AbstractModel, chart: Chart, state: Tracked, J: Float[Array, "n n"]
) -> tuple[Complex[Array, " n"], Modes, Float[Array, ""]]:
    """All eigenvalues by falling real part, their eigenvectors, and the escape rate.

    J is the flow's Jacobian in the full `chart`, not the unspecialised one.
    """
    keeps_lengths = optimizer_of(model).keeps_lengths
    J = at_fixed_lengths(chart, J) if keeps_lengths else J
    values, vectors = eigenvalues(J), _decompose(jax.lax.stop_gradient(J))[1]
    vectors = _keeping_lengths(chart)[1] @ vectors if keeps_lengths else vectors
    # Where eigenvalues coincide, as symmetry makes them, an eigenvector has no derivative.
    changes = _as_changes(jax.lax.stop_gradient(model), chart, vectors)
    changes = jax.tree.map(lambda x: x + without_derivative(True, jnp.sum(J)), changes)
    return values, changes, _escape_rate(state, chart.layout, J, values)


def at_fixed_lengths[Matrix: (Array, np.ndarray)](chart: Chart, J: Matrix) -> Matrix:
    """J among the changes that keep each student's length. The others have no eigenvalues."""
    kept, tangents = _keeping_lengths(chart)
    return J[kept] @ tangents  # pyright: ignore[reportReturnType]


def _keeping_lengths(chart: Chart) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates that remain free at fixed total lengths, and the change of all with each.

    Each student's length in the last band follows from those in the others.
    """
    lengths = np.flatnonzero(chart.is_length).reshape(chart.layout.K, -1)
    tangents = np.eye(chart.dimension)
    tangents[lengths[:, -1:], lengths] = -1
    kept = np.delete(np.arange(chart.dimension), lengths[:, -1])
    return kept, tangents[:, kept]


def _as_changes(model: AbstractModel, chart: Chart, vectors: Complex[Array, "n modes"]) -> Modes:
    """Converts eigenvectors to changes of a user's state. The largest entry of each becomes 1."""
    world = World.of(model)

    def one(change: Point) -> Modes:
        state = public_state(world, chart.state(change))
        return Modes(state.R, state.Q, state.extras)

    largest = vectors[jnp.argmax(abs(vectors), axis=0), np.arange(vectors.shape[1])]
    rows = (vectors / largest).T
    parts = jax.vmap(jax.vmap(one))(jnp.stack([rows.real, rows.imag]))
    return jax.tree.map(lambda x: jax.lax.complex(x[0], x[1]), parts)


def _escape_rate(state: Tracked, layout: Layout, J: Array, values: Array) -> Float[Array, ""]:
    M, bands = layout.M, layout.band_count
    R = state.R.reshape(-1, M)  # a row for each student, block of the frame and task
    if M == 1:
        return values[0].real
    # Specialising modes change the differences within the rows of R. Where the flow cannot tell
    # the teachers apart, those modes are coupled to no others.
    apart = np.kron(np.kron(np.eye(len(R)), scipy.linalg.helmert(M).T), np.eye(bands))
    apart = np.pad(apart, ((0, len(J) - len(apart)), (0, 0)))
    block = apart.T @ J @ apart
    uncoupled = jnp.max(abs(J @ apart - apart @ block)) <= _NEGLIGIBLE * jnp.max(abs(J))
    unspecialised = jnp.max(jnp.ptp(R, axis=1)) <= _NEGLIGIBLE * jnp.max(abs(R))
    return jnp.where(uncoupled & unspecialised, eigenvalues(block)[0], values[0]).real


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
