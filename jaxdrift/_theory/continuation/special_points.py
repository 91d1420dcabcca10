"""Finds what happens on the arc between two nodes: bifurcations, and the edge of realisable states.

Where two branches cross, Newton's method is singular and gets only half the digits. So no special
point is solved for itself. Two *flanks* are, a little before and after it. The short arc between
those is exact to rounding, and the point is the root of a test function on that arc. If the flow
does not vanish there, the two nodes lie on different branches that only come near each other.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize

from .nodes import Arc, Node, Subspace
from .symmetries import FIXED

# The distances of the flanks that are tried in turn. The error of the arc goes as the fourth power.
FLANKS = 1e-3, 1e-4, 1e-5
# The precision of a root, as a share of the arc. The first search only has to place the flanks.
_ROUGHLY, _EXACTLY = 1e-7, 1e-11
OUTSIDE = -1e-9  # a state with less room is not realisable. Equal students have none at all.
# A number vanishes at a special point if it is below this share of its size at a flank.
_VANISHES = 1e-4
_NULL = 1e-10  # share of the largest singular value, up to which one is a rounding error
_LEVEL = 1e-9  # a smaller change of p along a branch has no sign
# A second derivative is a difference over this distance. A quadratic term in the equation of the
# crossing modes counts if it is above this share of that derivative.
_DIFFERENCE, _QUADRATIC = 1e-4, 1e-5
_OPPOSITE = -0.95  # a cosine below which a vector may have passed through zero


class LostBranch(Exception):
    """The arc does not follow one branch closely enough. A shorter step may."""


class Special(NamedTuple):
    """A point on a branch at which something happens."""

    node: Node
    # A kind of bifurcation, or "edge", or "join" where the branch meets a more symmetric one.
    kind: str
    multiplicity: int = 0
    # Orthonormal columns, in natural units, that span the ways in which other branches can leave.
    exits: np.ndarray | None = None


class _Located(NamedTuple):
    node: Node
    flanks: Arc


type _Test = Callable[[Arc, float], float]


def find_special_points(space: Subspace, arc: Arc) -> list[Special]:
    """The special points of the arc, in their order along it."""
    if join := _find_join(space, arc):
        # Eigenvalues pass zero there too, and might hide those of another point on a long arc.
        if arc.length > FLANKS[0]:
            raise LostBranch
        return [join]
    found = _find_crossings(space, arc)
    slopes = arc.first.heading[-1], arc.last.heading[-1]
    turns = np.prod(slopes) < 0 and min(map(abs, slopes)) > _LEVEL
    if turns and all(special.kind != "fold" for special in found):
        # At the tip of a pitchfork p turns, while the eigenvalue only touches zero.
        tip = _locate(space, arc, lambda arc, u: arc.slope(u)[-1])
        found.append(_classify(space, tip, multiplicity=1))
    if arc.last.room < OUTSIDE:
        # The edge is invariant, so a branch usually crosses it where it meets one that lies in it.
        at_edge = [special.node for special in found if abs(special.node.room) < FIXED]
        edge = at_edge[0] if at_edge else _locate(space, arc, _room_test(space)).node
        found.append(Special(edge, "edge"))
    return sorted(found, key=lambda special: arc.first.distance(special.node.z))


def signed_rates(eigenvalues: np.ndarray, zeros: int) -> np.ndarray:
    """The eigenvalues in their order, without the `zeros` that lie nearest to zero."""
    return np.delete(eigenvalues, np.argsort(abs(eigenvalues))[:zeros]) if zeros else eigenvalues


def _find_crossings(space: Subspace, arc: Arc) -> list[Special]:
    """The points at which eigenvalues cross the imaginary axis. Those that stay zero do not."""
    zeros = min(arc.first.zeros, arc.last.zeros)
    ends = arc.first, arc.last
    before, after = (signed_rates(node.eigenvalues, zeros).real for node in ends)
    have_signs = (abs(before) > arc.first.zero) & (abs(after) > arc.last.zero)
    places, found = np.flatnonzero(have_signs & (before * after < 0)), []
    while len(places):
        place = int(places[0])
        located = _locate(space, arc, _rate_test(space, zeros, place))
        here = signed_rates(located.node.eigenvalues, zeros)
        at_flank = abs(signed_rates(located.flanks.first.eigenvalues, zeros)[place].real)
        cross_too = (abs(here[places].real) <= _VANISHES * at_flank) | (places == place)
        if abs(here[place].imag) > at_flank:
            found.append(Special(located.node, "hopf", int(cross_too.sum()) // 2))
        else:
            found.append(_classify(space, located, int(cross_too.sum())))
        places = places[~cross_too]
    return found


def _find_join(space: Subspace, arc: Arc) -> Special | None:
    """The point at which the arc passes through a subspace of more symmetry, if it does."""
    renumberings, scale = space.system.symmetries.renumberings, arc.first.scale
    before, after = ((node.z[renumberings] - node.z) / scale for node in (arc.first, arc.last))
    sizes = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
    reverses = (np.sum(before * after, axis=1) < _OPPOSITE * sizes) & (sizes > FIXED**2)
    for renumbering, change in zip(renumberings[reverses], before[reverses], strict=True):
        node = _locate(space, arc, _asymmetry_test(renumbering, change / scale)).node
        if np.max(abs(node.z[renumbering] - node.z) / scale) <= FIXED:
            return Special(node, "join")
    return None


def _asymmetry_test(renumbering: np.ndarray, direction: np.ndarray) -> _Test:
    return lambda arc, u: (arc.point(u)[renumbering] - arc.point(u)) @ direction


def _rate_test(space: Subspace, zeros: int, place: int) -> _Test:
    def rate(arc: Arc, u: float) -> float:
        eigenvalues = space.eigenvalues(space.system.linearise(arc.point(u)))
        return signed_rates(eigenvalues, zeros)[place].real

    return rate


def _room_test(space: Subspace) -> _Test:
    return lambda arc, u: space.system.linearise(arc.point(u)).room - OUTSIDE / 2


def _locate(space: Subspace, arc: Arc, test: _Test) -> _Located:
    """The point of the branch at which the test changes its sign."""
    if (u := _find_root(arc, test, _ROUGHLY)) is None:
        raise LostBranch
    near, scale = arc.point(u), arc.first.scale
    heading = arc.slope(u) / scale
    heading /= np.linalg.norm(heading)
    for width in FLANKS:
        guesses = near - width * scale * heading, near + width * scale * heading
        first, last = (space.solve(guess, heading, scale, width / 2) for guess in guesses)
        if first is None or last is None:
            continue
        flanks = Arc(first, last)
        if (u := _find_root(flanks, test, _EXACTLY)) is None:
            continue
        at = space.system.linearise(flanks.point(u))
        if space.rests(at):
            return _Located(space.make_node(flanks.point(u), flanks.slope(u), at), flanks)
    raise LostBranch


def _find_root(arc: Arc, test: _Test, precision: float) -> float | None:
    try:
        return float(scipy.optimize.brentq(lambda u: test(arc, u), 0, 1, xtol=precision))  # pyright: ignore[reportArgumentType]
    except (ValueError, RuntimeError):  # it has no change of sign, or is NaN somewhere
        return None


def _classify(space: Subspace, located: _Located, multiplicity: int) -> Special:
    """The kind of a point at which real eigenvalues vanish.

    At a fold the Jacobian in x and p keeps its rank, and where branches cross it loses some.
    """
    node, linearise = located.node, space.system.linearise
    terms = linearise(node.z).terms[:, None]
    here, at_flank = (
        space.jacobian(linearise(z)) * node.scale / terms for z in (node.z, located.flanks.first.z)
    )
    (_, values, right), (_, flank_values, flank_right) = map(np.linalg.svd, (here, at_flank))
    rank = int(np.sum(flank_values > _NULL * flank_values[0]))
    lost = int(np.sum(values[:rank] < _VANISHES * flank_values[:rank]))
    if not lost:
        return Special(node, "fold", multiplicity)
    # The new null vectors are those at right angles to the branch, and to any continuum along it.
    null, lasting = right[rank - lost :].T, flank_right[rank:].T
    exits = null @ np.linalg.svd(lasting.T @ null)[2][-lost:].T
    is_quadratic = _has_quadratic_term(space, node, here[:, :-1], terms, len(here) - rank + lost)
    return Special(node, "transcritical" if is_quadratic else "pitchfork", multiplicity, exits)


def _has_quadratic_term(
    space: Subspace, node: Node, J: np.ndarray, terms: np.ndarray, nullity: int
) -> bool:
    """Whether the flow of the crossing modes has a term of second order in them."""
    left, _, right = np.linalg.svd(J)
    mode = np.append(np.sin(np.arange(1, nullity + 1) ** 2) @ right[-nullity:], 0)  # a generic one
    mode *= node.scale / np.linalg.norm(mode)
    ahead, behind = (space.system.linearise(node.z + h * mode) for h in (_DIFFERENCE, -_DIFFERENCE))
    second = (ahead.jacobian - behind.jacobian) / terms @ mode
    least = (_QUADRATIC + space.system.asymmetry) * np.linalg.norm(second)
    return bool(np.linalg.norm(second @ left[:, -nullity:]) > least + _NULL * _DIFFERENCE)
