import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx

import jaxdrift as jd

B = {"model": jd.LVQ(1, delta=0.1), "over": "eta", "horizon": 50, "bounds": {"eta": (0.01, 5)}}


def annealed(K, horizon):
    return jd.optimize_schedule(
        jd.SCM(0.5, K=K, M=K, noise_std=0.5),
        "eta",
        horizon=horizon,
        objective="final",
        bounds={"eta": (0.001, 2)},
        start=jd.State(0.5 * np.eye(K), 0.5 * np.eye(K)),
    )


def assert_reaches(best, constants, schedule):
    assert best.constant_value == approx(constants, rel=1e-4)
    assert 0.99 * schedule < best.value < 1.001 * schedule


@pytest.mark.rare
@pytest.mark.slow
def test_through_a_plateau_it_passes_the_best_constants():
    bounds = {"eta": (0.01, 2), "gamma": (0, 0.1)}
    best = jd.optimize_schedule(jd.SCM(0.5, delta=0.005), horizon=1000, bounds=bounds)
    assert_reaches(best, 0.0116168, 0.0114496)
    assert best.model.eta(500) == approx(1.1584, rel=0.01)
    assert best.model.gamma(500) == approx(0.002874, rel=0.01)


@pytest.mark.slow
@pytest.mark.rare
def test_lvq_keeps_its_bounds_and_simulation_confirms_the_gain():
    best = jd.optimize_schedule(**B)
    assert_reaches(best, 0.2164409, 0.2145670)
    assert best.model.eta(25) == approx(1.5886, rel=0.01)
    assert best.params["eta"][0] == 5
    assert best.at_bound["eta"].tolist() == [True] + 49 * [False]

    # With one seed both meet the same data, so their difference is sharp.
    alphas = np.linspace(0, 50, 501)
    models = best.model, B["model"].replace(**best.constants)
    scheduled, constant = (jd.simulate(m, alphas, N=1000, runs=256).error for m in models)
    gains = np.trapezoid(constant - scheduled, alphas) / 50
    stderr = gains.std() / 256**0.5
    assert gains.mean() > 6 * stderr
    assert gains.mean() == approx(best.constant_value - best.value, abs=4.5 * stderr)


@pytest.mark.slow
@pytest.mark.rare
def test_it_finds_the_narrow_range_of_rates_that_leave_a_plateau_in_time():
    def search(delta, horizon, bounds):
        model, options = jd.SCM(0.5, delta=delta), {"knots": 8, "objective": "final"}
        return jd.optimize_schedule(model, "eta", horizon=horizon, bounds=bounds, **options)

    def final_error(delta, horizon, rates):
        eta = jd.schedules.linear(np.linspace(0, horizon, 8), rates)
        return jd.integrate(jd.SCM(eta, delta=delta), [horizon]).error[0]

    for delta, horizon, bounds in (0.005, 140, {"eta": (0.01, 3)}), (0.002, 130, None):
        best = search(delta, horizon, bounds)
        assert best.value < final_error(delta, horizon, 7 * [1.6] + [0.6]) < best.constant_value
        assert best.value == approx(final_error(delta, horizon, best.params["eta"]), rel=1e-6)
    # Here some constants leave it too, and lie between two points of the first scan.
    assert search(0.01, 170, None).constant_value <= final_error(0.01, 170, 8 * [1.45])


@pytest.mark.slow
@pytest.mark.rare
def test_it_anneals_in_a_stiff_world():
    spectrum = jd.Spectrum.power_law(1.0, 1000)
    unit = jd.SCM(0.1, K=1, M=1, activation="linear", noise_std=0.5, spectrum=spectrum)
    best = jd.optimize_schedule(unit, "eta", horizon=100, objective="final", knots=16)
    assert best.constant_value == approx(0.00869, rel=1e-3)
    assert best.value < 0.00219


@pytest.mark.slow
def test_a_descent_that_stalls_on_a_slope_has_not_converged():
    """The slope at each of so many knots is slight."""

    def before_a_jump(curve):
        mean = curve.model.eta.values.mean()
        return jnp.where(mean < 2, 10 - mean, 100)

    options = {"horizon": 1, "knots": 100, "objective": before_a_jump}
    with pytest.raises(jd.SolveError, match="stalled on a slope"):
        jd.optimize_schedule(jd.LVQ(1), "eta", **options)


@pytest.mark.slow
@pytest.mark.rare
def test_an_error_that_vanishes_is_no_stall():
    unit = jd.SCM(0.5, K=1, M=1, activation="linear")
    assert jd.optimize_schedule(unit, "eta", horizon=30, objective="final", knots=8).value < 1e-10


@pytest.mark.slow
@pytest.mark.rare
def test_it_rediscovers_annealing_as_one_over_alpha():
    best = annealed(1, 200)
    assert_reaches(best, 0.00158791, 0.000645242)
    slope = np.polyfit(np.log(best.times[25:]), np.log(best.params["eta"][25:]), 1)[0]
    assert slope == pytest.approx(-1, abs=0.05)


@pytest.mark.slow
@pytest.mark.rare
def test_annealing_of_two_students():
    assert_reaches(annealed(2, 1000), 0.00249576, 0.000462638)


@pytest.mark.rare
@pytest.mark.slow
def test_a_function_of_the_curve_under_vmap_and_grad():
    def value(delta):
        best = jd.optimize_schedule(
            jd.LVQ(1, delta=delta), "eta", horizon=5, knots=3, objective=lambda c: c.error.mean()
        )
        return best.value, best.status

    deltas = np.array([0.2, 0.199, 0.201, -1])
    (values, status), slopes = jax.vmap(jax.value_and_grad(value, has_aux=True))(deltas)
    assert status.tolist() == [0, 0, 0, jd.Status.invalid_input]
    assert slopes[0] == approx((values[2] - values[1]) / 0.002, rel=1e-3)
    assert np.isnan([values[3], slopes[3]]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon must be"),
        ({"knots": 1}, "knots must be"),
        ({"objective": "last"}, "'mean', 'final'"),
        ({"over": "etta"}, "did you mean 'eta'"),
        ({"bounds": {"eta": (2, 1)}}, "low < high"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jd.optimize_schedule(**B | options)
