"""One pass of `replay` over its rows, the errors of the learner after it, and the verdict.

A plain call reads the user's table in blocks. Under a JAX transformation one scan goes over a
scaled copy of it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._base.checks import (
    all_hold,
    array_module,
    is_eagerly_batched,
    is_staging,
    is_traced,
    may_be_traced,
    on_host,
)
from .._base.host import check_memory, on_device
from .._base.input_table import empty_aligned
from .._base.stream_table import StreamTable
from .._core.configured import is_valid
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.optimizer import of_learner
from .._core.scaling import Scaler
from .._core.state import RUNAWAY
from .._core.step import has_method
from .._jax.derivatives import without_derivative
from .._jax.program import HostProgram, Program
from .._results.bookmark import Bookmark, Learnt
from .._results.status import Status, first_of, nan_unless
from .._simulation.limits import rate_conditions
from .._simulation.prequential import Tally, scan_rows
from .._simulation.row_blocks import feed_blocks
from .._simulation.row_step import Answers, Lesson, Rows
from .._simulation.smoothness import guard_replay
from .._simulation.standardise import standardise, write_standardised
from .._simulation.weights import WeightsEngine
from .._user_code.streams import Targets
from .stream_data import CheckedRows, Data, as_array, as_concrete, first_scaler

_WORKSPACE = 2**26  # bytes, for the blocks on their way
# The numbers that are held for each row: its answers, its target, and the baseline's work on those.
_FOR_EACH_ROW = 8


class ReplayOptions(NamedTuple):
    targets: Targets
    delay: int
    keep_rows: bool


class Outcome(NamedTuple):
    code: Int[Array, ""]
    means: dict[str, Array]  # "error", any "loss", and the error on each set of rows that judges
    answers: Answers | Callable[[], Answers]  # a function if they are to be `Deferred`
    bookmark: Bookmark


class _Counts(NamedTuple):
    """Numbers of rows, as arrays, so that other numbers compile nothing."""

    predicted: np.int64
    learnt: np.int64
    judging: dict[str, np.int64]


class _Task(NamedTuple):
    lesson: Lesson
    bookmark: Bookmark
    rows: CheckedRows
    judging: dict[str, CheckedRows]
    scaler: Scaler  # before the first row
    counts: _Counts
    options: ReplayOptions


class _Verdict(NamedTuple):
    """Its numbers are NaN if the replay has failed, and so are derivatives that do not exist."""

    code: Int[Array, ""]
    means: dict[str, Array]
    learner: Learnt
    # An answer is marked likewise by this factor, and then by the zero of its name.
    factor: Float[Array, ""]
    zeros: Answers

    def mark(self, answers: Answers) -> Answers:
        return {name: x * self.factor + self.zeros[name] for name, x in answers.items()}


class _AfterLastRow(NamedTuple):
    verdict: _Verdict
    answers: Answers | Callable[[], Answers]
    rows: CheckedRows  # with a delay: those that waited and then the new ones, scaled, in one array
    scaler: Scaler  # after the last row


def as_a_run(model: AbstractModel, N: int) -> tuple[AbstractModel, WeightsEngine]:
    """The model and the engine whose limits a replay has: real vectors, and no drift."""
    return with_fields(model, delta=np.zeros(())), WeightsEngine(N, np.dtype(float))


def check_room(data: Data, waiting: int, delay: int, epochs: int | None, is_plain: bool) -> None:
    """Raises unless there is memory for what a replay needs beside the user's own table."""
    (count, N), held_out = data.rows.inputs.shape, len(data.test.targets) if data.test else 0
    total = waiting + count
    copied = total + min(delay, total) if delay or not is_plain else 0
    if not is_plain:
        copied += 2 * (held_out + count * bool(epochs))  # as they are, and scaled
    numbers = copied * N + _FOR_EACH_ROW * (waiting + count * (epochs or 1) + held_out)
    check_memory(
        f"a replay of {count:,} × {N:,} numbers",
        np.float64().itemsize * numbers + _WORKSPACE,
        "replay the rows in pieces, each with start= the result of the one before",
    )


