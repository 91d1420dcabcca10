"""Optimisers and drifts that are written outside the package."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LVQ, START, difference, slow

import jaxdrift as jd
from jaxdrift._core.parts import drift_from
from jaxdrift._user_code.admission import admit_model


class Lookahead(jd.AbstractOptimizer):
    """The built-in `Averaging` with a pull, written anew."""

    memory: float
    pull: float

    vectors = {"slow": 1, "students": 1}  # noqa: RUF012
    spans, rates = ("memory",), ("pull",)

    def move(self, vectors, descent, decay, duration):
        ahead = vectors["students"] - vectors["slow"]
        step = descent + decay - self.pull * duration * ahead
        return {"students": step, "slow": duration / self.memory * (ahead + step)}


class Uneven(jd.AbstractDrift):
    """The second teacher drifts `ratio` times as fast as the first."""

    ratio: float
    diffusing = 1

    def move(self, amount, around):
        return jd.Move.random_turn(amount * self.ratio ** np.arange(around.rows))


class Frozen(jd.AbstractModel):
    def start(self):
        return jd.State([[0.5, 0.3]], [[1]])

    def step(self, example, state, alpha=0):
        return jd.Step(a=0 * example.h)

    def error(self, state, alpha=0):
        return 1 - state.covariance[0, 1]


# The student rests, so each overlap with a teacher is a process of Ornstein and Uhlenbeck.
AT_REST = Frozen(0, delta=0.2, drift=Uneven(4))
RATES, FIRST = np.array([0.2, 0.8]), np.array([0.5, 0.3])


def exact_deviations(alpha):
    """√N times those of R: dΣ/dα = −2δ_m Σ + 2δ_m (Q − Σ_l R_l²)."""
    decays = np.exp(-2 * RATES * alpha)
    gaps = RATES[:, None] - RATES + np.eye(2)
    integrals = np.where(np.eye(2), alpha * decays, (decays - decays[:, None]) / (2 * gaps))
    return np.sqrt(1 - decays - 2 * RATES * (integrals @ FIRST**2))


@pytest.mark.slow
def test_a_drift_that_differs_from_row_to_row_has_its_exact_curve_and_fluctuations():
    np.testing.assert_allclose(jd.integrate(AT_REST, [2]).R[0, 0], FIRST * np.exp(-2 * RATES), 1e-7)
    found = jd.fluctuations(AT_REST, [2], N=10_000).R[0, 0]
    np.testing.assert_allclose(100 * found, exact_deviations(2), rtol=1e-5)


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("overlaps", {}),
        slow("weights", {"dtype": "float32"}),
        slow("overlaps", {"spectrum": jd.Spectrum([2, 1], [0.5, 0.5])}),
    ],
)
def test_its_runs_have_that_mean_and_deviation(engine, options):
    model, runs = AT_REST.replace(spectrum=options.get("spectrum")), 4096
    R = jd.simulate(model, [2], N=100, runs=runs, engine=engine, dtype=options.get("dtype")).R
    deviations = exact_deviations(2) / 10
    mean = FIRST * (1 - RATES / 100) ** 200
    assert (abs(R[:, 0, 0].mean(axis=0) - mean) < 4 * deviations / runs**0.5).all()
    # Beside four standard errors, 1% for the order 1/N that the theory leaves out.
    np.testing.assert_allclose(
        R[:, 0, 0].std(axis=0), deviations, rtol=4 / (2 * runs) ** 0.5 + 0.01
    )


@pytest.mark.slow
def test_an_optimizer_gives_the_curve_of_its_built_in_twin():
    own, twin = (LVQ.replace(optimizer=kind(2, 0.3)) for kind in (Lookahead, jd.Averaging))
    np.testing.assert_allclose(jd.integrate(own, [5]).Q, jd.integrate(twin, [5]).Q, rtol=1e-9)


@pytest.mark.slow
def test_own_parts_have_derivatives_and_their_saved_runs_go_on(tmp_path):
    model = LVQ.replace(optimizer=Lookahead(2, 0.3), drift=Uneven(3))

    def error(model):
        return jd.asymptote(model).error

    gradient = jax.grad(error)(model).parameters()
    for path in "optimizer.pull", "drift.ratio":
        assert gradient[path] == pytest.approx(difference(error, model, path), rel=1e-5)

    jd.save(jd.simulate(model, [1], N=30, runs=4), tmp_path / "runs.nc")
    loaded = jd.load(tmp_path / "runs.nc")
    assert loaded.model.parameters()["drift.ratio"] == 3
    later, whole = (jd.simulate(model, [2], N=30, runs=4, start=x) for x in (loaded, None))
    np.testing.assert_allclose(later.Q, whole.Q, rtol=1e-10)
    with pytest.raises(AttributeError, match="placeholder"):
        jd.integrate(loaded.model, [1])


def moving(function, **more):
    def move(self, vectors, descent, decay, duration):
        return function(vectors, descent + decay, duration)

    return {"move": move, **more}


WITH_P = {"vectors": {"students": 1, "P": 0}}
WATCHING = {"numbers": ("x",), "first_numbers": lambda self, loss: {"x": loss}}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (moving(lambda v, step, t: {"students": t * jnp.tanh(step / t)}), "must be linear"),
        (moving(lambda v, step, t: {"students": jnp.clip(step, -50, 50)}), "must be linear"),
        (moving(lambda v, step, t: {"students": step + t}), "must be linear"),
        (moving(lambda v, step, t: {"students": step[:, ::-1]}), "must be linear"),
        (moving(lambda v, step, t: {"students": step * step.shape[1]}), "must be linear"),
        (
            moving(lambda v, step, t: {"students": v["P"], "P": step - 0.1 * v["P"]}, **WITH_P),
            "must vanish in proportion",
        ),
        (moving(lambda v, step, t: {"students": step}, **WITH_P), "dict with the shapes"),
        (moving(lambda v, step, t: step), "dict with the shapes"),
        ({"vectors": {"P": 0}}, "vectors must be like"),
        ({"spans": ("memory",)}, "no such field"),
        ({"numbers": ("error",)}, "cannot call a number 'error'"),
        ({"numbers": "x"}, "tuple of names"),
        ({"keeps_lengths": True, **WITH_P}, "cannot both"),
        ({**WATCHING, "gains": lambda self, x, loss: {"x": loss**2}}, "affine in the loss"),
        (
            {**WATCHING, "gains": lambda self, x, loss: {"x": loss - x["x"]}}
            | {"pace": lambda self, x: jnp.where(x["x"] > 0.2, 1, 0.1)},
            "pace must be continuous",
        ),
    ],
)
def test_an_optimizer_that_an_interpreter_cannot_honour_is_refused(members, message):
    model = LVQ.replace(optimizer=type("Mine", (jd.AbstractOptimizer,), members)())
    with pytest.raises((TypeError, ValueError), match=f"Mine.*{message}"):
        jd.integrate(model, [1], start=START)
    with pytest.raises((TypeError, ValueError), match=f"Mine.*{message}"):
        jd.simulate(model, [1], N=20)


TURN = jd.Move.random_turn


@pytest.mark.parametrize(
    ("move", "members", "message"),
    [
        (lambda x, _: jd.Move(-x), {}, "keep the frame orthonormal"),
        (lambda x, _: jd.Move(-x, fresh=2 * x), {"diffusing": 1}, "keep the frame orthonormal"),
        (lambda x, _: jd.Move(x * np.array([[0, 1], [-1, 0]])), {}, "keep the frame orthonormal"),
        (lambda x, _: jd.Move(0 * x, x * np.eye(2)), {"reacts": True}, "keep the frame ortho"),
        (lambda x, _: TURN(x), {}, "needs diffusing = 1"),
        (lambda x, _: TURN(-x), {"diffusing": 1}, "fresh of at least 0"),
        (lambda x, _: TURN(x * np.ones(3)), {"diffusing": 1}, "give own the shape"),
        (lambda x, _: TURN(x + 0.1), {"diffusing": 1}, "must vanish in proportion"),
        (lambda x, _: TURN(jnp.sqrt(x)), {"diffusing": 1}, "must vanish in proportion"),
        (lambda x, around: TURN(x * around.state().Q[0, 0]), {"diffusing": 1}, "reacts = True"),
        (lambda x, _: -x, {}, "must return a jaxdrift.Move"),
        (lambda x, _: TURN(x), {"diffusing": 1, "mix": lambda self: np.array([2])}, "sum to 1"),
    ],
)
def test_a_drift_that_an_interpreter_cannot_honour_is_refused(move, members, message):
    drift = type("Mine", (jd.AbstractDrift,), {"move": lambda _, *x: move(*x), **members})()
    with pytest.raises((TypeError, ValueError), match=f"Mine.*{message}"):
        jd.integrate(LVQ.replace(drift=drift), [1])


def test_the_built_in_parts_pass_the_checks_of_a_users():
    parts = [jd.Momentum(1e-3), jd.Averaging(300, 2), jd.Feedback(2, 0.5), jd.Spherical()]
    drifts = [jd.Anchored(0.3), *map(drift_from, ["random", "rotation", "adversarial"])]
    for name, each in {"optimizer": parts, "drift": drifts}.items():
        for part in each:
            own = type("Mine", (type(part),), {})(*jax.tree.leaves(part))
            assert admit_model(LVQ.replace(**{name: own}))._reading


def test_a_pace_counts_also_without_numbers():
    class Slowed(jd.AbstractOptimizer):
        def pace(self, numbers):
            return 0.1

    slowed, twin = (x.flow(START) for x in (LVQ.replace(optimizer=Slowed()), LVQ.replace(eta=0.1)))
    np.testing.assert_allclose([slowed.R, slowed.Q], [twin.R, twin.Q], rtol=1e-12)


def test_a_drift_that_goes_wrong_only_later_has_no_flow_and_no_runs_from_there():
    class Shrinking(jd.AbstractDrift):
        reacts = True

        def move(self, amount, around):
            return jd.Move(-amount * jnp.maximum(0.01 - around.state().Q[0, 0], 0))

    model = admit_model(LVQ.replace(drift=Shrinking()))
    assert np.isfinite(model.flow(START).R).all()
    assert np.isnan(model.flow(jd.State(START.R / 10, START.Q / 100)).R).all()

    class Scaled(jd.AbstractDrift):
        factor: float
        diffusing = 1

        def move(self, amount, around):
            turn = TURN(amount)
            return turn._replace(own=turn.own * (1 + jnp.maximum(self.factor - 2, 0)))

    model = LVQ.replace(drift=Scaled(jd.schedules.steps([1], [1, 3])))
    assert np.isnan(model.flow(START, 2).R).all()
    with pytest.warns(RuntimeWarning):
        errors = jd.simulate(model, [0.5, 2], N=20).error[0]
    assert np.isnan(errors).tolist() == [False, True]


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (jd.AbstractDrift, {"__annotations__": {"diffusing": int}}, "remove its annotation"),
        (jd.AbstractOptimizer, {"__annotations__": {"vectors": dict}}, "remove its annotation"),
        (jd.AbstractOptimizer, {"keep_lengths": True}, "did you mean keeps_lengths"),
        (jd.AbstractOptimizer, {"moves": lambda: 0}, "did you mean move"),
    ],
)
def test_a_slip_in_the_class_is_named(base, members, message):
    with pytest.raises(TypeError, match=message):
        type("Mine", (base,), members)
