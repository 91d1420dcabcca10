"""The verb that learns from a user's own labelled stream."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike, Float

from .._averages.guards import ratio, root
from .._base.checks import (
    FINITE,
    all_hold,
    flag,
    integer,
    is_eagerly_batched,
    is_traced,
    numbers,
    require_float64,
    warn,
)
from .._base.host import compiler_options, on_device
from .._core.configured import is_valid
from .._core.fields import with_fields, without_parts
from .._core.model import AbstractModel
from .._core.optimizer import of_learner, optimizer_of, signal_shape, uses_optax
from .._core.state import RUNAWAY
from .._core.step import check_has_runs, has_method, traits_of
from .._core.tracking import has_lengths
from .._core.transformation import check_same_state, first_optax_state, optax_steps
from .._core.verbs import Prepared, verb
from .._core.world import layout_of
from .._jax.derivatives import without_derivative
from .._jax.products import gram
from .._jax.program import HostProgram, Program
from .._results.replayed import (
    Bookmark,
    Deferred,
    EachRow,
    Learnt,
    Replay,
    Scaling,
    errors_of,
    repeat_latest,
)
from .._results.starts import check_lengths
from .._results.status import Status, first_of, nan_unless
from .._simulation import random
from .._simulation.limits import check_rates, rate_conditions
from .._simulation.prequential import Rows, prequential
from .._simulation.smoothness import guard_replay
from .._simulation.standardise import scale_rows, standardise
from .._simulation.weights import WeightsEngine
from .._user_code.admission import admit_for_replay
from .._user_code.streams import Targets
from .enclosure import ENCLOSURE
from .stream_data import Data, checked_data

_ANEW = "pass start.W to begin anew from its students"
_JITTER = 1e-14  # added to correlations, so that those of equal students have a Cholesky factor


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
    check_rates(*_as_a_run(learner, N), *span)

    def run() -> Replay:
        bookmark = earlier.bookmark if earlier else _first_bookmark(learner, N, students, seed)
        # The scaling depends on no setting, so it stays outside any trace that holds the model.
        with jax.ensure_compile_time_eval():
            new, held_out, scaling = on_device(data.rows), data.test, bookmark.scaling
            if scale:
                new, held_out, scaling = _standardise(data._replace(rows=new), scaling)
        arguments = learner, data.targets, bookmark._replace(scaling=None, seed=seed), new, delay
        is_deferred = keep_rows and _is_one_of_a_batch(arguments)
        fields = _replay_rows(*arguments, held_out, keep_rows and not is_deferred)
        if is_deferred:
            fields["each_row"] = Deferred(lambda: _replay_rows(*arguments, None, True)["each_row"])
        fields["bookmark"] = fields["bookmark"]._replace(scaling=scaling)
        _report_failure(fields["code"])
        settings = {"delay": delay, "labels": data.labels, "columns": data.columns, "count": count}
        return Replay(model=model, **settings, **fields)

    return Prepared(run)


def _standardise(data: Data, scaling: Scaling | None) -> tuple[Rows, Rows | None, Scaling]:
    """The scaled rows and held-out rows, and the columns' statistics after the last row."""
    last, inputs = standardise(scaling, data.rows.inputs, data.rounding)
    test = data.test and data.test._replace(
        inputs=scale_rows(last, data.test.inputs, data.rounding)
    )
    return data.rows._replace(inputs=inputs), test, last


def _is_one_of_a_batch(arguments: object) -> bool:
    """Whether a `vmap` that no `jit` encloses varies any of the arguments."""
    total: Any = sum(jnp.sum(x) for x in jax.tree.leaves(arguments) if is_traced(x))
    return is_eagerly_batched(total)


def _as_a_run(model: AbstractModel, N: int) -> tuple[AbstractModel, WeightsEngine]:
    """The model and the engine whose limits a replay has: real vectors, and no drift."""
    return with_fields(model, delta=np.zeros(())), WeightsEngine(N, np.dtype(float))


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
    if code == Status.invalid_input:
        raise ValueError(
            "replay met a number that it cannot use: a schedule leaves its field's range, the "
            "squares of X or y overflow, or predict gives a number that is none of the labels 0, "
            "1, …"
        )
    if code == Status.diverged:
        warn(
            "the replay diverged, and is NaN from there on (see .status); lower eta or add weight "
            "decay (gamma)",
            RuntimeWarning,
        )


