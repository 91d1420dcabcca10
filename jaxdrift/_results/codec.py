"""Models and results as JSON, with their large arrays kept apart.

The names of the types below and of their fields are the file format. Whoever renames one raises
`FORMAT` and teaches `decode` the old name. A new field needs a default, and says in its metadata
which "format" it came with: an older release would ignore it, and so load another model.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import schedules
from .._base.input_table import TableNote
from .._core.bands import Bands, Shares, Tracked
from .._core.fields import PARTS, leaves_by_path, stored
from .._core.functions import Function, Name, Zero, describe, name_of
from .._core.layout import Layout
from .._core.model import AbstractModel
from .._core.settings import AbstractSettings
from .._core.state import Hidden, RandomStart, State, StateAt, recast
from .._core.timeline import Switch
from .._optimizers.from_optax import Optax
from .._user_code.symmetry import extra_dims
from . import vocabulary
from .axes import observable_dims
from .carries import BandFactors, Leaps, Overlaps, Weights
from .curve import Curve
from .fitted import Fit
from .fixed_point import FixedPoint
from .moments import Moments, Statistic
from .number import Number
from .optimum import History, Optimum, Search
from .placeholders import MissingFunction, MissingModel
from .replayed import Bookmark, EachRow, Learnt, Replay, Scaling
from .runs import Paused, Resume, Runs, Stream
from .schedule_optimum import ScheduleOptimum
from .spread import Fluctuations

FORMAT = 4
# The models of format 1. Other models, and all their parts, came with format 2.
_FIRST_KINDS = "LVQ", "SCM", "MissingModel"
# The types, and the one name of an activation, that came with format 3.
_SINCE_FORMAT_3 = "Softmax", "Replay", "RMSprop", "linear"
_SINCE_FORMAT_4 = ("Leaps",)
_NUMERIC = "bool", "int", "uint", "float", "complex"


@functools.cache
def _types() -> dict[str, Any]:
    return {
        kind.__name__: kind
        for kind in (
            *vocabulary.models().values(),
            *vocabulary.modules().values(),
            *(Switch, schedules.Linear, schedules.Steps, schedules.Periodic),
            *(Layout, Hidden, State, StateAt, RandomStart, Paused, Resume, Overlaps, Weights),
            *(Bands, Shares, BandFactors, Leaps, Tracked, TableNote),
            *(Curve, FixedPoint, Fluctuations, Runs, Moments, Statistic, Stream, Number),
            *(Replay, Bookmark, EachRow, Learnt, Scaling),
            *(Optimum, ScheduleOptimum, Fit, History, Search, MissingFunction, MissingModel),
        )
    }


def inline(array: Any) -> Any:
    """Writes an array into the JSON itself. JSON has no NaN, so such arrays go as exact text."""
    array = np.asarray(array)
    values = array if np.isfinite(array).all() and array.dtype.kind != "c" else array.astype(str)
    return {"array": values.tolist(), "dtype": array.dtype.name}


def encode(value: Any, store: Callable[[Any], Any] = inline) -> Any:
    """Converts to JSON data. `store` encodes each array, but a model's are always inline."""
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
        value = recast(value, State)
    if _types().get(type(value).__name__) is not type(value):
        value = _placeholder(value)
    store = inline if isinstance(value, AbstractModel) else store
    names = _field_names(value)
    fields = {_key(type(value), name): encode(getattr(value, name), store) for name in names}
    return {"type": type(value).__name__, **fields}


