"""Other rules and activations, a trained second layer, and a user's own model."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LVQ, Perceptron, approx, random_state, rare, slow

import jaxdrift as jd
from jaxdrift._user_code.admission import admit_for_theory

START = random_state(5, 2, 2)


def lvq1(gap, label):
    wins = jnp.array([gap <= 0, gap > 0])
    return wins * jnp.where(jnp.arange(2) == label, 1.0, -1.0)


class Window(eqx.Module):
    width: float

    def __call__(self, gap, label):
        return (abs(gap) < self.width) * jnp.where(jnp.arange(2) == label, 1.0, -1.0)

    @property
    def kinks(self):
        return [-self.width, self.width]


class Leaky(eqx.Module):
    slope: float

    def __call__(self, x):
        return jnp.where(x > 0, x, self.slope * x)


def assert_runs_follow_the_flow(model, start=None, engine="overlaps", N=4000, runs=512):
    """Each bound is at most 3% of how far its quantity has moved from the start."""
    alphas = [0, 0.5, 2]
    curve = jd.integrate(model, alphas, start=start)
    found = jd.simulate(model, alphas, N=N, runs=runs, start=start, engine=engine)
    for name in "error", "R", "Q", *curve.extras:
        samples, expected = np.asarray(getattr(found, name)), np.asarray(getattr(curve, name))
        bound = 4.5 * samples.std(axis=0) / runs**0.5 + 1e-12
        assert bound.max() < 0.03 * abs(expected - expected[0]).max(), name
        assert np.all(abs(samples.mean(axis=0) - expected) <= bound), name


@pytest.mark.parametrize(
    ("name", "definition"),
    [
        ("lvq1", lambda k, label, winner: (k == winner) * (1 if k == label else -1)),
        ("lvq+", lambda k, label, winner: k == winner == label),
        ("lvq+-", lambda k, label, winner: 1 if k == label else -1),
        ("lfm", lambda k, label, winner: (winner != label) * (1 if k == label else -1)),
        ("vq", lambda k, label, winner: k == winner),
    ],
)
def test_named_rules_are_their_definitions(name, definition):
    model, state = jd.LVQ(1, rule=name), jd.LVQ(1).start()
    for label, winner in np.ndindex(2, 2):
        example = jd.Example(jnp.eye(2)[winner], jnp.zeros(2), jnp.array(label), jnp.zeros(0))
        assert model.step(example, state).a.tolist() == [
            definition(k, label, winner) for k in (0, 1)
        ]


def test_rslvq_is_its_definition():
    d, s = np.array([1.3, 0.4]), 0.7
    expected = (np.array([0, 1]) - jax.nn.softmax(-d / (2 * s))) / s
    np.testing.assert_allclose(jd.RSLVQ(s)(jnp.array(d[0] - d[1]), 1), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        "lfm",
        *(rare(r) for r in (jd.RSLVQ(0.7), "lvq+", "lvq+-")),
        Window(1),
    ],
    ids=str,
)
def test_rules_agree_with_their_simulation(rule):
    assert_runs_follow_the_flow(LVQ.replace(rule=rule), START)


@pytest.mark.slow
def test_vq_agrees_with_its_simulation():
    """It reads no labels, so its error moves only from prototypes that lean towards a cluster."""
    leaning = jd.State([[0.3, -0.2], [-0.2, 0.3]], 2 * np.eye(2))
    assert_runs_follow_the_flow(LVQ.replace(rule="vq", variances=(0.3, 0.5)), leaning)


@pytest.mark.slow
def test_lvq1_as_a_function_matches_its_closed_form():
    alphas = [1, 10, 50]
    found = jd.integrate(LVQ.replace(rule=lvq1), alphas).error
    np.testing.assert_allclose(found, [0.3040691418, 0.2322966003, 0.2328941745], rtol=1e-8)


def test_a_hard_rslvq_is_learning_from_mistakes():
    soft, hard = LVQ.replace(eta=1e-5, rule=jd.RSLVQ(1e-5)), LVQ.replace(rule="lfm")
    np.testing.assert_allclose(soft.flow(START).Q, hard.flow(START).Q, atol=1e-4)


@pytest.mark.slow
@pytest.mark.rare
def test_a_rules_own_numbers_have_derivatives_and_can_be_swept_and_optimised():
    model = jd.LVQ(1, delta=0.1, gamma=0.05, rule=Window(2))
    best = jd.optimize(model, "rule.width", bounds={"rule.width": (0.1, 20)}, scan=False)
    widths = float(best.params["rule.width"]) * np.array([0.99, 1, 1.01])
    left, middle, right = jd.sweep(jd.asymptote, model, {"rule.width": widths}).error.values
    assert middle == approx(best.value, rel=1e-9)
    assert abs(left - right) < 0.05 * (left - middle)


@pytest.mark.slow
def test_prototypes_that_run_away_diverge():
    for prior in 0.5, 0.6:
        with pytest.raises(jd.SolveError, match="diverged"):
            jd.asymptote(jd.LVQ(1, delta=0.1, prior=prior, rule="lvq+-"))


def test_a_plain_rules_undeclared_jumps_are_found():
    model = LVQ.replace(rule=lambda gap, label: Window(0.7)(gap, label))
    declared = LVQ.replace(rule=Window(0.7))
    np.testing.assert_allclose(model.flow(START).Q, declared.flow(START).Q, atol=1e-9)
    traced = jax.jit(lambda eta: LVQ.replace(eta=eta, rule=model.rule.fn).flow(START))(1.0)
    np.testing.assert_allclose(traced.Q, declared.flow(START).Q, atol=1e-9)
    with pytest.raises(TypeError, match="reads a traced number"):
        jax.grad(lambda w: jd.LVQ(1, rule=lambda gap, _: (gap < w) * jnp.ones(2)).eta)(1.0)


def test_label_flips_are_refused_until_their_border_is_declared():
    class Flips(Perceptron):
        level: float = -1.0
        noises = 1

        def step(self, example, state, alpha=0):
            return jd.Step(jnp.sign(example.b) * jnp.sign(example.noise - self.level))

    class Declared(Flips):
        def borders(self, state):
            return [[], 0, self.level]

    with pytest.raises(ValueError, match=r"jumps at noise\[0\] = -1 .* borders"):
        admit_for_theory(Flips(1))
    admit_for_theory(model := Declared(1))
    value, slopes = jax.jit(jax.value_and_grad(lambda m: m.flow(m.start()).R[0, 0]))(model)
    assert value == approx(math.erf(0.5**0.5) * math.sqrt(2 / math.pi), rel=1e-6)
    assert slopes.level == approx(-2 / math.pi * math.exp(-0.5), rel=1e-5)


def test_closed_forms_must_be_those_of_the_step():
    class Slower(jd.LVQ):
        def step(self, example, state, alpha=0):
            return jd.Step(*(0.99 * x for x in super().step(example, state)[:2]))

    class Hebb(Perceptron):
        factor: float = eqx.field(static=True, default=1)

        def averages(self, state, alpha=0):
            ax = self.factor * math.sqrt(2 / math.pi) * state.covariance[1:]
            return jd.Averages(ax, jnp.zeros(1), jnp.ones((1, 1)))

    with pytest.raises(ValueError, match=r"Slower\.step jumps .* or define closed-form averages"):
        jd.integrate(Slower(1), [1])
    admit_for_theory(Hebb(1, hebbian=True))
    with pytest.raises(ValueError, match=r"Hebb\.averages gives ax"):
        jd.integrate(Hebb(1, hebbian=True, factor=1.1), [1])


@pytest.mark.parametrize(
    ("name", "function", "delta", "end", "within"),
    [
        ("erf", lambda x: jax.lax.erf(x / math.sqrt(2)), 0.005, 800, 1e-6),
        rare("relu", jax.nn.relu, 0.02, 200, 1e-4),
    ],
)
@pytest.mark.slow
@pytest.mark.rare
def test_plain_activations_match_their_closed_forms(name, function, delta, end, within):
    model, alphas = jd.SCM(0.5, delta=delta, activation=name), np.linspace(0, end, 41)
    found, exact = (jd.integrate(m, alphas) for m in (model.replace(activation=function), model))
    assert exact.specialization[-1] > 0.5
    np.testing.assert_allclose(found.error, exact.error, rtol=within)


FULL = jd.SCM(
    0.6,
    delta=0.05,
    activation=jnp.tanh,
    teacher_activation=Leaky(0.2),
    noise_std=0.3,
    readout_eta=0.5,
    threshold_eta=0.7,
    teacher_readout=(1, -0.5),
    teacher_thresholds=(0.3, -0.6),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "N", "runs"), [("overlaps", 4000, 512), rare("weights", 1500, 1024)]
)
@pytest.mark.rare
def test_readout_and_thresholds_agree_with_their_simulation(engine, N, runs):
    start = jd.State(START.R, START.Q, readout=[0.5, -1], thresholds=[0.4, -0.2])
    assert_runs_follow_the_flow(FULL, start, engine, N, runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        rare(jd.SCM(0.5, delta=0.05, K=3, activation=jax.nn.gelu)),
        rare(jd.SCM(0.5, delta=0.05, activation=lambda x: jnp.clip(x, -1, 0.5), threshold_eta=1)),
        jd.SCM(0.5, delta=0.05, activation="relu", readout_eta=0.5, teacher_readout=(2, 0.5)),
    ],
    ids=["gelu", "clipped", "relu-readout"],
)
@pytest.mark.rare
def test_other_networks_agree_with_their_simulation(model):
    assert_runs_follow_the_flow(model, model.start(), N=50_000)


@pytest.mark.rare
@pytest.mark.slow
def test_a_trained_second_layer_finds_the_teachers():
    model = jd.SCM(
        0.5,
        readout_eta=0.2,
        threshold_eta=0.2,
        K=1,
        M=1,
        teacher_readout=[1.5],
        teacher_thresholds=[0.4],
    )
    end = jd.asymptote(model)
    np.testing.assert_allclose([end.error, *end.readout, *end.thresholds], [0, 1.5, 0.4], atol=1e-7)


@pytest.mark.slow
def test_a_coarse_quadrature_is_told():
    model = jd.SCM(0.5, K=1, M=1, activation=jnp.tanh, small_eta=True, order=3)
    with pytest.warns(jd.QuadratureWarning, match="order 3 is too coarse"):
        jd.integrate(model, [1])


@pytest.mark.slow
def test_a_sweep_tells_of_a_coarse_quadrature_in_any_model_that_it_solves():
    model = jd.SCM(0.5, K=1, M=1, activation=jnp.tanh, small_eta=True, order=3)
    for swept, fn in (
        (model, lambda own: jd.integrate(own, [1])),
        (jd.SCM(1), lambda other: jd.integrate(model.replace(eta=other.eta), [1])),
    ):
        with pytest.warns(jd.QuadratureWarning, match="order 3 is too coarse"):
            jd.sweep(fn, swept, {"eta": [0.5, 1]})


@pytest.mark.slow
def test_the_hebbian_perceptron_has_its_exact_solution():
    eta, delta, gamma, alphas = 1.5, 0.1, 0.2, np.array([0.5, 2])
    curve = jd.integrate(Perceptron(eta, delta=delta, gamma=gamma, hebbian=True), alphas)
    pull, rate = eta * math.sqrt(2 / math.pi), delta + gamma
    R = pull / rate * (1 - np.exp(-rate * alphas))
    decay, source = np.exp(-2 * gamma * alphas), 2 * pull**2 / rate
    Q = decay + (eta**2 + source) * (1 - decay) / (2 * gamma)
    Q -= source * (np.exp(-rate * alphas) - decay) / (2 * gamma - rate)
    np.testing.assert_allclose(curve.error, np.arccos(R / np.sqrt(Q)) / np.pi, rtol=1e-8)


@pytest.mark.parametrize(("engine", "N"), [("overlaps", 4000), slow("weights", 1000)])
@pytest.mark.slow
def test_the_perceptron_rule_agrees_with_its_simulation(engine, N):
    assert_runs_follow_the_flow(Perceptron(1.5, delta=0.1, gamma=0.2), engine=engine, N=N)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.LVQ(1, rule=lambda gap, label: gap), ValueError, r"shape \(2,\)"),
        (lambda: jd.LVQ(1, rule=lambda gap: gap), TypeError, r"f\(gap, label\)"),
        (lambda: jd.LVQ(1, rule=lambda g, l: [1, 0] if g else [0, 1]), TypeError, "JAX can trace"),
        (lambda: jd.LVQ(1, rule=lambda g, l: jnp.log(g) * jnp.ones(2)), ValueError, "NaN"),
        (lambda: jd.LVQ(1, rule=jd.RSLVQ), TypeError, "an instance"),
        (lambda: jd.RSLVQ(0), ValueError, "softness must be"),
        (lambda: jd.SCM(1, activation=np.tanh), TypeError, "jax.numpy"),
        (lambda: jd.SCM(1, activation=jnp.sqrt), ValueError, "NaN"),
        (lambda: jd.SCM(1, activation=lambda x: [x, x]), ValueError, "one real number"),
        (lambda: jd.SCM(1, teacher_activation=jnp.sign), ValueError, "continuous.*at 0"),
        (lambda: jd.SCM(1, teacher_readout=[1]), ValueError, "each of the 2 teachers"),
        (lambda: jd.SCM(1, order=0), ValueError, "order must be"),
        (lambda: jd.State(START.R, START.Q, readout=[1]), ValueError, "each student"),
        (lambda: jd.integrate(LVQ, [1], start=FULL.start()), ValueError, "does not know"),
    ],
)
def test_bad_functions(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("step", lambda self, example, *_: jd.Step(jnp.ones(3)), r"a the shape \(1,\)"),
        ("step", lambda self, example, *_: example.h, "a jaxdrift.Step"),
        ("step", lambda self, example, *_: jd.Step(float(example.h[0])), "JAX can trace"),
        ("step", lambda self, example, *_: jd.Step(jnp.log(example.h)), "returned NaN"),
        ("error", lambda self, state, *_: state.R, "one number"),
        ("inputs", lambda self, *_: jd.Inputs([0.5], [[0]], [1]), "sum to 1"),
    ],
)
def test_a_broken_learner_is_named(method, body, message):
    broken = type("Broken", (Perceptron,), {method: body, "__module__": __name__})
    with pytest.raises((TypeError, ValueError), match=rf"(?s)Broken\.{method} .*{message}"):
        jd.integrate(broken(1), [1])
