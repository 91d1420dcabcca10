"""The diffusion engine, against the exact one and against the flow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IDENTICAL, START, rare, slow

import jaxdrift as jd
from jaxdrift._jobs import tile, tiles
from jaxdrift.schedules import linear, periodic

UNIT = jd.SCM(0.5, K=1, M=1, activation="linear", delta=0.1, noise_std=0.2)
ERF = jd.SCM(0.5, delta=0.005)
leaps = functools.partial(jd.simulate, engine="diffusion")


def assert_near_exact(model, alphas, N, runs=16_384, **options):
    """The mean is within a tenth of the deviation, and the deviation within 5%.

    With that many runs the standard errors are 0.011 and about 1%.
    """
    ours, exact = (
        np.asarray(jd.simulate(model, alphas, N=N, runs=runs, engine=engine, **options).error)
        for engine in ("diffusion", "overlaps")
    )
    assert np.all(abs(ours.mean(axis=0) - exact.mean(axis=0)) < 0.1 * exact.std(axis=0))
    np.testing.assert_allclose(ours.std(axis=0), exact.std(axis=0), rtol=0.05)


@pytest.mark.parametrize(
    ("fields", "alphas", "N"),
    [
        ({}, [0.2, 1, 4], 300),
        ({"eta": 1.5}, [0.2, 1, 4], 300),
        ({"eta": 1, "delta": 8, "gamma": 2}, [0.1, 1], 1000),
        ({"eta": 0.02, "delta": 0.002}, [3, 30], 300),
        ({"delta": 0, "noise_std": 0}, [1, 10], 300),
    ],
    ids=["the least N", "a large eta", "fast", "slow", "converging"],
)
def test_leaps_have_the_exact_mean_and_deviation(fields, alphas, N):
    assert_near_exact(UNIT.replace(**fields), alphas, N)


def pulse(alpha):
    return 0.1 + 1.5 * ((alpha > 2) & (alpha < 2.2))


CHANGING = jd.LVQ(
    pulse, delta=linear([0, 3], [0, 1]), prior=periodic(0.5, 0.3, 1), switches=[jd.Switch(1, 0.5)]
)
BANDED = UNIT.replace(eta=0.3, optimizer=jd.RMSprop(1), spectrum=jd.Spectrum([3, 0.5], [0.2, 0.8]))
SURPLUS = UNIT.replace(K=2, eta=0.3, delta=0.05, dropout=0.2, optimizer=jd.RMSprop(1))


def bump(alpha):
    return 0.05 + 1.5 * jnp.exp(-(((alpha - 5) / 0.3) ** 2))


def seldom(gap, label):
    return (abs(gap) < 0.05) * jnp.where(jnp.arange(2) == label, 1, -1)


@pytest.mark.parametrize(
    ("model", "alphas", "N", "options"),
    [
        slow(ERF, [10, 100, 200], 400, {"runs": 4096}),
        rare(ERF, [150, 250], 1000, {"runs": 8192}),
        slow(CHANGING, [0.9, 1, 2.1, 3], 400, {"runs": 8192}),
        rare(UNIT.replace(eta=bump), [5, 6], 400, {}),
        rare(SURPLUS, [5, 30], 1000, {"runs": 8192}),
        rare(jd.LVQ(1, rule=seldom), [2, 10], 1000, {"start": START}),
        rare(BANDED.replace(switches=[jd.Switch(2, 0.5)]), [0.3, 3], 400, {}),
        slow(jd.LVQ(1, delta=0.5, drift="rotation", optimizer=jd.Momentum(0.5)), [0.1, 2], 600, {}),
        rare(ERF.replace(delta=0.1, drift="adversarial"), [0.1, 2], 400, {"start": START}),
        rare(ERF.replace(delta=0.02, activation="relu"), [1, 10, 40], 400, {"runs": 8192}),
        rare(
            ERF.replace(tasks=jd.Tasks([2, 1], 0.5, True), readout_eta=0.3, dropout=0.2),
            [2],
            600,
            {},
        ),
    ],
)
def test_so_they_have_through_an_escape_and_in_other_worlds(model, alphas, N, options):
    assert_near_exact(model, alphas, N, **options)


@pytest.mark.slow
@pytest.mark.parametrize("N", [rare(2000), 10**8])
def test_a_falling_error_is_followed_while_part_of_the_students_rests(N):
    """Two linear students learn only their sum, and so keep a part outside the teachers' span."""
    model = jd.SCM(0.1, activation="linear")
    if N == 2000:
        return assert_near_exact(model, [20, 40], N)
    errors, curve = leaps(model, [20, 40], N=N, runs=4096).error, jd.integrate(model, [20, 40])
    assert np.all(abs(errors.mean(axis=0) - curve.error) < 0.1 * errors.std(axis=0))


@pytest.mark.parametrize("N", [10**6, 10**12])
def test_at_large_N_the_runs_scatter_about_the_flow_as_the_exact_theory_says(N):
    """With ε = ½(Q − 2R + 1), η = 1 and no drift, dε/dα = −ε + σ²/2, and a step changes ε by
    (σ²z² − r²)/2N, where r is the residual without the noise.
    """
    model, count = UNIT.replace(eta=1, delta=0), 8192
    errors = leaps(model, [2, 1000], N=N, runs=count, start=jd.State([[0]], [[0]])).error
    flow = 0.02 + 0.48 * np.exp(-np.array([2, 1000]))
    assert np.all(abs(errors.mean(axis=0) - flow) < 4.5 * errors.std(axis=0) / count**0.5)
    assert abs(errors[:, 1].std() / (0.2**2 / (2 * N) ** 0.5) - 1) < 0.035


