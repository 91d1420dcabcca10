"""The verb that learns from a user's own labelled stream."""

from collections.abc import Hashable, Iterable
from typing import Literal

import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike

from .._base.checks import flag, integer, is_traced, may_be_traced, numbers, require_float64, warn
from .._base.host import on_device
from .._core.fields import with_fields, without_parts
from .._core.model import AbstractModel
from .._core.step import check_has_runs, has_method
from .._core.verbs import Prepared, verb
from .._results.bookmark import EachRow
from .._results.replayed import Replay, name_measure
from .._results.status import Status
from .._simulation import random
from .._simulation.limits import check_rates
from .._user_code.admission import admit_for_replay
from .._user_code.streams import targets_of
from .enclosure import ENCLOSURE
from .epochs import go_through_epochs
from .input_spread import estimate_input_spread
from .same_learning import learns_as_replayed
from .stream_data import Data, checked_data, checked_targets, visit, with_students_for
from .stream_passes import ReplayOptions, as_a_run, check_room
from .stream_start import ANEW, read_beginning
from .sudden_columns import name_sudden_column

_TELLING_ROWS = 64  # shorter pieces of a stream may have the same labels by chance


@verb
def replay(
    model: AbstractModel,
    X: npt.ArrayLike,
    y: npt.ArrayLike,
    *,
    scale: bool | None = None,
    delay: int | None = None,
    rows: npt.ArrayLike | None = None,
    epochs: int | None = None,
    test: tuple[npt.ArrayLike, npt.ArrayLike] | None = None,
    start: Replay | Literal["rows"] | npt.ArrayLike | None = None,
    seed: ArrayLike | None = None,
    labels: Iterable[Hashable] | None = None,
    keep_rows: bool = True,
) -> Prepared[Replay]:
    """Predicts each row of X, and then learns from it and its entry of y.

    Unless given, scale = True, delay = 0 and seed = 0. The model's world is not used. Its schedules
    are, with α = examples learnt / columns. `y` is numbers for an SCM. For a classifier it is
    labels of any type, whose sorted values, or else the `labels` in their order, are the model's.

    Words, categories and booleans among the columns become indicators, and a gap takes its column's
    running mean. `scale` standardises each column of numbers by the rows seen so far. With a
    `delay`, a row is learnt once that many further rows have been predicted. `rows` are the
    positions to visit, in order, and `epochs` is the number of passes over them. `test` is a pair
    (X, y) of held-out rows. `keep_rows=False` keeps only the means over the rows.

    `start` is an earlier `Replay`, which goes on exactly, with its own scale, delay, seed and
    labels; or "rows", which puts each prototype on a first row with its label; or the students, in
    scaled units. By default `Softmax` and a single linear unit start at zero, unless their
    optimiser needs a length, and other students have random directions.

    `.losses` and `.loss` have derivatives if the step and the loss are continuous, as for runs.

    >>> stream = jd.sample(jd.Softmax(1, delta=0.05), N=10, examples=2000)
    >>> found = replay(jd.Softmax(0.5), stream.inputs, stream.targets)
    >>> bool(found.error < 0.25 < found.baseline)
    True
    """
    require_float64("replay")
    learner, earlier = _without_world(model), start if isinstance(start, Replay) else None
    scale, delay, seed = _options(earlier, scale, delay, seed)
    epochs = epochs if epochs is None else integer("epochs", epochs, 1)
    data = checked_data(learner, X, y, test, labels, earlier, scale)
    are_named = labels is not None or earlier is not None
    if (resized := with_students_for(model, data, are_named)) is not model:
        model, learner = resized, _without_world(resized)
    options = ReplayOptions(checked_targets(learner, data), delay, flag("keep_rows", keep_rows))
    if rows is not None:
        data = data._replace(rows=visit(data.rows, rows))
    beginning = read_beginning(learner, data, start, seed, delay)

    count, N = len(data.rows.targets) * (epochs or 1), data.encoding.N
    waiting = len(earlier.bookmark.waiting_targets) if earlier else 0
    learnt = numbers("start", earlier.bookmark.visited) - waiting if earlier else 0
    span = learnt / N, (learnt + count) / N
    learner.timeline.check(*span)
    check_rates(*as_a_run(learner, N), *span)
    check_room(data, waiting, delay, epochs, is_plain=not may_be_traced(learner))

    def run() -> Replay:
        computed = go_through_epochs(learner, data, beginning, options, epochs)
        spread = estimate_input_spread(data, computed.bookmark.scaling) if keep_rows else None
        result = Replay(
            model=model,
            delay=delay,
            labels=data.labels,
            columns=data.columns,
            count=count,
            measure=name_measure(data.labels, has_method(learner, "predict")),
            encoding=data.encoding,
            why_no_theory=_why_no_theory(model, data, start, rows, epochs),
            input_spread=spread if spread is None else on_device(spread),
            **computed._asdict(),
        )
        _report_failure(result, data, earlier)
        return result

    return Prepared(run)


