"""The model of a sweep from which cells were selected, as by `grid.sel(eta=0.5)`."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.configured import expose_fields
from .._core.fields import declared_fields, with_fields, write
from .._core.functions import as_pytree
from .._core.model import AbstractModel
from .._jobs.grid import axis_labels
from .._results.placeholders import MissingFunction, MissingModel, as_setting

if TYPE_CHECKING:
    import xarray

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"


def selected_model(sweep: Mapping[str, Any], data: "xarray.Dataset") -> AbstractModel:
    """The sweep's model, with the value of each axis of which `data` has only one left.

    `sweep` describes the call. Its "over" lists the values of the axes that are no real fields.
    """
    model, listed, real = sweep["model"], {}, {}
    for name in sweep["axes"]:
        if name in sweep["over"] and name.partition(".")[0] not in _field_names(model):
            continue  # a keyword of the swept function, such as N
        if name not in data.variables or not data[name].size:
            raise ValueError(
                f"its axis {name} was dropped, renamed or averaged away, so the model's {name} is "
                f"unknown. Select with .sel({name}=…) without drop=True, or read the numbers alone "
                "with load"
            )
        label, *others = dict.fromkeys(data[name].values.ravel().tolist())
        if others:
            continue
        if name in sweep["over"]:
            listed[name] = _value_with_label(label, name, sweep["over"][name])
        elif isinstance(label, int | float):
            real[name] = jnp.asarray(label, float)
        else:
            raise ValueError(f"its {name} was relabelled as {label!r}, which is no number")
    if isinstance(model, MissingModel):
        model, listed = _with_user_fields(model, listed)
    # These are the steps by which the sweep made the model of that cell.
    return write(expose_fields(model.replace(**listed) if listed else model, real), real)


def _field_names(model: AbstractModel) -> set[str]:
    if isinstance(model, MissingModel):
        return {*declared_fields(AbstractModel), *model._numbers, *dict(model._settings)}
    return set(declared_fields(type(model)))


def _value_with_label(label: object, name: str, values: Sequence[object]) -> Any:
    """The one among an axis's values that has this label."""
    labels = axis_labels(values).tolist()
    found = [x for x, tag in zip(values, labels, strict=True) if _fits(label, x, tag)]
    if not found:
        raise ValueError(f"its {name} is {label!r}, which was none of the sweep's values {labels}")
    if any(not _are_equal(x, found[0]) for x in found):
        raise ValueError(
            f"{len(found)} different values of its axis {name} have the label {label!r}, so the "
            "selected one is unknown; save the whole sweep, and use replace on its model"
        )
    return as_pytree(name, found[0]) if isinstance(found[0], MissingFunction) else found[0]


def _fits(label: object, value: object, value_label: object) -> bool:
    """Whether the sweep may have given `label` to the value that was loaded as `value`."""
    if not isinstance(label, str):
        return label == value_label
    if not isinstance(value, MissingFunction):
        return _words(label) == _words(str(value_label))
    # The label is the repr of a user's module, which may show more or less than its numbers.
    printed = re.findall(rf"(\w+)=({_NUMBER})[,\s)]", label)
    return label.partition("(")[0] == value.name and all(
        any(float(text) == number for other, text in printed if other == key)
        for key, number in value._numbers.items()
        if key in dict(printed) and isinstance(number, int | float)
    )


def _words(label: str) -> list[float | str]:
    """A label's names and numbers. Loading changes the rest, as from a list to a tuple."""
    label = re.sub(r"dtype=\w+|weak_type=\w+|\b[Aa]rray\b|np\.\w+", "", label)
    return [float(x) if x else word for x, word in re.findall(rf"({_NUMBER})|([\w+-]+)", label)]


def _are_equal(first: object, second: object) -> bool:
    (leaves, structure), (others, other) = map(jax.tree.flatten, (first, second))
    return structure == other and all(map(np.array_equal, leaves, others))


def _with_user_fields(
    model: MissingModel, listed: dict[str, object]
) -> tuple[MissingModel, dict[str, object]]:
    """Sets the fields that a user's learner has added, and returns the values that remain.

    The learner's placeholder keeps static fields in `_settings`, and the others in `_numbers`.
    """
    settings, numbers = dict(model._settings), dict(model._numbers)
    for name in listed.keys() & settings.keys():
        settings[name] = as_setting(listed[name])
    for name in listed.keys() & numbers.keys():
        numbers[name] = as_pytree(name, listed[name])
    sizes = tuple(listed.get(name, size) for name, size in zip("KM", model.sizes, strict=True))
    return (
        with_fields(model, _numbers=numbers, _settings=tuple(settings.items()), sizes=sizes),
        {k: x for k, x in listed.items() if k not in settings | numbers},
    )
