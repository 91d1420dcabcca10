"""Runs an experiment and writes its results to a folder, which holds one experiment at a time."""

import functools
import hashlib
import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas
import typer
import xarray

from .._base.atomic import replace_atomically
from .._base.targets import note_of_column
from .._base.version import __version__
from .._io.experiment import Experiment
from .._io.input_files import EXACT_INTEGERS
from .._io.netcdf import save
from .._io.result_tables import tidy, write_csv
from .._io.values import Mistake
from .._jax.fingerprint import fingerprint
from .._results import vocabulary
from .._results.base import AbstractResult
from .._results.status import SolveError, Status
from .figures import draw

_SUMMARY, _FIGURE = "summary.json", "figure.png"


def run_experiment(experiment: Experiment, out: Path, force: bool) -> bool:
    """Returns whether every verb succeeded. One that fails does not stop the others."""
    identity = _identity(experiment)
    others = _files_of_another_experiment(out, identity, list(experiment.calls))
    if not others:
        return _run(experiment, identity, out, out)
    if not force:
        raise Mistake(
            f"{out} holds the results of another experiment ({others[0].name}); give another "
            "--out, or --force to replace them"
        )
    for file in others:
        if file.resolve() in experiment.inputs:
            typer.echo(
                f"jaxdrift: warning: {file} is read as it was before this run, which replaces it. "
                "To keep it, press Ctrl-C and give another --out",
                err=True,
            )
    # The earlier results stay until the new ones are complete.
    with tempfile.TemporaryDirectory(prefix=".jaxdrift-", dir=out) as staging:
        solved = _run(experiment, identity, Path(staging), out)
        # In this order every file is beside its own summary, wherever the process is stopped.
        new = sorted(Path(staging).iterdir(), key=lambda file: file.name != _SUMMARY)
        if len(new) > 1:
            for file in others:
                if file.name != _SUMMARY:
                    file.unlink()
            for file in new:
                file.replace(out / file.name)
    return solved


def _run(experiment: Experiment, identity: str, out: Path, destination: Path) -> bool:
    summary = {
        "jaxdrift_version": __version__,
        "fingerprint": identity,
        "experiment": _plain(experiment.tables),
        "model": repr(experiment.model),
        "results": _earlier_summary(out).get("results", {}),
    }
    _write_summary(out, summary)
    results = {}
    for verb, call in experiment.calls.items():
        began = time.monotonic()
        try:
            results[verb] = call()
        except SolveError as error:
            message = str(error).replace("throw=False", "throw = false")
            typer.echo(f"jaxdrift: {verb}: {message}", err=True)
            summary["results"][verb] = {"status": str(error.status), "message": message}
        else:
            summary["results"][verb] = _gist(results[verb]) | {"seconds": time.monotonic() - began}
            save(results[verb], out / f"{verb}.nc")
            with replace_atomically(out / f"{verb}.csv") as draft:
                write_csv(tidy(results[verb]), draft)
            typer.echo(f"{destination / verb}.nc  {summary['results'][verb]['summary']}")
        _write_summary(out, summary)
    if results:
        draw(list(results.values()), out / _FIGURE)
        typer.echo(destination / _FIGURE)
    return len(results) == len(experiment.calls)


def _identity(experiment: Experiment) -> str:
    """A digest of the tables and the data they read. Key order and 1 versus 1.0 do not matter."""

    def canonical(value: object) -> Any:
        return float(value) if type(value) is int and abs(value) < EXACT_INTEGERS else value

    tables = json.dumps(jax.tree.map(canonical, experiment.tables), sort_keys=True, default=str)

    def arrays_in(value: object) -> list[Any]:
        if isinstance(value, functools.partial):
            return [x for leaf in jax.tree.leaves(value.keywords) for x in arrays_in(leaf)]
        if isinstance(value, pandas.Series):
            return [note_of_column(value).digest]
        if isinstance(value, pandas.DataFrame):
            return [value.to_numpy(float, na_value=np.nan)]
        return [value] if isinstance(value, np.ndarray | jax.Array) else []

    arrays = {verb: arrays_in(call) for verb, call in experiment.calls.items()}
    tables += "".join(map(str, experiment.spectra))
    return hashlib.sha256((tables + fingerprint(arrays)).encode()).hexdigest()


def _earlier_summary(out: Path) -> dict[str, Any]:
    """The summary in that folder, if there is one of ours."""
    try:
        summary = json.loads((out / _SUMMARY).read_bytes())
        tables = {key: dict(summary[key]) for key in ("experiment", "results")}
        return tables | {"fingerprint": summary["fingerprint"]}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _files_of_another_experiment(out: Path, identity: str, verbs: list[str]) -> list[Path]:
    """The files that another experiment has left in `out`, and any that are in the way."""
    earlier = _earlier_summary(out)
    if earlier.get("fingerprint") == identity:
        return []
    verbs = [
        verb for verb in vocabulary.verbs() if verb in (*verbs, *earlier.get("experiment", ()))
    ]
    names = [_SUMMARY, _FIGURE, *(f"{verb}.{kind}" for verb in verbs for kind in ("nc", "csv"))]
    return [out / name for name in names if (out / name).exists()]


def _gist(result: AbstractResult | xarray.Dataset) -> dict[str, Any]:
    """A result's line of text, and its single numbers."""
    if isinstance(result, xarray.Dataset):
        failed = sum(int((result[k] != 0).sum()) for k in result if str(k).endswith("status"))
        sizes = ", ".join(
            f"{size} {dim}" for dim, size in result.sizes.items() if dim in result.coords
        )
        return {"summary": f"Sweep: {sizes}; {failed} failed", "failed": failed}
    data = result.to_xarray()
    numbers = {str(k): x.item() for k, x in data.data_vars.items() if not x.ndim and k != "status"}
    status = str(Status(int(np.max(result.code))))
    return {"summary": repr(result).splitlines()[0], "status": status, **_plain(numbers)}


def _plain(tree: object) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by text."""
    return jax.tree.map(
        lambda x: str(x) if isinstance(x, float) and not np.isfinite(x) else x, tree
    )


def _write_summary(out: Path, summary: Mapping[str, object]) -> None:
    with replace_atomically(out / _SUMMARY) as draft:
        draft.write_text(json.dumps(summary, indent=2, default=str) + "\n")
