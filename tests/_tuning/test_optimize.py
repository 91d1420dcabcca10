import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, difference, rare, slow

import jaxdrift as jd

BOTH = "eta", "gamma"


@pytest.mark.parametrize(
    ("model", "best", "error"),
    [
        (jd.LVQ(1, delta=1e-4), {"eta": 0.04164}, 0.16036620),
        (jd.LVQ(30, delta=0.01), {"eta": 0.4372}, 0.17572351),
        (jd.LVQ(1e-3, delta=0.1), {"eta": 1.5886}, 0.21154027),
        slow(jd.SCM(0.5, delta=0.015), {"gamma": 0.005616}, 0.025824776452),
        slow(jd.SCM(0.5, delta=0.005), {"eta": 1.1584, "gamma": 0.002874}, 0.0076354616),
        slow(jd.SCM(0.5, delta=0.03), {"eta": 0.9049, "gamma": 0.013199}, 0.0368868446),
        # From the unspecialised local minimum, and from a guess that diverges.
        slow(
            jd.SCM(0.6867, delta=0.03, gamma=0.0298),
            {"eta": 0.9049, "gamma": 0.013199},
            0.0368868446,
        ),
        slow(jd.SCM(20, delta=0.005), {"eta": 1.1584, "gamma": 0.002874}, 0.0076354616),
        rare(jd.SCM(1, delta=0.2, activation="relu", small_eta=True), {"gamma": 0.0871}, 0.151264),
    ],
)
def test_reference_optima(model, best, error):
    found = jd.optimize(model, over=tuple(best))
    assert found.value == pytest.approx(error, rel=5e-6 if model.delta == 0.2 else 5e-8)
    assert {name: float(value) for name, value in found.params.items()} == pytest.approx(
        best, rel=6e-4
    )
    assert not any(found.at_bound.values())
    assert found.flat_directions().shape == (0, len(best))
    assert found.history.value[-1] == found.value
    assert np.all(np.diff(found.history.value) < 1e-14)


@pytest.mark.parametrize("delta", [1e-4, 1e-2, 1])
@pytest.mark.slow
@pytest.mark.rare
def test_symmetric_lvq_has_a_line_of_optima(delta):
    found = jd.optimize(jd.LVQ(1, delta=delta), over=BOTH)
    ((d_eta, d_gamma),) = found.flat_directions()
    # The line ends at the best η without decay.
    end = jd.optimize(jd.LVQ(1, delta=delta), over="eta")
    assert found.value == approx(end.value, rel=1e-10)
    reach = found.params["eta"] - found.params["gamma"] * d_eta / d_gamma
    assert reach == approx(end.params["eta"], rel=1e-3)
    if delta == 1:
        assert found.value == pytest.approx(0.3023554003, abs=1e-10)
        assert d_gamma / d_eta == pytest.approx((0.7438 - 1.6332) / (5 - 0.5), rel=1e-3)


@pytest.mark.slow
def test_an_optimum_on_a_bound_is_reported():
    found = jd.optimize(jd.LVQ(1), over=BOTH)
    assert found.params == {"eta": 1e-6, "gamma": 0}
    assert all(found.at_bound.values())
    assert "(at a bound)" in repr(found)
    capped = jd.optimize(jd.LVQ(5, delta=0.1), over="eta", bounds={"eta": (0.1, 1)})
    assert capped.model.eta == 1
    assert capped.at_bound["eta"]


@pytest.mark.slow
def test_a_guess_in_a_diverging_region_is_left():
    found = jd.optimize(jd.LVQ(1, delta=0.1, prior=0.85), over=BOTH)
    assert found.value < 0.15, "always guessing the commoner label is the error to beat"


@pytest.mark.slow
@pytest.mark.rare
def test_vmap_gives_the_line_of_optima_and_a_status_for_each():
    deltas = jnp.array([1e-4, 0.01, 0.1, -1])
    line = jax.vmap(lambda delta: jd.optimize(jd.LVQ(1, delta=delta), over="eta"))(deltas)
    np.testing.assert_allclose(line.value, [0.16036620, 0.17572351, 0.21154027, np.nan], rtol=1e-7)
    assert line.status.tolist() == [0, 0, 0, jd.Status.invalid_input]
    assert line.to_xarray().best_eta.dims == ("batch_0",)


