"""Counter-based random numbers in a form that XLA turns into vector code.

The bits are JAX's own: Threefry-2x32 with 20 rounds (Salmon et al., SC 2011). The transforms are
polynomials, since XLA's float64 logarithm and sine call the C library one number at a time.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, UInt32

from .._base.checks import array_module, integer, is_traced
from .._jax.polynomial import chebyshev, fit, horner

Words = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]

# The purposes for `subkey`.
ORIENTATION, DIRECTIONS, LABEL, SWITCH, LEAP = range(5)

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_BARRIER = jax.lax.optimization_barrier
_QUARTER = np.uint32(2**30)
LARGEST_NORMAL = math.sqrt(2 * 33 * math.log(2))  # the radius at the least uniform number, 2⁻³³
# Possible lengths of a χ series. One degree of freedom takes 74 terms, and a thousand take 8.
_TERMS = 9, 14, 21, 37, 80
_CHI_ACCURACY = 1e-12  # relative; SciPy's quantiles are no better
_CHI_NODES = 160  # of the interpolation, which is then cut to the terms that matter
# From this many degrees of freedom SciPy's tails are inaccurate, and an expansion suffices.
_MANY_DOFS = 10**5


class Store(Protocol):
    """Makes XLA keep arrays, and not repeat their work for each consumer."""

    def __call__[Tree](self, arrays: Tree, /) -> Tree: ...


def threefry(key: Words, counter: Words, store: Store | None = None) -> Words:
    """The hash of the counter. With `store` it takes three short kernels, whose iterations a CPU
    can overlap better than those of one long kernel.
    """
    keys = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ (y << bits | y >> (32 - bits))
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + np.uint32(group))
        x, y = _store_words((x, y), store) if store and group % 2 else (x, y)
    return x, y


def check_index(name: str, value: object) -> Any:
    """A seed or the number of a run, as an array, which may be traced."""
    if not (isinstance(value, jax.Array) and is_traced(value)):
        return np.asarray(integer(name, value, 0, jnp.iinfo(jnp.result_type(int)).max))
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be one integer, got {value!r}")
    return value


def fresh_seed(seed: ArrayLike, spent: ArrayLike) -> Array:
    """The seed if it exceeds all `spent` seeds, or else a larger one that is derived from it.

    So the seeds rise along any chain of runs that each begin from the end of the last, and no
    random number comes twice.
    """
    xp = array_module(seed, spent)
    limits, used = jnp.iinfo(jnp.result_type(int)), xp.asarray(spent)
    # As a float, a large seed has been rounded, perhaps downwards.
    slack = 1 + 4 * float(jnp.finfo(used.dtype).eps)
    last = xp.minimum(used.max() * slack, limits.max / slack).astype(limits.dtype)
    with jax.ensure_compile_time_eval():
        high, low = (x.astype(last.dtype) for x in threefry(_halves(seed), _halves(last)))
        # With this many bits, different seeds stay different and long chains stay in range.
        stride = (high << 16 << 16 | low) & (1 << 5 * limits.bits // 8) - 1
        return xp.where(last < seed, seed, (last + 1 + stride) & limits.max)


def most_examples() -> int:
    return min(2**47, jnp.iinfo(jnp.result_type(int)).max - 2)


def run_keys(seed: ArrayLike, runs: ArrayLike) -> Words:
    """The keys of the runs with these numbers. They differ, as Threefry permutes its counters."""
    return threefry(_halves(seed), _halves(runs))


def _store_words(words: Words, store: Store) -> Words:
    """Stores both words as one complex array, so that the hash is computed once. XLA's CPU kernels
    have one output, and a complex one still vectorises.
    """
    pair = store(jax.lax.complex(*(jax.lax.bitcast_convert_type(x, np.float32) for x in words)))
    first, second = (jax.lax.bitcast_convert_type(x, np.uint32) for x in (pair.real, pair.imag))
    return first, second


def counter(example: Array, slot: ArrayLike, offset: ArrayLike = 0) -> Words:
    """A counter, with 48 bits for the example and 16 for the slot within it.

    `offset` is added to the example, and must not carry into its upper word.
    """
    high, low = _halves(example)
    return high << 16 | slot, low + offset


def subkey(key: Words, purpose: int) -> Words:
    """A key for one purpose, such as `LABEL`. No example or row of a `table` has its counter."""
    return threefry(key, (jnp.asarray(np.uint32(2**32 - 1)), jnp.asarray(np.uint32(purpose))))


def switch_key(key: Words, example: Array, rank: Array) -> Words:
    """A key for one of the switches that come after that many examples."""
    return threefry(subkey(key, SWITCH), counter(example, rank.astype(np.uint32)))


def leap_keys(keys: Words, positions: Array) -> Words:
    """A key for each run's leap, which begins after that many examples."""
    return threefry(subkey(keys, LEAP), _halves(positions))