@HostProgram
def _first_bookmark(model: AbstractModel, N: int, W: Array | None, seed: Array) -> Bookmark:
    """The bookmark before the first row."""
    now, default = model.at(0.0), model.start()
    if W is None:
        W = jnp.zeros((len(default.Q), N))
        W = W if _starts_at_zero(now, W) else _random_students(default.Q, N, seed)
    # The first row that is learnt gives an optimiser's numbers their true first values.
    extras = default.extras | optimizer_of(now).first_numbers(jnp.zeros(signal_shape(now)))
    vectors = jnp.concatenate([multiple * W for multiple in optimizer_of(now).vectors.values()])
    vectors *= jnp.where(has_lengths(model, gram(W)), 1, jnp.nan)
    size = jnp.maximum(1, jax.lax.stop_gradient(jnp.max(gram(W))))
    learnt = Learnt(vectors, extras, size, first_optax_state(model, W, seed.astype(np.uint32)))
    return Bookmark(
        learnt=learnt,
        scaling=None,
        visited=jnp.zeros((), int),
        seed=seed,
        latest=jnp.full((), jnp.nan),
        waiting_inputs=jnp.zeros((0, N)),
        waiting_targets=jnp.zeros(0),
    )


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


@functools.partial(Program, options=compiler_options)
def _replay_rows(
    model: AbstractModel,
    targets: Targets,
    bookmark: Bookmark,
    new: Rows,
    delay: int,
    test: Rows | None,
    keep_rows: bool,
) -> dict[str, Any]:
    """The fields of a `Replay` that depend on the learner."""
    first, waiting = bookmark.learnt, Rows(bookmark.waiting_inputs, bookmark.waiting_targets)
    rows = jax.tree.map(lambda *x: jnp.concatenate(x), waiting, new)
    (total, N), count = rows.inputs.shape, len(new.targets)
    # The rows that were learnt before this call, and those that it learns.
    before, taken = bookmark.visited - len(waiting.targets), max(total - delay, 0)
    span, everything = (before / N, (before + taken) / N), (model, model.at(0.0), first, rows, test)
    valid = is_valid(model, *span) & all_hold(rate_conditions(*_as_a_run(model, N), *span))
    for x in jax.tree.leaves((new, test)):
        valid &= jnp.isfinite(jnp.sum(x**2))

    key = random.run_keys(bookmark.seed, jnp.array(0))
    last, means, each = prequential(model, targets, first, rows, total - count, delay, before, key)
    means["test_error"] = (
        test
        and prequential(model, targets, last, test, 0, None, before + taken, key).means["error"]
    )
    valid &= jnp.logical_not(means.pop("strays", 0) > 0)
    ok = valid & jnp.isfinite(means["error"])
    for x in last.vectors, *of_learner(model, last.extras).values():
        ok &= jnp.all(x**2 <= RUNAWAY * last.size)
    if targets.labels is not None and has_method(model, "predict"):
        # The share of wrong labels moves by jumps.
        jumpy = without_derivative(np.True_, jnp.sum(last.vectors))
        means |= {k: means[k] + jumpy for k in ("error", "test_error") if means[k] is not None}
        each["predictions"] += jumpy

    zero = guard_replay(model, span, everything)
    means, last = jax.tree.map(lambda x: x + zero, nan_unless(ok, (means, last), everything))
    each = jax.tree.map(lambda x: x + zero, nan_unless(valid, each, everything))
    earlier = jnp.append(bookmark.latest, waiting.targets)
    misses = errors_of(repeat_latest(earlier, new.targets, delay), new.targets, targets.labels)
    return means | {
        "code": first_of((~valid, Status.invalid_input), (~ok, Status.diverged)),
        "baseline": jnp.nanmean(misses) if has_method(model, "predict") else jnp.full((), jnp.nan),
        "each_row": EachRow(new.targets, **each, earlier=earlier) if keep_rows else None,
        "bookmark": bookmark._replace(
            learnt=last,
            visited=bookmark.visited + count,
            latest=rows.targets[taken - 1] if taken else bookmark.latest,
            waiting_inputs=rows.inputs[taken:],
            waiting_targets=rows.targets[taken:],
        ),
    }
