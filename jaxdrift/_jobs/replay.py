"""The verb that learns from a user's own labelled stream."""

from collections.abc import Hashable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike, Float

from .._averages.guards import ratio, root
from .._base.checks import (
    FINITE,
    flag,
    integer,
    is_traced,
    may_be_traced,
    numbers,
    require_float64,
    warn,
)
from .._core.fields import with_fields, without_parts
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of, signal_shape, uses_optax
from .._core.step import check_has_runs, traits_of
from .._core.tracking import has_lengths
from .._core.transformation import check_same_state, first_optax_state, optax_steps
from .._core.verbs import Prepared, verb
from .._core.world import layout_of
from .._jax.products import gram
from .._jax.program import HostProgram
from .._results.replayed import Learnt, Replay
from .._results.starts import check_lengths
from .._results.status import Status
from .._simulation import random
from .._simulation.limits import check_rates
from .._user_code.admission import admit_for_replay
from .enclosure import ENCLOSURE
from .stream_data import checked_data
from .stream_passes import Options, as_a_run, check_room, first_bookmark, go_through

_ANEW = "pass start.W to begin anew from its students"
_JITTER = 1e-14  # added to correlations, so that those of equal students have a Cholesky factor
# Each default student is longer than the one before by this share, which is just beyond rounding.
# The first scaled row is zero, and rounding would decide which of equally long prototypes it moves.
_TIE_BREAK = 1e-14


@verb
def replay(
    model: AbstractModel,
    X: npt.ArrayLike,
    y: npt.ArrayLike,
    *,
    scale: bool | None = None,
    delay: int | None = None,
    rows: npt.ArrayLike | None = None,
    test: tuple[npt.ArrayLike, npt.ArrayLike] | None = None,
    start: Replay | npt.ArrayLike | None = None,
    seed: ArrayLike | None = None,
    labels: Iterable[Hashable] | None = None,
    keep_rows: bool = True,
) -> Prepared[Replay]:
    """Predicts each row of X, and then learns from it and its entry of y.

    Unless given, scale = True, delay = 0 and seed = 0. The model's world is not used. Its schedules
    are, with α = examples learnt / columns. `y` is numbers for an SCM. For a classifier it is
    labels of any type, whose sorted values, or else the `labels` in their order, are the model's.

    `scale` standardises each column by the rows seen so far. With a `delay`, a row is learnt once
    that many further rows have been predicted. `rows` are the positions to visit, in order, and
    `test` is a pair (X, y) of held-out rows. `keep_rows=False` keeps only the means over the rows.

    `start` is the students, of shape (K, columns), or an earlier `Replay`, which goes on exactly,
    with its own scale, delay, seed and labels. By default `Softmax` and a single linear unit start
    at zero, unless their optimiser needs a length, and other students have random directions.

    `.losses` and `.loss` have derivatives if the step and the loss are continuous, as for runs.

    >>> stream = jd.sample(jd.Softmax(1, delta=0.05), N=10, examples=2000)
    >>> found = replay(jd.Softmax(0.5), stream.inputs, stream.targets)
    >>> bool(found.error < 0.25 < found.baseline)
    True
    """
    require_float64("replay")
    learner = _without_world(model)
    earlier = start if isinstance(start, Replay) else None
    data = checked_data(learner, X, y, rows, test, labels, earlier)
    (count, N), keep_rows = data.rows.inputs.shape, flag("keep_rows", keep_rows)
    scale, delay, seed = _options(earlier, scale, delay, seed)
    students, learnt = None, 0
    if earlier is not None:
        _check_continuation(learner, earlier)
        learnt = numbers("start", earlier.bookmark.visited) - len(earlier.bookmark.waiting_targets)
    elif start is not None:
        students = FINITE.array("start, if it is no Replay,", start, (learner.shape[0], N))
        check_lengths(learner, "start", gram(students))
    else:
        check_lengths(learner, "start", learner.start().Q)
    span = learnt / N, (learnt + count) / N
    learner.timeline.check(*span)
    check_rates(*as_a_run(learner, N), *span)
    waiting = len(earlier.bookmark.waiting_targets) if earlier else 0
    check_room(data, waiting, delay, is_plain=not may_be_traced(learner, data))

    def run() -> Replay:
        if earlier:
            bookmark = earlier.bookmark._replace(seed=seed)
        else:
            bookmark = first_bookmark(_first_learner(learner, N, students, seed), seed)
        outcome = go_through(learner, data, bookmark, Options(scale, delay, keep_rows))
        _report_failure(outcome.code)
        settings = {"delay": delay, "labels": data.labels, "columns": data.columns, "count": count}
        return Replay(model=model, **settings, **outcome._asdict())

    return Prepared(run)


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
        was_scaled, old_delay = start.bookmark.scaling is not None, start.delay
        old_seed = start.bookmark.seed
    scale = was_scaled if scale is None else flag("scale", scale)
    delay = old_delay if delay is None else integer("delay", delay, 0)
    if start and (scale, delay) != (was_scaled, old_delay):
        raise ValueError(
            f"to go on from start, scale must be {was_scaled} and delay {old_delay}, got {scale} "
            f"and {delay}; {_ANEW}"
        )
    return scale, delay, random.check_index("seed", old_seed if seed is None else seed)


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
            f"{model}; {_ANEW}"
        )
    check_same_state(model, start.W, start.bookmark.learnt.optax_state, _ANEW)


def _report_failure(code: Array) -> None:
    if is_traced(code) or ENCLOSURE.get():  # a sweep reports its failures through their status
        return
    if np.asarray(code) == Status.invalid_input:
        raise ValueError(
            "replay met a number that it cannot use: a schedule leaves its field's range, the "
            "squares of X or y overflow, or predict gives a number that is none of the labels 0, "
            "1, …"
        )
    if np.asarray(code) == Status.diverged:
        warn(
            "the replay diverged, and is NaN from there on (see .status); lower eta or add weight "
            "decay (gamma)",
            RuntimeWarning,
        )


@HostProgram
def _first_learner(model: AbstractModel, N: int, W: Array | None, seed: Array) -> Learnt:
    now, default = model.at(0.0), model.start()
    if W is None:
        W = jnp.zeros((len(default.Q), N))
        if not _starts_at_zero(now, W):
            W = _random_students(default.Q, N, seed) * (1 + _TIE_BREAK * np.arange(len(W))[:, None])
    # The first row that is learnt gives an optimiser's numbers their true first values.
    extras = default.extras | optimizer_of(now).first_numbers(jnp.zeros(signal_shape(now)))
    vectors = jnp.concatenate([multiple * W for multiple in optimizer_of(now).vectors.values()])
    vectors *= jnp.where(has_lengths(model, gram(W)), 1, jnp.nan)
    size = jnp.maximum(1, jax.lax.stop_gradient(jnp.max(gram(W))))
    return Learnt(vectors, extras, size, first_optax_state(model, W, seed.astype(np.uint32)))


def _starts_at_zero(now: AbstractModel, W: Float[Array, "K N"]) -> bool:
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
