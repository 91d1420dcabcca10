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
from helpers import LVQ, python

import jaxdrift as jd
from jaxdrift._jobs import checkpoint as store
from jaxdrift._jobs import resuming, tiles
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
            written.append(key)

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


def kept_aside(path):
    return {file.name: file.read_bytes() for file in path.parent.glob(f"{path.name}.old-*")}


def double_the_saved_numbers(path):
    with store.connect(path) as checkpoint:
        for (key,) in checkpoint._execute("SELECT DISTINCT key FROM parts"):
            checkpoint.put(key, [2 * x if x.dtype.kind == "f" else x for x in checkpoint.get(key)])


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_interrupted_sweep_resumes_from_its_saved_cells(interrupt, tmp_path):
    def sweep():
        fn = lambda model: 10 * model.eta + model.delta  # noqa: E731
        return jd.sweep(fn, LVQ, GRID, checkpoint=tmp_path / "file").value

    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        sweep()
    interrupt(np.inf)
    double_the_saved_numbers(tmp_path / "file")
    ratios = sweep() / np.add.outer([10, 20, 30], GRID["delta"])
    assert set(ratios.values.round(12).flat) == {1, 2}


@pytest.mark.parametrize("change", ["factor", "table", "name"])
def test_a_sweep_of_a_changed_function_is_computed_anew(change, tmp_path):
    def sweep(factor=1, table=0, name="first"):
        numbers = np.r_[np.ones(250), table, np.ones(250)]
        fn = lambda model: {name: factor * model.delta * jax.numpy.sum(numbers)}  # noqa: E731
        return jd.sweep(fn, LVQ, {"delta": [0.2, 0.1]}, checkpoint=tmp_path / "file")

    sweep()
    before = (tmp_path / "file").read_bytes()
    new, expected = {
        "factor": (2, {"first": [200, 100]}),
        "table": (500, {"first": [200, 100]}),
        "name": ("second", {"second": [100, 50]}),
    }[change]
    with pytest.warns(UserWarning, match=r"computes something else.*computed anew.*file\.old-1"):
        grid = sweep(**{change: new})
    assert {name: x.values.tolist() for name, x in grid.drop_vars("status").items()} == expected
    assert kept_aside(tmp_path / "file") == {"file.old-1": before}


def through_a_callback(function, x):
    return jax.pure_callback(lambda x: np.asarray(function(x)), jax.typeof(x), x)


@pytest.mark.parametrize("apply", [lambda function, x: function(float(x)), through_a_callback])
def test_no_cell_of_a_function_that_cannot_be_identified_is_trusted(apply, tmp_path):
    def sweep(factor):
        fn = lambda model: apply(lambda eta: factor * eta, model.eta)  # noqa: E731
        return jd.sweep(fn, LVQ, {"eta": [1, 2]}, checkpoint=tmp_path / "file").value

    sweep(10)
    before = (tmp_path / "file").read_bytes()
    with pytest.warns(UserWarning, match="cells are computed anew"):
        assert sweep(11).values.tolist() == [11, 22]
    assert (tmp_path / "file").read_bytes() == before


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
from jaxdrift._jobs import tiles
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
    advance, segments = tiles.Tile.advance, []

    def counted(self):
        segments.append(advance(self))
        if len(segments) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert len(segments) < 100, "it went on"
        return segments[-1]

    monkeypatch.setattr(tiles.Tile, "advance", counted)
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


@pytest.mark.filterwarnings("ignore:.*cells are computed anew")
def test_an_untraceable_function_is_called_again_but_its_runs_are_not(monkeypatch, tmp_path):
    def sweep(factor=1, seed=0):
        def fn(model):
            return factor * float(simulate(model=model, seed=seed).error.mean())

        return jd.sweep(fn, LVQ, {"eta": [1, 2]}, checkpoint=tmp_path / "file").value

    first = sweep()
    assert sweep(seed=1)[0] == simulate(model=LVQ.replace(eta=1), seed=1).error.mean() != first[0]
    monkeypatch.delattr(tiles.Tile, "advance")
    np.testing.assert_array_equal(sweep(factor=2), 2 * first)


def sweep_of_simulations(**file):
    return jd.sweep(lambda model: float(simulate(model=model).Q.sum()), LVQ, {"eta": [1]}, **file)


@pytest.mark.parametrize(
    "result",
    [
        lambda **file: simulate(**file).Q,
        lambda **file: jd.sweep(jd.asymptote, LVQ, GRID, **file).Q,
        lambda **file: sweep_of_simulations(**file).value,
    ],
    ids=["simulate", "verb", "untraceable"],
)
def test_another_version_is_computed_anew_and_nothing_is_lost(result, monkeypatch, tmp_path):
    expected, kept = result(checkpoint=(path := tmp_path / "file")), {}
    upgrades = [
        ("source_digest", lambda: "another source"),
        ("version", lambda library: "99"),
        # Once the source has changed under a running process, it matches no file, even its own.
        ("source_digest", lambda: None),
        ("source_digest", lambda: None),
    ]
    for count, upgrade in enumerate(upgrades, 1):
        monkeypatch.setattr(resuming, *upgrade)
        double_the_saved_numbers(path)
        kept[f"file.old-{count}"] = path.read_bytes()
        with pytest.raises(ValueError, match="another call"):
            simulate(checkpoint=path, seed=1)
        with pytest.warns(UserWarning, match=rf"computed anew.*file\.old-{count}"):
            np.testing.assert_array_equal(result(checkpoint=path), expected)
    assert kept_aside(path) == kept


@pytest.mark.slow
def test_a_simulation_that_calls_back_to_python_never_resumes(tmp_path):
    rate = 1.0

    def eta(alpha):
        shape = jax.ShapeDtypeStruct((), float)
        return jax.pure_callback(lambda: np.float64(rate), shape) + 0 * alpha

    def Q(eta, **file):
        return jd.simulate(LVQ.replace(eta=eta), [1], N=20, **file).Q

    with pytest.warns(UserWarning, match="will not let this call resume"):
        Q(eta, checkpoint=tmp_path / "file")
    rate = 2.0
    with pytest.warns(UserWarning, match=r"calls back.*file\.old-1"):
        np.testing.assert_allclose(Q(eta, checkpoint=tmp_path / "file"), Q(2), rtol=1e-10)


def test_a_finished_sweep_over_seeds_simulates_nothing_again(monkeypatch, tmp_path):
    def sweep():
        options = {"alphas": [3], "N": 20, "runs": 300, "checkpoint": tmp_path / "file"}
        return jd.sweep(jd.simulate, LVQ, {"seed": [1, 2]}, **options)

    first = sweep()
    monkeypatch.delattr(tiles.Tile, "advance")
    assert sweep().identical(first)


def test_a_piece_may_be_larger_than_a_value_in_sqlite(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_PART_BYTES", 900)
    with store.connect(tmp_path / "file") as checkpoint:
        checkpoint.create({})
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
