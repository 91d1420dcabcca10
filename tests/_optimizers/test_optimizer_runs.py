"""Runs with an optimiser: against plain NumPy on the same data, and each other.

`_worlds/test_world_runs.py` holds them against the theory.
"""

import numpy as np
import pytest
from helpers import START, assert_one_law, rare, slow
from scipy import special

import jaxdrift as jd

ERF = jd.SCM(0.9, delta=0.3, gamma=0.1, noise_std=0.3)


def by_hand(optimizer, W, stream, expected_loss):
    """The vectors that predict, and the running loss."""
    N, P, mean, running = W.shape[1], 0 * W, W, expected_loss
    share = 1 / (N * float(getattr(optimizer, "memory", 1)))
    for xi, target in zip(np.asarray(stream.inputs), np.asarray(stream.targets), strict=True):
        h = W @ xi
        residual = target - special.erf(h / 2**0.5).sum()
        step = 0.9 / N * np.outer(residual * np.sqrt(2 / np.pi) * np.exp(-(h**2) / 2), xi)
        kept = (1 - 0.1 / N) * W
        match optimizer:
            case jd.Momentum():
                P = (1 - share) * P + step
                W = kept + share * P
            case jd.Averaging():
                W = kept + step - float(optimizer.pull) / N * (W - mean)
                mean = mean + share * (W - mean)
            case jd.Feedback():
                W = kept + running ** float(optimizer.power) * step
                running += share * (residual**2 / 2 - running)
            case jd.Spherical():
                lengths = np.linalg.norm([W, kept + step], axis=2, keepdims=True)
                W = (kept + step) * lengths[0] / lengths[1]
    return mean if isinstance(optimizer, jd.Averaging) else W, running


@pytest.mark.parametrize(
    "optimizer",
    [
        slow(jd.Momentum(0.4)),
        slow(jd.Averaging(0.5, 2)),
        slow(jd.Feedback(0.3, 0.7)),
        slow(jd.Spherical()),
    ],
    ids=repr,
)
def test_a_run_is_that_of_plain_numpy_on_its_sample(optimizer):
    model, options = ERF.replace(optimizer=optimizer), {"N": 12, "seed": 3}
    first, last = (
        jd.simulate(model, [x], start=START, keep_weights=True, **options) for x in (0, 3)
    )
    stream = jd.sample(ERF, examples=36, **options)
    W, running = by_hand(optimizer, np.array(first.W[0]), stream, first.error[0, 0] + 0.3**2 / 2)
    np.testing.assert_allclose(last.W[0], W, atol=1e-9)
    np.testing.assert_allclose([last.R[0, 0], last.Q[0, 0]], [W @ stream.B.T, W @ W.T], atol=1e-9)
    if isinstance(optimizer, jd.Feedback):
        np.testing.assert_allclose(last.running_loss[0, 0], running, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "start", "N"),
    [
        (jd.LVQ(1, delta=0.5, optimizer=jd.Momentum(0.25), switches=[jd.Switch(1, 0.5)]), START, 8),
        rare(ERF.replace(optimizer=jd.Spherical()), START, 6),
    ],
)
def test_the_engines_sample_one_law_at_the_least_n(model, start, N):
    assert_one_law(model, start, N)


@pytest.mark.slow
def test_a_watcher_leaves_a_seeds_runs_as_they_are():
    options = {"N": 50, "runs": 64, "start": jd.RandomStart(np.eye(2))}
    watched = jd.simulate(ERF.replace(optimizer=jd.Feedback(1, 0)), [0, 3], **options)
    np.testing.assert_allclose(watched.Q, jd.simulate(ERF, [0, 3], **options).Q, atol=1e-10)
    np.testing.assert_allclose(watched.running_loss[:, 0], watched.error[:, 0] + 0.3**2 / 2)
    assert watched.to_xarray().running_loss.dims == ("run", "alpha")


@pytest.mark.slow
def test_aligned_runs_go_on_with_their_memory(tmp_path):
    model, options = ERF.replace(delta=0, optimizer=jd.Momentum(1)), {"N": 200, "runs": 64}
    swapped = jd.State(START.R[::-1], START.Q[::-1, ::-1])
    whole = jd.simulate(model, [1, 2], start=swapped, engine="weights", **options).aligned()
    first = jd.simulate(model, [1], start=swapped, keep_weights=True, **options).aligned()
    assert first.R[:, 0, 0, 0].mean() > first.R[:, 0, 1, 0].mean()
    jd.save(first, tmp_path / "runs.nc")
    rest = jd.simulate(model, [2], start=jd.load(tmp_path / "runs.nc"), **options)
    np.testing.assert_allclose(rest.error[:, 0], whole.error[:, 1], rtol=1e-9)
    # The theory goes on from the hidden overlaps, which must have been renumbered alike.
    ends = jd.integrate(model, [1], start=first.final).error[:, 0] - rest.error[:, 0]
    assert abs(ends.mean()) < 4.5 * ends.std() / 8
    with pytest.raises(ValueError, match=r"Pass State\(R, Q\)"):
        jd.simulate(model.replace(optimizer=jd.Averaging(1)), [2], start=first, **options)
