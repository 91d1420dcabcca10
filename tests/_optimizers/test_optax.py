"""Optax's transformations on real vectors."""

import functools
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import approx, difference, rare, slow

import jaxdrift as jd
from jaxdrift._core.fields import with_fields
from jaxdrift._jobs import tiles

MODEL = jd.SCM(0.3, K=1, M=1, activation="linear", delta=0.1, gamma=0.05, noise_std=0.1)
ADAM = MODEL.replace(optimizer=optax.adam(1.0))
simulate = functools.partial(jd.simulate, N=8, runs=2, keep_weights=True)


def plain_loop(transformation, stream):
    W = stream.W  # of one student, so that the order of its axes does not matter
    state, update = transformation.init(W), jax.jit(transformation.update)
    for x, y in zip(np.asarray(stream.inputs), np.asarray(stream.targets), strict=True):
        change, state = update(-(y - np.asarray(W) @ x)[:, None] * x, state, W)
        W = (1 - 0.05 / 8) * np.asarray(W) + 0.3 / 8 * np.asarray(change)
    return W


@pytest.mark.parametrize(
    "transformation",
    [
        ADAM.optimizer,
        slow(optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), optax.lion(1.0)), 3)),
        rare(optax.sign_sgd(optax.linear_schedule(1.0, 0.1, 20))),
        rare(optax.inject_hyperparams(optax.adamw)(1.0, weight_decay=0.1)),
    ],
    ids=["adam", "batches of clipped lion", "scheduled signs", "injected adamw"],
)
def test_runs_and_replays_are_a_plain_loop(transformation):
    model, stream = MODEL.replace(optimizer=transformation), jd.sample(MODEL, N=8, examples=32)
    expected, runs = plain_loop(transformation, stream), simulate(model, [4])
    assert runs.engine == "weights"
    np.testing.assert_allclose(runs.W[0], expected, atol=1e-6)  # Optax's schedules are float32
    found = jd.replay(model, stream.inputs, stream.targets, scale=False, start=stream.W)
    np.testing.assert_allclose(found.W, runs.W[0], atol=1e-12)


def private(rate):
    return optax.contrib.dpsgd(rate, l2_norm_clip=0.5, noise_multiplier=0.0, key=0)


def private_by_example(rate):
    return optax.chain(optax.stateless(lambda g, _: g[None]), private(rate))


def clipped_by_unit(rate):
    return optax.chain(optax.adaptive_grad_clip(0.3), optax.sgd(rate))


def from_integers(rate):
    """Its state begins as two integers, and one gets its true type only in the second step."""

    def update(gradient, state, _):
        mean = 0.5 * state[0] + 0.3 * gradient
        return -rate * (mean + state[1]), (mean, state[0])

    return optax.GradientTransformation(lambda _: (0, 0), update)


def optax_loop(transformation_at, stream, decay=0.0):
    """Two erf students as Optax's layer of shape (inputs, units), and the loss of each row."""

    def predicting(state, layer):
        is_free = isinstance(state, optax.contrib.ScheduleFreeState)
        return optax.contrib.schedule_free_eval_params(state, layer) if is_free else layer

    def loss(layer, x, y):
        return (y - jnp.sum(jax.lax.erf(x @ layer / 2**0.5))) ** 2 / 2

    @jax.jit
    def step(alpha, layer, state, x, y):
        update, new = transformation_at(alpha).update(jax.grad(loss)(layer, x, y), state, layer)
        return (1 - decay) * layer + update, new, loss(predicting(state, layer), x, y)

    layer, losses = stream.W.T, []
    state = transformation_at(0.0).init(layer)
    for i, (x, y) in enumerate(zip(*map(np.asarray, (stream.inputs, stream.targets)), strict=True)):
        layer, state, found = step(i / len(x), layer, state, x, y)
        losses.append(found)
    return predicting(state, layer).T, losses


COMMITTEE = jd.SCM(0.4, delta=0.1, noise_std=0.1)


@functools.cache
def committee_stream():
    return jd.sample(COMMITTEE, N=8, examples=32)


