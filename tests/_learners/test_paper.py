"""The flow and the closed forms against their plain twin, the paper's equations."""

import jax
import numpy as np
import pytest
from helpers import random_state
from hypothesis import given
from hypothesis import strategies as st

import jaxdrift as jd
from jaxdrift._learners import paper_equations as paper

seeds, rates = st.integers(0, 10**6), st.tuples(*[st.floats(0.01, 2)] * 3)


@jax.jit
def flow_and_error(model, state):
    return model.flow(state), model.error(state)


def assert_agrees(model, state, terms, rates):
    eta, delta, gamma = rates
    flow, error = flow_and_error(model.replace(eta=eta, delta=delta, gamma=gamma), state)
    dR, dQ = paper.paper_flow(terms, np.asarray(state.R), np.asarray(state.Q), *rates)
    for found, expected in (flow.R, dR), (flow.Q, dQ), (error, terms.error):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


@given(seeds, rates, st.floats(0.2, 2), st.floats(0.1, 0.9))
def test_lvq1_follows_equations_20_21_and_31(seed, rates, offset, prior):
    state, variances = random_state(seed, 2, 2), (0.4, 0.9)
    R, Q = np.asarray(state.R), np.asarray(state.Q)
    terms = paper.lvq1_terms(R, Q, offset, (prior, 1 - prior), variances)
    assert_agrees(jd.LVQ(1, offset=offset, prior=prior, variances=variances), state, terms, rates)


@pytest.mark.parametrize(
    ("activation", "integrals", "K", "M"),
    [("erf", paper.ERF, 2, 2), ("erf", paper.ERF, 3, 1), ("relu", paper.RELU, 2, 2)],
)
@given(seed=seeds, rates=rates)
def test_the_committee_follows_equations_20_22_and_31(activation, integrals, K, M, seed, rates):
    state = random_state(seed, K, M)
    terms = paper.scm_terms(np.asarray(state.R), np.asarray(state.Q), integrals)
    assert_agrees(jd.SCM(1, K=K, M=M, activation=activation), state, terms, rates)
