"""The fields to be optimised, their bounds, and coordinates in which a step of 1 is a fair size."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._base.checks import FINITE, all_hold, choice, interval_condition, may_be_traced
from .._base.host import on_device
from .._core import fields
from .._core.fields import write
from .._core.model import AbstractModel

Vector = Float[Array, " n"]
# By a field's path, the least and the largest value that the verbs in an objective allow.
Limits = tuple[tuple[str, tuple[float, float]], ...]
# The (low, high) that a user asks for, with None for a default, and those by a field's path.
type Interval = Sequence[ArrayLike | None]
type Bounds = Mapping[str, Interval]

SMALLEST = 1e-6  # the default lower bound of eta, and of fields that cannot be zero
LARGEST = 1e8  # a search that gets this far has run away
TINY = 1e-300  # added to a divisor that may be zero
_LISTED = 40  # paths, beyond which an error names whole arrays and not their entries
_DEFAULT_UNIT = 0.1  # of a field whose own value tells nothing of its size
# Without a bound, a scan goes up to this η, at which most learners diverge, and for another field
# up to this many of its units. It covers at least `_LEAST_E_FOLDS`, and for η at most
# `_MOST_E_FOLDS`.
_HIGHEST_ETA, _MOST_UNITS, _LEAST_E_FOLDS, _MOST_E_FOLDS = 30, 100, 5, 10
_MOST_ON_A_SIDE = 16  # points of a scan along one field


class Box(eqx.Module):
    """Bounds, and coordinates u = asinh(value / unit), which are linear near zero and logarithmic
    above the unit.
    """

    low: Vector
    high: Vector
    unit: Vector
    # Whether `high` was asked for or ends the field's range, so that a scan should reach it.
    is_bounded: Bool[Array, " n"]
    over: tuple[str, ...] = eqx.field(static=True)
    # The path and shape of each number or array that `over` stands for.
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)

    def read(self, model: AbstractModel) -> Vector:
        return jnp.concatenate([fields.read(model, path).ravel() for path, _ in self.shapes])

    def write(self, model: AbstractModel, values: Vector) -> AbstractModel:
        return write(model, self._arrays(values))

    def parts(self, model: AbstractModel, values: Vector) -> dict[str, Any]:
        """The values in the form that each of `over` has in the model."""
        model = self.write(model, values)
        return {path: fields.part_at(model, path) for path in self.over}

    def _paths(self) -> list[str]:
        """For each number, the path of its array."""
        return [path for path, shape in self.shapes for _ in np.ndindex(shape)]

    def _arrays(self, values: Vector) -> dict[str, Array]:
        ends = np.cumsum([math.prod(shape) for _, shape in self.shapes])
        pieces = zip(self.shapes, jnp.split(values, ends[:-1]), strict=True)
        return {path: x.reshape(shape) for (path, shape), x in pieces}

    def within(self, limits: Limits) -> "Box":
        """The part of the box that keeps to the limits. Those of a schedule hold for its field."""
        allowed = {path.removesuffix(".values"): ends for path, ends in limits}
        paths = [path.partition(".values")[0] for path in self._paths()]
        if allowed.keys().isdisjoint(paths):
            return self
        low, high = np.array([allowed.get(path, (-math.inf, math.inf)) for path in paths]).T
        low, high = jnp.maximum(self.low, low), jnp.minimum(self.high, high)
        return dataclasses.replace(self, low=low, high=high)

    def coordinates(self, values: Vector) -> Vector:
        return jnp.arcsinh(values / self.unit)

    @property
    def ends(self) -> tuple[Vector, Vector]:
        """The bounds in coordinates."""
        return self.coordinates(self.low), self.coordinates(self._top)

    def values(self, u: Vector | np.ndarray) -> Vector:
        low, high = self.ends
        return jnp.where(
            u <= low, self.low, jnp.where(u >= high, self._top, self.unit * jnp.sinh(u))
        )

    def stretch(self, values: Vector) -> Vector:
        """d value / du."""
        return jnp.hypot(values, self.unit)

    def active_bounds(self, values: Vector, gradient: Vector) -> Bool[Array, " n"]:
        """Which bounds are active: the value lies on one, and the objective falls beyond it."""
        return ((values <= self.low) & (gradient > 0)) | ((values >= self._top) & (gradient < 0))

    def scanned_ends(self) -> tuple[Vector, Vector]:
        """The coordinates between which to scan: the bounds, or where rates usually lie."""
        low, high = self.ends
        is_eta = np.array([_is_eta(path) for path in self._paths()])
        usual = jnp.maximum(
            self.coordinates(jnp.where(is_eta, _HIGHEST_ETA, _MOST_UNITS * self.unit)),
            jnp.maximum(low, 0) + _LEAST_E_FOLDS,
        )
        high = jnp.where(self.is_bounded, high, jnp.minimum(high, usual))
        low = jnp.where(
            is_eta, jnp.maximum(low, high - _MOST_E_FOLDS), jnp.maximum(low, -abs(high) - 1)
        )
        return low, high

    def grid(self, points: int = 64) -> Float[Array, "points n"]:
        """Coordinates for a coarse scan."""
        n, (low, high) = len(self.low), self.scanned_ends()
        side = min(_MOST_ON_A_SIDE, max(2, round(points ** (1 / n))))
        return low + (high - low) * np.indices((side,) * n).reshape(n, -1).T / (side - 1)

    def is_valid(self, model: AbstractModel) -> Bool[Array, ""]:
        """Whether the bounds meet the conditions of `Range.interval`, if they are traced."""
        ends = [*self._arrays(self.low).items(), *self._arrays(self._top).items()]
        in_range = [fields.range_at(model, path).condition(path, x) for path, x in ends]
        return all_hold([*in_range, interval_condition("bounds", self.low, self.high)])

    @property
    def _top(self) -> Vector:
        return jnp.where(jnp.isfinite(self.high), self.high, LARGEST * jnp.maximum(self.low, 1))


def check_over(over: str | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(over, str | list | tuple):
        raise TypeError(f"over must be a field's name or a list of names, got {over!r}")
    over = (over,) if isinstance(over, str) else tuple(over)
    if not over or len(set(map(str, over))) < len(over):
        raise ValueError(f"over must name one or more fields, each once, got {over!r}")
    return over


def _is_eta(path: str) -> bool:
    return path == "eta" or path.startswith(("eta.values", "eta.mean"))


def make_box(
    model: AbstractModel, over: tuple[str, ...], bounds: Bounds | None, whole: bool = False
) -> Box:
    """The checked box for the paths `over`. With `whole`, a path may name an array or a module."""
    known = fields.scalar_paths(model)
    if whole:
        known = [*fields.whole_paths(model), *known]
    for path in over:
        if path not in known:
            if whole and callable(getattr(model, str(path), None)):
                raise ValueError(
                    f"each of over must hold numbers, but {path} is a plain function; make it an "
                    "equinox.Module whose fields are the numbers to be found"
                )
            listed = fields.whole_paths(model) if whole and len(known) > _LISTED else known
            choice("each of over", path, dict.fromkeys(listed))
        for other in over:
            if other.startswith(f"{path}."):
                raise ValueError(f"over must name each number once, but {path} holds {other}")
    bounds = {} if bounds is None else bounds
    if not isinstance(bounds, Mapping):
        raise TypeError(f"bounds must be like {{'eta': (low, high)}}, got {bounds!r}")
    for path in bounds:
        choice("each key of bounds", path, over)

    def unit(path: str, value: Array) -> ArrayLike:
        if _is_eta(path):
            return SMALLEST
        # Decay is worth having at about the rate of the drift.
        size = abs(xp.asarray(model.at(0).delta if path == "gamma" else value)).max()
        if value.ndim and fields.range_at(model, path) == FINITE:  # weights may start tiny
            return xp.maximum(size, _DEFAULT_UNIT)
        return xp.where(size > 0, size / 2 if path == "gamma" else size, _DEFAULT_UNIT)

    arrays = [(name, *item) for name in over for item in fields.arrays_at(model, name).items()]
    ends = [_bounds(model, name, path, bounds.get(name)) for name, path, _ in arrays]
    # JAX would compile a program for each of these small steps.
    xp = jnp if may_be_traced(model, ends) else np
    each = (*zip(*ends, strict=True), [unit(path, x) for _, path, x in arrays])
    low, high, units = (
        xp.array(x, float).repeat(np.array([x.size for *_, x in arrays])) for x in each
    )
    shapes = tuple((path, x.shape) for _, path, x in arrays)
    return on_device(Box(low, high, units, high < math.inf, over, shapes))  # pyright: ignore[reportArgumentType]


def _bounds(
    model: AbstractModel, name: str, path: str, requested: Interval | None
) -> tuple[Any, Any]:
    allowed = fields.range_at(model, path)
    low = SMALLEST if _is_eta(path) or allowed.open_low else max(allowed.low, -LARGEST)
    high = allowed.high - SMALLEST if allowed.open_high else allowed.high
    low, high = allowed.interval(f"bounds[{name!r}]", requested, low, high)
    if not allowed.singular_ends:
        return low, high
    return jnp.maximum(low, allowed.low + SMALLEST), jnp.minimum(high, allowed.high - SMALLEST)
