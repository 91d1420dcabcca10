import diffrax
import jax
import numpy as np
import pytest
from helpers import IDENTICAL, SYMMETRIC, ZERO, approx, random_state, rare, slow
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxdrift as jd
from jaxdrift._core.state import Start
from jaxdrift._theory.fixed_points import solve_fixed_point
from jaxdrift._theory.rosenbrock import Rodas4

DELTA_C = 0.0282249556
SMALL_ERF = jd.SCM(1, small_eta=True)
SMALL_RELU = SMALL_ERF.replace(activation="relu")


@pytest.mark.parametrize(
    ("model", "error", "within"),
    [
        (jd.LVQ(2, delta=1), 0.35620791859, 1e-10),
        (jd.LVQ(2, delta=1, gamma=2), 0.30451655734, 1e-10),
        (jd.LVQ(2, delta=1, gamma=5), 0.32661188040, 1e-10),
        (jd.SCM(0.5), 0, 1e-12),
        (jd.SCM(0.5, delta=0.005), 0.011044235028, 1e-11),
        (jd.SCM(0.5, delta=0.015), 0.027054878521, 1e-11),
        (jd.SCM(0.5, delta=0.03), 0.041969758659, 1e-11),
        slow(jd.SCM(0.5, delta=0.02, activation="relu"), 0.059825387304, 1e-11),
        slow(jd.SCM(0.5, activation="relu"), 0, 1e-12),
        slow(jd.SCM(0.5, delta=0.005, K=3), 0.0132203841, 1e-10),
        slow(jd.SCM(0.5, K=3), 0, 1e-12),
        rare(jd.SCM(0.5, K=3, activation="relu"), 0, 1e-12),
        (SMALL_ERF, 0, 1e-12),
        (SMALL_ERF.replace(delta=0.03), 0.020543007, 1e-9),
        slow(SMALL_RELU, 0, 1e-12),
        slow(SMALL_RELU.replace(delta=0.1), 0.09028717, 1e-8),
        slow(SMALL_RELU.replace(delta=0.2), 0.15792376, 1e-8),
        slow(SMALL_RELU.replace(delta=0.3), 0.19669197, 1e-8),
        # At η = 10⁻⁶ the η² term is a millionth of the flow.
        (jd.LVQ(1e-6), stats.norm.cdf(-1), 1e-7),
        (jd.SCM(1e-6, delta=3e-8), 0.020543007, 2e-8),
        slow(jd.SCM(1e-6, delta=1e-7, activation="relu"), 0.09028717, 2e-7),
    ],
)
def test_reference_asymptotes(model, error, within):
    found = jd.asymptote(model)
    assert found.error == approx(error, abs=within)
    assert found.error >= 0
    assert found.stable


@pytest.mark.parametrize(
    ("model", "error", "rate"),
    [
        (jd.SCM(0.5), 0.01464485, 0.03161816),
        (jd.SCM(0.5, delta=0.005), 0.01930854, 0.02599214),
        (jd.SCM(0.5, delta=0.015), 0.02850650, 0.0147723),
        slow(SMALL_ERF, 0.0116108, 0.0657498),
        slow(SMALL_RELU, 0.07361293, 0.2392367),
    ],
)
def test_reference_plateaus(model, error, rate):
    found = jd.plateau(model)
    assert found.error == approx(error, abs=5e-8)
    assert found.escape_rate == approx(rate, abs=5e-8)
    assert not found.stable
    assert np.all(np.diff(found.eigenvalues.real) <= 0)


@pytest.mark.parametrize(
    "start", [SYMMETRIC, IDENTICAL, ZERO], ids=["symmetric", "identical", "zero"]
)
@pytest.mark.parametrize(
    ("model", "error"),
    [
        (jd.LVQ(2, delta=1), 0.35620791859),
        (jd.SCM(0.5, delta=0.005), 0.011044235028),
        (jd.SCM(0.5, delta=0.03), 0.041969758659),
        (jd.SCM(0.5, delta=0.02, activation="relu"), 0.059825387304),
    ],
)
def test_a_symmetric_start_does_not_end_on_a_saddle(model, error, start):
    assert jd.asymptote(model, start=start).error == approx(error, rel=1e-9)


def test_a_saddle_is_left_however_slowly_it_repels():
    models = [jd.SCM(0.5, delta=DELTA_C * (1 - gap)) for gap in (1e-3, 1e-5, -1e-3)]
    near, nearer, beyond = (jd.asymptote(model, start=SYMMETRIC) for model in models)
    # At a pitchfork the amplitude goes with the root of the distance.
    assert near.specialization == approx(10 * nearer.specialization, rel=0.01)
    assert near.eigenvalues[0].real == approx(-2 * jd.plateau(models[0]).escape_rate, rel=0.01)
    assert near.error == approx(jd.asymptote(models[0]).error, rel=1e-10)
    assert beyond.specialization < 1e-9
    assert beyond.error == approx(jd.plateau(models[2]).error, rel=1e-10)


