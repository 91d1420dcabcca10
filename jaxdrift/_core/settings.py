"""The fields of a model or of one of its parts: their checks, dotted paths and schedules."""

import dataclasses
import difflib
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import (
    FINITE,
    Condition,
    Range,
    array_module,
    choice,
    is_traced,
    numbers,
    require,
)
from . import fields
from .functions import Function, Name, Zero, as_pytree, user_function
from .state import show
from .timeline import AbstractSchedule, Requirement, Timeline


class AbstractSettings(eqx.Module):
    # Equinox would make a pytree of each method looked up, which costs more than the checks do.
    __getattribute__ = object.__getattribute__

    def __check_init__(self) -> None:
        """Runs after any `__init__`, and turns what that stored into checked leaves."""
        for name, field in fields.declared_fields(type(self)).items():
            value = getattr(self, field.name)
            if field.metadata.get("static") or isinstance(value, Zero) or is_leaf(value):
                continue
            if "range" not in field.metadata:
                value = as_pytree(name, value)
            elif field.metadata.get("several") and isinstance(value, tuple | list):
                value = tuple(self.number(f"{name}.{i}", v) for i, v in enumerate(value))
            elif fields.is_matrix(field, value):
                value = numbers(name, value)
                value = jnp.asarray(FINITE.array(name, value, value.shape))
            elif value is not None or field.default is not None:
                value = self.number(name, value)
            object.__setattr__(self, field.name, value)
        self.check_values()

    def check_values(self) -> None:
        """Raises for a concrete number, or a schedule of known shape, that is out of range."""
        known = {
            path: s for path, s in self.schedules().items() if isinstance(s[0], AbstractSchedule)
        }
        Timeline(known, (), False).check(0, 0)
        concrete = {}
        for path, value in fields.leaves_by_path(self).items():
            if fields.holds_one_number(self, path, value) and np.shape(value):
                FINITE.scalar(path, value)  # which explains what to do with several
            if not is_traced(value):
                concrete[path] = numbers(path, value)
        require(self._range_conditions(concrete))
        require(requirement.condition(0, 0) for requirement in self._requirements())

    def _range_conditions(self, leaves: Mapping[str, Array | np.ndarray]) -> Iterator[Condition]:
        """Each of these leaves, by its path, is in its field's range."""
        for path, values in leaves.items():
            yield fields.range_at(self, path).condition(path, values)

    def _requirements(self) -> Iterator[Requirement]:
        """Conditions on several numbers at once, beyond the range of each."""
        for part in self._parts().values():
            yield from part._requirements()

    def _parts(self) -> dict[str, "AbstractSettings"]:
        """The fields that hold settings of their own, as a model's optimiser does."""
        values = {name: getattr(self, name, None) for name in fields.declared_fields(type(self))}
        return {name: x for name, x in values.items() if isinstance(x, AbstractSettings)}

    def is_schedulable(self, path: str) -> bool:
        name, _, rest = path.partition(".")
        field = fields.declared_fields(type(self))[name]
        if rest and isinstance(part := getattr(self, field.name), AbstractSettings):
            return part.is_schedulable(rest)
        return ("range" in field.metadata or not rest) and not field.metadata.get("constant")

    def schedules(self) -> dict[str, tuple[Any, Range]]:
        """The schedules by dotted path, each with the range of its values."""
        found = {}
        for name, field in fields.declared_fields(type(self)).items():
            value = getattr(self, field.name, None)
            if "range" in field.metadata or isinstance(value, AbstractSchedule):
                several = isinstance(value, tuple)
                for i, one in enumerate(value if several else [value]):
                    if callable(one):
                        found[f"{name}.{i}" if several else name] = one, fields.range_at(self, name)
            elif isinstance(value, AbstractSettings):
                found |= {f"{name}.{path}": x for path, x in value.schedules().items()}
        return found

    def replace(self, **changes: object) -> Self:
        """A copy with other values. A name may be a dotted path, such as "rule.softness"."""
        kind = type(self)
        values = {name: getattr(self, name) for name in fields.declared_fields(kind)}
        inner, of_parts = {}, {}
        # Whole fields come first, so that a path reaches into the new value.
        for path, value in sorted(changes.items(), key=lambda change: "." in change[0]):
            name, _, rest = path.partition(".")
            old = values.get(name)
            if eqx.is_array(old) and "row" in fields.declared_fields(kind)[name].metadata:
                old = tuple(array_module(old).asarray(old))
            if path in values:
                values[path] = value
            elif isinstance(old, tuple) and rest in map(str, range(len(old))):
                values[name] = fields.with_entry(old, rest, value)
            elif isinstance(old, AbstractSettings):
                of_parts.setdefault(name, {})[rest] = value
            else:
                inner[path] = value
        values |= {name: values[name].replace(**of_part) for name, of_part in of_parts.items()}
        new = self._construct(values)
        for path, value in inner.items():
            known = [*values, *fields.leaves_by_path(new), *fields.scalar_paths(new)]
            old = fields.read(
                new, choice(f"a field of {kind.__name__}", path, dict.fromkeys(known))
            )
            inner[path] = jnp.asarray(fields.range_at(new, path).array(path, value, old.shape))
        if inner:
            (new := fields.write(new, inner)).check_values()
        return new

    def _construct(self, values: dict[str, Any]) -> Self:
        return type(self)(**values)

    def number(self, path: str, value: object) -> Any:
        """`value` as that field's checked leaf or schedule."""
        if isinstance(value, AbstractSchedule | Function):
            return value
        if callable(value):
            return user_function(path, value, "of α", (), np.ones(1), finite=False)
        return jnp.asarray(fields.range_at(self, path).scalar(path, value))

    def __repr__(self) -> str:
        return _describe(self, ())


