"""What users stored with release 0.3.0 opens whole, goes on and leads to the right result."""

import numpy as np
import pytest
import xarray
from helpers import STORED, computed_anew, slow
from stored_3 import (
    ADAM,
    DROPOUT,
    LINEAR,
    LVQ,
    NUMBERS,
    RESULTS,
    RMSPROP,
    SOFTMAX,
    STUDIES,
    WORDS,
    X,
)

import jaxdrift as jd
from jaxdrift._io.experiment import read

DATA = STORED / "release-0.3.0"

# Each file's type, and its model unless that holds code or was found by a search.
CONTENTS = {
    "replay-words": (jd.Replay, SOFTMAX),
    "replay-delayed": (jd.Replay, RMSPROP),
    "replay-optax": (jd.Replay, None),
    "replay-means": (jd.Replay, LINEAR),
    "leaps": (jd.Runs, LVQ),
    "leaps-moments": (jd.Moments, LVQ),
    "weights-optax": (jd.Runs, None),
    "overlaps-rmsprop": (jd.Runs, RMSPROP),
    "curve-dropout": (jd.Curve, DROPOUT),
    "fit-loss": (jd.Fit, None),
    "optimum": (jd.Optimum, None),
    "schedule": (jd.ScheduleOptimum, None),
    "sweep-replay": (xarray.Dataset, LINEAR),
}


def as_dataset(result):
    return result if isinstance(result, xarray.Dataset) else result.to_xarray()


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_loads_whole(name):
    kind, model = CONTENTS[name]
    plain, found = xarray.load_dataset(file := DATA / f"{name}.nc"), jd.load(file)
    assert type(found) is kind
    assert model is None or repr(jd.load_model(file)) == repr(model)
    data = as_dataset(found)
    for key, numbers in plain.variables.items():
        if not key.startswith("jaxdrift_"):
            assert data[key].variable.equals(numbers), key


@pytest.mark.parametrize(
    ("name", "model", "y", "options", "loss"),
    [
        ("replay-words", SOFTMAX, WORDS, {}, 0.7806973656955858),
        slow("replay-delayed", RMSPROP, NUMBERS, {"delay": 3}, 0.28588329503588716),
        slow("replay-optax", ADAM, NUMBERS, {}, 0.22111331938794826),
    ],
    ids=["words", "delayed", "optax"],
)
def test_a_saved_replay_goes_on_as_it_did_in_the_release(name, model, y, options, loss):
    later = jd.replay(model, X[40:], y[40:], start=jd.load(DATA / f"{name}.nc"), **options)
    assert float(later.loss) == pytest.approx(loss, rel=1e-9)


@pytest.mark.slow
def test_saved_runs_with_optax_go_on_as_they_did_in_the_release():
    later = jd.simulate(ADAM, [5], N=20, start=jd.load(DATA / "weights-optax.nc"))
    assert float(later.error[-1, -1]) == pytest.approx(0.3570015854021635, rel=1e-9)


@pytest.mark.slow
def test_saved_leaps_go_on():
    runs = jd.load(DATA / "leaps.nc")
    later = jd.simulate(LVQ, [3, 5], N=runs.N, start=runs)
    np.testing.assert_allclose(later.Q[:, 0], runs.Q[:, -1], atol=1e-12)
    # The runs' deviation is 6·10⁻⁴ at this N, and the error falls by 0.013 between the two times.
    np.testing.assert_allclose(later.error[:, 1], jd.integrate(LVQ, [5]).error[0], atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(DATA.glob("*finished")), ids=lambda file: file.name)
def test_a_checkpoint_is_kept_and_its_call_is_computed_anew(file, tmp_path):
    study = STUDIES[file.stem]
    found = computed_anew(study, file, tmp_path)
    xarray.testing.assert_allclose(as_dataset(found), as_dataset(study()), 1e-9, 1e-12)


@pytest.mark.parametrize(
    ("name", "model", "verbs"),
    [
        ("lvq", jd.LVQ(1, delta=0.1), ["integrate", "simulate"]),
        ("stream", jd.Softmax(0.5, threshold_eta=0.05), ["replay"]),
        (
            "tuned",
            jd.Softmax(0.5, threshold_eta=0.05, optimizer=jd.RMSprop(5)),
            ["optimize", "replay", "simulate"],
        ),
    ],
)
def test_an_experiment_file_reads_to_the_same_model_and_verbs(name, model, verbs):
    experiment = read(DATA / f"{name}.toml")
    assert repr(experiment.model) == repr(model)
    assert sorted(experiment.calls) == verbs
