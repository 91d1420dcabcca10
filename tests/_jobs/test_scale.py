"""Moments, limits, several devices and processes, and the loops that a GPU gets."""

import functools
import re
import socket

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import ERF, LVQ, RELU, python, rare

import jaxdrift as jd
from jaxdrift._core.tracking import to_tracked
from jaxdrift._core.verbs import check
from jaxdrift._jax.jaxprs import within
from jaxdrift._jobs import devices
from jaxdrift._simulation import limits, random
from jaxdrift._simulation.one_loop import in_one_loop
from jaxdrift._simulation.origin import begin_anew

simulate = functools.partial(jd.simulate, LVQ, [0, 1, 3], N=20, runs=300)
GRID = {"eta": [1, 2, 3], "delta": [0.1, 0.2, 0.3, 0.4, 0.5]}


def test_moments_are_those_of_the_runs():
    runs, moments = simulate(), simulate(keep_runs=False)
    for name in "error", "R", "Q", "specialization", "class_errors":
        values = np.asarray(getattr(runs, name))
        np.testing.assert_allclose(getattr(moments.mean, name), values.mean(0), atol=1e-13)
        np.testing.assert_allclose(getattr(moments.std, name), values.std(0, ddof=1), atol=1e-13)
    np.testing.assert_allclose(moments.sem.error, moments.std.error / 300**0.5)
    assert moments.to_xarray().R_std.dims == ("alpha", "student", "teacher")
    traced = jax.jit(lambda: simulate(keep_runs=False))()
    np.testing.assert_allclose(traced.std.Q, moments.std.Q, atol=1e-13)


def test_moments_are_nan_once_a_run_has_diverged():
    start = jd.State(np.zeros((300, 2, 2)), np.eye(2) * np.r_[1e13, np.ones(299)][:, None, None])
    with pytest.warns(RuntimeWarning, match="1 of 300 runs diverged"):
        moments = simulate(start=start, keep_runs=False)
    assert moments.status == jd.Status.diverged
    assert moments.diverged.tolist() == [1, 1, 1]
    assert np.isnan(moments.mean.error).all()


# An exchange between processes gives up after 30 s.
@pytest.mark.parametrize("delay", [0, rare(38)])
@pytest.mark.slow
def test_two_processes_with_three_devices_each_give_the_same_numbers(delay, tmp_path):
    code = f"""
import time
port, rank, out = sys.argv[1], int(sys.argv[2]), sys.argv[3]
address = "127.0.0.1:" + port
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
assert jax.device_count() == 6
time.sleep(rank * {delay})
model = jd.{LVQ!r}
runs = jd.simulate(model, [0, 1], N=20, runs=299, checkpoint=out + "/file")
later = jd.simulate(model, [3], N=20, start=runs, keep_runs=False)
grid = jd.sweep(lambda m: m.flow(m.start()).R, model, {GRID})
# The second process has no cell of this one, and the first has a plain call's piece.
lone = jd.sweep(lambda m: jax.numpy.log(-m.eta), model, {{"eta": [1]}})
np.savez(f"{{out}}/{{rank}}", Q=runs.Q, std=later.std.Q, grid=grid.value, status=lone.status)
try:
    jd.simulate(model, [0, 1], N=20, runs=299, seed=rank)
except ValueError as error:
    sys.exit("theirs differ" not in str(error))
sys.exit(1)
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [python(code, port, rank, tmp_path, JAX_NUM_CPU_DEVICES="3") for rank in (0, 1)]
    try:
        runs, grid = simulate(), jd.sweep(lambda m: m.flow(m.start()).R, LVQ, GRID)
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in 0, 1:
        found = np.load(tmp_path / f"{rank}.npz")
        np.testing.assert_allclose(found["Q"], runs.Q[:299, :2], rtol=1e-10)
        np.testing.assert_allclose(found["std"][0], runs.Q[:299, 2].std(0, ddof=1), rtol=1e-10)
        np.testing.assert_allclose(found["grid"], grid.value, rtol=1e-12)
        assert found["status"].tolist() == [jd.Status.not_converged]


def accelerated(name, model, N):
    """A simulation with the loops that an accelerator gets."""
    engine = limits.ENGINES[name](N, np.dtype(float), accelerator=True)
    origin = begin_anew(model, N, start=None, seed=0, first_run=0).origin

    def simulation(model):
        return in_one_loop(engine, model, origin, np.arange(8), np.array([0, 1, 3.0])).records.Q

    return jax.jit(simulation)


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
@pytest.mark.slow
def test_an_accelerators_loops_give_the_same_runs(engine):
    """At this N a CPU's weights engine takes the runs one by one."""
    runs = simulate(runs=8, N=131, engine=engine)
    np.testing.assert_allclose(accelerated(engine, LVQ, 131)(LVQ), runs.Q, rtol=1e-10, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["overlaps", "weights"])
