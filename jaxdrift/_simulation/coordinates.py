"""A spectrum's bands at finite N: their sizes, and how a start's vectors lie in them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._averages.guards import root
from .._base.checks import array_module
from .._core.bands import Shares, Tracked, outside
from .._core.model import AbstractModel
from .._core.moves import apply_coefficients
from .._jax.products import gram, inner, overlaps, transpose
from .small_matrices import cholesky, eigenfactor, whiten
from .vectors import Rows

_TIE = 6  # decimals, to which two remainders count as equal
_ROUNDED = 1e-6  # of a Gram matrix's trace: what float32 leaves of an eigenvalue that is zero


class Division(NamedTuple):
    """The division of the N coordinates into bands."""

    sizes: Int[Array, " bands"]
    # In each band, the standard deviation of the Gaussian vectors that the frame is made from.
    frame_scales: Float[Array, " bands"]

    @classmethod
    def of(cls, model: AbstractModel, N: int) -> "Division":
        """The sizes are rounded by largest remainders, of which the first wins a tie."""
        spectrum = model.spectrum
        shares = (
            spectrum.fractions,
            spectrum.fractions if spectrum.teacher is None else spectrum.teacher,
        )
        xp = array_module(shares)
        fractions, teacher = (x / x.sum() for x in map(xp.asarray, shares))
        exact = fractions * N
        sizes = xp.floor(exact).astype(int)
        rank = xp.argsort(xp.argsort(xp.round(sizes - exact, _TIE), stable=True))
        return cls(sizes + (rank < N - sizes.sum()), xp.sqrt(teacher / fractions))


class Placement(NamedTuple):
    """What an engine needs to lay a start's vectors into the bands."""

    # The learner's rows in a basis of the frame and one further direction for each row.
    coordinates: Float[Array, "rows n"]
    # For each band: a factor of the Gram matrix of the frame and of the rows' parts outside it, and
    # whether the band has room for such vectors. Both are None for a random orientation.
    roots: Float[Array, "n n bands"] | None = None
    fits: Bool[Array, " bands"] | None = None

    @classmethod
    def of(cls, state: Tracked, shares: Shares, sizes: Array) -> "Placement":
        coordinates = jnp.hstack([state.R, cholesky(state.Q - gram(state.R))])
        if state.bands.R.shape[-1] == 1:  # a single band leaves the orientation random
            return cls(coordinates)
        whole = jnp.roll(outside(state.bands, shares).whole(shares), state.R.shape[1], (0, 1))
        each = jnp.moveaxis(whole, -1, 0)
        values, axes = (x[..., ::-1] for x in jnp.linalg.eigh(jax.lax.stop_gradient(each)))
        beyond = jnp.sum(values * (np.arange(len(whole)) >= sizes[:, None]), axis=1)
        roots = jax.vmap(eigenfactor, out_axes=-1)(each, axes, root(values))
        return cls(coordinates, roots, beyond <= _ROUNDED * jnp.sum(values, axis=1))

    def vectors(
        self, Y: Rows, band: Int[Array, " length"], division: Division
    ) -> tuple[Rows, Rows]:
        """The learner's rows and the frame, from standard normal Y. `band` is each column's band.

        A band that is too small for its Gram matrix gets Gaussian vectors with that mean.
        """
        (sizes, scales), frame = division, len(Y) - len(self.coordinates)
        if self.roots is None or self.fits is None:
            Z = jnp.concatenate([Y[:frame] * scales[band], Y[frame:]])
        else:
            identity = jnp.ones(len(sizes)) * np.eye(len(Y))[..., None]
            exact = whiten(identity, grams(Y, band, len(sizes)))
            exact = jnp.where(np.arange(len(Y))[:, None, None] < sizes, exact, 0)
            mixing = jnp.where(self.fits, exact, identity / jnp.sqrt(sizes))
            Z = jnp.sum(inner(self.roots, transpose(mixing))[..., band] * Y, axis=1)
        for _ in range(2):  # the second pass mends the rounding errors of the first
            Z = whiten(Z, overlaps(Z, Z))
        return apply_coefficients(self.coordinates, Z), Z[:frame]


def grams(V: Rows, band: Int[Array, " length"], bands: int) -> Float[Array, "n n bands"]:
    """The Gram matrix of the vectors' parts in each band."""
    return jnp.moveaxis(jax.ops.segment_sum(V.T[:, :, None] * V.T[:, None], band, bands), 0, -1)
