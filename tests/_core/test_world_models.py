"""Worlds as fields of a model: their checks, users' own learners, and files."""

import dataclasses
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from helpers import START, STORED, Perceptron, rare, run

import jaxdrift as jd
from jaxdrift._core.bands import Tracked
from jaxdrift._core.configured import is_valid
from jaxdrift._core.means import mean_step_of
from jaxdrift._core.tracking import public_state
from jaxdrift._core.world import World
from jaxdrift._io.experiment import read
from jaxdrift._user_code.admission import admit_model
from jaxdrift._user_code.reading import last_reading
from jaxdrift.schedules import linear, steps

TASKS = jd.Tasks([1, steps([5], [0, 2])], similarity=0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jd.SCM(1, M=3, teacher_overlaps=-0.6), r"teacher_overlaps must be in \[-0.5, 1\]"),
        (lambda: jd.SCM(1, teacher_overlaps=linear([0, 1], [0, 1.2])), "schedule reaches 1.2"),
        (lambda: jd.SCM(1, teacher_overlaps=[[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: jd.SCM(1, teacher_overlaps=[[1, 0.2], [0, 1]]), "be symmetric"),
        (lambda: jd.SCM(1, teacher_overlaps=np.eye(3)), "one number or a 2 × 2 matrix"),
        (lambda: jd.SCM(1, teacher_overlaps=[1, 2]), "one number or a 2 × 2 matrix"),
        (lambda: jd.SCM(1, teacher_overlaps=[[1, np.nan], [0, 1]]), "must be finite"),
        (lambda: jd.LVQ(1, drift="rotating"), "did you mean 'rotation'"),
        (lambda: jd.LVQ(1, drift=0.1), "its rate is delta"),
        (lambda: jd.LVQ(1, tasks=[1, 1]), "tasks must be like"),
        (lambda: jd.Anchored(1.5), r"share must be in \[0, 1\]"),
        (lambda: jd.Tasks(2), "weights must be a list"),
        (lambda: jd.Tasks([1, -1]), "weights.1 must be finite and >= 0"),
        (lambda: jd.Tasks([0, 0]), "must not all be zero"),
        (lambda: jd.Tasks([steps([5], [1, 0]), steps([6], [0, 1])]), "all be zero, as at α = 5"),
        (lambda: jd.Tasks([1, 1, 1], -0.7), r"similarity must be in \[-0.5, 1\]"),
        (lambda: jd.Tasks([1, 1], [[2, 0], [0, 1]]), "ones on its diagonal"),
        (lambda: jd.LVQ(1, tasks=TASKS).replace(**{"tasks.weight": 1}), "did you mean 'weights'"),
        (lambda: jd.integrate(jd.LVQ(1, tasks=TASKS), [1], start=START), "2 tasks side by side"),
        (
            lambda: jd.asymptote(jd.LVQ(1, teacher_overlaps=1), start=START),
            "combinations of others",
        ),
        (lambda: jd.asymptote(jd.LVQ(1, teacher_overlaps=0.99), start=START), "no vectors have"),
        (lambda: jd.simulate(jd.LVQ(1, drift="rotation"), [1], N=5), "N must be at least"),
        (
            lambda: jd.simulate(
                jd.LVQ(1, delta=1e-3, drift="rotation"), [1], N=1000, dtype="float32"
            ),
            "lost in float32",
        ),
        (
            lambda: jd.asymptote(
                jd.SCM(1, delta=0.1, drift="adversarial"), start=jd.State(np.eye(2), np.eye(2))
            ),
            "the adversary has no direction",
        ),
        (
            lambda: jd.asymptote(Perceptron(1, teacher_overlaps=[[2]])),
            "Perceptron.error reads neither",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_traced_world_that_no_vectors_have_is_invalid():
    valid = jax.jit(
        lambda T, weight: is_valid(jd.LVQ(1, teacher_overlaps=T, tasks=jd.Tasks([weight, 0])))
    )
    assert valid(np.eye(2), 1.0)
    assert not valid(np.eye(2), 0.0) and not valid(np.array([[1.0, 2], [2, 1]]), 1.0)


def test_a_worlds_numbers_are_fields_like_any_other():
    model = Perceptron(1, drift=jd.Anchored(0.2), tasks=TASKS)
    assert {"drift.share", "tasks.weights.0", "tasks.weights.1.values.1"} < set(model.paths())
    other = model.replace(**{"tasks.similarity": 0.1, "tasks.weights.1.values.1": 3, "eta": 2})
    assert (other.tasks.similarity, other.at(6).tasks.weights[1], other.drift.share) == (
        0.1,
        3,
        0.2,
    )
    assert dataclasses.replace(model, eta=2).drift.share == 0.2
    assert dataclasses.replace(model, drift="rotation").drift == "rotation"
    assert "drift=Anchored(share=0.2)" in repr(model)
    assert (jd.LVQ(1).drift, jd.LVQ(1).tasks, jd.LVQ(1).teacher_overlaps) == ("random", None, None)


class OwnInit(Perceptron):
    def __init__(self, eta, delta=0, gamma=0, switches=(), order=None, hebbian=True):
        self.eta, self.delta, self.gamma, self.switches = eta, delta, gamma, switches
        self.order, self.hebbian = order, hebbian


def test_a_class_with_an_init_of_its_own_takes_its_world_by_replace():
    assert OwnInit(1).replace(drift="rotation").replace(eta=2).drift == "rotation"
    with pytest.raises(ValueError, match="drift must be one of"):
        OwnInit(1).replace(drift="rotate")


class Hebb(jd.AbstractModel):
    """It reads the teacher's length from the state."""

    def start(self):
        return jd.State([[0]], [[1]])

    def step(self, example, state, alpha=0):
        return jd.Step(jnp.sign(example.b))

    def error(self, state, alpha=0):
        return jnp.arccos(state.R[0, 0] / jnp.sqrt(state.Q[0, 0] * state.T[0, 0])) / jnp.pi


class ClosedHebb(Hebb):
    def averages(self, state, alpha=0):
        C = state.covariance
        return jd.Averages(jnp.sqrt(2 / np.pi / C[1, 1]) * C[1:], jnp.zeros(1), jnp.ones((1, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "Q"), [(Hebb, 1.0), rare(ClosedHebb, 0.0)])
def test_a_users_learner_follows_a_rotating_teacher_as_the_exact_solution(kind, Q):
    """With z = R + iR″ for the unit teacher and its heading, dz/dα = √(2/π) − iδz."""
    model, alphas = kind(1, delta=0.3, drift="rotation", teacher_overlaps=[[4]]), np.array([1, 7])
    z = np.sqrt(2 / np.pi) * (1 - np.exp(-0.3j * alphas)) / 0.3j
    curve = jd.integrate(model, alphas, start=jd.State([[0]], [[Q]]))
    exact = np.arccos(z.real / np.sqrt(Q + alphas + abs(z) ** 2)) / np.pi
    np.testing.assert_allclose([curve.R[:, 0, 0], curve.error], [2 * z.real, exact], rtol=1e-7)
    assert model.measure(jd.State([[1]], [[1]]))["error"] == pytest.approx(1 / 3)


def test_the_quadrature_gives_the_mean_step_where_the_covariance_is_singular():
    model = ClosedHebb(1, drift="rotation")
    G = jax.jit(lambda R: mean_step_of(model, jd.State(R, R**2), 0.0).G)(np.array([[0.7]]))
    assert G @ np.array([0.7, 1]) == pytest.approx(np.sqrt(2 / np.pi), rel=1e-6)


def test_measure_gives_a_users_error_each_task_and_its_teachers():
    class Length:
        def error(self, state, alpha=0):
            return state.T[0, 0] + state.R[0, 0]

    class Mixed(Length, Hebb):
        pass

    model = Mixed(1, teacher_overlaps=[[4]], tasks=jd.Tasks([3, 1]))
    assert model.measure(jd.State([[0.4, 0.8]], [[1]]))["error"] == pytest.approx(4.5)


def test_code_that_runs_only_in_a_world_is_read_anew():
    factor = [1]

    class Scaled(Hebb):
        def error(self, state, alpha=0):
            return super().error(state) * (factor[0] * self.tasks.count if self.tasks else 1)

    model = admit_model(Scaled(1, tasks=jd.Tasks([1, 1])))
    first, factor[0] = last_reading(model).digest, 2
    assert last_reading(admit_model(model)).digest != first


def test_a_results_state_goes_by_its_r_and_its_own_teachers():
    model = jd.LVQ(1, drift="rotation", teacher_overlaps=linear([0, 5], [0, 0.8]))
    shown = jax.jit(
        lambda: public_state(
            World.of(model.at(5.0)), Tracked.of(jnp.hstack([START.R, -START.R]), START.Q, {})
        )
    )()
    assert model.error(shown) == pytest.approx(float(model.error(jd.State(shown.R, shown.Q), 5)))
    measured = jax.jit(lambda R: model.measure(eqx.tree_at(lambda x: x.R, shown, R), 5.0))
    found = measured(shown.R / 2)
    np.testing.assert_allclose(found["R"], shown.R / 2, atol=1e-14)
    np.testing.assert_allclose(found["hidden_overlaps"].frame[:, 2:], -START.R, atol=1e-14)


EXPERIMENT = """
[model]
kind = "lvq"
eta = 1
delta = 0.1
drift = { kind = "anchored", share = 0.5 }
teacher_overlaps = [[1, 0.3], [0.3, 2]]
tasks.weights = [1, { schedule = "steps", times = [5], values = [0, 2] }]
tasks.similarity = 0.5

[integrate]
alphas = { stop = 10, num = 11 }
"""
IN_THE_FILE = jd.LVQ(
    1, delta=0.1, drift=jd.Anchored(0.5), teacher_overlaps=[[1, 0.3], [0.3, 2]], tasks=TASKS
)


def test_an_experiment_file_holds_a_world(tmp_path):
    (file := tmp_path / "world.toml").write_text(EXPERIMENT)
    assert eqx.tree_equal(read(file).model, IN_THE_FILE)
    changed = read(file, ["model.drift=rotation", "model.tasks.similarity=0"]).model
    assert (changed.drift, changed.tasks.similarity) == ("rotation", 0)
    assert read(file, ['model.drift={ kind = "rotation" }']).model.drift == "rotation"


def test_a_sweep_takes_matrices_and_lists_of_weights():
    over = {"teacher_overlaps": [np.eye(2), np.diag([1, 4])], "tasks.weights": [[1, 1], [3, 1]]}

    def both(model):
        return model.teacher_overlaps[1, 1] * model.tasks.weights[0]

    grid = jd.sweep(both, jd.LVQ(1, tasks=TASKS), over)
    np.testing.assert_array_equal(grid.value, [[1, 3], [4, 12]])


def test_a_sweeps_task_errors_are_a_line_for_each_task():
    grid = xarray.Dataset({"task_errors": (("eta", "task"), np.eye(3, 2))}, {"eta": [1, 2, 3]})
    assert [x.get_label() for x in jd.plot.sweep(grid).lines] == ["task = 1", "task = 2"]


@pytest.mark.slow
def test_the_command_line_writes_and_draws_each_tasks_error(tmp_path):
    (file := tmp_path / "world.toml").write_text(EXPERIMENT)
    assert run("run", file, "--out", tmp_path / "out").exit_code == 0
    assert "task_errors_2" in (tmp_path / "out" / "integrate.csv").read_text().splitlines()[0]
    curve = jd.load(tmp_path / "out" / "integrate.nc")
    np.testing.assert_allclose(curve.task_errors, jd.load(FORMAT_2).task_errors, rtol=1e-7)
    assert len(jd.plot.curves(curve, quantity="task_errors").lines) == 2


FORMAT_2 = STORED / "results-2" / "curve.nc"


def test_a_file_of_format_2_opens_whole_and_is_saved_in_the_present_one(tmp_path):
    curve = jd.load(shutil.copy(FORMAT_2, tmp_path))
    assert eqx.tree_equal(curve.model, IN_THE_FILE)
    assert curve.final._hidden.frame.shape == (2, 8)
    assert curve.model.error(curve.final, 10) == pytest.approx(float(curve.error[-1]), rel=1e-12)
    jd.save(curve, tmp_path / "again.nc")
    assert xarray.load_dataset(tmp_path / "again.nc").jaxdrift_format == 4
