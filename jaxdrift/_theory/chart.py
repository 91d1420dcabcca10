"""A state as a vector of independent coordinates, with natural units for them and their rates."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from itertools import combinations, product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.bands import Bands, Layout, Tracked, total, with_mean_frame
from .._core.fields import with_fields
from .._core.flow import fastest_rate, flow
from .._core.learning import paced_eta
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of, optimizer_rate, signal_shape
from .._core.state import State
from .._core.tracking import to_tracked
from .._core.world import effective_eta, has_hidden_overlaps, is_plain, layout_of, shares_of
from .._jax.derivatives import checked_derivative
from .._results.axes import dims_of_extras
from .._user_code.continuity import refuse_derivative

Point = Float[Array, " n"]


# The unit of an optimiser's number is its own size plus this, so that it never vanishes.
_SMALL_LOSS = 1e-4
# The least squared length and the least size of a rate. Both are units that other numbers are
# divided by, so they must not vanish, and both lie far below any real value.
LEAST_SIZE, _LEAST_TERMS = 1e-60, 1e-100
_ROUNDING = 5e-16  # of the flow's terms, for each vector that they are summed over


class Extra(NamedTuple):
    name: str
    shape: tuple[int, ...]
    students: tuple[int, ...]  # the axes that run over the students
    is_of_optimizer: bool


@dataclasses.dataclass(frozen=True)
class Chart:
    """Maps a `Tracked` state to a point: a vector of R, one triangle of Q and the extras.

    Each overlap has one coordinate for each band of the inputs. In an `unspecialised` chart, the
    entries that a renumbering of students or teachers exchanges are one kind, and share theirs.
    """

    layout: Layout
    has_hidden: bool  # whether more is tracked than a user's R and Q
    extras: tuple[Extra, ...] = ()
    unspecialised: bool = False
    # Whether the frame's overlaps T within each band are coordinates too, as in `fluctuations`.
    frees_frame: bool = False

    @classmethod
    def of(cls, model: AbstractModel, state: State, unspecialised: bool = False) -> "Chart":
        """The chart for states like `state`, which may still lack the optimiser's numbers."""
        numbers, shape = optimizer_of(model).numbers, signal_shape(model)
        extras = {name: Extra(name, shape, (0,) if shape else (), True) for name in numbers}
        for name, dims in dims_of_extras(model, state).items() if state.extras else ():
            students = tuple(i for i, dim in enumerate(dims) if dim.endswith("student"))
            shape = state.extras[name].shape[state.R.ndim - 2 :]
            extras.setdefault(name, Extra(name, shape, students, False))
        ordered = tuple(sorted(extras.values()))
        return cls(layout_of(model), has_hidden_overlaps(model), ordered, unspecialised)

    @property
    def full(self) -> "Chart":
        return dataclasses.replace(self, unspecialised=False)

    @property
    def dimension(self) -> int:
        """The number of coordinates."""
        return len(self.is_R)

    def __reduce__(self) -> Any:
        """Pickles without the cached properties, since the pickle names a stored program."""
        return Chart, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def _index(self) -> list[np.ndarray]:
        """Which kind of coordinate each entry of R, of Q, of T and of each extra is."""
        K, M, rows = self.layout.K, self.layout.M, self.layout.rows

        def of_R(i: int, m: int) -> tuple[int, ...]:
            # The teachers of one task are alike, within each block of the frame.
            return (i // K, m // M) if self.unspecialised else (i, m)

        def of_Q(i: int, k: int) -> tuple[int, ...]:
            i, k = sorted((i, k))
            return (i // K, k // K, i % K == k % K) if self.unspecialised else (i, k)

        def of_extra(students: tuple[int, ...], *entry: int) -> tuple[int, ...]:
            if not self.unspecialised:
                return entry
            indices = [entry[axis] for axis in students]
            return tuple(
                indices.index(i) if axis in students else i for axis, i in enumerate(entry)
            )

        arrays = [((rows, self.layout.frame), of_R), ((rows, rows), of_Q)]
        free_rows = self.layout.frame if self.frees_frame else 0
        arrays += [((free_rows, free_rows), lambda *i: tuple(sorted(i)))]
        arrays += [(x.shape, functools.partial(of_extra, x.students)) for x in self.extras]
        kinds: dict[tuple[int, tuple[int, ...]], int] = {}  # entries of one kind share a coordinate
        return [
            np.reshape(
                [kinds.setdefault((array, kind(*i)), len(kinds)) for i in np.ndindex(shape)], shape
            ).astype(int)
            for array, (shape, kind) in enumerate(arrays)
        ]

    @functools.cached_property
    def _entries(self) -> np.ndarray:
        return np.concatenate([index.ravel() for index in self._index])

    @functools.cached_property
    def _overlaps(self) -> int:
        """The number of kinds of overlap. Their coordinates come before those of the extras."""
        return 1 + max(int(index.max(initial=0)) for index in self._index[:3])

    def _flag(self, indices: Iterable[np.ndarray]) -> np.ndarray:
        kinds = np.arange(self._entries.max() + 1)
        marks = np.isin(kinds, [i for index in indices for i in index.flat])
        return np.repeat(marks, np.where(kinds < self._overlaps, self.layout.band_count, 1))

    def blocks[Vector: (Array, np.ndarray)](self, x: Vector) -> list[Vector]:
        """Splits x into overlaps (kinds, bands) and extras (kinds, 1). No symmetry mixes bands."""
        bands = self.layout.band_count
        overlaps, extras = x[: self._overlaps * bands], x[self._overlaps * bands :]
        if not self.extras:
            return [overlaps.reshape(-1, bands)]
        return [overlaps.reshape(-1, bands), extras[:, None]]

    @functools.cached_property
    def is_R(self) -> np.ndarray:
        return self._flag(self._index[:1])

    @functools.cached_property
    def is_T(self) -> np.ndarray:
        return self._flag(self._index[2:3])

    @functools.cached_property
    def is_length(self) -> np.ndarray:
        return self._flag([np.diag(self._index[1])])

    @functools.cached_property
    def _is_extra(self) -> np.ndarray:
        return self._flag(self._index[3:])

    @functools.cached_property
    def _is_of_optimizer(self) -> np.ndarray:
        each = zip(self.extras, self._index[3:], strict=True)
        return self._flag(index for extra, index in each if extra.is_of_optimizer)

    def _coordinates(self, kinds: np.ndarray, overlaps: int) -> np.ndarray:
        """The coordinates of one kind for each of this chart's, in a chart with that many kinds of
        overlap.
        """
        bands, (of_overlaps, of_extras) = self.layout.band_count, np.split(kinds, [self._overlaps])
        in_bands = of_overlaps[:, None] * bands + np.arange(bands)
        return np.append(in_bands, of_extras + overlaps * (bands - 1))

    def to_full(self, x: np.ndarray) -> np.ndarray:
        """The point in the `full` chart."""
        full = self.full
        kinds = np.zeros(full._entries.max() + 1, int)
        kinds[full._entries] = self._entries
        return x[full._coordinates(kinds, self._overlaps)]

    def merge_all(self, x: np.ndarray) -> np.ndarray:
        """The point of an unspecialised chart at which each student is the mean of them all."""
        K, merged = self.layout.K, x.copy()
        overlaps, Q = self.blocks(merged)[0], self._index[1]
        for i, k in np.ndindex(len(Q) // K, len(Q) // K):
            block = Q[i * K : (i + 1) * K, k * K : (k + 1) * K]
            overlaps[block] = overlaps[block].mean(axis=(0, 1))
        return merged

    def exchanges(self) -> np.ndarray:
        """For each exchange of two students, of two teachers, or of both, a row g that takes a
        point x to x[g].
        """

        def swaps(count: int, length: int) -> list[np.ndarray]:
            """No swap and then each, done alike in all blocks of `count` along an axis."""
            places = np.arange(length).reshape(-1, count)
            found = [places.copy() for _ in range(1 + math.comb(count, 2))]
            for new, (i, k) in zip(found[1:], combinations(range(count), 2), strict=True):
                new[:, [i, k]] = places[:, [k, i]]
            return [new.ravel() for new in found]

        layout, rows = self.layout, []
        for of_rows, of_frame in product(
            swaps(layout.K, layout.rows), swaps(layout.M, layout.frame)
        ):
            R, Q, T, *extras = self._index
            moved = [R[of_rows][:, of_frame], Q[of_rows][:, of_rows], T]
            for extra, index in zip(self.extras, extras, strict=True):
                for axis in extra.students:
                    index = np.take(index, of_rows[: layout.K], axis)
                moved.append(index)
            kinds = np.zeros(self._entries.max() + 1, int)
            kinds[self._entries] = np.concatenate([index.ravel() for index in moved])
            rows.append(self._coordinates(kinds, self._overlaps))
        return np.stack(rows)[1:]

    def state(self, x: Point) -> Tracked:
        rows, *rest = self.blocks(x)
        R, Q, T = (_take(rows, index) for index in self._index[:3])
        extras = {
            extra.name: _take(rest[0][:, 0], index - self._overlaps)
            for extra, index in zip(self.extras, self._index[3:], strict=True)
        }
        return Tracked(Bands(R, Q, T if self.frees_frame else None), extras)

    def start(self, model: AbstractModel, state: State | Tracked, alpha: ArrayLike = 0.0) -> Point:
        """The point at which the flow begins, from a user's state or a tracked one."""
        (bands, extras), shares = to_tracked(model, state, alpha), shares_of(model.at(alpha))
        bands = with_mean_frame(bands, shares)
        return self.point(Tracked(bands._replace(T=bands.frame(shares)), extras))

    def point(self, state: Tracked) -> Point:
        """The state's coordinates. An unspecialised chart averages the entries of each kind."""
        extras = [state.extras[extra.name].ravel() for extra in self.extras]
        R, Q, T = state.bands
        held = jax.tree.leaves((R, Q, T) if self.frees_frame else (R, Q))
        rows = [x.reshape(-1, self.layout.band_count) for x in held]
        kinds = np.split(self._entries, [sum(map(len, rows))])
        parts = zip([rows, extras] if extras else [rows], kinds, strict=False)
        return jnp.concatenate([self._of_each_kind(*part).ravel() for part in parts])

    def _of_each_kind(self, parts: list[Array], kinds: np.ndarray) -> Array:
        entries, (each, firsts) = jnp.concatenate(parts), np.unique(kinds, return_index=True)
        if not self.unspecialised:
            return entries[firsts]
        return jnp.stack([jnp.mean(entries[kinds == j], axis=0) for j in each])

    @functools.partial(jax.jit, static_argnums=0)  # so that it is traced once
    def flow(self, model: AbstractModel, x: Point, alpha: ArrayLike = 0) -> Point:
        slope = self.point(flow(model.at(alpha), self.state(x), alpha))
        if part := getattr(model._reading, "false_derivative", ""):
            slope += checked_derivative(
                functools.partial(refuse_derivative, part), (model, x, slope)
            )
        return slope

    def size(self, x: Point) -> Float[Array, ""]:
        """The largest Q_ii."""
        totals, is_length = total(self.blocks(x)[0]), self.blocks(self.is_length)[0][:, 0]
        return jnp.max(jnp.where(is_length, totals, LEAST_SIZE), initial=LEAST_SIZE)

    def extent(self, x: Point) -> Float[Array, ""]:
        """The largest Q_ii or square of an extra, which shows whether the state runs away."""
        return (
            jnp.maximum(self.size(x), self._largest_extra(x) ** 2) if self.extras else self.size(x)
        )

    def _largest_extra(self, x: Point) -> Float[Array, ""]:
        return jnp.max(abs(x[self._is_extra & ~self._is_of_optimizer]), initial=0)

    def fineness(self, model: AbstractModel) -> Any:
        """A factor on each unit. It is small in a band of large variance, which counts for more."""
        if self.layout.band_count == 1:
            return 1
        shares = shares_of(jax.lax.stop_gradient(model))
        per_band = 1 / jnp.maximum(1, shares.variances / jnp.maximum(1, shares.typical_variance))
        return jnp.append(jnp.tile(per_band, self._overlaps), np.ones(self._is_extra.sum()))

    def scale(self, model: AbstractModel, x: Point) -> Point:
        """The natural unit of each coordinate. Strong decay makes all of them tiny."""
        size = self.size(x)
        scale = jnp.where(self.is_R, jnp.sqrt(size), size) * self.fineness(model)
        if not self.extras:
            return scale
        scale = jnp.where(self._is_extra, 1 + self._largest_extra(x), scale)
        return jnp.where(self._is_of_optimizer, abs(x) + _SMALL_LOSS, scale)

    def with_pace(self, model: AbstractModel, x: Point) -> AbstractModel:
        """The constant model with the largest η that its optimiser chooses at that point. A band
        of little variance counts for that much less.
        """
        if not self._is_of_optimizer.any():
            return model
        eta = paced_eta(model, self.state(abs(x)).extras)
        if jnp.ndim(eta):
            eta = jnp.max(eta * jnp.minimum(shares_of(model).variances, 1))
        return with_fields(model, eta=eta)

    def terms(self, model: AbstractModel, x: Point) -> Point:
        """The size of the terms that sum to the flow. This sets its rounding errors."""
        model = self.with_pace(model, x)
        eta, size = effective_eta(model), self.size(x)
        length = jnp.sqrt(size)
        # A random drift only shrinks each overlap. Another may add to it from the others.
        moved = abs(x) if is_plain(model) else length
        R = eta * (1 + length) + model.delta * moved + model.gamma * abs(x)
        Q = eta * length * (1 + length) + eta**2 * (1 + size) + 2 * model.gamma * size
        if self.layout.rows > self.layout.K:
            R, Q = (term + optimizer_rate(model) * y for term, y in ((R, length), (Q, size)))
        terms = jnp.where(self.is_R, R, Q) + _LEAST_TERMS
        if not self.extras:
            return terms
        terms = jnp.where(self._is_extra, fastest_rate(model) * (1 + size), terms)
        return terms * jnp.maximum(1, self._largest_extra(x)) ** 2

    def noise(self, model: AbstractModel, x: Point) -> Point:
        """A bound on the flow's rounding errors."""
        return _ROUNDING * (self.layout.K + self.layout.frame) * self.terms(model, x)


def _take(x: Array, index: np.ndarray) -> Array:
    """x[index], as a slice if it is one. XLA compiles a kernel for each gather."""
    first, count = index.min(initial=len(x)), index.size
    in_a_row = np.array_equal(index.ravel(), first + np.arange(count))
    return x[first : first + count].reshape(index.shape + x.shape[1:]) if in_a_row else x[index]
