"""Saved results."""

import dataclasses
import json
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import xarray
from helpers import LVQ, STORED, Perceptron

import jaxdrift as jd
from jaxdrift._io.result_tables import tidy

ALPHAS = [0, 1, 3]


def simulate(model=LVQ, alphas=ALPHAS, **options):
    return jd.simulate(model, alphas, **{"N": 20, "runs": 8} | options)


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(result):
        jd.save(result, tmp_path / "new" / "ε.nc")
        return jd.load(tmp_path / "new" / "ε.nc")

    return save_and_load


RESULTS = {
    "curve": lambda: jd.integrate(LVQ, ALPHAS),
    "failure": lambda: jd.asymptote(LVQ.replace(prior=0.9, gamma=0), throw=False),
    "fixed point": lambda: jd.asymptote(LVQ),
    "runs": lambda: simulate(seed=5, start=jd.RandomStart(np.eye(2))),
    "later runs": lambda: simulate(alphas=[4], start=simulate()),
    "weights": lambda: simulate(keep_weights=True),
    "moments": lambda: simulate(keep_runs=False),
    "stream": lambda: jd.sample(LVQ, N=10, examples=30),
    "optimum": lambda: jd.optimize(LVQ, "eta", objective=lambda m: (m.eta - 2) ** 2, scan=False),
    "batch": lambda: jax.vmap(lambda e: simulate(LVQ.replace(eta=e)))(np.array([1.0, 2.0])),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_comes_back_whole(name, reloaded):
    result = RESULTS[name]()
    found = reloaded(result)
    assert jax.tree.structure(found) == jax.tree.structure(result)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, result)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert repr(found) == repr(result)
    assert len(repr(found)) < 400
    assert len(tidy(found))


