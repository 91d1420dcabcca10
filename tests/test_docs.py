"""The examples of the README, the manual and the docstrings run, and print what they show."""

import doctest
import inspect
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from examples import run_page
from helpers import approx, run
from matplotlib import pyplot
from scipy.optimize import minimize_scalar

import jaxdrift as jd
from jaxdrift._io.experiment import read

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in {
        "": jd,
        "plot.": jd.plot,
        "schedules.": jd.schedules,
        "gaussian.": jd.gaussian,
    }.items()
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
NUMBER = re.compile(r" *(-?\d+(?:\.\d*)?) *")


def differences(shown, printed):
    """The lines that differ. Another machine may round a number's last digit the other way."""

    def is_same(old, new):
        last_digit = 10.0 ** -len(max(old, new, key=len).partition(".")[2])
        return abs(float(old) - float(new)) <= max(1.01 * last_digit, 1e-5 * abs(float(old)))

    found = []
    for lines in zip(shown.splitlines(), printed.splitlines(), strict=True):
        old, new = map(NUMBER.split, lines)
        if old[::2] != new[::2] or not all(map(is_same, old[1::2], new[1::2])):
            found.append(lines)
    return found


def test_only_a_last_digit_may_differ():
    assert not differences("[0.25  0.301] ok", "[0.251 0.3  ] ok")
    assert differences("0.253", "0.251") and differences("cycle 50.0", "chaos 50.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```python|<!-- source", TEXTS[page])],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_a_pages_examples_print_what_it_shows(page):
    remedy = f"if the change is meant, run: python docs/tools/examples.py {page}"
    assert differences(TEXTS[page], run_page(page)) == [], remedy


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstrings_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    item = PUBLIC[name]
    names = {"jd": jd, "np": np, "jax": jax, item.__name__: item}
    examples = doctest.DocTestParser().get_doctest(item.__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    pyplot.close("all")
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


def test_the_reference_has_every_public_name_and_each_has_an_example():
    listed = re.findall(r"^::: jaxdrift\.(\S+)", "\n".join(TEXTS.values()), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)
    assert [name for name, item in PUBLIC.items() if ">>>" not in item.__doc__] == []


def test_the_manuals_experiment_is_valid(tmp_path):
    (text,) = re.findall(
        r"```toml\n(.*?)```", TEXTS[ROOT / "docs" / "appendix" / "files.md"], re.DOTALL
    )
    (tmp_path / "file.toml").write_text(text)
    assert list(read(tmp_path / "file.toml").calls) == ["integrate", "sweep"]


def test_notebooks_hold_no_outputs():
    notebooks = [json.loads(file.read_bytes()) for file in ROOT.glob("notebooks/*.ipynb")]
    assert notebooks
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook["cells"])
