"""Finds the column behind a replay's divergence, if one has suddenly left its earlier values."""

import numpy as np

from .._base.checks import is_traced
from .._base.input_table import CHUNK, empty_aligned
from .._results.replayed import Replay
from .._simulation.standardise import write_standardised
from .stream_data import Data, as_concrete, first_scaler

# A scaled entry of this size alone makes a linear unit's step unstable at a rate η/N of 0.02.
_SUDDEN = 10


def name_sudden_column(result: Replay, data: Data, earlier: Replay | None) -> str:
    """A further sentence of advice, or none. It names the largest scaled entry up to the row at
    which the replay diverged. A column that first varies in row n is scaled to √n there.
    """
    if not data.encoding.scale or is_traced(data.rows):
        return ""
    table = as_concrete(data.rows).inputs
    end = len(table)
    if result.each_row and (is_lost := np.isnan(np.asarray(result.errors)[:end])).any():
        end = int(is_lost.argmax()) + 1
    scaler = first_scaler(data, earlier.bookmark.scaling if earlier else None)
    step, (size, row, column) = -(-CHUNK // table.shape[1]), (0.0, 0, 0)
    for first in range(0, end, step):
        part = table.take(np.arange(first, min(first + step, end)))
        scaler = write_standardised(scaler, part, scaled := empty_aligned(part.shape))
        i, j = np.unravel_index(np.argmax(abs(scaled)), scaled.shape)
        size, row, column = max((size, row, column), (abs(scaled[i, j]), first + int(i), int(j)))
    if not size > _SUDDEN:
        return ""
    return (
        f". Column {result.inputs[column]!r} lies {size:.0f} standard deviations from its running "
        f"mean in row {row:,} (counted from 0), as a column does that was constant and then "
        "varies: drop it, begin at that row, or scale the table yourself and pass scale=False"
    )
