"""Runs the examples of the manual's pages, and writes what they print and draw into those.

    python docs/tools/examples.py docs/guide/runs.md README.md

The `python` blocks of a page run one after another, as one program. After a block come, in this
order, a `text` block if it prints, an image if it draws, and perhaps `<!-- check … -->` with
assertions that the reader does not see. `<!-- figure FILE -->` stands for an image that is shown
elsewhere. A `py` block is not run. After `<!-- source NAME … -->` it is a copy of those definitions
in `paper_equations.py`. `tests/test_docs.py` runs every page too.
"""

import contextlib
import inspect
import io
import re
import sys
import tempfile
from pathlib import Path

import matplotlib
from matplotlib import pyplot

from jaxdrift._learners import paper_equations

_EXAMPLE = re.compile(
    r"(?P<block>```python\n(?P<code>.*?)```\n)"
    r"(?:\n```text\n.*?```\n)?"
    r"(?P<rest>(?:\n(?:!\[[^\]]*\]\(|<!-- figure )(?P<figure>\S+\.png)(?:\)| -->)\n)?"
    r"(?:\n<!-- check\n(?P<check>.*?)-->\n)?)",
    re.DOTALL,
)
_SOURCE = re.compile(r"(<!-- source (?P<names>[\w ]+) -->\n```py\n).*?```", re.DOTALL)
_LOOK = {"figure.figsize": (6, 3.7), "savefig.dpi": 130}


def run_page(page: Path, saves_figures: bool = False) -> str:
    """The page's text, with what its examples print now."""
    page, variables = page.resolve(), {"__name__": "__main__"}

    def run_example(match: re.Match[str]) -> str:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            exec(compile(match["code"], page, "exec"), variables)
        exec(compile(match["check"] or "", page, "exec"), variables)
        if len(pyplot.get_fignums()) != bool(match["figure"]):
            raise ValueError(f"{page} must show the one figure, if any, of\n{match['code']}")
        if match["figure"]:
            pyplot.savefig(page.parent / match["figure"] if saves_figures else io.BytesIO())
            pyplot.close()
        output = printed.getvalue() and f"\n```text\n{printed.getvalue()}```\n"
        return match["block"] + output + match["rest"]

    def copy_source(match: re.Match[str]) -> str:
        sources = (inspect.getsource(getattr(paper_equations, x)) for x in match["names"].split())
        return match[1] + "\n\n".join(sources) + "```"

    pyplot.close("all")
    folder = tempfile.TemporaryDirectory()
    with folder, contextlib.chdir(folder.name), matplotlib.rc_context(_LOOK):
        return _SOURCE.sub(copy_source, _EXAMPLE.sub(run_example, page.read_text("utf-8")))


if __name__ == "__main__":
    matplotlib.use("Agg")
    for path in map(Path, sys.argv[1:]):
        path.write_text(run_page(path, saves_figures=True), "utf-8")
