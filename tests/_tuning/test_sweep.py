import functools
import math

import jax
import numpy as np
import pytest
from helpers import LVQ

import jaxdrift as jd
from jaxdrift._jobs import chunks

OVER = {"prior": [0.5, 0.85, 0.6], "delta": [0.1, 0.3]}


def test_a_grid_equals_single_calls_and_a_failed_cell_spoils_no_other():
    grid = jd.sweep(jd.asymptote, jd.LVQ(1), OVER)
    assert grid.R.dims == ("prior", "delta", "student", "teacher")
    assert set(grid.status.values.flat) == {jd.Status.ok, jd.Status.diverged}
    for prior in OVER["prior"]:
        for delta in OVER["delta"]:
            single = jd.asymptote(jd.LVQ(1, prior=prior, delta=delta), throw=False)
            cell = grid.sel(prior=prior, delta=delta)
            assert cell.status == single.status
            np.testing.assert_allclose(cell.error, single.error, rtol=1e-11)
            np.testing.assert_allclose(cell.R, single.R, rtol=1e-10)


@pytest.mark.slow
def test_an_axis_that_is_no_field_goes_to_the_function():
    simulate = functools.partial(jd.simulate, alphas=[0, 1], runs=4)
    grid = jd.sweep(simulate, LVQ, {"variances.0": [0.5, 1], "N": [10, 20]}, seed=3)
    assert grid.error.dims == ("variances.0", "N", "run", "alpha")
    assert grid.alpha.values.tolist() == [0, 1]
    single = simulate(LVQ.replace(**{"variances.0": 1}), N=20, seed=3)
    np.testing.assert_allclose(grid.error[1, 1], single.error, rtol=1e-10)


@pytest.mark.slow
def test_a_verb_that_returns_a_number_keeps_its_status():
    times = jd.sweep(jd.escape_time, jd.LVQ(1, delta=0.1), {"prior": [0.5, 0.85]})
    assert times.status.values.tolist() == [jd.Status.ok, jd.Status.diverged]
    assert times.value[0] > 0


@pytest.mark.slow
def test_optima_are_named_by_their_fields():
    def best(model):
        return jd.optimize(model, "eta", objective=lambda m: (m.eta - 2 * m.delta) ** 2)

    np.testing.assert_allclose(jd.sweep(best, LVQ, {"delta": [1, 2]}).best_eta, [2, 4], rtol=1e-6)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_chunks_cover_the_grid_in_order(monkeypatch, backend):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 7 * 24)
    monkeypatch.setattr(chunks, "is_accelerated", lambda: backend == "gpu")
    eta, delta = np.arange(23.0), np.arange(5.0)

    def both(model):
        return {
            "sum": 100 * model.eta + model.delta,
            "pair": jax.numpy.stack([model.eta, model.delta]),
        }

    grid = jd.sweep(both, LVQ, {"eta": eta, "delta": delta})
    np.testing.assert_array_equal(grid["sum"], 100 * eta[:, None] + delta)
    assert grid.pair.shape == (23, 5, 2)


def test_a_function_that_jax_cannot_trace_is_called_cell_by_cell():
    grid = jd.sweep(lambda model: float(jd.asymptote(model).error), jd.LVQ(1), OVER)
    compiled = jd.sweep(jd.asymptote, jd.LVQ(1), OVER)
    np.testing.assert_allclose(grid.value, compiled.error, rtol=1e-11)
    np.testing.assert_array_equal(grid.status, compiled.status)
    assert jd.sweep(lambda model: len(f"{model.eta:.1f}"), LVQ, {"eta": [10]}).value == 4


@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["traced", "plain"])
def test_each_result_keeps_its_own_times_even_if_they_agree_in_one_cell(convert):
    def runs(model):
        fixed, scaled = np.array([0, 1, 3]), np.array([0, 1, 3]) / convert(model.eta)
        simulate = functools.partial(jd.simulate, model, N=20, runs=300)
        return {"fixed": simulate(fixed), "scaled": simulate(scaled)}

    grid = jd.sweep(runs, LVQ, {"eta": [1, 0.5]})
    assert grid.fixed_error.dims == ("eta", "run", "alpha")
    assert grid.scaled_error.dims == ("eta", "run", "scaled_alpha")
    assert grid.alpha.values.tolist() == [0, 1, 3]
    assert grid.scaled_alpha.values.tolist() == [[0, 1, 3], [0, 2, 6]]


