"""Built-in classes earn their mark `trusted` here, by passing the checks of a user's code."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from pytest import approx

import jaxdrift as jd
from jaxdrift._core import authorship
from jaxdrift._core.dry_runs import trial_examples
from jaxdrift._core.step import loss_of, step_of, traits_of
from jaxdrift._core.transformation import AbstractTransformation
from jaxdrift._core.world import drift_of
from jaxdrift._user_code import drift_checks, optimizer_checks, part_checks
from jaxdrift._user_code.admission import admit_for_replay, admit_for_theory, admit_model
from jaxdrift._user_code.consistency import check_theory
from jaxdrift._user_code.continuity import flaws, trace_learner
from jaxdrift._user_code.reading import findings
from jaxdrift._user_code.streams import targets_of
from jaxdrift._user_code.trials import generic_state

# For a learner with a loss, `Feedback` has its mean checked too.
WITH_LOSS = {"optimizer": jd.Feedback(2, 0.5)}
TRAINED = {"readout_eta": 0.3, "dropout": 0.2, "noise_std": 0.3}
LEARNERS = [
    jd.SCM(0.5, **TRAINED, **WITH_LOSS),
    jd.LVQ(1, prior=0.4, variances=(0.4, 0.7), **WITH_LOSS),
    jd.Prototypes(1, labels=(0, 0, 1), **WITH_LOSS),
    jd.Softmax(0.5, threshold_eta=0.2, label_noise=0.1, **WITH_LOSS),
]
OTHER_FORMULAS = [
    jd.SCM(0.5, activation="relu", teacher_overlaps=0.3),
    jd.SCM(0.5, K=1, M=1, activation="linear", threshold_eta=0.2),
    jd.SCM(0.5, K=1, M=1, threshold_eta=0.2, teacher_thresholds=[0.3]),
    jd.LVQ(1, rule=jd.RSLVQ(0.5), spectrum=jd.Spectrum([2, 0.5], [0.5, 0.5])),
    jd.Softmax(0.5, clusters=(0, 1, 2)),
]
OPTIMIZERS = [jd.Momentum(2), jd.Averaging(2), jd.RMSprop(2), jd.Feedback(2, 0.5), jd.Spherical()]
DRIFTS = ["random", "rotation", "adversarial", jd.Anchored(0.5)]
# These have no contract that a user could implement, and so no checks.
CONTAINERS = (
    jd.Tasks,
    jd.Spectrum,
    jd.RSLVQ,
    jd.schedules.Linear,
    jd.schedules.Steps,
    jd.schedules.Periodic,
    AbstractTransformation,
)


def name_of(value):
    return value if isinstance(value, str) else type(value).__name__


@pytest.fixture
def distrust(monkeypatch):
    def withdraw_mark(part):
        kinds = {kind for kind in type(part).__mro__ if not kind.__name__.startswith("Abstract")}
        assert type(part) in authorship.TRUSTED_CLASSES
        monkeypatch.setattr(authorship, "TRUSTED_CLASSES", authorship.TRUSTED_CLASSES - kinds)

    return withdraw_mark


@pytest.fixture
def with_edge_guards(monkeypatch):
    """A user's part may hold no comparison. Three of ours do, to guard the edge of their domain,
    and so their derivatives are compared with finite differences instead.
    """
    guarded = {(jd.RMSprop, "pace"), (jd.Feedback, "pace"), (jd.Anchored, "mix")}

    def check(part, name, method, *arguments):
        if (type(part), name) in guarded:
            check_grads(
                lambda part, *rest: method(part)(*rest), (part, *arguments), 1, eps=1e-9, rtol=1e-4
            )
        else:
            part_checks.check_continuous(part, name, method, *arguments)

    for module in optimizer_checks, drift_checks:
        monkeypatch.setattr(module, "check_continuous", check)


def test_every_trusted_learner_optimizer_and_drift_is_tried_here():
    for name in jd.__all__:  # a class gets its mark when it is first used
        getattr(jd, name)
    drifts = [drift_of(jd.LVQ(1, drift=drift)) for drift in DRIFTS]
    tried = {type(part) for part in (*LEARNERS, *OPTIMIZERS, *drifts)}
    trusted = {
        kind
        for kind in authorship.TRUSTED_CLASSES
        if not inspect.isabstract(kind)
        and not issubclass(kind, CONTAINERS)
        and issubclass(kind, jd.AbstractModel | jd.AbstractOptimizer | jd.AbstractDrift)
    }
    assert trusted - {jd.AbstractOptimizer} == tried


@pytest.mark.slow
@pytest.mark.parametrize("model", LEARNERS, ids=name_of)
def test_a_built_in_learner_passes_the_checks_of_a_users(distrust, model):
    labels = targets_of(model).labels
    distrust(model)
    assert admit_for_theory(model)._reading is not None
    if hasattr(model, "predict"):
        assert targets_of(admit_for_replay(model)).labels == labels


@pytest.mark.slow
@pytest.mark.parametrize("model", OTHER_FORMULAS, ids=name_of)
def test_its_other_formulas_agree_with_samples_too(distrust, model):
    distrust(model)
    check_theory(model := admit_model(model), ())
    assert "_compare_averages" in repr(findings(model))


@pytest.mark.slow
@pytest.mark.parametrize("model", LEARNERS, ids=name_of)
def test_a_built_in_learners_shortcuts_are_true(model):
    traits, state = model.traits(), generic_state(model.start())
    if traits.loss_is_error:
        noise = getattr(model, traits.target_noise) if traits.target_noise else 0
        assert model.mean_loss(state) == approx(model.error(state) + noise**2 / 2)

    def methods(example, state, alpha):
        loss = loss_of(now, example, state) if hasattr(now, "loss") else None
        return {"step": step_of(now, example, state, alpha), "loss": loss}

    now = model.replace(**dict.fromkeys(traits.chances, 0))
    code, numbers = trace_learner(now, methods)
    assert not (traits.is_smooth and flaws(code, numbers, [False] * len(numbers), 1))
    if traits.has_idle_directions:  # the only such learner here gives the students' sum no step
        example = jd.Example(*(x[0] for x in trial_examples(model)[:4]))
        assert jnp.sum(step_of(model, example, state).a) == approx(0, abs=1e-12)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=name_of)
def test_a_built_in_optimizer_passes_the_checks_of_a_users(distrust, with_edge_guards, optimizer):
    distrust(optimizer)
    assert admit_model(jd.LVQ(1, optimizer=optimizer))._reading is not None


@pytest.mark.parametrize("drift", DRIFTS, ids=name_of)
def test_a_built_in_drift_passes_the_checks_of_a_users(distrust, with_edge_guards, drift):
    model = jd.LVQ(1, delta=0.1, drift=drift_of(jd.LVQ(1, drift=drift)))
    distrust(model.drift)
    assert admit_model(model)._reading is not None


class Hebb(jd.AbstractModel):
    """a = sign(b), so that ⟨a ξ⟩ = √(2/πT) B. It lives in the package, as far as its name says."""

    __module__ = "jaxdrift._learners.hebb"
    factor: float = 1.0

    def start(self):
        return jd.State([[0]], [[1]])

    def step(self, example, state, alpha=0):
        return jd.Step(jnp.sign(example.b))

    def error(self, state, alpha=0):
        C = state.covariance
        return jnp.arccos(C[0, 1] / jnp.sqrt(C[0, 0] * C[1, 1])) / jnp.pi

    def mean_step(self, state, alpha=0):
        on_teacher = self.factor * jnp.sqrt(2 / jnp.pi / state.covariance[1, 1])
        return jd.MeanStep(jnp.array([[0, on_teacher]]), jnp.zeros(1), jnp.ones((1, 1)))


def test_a_class_is_not_trusted_for_the_name_of_its_module():
    with pytest.raises(ValueError, match=r"Hebb.mean_step gives ax = .* but the average"):
        jd.integrate(Hebb(1, factor=2), [1])

    class Tiring(Hebb):
        __module__ = Hebb.__module__

        def step(self, example, state, alpha=0):
            return jd.Step(jnp.sign(example.b) / (1 + alpha))

    with pytest.raises(ValueError, match="its methods read α"):
        jd.asymptote(Tiring(1, gamma=0.1))


def test_a_users_mean_step_is_exact_in_a_world_with_hidden_overlaps():
    """With momentum of memory m, R = √(2/π) (α − m (1 − e^(−α/m)))."""
    curve = jd.integrate(Hebb(1, optimizer=jd.Momentum(2)), [3])
    assert curve.R[0, 0, 0] == approx(np.sqrt(2 / np.pi) * (3 - 2 * (1 - np.exp(-1.5))), rel=1e-8)


@pytest.mark.slow
def test_formulas_do_not_pass_to_a_subclass_that_changes_the_step():
    class Doubled(Hebb):
        def step(self, example, state, alpha=0):
            return jd.Step(2 * jnp.sign(example.b))

    assert jd.integrate(Doubled(1), [3]).R[0, 0, 0] == approx(6 * np.sqrt(2 / np.pi), rel=1e-6)


@pytest.mark.slow
def test_wrong_formulas_for_the_loss_and_wrong_nodes_are_refused():
    class WrongLoss(Hebb):
        def loss(self, example, state, alpha=0):
            return (example.h[0] - example.b[0]) ** 2 / 2

        def mean_loss(self, state, alpha=0):
            return state.Q[0, 0] - 2 * state.R[0, 0] + 1

    with pytest.raises(ValueError, match=r"WrongLoss.mean_loss gives 2"):
        jd.integrate(WrongLoss(1, **WITH_LOSS), [1])

    class WrongNodes(Hebb):
        def step_nodes(self, state, alpha=0):
            nodes = super().step_nodes(state, alpha)
            return nodes._replace(weights=2 * nodes.weights)

    with pytest.raises(ValueError, match=r"WrongNodes.step_nodes give ax"):
        jd.fluctuations(WrongNodes(1), [1], N=100)


def test_a_users_shortcuts_do_not_count():
    class Boastful(Hebb):
        def traits(self):
            return jd.Traits(is_smooth=True, avoids_saddles=True, learns_from_zero=True)

    assert traits_of(Boastful(1)) == jd.Traits(learns_from_zero=True)


LINEAR = {"K": 1, "M": 1, "activation": "linear"}


def test_a_subclass_cannot_keep_formulas_that_it_has_made_false():
    class Doubled(jd.SCM):
        def step(self, example, state, alpha=0):
            return jd.Step(2 * super().step(example, state, alpha).a)

    class Borrowing(Doubled):
        mean_step = jd.SCM.mean_step

    class Wide(jd.SCM):
        def inputs(self, alpha=0):
            return jd.Inputs(jnp.ones(1), jnp.zeros((1, 1)), jnp.full(1, 4.0))

    class Louder(jd.SCM):
        def target(self, example, alpha=0):
            return 2 * super().target(example, alpha)

    with pytest.raises(TypeError, match="not the mean of its step"):
        jd.integrate(Doubled(0.1, small_eta=True, **LINEAR), [1])
    with pytest.raises(ValueError, match=r"Borrowing.mean_step gives ax"):
        jd.integrate(Borrowing(0.1, **LINEAR), [1])
    with pytest.raises(TypeError, match="Wide changes inputs"):
        jd.simulate(Wide(0.1, **LINEAR), [1], N=10)
    with pytest.raises(TypeError, match="Louder changes target"):
        jd.integrate(Louder(0.1, **LINEAR), [1])


@pytest.mark.slow
def test_a_results_loss_may_use_the_learners_step_and_error():
    class Counting(Hebb):
        def loss(self, example, state, alpha=0):
            return 1.0 * (self.step(example, state, alpha).a[0] * example.h[0] < 0)

    class Stated(Counting):
        def mean_loss(self, state, alpha=0):
            return self.error(state, alpha)

    for kind in Counting, Stated:
        curve = jd.integrate(kind(1), [0, 2])
        np.testing.assert_allclose(curve.loss, curve.error, rtol=1e-4)


@pytest.mark.slow
def test_softmax_does_not_record_a_mean_loss_that_nothing_has_checked():
    class Doubled(jd.Softmax):
        def mean_loss(self, state, alpha=0):
            return 2 * super().mean_loss(state, alpha)

    curve = jd.integrate(Doubled(0.5), [0])
    with pytest.raises(ValueError, match=r"Doubled.mean_loss gives"):
        curve.loss  # noqa: B018