def describe_without(settings: AbstractSettings, names: Collection[str]) -> str:
    """The `repr` without those fields, unless the class has a `repr` of its own."""
    is_ours = type(settings).__repr__ is AbstractSettings.__repr__
    return _describe(settings, names) if is_ours else repr(settings)


def _describe(settings: AbstractSettings, left_out: Collection[str]) -> str:
    def text(value: object) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(text, value))}{',' * (len(value) == 1)})"
        return " ".join(show(value).split())

    declared = fields.declared_fields(type(settings)).items()
    arguments = (
        f"{name}={text(getattr(settings, name))}"
        for name, field in sorted(declared, key=lambda each: "hidden" in each[1].metadata)
        if name not in left_out and not is_left_out(field, getattr(settings, name))
    )
    return f"{type(settings).__name__}({', '.join(arguments)})"


def is_leaf(value: object) -> bool:
    return isinstance(value, jax.Array) and value.dtype == float and not value.weak_type


def is_left_out(field: dataclasses.Field, value: object) -> bool:
    """Whether the field is optional and has its default, so that `repr` leaves it out."""
    plain = (
        value is None or isinstance(value, Zero | Name) or (isinstance(value, tuple) and not value)
    )
    return plain and "hidden" in field.metadata and value == field.metadata["hidden"]


def check_members(kind: type, contract: type) -> None:
    """Refuses two slips in a subclass of a part's contract that would otherwise go unnoticed."""
    members = [name for name in vars(contract) if not name.startswith("_")]
    annotations = inspect.get_annotations(kind)
    for name, annotation in annotations.items():
        if name in members and "ClassVar" not in str(annotation):
            raise TypeError(
                f"{kind.__name__}.{name} is no field, but a setting; remove its annotation"
            )
    inherited = [name for name in members if name not in vars(kind)]
    for name in vars(kind).keys() - {*members, *annotations}:
        if name[0] != "_" and (close := difflib.get_close_matches(name, inherited, 1, 0.85)):
            raise TypeError(
                f"{kind.__name__} defines {name}, which nothing reads; did you mean {close[0]}? "
                "Begin a helper's name with an underscore"
            )
