"""A long job resumes, and only from its own checkpoint."""

import contextlib
import functools
import json
import signal
import sqlite3
import threading
import time

import jax
import numpy as np
import pytest
import stored_3
from helpers import LVQ, STORED, computed_anew, python

import jaxdrift as jd
from jaxdrift._jobs import checkpoint as store
from jaxdrift._jobs import resuming as study
from jaxdrift._jobs import tile, tiles
from jaxdrift._jobs.checkpoint import Checkpoint

simulate = functools.partial(jd.simulate, model=LVQ, alphas=[0, 1, 3], N=20, runs=300)
GRID = {"eta": [1, 2, 3], "delta": [0.1, 0.2, 0.3, 0.4, 0.5]}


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

    monkeypatch.setattr(tile, "_SEGMENT_NANOSECONDS", 2e5)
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


@pytest.mark.slow
def test_a_killed_simulation_resumes(tmp_path):
    path = tmp_path / "file"
    code = f"""
from jaxdrift._jobs import tile, tiles
tiles._CHECKPOINT_SECONDS, tile._SEGMENT_NANOSECONDS = 0, 1e6
jd.simulate(jd.{LVQ!r}, [1, 1000], N=20, runs=300, checkpoint=sys.argv[1])
"""
    with python(code, path) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size > 40_000):
            time.sleep(0.01)
        process.kill()
    assert process.returncode < 0, "it ended before it was killed"
    resumed = jd.simulate(LVQ, [1, 1000], N=20, runs=300, checkpoint=path)
    np.testing.assert_array_equal(resumed.Q, jd.simulate(LVQ, [1, 1000], N=20, runs=300).Q)


@pytest.mark.parametrize("fn", [jd.simulate, lambda *args, **k: jd.simulate(*args, **k).error])
def test_a_sweep_of_simulations_saves_within_a_cell(fn, interrupt, tmp_path):
    sweep = functools.partial(jd.sweep, fn, LVQ, {"eta": [1]}, alphas=[0, 1, 3], N=20, runs=300)
    every = interrupt(np.inf)
    unbroken = sweep(checkpoint=tmp_path / "other")
    interrupt(7)
    with pytest.raises(KeyboardInterrupt):
        sweep(checkpoint=tmp_path / "file")
    rest = interrupt(np.inf)
    assert sweep(checkpoint=tmp_path / "file").identical(unbroken)
    assert 0 < len(rest) <= len(every) - 7
    np.testing.assert_array_equal(next(iter(unbroken.values()))[0], simulate().error)


