"""The fields that every model has, and their values at a given time."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._checks import NONNEGATIVE, Range, integer
from . import fields, overlap_matrices
from .fields import optional, part_of_a_model, real
from .functions import Name, Zero
from .optimizer import check_optimizer
from .parts import check_drift, check_spectrum, check_tasks, drift_from
from .settings import AbstractSettings, is_leaf, is_left_out
from .timeline import AbstractSchedule, Requirement, Switch, Timeline, value_at

_ModuleType: Any = type(eqx.Module)


class _TakesParts(_ModuleType):
    """Lets a model take the keywords of its parts, also if its own `__init__` does not."""

    def __call__(cls, *args: Any, **keywords: Any) -> Any:  # pyright: ignore[reportSelfClsParameterName]
        parts, arguments = fields.parts_of(cls), _arguments(cls)
        # `replace` passes the old parts under the names that hold them. A new value comes first,
        # and a class that knows nothing of a part is not bothered with its default.
        for held in fields.held_parts(cls).keys() & keywords.keys():
            name, old = fields.held_parts(cls)[held], keywords.pop(held)
            if name in parts and (arguments.get(name) or not is_left_out(parts[name], old)):
                keywords.setdefault(name, old)
        unknown = {k: keywords.pop(k) for k in parts.keys() & keywords.keys() - arguments.keys()}
        model = super().__call__(*args, **keywords)
        if unknown := {k: x for k, x in unknown.items() if x is not fields.given(model, k)}:
            model = fields.with_fields(model, **unknown)
            for kind in AbstractConfigured, AbstractSettings:
                vars(kind)["__check_init__"](model)
        return model

    @property
    def __signature__(cls) -> inspect.Signature:  # pyright: ignore[reportSelfClsParameterName]
        """With the parts under the names that users know."""
        known = {field.name: name for name, field in fields.declared(cls).items()}
        own = list(inspect.signature(cls.__init__).parameters.values())[1:]
        shown = (x for x in own if x.name in known or x.name not in cls.__dataclass_fields__)
        return inspect.Signature([x.replace(name=known.get(x.name, x.name)) for x in shown])


@functools.cache
def _arguments(kind: type) -> dict[str, bool]:
    """Those of its `__init__`, and whether each is required."""
    parameters = inspect.signature(kind.__init__).parameters
    return {name: x.default is x.empty for name, x in parameters.items()}


class AbstractConfigured(AbstractSettings, metaclass=_TakesParts):
    eta: Any = real(NONNEGATIVE)
    delta: Any = real(NONNEGATIVE, default=0, kw_only=True)
    gamma: Any = real(NONNEGATIVE, default=0, kw_only=True)
    switches: tuple[Switch, ...] = optional(())
    # The resolution of the quadrature, where averages have no closed form.
    order: int | None = optional(None, static=True)
    _given_drift: Any = part_of_a_model(Name("random"))
    _given_teacher_overlaps: Any = part_of_a_model(
        None, lambda model: overlap_matrices.common_overlaps(model.shape[1])
    )
    _given_tasks: Any = part_of_a_model(None)
    _given_optimizer: Any = part_of_a_model(None)
    _given_spectrum: Any = part_of_a_model(None)

    if TYPE_CHECKING:
        drift: Any = optional("random")
        teacher_overlaps: Any = optional(None)
        tasks: Any = optional(None)
        optimizer: Any = optional(None)
        spectrum: Any = optional(None)

        @property
        def shape(self) -> tuple[int, int]: ...

    else:

        def __getattr__(self, name: str) -> Any:
            # For any other name this raises the usual error, also one from within a property.
            field = fields.parts_of(type(self)).get(name)
            return object.__getattribute__(self, field.name if field else name)

        def __setattr__(self, name: str, value: Any) -> None:
            field = fields.parts_of(type(self)).get(name)
            super().__setattr__(field.name if field else name, value)

    def __check_init__(self) -> None:
        if not isinstance(self.switches, list | tuple) or not all(
            isinstance(switch, Switch) for switch in self.switches
        ):
            raise TypeError(f"switches must be a list of jaxdrift.Switch, got {self.switches!r}")
        object.__setattr__(self, "switches", tuple(self.switches))
        if self.order is not None:
            object.__setattr__(
                self, "order", integer("order", self.order, 2, self._largest_order())
            )
        object.__setattr__(self, "_given_drift", check_drift(self._given_drift))
        check_tasks(self._given_tasks)
        check_optimizer(self._given_optimizer)
        check_spectrum(self._given_spectrum, drift_from(self._given_drift))

    def _largest_order(self) -> int:
        return 2**22

    def _requirements(self) -> Iterator[Requirement]:
        yield from super()._requirements()
        if (T := self._given_teacher_overlaps) is not None:
            yield from overlap_matrices.requirements("teacher_overlaps", T, self.shape[1])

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
        requirements = list(self._requirements())
        return Timeline(self.schedules(), self.switches, self._reads_alpha(), requirements)

    def _reads_alpha(self) -> bool:
        """Whether its methods depend on α other than through its schedules."""
        return False

    def with_leaves(self, values: dict[str, Any]) -> Self:
        """`replace` for real-valued fields, without checks or conversion."""
        return fields.write(self, values) if values else self

    def _in_full_precision(self) -> Self:
        """The model with float64 leaves, whatever a `jax.tree.map` has made of them."""
        if all(map(is_leaf, jax.tree.leaves(self))):
            return self
        return jax.tree.map(lambda x: jnp.asarray(x, float), self)

    def exposing(self, paths: Iterable[str]) -> Self:
        """The same model, in which those of the fields that are known to be off can vary."""
        parts = fields.parts_of(type(self))

        def is_off(path: str) -> bool:
            if path in parts:
                return "range" in parts[path].metadata and fields.given(self, path) is None
            return isinstance(getattr(self, path, None), Zero)

        off = list(filter(is_off, map(str, paths)))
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
        values = {
            name: (x, getattr(self, x.name)) for name, x in fields.declared(type(self)).items()
        }
        return {
            name: value
            for name, (field, value) in values.items()
            if not eqx.is_array(value)
            and not field.metadata.get("several")
            and not (name != field.name and is_left_out(field, value))
        }

    def described(self) -> dict[str, Any]:
        """Every field by dotted path: numbers as floats or lists, and anything else as it is."""
        settings = self.settings()
        whole = set(settings)
        for name in fields.parts_of(type(self)):
            if isinstance(part := fields.given(self, name), AbstractSettings):
                whole.discard(name)
                settings[name] = type(part).__name__.lower()  # its numbers have their own paths
                static = (
                    k for k, x in fields.declared(type(part)).items() if x.metadata.get("static")
                )
                settings |= {f"{name}.{key}": getattr(part, key) for key in static}
        numbers = {
            path: np.asarray(x).tolist()
            for path, x in self.parameters().items()
            if path.partition(".")[0] not in whole
        }
        schedules = tuple(f"{path}." for path in self.schedules())
        numbers = {path: x for path, x in numbers.items() if not path.startswith(schedules)}
        return numbers | settings | {path: s for path, (s, _) in self.schedules().items()}

    def range(self, path: str) -> Range:
        return fields.range_at(self, path)

    def valid(self, t0: Any = 0.0, t1: Any = 0.0) -> Bool[Array, ""]:
        """Whether every field is in its range: the traced twin of `check_values`."""
        holds = [
            jnp.all(fields.range_at(self, path).holds(x)) for path, x in self.parameters().items()
        ]
        return functools.reduce(jnp.logical_and, holds, self.timeline.valid(t0, t1))