def _halves(number: ArrayLike) -> Words:
    number = jnp.asarray(number)
    return (number >> 16 >> 16).astype(np.uint32), number.astype(np.uint32)


def table(
    key: Words, first_row: int, rows: int, columns: int, dtype: DTypeLike, store: Store = _BARRIER
) -> Array:
    """A table of standard normals. A row does not depend on which other rows are asked for."""
    row = np.arange(first_row, first_row + rows, dtype=np.uint32)[:, None]
    half = (columns + 1) // 2
    words = threefry(key, (jnp.asarray(row), jnp.arange(half, dtype=np.uint32)), store)
    return normals(words, dtype, store, axis=1)[:, :columns]


def normals(
    words: Words, dtype: DTypeLike, store: Store = lambda arrays: arrays, axis: int = 0
) -> Array:
    """Two independent standard normals for each pair of words, by Box and Muller's method.

    Along `axis` come all the cosines and then all the sines. One kernel makes both, which is faster
    than joining them afterwards.
    """
    shape = words[0].shape
    shifts = np.array([_QUARTER, 0], np.uint32).reshape(2, *(1,) * (len(shape) - axis))
    turns = store(_fold(jnp.expand_dims(words[1], axis) + shifts))
    pairs = jnp.expand_dims(store(radius(words[0], dtype)), axis) * _sine(turns, dtype)
    return store(pairs).reshape(*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])


def uniform(word: UInt32[Array, "..."], dtype: DTypeLike) -> Array:
    """The middle of one of 2³² equal parts of (0, 1). In float32 it may round to 1."""
    return (word.astype(dtype) + 0.5) * 2.0**-32


def radius(word: UInt32[Array, "..."], dtype: DTypeLike) -> Array:
    """√(−2 log u), the length of a pair of standard normals."""
    info = np.finfo(dtype)
    signed = np.dtype(f"int{info.bits}")
    # u = 2^e m with m in [√½, √2), and log m = 2 artanh s with s = (m − 1) / (m + 1).
    bits = jax.lax.bitcast_convert_type(uniform(word, dtype), signed)
    e = (bits - np.sqrt(np.array(0.5, dtype)).view(signed)) >> info.nmant
    m = jax.lax.bitcast_convert_type(bits - (e << info.nmant), dtype)
    series = fit(lambda x: -4 * np.arctanh(x**0.5) / x**0.5, 0, (3 - 8**0.5) ** 2, info.eps)
    s = (m - 1) / (m + 1)
    whole = -2 * math.log(2) * e.astype(np.int32).astype(dtype)
    return jnp.sqrt(whole + s * horner(series, s * s))


def _fold(word: UInt32[Array, "..."]) -> Array:
    """The turn word / 2³², reflected into [−¼, ¼] with the same sine, as a signed integer."""
    turn = jax.lax.bitcast_convert_type(word, np.int32)
    return jnp.where((turn ^ (turn << 1)) < 0, np.int32(2**31 - 1) - turn, turn)


def _sine(folded: Array, dtype: DTypeLike) -> Array:
    series = fit(lambda x: np.sinc(np.sqrt(x) / 2) * np.pi / 2, 0, 1, np.finfo(dtype).eps)
    x = (folded.astype(dtype) + 0.5) * 2.0**-30
    return x * horner(series, x * x)


