"""A user's labelled stream in an experiment: its arguments, and the objective that it gives."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import pandas
from jaxtyping import Array

from .._core.model import AbstractModel
from .._jobs.replay import replay
from .input_files import Labelled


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
    as_text = is_classifier and (_names_text(arguments) or any(map(_merges, tables.values())))
    pairs = {key: (x.X, _as_spelled(x) if as_text else x.y) for key, x in tables.items()}
    converted = {**arguments, **pairs}
    if "data" in pairs:
        del converted["data"]
        converted["X"], converted["y"] = pairs["data"]
    return converted


def _names_text(arguments: Mapping[str, object]) -> bool:
    """Whether the labels that the arguments list, or that their start has learnt, are text."""
    labels = arguments.get("labels", getattr(arguments.get("start"), "labels", None))
    return isinstance(labels, list | tuple) and any(isinstance(x, str) for x in labels)


def _merges(table: Labelled) -> bool:
    """Whether two spellings among the targets stand for one number."""
    return table.spelled is not None and table.spelled.nunique() > table.y.nunique()


def _as_spelled(table: Labelled) -> pandas.Series:
    """The targets as text, ordered by the numbers that they spell."""
    if table.spelled is None:
        return table.y
    order = [text for _, text in sorted(set(zip(table.y, table.spelled, strict=True)))]
    return table.spelled.astype(pandas.CategoricalDtype(order, ordered=True))


def as_objective(
    model: AbstractModel, stream: dict[str, Any] | None
) -> Callable[[AbstractModel], Array]:
    """The mean loss of a replay with those arguments. Raises if that has no derivatives."""
    if stream is None:
        raise ValueError('objective = "replay" needs a table [replay]')

    def loss_on_the_stream(model: AbstractModel) -> Any:
        return replay(model, **stream | {"keep_rows": False, "test": None}).loss

    jax.eval_shape(jax.grad(lambda eta: loss_on_the_stream(model.replace(eta=eta))), 1.0)
    return loss_on_the_stream
