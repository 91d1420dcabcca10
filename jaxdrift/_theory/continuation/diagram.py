"""Collects the branches through given points and those that leave them, each of them once."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .nodes import Arc, Node, Subspace, System
from .special_points import OUTSIDE, Special, signed_rates
from .tracing import FIRST_STEP, SAME, End, find_on_arc, trace

SEED_REACH = 0.3  # a point that is further from any root is no seed
# A new branch may leave at a small angle to its parent, so its first node may lie this many times
# further along the parent than away from it. These are the distances away that are tried.
_EXIT_REACH, _EXIT_STEPS = 100, (FIRST_STEP, FIRST_STEP / 10)
# Errors that agree to this share are those of one continuum, if the field's values agree too.
_SAME_ERROR = 1e-6
_NEUTRAL = 1e-6  # a seed with an eigenvalue below this share of the largest may be a bifurcation
_ASIDE = 0.618 * FIRST_STEP  # from there, so that no step back lands on that very point


@dataclass
class Traced:
    """A whole branch."""

    space: Subspace
    nodes: list[Node]
    special: list[Special]
    ends: tuple[End, End]
    has_been_left: bool = False  # whether the branches that leave it have been followed

    def stability(self) -> list[bool]:
        """Whether each node is stable. Beside a bifurcation a tiny eigenvalue has its sign, and
        only those of a continuum, or of the bifurcation itself, count as zero.
        """
        lasting, special = min(x.zeros for x in self.nodes), {x.node.value for x in self.special}
        special |= {self.nodes[0].value, self.nodes[-1].value}
        return [
            x.is_stable
            and (x.value in special or bool(np.all(signed_rates(x.eigenvalues, lasting).real <= 0)))
            for x in self.nodes
        ]

    def arcs(self) -> list[Arc]:
        return list(itertools.starmap(Arc, itertools.pairwise(self.nodes)))


class Diagram:
    """The branches that have been found so far. `tick` is called for each new node."""

    def __init__(self, system: System, tick: Callable[[], None] = lambda: None) -> None:
        self.system, self._tick = system, tick
        self.branches: list[Traced] = []
        self._arcs: list[tuple[Arc, Traced]] = []

    def add_seed(self, z: np.ndarray, reach: float = SEED_REACH) -> Node | None:
        """Adds the branch through the root next to z, and those that leave it. Returns the root."""
        found = self._branch_through(z, self._space_of(z), reach)
        if found is None:
            return None
        node, branch = found
        if not branch.has_been_left:
            branch.has_been_left = True
            for point in branch.special:
                self._leave(branch, point)
        return node

    def bifurcations(self) -> list[tuple[Special, int]]:
        """Each bifurcation by rising p, with the number of the first branch that has it."""
        signature, found = self.system.symmetries.signature, []

        def are_same(one: Node, other: Node) -> bool:
            difference = signature(one.z / one.scale) - signature(other.z / one.scale)
            return bool(np.linalg.norm(difference) < SAME)

        for number, branch in enumerate(self.branches):
            earlier = [point.node for point, _ in found]
            for point in branch.special:
                if point.kind != "join" and not any(are_same(point.node, x) for x in earlier):
                    found.append((point, number))
        return sorted(found, key=lambda pair: pair[0].node.value)

    def _space_of(self, z: np.ndarray) -> Subspace:
        scale = self.system.scale(z, self.system.linearise(z))
        return Subspace(self.system, self.system.symmetries.fixing(z / scale))

    def _branch_through(
        self, z: np.ndarray, space: Subspace, reach: float = SEED_REACH
    ) -> tuple[Node, Traced] | None:
        node = space.solve_at_value(z, reach)
        if node is None or node.room < OUTSIDE:
            return None
        node = _beside_special_point(space, node)
        if known := self._find(node):
            return node, known
        # The root may have more symmetry than the guess had.
        space = self._space_of(node.z)
        rising = trace(space, [node], self._tick)
        if rising.end is End.loop:
            return node, self._add(
                Traced(space, rising.nodes, rising.special, (End.loop, End.loop))
            )
        falling = trace(space, [node.turn_round()], self._tick)
        nodes = _reverse(falling.nodes) + rising.nodes[1:]
        special, ends = falling.special + rising.special, (falling.end, rising.end)
        return node, self._add(Traced(space, nodes, special, ends))

    def _leave(self, parent: Traced, point: Special) -> None:
        """Adds the branches that leave the parent at that point."""
        if point.exits is None:
            return
        for direction in parent.space.symmetries.fixed_lines(point.exits):
            space = Subspace(self.system, parent.space.symmetries.fixing(direction))
            branch = None
            for side in direction, -direction:
                nodes = _first_nodes(space, point.node, side)
                if nodes is None or self._find(nodes[1], also=branch):
                    continue
                nodes, special, end = trace(space, nodes, self._tick)
                end = End.joins if end is End.loop else end
                if branch is None:
                    branch = Traced(space, nodes, special, (End.joins, end))
                else:  # the two sides are one branch, which crosses the parent
                    nodes = _reverse(nodes) + branch.nodes[1:]
                    branch = Traced(space, nodes, special + branch.special, (end, branch.ends[1]))
            if branch:
                self._add(branch)

    def _add(self, branch: Traced) -> Traced:
        """Adds the branch, and any more symmetric one that it meets."""
        self.branches.append(branch)
        self._arcs += [(arc, branch) for arc in branch.arcs()]
        for node in (point.node for point in branch.special if point.kind == "join"):
            space, z = self._space_of(node.z), node.z.copy()
            # A little beside the crossing, so that it lies on an arc and not at a node.
            towards_middle = np.sign(self.system.low + self.system.high - 2 * node.value) or 1
            z[-1] += towards_middle * FIRST_STEP * node.scale[-1]
            self._branch_through(z, space)
        return branch

    def _find(self, node: Node, also: Traced | None = None) -> Traced | None:
        """The known branch on which the node lies, or a renumbering of it."""
        arcs = self._arcs + ([(arc, also) for arc in also.arcs()] if also else [])
        for arc, branch in arcs:
            if find_on_arc(branch.space, arc, node) is not None:
                return branch
            if node.zeros and _is_on_continuum(branch.space, arc, node):
                return branch
        return None


def _beside_special_point(space: Subspace, node: Node) -> Node:
    """The node itself, or one beside it if it is a bifurcation. A trace finds only those that it
    crosses.
    """

    def count_neutral(node: Node) -> int:
        return int(np.sum(abs(node.eigenvalues.real) <= _NEUTRAL * abs(node.eigenvalues).max()))

    if not count_neutral(node):
        return node
    along_p = np.eye(len(node.z))[-1]
    for direction in along_p, space.null_vector(node):
        for side in direction, -direction:
            nodes = _first_nodes(space, node, side, (_ASIDE,))
            if nodes and count_neutral(nodes[1]) < count_neutral(node):
                return nodes[1]
    return node


def _reverse(nodes: list[Node]) -> list[Node]:
    return [node.turn_round() for node in reversed(nodes)]


def _first_nodes(
    space: Subspace, fork: Node, direction: np.ndarray, steps: tuple[float, ...] = _EXIT_STEPS
) -> list[Node] | None:
    """The first two nodes of the branch that leaves the fork on the side of that direction."""
    system = space.system
    for step in steps:
        guess = fork.z + step * fork.scale * direction
        node = space.solve(guess, direction, fork.scale, _EXIT_REACH * step)
        if node and node.room >= OUTSIDE and system.low <= node.value <= system.high:
            # The tangent at the fork is that of the parabola through both nodes.
            tangent = 2 * (node.z - fork.z) / fork.distance(node.z) - node.tangent
            return [fork._replace(tangent=tangent), node]
    return None


def _is_on_continuum(space: Subspace, arc: Arc, node: Node) -> bool:
    """Whether the arc passes a continuum that has the node's value of p and its error."""
    first, last = arc.first, arc.last
    if min(first.zeros, last.zeros) != node.zeros or first.value == last.value:
        return False
    if not 0 <= (u := (node.value - first.value) / (last.value - first.value)) <= 1:
        return False
    found = space.solve_at_value(np.append(arc.point(u)[:-1], node.value), SEED_REACH)
    return found is not None and np.isclose(found.error, node.error, _SAME_ERROR).item()