def test_a_run_depends_on_neither_the_records_nor_the_other_runs_and_goes_on(tmp_path):
    whole = leaps(UNIT, [1, 2.5, 7], N=1000, runs=128, seed=3)
    others = leaps(UNIT, [0.3, 2.5, 2.6, 7], N=1000, runs=100, first_run=20, seed=3)
    np.testing.assert_allclose(others.error[:, 1::2], whole.error[20:120, 1:], rtol=1e-9)

    jd.save(leaps(UNIT, [2.5], N=1000, runs=128, seed=3), tmp_path / "runs.nc")
    first = jd.load(tmp_path / "runs.nc")
    np.testing.assert_array_equal(
        jd.simulate(UNIT, [7], N=1000, start=first).Q[:, 0], whole.Q[:, 2]
    )
    # Another model takes over at the record, and not at the start of the leap that it fell in.
    frozen = jd.simulate(UNIT.replace(eta=0, delta=0), [7], N=1000, start=first)
    np.testing.assert_allclose(frozen.Q, first.Q, atol=1e-9)
    # So do other random numbers.
    for other in {"seed": 4}, {"first_run": 128}:
        branched = jd.simulate(UNIT, [2.501], N=1000, start=first, **other)
        assert np.std(branched.error - first.error) < 0.2 * np.std(first.error)

    moments = leaps(UNIT, [1, 2.5, 7], N=1000, runs=128, seed=3, keep_runs=False)
    np.testing.assert_allclose(moments.mean.error, whole.error.mean(axis=0), rtol=1e-12)
    starts = leaps(UNIT, [0], N=1000, start=whole.final)
    np.testing.assert_allclose(starts.R[:, 0], whole.R[:, -1], rtol=1e-12)


@pytest.mark.slow
def test_a_changed_variable_takes_over_at_the_record():
    rates = [0.5]
    model = UNIT.replace(eta=lambda alpha: rates[0] + 0 * alpha, delta=0)
    first, whole = (leaps(model, [alpha], N=1000, runs=128) for alpha in (12.5, 14))
    np.testing.assert_allclose(jd.simulate(model, [14], N=1000, start=first).Q, whole.Q, rtol=1e-9)
    rates[0] = 0
    np.testing.assert_allclose(jd.simulate(model, [14], N=1000, start=first).Q, first.Q, atol=1e-9)


def test_a_checkpoint_resumes_to_the_unbroken_runs(tmp_path, monkeypatch):
    study, advance = functools.partial(leaps, UNIT, [1, 7], N=1000, runs=128), tile.Tile.advance

    def interrupted(self):
        if self._position > 2000:
            raise KeyboardInterrupt
        return advance(self)

    with monkeypatch.context() as patch:
        patch.setattr(tile, "_SEGMENT_NANOSECONDS", 1e5)
        patch.setattr(tiles, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(tile.Tile, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            study(checkpoint=tmp_path / "saved")
    np.testing.assert_allclose(study(checkpoint=tmp_path / "saved").Q, study().Q, rtol=1e-9)


@pytest.mark.slow
def test_singular_and_violent_runs_keep_overlaps_that_vectors_can_have():
    for model, start, N in (ERF, IDENTICAL, 400), (ERF.replace(eta=3, delta=0.5), None, 875):
        runs = leaps(model, [0.005, 1, 3], N=N, runs=4096, start=start).aligned()
        assert np.linalg.eigvalsh(runs.Q - runs.R @ runs.R.mT).min() > -1e-7


class Steep(jd.AbstractModel):
    """Its rate is 100η, which none of its fields shows."""

    def start(self):
        return jd.State([[0]], [[1]])

    def step(self, example, state, alpha=0):
        return jd.Step(a=example.b - example.h, c=100.0)

    def error(self, state, alpha=0):
        return state.Q[0, 0]

    def averages(self, state, alpha=0):
        ax = jnp.array([[-1.0, 1]]) @ state.covariance
        return jd.Averages(ax, jnp.full(1, 100.0), ax @ jnp.array([[-1.0], [1]]))


@pytest.mark.slow
def test_a_flow_that_turns_out_too_fast_is_NaN_with_a_status():
    with pytest.warns(RuntimeWarning, match="too fast for leaps"):
        runs = leaps(Steep(1), [2], N=300, runs=4)
    assert (runs.status == jd.Status.inaccurate).all() and np.isnan(runs.error).all()


@pytest.mark.slow
@pytest.mark.rare
def test_under_vmap_a_member_is_its_plain_call_or_has_a_status():
    found = jax.vmap(lambda eta: leaps(UNIT.replace(eta=eta), [3], N=300, runs=4))(
        np.array([0.5, 5])
    )
    np.testing.assert_allclose(found.error[0], leaps(UNIT, [3], N=300, runs=4).error, rtol=1e-8)
    assert (found.status[1] == jd.Status.invalid_input).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: leaps(UNIT, [1], N=299), "N = 300 is the least at which leaps are right"),
        (lambda: leaps(UNIT.replace(delta=100), [1], N=5000), "least at which leaps"),
        (lambda: leaps(BANDED, [1], N=310), "N = 320"),
        (lambda: leaps(UNIT, [1], data=np.eye(4)[:3]), "needs engine='weights'"),
        (lambda: leaps(UNIT, [1], N=1000, keep_weights=True), "needs engine='weights'"),
        (
            lambda: jax.grad(lambda x: leaps(UNIT.replace(eta=x), [1], N=1000).error[0, 0])(0.5),
            "has no derivatives",
        ),
    ],
)
def test_what_leaps_cannot_do_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
