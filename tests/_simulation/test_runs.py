import dataclasses
import functools

import jax
import numpy as np
import pytest
from helpers import ERF, IDENTICAL, LVQ, RELU, random_state

import jaxdrift as jd
from jaxdrift._jobs import tiles

ENGINES = "overlaps", "weights"
ALPHAS = [0, 0.5, 1.26, 3]
simulate = functools.partial(jd.simulate, N=20, runs=8)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_depends_on_its_seed_and_number_alone(engine, monkeypatch):
    runs = simulate(LVQ, ALPHAS, engine=engine, seed=7)
    assert runs.examples.tolist() == [0, 10, 25, 60]
    assert len(np.unique(runs.error[:, -1])) == 8
    assert not np.allclose(simulate(LVQ, ALPHAS, engine=engine, seed=8).Q, runs.Q)

    monkeypatch.setattr(tiles, "_SEGMENT_NANOSECONDS", 5000)
    other = simulate(LVQ, np.linspace(0, 3, 100), engine=engine, seed=7, runs=200, first_run=3)
    np.testing.assert_allclose(other.Q[:5, -1], runs.Q[3:, -1], rtol=1e-10)
    late = simulate(LVQ, [3], engine=engine, seed=7, first_run=195)
    np.testing.assert_allclose(other.Q[-8:, -1], late.Q[:, -1], rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_jit_and_vmap_give_the_same_runs_and_a_status(engine):
    def traced(eta, seed):
        return simulate(LVQ.replace(eta=eta), ALPHAS, engine=engine, seed=seed)

    batch = jax.jit(jax.vmap(traced))(np.array([2.0, -1.0]), np.array([7, 7]))
    np.testing.assert_allclose(batch.Q[0], traced(2, 7).Q, rtol=1e-10, atol=1e-14)
    assert batch.ok[0].all()
    assert (batch.status[1] == jd.Status.invalid_input).all()
    assert np.isnan(batch.error[1]).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_runs_go_on_unbroken(engine):
    options = {"engine": engine, "seed": 7, "first_run": 2, "keep_weights": engine == "weights"}
    later = jd.simulate(LVQ, ALPHAS[2:], N=20, start=simulate(LVQ, ALPHAS[:2], **options))
    np.testing.assert_array_equal(later.Q, simulate(LVQ, ALPHAS, **options).Q[:, 2:])


@pytest.mark.parametrize("engine", ENGINES)
def test_starts_are_realised_exactly(engine):
    states = [
        IDENTICAL,
        jd.State(np.eye(2), np.eye(2)),
        *(random_state(seed, 2, 2) for seed in range(6)),
    ]
    start = jd.State([state.R for state in states], [state.Q for state in states])
    runs = jd.simulate(LVQ, [0, 1], N=20, start=start, engine=engine)
    np.testing.assert_allclose(runs.R[:, 0], start.R, atol=1e-14)
    np.testing.assert_allclose(runs.Q[:, 0], start.Q, atol=1e-14)
    assert runs.ok.all()


def test_runs_from_the_end_of_others_meet_new_noise():
    """With the same noise twice, the second stretch would follow the first."""
    options = {"runs": 1024, "start": jd.State(0.5 * np.eye(2), np.eye(2))}
    chain = [simulate(LVQ, [0, 0.25], seed=0, **options)]
    for seed in None, 0, chain[0].seed:
        chain.append(simulate(LVQ, [0, 0.25], seed=seed, runs=1024, start=chain[-1].final))
    gains = np.corrcoef([np.diff(runs.R[:, :, 0, 1])[:, 0] for runs in chain])
    assert abs(gains - np.eye(4)).max() < 0.2
    assert simulate(LVQ, [1], seed=1, runs=1024, start=chain[0].final).seed == 1
    last = chain[-1]
    again = simulate(LVQ, [0, 0.25], seed=last.seed, runs=1024, start=last.start)
    np.testing.assert_array_equal(again.R, last.R)


@pytest.mark.slow
def test_the_engine_is_chosen_by_n():
    assert simulate(LVQ, [0]).engine == "overlaps"
    assert simulate(LVQ, [1], N=5).engine == "weights"


@pytest.mark.slow
def test_steps_are_counted_beyond_32_bits():
    """Ten examples at N = 10⁹, from a clock at 5·10⁹ examples."""
    curve = jd.integrate(LVQ, [5])
    runs = simulate(LVQ, [5, 5 + 1e-8], N=10**9, start=curve)
    assert runs.examples.tolist() == [5 * 10**9, 5 * 10**9 + 10]
    assert 1e-10 < abs(runs.R[:, 1] - runs.R[:, 0]).max() < 1e-7


@pytest.mark.slow
def test_memory_does_not_grow_with_the_examples():
    def scratch(end):
        program = jax.jit(lambda model: simulate(model, [0, end]).error).lower(LVQ).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(1e9) == scratch(10) < 10**5


def test_a_run_that_diverges_is_nan_from_there_on_and_the_others_are_kept():
    with pytest.warns(RuntimeWarning, match="of 8 runs diverged"):
        runs = simulate(RELU.replace(eta=2.5), np.linspace(0, 6, 13))
    dead = np.isnan(runs.error)
    assert 0 < dead[:, -1].sum() < 8
    assert not dead[:, 0].any()
    assert np.all(np.diff(dead.astype(int)) >= 0)
    np.testing.assert_array_equal(
        runs.status, np.where(dead[:, -1], jd.Status.diverged, jd.Status.ok)
    )


@pytest.mark.slow
def test_aligned_matches_students_to_teachers():
    model = ERF.replace(K=3, eta=0)
    W = np.array([[0.9, 0.1, 0], [0.2, 0.8, 0], [0.3, 0.3, 0.5]])
    orders = [0, 1, 2], [2, 0, 1], [1, 2, 0], [1, 0, 2]
    start = jd.State(
        [W[order, :2] for order in orders], [W[order] @ W[order].T for order in orders]
    )
    runs = jd.simulate(model, [0], N=20, start=start, keep_weights=True).aligned()
    np.testing.assert_allclose(runs.R[:, 0], np.broadcast_to(W[:, :2], (4, 3, 2)), atol=1e-14)
    np.testing.assert_allclose(runs.Q[:, 0], np.broadcast_to(W @ W.T, (4, 3, 3)), atol=1e-14)
    np.testing.assert_allclose(runs.W @ runs.B.mT, runs.R[:, 0], atol=1e-14)


def test_escape_time_is_the_last_upward_crossing():
    S = np.array(
        [[0, 0.4, 0.1, 0.5], [0, 0.1, 0.1, 0.1], [0.3, 0.3, 0.4, 0.5], [0, 0.4, 0.5, np.nan]]
    )
    runs = dataclasses.replace(
        simulate(LVQ, [0, 1, 2, 4]), R=jax.numpy.asarray(S[..., None, None] * np.eye(2))
    )
    np.testing.assert_allclose(runs.escape_time(0.2), [2.5, np.inf, 0, np.nan])


def test_with_one_teacher_escape_time_is_when_the_overlap_grows():
    R = np.array([[0, 0.1, 0.5, 0.9], [0, -0.4, -0.8, -0.9], [0, 0.1, 0.1, 0.1]])
    runs = dataclasses.replace(simulate(LVQ, [0, 1, 2, 4]), R=jax.numpy.asarray(R[..., None, None]))
    np.testing.assert_allclose(runs.escape_time(0.2), [1.25, 0.5, np.inf])


def test_runs_have_named_dimensions_and_a_short_summary():
    runs = simulate(LVQ, ALPHAS, seed=4, first_run=10)
    data = runs.to_xarray()
    assert data.Q.dims == ("run", "alpha", "student", "other_student")
    assert data.run.values.tolist() == list(range(10, 18))
    assert data.attrs == {
        "model": repr(LVQ),
        "jaxdrift_version": jd.__version__,
        "N": 20,
        "engine": "overlaps",
        "seed": 4,
    }
    assert repr(runs).startswith("Runs: 8 at N = 20, up to α = 3, last error 0.")


@pytest.mark.slow
def test_a_wide_networks_runs_do_not_depend_on_how_they_are_grouped():
    wide = jd.SCM(0.1, delta=0.5, K=16, M=5)
    alone, together = (jd.simulate(wide, [1], N=40, runs=runs).Q[0] for runs in (1, 8))
    np.testing.assert_allclose(alone, together, rtol=1e-9)


@pytest.mark.slow
def test_the_end_of_runs_is_a_state_like_any_other():
    final = simulate(LVQ, [1], runs=4).final

    def error(eta):
        return simulate(LVQ.replace(eta=eta), [1], runs=4, start=final).error

    np.testing.assert_allclose(jax.jit(error)(1.0), error(1.0), rtol=1e-9)
    mean = jax.tree.map(lambda x: x.mean(axis=0), final)
    assert simulate(LVQ, [1], runs=4, start=mean).seed > 0
    np.testing.assert_array_equal(jax.grad(lambda x: x.R.sum())(final).R, 1)
