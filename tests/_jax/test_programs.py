"""Compiled programs are reused wherever they are still right, and nowhere else."""

import contextlib
import functools
import gc
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LVQ, approx

import jaxdrift as jd
from jaxdrift._base.host import is_accelerated
from jaxdrift._core.functions import Function
from jaxdrift._jax import program_store as store
from jaxdrift._jax.program import HostProgram, Program
from jaxdrift._jobs.devices import in_parallel
from jaxdrift._simulation.weights import WeightsEngine
from jaxdrift._user_code.traced import Traced


@contextlib.contextmanager
def made():
    """Yields the names of the functions that JAX lowers, or compiles or fetches from its cache."""
    seen = {"lowered": [], "compiled": []}

    def listen(event, duration, fun_name="", **_):
        for word, kind in ("to_mlir", "lowered"), ("backend_compile", "compiled"):
            seen[kind] += [fun_name] * (word in event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def settings(**values):
    before = {name: jax.config.values[name] for name in values}
    for name, value in values.items():
        jax.config.update(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "folder", lambda: tmp_path / "programs")
    return tmp_path / "programs"


def in_a_new_process(function):
    """A program with no memory of earlier calls, and whether it compiles."""
    x = np.arange(3.0)
    with made() as seen:
        result = Program(lambda function, x: function(x))(function, x)
    return np.asarray(result).tolist(), "jit(<lambda>)" in seen["compiled"]


def test_a_users_function_is_known_by_what_it_computes(folder):
    table = np.ones(5000)

    def function(x):
        return factor * x + jnp.sum(jnp.asarray(table) * x[1])

    for factor, last, compiles in (2, 1, True), (2, 1, False), (3, 1, True), (3, 2, True):
        table = np.append(table[:-1], last)
        assert in_a_new_process(function) == (
            [factor * x + 4999 + last for x in range(3)],
            compiles,
        )


def test_a_stored_program_returns_models_whole(folder):
    model = jd.SCM(jd.schedules.steps([1], [1, 2]), K=3, activation="relu")

    def same(model):
        return model

    Program(same)(model)
    with made() as seen:
        again = Program(same)(model)
    assert "jit(same)" not in seen["lowered"]
    assert jax.tree.structure(again) == jax.tree.structure(model)
    assert repr(again) == repr(model)
    assert jax.typeof(again.gamma) == jax.typeof(model.gamma)
    assert jax.lax.cond(True, lambda: again.gamma, lambda: model.gamma) == 0


def test_the_next_program_is_compiled_while_the_first_is_and_only_once(folder):
    def double(x):
        return {"twice": 2 * x}

    def total(found):
        return found["twice"].sum()

    first, second, seen_shapes = Program(double), Program(total), []

    def meanwhile(shapes):
        seen_shapes.append(shapes["twice"].shape)
        second.prepare(shapes)

    with made() as seen:
        found = first(np.arange(3.0), meanwhile=meanwhile)
        assert "jit(total)" in seen["lowered"]
        assert second(found) == 6
        first(np.ones(3), meanwhile=meanwhile)
    assert seen_shapes == [(3,)]
    assert [seen["compiled"].count(name) for name in ("jit(double)", "jit(total)")] == [1, 1]


def test_a_compilation_that_fails_in_the_background_raises_in_the_call(folder):
    program = Program(lambda x: -x, lambda: {"no_such_option": True})
    program.prepare(np.ones(2))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        program(np.ones(2))


def test_a_callback_is_not_stored(folder):
    for factor in 2, 3:

        def function(x, factor=factor):
            return jax.pure_callback(lambda x: factor * x, x, x)

        assert in_a_new_process(function) == ([0, factor, 2 * factor], True)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:99] + x[100:]])
def test_a_broken_entry_is_replaced(damage, folder):
    in_a_new_process(jnp.negative)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [in_a_new_process(jnp.negative) for _ in range(2)] == [
        ([0, -1, -2], True),
        ([0, -1, -2], False),
    ]


def test_a_program_that_comes_from_jaxs_own_cache_is_not_stored_broken(folder):
    with settings(jax_persistent_cache_min_compile_time_secs=0):
        in_a_new_process(jnp.square)
        shutil.rmtree(folder, ignore_errors=True)  # there is none if JAX's cache had it already
        assert [in_a_new_process(jnp.square)[0] for _ in range(2)] == [[0, 1, 4]] * 2


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.touch()
    assert [in_a_new_process(jnp.negative) for _ in range(2)] == [([0, -1, -2], True)] * 2


