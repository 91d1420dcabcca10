"""A call's arguments as readable text, by which a checkpoint tells its own call from another.

Released checkpoints hold these names and texts. If the spelling of an argument changes, they are
refused as another call's.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from numbers import Real

import jax
import numpy as np

from .._core.fields import declared_fields
from .._core.functions import Function, name_of
from .._core.model import AbstractModel
from .._core.settings import is_left_out
from .._jax.fingerprint import fingerprint

# Each argument as JSON, by its dotted name.
type Arguments = dict[str, str]

# A larger array is replaced by its digest, to keep the header small.
_MOST_NUMBERS = 10**4
# A message gives only the shape of a larger array.
_MOST_NUMBERS_SHOWN = 6
# Versions of NumPy round a grid differently, by this share of each value.
_GRID_TOLERANCE = 1e-14
# A start may come from a solver, and so differ by this share of its largest value.
_START_TOLERANCE = 1e-8


def spell_out(**arguments: object) -> Arguments:
    """The arguments as text. None is left out, so that a new option changes nothing."""
    return {
        name: json.dumps(leaf)
        for key, value in arguments.items()
        for name, leaf in _flatten(key, value)
    }


def follow_renaming(saved: Arguments, current: Arguments) -> Arguments:
    """`saved` with the current names, if the names that only one side has hold the same values.

    An upgrade may force a user to rename a field of a learner, as when `spectrum` became ours.
    """
    gone = {name: text for name, text in saved.items() if name not in current}
    new = {name: text for name, text in current.items() if name not in saved}
    if sorted(gone.values()) != sorted(new.values()):
        return saved
    return {name: text for name, text in saved.items() if name not in gone} | new


def list_differences(saved: Arguments, current: Arguments) -> list[str]:
    """A phrase for each argument that differs by more than rounding."""
    differences = []
    for name in current | saved:
        old, new = (json.loads(side.get(name, '"not given"')) for side in (saved, current))
        if saved.get(name) != current.get(name) and (phrase := _difference(name, old, new)):
            differences.append(phrase)
    return differences


def _difference(name: str, old: object, new: object) -> str | None:
    before, after = np.asarray(old), np.asarray(new)
    kinds = {before.dtype.kind, after.dtype.kind}
    if before.shape == after.shape and kinds <= {"i", "f"}:
        if "f" not in kinds:
            allowed = 0
        elif name.startswith("start."):
            allowed = _START_TOLERANCE * abs(after).max(initial=0)
        else:
            allowed = _GRID_TOLERANCE * abs(after)
        same = (before == after) | (abs(before - after) <= allowed)
        if same.all():
            return None
        index = tuple(np.argwhere(~same)[0].tolist())
        name, old, new = f"{name}{list(index) or ''}", before[index].item(), after[index].item()
    return f"{name} is {_abbreviate(new)} here and {_abbreviate(old)} there"


def _abbreviate(value: object) -> str:
    array = np.asarray(value)
    return f"an array of shape {array.shape}" if array.size > _MOST_NUMBERS_SHOWN else str(value)


def _flatten(name: str, value: object) -> Iterator[tuple[str, object]]:
    """The texts and numbers within a value, each with its dotted name."""
    if value is None:
        return
    if isinstance(value, str | bool):
        yield name, value
    elif isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _flatten(name, jax.random.key_data(value))
    elif _is_numbers(value):
        array = np.asarray(value)
        if array.size > _MOST_NUMBERS or array.dtype.kind not in "biuf":
            yield name, f"{array.shape}, digest {fingerprint(array)[:32]}"
        else:
            yield name, array.tolist()
    elif isinstance(value, functools.partial):
        yield from _flatten(name, value.func)
        yield from _flatten(name, {**dict(enumerate(value.args)), **value.keywords})
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _flatten(f"{name}.{key}", part)
    elif isinstance(value, list | tuple):
        keys = getattr(value, "_fields", range(len(value)))
        yield from _flatten(name, dict(zip(keys, value, strict=True)))
    elif isinstance(value, Function):
        yield name, name_of(value.fn)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        if callable(value) or isinstance(value, AbstractModel):
            yield name, type(value).__name__
        for key, field in declared_fields(type(value)).items():
            if not is_left_out(field, part := getattr(value, field.name)):
                yield from _flatten(f"{name}.{key}", part)
    else:
        yield name, name_of(value) if callable(value) else re.sub(r" at 0x\w+", "", repr(value))


def _is_numbers(value: object) -> bool:
    if isinstance(value, list | tuple | range) and type(value) in (list, tuple, range):
        return len(value) > 0 and all(isinstance(x, Real) for x in value)
    return isinstance(value, Real) or (hasattr(value, "__array__") and not isinstance(value, type))
