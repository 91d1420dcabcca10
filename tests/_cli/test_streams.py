"""Experiments on a user's labelled table."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
import xarray
from helpers import approx, run, slow

import jaxdrift as jd
from jaxdrift._cli.predicting import write_predictions
from jaxdrift._io.experiment import read
from jaxdrift._io.input_files import NewRows, read_inputs
from jaxdrift._io.result_tables import write_csv
from jaxdrift._jobs.stream_data import checked_data

RNG = np.random.default_rng(0)
X = pandas.DataFrame(RNG.normal(size=(300, 6)).round(3), columns=list("abcdef"))
Y = pandas.Series(np.where(X.a + RNG.normal(size=300) > 0, "up", "down"), name="label")
MODEL = jd.Softmax(0.5, threshold_eta=0.05)
DROP_DAY = "--set", "replay.data.drop=day"


@pytest.fixture(autouse=True)
def template(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X.assign(label=Y).to_csv("stream.csv")
    text = run("init", "stream").stdout
    Path("whole.toml").write_text(text)
    Path("mine.toml").write_text(untuned := re.sub(r"(?m)^(tune_on|\[optimize|over).*", "", text))
    return untuned


def test_the_template_writes_the_predictions_and_a_figure():
    result, expected = run("run", "mine.toml"), jd.replay(MODEL, X, Y)
    assert (result.exit_code, result.stderr) == (0, "")
    assert f"the previous label gives {expected.baseline:.6g}" in result.stdout
    assert "2 labels: 'down', 'up'" in result.stdout
    table = pandas.read_csv("mine/replay.csv")
    assert list(table) == ["row", "targets", "predictions", "losses"]
    assert table.predictions.tolist() == expected.predictions.tolist()
    assert xarray.load_dataset("mine/replay.nc").attrs["jaxdrift_format"] == 4
    assert Path("mine/figure.png").stat().st_size

    X.assign(label=Y[::-1].to_numpy()).to_csv("stream.csv")
    assert "another experiment" in run("run", "mine.toml").stderr


def write_shop():
    """A table as people have it, and rows to predict in another order of columns."""
    rng = np.random.default_rng(1)
    table = X[["a", "b"]].assign(
        day=pandas.date_range("2026-01-01", periods=len(X)),
        region=rng.choice(["NA", "EU", "7"], len(X)),
        promotion=rng.random(len(X)) < 0.3,
    )
    table.loc[[0, 40], "b"], table.loc[5, "region"] = np.nan, None
    table.assign(label=Y).to_csv("stream.csv", index=False)
    new = table[table.region == "7"].iloc[:, ::-1]
    new.to_csv("new.csv", index=False, sep=";", decimal=",")
    return table.drop(columns="day"), new


@pytest.mark.parametrize("tuner", ["sweep", slow("optimize")])
def test_the_template_goes_from_a_real_table_to_a_fair_score_and_predictions(tuner):
    (table, new), text = write_shop(), Path("whole.toml").read_text()
    refusal = run("run", "whole.toml").stderr
    assert "'day' holds dates" in refusal and 'drop = ["day"]' in refusal

    text = text.replace('"label" }', '"label", drop = ["day"] }').replace("# predict", "predict")
    if tuner == "sweep":
        text = re.sub(r"(?m)^# (\[|fn|over)", r"\1", re.sub(r"(?m)^(\[optimize|over).*", "", text))
    Path("whole.toml").write_text(text)
    result = run("run", "whole.toml")
    assert (result.exit_code, result.stderr) == (0, "")

    tuned, best = jd.load("whole/tuned.nc"), jd.load(f"whole/{tuner}.nc")
    expected, untuned = jd.replay(tuned.model, table, Y), jd.replay(MODEL, table, Y)
    assert f"\n  {tuned.model_text()}\n" in result.stdout
    least = best.loss.min() if tuner == "sweep" else best.value
    assert float(least) == approx(expected.losses[:90].mean())  # it has seen only those rows
    assert float(least) < untuned.losses[:90].mean()
    assert pandas.read_csv("whole/tuned.csv").predictions.tolist() == expected.predictions.tolist()

    score = json.loads(Path("whole/summary.json").read_text())["score"]
    assert score["tuned"] == approx(np.mean((expected.predictions != Y)[90:]))
    assert score["untuned"] == approx(np.mean((untuned.predictions != Y)[90:]))
    assert score["baseline"] == approx(np.mean((Y.shift() != Y)[90:]))
    assert score["summary"] in result.stdout and "share of wrong labels" in score["summary"]

    written = Path("whole/predictions.csv").read_text()
    assert run("predict", "whole/tuned.nc", "new.csv").stdout == written
    found = pandas.read_csv("whole/predictions.csv")
    assert found.prediction.tolist() == expected.predict(new).tolist()
    np.testing.assert_allclose(found.probability_up, expected.probabilities(new).up, atol=1e-12)

    Path("whole/predictions.csv").write_text("mine")
    refusal = run("predict", "whole/tuned.nc", "new.csv", "--out", "whole/predictions.csv")
    assert "exists" in refusal.stderr and Path("whole/predictions.csv").read_text() == "mine"
    assert run("run", "mine.toml", "--out", "whole", "--force", *DROP_DAY).exit_code == 0
    assert not Path("whole/tuned.nc").exists() and not Path("whole/predictions.csv").exists()


def test_new_rows_without_names_are_taken_by_position_or_refused():
    assert run("run", "mine.toml").exit_code == 0
    expected = jd.load("mine/replay.nc").predict(X[:1]).tolist()
    X[:1].assign(id=7).iloc[:, [6, 0, 1, 2, 3, 4, 5]].to_csv("new.csv", index=False, header=False)
    assert "has 7 columns, and 6" in run("predict", "mine/replay.nc", "new.csv").stderr
    text = run("predict", "mine/replay.nc", "new.csv", "--drop", "1").stdout
    assert pandas.read_csv(io.StringIO(text)).prediction.tolist() == expected
    X.drop(columns="c").to_csv("new.csv")
    assert "lacks columns that were learnt from: 'c'" in (
        run("predict", "mine/replay.nc", "new.csv").stderr
    )


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a,b,Label\n1,2.5,x\n3,4,y\n", ["x", "y"]),
        ("Prices\n\nlabel;a;b\n1,0;1;2,5\n-1;3;4\n", [1, -1]),
        ('label,a,2020\n"#1",1,2.5\n TRUE ,3,4\n', ["#1", "TRUE"]),
        ("a\tlabel\tb\n1\t0.5\t2.5\n3\t1e3\t4\n", [0.5, 1000]),
    ],
)
def test_a_target_is_read_as_people_write_it(text, labels):
    Path("x.csv").write_text(text)
    inputs, y, *_ = read_inputs(Path("x.csv"), target="label")
    assert (inputs.to_numpy().tolist(), y.tolist()) == ([[1, 2.5], [3, 4]], labels)


def write_stream(labels, file="stream.csv", encoding="utf-8"):
    cells = np.resize(labels, len(X))
    X.assign(label=cells).to_csv(file, index=False, encoding=encoding)
    return cells.tolist()


def labels_of(*overrides):
    """The experiment's data as `replay` reads it."""
    call = read(Path("mine.toml"), overrides).calls["replay"]
    X, y, test, labels = map(call.keywords.get, ["X", "y", "test", "labels"])
    return checked_data(call.args[0], X, y, test, labels)