def test_another_users_entry_is_not_run(folder, monkeypatch):
    store.write("name", b"code")
    assert store.read("name") == b"code"
    monkeypatch.setattr(os, "getuid", lambda: -1)
    assert store.read("name") is None


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(store, "_LARGEST", 3500)
    data = np.random.default_rng(0).bytes(1000)
    for age, name in enumerate("abc"):
        store.write(name, data)
        os.utime(folder / f"{name}.program", (age, age))
    store.read("a")
    store.write("d", data)
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d"]


def test_jaxs_settings_decide_where_programs_go(tmp_path):
    with settings(jax_compilation_cache_dir=str(tmp_path)):
        assert store.folder().parent == tmp_path
        for off in {"jax_enable_compilation_cache": False}, {"jax_compilation_cache_max_size": 0}:
            with settings(**off):
                assert store.folder() is None


def test_a_name_changes_with_all_that_a_program_depends_on(monkeypatch):
    monkeypatch.setattr(store, "source_digest", lambda: "source")
    found = [store.name_by_source(jax.tree.structure(x)) for x in (LVQ, LVQ.replace(rule="vq"))]
    assert store.name_by_source(jax.tree.structure(LVQ.replace(eta=3))) == found[0]
    for change in (
        lambda: monkeypatch.setattr(store, "source_digest", lambda: "upgraded"),
        lambda: monkeypatch.setattr(store, "_version", lambda library: "upgraded"),
        lambda: monkeypatch.setattr(store, "processor", lambda: "another"),
        lambda: monkeypatch.setenv("XLA_FLAGS", "--another"),
    ):
        change()
        found.append(store.name_by_source(jax.tree.structure(LVQ)))
    with jax.default_matmul_precision("bfloat16"):
        found.append(store.name_by_source(jax.tree.structure(LVQ)))
    assert len(set(found) - {None}) == len(found)


@jnp.vectorize
def vectorized(alpha):
    return 1.0


@jax.grad
def slope(alpha):
    return alpha


@functools.lru_cache
def remembered(alpha):
    return 1.0


def test_code_that_is_not_ours_has_no_name_without_a_trace(monkeypatch):
    class Own(jd.LVQ):
        pass

    monkeypatch.setattr(store, "source_digest", lambda: "source")
    assert store.name_by_source(jax.tree.structure(Own(1))) is None
    for function in lambda alpha: 1.0, vectorized, slope, remembered, jax.jit(slope):
        assert store.name_by_source(Function(function)) is None
    assert store.name_by_source(Function(jnp.vectorize)) is not None
    monkeypatch.setattr(jd.LVQ, "error", lambda *_: 0.0)
    assert store.name_by_source(jax.tree.structure(LVQ)) is None


def test_files_that_changed_since_the_import_name_nothing(monkeypatch):
    monkeypatch.setattr(store, "IMPORTED_AT", 0)
    assert store.source_digest() is None


def test_a_terminal_is_told_of_a_compilation(folder, monkeypatch):
    for terminal in True, False:
        monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
        stream.isatty = lambda terminal=terminal: terminal
        in_a_new_process(lambda x: x + 1)
        assert ("compiling" in stream.getvalue()) == terminal


@pytest.mark.slow
def test_similar_calls_share_their_programs():
    jd.integrate(LVQ, np.arange(40))
    jd.simulate(LVQ, [1, 2], N=1000, runs=60)
    with made() as seen:
        curve = jd.integrate(LVQ, np.arange(51))
        runs = [jd.simulate(LVQ, [0, 1e-6, 1e-5], N=N, runs=50) for N in (6, 70, 10**6)]
    assert seen["lowered"] == []
    assert curve.error.shape == (51,)
    assert [x.examples.tolist() for x in runs] == [[0, 0, 0], [0, 0, 0], [0, 1, 10]]


def test_traces_are_equal_only_if_they_compute_the_same():
    def traced(factor=2.0, steps=3, order=(0, 1), rule=None):
        def function(x):
            y = jax.lax.fori_loop(0, steps, lambda _, y: factor * y, x)
            return y[order[0]] - y[order[1]] if rule is None else rule(y)

        return Traced(function, np.ones(2)).operations

    def with_slope(slope):
        rule = jax.custom_jvp(lambda x: x + 1)
        rule.defjvps(lambda change, *_: slope * change)
        return rule

    assert traced() == traced()
    each = [traced(), traced(factor=2.5), traced(steps=4), traced(order=(1, 0))]
    assert len({*each, *(traced(rule=with_slope(x)) for x in (1, 2))}) == 6


def test_traces_through_a_curve_can_be_compared():
    first, again, other = (
        Traced(lambda model, end=end: jd.integrate(model, [end]).error, LVQ) for end in (1, 1, 2)
    )
    assert hash(first.operations) == hash(again.operations)
    assert eqx.tree_equal(first, again)
    assert not eqx.tree_equal(first, other)


