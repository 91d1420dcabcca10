"""Tells whether a checkpoint's cells belong to a sweep, by recomputing all of them."""

from typing import Any, NamedTuple

import numpy as np

from .._core.authorship import has_user_code
from .._results.status import Status
from .cells import Cells
from .checkpoint import Checkpoint
from .grid import Arrays
from .plain_cells import PlainCells

# The relative accuracy to which other versions of the software reproduce a curve.
_TOLERANCE = 1e-7
# These variables may differ within one study. The order and the last digits of eigenvalues
# depend on rounding, as does an optimum's place in a flat valley.
_UNSTEADY = "eigenvalues", "hessian", "best_"


class _Piece(NamedTuple):
    block: Cells | PlainCells
    cells: Any  # their numbers within the block
    saved: Arrays | Status

    @property
    def key(self) -> str:
        return self.block.block.key(np.ravel(self.cells)[0])


def outdated(blocks: list[Cells | PlainCells], checkpoint: Checkpoint) -> list[str] | None:
    """The keys of the pieces whose results have changed, or None if they are another study's."""
    keys = set(checkpoint.keys())
    pieces = [_Piece(block, *piece) for block in blocks for piece in block.saved(checkpoint)]
    # Without user code, equal arguments prove that any difference comes from an upgrade.
    is_known = not any(not x.block.verb or has_user_code(x.block.model) for x in blocks)
    if len(pieces) != len(keys) and not is_known:
        return None
    for piece in pieces:
        # A simulation within a user's function is keyed by its arguments, so it can be reused.
        within = Checkpoint() if piece.block.block.verb else checkpoint
        names = _differing(piece.saved, piece.block.again(piece.cells, within))
        if not names:
            keys.remove(piece.key)
        elif not is_known and not all(any(word in name for word in _UNSTEADY) for name in names):
            return None
    return sorted(keys)


def _differing(saved: Arrays | Status, again: Arrays | Status) -> list[str]:
    if isinstance(saved, Status) or isinstance(again, Status):
        return [] if saved == again else ["everything"]

    def alike(x: Any, y: Any) -> bool:
        x, y = np.asarray(x), np.asarray(y)
        if x.shape != y.shape or not {x.dtype.kind, y.dtype.kind} <= {"f", "c"}:
            return np.array_equal(x, y)
        relative = max(_TOLERANCE, np.finfo(x.dtype).eps ** 0.5)
        return np.allclose(x, y, relative, 1e-3 * relative, equal_nan=True)

    old, new = (x[0] | x[1] for x in (saved, again))
    both = old.keys() & new.keys()
    return [x for x in old | new if x not in both or not alike(old[x][1], new[x][1])]