@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["traced", "plain"])
def test_errors_mean_the_same_with_and_without_a_trace(convert):
    def error(model, N=20):
        model = model.replace(gamma=convert(model.gamma))
        return jd.simulate(model, [0, 1, 3], N=N, runs=300).error.mean()

    # A step cannot take away more than all of the weights, so gamma is at most N.
    grid = jd.sweep(error, LVQ, {"gamma": [30, 0.1]})
    assert grid.status.values.tolist() == [jd.Status.invalid_input, jd.Status.ok]
    np.testing.assert_array_equal(grid.value, [np.nan, error(LVQ.replace(gamma=0.1))])
    assert list(grid) == ["value", "status"]
    with pytest.raises(ValueError, match="N must"):
        jd.sweep(error, LVQ, {"gamma": [30, 0.1]}, N=2)
    with pytest.raises(ValueError, match="invalid literal"):
        jd.sweep(lambda model: convert(model.eta) * int("x"), LVQ, {"eta": [1, 2]})


def test_a_users_own_error_in_one_cell_is_raised():
    with pytest.raises(ValueError, match=r"math domain|expected a positive"):
        jd.sweep(lambda model: math.log(2 - float(model.eta)), LVQ, {"eta": [1, 3]})


def test_a_cell_that_raises_is_nan_in_every_kind_of_array():
    def fn(model):
        if model.eta == 1:
            raise jd.SolveError("none", jd.Status.oscillates)
        return {"count": 3, "flag": True, "runs": jd.simulate(model, [0, 1, 3], N=20, runs=300)}

    grid = jd.sweep(fn, LVQ, {"eta": [1, 2]})
    assert grid.status.values.tolist() == [jd.Status.oscillates, jd.Status.ok]
    np.testing.assert_array_equal(grid["count"], [np.nan, 3])
    np.testing.assert_array_equal(grid.flag, [np.nan, 1])
    assert grid.runs_error.isnull().all(["run", "alpha"]).values.tolist() == [True, False]
    assert grid.run.values.tolist() == list(range(300))


def test_arrays_of_different_sizes_are_filled_up():
    grid = jd.sweep(lambda model: model.start().Q[0], jd.SCM(1), {"K": [1, 2]})
    np.testing.assert_array_equal(grid.value, [[0.5, np.nan], [0.5, 0.49]])


def test_a_function_is_read_afresh_each_time():
    factor = 1

    def scaled(model):
        return factor * model.eta

    assert jd.sweep(scaled, LVQ, {"eta": [2]}).value == 2
    factor = 3
    assert jd.sweep(scaled, LVQ, {"eta": [2]}).value == 6


def test_progress_goes_to_standard_error(capsys):
    jd.sweep(lambda model: model.eta, LVQ, {"eta": [1, 2]}, progress=True)
    captured = capsys.readouterr()
    assert "100%" in captured.err
    assert not captured.out


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda fn: fn,
        pytest.param(jax.jit, marks=pytest.mark.slow),
        pytest.param(
            lambda fn: lambda m: jax.jvp(fn, (m,), (m,))[1],
            marks=[pytest.mark.slow, pytest.mark.rare],
        ),
        lambda fn: lambda m: {"end": float(fn(m))},
    ],
    ids=["array", "jit", "jvp", "untraceable"],
)
def test_a_failed_cell_has_a_status_whatever_the_function_returns(wrapped):
    fn = wrapped(lambda model: jd.asymptote(model, throw=False).error)
    grid = jd.sweep(fn, jd.LVQ(1, delta=0.1), {"prior": [0.5, 0.85]})
    failure = jd.Status.not_converged if wrapped is jax.jit else jd.Status.diverged
    assert grid.status.values.tolist() == [jd.Status.ok, failure]
    assert next(iter(grid.values())).isnull().values.tolist() == [False, True]


