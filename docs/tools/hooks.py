"""What the site adds to the Markdown: typeset equations with their font, and the changelog.

Equations become MathML, which browsers draw by themselves, so a page needs no script for them.
"""

import html
import re
from importlib import resources
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
_FORMULA = re.compile(r'<(span|div) class="arithmatex">\s*\\[(\[](.*?)\\[)\]]\s*</\1>', re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    changes = _CHANGELOG.read_text("utf-8").replace("](docs/", "](")
    font = resources.files("ziamath.fonts") / "STIXTwoMath-Regular.ttf"
    files.append(File.generated(config, "changelog.md", content=changes))
    files.append(File.generated(config, "assets/math.ttf", content=font.read_bytes()))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Drops the comments, which hold the examples' checks."""
    markdown = re.sub(r"<!--.*?-->", "", markdown, flags=re.DOTALL)
    return markdown.replace("../CHANGELOG.md", "changelog.md")


def on_post_page(page: str, /, **_: object) -> str:
    """Typesets the formulas, after the search has indexed the page."""

    def typeset(match: re.Match[str]) -> str:
        tag, latex = match.groups()
        mathml = convert(html.unescape(latex), display="block" if tag == "div" else "inline")
        return f'<{tag} class="formula">{mathml}</{tag}>'

    return _FORMULA.sub(typeset, page)
