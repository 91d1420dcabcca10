"""The loop of a plain `replay`, which hands a table to the kernel in blocks of a fixed length.

So one program serves any number of rows, and the table is never copied whole.
"""

from itertools import pairwise

import jax
import numpy as np

from .._base.input_table import empty_aligned
from .._base.stream_table import StreamTable
from .._core.scaling import Scaler
from .._results.bookmark import Learnt
from .block_kernel import LANES, Block, Progress, Sizes, Window, take_block
from .prequential import Tally
from .row_step import Answers, Lesson, Rows


def feed_blocks(
    lesson: Lesson,
    learner: Learnt,
    rows: Rows[StreamTable, np.ndarray],
    waiting: int,
    delay: int | None,
    scaler: Scaler | None,
    keep_rows: bool,
) -> tuple[Tally, Answers, Scaler | None]:
    """`scan_rows` for concrete numbers. It also scales the rows, given a `scaler`, which needs a
    `delay` of 0 or None. Rows that are never learnt do not enter its statistics.
    """
    total, N = rows.inputs.shape
    sizes, lag = Sizes.of(lesson.model, N), total if delay is None else min(delay, total)
    targets = StreamTable(rows.targets[:, None])
    progress = Progress(Tally(learner, lesson.first_sums()), scaler)
    each = {name: empty_aligned((total - waiting,)) for name in lesson.answer_names() if keep_rows}

    def windows(first: int, count: int) -> Rows[Window, Window]:
        return Rows(*(_window(table, first, count, sizes) for table in (rows.inputs, targets)))

    # The learning begins at an edge, so all of a block's rows learn or none. The rows at the
    # table's two ends cannot be read in place, and get short blocks.
    edges = {waiting, total, max(lag, waiting)}
    if total - waiting > sizes.block and rows.inputs.flat_view() is not None:
        margin = min(2 * sizes.batch, sizes.block)
        edges |= {waiting + margin, total - margin}
    starts = [i for low, high in pairwise(sorted(edges)) for i in range(low, high, sizes.block)]
    for first, last in pairwise([*starts, total]):
        count, learns = last - first, first >= lag
        new = old = windows(first, count)
        if delay and learns:
            old = windows(first - lag, count)
        block = Block(new, old if delay else None, np.int64(count), np.bool_(learns))
        now = lesson._replace(learnt=np.int64(int(lesson.learnt) + max(first - lag, 0)))
        progress, answers = take_block(now, progress, block, delay is None)
        # Waiting for the block keeps Python from running ahead, with a copy of each next one.
        jax.block_until_ready(answers)
        for name, values in each.items():
            values[first - waiting :][:count] = np.asarray(answers[name])[:count]
    if each and np.isnan(np.asarray(progress.tally.sums["error"])):
        diverged_at = np.isnan(next(iter(each.values()))).argmax()
        for values in each.values():
            values[diverged_at:] = np.nan
    return progress.tally, each, progress.scaler


def _window(table: StreamTable, first: int, count: int, sizes: Sizes) -> Window:
    """A window on these rows. It is the user's own memory if JAX can take that without a copy, for
    which it must begin at an aligned address.

    The kernel reads whole batches, and uses the numbers up to one `width` after the last row.
    """
    N, flat = table.shape[1], table.flat_view()
    length = sizes.block * N + sizes.width + LANES
    if flat is not None:
        start = min(first * N, len(flat) - length)
        start -= (flat.ctypes.data // flat.itemsize + start) % LANES
        end = (first + count + -count % sizes.batch) * N + sizes.width
        if start >= 0 and end <= start + length:
            return Window(flat[start : start + length], np.int64(first * N - start))
    numbers = empty_aligned((length,))
    numbers[: count * N].reshape(count, N)[:] = table.read(first, count)
    numbers[count * N :][: sizes.width] = 0
    return Window(numbers, np.int64(0))
