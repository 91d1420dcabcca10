"""The fields that every model has, and their values at a given time."""

import abc
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from .._base.checks import NONNEGATIVE, all_hold, integer
from . import fields, overlap_matrices
from .authorship import is_trusted
from .fields import optional, part_of_a_model, real
from .functions import Name, Zero
from .parts import check_drift, check_spectrum, check_tasks
from .settings import AbstractSettings, is_leaf
from .timeline import AbstractSchedule, Requirement, Switch, Timeline, value_at
from .transformation import optimizer_from

_MOST_POINTS = 2**22  # the largest `order`, as a number of quasi-random points


class AbstractConfigured(AbstractSettings):
    eta: Any = real(NONNEGATIVE)
    delta: Any = real(NONNEGATIVE, default=0, kw_only=True)
    gamma: Any = real(NONNEGATIVE, default=0, kw_only=True)
    switches: Sequence[Switch] = optional(())
    # The resolution of the quadrature, where averages have no closed form.
    order: int | None = optional(None, static=True)
    drift: Any = part_of_a_model(Name("random"))
    teacher_overlaps: Any = part_of_a_model(
        None, lambda model: overlap_matrices.common_overlaps(model.shape[1])
    )
    tasks: Any = part_of_a_model(None)
    optimizer: Any = part_of_a_model(None)
    spectrum: Any = part_of_a_model(None)
    # Set within a verb: a digest of the user's code in the model. See `_user_code/reading.py`.
    _reading: Any = fields.derived(static=True)

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    def __check_init__(self) -> None:
        if not isinstance(self.switches, list | tuple) or not all(
            isinstance(switch, Switch) for switch in self.switches
        ):
            raise TypeError(f"switches must be a list of jaxdrift.Switch, got {self.switches!r}")
        object.__setattr__(self, "switches", tuple(self.switches))
        object.__setattr__(self, "_reading", None)
        if self.order is not None:
            object.__setattr__(self, "order", integer("order", self.order, 2, _MOST_POINTS))
        object.__setattr__(self, "drift", check_drift(self.drift))
        check_tasks(self.tasks)
        object.__setattr__(self, "optimizer", optimizer_from(self.optimizer))
        check_spectrum(self.spectrum, self.drift)

    def _construct(self, values: dict[str, Any]) -> Self:
        """Builds the model. A user's `__init__` need not take the `PARTS`, so they are set last."""
        parts = {
            name: values.pop(name) for name in fields.PARTS if name not in _arguments(type(self))
        }
        model = type(self)(**values)
        if any(x is not getattr(model, name) for name, x in parts.items()):
            model = fields.with_fields(model, **parts)
            for kind in AbstractConfigured, AbstractSettings:
                vars(kind)["__check_init__"](model)
        return model

    def _requirements(self) -> Iterator[Requirement]:
        yield from super()._requirements()
        if (T := self.teacher_overlaps) is not None:
            yield from overlap_matrices.requirements("teacher_overlaps", T, self.shape[1])

    def at(self, alpha: ArrayLike) -> Self:
        """The constant model with the values that hold at that α, and no switches."""
        schedules = self.schedules()
        if not schedules and not self.switches:
            return self
        values: dict[str, Any] = {"switches": ()}
        for path, (schedule, allowed) in schedules.items():
            value = value_at(schedule, alpha)
            if not isinstance(schedule, AbstractSchedule):
                # A plain function may leave its range between the times at which it was checked.
                value = allowed.snapped(value)
                value *= jnp.where(allowed.holds(value), 1, jnp.nan)
            values[path] = value
        return fields.with_values(self, values)

    @property
    def timeline(self) -> Timeline:
        # Only a trace tells whether a user's methods read α. Without one, assume that they do.
        reads_alpha = not is_trusted(self) and getattr(self._reading, "reads_alpha", True)
        return Timeline(self.schedules(), self.switches, reads_alpha, list(self._requirements()))

    def parameters(self) -> dict[str, Array]:
        """The real-valued leaves by dotted path."""
        return fields.leaves_by_path(self)

    def paths(self) -> list[str]:
        """The dotted path of every single number, which verbs can vary."""
        return fields.scalar_paths(self)


@functools.cache
def _arguments(kind: type) -> frozenset[str]:
    return frozenset(inspect.signature(kind.__init__).parameters)


def in_full_precision[Model: AbstractConfigured](model: Model) -> Model:
    """The model with float64 leaves, whatever a `jax.tree.map` has made of them."""
    if all(map(is_leaf, jax.tree.leaves(model))):
        return model
    return jax.tree.map(lambda x: jnp.asarray(x, float), model)


def expose_fields[Model: AbstractConfigured](model: Model, paths: Iterable[str]) -> Model:
    """The model with a real 0 in each of these fields that is switched off, so it can vary."""

    def is_off(path: str) -> bool:
        value = getattr(model, path, None)
        return isinstance(value, Zero) or (path == "teacher_overlaps" and value is None)

    off = list(filter(is_off, map(str, paths)))
    return fields.with_fields(model, **dict.fromkeys(off, jnp.zeros(()))) if off else model


def is_valid(
    model: AbstractConfigured, t0: ArrayLike = 0.0, t1: ArrayLike = 0.0
) -> Bool[Array, ""]:
    """Whether every field is in its range from t0 to t1."""
    in_range = model._range_conditions(model.parameters())
    return all_hold([*in_range, *model.timeline.conditions(t0, t1)])
