"""Runs on a user's table, and streams for other software."""

import jax
import numpy as np
import pandas
import pytest
from helpers import START, Linear, Perceptron
from scipy import special
from sklearn.datasets import load_digits

import jaxdrift as jd

MIXING = np.random.default_rng(0).normal(size=(12, 12))
TABLE = 5 + np.random.default_rng(1).exponential(size=(1100, 12)) @ MIXING
ROWS = (TABLE - TABLE.mean(axis=0)) / np.sqrt(TABLE.var(axis=0).mean())
ERF = jd.SCM(0.7, delta=0.2, noise_std=0.1, switches=[jd.Switch(1, 0.5)])


def simulate(model=ERF, alphas=(1, 3), **options):
    return jd.simulate(model, alphas, **{"data": TABLE, "runs": 4, "seed": 3} | options)


def g(x):
    return special.erf(x / 2**0.5).sum(axis=-1)


def test_a_run_is_that_of_plain_numpy_on_its_stream():
    stream = jd.sample(ERF, data=TABLE, examples=36, seed=3, alphas=[0, 1, 3], start=START)
    W, teachers, errors = np.array(stream.W), np.asarray(stream.teachers), []
    np.testing.assert_allclose([W @ teachers[0].T, W @ W.T], [START.R, START.Q], atol=1e-12)
    for count, (xi, target) in enumerate(
        zip(*map(np.asarray, (stream.inputs, stream.targets)), strict=True), 1
    ):
        assert abs(ROWS - xi).max(axis=1).min() < 1e-12
        h = W @ xi
        W += 0.7 / 12 * np.outer((target - g(h)) * np.sqrt(2 / np.pi) * np.exp(-(h**2) / 2), xi)
        if count in (12, 36):
            B = teachers[len(errors) + 1]
            errors.append(np.mean((g(ROWS @ B.T) - g(ROWS @ W.T)) ** 2) / 2)
    np.testing.assert_allclose(simulate(start=START).error[0], errors, rtol=1e-9)


def test_rows_are_drawn_evenly():
    inputs = jd.sample(Linear(1), data=TABLE[:5], examples=5000).inputs
    counts = np.unique(inputs[:, 0], return_counts=True)[1]
    np.testing.assert_allclose(counts, np.full(5, 1000), atol=4 * (5000 * 0.2 * 0.8) ** 0.5)


def test_units_offsets_containers_and_a_spectrum_change_nothing():
    expected = simulate().error
    np.testing.assert_allclose(simulate(data=1e-150 * (TABLE - 7)).error, expected, rtol=1e-9)
    np.testing.assert_array_equal(simulate(data=pandas.DataFrame(TABLE)).error, expected)
    np.testing.assert_array_equal(simulate(data=TABLE.tolist(), N=12).error, expected)
    banded = ERF.replace(spectrum=jd.Spectrum([3, 0.5]))
    np.testing.assert_array_equal(simulate(banded).error, expected)


def test_a_file_records_the_table_without_holding_it_and_its_runs_go_on(tmp_path):
    jd.save(simulate(alphas=[0.5, 1], keep_weights=True), path := tmp_path / "runs.nc")
    first, other = jd.load(path), simulate(data=TABLE[::-1])
    assert (
        first.input_table.shape == TABLE.shape
        and first.input_table.digest != other.input_table.digest
    )
    assert first.to_xarray().attrs["data_digest"] == simulate().input_table.digest
    assert path.stat().st_size < TABLE.nbytes
    later = jd.simulate(ERF, [1, 3], data=TABLE, start=first)
    np.testing.assert_allclose(later.error, simulate().error, rtol=1e-12)
    with pytest.raises(ValueError, match="learnt from a table of 1100 × 12"):
        jd.simulate(ERF, [1, 3], N=12, start=first)


def test_a_checkpoint_belongs_to_its_table(tmp_path):
    simulate(checkpoint=tmp_path / "job")
    with pytest.raises(ValueError, match="digest"):
        simulate(data=TABLE[::-1], checkpoint=tmp_path / "job")


@pytest.mark.slow
@pytest.mark.rare
def test_gaussian_rows_give_the_theorys_curve_with_tasks_and_an_optimiser():
    X = np.random.default_rng(0).normal(size=(8000, 400)) * np.repeat([2, 0.5], [100, 300])
    parts = {"tasks": jd.Tasks([2, 1], 0.5), "optimizer": jd.Averaging(0.5), "drift": "rotation"}
    model = jd.SCM(0.6, delta=0.1, spectrum=jd.Spectrum.of(X, bands=4), **parts)
    theory = jd.integrate(model, [0.5, 3]).task_errors
    errors = np.asarray(jd.simulate(model, [0.5, 3], data=X, runs=64).task_errors)
    bound = 4 * errors.std(axis=0) / 8 + 4 * theory / 400
    assert np.all(abs(errors.mean(axis=0) - theory) < bound)
    white = jd.integrate(model.replace(spectrum=None), [0.5, 3]).task_errors
    assert np.any(abs(white - theory) > 4 * bound)