@pytest.mark.parametrize(
    ("written", "encoding"),
    [
        (["1.1", "1.10", "2", "10"], "utf-8"),
        (["-1", "007", "7", "10"], "utf-8"),
        (["01", "02", "010", "99"], "utf-8"),
        (["0.5", "50%", "9007199254740992", "9007199254740993"], "utf-8"),
        (["a-b", "a−b", "m2", "m²"], "utf-16"),
        (["дом", "кит", "кот", "лес"], "cp1251"),
    ],
)
def test_distinct_labels_stay_distinct_and_numbers_keep_their_order(written, encoding):
    write_stream(written[::-1], encoding=encoding)
    key = [f"replay.data.encoding={encoding}"] * encoding.startswith("cp")
    data = labels_of("model.clusters=[0,1,2,3]", *key)
    assert list(data.labels) == written
    assert data.rows.targets[:4].tolist() == [3, 2, 1, 0]


def test_spellings_count_for_labels_alone_and_hold_for_a_test_file():
    write_stream(["1.1", "1.10"])
    write_stream(["1.10"], "held-out.csv")
    assert labels_of('replay.test={file="held-out.csv", target="label"}').test.targets.min() == 1
    assert labels_of("replay.data.file=held-out.csv", 'replay.labels=["1.1", "1.10"]').labels
    write_stream(["0", "1"])
    write_stream(["1.0", "0.0"], "held-out.csv")
    assert labels_of('replay.test={file="held-out.csv", target="label"}').labels == (0, 1)

    write_stream(["1.1", "1.10", "2"])
    assert labels_of("model.kind=scm").rows.targets[:3].tolist() == [1.1, 1.1, 2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], 'stream.csv: line 3 is not written in utf-8.*encoding = "cp1252"'),
        (["replay.data.encoding=ascii"], "line 3 is not written in ascii"),
        (["replay.data.encoding=russian"], "encoding must name a code page.*'russian'"),
        (["replay.data.encoding=hex"], "encoding must name a code page"),
        (["replay.data.encoding=true"], "encoding must name a code page"),
    ],
)
def test_a_code_page_must_be_named(overrides, message):
    write_stream(["cat", "кот"], encoding="cp1251")
    with pytest.raises(ValueError, match=message):
        labels_of(*overrides)


