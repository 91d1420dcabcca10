"""The loss that a learner observes, and fits to it."""

import numpy as np
import pytest
from helpers import ERF, LVQ, Linear, rare, slow

import jaxdrift as jd

LMS = jd.SCM(0.6, K=1, M=1, activation="linear", delta=0.05, noise_std=0.3)
N = 50


class Noisy(Linear):
    """Its error is its own, so the mean of its loss takes a quadrature."""

    noises = 1

    def loss(self, example, state, alpha=0):
        return (example.b[0] + 0.5 * example.noise[0] - example.h[0]) ** 2 / 2

    def error(self, state, alpha=0):
        return (state.Q[0, 0] - 2 * state.R[0, 0] + 1) / 2


def observed(model, seed, examples=10_000, block=100):
    """The middles of blocks of a stream, and the mean losses that a replay observes in them."""
    stream = jd.sample(model, N=N, examples=examples, seed=seed)
    losses = jd.replay(model, stream.inputs, stream.targets, scale=False, start=stream.W).losses
    alphas = np.arange(examples).reshape(-1, block).mean(axis=1) / N
    return alphas, np.reshape(losses, (-1, block)).mean(axis=1)


@pytest.mark.parametrize(
    "model", [slow(ERF), rare(LVQ), slow(jd.Softmax(1, delta=0.1, label_noise=0.2))]
)
def test_the_loss_of_runs_is_what_a_replay_observes(model):
    alphas, losses = observed(model, 0, 40_000, 1000)
    runs = jd.simulate(model, alphas[4:], N=N, runs=64)
    misses = losses[4:] - runs.loss.mean(axis=0)
    bound = 4.5 * misses.std() / len(misses) ** 0.5
    # The bound tells the loss from the error or, where those are the same, from 90% of it.
    wrong = 0.9 * runs.error if model is LVQ else runs.error
    assert abs(misses.mean()) < bound < abs(runs.loss - wrong).mean()


@pytest.mark.slow
@pytest.mark.rare
def test_a_users_loss_is_averaged_when_it_is_asked_for():
    model = Noisy(0.5, delta=0.1)
    for result in jd.integrate(model, [1, 2]), jd.asymptote(model), jd.simulate(model, [1], N=20):
        np.testing.assert_allclose(result.loss, result.error + 0.5**2 / 2, rtol=1e-8)


@pytest.mark.slow
def test_a_fit_to_losses_finds_the_noise_and_its_intervals_have_their_width(tmp_path):
    over, guess = ("delta", "noise_std"), LMS.replace(delta=0.2, noise_std=1)
    alphas = observed(LMS, 0)[0]
    curves = np.array([observed(LMS, seed)[1] for seed in range(200)])
    found = jd.fit(guess, alphas[2:], curves[:, 2:], over, quantity="loss", N=N)
    for path, (low, high) in found.interval(0.999).items():
        assert low < LMS.parameters()[path] < high
    assert found.interval(0.999)["noise_std"][1] < 0.5

    # One curve's standard error, which is simulated, is √40 times that from the spread of 40.
    whole = jd.fit(LMS, alphas, curves[:40], quantity="loss").stderr["delta"] * 40**0.5
    single = [jd.fit(LMS, alphas, x, quantity="loss", N=N).stderr["delta"] for x in curves[:6]]
    assert 0.7 < np.mean(single) / whole < 1.4

    jd.save(found, tmp_path / "fit.nc")
    loaded = jd.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(loaded.loss, loaded.error + loaded.params["noise_std"] ** 2 / 2)
    assert jd.plot.curves(loaded).get_ylabel() == "loss"


def test_a_fit_to_losses_needs_a_loss_and_enough_of_them():
    with pytest.raises(ValueError, match="8 or more times"):
        jd.fit(LMS, [1, 2], [0.3, 0.2], quantity="loss", N=N)
    with pytest.raises(ValueError, match="quantity"):
        jd.fit(LMS, [1, 2], [0.3, 0.2], quantity="losses")
