"""The diffusion engine, against the exact one and against the flow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import IDENTICAL, START, rare, slow

import jaxdrift as jd
from jaxdrift._base import host
from jaxdrift._jobs import devices, tiles
from jaxdrift._simulation import limits
from jaxdrift._simulation.tails import Residuals, Tails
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
    assert np.isfinite(ours).all()
    assert np.all(abs(ours.mean(axis=0) - exact.mean(axis=0)) < 0.1 * exact.std(axis=0))
    np.testing.assert_allclose(ours.std(axis=0), exact.std(axis=0), rtol=0.05)
    return ours, exact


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


def test_below_the_least_N_for_leaps_the_runs_are_exact_and_go_on():
    first = leaps(UNIT, [1], N=100, runs=128)
    exact = jd.simulate(UNIT, [1, 2], N=100, runs=128, engine="overlaps")
    np.testing.assert_array_equal(leaps(UNIT, [2], N=100, start=first).Q[:, 0], exact.Q[:, 1])


def test_a_run_that_is_too_fast_for_any_leap_is_the_exact_run():
    fast, alphas = UNIT.replace(eta=1, delta=100), [0.01, 0.37, 3]
    ours, exact = (
        jd.simulate(fast, alphas, N=300, runs=128, engine=engine)
        for engine in ("diffusion", "overlaps")
    )
    assert ours.engine == "diffusion"
    np.testing.assert_allclose(ours.R, exact.R, atol=1e-10)
    np.testing.assert_allclose(ours.Q, exact.Q, atol=1e-10)


def rarity_of(draw, leaps=3000):
    """The estimate from that many leaps' samples, for 32 runs."""
    rng, none = np.random.default_rng(0), np.zeros((1, 32))

    def add(tails, samples):
        return tails.with_leap(Residuals.of(samples, none + 1e-12), 1 / leaps), None

    empty = Tails(none, none, none, none, none, none[0])
    return jax.lax.scan(add, empty, draw(rng, (leaps, 1, 16, 32)))[0].rarity(16, overlaps=0)


def test_the_rarity_counts_the_steps_for_each_one_that_matters():
    gaussian = rarity_of(lambda rng, shape: rng.normal(size=shape))
    np.testing.assert_allclose(gaussian, np.pi / 2, rtol=0.05)
    shrinking = np.exp(-np.arange(3000) / 300)[:, None, None, None]
    assert rarity_of(lambda rng, shape: shrinking * rng.normal(size=shape)).max() < 1.7
    rare_events = rarity_of(lambda rng, shape: (rng.random(shape) < 0.002) - 0.002)
    assert 500 < np.median(rare_events) < 2000
    assert np.isinf(rarity_of(lambda rng, shape: np.full(shape, -1e-6))).all()


def with_feedback(offset):
    return jd.LVQ(1, delta=0.01, offset=offset, optimizer=jd.Feedback(2, 0.5))


class Normalised(jd.AbstractModel):
    """Divides its steps by their own running size, which it keeps in an extra. It learns only where
    the teacher's field is beyond 3, from one example in 370.
    """

    def start(self):
        return jd.State([[0]], [[1]], size=0.03)

    def step(self, example, state, alpha=0):
        signal = (example.b - example.h) * (abs(example.b) > 3)
        size = state.extras["size"]
        return jd.Step(a=signal / jnp.sqrt(size), extras={"size": signal[0] ** 2 - size})

    def borders(self, state):
        return [(), (-3, 3)]

    def error(self, state, alpha=0):
        return (state.Q[0, 0] - 2 * state.R[0, 0] + 1) / 2


SOFTMAX = jd.Softmax(0.5, delta=0.01, offset=5, optimizer=jd.RMSprop(2))
THRESHOLD = jd.SCM(0.01, K=1, M=1, activation="linear", threshold_eta=1, noise_std=0.5)
AT_THE_TEACHER = jd.State([[1]], [[1]], thresholds=[0])


@pytest.mark.parametrize(
    ("model", "alphas", "N", "options"),
    [
        rare(SOFTMAX, [25, 30], 2000, {"runs": 4096}),
        slow(with_feedback(4), [3, 30], 400, {"runs": 4096}),
        rare(with_feedback(3), [3, 10], 20_000, {"runs": 4096}),
        rare(Normalised(0.5, delta=0.05), [2, 10], 1000, {"runs": 4096}),
    ],
)
def test_so_they_have_where_a_rare_signal_sets_the_rate(model, alphas, N, options):
    assert_near_exact(model, alphas, N, **options)


