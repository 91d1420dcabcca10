import pandas
import pytest
from helpers import run

import jaxdrift as jd
from jaxdrift._studies.study import claim


@pytest.mark.slow
def test_reproduce_writes_figures_numbers_and_claims(tmp_path):
    out = tmp_path / "new" / "folder"
    result = run("reproduce", "fig1", "fig2", "--out", out)
    assert result.exit_code == 0, result.output
    assert "[2/2]" in result.stderr
    assert (out / "fig2.png").read_bytes().startswith(b"\x89PNG")
    assert (out / "fig2.pdf").read_bytes().startswith(b"%PDF")
    assert pandas.read_csv(out / "fig1.csv").label.value_counts().to_dict() == {0: 120, 1: 180}
    point = pandas.read_csv(out / "fig2.csv").query(
        "series == 'theory' and eta == 1 and alpha == 5"
    )
    assert point.error.item() == pytest.approx(0.38209630, rel=1e-7)
    assert pandas.read_csv(out / "claims.csv").verdict.tolist() == ["holds"]


def test_a_mistake_gives_one_line_before_any_work(tmp_path):
    result = run("reproduce", "fig1", "phase", "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert result.stderr.endswith("did you mean 'phases'?\n")
    assert not (tmp_path / "out").exists()
    (tmp_path / "file").touch()
    assert "File exists" in run("reproduce", "--out", tmp_path / "file").stderr


def test_version():
    assert run("--version").stdout == f"jaxdrift {jd.__version__}\n"


def test_a_verdict_follows_its_parts():
    verdicts = [
        claim("", "", *parts).verdict for parts in [(True, True), (True, False), (False, False)]
    ]
    assert verdicts == ["holds", "holds in part", "does not hold"]