@pytest.mark.slow
def test_no_point_of_a_fine_grid_beats_the_optimum():
    """The two minima change places between the middle drifts; the others lie far away."""
    for delta in 1e-4, 0.033, 0.035, 1:
        model = jd.SCM(0.5, delta=delta)
        over = {"eta": np.linspace(0.6, 1.3, 15), "gamma": delta * np.linspace(0.3, 1.1, 17)}
        least = jd.sweep(jd.asymptote, model, over).error.min().item()
        assert 0.999 * least < jd.optimize(model, over=BOTH).value <= least


@pytest.mark.slow
def test_hessian_and_derivatives_of_an_optimum():
    model = jd.LVQ(1, delta=0.1)

    def numbers(model):
        found = jd.optimize(model, over="eta")
        return jnp.stack([found.value, found.params["eta"]])

    slopes = jax.jacfwd(
        lambda delta, offset: numbers(model.replace(delta=delta, offset=offset)), (0, 1)
    )(0.1, 1.0)
    for slope, path in zip(slopes, ("delta", "offset"), strict=True):
        np.testing.assert_allclose(slope, difference(numbers, model, path, 3e-3), rtol=2e-4)

    found = jd.optimize(model, over="eta")
    etas = found.params["eta"] + np.array([-1e-3, 0, 1e-3])
    errors = jd.sweep(jd.asymptote, model, {"eta": etas}).error
    assert found.hessian[0, 0] == pytest.approx(np.diff(errors, 2)[0] / 1e-6, rel=1e-5)


@pytest.mark.slow
def test_own_objective_with_a_closure_a_dotted_field_and_a_moving_bound():
    def solve(centre, top):
        def objective(model):
            return (model.variances[0] - centre) ** 2 + (model.gamma - 2 * model.variances[0]) ** 2

        over = "variances.0", "gamma"
        found = jd.optimize(jd.LVQ(1), over, objective=objective, bounds={"gamma": (0, top)})
        return jnp.stack([*found.params.values(), found.value])

    # With gamma at the top, the variance is (centre + 2 top)/5 and the value (2 centre − top)²/5.
    solved = jax.jit(lambda *args: (solve(*args), jax.jacrev(solve, (0, 1))(*args)))(3.0, 1.0)
    np.testing.assert_allclose(solved[0], [1, 1, 5], rtol=1e-6)
    np.testing.assert_allclose(solved[1], [[0.2, 0, 4], [0.4, 1, -2]], atol=1e-5)


@pytest.mark.slow
@pytest.mark.rare
def test_an_objective_through_integrate():
    def mean_error(model):
        errors = jd.integrate(model, np.linspace(0, 50, 2001)).error
        return jnp.trapezoid(errors) / 2000

    found = jd.optimize(jd.LVQ(1, delta=0.1), "eta", objective=mean_error, scan=False)
    assert found.value == pytest.approx(0.2164409, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective",
    [
        lambda m: -m.eta,
        lambda m: 0.1 + jnp.exp(-m.eta),
        lambda m: jnp.where(m.eta < 2, -m.eta, jnp.nan),
    ],
    ids=["unbounded", "saturating", "edge-of-nan"],
)
def test_an_objective_without_a_minimum_says_so(objective):
    with pytest.raises(jd.SolveError, match="no minimum"):
        jd.optimize(jd.LVQ(1), "eta", objective=objective)


@pytest.mark.slow
def test_a_stalled_search_goes_on_without_derivatives():
    """The minimum lies in a sharp valley that runs across both fields."""

    def solve(centre):
        def objective(model):
            return 1 + 3 * abs(model.eta - 2 * model.gamma) + abs(model.eta + model.gamma - centre)

        return jd.optimize(jd.LVQ(1), BOTH, objective=objective)

    found = solve(jnp.array(3.0))
    assert found.derivative_free and "without derivatives" in repr(found)
    assert found.params == {"eta": approx(2, rel=1e-4), "gamma": approx(1, rel=1e-4)}
    assert found.history.value[-1] == found.value == approx(1, abs=1e-4)
    assert np.isnan(found.hessian).all()
    assert np.isnan(jax.grad(lambda centre: solve(centre).value)(jnp.array(3.0)))


