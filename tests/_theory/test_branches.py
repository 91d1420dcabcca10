"""Bifurcation diagrams of the learners."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ERF, LVQ, approx, rare, run

import jaxdrift as jd

pytestmark = pytest.mark.slow


@functools.cache
def erf_diagram(K):
    return jd.branches(jd.SCM(0.5, K=K, M=K), "delta", (0.001, 0.04))


def test_two_students_specialise_at_a_pitchfork_and_have_three_fixed_points():
    diagram = erf_diagram(2)
    (crossing,) = [x for x in diagram.bifurcations if x.point.stable]
    assert (crossing.kind, crossing.multiplicity) == ("pitchfork", 1)
    assert crossing.value == pytest.approx(0.028225, abs=5e-7)
    assert crossing.value == approx(jd.critical(jd.SCM(0.5)), abs=1e-8)
    points = diagram.at(0.005)
    assert [x.error for x in points] == pytest.approx(
        [0.011044235, 0.019246563, 0.019308538], abs=1e-9
    )
    assert [np.sum(x.eigenvalues.real > 0) for x in points] == [0, 2, 1]


@pytest.mark.parametrize(
    ("K", "crossing", "fold", "error"),
    [(3, 0.018727, 0.01904686, 0.052835), rare(4, 0.012895, 0.01419129, 0.075211)],
)
def test_more_students_have_hysteresis(K, crossing, fold, error):
    first, second = [x for x in erf_diagram(K).bifurcations if x.point.stable]
    assert (first.kind, first.multiplicity, second.kind) == ("transcritical", (K - 1) ** 2, "fold")
    assert first.value == pytest.approx(crossing, abs=5e-7)
    assert second.value == pytest.approx(fold, abs=5e-9)
    assert second.point.error == approx(error, abs=5e-7)
    stable = [x for x in erf_diagram(K).at((crossing + fold) / 2) if x.stable]
    assert sorted(float(x.specialization) > 0.01 for x in stable) == [False, True]


def test_every_point_of_a_branch_is_at_rest():
    for branch in erf_diagram(2):
        for i in range(0, len(branch.values), 7):
            model = jd.SCM(0.5, delta=branch.values[i])
            change = model.flow(jd.State(branch.R[i], branch.Q[i]))
            assert max(abs(change.R).max(), abs(change.Q).max()) < 1e-11


def test_a_start_chooses_the_branch():
    specialised, _, plateau = erf_diagram(2).at(0.005)
    for point in specialised, plateau:
        found = jd.branches(jd.SCM(0.5), "delta", (0.003, 0.01), start=point)
        assert [x.error for x in found.at(0.005)] == [approx(point.error, rel=1e-9)]


class Circling(jd.AbstractModel):
    """Its extras have a Hopf point at mu = 0.25, and beyond it a circle of radius √(mu − 0.25)."""

    mu: float = 0

    def start(self):
        return jd.State([[0]], [[1]], x=0.1, y=0.0)

    def gains(self, x, y):
        growth = self.mu - 0.25 - x**2 - y**2
        return {"x": growth * x - y, "y": growth * y + x}

    def step(self, example, state, alpha):
        return jd.Step(example.b - example.h, extras=self.gains(**state.extras))

    def mean_step(self, state, alpha):
        G = jnp.array([[-1.0, 1.0]])
        return jd.MeanStep(G, jnp.zeros(1), G @ state.covariance @ G.T, self.gains(**state.extras))

    def error(self, state, alpha=0):
        return 1 - state.R[0, 0] + jnp.square(state.x)


def test_a_users_learner_has_its_hopf_point_and_its_cycle():
    (hopf,) = jd.branches(Circling(0.5, delta=0.5), "mu", (0, 1)).bifurcations
    assert (hopf.kind, hopf.value) == ("hopf", pytest.approx(0.25, abs=1e-9))
    end = jd.attractor(Circling(0.5, delta=0.5, mu=0.61))
    assert end.kind == "cycle" and end.period == approx(2 * np.pi, rel=1e-7)
    np.testing.assert_allclose([end.error, *end.error_range], [0.68, 0.5, 0.86], rtol=1e-6)


def test_a_diverging_branch_says_so_and_leaves_the_frame():
    found = jd.branches(jd.SCM(0.5, K=1, M=1, activation="linear", delta=0.02), "eta", (0.1, 3))
    (branch,) = found
    assert branch.ends == ("range", "diverged") and branch.values[-1] == approx(2, abs=1e-3)
    assert jd.plot.branches(found).get_ylim()[1] < 1


def test_a_diagram_is_saved_drawn_and_asked_for_in_a_file(tmp_path):
    diagram, file = erf_diagram(2), tmp_path / "x.toml"
    file.write_text("""
        model = { kind = "scm", eta = 0.5 }
        branches = { field = "delta", between = [0.001, 0.04] }
    """)
    assert run("run", file, "--out", tmp_path / "out").exit_code == 0
    loaded = jd.load(tmp_path / "out" / "branches.nc")
    assert loaded.to_xarray().equals(diagram.to_xarray()) and len(loaded) == len(diagram)
    assert repr(loaded.bifurcations) == repr(diagram.bifurcations)
    assert loaded.at(0.01)[0].error == approx(diagram.at(0.01)[0].error, rel=1e-12)
    assert "pitchfork" in (tmp_path / "out" / "branches.csv").read_text()
    ax = jd.plot.branches(loaded, "specialization")
    assert ax.get_legend_handles_labels()[1] == ["stable", "unstable", "pitchfork"]
    solid = [x for x in ax.lines if x.get_linestyle() == "-" and len(x.get_xdata())]
    assert sum(np.ptp(x.get_xdata()) for x in solid) == pytest.approx(0.039)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("dleta", (0, 1)), "field must be"),
        (("delta", (1, 0)), "between"),
        (("delta", (-1, 1)), "between"),
        (("delta", (0, np.inf)), "between"),
        (("delta", None), "between must be two numbers"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.branches(LVQ, *arguments)


def test_a_traced_call_is_refused():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda eta: jd.branches(jd.LVQ(eta), "delta", (0, 1)))(1.0)


def test_an_eigenvector_is_a_change_that_the_flow_scales_by_its_eigenvalue():
    point = jd.asymptote(ERF)

    def rates(R, Q):
        change = ERF.flow(jd.State(R, Q))
        return change.R, change.Q

    for value, R, Q in zip(
        point.eigenvalues, point.eigenvectors.R, point.eigenvectors.Q, strict=True
    ):
        found = jax.jvp(rates, (point.R, point.Q), (R.real, Q.real))[1]
        assert abs(R).max() + abs(Q).max() > 0.1
        np.testing.assert_allclose(found, [(value * R).real, (value * Q).real], atol=1e-10)


class Bistable(Circling):
    """Its x has a pitchfork at mu = 0, which R and Q do not show."""

    def gains(self, x, y):
        return {"x": self.mu * x - x**3, "y": -y}


def test_fixed_points_that_differ_only_in_an_extra_are_all_given():
    points = jd.branches(Bistable(0.5, delta=0.5), "mu", (-1, 1)).at(0.49)
    assert sorted(float(point.x) for point in points) == pytest.approx([-0.7, 0, 0.7], abs=1e-9)


def test_a_slow_spiral_towards_a_cycle_is_no_torus():
    start = jd.State([[0.5]], [[0.667]], x=3e-4, y=0.0)
    end = jd.attractor(Circling(0.5, delta=0.5, mu=0.25001), start=start)
    assert end.kind == "cycle" and end.error == approx(0.500005, abs=1e-7)


def test_a_bifurcation_may_be_the_start_or_an_end_of_the_range():
    model, (crossing,) = jd.SCM(0.5), [x for x in erf_diagram(2).bifurcations if x.point.stable]
    found = jd.branches(model, "delta", (0.02, 0.035), start=crossing.point)
    assert [x.value for x in found.bifurcations] == [approx(crossing.value, abs=1e-10)]
    assert len(jd.branches(model, "delta", (0.02, crossing.value))) == 3
    with pytest.raises(ValueError, match="outside between"):
        jd.branches(model, "delta", (0.01, 0.02), start=crossing.point)


def test_a_schedule_is_refused_as_the_field():
    with pytest.raises(ValueError, match="delta is a schedule"):
        jd.branches(jd.LVQ(1, delta=jd.schedules.steps([10], [0, 0.1])), "delta", (0, 1))


def test_no_range_gives_a_branch_twice():
    for low, high in np.random.default_rng(0).uniform([0.001, 0.02], [0.019, 0.035], (12, 2)):
        assert len(jd.branches(jd.SCM(0.5), "delta", (low, high))) == 3
