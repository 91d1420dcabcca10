"""The loop of `replay` under a JAX transformation: one scan over a whole table.

It has derivatives, and under `vmap` it vectorises over the settings. `row_blocks.py` has the loop
of a plain call.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._jax.unroll import unroll_arrays
from .._results.bookmark import Learnt
from .engine import Constants
from .forms import MatrixForm, ScalarForm
from .row_step import (
    Answers,
    Lesson,
    Row,
    Rows,
    Sums,
    can_unroll,
    learn,
    observe,
    reads_only_lengths,
    score,
    space_of,
)
from .vectors import Space

_BLOCK = 1024  # rows, whose steps a gradient recomputes and holds at once
# Up to this many weights the step is unrolled into scalars, which vectorise over the settings of a
# sweep.
_UNROLL = 48


class Tally(NamedTuple):
    """What a loop carries from row to row."""

    learner: Learnt
    sums: Sums


class _Turn(NamedTuple):
    """The last block is filled up with turns that neither count nor learn."""

    constants: Constants
    new: Row  # the row to predict
    old: Row | None  # the row to learn
    noise: Array
    counts: Bool[Array, ""]
    learns: Bool[Array, ""]


def scan_rows(
    lesson: Lesson, learner: Learnt, rows: Rows[Array, Array], waiting: int, delay: int | None
) -> tuple[Tally, Answers]:
    """Predicts the rows after the `waiting` ones, and learns each `delay` rows later, or with None
    never. From a divergence on everything is NaN.
    """
    total, engine = len(rows.inputs), lesson.engine()
    count, lag = total - waiting, total if delay is None else min(delay, total)
    block, learnt = min(_BLOCK, count), jnp.asarray(lesson.learnt)
    constants_at, noise_at = engine.constants_from(lesson.model, learnt), lesson.noise_of(engine)
    overlaps = lesson._replace(N=rows.inputs.shape[1]).engine().overlaps
    space = space_of(overlaps, engine.store, reads_only_lengths(lesson))
    take_turn = functools.partial(_take_turn, space, lesson)
    unrolls = learner.vectors.size <= _UNROLL and can_unroll(lesson.model)
    form = ScalarForm() if unrolls else MatrixForm()

    def in_form(carry: Tally, turn: _Turn) -> tuple[Tally, Answers]:
        carry, answers = take_turn(form.join(carry), turn)
        return form.split(carry), answers

    def one_row(carry: Tally, row: tuple[Array, Row, Row | None]) -> tuple[Tally, Answers]:
        index, new, old = row
        example = learnt + jnp.maximum(index - lag, 0)
        counts, learns = index < total, (index < total) & (index >= lag)
        if delay == 0:  # the row that is predicted is the one that is learnt
            old = new
        step = unroll_arrays(in_form, engine.store) if unrolls else in_form
        return step(
            carry, _Turn(constants_at(example), new, old, noise_at(example), counts, learns)
        )

    def one_block(carry: Tally, first: Array) -> tuple[Tally, Answers]:
        indices = first + jnp.arange(block)

        def at(indices: Array) -> Rows[Array, Array]:
            return jax.tree.map(lambda x: jnp.take(x, indices, axis=0, mode="clip"), rows)

        each = indices, at(indices), at(indices - lag) if delay else None
        return jax.lax.scan(jax.checkpoint(one_row, prevent_cse=False), carry, each)

    carry, each = jax.lax.scan(
        jax.checkpoint(one_block, prevent_cse=False),
        form.split(Tally(learner, lesson.first_sums())),
        jnp.arange(waiting, total, block),
    )
    return form.join(carry), jax.tree.map(lambda x: x.ravel()[:count], each)


def _take_turn(space: Space, lesson: Lesson, carry: Tally, turn: _Turn) -> tuple[Tally, Answers]:
    (learner, sums), now, alpha = carry, turn.constants.model, turn.constants.alpha
    learner, seen = observe(space, now, learner, turn.new, jnp.sum(turn.new.inputs**2))
    seen = seen._replace(is_sound=seen.is_sound & ~jnp.isnan(sums["error"]))
    terms, answers = score(lesson.targets, now, alpha, seen, turn.new.targets, turn.noise)
    sums = {name: jnp.where(turn.counts, x + terms[name], x) for name, x in sums.items()}
    if turn.old is not None:
        step = turn.old, turn.noise, turn.learns
        learner = learn(space, lesson.targets, turn.constants, learner, *step)
    return Tally(learner, sums), answers