@pytest.mark.slow
def test_so_they_have_where_the_error_is_the_square_of_a_noisy_extra():
    assert_near_exact(THRESHOLD, [1, 10], 300, runs=2**16, start=AT_THE_TEACHER)
    # Without learning, θ is Gaussian with the variance σ²/2N, and the error is θ²/2.
    N, count = 10**9, 2**14
    errors = leaps(THRESHOLD.replace(eta=0), [10], N=N, runs=count, start=AT_THE_TEACHER).error
    assert abs(errors.mean() * 4 * N / 0.5**2 - 1) < 4 * (2 / count) ** 0.5


@pytest.mark.slow
def test_a_rare_signal_leaves_no_heavy_tails_at_large_N():
    """One example in 300 is a mistake. Sampling may add about 0.5 to the excess kurtosis."""
    model, N = with_feedback(3), 10**9
    losses = np.asarray(leaps(model, [4], N=N, runs=2048).running_loss[:, 0])
    assert abs(scipy.stats.kurtosis(losses)) < 1.2
    assert abs(losses.mean() - jd.integrate(model, [4]).running_loss[0]) < 0.1 * losses.std()


@pytest.mark.slow
def test_runs_that_would_take_too_long_are_refused_all_together():
    model = with_feedback(7)
    with pytest.raises(jd.SolveError, match="would take too long at N = 1,000,000,000,000"):
        leaps(model, [10], N=10**12, runs=256)
    found = jax.vmap(lambda x: leaps(with_feedback(x), [10], N=10**12, runs=4))(np.array([1.0, 7]))
    assert found.ok[0].all() and np.isfinite(found.error[0]).all()
    assert (found.status[1] == jd.Status.inaccurate).all() and np.isnan(found.error[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "N"), [(UNIT, 10**6), rare(with_feedback(3), 2000)])
def test_the_form_for_an_accelerator_gives_the_same_runs(model, N, monkeypatch):
    """The first model leaps, and the second one also takes exact steps."""
    on_a_cpu = leaps(model, [0.5, 5], N=N, runs=256)
    monkeypatch.setattr(host, "backend", lambda: "gpu")
    for module in host, devices:
        monkeypatch.setattr(module, "local_devices", jax.local_devices)
    monkeypatch.setattr(host, "memory_limit", lambda: 2**34)
    assert limits.choose_engine(model, "diffusion", N, float).exact.accelerator
    accelerated = leaps(model, [0.5, 5], N=N, runs=256)
    # Rounding may change a leap's length by an example, and with it the later random numbers.
    is_same = np.isclose(accelerated.Q, on_a_cpu.Q, rtol=1e-7, atol=1e-9).all(axis=(1, 2, 3))
    assert is_same.mean() > 0.9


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
        rare(ERF, [10, 100, 200], 400, {"runs": 4096}),
        rare(ERF, [150, 250], 1000, {"runs": 8192}),
        slow(CHANGING, [0.9, 1, 2.1, 3], 400, {"runs": 8192}),
        rare(UNIT.replace(eta=bump), [5, 6], 400, {}),
        rare(SURPLUS, [5, 30], 1000, {"runs": 8192}),
        rare(jd.LVQ(1, rule=seldom), [2, 10], 1000, {"start": START}),
        slow(BANDED.replace(switches=[jd.Switch(2, 0.5)]), [0.3, 3], 400, {}),
        rare(jd.LVQ(1, delta=0.5, drift="rotation", optimizer=jd.Momentum(0.5)), [0.1, 2], 600, {}),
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
        assert_near_exact(model, [20, 40], N)
        return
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
    dense = leaps(UNIT, np.arange(1, 141) / 20, N=1000, runs=3, seed=3)
    np.testing.assert_allclose(dense.error[:, [19, 49, 139]], whole.error[:3], rtol=1e-9)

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
    study, advance = functools.partial(leaps, UNIT, [1, 7], N=1000, runs=128), tiles.Tile.advance

    def interrupted(self):
        if self._position > 2000:
            raise KeyboardInterrupt
        return advance(self)

    with monkeypatch.context() as patch:
        patch.setattr(tiles, "_SEGMENT_NANOSECONDS", 1e5)
        patch.setattr(tiles, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(tiles.Tile, "advance", interrupted)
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
def test_a_flow_that_turns_out_too_fast_takes_exact_steps():
    assert_near_exact(Steep(1), [0.02, 2], 300, runs=4096)


@pytest.mark.slow
def test_under_vmap_a_member_is_its_plain_call_or_has_a_status():
    found = jax.vmap(lambda eta: leaps(UNIT.replace(eta=eta), [3], N=300, runs=4))(
        np.array([0.5, -1])
    )
    np.testing.assert_allclose(found.error[0], leaps(UNIT, [3], N=300, runs=4).error, rtol=1e-8)
    assert (found.status[1] == jd.Status.invalid_input).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: leaps(UNIT.replace(spectrum=jd.Spectrum([2, 1], [1e-6, 1])), [1], N=10**7),
            "bands are wide enough for leaps",
        ),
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
