"""Tells whether a checkpoint's cells are a sweep's own, by working some of them out again."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._checkpoints.store import Checkpoint
from .._checkpoints.study import another_study
from .._checks import warn
from .._results.status import Status
from .._user_code.reading import has_user_code
from .cells import Cells
from .grid import Arrays
from .plain_cells import PlainCells

# For this long, pieces beyond the first and the last are done again too.
_SECONDS = 10.0
# Relative. Other software gives a curve to about this.
_TOLERANCE = 1e-7
# Their order or their last digits depend on rounding, as does an optimum's place in a flat valley.
_UNSTEADY = "eigenvalues", "hessian", "best_"


class _Piece(NamedTuple):
    block: Cells | PlainCells
    cells: Any  # their numbers within the block
    saved: Arrays | Status

    def repeats(self) -> bool:
        return _alike(self.saved, self.block.again(self.cells))


def reproduces(
    blocks: list[Cells | PlainCells], released_digest: Callable[[], str], checkpoint: Checkpoint
) -> bool:
    """`released_digest` is all that an unnumbered file says of its study. A match is proof."""
    digest = checkpoint.get("study")
    if digest is not None and digest[0].item() == released_digest():
        return True
    pieces = _pieces(blocks, checkpoint)
    if len(pieces) != len(set(checkpoint.keys()) - {"study"}):
        return False
    telling = [piece for piece in pieces if _is_telling(piece.saved)] or pieces
    ends, deadline = telling[-1:] + telling[:-1][:1], time.monotonic() + _SECONDS
    if not all(piece.repeats() for piece in ends):
        return False
    trusted = 0
    for piece in pieces[::-1]:
        if any(piece is end for end in ends):
            continue
        if time.monotonic() > deadline:
            trusted += np.size(piece.cells)
        elif not piece.repeats():
            return False
    own_code = any(not x.block.verb or has_user_code(x.block.model) for x in blocks)
    if trusted and (own_code or not checkpoint.format):
        warn(
            f"checkpoint {str(checkpoint.path)!r} was written by other software or on another "
            f"machine. The cells that were done again agree, and {trusted} others are taken on "
            f"trust: if you have changed {'your code' if checkpoint.format else 'anything'} "
            "since, give another path"
        )
    return True


def check_plain_cells(blocks: list[Cells | PlainCells], checkpoint: Checkpoint) -> None:
    """Does one saved cell again, since little is known of a function that JAX cannot trace."""
    unknown = [x for x in blocks if isinstance(x, PlainCells) and not x.block.verb]
    pieces = _pieces(unknown, checkpoint)
    if pieces and not pieces[-1].repeats():
        raise another_study(checkpoint, "a saved cell comes out otherwise when done again")


def _pieces(blocks: list[Any], checkpoint: Checkpoint) -> list[_Piece]:
    """In the grid's order, but with those that say little of the study first."""
    pieces = [_Piece(block, *piece) for block in blocks for piece in block.saved(checkpoint)]
    return sorted(
        pieces, key=lambda x: (_is_telling(x.saved), x.block.block.place, np.min(x.cells))
    )


def _is_telling(found: Arrays | Status) -> bool:
    """Whether it has a real number other than 0 and NaN."""
    values = [] if isinstance(found, Status) else [np.asarray(x) for _, x in found[0].values()]
    return any(x.dtype.kind in "fiu" and np.nan_to_num(x).any() for x in values)


def _alike(first: Arrays | Status, second: Arrays | Status) -> bool:
    if isinstance(first, Status) or isinstance(second, Status):
        return first == second

    def alike(x: Any, y: Any) -> bool:
        x, y = np.asarray(x), np.asarray(y)
        if x.shape != y.shape or not x.dtype.kind == y.dtype.kind == "f":
            return np.array_equal(x, y)
        relative = max(_TOLERANCE, np.finfo(x.dtype).eps ** 0.5)
        return np.allclose(x, y, relative, 1e-3 * relative, equal_nan=True)

    old, new = first[0] | first[1], second[0] | second[1]
    steady = [name for name in old if not any(word in name for word in _UNSTEADY)]
    return all(name in new and alike(old[name][1], new[name][1]) for name in steady or old)