class Chi(NamedTuple):
    """Chebyshev series that map standard normals to χ variates of the same quantile.

    The map is smooth, so a polynomial gives it for any degrees of freedom, with no rejection loop.
    The coefficients are a program's arguments, so that one program serves every N.
    """

    series: Float[np.ndarray, "terms variates"]
    # The index of the shortest of `_TERMS` that suffices.
    length: Any

    @classmethod
    def of(cls, dofs: Sequence[int], dtype: DTypeLike, fixed_length: bool = True) -> "Chi":
        """With `fixed_length` the program needs no branch, but serves only similar `dofs`."""
        each = [_chi_series(dof, max(_CHI_ACCURACY, float(np.finfo(dtype).eps))) for dof in dofs]
        series = np.array([[*x, *[0] * (_TERMS[-1] - len(x))] for x in each], dtype).T
        length = np.searchsorted(_TERMS, max(map(len, each))).astype(np.int32)
        return cls(series[: _TERMS[length]], int(length)) if fixed_length else cls(series, length)

    @classmethod
    def of_traced(cls, dofs: Array) -> "Chi":
        """For traced `dofs`: the host computes the series, in float64, when the program runs."""

        def on_host(dofs: np.ndarray) -> "Chi":
            return cls.of(np.asarray(dofs).tolist(), float, fixed_length=False)

        shapes = (
            jax.ShapeDtypeStruct((_TERMS[-1], len(dofs)), float),
            jax.ShapeDtypeStruct((), np.int32),
        )
        return jax.pure_callback(on_host, cls(*shapes), dofs, vmap_method="sequential")  # pyright: ignore[reportArgumentType]

    def without_scatter(self) -> "Chi":
        """Constants with the same mean squares, by Gauss's rule with three nodes."""
        nodes = np.tile([0, 3**0.5, -(3**0.5)], (self.series.shape[1], 1))
        roots = jnp.sqrt(jnp.sum(self(jnp.asarray(nodes)) ** 2 * np.array([4, 1, 1]) / 6, axis=1))
        series: Any = jnp.zeros_like(self.series).at[0].set(roots)
        return self._replace(series=series)

    def __call__(self, z: Float[Array, "variates *runs"]) -> Array:
        """The χ variates for the normals z. Row i has the i-th of the degrees of freedom."""

        def sum_series(terms: int) -> Array:
            series = self.series[:terms, : len(z)].reshape(terms, len(z), *(1,) * (z.ndim - 1))
            return chebyshev(list(series), z / LARGEST_NORMAL)

        if isinstance(self.length, int):
            return sum_series(_TERMS[self.length])
        return jax.lax.switch(self.length, [functools.partial(sum_series, n) for n in _TERMS])


@functools.cache
def _chi_series(dof: int, tolerance: float) -> tuple[float, ...]:
    if not dof:
        return (0.0,)

    def quantile(x: np.ndarray) -> np.ndarray:
        z = x * LARGEST_NORMAL
        if dof >= _MANY_DOFS:  # the Cornish–Fisher expansion
            r = math.sqrt(2 * dof)
            terms = [r * z, 2 * (z**2 - 1) / 3, (z**3 - 7 * z) / (9 * r)]
            terms += [(32 - 14 * z**2 - 6 * z**4) / (405 * dof)]
            return np.sqrt(dof + sum(terms) + (9 * z**5 + 256 * z**3 - 433 * z) / (4860 * r * dof))
        tail = scipy.special.ndtr(-abs(z))
        inverses = (
            scipy.special.gammaincinv(dof / 2, tail),
            scipy.special.gammainccinv(dof / 2, tail),
        )
        return np.sqrt(2 * np.where(z < 0, *inverses))

    series = np.polynomial.Chebyshev.interpolate(quantile, _CHI_NODES).coef.astype(float)
    return tuple(np.polynomial.chebyshev.chebtrim(series, tolerance * series[0]).tolist())
