"""The verb that learns from a user's own labelled stream."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import ratio, root
from .._base.checks import (
    FINITE,
    all_hold,
    flag,
    integer,
    is_eagerly_batched,
    is_traced,
    require_float64,
    warn,
)
from .._base.host import compiler_options, on_device
from .._core.configured import is_valid
from .._core.extras import of_learner
from .._core.fields import with_fields, without_parts
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of, signal_shape
from .._core.state import RUNAWAY
from .._core.step import check_has_runs, traits_of
from .._core.tracking import has_lengths
from .._core.transformation import check_same_state, first_optax_state, optax_steps, uses_optax
from .._core.verbs import Prepared, verb
from .._core.world import layout_of
from .._jax.derivatives import without_derivative
from .._jax.products import gram
from .._jax.program import HostProgram, Program
from .._results.replayed import Bookmark, Deferred, EachRow, Learnt, Replay, errors_of, repeated
from .._results.starts import check_lengths
from .._results.status import Status, first_of, nan_unless
from .._simulation import random
from .._simulation.limits import check_rates, rate_conditions
from .._simulation.prequential import Rows, prequential
from .._simulation.smoothness import guard_replay
from .._simulation.standardise import scaled, standardised
from .._simulation.weights import WeightsEngine
from .._user_code.admission import checked_for_replay
from .._user_code.streams import Targets
from .enclosure import ENCLOSURE
from .stream_data import checked_data

_ANEW = "pass start.W to begin anew from its students"
_JITTER = 1e-14  # added to correlations, so that those of equal students have a Cholesky factor


@verb
def replay(
    model: AbstractModel,
    X: Any,
    y: Any,
    *,
    scale: bool | None = None,
    delay: int | None = None,
    rows: Any = None,
    test: Any = None,
    start: Any = None,
    seed: Any = None,
    labels: Any = None,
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
    data = checked_data(learner, X, y, rows, test, labels, start)
    (count, N), keep_rows = data.rows.inputs.shape, flag("keep_rows", keep_rows)
    earlier = start.bookmark if isinstance(start, Replay) else None
    scale, delay, seed = _options(start if earlier else None, scale, delay, seed)
    if earlier:
        _check_continuation(learner, start)
    elif start is not None:
        start = FINITE.array("start, if it is no Replay,", start, (learner.shape[0], N))
    if not earlier:
        check_lengths(learner, "start", learner.start().Q if start is None else gram(start))
    if not is_traced(earlier):
        learnt = int(earlier.visited) - len(earlier.waiting_targets) if earlier else 0
        span = learnt / N, (learnt + count) / N
        learner.timeline.check(*span)
        check_rates(
            with_fields(learner, delta=np.zeros(())), WeightsEngine(N, np.dtype(float)), *span
        )

    def run() -> Replay:
        bookmark = earlier or _begun(learner, N, start, seed)
        # The scaling depends on no setting, so it stays outside any trace that holds the model.
        with jax.ensure_compile_time_eval():
            rows, test, scaling = on_device(data.rows), data.test, bookmark.scaling
            if scale:
                scaling, inputs = standardised(scaling, rows.inputs, data.rounding)
                rows = rows._replace(inputs=inputs)
                test = test and test._replace(inputs=scaled(scaling, test.inputs, data.rounding))
        arguments = learner, data.targets, bookmark._replace(scaling=None, seed=seed), rows, delay
        total: Any = sum(jnp.sum(x) for x in jax.tree.leaves(arguments) if is_traced(x))
        is_deferred = keep_rows and is_eagerly_batched(total)
        found = _replayed(*arguments, test, keep_rows and not is_deferred)
        if is_deferred:
            found["each_row"] = Deferred(lambda: _replayed(*arguments, None, True)["each_row"])
        found["bookmark"] = found["bookmark"]._replace(scaling=scaling)
        _report_failure(found["code"])
        settings = {"delay": delay, "labels": data.labels, "columns": data.columns, "count": count}
        return Replay(model=model, **settings, **found)

    return Prepared(run)


def _without_world(model: AbstractModel) -> AbstractModel:
    if isinstance(model, AbstractModel):
        model = with_fields(without_parts(model), optimizer=model.optimizer, switches=())
    model = checked_for_replay(model)
    check_has_runs(model)
    return model


def _options(start: Replay | None, scale: Any, delay: Any, seed: Any) -> tuple[bool, int, Any]:
    """The checked options, which an earlier result sets unless they are given."""
    old = (start.bookmark.scaling is not None, start.delay) if start else (True, 0)
    scale = old[0] if scale is None else flag("scale", scale)
    delay = old[1] if delay is None else integer("delay", delay, 0)
    if start and (scale, delay) != old:
        raise ValueError(
            f"to go on from start, scale must be {old[0]} and delay {old[1]}, got {scale} and "
            f"{delay}; {_ANEW}"
        )
    return (
        scale,
        delay,
        random.check_index("seed", (start.bookmark.seed if start else 0) if seed is None else seed),
    )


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


def _report_failure(code: Any) -> None:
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
def _begun(model: AbstractModel, N: int, W: Array | None, seed: Array) -> Bookmark:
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
    waiting = jnp.full((), jnp.nan), jnp.zeros((0, N)), jnp.zeros(0)
    learnt = Learnt(vectors, extras, size, first_optax_state(model, W, seed.astype(np.uint32)))
    return Bookmark(learnt, None, jnp.zeros((), int), seed, *waiting)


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
def _replayed(
    model: AbstractModel,
    targets: Targets,
    bookmark: Bookmark,
    new: Rows,
    delay: int,
    test: Rows | None,
    keep_rows: bool,
) -> dict[str, Any]:
    """The fields of a `Replay` that depend on the learner."""
    first, _, visited, seed, latest, *waiting = bookmark
    rows = jax.tree.map(lambda *x: jnp.concatenate(x), Rows(*waiting), new)
    (total, N), count = rows.inputs.shape, len(new.targets)
    before, taken = visited - (total - count), max(total - delay, 0)
    span, everything = (before / N, (before + taken) / N), (model, model.at(0.0), first, rows, test)
    engine = WeightsEngine(N, np.dtype(float))
    valid = is_valid(model, *span) & all_hold(
        rate_conditions(with_fields(model, delta=np.zeros(())), engine, *span)
    )
    for x in jax.tree.leaves((new, test)):
        valid &= jnp.isfinite(jnp.sum(x**2))

    key = random.run_keys(seed, jnp.array(0))
    last, means, each = prequential(model, targets, first, rows, total - count, delay, before, key)
    means["test_error"] = (
        test
        and prequential(model, targets, last, test, 0, None, before + taken, key).means["error"]
    )
    valid &= jnp.logical_not(means.pop("strays", 0) > 0)
    ok = valid & jnp.isfinite(means["error"])
    for x in last.vectors, *of_learner(model, last.extras).values():
        ok &= jnp.all(x**2 <= RUNAWAY * last.size)
    if targets.labels is not None and callable(getattr(model, "predict", None)):
        # The share of wrong labels moves by jumps.
        jumpy = without_derivative(np.True_, jnp.sum(last.vectors))
        means |= {k: means[k] + jumpy for k in ("error", "test_error") if means[k] is not None}
        each["predictions"] += jumpy

    zero = guard_replay(model, span, everything)
    means, last = jax.tree.map(lambda x: x + zero, nan_unless(ok, (means, last), everything))
    each = jax.tree.map(lambda x: x + zero, nan_unless(valid, each, everything))
    earlier = jnp.append(latest, waiting[1])
    misses = errors_of(repeated(earlier, new.targets, delay), new.targets, targets.labels)
    has_baseline = callable(getattr(model, "predict", None))
    latest, waiting = rows.targets[taken - 1] if taken else latest, (x[taken:] for x in rows)
    return means | {
        "code": first_of((~valid, Status.invalid_input), (~ok, Status.diverged)),
        "baseline": jnp.nanmean(misses) if has_baseline else jnp.full((), jnp.nan),
        "each_row": EachRow(new.targets, **each, earlier=earlier) if keep_rows else None,
        "bookmark": Bookmark(last, None, visited + count, seed, latest, *waiting),
    }
