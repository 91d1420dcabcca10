"""Whether a learner's code is continuous, from scans along random lines through its arguments.

A model's numbers are not known while it is traced, so they are random too. The answer is for the
kind of model, and the same with or without `jit`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jaxtyping import Array

from .._core.state import State
from .._core.step import Example
from .dependence import may_jump
from .reading import as_a_view, trial_example

# So many lines run through the fields and the state, and the rest through the numbers.
_LINES, _THROUGH_STATES, _POINTS = 384, 256, 128
# What the numbers are on each line, in turn. Many a number is never negative or zero.
_NUMBERS = np.resize(["positive", "signed", "positive", "some zero"], _LINES)
_ZOOMS = 6  # each into one interval of the last scan, down to 10⁻¹³ of the line
_NOTICEABLE = 1e-6  # share of a function's size


class Flaw(NamedTuple):
    method: str
    # Whether the function jumps. If not, JAX's derivative of it is not the true one.
    jumps: bool
    # Whether that is along one of the numbers, and not along the fields or the state.
    in_numbers: bool
    numbers: str  # one of `_NUMBERS`


class Code(NamedTuple):
    """A learner's methods as one trace, which holds none of the numbers that they read."""

    jaxpr: Any
    methods: list[str]  # the one that each output belongs to
    start: State  # a concrete one, for its shapes and the size of its extras
    noises: int
    clusters: int


def traced_code(
    now: Any, methods: Callable[[Example, State, Any], dict[str, Any]]
) -> tuple[Code, list[Any]]:
    """Of methods(example, view, α), with the numbers that it reads."""
    start = jax.tree.map(lambda x: np.ones(x.shape), now.start())

    def call(example: Example, state: State, alpha: Array) -> dict[str, Any]:
        return methods(example, as_a_view(now, state), alpha)

    trace, shapes = jax.make_jaxpr(call, return_shape=True)(trial_example(now), start, np.zeros(()))
    names = [name for name in sorted(shapes) for _ in jax.tree.leaves(shapes[name])]
    clusters = len(now.mixture().priors)
    return Code(trace.jaxpr, names, start, now.noises, clusters), list(trace.consts)


def flaws(code: Code, known: list[Any], moving: list[bool], order: int) -> list[Flaw]:
    """Those that bias a derivative of that order, for which the one before must be continuous.

    `known` has None for each number that is traced, and `moving` says which are to vary.
    """
    if not may_jump(code.jaxpr, in_slope=order > 1):
        return []
    with jax.ensure_compile_time_eval():
        scan = jax.jit(functools.partial(_scan, code, known, order))
        jumps, misleads = map(np.asarray, scan(_lines(code, known, moving)))
    return [
        Flaw(code.methods[output], is_jump, bool(line >= _THROUGH_STATES), str(_NUMBERS[line]))
        for is_jump, found in ((True, jumps), (False, misleads))
        for line, output in np.argwhere(found)
    ]


class _Line(NamedTuple):
    ends: Any  # the numbers, h and b, and the state, each with a first axis of two
    label: Any
    noise: Any
    alpha: Any


