"""The examples of the README and the manual run, and their assertions hold."""

import re
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(TEXTS[p])], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLE.findall(TEXTS[page]))
    assert "assert" in code
    exec(compile(code, str(page), "exec"), {})
    pyplot.close("all")


def test_links_lead_to_files():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", TEXTS[page])
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
