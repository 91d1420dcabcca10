"""The continuation on normal forms, whose branches and special points are known exactly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdrift._theory.continuation.diagram import Diagram
from jaxdrift._theory.continuation.nodes import Linearised, System
from jaxdrift._theory.continuation.symmetries import Symmetries


def diagram_of(flow, seed, swaps=(), room=lambda x: 1, runaway=np.inf, between=(-1, 1)):
    """`flow(*x, p)` is a polynomial or the like, so that a complex step gives its Jacobian."""
    n = len(seed) - 1

    def linearise(z):
        columns = [np.imag(flow(*(z + 1e-30j * unit))) * 1e30 for unit in np.eye(n + 1)]
        x, scale = z[:-1], np.maximum(1, abs(z[:-1]).max()) * np.ones(n)
        units = scale, scale, 1e-15 * scale
        return Linearised(
            np.array(flow(*z)), np.transpose(columns), *units, room(x), abs(x).max(), 1
        )

    renumberings = np.array([[*swap, n] for swap in swaps], int).reshape(-1, n + 1)
    diagram = Diagram(System(linearise, *between, Symmetries(renumberings), runaway))
    assert diagram.add_seed(np.array(seed, float))
    return diagram


def special_points(diagram):
    found = [point for point, _ in diagram.bifurcations()]
    return [(x.kind, x.multiplicity, pytest.approx(x.node.value, abs=1e-9)) for x in found]


def ends(diagram):
    return [sorted(branch.ends) for branch in diagram.branches]


@given(st.floats(-0.7, 0.7), st.floats(0.3, 3))
def test_each_normal_form_has_its_kind_at_its_place(at, c):
    fold = diagram_of(lambda x, p: [p - at - c * x**2], [(0.2 / c) ** 0.5, at + 0.2])
    assert special_points(fold) == [("fold", 1, at)] and len(fold.branches) == 1
    for kind, power in ("transcritical", 2), ("pitchfork", 3):
        found = diagram_of(lambda x, p, n=power: [(p - at) * x - c * x**n], [0, -0.9])
        assert special_points(found) == [(kind, 1, at)] and len(found.branches) == 2
        x, p = np.transpose([node.z for node in found.branches[1].nodes])
        np.testing.assert_allclose(p - at, c * x ** (power - 1), atol=1e-9)
    hopf = diagram_of(lambda x, y, p: [(p - at) * x - c * y, c * x + (p - at) * y], [0, 0, -0.9])
    assert special_points(hopf) == [("hopf", 1, at)]


@pytest.mark.parametrize(
    ("kind", "flow"),
    [
        ("fold", lambda x, y, p: [p - x**2, -y]),
        ("pitchfork", lambda x, y, p: [p * x - x**3, -y]),
        ("hopf", lambda x, y, p: [p * x - y, x + p * y]),
    ],
)
def test_a_seed_may_be_the_special_point_itself(kind, flow):
    assert special_points(diagram_of(flow, [0, 0, 0])) == [(kind, 1, 0)]


def test_stability_changes_at_a_fold():
    (branch,) = diagram_of(lambda x, p: [p - x**2], [0.5, 0.25]).branches
    assert all(node.is_stable == (node.z[0] > 0) for node in branch.nodes if abs(node.z[0]) > 1e-6)


def test_a_closed_loop_counts_once():
    circle = diagram_of(lambda x, p: [x**2 + p**2 - 0.25], [0.5, 0])
    circle.add_seed(np.array([-0.4, 0.3]))
    assert ends(circle) == [["loop", "loop"]]
    assert special_points(circle) == [("fold", 1, -0.5), ("fold", 1, 0.5)]


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6])
def test_a_near_branch_is_not_taken(gap):
    """The two halves of a hyperbola come within 2 gaps of each other, and look like a crossing."""
    found = diagram_of(lambda x, p: [x**2 - p**2 - gap**2], [np.hypot(0.5, gap), -0.5])
    (branch,) = found.branches
    assert all(node.z[0] > 0 for node in branch.nodes) and special_points(found) == []


@pytest.mark.parametrize("sign", [1, -1], ids=["alike", "opposed"])
@pytest.mark.parametrize("apart", [1e-2, 1e-5])
def test_two_crossings_within_one_step_are_both_found(sign, apart):
    def flow(x, y, p):
        return [(p - 0.3) * x - x**3, sign * (p - 0.3 - apart) * y - y**3]

    expected = [("pitchfork", 1, 0.3), ("pitchfork", 1, 0.3 + apart)]
    branch = diagram_of(flow, [0, 0, -0.9]).branches[0]
    assert [
        (x.kind, x.multiplicity, pytest.approx(x.node.value, abs=1e-9)) for x in branch.special
    ] == expected


def test_an_eigenvalue_that_crosses_and_comes_back_is_seen():
    branch = diagram_of(lambda x, p: [(1e-4 - (p - 0.3) ** 2) * x - x**3], [0, -0.9]).branches[0]
    assert [x.node.value for x in branch.special] == pytest.approx([0.29, 0.31], abs=1e-9)


def test_a_double_crossing_is_found_and_its_renumberings_count_once():
    def flow(*z):
        x, p = np.array(z[:3]), z[3]
        return p * (x - x.mean()) - x.mean() + x**2 - np.mean(x**2) - x**3

    found = diagram_of(flow, [0, 0, 0, -0.9], swaps=[(1, 0, 2), (0, 2, 1), (2, 1, 0)])
    assert ("transcritical", 2, 0) in special_points(found) and len(found.branches) == 2
    assert all(len(np.unique(node.z[:3].round(7))) <= 2 for node in found.branches[1].nodes)


def test_a_continuum_hides_no_crossing_and_adds_none():
    found = diagram_of(lambda x, y, p: [(p - 0.2) * x - x**3, 0 * y], [0, 0.7, -0.9])
    assert special_points(found) == [("pitchfork", 1, 0.2)]


def test_a_branch_says_why_it_ends():
    line = diagram_of(lambda x, p: [p - x], [0, 0], room=lambda x: 0.5 - x[0])
    assert ends(line) == [["edge", "range"]]
    assert line.branches[0].nodes[-1].value == pytest.approx(0.5, abs=1e-8)
    assert ends(diagram_of(lambda x, p: [1 - p * x], [2, 0.5], runaway=1e5)) == [
        ["diverged", "range"]
    ]