def least_format(data: Any) -> int:
    """The oldest format that can hold what `encode` gave."""
    if isinstance(data, list):
        return max(map(least_format, data), default=1)
    if not isinstance(data, dict) or "array" in data:
        return 1
    kind: Any = _types().get(str(data.get("type")), object)
    fields = getattr(kind, "__dataclass_fields__", {})
    formats = [
        x.metadata.get("format", 1) for name, x in fields.items() if _key(kind, name) in data
    ]
    formats.append(
        1 if kind.__name__ in _FIRST_KINDS or not issubclass(kind, AbstractSettings) else 2
    )
    formats.append(
        3 if data.get("type", data.get("name")) in _SINCE_FORMAT_3 or "optax_state" in data else 1
    )
    formats.append(4 if data.get("type") in _SINCE_FORMAT_4 else 1)
    return max([*formats, *map(least_format, data.values())])


def decode(data: Any, fetch: Callable[[str], Any]) -> Any:
    """`fetch` gives the array that was stored under a name."""
    if isinstance(data, list):
        return tuple(decode(x, fetch) for x in data)
    if not isinstance(data, dict):
        return data
    if "type" not in data:
        return _leaf(data, fetch)
    kind = _types()[data["type"]]
    fields = {name: decode(x, fetch) for name, x in data.items() if name != "type"}
    if not dataclasses.is_dataclass(kind):
        return kind(**fields)
    # No constructor runs: a batch of models, or that of a failed optimum, would not pass it.
    module = object.__new__(kind)  # pyright: ignore[reportArgumentType]
    for field in dataclasses.fields(kind):
        key = _key(kind, field.name)
        known = key in fields or field.default is dataclasses.MISSING
        object.__setattr__(module, field.name, fields[key] if known else field.default)
    return module


def _key(kind: Any, name: str) -> str:
    """The name under which files hold that field."""
    if kind is Moments:
        return name.removeprefix("_")
    return f"_given_{name}" if issubclass(kind, AbstractModel) and name in PARTS else name


def _leaf(data: dict[str, Any], fetch: Callable[[str], Any]) -> Any:
    if "dict" in data:
        return {key: decode(x, fetch) for key, x in data["dict"].items()}
    if "array" in data:
        return jnp.asarray(np.array(data["array"], data["dtype"]))
    if "variable" in data:
        return jnp.asarray(fetch(data["variable"]))
    return Zero() if "zero" in data else Name(data["name"])


def _field_names(value: Any) -> list[str]:
    """The fields to write. One from a later format is left out while it has its default."""
    if not dataclasses.is_dataclass(value):
        unused = {name for name in value._field_defaults if getattr(value, name) is None}
        return [name for name in value._fields if name not in unused]

    def is_unused(field: dataclasses.Field) -> bool:
        content = getattr(value, field.name)
        return (
            "format" in field.metadata
            and isinstance(content, str | Zero | None)
            and content == field.default
        )

    return [field.name for field in stored(value) if not is_unused(field)]


def _placeholder(value: Any) -> Any:
    if isinstance(value, Function) or jax.tree_util.all_leaves([value]):
        return MissingFunction({}, name_of(getattr(value, "fn", value)))
    if isinstance(value, Optax):
        statics = {name: Name(describe(x)) for name, x in value.static_keywords().items()}
        return MissingFunction(leaves_by_path(value) | statics, value.name)
    if not isinstance(value, AbstractModel):
        return MissingFunction(leaves_by_path(value), type(value).__name__)
    shared = {field.name: getattr(value, field.name) for field in dataclasses.fields(AbstractModel)}
    added = [field for field in dataclasses.fields(value) if field.name not in shared]
    settings = {f.name: getattr(value, f.name) for f in added if f.metadata.get("static")}
    texts = (
        (k, x if isinstance(x, int | float | str) else describe(x)) for k, x in settings.items()
    )
    model, dims = object.__new__(MissingModel), extra_dims(value) | observable_dims(value)
    for name, x in (
        shared
        | {"name": type(value).__name__, "sizes": value.shape}
        | {"traits": (value.exchangeable, tuple(dims.items()), tuple(texts))}
        | {"_numbers": {f.name: getattr(value, f.name) for f in added if f.name not in settings}}
    ).items():
        object.__setattr__(model, name, x)
    return model