@pytest.mark.parametrize("model", [LVQ, ERF, RELU.replace(K=4)], ids=["lvq", "erf", "relu-4x2"])
def test_engines_lower_for_cuda_without_callbacks_or_library_calls_in_a_step(engine, model):
    engine = limits.ENGINES[engine](1000, np.dtype(float), accelerator=True).for_any_N(model)
    keys = random.run_keys(0, np.arange(8))
    factors = jax.eval_shape(
        engine.factor,
        model,
        jax.tree.map(lambda x: np.stack([x] * 8), to_tracked(model, model.start())),
    )
    carry = jax.eval_shape(engine.realise, model, keys, factors)
    exported = jax.export.export(jax.jit(lambda *x: engine.advance(*x)), platforms=["cuda"])(
        model, keys, carry, 0, 100
    )
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    assert not re.findall(r"hlo\.(custom_call|dot|cholesky|triangular_solve|infeed|outfeed)", text)


@pytest.mark.slow
@pytest.mark.parametrize("K", [2, rare(5)])
def test_an_accelerators_step_follows_schedules_and_noise_at_any_width(K):
    model = ERF.replace(K=K, eta=jd.schedules.steps([2], [1, 0.5]), noise_std=0.3, readout_eta=0.2)
    runs = jd.simulate(model, [0, 1, 3], N=20, runs=8)
    found = accelerated("overlaps", model, 20)(model)
    np.testing.assert_allclose(found, runs.Q, rtol=1e-10, atol=1e-13)


@pytest.mark.slow
def test_an_accelerator_gets_no_eigenvalue_problem_and_returns_every_record(monkeypatch):
    options = {
        "runs": 8,
        "N": 131,
        "engine": "weights",
        "start": jd.RandomStart([[1, 0.6], [0.6, 0.5]]),
    }
    expected, sharded, texts = simulate(**options), devices.shard_over_devices, []

    def watched(function, *outputs):
        def traced(*arguments):
            texts.append(str(jax.make_jaxpr(function)(*arguments)))
            return sharded(function, *outputs)(*arguments)

        return traced

    monkeypatch.setattr(devices, "shard_over_devices", watched)

    class Accelerated(limits.WeightsEngine):
        accelerator: bool = eqx.field(static=True, default=True)

    monkeypatch.setitem(limits.ENGINES, "weights", Accelerated)
    np.testing.assert_allclose(simulate(**options).Q, expected.Q, rtol=1e-10, atol=1e-13)
    assert [("eigh" in text) for text in texts] == [False, False]


@pytest.mark.slow
def test_long_vectors_drift_as_an_orthonormal_frame_by_the_exact_angle():
    model, N = LVQ.replace(delta=20), 131
    before, after = (np.asarray(jd.sample(model, N=N, examples=n).B) for n in (50, 51))
    np.testing.assert_allclose(after @ after.T, np.eye(2), atol=1e-13)
    np.testing.assert_allclose(after @ before.T, (1 - 20 / N) * np.eye(2), atol=1e-13)


@pytest.mark.slow
def test_an_accelerators_step_in_another_world_gives_the_same_runs():
    model = LVQ.replace(drift="adversarial")
    runs = jd.simulate(model, [0, 1, 3], N=20, runs=8)
    np.testing.assert_allclose(accelerated("overlaps", model, 20)(model), runs.Q, rtol=1e-9)


def test_a_job_that_fits_one_card_fits_four(monkeypatch):
    monkeypatch.setattr("jaxdrift._base.host.backend", lambda: "gpu")
    monkeypatch.setattr("jaxdrift._base.host.memory_limit", lambda: 16 * 2**30)
    study = functools.partial(jd.simulate, jd.SCM(0.5), [1], runs=10**5, keep_runs=False)
    for cards in 1, 4, 8:
        for name in "count", "local_count":
            monkeypatch.setattr(f"jaxdrift._jobs.devices.{name}", lambda cards=cards: cards)
        check(functools.partial(study, N=2**15, engine="weights"))
        with pytest.raises(ValueError, match="GiB of memory"):
            check(functools.partial(study, N=2**28, engine="weights"))


def test_a_users_products_keep_all_their_bits():
    def rule(gap, label):
        return jax.numpy.ones((2, 2), gap.dtype) @ jax.numpy.stack([gap, gap]).clip(-1, 1) / 9

    trace = jax.make_jaxpr(lambda: jd.simulate(jd.LVQ(1, rule=rule), [1], N=10, dtype="float32"))()
    products = [x for x in within(*trace.eqns) if x.primitive.name == "dot_general"]
    in_float32 = [x for x in products if x.outvars[0].aval.dtype == np.float32]
    assert in_float32
    assert all(x.params["precision"][0] == jax.lax.Precision.HIGHEST for x in in_float32)
