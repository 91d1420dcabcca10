"""The examples of the README and the manual run, and their assertions hold."""

import doctest
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import approx, rare, run, slow
from matplotlib import pyplot
from scipy.optimize import minimize_scalar

import jaxdrift as jd
from jaxdrift._io.experiment import read
from jaxdrift._results import vocabulary

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}
# Pages whose examples compile for long. A notebook on the same subject runs in CI.
COSTLY = "tuning", "learners", "worlds", "changing-worlds"


@pytest.mark.parametrize(
    "page",
    [(rare if p.stem in COSTLY else slow)(p) for p in PAGES if EXAMPLE.search(TEXTS[p])],
    ids=lambda p: p.name,
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLE.findall(TEXTS[page]))
    assert "assert" in code
    exec(compile(code, str(page), "exec"), {})
    pyplot.close("all")


def docstring_cases():
    """A case for each public name with an example. Those that call a verb compile for long."""
    calls_a_verb = re.compile(rf">>> .*\b({'|'.join(vocabulary.verbs())})\(")
    for module in jd, jd.schedules, jd.gaussian:
        for name in module.__all__:
            if ">>>" in (text := (item := getattr(module, name)).__doc__ or ""):
                case = pytest.param if not calls_a_verb.search(text) else rare
                yield (slow if name in ("integrate", "simulate") else case)(item, id=name)


@pytest.mark.parametrize("item", list(docstring_cases()))
def test_a_docstrings_examples(item, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jd": jd, "np": np, item.__name__: item}
    examples = doctest.DocTestParser().get_doctest(item.__doc__, names, item.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


@pytest.mark.slow
def test_the_first_experiment_finds_the_optimum_that_a_search_without_gradients_finds(tmp_path):
    (tmp_path / "first.toml").write_text(run("init", "lvq").stdout)
    settings = re.findall(r"jaxdrift run first.toml --set (\S+)", TEXTS[ROOT / "README.md"])
    experiment = read(tmp_path / "first.toml", settings)
    best = experiment.calls["optimize"]()

    def late_error(eta):
        return float(jd.integrate(experiment.model.replace(eta=eta), [1000]).error[0])

    expected = minimize_scalar(late_error, bounds=(0.1, 10))
    assert best.params["eta"] == approx(expected.x, rel=1e-3)
    assert best.value == approx(expected.fun, rel=1e-6)


def test_links_lead_to_files():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", TEXTS[page])
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_reference_has_every_public_name_with_its_arguments():
    text = TEXTS[ROOT / "docs" / "reference.md"]
    for name in jd.__all__:
        assert re.search(rf"`{name}[`(]", text), name
    for name, arguments in re.findall(r"`(?!help)(\w+)\(([^`]+?)\)`", text):
        listed = [word.strip("*") for word in arguments.split(", ") if word != "*"]
        assert listed == list(inspect.signature(getattr(jd, name)).parameters), name


def test_the_manuals_experiment_is_valid(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", TEXTS[ROOT / "docs" / "files.md"], re.DOTALL)
    (tmp_path / "file.toml").write_text(text)
    assert list(read(tmp_path / "file.toml").calls) == ["integrate", "sweep"]


def test_notebooks_hold_no_outputs():
    notebooks = [json.loads(file.read_bytes()) for file in ROOT.glob("notebooks/*.ipynb")]
    assert notebooks
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook["cells"])
