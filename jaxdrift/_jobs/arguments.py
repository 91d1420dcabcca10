"""A call's arguments as readable text, which a checkpoint stores and compares on resuming."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from .._core.fields import declared
from .._core.functions import Function, name_of
from .._core.model import AbstractModel
from .._core.settings import is_left_out
from .._jax.fingerprint import fingerprint

_SPELT_OUT = 10**4  # numbers; a larger array is replaced by its digest
# Relative tolerances: NumPy versions round a grid differently, and a start may come from a solver.
_ROUNDING, _SOLVED = 1e-14, 1e-8


def written(**arguments: Any) -> dict[str, str]:
    """The arguments as JSON, by dotted name. None is left out, so new options change nothing."""
    return {
        name: json.dumps(x) for key, value in arguments.items() for name, x in _flat(key, value)
    }


def differences(saved: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    found = []
    for name in {**current, **saved}:
        old, new = (json.loads(side.get(name, '"not given"')) for side in (saved, current))
        if saved.get(name) != current.get(name) and (difference := _difference(name, old, new)):
            found.append(difference)
    return found


def _difference(name: str, old: Any, new: Any) -> str | None:
    before, after = np.asarray(old), np.asarray(new)
    if before.shape == after.shape and {before.dtype.kind, after.dtype.kind} <= {"i", "f"}:
        same = before == after
        if "f" in (before.dtype.kind, after.dtype.kind):
            tolerance = _SOLVED if name.startswith("start.") else _ROUNDING
            size = abs(after).max(initial=0) if name.startswith("start.") else abs(after)
            same |= abs(before - after) <= tolerance * size
        if same.all():
            return None
        index = tuple(np.argwhere(~same)[0].tolist())
        name, old, new = f"{name}{list(index) or ''}", before[index].item(), after[index].item()
    return f"{name} is {_brief(new)} here and {_brief(old)} there"


def _brief(value: Any) -> str:
    return f"an array of shape {np.shape(value)}" if np.size(value) > 6 else str(value)


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if value is None:
        return
    if isinstance(value, str | bool):
        yield name, value
    elif isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _flat(name, jax.random.key_data(value))
    elif _is_numbers(value):
        array = np.asarray(value)
        large = array.size > _SPELT_OUT or array.dtype.kind not in "biuf"
        yield name, f"{array.shape}, digest {fingerprint(array)[:32]}" if large else array.tolist()
    elif isinstance(value, functools.partial):
        yield from _flat(name, value.func)
        yield from _parts(name, {**dict(enumerate(value.args)), **value.keywords})
    elif isinstance(value, Mapping):
        yield from _parts(name, value)
    elif isinstance(value, list | tuple):
        keys = getattr(value, "_fields", range(len(value)))
        yield from _parts(name, dict(zip(keys, value, strict=True)))
    elif isinstance(value, Function):
        yield name, name_of(value.fn)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        if callable(value) or isinstance(value, AbstractModel):
            yield name, type(value).__name__
        parts = {key: (f, getattr(value, f.name)) for key, f in declared(type(value)).items()}
        yield from _parts(name, {key: x for key, (f, x) in parts.items() if not is_left_out(f, x)})
    else:
        yield name, name_of(value) if callable(value) else re.sub(r" at 0x\w+", "", repr(value))


def _parts(name: str, parts: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in parts.items():
        yield from _flat(f"{name}.{key}", value)


def _is_numbers(value: Any) -> bool:
    if type(value) in (list, tuple, range):
        return len(value) > 0 and all(isinstance(x, Real) for x in value)
    return isinstance(value, Real) or (hasattr(value, "__array__") and not isinstance(value, type))
