"""Runs in other worlds: against the theory, each other, and plain NumPy on the same data."""

import jax
import numpy as np
import pytest
from helpers import (
    START,
    TWO_TASKS,
    Perceptron,
    assert_follow_the_theory,
    assert_one_law,
    rare,
    slow,
)
from scipy import special

import jaxdrift as jd
from jaxdrift._core.world import layout_of
from jaxdrift.schedules import linear, steps

GRADED = np.array([[1, 0.3], [0.3, 2]])
HEADS = jd.SCM(
    0.8,
    delta=0.4,
    gamma=0.05,
    noise_std=0.2,
    readout_eta=0.6,
    teacher_overlaps=GRADED,
    tasks=jd.Tasks([linear([0, 2], [3, 1]), 1], 0.5, heads=True),
    switches=[jd.Switch(1, 0.6)],
)
ROTATING = jd.LVQ(1, delta=0.8, prior=0.4, drift="rotation", tasks=jd.Tasks([2, 1], -0.3))
FLEEING = jd.SCM(1, delta=0.3, drift="adversarial", teacher_overlaps=linear([0, 2], [0.6, 0]))
ANCHORED = jd.SCM(0.4, delta=0.8, activation="relu", drift=jd.Anchored(0.3), teacher_overlaps=0.7)
# Each world comes with another optimiser, so that one compilation tests both.
WORLDS = [
    (ROTATING.replace(optimizer=jd.Spherical()), TWO_TASKS),
    (HEADS.replace(eta=2, optimizer=jd.Feedback(0.5, 0.5)), TWO_TASKS),
    (FLEEING.replace(readout_eta=1, optimizer=jd.Averaging(0.5, 0.5)), START),
    (ANCHORED, START),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "start"), [WORLDS[0], *(rare(*x) for x in WORLDS[1:])])
def test_runs_have_the_mean_and_the_spread_of_the_theory(model, start):
    assert_follow_the_theory(model, model.replace(delta=0.8 * model.delta), start)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "start"), [*WORLDS[:2], *(rare(*x) for x in WORLDS[2:])])
def test_the_engines_sample_one_law_at_the_least_n(model, start):
    layout, diffuses = layout_of(model), model.drift not in ("rotation", "adversarial")
    fresh = layout.frame if model.switches else layout.teachers * diffuses
    assert_one_law(model, start, layout.tracked + fresh)


def orthonormal(E):
    return np.linalg.solve(np.linalg.cholesky(E @ E.T), E)


@pytest.mark.slow
def test_the_adversarys_run_is_that_of_plain_numpy_on_its_sample():
    model, N = jd.SCM(1, delta=0.5, drift="adversarial"), 12
    options = {"N": N, "seed": 3, "keep_weights": True}
    first, last = (jd.simulate(model, [alpha], **options) for alpha in (0, 3))
    stream, W, B = jd.sample(model, N=N, examples=3 * N, seed=3), np.array(first.W[0]), first.B[0]
    for xi, target in zip(np.asarray(stream.inputs), np.asarray(stream.targets), strict=True):
        X = -(1 / np.sqrt(2 + 2 * np.sum(W**2, axis=1) - (B @ W.T) ** 2)) @ W
        D = X - (X @ B.T + B @ X.T) / 2 @ B
        B = orthonormal(B + 0.5 / N * D / np.sqrt(np.sum(D**2) / 2))
        assert target == pytest.approx(special.erf(B @ xi / 2**0.5).sum(), abs=1e-9)
        h = W @ xi
        residual = target - special.erf(h / 2**0.5).sum()
        W += np.outer(residual * np.sqrt(2 / np.pi) * np.exp(-(h**2) / 2), xi) / N
    np.testing.assert_allclose([last.W[0], last.B[0], stream.B], [W, B, B], atol=1e-9)


