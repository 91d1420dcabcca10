"""Tests whether a learner's code is continuous, and whether JAX's derivative of it is true.

The code is scanned along random lines through its arguments. A model's numbers are not known while
it is traced, so they are random too. The answer therefore holds for the kind of model, and is the
same with or without `jit`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jaxtyping import Array

from .._base.checks import is_traced
from .._core.authorship import is_trusted, overrides
from .._core.dry_runs import as_a_view, step_and_loss, trial_example
from .._core.state import State
from .._core.step import Example, Learner, inputs_of
from .._core.timeline import value_at
from .._jax.jaxprs import operation, within
from .._jax.operations import find_misleading, may_bend, may_jump
from .branches import abrupt_operations, branch_along
from .reading import users_formulas
from .scanner import find_jumps, zoom_in

# The number of lines. The first ones run through the fields and the state, and the rest through
# the model's numbers.
_LINES, _THROUGH_STATES = 384, 256
# The signs of the model's numbers on each line. Many a number is never negative or zero, so a flaw
# that needs such a value is told apart from one that does not.
_SIGNS = np.resize(["positive", "signed", "positive", "some zero"], _LINES)
# Each zoom goes into one of the cells of the last, which ends at about 10⁻¹³ of the line.
_CELLS, _ZOOMS = 128, 6
_MOST_CHANGES = 64  # of branch on one line, which limits the work
# The two sides of a change of branch are compared at both of these distances, as shares of a line.
_MARGINS = np.array([1e-12, 1e-9])
# A jump has the same height at two scales to within this share. The change across a slope falls as
# the interval shrinks, and that across a pole grows.
_SAME_HEIGHT = 0.1
_ROUNDING = 1e-12  # the rounding error of an output, as a share of its size
_ABOVE_NOISE = 100  # a jump is this many times larger than rounding errors, and so stands alone
_MIN_HEIGHT = 1e-6  # a jump below this share of an output's size biases nothing noticeably
# A derivative is false if it misses this share of the change across most cells. On the fine grids,
# the trapezoidal rule with a true derivative misses far less.
_FALSE_SLOPE = 1e-2
# A cotangent this large reveals a custom rule that is not linear, such as one that clips gradients.
_LARGE_COTANGENT = 1e6


class Flaw(NamedTuple):
    """A jump or a false derivative that one line has revealed."""

    method: str
    # Whether the method jumps. If not, JAX's derivative of it is not the true one.
    jumps: bool
    # Whether the line runs through the model's numbers, and not through the fields or the state.
    in_numbers: bool
    signs: str  # of the model's numbers on the line: one of `_SIGNS`


class LearnerTrace(NamedTuple):
    """A learner's methods as one trace, which holds none of the numbers that they read."""

    jaxpr: Any
    methods: list[str]  # for each output, the method that it belongs to
    start: State  # a concrete state, for its shapes and the size of its extras
    noises: int
    clusters: int


def trace_learner(
    now: Learner, methods: Callable[[Example, State, Array], Mapping[str, object]]
) -> tuple[LearnerTrace, list[Any]]:
    """The trace of methods(example, state, α), and the numbers that it reads."""
    start = jax.tree.map(lambda x: np.ones(x.shape), now.start())

    def call(example: Example, state: State, alpha: Array) -> Mapping[str, object]:
        return methods(example, as_a_view(now, state), alpha)

    trace, shapes = jax.make_jaxpr(call, return_shape=True)(trial_example(now), start, np.zeros(()))
    names = [name for name in sorted(shapes) for _ in jax.tree.leaves(shapes[name])]
    clusters = len(inputs_of(now).priors)
    return LearnerTrace(trace.jaxpr, names, start, now.noises, clusters), list(trace.consts)


def flaws(
    code: LearnerTrace, known: list[Array | None], moving: list[bool], order: int
) -> list[Flaw]:
    """The flaws that bias a derivative of this order, which needs the order below to be continuous.

    `known` has the value of each number that the code reads, or None if JAX traces it. `moving`
    says which of the numbers are differentiated.
    """
    abrupt = (may_jump(x) or (order > 1 and may_bend(x)) for x in within(*code.jaxpr.eqns))
    if not (any(abrupt) or find_misleading(*code.jaxpr.eqns)):
        return []
    with jax.ensure_compile_time_eval():
        scan = jax.jit(functools.partial(_scan, code, known, order))
        jumps, misleads = map(np.asarray, scan(_lines(code, known, moving)))
    return [
        Flaw(code.methods[output], is_jump, bool(line >= _THROUGH_STATES), str(_SIGNS[line]))
        for is_jump, found in ((True, jumps), (False, misleads))
        for line, output in np.argwhere(found)
    ]


