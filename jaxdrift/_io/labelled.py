"""A user's labelled stream in an experiment: its arguments, and what is tuned and predicted."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas
from jaxtyping import Array

from .._base.checks import Range
from .._base.columns import encode_table
from .._base.encoding import Encoding
from .._base.input_table import columns_of
from .._core.model import AbstractModel
from .._jobs.replay import replay
from .._results.replayed import Replay
from .input_files import Labelled, NewRows, columns_of_words

# The keys of [replay] that are no arguments of that verb.
FURTHER_KEYS = {"tune_on": False, "predict": False}


class StreamTask(NamedTuple):
    """What the table [replay] asks for."""

    arguments: dict[str, Any]  # of `replay`
    # With `tune_on`, the number of rows that [optimize] and [sweep] see.
    tuning_rows: int | None
    new_rows: pandas.DataFrame | None  # to predict

    def for_tuning(self) -> dict[str, Any]:
        """The arguments of a replay of the rows that may be tuned on."""
        if self.tuning_rows is None:
            return self.arguments
        return self.arguments | {"rows": _visits(self.arguments)[: self.tuning_rows]}


def read_stream_task(table: Mapping[str, object], model: AbstractModel) -> StreamTask:
    """Checks the further keys of [replay]. `table` has the values of all its keys."""
    arguments = with_stream("replay", {k: table[k] for k in table if k not in FURTHER_KEYS}, model)
    tuning_rows = new_rows = None
    if "tune_on" in table:
        tuning_rows = _count_tuning_rows(table["tune_on"], arguments)
    if "predict" in table:
        if not isinstance(file := table["predict"], NewRows):
            raise TypeError(f'predict must be like {{ file = "new.csv" }}, got {file!r}')
        columns, encoding = _encode(arguments["X"], arguments.get("start"))
        new_rows = file.read(columns, encoding)
        encode_table(file.path.name, new_rows, columns, encoding, learns=False)
    return StreamTask(arguments, tuning_rows, new_rows)


def _visits(arguments: Mapping[str, Any]) -> np.ndarray:
    return np.ravel(arguments.get("rows", np.arange(len(arguments["X"]))))


def _count_tuning_rows(value: object, arguments: Mapping[str, object]) -> int:
    share = Range(0, 1, open_low=True, open_high=True).scalar("tune_on", value)
    visits = _visits(arguments)
    if not 0 < (count := round(float(share) * len(visits))) < len(visits):
        raise ValueError(
            f"tune_on = {share} must leave rows both to tune on and to judge by, of {len(visits):,}"
        )
    if arguments.get("epochs", 1) != 1 or np.isin(visits[count:], visits[:count]).any():
        raise ValueError(
            "tune_on judges by rows that have not been seen, so it takes no further epochs and no "
            "rows that come again; judge those by a test file"
        )
    if arguments.get("keep_rows") is False:
        raise ValueError("tune_on needs the errors of the later rows; leave out keep_rows = false")
    return count


def _encode(X: pandas.DataFrame, start: object) -> tuple[tuple[str, ...] | None, Encoding]:
    """The columns and the encoding that a replay of X ends with."""
    encoding = Encoding.alike(X.shape[1], "empty", True)
    if isinstance(start, Replay) and start.N == encoding.N:  # or else `replay` refuses it
        encoding = start.encoding
    return columns_of(X), encode_table("X", X, columns_of(X), encoding).encoding


def with_stream(verb: str, arguments: Mapping[str, object], model: AbstractModel) -> dict[str, Any]:
    """The arguments, with X and y in place of `data` for `replay`. Only that verb takes targets."""
    tables: dict[str, Labelled] = {}
    for key in sorted(arguments.keys() & {"data", "test"}):
        if isinstance(table := arguments[key], Labelled):
            tables[key] = table
        if verb == "replay" and key not in tables:
            raise ValueError(
                f'{key} must name its target, as in {{ file = "x.csv", target = "y" }}'
            )
        if verb != "replay" and key in tables:
            raise ValueError(
                f"{key} has a target, but {verb} takes its targets from random teachers. Use "
                "[replay] to learn from yours, or leave that column out with drop"
            )
    if verb != "replay":
        return dict(arguments)
    is_classifier = model.traits().labels is not None
    as_text = is_classifier and (_names_text(arguments) or any(map(_are_codes, tables.values())))
    inputs = _with_the_same_words(tables, arguments.get("start"))
    pairs = {key: (inputs[key], _as_spelled(x) if as_text else x.y) for key, x in tables.items()}
    converted = {**arguments, **pairs}
    if "data" in pairs:
        del converted["data"]
        converted["X"], converted["y"] = pairs["data"]
    return converted


def _with_the_same_words(tables: dict[str, Labelled], start: object) -> dict[str, pandas.DataFrame]:
    """The tables' inputs. A column that has held words does so in the later tables too."""
    words, inputs = set(), {}
    if isinstance(start, Replay) and start.columns:
        words = columns_of_words(start.columns, start.encoding)
    for key, table in tables.items():
        inputs[key] = X = table.with_words(words) if words else table.X
        kinds = map(pandas.api.types.infer_dtype, (column for _, column in X.items()))
        are_words = [kind in ("string", "categorical") for kind in kinds]
        words |= set(X.columns[are_words])
    return inputs


def _names_text(arguments: Mapping[str, object]) -> bool:
    """Whether the labels that the arguments list, or that their start has learnt, are text."""
    labels = arguments.get("labels", getattr(arguments.get("start"), "labels", None))
    return isinstance(labels, list | tuple) and any(isinstance(x, str) for x in labels)


def _are_codes(table: Labelled) -> bool:
    """Whether the targets would lose something as numbers: a leading zero, or a difference."""
    if table.spelled is None:
        return False
    texts = table.spelled.drop_duplicates()
    return len(texts) > table.y.nunique() or bool(texts.str.match("0[0-9]").any())


def _as_spelled(table: Labelled) -> pandas.Series:
    """The targets as text, ordered by the numbers that they spell."""
    if table.spelled is None:
        return table.y
    order = [text for _, text in sorted(set(zip(table.y, table.spelled, strict=True)))]
    return table.spelled.astype(pandas.CategoricalDtype(order, ordered=True))


def as_objective(
    model: AbstractModel, stream: StreamTask | None
) -> Callable[[AbstractModel], Array]:
    """The mean loss of a replay with those arguments. Raises if that has no derivatives."""
    if stream is None:
        raise ValueError('objective = "replay" needs a table [replay]')

    arguments = stream.for_tuning() | {"keep_rows": False, "test": None}

    def loss_on_the_stream(model: AbstractModel) -> Any:
        return replay(model, **arguments).loss

    jax.eval_shape(jax.grad(lambda eta: loss_on_the_stream(model.replace(eta=eta))), 1.0)
    return loss_on_the_stream
