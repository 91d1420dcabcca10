"""A model's fields: their checks, their dotted paths, and their values at a given time."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._checks import NONNEGATIVE, Range, choice, integer, is_traced
from . import fields
from .fields import optional, real
from .functions import Function, Zero, as_pytree, user_function
from .state import show
from .timeline import AbstractSchedule, Switch, Timeline, value_at


class AbstractConfigured(eqx.Module):
    eta: Any = real(NONNEGATIVE)
    delta: Any = real(NONNEGATIVE, default=0, kw_only=True)
    gamma: Any = real(NONNEGATIVE, default=0, kw_only=True)
    switches: tuple[Switch, ...] = optional(())
    # The resolution of the quadrature, where averages have no closed form.
    order: int | None = optional(None, static=True)

    # Equinox would make a pytree of each method looked up, which costs more than the checks do.
    __getattribute__ = object.__getattribute__

    def __check_init__(self) -> None:
        """Runs after any `__init__`, and turns what that stored into checked leaves."""
        if not isinstance(self.switches, list | tuple) or not all(
            isinstance(switch, Switch) for switch in self.switches
        ):
            raise TypeError(f"switches must be a list of jaxdrift.Switch, got {self.switches!r}")
        object.__setattr__(self, "switches", tuple(self.switches))
        if self.order is not None:
            object.__setattr__(self, "order", integer("order", self.order, 2, 512))
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.metadata.get("static") or isinstance(value, Zero) or _is_leaf(value):
                continue
            if "range" not in field.metadata:
                value = as_pytree(name, value)
            elif field.metadata.get("several") and value is not None:
                value = tuple(self.number(f"{name}.{i}", v) for i, v in enumerate(value))
            elif value is not None or field.default is not None:
                value = self.number(name, value)
            object.__setattr__(self, name, value)
        self.check_values()

    def check_values(self) -> None:
        """Raises for a concrete number, or a schedule of known shape, that is out of range."""
        known = {
            path: s for path, s in self.schedules().items() if isinstance(s[0], AbstractSchedule)
        }
        Timeline(known, (), False).check(0, 0)
        for path, value in fields.leaves_by_path(self).items():
            field = self.__dataclass_fields__.get(path)
            single = field is not None and "range" in field.metadata
            if single or not is_traced(value):
                fields.range_at(self, path).array(path, value, () if single else np.shape(value))

    def at(self, alpha: Any) -> Self:
        """The constant model with the values that hold at that α, and no switches."""
        schedules = self.schedules()
        if not schedules and not self.switches:
            return self
        values: dict[str, Any] = {"switches": ()}
        for path, (schedule, allowed) in schedules.items():
            value = value_at(schedule, alpha)
            if not isinstance(schedule, AbstractSchedule):
                # It may leave its range between the times at which it was checked.
                value = allowed.snapped(value)
                value *= jnp.where(allowed.holds(value), 1, jnp.nan)
            values[path] = value
        return fields.with_values(self, values)

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.schedules(), self.switches, self._reads_alpha())

    def _reads_alpha(self) -> bool:
        """Whether its methods depend on α other than through its schedules."""
        return False

    def is_schedulable(self, path: str) -> bool:
        field = self.__dataclass_fields__[path.partition(".")[0]]
        return "range" in field.metadata or field.name == path

    def schedules(self) -> dict[str, tuple[Any, Range]]:
        """By dotted path, each with the range of its values."""
        found = {}
        for name, field in self.__dataclass_fields__.items():
            value = getattr(self, name, None)
            if "range" in field.metadata or isinstance(value, AbstractSchedule):
                several = isinstance(value, tuple)
                for i, one in enumerate(value if several else [value]):
                    if callable(one):
                        found[f"{name}.{i}" if several else name] = one, fields.range_at(self, name)
        return found

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. A name may be a dotted path, such as "rule.softness"."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        inner = {}
        for path, value in changes.items():
            name, _, index = path.partition(".")
            old = values.get(name)
            if path in values:
                values[path] = value
            elif isinstance(old, tuple) and index in map(str, range(len(old))):
                values[name] = fields.with_entry(old, index, value)
            else:
                inner[path] = value
        model = type(self)(**values)
        for path, value in inner.items():
            known = {**values, **model.parameters(), **dict.fromkeys(fields.scalar_paths(model))}
            old = fields.read(model, choice(f"a field of {type(self).__name__}", path, known))
            inner[path] = jnp.asarray(fields.range_at(model, path).array(path, value, old.shape))
        if inner:
            (model := model.with_leaves(inner)).check_values()
        return model

    def with_leaves(self, values: dict[str, Any]) -> Self:
        """`replace` for real-valued fields, without checks or conversion."""
        return fields.write(self, values) if values else self

    def in_full_precision(self) -> Self:
        """The model with float64 leaves, whatever a `jax.tree.map` has made of them."""
        if all(map(_is_leaf, jax.tree.leaves(self))):
            return self
        return jax.tree.map(lambda x: jnp.asarray(x, float), self)

    def exposing(self, paths: Iterable[str]) -> Self:
        """The same model, in which those of the fields that are known to be off can vary."""
        off = [path for path in paths if isinstance(getattr(self, str(path), None), Zero)]
        return fields.with_fields(self, **dict.fromkeys(off, jnp.zeros(()))) if off else self

    def parameters(self) -> dict[str, Array]:
        """The real-valued leaves by dotted path."""
        return fields.leaves_by_path(self)

    def paths(self) -> list[str]:
        """The dotted path of every single number, which verbs can vary."""
        return fields.scalar_paths(self)

    def value(self, path: str) -> Array:
        return fields.read(self, path)

    def settings(self) -> dict[str, Any]:
        """The fields that are no numbers, by name."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if not eqx.is_array(getattr(self, field.name)) and not field.metadata.get("several")
        }

    def described(self) -> dict[str, Any]:
        """Every field by dotted path: numbers as floats or lists, and anything else as it is."""
        settings = self.settings()
        numbers = {
            path: np.asarray(x).tolist()
            for path, x in self.parameters().items()
            if path.partition(".")[0] not in settings
        }
        return numbers | settings | {path: s for path, (s, _) in self.schedules().items()}

    def range(self, path: str) -> Range:
        return fields.range_at(self, path)

    def number(self, path: str, value: Any) -> Any:
        """`value` as that field's checked leaf or schedule."""
        if isinstance(value, AbstractSchedule | Function):
            return value
        if callable(value):
            return user_function(path, value, "of α", (), np.ones(1), finite=False)
        return jnp.asarray(fields.range_at(self, path).scalar(path, value))

    def valid(self, t0: Any = 0.0, t1: Any = 0.0) -> Bool[Array, ""]:
        """Whether every field is in its range: the traced twin of `check_values`."""
        holds = [
            jnp.all(fields.range_at(self, path).holds(x)) for path, x in self.parameters().items()
        ]
        return functools.reduce(jnp.logical_and, holds, self.timeline.valid(t0, t1))

    def __repr__(self) -> str:
        def text(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({', '.join(map(text, value))}{',' * (len(value) == 1)})"
            return " ".join(show(value).split())

        shown = (
            f"{f.name}={text(getattr(self, f.name))}"
            for f in sorted(dataclasses.fields(self), key=lambda f: "hidden" in f.metadata)
            if not is_left_out(f, getattr(self, f.name))
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _is_leaf(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.dtype == float and not value.weak_type


def is_left_out(field: dataclasses.Field, value: Any) -> bool:
    """Whether it is an optional field that was not given."""
    plain = value is None or isinstance(value, Zero) or (isinstance(value, tuple) and not value)
    return plain and "hidden" in field.metadata and value == field.metadata["hidden"]
