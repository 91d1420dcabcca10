"""The solved points of a branch, and the arcs between them.

Lengths and directions are measured in the natural units of the coordinates, which a node holds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..polish import SINGULAR
from .symmetries import Symmetries

# Newton's method has converged once its step is this short, since the next would be rounding.
_CONVERGED = 1e-9
_CONTRACTION = 0.4  # each of its steps is at most this share of the last, or it has gone astray
_AT_REST = 1e3  # times its rounding errors, below which the flow has vanished
_ZERO_EIGENVALUE = 1e-10  # share of the largest, up to which an eigenvalue is a rounding error
# The unit of p is this share of its range. If all of that is positive, it is at most this many
# times p itself, so that a range of several decades is resolved at its lower end too.
_SHARE_OF_RANGE, _TIMES_VALUE = 1 / 3, 2


class Linearised(NamedTuple):
    """The flow at one z, with what is needed to judge it."""

    flow: np.ndarray
    jacobian: np.ndarray  # in x and p, of shape (n, n + 1)
    scale: np.ndarray  # the natural unit of each coordinate
    terms: np.ndarray  # the natural unit of each rate
    noise: np.ndarray  # a bound on each rate's rounding errors
    room: float  # the distance to the edge of the realisable states, which is negative beyond it
    extent: float  # the size of the state, which shows whether it runs away
    error: float  # a number that is the same at all points of a continuum


@dataclass(frozen=True)
class System:
    """A flow, and the range of its parameter p."""

    linearise: Callable[[np.ndarray], Linearised]
    low: float
    high: float
    symmetries: Symmetries
    runaway: float = math.inf  # the extent at which a branch has diverged
    eigenvalues: Callable[[np.ndarray], np.ndarray] = np.linalg.eigvals  # of a Jacobian in x
    # The share of its terms by which the computed flow may miss its symmetries.
    asymmetry: float = 0

    def scale(self, z: np.ndarray, at: Linearised) -> np.ndarray:
        unit = _SHARE_OF_RANGE * (self.high - self.low)
        if self.low > 0:
            unit = min(unit, _TIMES_VALUE * max(z[-1], self.low))
        return np.append(at.scale, unit)


class Node(NamedTuple):
    z: np.ndarray
    scale: np.ndarray
    tangent: np.ndarray  # dz/ds, where s is the length along the branch
    eigenvalues: np.ndarray  # by falling real part
    room: float
    extent: float
    error: float

    @property
    def value(self) -> float:
        return self.z[-1]

    @property
    def heading(self) -> np.ndarray:
        """The tangent in natural units, in which its length is 1."""
        return self.tangent / self.scale

    @property
    def zero(self) -> float:
        """The size below which an eigenvalue has no sign."""
        return _ZERO_EIGENVALUE * abs(self.eigenvalues).max()

    @property
    def zeros(self) -> int:
        return int(np.sum(abs(self.eigenvalues) <= self.zero))

    @property
    def is_stable(self) -> bool:
        return bool(self.eigenvalues[0].real <= self.zero)

    def turn_round(self) -> "Node":
        return self._replace(tangent=-self.tangent)

    def distance(self, z: np.ndarray) -> float:
        return float(np.linalg.norm((z - self.z) / self.scale))


class Arc:
    """The cubic through two nodes that has their tangents. `u` runs from 0 to 1 between them."""

    def __init__(self, first: Node, last: Node) -> None:
        self.first, self.last, chord = first, last, last.z - first.z
        self.length = first.distance(last.z)
        begin, end = self.length * first.tangent, last.distance(first.z) * last.tangent
        powers = first.z, begin, 3 * chord - 2 * begin - end, begin + end - 2 * chord
        self._powers = np.stack(powers)

    def point(self, u: float) -> np.ndarray:
        return np.array([1, u, u**2, u**3]) @ self._powers

    def slope(self, u: float) -> np.ndarray:
        return np.array([0, 1, 2 * u, 3 * u**2]) @ self._powers


class Subspace:
    """A system, held to the subspace that some of its symmetries fix."""

    def __init__(self, system: System, symmetries: Symmetries) -> None:
        self.system, self.symmetries = system, symmetries
        self._basis = symmetries.basis
        self._rows = self._basis[:-1, :-1].T

    def solve(
        self, guess: np.ndarray, normal: np.ndarray, scale: np.ndarray, reach: float
    ) -> Node | None:
        """The root in the plane through `guess` that has this `normal`, by Newton's method.

        It is None unless the first step is within `reach`, and each further one much shorter. On a
        continuum of roots the steps are the shortest that will do. The node's tangent points to the
        side of the normal.
        """
        z, longest = self.symmetries.symmetrise(guess), reach
        sides = np.zeros((self._basis.shape[1], 2))  # for Newton's step, and for the tangent
        sides[-1, 1] = 1
        while True:
            at = self.system.linearise(z)
            J = at.jacobian * scale / at.terms[:, None]
            bordered = np.vstack([self._rows @ J, normal]) @ self._basis
            sides[:-1, 0] = -self._rows @ (at.flow / at.terms)
            if not np.isfinite(bordered.sum() + sides.sum()):
                return None
            step, tangent = (self._basis @ np.linalg.lstsq(bordered, sides, SINGULAR)[0]).T
            if normal[-1] ** 2 == 1:  # p is to stay as it is, to the last digit
                step[-1] = 0
            length = float(np.linalg.norm(step))
            if length <= _CONVERGED or (length > longest and self.rests(at, slack=1)):
                change = scale * step * (length <= _CONVERGED)
                if not self.rests(at._replace(flow=at.flow + at.jacobian @ change)):
                    return None
                return self.make_node(z + change, scale * tangent, at)
            if length > longest:
                return None
            z, longest = z + scale * step, _CONTRACTION * length

    def null_vector(self, node: Node) -> np.ndarray:
        """The direction in x and p, in natural units, along which the flow changes least."""
        at = self.system.linearise(node.z)
        J = self._rows @ (at.jacobian * node.scale / at.terms[:, None]) @ self._basis
        return self._basis @ np.linalg.svd(J)[2][-1]

    def rests(self, at: Linearised, slack: float = _AT_REST) -> bool:
        """Whether the flow within the subspace has vanished."""
        return bool(np.all(abs(self._rows @ at.flow) <= slack * (self._rows @ at.noise)))

    def jacobian(self, at: Linearised) -> np.ndarray:
        return self.symmetries.symmetrise_matrix(at.jacobian)

    def eigenvalues(self, at: Linearised) -> np.ndarray:
        """All eigenvalues by falling real part, also those of modes that leave the subspace."""
        values = self.system.eigenvalues(self.jacobian(at)[:, :-1]).astype(complex)
        return values[np.argsort(-values.real, kind="stable")]

    def make_node(self, z: np.ndarray, direction: np.ndarray, at: Linearised) -> Node:
        scale = self.system.scale(z, at)
        tangent = direction / np.linalg.norm(direction / scale)
        return Node(z, scale, tangent, self.eigenvalues(at), at.room, at.extent, at.error)

    def solve_at_value(self, guess: np.ndarray, reach: float, side: float = 1) -> Node | None:
        """The root at the guess's own p. Along its tangent p rises, or falls if `side` is −1."""
        scale = self.system.scale(guess, self.system.linearise(guess))
        return self.solve(guess, side * np.eye(len(guess))[-1], scale, reach)
