"""Drives a simulation from Python, in tiles of runs and segments of time.

A tile fits the cache and has a core to itself. A segment lasts a fraction of a second, so that
Ctrl-C is heard and progress is seen. Neither changes any run.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._host import compiler_options, cores, in_parallel, progress_bar
from .._models.base import AbstractModel
from . import random
from .engine import AbstractEngine
from .segments import Records, begin, segment

_SLOTS = 32  # records in a segment
_SEGMENT_NANOSECONDS = 2e8


def tile_width(engine: AbstractEngine, model: AbstractModel, runs: int) -> int:
    """A power of two, so that few programs are compiled."""
    on_cpu = jax.default_backend() == "cpu"
    widest, room = (128, 2**20) if on_cpu else (2**20, 2**30)
    fits = max(1, room // engine.footprint(model))
    return min(widest, 1 << (fits.bit_length() - 1), 1 << (runs - 1).bit_length())


def run_tiles(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    start: Any,
    marks: np.ndarray,
    keep: bool,
    progress: bool | None,
) -> tuple[Any, Records]:
    """The last carries, if kept, and the records at marks[1:]. `start` has an axis of runs."""
    runs = len(keys[0])
    width = tile_width(engine, model, runs)
    keys, start = jax.tree.map(np.asarray, (keys, start))
    begin_tile, advance_tile = _programs(engine, model.shape[1])
    stride = max(1, int(_SEGMENT_NANOSECONDS / (min(width, 128) * engine.cost(model))))

    def tile(first: int) -> tuple[random.Words, Any]:
        # The last tile is filled up with copies of the last run.
        index = np.minimum(np.arange(first, first + width), runs - 1)
        return jax.tree.map(lambda x: x[index], (keys, start))

    carry_shapes = jax.eval_shape(begin_tile, *tile(0))
    slots = np.zeros(_SLOTS + 1, int)
    shapes = jax.eval_shape(advance_tile, model, tile(0)[0], carry_shapes, slots, 0)[1]
    records = jax.tree.map(
        lambda s: np.empty((runs, len(marks) - 1, *s.shape[2:]), s.dtype), shapes
    )
    carries = jax.tree.map(
        lambda s: np.empty((runs, *s.shape[1:]), s.dtype), carry_shapes if keep else None
    )

    def work(first: int, cancelled: threading.Event) -> None:
        rows, count = slice(first, first + width), min(width, runs - first)
        tile_keys, tile_start = tile(first)
        carry = begin_tile(tile_keys, tile_start)
        for stops, done, new in _segments(marks, stride):
            if cancelled.is_set():
                return
            padded = np.pad(stops, (0, _SLOTS + 1 - len(stops)), mode="edge")
            carry, found = advance_tile(model, tile_keys, carry, padded, len(stops) - 1)
            for whole, part in zip(*map(jax.tree.leaves, (records, found)), strict=True):
                whole[rows, done : done + new] = np.asarray(part)[:new, :count].swapaxes(0, 1)
            tick(count * int(stops[-1] - stops[0]))
        if keep:
            for whole, part in zip(carries, carry, strict=True):
                whole[rows] = np.asarray(part)[:count]

    with progress_bar("simulating", runs * int(marks[-1] - marks[0]), progress) as tick:
        in_parallel(work, range(0, runs, width), cores())
    return carries, records


@functools.cache
def _programs(engine: AbstractEngine, M: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    advance = jax.jit(functools.partial(segment, engine), compiler_options=compiler_options())
    return jax.jit(functools.partial(begin, engine, M)), advance


def _segments(marks: np.ndarray, stride: int) -> Iterator[tuple[np.ndarray, int, int]]:
    """Each segment's marks, the number of records before it, and the number that it adds."""
    position, done = marks[0], 0
    while done < len(marks) - 1:
        ahead = marks[done + 1 : done + 1 + _SLOTS]
        new = int(np.searchsorted(ahead, position + stride, side="right"))
        stops = np.concatenate([[position], ahead[:new] if new else [position + stride]])
        yield stops, done, new
        position, done = stops[-1], done + new
