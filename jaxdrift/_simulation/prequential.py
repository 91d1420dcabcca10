"""The loop of `replay`: predict each row, and then take the weights engine's step on it.

There are no teachers: the frame is all zeros, and an `Example` has only h and the target.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.authorship import overrides
from .._core.dry_runs import largest_array
from .._core.model import AbstractModel
from .._core.state import RUNAWAY, State
from .._core.step import Example, has_method, loss_of
from .._jax.trees import select
from .._jax.unroll import unroll_arrays
from .._results.replayed import Learnt, errors_of
from .._user_code.streams import Targets
from . import random, vectors
from .engine import Constants
from .forms import MatrixForm, ScalarForm
from .vectors import Space, Stimulus, Vectors
from .weights import WeightsEngine

_BLOCK = 1024  # rows, whose steps a gradient recomputes and holds at once
# Up to this many weights the step is unrolled into scalars, which vectorise over the settings of a
# sweep. It is not if the learner's code has an array longer than `_LONG`.
_UNROLL, _LONG = 48, 32


class Rows(NamedTuple):
    inputs: Float[Array, "*rows N"]
    targets: Float[Array, "*rows"]  # numbers, or the indices of labels


class _Tally(NamedTuple):
    """What the loop carries from row to row."""

    learner: Learnt
    # Over the rows so far: "error", "loss" and, for a user's classifier, "strays".
    sums: dict[str, Any]


# A row's prediction and loss. What a learner lacks is None.
type _Answers = dict[str, Array | None]
# The arguments of `_turn` that follow the tally.
_Turn = tuple[Constants, Rows, Rows | None, Array, Array, Array]


class Pass(NamedTuple):
    learner: Learnt
    # The mean error and loss, and each row's prediction and loss. What a learner lacks is None.
    means: dict[str, Any]
    each: dict[str, Any]


def prequential(
    model: AbstractModel,
    targets: Targets,
    learner: Learnt,
    rows: Rows,
    waiting: int,
    delay: int | None,
    learnt: Int[Array, ""],
    key: random.Words,
) -> Pass:
    """Predicts the rows after the `waiting` ones, and learns each `delay` rows later, or with None
    never. `learnt` rows came before all these. From a divergence on everything is NaN.
    """
    total, engine = len(rows.inputs), WeightsEngine(rows.inputs.shape[1], np.dtype(float))
    count, lag = total - waiting, total if delay is None else min(delay, total)
    block = min(_BLOCK, count)
    constants_at = engine.constants_from(model, learnt)
    # With the fields stored, nothing reads the old students later, and they change in place.
    space = Space(lambda X, Y: engine.store(engine.overlaps(X, Y)), engine.store)
    turn = functools.partial(_turn, space, targets)
    unrolls = learner.vectors.size <= _UNROLL and largest_array(model) <= _LONG
    form = ScalarForm() if unrolls else MatrixForm()

    def in_form(carry: _Tally, *arguments: *_Turn) -> tuple[_Tally, _Answers]:
        carry, answers = turn(form.join(carry), *arguments)
        return form.split(carry), answers

    def one_row(carry: _Tally, row: tuple[Array, Rows, Rows | None]) -> tuple[_Tally, _Answers]:
        index, new, old = row
        example = learnt + jnp.maximum(index - lag, 0)
        noise = engine.noise(model, engine.example_key(key, example))
        counts, learns = index < total, (index < total) & (index >= lag)
        if delay == 0:  # the row that is predicted is the one that is learnt
            old = new
        step = unroll_arrays(in_form, engine.store) if unrolls else in_form
        return step(carry, constants_at(example), new, old, noise, counts, learns)

    def one_block(carry: _Tally, first: Array) -> tuple[_Tally, _Answers]:
        indices = first + jnp.arange(block)

        def at(indices: Array) -> Rows:
            return jax.tree.map(lambda x: jnp.take(x, indices, axis=0, mode="clip"), rows)

        each = indices, at(indices), at(indices - lag) if delay else None
        return jax.lax.scan(jax.checkpoint(one_row, prevent_cse=False), carry, each)

    sums = {"error": jnp.zeros(()), "loss": jnp.zeros(()) if has_method(model, "loss") else None}
    if targets.labels is not None and overrides(model, "predict"):
        sums["strays"] = jnp.zeros(())  # answers that are no label
    carry, each = jax.lax.scan(
        jax.checkpoint(one_block, prevent_cse=False),
        form.split(_Tally(learner, sums)),
        jnp.arange(waiting, total, block),
    )
    learner, sums = form.join(carry)
    means = jax.tree.map(lambda x: x / count, sums)
    return Pass(learner, means, jax.tree.map(lambda x: x.ravel()[:count], each))


def _turn(
    space: Space,
    targets: Targets,
    carry: _Tally,
    constants: Constants,
    new: Rows,
    old: Rows | None,
    noise: Array,
    counts: Bool[Array, ""],
    learns: Bool[Array, ""],
) -> tuple[_Tally, _Answers]:
    """Predicts the new row and learns the old one. The last block is filled up with rows that
    neither count nor are learnt.
    """
    (V, extras, size, state), sums = carry
    model, world, alpha = constants.model, constants.world, constants.alpha
    (K, M), W = model.shape, V[world.layout.predicting]

    def example(row: Rows) -> Example:
        target, label = targets.for_learner(row.targets)
        return Example(jnp.zeros(0), np.zeros(M), label, noise, target)  # pyright: ignore[reportArgumentType]

    h = space.overlaps(W, new.inputs[None])[:, 0]
    arguments = (
        example(new)._replace(h=h),
        State(jnp.zeros((K, M)), space.overlaps(W, W), **extras),
        alpha,
    )
    loss = jnp.asarray(loss_of(model, *arguments), float) if has_method(model, "loss") else None
    prediction = targets.read(model.predict(*arguments)) if has_method(model, "predict") else None
    error: Any = loss if prediction is None else errors_of(prediction, new.targets, targets.labels)

    is_bounded = jnp.sum(h**2) <= RUNAWAY * size * (1 + jnp.sum(new.inputs**2))
    sound = jnp.where(is_bounded & jnp.isfinite(error) & ~jnp.isnan(sums["error"]), 1, jnp.nan)
    found = {"error": error, "loss": loss}
    if "strays" in sums:
        found["strays"] = 1.0 * (prediction == -1)
    sums = jax.tree.map(lambda total, x: jnp.where(counts, total + sound * x, total), sums, found)
    answers = jax.tree.map(lambda x: sound * x, {"predictions": prediction, "losses": loss})
    size = jnp.maximum(size, jax.lax.stop_gradient(jnp.sum(new.inputs**2) + new.targets**2))
    if old is not None:
        stimulus = Stimulus(old.inputs, example(old), np.int32(0), world.A[0])  # pyright: ignore[reportArgumentType]
        no_teachers: Any = np.zeros((M, V.shape[1]))
        before = Vectors(V, no_teachers, extras, state)
        change, new_extras, new_state = vectors.learn(
            space, constants, before, stimulus, on_stream=True
        )
        V, extras, state = select(learns, (V + change, new_extras, new_state), (V, extras, state))
    return _Tally(Learnt(V, extras, size, state), sums), answers