@pytest.mark.parametrize("name", RESULTS)
def test_axes_that_xarray_has_reordered_keep_their_meaning(name, tmp_path):
    jd.save(result := RESULTS[name](), path := tmp_path / "file.nc")
    xarray.load_dataset(path).transpose().to_netcdf(path, engine="h5netcdf")
    for ours, theirs in zip(*map(jax.tree.leaves, (jd.load(path), result)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.slow
def test_declared_axes_keep_their_order_in_moments(tmp_path):
    class Confused(jd.LVQ):
        observable_dims: ClassVar = {"table": ("true", "predicted")}

        def observables(self, state, alpha=0):
            return super().observables(state) | {"table": state.R + np.array([[0, 1], [2, 3]])}

    moments = jd.simulate(Confused(1), [1], N=20, runs=8, keep_runs=False)
    jd.save(moments, tmp_path / "file.nc")
    np.testing.assert_array_equal(jd.load(tmp_path / "file.nc").mean.table, moments.mean.table)


def test_a_state_reads_its_axes_by_name_beside_those_of_a_sweep():
    R = xarray.DataArray([[[0.1, 0.2], [0.3, 0.4]]], dims=("delta", "student", "teacher"))
    np.testing.assert_array_equal(jd.State(R.transpose(), np.eye(2)[None]).R, R)


@pytest.mark.parametrize("name", ["runs", "later runs"])
def test_a_file_is_enough_to_repeat_its_runs_and_to_go_on(name, reloaded):
    runs = reloaded(original := RESULTS[name]())
    again = jd.simulate(
        runs.model,
        runs.alpha,
        N=runs.N,
        runs=8,
        seed=runs.seed,
        engine=runs.engine,
        start=runs.start,
    )
    np.testing.assert_array_equal(again.Q, original.Q)
    later = (simulate(alphas=[9], start=start).Q for start in (runs, original))
    np.testing.assert_array_equal(*later)


def test_a_sweep_keeps_its_model_and_its_complex_numbers(reloaded, tmp_path):
    grid = jd.sweep(
        lambda m: {"z": m.eta + 1j * m.delta}, LVQ, {"eta": [1, 2], "rule": ["vq", "lfm"]}
    )
    assert reloaded(grid).equals(grid)
    assert repr(jd.load_model(tmp_path / "new" / "ε.nc")) == repr(LVQ)


class Scaled(eqx.Module):
    height: float

    def __call__(self, x):
        return self.height * jnp.tanh(x)


def assert_identical(found, expected):
    assert set(found.attrs) - set(expected.attrs) <= {"jaxdrift_format", "jaxdrift_versions"}
    for ours, theirs in (found, expected), *((found[x], expected[x]) for x in expected.variables):
        assert repr({name: ours.attrs[name] for name in theirs.attrs}) == repr(theirs.attrs)
    xarray.testing.assert_equal(found, expected)
    assert found.indexes.keys() == expected.indexes.keys()
    assert all(found[name].dtype == x.dtype for name, x in expected.items())


PLANE = xarray.Dataset(
    {"error": (("eta", "rule"), [[0.1, 0.2], [0.3, np.nan]])},
    {"eta": [1, 2], "rule": ["vq", "lfm"]},
)
Z = "eta", np.array([1 + 2j, complex(3, np.inf)], np.complex64)
ATTRIBUTES = {
    "text": "η",
    "label": np.str_("vq"),
    "yes": True,
    "no": np.False_,
    "nothing": None,
    "flags": [True, False],
    "one": [1],
    "none": [],
    "huge": 2**70,
    "a/b": {"seeds": (1, 2), 3: [None, 1j, np.inf], "table": np.eye(2), "raw": b"\xff"},
    "day": np.datetime64("2020-01-01"),
    # On reading, xarray would act on these.
    "scale_factor": 2.0,
    "_FillValue": 0.1,
    "units": "days since 2020-01-01",
}
DATASETS = {
    "a user's own parts": PLANE.assign(rate_real=PLANE.error, rate_imag=-PLANE.error),
    "complex beside such names": PLANE.assign(z=Z, z_real=PLANE.error, z_=Z, z__imag=PLANE.error),
    "a complex axis": PLANE.assign_coords(eta=[1j, 2j]),
    "slashes": PLANE.rename(error="dε/dη", eta="η/N").assign({"dε_dη": 1, "a/z": 1j, "": 2}),
    "a bare dimension": PLANE.drop_vars("eta").rename(eta="η/N"),
    "a coordinate with a space": PLANE.assign_coords({"my name": ("eta", [5, 6])}),
    "attributes": PLANE.assign(error=PLANE.error.assign_attrs(ATTRIBUTES)).assign_attrs(ATTRIBUTES),
    "stacked": PLANE.stack(cell=["eta", "rule"]).isel(cell=[3, 0, 1]),
    "stacked with slashes": PLANE.rename(eta="η/N").stack({"a/b": ["η/N", "rule"]}),
    "a cell of a stack": PLANE.stack(cell=["eta", "rule"]).isel(cell=1),
    "objects": PLANE.assign(note=("eta", np.array(["text", None])), more=("eta", [{"a": 1}, 2.5])),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_comes_back_as_it_was(name, reloaded, tmp_path):
    before = DATASETS[name].copy(deep=True)
    assert_identical(reloaded(reloaded(DATASETS[name])), before)
    assert_identical(DATASETS[name], before)
    assert_identical(reloaded(xarray.load_dataset(tmp_path / "new" / "ε.nc")), before)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PLANE.assign({3: PLANE.error}), "named by text; rename 3"),
        (PLANE.assign(bare=([7], [0.5])), "named by text; rename 7"),
        (PLANE.assign_attrs({3: 1}), "attributes of the Dataset must be named by text, got 3"),
        (PLANE.assign_attrs(model=LVQ), "attribute 'model' of the Dataset cannot be saved.*LVQ"),
        (PLANE.assign(fn=("eta", np.array([len, abs]))), "'fn' cannot be saved.*len"),
        (PLANE.assign_coords(eta=pandas.interval_range(0, 2)), "'eta' cannot be saved.*nterval"),
        (PLANE.assign(pair=("eta", np.zeros(2, "f8,i4"))), "'pair' cannot be saved"),
    ],
)
def test_what_cannot_be_saved_is_named_and_leaves_the_old_file(data, message, tmp_path):
    (tmp_path / "grid.nc").write_text("old")
    with pytest.raises(TypeError, match=message):
        jd.save(data, tmp_path / "grid.nc")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_table_loses_no_column_to_another_of_its_name():
    own = {"z_real": ("eta", [7, 8]), "R": (("eta", "student"), [[1], [2]]), "R_1": ("eta", [5, 6])}
    assert tidy(xarray.Dataset({"z": Z, **own})).iloc[0].to_dict() == {
        **{"eta": 0, "z_real": 7, "z__real": 1, "z__imag": 2},
        **{"R_1_": 1, "R_1": 5},
    }