def replay(model, rows=slice(None), start=None):
    stream = committee_stream()
    X, y = stream.inputs[rows], stream.targets[rows]
    return jd.replay(model, X, y, scale=False, start=stream.W if start is None else start)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (optax.contrib.schedule_free_sgd, {"b1": 0.8}),
        slow(optax.contrib.madgrad, {"momentum": 0.5}),
        slow(optax.fromage, {}),
        slow(optax.contrib.muon, {"ns_steps": 3}),
        slow(clipped_by_unit, {}),
        slow(private_by_example, {}),
        slow(from_integers, {}),
        rare(optax.contrib.prodigy, {"betas": (0.8, 0.9), "estim_lr0": 0.5}),
        rare(optax.rprop, {}),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_function_of_the_rate_gives_the_weights_of_optaxs_own_loop(function, keywords):
    model = COMMITTEE.replace(optimizer=jd.Optax(function, **keywords))
    W, losses = optax_loop(lambda _: function(np.float64(0.05), **keywords), committee_stream())
    found = replay(model)
    np.testing.assert_allclose(found.losses, losses, atol=1e-10)
    np.testing.assert_allclose(found.W, W, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [optax.contrib.schedule_free_sgd, rare(optax.contrib.muon), rare(optax.contrib.madgrad)],
)
def test_runs_have_the_weights_of_optaxs_own_loop_and_are_measured_there(function):
    runs = simulate(COMMITTEE.replace(optimizer=jd.Optax(function)), [4])
    W, _ = optax_loop(lambda _: function(np.float64(0.05)), committee_stream())
    np.testing.assert_allclose(runs.W[0], W, atol=1e-10)
    np.testing.assert_allclose(runs.Q[0, 0], W @ W.T, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [optax.contrib.muon, rare(clipped_by_unit), rare(from_integers)]
)
def test_a_ready_transformation_sees_optaxs_axes_and_keeps_its_state_whole(function):
    found = replay(COMMITTEE.replace(gamma=0.1, optimizer=function(1.0)))
    W, _ = optax_loop(lambda _: function(0.05), committee_stream(), decay=0.1 / 8)
    np.testing.assert_allclose(found.W, W, atol=1e-10)


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (optax.adamw, 0),
        (optax.fromage, 0.5),
        slow(lambda rate: optax.MultiSteps(clipped_by_unit(rate), 2), 0.5),
        slow(optax.adafactor, 0.5),
        slow(optax.contrib.dog, 0),
    ],
)
def test_a_replay_starts_at_zero_unless_the_steps_are_sized_by_the_weights(function, length):
    found = jd.replay(MODEL.replace(optimizer=jd.Optax(function)), [[1, 2]], [1], delay=1)
    assert (found.W**2).sum() == approx(length)


def test_a_first_state_that_only_takes_its_shape_from_the_weights_is_accepted():
    trace = optax.GradientTransformation(lambda W: 0 * W, lambda g, state, _: (-g, state + g))
    assert repr(jd.LVQ(1, optimizer=trace).optimizer) == "<Optax transformation>"


@pytest.mark.slow
def test_the_rate_and_the_keywords_follow_schedules():
    b1, eta = jd.schedules.linear([0, 3], [0.9, 0.2]), jd.schedules.steps([2], [0.4, 0.1])
    adam = jd.Optax(optax.adam, b1=0.9, b2=lambda alpha: 0.99 - alpha / 100)
    model = COMMITTEE.replace(eta=eta, optimizer=adam).replace(**{"optimizer.b1": b1})
    W, _ = optax_loop(lambda t: optax.adam(eta(t) / 8, b1(t), 0.99 - t / 100), committee_stream())
    np.testing.assert_allclose(replay(model).W, W, atol=1e-10)
    np.testing.assert_allclose(simulate(model, [4]).W[0], W, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, rare(2)])
def test_going_on_takes_the_new_values_of_injected_hyperparameters(batch):
    def model(make, momentum):
        inner = make(1.0, momentum=momentum)
        return COMMITTEE.replace(optimizer=optax.MultiSteps(inner, batch) if batch > 1 else inner)

    def in_halves(make):
        first = replay(model(make, 0.9), slice(16))
        return replay(model(make, 0.25), slice(16, None), first).W

    injected = optax.inject_hyperparams(optax.sgd)
    np.testing.assert_allclose(in_halves(injected), in_halves(optax.sgd), atol=1e-12)


FREE = COMMITTEE.replace(optimizer=jd.Optax(optax.contrib.schedule_free_sgd, b1=0.8))


def test_keywords_are_fields_that_compile_nothing(caplog):
    replay(FREE)
    with jax.log_compiles():
        other = replay(FREE.replace(**{"optimizer.b1": 1, "eta": 0.2}))
    assert "ompiling" not in caplog.text
    assert other.loss != replay(FREE).loss
    assert "optimizer=Optax(schedule_free_sgd, b1=1)" in repr(other)

    mixed = jd.Optax(optax.contrib.muon, weight_decay=0, ns_steps=3, ns_coeffs=(3.0, -4, 2))
    paths = [path for path in jd.LVQ(1, optimizer=mixed).paths() if "optimizer" in path]
    assert [path.split(".")[1] for path in paths] == [*["ns_coeffs"] * 3, "weight_decay"]
    assert repr(pickle.loads(pickle.dumps(mixed))) == repr(mixed)