@pytest.mark.slow
def test_the_search_follows_a_narrow_valley_between_two_kinks_or_says_that_it_could_not():
    def search(steepness, power):
        shape = jnp.array([steepness, power], float)

        def objective(model):
            floor = 2 * (model.gamma + 1e-9) ** shape[1]
            walls = abs(model.eta - floor) + abs(model.delta - 0.3 * model.gamma)
            return 1 + shape[0] * walls + abs(model.gamma - 0.7)

        model = jd.LVQ(1, delta=0.1, gamma=0.1)
        return jd.optimize(model, ("eta", "gamma", "delta"), objective=objective, throw=False)

    for found in search(30, 1), search(100, 1), search(3, 2):
        assert found.params["gamma"] == approx(0.7, rel=1e-3)
        assert found.value == approx(1, abs=1e-3)
    with pytest.raises(ValueError, match="flat directions are not known"):
        found.flat_directions()
    # Along a valley that is both steep and curved the steps are short, and may run out.
    for found in search(30, 2), search(100, 2), search(1000, 2):
        assert found.status is jd.Status.not_converged or found.value == approx(1, abs=1e-2)


@pytest.mark.slow
def test_ripples_that_mislead_the_gradient_do_not_stop_the_search_under_jit():
    def objective(model):
        ripples = 1e-7 * jnp.sin(1e9 * model.eta) + 1e-7 * jnp.sin(1e9 * model.gamma)
        return 1 + jnp.log(model.eta / 0.3) ** 2 + (model.gamma - 0.7) ** 2 + ripples

    found = jax.jit(lambda model: jd.optimize(model, BOTH, objective=objective))(jd.LVQ(1))
    assert found.ok and found.derivative_free
    assert found.params == {"eta": approx(0.3, rel=2e-3), "gamma": approx(0.7, rel=2e-3)}


@pytest.mark.slow
def test_the_limits_of_a_replay_are_bounds():
    """A target of zero asks for all the decay there is, and the objective for the least memory."""
    X = np.random.default_rng(0).normal(size=(50, 3))
    unit = jd.SCM(0.01, K=1, M=1, activation="linear", optimizer=jd.Momentum(2))

    def objective(model):
        loss = jd.replay(model, X, np.zeros(50), start=np.ones((1, 3)), scale=False).loss
        return loss - model.gamma + model.optimizer.memory

    found = jd.optimize(unit, ("gamma", "optimizer.memory"), objective=objective)
    assert found.params == {"gamma": 3, "optimizer.memory": approx(1 / 3, rel=1e-12)}
    assert all(found.at_bound.values()) and not found.derivative_free


@pytest.mark.slow
@pytest.mark.rare
def test_the_best_rate_for_a_late_error_is_that_for_the_asymptote():
    def late_error(model):
        return jd.integrate(model, [1000.0]).error[0]

    found = jd.optimize(jd.LVQ(1, delta=0.1), "eta", objective=late_error)
    assert not found.derivative_free
    assert (found.params["eta"], found.value) == (approx(1.5886, rel=1e-4), approx(0.21154027))


@pytest.mark.slow
def test_a_failed_search_is_nan_with_nan_derivatives():
    def value(delta):
        return jd.optimize(jd.LVQ(1, delta=delta), "eta", objective=lambda m: m.delta / m.eta).value

    assert np.isnan(jax.value_and_grad(value)(1.0)).all()


@pytest.mark.slow
def test_a_nan_that_the_objective_does_not_use_does_no_harm():
    table = jnp.array([2, jnp.nan])
    found = jd.optimize(jd.LVQ(1), "eta", objective=lambda m: (m.eta - table[0]) ** 2 + 1)
    assert (found.params["eta"], found.value) == (approx(2, rel=1e-6), approx(1))


def test_a_minimum_below_rounding_errors_is_found():
    model = jd.LVQ(0.00124, delta=0.113, prior=0.31, offset=3.14, variances=(0.0569, 0.0569))
    best = jd.optimize(model, "eta")
    left, middle, right = (
        jd.asymptote(model.replace(eta=best.params["eta"] * x)).error for x in (0.98, 1, 1.02)
    )
    assert 5 < best.params["eta"] < 20
    assert best.value == approx(middle, rel=1e-6, abs=0)
    assert 0 < middle < min(left, right) < 1e-16


@pytest.mark.slow
@pytest.mark.rare
def test_the_default_objective_is_polled_too_if_its_descent_ends_early():
    """The descent's four steps alone end at 0.21193."""
    best = jd.optimize(jd.LVQ(12, delta=0.1), "eta", scan=False, max_steps=4, throw=False)
    assert best.history.value[-1] == approx(0.21154027, rel=1e-4)
