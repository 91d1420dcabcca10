"""The theory of learners with an optimiser."""

import shutil

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from helpers import START, STORED, ZERO, Perceptron, approx, assert_gradient, rare

import jaxdrift as jd
from jaxdrift._io.experiment import read
from jaxdrift.schedules import steps

MOMENTUM = jd.LVQ(1, delta=0.1, gamma=0.05, optimizer=jd.Momentum(1.5))
AVERAGING = jd.SCM(1, delta=0.002, noise_std=0.3, optimizer=jd.Averaging(5, pull=0.1))
FEEDBACK = jd.SCM(4, delta=0.005, noise_std=0.1, optimizer=jd.Feedback(2, power=0.5))
SPHERICAL = jd.SCM(0.8, delta=0.005, optimizer=jd.Spherical())


# From an independent NumPy implementation.
@pytest.mark.parametrize(
    ("model", "errors"),
    [
        (MOMENTUM, [0.231579099, 0.231836803]),
        (AVERAGING, [0.110805987, 0.024786735]),
        (FEEDBACK, [0.077334004, 0.024070330]),
        (SPHERICAL, [0.026615299, 0.018192920]),
    ],
)
def test_reference_curves(model, errors):
    np.testing.assert_allclose(jd.integrate(model, [5, 30], start=START).error, errors, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "error", "modes"),
    [
        (MOMENTUM, 0.23183681296, 18),
        rare(AVERAGING, 0.01636038304, 18),
        (FEEDBACK, 0.01215598471, 8),
    ],
)
def test_reference_asymptotes(model, error, modes):
    end = jd.asymptote(model, start=START)
    assert end.error == approx(error, rel=1e-9)
    assert end.eigenvalues.shape == (modes,) and end.stable
    assert max(abs(x).max() for x in jax.tree.leaves(jax.jit(model.flow)(end.state))) < 1e-12


class Linear(jd.AbstractModel):
    """Least mean squares, whose moments follow linear equations."""

    def start(self):
        return jd.State([[0.2]], [[0.5]])

    def step(self, example, state, alpha=0):
        return jd.Step(example.b - example.h)

    def error(self, state, alpha=0):
        return (state.Q[0, 0] - 2 * state.R[0, 0] + 1) / 2


@pytest.mark.slow
def test_momentum_of_a_linear_unit_is_a_damped_oscillator():
    eta, m, alphas = 0.7, 3.0, np.array([1, 4, 9.0])
    # For u = W − B: the derivatives of u·u, u·P and P·P.
    A = np.array([[0, 2 / m, 0], [-eta, -1 / m, 1 / m], [eta**2, -2 * eta, -2 / m]])
    exact = [scipy.linalg.expm(A * alpha)[0, 0] * 1.1 / 2 for alpha in alphas]
    curve = jd.integrate(Linear(eta, optimizer=jd.Momentum(m)), alphas)
    np.testing.assert_allclose(curve.error, exact, rtol=1e-7)


@pytest.mark.slow
def test_spherical_keeps_the_starts_lengths_and_has_derivatives_in_them():
    def error(model, length):
        return jd.asymptote(model, start=jd.State(START.R, START.Q.at[0, 0].set(length))).error

    end = jd.asymptote(SPHERICAL, start=START)
    np.testing.assert_allclose(np.diag(end.Q), [0.6, 0.4], rtol=1e-12)
    assert end.error == approx(jd.integrate(SPHERICAL, [5, 3000], start=START).error[1], rel=1e-8)
    assert end.eigenvalues.shape == (5,) and end.eigenvalues.real.max() < -1e-3
    in_fields, in_length = jax.grad(error, (0, 1))(SPHERICAL.replace(gamma=0.01), 0.6)
    assert in_length == approx(
        (error(SPHERICAL, 0.60001) - error(SPHERICAL, 0.59999)) / 2e-5, rel=1e-6
    )
    up, down = (error(SPHERICAL.replace(eta=eta), 0.6) for eta in (0.8001, 0.7999))
    assert in_fields.eta == approx((up - down) / 2e-4, rel=1e-6)
    assert abs(in_fields.gamma) < 1e-10


@pytest.mark.slow
def test_derivatives_in_the_optimisers_numbers():
    def error(model):
        return jd.integrate(model, [5, 30], start=START).error[0]

    # The first running loss depends on the noise, too.
    model = FEEDBACK.replace(gamma=0.01)
    assert_gradient(jax.grad(error)(model), error, model)


