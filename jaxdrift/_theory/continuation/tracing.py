"""Follows one branch by its arclength, so that a fold is no obstacle.

A step goes along the tangent, and Newton's method brings it back to the branch within the plane at
right angles to that (Keller, 1977). It is kept short enough that the branch turns little, and that
no eigenvalue can cross zero and come back unseen.
"""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize

from .nodes import Arc, Node, Subspace, System
from .special_points import (
    FLANKS,
    OUTSIDE,
    LostBranch,
    Special,
    find_special_points,
    signed_rates,
)

FIRST_STEP, _LONGEST_STEP = 1e-3, 0.1
_SHORTEST_STEP = 1e-9  # a branch that needs less has a corner, or its flow is not finite
_GROWTH = 3  # the largest ratio of a step to the last
# The angle in radians by which a step should turn the tangent, and by which it may.
_TURN, _MOST_TURN = 0.1, 0.2
_REACH = 0.2  # the share of a step's length by which Newton's method may correct it
# A step goes this many times as far as the next eigenvalue seems to be from zero. Two that cross
# in opposite directions would cancel, so it stops short while they are within this ratio.
_PAST, _SHORT, _TOGETHER = 1.5, 0.5, 3
SAME = 1e-5  # two points are the same if they lie this close
_NEAR_AN_ARC = 3e-3  # a branch is never further from its arcs, and rarely a tenth as far
# Over this length p must move by more than this, or else the branch has ceased to depend on it.
_UPRIGHT_LENGTH, _UPRIGHT_CHANGE = 0.3, 1e-7
_GROWN = 1.1  # the ratio of extents over that length at which such a branch counts as diverging
_NEARLY = 1e-5  # a branch that stalls this near to an end of the range or the edge has reached it
_MOST_NODES = 20_000
# A branch that needs this many nodes for this length has eigenvalues that are mere noise.
_CRAWL_NODES, _CRAWL_LENGTH = 300, 0.01


class End(enum.StrEnum):
    """Why a branch goes no further."""

    range = "range"  # it has reached an end of the field's range
    edge = "edge"  # beyond it, no vectors have the overlaps
    diverged = "diverged"
    joins = "joins"  # it ends in a bifurcation of another branch
    loop = "loop"  # it has closed
    continuum = "continuum"  # it goes on at one value of the field
    stalled = "stalled"  # the flow is not smooth there, or not finite


class Trace(NamedTuple):
    """A branch from its first node on, in one direction."""

    nodes: list[Node]
    special: list[Special]
    end: End


def trace(space: Subspace, nodes: list[Node], tick: Callable[[], None]) -> Trace:
    """Goes on from the last of the nodes, along its tangent."""
    system, nodes, special = space.system, list(nodes), []
    step, last_arc = FIRST_STEP, None
    while (end := _reason_to_end(system, nodes)) is None:
        try:
            arc = _take_step(space, nodes[-1], last_arc, step)
            found = find_special_points(space, arc)
            if not all(system.low <= x.node.value <= system.high for x in found):
                raise LostBranch
        except LostBranch:
            step /= 2
            if step < _SHORTEST_STEP:
                return Trace(nodes, special, _reason_for_stall(system, nodes[-1]))
            continue
        closing = _closing_node(space, arc, nodes[0]) if len(nodes) > 2 else None
        for point in found:
            if closing and arc.first.distance(point.node.z) > arc.first.distance(closing.z) + SAME:
                break
            if point.node is not nodes[-1]:
                nodes.append(point.node)
            if point.kind == "edge":
                return Trace(nodes, special, End.edge)
            special.append(point)
            # Beyond the tip of a pitchfork the branch would only repeat itself, renumbered.
            if point.kind == "join" and arc.first.tangent[-1] * arc.last.tangent[-1] < 0:
                return Trace(nodes, special, End.joins)
        if closing:
            is_there = nodes[-1].distance(closing.z) < SAME
            return Trace(nodes if is_there else [*nodes, closing], special, End.loop)
        nodes.append(arc.last)
        step, last_arc = _next_step(arc, passed_special_point=bool(found)), arc
        tick()
    return Trace(nodes, special, end)


def _take_step(space: Subspace, node: Node, last_arc: Arc | None, step: float) -> Arc:
    """The arc to the next node, which is at an end of the range if the step would pass that."""
    system, guess = space.system, node.z + step * node.tangent
    if last_arc is not None:  # the branch will probably bend as it has just done
        bend = (node.tangent - last_arc.first.tangent) / last_arc.length
        guess += step**2 / 2 * bend
    new = None
    if system.low <= guess[-1] <= system.high:
        if (new := space.solve(guess, node.heading, node.scale, _REACH * step)) is None:
            raise LostBranch
        guess = new.z
    if new is None or not system.low <= new.value <= system.high:
        limit = min(max(guess[-1], system.low), system.high)
        share = (limit - node.value) / (guess[-1] - node.value)
        landing = np.append((node.z + share * (guess - node.z))[:-1], limit)
        new = space.solve_at_value(landing, _REACH * step, side=np.sign(guess[-1] - limit))
    if new is None or not (new.distance(node.z) > 0 and _turn(Arc(node, new)) <= _MOST_TURN):
        raise LostBranch
    return Arc(node, new)