@pytest.mark.slow
def test_the_digits_have_their_reference_values():
    """From an independent implementation, whose 200 runs leave 2% in doubt."""
    X, alphas = load_digits().data, [1, 3, 10, 30]
    model = jd.SCM(0.5, delta=0.01, spectrum=jd.Spectrum.of(X))
    theory = jd.integrate(model, alphas, start=START).error
    np.testing.assert_allclose(theory, [0.0960, 0.0489, 0.0250, 0.0156], rtol=0.005)
    runs = jd.simulate(model, alphas, data=X, runs=1000, start=START).error.mean(axis=0)
    np.testing.assert_allclose(runs, [0.0907, 0.0449, 0.0224, 0.0162], rtol=0.07)


@pytest.mark.slow
def test_runs_on_a_table_work_under_jit_and_vmap():
    tables = np.stack([TABLE, TABLE[::-1]])
    found = jax.jit(jax.vmap(lambda X: simulate(data=X).error))(tables)
    np.testing.assert_allclose(found, [simulate(data=X).error for X in tables], rtol=1e-9)


@pytest.mark.slow
def test_a_traced_stream_tells_of_bad_input():
    @jax.jit
    def is_ok(X, R):
        return jd.sample(Linear(1), data=X, examples=3, start=jd.State(R, np.eye(1))).ok

    assert is_ok(TABLE, np.eye(1) / 2)
    assert not is_ok(TABLE, 2 * np.eye(1))
    assert not is_ok(changed(np.nan, float), np.eye(1) / 2)


def test_likely_mistakes_get_a_warning():
    with pytest.warns(UserWarning, match="column 'index' of data holds 100% of the variance"):
        simulate(data=pandas.DataFrame(TABLE[:, 1:]).reset_index())
    with pytest.warns(UserWarning, match="like a covariance matrix"):
        jd.Spectrum.of(np.cov(np.random.default_rng(0).normal(size=(60, 500))))
    with pytest.raises(ValueError, match="cannot shift these inputs"):
        simulate(ERF.replace(spectrum=jd.Spectrum([jd.schedules.steps([1], [1, 2]), 1])))
    runs = simulate()
    assert runs.final.Q.shape == (4, 2, 2)
    with pytest.raises(ValueError, match="the error would jump"):
        simulate(start=runs.final)
    with pytest.raises(ValueError, match="the error would jump"):
        jd.integrate(ERF, [5], start=runs)


@pytest.mark.slow
def test_a_sweep_tells_its_tables_and_spectra_apart():
    tables = {"data": [TABLE, TABLE[::-1]]}
    found = jd.sweep(jd.simulate, ERF, tables, alphas=[1, 3], runs=4, seed=3)
    assert simulate().input_table.digest in found["data"].values[0]
    np.testing.assert_allclose(found.error[1], simulate(data=TABLE[::-1]).error)
    spectra = {"spectrum": [jd.Spectrum.power_law(x, 1000) for x in (0.3, 0.5)]}
    assert len(set(jd.sweep(lambda model: model.eta, ERF, spectra).spectrum.values)) == 2


def changed(value, dtype=object):
    table = TABLE.astype(dtype)
    table[700, 3] = value
    return table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": changed(np.nan, float)}, r"row 700, column 3 \(counted from 0\) is empty"),
        ({"data": changed(-np.inf, float)}, "row 700, column 3 .* is infinite"),
        ({"data": changed("1.5")}, "row 700, column 3 .* holds the text '1.5'"),
        ({"data": np.ma.masked_equal(changed(0, float), 0)}, "row 700, column 3 .* is empty"),
        ({"data": pandas.DataFrame(changed(None)).add_prefix("x")}, "row 700, column 'x3' is emp"),
        ({"data": [[1, 2], [3]]}, "row 1 of data has 1 cells"),
        ({"data": TABLE[0]}, r"got shape \(12,\)"),
        ({"data": np.ones((9, 12))}, "all its rows are the same"),
        ({"data": np.broadcast_to(0.0, (10**8, 10**5))}, "100,000,000 × 100,000 would need"),
        ({"data": "x.csv"}, "array or a DataFrame"),
        ({"data": TABLE[:, :3]}, "must be at least"),
        ({"N": 13}, "the 12 columns of data"),
        ({"engine": "overlaps"}, "needs engine='weights'"),
        ({"model": jd.LVQ(1)}, "LVQ cannot learn from data=.*clusters"),
        ({"model": Perceptron(1)}, "needs Perceptron to define loss"),
        ({"model": jd.SCM(1, drift="adversarial")}, "'adversarial' cannot be combined with data="),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        simulate(**options)


def test_held_out_rows_show_what_few_rows_leave_unlearnt():
    rows = np.random.default_rng(0).normal(size=(400, 24))
    model = jd.SCM(0.5, K=1, M=1, activation="linear")
    runs = jd.simulate(model, [40], data=rows[:8], test=rows[8:], runs=4, keep_weights=True)
    scaled = (rows[8:] - rows[:8].mean(axis=0)) / rows[:8].var(axis=0).mean() ** 0.5
    expected = np.mean(((runs.W - runs.B)[:, 0] @ scaled.T) ** 2, axis=1) / 2
    np.testing.assert_allclose(runs.test_error[:, 0], expected, rtol=1e-10)
    assert runs.error.max() < 1e-6 < 0.2 < expected.min()
    assert "error on the table's rows" in repr(runs)
    assert jd.plot.curves(runs).get_ylabel() == "error on the table's rows"
