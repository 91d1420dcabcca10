"""A simulation in float32 agrees with float64, or there is no result."""

import functools

import jax
import numpy as np
import pytest
from helpers import slow

import jaxdrift as jd

UNIT = jd.SCM(0.5, K=1, M=1, activation="linear")
single = functools.partial(jd.simulate, dtype="float32")


@pytest.mark.parametrize(
    ("engine", "N", "last"),
    [("overlaps", 1000, 20), slow("overlaps", 10**5, 8), slow("weights", 50, 12)],
)
def test_a_converging_run_is_right_until_it_is_refused(engine, N, last):
    """The error falls like exp(−0.75α), and both dtypes draw the same examples."""
    options = {"N": N, "engine": engine}
    exact = jd.simulate(UNIT, [last], **options).error
    np.testing.assert_allclose(single(UNIT, [last], **options).error, exact, rtol=5e-3)
    with pytest.raises(jd.SolveError, match=f"float32 cannot resolve these runs at α = {2 * last}"):
        single(UNIT, [2 * last], **options)


class Timid(jd.AbstractModel):
    """Its steps are a thousandth of what η suggests."""

    def start(self):
        return jd.State([[0.9]], [[1]])

    def step(self, example, state, alpha=0):
        return jd.Step(a=1e-3 * (example.b - example.h))

    def error(self, state, alpha=0):
        return (state.Q[0, 0] - 2 * state.R[0, 0] + 1) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda: single(jd.SCM(1), [60], N=10**6, start=jd.State(0.99 * np.eye(2), np.eye(2))),
        lambda: single(UNIT, [60], N=1000, runs=4, keep_runs=False),
        lambda: single(UNIT.replace(optimizer=jd.Feedback(1, 1)), [300], N=10**4),
        lambda: single(Timid(1), [1], N=10**5),
    ],
    ids=["near the teachers", "moments", "a fading rate", "small steps"],
)
def test_steps_that_rounding_swallows_are_refused(call):
    with pytest.raises(jd.SolveError, match="Use dtype=float64"):
        call()


@pytest.mark.slow
def test_under_vmap_only_the_unresolved_member_fails():
    found = jax.vmap(lambda delta: single(UNIT.replace(delta=delta), [60], N=1000, runs=2))(
        np.array([0.1, 0])
    )
    assert found.ok[0].all() and np.isfinite(found.error[0]).all()
    assert (found.status[1] == jd.Status.inaccurate).all() and np.isnan(found.error[1]).all()


@pytest.mark.slow
def test_a_small_error_with_large_steps_is_kept():
    model = jd.LVQ(1, offset=5)
    exact = jd.simulate(model, [20], N=10**4).error
    assert exact < 1e-6
    np.testing.assert_allclose(single(model, [20], N=10**4).error, exact, rtol=1e-2)
