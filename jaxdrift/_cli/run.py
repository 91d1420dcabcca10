"""Runs an experiment and writes its results to a folder, which holds one experiment at a time."""

import functools
import hashlib
import json
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas
import typer
import xarray

from .._base.atomic import replace_atomically
from .._base.columns import note_of_stream
from .._base.label_types import list_labels, plain_label
from .._base.targets import note_of_column
from .._base.version import __version__
from .._io.experiment import Experiment
from .._io.file_columns import EXACT_INTEGERS
from .._io.netcdf import save
from .._io.result_tables import tidy, write_csv
from .._io.values import Mistake
from .._jax.fingerprint import fingerprint
from .._results import vocabulary
from .._results.base import AbstractResult
from .._results.replayed import Replay
from .._results.status import SolveError, Status
from .figures import draw
from .predicting import predictions_table
from .tuned import Comparison, tuned_call

_SUMMARY, _FIGURE, _PREDICTIONS = "summary.json", "figure.png", "predictions.csv"


def run_experiment(experiment: Experiment, out: Path, force: bool) -> bool:
    """Returns whether every verb succeeded. One that fails does not stop the others."""
    identity = _identity(experiment)
    others = _files_of_another_experiment(out, identity, _names_of(experiment))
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

    def run_and_save(name: str, call: Callable[[], AbstractResult | xarray.Dataset]) -> None:
        began = time.monotonic()
        try:
            results[name] = call()
        except SolveError as error:
            message = str(error).replace("throw=False", "throw = false")
            typer.echo(f"jaxdrift: {name}: {message}", err=True)
            summary["results"][name] = {"status": str(error.status), "message": message}
        else:
            gist = _gist(results[name], _remark(experiment, name))
            summary["results"][name] = gist | {"seconds": time.monotonic() - began}
            save(results[name], out / f"{name}.nc")
            _write_table(tidy(results[name]), out / f"{name}.csv")
            typer.echo(f"{destination / name}.nc  {gist['summary']}")
            if name == "replay":
                typer.echo(repr(results[name]).partition("\n")[2])  # the learner and the columns
                if labels := gist["labels"]:
                    typer.echo(f"  {len(labels):,} labels: {list_labels(labels)}")
            elif name == "tuned":
                typer.echo(f"  {gist['model']}")
        _write_summary(out, summary)

    for verb, call in experiment.calls.items():
        run_and_save(verb, call)
    is_solved, comparison = len(results) == len(experiment.calls), None
    if stream := experiment.stream:
        if call := tuned_call(experiment, results):
            run_and_save("tuned", call)
        comparison = Comparison(results["replay"], results.get("tuned"), stream.tuning_rows)
        is_solved &= bool(call or not experiment.tuner)
        if call or stream.tuning_rows:
            summary["score"] = _plain(comparison.score())
            _write_summary(out, summary)
            typer.echo(summary["score"]["summary"])
        if stream.new_rows is not None:
            learnt = results.get("tuned" if experiment.tuner else "replay")
            is_solved &= _predict(learnt, stream.new_rows, out, destination)
    if results:
        draw(list(results.values()), out / _FIGURE, comparison=comparison)
        typer.echo(destination / _FIGURE)
    return is_solved


def _remark(experiment: Experiment, name: str) -> str:
    """What a result's own summary does not say: which rows of a stream are behind its numbers."""
    count = experiment.stream.tuning_rows if experiment.stream else None
    rows = f"the first {count:,} rows" if count else "all rows"
    if name == "tuned":
        return "; this includes the rows that it was tuned on"
    if name != experiment.tuner:
        return ""
    return f"; this is the mean loss on {rows}" if name == "optimize" else f"; on {rows}"


def _predict(result: Replay | None, X: pandas.DataFrame, out: Path, destination: Path) -> bool:
    if result is None or not result.ok:
        typer.echo("jaxdrift: there are no predictions, as the model for them has failed", err=True)
        return False
    _write_table(predictions_table(result, X), out / _PREDICTIONS)
    typer.echo(f"{destination / _PREDICTIONS}  {len(X):,} rows, by {result.model_text()}")
    return True


def _write_table(table: pandas.DataFrame, path: Path) -> None:
    with replace_atomically(path) as draft:
        write_csv(table, draft)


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
            are_floats = all(dtype == np.float64 for dtype in value.dtypes)
            return [value.to_numpy() if are_floats else note_of_stream(value).digest]
        return [value] if isinstance(value, np.ndarray | jax.Array) else []

    arrays = {verb: arrays_in(call) for verb, call in experiment.calls.items()}
    if experiment.stream and experiment.stream.new_rows is not None:
        arrays["predict"] = arrays_in(experiment.stream.new_rows)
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


def _names_of(experiment: Experiment) -> set[str]:
    """The results that the experiment writes: its verbs, and any "tuned" and "predict"."""
    predicts = experiment.stream and experiment.stream.new_rows is not None
    further = {"tuned": experiment.tuner, "predict": predicts}
    return {*experiment.calls, *(name for name, is_wanted in further.items() if is_wanted)}


def _files_of_another_experiment(out: Path, identity: str, wanted: set[str]) -> list[Path]:
    """The files that another experiment has left in `out`, and any that are in the way."""
    earlier = _earlier_summary(out)
    if earlier.get("fingerprint") == identity:
        return []
    tables = earlier.get("experiment", {})
    of_stream = tables["replay"] if isinstance(tables.get("replay"), dict) else {}
    used = {*wanted, *tables, *earlier.get("results", ()), *of_stream}
    results = [name for name in (*vocabulary.verbs(), "tuned") if name in used]
    names = [_SUMMARY, _FIGURE, *(f"{name}.{kind}" for name in results for kind in ("nc", "csv"))]
    names += [_PREDICTIONS] if "predict" in used else []
    return [out / name for name in names if (out / name).exists()]


def _gist(result: AbstractResult | xarray.Dataset, remark: str) -> dict[str, Any]:
    """A result's line of text, which ends with the remark, and its single numbers."""
    if isinstance(result, xarray.Dataset):
        failed = sum(int((result[k] != 0).sum()) for k in result if str(k).endswith("status"))
        sizes = ", ".join(
            f"{size} {dim}" for dim, size in result.sizes.items() if dim in result.coords
        )
        return {"summary": f"Sweep: {sizes}; {failed} failed{remark}", "failed": failed}
    data = result.to_xarray()
    numbers = {str(k): x.item() for k, x in data.data_vars.items() if not x.ndim and k != "status"}
    status = str(Status(int(np.max(result.code))))
    gist = {"summary": repr(result).splitlines()[0] + remark, "status": status, **_plain(numbers)}
    if isinstance(result, Replay):
        gist |= {"measure": result.measure, "model": result.model_text()}
        gist["columns"] = result.treatment
        gist["labels"] = [plain_label(label) for label in result.labels or ()]
    return gist


def _plain(tree: object) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by text."""
    return jax.tree.map(
        lambda x: str(x) if isinstance(x, float) and not np.isfinite(x) else x, tree
    )


def _write_summary(out: Path, summary: Mapping[str, object]) -> None:
    with replace_atomically(out / _SUMMARY) as draft:
        draft.write_text(json.dumps(summary, indent=2, default=str) + "\n")
