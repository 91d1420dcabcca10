"""Saved results."""

import dataclasses
import json
from pathlib import Path
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from helpers import LVQ, Perceptron

import jaxdrift as jd
from jaxdrift._io.tables import tidy

ALPHAS = [0, 1, 3]
DATA = Path(__file__).with_name("data")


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


@pytest.mark.parametrize("file", sorted(DATA.glob("format-1/*.nc")), ids=lambda file: file.stem)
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
    curve = jd.load(DATA / "format-1" / "integrate.nc")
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
        (data.assign_attrs(jaxdrift_format=3), "upgrade"),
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
