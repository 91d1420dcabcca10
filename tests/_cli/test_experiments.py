"""jaxdrift init, run and plot."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas
import pytest
from helpers import run
from typer.testing import CliRunner

import jaxdrift as jd
from jaxdrift._cli import app
from jaxdrift._io.experiment import read
from jaxdrift._results import vocabulary

SMALL = """
[model]  # η is the learning rate
kind = "lvq"
eta = 1
delta = 1

[integrate]
alphas = [1, 2, 5]

[simulate]
alphas = { stop = 3, num = 4 }
N = 20
runs = 8
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.toml").write_text(SMALL, "utf-8")
    return tmp_path / "small.toml"


def test_run_writes_what_python_computes_and_plot_draws_it(tmp_path):
    result = run("run", "small.toml", "--set", "simulate.seed=3")
    assert (result.exit_code, result.stderr) == (0, "")
    table = pandas.read_csv("small/integrate.csv")
    np.testing.assert_allclose(table.error, [0.39357009, 0.37395921, 0.38209630], atol=1e-8)
    expected = jd.simulate(jd.LVQ(1, delta=1), [0, 1, 2, 3], N=20, runs=8, seed=3)
    np.testing.assert_array_equal(jd.load("small/simulate.nc").Q, expected.Q)
    summary = json.loads((tmp_path / "small/summary.json").read_text())
    assert summary["results"]["simulate"]["status"] == "ok"
    assert run("plot", "small/integrate.nc", "small/simulate.nc", "--out", "a.pdf").exit_code == 0
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "small/figure.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminal_without_greek_letters_gets_their_escapes():
    result = CliRunner(charset="cp1252").invoke(app, ["run", "small.toml"])
    assert result.exit_code == 0
    assert r"\u03b1 = 3" in result.stdout


def test_another_experiments_results_are_replaced_only_by_force(tmp_path):
    assert run("run", "small.toml").exit_code == 0
    assert run("run", "small.toml", "--set", "model.delta=1.0").exit_code == 0
    before = (tmp_path / "small/integrate.nc").read_bytes()
    refused = run("run", "small.toml", "--set", "model.delta=2")
    assert refused.exit_code == 2
    assert "another experiment" in refused.stderr
    assert (tmp_path / "small/integrate.nc").read_bytes() == before
    assert run("run", "small.toml", "--set", "model.delta=2", "--force").exit_code == 0
    assert jd.load("small/integrate.nc").model.delta == 2


@pytest.mark.slow
def test_a_verb_without_an_answer_does_not_stop_the_others(tmp_path):
    result = run("run", "small.toml", "--set", "integrate.max_steps=2")
    assert result.exit_code == 1
    assert result.stderr.startswith("jaxdrift: integrate: not converged")
    assert (tmp_path / "small/simulate.nc").exists()


def test_force_removes_the_results_of_an_experiment_whose_repeat_was_interrupted(file, monkeypatch):
    assert run("run", "small.toml").exit_code == 0
    with monkeypatch.context() as patch:
        patch.setattr("jaxdrift._cli.run.save", Mock(side_effect=KeyboardInterrupt))
        assert run("run", "small.toml").exit_code == 130
    assert "simulate" in json.loads(Path("small/summary.json").read_text())["results"]
    file.write_text(SMALL.partition("[simulate]")[0], "utf-8")
    assert run("run", "small.toml", "--force").exit_code == 0
    assert {x.stem for x in Path("small").iterdir()} == {"integrate", "figure", "summary"}


@pytest.mark.slow
def test_fit_gives_the_same_from_our_csv_as_from_our_netcdf(file):
    run("run", "small.toml")
    for kind in "csv", "nc":
        source = f"{{ file = 'small/simulate.{kind}' }}"
        file.write_text(f"model = {{ kind = 'lvq', eta = 1 }}\nfit.alphas = {source}")
        result = run("run", "small.toml", "--set", f"fit.errors={source}", "--out", kind)
        assert result.exit_code == 0, result.stderr
        assert "warning" not in result.stderr
    assert jd.load("csv/fit.nc").to_xarray().equals(jd.load("nc/fit.nc").to_xarray())
    result = run("run", "small.toml", "--set", f"fit.errors={source}", "--force")
    assert "simulate.nc is read as it was before this run" in result.stderr


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1253"])
def test_files_from_other_systems(encoding, newline, file):
    expected = read(file).tables
    file.write_text(SMALL, encoding, newline=newline)
    assert read(file).tables == expected


@pytest.mark.parametrize("kind", ["lvq", "prototypes", "scm"])
def test_the_first_files_are_valid_with_all_their_suggestions(kind, file):
    text = run("init", kind).stdout
    file.write_text(text)
    assert list(read(file).calls) == ["integrate", "simulate"]
    head, tail = text.split("# Where the curve ends.")
    lines = [line[2:] for line in tail.splitlines() if "=" in line or "[" in line]
    file.write_text("\n".join([head, *lines]))
    assert list(read(file).calls)[2:] == ["asymptote", "optimize", "sweep"]


