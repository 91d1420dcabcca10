"""Both engines sample the exact law at finite N. Bounds are 4.5 standard errors."""

import functools

import numpy as np
import pytest
from helpers import ERF, LVQ, RELU, random_state, rare, slow, standard_errors_apart
from scipy import special

import jaxdrift as jd

ENGINES = "overlaps", "weights"


# With any teacher_overlaps the overlaps engine takes the general step in place of the tuned one.
@pytest.mark.parametrize(
    ("engine", "T"), [("overlaps", None), ("weights", None), slow("overlaps", 0)]
)
@pytest.mark.parametrize(
    ("model", "means", "stderrs", "deviations", "flow"),
    [
        (
            jd.LVQ(1, delta=1),
            [0.2476, 2.1515, -0.4534],
            [7e-4, 18e-4, 10e-4],
            [0.470, 1.134, 0.618],
            [0.2758, 1.6560, -0.5392],
        ),
        (
            jd.SCM(1, delta=0.1),
            [0.40841, 0.46296, 0.41401],
            [15e-5, 19e-5, 17e-5],
            [0.0953, 0.1209, 0.1096],
            [0.39503, 0.42201, 0.38468],
        ),
    ],
)
def test_reference_moments_at_n_10(engine, T, model, means, stderrs, deviations, flow):
    count, model = 60_000, model.replace(teacher_overlaps=T)
    final = jd.simulate(model, [5], N=10, runs=count, engine=engine).final
    samples = np.stack([final.R[:, 0, 0], final.Q[:, 0, 0], final.Q[:, 0, 1]])
    bound = 4.5 * np.hypot(stderrs, np.array(deviations) / count**0.5)
    assert np.all(abs(samples.mean(axis=1) - means) < bound)
    assert np.all(abs(np.subtract(flow, means)) > 2 * bound), (
        "the test must tell N = 10 from the flow"
    )
    np.testing.assert_allclose(samples.std(axis=1), deviations, rtol=0.03)


def features(runs):
    """Bounded functions of R and Q, and their squares and neighbouring products."""
    x = np.tanh(
        np.hstack([np.reshape(a, (len(a), -1)) for a in (runs.R, runs.Q, runs.error)]).astype(float)
    )
    return np.hstack([x, x**2, x[:, 1:] * x[:, :-1]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "N", "dtype", "start"),
    [
        (LVQ.replace(delta=1.5, gamma=0.3), 8, "float32", random_state(0, 2, 2)),
        (
            ERF.replace(eta=1.5, delta=0.5, gamma=0.2, noise_std=0.5),
            6,
            "float64",
            jd.RandomStart([[1, 0.6], [0.6, 0.5]]),
        ),
        rare(RELU.replace(delta=0.5, gamma=0.1, noise_std=0.5, K=1, M=3), 8, "float64", None),
        # Too wide to be unrolled.
        slow(ERF.replace(eta=1, delta=0.5, K=4, M=2), 8, "float64", random_state(1, 4, 2)),
    ],
    ids=["lvq-float32", "erf-least-N", "relu-1x3", "erf-4x2"],
)
def test_engines_agree_in_distribution_at_small_n(model, N, dtype, start):
    simulate = functools.partial(
        jd.simulate, alphas=[2], N=N, runs=40_000, dtype=dtype, start=start
    )
    overlaps, weights = (
        simulate(model, engine=engine, seed=seed) for seed, engine in enumerate(ENGINES)
    )
    assert overlaps.R.dtype == weights.error.dtype == dtype
    assert standard_errors_apart(features(overlaps), features(weights)).max() < 4.5
    wrong = simulate(model.replace(delta=1.15 * model.delta), seed=2)
    assert standard_errors_apart(features(wrong), features(weights)).max() > 4.5, "no power"