def test_a_label_is_written_as_text_and_never_as_a_formula():
    write_stream(["=1+1", "-1", "=1+1"])
    assert run("run", "mine.toml").exit_code == 0
    with open("mine/replay.csv") as file:
        rows = list(csv.DictReader(file))
    for column in "targets", "predictions":
        assert {row[column] for row in rows} == {"'=1+1", "-1"}
    assert jd.load("mine/replay.nc").labels == ("-1", "=1+1")

    formulas, others = ["+a", "-1+1", "@a", "\t=a", "'=a"], ["-", "-1e-3", "a=b", "'a"]
    write_csv(pandas.DataFrame({"=x": formulas + others, "y": -1.5}), Path("x.csv"))
    table = pandas.read_csv("x.csv")
    assert table["'=x"].tolist() == [f"'{x}" for x in formulas] + others
    assert (table.y == -1.5).all()


def test_without_a_header_a_target_has_a_number():
    Path("x.csv").write_text("1,2.5,x\n3,4,y\n")
    assert read_inputs(Path("x.csv"), target=3).y.tolist() == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,label\n1,x\n2,\n3,y\n", "line 3, column label: the cell is empty"),
        ("a,label\n1,x\n2,NA\n3,y\n", "line 3, column label: 'NA' marks a gap"),
        ("a,label\n1,0\n2,1\n3,l\n", "line 4, column label: 'l' is no number"),
        ("a,label\n1,x\n2,x\nMonday,y\n", "'a' holds numbers, but line 4 has 'Monday'"),
        ("label,a\nx,1\n#y,2\nz,3\n", "line 3 may be a comment"),
        ("a,class\n1,x\n2,y\n", "target must be one of 'a', 'class'"),
        ("a,label,label\n1,x,x\n2,y,y\n", "two columns named label"),
        ("a;label\n1,5;x\n2,5;y\n1,5;x\nmany;y\n", r'line 5 has .many.*categories = \["a"\]'),
    ],
)
def test_a_bad_table_is_refused_with_its_line(text, message):
    Path("stream.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(Path("mine.toml"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (['replay.data={file="stream.csv", drop="label"}'], "must name its target"),
        (["simulate.alphas=[1]", 'simulate.data={file="stream.csv", target="label"}'], "random"),
        (["replay.tune_on=1"], r"tune_on must be in \(0, 1\)"),
        (["replay.tune_on=0.001"], "must leave rows"),
        (["replay.tune_on=0.5", "replay.epochs=2"], "no further epochs"),
        (["replay.predict=new.csv"], "predict must be like"),
        (["optimize.objective=error"], "objective must be one of"),
        (["optimize.over=eta", 'model.kind="prototypes"'], "no derivatives"),
    ],
)
def test_a_mistake_in_the_experiment_is_found_before_any_work(template, overrides, message):
    Path("mine.toml").write_text(re.sub("threshold_eta.*", "", template))
    with pytest.raises(ValueError, match=message):
        read(Path("mine.toml"), overrides)


def test_a_category_that_was_not_learnt_is_named():
    _, new = write_shop()
    assert run("run", "mine.toml", *DROP_DAY).exit_code == 0
    new[:3].assign(region=["EU", "eu", None]).to_csv("new.csv", index=False)
    result = run("predict", "mine/replay.nc", "new.csv")
    assert result.exit_code == 0 and "gaps: 'eu', in 1 of 3 rows from line 3" in result.stderr


def test_redirected_predictions_are_utf_8_in_any_locale(monkeypatch):
    write_stream(["кот", "猫"])
    assert run("run", "mine.toml").exit_code == 0
    pipe = io.TextIOWrapper(data := io.BytesIO(), "cp1252", "backslashreplace", write_through=True)
    monkeypatch.setattr("sys.stdout", pipe)
    write_predictions(Path("mine/replay.nc"), NewRows(Path("stream.csv")), None, False)
    assert set(pandas.read_csv(io.BytesIO(data.getvalue())).prediction) == {"кот", "猫"}
