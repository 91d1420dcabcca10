"""Dropout in the SCM."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from helpers import START, approx, assert_follow_the_theory, random_state, rare, slow

import jaxdrift as jd

MODEL = jd.SCM(0.8, delta=0.01, noise_std=0.2, dropout=0.3)


def test_the_curve_has_its_reference_values_and_is_saved(tmp_path):
    curve = jd.integrate(MODEL, [5, 30], start=START)
    np.testing.assert_allclose(curve.error, [0.061834115, 0.041783096], rtol=1e-7)
    jd.save(curve, tmp_path / "curve.nc")
    assert jd.load_model(tmp_path / "curve.nc").dropout == 0.3
    assert xarray.load_dataset(tmp_path / "curve.nc").attrs["jaxdrift_format"] == 4


@pytest.mark.parametrize(
    ("activation", "K", "thresholds"),
    [
        ("erf", 3, False),
        ("linear", 3, True),
        slow("relu", 3, False),
        rare(jax.nn.leaky_relu, 2, True),
        rare("erf", 5, False),
    ],
)
def test_the_averages_are_the_mean_over_all_masks(activation, K, thresholds):
    """A student that is left out acts as one whose readout is 0, and which learns nothing."""
    model = MODEL.replace(
        activation=activation, K=K, readout_eta=0.4, threshold_eta=0.2 * thresholds
    )
    R, Q, u = (plain := random_state(0, K, 2)).R, plain.Q, np.linspace(0.5, 1.5, K)
    more = {"thresholds": np.linspace(-0.3, 0.4, K)} if thresholds else {}
    masks = np.array(list(itertools.product([0, 1], repeat=K)))

    def of_mask(mask):
        found = model.replace(dropout=0).averages(jd.State(R, Q, readout=mask * u, **more))
        return found._replace(extras=found.extras | {"readout": mask * found.extras["readout"]})

    each = jax.jit(lambda: jax.lax.map(of_mask, masks))()
    chances = np.where(masks, 0.7, 0.3).prod(axis=1)
    found = jax.jit(lambda: model.averages(jd.State(R, Q, readout=u, **more)))()
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(each), strict=True):
        np.testing.assert_allclose(ours, np.tensordot(chances, theirs, 1), atol=1e-12)
    scaled = model.replace(dropout=0).error(jd.State(R, Q, readout=0.7 * u, **more))
    assert model.error(jd.State(R, Q, readout=u, **more)) == approx(scaled, rel=1e-12)


@pytest.mark.parametrize(
    "model",
    [
        rare(MODEL.replace(readout_eta=0.3)),
        rare(MODEL.replace(activation="relu", dropout=jd.schedules.linear([0, 2], [0, 0.6]))),
    ],
)
def test_runs_follow_the_theory(model):
    assert_follow_the_theory(model, model.replace(dropout=0.2), START)


def test_runs_have_the_reference_values():
    errors = jd.simulate(MODEL, [5], N=1000, runs=256, start=START).error
    assert abs(errors.mean() - 0.061834115) < 4 * errors.std() / 16 < 0.002


@pytest.mark.slow
def test_a_replay_repeats_the_masks_of_a_run_and_predicts_with_all_students():
    stream = jd.sample(MODEL, N=10, examples=60, seed=3)
    run = jd.simulate(MODEL, [6], N=10, seed=3, keep_weights=True)
    found = jd.replay(MODEL, stream.inputs, stream.targets, scale=False, start=stream.W, seed=3)
    np.testing.assert_allclose(found.W, run.W[0], atol=1e-12)
    first = 0.7 * jax.lax.erf(stream.W @ stream.inputs[0] / 2**0.5).sum()
    assert found.predictions[0] == approx(first, rel=1e-12)


@pytest.mark.slow
@pytest.mark.rare
def test_optimize_finds_the_best_rate():
    """Two linear students that begin far apart, for a noisy teacher."""
    model = jd.SCM(0.8, K=2, M=1, activation="linear", noise_std=0.5, delta=0.01, gamma=0.01)
    best = jd.optimize(model, "dropout")
    rate = float(best.params["dropout"])
    errors = [jd.asymptote(model.replace(dropout=rate + x)).error for x in (-0.01, 0, 0.01)]
    assert errors[1] == approx(best.value) and errors[0] > errors[1] < errors[2]


@pytest.mark.slow
@pytest.mark.parametrize("rate", [rare(0.0), 0.3])
def test_fluctuations_have_their_derivative_in_the_rate(rate):
    @jax.jit
    def spread(rate):
        return jd.fluctuations(MODEL.replace(K=1, M=1, dropout=rate), [2], N=1000).error[0]

    slope = jax.jacfwd(spread)(rate)
    assert slope == approx((spread(rate + 1e-5) - spread(rate)) / 1e-5, rel=1e-3)


def test_runs_have_no_derivative_in_the_rate_which_must_be_below_one():
    def error(rate):
        return jnp.mean(jd.simulate(MODEL.replace(dropout=rate), [1], N=10).error)

    with pytest.raises(TypeError, match="rate of dropout"):
        jax.eval_shape(jax.grad(error), 0.3)
    with pytest.raises(ValueError, match=r"dropout must be in \[0, 1\)"):
        MODEL.replace(dropout=1)