@pytest.mark.parametrize(
    "model", [LVQ, ERF.replace(eta=1, noise_std=0.5), RELU], ids=["lvq", "erf", "relu"]
)
def test_runs_at_large_n_follow_the_flow(model):
    alphas, start = [0.5, 2], random_state(2, 2, 2)
    runs, curve = (
        jd.simulate(model, alphas, N=10_000, runs=128, start=start),
        jd.integrate(model, alphas, start=start),
    )
    for name in "error", "R", "Q":
        samples = np.asarray(getattr(runs, name))
        stderr = samples.std(axis=0) / 128**0.5
        assert stderr.max() < 0.003
        assert np.all(abs(samples.mean(axis=0) - getattr(curve, name)) < 4.5 * stderr)


@pytest.mark.parametrize("engine", ENGINES)
def test_pure_drift_forgets_exactly_as_the_power_of_c(engine):
    start = jd.State(np.eye(2), np.eye(2))
    final = jd.simulate(
        jd.LVQ(0, delta=2), [0.5], N=10, runs=20_000, engine=engine, start=start
    ).final
    np.testing.assert_allclose(final.Q, np.broadcast_to(np.eye(2), final.Q.shape), atol=1e-12)
    R = np.asarray(final.R)
    assert np.all(abs(R.mean(axis=0) - 0.8**5 * np.eye(2)) < 4.5 * R.std(axis=0) / len(R) ** 0.5)


def test_random_starts_have_their_q_and_overlaps_of_order_one_over_root_n():
    Q = np.array([[1, 0.6], [0.6, 0.5]])
    final = jd.simulate(LVQ, [0], N=10, runs=20_000, start=jd.RandomStart(Q)).final
    np.testing.assert_allclose(final.Q, np.broadcast_to(Q, final.Q.shape), atol=1e-14)
    np.testing.assert_allclose(10 * np.cov(final.R[:, :, 1].T), Q, atol=4.5 * (2 / 20_000) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("model", [LVQ, ERF], ids=["lvq", "erf"])
def test_the_weights_engine_is_the_plain_rule_on_the_sampled_data(model):
    N, options = 10, {"seed": 5, "keep_weights": True}
    data = jd.sample(model, N=N, examples=30, seed=5)
    W = np.array(jd.simulate(model, [0], N=N, **options).W[0])
    for xi, target in zip(np.asarray(data.inputs), np.asarray(data.targets), strict=True):
        if model is LVQ:
            winner = np.argmin(((xi - W) ** 2).sum(axis=1))
            change = np.eye(2)[winner][:, None] * (1 if winner == target else -1) * (xi - W)
        else:
            h = W @ xi
            change = np.outer(
                (target - special.erf(h / 2**0.5).sum()) * (2 / np.pi) ** 0.5 * np.exp(-(h**2) / 2),
                xi,
            )
        W += (float(model.eta) * change - float(model.gamma) * W) / N
    run = jd.simulate(model, [3], N=N, **options)
    np.testing.assert_allclose(run.W[0], W, atol=1e-12)
    np.testing.assert_allclose(run.B[0], data.B, atol=1e-12)
    np.testing.assert_allclose(run.R[0, 0], W @ data.B.T, atol=1e-12)
    np.testing.assert_allclose(data.B @ data.B.T, np.eye(2), atol=1e-13)


@pytest.mark.slow
def test_sampled_clusters_have_their_priors_centres_and_widths():
    data = jd.sample(LVQ.replace(delta=0), N=10, examples=40_000)
    labels, inputs = np.asarray(data.targets), np.asarray(data.inputs)
    assert np.mean(labels == 0) == pytest.approx(0.4, abs=4.5 * (0.24 / 40_000) ** 0.5)
    for label, variance in enumerate([0.64, 1.44]):
        z = (inputs[labels == label] - 1.5 * np.asarray(data.B[label])) / variance**0.5
        np.testing.assert_allclose(z.mean(axis=0), 0, atol=4.5 / len(z) ** 0.5)
        np.testing.assert_allclose(np.cov(z.T), np.eye(10), atol=4.5 * (2 / len(z)) ** 0.5)
