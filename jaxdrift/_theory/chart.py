"""Independent coordinates for a state, and the natural sizes of those and of their rates."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.bands import Bands, with_mean_frame
from .._core.layout import Layout
from .._core.learning import paced
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.state import State, Tracked, of_bands, of_rows, recast, with_bands
from .._core.world import (
    effective_eta,
    has_hidden_overlaps,
    is_plain,
    layout_of,
    shares_of,
    tracked,
)
from .._results.axes import dims_of_extras

Point = Float[Array, " n"]


# A running loss is measured against itself, but no more finely than against this.
_SMALL_LOSS = 1e-4


class Extra(NamedTuple):
    name: str
    shape: tuple[int, ...]
    students: tuple[int, ...]  # the axes that go with them
    is_of_optimizer: bool


@dataclasses.dataclass(frozen=True)
class Chart:
    """R, one triangle of Q and the extras as a vector; or, held unspecialised, one of each kind.

    Its states are tracked ones: all the learner's rows, and in R the world's whole frame. With a
    spectrum each overlap is a row of coordinates, one for each band.
    """

    layout: Layout
    has_hidden: bool  # whether that is more than a result shows
    extras: tuple[Extra, ...] = ()
    unspecialised: bool = False
    # Whether the frame's own overlaps within each band are coordinates too. They fluctuate.
    frees_frame: bool = False

    @classmethod
    def of(cls, model: AbstractModel, state: State, unspecialised: bool = False) -> "Chart":
        """For a start like this one, which may lack the optimiser's numbers."""
        numbers = optimizer_of(model).numbers
        extras = {name: Extra(name, (), (), True) for name in numbers}
        for name, dims in dims_of_extras(model, state).items() if state.extras else ():
            students = tuple(i for i, dim in enumerate(dims) if dim.endswith("student"))
            shape = state.extras[name].shape[state.R.ndim - 2 :]
            extras.setdefault(name, Extra(name, shape, students, False))
        own = tuple(sorted(extras.values()))
        return cls(layout_of(model), has_hidden_overlaps(model), own, unspecialised)

    @property
    def full(self) -> "Chart":
        return dataclasses.replace(self, unspecialised=False)

    def __reduce__(self) -> Any:
        """Without what it has cached, since a stored program is named by this."""
        return Chart, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def _index(self) -> list[np.ndarray]:
        """Which kind of coordinate each entry of R, of Q, of T and of each extra is."""
        K, M, rows = self.layout.K, self.layout.M, self.layout.rows

        def of_R(i: int, m: int) -> Any:
            # The teachers of one task are alike, within each block of the frame.
            return (i // K, m // M) if self.unspecialised else (i, m)

        def of_Q(i: int, k: int) -> Any:
            i, k = sorted((i, k))
            return (i // K, k // K, i % K == k % K) if self.unspecialised else (i, k)

        def of_extra(students: tuple[int, ...], *entry: int) -> Any:
            if not self.unspecialised:
                return entry
            own = [entry[axis] for axis in students]
            return tuple(own.index(i) if axis in students else i for axis, i in enumerate(entry))

        arrays = [((rows, self.layout.frame), of_R), ((rows, rows), of_Q)]
        arrays += [((self.layout.frame * self.frees_frame,) * 2, lambda *i: tuple(sorted(i)))]
        arrays += [(x.shape, functools.partial(of_extra, x.students)) for x in self.extras]
        kinds: dict[Any, int] = {}  # entries of one kind share a coordinate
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
        """The number of their kinds, which come before the extras'."""
        return 1 + max(int(index.max(initial=0)) for index in self._index[:3])

    def _marks(self, indices: Iterable[np.ndarray]) -> np.ndarray:
        kinds = np.arange(self._entries.max() + 1)
        marks = np.isin(kinds, [i for index in indices for i in index.flat])
        return np.repeat(marks, np.where(kinds < self._overlaps, self.layout.bands or 1, 1))

    def blocks(self, x: Any) -> list[Any]:
        """A point in parts of shape (kinds, copies). No symmetry leads from one copy to another."""
        if not (bands := self.layout.bands):
            return [x[:, None]]
        own, extras = x[: self._overlaps * bands], x[self._overlaps * bands :]
        return [own.reshape(-1, bands), *[extras[:, None]] * bool(self.extras)]

    @functools.cached_property
    def is_R(self) -> np.ndarray:
        return self._marks(self._index[:1])

    @functools.cached_property
    def is_T(self) -> np.ndarray:
        return self._marks(self._index[2:3])

    @functools.cached_property
    def is_length(self) -> np.ndarray:
        return self._marks([np.diag(self._index[1])])

    @functools.cached_property
    def _is_extra(self) -> np.ndarray:
        return self._marks(self._index[3:])

    @functools.cached_property
    def _is_of_optimizer(self) -> np.ndarray:
        each = zip(self.extras, self._index[3:], strict=True)
        return self._marks(index for extra, index in each if extra.is_of_optimizer)

    def state(self, x: Point) -> State:
        names = (extra.name for extra in self.extras)
        if self.layout.bands:
            rows, *rest = self.blocks(x)
            R, Q, T = (_taken(rows, index) for index in self._index[:3])
            extras = (_taken(rest[0][:, 0], index - self._overlaps) for index in self._index[3:])
            bands = Bands(R, Q, T if self.frees_frame else None)
            return of_bands(bands, dict(zip(names, extras, strict=True)))
        R, Q, *extras = (_taken(x, index) for index in [*self._index[:2], *self._index[3:]])
        state = of_rows(R, Q, dict(zip(names, extras, strict=True)))
        return recast(state, Tracked) if self.has_hidden else state

    def start(self, model: AbstractModel, state: State, alpha: Any = 0.0) -> Point:
        """The point from which the flow goes on after any state."""
        state = tracked(model, state, alpha)
        if state._bands:
            bands = with_mean_frame(state._bands, shares := shares_of(model.at(alpha)))
            state = with_bands(state, bands._replace(T=bands.frame(shares)))
        return self.point(state)

    def point(self, state: State) -> Point:
        """The nearest point of the chart."""
        extras = [state.extras[extra.name].ravel() for extra in self.extras]
        if not state._bands:
            return self._of_each_kind([state.R.ravel(), state.Q.ravel(), *extras], self._entries)
        held = jax.tree.leaves(state._bands[: 2 + self.frees_frame])
        rows = [x.reshape(-1, self.layout.bands) for x in held]
        kinds = np.split(self._entries, [sum(map(len, rows))])
        parts = zip([rows, extras] if extras else [rows], kinds, strict=False)
        return jnp.concatenate([self._of_each_kind(*part).ravel() for part in parts])

    def _of_each_kind(self, parts: list[Any], kinds: np.ndarray) -> Array:
        entries, (each, firsts) = jnp.concatenate(parts), np.unique(kinds, return_index=True)
        if not self.unspecialised:
            return entries[firsts]
        return jnp.stack([jnp.mean(entries[kinds == j], axis=0) for j in each])

    @functools.partial(jax.jit, static_argnums=0)  # so that it is traced once
    def flow(self, model: AbstractModel, x: Point, alpha: Any = 0) -> Point:
        return self.point(model.flow(self.state(x), alpha))

    def size(self, x: Point) -> Float[Array, ""]:
        """The largest Q_ii."""
        if self.layout.bands:
            totals, is_length = jnp.sum(self.blocks(x)[0], 1), self.blocks(self.is_length)[0][:, 0]
            return jnp.max(jnp.where(is_length, totals, 1e-60), initial=1e-60)
        return jnp.max(jnp.where(self.is_length, x, 1e-60), initial=1e-60)

    def extent(self, x: Point) -> Float[Array, ""]:
        """The largest Q_ii or square of an extra, which shows whether the state runs away."""
        return (
            jnp.maximum(self.size(x), self._largest_extra(x) ** 2) if self.extras else self.size(x)
        )

    def _largest_extra(self, x: Point) -> Float[Array, ""]:
        return jnp.max(abs(x[self._is_extra & ~self._is_of_optimizer]), initial=0)

    def fineness(self, model: AbstractModel) -> Any:
        """A band's overlaps count in proportion to its variance, so a large one has finer units."""
        if not self.layout.bands:
            return 1
        shares = shares_of(jax.lax.stop_gradient(model))
        own = 1 / jnp.maximum(1, shares.variances / jnp.maximum(1, shares.typical_variance))
        return jnp.append(jnp.tile(own, self._overlaps), np.ones(self._is_extra.sum()))

    def scale(self, model: AbstractModel, x: Point) -> Point:
        """The natural unit of each coordinate. Strong decay makes all of them tiny."""
        size = self.size(x)
        scale = jnp.where(self.is_R, jnp.sqrt(size), size) * self.fineness(model)
        if not self.extras:
            return scale
        scale = jnp.where(self._is_extra, 1 + self._largest_extra(x), scale)
        return jnp.where(self._is_of_optimizer, abs(x) + _SMALL_LOSS, scale)

    def paced(self, model: AbstractModel, x: Point) -> AbstractModel:
        """The constant model with the η that its optimiser chooses at that point."""
        return paced(model, self.state(abs(x)).extras) if self._is_of_optimizer.any() else model

    def terms(self, model: AbstractModel, x: Point) -> Point:
        """How large the terms are whose sum is the flow. Its rounding errors go with this."""
        model = self.paced(model, x)
        eta, size = effective_eta(model), self.size(x)
        length = jnp.sqrt(size)
        # A random drift only shrinks each overlap. Another may add to it from the others.
        moved = abs(x) if is_plain(model) else length
        R = eta * (1 + length) + model.delta * moved + model.gamma * abs(x)
        Q = eta * length * (1 + length) + eta**2 * (1 + size) + 2 * model.gamma * size
        if self.layout.rows > self.layout.K:
            R, Q = (own + optimizer_of(model).rate() * y for own, y in ((R, length), (Q, size)))
        terms = jnp.where(self.is_R, R, Q) + 1e-100
        if not self.extras:
            return terms
        terms = jnp.where(self._is_extra, model.rate() * (1 + size), terms)
        return terms * jnp.maximum(1, self._largest_extra(x)) ** 2

    def noise(self, model: AbstractModel, x: Point) -> Point:
        """A bound on the flow's rounding errors."""
        return 5e-16 * (self.layout.K + self.layout.frame) * self.terms(model, x)


def _taken(x: Array, index: np.ndarray) -> Array:
    """x[index], as a slice if it is one. XLA compiles a kernel for each gather."""
    first, count = index.min(initial=len(x)), index.size
    in_a_row = np.array_equal(index.ravel(), first + np.arange(count))
    return x[first : first + count].reshape(index.shape + x.shape[1:]) if in_a_row else x[index]
