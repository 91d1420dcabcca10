"""The loops that scale a whole table, row by row. `_core/scaling.py` has the rule."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._base.host import compiler_options
from .._base.input_table import empty_aligned
from .._base.stream_table import StreamTable
from .._core.scaling import Centred, Scaler
from .._jax.program import HostProgram
from .._jax.stretches import read_stretch, write_stretch

_BLOCK = 2**16  # numbers that one call scales: they stay in a core's cache, and outweigh the call


def standardise_flat(
    scaler: Scaler, numbers: Float[Array, " length"], count: Int[Array, ""]
) -> tuple[Scaler, Float[Array, " length"]]:
    """`standardise` for the first `count` of the rows that follow one another in `numbers`. The
    roots are taken afterwards, all at once, so that they vectorise however short a row is.
    """
    N = len(scaler.rounding)

    def one_row(index: Array, carry: tuple[Scaler, Centred]) -> tuple[Scaler, Centred]:
        row = read_stretch(numbers, index * N, N)
        scaler = carry[0].including(row)
        parts = zip(carry[1], scaler.centre(row), strict=True)
        return scaler, Centred(*(write_stretch(every, x, index * N) for every, x in parts))

    blank = Centred(jnp.zeros_like(numbers), jnp.ones_like(numbers))
    scaler, centred = jax.lax.fori_loop(0, count, one_row, (scaler, blank))
    return scaler, centred.scale()


@HostProgram
def standardise(scaler: Scaler, X: Float[Array, "rows N"]) -> tuple[Scaler, Float[Array, "rows N"]]:
    """The scaler after these rows, and each row as scaled when it came."""

    def one_row(scaler: Scaler, row: Array) -> tuple[Scaler, Array]:
        scaler = scaler.including(row)
        return scaler, scaler.scale(row)

    return jax.lax.scan(one_row, scaler, X)


_standardise_block = HostProgram(standardise_flat, compiler_options)


def write_standardised(scaler: Scaler, table: StreamTable, out: np.ndarray) -> Scaler:
    """`standardise` in blocks, which writes to `out` and compiles nothing for another length."""
    length = -(-_BLOCK // table.shape[1])
    block = empty_aligned((length, table.shape[1]))
    for first in range(0, len(table), length):
        count = min(length, len(table) - first)
        block[:count] = table.read(first, count)
        scaler, scaled = _standardise_block(scaler, block.ravel(), np.int64(count))
        out[first : first + count] = np.asarray(scaled).reshape(block.shape)[:count]
    return scaler
