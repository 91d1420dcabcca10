"""Tells whether a model learns from a stream as the model of a `Replay` did."""

from collections.abc import Collection

import jax
import numpy as np

from .._core.authorship import is_trusted
from .._core.functions import Missing
from .._core.model import AbstractModel
from .._core.settings import describe_without
from .._core.timeline import value_at
from .._results.replayed import Replay, world_fields

LEARNING_FIELDS = {"eta", "gamma", "optimizer"}  # with which every learner learns
_TIMES = 8  # at which two functions of α are compared


def learns_as_replayed(model: AbstractModel, result: Replay, over: Collection[str] = ()) -> bool:
    """Whether both learn in the same way, but for the fields in `over`."""
    replayed, free = result.model, set(map(_field_of, over))
    if model is replayed:
        return True
    if model.shape[0] != replayed.shape[0]:
        return False
    if is_trusted(model) and not isinstance(replayed, Missing):
        left_out = world_fields(model) | free
        # A saved function is its name in angle brackets.
        texts = (describe_without(x, left_out) for x in (model, replayed))
        if len({text.replace("<", "").replace(">", "") for text in texts}) > 1:
            return False
        fields = {_field_of(path) for path in model.schedules()} - left_out
    else:  # nothing tells which of a user's own fields describe the world
        fields = LEARNING_FIELDS - free
        ours, theirs = (
            {path: x for path, x in each.parameters().items() if _field_of(path) in fields}
            for each in (model, replayed)
        )
        if ours.keys() != theirs.keys() or not all(np.allclose(ours[k], theirs[k]) for k in ours):
            return False
    return _have_same_schedules(model, result, fields)


def _have_same_schedules(model: AbstractModel, result: Replay, fields: Collection[str]) -> bool:
    """Compares values, since every lambda has the same name. A file keeps none to compare."""
    alphas = (np.arange(_TIMES) + 1 / 2) / _TIMES * int(result.bookmark.visited) / result.N
    replayed = result.model.schedules()
    for path, (ours, _) in model.schedules().items():
        if _field_of(path) not in fields or path not in replayed:
            continue
        theirs = replayed[path][0]
        if ours is theirs or _is_lost(ours) or _is_lost(theirs):
            continue
        if not all(np.allclose(value_at(ours, x), value_at(theirs, x), atol=0) for x in alphas):
            return False
    return True


def _is_lost(schedule: object) -> bool:
    """Whether the schedule is, or holds, a placeholder for a user's function."""
    parts = jax.tree.leaves(schedule, is_leaf=lambda x: isinstance(x, Missing))
    return any(isinstance(x, Missing) for x in parts)


def _field_of(path: str) -> str:
    return path.partition(".")[0]
