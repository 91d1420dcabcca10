"""The command line. A command loads what it needs, JAX too, only when it runs."""

import atexit
import contextlib
import enum
import gc
import io
import sys
import tempfile
import warnings
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from .._base.precision import enable_float64
from .._base.version import __version__
from .._studies import STUDIES

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # which take some tens of megabytes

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
    # A pipe on Windows, or a batch job's C locale, has no α.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def _in_one_line() -> Iterator[None]:
    """Mistakes and warnings are told without a traceback or a line of our code."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # between libraries, not for users
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        try:
            yield
        except (ValueError, OSError) as error:
            typer.echo(f"jaxdrift: {error}", err=True)
            raise typer.Exit(2) from None
        except KeyboardInterrupt:
            typer.echo("jaxdrift: interrupted; a table with a checkpoint resumes from it", err=True)
            raise typer.Exit(130) from None


def _check_writable(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


class Kind(enum.StrEnum):
    lvq = "lvq"
    prototypes = "prototypes"
    scm = "scm"
    stream = "stream"


@app.command()
def init(
    kind: Annotated[
        Kind,
        typer.Argument(
            help="The model, or stream for your own labelled table.", case_sensitive=False
        ),
    ],
) -> None:
    """Print a commented experiment file, as in: jaxdrift init scm > experiment.toml"""
    typer.echo((resources.files(__name__) / f"{kind}.toml").read_text("ascii"), nl=False)


@app.command()
def run(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="See jaxdrift init.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the files go; by default ./FILE.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in model.delta=0.1."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace another experiment's results in DIR.")
    ] = False,
) -> None:
    """Run an experiment file: VERB.nc and VERB.csv for each table, figure.png and summary.json."""
    with _in_one_line():
        _load_jax()
        from .._io.experiment import read

        experiment = read(file, overrides or ())
        out = out or Path(file.stem if file.suffix else f"{file.name}-results")
        _check_writable(out)
        from .run import run_experiment

        solved = run_experiment(experiment, out, force)
    raise typer.Exit(0 if solved else 1)


@app.command()
def predict(
    result: Annotated[Path, typer.Argument(metavar="RESULT.nc", help="tuned.nc or replay.nc.")],
    rows: Annotated[Path, typer.Argument(metavar="NEW.csv", help="The rows to predict.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new CSV file; by default the terminal.")
    ] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether NEW.csv has a header, if that is unclear.")
    ] = None,
    drop: Annotated[
        list[int] | None,
        typer.Option(metavar="NUMBER", help="A column to leave out, from 1, if none has a name."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="A code page, such as cp1252.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing FILE.")] = False,
) -> None:
    """Write a replayed learner's predictions for new rows, with any probabilities, as CSV."""
    with _in_one_line():
        _load_jax()
        from .._io.input_files import NewRows
        from .predicting import write_predictions

        write_predictions(result, NewRows(rows, header, drop or (), encoding), out, force)


@app.command()
def plot(
    files: Annotated[list[Path], typer.Argument(metavar="FILE.nc...", help="Saved results.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .png, .pdf or .svg; by default the first FILE.png."),
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="A logarithmic axis for the error.")] = False,
) -> None:
    """Draw saved results in one figure."""
    with _in_one_line():
        _load_jax()
        from .._base.checks import choice
        from .._io.netcdf import load
        from .figures import draw

        out = out or files[0].with_suffix(".png")
        choice("the ending of --out", out.suffix.lower(), [".png", ".pdf", ".svg"])
        for file in files:
            if file.is_dir() or file.suffix in (".csv", ".toml", ".json"):
                raise ValueError(f"{file} is no saved result; give the .nc files that run wrote")
        draw([load(file) for file in files], out, log)
        typer.echo(out)


@app.command(epilog="\n\n".join(f"{name}: {about}" for name, (_, about) in STUDIES.items()))
def reproduce(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Studies; all by default.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the files go.")] = Path("figures"),
) -> None:
    """Draw the studies as NAME.png and NAME.pdf, with their numbers in NAME.csv."""
    with _in_one_line():
        _load_jax()
        from .._base.checks import choice

        chosen = [choice("NAME", name, STUDIES) for name in dict.fromkeys(names or STUDIES)]
        _check_writable(out)
        from .reproduce import run_studies

        run_studies(chosen, out)


def _load_jax() -> None:
    """Loads JAX in float64. `--help` and `init` skip this, and so need not wait for JAX."""
    # The process is ours. Python would spend a second in searching the libraries' objects for
    # garbage, most of it at the exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    enable_float64()
    from .._base.checks import require_float64

    require_float64("The command line")
