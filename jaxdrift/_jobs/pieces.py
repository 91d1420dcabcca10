"""A piece: what a swept function returned for some cells, as a checkpoint holds it."""

import json
from typing import NamedTuple

import jax
import numpy as np

from .._results.base import AbstractResult


class Label(NamedTuple):
    """Says where in a function's output an array is. `naming.py` gives it its final name."""

    # The path to a result or to a bare array, such as "['late']['curve']", and as "late_curve".
    path: str
    prefix: str
    # The quantity of a result, such as "error". A bare array has None.
    quantity: str | None = None
    is_coordinate: bool = False


class Variable(NamedTuple):
    """An array, with the names of its last axes. Any axes before those count cells."""

    dims: tuple[str, ...]
    values: np.ndarray


class Piece(NamedTuple):
    """Some cells of a sweep. Every array has a row for each of them."""

    cells: np.ndarray
    # The value of each cell's `Status`.
    codes: np.ndarray
    arrays: list[np.ndarray]
    # Each array's label and dimensions. A compiled chunk has None: its arrays are the leaves of the
    # trace's output, which are labelled once for the whole block.
    layout: tuple[tuple[Label, tuple[str, ...]], ...] | None = None

    def select(self, rows: np.ndarray) -> "Piece":
        arrays = [array[rows] for array in self.arrays]
        return Piece(self.cells[rows], self.codes[rows], arrays, self.layout)

    def pack(self) -> list[np.ndarray]:
        return [np.array(json.dumps(self.layout)), self.cells, self.codes, *self.arrays]

    @classmethod
    def unpack(cls, packed: list[np.ndarray]) -> "Piece":
        text, cells, codes, *arrays = packed
        if (layout := json.loads(text.item())) is not None:
            layout = tuple((Label(*label), tuple(dims)) for label, dims in layout)
        return cls(cells, codes, arrays, layout)


def concatenate(pieces: list[Piece]) -> Piece:
    """One piece from several whose layouts and shapes are the same."""
    if len(pieces) == 1:
        return pieces[0]
    columns = zip(*([piece.cells, piece.codes, *piece.arrays] for piece in pieces), strict=True)
    cells, codes, *arrays = map(np.concatenate, columns)
    return Piece(cells, codes, arrays, pieces[0].layout)


def label_output(output: object, cells: np.ndarray, codes: np.ndarray, is_batch: bool) -> Piece:
    """The piece for a function's output. Only in a batch do its leaves have an axis of cells."""
    found = {}
    parts = jax.tree.leaves_with_path(output, is_leaf=lambda x: isinstance(x, AbstractResult))
    for keys, part in parts:
        path = jax.tree_util.keystr(keys)
        prefix = jax.tree_util.keystr(keys, simple=True, separator="_")
        if isinstance(part, AbstractResult):
            for quantity, variable in part.variables().items():
                found[Label(path, prefix, quantity)] = variable
            for quantity, variable in part.coordinates().items():
                found[Label(path, prefix, quantity, is_coordinate=True)] = variable
        else:
            rank = np.ndim(part) - 1 if is_batch else np.ndim(part)
            found[Label(path, prefix)] = tuple(map(str, range(rank))), part

    def with_rows(dims: tuple[str, ...], values: np.ndarray) -> np.ndarray:
        # A coordinate that is the same in every cell has no rows even in a batch.
        return np.broadcast_to(values, (len(cells), *values.shape[values.ndim - len(dims) :]))

    arrays = []
    for dims, values in found.values():
        arrays.append(with_rows(dims, np.asarray(values) if is_batch else np.asarray(values)[None]))
    return Piece(cells, codes, arrays, tuple((label, dims) for label, (dims, _) in found.items()))
