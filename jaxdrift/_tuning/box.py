"""The fields to be optimised, their bounds, and coordinates in which a step of 1 is a fair size."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks import choice
from .._models import fields
from .._models.base import AbstractModel

Vector = Float[Array, " n"]

SMALLEST = 1e-6  # the default lower bound of eta, and of fields that cannot be zero
LARGEST = 1e8  # a search that gets this far has run away


class Box(eqx.Module):
    """u = asinh(value / unit) is linear near zero and logarithmic above the unit."""

    low: Vector
    high: Vector
    unit: Vector
    over: tuple[str, ...] = eqx.field(static=True)

    def read(self, model: AbstractModel) -> Vector:
        return jnp.stack([fields.read(model, path) for path in self.over])

    def write(self, model: AbstractModel, values: Vector) -> AbstractModel:
        return model.with_leaves(dict(zip(self.over, values, strict=True)))

    def coordinates(self, values: Vector) -> Vector:
        return jnp.arcsinh(values / self.unit)

    @property
    def ends(self) -> tuple[Vector, Vector]:
        """The bounds in coordinates."""
        return self.coordinates(self.low), self.coordinates(self._top)

    def values(self, u: Vector) -> Vector:
        low, high = self.ends
        return jnp.where(
            u <= low, self.low, jnp.where(u >= high, self._top, self.unit * jnp.sinh(u))
        )

    def stretch(self, values: Vector) -> Vector:
        """d value / du."""
        return jnp.hypot(values, self.unit)

    def pressed(self, values: Vector, gradient: Vector) -> Bool[Array, " n"]:
        """Where the objective falls out of the box."""
        return ((values <= self.low) & (gradient > 0)) | ((values >= self._top) & (gradient < 0))

    def grid(self, points: int = 64) -> Float[Array, "points n"]:
        """Coordinates for a coarse scan: over the bounds, or where rates usually lie."""
        n, (low, high) = len(self.over), self.ends
        is_eta = np.array([_is_eta(path) for path in self.over])
        usual = jnp.maximum(
            self.coordinates(jnp.where(is_eta, 30, 100 * self.unit)), jnp.maximum(low, 0) + 5
        )
        high = jnp.where(jnp.isfinite(self.high), high, usual)
        low = jnp.where(is_eta, jnp.maximum(low, high - 10), jnp.maximum(low, -abs(high) - 1))
        side = min(16, max(2, round(points ** (1 / n))))
        return low + (high - low) * np.indices((side,) * n).reshape(n, -1).T / (side - 1)

    def valid(self, model: AbstractModel) -> Bool[Array, ""]:
        """The traced twin of the checks in `make_box`."""
        ends = jnp.stack([self.low, self._top], axis=1)
        inside = [fields.range_at(model, path).holds(ends[i]) for i, path in enumerate(self.over)]
        return jnp.all(jnp.stack(inside)) & jnp.all(self.low < self.high)

    @property
    def _top(self) -> Vector:
        return jnp.where(jnp.isfinite(self.high), self.high, LARGEST * jnp.maximum(self.low, 1))


def names(over: Any) -> tuple[str, ...]:
    if not isinstance(over, str | list | tuple):
        raise TypeError(f"over must be a field's name or a list of names, got {over!r}")
    over = (over,) if isinstance(over, str) else tuple(over)
    if not over or len(set(map(str, over))) < len(over):
        raise ValueError(f"over must name one or more fields, each once, got {over!r}")
    return over


def _is_eta(path: str) -> bool:
    return path == "eta" or path.startswith(("eta.values", "eta.mean"))


def make_box(model: AbstractModel, over: tuple[str, ...], bounds: Any) -> Box:
    for path in over:
        choice("each of over", path, fields.scalar_paths(model))
    bounds = {} if bounds is None else bounds
    if not isinstance(bounds, Mapping):
        raise TypeError(f"bounds must be like {{'eta': (low, high)}}, got {bounds!r}")
    for path in bounds:
        choice("each key of bounds", path, over)

    def unit(path: str) -> Any:
        if _is_eta(path):
            return SMALLEST
        # Decay is worth having at about the rate of the drift.
        size = model.at(0).delta / 2 if path == "gamma" else abs(fields.read(model, path))
        return jnp.where(size > 0, size, 0.1)

    low, high = zip(*(_bounds(model, path, bounds.get(path)) for path in over), strict=True)
    units = jnp.array([unit(path) for path in over], float)
    return Box(jnp.array(low, float), jnp.array(high, float), units, over)


def _bounds(model: AbstractModel, path: str, given: Any) -> tuple[Any, Any]:
    allowed = fields.range_at(model, path)
    low = SMALLEST if _is_eta(path) or allowed.open_low else max(allowed.low, -LARGEST)
    return allowed.interval(f"bounds[{path!r}]", given, low, allowed.high)
