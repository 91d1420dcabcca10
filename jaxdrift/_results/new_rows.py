"""A replayed learner's answers to new rows, from which it learns nothing."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.checks import is_traced, may_be_traced
from .._base.columns import encode_table
from .._base.containers import from_arrow, is_pandas
from .._base.encoding import Encoding
from .._base.host import compiler_options, on_device
from .._base.input_table import as_cells, check_same_columns, columns_of, empty_aligned, shape_of
from .._base.label_types import list_labels
from .._base.stream_table import StreamTable
from .._core.authorship import is_trusted
from .._core.fields import with_fields, with_values, without_parts
from .._core.functions import Missing
from .._core.model import AbstractModel
from .._core.scaling import Scaler, Scaling
from .._core.state import State
from .._core.step import Example, has_method
from .._jax.program import HostProgram
from .._user_code.admission import admit_for_replay
from .._user_code.streams import Targets, targets_of
from .bookmark import Bookmark

# The most numbers and rows in one call, which stay in a core's cache and outweigh the call.
_BLOCK_NUMBERS, _BLOCK_ROWS = 2**19, 2**12
# The rates of learning, which no built-in learner's answers depend on.
_RATES = "eta", "gamma", "delta"


class _Learner(NamedTuple):
    model: AbstractModel
    targets: Targets
    W: Float[Array, "K width"]
    extras: dict[str, Array]
    alpha: Float[Array | np.ndarray, ""]
    scaler: Scaler


def answer_rows(
    method: str,
    model: AbstractModel,
    bookmark: Bookmark,
    encoding: Encoding,
    names: Sequence[str] | None,
    labels: int,
    X: object,
) -> Array | np.ndarray:
    """What the learner's `method` gives for each row of X. `predict` gives one of that many
    `labels` as its index. The learner was taught on columns with those `names`.
    """
    model = _ready_to_answer(model, method)
    table, _ = encode_table("X", _select(X, names, encoding.N), names, encoding, learns=False)
    has_gaps = not isinstance(table, StreamTable) or table.has_gaps
    if (statistics := bookmark.scaling) is None:
        if has_gaps:
            raise ValueError("X has gaps, and this result was saved without the columns' means")
        statistics = Scaling(np.ones(()), *np.zeros((3, encoding.width)))
    targets = targets_of(model)
    learnt = bookmark.visited - len(bookmark.waiting_targets)
    learner = _Learner(
        model,
        Targets(tuple(range(labels))) if targets.labels == () else targets,
        bookmark.learnt.vectors[: model.shape[0]],
        bookmark.learnt.extras,
        (learnt if is_traced(learnt) else np.asarray(learnt)) * np.asarray(1 / encoding.N),
        Scaler.of(statistics, encoding, has_gaps),
    )
    if not isinstance(table, StreamTable):
        return _answer(method, learner, table)
    if may_be_traced(learner):
        return _answer(method, learner, table.read(0, len(table)))
    return _answer_in_blocks(method, learner, table)


def _ready_to_answer(model: AbstractModel, method: str) -> AbstractModel:
    """The learner alone, without what only its learning needs and a file may have lost."""
    if isinstance(model, Missing):
        raise TypeError(
            f"a saved result does not hold the code of {model}; pass it, as in "
            f"result.{method}(X, model=YourLearner(…))"
        )
    if not has_method(model, method):
        example = "Softmax has" if method == "probabilities" else "the built-in ones have"
        raise TypeError(
            f"{method} needs a learner with a method {method}(example, state, alpha), as "
            f"{example}, and {type(model).__name__} has none"
        )
    model = with_fields(without_parts(model), switches=())
    if is_trusted(model):
        unused = {*_RATES, *model.traits().extra_rates, *model.traits().of_the_world}
        lost = [path for path in model.schedules() if path.partition(".")[0] in unused]
        model = with_values(model, dict.fromkeys(lost, jnp.full((), 1 / 2)))
    return admit_for_replay(model)


def _select(X: object, names: Sequence[str] | None, N: int) -> object:
    """The columns that the learner knows. A DataFrame's are found by name, among any others."""
    X, given = from_arrow(X), columns_of(X)
    if names and given and given != tuple(names) and is_pandas(X):
        if missing := [name for name in names if name not in given]:
            raise ValueError(f"X lacks columns that were learnt from: {list_labels(missing)}")
        if all(given.count(name) == 1 == names.count(name) for name in names):
            X, given = X.iloc[:, [given.index(name) for name in names]], names
    cells = jnp.asarray(X) if is_traced(X) else as_cells(X, "X")
    shape_of(cells, "X", least=1)
    check_same_columns("X", cells, given, "the stream", N, names)
    return cells


def _answer_in_blocks(method: str, learner: _Learner, table: StreamTable) -> np.ndarray:
    """Blocks of one length compile nothing for another number of rows."""
    length = int(np.clip(_BLOCK_NUMBERS // table.shape[1], 1, _BLOCK_ROWS))
    block, answers = empty_aligned((length, table.shape[1])), []
    block[:], learner = 0, on_device(learner)
    for first in range(0, len(table), length):
        count = min(length, len(table) - first)
        block[:count] = table.read(first, count)
        answers.append(np.asarray(_answer(method, learner, block))[:count])
    return np.concatenate(answers)


def _answer_at_once(method: str, learner: _Learner, X: Float[Array, "rows width"]) -> Array:
    model, targets, W, extras, alpha, scaler = learner
    now, (K, M) = model.at(alpha), model.shape
    state = State(jnp.zeros((K, M)), jnp.matmul(W, W.T, precision="highest"), **extras)

    def of_row(h: Array) -> Array:
        target, label = targets.for_learner(jnp.zeros(()))
        example = Example(h, jnp.zeros(M), label, jnp.zeros(now.noises), target)
        answer = getattr(now, method)(example, state, alpha)
        answer = targets.read(answer) if method == "predict" else jnp.asarray(answer, float)
        return answer + 0 * jnp.sum(h)  # NaN if the replay has failed

    return jax.vmap(of_row)(jnp.matmul(scaler.scale(X), W.T, precision="highest"))


_answer = HostProgram(_answer_at_once, functools.partial(compiler_options, short_sums=True))