def false_derivative(model: Learner) -> str:
    """The name of a part of the user's code whose derivative in JAX is not its true one, if any."""
    found = []

    def scan(model: Learner) -> None:
        def methods(example: Example, state: State, alpha: Array) -> dict[str, Any]:
            results = step_and_loss(now, example, state, alpha) | {"inputs": inputs_of(now, alpha)}
            written = [name for name in ("error", "observables") if overrides(now, name)]
            for name in *written, *users_formulas(now):
                results[name] = getattr(now, name)(state, alpha)
            schedules = schedule_values(model, alpha)
            return {"step": results.pop("step"), "schedule": schedules, **results}

        code, numbers = trace_learner(now := model.at(0.0), methods)
        known = [None if is_traced(x) else x for x in numbers]
        found.extend(flaws(code, known, [True] * len(known), 1))

    jax.eval_shape(scan, model)
    return next((x.method for x in found if not x.jumps and x.signs == "positive"), "")


def refuse_derivative(part: str, *_: object) -> NoReturn:
    raise TypeError(
        f"this needs derivatives of the model's {part}, and the one that JAX gives for it is not "
        "its true one. Remove any stop_gradient or custom derivative from it; a plain call of "
        "integrate or simulate needs none"
    )


def schedule_values(model: Learner, alpha: Array) -> list[Array]:
    """The values at α of the model's schedules that the user has written."""
    return [value_at(s, alpha) for s, _ in model.schedules().values() if not is_trusted(s)]


class _Line(NamedTuple):
    ends: Any  # the numbers, h and b, and the state, each with a first axis of two
    label: Any
    noise: Any
    alpha: Any


def _lines(code: LearnerTrace, known: list[Array | None], moving: list[bool]) -> _Line:
    """All lines, along a first axis. Their scales vary widely, to reach thresholds of any size."""
    rng, (K, M) = np.random.default_rng(0), code.start.R.shape
    through_states = np.arange(_LINES) < _THROUGH_STATES

    def per_line(values: np.ndarray, like: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (like.ndim - 1))

    def log_uniform(low: float, high: float, *shape: int) -> np.ndarray:
        return np.exp(rng.uniform(np.log(low), np.log(high), (_LINES, *shape)))

    def sometimes(rare: np.ndarray, usual: np.ndarray | int, chance: float) -> np.ndarray:
        return np.where(per_line(rng.uniform(size=_LINES) < chance, rare), rare, usual)

    def constant_where(ends: np.ndarray, where: np.ndarray) -> np.ndarray:
        return np.where(per_line(where, ends), ends[:, :1], ends)

    def number(like: Any, moves: bool) -> np.ndarray:
        ends = log_uniform(0.1, 10, 1, *[1] * like.ndim) * log_uniform(0.3, 3, 2, *like.shape)
        ends /= np.sqrt(like.shape[-1] if like.ndim > 1 else 1)  # as a network's weights are
        other = np.where(per_line(_SIGNS == "signed", ends), -ends, 0)
        changed = per_line(_SIGNS != "positive", ends) & (rng.uniform(size=ends[:, :1].shape) < 0.5)
        return constant_where(np.where(changed, other, ends), through_states | (not moves))

    def extra(like: np.ndarray) -> np.ndarray:
        ends = sometimes(
            log_uniform(1e-8, 1e8, 2, *like.shape), log_uniform(0.1, 10, 2, *like.shape), 0.5
        )
        return ends * sometimes(rng.choice([-1, 1], ends.shape), 1, 0.3)

    numbers = [
        number(x.aval, moves).astype(x.aval.dtype) if value is None else None
        for x, value, moves in zip(code.jaxpr.constvars, known, moving, strict=True)
    ]
    fields = log_uniform(0.3, 10, 1, 1) * rng.normal(size=(_LINES, 2, K + M))
    # Students of any length, and students that have all but reached their teachers.
    W = rng.normal(size=(_LINES, 2, K, K + M)) / np.sqrt(K + M)
    trained = np.eye(K, K + M) * (np.arange(K + M) < M) + log_uniform(1e-4, 1, 2, 1, 1) * W
    W *= sometimes(log_uniform(1e-4, 1e3, 2, 1, 1), log_uniform(0.1, 10, 2, 1, 1), 0.3)
    W = sometimes(trained, W, 0.4)
    parts = [W[..., :M], W @ W.mT, *map(extra, jax.tree.leaves(code.start.extras))]
    state = jax.tree.unflatten(jax.tree.structure(code.start), parts)
    ends = numbers, *jax.tree.map(lambda x: constant_where(x, ~through_states), (fields, state))
    labels = rng.integers(code.clusters, size=_LINES, dtype=np.int32)
    return _Line(ends, labels, rng.normal(size=(_LINES, code.noises)), log_uniform(0.01, 1e4))


class _Zoom(NamedTuple):
    """What the cells of one zoom show, for each output.

    A cell's residual is the part of the change across it that the derivative does not explain.
    """

    worst_residual: Array  # in the cell that the next zoom goes into
    median_residual: Array
    largest_change: Array
    size: Array


