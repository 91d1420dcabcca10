"""Runs on inputs with a spectrum: against exact moments, the theory, and the other engine."""

import numpy as np
import pytest
from helpers import START, Linear, all_numbers, assert_one_law, rare

import jaxdrift as jd
from jaxdrift.schedules import linear

SHIFTING = jd.Spectrum([linear([0, 2], [3, 1]), 0.5, 0], [0.2, 0.6, 0.2], [0.5, 0.4, 0.1])
MODELS = [
    jd.LVQ(1, delta=0.5, prior=0.4, spectrum=SHIFTING, switches=[jd.Switch(1, 0.6)]),
    rare(
        jd.SCM(
            0.8, delta=0.4, drift=jd.Anchored(0.3), optimizer=jd.Momentum(0.5), spectrum=SHIFTING
        )
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_a_linear_unit_has_its_exact_mean_error_with_bands_of_one_dimension(engine):
    """The mean squared distance d from the teacher in each band obeys a linear recursion."""
    variances, sizes, N, eta = np.array([4, 2, 0.3]), np.array([1, 1, 6]), 8, 0.5
    model = Linear(eta, spectrum=jd.Spectrum(variances, sizes))
    options = {"N": N, "runs": 20_000, "start": jd.State([[0]], [[0]]), "engine": engine}
    errors = np.asarray(jd.simulate(model, np.arange(17) / N, **options).error)
    d, rate, expected = sizes / N, eta * variances / N, []
    for _ in range(17):
        expected.append(variances @ d / 2)
        d = d * (1 - 2 * rate + 2 * rate**2) + (eta / N) * rate * sizes * (variances @ d)
    doubt = errors.std(axis=0) / len(errors) ** 0.5
    assert np.all(abs(errors.mean(axis=0) - expected) < 4 * doubt)
    assert np.all(doubt < 0.02 * np.array(expected))


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.rare
def test_runs_have_the_mean_and_the_spread_of_the_theory(model):
    alphas, N, count = [0, 0.5, 2], 2000, 1024
    runs = all_numbers(jd.simulate(model, alphas, N=N, runs=count, start=START), 2)
    flow = all_numbers(jd.integrate(model, alphas, start=START), 1)
    bound = 4.5 * runs.std(axis=0) / count**0.5 + 2 / N
    assert np.all(abs(runs.mean(axis=0) - flow) < bound)
    other = model.replace(**{"spectrum.variances.1": 0.6})
    assert np.any(abs(all_numbers(jd.integrate(other, alphas, start=START), 1) - flow) > 4 * bound)
    spread = all_numbers(jd.fluctuations(model, alphas, N=N, start=START), 1)
    np.testing.assert_allclose(runs.std(axis=0), spread, 4.5 / (2 * count) ** 0.5 + 0.01, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        rare(jd.SCM(0.8, activation="relu", optimizer=jd.Spherical(), spectrum=SHIFTING)),
        jd.SCM(0.8, optimizer=jd.Feedback(0.5, 1), spectrum=SHIFTING),
    ],
)
def test_optimisers_tell_the_fields_covariance_from_the_overlaps(model):
    runs = all_numbers(jd.simulate(model, [0.5, 2], N=2000, runs=256, start=START), 2)
    flow = all_numbers(jd.integrate(model, [0.5, 2], start=START), 1)
    assert np.all(abs(runs.mean(axis=0) - flow) < 4.5 * runs.std(axis=0) / 16 + 1e-3)


@pytest.mark.slow
def test_the_engines_sample_one_law_in_bands_smaller_than_the_vectors_are_many():
    assert_one_law(MODELS[0], START, 10)


@pytest.mark.slow
def test_saved_runs_go_on_unbroken(tmp_path):
    model = Linear(0.5, spectrum=jd.Spectrum([4, 2, 0.3], [1, 1, 6]))
    options = {"N": 16, "engine": "overlaps"}
    whole = jd.simulate(model, [1, 2], runs=8, **options)
    jd.save(jd.simulate(model, [0.5, 1], runs=8, **options), tmp_path / "first.nc")
    first = jd.load(tmp_path / "first.nc")
    later = jd.simulate(model, [1, 2], start=first, **options)
    np.testing.assert_allclose(later.error, whole.error, rtol=1e-10)
    for other in {"fractions": [4, 1, 6]}, {"fractions": [1, 1, 6], "teacher": [1, 1, 1]}:
        with pytest.raises(ValueError, match="other fractions or another teacher"):
            spectrum = jd.Spectrum([4, 2, 0.3], **other)
            jd.simulate(model.replace(spectrum=spectrum), [2], start=first, **options)


def test_a_band_needs_a_coordinate():
    model = Linear(0.5, spectrum=jd.Spectrum([4, 1], [0.001, 0.999]))
    for verb in jd.simulate, jd.fluctuations:
        with pytest.raises(ValueError, match="without a coordinate at N = 50"):
            verb(model, [1], N=50)


@pytest.mark.slow
def test_a_stream_has_the_spectrums_variances_and_the_teachers_their_shares():
    model = jd.SCM(1, delta=1, spectrum=jd.Spectrum([3, 0.5], [0.25, 0.75], [0.6, 0.4]))
    stream = jd.sample(model, N=2000, examples=500, alphas=[0, 0.25])
    first, second = np.split(np.asarray(stream.inputs), [500], axis=1)
    np.testing.assert_allclose([first.var(), second.var()], [3, 0.5], rtol=0.012)
    np.testing.assert_allclose(np.sum(stream.teachers[..., :500] ** 2, axis=-1), 0.6, atol=0.07)
