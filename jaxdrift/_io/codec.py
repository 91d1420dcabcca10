"""Models and results as JSON, with their large arrays kept apart.

The names of the types below and of their fields are the file format. Whoever renames one raises
`FORMAT` and teaches `decode` the old name. A new field needs only a default.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import schedules
from .._models.base import AbstractModel
from .._models.fields import leaves_by_path
from .._models.functions import Function, Name, Zero, describe, name_of
from .._models.lvq import LVQ
from .._models.rules import RSLVQ
from .._models.scm import SCM
from .._models.state import RandomStart, State, StateAt
from .._models.timeline import Switch
from .._results.axes import observable_dims
from .._results.curve import Curve
from .._results.fit import Fit
from .._results.fixed_point import FixedPoint
from .._results.fluctuations import Fluctuations
from .._results.moments import Moments, Statistic
from .._results.number import Number
from .._results.optimum import History, Optimum, Search
from .._results.runs import Paused, Resume, Runs, Stream
from .._results.schedule_optimum import ScheduleOptimum
from .._simulation.overlap_step import Overlaps
from .._simulation.weights import Weights
from .placeholders import MissingFunction, MissingModel

FORMAT = 1
_NUMERIC = "bool", "int", "uint", "float", "complex"

_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(LVQ, SCM, RSLVQ, Switch, schedules.Linear, schedules.Steps, schedules.Periodic),
        *(State, StateAt, RandomStart, Paused, Resume, Overlaps, Weights),
        *(Curve, FixedPoint, Fluctuations, Runs, Moments, Statistic, Stream, Number),
        *(Optimum, ScheduleOptimum, Fit, History, Search, MissingFunction, MissingModel),
    )
}


def inline(array: Any) -> Any:
    """An array in the JSON itself. Text is exact, and JSON has no NaN."""
    array = np.asarray(array)
    values = array if np.isfinite(array).all() and array.dtype.kind != "c" else array.astype(str)
    return {"array": values.tolist(), "dtype": array.dtype.name}


def encode(value: Any, store: Callable[[Any], Any] = inline) -> Any:
    """`store` says what stands for an array. Those of a model are always inline."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return store(value) if str(value.dtype).startswith(_NUMERIC) else repr(value)
    if isinstance(value, Zero | Name):
        return {type(value).__name__.lower(): value}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return {"dict": {str(key): encode(x, store) for key, x in value.items()}}
    if type(value) in (tuple, list, range):
        return [encode(x, store) for x in value]
    if isinstance(value, State) and type(value) is not StateAt:
        value = State(value.R, value.Q, **value.extras)
    if _TYPES.get(type(value).__name__) is not type(value):
        value = _placeholder(value)
    store = inline if isinstance(value, AbstractModel) else store
    fields = {name: encode(getattr(value, name), store) for name in _field_names(type(value))}
    return {"type": type(value).__name__, **fields}


def decode(data: Any, fetch: Callable[[str], Any]) -> Any:
    """`fetch` gives the array that was stored under a name."""
    if isinstance(data, list):
        return tuple(decode(x, fetch) for x in data)
    if not isinstance(data, dict):
        return data
    if "type" not in data:
        return _leaf(data, fetch)
    kind = _TYPES[data["type"]]
    fields = {name: decode(x, fetch) for name, x in data.items() if name != "type"}
    if not dataclasses.is_dataclass(kind):
        return kind(**fields)
    # No constructor runs: a batch of models, or that of a failed optimum, would not pass it.
    module = object.__new__(kind)  # pyright: ignore[reportArgumentType]
    for field in dataclasses.fields(kind):
        known = field.name in fields or field.default is dataclasses.MISSING
        object.__setattr__(module, field.name, fields[field.name] if known else field.default)
    return module


def _leaf(data: dict[str, Any], fetch: Callable[[str], Any]) -> Any:
    if "dict" in data:
        return {key: decode(x, fetch) for key, x in data["dict"].items()}
    if "array" in data:
        return jnp.asarray(np.array(data["array"], data["dtype"]))
    if "variable" in data:
        return jnp.asarray(fetch(data["variable"]))
    return Zero() if "zero" in data else Name(data["name"])


def _field_names(kind: Any) -> list[str]:
    return (
        [f.name for f in dataclasses.fields(kind)]
        if dataclasses.is_dataclass(kind)
        else kind._fields
    )


def _placeholder(value: Any) -> Any:
    if isinstance(value, Function) or jax.tree_util.all_leaves([value]):
        return MissingFunction({}, name_of(getattr(value, "fn", value)))
    if not isinstance(value, AbstractModel):
        return MissingFunction(leaves_by_path(value), type(value).__name__)
    shared = {field.name: getattr(value, field.name) for field in dataclasses.fields(AbstractModel)}
    own = [field for field in dataclasses.fields(value) if field.name not in shared]
    settings = {f.name: getattr(value, f.name) for f in own if f.metadata.get("static")}
    texts = (
        (k, x if isinstance(x, int | float | str) else describe(x)) for k, x in settings.items()
    )
    model = object.__new__(MissingModel)
    for name, x in (
        shared
        | {"name": type(value).__name__, "sizes": value.shape}
        | {"traits": (value.exchangeable, tuple(observable_dims(value).items()), tuple(texts))}
        | {"_numbers": {f.name: getattr(value, f.name) for f in own if f.name not in settings}}
    ).items():
        object.__setattr__(model, name, x)
    return model
