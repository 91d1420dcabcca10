"""Counter-based random numbers in a form that XLA turns into vector code.

The bits are JAX's own: Threefry-2x32 with 20 rounds (Salmon et al., SC 2011). The transforms are
polynomials, since XLA's float64 logarithm and sine call the C library one number at a time.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from .._base.checks import integer, is_traced
from .._jax.polynomial import fit, horner

Words = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]

# The purposes for `subkey`.
ORIENTATION, DIRECTIONS, LABEL, SWITCH, LEAP = range(5)

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_BARRIER = jax.lax.optimization_barrier
_QUARTER = np.uint32(2**30)
LARGEST_NORMAL = math.sqrt(2 * 33 * math.log(2))  # the radius at the least uniform number, 2⁻³³


def threefry(key: Words, counter: Words, store: Any = None) -> Words:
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
        x, y = _stored((x, y), store) if store and group % 2 else (x, y)
    return x, y


def index(name: str, value: Any) -> Any:
    """A checked seed or number of a run, which may be traced."""
    if not is_traced(value):
        return np.asarray(integer(name, value, 0, jnp.iinfo(jnp.result_type(int)).max))
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be one integer, got {value!r}")
    return value


def unspent(seed: Any, spent: Any) -> Any:
    """The seed if it exceeds all `spent` seeds, or else a larger one that is derived from it.

    So the seeds rise along any chain of runs that each begin from the end of the last, and no
    random number comes twice.
    """
    xp: Any = jnp if is_traced(seed, spent) else np
    limits, spent = jnp.iinfo(jnp.result_type(int)), xp.asarray(spent)
    # As a float, a large seed has been rounded, perhaps downwards.
    slack = 1 + 4 * float(jnp.finfo(spent.dtype).eps)
    last = xp.minimum(spent.max() * slack, limits.max / slack).astype(limits.dtype)
    with jax.ensure_compile_time_eval():
        high, low = (x.astype(last.dtype) for x in threefry(_halves(seed), _halves(last)))
        # With this many bits, different seeds stay different and long chains stay in range.
        stride = (high << 16 << 16 | low) & (1 << 5 * limits.bits // 8) - 1
        return xp.where(seed > last, seed, (last + 1 + stride) & limits.max)


def most_examples() -> int:
    return min(2**47, jnp.iinfo(jnp.result_type(int)).max - 2)


def run_keys(seed: Any, runs: Array) -> Words:
    """The keys of the runs with these numbers. They differ, as Threefry permutes its counters."""
    return threefry(_halves(seed), _halves(runs))


def _stored(words: Words, store: Any) -> Words:
    """Stores both words as one complex array, so that the hash is computed once. XLA's CPU kernels
    have one output, and a complex one still vectorises.
    """
    pair = store(jax.lax.complex(*(jax.lax.bitcast_convert_type(x, np.float32) for x in words)))
    first, second = (jax.lax.bitcast_convert_type(x, np.uint32) for x in (pair.real, pair.imag))
    return first, second


def counter(example: Array, slot: Any, offset: Any = 0) -> Words:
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


def _halves(number: Any) -> Words:
    number = jnp.asarray(number)
    return (number >> 16 >> 16).astype(np.uint32), number.astype(np.uint32)


def table(
    key: Words, first_row: int, rows: int, columns: int, dtype: Any, store: Any = _BARRIER
) -> Array:
    """A table of standard normals. A row does not depend on which other rows are asked for."""
    row = np.arange(first_row, first_row + rows, dtype=np.uint32)[:, None]
    half = (columns + 1) // 2
    words = threefry(key, (jnp.asarray(row), jnp.arange(half, dtype=np.uint32)), store)
    # The cosines and then the sines, from one kernel.
    turns = store(_folded(words[1][:, None] + np.array([[_QUARTER], [0]], np.uint32)))
    pairs = store(radius(words[0], dtype))[:, None] * _sine(turns, dtype)
    return store(pairs).reshape(rows, 2 * half)[:, :columns]


def normals(words: Words, dtype: Any, store: Any = lambda arrays: arrays) -> tuple[Array, Array]:
    """Two independent standard normals, by Box and Muller's method."""
    length, turns = (
        radius(words[0], dtype),
        store((_folded(words[1] + _QUARTER), _folded(words[1]))),
    )
    return length * _sine(turns[0], dtype), length * _sine(turns[1], dtype)


def uniform(word: UInt32[Array, "..."], dtype: Any) -> Array:
    """The middle of one of 2³² equal parts of (0, 1). In float32 it may round to 1."""
    return (word.astype(dtype) + 0.5) * 2.0**-32


def radius(word: UInt32[Array, "..."], dtype: Any) -> Array:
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


def _folded(word: UInt32[Array, "..."]) -> Array:
    """The turn word / 2³², reflected into [−¼, ¼] with the same sine, as a signed integer."""
    turn = jax.lax.bitcast_convert_type(word, np.int32)
    return jnp.where((turn ^ (turn << 1)) < 0, np.int32(2**31 - 1) - turn, turn)


def _sine(folded: Array, dtype: Any) -> Array:
    series = fit(lambda x: np.sinc(np.sqrt(x) / 2) * np.pi / 2, 0, 1, np.finfo(dtype).eps)
    x = (folded.astype(dtype) + 0.5) * 2.0**-30
    return x * horner(series, x * x)
