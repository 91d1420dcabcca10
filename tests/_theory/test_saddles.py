"""A curve leaves the saddles that jaxdrift puts it on, and stays on those that the user chooses."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import START, SYMMETRIC, approx, rare, slow

import jaxdrift as jd
from jaxdrift.schedules import linear, steps

MACHINE = jd.SCM(0.5, delta=0.005)
SWITCHED = MACHINE.replace(switches=[jd.Switch(1000, 0)])
# From an independent implementation.
SPECIALISED, PLATEAU = 0.011044235028, 0.01930854


def test_after_a_switch_the_plateau_lasts_about_as_long_as_the_first():
    curve = jd.integrate(SWITCHED, [1000, 1200, 1800, 20000])
    assert np.ptp(curve.R[0]) == approx(1e-5, rel=1e-9)
    assert curve.error[1] == approx(PLATEAU, rel=0.01)
    assert curve.error[2] == approx(SPECIALISED, rel=1e-3)
    assert curve.error[3] == approx(SPECIALISED, rel=1e-6)


def test_a_symmetric_start_stays_symmetric():
    curve = jd.integrate(SWITCHED, [20000], start=SYMMETRIC)
    assert curve.specialization[0] == 0
    assert curve.error[0] > 1.5 * SPECIALISED


@pytest.mark.slow
def test_a_flow_that_parts_the_students_itself_gets_no_push():
    model = jd.SCM(0.5, delta=0.005, teacher_readout=[1, 2], switches=[jd.Switch(3, 0)])
    assert not jd.integrate(model, [3], start=START).R.any()


def label_blind(gap, label):
    return (gap > 0) == np.array([False, True])


ORTHOGONAL = jd.Tasks([steps([3000], [1, 0]), steps([3000], [0, 1])])
# Each with a time by which it has left.
TRAPPED = {
    "switch": (SWITCHED, 2500),
    "K > M": (MACHINE.replace(K=3), 20000),
    "vq": (jd.LVQ(0.5, delta=0.01, rule="vq", offset=1.5), 500),
    "task": (MACHINE.replace(tasks=ORTHOGONAL), 4500),
    "ramp": (MACHINE.replace(delta=linear([0, 2e4], [0.2, 0.005])), 22000),
    "step": (MACHINE.replace(delta=steps([3000], [0.1, 0.005])), 4500),
    "spare students": (MACHINE.replace(K=4), 40000),
    "own rule": (jd.LVQ(0.5, delta=0.01, rule=label_blind, offset=1.5), 500),
    "prototypes": (jd.Prototypes(0.5, delta=0.01, rule="vq", offset=1.5), 500),
    "momentum": (SWITCHED.replace(optimizer=jd.Momentum(1)), 2500),
    "bands": (SWITCHED.replace(spectrum=jd.Spectrum([1.5, 0.5])), 3000),
    "teachers": (MACHINE.replace(teacher_overlaps=steps([100], [1, 0])), 1500),
}


@pytest.mark.parametrize(
    "name", [slow(x) if i < 1 else rare(x) for i, x in enumerate(TRAPPED)], ids=list(TRAPPED)
)
def test_both_solvers_leave_a_saddle_together_and_end_on_the_asymptote(name):
    model, end = TRAPPED[name]
    alphas = np.linspace(0, end, 1024)
    usual, stiff = (jd.integrate(model, alphas, solver=x).error for x in (None, "stiff"))
    np.testing.assert_allclose(stiff, usual, rtol=1e-5)
    assert usual[-1] == approx(jd.asymptote(model).error, rel=1e-4)


@pytest.mark.slow
def test_a_curve_that_needs_the_floor_is_solved_again_with_it():
    model, _ = TRAPPED["ramp"]
    assert jd.integrate(model, [40_000]).error[0] == approx(SPECIALISED, rel=1e-6)


@pytest.mark.slow
def test_a_curve_that_goes_on_keeps_the_asymmetry_of_its_first_start():
    forgotten = jd.integrate(MACHINE.replace(delta=0.1), [3000])
    assert forgotten.specialization[0] < 1e-14
    assert jd.integrate(MACHINE, [4500], start=forgotten).error[0] == approx(SPECIALISED, rel=1e-6)
    on_plateau = jd.integrate(MACHINE, [4500], start=jd.plateau(MACHINE))
    assert on_plateau.error[0] == approx(PLATEAU, rel=1e-6)


@pytest.mark.slow
def test_the_stiff_solver_keeps_a_symmetry_and_follows_a_tiny_asymmetry():
    alphas = np.linspace(0, 20000, 1024)
    for size in 0, 1e-9:
        start = jd.State(0.01 + size * np.eye(2), MACHINE.start().Q)
        usual, stiff = (
            jd.integrate(MACHINE, alphas, start=start, solver=x) for x in (None, "stiff")
        )
        np.testing.assert_allclose(stiff.error, usual.error, rtol=1e-4)
        assert stiff.error[-1] == approx(SPECIALISED if size else PLATEAU, rel=1e-6)


@pytest.mark.slow
@pytest.mark.rare
def test_a_rule_that_reads_the_labels_in_vain_leaves_the_saddle():
    class Between(eqx.Module):
        share: jax.Array

        def __call__(self, gap, label):
            return jnp.stack([gap < 0, gap >= 0]) * (1 - self.share * (label != jnp.arange(2)))

    def first_R(share):
        return jd.integrate(jd.LVQ(1, rule=Between(share)), [0]).R[0]

    expected = jd.integrate(jd.LVQ(1, rule="vq"), [0]).R[0]
    assert np.ptp(expected) > 1e-6
    np.testing.assert_allclose(first_R(jnp.zeros(())), expected, atol=1e-12)
    np.testing.assert_allclose(
        jax.vmap(first_R)(jnp.array([0, 2.0])), [expected, 0 * expected], atol=1e-12
    )
