"""The overlaps engine for inputs with a spectrum: the method of `short_vectors.py` in each band.

A band's n vectors are held as an n × n factor of their Gram matrix. Each of m fresh Gaussian
vectors has n normal coordinates along those, and a row of Bartlett's factor for all other axes.
After a step on the n + m coordinates, reflections bring the vectors back into n. In a band with
fewer coordinates the surplus ones stay zero.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.checks import Condition, is_traced, require_float64
from .._core.bands import WHITE, Bands, Tracked
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.world import diffusing_rows, layout_of, shares_of
from .._jax.products import inner, overlaps
from .._jax.runs_last import map_over_runs
from .._jax.unroll import unroll_arrays
from .._results.carries import BandFactors
from . import random, vectors
from .coordinates import Division, Placement
from .engine import BEGIN_ANEW, AbstractEngine, Constants
from .forms import MatrixForm
from .overlaps import AbstractOverlapsEngine
from .random import Chi
from .small_matrices import cholesky
from .vectors import Banding, Rows, Space, Vectors

# A vector's part outside the earlier ones' span is a rounding error below this share of its length.
_NULL = 1e-13
_UNROLL = 80  # up to this many coordinates of all vectors in a band, the step is unrolled
_MOST_NORMALS = 130_000  # for one example, whose counter has 16 bits for their pairs
_MATRICES = 4  # of the size of a band's factor, that a step works with
_BAND = "band"  # the name of the axis over which `vmap` maps the step
_STORE = jax.lax.optimization_barrier


class _Draw(NamedTuple):
    # The m Gaussian vectors that move the frame and then the input, each of shape (n + m, bands).
    fresh: Any
    noise: Array
    u: Array


class _Bartlett(NamedTuple):
    """How normals z become m short Gaussian vectors in each band. Vector j has normal coordinates
    along the `known` axes and j further ones, and then its length in all others, a χ variate.
    """

    m: int
    known: int
    sizes: Array | np.ndarray  # of the bands

    @property
    def normals(self) -> int:
        return self._first(self.m) * len(self.sizes)

    def lengths(self, z: Array) -> Array:
        """The normals that become χ variates, by vector and then by band."""
        z = self._by_band(z)
        return jnp.concatenate([z[self._first(j) + self.known + j] for j in range(self.m)])

    def vectors(self, z: Array, chi: Array) -> list[Float[Array, "known+m bands *runs"]]:
        z, length = self._by_band(z), self.known + self.m
        runs, chi = (1,) * (z.ndim - 2), chi.reshape(self.m, *z.shape[1:])
        place = np.arange(length).reshape(-1, 1, *runs)
        exists = place < self.sizes.reshape(-1, *runs)

        def vector(j: int) -> Array:
            # The slice runs on into the next vector's normals, which are left out again.
            normals, last = z[self._first(j) :][:length], self.known + j
            return jnp.where((place < last) & exists, normals, jnp.where(place == last, chi[j], 0))

        return list(map(vector, range(self.m)))

    def _first(self, j: int) -> int:
        """The number of normals that the vectors before the jth take in one band."""
        return j * self.known + j * (j + 1) // 2

    def _by_band(self, z: Array) -> Array:
        return z[: self.normals].reshape(-1, len(self.sizes), *z.shape[1:])


class BandKernel(NamedTuple):
    """The `Kernel` for bands, and the counterpart of `ShortVectors`."""

    n: int  # the tracked vectors
    m: int  # the fresh vectors of one example
    noises: int
    division: Division
    has_short_arrays: bool  # whether any code of the user's can be unrolled

    @property
    def fresh(self) -> _Bartlett:
        return _Bartlett(self.m, self.n, self.division.sizes)

    @property
    def pairs(self) -> int:
        return (self.fresh.normals + self.noises + 1) // 2

    @property
    def words(self) -> int:
        return self.pairs + 1

    @property
    def is_unrolled(self) -> bool:
        return self.n * (self.n + self.m) <= _UNROLL and self.has_short_arrays

    def split(self, matrix: Array, axis: int = 0) -> Any:
        """For an unrolled step, nested lists of the entries along this axis and the next. A loop
        then need not stack them after each step.
        """
        if not self.is_unrolled:
            return matrix
        return [list(row) for row in jnp.moveaxis(matrix, (axis, axis + 1), (0, 1))]

    def lengths(self, z: Array) -> Array:
        return self.fresh.lengths(z)

    def draw(self, z: Array, chi: Array, u: Array) -> _Draw:
        fresh, noise = self.fresh.vectors(z, chi), z[self.fresh.normals :][: self.noises]
        return _Draw(list(map(list, fresh)) if self.is_unrolled else fresh, noise, u)

    def learn(self, constants: Constants, state: BandFactors, draw: _Draw) -> BandFactors:
        """Each band takes the same step on its own coordinates, and all share their sums. So the
        program is as short as that for one band, and vectorises over the bands and the runs.
        """
        step = functools.partial(self._in_one_band, constants)
        step = unroll_arrays(step, _STORE) if self.is_unrolled else step
        if has_runs := draw.u.ndim:
            step = map_over_runs(step, shared=1)
        axis = -1 - has_runs
        indices = np.arange(len(self.division.sizes))
        bands: Any = constants.world.shares.variances, *self.division, indices
        axes = BandFactors(axis, axis, None), _Draw(axis, None, None)  # pyright: ignore[reportArgumentType]
        return jax.vmap(step, (0, *axes), axes[0], axis_name=_BAND)(bands, state, draw)

    def _in_one_band(
        self,
        constants: Constants,
        band: tuple[Array, ...],
        state: BandFactors,
        draw: _Draw,
    ) -> BandFactors:
        variance, size, frame_scale, index = band

        def total(sums: Array) -> Array:
            return jax.lax.psum(_STORE(sums), _BAND)

        def means(X: Rows) -> Array:
            return jax.lax.all_gather(jnp.sum(X, axis=1) / size, _BAND, axis=1)

        space = Space(
            lambda X, Y: total(overlaps(X, Y)),
            _STORE,
            lambda V: total(variance * overlaps(V, V)),
            Banding(means, index[None]),
            total,
        )
        # Unrolling drops the work on known zeros, so both triangular shapes are spelt out.
        V = jnp.concatenate([jnp.array(state.frame), jnp.array(state.learner)]) * np.tri(self.n)
        E, W = jnp.split(jnp.pad(V, ((0, 0), (0, self.m))), [len(state.frame)])
        fresh = jnp.array(draw.fresh) * np.tri(self.m, self.n + self.m, self.n)
        U = (
            vectors.orthonormal(frame_scale * fresh[:-1], E, 2, _STORE, total)
            if self.m > 1
            else None
        )
        E = _STORE(E + vectors.drift(space, constants, Vectors(W, E, state.extras), U))
        z = jnp.sqrt(variance) * fresh[-1]
        stimulus = vectors.present(space, constants, E, z, draw.u, draw.noise)
        dW, extras, _ = vectors.learn(space, constants, Vectors(W, E, state.extras), stimulus)
        learner, frame, *_ = _shorten(W + dW, E, extras, 1)
        learner, frame = map(self.split, _STORE((learner[..., 0], frame[..., 0])))
        return BandFactors(learner, frame, extras)


type _Factors = tuple[Placement, dict[str, Array]]  # with the extras


class BandedEngine(AbstractOverlapsEngine[BandFactors, _Factors]):
    """The overlaps engine for a model with a spectrum."""

    @classmethod
    def for_model(cls, model: AbstractModel, N: int, dtype: np.dtype) -> AbstractEngine:
        engine, layout = super().for_model(model, N, dtype), layout_of(model)
        require_float64("The overlaps engine with a spectrum")
        fresh = diffusing_rows(model) + 1
        in_one_band = _Bartlett(fresh, layout.tracked, np.ones(1)).normals
        if (most := _MOST_NORMALS // in_one_band) < layout.bands:
            raise ValueError(
                f"the overlaps engine takes at most {most} bands for this model, got "
                f"{layout.bands}; use fewer, or engine='weights'"
            )
        return engine

    @property
    def rounds_steps(self) -> bool:
        """Steps are in float64 whatever the dtype, since each rounds all coordinates anew."""
        return False

    def carry_conditions(self, model: AbstractModel, carry: BandFactors) -> Iterator[Condition]:
        """The bands have the sizes that the model gives at N. A diverged run's NaN passes."""
        if carry.sizes is not None:
            differs = abs(carry.sizes - Division.of(model, self.N).sizes) > 0
            yield Condition(
                ~differs, lambda: f"start comes from a spectrum with other fractions; {BEGIN_ANEW}"
            )

    def for_any_N(self, model: AbstractModel) -> Self:
        layout, division = layout_of(model), Division.of(model, self.N)
        most = max(layout.frame, diffusing_rows(model) + 1)
        # The degrees of freedom of a step's fresh vectors come first, then those of a start.
        known = np.roll(np.arange(layout.tracked + most), most)
        dofs = (division.sizes - known[:, None]).clip(0).ravel()
        chi = Chi.of_traced(dofs) if is_traced(dofs) else Chi.of(dofs.tolist(), float, False)
        return dataclasses.replace(self, N=np.float64(self.N), chi=chi, division=division)

    def kernel(self, model: AbstractModel) -> BandKernel:
        m = diffusing_rows(model) + 1
        sizes = layout_of(model).tracked, m, model.noises
        return BandKernel(*sizes, self.division, self.can_unroll(model))

    def form(self, model: AbstractModel) -> MatrixForm:
        return MatrixForm()

    def factor(self, model: AbstractModel, start: Tracked) -> _Factors:
        shares = shares_of(model.at(0.0))
        return jax.vmap(Placement.of, (0, None, None))(
            start, shares, self.division.sizes
        ), start.extras

    def realise(self, model: AbstractModel, keys: random.Words, factors: _Factors) -> BandFactors:
        sizes = self.division.sizes

        def one(key: random.Words, start: Placement, extras: dict[str, Array]) -> BandFactors:
            n, key = start.coordinates.shape[1], random.subkey(key, random.ORIENTATION)
            chi = self.chi._replace(series=self.chi.series[:, -n * len(sizes) :])
            Y = self._fresh_vectors(key, n, 0, chi).reshape(n, -1)
            W, E = start.vectors(Y, jnp.tile(jnp.arange(len(sizes)), n), self.division)
            return _shorten(W, E, extras, len(sizes))._replace(sizes=sizes.astype(float))

        return jax.vmap(one)(keys, *factors)

    def state(self, carry: BandFactors) -> Tracked:
        def one(factors: BandFactors) -> Tracked:
            V = jnp.concatenate([factors.learner, factors.frame])
            return Tracked(Bands.of(inner(V, V), len(factors.learner)), factors.extras)

        return jax.vmap(one)(carry)

    def carry_of(self, state: Tracked) -> BandFactors:
        """The inverse of `state`, for bands that have room for all the vectors."""

        def one(state: Tracked) -> BandFactors:
            rows = len(state.bands.Q)
            factor = cholesky(jnp.roll(state.bands.whole(WHITE), -rows, (0, 1)))
            return BandFactors(factor[-rows:], factor[:-rows], state.extras)

        return jax.vmap(one)(state)

    def advance(
        self,
        model: AbstractModel,
        keys: random.Words,
        carry: BandFactors,
        first: Array,
        last: Array,
    ) -> BandFactors:
        exact = dataclasses.replace(self, dtype=np.dtype(float))
        moved = super(BandedEngine, exact).advance(
            model, keys, self._split_entries(model, carry), first, last
        )
        return _stack_entries(moved)._replace(sizes=carry.sizes)

    def one_example(
        self, model: AbstractModel, keys: random.Words, carry: BandFactors, alphas: Array
    ) -> BandFactors:
        return _stack_entries(
            super().one_example(model, keys, self._split_entries(model, carry), alphas)
        )

    def advance_each(
        self,
        model: AbstractModel,
        keys: random.Words,
        carry: BandFactors,
        first: Array,
        last: Array,
    ) -> BandFactors:
        return _stack_entries(
            super().advance_each(model, keys, self._split_entries(model, carry), first, last)
        )

    def _split_entries(self, model: AbstractModel, carry: BandFactors) -> BandFactors:
        split = self.kernel(model).split
        return BandFactors(split(carry.learner, 1), split(carry.frame, 1), carry.extras)

    def turn(self, keys: random.Words, carry: BandFactors, move: Move) -> BandFactors:
        def one(key: random.Words, factors: BandFactors) -> BandFactors:
            frame, n, bands = factors.frame.shape
            W, E = _lengthen(factors, frame)
            U = _directions(self._fresh_vectors(key, frame, n, self.chi), E, self.division)
            moved = E + vectors.frame_change(move, None, E, U)
            return _shorten(W, moved, factors.extras, bands)._replace(sizes=factors.sizes)

        return jax.vmap(one)(keys, carry)

    def narrowest(self, model: AbstractModel) -> int:
        return 16  # the bands fill the rest of the vector registers

    def cost(self, model: AbstractModel) -> int:
        # With its reflections, a band's step takes about three times as long as a white one.
        return 3 * layout_of(model).bands * super().cost(model)

    def footprint(self, model: AbstractModel) -> int:
        layout = layout_of(model)
        return _MATRICES * np.float64().itemsize * layout.bands * layout.tracked**2

    def _fresh_vectors(self, key: random.Words, m: int, known: int, chi: Chi) -> Array:
        fresh = _Bartlett(m, known, self.division.sizes)
        z = random.table(key, 0, 1, fresh.normals, np.dtype(float))[0]
        return jnp.stack(fresh.vectors(z, chi(fresh.lengths(z))))