def _turn(arc: Arc) -> float:
    """The angle by which the arc turns. A jump to a parallel branch counts too, by its chord."""
    first, last = arc.first, arc.last
    vectors = np.stack([first.tangent, last.z - first.z, last.tangent]) / first.scale
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return float(np.linalg.norm(vectors[1:] - vectors[:-1], axis=1).sum())


def _next_step(arc: Arc, passed_special_point: bool) -> float:
    growth = min(_GROWTH, _TURN / max(_turn(arc), _TURN / _GROWTH))
    zeros = min(arc.first.zeros, arc.last.zeros)
    before, now = (signed_rates(node.eigenvalues, zeros).real for node in (arc.first, arc.last))
    nears_zero = (abs(now) > arc.last.zero) & (now * (before - now) > 0)
    distances = arc.length * now[nears_zero] / (before - now)[nears_zero]
    is_unstable = now[nears_zero] > 0
    nearer, further = sorted(
        distances[side].min(initial=math.inf) for side in (is_unstable, ~is_unstable)
    )
    limit = nearer * (_SHORT if further < _TOGETHER * nearer else _PAST)
    step = min(growth * arc.length, _LONGEST_STEP, max(limit, FLANKS[-1]))
    # The eigenvalues have changed places at a special point, so their slopes are not yet known.
    return min(step, max(arc.length, FLANKS[-1])) if passed_special_point else step


def _reason_to_end(system: System, nodes: list[Node]) -> End | None:
    node = nodes[-1]
    if node.value == (system.high if node.tangent[-1] > 0 else system.low):
        return End.range
    if node.extent > system.runaway:
        return End.diverged
    for earlier in reversed(nodes):
        if abs(node.value - earlier.value) > _UPRIGHT_CHANGE * node.scale[-1]:
            break
        if node.distance(earlier.z) > _UPRIGHT_LENGTH:
            return End.diverged if node.extent > _GROWN * earlier.extent else End.continuum
    crawls = len(nodes) > _CRAWL_NODES and node.distance(nodes[-_CRAWL_NODES].z) < _CRAWL_LENGTH
    return End.stalled if crawls or len(nodes) > _MOST_NODES else None


def _reason_for_stall(system: System, node: Node) -> End:
    if min(node.value - system.low, system.high - node.value) < _NEARLY * node.scale[-1]:
        return End.range
    return End.edge if -OUTSIDE < node.room < _NEARLY else End.stalled


def _closing_node(space: Subspace, arc: Arc, first: Node) -> Node | None:
    """The node at which the arc comes back to the branch's first, or to a renumbering of that."""
    if (u := find_on_arc(space, arc, first)) is None:
        return None
    is_itself = first.distance(arc.point(u)) < _NEAR_AN_ARC
    z = first.z if is_itself else _renumber_like(first.z, arc.point(u))
    return space.make_node(z, arc.slope(u), space.system.linearise(z))


def _renumber_like(z: np.ndarray, near: np.ndarray) -> np.ndarray:
    """The entries of z in the order of those of `near`, which is close to a renumbering of z."""
    return np.append(np.sort(z[:-1])[np.argsort(np.argsort(near[:-1]))], z[-1])


def find_on_arc(space: Subspace, arc: Arc, node: Node) -> float | None:
    """Where the arc's branch passes through the node or a renumbering of it, if it does."""
    if abs(node.value - arc.first.value) > 2 * arc.length * arc.first.scale[-1]:
        return None
    signature = space.system.symmetries.signature
    target = signature(node.z / node.scale)

    def distance(z: np.ndarray) -> float:
        return float(np.linalg.norm(signature(z / node.scale) - target))

    if distance(arc.first.z) + distance(arc.last.z) > 1.5 * arc.length + SAME:
        return None
    nearest = scipy.optimize.minimize_scalar(
        lambda u: distance(arc.point(u)) ** 2, bounds=(0, 1), options={"xatol": SAME / 10}
    )
    u = float(nearest.x)  # pyright: ignore[reportAttributeAccessIssue]
    z, heading = arc.point(u), arc.slope(u) / node.scale
    if SAME <= distance(z) < _NEAR_AN_ARC:
        solved = space.solve(z, heading / np.linalg.norm(heading), node.scale, _NEAR_AN_ARC)
        z = solved.z if solved else z
    return u if distance(z) < SAME else None