def go_through(
    model: AbstractModel,
    data: Data,
    rows: CheckedRows,
    bookmark: Bookmark,
    options: ReplayOptions,
    judges: dict[str, CheckedRows],
) -> Outcome:
    """Replays these of the data's rows, from the bookmark on. Then the last learner answers each
    set of rows in `judges`, and its error there joins the means under that name.
    """
    y = rows.targets
    visited, latest = on_host((bookmark.visited, bookmark.latest))
    waiting = len(bookmark.waiting_targets)
    taken = max(waiting + len(y) - options.delay, 0)
    sizes = {name: np.int64(len(x.targets)) for name, x in judges.items()}
    task = _Task(
        Lesson(model, options.targets, bookmark.seed, visited - waiting, data.encoding.N),
        bookmark,
        rows,
        judges,
        first_scaler(data, bookmark.scaling),
        _Counts(np.int64(len(y)), np.int64(taken), sizes),
        options,
    )
    make_passes = _in_one_scan if may_be_traced(model, bookmark) else _in_blocks
    verdict, answers, rows, scaler = make_passes(task)
    after = bookmark._replace(
        learnt=verdict.learner,
        scaling=scaler.statistics,
        visited=visited + len(y),
        latest=rows.targets[taken - 1] if taken else latest,
        waiting_inputs=_waiting_inputs(rows, taken),
        waiting_targets=rows.targets[taken:].copy(),
    )
    return Outcome(verdict.code, verdict.means, answers, after)


def _in_blocks(task: _Task) -> _AfterLastRow:
    """The passes of a plain call."""
    lesson, bookmark, rows, judging, scaler, counts, (_, delay, keep_rows) = task
    first, waiting = bookmark.learnt, len(bookmark.waiting_targets)
    if delay:  # a row is needed twice, as it was scaled the first time
        rows, scaler = _scaled_copy(bookmark, rows, scaler)
        table = as_concrete(rows)
        tally, each, _ = feed_blocks(lesson, first, table, waiting, delay, None, keep_rows)
    else:
        tally, each, scaler = feed_blocks(lesson, first, as_concrete(rows), 0, 0, scaler, keep_rows)
        assert scaler is not None
    later = lesson._replace(learnt=lesson.learnt + counts.learnt)
    judged = {
        name: feed_blocks(later, tally.learner, as_concrete(x), 0, None, scaler, False)[0]
        for name, x in judging.items()
    }
    verdict = _judge(lesson, first, tally, judged, counts, ())
    if np.asarray(verdict.code) == Status.invalid_input:
        each = on_host(verdict).mark(each)
    return _AfterLastRow(verdict, each, rows, scaler)


def _in_one_scan(task: _Task) -> _AfterLastRow:
    """The passes under a JAX transformation."""
    lesson, bookmark, rows, judging, scaler, counts, (_, delay, keep_rows) = task
    rows, scaler = _scaled_copy(bookmark, rows, scaler)
    judging = to_jax({name: Rows(as_array(x.inputs), x.targets) for name, x in judging.items()})
    stream = lesson, bookmark.learnt, to_jax(rows), len(bookmark.waiting_targets), delay, counts
    if keep_rows and _is_one_of_a_batch(stream):
        verdict, _ = _scan_and_judge(*stream, judging, scaler, False)
        return _AfterLastRow(
            verdict, lambda: _scan_and_judge(*stream, {}, scaler, True)[1], rows, scaler
        )
    verdict, each = _scan_and_judge(*stream, judging, scaler, keep_rows)
    return _AfterLastRow(verdict, each, rows, scaler)


@Program
def _scan_and_judge(
    lesson: Lesson,
    first: Learnt,
    rows: Rows[Array, Array],
    waiting: int,
    delay: int,
    counts: _Counts,
    judging: dict[str, Rows[Array, Array]],
    scaler: Scaler,
    keep_rows: bool,
) -> tuple[_Verdict, Answers]:
    tally, each = scan_rows(lesson, first, rows, waiting, delay)
    later = lesson._replace(learnt=lesson.learnt + counts.learnt)
    judging = {name: x._replace(inputs=scaler.scale(x.inputs)) for name, x in judging.items()}
    judged = {name: scan_rows(later, tally.learner, x, 0, None)[0] for name, x in judging.items()}
    verdict = _judge(lesson, first, tally, judged, counts, (rows, judging))
    return verdict, verdict.mark(each) if keep_rows else {}


