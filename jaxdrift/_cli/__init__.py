"""The command line. A command loads what it needs only when it runs."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from .._checks import choice, require_float64
from .._studies import STUDIES
from .._version import __version__
from .compiler import compile_quickly, keep_programs

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxdrift {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """On-line learning under concept drift: exact curves, finite-N runs and optimal rates."""


@app.command(epilog="\n\n".join(f"{name}: {about}" for name, (_, about) in STUDIES.items()))
def reproduce(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Studies; all by default.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the files go.")] = Path("figures"),
) -> None:
    """Draw the published studies as NAME.png and NAME.pdf, with their numbers in NAME.csv."""
    try:
        chosen = [choice("NAME", name, STUDIES) for name in dict.fromkeys(names or STUDIES)]
        require_float64("reproduce")
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except (ValueError, OSError) as error:
        typer.echo(f"jaxdrift: {error}", err=True)
        raise typer.Exit(2) from None
    compile_quickly()
    keep_programs()
    from .reproduce import run_studies

    run_studies(chosen, out)
