"""The mean of runs against the theory's curve, for parts whose step the two state separately."""

import numpy as np
import pytest
from helpers import START, all_numbers, random_state

import jaxdrift as jd

ALPHAS, N, RUNS = [0.5, 2], 3000, 512
WRONG_FACTOR = 0.7
ANCHORED_PROTOTYPES = jd.Prototypes(
    1, delta=0.8, labels=(0, 1, 0), offset=1.5, drift=jd.Anchored(0.6)
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "start", "paths"),
    [
        (
            jd.SCM(0.8, delta=0.05, noise_std=0.2, dropout=0.3, readout_eta=0.6),
            START,
            ["eta", "dropout", "readout_eta"],
        ),
        (jd.SCM(1, delta=0.3, drift="adversarial"), START, ["eta", "delta"]),
        (ANCHORED_PROTOTYPES, random_state(1, 3, 2), ["eta", "offset", "delta", "drift.share"]),
    ],
    ids=["dropout and a trained readout", "the adversary", "three prototypes, anchored"],
)
def test_runs_follow_the_curve_and_none_with_a_wrong_factor(model, start, paths):
    runs = all_numbers(jd.simulate(model, ALPHAS, N=N, runs=RUNS, start=start), 2)
    bound = 4.5 * runs.std(axis=0) / RUNS**0.5 + 2 / N  # the mean of runs is off by O(1/N)

    def miss(model):
        curve = all_numbers(jd.integrate(model, ALPHAS, start=start), 1)
        return np.max(abs(runs.mean(axis=0) - curve) / bound)

    assert miss(model) < 1
    for path in paths:
        assert miss(model.replace(**{path: WRONG_FACTOR * model.parameters()[path]})) > 3, path
