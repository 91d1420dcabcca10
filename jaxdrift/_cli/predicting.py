"""Predictions for the rows of a file, as a table."""

import contextlib
import io
import sys
import warnings
from pathlib import Path

import pandas

import jaxdrift as jd

from .._base.atomic import replace_atomically
from .._base.label_types import list_labels, plain_label
from .._io.input_files import NewRows
from .._io.result_tables import write_csv


def write_predictions(saved: Path, rows: NewRows, out: Path | None, force: bool) -> None:
    """Writes to `out`, or else to the standard output."""
    if out and out.exists() and not force:
        raise ValueError(f"{out} exists; give another --out, or --force to replace it")
    if not isinstance(result := jd.load(saved), jd.Replay):
        raise ValueError(f"{saved} holds no replay; give the tuned.nc or replay.nc that run wrote")
    try:
        table = predictions_table(result, rows.read(result.columns, result.encoding))
    except TypeError as error:  # as for a learner whose code the file does not hold
        raise ValueError(error) from None
    if out is None:
        # A redirected table is the file of `out`, whatever the locale's code page lacks.
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        with contextlib.suppress(BrokenPipeError):  # a reader such as `head` has seen enough
            write_csv(table, sys.stdout)
        return
    with replace_atomically(out) as draft:
        write_csv(table, draft)


def predictions_table(result: jd.Replay, X: pandas.DataFrame) -> pandas.DataFrame:
    """A row for each of X's, with its line, the prediction, and any probabilities."""
    table = result.predict(X).to_frame()
    _tell_unknown_categories(result, X)
    if isinstance(result.model, jd.Softmax):
        for label, chances in result.probabilities(X).items():
            table[f"probability_{plain_label(label)}"] = chances
    return table.reset_index()


def _tell_unknown_categories(result: jd.Replay, X: pandas.DataFrame) -> None:
    """Such a cell counts as a gap, though it may be a known category in another spelling."""
    for j, (name, cells) in enumerate(X.items()):
        known = result.encoding.categories_of(j)
        if known and len(unknown := cells.loc[cells.notna() & ~cells.isin(known)]):
            warnings.warn(
                f"column {name!r} has categories that were not learnt, and that count as gaps: "
                f"{list_labels(unknown.unique().tolist())}, in {len(unknown):,} of {len(X):,} "
                f"rows from {X.index.name} {unknown.index[0]} on. Learnt were "
                f"{list_labels(known)}",
                stacklevel=1,
            )