@pytest.fixture
def model_of(tmp_path):
    def save_and_load(data):
        jd.save(data, tmp_path / "cut.nc")
        return jd.load_model(tmp_path / "cut.nc")

    return save_and_load


def rate(model, N=None):
    """JAX cannot trace it, so its sweeps compile nothing."""
    return float(model.gamma)


def test_a_selection_from_a_sweep_has_the_selected_model(model_of):
    over = {"eta": [0.5, 2], "variances.1": [1, 3], "rule": ["vq", "lfm"], "N": [10, 20]}
    grid = jd.sweep(rate, LVQ, over)
    stacked = grid.stack(cell=["eta", "rule"])
    for cut, fields in (
        (grid, {}),
        (grid.sel(eta=0.5), {"eta": 0.5}),
        (grid.isel({"variances.1": [1], "rule": 1}), {"variances.1": 3, "rule": "lfm"}),
        (grid.sel(eta=2).reset_coords(), {"eta": 2}),
        (grid.mean("N", keep_attrs=True).sel(eta=2), {"eta": 2}),
        (stacked, {}),
        (stacked.isel(cell=2), {"eta": 2, "rule": "vq"}),
        (stacked.isel(cell=[1, 3]), {"rule": "lfm"}),
        (stacked.sel(eta=2), {"eta": 2}),
    ):
        assert eqx.tree_equal(model_of(cut), LVQ.replace(**fields))
    for cut, message in (
        (grid.sel(eta=0.5, drop=True), "axis eta was dropped"),
        (grid.mean("rule", keep_attrs=True), "axis rule was dropped, renamed or averaged"),
        (grid.assign_coords(rule=["a", "b"]).isel(rule=0), "rule is 'a', which was none"),
        (grid.drop_attrs(), "holds no model"),
    ):
        with pytest.raises(ValueError, match=message):
            model_of(cut)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("K", [1, 3]),
        ("small_eta", [False, True]),
        ("activation", ["erf", "relu"]),
        ("readout_eta", [0.1, 0.2]),
        ("eta", [0.1, jd.schedules.steps([1], [1, 2]), jd.schedules.steps([1], [1, 3])]),
        ("teacher_readout", [[1, 2], (1, -2), np.array([3.0, 4]), jnp.array([5.0, 6])]),
        ("optimizer", [None, jd.Averaging(5), jd.Averaging(6)]),
        ("drift", ["rotation", jd.Anchored(0.5)]),
        ("switches", [[], [jd.Switch(1, 0.5)]]),
        ("spectrum", [jd.Spectrum(np.arange(1.0, 21) ** power) for power in (1, 0.5)]),
    ],
)
def test_every_kind_of_field_is_selected(name, values, model_of):
    grid = jd.sweep(rate, model := jd.SCM(0.5), {name: values})
    for i, value in enumerate(values):
        assert eqx.tree_equal(model_of(grid.isel({name: i})), model.replace(**{name: value}))


def test_users_code_is_selected_as_its_placeholder(model_of):
    grid = jd.sweep(rate, jd.SCM(0.5), {"activation": [jnp.tanh, Scaled(2), Scaled(0.5)]})
    found = [repr(model_of(grid.isel(activation=i)).activation) for i in range(3)]
    assert found == ["<tanh>", "<Scaled(height=2)>", "<Scaled(height=0.5)>"]
    grid = jd.sweep(rate, jd.SCM(0.5, activation=Scaled(2)), {"activation.height": [3, 4]})
    assert model_of(grid.isel({"activation.height": 1})).activation.height == 4
    alike = [Scaled(jnp.array(height)) for height in (1.0, 2.0)]
    with pytest.raises(ValueError, match="2 different values of its axis activation"):
        model_of(jd.sweep(rate, jd.SCM(0.5), {"activation": alike}).isel(activation=1))


def test_the_fields_of_a_users_learner_are_selected(model_of):
    class Wide(Perceptron):
        margin: float = 1

    over = {"margin": [2, 3], "hebbian": [False, True], "delta": [0.1], "drift": ["rotation"]}
    found = model_of(jd.sweep(rate, Wide(2), over).sel(margin=3, hebbian=True))
    expected = "<Wide(eta=2, delta=0.1, gamma=0, margin=3, drift='rotation', hebbian=True)>"
    assert repr(found) == expected


