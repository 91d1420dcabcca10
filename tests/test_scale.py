"""Moments, checkpoints, several devices and processes, and the loops that a GPU gets."""

import functools
import os
import re
import socket
import sqlite3
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from helpers import ERF, LVQ, RELU

import jaxdrift as jd
from jaxdrift._simulation import limits, random, tiles
from jaxdrift._simulation.checkpoint import Checkpoint
from jaxdrift._simulation.one_loop import in_one_loop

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


@pytest.fixture
def interrupt(monkeypatch):
    """interrupt(n) presses Ctrl-C after n more writes, and returns the keys written since."""
    put = Checkpoint.put

    def after(count):
        written = []

        def counted(self, key, arrays):
            if len(written) >= count:
                raise KeyboardInterrupt
            put(self, key, arrays)
            written.extend([key] if self else [])

        monkeypatch.setattr(Checkpoint, "put", counted)
        return written

    monkeypatch.setattr(tiles, "_SEGMENT_NANOSECONDS", 2e5)
    monkeypatch.setattr(tiles, "_CHECKPOINT_SECONDS", 0)
    return after


@pytest.mark.parametrize("keep_runs", [True, False])
def test_an_interrupted_simulation_resumes(keep_runs, interrupt, tmp_path):
    call = functools.partial(simulate, keep_runs=keep_runs)
    every = interrupt(np.inf)
    unbroken = call(checkpoint=tmp_path / "other")
    interrupt(7)
    with pytest.raises(KeyboardInterrupt):
        call(checkpoint=tmp_path / "file")
    rest = interrupt(np.inf)
    assert call(checkpoint=tmp_path / "file").to_xarray().identical(unbroken.to_xarray())
    assert 0 < len(rest) <= len(every) - 7


@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["traced", "plain"])
def test_an_interrupted_sweep_resumes_and_knows_its_function(convert, interrupt, tmp_path):
    def sweep(factor):
        fn = lambda model: factor * convert(model.eta) + model.delta  # noqa: E731
        return jd.sweep(fn, LVQ, GRID, checkpoint=tmp_path / "file")

    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        sweep(10)
    interrupt(np.inf)
    with pytest.raises(ValueError, match="another study"):
        sweep(11)
    np.testing.assert_allclose(sweep(10).value, np.add.outer([10, 20, 30], GRID["delta"]))


@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["traced", "plain"])
def test_a_sweep_knows_a_large_table_that_its_function_reads(convert, tmp_path):
    def sweep(table):
        fn = lambda model: convert(model.delta) * jax.numpy.sum(table)  # noqa: E731
        return jd.sweep(fn, LVQ, {"delta": [0.2, 0.1, 0]}, checkpoint=tmp_path / "file")

    assert sweep(np.ones(500)).identical(sweep(np.ones(500)))
    with pytest.raises(ValueError, match="another study"):
        sweep(np.r_[np.ones(250), 2, np.ones(249)])


def test_other_files_are_refused_and_left_alone(tmp_path):
    simulate(checkpoint=tmp_path / "study")
    (tmp_path / "notes").write_text("x")
    with sqlite3.connect(tmp_path / "database") as database:
        database.execute("CREATE TABLE mine (x)")
    database.close()
    for file in list(tmp_path.iterdir()):
        before = file.read_bytes()
        with pytest.raises(ValueError, match="left as it is"):
            simulate(checkpoint=file, seed=1)
        assert file.read_bytes() == before


def python(code, *arguments, **environment):
    head = "import sys, jax, numpy as np, jaxdrift as jd\n"
    command = [sys.executable, "-c", head + code, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment)


def test_a_killed_simulation_resumes(tmp_path):
    path = tmp_path / "file"
    code = f"""
from jaxdrift._simulation import tiles
tiles._CHECKPOINT_SECONDS, tiles._SEGMENT_NANOSECONDS = 0, 1e6
jd.simulate(jd.{LVQ!r}, [1, 1000], N=20, runs=300, checkpoint=sys.argv[1])
"""
    with python(code, path) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size > 40_000):
            time.sleep(0.01)
        process.kill()
    assert process.returncode < 0, "it ended before it was killed"
    resumed = jd.simulate(LVQ, [1, 1000], N=20, runs=300, checkpoint=path)
    np.testing.assert_array_equal(resumed.Q, jd.simulate(LVQ, [1, 1000], N=20, runs=300).Q)


def test_two_processes_with_three_devices_each_give_the_same_numbers(tmp_path):
    code = f"""
port, rank, out = sys.argv[1], int(sys.argv[2]), sys.argv[3]
address = "127.0.0.1:" + port
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
assert jax.device_count() == 6
model = jd.{LVQ!r}
runs = jd.simulate(model, [0, 1], N=20, runs=299, checkpoint=out + "/file")
later = jd.simulate(model, [3], N=20, start=runs, keep_runs=False)
grid = jd.sweep(lambda m: m.flow(m.start()).R, model, {GRID})
np.savez(f"{{out}}/{{rank}}", Q=runs.Q, std=later.std.Q, grid=grid.value)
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


def accelerated(name, model, N):
    """A simulation with the loops that an accelerator gets."""
    engine = limits.ENGINES[name](N, np.dtype(float), accelerator=True)
    start = jax.tree.map(lambda x: x[None], model.start())

    def simulation(model):
        keys = random.run_keys(0, np.arange(8))
        return in_one_loop(engine, model, keys, start, 0.0, 0.0, np.array([0, 1, 3.0]))[3].Q

    return jax.jit(simulation)


@pytest.mark.parametrize("engine", limits.ENGINES)
def test_an_accelerators_loops_give_the_same_runs(engine):
    """At this N a CPU's weights engine takes the runs one by one."""
    runs = simulate(runs=8, N=131, engine=engine)
    np.testing.assert_allclose(accelerated(engine, LVQ, 131)(LVQ), runs.Q, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("engine", limits.ENGINES)
@pytest.mark.parametrize("model", [LVQ, ERF, RELU.replace(K=4)], ids=["lvq", "erf", "relu-4x2"])
def test_engines_lower_for_cuda_without_callbacks_or_library_calls_in_a_step(engine, model):
    engine = limits.ENGINES[engine](1000, np.dtype(float), accelerator=True)
    keys = random.run_keys(0, np.arange(8))
    carry = jax.eval_shape(
        engine.realise, keys, jax.tree.map(lambda x: np.stack([x] * 8), model.start())
    )
    exported = jax.export.export(jax.jit(engine.advance), platforms=["cuda"])(
        model, keys, carry, 0, 100
    )
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    assert not re.findall(r"hlo\.(custom_call|dot|cholesky|triangular_solve|infeed|outfeed)", text)


def test_long_vectors_drift_as_an_orthonormal_frame_by_the_exact_angle():
    model, N = LVQ.replace(delta=20), 131
    before, after = (np.asarray(jd.sample(model, N=N, examples=n).B) for n in (50, 51))
    np.testing.assert_allclose(after @ after.T, np.eye(2), atol=1e-13)
    np.testing.assert_allclose(after @ before.T, (1 - 20 / N) * np.eye(2), atol=1e-13)