def measure_of(model: AbstractModel) -> str:
    """What the error of a replay of this model is, in words."""
    return name_measure(targets_of(_without_world(model)).labels, has_method(model, "predict"))


def _without_world(model: AbstractModel) -> AbstractModel:
    if isinstance(model, AbstractModel):
        model = with_fields(without_parts(model), optimizer=model.optimizer, switches=())
    model = admit_for_replay(model)
    check_has_runs(model)
    return model


def _options(
    start: Replay | None, scale: object, delay: object, seed: object
) -> tuple[bool, int, Array]:
    """The checked options, which an earlier result sets unless they are given."""
    was_scaled, old_delay, old_seed = True, 0, 0
    if start:
        if start.batch:
            raise ValueError(
                f"start must be one Replay, got a batch of {start.batch}; use jax.vmap"
            )
        was_scaled, old_delay, old_seed = start.encoding.scale, start.delay, start.bookmark.seed
    scale = was_scaled if scale is None else flag("scale", scale)
    delay = old_delay if delay is None else integer("delay", delay, 0)
    if start and (scale, delay) != (was_scaled, old_delay):
        raise ValueError(
            f"to go on from start, scale must be {was_scaled} and delay {old_delay}, got {scale} "
            f"and {delay}; {ANEW}"
        )
    return scale, delay, random.check_index("seed", old_seed if seed is None else seed)


def _why_no_theory(
    model: AbstractModel, data: Data, start: object, rows: object, epochs: int | None
) -> str | None:
    if (epochs or 1) > 1 or _repeats_targets(data, start):
        return "it makes several passes, and the theory meets each example once"
    if rows is not None and (is_traced(rows) or np.any(np.diff(np.asarray(rows)) != 1)):
        return "it visits its rows out of their order, in which the drift happens"
    if isinstance(start, Replay):
        if start.why_no_theory or may_be_traced(model, start.bookmark):
            return start.why_no_theory
        if not learns_as_replayed(model, start):
            return f"its earlier rows were learnt by another model, {start.model_text()}"
        return None
    if start is not None:
        return "it began from a start of yours, whose overlaps with the teachers are not known"
    return None


def _repeats_targets(data: Data, start: object) -> bool:
    """Whether this replay goes on from one of the very same targets, and so is a second pass."""
    if not isinstance(start, Replay) or not isinstance(start.each_row, EachRow):
        return False
    both = start.each_row.targets, data.rows.targets
    return not is_traced(both) and len(both[1]) >= _TELLING_ROWS and np.array_equal(*both)


def _report_failure(result: Replay, data: Data, earlier: Replay | None) -> None:
    if is_traced(result.code) or ENCLOSURE.get():  # a sweep reports failures through their status
        return
    if result.status == Status.invalid_input:
        raise ValueError(
            "replay met a number that it cannot use: a schedule leaves its field's range, the "
            "squares of X or y overflow, or predict gives a number that is none of the labels 0, "
            "1, …"
        )
    if result.status == Status.diverged:
        warn(
            "the replay diverged, and is NaN from there on (see .status); lower eta or add weight "
            f"decay (gamma){name_sudden_column(result, data, earlier)}",
            RuntimeWarning,
        )
