"""What users stored with release 0.2.0 opens whole, goes on and leads to the right result."""

import jax
import numpy as np
import pytest
import xarray
from helpers import STORED, computed_anew, slow
from stored import BANDED, MOMENTUM, PLAIN, RESULTS, STUDIES, TABLE, THREE, WORLD

import jaxdrift as jd
from jaxdrift._io.experiment import read

DATA = STORED / "release-0.2.0"

# Each file's type and model, and one of its variables with that variable's last number.
CONTENTS = {
    "overlaps-world": (jd.Runs, WORLD, "error", 0.901061694636245),
    "overlaps-spectrum": (jd.Runs, BANDED, "error", 0.25062106649636307),
    "weights-momentum": (jd.Runs, MOMENTUM, "error", 0.306615580395868),
    "weights-data": (jd.Runs, jd.SCM(0.5, delta=0.1), "error", 0.328341172201366),
    "moments": (jd.Moments, WORLD, "error_mean", 0.8657338619044337),
    "fixed-point": (jd.FixedPoint, THREE, "error", 0.1649343827596454),
    "fluctuations": (
        jd.Fluctuations,
        PLAIN.replace(drift=jd.Anchored(0.5)),
        "error",
        0.01584988508179259,
    ),
    "optimum": (jd.Optimum, WORLD.replace(**{"tasks.similarity": 0.25}), "value", 0),
    "stream": (jd.Stream, WORLD, "targets", -1.0091226127118786),
    "sweep-eigenvalues": (
        xarray.Dataset,
        PLAIN.replace(drift="rotation"),
        "error",
        0.1993976747282088,
    ),
    "sweep-rates": (xarray.Dataset, BANDED, "z", 0.05 + 6j),
}


def as_dataset(result):
    return result if isinstance(result, xarray.Dataset) else result.to_xarray()


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_loads_whole(name):
    kind, model, quantity, last = CONTENTS[name]
    plain, found = xarray.load_dataset(file := DATA / f"{name}.nc"), jd.load(file)
    assert plain.attrs["jaxdrift_format"] == 2
    assert type(found) is kind
    assert repr(jd.load_model(file)) == repr(model)
    data = as_dataset(found)
    assert data[quantity].values.flat[-1] == last
    for key, numbers in plain.variables.items():
        if not key.startswith("jaxdrift_"):
            whole, _, part = key.rpartition("_")
            loaded = data[key] if key in data.variables else getattr(data[whole], part)
            assert loaded.variable.equals(numbers), key


def test_eigenvalues_come_back_complex():
    grid = jd.load(DATA / "sweep-eigenvalues.nc")
    assert grid.eigenvalues[-1, -1, 0].item() == pytest.approx(-0.78956933 + 0.19964675j)
    assert jd.load(DATA / "fixed-point.nc").eigenvalues[0] == pytest.approx(-0.06533072 + 0j)


def test_a_users_own_real_and_imag_stay_apart():
    cell = jd.load(DATA / "sweep-rates.nc").sel(eta=3, delta=0.2, rule="lvq1")
    numbers = {name: x.item() for name, x in cell.items()}
    assert numbers == {"rate_real": 3, "rate_imag": 0.2, "z": 0.05 + 6j}


def test_a_selection_from_a_released_sweep_has_its_model(tmp_path):
    jd.save(jd.load(DATA / "sweep-rates.nc").isel(eta=2, rule=1), tmp_path / "cut.nc")
    expected = BANDED.replace(eta=3, rule=jd.RSLVQ(0.5))
    assert repr(jd.load_model(tmp_path / "cut.nc")) == repr(expected)


@pytest.mark.parametrize(
    ("name", "options", "last"),
    [
        ("overlaps-world", {}, 0.6054072187964031),
        ("weights-momentum", {"keep_weights": True}, 0.2971143657378858),
        slow("weights-data", {"keep_weights": True, "data": TABLE}, 0.16419754279701143),
    ],
)
def test_saved_runs_go_on_as_they_did_in_the_release(name, options, last):
    runs = jd.load(DATA / f"{name}.nc")
    later = jd.simulate(runs.model, [3, 4, 5], N=runs.N, start=runs, **options)
    np.testing.assert_allclose(later.Q[:, 0], runs.Q[:, -1], atol=1e-12)
    assert float(later.error[-1, -1]) == pytest.approx(last, rel=1e-9)


@pytest.mark.slow
def test_so_do_runs_in_bands_if_they_get_the_normals_of_the_release(monkeypatch):
    """The release drew a whole row of normals for each vector, and left the surplus unused."""
    banded = "jaxdrift._simulation.banded"
    monkeypatch.setattr(f"{banded}._Bartlett._first", lambda self, j: j * (self.known + self.m))
    monkeypatch.setattr("jaxdrift._jax.program_store.folder", lambda: None)
    jax.clear_caches()
    try:
        test_saved_runs_go_on_as_they_did_in_the_release(
            "overlaps-spectrum", {}, 0.20177968347301758
        )
    finally:
        jax.clear_caches()


@pytest.mark.parametrize("file", sorted(DATA.glob("*finished")), ids=lambda file: file.name)
def test_a_checkpoint_is_kept_and_its_call_is_computed_anew(file, tmp_path):
    study = STUDIES[file.stem]
    found = computed_anew(study, file, tmp_path)
    xarray.testing.assert_allclose(as_dataset(found), as_dataset(study()), 1e-10, 1e-10)


LVQ_CALLS = {
    "integrate": {"alphas": np.linspace(0, 40, 201)},
    "simulate": {"alphas": np.linspace(0, 40, 21), "N": 1000, "runs": 128, "seed": 0},
}
EXPERIMENTS = {
    "lvq": (jd.LVQ(1, delta=0.1, variances=(0.5, 0.5)), LVQ_CALLS),
    "prototypes": (THREE.replace(priors=[0.5, 0.5]), LVQ_CALLS),
    "scm": (
        jd.SCM(0.5, delta=0.005),
        {
            "integrate": {"alphas": np.linspace(8, 800, 199)},
            "simulate": {"alphas": np.linspace(40, 800, 20), "N": 500, "runs": 128, "seed": 0},
        },
    ),
    "world": (
        WORLD.replace(
            eta=jd.schedules.steps([2], [1, 0.5]),
            teacher_overlaps=0.3,
            tasks=jd.Tasks([3, 1], similarity=0.5, heads=True),
            spectrum=BANDED.spectrum,
        ),
        {
            "integrate": {"alphas": [0, 1, 2, 3]},
            "simulate": {"alphas": [1, 3], "N": 80, "runs": 4, "engine": "weights"},
            "sweep": {
                "fn": jd.integrate,
                "alphas": [1, 3],
                "over": {"tasks.similarity": [0, 0.5], "delta": np.geomspace(0.01, 1, 3)},
            },
        },
    ),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_file_reads_to_the_same_model_and_calls(name):
    experiment, (model, calls) = read(DATA / f"{name}.toml"), EXPERIMENTS[name]
    assert repr(experiment.model) == repr(model)
    assert list(experiment.calls) == list(calls)
    for verb, call in experiment.calls.items():
        keywords = dict(call.keywords)
        assert (keywords.pop("model", None) or call.args[0]) is experiment.model
        assert call.func is getattr(jd, verb)
        np.testing.assert_equal(keywords, calls[verb])