@pytest.mark.parametrize(
    ("drift", "N", "overlap"),
    [
        slow("rotation", 8, np.cos(1.5)),
        slow(jd.Anchored(0.3), 160, 0.3 + 0.7 * (1 - 0.75 / 160) ** 320),
    ],
)
def test_teachers_keep_their_overlaps_and_lose_their_past_as_stated(drift, N, overlap):
    model = jd.SCM(0.1, delta=0.75, drift=drift, teacher_overlaps=GRADED)
    first, last = (jd.simulate(model, [alpha], N=N, runs=64, keep_weights=True) for alpha in (0, 2))
    np.testing.assert_allclose(last.B @ last.B.mT, np.broadcast_to(GRADED, (64, 2, 2)), atol=1e-12)
    np.testing.assert_allclose(last.W @ last.B.mT, last.R[:, 0], atol=1e-12)
    kept = np.asarray(last.B @ first.B.mT)
    assert np.all(abs(kept.mean(axis=0) - overlap * GRADED) < 4.5 * kept.std(axis=0) / 8 + 1e-12)


def test_a_samples_target_sees_the_time():
    class Clock(Perceptron):
        def target(self, example, alpha=0):
            return alpha

    np.testing.assert_allclose(jd.sample(Clock(1), N=4, examples=3).targets, [0, 0.25, 0.5])


@pytest.mark.slow
def test_a_sample_tells_each_examples_task():
    tasks = jd.Tasks([steps([40], [1, 3]), steps([40], [0, 1])], similarity=0.5)
    stream = jd.sample(jd.SCM(1, activation="relu", tasks=tasks), N=25, examples=3000)
    assert not stream.tasks[:1000].any()
    assert abs(stream.tasks[1000:].mean() - 0.25) < 4.5 * (0.25 * 0.75 / 2000) ** 0.5
    fields = np.einsum("emn,en->em", np.reshape(stream.B, (2, 2, -1))[stream.tasks], stream.inputs)
    np.testing.assert_allclose(stream.targets, np.maximum(fields, 0).sum(axis=1), atol=1e-12)


@pytest.mark.slow
def test_runs_with_heads_go_on_align_and_come_back_from_a_file(tmp_path):
    options = {"N": 3000, "runs": 1024}
    whole = jd.simulate(HEADS, [0.1, 0.2], start=TWO_TASKS, **options)
    assert whole.readout.shape == (1024, 2, 2, 2)
    assert whole.to_xarray().readout.dims == ("run", "alpha", "task", "student")
    jd.save(jd.simulate(HEADS, [0.1], start=TWO_TASKS, **options), tmp_path / "runs.nc")
    first = jd.load(tmp_path / "runs.nc")
    rest = jd.simulate(first.model, [0.2], start=first, **options)
    np.testing.assert_allclose(rest.task_errors[:, 0], whole.task_errors[:, 1], rtol=1e-10)
    with pytest.raises(ValueError, match=r"Pass State\(R, Q\)"):
        jd.simulate(HEADS.replace(drift="rotation"), [0.2], start=first, **options)

    swapped = jd.State(TWO_TASKS.R[::-1], TWO_TASKS.Q[::-1, ::-1], readout=[[1, 2], [3, 4]])
    runs = jd.simulate(HEADS, [0, 0.01], start=swapped, **options)
    aligned = runs.aligned()
    np.testing.assert_allclose(aligned.R[0, 0], TWO_TASKS.R, atol=1e-12)
    np.testing.assert_array_equal(aligned.readout[0, 0], [[2, 1], [4, 3]])
    like = jd.integrate(HEADS, [0, 0.01], start=swapped)
    np.testing.assert_array_equal(aligned.aligned(to=like).R, runs.R)
    errors = jax.vmap(HEADS.error, (0, None))(aligned.final, 0.01)
    np.testing.assert_allclose([errors, aligned.error[:, 1]], [runs.error[:, 1]] * 2, rtol=1e-10)

    alone = HEADS.replace(**{"tasks.weights.1": 0})
    readout = jd.simulate(alone, [0.1], start=TWO_TASKS, **options).readout
    assert np.all(readout[:, 0, 1] == 1) and np.all(readout[:, 0, 0] != 1)
