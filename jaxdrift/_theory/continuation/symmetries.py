"""Renumberings of the coordinates that commute with the flow, and the subspaces that they fix.

A branch keeps the renumberings that fix any one of its points. Within the subspace that those fix,
a crossing that would break the symmetry is no obstacle to Newton's method. New branches leave such
a crossing along the lines that a smaller set of renumberings fixes (the equivariant branching
lemma; Golubitsky, Stewart and Schaeffer, 1988).
"""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

# A renumbering fixes a vector of unit size if it changes no entry by more than this. Solved points
# have more digits, and a branch's first node is much further from its more symmetric parent.
FIXED = 1e-7
_DIGITS = 5  # to which two subspaces must agree to count as one


class Symmetries:
    """The group that some renumberings generate. Renumbering `g` takes z to z[g]."""

    def __init__(self, renumberings: np.ndarray) -> None:
        self.renumberings = renumberings  # of shape (count, len(z))

    def fixing(self, vector: np.ndarray) -> "Symmetries":
        """The subgroup of the renumberings that fix a vector, which is given in natural units."""
        changes = abs(vector[self.renumberings] - vector).max(axis=1, initial=0)
        return Symmetries(self.renumberings[changes <= FIXED])

    @functools.cached_property
    def basis(self) -> np.ndarray:
        """Orthonormal columns that span the fixed subspace. The last one is the direction of p."""
        members = self._orbits[:, None] == np.arange(self._orbits.max() + 1)
        return members / np.sqrt(members.sum(axis=0))

    def symmetrise(self, z: np.ndarray) -> np.ndarray:
        """The nearest vector of the fixed subspace."""
        return _average_within(self._orbits, z)

    def symmetrise_matrix(self, J: np.ndarray) -> np.ndarray:
        """The nearest matrix that commutes with the group, for a Jacobian of shape (n, n + 1).

        The eigenvalues that the symmetry makes equal are then equal even by a quadrature.
        """
        return _average_within(self._pair_orbits[: J.size], J.ravel()).reshape(J.shape)

    def signature(self, z: np.ndarray) -> np.ndarray:
        """A vector that is the same for all renumberings of z: its entries, sorted in orbits."""
        return z[np.lexsort((z, self._orbits))]

    def fixed_lines(self, space: np.ndarray) -> Iterator[np.ndarray]:
        """One of each kind of line that is all that some renumberings fix of `space`.

        The orthonormal columns of `space` span a subspace that the group maps to itself.
        """
        seen, waiting = set(), [space]
        while waiting:
            space = waiting.pop()
            if space.shape[1] == 1:
                yield space[:, 0]
                continue
            for renumbering in self.renumberings:
                change = space[renumbering] - space
                squares, directions = np.linalg.eigh(change.T @ change)
                smaller = space @ directions[:, squares < FIXED]
                is_new = 0 < smaller.shape[1] < space.shape[1]
                if is_new and (kind := self._kind_of(smaller)) not in seen:
                    seen.add(kind)
                    waiting.append(smaller)

    def _kind_of(self, space: np.ndarray) -> bytes:
        """A key that is the same for all renumberings of a subspace."""
        projector = np.rint((space @ space.T).ravel() * 10**_DIGITS).astype(int)
        return projector[np.lexsort((projector, self._pair_orbits))].tobytes()

    @functools.cached_property
    def _orbits(self) -> np.ndarray:
        return _find_orbits(self.renumberings)

    @functools.cached_property
    def _pair_orbits(self) -> np.ndarray:
        """The orbit of each entry of a flattened square matrix."""
        count, n = self.renumberings.shape
        pairs = self.renumberings[:, :, None] * n + self.renumberings[:, None]
        return _find_orbits(pairs.reshape(count, n * n))


def _find_orbits(renumberings: np.ndarray) -> np.ndarray:
    """A label for each place, which it shares with all places that it can be moved to."""
    n = renumberings.shape[1]
    which, places = np.nonzero(renumberings != np.arange(n))
    moves = np.ones(len(places)), (places, renumberings[which, places])
    return connected_components(scipy.sparse.csr_array(moves, shape=(n, n)), directed=False)[1]


def _average_within(orbits: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (np.bincount(orbits, values) / np.bincount(orbits))[orbits]