def _stack_entries(carry: BandFactors) -> BandFactors:
    if not isinstance(carry.learner, list):
        return carry
    learner, frame = (jnp.moveaxis(jnp.array(x), 2, 0) for x in carry[:2])
    return BandFactors(learner, frame, carry.extras)


def _directions(fresh: Float[Array, "m n+m bands"], E: Rows, division: Division) -> Rows:
    return vectors.orthonormal(
        (fresh * division.frame_scales).reshape(len(fresh), -1), E, 2, _STORE
    )


def _lengthen(state: BandFactors, m: int) -> tuple[Rows, Rows]:
    W, E = (
        jnp.pad(x, ((0, 0), (0, m), (0, 0))).reshape(len(x), -1)
        for x in (state.learner, state.frame)
    )
    return W, E


def _shorten(W: Rows, E: Rows, extras: dict[str, Array], bands: int) -> BandFactors:
    """Reduces n vectors to n coordinates in each band, by Householder reflections. A Cholesky
    factor would lose track of which coordinates exist in a small band.
    """
    rest = jnp.concatenate([E, W])
    rest = _STORE(rest.reshape(len(rest), -1, bands))
    squared_lengths, columns = jnp.sum(rest**2, axis=1), []
    for j in range(len(rest)):
        x, later = rest[0], rest[1:]
        along = _STORE(jnp.sum(rest * x, axis=1))
        # A rounding error must not choose the axes, or a run would depend on its last bits.
        is_null = along[0] <= _NULL**2 * squared_lengths[j]
        length = jnp.sqrt(jnp.where(is_null, 1, along[0]))
        column = jnp.where(is_null, rest[:, 0], along / length)
        columns.append(jnp.pad(column, ((j, 0), (0, 0))))
        signed = jnp.where(x[0] < 0, -length, length)
        share = (along[1:] + signed * later[:, 0]) / (length * (length + abs(x[0])))
        rest = _STORE(later[:, 1:] - jnp.where(is_null, 0, share)[:, None] * x[1:])
    factor = jnp.stack(columns, axis=1)
    return BandFactors(factor[len(E) :], factor[: len(E)], extras)