def test_a_batch_whose_members_were_reordered_is_refused(tmp_path):
    jd.save(RESULTS["batch"](), path := tmp_path / "batch.nc")
    xarray.load_dataset(path).isel(batch_0=[1, 0]).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="its eta has changed"):
        jd.load_model(path)


def test_users_code_comes_back_as_named_placeholders(reloaded):
    def annealed(alpha):
        return 1 / (1 + alpha)

    model = jd.SCM(annealed, activation=Scaled(2), delta=jd.schedules.steps([1], [0, 0.1]))
    curve = dataclasses.replace(jd.integrate(LVQ, ALPHAS), model=model, observables={})
    found = reloaded(curve).model
    assert "eta=<annealed>" in repr(found)
    assert found.parameters()["activation.height"] == found.activation.height == 2
    for call in lambda: found.eta(1.0), lambda: jd.integrate(found, [1]):
        with pytest.raises(TypeError, match="annealed is a placeholder"):
            call()
    repaired = found.replace(eta=annealed, activation=Scaled(2))
    assert eqx.tree_equal(repaired, model)


def test_a_users_learner_comes_back_as_a_placeholder(reloaded):
    found = reloaded(simulate(Perceptron(2, delta=0.1, hebbian=True)))
    assert repr(found.model) == "<Perceptron(eta=2, delta=0.1, gamma=0, hebbian=True)>"
    assert jd.plot.curves(found).lines[0].get_ydata()[0] == pytest.approx(0.5)
    with pytest.raises(TypeError, match="Perceptron is a placeholder"):
        simulate(found.model)


@pytest.mark.parametrize("file", sorted(STORED.glob("format-1/*.nc")), ids=lambda file: file.stem)
def test_files_of_format_1_open_whole(file):
    plain, found = xarray.load_dataset(file), jd.load(file)
    assert plain.attrs["jaxdrift_format"] == 1
    assert "jax" in json.loads(plain.attrs["jaxdrift_versions"])
    data = found if isinstance(found, xarray.Dataset) else found.to_xarray()
    shared = [name for name in plain.data_vars if not name.startswith(("jaxdrift_", "eigenvalues"))]
    assert shared
    assert data[shared].equals(plain[shared])
    assert jd.load_model(file).delta.shape == ()


@pytest.mark.slow
def test_the_curve_of_format_1_is_repeated():
    curve = jd.load(STORED / "format-1" / "integrate.nc")
    again = jd.integrate(curve.model, curve.alpha, start=curve.start, **dict(curve.options))
    np.testing.assert_allclose(again.error, curve.error, rtol=1e-8)


def test_other_files_are_refused(tmp_path):
    jd.save(simulate(), tmp_path / "good.nc")
    data = xarray.load_dataset(tmp_path / "good.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "good.nc").read_bytes()[:3000])
    with pytest.raises(ValueError, match="damaged"):
        jd.load(tmp_path / "cut.nc")
    text = data.attrs["jaxdrift_result"].replace('"LVQ"', '"os.system"')
    for other, message in (
        (data.drop_attrs(), "not written by"),
        (data.assign_attrs(jaxdrift_format=99), "upgrade"),
        (data.isel(alpha=[0]), "was changed after.*alpha"),
        (data.isel(student=[0]), "dimensions have changed"),
        (data.sortby("alpha", ascending=False), "alpha has changed"),
        (data.assign_attrs(jaxdrift_result=text), "changed"),
    ):
        other.to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
        with pytest.raises(ValueError, match=message):
            jd.load(tmp_path / "other.nc")


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def half(self, path, **_):
        path.write_text("half")
        raise KeyboardInterrupt

    (tmp_path / "runs.nc").write_text("old")
    monkeypatch.setattr(xarray.Dataset, "to_netcdf", half)
    with pytest.raises(KeyboardInterrupt):
        jd.save(simulate(), tmp_path / "runs.nc")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_table_has_one_row_for_each_point():
    runs = simulate()
    table = tidy(runs).set_index(["run", "alpha"])
    assert len(table) == 8 * 3
    assert table.loc[(5, 1.0), "R_2_1"] == runs.R[5, 1, 1, 0]
