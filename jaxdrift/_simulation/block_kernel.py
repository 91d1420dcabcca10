"""The kernel with which a plain `replay` goes through one block of rows on the CPU.

A block has a fixed length, and says how many of its rows count. The kernel goes through it in short
*batches*. It scales, observes and learns a batch row by row. Then it scores all its rows at once,
which vectorises, and is right because no step depends on a score.

`prequential.py` has the same loop without the tuning, for JAX's transformations.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._base.host import compiler_options
from .._base.input_table import ALIGNMENT
from .._core.model import AbstractModel
from .._core.optimizer import uses_optax
from .._core.scaling import Scaler
from .._jax.products import overlaps
from .._jax.program import HostProgram
from .._jax.stretches import read_stretch, write_stretch
from .._jax.unroll import unroll_arrays
from .._results.bookmark import Learnt
from .prequential import Tally
from .row_step import (
    Answers,
    Integer,
    Lesson,
    Observation,
    Row,
    Rows,
    Sums,
    can_unroll,
    learn,
    observe,
    reads_only_lengths,
    score,
    space_of,
    with_lengths,
)
from .standardise import standardise_flat

# The most numbers and rows in a block. It then takes ten times as long as the call from Python.
_BLOCK_NUMBERS, _BLOCK_ROWS = 2**21, 2**16
# The same for a batch, whose rows are fetched from memory in one go and stay in a core's cache.
_BATCH_NUMBERS, _BATCH_ROWS = 2**15, 64
LANES = ALIGNMENT // 8  # the floats in the widest vector register
# LLVM unrolls a loop over a short row into scalar instructions. For a tiny row that is best. Any
# other is filled up to the width from which the scaling and the update vectorise. Sums and lighter
# work do so only for a long row.
_TINY_ROW, _LEAST_WIDTH, _LONG_ROW = 12, 32, 64
_FEW_STUDENTS = 16  # whose score is unrolled; its operations can grow as their square


class Sizes(NamedTuple):
    N: int  # a row's entries, with any indicators
    # A row is filled up with zeros to this width, so that no loop over it has a scalar remainder.
    # The students' entries for those columns stay zero.
    width: int
    batch: int  # rows
    block: int  # rows

    @classmethod
    def of(cls, model: AbstractModel, N: int) -> "Sizes":
        # One of Optax's transformations may add noise to every entry, or take their mean.
        is_filled = N > _TINY_ROW and not uses_optax(model)
        width = max(N + -N % LANES, _LEAST_WIDTH) if is_filled else N
        batch = _BATCH_ROWS
        while batch > 1 and batch * width > _BATCH_NUMBERS:
            batch //= 2
        batches = max(min(_BLOCK_NUMBERS // N, _BLOCK_ROWS) // batch, 1)
        return cls(N, width, batch, batches * batch)


class Window(NamedTuple):
    """A stretch of memory in which a block's rows follow one another from the `offset` on."""

    numbers: Float[Array | np.ndarray, " length"]
    offset: Integer


class Block(NamedTuple):
    new: Rows[Window, Window]  # the rows to predict
    old: Rows[Window, Window] | None  # with a delay, the rows to learn
    rows: Integer  # that count
    learns: Bool[ArrayLike, ""]


class Progress(NamedTuple):
    tally: Tally
    scaler: Scaler | None


def _options() -> dict[str, str | int | bool]:
    """The compiler's options. From JAX 0.12 on, XLA joins a loop on the CPU into a single kernel,
    unless the loop calls a library. And a long sum vectorises only if it is not cut into windows.
    """
    options = compiler_options(short_sums=True)
    return options and options | {"xla_disable_hlo_passes": "tree_reduction_rewriter"}