def _lines(code: Code, known: list[Any], moving: list[bool]) -> _Line:
    rng, (K, M) = np.random.default_rng(0), code.start.R.shape
    through_states = np.arange(_LINES) < _THROUGH_STATES

    def each(values: np.ndarray, like: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (like.ndim - 1))

    def sizes(low: float, high: float, *shape: int) -> np.ndarray:
        return np.exp(rng.uniform(np.log(low), np.log(high), (_LINES, *shape)))

    def sometimes(rare: np.ndarray, usual: Any, chance: float) -> np.ndarray:
        return np.where(each(rng.uniform(size=_LINES) < chance, rare), rare, usual)

    def held(ends: np.ndarray, where: np.ndarray) -> np.ndarray:
        return np.where(each(where, ends), ends[:, :1], ends)

    def number(like: Any, moves: bool) -> np.ndarray:
        ends = sizes(0.1, 10, 1, *[1] * like.ndim) * sizes(0.3, 3, 2, *like.shape)
        ends /= np.sqrt(like.shape[-1] if like.ndim > 1 else 1)  # as a network's weights are
        other = np.where(each(_NUMBERS == "signed", ends), -ends, 0)
        changed = each(_NUMBERS != "positive", ends) & (rng.uniform(size=ends[:, :1].shape) < 0.5)
        return held(np.where(changed, other, ends), through_states | (not moves))

    def extra(like: np.ndarray) -> np.ndarray:
        ends = sometimes(sizes(1e-8, 1e8, 2, *like.shape), sizes(0.1, 10, 2, *like.shape), 0.5)
        return ends * sometimes(rng.choice([-1, 1], ends.shape), 1, 0.3)

    numbers = [
        number(x.aval, moves).astype(x.aval.dtype) if value is None else None
        for x, value, moves in zip(code.jaxpr.constvars, known, moving, strict=True)
    ]
    fields = sizes(0.3, 10, 1, 1) * rng.normal(size=(_LINES, 2, K + M))
    # Students of any length, and students that have all but reached their teachers.
    W = rng.normal(size=(_LINES, 2, K, K + M)) / np.sqrt(K + M)
    trained = np.eye(K, K + M) * (np.arange(K + M) < M) + sizes(1e-4, 1, 2, 1, 1) * W
    W *= sometimes(sizes(1e-4, 1e3, 2, 1, 1), sizes(0.1, 10, 2, 1, 1), 0.3)
    W = sometimes(trained, W, 0.4)
    parts = [W[..., :M], W @ W.mT, *map(extra, jax.tree.leaves(code.start.extras))]
    state = jax.tree.unflatten(jax.tree.structure(code.start), parts)
    ends = numbers, *jax.tree.map(lambda x: held(x, ~through_states), (fields, state))
    labels = rng.integers(code.clusters, size=_LINES, dtype=np.int32)
    return _Line(ends, labels, rng.normal(size=(_LINES, code.noises)), sizes(0.01, 1e4))


class _Scan(NamedTuple):
    """For each output, in the intervals of one scan."""

    # What the derivative leaves unexplained of the change: in the worst one, and in most.
    worst: Array
    usual: Array
    change: Array  # the largest
    size: Array


def _scan(code: Code, known: list[Any], order: int, lines: _Line) -> tuple[Array, Array]:
    """For each line and output: whether it jumps, and whether its derivative misleads."""
    K = len(code.start.Q)

    def outputs(line: _Line, order: int, t: Array) -> list[Array]:
        if order > 1:
            return jax.jvp(functools.partial(outputs, line, order - 1), (t,), (jnp.ones(()),))[1]
        numbers, x, state = jax.tree.map(
            lambda ends: (ends[0] + t * (1.0 * ends[1] - ends[0])).astype(ends.dtype), line.ends
        )
        numbers = [own if x is None else x for x, own in zip(numbers, known, strict=True)]
        inputs = Example(x[:K], x[K:], line.label, line.noise), state, line.alpha
        found = eval_jaxpr(code.jaxpr, numbers, *jax.tree.leaves(inputs))
        return [jnp.ravel(y).astype(float) for y in found]

    def each(values: list[Array]) -> Array:
        return jnp.stack([jnp.max(abs(x), axis=-1, initial=0) for x in values], axis=-1)

    def scan(line: _Line) -> _Scan:
        def zoom(span: Any, _: None) -> Any:
            ts = span[0] + (width := span[1] / _POINTS) * np.arange(_POINTS + 1)
            along = functools.partial(outputs, line, order)
            y, slope = jax.vmap(lambda t: jax.jvp(along, (t,), (width,)))(ts)
            rest = each(jax.tree.map(lambda y, s: y[1:] - y[:-1] - (s[1:] + s[:-1]) / 2, y, slope))
            rest = jnp.where(jnp.isfinite(rest), rest, 0)
            size = jnp.nan_to_num(jnp.nanmedian(each(y), axis=0)) + jnp.max(rest, axis=0) + 1e-100
            worst = jnp.argmax(jnp.max(rest / size, axis=1))
            change = jnp.max(each([jnp.diff(x, axis=0) for x in y]), axis=0)
            return (ts[worst], width), _Scan(rest[worst], jnp.median(rest, axis=0), change, size)

        return jax.lax.scan(zoom, (0.0, 1.0), length=_ZOOMS)[1]

    worst, usual, change, size = (x.swapaxes(0, 1) for x in jax.lax.map(scan, lines))
    rounding = 1e-12 * jnp.maximum(size[0], jnp.median(size[0], axis=0))
    # A jump keeps its height under the lens, where a slope flattens and a pole grows. Unlike a
    # rounding error it stands alone.
    jumps = (abs(worst[-1] - worst[-3]) < 0.1 * worst[-1]) & (worst[-3] > 100 * usual[-3])
    jumps &= worst[-1] > _NOTICEABLE * size[0] + 100 * rounding
    return jumps, (usual[1:3] > 1e-2 * change[1:3] + rounding).all(axis=0)
