"""The theory of inputs with a spectrum, and the bands that stand for many eigenvalues."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from helpers import START, Linear, Perceptron, all_numbers, rare, slow
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import jaxdrift as jd
from jaxdrift._worlds.banding import in_bands
from jaxdrift.schedules import linear, steps

TWO = jd.Spectrum((3, 0.5), (0.2, 0.8))
ERF = jd.SCM(0.6, delta=0.005, spectrum=jd.Spectrum((3, 0.5), (0.2, 0.8), teacher=(0.6, 0.4)))
LVQ = jd.LVQ(1, delta=0.1, prior=0.4, spectrum=TWO)


# From an independent implementation.
@pytest.mark.parametrize(
    ("model", "errors", "final"),
    [
        (ERF, [0.054815269, 0.013650913], 0.00975696870),
        slow(LVQ, [0.230634240, 0.226190083], 0.22622341608),
    ],
)
def test_reference_values(model, errors, final):
    np.testing.assert_allclose(jd.integrate(model, [5, 30], start=START).error, errors, atol=2e-9)
    assert jd.asymptote(model, start=START).error == pytest.approx(final, abs=2e-11)


@pytest.mark.slow
def test_a_linear_unit_follows_its_exact_solution_through_a_covariate_shift():
    """In each band R and Q obey linear equations, whose solution is a matrix exponential."""
    eta, delta, gamma, f, tau = 0.4, 0.05, 0.02, np.array([0.1, 0.3, 0.6]), np.array([0.5, 0, 0.5])

    def error_and_flow(variances):
        error = np.concatenate([-variances, variances / 2, [variances @ tau / 2]])
        learn, none = np.diag(eta * variances), np.zeros((3, 3))
        flow = np.block(
            [
                [-learn - (delta + gamma) * np.eye(3), none, (learn @ tau)[:, None]],
                [2 * learn, -2 * learn - 2 * gamma * np.eye(3), np.zeros((3, 1))],
                [np.zeros((1, 7))],
            ]
        )
        flow[3:6] += 2 * eta**2 * np.outer(f * variances, error)
        return error, flow

    (before, first), (after, second) = map(error_and_flow, np.array([[4, 1, 0], [0.5, 1, 2.0]]))
    x = scipy.linalg.expm(2 * first) @ np.concatenate([0.2 * tau, 0.04 * tau + 0.96 * f, [1]])
    expected = before @ x, after @ scipy.linalg.expm(3 * second) @ scipy.linalg.expm(first) @ x
    spectrum = jd.Spectrum([steps([3], [4, 0.5]), 1, steps([3], [0, 2])], f, tau)
    model = Linear(eta, delta=delta, gamma=gamma, spectrum=spectrum)
    curve = jd.integrate(model, [2, 6], start=jd.State([[0.2]], [[1]]))
    np.testing.assert_allclose(curve.error, expected, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        jd.LVQ(1, delta=0.3, prior=0.4, drift="rotation", optimizer=jd.Momentum(0.5)),
        rare(jd.SCM(0.5, delta=0.1, activation="relu", tasks=jd.Tasks([2, 1], 0.5))),
        rare(jd.Prototypes(1, labels=(0, 0, 1), optimizer=jd.Spherical(), teacher_overlaps=0.3)),
    ],
)
def test_bands_of_variance_one_are_white_inputs(model):
    banded = model.replace(spectrum=jd.Spectrum([1, 1], [0.3, 0.7], [0.8, 0.2]))
    white, found = (all_numbers(jd.integrate(x, [1, 5]), 1) for x in (model, banded))
    np.testing.assert_allclose(found, white, atol=1e-7)


@pytest.mark.slow
def test_the_asymptote_has_derivatives_in_every_number_of_the_spectrum():
    def error(model):
        return jd.asymptote(model, start=START).error

    gradient = jax.grad(error)(ERF).spectrum
    for name, band in itertools.product(("variances", "fractions", "teacher"), range(2)):
        value, path = getattr(ERF.spectrum, name)[band], f"spectrum.{name}.{band}"
        up, down = (error(ERF.replace(**{path: value + step})) for step in (1e-4, -1e-4))
        np.testing.assert_allclose(getattr(gradient, name)[band], (up - down) / 2e-4, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.rare
def test_a_steep_spectrums_asymptote_has_its_derivative():
    with pytest.warns(UserWarning, match="narrow"):
        spectrum = jd.Spectrum.power_law(3, 10**6)

    def error(eta):
        return jd.asymptote(jd.SCM(eta, delta=0.01, K=1, M=1, spectrum=spectrum)).error

    difference = (error(0.010001) - error(0.009999)) / 2e-6
    np.testing.assert_allclose(jax.grad(error)(0.01), difference, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.rare
def test_one_variance_rescales_time_on_the_plateau():
    """Inputs of variance v are white inputs to teachers of the squared length v, at the rate ηv."""
    banded = jd.SCM(0.3, delta=0.005, spectrum=jd.Spectrum([2, 2], [0.3, 0.7]))
    white = jd.SCM(0.6, delta=0.005, teacher_overlaps=2 * np.eye(2))
    ours, theirs = jd.plateau(banded), jd.plateau(white)
    np.testing.assert_allclose(ours.error, theirs.error, rtol=1e-8)
    np.testing.assert_allclose(ours.escape_rate, theirs.escape_rate, rtol=1e-7)


@pytest.mark.slow
def test_a_saved_curve_goes_on_with_its_bands(tmp_path):
    whole = jd.integrate(ERF, [5, 30], start=START)
    jd.save(jd.integrate(ERF, [2, 5], start=START), tmp_path / "first.nc")
    first = jd.load(tmp_path / "first.nc")
    later = jd.integrate(first.model, [6, 30], start=first)
    assert later.error[-1] == pytest.approx(float(whole.error[-1]), rel=1e-8)
    with pytest.raises(ValueError, match="State"):
        jd.integrate(ERF.replace(spectrum=jd.Spectrum([1, 2, 3])), [30], start=first)


def linear_error(shares, alphas, eta, delta=0, gamma=0, noise=0, R=0, Q=0):
    """Twice a linear unit's error. Its Laplace transform is a sum over the modes, and is inverted
    on Talbot's contour, to about 10⁻¹³ of the start.
    """
    variances, f, tau = (np.asarray(x) for x in shares)
    angle, c = (np.arange(15) + 0.5) * np.pi / 15, 0.6407
    z = 30 * (0.5017 * angle / np.tan(c * angle) - 0.6122 + 0.2645j * angle)
    dz = 0.5017 * (1 / np.tan(c * angle) - c * angle / np.sin(c * angle) ** 2) + 0.2645j

    def at(alpha):
        s, rate = z[:, None] / alpha, eta * variances
        overlap = (R + rate / s) * tau / (s + rate + delta + gamma)
        mistake = (1 - R) ** 2 * tau + (Q - R**2) * f + 2 * (delta - gamma) * overlap
        response = variances / (s + 2 * rate + 2 * gamma)
        plain = np.sum(response * (mistake + 2 * gamma * tau / s), axis=1)
        feedback = eta**2 * response @ (f * variances)
        transform = (plain + feedback * noise / s[:, 0]) / (1 - feedback)
        return np.sum(np.exp(z) * transform * dz).imag / alpha

    return np.array([at(alpha) for alpha in alphas])


def assert_within_one_percent(spectrum, values, weights):
    exact = values / values.mean(), np.full(len(values), 1 / len(values)), weights / weights.sum()
    times = np.geomspace(0.01 / exact[0][0], 1000 / exact[0][exact[0] > 0].min(), 80)
    for case in [
        {"eta": 0.01},
        {"eta": 1, "R": 1, "Q": 2},
        {"eta": 1.98, "R": 0.5, "Q": 0.5},
        {"eta": 1, "noise": 0.1, "R": 1, "Q": 1},
        {"eta": 0.5, "delta": 1e-6, "gamma": 1e-4, "noise": 0.01, "Q": 1},
    ]:
        expected, found = (
            linear_error(x, times / case["eta"], **case) for x in (exact, spectrum.shares())
        )
        counts = expected > 1e-10 * expected[0]
        np.testing.assert_allclose(found[counts], expected[counts], rtol=0.01)


@pytest.mark.filterwarnings("ignore:the spectrum of")
@pytest.mark.parametrize(
    ("exponent", "N", "source"),
    [(0.5, 200, 0), (1, 1000, -1), (1.5, 300, 1), (2, 500, 2), (5, 68, 0), slow(3, 20_000, 0.5)],
)
def test_default_bands_give_a_linear_units_error_within_one_percent(exponent, N, source):
    j, spectrum = np.arange(1.0, N + 1), jd.Spectrum.power_law(exponent, N, source)
    assert_within_one_percent(spectrum, j**-exponent, j**-source)
    assert spectrum.count < 80


@pytest.mark.parametrize("rows", [60, 300])
def test_default_bands_serve_a_table_with_nearly_constant_columns(rows):
    X = np.random.default_rng(0).normal(size=(rows, 100))
    X[:, :60] *= np.geomspace(1e-1, 1e-5, 60)
    values = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[: rows - 1] ** 2
    values = np.pad(values, (0, 100 - len(values)))
    assert_within_one_percent(jd.Spectrum.of(X), values, np.ones(100))


def test_the_default_keeps_32_bands_that_pass_and_a_named_number_is_not_raised():
    X = load_digits().data
    for default, named in zip(
        jd.Spectrum.of(X).shares(), jd.Spectrum.of(X, 32).shares(), strict=True
    ):
        np.testing.assert_array_equal(default, named)
    assert jd.Spectrum.power_law(1, 1000, bands=32).count == 32


@pytest.mark.filterwarnings("ignore:the spectrum of")
@pytest.mark.parametrize(("exponent", "source"), [(0, 3), (1e-10, 1), (500, 0), (100, -100)])
def test_extreme_power_laws_keep_their_variance(exponent, source):
    variances, fractions, _ = jd.Spectrum.power_law(exponent, 100, source).shares()
    assert np.asarray(variances) @ np.asarray(fractions) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.rare
def test_default_bands_give_an_erf_units_exponential_tail():
    values, alphas = 1 / np.arange(1.0, 201), np.geomspace(1, 240, 20)
    full, banded = (
        jd.integrate(jd.SCM(0.5, K=1, M=1, spectrum=x), alphas, rtol=1e-13, atol=1e-15).error
        for x in (jd.Spectrum(values / values.mean()), jd.Spectrum.power_law(1, 200))
    )
    assert full[-1] < 1e-7 * full[0]
    np.testing.assert_allclose(banded, full, rtol=0.01)


@pytest.mark.slow
def test_default_bands_give_the_digits_curve_within_one_percent():
    X, alphas = load_digits().data, np.geomspace(0.1, 1000, 9)
    values = np.linalg.eigvalsh(np.cov(X.T)).clip(0)
    full, banded = (
        jd.integrate(jd.SCM(0.5, delta=0.001, spectrum=spectrum), alphas, start=START).error
        for spectrum in (jd.Spectrum(values / values.mean()), jd.Spectrum.of(X))
    )
    np.testing.assert_allclose(banded, full, rtol=0.002)


@given(
    st.lists(st.just(0.0) | st.just(1.0) | st.floats(1e-9, 1e3), min_size=1, max_size=60),
    st.none() | st.integers(1, 70),
)
def test_bands_hold_whole_coordinates_and_keep_the_total_variance(values, bands):
    values = np.sort([2.0, *values])[::-1]
    variances, fractions, teacher = in_bands(values, np.arange(1.0, len(values) + 1), bands)
    sizes = fractions * len(values)
    assert len(sizes) <= (bands or len(values))
    assert sizes.min() > 0.999 and min(*variances, *teacher) >= 0
    np.testing.assert_allclose(sizes, sizes.round())
    np.testing.assert_allclose([fractions.sum(), teacher.sum()], 1)
    np.testing.assert_allclose(variances @ sizes, values.sum())
    if (bands or 32) >= len(values):
        np.testing.assert_allclose(np.repeat(variances, sizes.round().astype(int)), values, 1e-4)


def test_constant_columns_and_few_rows_give_a_band_of_no_variance():
    X = np.random.default_rng(0).normal(size=(31, 50))
    X[:, 7] = 0.1
    spectrum = jd.Spectrum.of(1e6 + 3 * X, bands=50)
    values = np.linalg.eigvalsh(np.cov(X.T))[::-1]
    np.testing.assert_allclose(spectrum.variances[:-1], values[:30] / values.mean(), rtol=1e-6)
    assert (spectrum.variances[-1], spectrum.fractions[-1]) == (0, 0.4)


def test_a_narrow_spectrum_warns():
    X = np.random.default_rng(0).normal(size=(500, 100))
    X[:, :2] *= 30
    with pytest.warns(UserWarning, match="too narrow for the theory.* is 2.2"):
        jd.Spectrum.of(X)
    with pytest.warns(UserWarning, match="exponent 2 at N = 1000 is too narrow"):
        jd.Spectrum.power_law(2, 1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.Spectrum([]), "variances must be a list"),
        (lambda: jd.Spectrum([1, -1]), "variances.* must be"),
        (lambda: jd.Spectrum([0, 0]), "variances"),
        (lambda: jd.Spectrum([1, jnp.nan]), "variances.* must be"),
        (lambda: jd.Spectrum([1, 2], [1]), "a number for each of the 2 bands"),
        (lambda: jd.Spectrum([1, 2], [1, 0]), "fractions.* must be"),
        (lambda: jd.Spectrum([1, 2], [linear([0, 1], [1, 2]), 1]), "only the variances"),
        (lambda: jd.Spectrum([1, 2], teacher=[0, 0]), "teachers' shares"),
        (lambda: jd.Spectrum.power_law(-1, 10), "exponent must be"),
        (lambda: jd.Spectrum.power_law(1, 10**14), "GiB of memory"),
        (lambda: jd.SCM(1, spectrum=[3, 0.5]), "spectrum must be like"),
        (lambda: jd.SCM(1, spectrum=TWO, drift="adversarial"), "cannot be combined with a spec"),
        (lambda: jd.integrate(Perceptron(1, spectrum=TWO), [1]), "Perceptron.error does not read"),
        (
            lambda: jd.simulate(jd.SCM(1, spectrum=jd.Spectrum([1, 2], [1, 99])), [1], N=20),
            "N = 20",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