@functools.partial(HostProgram, options=_options)
def take_block(
    lesson: Lesson, progress: Progress, block: Block, is_held_out: bool
) -> tuple[Progress, Answers]:
    """Goes through the block's rows. Answers beyond the rows that count mean nothing."""
    sizes = Sizes.of(lesson.model, progress.tally.learner.vectors.shape[1])
    loop = _Loop(lesson, block, sizes, is_held_out)

    def one_batch(index: Array, carry: tuple[Progress, Answers]) -> tuple[Progress, Answers]:
        first, (progress, each) = index * sizes.batch, carry
        progress, answers = loop.take_batch(progress, first)
        return progress, {name: write_stretch(x, answers[name], first) for name, x in each.items()}

    each = dict.fromkeys(lesson.answer_names(), jnp.zeros(sizes.block))
    batches = (block.rows + sizes.batch - 1) // sizes.batch
    carry = _with_width(progress, sizes.width), each
    progress, each = jax.lax.fori_loop(0, batches, one_batch, carry)
    return _with_width(progress, sizes.N), each


class _Loop:
    """The work on one batch, while `take_block` is traced."""

    def __init__(self, lesson: Lesson, block: Block, sizes: Sizes, is_held_out: bool) -> None:
        self.lesson, self.block, self.sizes, self.is_held_out = lesson, block, sizes, is_held_out
        engine = lesson.engine()
        self.constants_at = engine.constants_from(lesson.model, jnp.asarray(lesson.learnt))
        self.noise_at, self.store = lesson.noise_of(engine), engine.store
        self.only_lengths = reads_only_lengths(lesson)
        self.space = space_of(_overlaps, engine.store, self.only_lengths)
        self.learn = functools.partial(learn, self.space, lesson.targets)
        self._scales_whole_batches = sizes.width <= _TINY_ROW and not is_held_out

    def take_batch(self, progress: Progress, first: Array) -> tuple[Progress, Answers]:
        """Goes through the batch that begins at that row of the block."""
        (learner, sums), scaler = progress
        block, batch = self.block, self.sizes.batch
        count = jnp.minimum(batch, block.rows - first)
        new, old = self._fetch(block.new, first), block.old and self._fetch(block.old, first)
        if scaler and self._scales_whole_batches:
            scaler, inputs = standardise_flat(scaler, new.inputs, count)
            new = self.store(new._replace(inputs=inputs))

        def one_row(
            index: Array, carry: tuple[Learnt, Scaler | None, Observation]
        ) -> tuple[Learnt, Scaler | None, Observation]:
            learner, scaler, observations = carry
            scaler, row = self._scale_row(scaler, new, index)
            learner, seen = self._observe(learner, row)
            observations = jax.tree.map(
                lambda every, x: write_stretch(every, x[..., None], index), observations, seen
            )
            if not self.is_held_out:
                row, learns = (self._unscaled_row(old, index), block.learns) if old else (row, True)
                example = self._example(first + index)
                constants, noise = self.constants_at(example), self.noise_at(example)
                learner = self.learn(constants, learner, row, noise, learns)
            return learner, scaler, observations

        shapes = jax.eval_shape(lambda: self._observe(learner, self._row(new, 0))[1])
        blank = jax.tree.map(lambda x: jnp.zeros((*x.shape, batch), x.dtype), shapes)
        learner, scaler, seen = jax.lax.fori_loop(0, count, one_row, (learner, scaler, blank))
        terms, answers = self._score(seen, new.targets, first)
        counts = jnp.arange(batch) < count
        sums = {name: x + jnp.sum(terms[name], where=counts) for name, x in sums.items()}
        return Progress(Tally(learner, sums), scaler), answers

    def _observe(self, learner: Learnt, row: Row) -> tuple[Learnt, Observation]:
        """`observe`, with the lengths in place of Q if no more is read."""
        length = self.store(_overlaps(row.inputs[None], row.inputs[None]))[0, 0]
        learner, seen = observe(self.space, self.lesson.model, learner, row, length)
        return learner, seen._replace(Q=seen.Q[0]) if self.only_lengths else seen

    def _fetch(self, rows: Rows[Window, Window], first: Array) -> Rows[Array, Array]:
        """A copy of a batch. Memory delivers it twice as fast as it would row by row."""
        (N, width, batch, _), (inputs, targets) = self.sizes, rows
        return self.store(
            Rows(
                read_stretch(inputs.numbers, inputs.offset + first * N, (batch - 1) * N + width),
                read_stretch(targets.numbers, targets.offset + first, batch),
            )
        )

    def _row(self, batch: Rows[Array, Array], index: ArrayLike) -> Row:
        """A row, which is filled up to its width with the numbers that follow it."""
        inputs = read_stretch(batch.inputs, index * self.sizes.N, self.sizes.width)
        return Rows(inputs, read_stretch(batch.targets, index, 1)[0])

    def _unscaled_row(self, batch: Rows[Array, Array], index: Array) -> Row:
        row, is_column = self._row(batch, index), np.arange(self.sizes.width) < self.sizes.N
        return self.store(row._replace(inputs=row.inputs * is_column.astype(float)))

    def _scale_row(
        self, scaler: Scaler | None, batch: Rows[Array, Array], index: Array
    ) -> tuple[Scaler | None, Row]:
        if scaler is None:
            return None, self._unscaled_row(batch, index)
        row = self._row(batch, index)
        if self._scales_whole_batches:
            return scaler, row
        if self.is_held_out:
            return scaler, self.store(row._replace(inputs=scaler.scale(row.inputs)))
        later = scaler.including(row.inputs)
        row = row._replace(inputs=later.scale(row.inputs))
        if not _TINY_ROW < self.sizes.width < _LONG_ROW:
            return later, self.store(row)
        # The new statistics of a short row are written one by one, and a vector that reads them
        # back would stall. So the scaling keeps its own, and they are computed again after it.
        row, scaler, index = self.store((row, scaler, index))
        return scaler.including(self._row(batch, index).inputs), row

    def _example(self, index: Array) -> Array:
        """The number of rows that have been learnt when that row of the block comes."""
        return jnp.where(self.block.learns, index, 0) + self.lesson.learnt

    def _score(self, seen: Observation, y: Array, first: Array) -> tuple[Sums, Answers]:
        model, targets = self.lesson.model, self.lesson.targets
        of_row = functools.partial(score, targets)
        if model.shape[0] <= _FEW_STUDENTS and can_unroll(model):
            of_row = unroll_arrays(of_row)

        def at_index(index: Array, seen: Observation, y: Array) -> tuple[Sums, Answers]:
            seen = seen._replace(Q=with_lengths(seen.Q)) if self.only_lengths else seen
            example = self._example(index)
            constants = self.constants_at(example)
            return of_row(constants.model, constants.alpha, seen, y, self.noise_at(example))

        return self.store(jax.vmap(at_index, -1)(first + jnp.arange(len(y)), seen, y))


