"""Concrete models and states at which a user's learner is checked."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import is_traced
from .._fingerprint import fingerprint
from . import fields
from .state import State
from .user_code import last_reading

# Fields that every model has. What they do is ours, so a check need not be made for each value.
_SHARED = "eta", "delta", "gamma"
_LATER = 1.7  # a time other than 0


class Trial(NamedTuple):
    now: Any  # a constant model
    state: State
    alpha: float


def try_once(check: Callable[[Trial], None], model: Any, varied: Collection[str] = ()) -> None:
    """Makes the check at the start and at a generic state, unless these values have passed it.

    Fields that are traced or scheduled, and those that a verb will vary, have generic values.
    """
    with jax.ensure_compile_time_eval():
        now = _with_generic_values(model, {*varied, *model.schedules()})
        own = {path: x for path, x in now.parameters().items() if path not in _SHARED}
        # A rate that is off may hide a term.
        off = [bool(getattr(now, name) == 0) for name in _SHARED]
        key, passed = (check, fingerprint(own, off)), last_reading(model).passed
        if key not in passed:
            start = now.start()
            check(Trial(now, start, 0.0))
            check(Trial(now, generic_state(start), _LATER))
            passed.add(key)


def _with_generic_values(model: Any, varied: set[str]) -> Any:
    now = model.at(0.0)
    defaults = {field.name: field.default for field in dataclasses.fields(now)}
    values = {}
    for path, leaf in now.parameters().items():
        if is_traced(leaf) or any(f"{name}.".startswith(f"{path}.") for name in varied):
            usual = defaults.get(path) if is_traced(leaf) else leaf
            usual = usual if isinstance(usual, int | float | jax.Array) else 0.4
            ramp = np.linspace(1, 1.5, leaf.size).reshape(leaf.shape)
            values[path] = jnp.asarray(0.9 * usual + 0.037 * ramp)
    return fields.write(now, values)


def generic_state(start: State) -> State:
    (K, M), rng = start.R.shape, np.random.default_rng(0)
    W = rng.normal(size=(K, K + M)) / np.sqrt(K + M)
    extras = {name: x + rng.uniform(0.1, 0.3, x.shape) for name, x in start.extras.items()}
    return State(W[:, :M], W @ W.T, **extras)