def test_a_saved_result_names_its_optimiser_and_goes_on(tmp_path):
    jd.save(replay(FREE, slice(16)), tmp_path / "first.nc")
    first = jd.load(tmp_path / "first.nc")
    assert "<schedule_free_sgd(b1=0.8)>" in repr(first.model)
    np.testing.assert_allclose(replay(FREE, slice(16, None), first).W, replay(FREE).W, atol=1e-14)

    other = replay(FREE.replace(**{"optimizer.b1": 0.5}))
    plain = with_fields(other, model=COMMITTEE.replace(optimizer=jd.Optax(optax.sgd)))
    labels = jd.plot.curves(first, other, plain).get_legend_handles_labels()[1]
    learners = [x for x in labels if "previous" not in x and "running mean" not in x]
    assert [label.rpartition(", ")[0] for label in learners] == [
        r"schedule_free_sgd, $\beta_1$ = 0.8",
        r"schedule_free_sgd, $\beta_1$ = 0.5",
        "sgd",
    ]


@pytest.mark.slow
def test_keywords_are_swept_and_tuned():
    def loss(model):
        return replay(model).loss

    model = COMMITTEE.replace(eta=0.1, optimizer=jd.Optax(optax.sgd, momentum=0.5))
    line = jd.sweep(loss, model, {"optimizer.momentum": np.linspace(0, 0.99, 100)}).value
    assert line[50] == approx(loss(model), rel=1e-10)
    best = jd.optimize(model, "optimizer.momentum", objective=loss, scan=False)
    assert 0 < best.params["optimizer.momentum"] < 0.99
    assert 0 <= line.min() - float(best.value) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "keyword"),
    [rare(optax.contrib.schedule_free_adamw, "b1"), (optax.contrib.madgrad, "momentum")],
)
def test_keywords_have_derivatives_also_beside_a_constant_column(function, keyword):
    X = np.random.default_rng(0).normal(size=(50, 4)) * [1, 1, 1, 0]

    def loss(model):
        return jd.replay(model, X, X[:, 0] + X[:, 1]).loss

    model = MODEL.replace(optimizer=jd.Optax(function, **{keyword: 0.8}))
    gradient = jax.grad(loss)(model).parameters()
    for path in "eta", f"optimizer.{keyword}":
        assert gradient[path] == approx(difference(loss, model, path), rel=1e-5)


@pytest.mark.slow
@pytest.mark.rare
def test_sgd_is_plain_descent_also_for_prototypes_and_on_a_table():
    table = np.random.default_rng(0).normal(size=(30, 8))
    for model, options in (jd.LVQ(1, delta=0.1, gamma=0.1), {}), (MODEL, {"data": table}):
        plain, sgd = (
            simulate(model.replace(optimizer=x), [4], **options) for x in (None, optax.sgd(1.0))
        )
        np.testing.assert_allclose(sgd.W, plain.W, atol=1e-12)


def test_runs_go_on_exactly_from_a_file_that_holds_no_code(tmp_path):
    jd.save(simulate(ADAM, [2]), tmp_path / "runs.nc")
    loaded = jd.load(tmp_path / "runs.nc")
    np.testing.assert_array_equal(simulate(ADAM, [4], start=loaded).W, simulate(ADAM, [4]).W)
    with pytest.raises(TypeError, match="placeholder"):
        simulate(loaded.model, [4], start=loaded)
    for other in None, optax.sgd(1.0, momentum=0.9):
        with pytest.raises(ValueError, match="another kind of optimiser"):
            simulate(MODEL.replace(optimizer=other), [4], start=loaded)


@pytest.mark.slow
def test_a_state_is_known_by_its_names_and_keeps_its_keys_when_aligned():
    noisy = optax.add_noise(0.1, 0, key=0)
    runs = simulate(MODEL.replace(optimizer=optax.chain(noisy, optax.rmsprop(1.0))), [1])
    same_shapes = optax.chain(noisy, optax.sgd(1.0, momentum=0.9))
    with pytest.raises(ValueError, match="another kind of optimiser"):
        simulate(MODEL.replace(optimizer=same_shapes), [2], start=runs)
    before, after = (x.carry.optax_state["1_random_key"] for x in (runs, runs.aligned()))
    np.testing.assert_array_equal(before, after)
    assert len(np.unique(before, axis=0)) == len(before) > 1


