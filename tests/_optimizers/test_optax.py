"""Optax's transformations on real vectors."""

import functools

import jax
import numpy as np
import optax
import pytest
from helpers import approx, rare, slow

import jaxdrift as jd
from jaxdrift._jobs import tile, tiles

MODEL = jd.SCM(0.3, K=1, M=1, activation="linear", delta=0.1, gamma=0.05, noise_std=0.1)
ADAM = MODEL.replace(optimizer=optax.adam(1.0))
simulate = functools.partial(jd.simulate, N=8, runs=2, keep_weights=True)


def plain_loop(transformation, stream):
    W = stream.W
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
    before, after = (x.resume.carry.optax_state["1_random_key"] for x in (runs, runs.aligned()))
    np.testing.assert_array_equal(before, after)
    assert len(np.unique(before, axis=0)) == len(before) > 1


def test_a_checkpoint_resumes_exactly_and_knows_the_hyperparameters(tmp_path, monkeypatch):
    whole, path, advance = simulate(ADAM, [2, 4]), tmp_path / "saved", tile.Tile.advance

    def interrupted(self):
        if self._position > 10:
            raise KeyboardInterrupt
        return advance(self)

    with monkeypatch.context() as patch:
        patch.setattr(tile, "_SEGMENT_NANOSECONDS", 1)
        patch.setattr(tiles, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(tile.Tile, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            simulate(ADAM, [2, 4], checkpoint=path)
    with pytest.raises(ValueError, match="another study"):
        simulate(MODEL.replace(optimizer=optax.adam(1.0, b1=0.5)), [2, 4], checkpoint=path)
    np.testing.assert_array_equal(simulate(ADAM, [2, 4], checkpoint=path).W, whole.W)


@pytest.mark.slow
def test_each_run_has_its_own_random_keys():
    noisy = MODEL.replace(optimizer=optax.add_noise(1.0, 0, key=0))
    first, second = simulate(noisy, [1]).resume.carry.optax_state["1_random_key"]
    assert first.tolist() != second.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("verb", "batch"), [("replay", 2), rare("replay", 1), rare("simulate", 1)])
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
        (lambda: jd.LVQ(1, optimizer=optax.adam), r"optax.adam\(1.0\)"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