@pytest.mark.slow
def test_the_same_objective_or_swept_function_compiles_once_and_keeps_no_memory():
    def objective(model):
        return (model.eta - place) ** 2 + jd.LVQ.error(model, model.start())

    def both():
        best = jd.optimize(LVQ, "eta", objective=objective, scan=False)
        return best.params["eta"], jd.sweep(objective, LVQ, {"eta": [1, 2]}).value.values

    def programs():
        gc.collect()
        traces = sum(type(x).__name__ == "_Operations" for x in gc.get_objects())
        return len(jax.devices()[0].client.live_executables()), traces

    place = jnp.array(1.5)
    both()
    before, place = programs(), jnp.array(3.0)
    with made() as seen:
        best, values = [both() for _ in range(3)][-1]
    assert seen["lowered"] == []
    assert programs() <= before
    assert best == approx(3, rel=1e-6)
    np.testing.assert_allclose(values, [4.5, 1.5])


def test_a_swept_function_may_close_over_a_key_or_a_placed_array():
    key, weights = jax.device_put((jax.random.key(0), jnp.ones(3)), jax.devices()[0])

    def function(model):
        return model.eta * jax.random.uniform(key) * weights.sum()

    assert not any(x.committed for x in Traced(function, LVQ).closed_over)
    found = jd.sweep(function, LVQ, {"eta": [1, 2]}).value
    np.testing.assert_allclose(found, 3 * jax.random.uniform(key) * np.array([1, 2]))


_USER = """
import json, jax, jaxdrift as jd
lowered = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **__: lowered.extend([fun_name] * ("to_mlir" in event))
)
model = jd.LVQ(1, delta=0.1)
found = [jd.integrate(model, [6]).error[0], jd.asymptote(model).error]
found.append(jd.simulate(model, [6], N=20).error[0, 0])
names = "solve_curves", "find_stable_point", "_describe", "_begin", "_segment"
ours = {f"jit({name})" for name in names}
print(json.dumps([list(map(float, found)), len(ours & set(lowered))]))
"""


@pytest.mark.slow
def test_later_processes_compile_nothing_until_an_upgrade(tmp_path):
    shutil.copytree(Path(jd.__file__).parent, tmp_path / "jaxdrift")
    plain = {k: x for k, x in os.environ.items() if "COMPILATION_CACHE" not in k}
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))

    def processes(count):
        options = {"cwd": tmp_path, "env": plain | home, "stdout": subprocess.PIPE}
        started = [subprocess.Popen([sys.executable, "-c", _USER], **options) for _ in range(count)]
        return [json.loads(process.communicate()[0]) for process in started]

    (first, compiled), (at_once, _) = processes(2)
    assert first == at_once
    assert first[1] == approx(0.21540498, abs=1e-8)
    assert compiled
    assert processes(1) == [[first, 0]]

    source = tmp_path / "jaxdrift" / "_learners" / "lvq.py"
    assert "now.offset *" in source.read_text()
    source.write_text(source.read_text().replace("now.offset *", "2 * now.offset *"))
    ((upgraded, compiled),) = processes(1)
    assert compiled == 5
    assert all(new != old for new, old in zip(upgraded, first, strict=True))


def test_beside_a_gpu_the_theory_keeps_to_the_cpu_unless_the_user_chooses(monkeypatch):
    def where(x):
        chosen.append(jax.config.jax_default_device)
        return x

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    chosen = []
    for kind in HostProgram, Program:
        kind(where)(np.ones(1))
    with jax.default_device("cpu"):
        HostProgram(where)(np.ones(1))
    assert chosen == [jax.devices("cpu")[0], None, "cpu"]


def test_worker_threads_keep_to_the_callers_device_and_precision(monkeypatch):
    def look(item, cancelled):
        return is_accelerated(), jnp.zeros(1).dtype

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    seen = []
    in_parallel(look, [0], 1, lambda item, found: seen.append(found))
    with jax.default_device("cpu"), jax.enable_x64(False):
        in_parallel(look, [0], 1, lambda item, found: seen.append(found))
        assert not WeightsEngine(8, np.dtype("float32")).accelerator
    assert seen == [(True, np.float64), (False, np.float32)]


@pytest.mark.slow
def test_the_derivative_of_a_curve_has_no_callback_that_would_keep_it_from_the_store():
    slope = jax.grad(lambda eta: jd.integrate(LVQ.replace(eta=eta), [1.0]).error[0])
    assert "callback" not in jax.jit(slope).lower(1.0).as_text()
