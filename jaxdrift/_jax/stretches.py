"""Reads and writes a stretch of an array in a compiled loop, at the least cost for each turn."""

import jax
import numpy as np
from jaxtyping import Array, ArrayLike


def read_stretch(numbers: Array | np.ndarray, start: ArrayLike, size: int) -> Array:
    """`numbers[start : start + size]`, without the work of allowing for a negative start."""
    return jax.lax.dynamic_slice_in_dim(numbers, start, size, allow_negative_indices=False)


def write_stretch(whole: Array | np.ndarray, part: Array | np.ndarray, start: ArrayLike) -> Array:
    """Replaces a stretch of the last axis. `.at[].set` is a scatter, which splits a CPU's loop into
    many kernels.
    """
    return jax.lax.dynamic_update_slice_in_dim(
        whole, part, start, whole.ndim - 1, allow_negative_indices=False
    )
