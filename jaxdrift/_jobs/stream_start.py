"""Where a replay begins: from students, from rows of the table, or from an earlier replay."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._averages.guards import ratio, root
from .._base.checks import FINITE, array_module, choice, is_traced
from .._base.input_table import columns_of
from .._base.stream_table import StreamTable
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of, signal_shape, uses_optax
from .._core.step import traits_of
from .._core.tracking import has_lengths
from .._core.transformation import check_same_state, first_optax_state, optax_steps, trial_steps
from .._core.world import layout_of
from .._jax.products import gram
from .._jax.program import HostProgram
from .._results.bookmark import Bookmark, Learnt
from .._results.replayed import Replay
from .._results.starts import check_lengths
from .._simulation import random
from .._user_code.trials import generic_model
from .stream_data import Data, as_array, first_scaler, take_rows

ANEW = "pass start.W to begin anew from its students"
_JITTER = 1e-14  # added to correlations, so that those of equal students have a Cholesky factor
# Each default student is longer than the one before by this share, which is just beyond rounding.
# The first scaled row is zero, and rounding would decide which of equally long prototypes it moves.
_TIE_BREAK = 1e-14
# A transformation is tried for this many steps, on so many columns and on so many more of zeros.
_TRIAL_STEPS, _TRIAL_COLUMNS, _TRIAL_ZEROS = 3, 5, 2


class Beginning(NamedTuple):
    first_bookmark: Callable[[], Bookmark]
    # With start="rows", the position of each student's row among the visited ones.
    sources: np.ndarray | None = None


def read_beginning(
    model: AbstractModel, data: Data, start: object, seed: Array, delay: int
) -> Beginning:
    """Checks the argument `start` of `replay`."""
    if uses_optax(model) and data.encoding.categories:
        _check_ignores_zero_columns(model)
    if isinstance(start, Replay):
        _check_continuation(model, start)
        return Beginning(lambda: _widen(model, data, start.bookmark._replace(seed=seed)))
    students, sources = None, None
    if isinstance(start, str):
        choice("start, if it is text,", start, ["rows"])
        sources = _first_rows_with_labels(model, data, delay)
    elif start is not None:
        students = _checked_students(model, data, start)
    check_lengths(model, "start", model.start().Q if students is None else gram(students))

    def first_bookmark() -> Bookmark:
        width = data.encoding.width
        return Bookmark(
            learnt=_first_learner(model, _first_inputs(data), width, students, seed),
            scaling=None,
            visited=np.zeros((), int),
            seed=seed,
            latest=np.full((), np.nan),
            waiting_inputs=np.zeros((0, width)),
            waiting_targets=np.zeros(0),
        )

    return Beginning(first_bookmark, sources)


def _checked_students(model: AbstractModel, data: Data, start: object) -> Array:
    if data.encoding.scale and data.columns and columns_of(start) == data.columns:
        raise ValueError(
            "start has the table's columns, and so presumably its units, but the students live in "
            'scaled units. Pass start="rows" to begin from rows of the table, or scale=False; or '
            "start.to_numpy() if it is scaled already"
        )
    return FINITE.array("start, if it is no Replay,", start, (model.shape[0], data.encoding.width))


# An earlier replay.


def _check_continuation(model: AbstractModel, start: Replay) -> None:
    # A saved result holds a user's own optimiser as a placeholder, which names no vectors.
    vectors = optimizer_of(model).vectors
    is_alike = list(getattr(optimizer_of(start.model), "vectors", vectors)) == list(vectors)
    extras = {name: x.shape for name, x in model.start().extras.items()}
    extras |= dict.fromkeys(optimizer_of(model).numbers, signal_shape(model))
    held = {name: x.shape for name, x in start.extras.items()}
    sizes = len(start.W), len(start.bookmark.learnt.vectors)
    if sizes != (model.shape[0], layout_of(model).rows) or held != extras or not is_alike:
        raise ValueError(
            f"start comes from {start.model}, whose students, extras or optimiser do not fit "
            f"{model}; {ANEW}"
        )
    check_same_state(model, start.W, start.bookmark.learnt.optax_state, ANEW)


def _widen(model: AbstractModel, data: Data, bookmark: Bookmark) -> Bookmark:
    """The bookmark with a column of zeros for each category that is new in the data."""
    old, (rows, before) = bookmark.learnt, bookmark.learnt.vectors.shape
    if not (added := data.encoding.width - before):
        return bookmark

    def pad(x: Array | np.ndarray) -> Array:
        return array_module(x).pad(x, ((0, 0), (0, added)))

    vectors, state = pad(old.vectors), old.optax_state
    if state is not None:
        fresh = first_optax_state(model, jnp.asarray(vectors), jnp.uint32(0), data.encoding.N)
        assert fresh is not None
        state = {
            name: jnp.hstack([x, fresh[name][:, before:]]) if x.shape == (rows, before) else x
            for name, x in state.items()
        }
    return bookmark._replace(
        learnt=old._replace(vectors=vectors, optax_state=state),
        waiting_inputs=pad(bookmark.waiting_inputs),
    )


def _check_ignores_zero_columns(model: AbstractModel) -> None:
    """The indicator of a category is zero until that first comes. A transformation that notices
    such columns would look ahead, and give other steps if the stream came in pieces.
    """
    columns, rng = _TRIAL_COLUMNS, np.random.default_rng(0)
    narrow = rng.normal(size=(1 + _TRIAL_STEPS, model.shape[0], columns))
    W, *gradients = np.pad(narrow, ((0, 0), (0, 0), (0, _TRIAL_ZEROS)))
    with jax.ensure_compile_time_eval():
        now = generic_model(model)
        expected, _ = trial_steps(now, *map(jnp.asarray, narrow))
        update, state = trial_steps(now, *map(jnp.asarray, (W, *gradients)), N=columns)
        _, first = trial_steps(now, jnp.asarray(W), N=columns)
        _, held = trial_steps(now, jnp.asarray(narrow[0]))
    ignores = np.allclose(update, np.pad(expected, ((0, 0), (0, _TRIAL_ZEROS))), atol=0)
    for name, x in state.items():
        if x.shape == W.shape:
            ignores &= np.allclose(np.asarray(x)[:, columns:], np.asarray(first[name])[:, columns:])
        else:
            ignores &= x.shape == held[name].shape
    if not ignores:
        raise ValueError(
            f"{model.optimizer} cannot learn from columns of categories, since its step would "
            "depend on the categories that are still to come. Take one that treats each weight by "
            "itself, such as optax.adam, or fix the columns with pandas.get_dummies(X)"
        )


# Rows of the table.


def _first_rows_with_labels(model: AbstractModel, data: Data, delay: int) -> np.ndarray:
    """For each student, the position of the first row with its label that no other has taken."""
    known = model.traits().labels or ()
    own = getattr(model, "labels", known)
    if data.labels is None or len(own) != model.shape[0]:
        raise ValueError(
            f'start="rows" needs students with labels, as Prototypes and LVQ have, got {model}'
        )
    if is_traced(data.rows):
        raise TypeError('start="rows" cannot take X, y or rows that jit, vmap or grad traces')
    y, sources = np.asarray(data.rows.targets), np.zeros(len(own), int)
    for index, label in enumerate(known):
        students = np.flatnonzero(np.array(own) == label)
        # Some rows must be left, to be predicted by those students.
        found = np.flatnonzero(y[: max(len(y) - 1 - delay, 0)] == index)[: len(students)]
        if len(found) < len(students):
            raise ValueError(
                f'start="rows" needs {len(students)} rows with the label {data.labels[index]!r} '
                f"that are learnt before the last row, and there are {len(found)}; pass more rows"
            )
        sources[students] = found
    return sources


def place_on_rows(
    model: AbstractModel, data: Data, bookmark: Bookmark, sources: np.ndarray
) -> Bookmark:
    """The bookmark with its students on these rows, scaled by the statistics that it has."""
    rows = as_array(take_rows(data.rows, sources).inputs)
    W = first_scaler(data, bookmark.scaling).scale(jnp.asarray(rows))
    learnt = _first_learner(
        model, np.arange(data.encoding.N), data.encoding.width, W, bookmark.seed
    )
    return bookmark._replace(learnt=learnt._replace(extras=bookmark.learnt.extras))


# The first students.


def _first_inputs(data: Data) -> Int[Array | np.ndarray, " N"]:
    """For each of the table's columns, the input on which the default students begin.

    Among a column's categories it is the one that is visited first, so that with `rows` the start
    does not depend on a row that comes later, or never.
    """
    encoding, table = data.encoding, data.rows.inputs
    inputs, owners = np.arange(encoding.N), np.array([j for j, _ in encoding.categories], int)
    columns = np.unique(owners)
    if isinstance(table, StreamTable):
        if table.indicators is not None and table.positions is not None:
            visited = table.indicators[table.positions]
            first = visited[np.argmax(visited >= 0, axis=0), np.arange(len(columns))]
            inputs[columns] = np.where(first >= 0, first, columns)
        return inputs
    for j in columns:  # traced `rows` have made an array of the table
        places = encoding.places()[owners == j]
        first = jnp.argmax(table[:, places] == 1) % len(places)
        inputs = jnp.asarray(inputs).at[j].set(jnp.asarray(places)[first])
    return inputs


@HostProgram
def _first_learner(
    model: AbstractModel,
    inputs: Int[Array | np.ndarray, " N"],
    width: int,
    W: Array | None,
    seed: Array,
) -> Learnt:
    """The learner with the students W. By default they are zero but on these `inputs`."""
    now, default, N = model.at(0.0), model.start(), len(inputs)
    if W is None:
        W = jnp.zeros((len(default.Q), N))
        if not starts_at_zero(now, W):
            W = _random_students(default.Q, N, seed) * (1 + _TIE_BREAK * np.arange(len(W))[:, None])
        W = jnp.zeros((len(W), width)).at[:, inputs].set(W)
    # The first row that is learnt gives an optimiser's numbers their true first values.
    extras = default.extras | optimizer_of(now).first_numbers(jnp.zeros(signal_shape(now)))
    vectors = jnp.concatenate([multiple * W for multiple in optimizer_of(now).vectors.values()])
    vectors *= jnp.where(has_lengths(model, gram(W)), 1, jnp.nan)
    size = jnp.maximum(1, jax.lax.stop_gradient(jnp.max(gram(W))))
    return Learnt(vectors, extras, size, first_optax_state(model, W, seed.astype(np.uint32), N))


def starts_at_zero(now: AbstractModel, W: Float[Array, "K N"]) -> bool:
    """Whether the default students are zero. Any other length would presume a unit for y."""
    if not traits_of(now).learns_from_zero:
        return False
    if uses_optax(now):
        return not optax_steps(now, W).reads_length()
    return not optimizer_of(now).keeps_lengths


def _random_students(Q: Float[Array, "K K"], N: int, seed: Array) -> Float[Array, "K N"]:
    """Students with the overlaps Q in random directions."""
    K, lengths = len(Q), root(jnp.diagonal(Q))[:, None]
    key = random.subkey(random.run_keys(seed, jnp.array(0)), random.DIRECTIONS)
    Z = random.table(key, 0, K, N, np.dtype(float))
    if K > N:  # too few columns for all of Q, so only the lengths are kept
        return lengths * Z / jnp.linalg.norm(Z, axis=1, keepdims=True)
    basis, triangle = jnp.linalg.qr(Z.T)
    directions = (basis * jnp.sign(jnp.diagonal(triangle))).T  # the signs of Gram–Schmidt
    correlations = ratio(Q, lengths * lengths.T) + K * _JITTER * np.eye(K)
    return lengths * jnp.matmul(jnp.linalg.cholesky(correlations), directions, precision="highest")