def test_coinciding_students_are_solved_to_full_accuracy():
    """Two equal students of length² q and overlap r make a problem that SciPy solves exactly."""
    from scipy.optimize import fsolve

    def flow(x):
        r, q = x
        own, teacher = 1 / np.sqrt(1 + 2 * q), 1 / np.sqrt(2 + 2 * q - r**2)
        dr = teacher * (1 - 2 * r**2 / (1 + q)) - 2 * own * r / (1 + q)
        return 2 / np.pi * dr - 0.07 * r, teacher * r - own * q

    r, q = fsolve(flow, [0.4, 0.3], xtol=1e-13)
    exact = 1 / 3 + 4 / np.pi * (np.arcsin(q / (1 + q)) - 2 * np.arcsin(r / np.sqrt(2 + 2 * q)))
    model = SMALL_ERF.replace(delta=0.07)
    assert jd.asymptote(model).error == approx(exact, rel=1e-11)
    assert jd.plateau(model).error == approx(exact, rel=1e-11)
    assert jd.plateau(model).escape_rate < -0.007, "the zero eigenvalue is no specialising mode"
    assert jd.plateau(model).stable


@pytest.mark.slow
def test_the_start_decides_between_several_attractors():
    model = jd.SCM(0.5, delta=0.013, K=4, M=4)
    assert jd.asymptote(model).error == approx(0.07515, abs=5e-6)
    specialised = jd.State(0.9 * np.eye(4), np.eye(4))
    assert jd.asymptote(model, start=specialised).error == approx(0.06826, abs=5e-6)


@given(st.integers(0, 10**6), st.floats(-7, -1), st.floats(0.2, 1), st.floats(0, 0.015))
def test_the_asymptote_is_where_the_curve_ends(seed, exponent, eta, delta):
    """Also which student takes which teacher, however small the asymmetry that decides it."""
    state, model = random_state(seed, 2, 2), jd.SCM(eta, delta=eta * delta)
    start = jd.State(10**exponent * state.R, state.Q)
    end = jd.integrate(model, [20_000], start=start).final
    np.testing.assert_allclose(jd.asymptote(model, start=start).R, end.R, atol=1e-7)


@pytest.mark.parametrize(
    ("model", "status"),
    [
        (jd.LVQ(1, delta=0.1, prior=0.85), jd.Status.diverged),  # like log α
        (jd.SCM(5, delta=0.01), jd.Status.diverged),  # like a power of α
        (jd.SCM(1.3, delta=0.01, activation="relu"), jd.Status.diverged),
        (jd.SCM(1.2, delta=0.01, activation="relu"), jd.Status.ok),
        slow(jd.SCM(0.5, delta=0.01, gamma=0.002, K=3), jd.Status.oscillates),
    ],
)
def test_a_flow_without_an_end_says_so(model, status):
    found = jd.asymptote(model, throw=False)
    assert found.status is status
    if status:
        assert np.isnan(found.error)
        assert np.isnan(found.R).all()
        assert not found.stable
        with pytest.raises(jd.SolveError, match=str(status)):
            jd.asymptote(model)


@pytest.mark.slow
def test_fixed_point_finds_either_unspecialised_point():
    model = jd.SCM(0.5, delta=0.005)
    apart = jd.fixed_point(model, jd.State(np.full((2, 2), 0.41), [[0.37, 0.32], [0.32, 0.37]]))
    assert apart.error == approx(0.01930854, abs=1e-8)
    assert apart.escape_rate == approx(0.02599214, abs=1e-8)
    together = jd.fixed_point(model, jd.State(np.full((2, 2), 0.4), np.full((2, 2), 0.34)))
    assert together.Q[0, 0] == approx(together.Q[0, 1], rel=1e-10)
    assert not together.stable
    assert abs(jax.jit(jd.SCM.flow)(model, together.state).Q).max() < 1e-14
    assert jd.plateau(model, start=together.state).error == approx(apart.error, rel=1e-10)
    with pytest.raises(jd.SolveError, match="no fixed point"):
        jd.fixed_point(jd.SCM(30, delta=0.01), SYMMETRIC)


def test_rosenbrock_solver_has_order_four():
    @jax.jit
    def miss(h):
        term = diffrax.ODETerm(lambda t, y, _: -(y**2))
        return diffrax.diffeqsolve(term, Rodas4(), 0, 1, h, jax.numpy.ones(1)).ys[0, 0] - 0.5

    assert np.log2(miss(1 / 16) / miss(1 / 32)) == approx(4, abs=0.3)


@pytest.mark.slow
def test_polishing_accepts_only_a_stable_point_right_beside_its_start():
    model = jd.SCM(0.5, delta=0.005)
    stable, saddle = jd.asymptote(model), jd.plateau(model)

    def polish(point, factor):
        start = Start(jd.State(factor * point.R, factor * point.Q), 0.0)
        return solve_fixed_point("asymptote", model, start, only_polishes=True)

    assert polish(stable, 1 + 1e-4).error == approx(stable.error, rel=1e-10)
    assert polish(stable, 0.9).status is jd.Status.not_converged
    assert polish(saddle, 1).status is jd.Status.not_converged


@pytest.mark.slow
@pytest.mark.rare
def test_a_finer_order_whose_point_is_too_far_to_polish_is_still_compared():
    model = jd.LVQ(1, delta=0.1, rule=jd.RSLVQ(0.05), order=2)
    with pytest.warns(jd.QuadratureWarning, match=r"from -?\d\S* to -?\d"):
        jd.asymptote(model)
