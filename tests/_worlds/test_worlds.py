"""The theory of other worlds: reference values, exact limits and differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import START, TWO_TASKS, approx, assert_gradient, rare, slow
from hypothesis import given
from hypothesis import strategies as st

import jaxdrift as jd
from jaxdrift._core.overlap_matrices import symmetric_root
from jaxdrift.schedules import linear, steps

GRADED = [[1, 0.3], [0.3, 2]]
REPLAY = jd.Tasks([steps([100], [1, 0.1]), steps([100], [0, 0.9])], similarity=0.5)


def erf(delta, **parts):
    return jd.SCM(0.8, delta=delta, **parts)


# From an independent implementation in NumPy: the errors at α = 5 and 30, and the asymptote's.
@pytest.mark.parametrize(
    ("model", "errors", "end"),
    [
        slow(erf(0.005, teacher_overlaps=0.5), [0.024441801, 0.012361155], 0.00911097177),
        slow(
            erf(0.02, teacher_overlaps=linear([0, 20], [0, 0.8])), [0.039362079, 0.036991747], None
        ),
        slow(
            jd.SCM(0.4, delta=0.02, activation="relu", teacher_overlaps=GRADED),
            [0.221424667, 0.125206666],
            None,
        ),
        slow(erf(0.02, drift="rotation"), [0.024120546, 0.014268817], 0.01003432779),
        slow(jd.LVQ(1, delta=0.1, drift="rotation"), [0.189228016, 0.189563713], 0.18957246308),
        slow(erf(0.01, drift="adversarial"), [0.026768802, 0.014674219], 0.00055738471),
        slow(jd.LVQ(1, delta=0.1, drift="adversarial"), [0.222299856, 0.222551139], 0.22256311619),
        slow(
            jd.LVQ(1, delta=0.5, drift=jd.Anchored(0.5)), [0.232832925, 0.226524895], 0.22652117613
        ),
    ],
)
def test_reference_values(model, errors, end):
    np.testing.assert_allclose(jd.integrate(model, [5, 30], start=START).error, errors, rtol=1e-7)
    if end:
        assert jd.asymptote(model, start=START).error == approx(end, rel=1e-9, abs=1e-11)


@pytest.mark.slow
def test_reference_values_of_two_tasks_also_in_two_pieces():
    model = erf(0.002, tasks=REPLAY)
    curve = jd.integrate(model, [99, 110, 200], start=TWO_TASKS)
    expected = [[0.003671181, 0.343750176], [0.292256501, 0.037142105], [0.301408539, 0.021511518]]
    np.testing.assert_allclose(curve.task_errors, expected, rtol=3e-7)
    weights = np.array([[1, 0], [0.1, 0.9], [0.1, 0.9]])
    np.testing.assert_allclose(curve.error, np.sum(weights * expected, axis=1), rtol=3e-7)
    R = np.stack([curve.R[0, :, :2], curve.R[1, :, 2:], curve.R[2, :, 2:]])
    np.testing.assert_allclose(curve.specialization, abs(R[..., 0] - R[..., 1]).mean(axis=1))
    assert model.error(curve.final, 200) == approx(curve.error[-1], rel=1e-12)
    assert model.error(jd.State(curve.R[-1], curve.Q[-1]), 200) == approx(
        curve.error[-1], rel=1e-12
    )
    np.testing.assert_allclose(curve.final.T, np.kron([[1, 0.5], [0.5, 1]], np.eye(2)), atol=1e-14)


@pytest.mark.slow
def test_a_curve_goes_on_with_its_hidden_overlaps_and_only_under_its_layout():
    model = erf(0.02, drift="rotation")
    whole, first = (jd.integrate(model, alphas, start=START) for alphas in ([5, 30], [5]))
    assert jd.integrate(model, [30], start=first).error[0] == approx(whole.error[1], rel=1e-8)
    visible = jd.State(first.R[0], first.Q[0])
    assert abs(jd.integrate(model, [25], start=visible).error[0] / whole.error[1] - 1) > 1e-3
    for other in "random", jd.Anchored(0.5):
        for start in first, first.final:
            with pytest.raises(ValueError, match=r"Pass State\(R, Q\)"):
                jd.integrate(model.replace(drift=other), [30], start=start)
    assert len(jd.asymptote(model, start=START).eigenvalues) == 2 * 4 + 3


@pytest.mark.parametrize(
    "parts",
    [
        {"teacher_overlaps": np.eye(2)},
        {"drift": jd.Anchored(0)},
        {"tasks": jd.Tasks([0.3, 2], similarity=1)},
    ],
)
@pytest.mark.parametrize(
    "plain", [slow(erf(0.1, gamma=0.01, activation="relu")), jd.LVQ(1, delta=0.1)]
)
def test_worlds_that_are_the_plain_one_have_its_flow(plain, parts):
    model, count = plain.replace(**parts), 1 + ("tasks" in parts)
    flow = jax.jit(lambda model, state: model.flow(state))
    found, expected = flow(model, jd.State(np.tile(START.R, count), START.Q)), flow(plain, START)
    np.testing.assert_allclose(found.R, np.tile(expected.R, count), atol=1e-12)
    np.testing.assert_allclose(found.Q, expected.Q, atol=1e-12)


def test_the_flow_of_r_follows_teachers_that_align():
    model = jd.LVQ(0, teacher_overlaps=linear([0, 10], [0, 0.8]))

    def root(q):
        return (
            (1 + q) ** 0.5 * np.ones((2, 2)) + (1 - q) ** 0.5 * np.array([[1, -1], [-1, 1]])
        ) / 2

    expected = START.R @ np.linalg.inv(root(0.4)) @ (root(0.4 + 8e-7) - root(0.4 - 8e-7)) / 2e-5
    np.testing.assert_allclose(jax.jit(lambda: model.flow(START, 5.0).R)(), expected, rtol=1e-6)


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_the_root_of_any_overlaps_is_symmetric_and_squares_to_them(seed, rank):
    B = np.random.default_rng(seed).normal(size=(3, rank))
    root = jax.jit(symmetric_root, static_argnums=1)(B @ B.T, 3)
    np.testing.assert_allclose(root @ root.T, B @ B.T, atol=1e-12)
    np.testing.assert_allclose(root, root.T, atol=1e-12)


def test_the_root_has_two_derivatives_at_the_identity():
    E = np.array([[0.3, 1], [1, -0.5]])
    slope = jax.jacfwd(lambda t: symmetric_root(np.eye(2) + t * E, 2))
    first, second = jax.jit(lambda t: (slope(t), jax.jacrev(slope)(t)))(0.0)
    np.testing.assert_allclose([first, second], [E / 2, -E @ E / 4], atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "verb"),
    [
        (
            jd.LVQ(
                1,
                delta=0.3,
                gamma=0.1,
                drift=jd.Anchored(0.4),
                teacher_overlaps=0.2,
                tasks=jd.Tasks([1, 0.5], 0.3),
            ),
            jd.asymptote,
        ),
        rare(
            jd.LVQ(1, delta=0.1, gamma=0.1, drift="adversarial", teacher_overlaps=0.2),
            lambda model: jd.integrate(model, [3], start=START),
        ),
    ],
)
def test_derivatives_in_every_number(model, verb):
    def error(model):
        return verb(model).error.sum()

    assert_gradient(jax.grad(error)(model), error, model, atol=1e-7)


def test_derivatives_at_singular_overlaps_are_nan_in_those_alone():
    model = jd.LVQ(
        1, delta=0.1, drift=jd.Anchored(1), tasks=jd.Tasks([1, 2], 1), teacher_overlaps=0.2
    )
    state = jd.State(np.tile(START.R, 2), START.Q)
    slopes = jax.jit(jax.grad(lambda model: model.measure(state)["error"]))(model).parameters()
    assert {path for path, x in slopes.items() if np.isnan(x)} == {
        "drift.share",
        "tasks.similarity",
    }


@pytest.mark.slow
@pytest.mark.rare
def test_forgetting_ends_at_the_distance_between_the_tasks():
    tasks = jd.Tasks([steps([50], [1, 0]), steps([50], [0, 1])], similarity=0.6)
    end = jd.asymptote(jd.SCM(0.8, tasks=tasks))
    np.testing.assert_allclose(
        end.task_errors, [4 / np.pi * (np.pi / 6 - np.arcsin(0.3)), 0], atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.rare
def test_a_plateau_among_correlated_teachers_ends_at_its_escape_rate():
    model = erf(0.002, teacher_overlaps=0.3)
    plateau = jd.plateau(model)
    curve = jd.integrate(model, [100, 150], start=jd.State(plateau.R + 1e-7 * np.eye(2), plateau.Q))
    growth = np.log(curve.specialization[1] / curve.specialization[0]) / 50
    assert plateau.escape_rate == approx(growth, rel=1e-3)
    assert curve.error[0] == approx(plateau.error, rel=1e-6)
    time = jd.escape_time(model)
    reached = jd.integrate(model, [float(time)]).specialization[0]
    assert reached == approx(0.2 * jd.asymptote(model).specialization, rel=1e-5)
    symmetric = jd.State(np.full((2, 2), 0.01), model.start().Q)
    assert jd.integrate(model, [5000], start=symmetric).specialization[0] < 1e-12


@pytest.mark.slow
def test_without_drift_the_adversary_changes_nothing():
    assert jd.asymptote(erf(0.0, drift="adversarial"), start=START).error < 1e-13


@pytest.mark.rare
@pytest.mark.slow
def test_the_best_replay_beats_every_constant_share():
    model = jd.LVQ(1, tasks=jd.Tasks([1, 1], similarity=0.3))
    first = jd.integrate(model.replace(**{"tasks.weights.1": 0}), [20])

    def both(curve):
        return curve.task_errors.mean()

    options = {"horizon": 30, "knots": 6, "start": first, "bounds": {"tasks.weights.0": (0, 5)}}
    best = jd.optimize_schedule(model, "tasks.weights.0", objective=both, **options)
    assert best.value < best.constant_value
    again = jd.integrate(best.model, jnp.linspace(20, 30, 501), start=first)
    assert both(again) == approx(best.value, rel=1e-8)
    assert best.params["tasks.weights.0"][0] < best.params["tasks.weights.0"][-1]


@pytest.mark.slow
@pytest.mark.rare
def test_sweep_and_fit_reach_a_worlds_numbers():
    model, alphas = jd.LVQ(1, delta=0.5, drift=jd.Anchored(0.3)), np.linspace(0, 10, 11)
    grid = jd.sweep(jd.asymptote, model, {"drift.share": [0, 0.5]})
    plain = jd.asymptote(model.replace(drift="random")).error
    np.testing.assert_allclose(grid.error, [plain, 0.22652117613], rtol=1e-9)
    errors = jd.integrate(model.replace(teacher_overlaps=0.4), alphas, start=START).error
    with pytest.warns(UserWarning, match="single curve"):
        found = jd.fit(model, alphas, errors, "teacher_overlaps", start=START, scan=False)
    assert found.params["teacher_overlaps"] == approx(0.4, rel=1e-6)


@pytest.mark.slow
def test_an_optimum_at_a_singular_end_is_just_inside_it():
    best = jd.optimize(jd.LVQ(1, delta=0.1), "teacher_overlaps", scan=False)
    assert best.at_bound["teacher_overlaps"]
    assert best.params["teacher_overlaps"] == approx(-1 + 1e-6, abs=1e-12)


@pytest.mark.slow
@pytest.mark.rare
def test_graded_teachers_have_no_plateau_whose_crossing_could_be_missed():
    with pytest.raises(jd.SolveError, match="has no plateau"):
        jd.critical(erf(0.005, teacher_overlaps=GRADED), "delta", (0.001, 0.2))
