"""Models and results as JSON, with their large arrays kept apart. `kinds.py` has the names."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._base.label_types import LabelText, restore_label
from .._core.functions import Name, Zero
from .._core.model import AbstractModel
from . import kinds
from .migrations import Json
from .placeholders import placeholder_for

type Numbers = np.ndarray | np.generic | jax.Array

_NUMERIC = "bool", "int", "uint", "float", "complex"


def inline(array: Numbers) -> Json:
    """Writes an array into the JSON itself. JSON has no NaN, so such arrays go as exact text."""
    array = np.asarray(array)
    values = array if np.isfinite(array).all() and array.dtype.kind != "c" else array.astype(str)
    return {"array": values.tolist(), "dtype": array.dtype.name}


def encode(value: object, store: Callable[[Numbers], Json] = inline) -> Json:
    """Converts to JSON data. `store` encodes each array, but a model's are always inline."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return store(value) if str(value.dtype).startswith(_NUMERIC) else repr(value)
    if isinstance(value, Zero):
        return {"zero": value}
    if isinstance(value, Name):
        return {"name": value}
    if isinstance(value, LabelText):
        return dict(value.record)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return {"dict": {str(key): encode(x, store) for key, x in value.items()}}
    if kind := kinds.kind_of(value):
        store = inline if isinstance(value, AbstractModel) else store
        fields = {name: encode(x, store) for name, x in kind.take_apart(value).items()}
        return {"type": kind.name, **fields}
    # A user's named tuple is an object like any other.
    if isinstance(value, tuple | list | range) and type(value) in (tuple, list, range):
        return [encode(x, store) for x in value]
    return encode(placeholder_for(value), store)


def decode(data: Json, fetch: Callable[[str], np.ndarray]) -> object:
    """Undoes `encode`. `fetch` gives the array that was stored under a name."""
    match data:
        case list():
            return tuple(decode(x, fetch) for x in data)
        case {"type": str(name), **fields}:
            kind = kinds.by_name()[name]
            return kind.put_together({field: decode(x, fetch) for field, x in fields.items()})
        case {"dict": dict(entries)}:
            return {key: decode(x, fetch) for key, x in entries.items()}
        case {"array": values, "dtype": str(dtype)}:
            return jnp.asarray(np.array(values, dtype))
        case {"variable": str(name)}:
            return jnp.asarray(fetch(name))
        case {"zero": _}:
            return Zero()
        case {"name": str(name)}:
            return Name(name)
        case {"label": str(kind), "text": str(text)}:
            return restore_label(kind, text)
        case dict():
            raise ValueError(f"no value has the keys {list(data)}")
    return data
