"""Users' learners with many fields, a matrix c, extras of any shape and a loss."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import START, Perceptron, all_numbers, approx, random_state, rare

import jaxdrift as jd
from jaxdrift._averages.node_sets import Fixed, Split
from jaxdrift._core import step_averages


class Committee(jd.AbstractModel):
    """The SCM, with no closed form for its step."""

    K: int = eqx.field(static=True, default=2)
    activation: str = eqx.field(static=True, default="erf")
    exchangeable = True

    @property
    def twin(self):
        sizes = {"K": self.K, "M": self.K, "activation": self.activation}
        return jd.SCM(self.eta, delta=self.delta, **sizes)

    def start(self):
        return jd.SCM(1, K=self.K, M=self.K).start()

    def loss(self, example, state, alpha=0):
        g = {"erf": lambda x: jax.lax.erf(x / 2**0.5), "relu": jax.nn.relu}[self.activation]
        return (g(example.b).sum() - g(example.h).sum()) ** 2 / 2

    def step(self, example, state, alpha=0):
        return jd.Step(-jax.grad(lambda h: self.loss(example._replace(h=h), state))(example.h))

    def error(self, state, alpha=0):
        return self.twin.error(state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("K", "activation", "tolerance"),
    [(2, "erf", 1e-6), (2, "relu", 1e-6), (3, "erf", 1e-3), (8, "erf", 1e-2)],
)
def test_the_flow_is_that_of_the_closed_forms_and_favours_no_teacher(K, activation, tolerance):
    model = Committee(0.5, K=K, activation=activation)
    flows = jax.jit(lambda state: (model.flow(state), model.twin.flow(state)))
    ours, exact = flows(random_state(0, K, K))
    np.testing.assert_allclose([ours.R, ours.Q], [exact.R, exact.Q], atol=tolerance)
    unspecialised = flows(jd.State(np.full((K, K), 0.1), 0.2 + 0.3 * np.eye(K)))[0]
    assert np.ptp(unspecialised.R, axis=1).max() < 1e-13


@pytest.mark.slow
def test_the_first_order_resolves_students_that_follow_their_teachers_closely():
    """Given its teacher's field, such a student's kink is almost sharp."""
    model = Committee(0.5, activation="relu")
    state = jd.State(0.96 * np.eye(2) + 0.01, 0.98 * np.eye(2) + 0.01)
    ours, exact = jax.jit(lambda state: (model.flow(state), model.twin.flow(state)))(state)
    np.testing.assert_allclose([ours.R, ours.Q], [exact.R, exact.Q], atol=4e-6)


@pytest.mark.slow
def test_six_fields_have_derivatives_and_an_estimate_of_their_error():
    model, start = Committee(0.5, delta=0.01, K=3), random_state(0, 3, 3)
    curve = jd.integrate(model, np.linspace(1, 20, 8), start=start)
    actual = abs(curve.error - jd.integrate(model.twin, curve.alpha, start=start).error)
    assert 0.2 < actual.max() / curve.quadrature_error.max() < 5
    assert actual.max() < 5e-4 and "±" in repr(curve)
    ours, exact = (
        jax.grad(lambda eta, m=m: jd.integrate(m.replace(eta=eta), [5], start=start).error[0])(0.5)
        for m in (model, model.twin)
    )
    assert ours == approx(exact, rel=0.01)


@pytest.mark.slow
def test_a_steep_step_does_not_take_the_lattice():
    class Steep(Committee):
        def loss(self, example, state, alpha=0):
            return (jnp.tanh(example.b).sum() - jnp.tanh(8 * example.h).sum()) ** 2 / 2

    z = np.random.default_rng(0).normal(size=(10**6, 4)) @ np.linalg.cholesky(START.covariance).T
    g = np.tanh(8 * z[:, :2])
    a = (np.tanh(z[:, 2:]).sum(1) - g.sum(1))[:, None] * 8 * (1 - g**2)
    squares = a[:, :, None] * a[:, None]
    found = jax.jit(Steep(1, order=14).averages)(START).aa
    assert np.all(abs(found - squares.mean(0)) < 4.5 * squares.std(0) / 1e3 + 0.01)


@pytest.mark.slow
def test_quasi_random_nodes_refuse_a_jump():
    with pytest.raises(ValueError, match=r"step jumps at h\[0\] = .*need it continuous"):
        jd.integrate(Committee(0.5, K=3, activation="relu"), [1])


@pytest.mark.slow
def test_a_users_loss_gives_the_feedback():
    model = Committee(2, delta=0.01, K=1, optimizer=jd.Feedback(2, 0.5))
    ours, exact = (
        jd.integrate(m, [0, 10]) for m in (model, model.twin.replace(optimizer=model.optimizer))
    )
    np.testing.assert_allclose(all_numbers(ours, 1), all_numbers(exact, 1), rtol=1e-7)


def test_the_default_error_is_the_mean_loss():
    class Bare(Committee):
        error = jd.AbstractModel.error

    model = Bare(1, K=1, teacher_overlaps=[[2]])
    state = jd.State([[0.3]], [[0.6]])
    exact = jd.SCM(1, K=1, M=1, teacher_overlaps=[[2]]).error(state)
    assert jax.jit(model.error)(state) == approx(exact, rel=1e-9)

    class Neither(Perceptron):
        error = jd.AbstractModel.error

    with pytest.raises(TypeError, match="must define error"):
        Neither(1)


def test_a_loss_must_declare_its_jumps_too():
    class Margin(Perceptron):
        def loss(self, example, state, alpha=0):
            return example.h[0] * jnp.sign(example.b[0]) < 1

    with pytest.raises(ValueError, match=r"Margin\.loss jumps at h\[0\]"):
        jd.integrate(Margin(1, optimizer=jd.Feedback(1, 1)), [1])


class Sanger(jd.AbstractModel):
    """On inputs with more variance along the teachers. Its extra sums the squares of its fields."""

    def start(self):
        return jd.State(START.R, START.Q, seen=np.zeros((2, 2)), count=0)

    def inputs(self, alpha=0):
        means = np.kron(np.diag([2, 1.5]), [[1], [-1]])
        return jd.Inputs(np.full(4, 0.25), means, np.ones(4))

    def step(self, example, state, alpha=0):
        square = jnp.outer(example.h, example.h)
        return jd.Step(example.h, jnp.tril(square), {"seen": square - state.seen, "count": 1})

    def error(self, state, alpha=0):
        return 1 - jnp.sum(state.R**2) / jnp.trace(state.Q)


def test_sangers_flow_is_its_closed_form_and_needs_no_nodes_for_b():
    model, R, Q = Sanger(0.3), np.asarray(START.R), np.asarray(START.Q)
    assert step_averages.rule_of(model, model.start()) == Split((2, 2, 0, False), 32)
    assert isinstance(step_averages.rule_of(Committee(1), START), Fixed)
    spikes = np.diag([2, 1.125])
    hh, hb = Q + R @ spikes @ R.T, R + R @ spikes
    half, flow = 0.3 * (hh - np.tril(hh) @ Q), jax.jit(model.flow)(model.start())
    np.testing.assert_allclose(flow.R, 0.3 * (hb - np.tril(hh) @ R), atol=1e-10)
    np.testing.assert_allclose(flow.Q, half + half.T + 0.09 * hh, atol=1e-10)
    np.testing.assert_allclose([*flow.seen.ravel(), flow.count], [*hh.ravel(), 1], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts", [rare({}), {"optimizer": jd.Momentum(0.5), "tasks": jd.Tasks([2, 1], 0.5, heads=True)}]
)
def test_runs_with_a_matrix_c_and_any_extras_follow_the_theory(parts, tmp_path):
    model, N, count = Sanger(0.3, delta=0.1, gamma=0.05, **parts), 3000, 1024
    result = jd.simulate(model, [2], N=N, runs=count)
    runs, flow = all_numbers(result, 2), all_numbers(jd.integrate(model, [2]), 1)
    assert np.all(abs(runs.mean(axis=0) - flow) < 4.5 * runs.std(axis=0) / count**0.5 + 2 / N)
    if not parts:
        spread = all_numbers(jd.fluctuations(model, [2], N=N), 1)
        np.testing.assert_allclose(runs.std(axis=0), spread, rtol=0.11, atol=1e-9)
    jd.save(result, tmp_path / "runs.nc")
    data, heads = jd.load(tmp_path / "runs.nc").to_xarray(), ("task",) * bool(parts)
    assert data.seen.dims == ("run", "alpha", *heads, "seen_0", "seen_1")
    assert data["count"].dims == ("run", "alpha", *heads)
    with pytest.raises(ValueError, match=r"the seen of start must have shape \(2, 2\)"):
        jd.integrate(model, [1], start=jd.State(result.final.R[0], result.final.Q[0], seen=[1, 2]))


class TwoLayers(jd.AbstractModel):
    """Its second layer has as many units as its first, so shapes do not tell them apart."""

    exchangeable = True

    def start(self):
        R, Q = START.R[::-1], START.Q[::-1, ::-1]
        return jd.State(R, Q, V=[[1, 0.5], [-0.3, 0.8]], readout=[1, 0.4])

    def step(self, example, state, alpha=0):
        def loss(h, V, readout):
            return (readout @ jnp.tanh(V @ jnp.tanh(h)) - example.b.sum()) ** 2 / 2

        a, V, readout = jax.grad(loss, (0, 1, 2))(example.h, state.V, state.readout)
        return jd.Step(-a, extras={"V": -V, "readout": -readout})

    def error(self, state, alpha=0):
        return state.readout @ state.V @ state.R.sum(axis=1)


@pytest.mark.slow
def test_aligning_finds_the_axes_that_go_with_the_students():
    runs = jd.simulate(TwoLayers(0.5), [0], N=50, runs=2).aligned()
    np.testing.assert_allclose(runs.R[0, 0], START.R)
    assert runs.V[0, 0].tolist() == [[0.5, 1], [0.8, -0.3]]
    assert runs.readout[0, 0].tolist() == [1, 0.4]
    assert runs.to_xarray().V.dims == ("run", "alpha", "V_0", "student")