def _scan(
    code: LearnerTrace, known: list[Array | None], order: int, lines: _Line
) -> tuple[Array, Array]:
    """For each line and output: whether it jumps, and whether its derivative is false."""
    K = len(code.start.Q)
    has_vjp = any(operation(x) == "custom_vjp_call" for x in within(*code.jaxpr.eqns))
    differentiated = _by_reverse_mode if has_vjp else _by_forward_mode

    def inputs(line: _Line, t: Array) -> list[Any]:
        drawn, x, state = jax.tree.map(
            lambda ends: (ends[0] + t * (1.0 * ends[1] - ends[0])).astype(ends.dtype), line.ends
        )
        numbers = [value if x is None else x for x, value in zip(drawn, known, strict=True)]
        example = Example(x[:K], x[K:], line.label, line.noise)
        return [*numbers, *jax.tree.leaves((example, state, line.alpha))]

    def outputs(line: _Line, order: int, t: Array) -> list[Array]:
        if order > 1:
            return differentiated(functools.partial(outputs, line, order - 1), t)[1]
        values = inputs(line, t)
        found = eval_jaxpr(code.jaxpr, values[: len(known)], *values[len(known) :])
        return [jnp.ravel(y).astype(float) for y in found]

    def by_branch(line: _Line) -> Array:
        """The largest jump of each output at a change of branch, however narrow its pulse is."""
        found = find_jumps(
            functools.partial(outputs, line, order),
            branch_along(code.jaxpr, functools.partial(inputs, line)),
            (0, 1),
            most=_MOST_CHANGES,
            margin=lambda _: _MARGINS,
            height=lambda sides: _jump_height(*_largest([y[1] - y[0] for y in sides])),
        )
        return jnp.max(found.heights, axis=0)

    def by_zooming(line: _Line) -> _Zoom:
        with_slopes = functools.partial(differentiated, functools.partial(outputs, line, order))

        def measure(edges: Array) -> tuple[Array, _Zoom]:
            return _residuals(edges[1] - edges[0], *jax.vmap(with_slopes)(edges))

        return jax.lax.scan(
            lambda cell, _: zoom_in(measure, cell, _CELLS), (0.0, 1.0), length=_ZOOMS
        )[1]

    # The axes are the zoom, the line and the output.
    worst, median, change, size = (x.swapaxes(0, 1) for x in jax.lax.map(by_zooming, lines))
    # An output may be rounded to float32 on purpose, as the state of `optax.MultiSteps` is.
    is_single = np.array([x.aval.dtype == np.float32 for x in code.jaxpr.outvars])
    rounding = np.where(is_single, np.finfo(np.float32).eps, _ROUNDING)
    rounding = rounding * jnp.maximum(size[0], jnp.median(size[0], axis=0))
    stands_alone = worst[-3] > _ABOVE_NOISE * median[-3]
    height = jnp.where(stands_alone, _jump_height(worst[-1], worst[-3]), 0)
    if abrupt_operations(code.jaxpr):
        height = jnp.maximum(height, jax.lax.map(by_branch, lines))
    # In the first zoom curvature leaves a residual, and in the last ones rounding does.
    misleads = (median[1:3] > _FALSE_SLOPE * change[1:3] + rounding).all(axis=0)
    return height > _MIN_HEIGHT * size[0] + _ABOVE_NOISE * rounding, misleads


def _residuals(width: Array, values: list[Array], slopes: list[Array]) -> tuple[Array, _Zoom]:
    """Each cell's largest relative residual, from the outputs and their slopes at the edges."""
    changes = [jnp.diff(y, axis=0) for y in values]
    explained = [(width * s[1:] + width * s[:-1]) / 2 for s in slopes]  # the trapezoidal rule
    residuals = _largest(jax.tree.map(jnp.subtract, changes, explained))
    residuals = jnp.where(jnp.isfinite(residuals), residuals, 0)
    typical = jnp.nan_to_num(jnp.nanmedian(_largest(values), axis=0))
    size = typical + jnp.max(residuals, axis=0) + 1e-100  # never 0, since it divides
    scores = jnp.max(residuals / size, axis=1)
    worst, median = residuals[jnp.argmax(scores)], jnp.median(residuals, axis=0)
    return scores, _Zoom(worst, median, jnp.max(_largest(changes), axis=0), size)


def _jump_height(narrow: Array, wide: Array) -> Array:
    """The change across a narrow interval if that across a wider one is the same, and else 0."""
    return jnp.where(abs(narrow - wide) < _SAME_HEIGHT * narrow, narrow, 0)


def _largest(outputs: list[Array]) -> Array:
    """The largest magnitude among each output's entries, with the outputs along the last axis."""
    return jnp.stack([jnp.max(abs(x), axis=-1, initial=0) for x in outputs], axis=-1)


def _by_forward_mode(function: Callable[[Array], list[Array]], t: Array) -> tuple[Any, Any]:
    return jax.jvp(function, (t,), (jnp.ones(()),))


def _by_reverse_mode(function: Callable[[Array], list[Array]], t: Array) -> tuple[Any, Any]:
    slopes = jax.jacrev(lambda t: [_LARGE_COTANGENT * x for x in function(t)])(t)
    return function(t), [x / _LARGE_COTANGENT for x in slopes]