@pytest.mark.slow
def test_a_sweep_of_simulations_hears_ctrl_c_within_a_cell(monkeypatch, request):
    # A process that a script starts in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    advance, segments = tile.Tile.advance, []

    def counted(self):
        segments.append(advance(self))
        if len(segments) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert len(segments) < 100, "it went on"
        return segments[-1]

    monkeypatch.setattr(tile.Tile, "advance", counted)
    with pytest.raises(KeyboardInterrupt):
        jd.sweep(jd.simulate, LVQ, {"eta": [1, 2]}, alphas=[0, 1, 1e9], N=20, runs=300)
    assert len(segments) < 20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed is 1 here and 0 there"),
        ({"alphas": [0, 2, 3]}, r"alphas\[1\] is 2.0 here and 1.0 there"),
        ({"model": LVQ.replace(delta=0.3)}, "model.delta is 0.3 here and 0.2 there"),
        ({"model": LVQ.replace(rule="vq")}, "model.rule is vq here and lvq1 there"),
    ],
)
def test_a_refusal_says_what_differs(changes, message, tmp_path):
    arguments = {"model": LVQ, "alphas": [0, 1, 3], "N": 20, "runs": 300}
    jd.simulate(**arguments, checkpoint=tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        jd.simulate(**arguments | changes, checkpoint=tmp_path / "file")


def test_a_file_has_a_format_number_and_readable_arguments(tmp_path):
    simulate(checkpoint=tmp_path / "file")
    with contextlib.closing(sqlite3.connect(tmp_path / "file")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        assert json.loads(dict(database.execute("SELECT * FROM study"))["alphas"]) == [0, 1, 3]
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        simulate(checkpoint=tmp_path / "file")


def test_after_an_upgrade_or_a_move_a_function_is_known_by_its_results(monkeypatch, tmp_path):
    def sweep(fn):
        return jd.sweep(fn, LVQ, GRID, checkpoint=tmp_path / "file")

    first = sweep(lambda model: 2 * model.eta)
    monkeypatch.setattr(study, "processor", lambda: "another CPU, under the same host name")
    monkeypatch.setattr(study, "_software", study._software.__wrapped__)
    with pytest.raises(ValueError, match="comes out otherwise"):
        sweep(lambda model: 3 * model.eta)
    assert sweep(lambda model: model.eta + model.eta).identical(first)


@pytest.mark.parametrize("traced", [True, False])
def test_a_resumed_sweep_takes_no_cell_on_trust(traced, monkeypatch, tmp_path):
    def sweep(name, middle):
        def fn(model):
            delta = model.delta if traced else float(model.delta)
            return {"first": 1.0, name: 1.0 + (abs(delta - 0.3) < 0.01) * middle[0]}

        return jd.sweep(fn, LVQ, {"delta": GRID["delta"]}, checkpoint=tmp_path / name)[name]

    sweep("value", [2]), sweep("best_value", [2])
    if traced:
        monkeypatch.setattr(study, "_software", lambda: "another JAX")
    with pytest.raises(ValueError, match="comes out otherwise"):
        sweep("value", [3])
    # An optimum's place may differ within one study, so such a cell is replaced.
    assert sweep("best_value", [3]).values.tolist() == [1, 1, 4, 1, 1]


def test_an_untraceable_function_is_called_again_but_its_runs_are_not(monkeypatch, tmp_path):
    def fn(model):
        return float(jd.simulate(model, [3], N=20, runs=300).error.mean())

    first = jd.sweep(fn, LVQ, {"eta": [1, 2]}, checkpoint=tmp_path / "file")
    monkeypatch.delattr(tile.Tile, "advance")
    assert jd.sweep(fn, LVQ, {"eta": [1, 2]}, checkpoint=tmp_path / "file").identical(first)


def test_cells_that_other_libraries_give_otherwise_are_replaced(tmp_path):
    sweep = functools.partial(jd.sweep, jd.asymptote, LVQ, GRID, checkpoint=tmp_path / "file")
    first = sweep()
    with store.connected(tmp_path / "file") as checkpoint:
        arrays = checkpoint.get(key := checkpoint.keys()[1])
        checkpoint.put(key, [2 * x if x.dtype.kind == "f" else x for x in arrays])
        checkpoint.label(checkpoint.study | {"(code)": "old", "(software)": "old"})
    assert sweep().identical(first)


def sweep_of_simulations(**file):
    return jd.sweep(lambda model: float(simulate(model=model).Q.sum()), LVQ, {"eta": [1]}, **file)


@pytest.mark.parametrize("call", [simulate, sweep_of_simulations])
def test_another_version_of_the_numbers_is_computed_anew_and_nothing_is_lost(call, tmp_path):
    def result(**file):
        found = call(**file)
        return found.value if call is sweep_of_simulations else found.Q

    expected, kept = result(checkpoint=(path := tmp_path / "file")), {}
    for count, version in enumerate(["0", "99"], 1):
        with store.connected(path) as checkpoint:
            for (key,) in checkpoint._rows("SELECT DISTINCT key FROM parts"):
                arrays = checkpoint.get(key)
                checkpoint.put(key, [2 * x if x.dtype.kind == "f" else x for x in arrays])
            checkpoint.label(checkpoint.study | {"(numbers)": version})
        kept[f"file.old-{count}"] = path.read_bytes()
        with pytest.raises(ValueError, match="another study"):
            simulate(checkpoint=path, seed=1)
        with pytest.warns(UserWarning, match=rf"computed anew.*file\.old-{count}"):
            np.testing.assert_array_equal(result(checkpoint=path), expected)
    np.testing.assert_array_equal(result(checkpoint=path), expected)
    assert {file.name: file.read_bytes() for file in tmp_path.glob("file.*")} == kept


@pytest.mark.slow
@pytest.mark.parametrize("name", ["leaps", "optax"])
def test_no_tile_of_an_engine_that_was_corrected_is_kept(name, tmp_path):
    files = list((STORED / "release-0.3.0").glob(f"{name}.*finished"))
    assert files
    for file in files:
        found = computed_anew(stored_3.STUDIES[name], file, tmp_path)
        np.testing.assert_array_equal(found.Q, stored_3.STUDIES[name]().Q)


def test_a_finished_sweep_over_seeds_simulates_nothing_again(monkeypatch, tmp_path):
    def sweep():
        options = {"alphas": [3], "N": 20, "runs": 300, "checkpoint": tmp_path / "file"}
        return jd.sweep(jd.simulate, LVQ, {"seed": [1, 2]}, **options)

    first = sweep()
    monkeypatch.delattr(tile.Tile, "advance")
    assert sweep().identical(first)


def test_a_piece_may_be_larger_than_a_value_in_sqlite(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_PART_BYTES", 900)
    with store.connected(tmp_path / "file") as checkpoint:
        checkpoint.label({})
        checkpoint._database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
        for length in 5000, 300:
            checkpoint.put("piece", [np.arange(length)])
            np.testing.assert_array_equal(checkpoint.get("piece"), [np.arange(length)])


@pytest.mark.parametrize("missing", [1, 100, 5000])
def test_a_file_whose_end_is_missing_is_named(missing, tmp_path):
    simulate(checkpoint=(path := tmp_path / "file"))
    path.write_bytes(cut := path.read_bytes()[:-missing])
    with pytest.raises(ValueError, match="left as it is: it is damaged"):
        simulate(checkpoint=path)
    assert path.read_bytes() == cut
