"""Refuses a user's optimiser for which the theory and the engines would not agree."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from .._base.checks import choice, is_traced
from .._core.fields import declared_fields, with_fields
from .._core.functions import traced_shape
from .._core.learning import Learning
from .._core.optimizer import optimizer_rate, signal_shape
from .._core.state import show
from .._core.step import Learner
from .contract import RESERVED
from .part_checks import SHORT_STEP, check_continuous, differs
from .trials import Trial

# The sizes of vectors, and of signals, to try. A clipped step shows only at some of them.
_SIZES = 1e-8, 1e-3, 1, 1e3, 1e8
_OF_STATES = "T", "covariance", "readout", "thresholds", "task_errors"
_SIGNALS = np.array([0, 1e-4, 0.1, 1, 30, 1e4])


def check_interface(now: Learner) -> None:
    """Checks the optimiser's names and shapes, which all other code takes for granted."""
    optimizer, K = now.optimizer, now.shape[0]
    name, vectors, numbers = type(optimizer).__name__, optimizer.vectors, optimizer.numbers
    if not isinstance(vectors, dict) or "students" not in vectors:
        raise TypeError(
            f"{name}.vectors must be like {{'students': 1, 'more': 0}}, got {vectors!r}"
        )
    if optimizer.keeps_lengths and len(vectors) > 1:
        raise ValueError(f"{name} cannot both keep the students' lengths and have further vectors")
    for listed in "numbers", "spans", "rates":
        if not isinstance(names := getattr(optimizer, listed), tuple):
            raise TypeError(f"{name}.{listed} must be a tuple of names, got {names!r}")
    if unknown := {*optimizer.spans, *optimizer.rates} - declared_fields(type(optimizer)).keys():
        raise ValueError(
            f"{name} lists {min(unknown)!r} as a span or a rate, but has no such field"
        )
    if taken := {*RESERVED, *_OF_STATES, *now.observable_dims} & set(numbers):
        raise ValueError(
            f"{name} cannot call a number {min(taken)!r}, as results have that already"
        )

    choice(f"{name}.follows", optimizer.follows, ["loss", "squares"])
    rows, one, signal = jnp.zeros((K, K + 3)), jnp.ones(()), jnp.ones(signal_shape(now))
    blocks, values = dict.fromkeys(vectors, rows), dict.fromkeys(numbers, signal)
    for method, arguments, like in [
        ("move", (blocks, rows, rows, one), blocks),
        ("first_numbers", (signal,), values),
        ("gains", (values, signal), values),
    ]:
        declaration = f"vectors = {vectors}" if method == "move" else f"numbers = {numbers}"
        must = f"given {declaration}, {name}.{method} must be a method that"
        found = traced_shape(must, getattr(optimizer, method), *arguments, array=False)
        expected = {key: x.shape for key, x in like.items()}
        if not isinstance(found, dict) or {key: x.shape for key, x in found.items()} != expected:
            raise ValueError(
                f"given {declaration}, {name}.{method} must return a dict with the shapes "
                f"{expected}, got {found}"
            )
    pace = traced_shape(f"{name}.pace must be a method that", optimizer.pace, values)
    if pace.shape not in ((), signal.shape):
        also = f", or an array of shape {signal.shape}" if signal.shape else ""
        raise ValueError(f"{name}.pace must return one number{also}")


def check_behaviour(trial: Trial) -> None:
    optimizer = trial.now.optimizer
    _check_move(trial.now, len(trial.state.Q))
    # Unequal entries, since a function of their ratios would pass for a constant.
    ramp = 1 + np.arange(math.prod(shape := signal_shape(trial.now))).reshape(shape)
    numbers = {
        name: jnp.asarray((0.3 + 0.1 * i) * ramp) for i, name in enumerate(optimizer.numbers)
    }
    for name in numbers:
        signals = [jnp.asarray(size * ramp + (1 - 1 / ramp)) for size in _SIGNALS]
        gains = jnp.array([optimizer.gains(numbers, x)[name] for x in signals])
        slopes = (gains[1:] - gains[0]).T / _SIGNALS[1:]
        if differs(slopes, slopes[..., -1:], 1e-6):
            raise ValueError(
                f"{type(optimizer).__name__}.gains must be affine in the {optimizer.follows}, "
                f"since the theory knows only its mean, but {name} has the slopes {show(slopes)}"
            )
    check_continuous(optimizer, "pace", lambda part: part.pace, numbers)
    check_continuous(optimizer, "gains", lambda part: part.gains, numbers, 0.5 * ramp)


def _check_move(now: Learner, K: int) -> None:
    optimizer, rng = now.optimizer, np.random.default_rng(0)
    name, rows = type(optimizer).__name__, len(optimizer.vectors) * K
    V, Y, c = (jnp.asarray(rng.normal(size=x)) for x in ((rows, 5), (K, 5), K))
    # These rates are not the model's, whose η or γ may be 0 and hide a term.
    now = with_fields(now, eta=jnp.asarray(0.7), gamma=jnp.asarray(0.3))

    def change(duration: ArrayLike | None, columns: np.ndarray | None = None) -> Any:
        vectors = (V, Y) if columns is None else (V @ columns, Y @ columns)
        return Learning(now, c, duration, now.eta).change(*vectors)

    # A linear combination of rows, and nothing else, commutes with any mixing of the columns.
    mixing, step = rng.normal(size=(5, 3)), jnp.asarray(0.01)
    if not is_traced(moved := change(step)) and not np.isfinite(moved).all():
        raise ValueError(f"{name}.move returned NaN or infinity for {optimizer}")
    if any(differs(change(step, size * mixing), change(step) @ (size * mixing)) for size in _SIZES):
        raise ValueError(
            f"{name}.move must be linear: a sum of multiples of the vectors, descent and decay, "
            "alike for every coordinate. Otherwise the overlaps do not decide the next ones, and "
            "the theory and the overlaps engine would be wrong"
        )
    short = SHORT_STEP / (1 + optimizer_rate(now))
    if differs(change(short) / short, change(None), 1e-3):
        raise ValueError(
            f"{name}.move must vanish in proportion to the duration 1/N, or it has no limit for "
            "N → ∞. In place of a fixed factor on a vector, use duration / memory"
        )
    blocks = dict.fromkeys(optimizer.vectors, Y)
    check_continuous(optimizer, "move", lambda part: part.move, blocks, Y, Y, step)