def test_every_verb_and_every_kind_of_value_can_be_written(file):
    jd.save(jd.simulate(jd.LVQ(1), [0, 1, 2], N=20, runs=8), "earlier.nc")
    Path("x.csv").write_text("a,b,y\n1,2,3\n4,5,6\n")
    file.write_text("""
        replay.data = { file = "x.csv", target = "y" }
        integrate = { alphas = [3], start = { file = "earlier.nc" } }
        simulate = { alphas = [1], N = 1e3, start = { Q = [[1, 0], [0, 1]] }, dtype = "float32" }
        sample = { N = 10, examples = 5 }
        fixed_point.guess = { R = [[1, 0], [0, 1]], Q = [[1, 0], [0, 1]], readout = [1, 2] }
        asymptote = {}
        plateau = {}
        attractor = {}
        branches = { field = "delta", between = [0, 0.1] }
        escape_time.fraction = 0.5
        critical.between = [0, 0.1]
        optimize.objective = "asymptote"
        optimize.over = ["eta.values.1"]
        optimize.bounds.eta.values.1 = [0.1, inf]
        optimize_schedule = { over = "gamma", horizon = 5 }
        fluctuations = { alphas = { start = 1, stop = 100, num = 3, log = true }, N = 100 }
        fit = { alphas = { file = "earlier.nc" }, errors = { file = "earlier.nc" } }
        [sweep]
        fn = { verb = "optimize", over = "gamma", objective = "asymptote" }
        over = { K = [2], delta = { stop = 1, num = 3 } }
        scan = false
        [model]
        kind = "SCM"
        eta = { schedule = "steps", times = [400], values = [1.0, 0.5] }
        switches = [{ alpha = 3, overlap = 0.5 }]
        readout_eta = 0.1
    """)
    experiment = read(file, ["model.switches.0.alpha=4", "model.activation=relu"])
    assert set(experiment.calls) == set(vocabulary.verbs()) - {
        "kalman_bound"
    }  # for another teacher
    assert (experiment.model.eta(400), experiment.model.switches[0].alpha) == (0.5, 4)
    np.testing.assert_allclose(experiment.calls["fluctuations"].keywords["alphas"], [1, 10, 100])
    file.write_text(SMALL)
    assert read(file, ["model.rule={kind='rslvq', softness=2}"]).model.rule.softness == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("delta", "detla", "model.detla: the key must be one of 'eta', 'delta'"),
        ("delta", "detla", "did you mean 'delta'?"),
        ("[simulate]", "[simulat]", "did you mean 'simulate'?"),
        ("[simulate]", "[[simulate]]", "simulate: must be a table"),
        ('kind = "lvq"', "", "model.kind: is missing"),
        ("eta = 1", "eta = -1", "model: eta must be finite and >= 0"),
        ("eta = 1", "eta = \"__import__('os')\"", "eta must be real numbers"),
        ("eta = 1", "eta = 0,5", "line 4"),
        ("eta = 1", "eta = { schedule = 'step' }", "did you mean 'steps'?"),
        ("[integrate]", "[integrate]\nmax_steps = 1e30", "max_steps must be at most"),
        ("runs = 8", "progress = '=1+1'", "progress must be True or False"),
        ("runs = 8", "[sweep]\nfn = 'asymptote'\nover.throw = ['=1+1']", "throw must be True"),
        ("runs = 8", "checkpoint = 'small.toml/x'", "cannot be written"),
        ("runs = 8", "checkpoint = 'small.toml'", "is no checkpoint"),
        (
            "runs = 8",
            "checkpoint = 'x'\n[sweep]\nfn = 'asymptote'\nover.eta = [1]\ncheckpoint = './x'",
            "each needs its own",
        ),
        ("runs = 8", "start = { file = 'a.csv' }", "can give only alphas and errors"),
        ("N = 20", "", "simulate: simulate needs N"),
        ("N = 20", "N = 3", "simulate: N must be at least"),
        ("num = 4", "num = 4000000000", "simulate.alphas.num: must be at most 1,000,000"),
        ("runs = 8", "runs = 8\nstart = { file = 'none.nc' }", "No such file"),
        ("runs = 8", "[sweep]\nfn = 'simulate'\nover.N = [20, 2]\nalphas = [1]", "sweep: N must"),
    ],
)
def test_a_mistake_gives_one_line_before_any_work(old, new, message, file, tmp_path):
    file.write_text(
        SMALL.replace(f"\n{old}", f"\n{new}") if old == "eta = 1" else SMALL.replace(old, new),
        "utf-8",
    )
    result = run("run", "small.toml")
    assert result.exit_code == 2
    assert result.stderr.startswith("jaxdrift: small.toml: ")
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert list(tmp_path.iterdir()) == [file]


def command(*arguments, **environment):
    """The standard error of the command line in a process of its own."""
    code = "import sys; sys.argv[0] = 'jaxdrift'; from jaxdrift._cli import app; app()"
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        env=os.environ | environment,
        capture_output=True,
        check=True,
        encoding=environment.get("PYTHONIOENCODING", "utf-8"),
    )
    return done.stderr


def test_help_loads_no_numerical_library():
    lines = command("--help", PYTHONPROFILEIMPORTTIME="1").splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in modules
    assert not modules & {"jax", "numpy", "xarray", "matplotlib"}


@pytest.mark.slow
@pytest.mark.rare
def test_a_second_process_compiles_nothing_and_needs_no_unicode(tmp_path):
    options = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_LOG_COMPILES": "1",
        "PYTHONIOENCODING": "cp1252",  # which has no α
    }
    first, second = (command("run", "small.toml", **options) for _ in range(2))
    for program in "solve_curves", "_segment":
        assert f"jit({program})" in first
        assert f"jit({program})" not in second