def _overlaps(X: Float[Array, "n width"], Y: Float[Array, "m width"]) -> Float[Array, "n m"]:
    """X Yᵀ. A short sum would add its terms one by one, each waiting for the one before."""
    if len(Y) > 1 or not _TINY_ROW < X.shape[1] < _LONG_ROW:
        return overlaps(X, Y)
    if len(X) > 1:  # XLA vectorises this product itself, but only at the default precision
        return jnp.matmul(X, Y[0], precision="default")[:, None]
    return _sum_by_halves(X * Y)[:, None]


def _sum_by_halves(terms: Float[Array, "n width"]) -> Float[Array, " n"]:
    while terms.shape[1] % 2 == 0:
        terms = jnp.add(*jnp.split(terms, 2, axis=1))
    return jnp.sum(terms, axis=1)


def _with_width(progress: Progress, width: int) -> Progress:
    """Adds columns, or cuts them off again. In those the students are zero, and so is a scaled
    row, as all that varies there counts as rounding.
    """

    def resize(x: Array | np.ndarray, filling: float | bool = 0.0) -> Array:
        if not x.ndim:
            return jnp.asarray(x)
        return jax.lax.pad(x, filling, [(0, 0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1], 0)])

    (learner, sums), scaler = progress
    learner = learner._replace(vectors=resize(learner.vectors))
    if scaler:
        statistics, rounding, is_scaled = scaler
        is_scaled = is_scaled if is_scaled is None else resize(is_scaled, True)
        scaler = Scaler(jax.tree.map(resize, statistics), resize(rounding, np.inf), is_scaled)
    return Progress(Tally(learner, sums), scaler)
