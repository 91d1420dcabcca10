"""Learning from a user's own labelled stream."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from helpers import Perceptron, approx, difference, rare, slow
from river import datasets, linear_model, optim, preprocessing

import jaxdrift as jd

# Most tests share these shapes, and so their programs.
ROWS, N = 300, 6
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, N)) * np.arange(1, N + 1) + 3
VALUES = X[:, 0] - X[:, 1] / 2 + 0.3 * RNG.normal(size=ROWS)
LABELS = np.where(np.median(VALUES) < VALUES, "up", "down")
SOFTMAX = jd.Softmax(0.5, gamma=0.01, threshold_eta=0.1)
LMS = jd.SCM(0.2, K=1, M=1, activation="linear", gamma=0.01, threshold_eta=0.1)


def by_river(learner, stream):
    scaler, answers = preprocessing.StandardScaler(), []
    for x, y in stream:
        scaler.learn_one(x)
        answers.append(learner.predict_one(x := scaler.transform_one(x)))
        learner.learn_one(x, y)
    table = pandas.DataFrame([x for x, _ in stream])
    return table, [y for _, y in stream], answers, [learner.weights[name] for name in table]


def test_logistic_regression_is_rivers():
    peer = linear_model.LogisticRegression(optim.SGD(0.1), intercept_lr=0.01)
    X, y, answers, weights = by_river(peer, datasets.Phishing())
    found = jd.replay(jd.Softmax(0.45, threshold_eta=0.045), X, y)
    assert found.predictions.tolist() == answers
    assert 1 - found.error == approx(0.8896, abs=1e-12)
    np.testing.assert_allclose(found.W[1] - found.W[0], weights, atol=1e-13)
    assert found.thresholds[0] - found.thresholds[1] == approx(peer.intercept, abs=1e-13)
    assert found.baseline == approx(np.mean(np.diff(y)))


@pytest.mark.slow
def test_least_mean_squares_is_rivers():
    """River descends (y − ŷ)², which is twice our loss."""
    peer = linear_model.LinearRegression(optim.SGD(0.005), intercept_lr=0.1)
    X, y, answers, weights = by_river(peer, datasets.TrumpApproval())
    found = jd.replay(LMS.replace(eta=0.06, gamma=0, threshold_eta=1.2), X, y)
    np.testing.assert_allclose(found.predictions, answers, atol=1e-9)
    np.testing.assert_allclose(found.W[0], weights, atol=1e-9)
    assert found.error == approx(np.mean((np.array(y) - answers) ** 2) / 2)
    assert found.baseline == approx(np.mean(np.diff(y) ** 2) / 2)


def plain_lms(X, y, delay, eta=lambda alpha: 0.2):
    """The twin of `replay` for LMS from zero: its predictions, its student and the scaled rows."""
    moments = [(X[: t + 1].mean(axis=0), X[: t + 1].std(axis=0)) for t in range(len(X))]
    rows = [(x - mean) / np.where(sd > 0, sd, 1) for x, (mean, sd) in zip(X, moments, strict=True)]
    w, theta, answers = np.zeros(N), 0.0, []
    for t, x in enumerate(rows):
        answers.append(w @ x - theta)
        if (old := t - delay) >= 0:
            a = y[old] - (w @ rows[old] - theta)
            w, theta = (1 - 0.01 / N) * w + eta(old / N) / N * a * rows[old], theta - 0.1 / N * a
    return answers, lambda x: (x - moments[-1][0]) / moments[-1][1] @ w - theta


@pytest.mark.parametrize("delay", [7, slow(0), rare(1000)])
def test_a_delay_a_schedule_and_held_out_rows_are_those_of_a_plain_loop(delay):
    model, test = LMS.replace(eta=jd.schedules.linear([0, 40], [0.4, 0.1])), (X[:9] + 1, VALUES[:9])
    found = jd.replay(model, X, VALUES, delay=delay, test=test)
    answers, last = plain_lms(X, VALUES, delay, lambda t: np.interp(t, [0, 40], [0.4, 0.1]))
    np.testing.assert_allclose(found.predictions, answers, atol=1e-12)
    np.testing.assert_allclose(found.losses, (VALUES - answers) ** 2 / 2, atol=1e-12)
    assert found.test_error == approx(np.mean((test[1] - last(test[0])) ** 2) / 2, rel=1e-10)


@pytest.mark.parametrize("delay", [0, 3])
def test_nothing_looks_ahead(delay):
    before = jd.replay(SOFTMAX, X, LABELS, delay=delay)
    for row in np.random.default_rng(1).integers(5, ROWS - 10, 5):
        inputs, labels = X.copy(), LABELS.copy()
        inputs[row:] *= 50
        changed = jd.replay(SOFTMAX, inputs, LABELS, delay=delay)
        np.testing.assert_array_equal(changed.losses[:row], before.losses[:row])
        assert changed.losses[row] != before.losses[row]

        labels[row] = "up" if labels[row] == "down" else "down"
        changed = jd.replay(SOFTMAX, X, labels, delay=delay)
        assert changed.predictions[row] == before.predictions[row]
        differing = np.flatnonzero(changed.losses != before.losses)
        assert differing[:2].tolist() == [row, row + delay + 1]


def test_a_stream_in_pieces_and_through_a_file_is_the_whole_stream(tmp_path):
    whole = jd.replay(SOFTMAX, X, LABELS, delay=3)
    jd.save(jd.replay(SOFTMAX, X[:150], LABELS[:150], delay=3), tmp_path / "first.nc")
    first = jd.load(tmp_path / "first.nc")
    second = jd.replay(first.model, X[150:], LABELS[150:], start=first)
    np.testing.assert_array_equal(np.append(first.losses, second.losses), whole.losses)
    np.testing.assert_array_equal(second.W, whole.W)
    np.testing.assert_array_equal(np.append(first.baselines, second.baselines), whole.baselines)
    assert second.baseline == approx(np.mean(LABELS[150:] != LABELS[146:-4]))
    assert second.to_xarray().predictions.sel(row=200) == whole.predictions[200]
    with pytest.raises(ValueError, match="scale must be True and delay 3"):
        jd.replay(SOFTMAX, X, LABELS, start=first, delay=0)


@pytest.mark.slow
def test_pieces_shorter_than_the_delay_go_on_with_a_schedule_and_an_optimiser():
    model = SOFTMAX.replace(eta=jd.schedules.steps([1], [1, 0.3]), optimizer=jd.Momentum(0.5))
    replay, found = functools.partial(jd.replay, model, labels=["down", "up"], delay=3), None
    for first in range(0, 16, 2):
        found = replay(X[first : first + 2], LABELS[first : first + 2], start=found)
    np.testing.assert_allclose(found.W, replay(X[:16], LABELS[:16]).W, rtol=1e-14)


@pytest.mark.parametrize(
    "model",
    [
        jd.LVQ(1, delta=0.1, gamma=0.05, optimizer=jd.Averaging(2, pull=0.1)),
        slow(jd.SCM(0.5, delta=0.1, noise_std=0.2, readout_eta=0.1, optimizer=jd.Momentum(0.5))),
        rare(jd.Softmax(1, clusters=(3, 5, 5, 9), label_noise=0.2, optimizer=jd.Spherical())),
        rare(jd.Prototypes(jd.schedules.steps([3], [1, 0.2]), labels=(0, 0, 1))),
    ],
    ids=lambda model: type(model).__name__,
)
def test_the_stream_of_a_run_repeats_that_run(model):
    stream = jd.sample(model, N=10, examples=60, seed=3, alphas=[0, 6])
    run = jd.simulate(model, [6], N=10, seed=3, engine="weights", keep_weights=True)
    found = jd.replay(model, stream.inputs, stream.targets, scale=False, start=stream.W)
    np.testing.assert_allclose(found.W, run.W[0], atol=1e-12)


def test_rows_are_visited_in_the_order_given():
    rows = np.random.default_rng(2).integers(ROWS, size=ROWS)
    found, expected = (
        jd.replay(SOFTMAX, X, LABELS, rows=rows),
        jd.replay(SOFTMAX, X[rows], LABELS[rows]),
    )
    np.testing.assert_array_equal(found.losses, expected.losses)


def test_constant_columns_and_huge_offsets_change_nothing():
    plain = np.round(X * 64) / 64  # exact beside the offset
    plain[:, 2] = 0
    found = jd.replay(SOFTMAX, plain + np.array([1e12, 0, 0.1, -1e9, 0, 0]), LABELS)
    np.testing.assert_array_equal(found.losses, jd.replay(SOFTMAX, plain, LABELS).losses)


@pytest.mark.parametrize(("dtype", "count"), [(np.float64, 300), (np.float32, 10)])
def test_a_column_that_varies_by_rounding_alone_is_constant(dtype, count):
    shares = np.random.default_rng(3).dirichlet(np.ones(count), ROWS).astype(dtype)
    sums = 37 * shares.cumsum(axis=1)[:, -1]
    assert np.ptp(sums) > 0

    def replay(column):
        table = pandas.DataFrame(X).assign(sums=column).drop(columns=2)
        return jd.replay(LMS, table, VALUES, test=(table[:9].astype(float) + 1e-4, VALUES[:9]))

    found, expected = replay(sums), replay(0.0)
    assert (found.error, found.test_error) == (expected.error, expected.test_error)
    assert replay(1e-30 * X[:, 2]).error == approx(replay(X[:, 2]).error, rel=1e-12)


# Each optimiser with the power of y's unit that its η has.
WITH_UNITS = [
    (None, 0),
    (jd.RMSprop(2, epsilon=0), 1),
    slow(jd.Feedback(2, power=0.25), -0.5),
    slow(jd.Averaging(2), 0),
]


@pytest.mark.parametrize(("optimizer", "power"), WITH_UNITS)
def test_a_linear_unit_depends_on_neither_the_unit_of_y_nor_its_world(optimizer, power):
    model, rng = LMS.replace(eta=0.1, optimizer=optimizer), np.random.default_rng(4)
    expected = jd.replay(model, X, VALUES).predictions
    for unit in 10 ** rng.uniform(-9, 9, 5):
        other = model.replace(eta=0.1 * unit**power, noise_std=rng.uniform(), delta=rng.uniform())
        found = jd.replay(other, X, unit * VALUES, seed=rng.integers(99))
        np.testing.assert_allclose(found.predictions / unit, expected, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "targets", "world"),
    [
        (SOFTMAX.replace(optimizer=jd.RMSprop(2)), LABELS, {"offset": 3, "priors": [0.1, 0.9]}),
        (jd.LVQ(1, optimizer=jd.Feedback(2, 0.5)), LABELS, {"offset": 3, "variances": [2, 1]}),
        (jd.SCM(0.1, optimizer=jd.RMSprop(2)), VALUES, {"M": 3, "teacher_readout": [3, 2, 1]}),
    ],
    ids=["Softmax", "LVQ", "SCM"],
)
def test_an_optimisers_numbers_come_from_the_stream_alone_also_in_pieces(model, targets, world):
    whole, found = jd.replay(model, X[:20], targets[:20], delay=6), None
    for piece in np.arange(20).reshape(4, 5):  # the first learns nothing, and a memory is 12 rows
        options = {"start": found, "delay": 6, "labels": whole.labels}
        found = jd.replay(model.replace(**world), X[piece], targets[piece], **options)
    np.testing.assert_allclose(found.W, whole.W, atol=1e-13)


def test_feedback_follows_the_mean_loss_until_a_memory_has_passed():
    model = LMS.replace(eta=0.002, gamma=0, threshold_eta=0, optimizer=jd.Feedback(2.1, 0.5))
    found, w, running = jd.replay(model, X, VALUES, scale=False), np.zeros(N), VALUES[0] ** 2 / 2
    for count, (x, y) in enumerate(zip(X, VALUES, strict=True), 1):
        miss = y - w @ x
        w = w + 0.002 / N * running**0.5 * miss * x
        running += (miss**2 / 2 - running) / min(count, 2.1 * N)
    np.testing.assert_allclose(found.W[0], w, atol=1e-12)
    assert found.running_loss == approx(running, rel=1e-12)


@pytest.mark.parametrize(
    "model",
    [jd.SCM(0, K=3), slow(jd.SCM(0, K=1, M=1, activation="linear", optimizer=jd.Spherical()))],
    ids=["committee", "spherical"],
)
def test_students_that_need_a_length_have_the_overlaps_of_the_models_start(model):
    W, other = (jd.replay(model, X, VALUES, seed=seed).W for seed in (0, 1))
    np.testing.assert_allclose(W @ W.T, model.start().Q, atol=1e-12)
    assert not np.allclose(W, other)


def test_a_sweep_equals_single_calls_and_marks_what_diverges():
    grid = jd.sweep(lambda m: jd.replay(m, X, VALUES).error, LMS, {"eta": [0.1, 0.5, 500]})
    assert grid.status.values.tolist() == [0, 0, jd.Status.diverged]
    assert grid.value[1] == approx(jd.replay(LMS.replace(eta=0.5), X, VALUES).error, rel=1e-12)
    with pytest.warns(RuntimeWarning, match="diverged"):
        lost = jd.replay(LMS.replace(eta=500), X, VALUES)
    assert lost.status == jd.Status.diverged
    assert np.isfinite(lost.losses[0])
    assert np.isnan([lost.error, lost.losses[-1], lost.predictions[-1], lost.W[0, 0]]).all()


@pytest.mark.slow
def test_a_batch_of_errors_keeps_nothing_for_each_row_and_setting():
    inputs, labels = np.tile(X, (100, 1)), np.tile(LABELS, 100)
    errors = jax.vmap(lambda eta: jd.replay(SOFTMAX.replace(eta=eta), inputs, labels).error)
    program = jax.jit(errors).lower(np.ones(512)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 512 * len(inputs)  # an eighth of that


@pytest.mark.custom_rules
@pytest.mark.slow
def test_derivatives_are_those_of_differences_and_a_failed_member_keeps_to_itself():
    def loss(model):
        return jd.replay(model, X, VALUES, delay=2).losses.mean()

    def total(etas):
        return jax.vmap(lambda eta: loss(LMS.replace(eta=eta)))(etas).sum()

    gradient = jax.grad(loss)(LMS)
    for path in "eta", "gamma", "threshold_eta":
        assert gradient.parameters()[path] == approx(difference(loss, LMS, path), rel=1e-6)
    good, bad = jax.grad(total)(np.array([0.2, 500]))
    assert good == approx(gradient.eta, rel=1e-9)
    assert np.isnan(bad)


def test_jumps_have_no_derivatives():
    with pytest.raises(TypeError, match="replay has no derivatives for this LVQ"):
        jax.eval_shape(jax.grad(lambda eta: jd.replay(jd.LVQ(eta), X, LABELS).loss), 1.0)


@pytest.mark.slow
def test_optimize_finds_the_least_loss_of_a_sweep_and_refuses_the_share_of_wrong_labels():
    def loss(model):
        return jd.replay(model, X, LABELS).losses.mean()

    best = jd.optimize(SOFTMAX, "eta", objective=loss)
    line = jd.sweep(loss, SOFTMAX, {"eta": np.geomspace(0.1, 30, 128)}).value
    assert 0 <= line.min() - float(best.value) < 1e-4
    assert np.isnan(
        jax.grad(lambda x: jd.replay(SOFTMAX.replace(eta=x), X, LABELS).errors[9:].mean())(0.5)
    )
    with pytest.raises(jd.SolveError, match="wrong labels"):
        jd.optimize(SOFTMAX, "eta", objective=lambda m: jd.replay(m, X, LABELS).error)


class Hinge(jd.AbstractModel):
    """A learner for streams alone, which knows of no teachers."""

    def start(self):
        return jd.State([[0]], [[1]])

    def step(self, example, state, alpha):
        return jd.Step(a=(2 * example.target - 1) * (self.loss(example, state, alpha) > 0))

    def loss(self, example, state, alpha):
        return jnp.maximum(0, 1 - (2 * example.target - 1) * example.h[0])

    def predict(self, example, state, alpha):
        return example.h[0] > 0


class Peeking(Hinge):
    def predict(self, example, state, alpha):
        return example.target > 0


def test_a_users_classifier_is_its_plain_loop():
    found, w, answers = jd.replay(Hinge(0.3), X, LABELS, scale=False, start=[X[0]]), X[0], []
    for x, sign in zip(X, np.where(LABELS == "up", 1, -1), strict=True):
        answers.append("up" if w @ x > 0 else "down")
        w = w + 0.3 / N * sign * x * (sign * w @ x < 1)
    assert found.predictions.tolist() == answers
    np.testing.assert_allclose(found.W[0], w, atol=1e-12)


@pytest.mark.slow
def test_a_learner_without_teachers_is_swept_and_a_checkpoint_notices_its_new_answers(tmp_path):
    class Biased(Hinge):
        def predict(self, example, state, alpha):
            return example.h[0] > bias

    def errors():
        options = {"X": X, "y": LABELS, "checkpoint": tmp_path / "sweep"}
        return jd.sweep(jd.replay, Biased(1), {"eta": [0.3, 1]}, **options).error

    bias = 0
    assert errors()[0] == approx(jd.replay(Hinge(0.3), X, LABELS).error)
    bias = 1
    with pytest.warns(UserWarning, match="computes something else.*computed anew"):
        assert errors()[0] == approx(jd.replay(Biased(0.3), X, LABELS).error)
    with pytest.raises(TypeError, match="must define target"):
        jd.sweep(jd.simulate, Hinge(1), {"eta": [1]}, alphas=[1], N=20)


class Signed(Hinge):
    def predict(self, example, state, alpha):
        return jnp.where(example.h[0] > 0, 1, -1)


def test_a_subclass_that_changes_the_label_changes_the_target():
    class Flipped(jd.Prototypes):
        def step(self, example, state, alpha=0):
            return super().step(example._replace(label=1 - example.label), state, alpha)

    example = jd.Example(jnp.array([1.0, 0]), jnp.zeros(2), jnp.int32(0), jnp.zeros(0), 0)
    assert Flipped(1).step(example, Flipped(1).start()).a.tolist() == [-1, 0]


class Guessing(Perceptron):
    def predict(self, example, state, alpha):
        return example.h[0] > 0


TABLE = pandas.DataFrame(X, columns=list("abcdef"))


def spoilt(table, row, column, value):
    table = table.astype(object if isinstance(value, str) else float)
    table.loc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("model", "inputs", "targets", "options", "message"),
    [
        (SOFTMAX, spoilt(TABLE, 7, "c", np.inf), LABELS, {}, "row 7, column 'c' is infinite"),
        (SOFTMAX, spoilt(TABLE, 8, "b", "?"), LABELS, {}, "'b' holds numbers, but row 8 has"),
        (SOFTMAX, X, [*LABELS[:-1], None], {}, "row 299 .* has none"),
        (SOFTMAX, X, LABELS[1:], {}, "300 rows of X, got 299"),
        (SOFTMAX, TABLE, pandas.Series(LABELS)[::-1], {}, "same index, but row 0"),
        (SOFTMAX, TABLE.assign(g=LABELS == "up"), LABELS, {}, "column 'g' of X is that target"),
        (LMS, TABLE, TABLE.d, {}, "column 'd' of X is that target"),
        (LMS, X, LABELS, {}, "labels need a classifier"),
        (jd.LVQ(1), X, np.arange(ROWS) % 3, {}, r"use Softmax\(eta\) or Prototypes"),
        (SOFTMAX.replace(priors=[1, 2]), X, np.arange(ROWS) % 3, {}, "has 2 labels, and y has 3"),
        (SOFTMAX, X, LABELS, {"epochs": 0}, "epochs"),
        (jd.LVQ(1), TABLE, LABELS, {"start": TABLE[:2]}, 'scaled units. Pass start="rows"'),
        (LMS, X, VALUES, {"start": "rows"}, "needs students with labels"),
        (jd.LVQ(1), X, LABELS, {"start": "rows", "delay": 999}, "needs 1 rows with the label"),
        (SOFTMAX, X, VALUES, {}, "for numbers use SCM"),
        (SOFTMAX, X, LABELS, {"rows": [0, ROWS]}, r"rows\[1\] = 300"),
        (SOFTMAX, X, LABELS, {"delay": -1}, "delay"),
        (SOFTMAX, X, LABELS, {"start": np.ones((2, 5))}, r"\(2, 6\)"),
        (SOFTMAX, X, LABELS, {"test": (X[:1], ["flat"])}, "has 'flat'"),
        (SOFTMAX, TABLE, LABELS, {"test": (TABLE[list("bacdef")], LABELS)}, "in their order"),
        (Guessing(1), X, LABELS, {}, "step reads the teachers, through example.b"),
        (Hinge(1), X, np.arange(ROWS) % 3, {}, "has 2 labels, and y has 3"),
        (Signed(1), X, LABELS, {}, "none of the labels"),
        (Peeking(1), X, LABELS, {}, "predict reads the target"),
    ],
)
def test_bad_input_is_refused_with_its_place(model, inputs, targets, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.replay(model, inputs, targets, **options)


def test_simulate_sends_a_labelled_table_to_replay():
    with pytest.raises(TypeError, match="use replay"):
        jd.simulate(LMS, [1], data=(X, VALUES))