def test_a_watcher_follows_the_loss_and_changes_nothing():
    watcher, alphas = FEEDBACK.replace(eta=0.5, **{"optimizer.power": 0}), np.linspace(0, 4, 32)
    curve = jd.integrate(watcher, alphas, start=START)
    plain = jd.integrate(watcher.replace(optimizer=None), alphas, start=START)
    np.testing.assert_allclose(curve.error, plain.error, rtol=1e-8)
    loss, weights = np.asarray(curve.error) + 0.1**2 / 2, np.exp((alphas - 4) / 2)
    assert curve.running_loss[0] == approx(loss[0], rel=1e-12)
    mean = weights[0] * loss[0] + scipy.integrate.simpson(weights * loss / 2, x=alphas)
    assert curve.running_loss[-1] == approx(mean, rel=1e-5)
    given = jd.State(START.R, START.Q, running_loss=0.7)
    assert jd.integrate(watcher, alphas, start=given).running_loss[0] == approx(0.7, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("model", [AVERAGING, FEEDBACK])
def test_a_curve_goes_on_with_its_memory_also_from_a_file(model, tmp_path):
    whole = jd.integrate(model, [5, 30], start=START)
    jd.save(jd.integrate(model, [5], start=START), tmp_path / "first.nc")
    first = jd.load(tmp_path / "first.nc")
    assert repr(first.model) == repr(model)
    assert jd.integrate(model, [30], start=first).error[0] == approx(whole.error[1], rel=1e-8)
    forgetful = jd.integrate(model, [25], start=jd.State(first.final.R, first.final.Q))
    assert abs(forgetful.error[0] / whole.error[1] - 1) > 1e-4
    assert model.error(first.final) == approx(whole.error[0], rel=1e-8)
    for other in None, jd.Momentum(1):
        with pytest.raises(ValueError, match=r"Pass State\(R, Q\)"):
            jd.integrate(model.replace(optimizer=other), [30], start=first)


@pytest.mark.slow
@pytest.mark.rare
def test_a_short_memory_leaves_the_plateau_of_plain_descent():
    plateau = jd.plateau(jd.SCM(0.5, delta=0.005, optimizer=jd.Averaging(1e-3)))
    assert plateau.error == approx(0.01930854, rel=1e-3)
    assert plateau.escape_rate == approx(0.02599214, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: jd.Momentum(0), ValueError, "memory must be finite and > 0"),
        (lambda: jd.Averaging(1, pull=-1), ValueError, "pull must be"),
        (lambda: jd.LVQ(1, optimizer="momentum"), TypeError, "optimizer must be like"),
        (lambda: jd.LVQ(1, optimizer=jd.Spherical), TypeError, "optimizer must be like"),
        (lambda: jd.integrate(SPHERICAL, [1], start=ZERO), ValueError, "must be above 0"),
        (
            lambda: jd.simulate(SPHERICAL, [1], N=9, start=jd.RandomStart(ZERO.Q)),
            ValueError,
            "must be above 0",
        ),
        (
            lambda: jd.integrate(Perceptron(1, optimizer=jd.Feedback(1, 1)), [1]),
            TypeError,
            "needs Perceptron to define loss",
        ),
        (
            lambda: jd.simulate(MOMENTUM.replace(**{"optimizer.memory": 0.01}), [1], N=50),
            ValueError,
            "shorter than one example",
        ),
        (
            lambda: jd.fluctuations(
                FEEDBACK.replace(**{"optimizer.memory": steps([1], [1, 0.01])}), [2], N=50
            ),
            ValueError,
            "shorter than one example",
        ),
        (
            lambda: jd.simulate(AVERAGING.replace(**{"optimizer.pull": 30}), [1], N=20),
            ValueError,
            "optimizer.pull",
        ),
        (
            lambda: jd.integrate(FEEDBACK, [1], start=jd.State(START.R, START.Q, running_loss=-1)),
            ValueError,
            "holds running_loss = -1",
        ),
        (lambda: jd.simulate(AVERAGING, [1], N=5), ValueError, "N must be at least 6"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_an_experiment_file_names_an_optimiser(tmp_path):
    file = tmp_path / "file.toml"
    text = (
        '[model]\nkind = "prototypes"\neta = 1\nlabels = [0, 0, 1]\noptimizer = {%s}\n[asymptote]'
    )
    file.write_text(text % 'kind = "averaging", memory = 5, pull = 0.1')
    model = jd.Prototypes(1, labels=(0, 0, 1), optimizer=jd.Averaging(5, 0.1))
    assert repr(read(file).model) == repr(model)
    file.write_text(text % "memory = 5")
    with pytest.raises(ValueError, match=r"optimizer\.kind: is missing.*'momentum'"):
        read(file)


def test_a_stored_file_of_format_2_opens_with_its_memory(tmp_path):
    stored = STORED / "results-2" / "averaging.nc"
    first = jd.load(shutil.copy(stored, tmp_path))
    assert repr(first.model) == repr(AVERAGING)
    assert jd.integrate(first.model, [30], start=first).error[0] == approx(0.024786735, rel=1e-7)