@HostProgram
def _judge(
    lesson: Lesson,
    first: Learnt,
    tally: Tally,
    judged: dict[str, Tally],
    counts: _Counts,
    tables: object,
) -> _Verdict:
    """`tables` has the rows, if there may be derivatives in them."""
    model, (last, sums), N = lesson.model, tally, lesson.N
    before = jnp.asarray(lesson.learnt)
    span = before / N, (before + counts.learnt) / N
    everything = model, model.at(0.0), first, tables
    means = {name: sums[name] / counts.predicted for name in ("error", "loss") if name in sums}
    means |= {name: x.sums["error"] / counts.judging[name] for name, x in judged.items()}

    valid = is_valid(model, *span) & all_hold(rate_conditions(*as_a_run(model, N), *span))
    # The size has taken in the squares of every row, unless it was NaN after an earlier failure.
    for each in judged.values() or [tally]:
        valid &= jnp.isfinite(each.learner.size) | ~jnp.isfinite(first.size)
    valid &= jnp.logical_not(sums.get("strays", 0) > 0)
    ok = valid & jnp.isfinite(means["error"])
    for x in last.vectors, *of_learner(model, last.extras).values():
        ok &= jnp.all(x**2 <= RUNAWAY * last.size)

    zero = guard_replay(model, span, everything)
    zeros = {"predictions": zero, "losses": zero}
    if lesson.targets.labels is not None and has_method(model, "predict"):
        # The share of wrong labels moves by jumps.
        jumpy = without_derivative(np.True_, jnp.sum(last.vectors))
        means |= {name: x + jumpy for name, x in means.items() if name != "loss"}
        zeros["predictions"] += jumpy
    means, last = jax.tree.map(lambda x: x + zero, nan_unless(ok, (means, last), everything))
    code = first_of((~valid, Status.invalid_input), (~ok, Status.diverged))
    return _Verdict(code, means, last, nan_unless(valid, jnp.ones(()), everything), zeros)


def _scaled_copy(
    bookmark: Bookmark, rows: CheckedRows, scaler: Scaler
) -> tuple[CheckedRows, Scaler]:
    """The rows that wait and then the new ones, scaled, in one table; and the scaler after them."""
    waiting = Rows(bookmark.waiting_inputs, bookmark.waiting_targets)
    count = len(waiting.targets)
    targets = array_module(waiting, rows).concatenate([waiting.targets, rows.targets])
    if not isinstance(rows.inputs, StreamTable) or is_traced(waiting.inputs, scaler):
        scaler, inputs = standardise(scaler, as_array(rows.inputs))
        return Rows(jnp.concatenate([waiting.inputs, inputs]), targets), scaler
    inputs = empty_aligned((len(targets), rows.inputs.shape[1]))
    inputs[:count] = waiting.inputs
    # The scaling depends on no setting, so it stays outside any trace that holds the model.
    with jax.ensure_compile_time_eval():
        scaler = write_standardised(scaler, rows.inputs, inputs[count:])
    return Rows(inputs, targets), scaler


def _waiting_inputs(rows: CheckedRows, taken: int) -> Array | np.ndarray:
    """The rows that are not yet learnt, as a copy, which lets go of the table."""
    if isinstance(rows.inputs, StreamTable):  # a plain call without a delay
        return np.zeros((0, rows.inputs.shape[1]))
    return rows.inputs[taken:].copy()


def _is_one_of_a_batch(arguments: object) -> bool:
    """Whether a `vmap` that no `jit` encloses varies any of the arguments."""
    traced = [x for x in jax.tree.leaves(arguments) if is_traced(x)]
    if not traced or is_staging():
        return False
    return is_eagerly_batched(functools.reduce(jnp.add, map(jnp.sum, traced)))


def to_jax[Tree](tree: Tree) -> Tree:
    """The tree with JAX's arrays in place of NumPy's, which stay concrete within a trace."""
    with jax.ensure_compile_time_eval():
        return on_device(tree)
