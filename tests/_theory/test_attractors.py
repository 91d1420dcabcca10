"""Flows that do not rest: their attractors, and the accuracy of their curves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LVQ, approx, run

import jaxdrift as jd

pytestmark = pytest.mark.slow

SPARE = jd.SCM(0.5, K=4, M=2, readout_eta=0.5)
CHAOTIC = SPARE.replace(delta=0.06, gamma=0.001)
FORCED = LVQ.replace(prior=jd.schedules.periodic(0.5, 0.3, 50))


def test_a_point_is_the_asymptote_with_its_derivatives():
    end, point = jd.attractor(LVQ), jd.asymptote(LVQ)
    assert end.kind == "point" and np.isnan(end.period)
    np.testing.assert_array_equal([end.error, *end.error_range], [point.error] * 3)
    assert end.lyapunov == point.eigenvalues[0].real


def test_a_forced_cycle_has_the_mean_and_the_range_of_the_late_curve():
    end = jd.attractor(FORCED)
    late = jd.integrate(FORCED, 1000 + np.arange(2000) / 40).error
    assert end.kind == "cycle" and end.period == approx(50, rel=1e-12) and end.lyapunov < 0
    expected = [late.mean(), late.min(), late.max()]
    np.testing.assert_allclose([end.error, *end.error_range], expected, rtol=1e-6)


@pytest.mark.rare
def test_a_cycle_that_moves_only_the_fourth_digit_is_one():
    end = jd.attractor(SPARE.replace(delta=0.0033, gamma=1e-4))
    assert end.kind == "cycle"
    np.testing.assert_allclose(end.error_range, [0.008392, 0.008393], atol=5e-7)


def test_a_map_has_a_kind_and_a_mean_in_every_cell(tmp_path):
    cells = jd.sweep(jd.attractor, CHAOTIC, {"delta": [0.001, 0.0215, 0.06]})
    assert cells.kind.values.tolist() == ["point", "cycle", "chaos"]
    assert cells.error.notnull().all()
    chaos = cells.isel(delta=2)
    # A push of 10⁻⁸ grows to the order 1 by α ≈ 6500.
    assert chaos.lyapunov == pytest.approx(np.log(1e8) / 6500, rel=0.4)
    times = np.linspace(5000, 200_000, 8000)
    late = jd.integrate(CHAOTIC, times, rtol=1e-7, atol=1e-9).error.reshape(16, -1).mean(axis=1)
    doubt = np.hypot(chaos.error_stderr, late.std(ddof=1) / 4)
    assert abs(chaos.error - late.mean()) < 4 * doubt < 0.003

    jd.save(cells, tmp_path / "map.nc")
    labels = jd.plot.sweep(jd.load(tmp_path / "map.nc")).get_legend_handles_labels()[1]
    assert {"cycle", "chaos"} <= set(labels)


def test_a_chaotic_curve_ends_where_its_accuracy_does():
    alphas = np.linspace(0, 15_000, 16)
    with pytest.warns(UserWarning, match="NaN from α = .*attractor"):
        curve = jd.integrate(CHAOTIC, alphas)
    finer = jd.integrate(CHAOTIC, alphas, rtol=1e-13, atol=1e-15)
    is_known = np.isfinite(curve.error)
    assert curve.status == jd.Status.inaccurate and finer.ok and 3 <= is_known.sum() <= 7
    np.testing.assert_allclose(curve.error[is_known], finer.error[is_known], rtol=1e-6)
    assert np.isnan(curve.R[~is_known]).all()


@pytest.mark.rare
def test_the_asymptotes_advice_names_the_attractor():
    with pytest.raises(jd.SolveError, match="attractor") as refusal:
        jd.asymptote(CHAOTIC)
    assert "cycle" not in str(refusal.value)


def test_two_periods_without_a_common_one_are_quasiperiodic():
    end = jd.attractor(FORCED.replace(eta=jd.schedules.periodic(1, 0.5, 50 / 2**0.5)))
    assert end.kind == "quasiperiodic" and end.lyapunov < 0 and np.isnan(end.period)


@pytest.mark.rare
def test_a_point_has_derivatives_and_a_cycle_has_none():
    def slopes(verb, model):
        return jax.vmap(jax.grad(lambda eta: verb(model.replace(eta=eta)).error))(
            jnp.array([1, -1.0])
        )

    np.testing.assert_allclose(slopes(jd.attractor, LVQ), slopes(jd.asymptote, LVQ), rtol=1e-9)
    assert np.isnan(slopes(jd.attractor, FORCED)).all()


def test_an_attractor_is_saved_continued_and_asked_for_in_a_file(tmp_path):
    (file := tmp_path / "x.toml").write_text("""
        attractor = {}
        [model]
        kind = "lvq"
        eta = 1
        delta = 0.2
        prior = { schedule = "periodic", mean = 0.5, amplitude = 0.3, period = 50 }
    """)
    assert run("run", file, "--out", tmp_path / "out").exit_code == 0
    end = jd.load(tmp_path / "out" / "attractor.nc")
    assert end.to_xarray().equals(jd.attractor(end.model).to_xarray())
    one_turn = jd.integrate(end.model, [end.time + end.period], start=end)
    from_zero = jd.integrate(end.model, [end.period], start=end.final)
    np.testing.assert_allclose([one_turn.R[0], from_zero.R[0]], [end.state.R] * 2, atol=1e-7)


def test_units_that_have_died_do_not_count_as_live():
    R = np.array([[0.8, 0.05], [0.1, 0.85], [1e-4, 1e-4], [0.2, 0.2]])
    start = jd.State(R, R @ R.T + 1e-8 * np.eye(4), readout=[1, -1, 1, 0.01])
    curve = jd.integrate(CHAOTIC, [0], start=start)
    assert curve.live_units[0] == 2 and curve.live_specialization[0] == approx(0.75, rel=1e-12)
    assert curve.specialization[0] == approx(0.375, rel=1e-12)
    moments = jd.simulate(CHAOTIC, [0], N=20, runs=2, start=start, keep_runs=False)
    assert moments.mean.live_units[0] == 2