def test_a_checkpoint_resumes_exactly_and_knows_the_hyperparameters(tmp_path, monkeypatch):
    whole, path, advance = simulate(ADAM, [2, 4]), tmp_path / "saved", tiles.Tile.advance

    def interrupted(self):
        if self._position > 10:
            raise KeyboardInterrupt
        return advance(self)

    with monkeypatch.context() as patch:
        patch.setattr(tiles, "_SEGMENT_NANOSECONDS", 1)
        patch.setattr(tiles, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(tiles.Tile, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            simulate(ADAM, [2, 4], checkpoint=path)
    other, copy = MODEL.replace(optimizer=optax.adam(1.0, b1=0.5)), tmp_path / "copy"
    with pytest.warns(UserWarning, match="computes something else.*computed anew"):
        anew = simulate(other, [2, 4], checkpoint=shutil.copy(path, copy))
    np.testing.assert_array_equal(anew.W, simulate(other, [2, 4]).W)
    np.testing.assert_array_equal(simulate(ADAM, [2, 4], checkpoint=path).W, whole.W)


@pytest.mark.slow
def test_each_run_has_its_own_random_keys():
    noisy = MODEL.replace(optimizer=optax.add_noise(1.0, 0, key=0))
    first, second = simulate(noisy, [1]).carry.optax_state["1_random_key"]
    assert first.tolist() != second.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("verb", "batch"), [("replay", 2), rare("replay", 1), ("simulate", 1)])
def test_hyperparameters_have_the_derivatives_of_differences(verb, batch):
    X = np.random.default_rng(0).normal(size=(50, 4)) * [1, 1, 1, 0]  # Adam's ν stays 0 in one

    def error(b1, eta=0.3):
        adam = optax.chain(optax.clip_by_global_norm(3), optax.adam(1.0, b1))
        adam = optax.MultiSteps(adam, batch, accumulator_dtype=float) if batch > 1 else adam
        model = MODEL.replace(eta=eta, optimizer=adam)
        found = jd.replay(model, X, X[:, 0] + X[:, 1]) if verb == "replay" else simulate(model, [3])
        return found.error.mean()

    low, high, less, more = jax.vmap(error)(
        0.8 + 1e-6 * np.array([-1, 1, 0, 0]), 0.3 + 1e-6 * np.array([0, 0, -1, 1])
    )
    slopes = jax.grad(error, (0, 1))(0.8, 0.3)
    assert slopes == (approx((high - low) / 2e-6, rel=1e-5), approx((more - less) / 2e-6, rel=1e-5))


@pytest.mark.slow
def test_transformations_are_swept_and_signs_have_no_derivatives():
    def error(model):
        return simulate(model, [4]).error.mean()

    batches = optax.MultiSteps(optax.sign_sgd(1.0), 100)
    grid = jd.sweep(error, MODEL, {"optimizer": [ADAM.optimizer, optax.sgd(1.0)]})
    np.testing.assert_allclose(grid.value, [error(ADAM), error(MODEL)], rtol=1e-10)
    with pytest.raises(TypeError, match="its optimizer jumps"):
        jax.eval_shape(jax.grad(lambda x: error(MODEL.replace(eta=x, optimizer=batches))), 0.3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.asymptote(ADAM), r"RMSprop\(memory\) stands for Adam"),
        (lambda: ADAM.flow(ADAM.start()), "needs real vectors"),
        (lambda: jd.simulate(ADAM, [1], N=100, engine="overlaps"), "weights engine"),
        (lambda: jd.LVQ(1, optimizer=optax.lbfgs()), "line search.*value_fn"),
        (lambda: jd.LVQ(1, optimizer=optax.adam), r"jd.Optax\(optax.adam\)"),
        (lambda: jd.LVQ(1, optimizer=optax.contrib.madgrad(1.0)), "jd.Optax"),
        (lambda: jd.LVQ(1, optimizer=optax.contrib.schedule_free_sgd(1.0)), "jd.Optax"),
        (lambda: jd.LVQ(1, optimizer=private(1.0)), "shape of the gradient"),
        (lambda: jd.Optax(private), "shape of the gradient"),
        (lambda: jd.Optax(optax.lbfgs), "line search"),
        (lambda: jd.Optax(optax.adam(1.0)), "function of the learning rate"),
        (lambda: jd.Optax(optax.adam, beta=0.9), "learning_rate, b1, b2.*'beta'"),
        (lambda: jd.Optax(optax.adam, learning_rate=0.1), "the model's eta"),
        (lambda: jd.Optax(optax.adam, b1=1.5), r"b1 must be in \[0, 1\]"),
        (lambda: jd.Optax(lambda rate: rate), "must return an Optax transformation"),
        (lambda: jd.Optax(lambda rate, c: optax.sgd(rate if c else 1), c=0.5), "partial"),
        (lambda: jd.asymptote(MODEL.replace(optimizer=jd.Optax(optax.adam))), "real vectors"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