@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["traced", "plain"])
def test_a_variable_may_have_any_name(convert, tmp_path):
    kept = ["code", "model", "ok", "lanes", "dims", "attrs", "eta_value", "a_b", "pair", "x/y"]
    renamed = {"status": "status_value", "eta": "eta_value_value", "pair_0": "pair_0_value"}
    factors = {name: 2.0 + i for i, name in enumerate([*kept, *renamed])}

    def fn(model):
        eta = convert(model.eta)
        found = {name: factor * eta for name, factor in factors.items()}
        return found | {"a": {"b": -eta}, "pair": found["pair"] * jax.numpy.ones(2)}

    jd.save(jd.sweep(fn, LVQ, {"eta": [1, 2.5]}), tmp_path / "grid.nc")
    grid = jd.load(tmp_path / "grid.nc")
    for name, factor in factors.items():
        values = grid[(renamed | {"a_b": "a_b_value"}).get(name, name)].values
        assert values.reshape(2, -1)[:, 0].tolist() == [factor, 2.5 * factor], name
    assert grid.a_b.values.tolist() == [-1, -2.5]
    assert grid.eta.values.tolist() == [1, 2.5]
    assert grid.status.values.tolist() == [jd.Status.ok] * 2


def test_a_variable_called_status_hides_no_failure():
    def fn(model):
        return {"status": float(jd.asymptote(model).error)}

    grid = jd.sweep(fn, jd.LVQ(1, delta=0.1), {"prior": [0.5, 0.85]})
    assert grid.status.values.tolist() == [jd.Status.ok, jd.Status.diverged]
    assert grid.status_value[0] == pytest.approx(0.21540498)


@pytest.mark.parametrize("axis", ["code", "status", "alpha", "run", "student", "error"])
def test_an_axis_may_have_any_name(axis):
    def fn(model, **seed):
        return jd.simulate(model, [0, 1, 3], N=20, runs=300, seed=int(seed[axis]))

    grid = jd.sweep(lambda model, **seed: float(model.eta) and fn(model, **seed), LVQ, {axis: [3]})
    single = fn(LVQ, **{axis: 3}).to_xarray()
    expected = single if axis == "code" else single.rename({axis: f"{axis}_value"})
    assert grid.sel({axis: 3}, drop=True).equals(expected)


def test_results_share_only_the_dimensions_that_they_agree_on():
    def fn(model):
        few, many = (jd.simulate(model, [float(model.eta)], N=20, runs=n) for n in (299, 300))
        return {"few": few, "many": many, "alpha": 7.0, "many_error": 8.0}

    grid = jd.sweep(fn, LVQ, {"eta": [1]})
    assert grid.few_error.dims == ("eta", "run", "alpha")
    assert grid.many_error.dims == ("eta", "many_run", "alpha")
    assert (grid.alpha.item(), grid.alpha_value.item(), grid.many_error_value.item()) == (1, 7, 8)


def test_a_cell_that_a_trace_cannot_finish_is_the_plain_call():
    calls = []

    def fn(model):
        calls.append(isinstance(model.eta, jax.core.Tracer))
        return jax.numpy.sqrt(model.eta - 2) if calls[-1] else -model.eta

    grid = jd.sweep(fn, LVQ, {"eta": [3, 1, 6]})
    assert calls == [True, False]
    assert grid.value.values.tolist() == [1, -1, 2]
    assert grid.status.values.tolist() == [jd.Status.ok] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("throw", "expected"), [(True, np.nan), (False, 0.5)])
def test_a_function_hides_a_failure_only_if_its_single_call_does(throw, expected):
    def capped(model):
        return jax.numpy.fmin(jd.asymptote(model, throw=throw).error, 0.5)

    grid = jd.sweep(capped, jd.LVQ(1, delta=0.1), {"prior": [0.5, 0.85]})
    assert grid.status.values.tolist() == [jd.Status.ok, jd.Status.diverged]
    np.testing.assert_allclose(grid.value, [0.21540498, expected])
