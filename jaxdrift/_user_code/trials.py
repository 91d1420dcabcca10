"""Concrete models and states at which a user's learner is checked."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.checks import is_traced
from .._core import fields
from .._core.dry_runs import as_a_view
from .._core.state import State
from .._core.step import Learner
from .._jax.fingerprint import fingerprint
from .._jax.program_store import withheld_from_jax
from .reading import findings, last_reading

# Built-in code applies these fields of every model, so a check need not be made for each value.
_SHARED = "eta", "delta", "gamma"
_LATER = 1.7  # a time other than 0


class Trial(NamedTuple):
    now: Any  # a constant model
    state: State
    alpha: float


def try_once(check: Callable[[Trial], None], model: Learner, varied: Collection[str] = ()) -> None:
    """Makes the check at the start and at a generic state, unless these values have passed it.

    Fields that are traced or scheduled, and those that a verb will vary, have generic values.
    """
    with jax.ensure_compile_time_eval(), _privately(model):
        now = _with_generic_values(model, {*varied, *model.schedules()})
        parameters = {path: x for path, x in now.parameters().items() if path not in _SHARED}
        # A rate that is off may hide a term.
        off = [bool(getattr(now, name) == 0) for name in _SHARED]
        key, passed = (check, fingerprint(parameters, off)), findings(model)
        if key not in passed:
            start = now.start()
            for state, alpha in (start, 0.0), (generic_state(start), _LATER):
                check(Trial(now, as_a_view(now, state), alpha))
            passed[key] = True


def _privately(model: Learner) -> contextlib.AbstractContextManager[None]:
    return withheld_from_jax() if last_reading(model).holds_data else contextlib.nullcontext()


def generic_model(model: Learner) -> Any:
    """One concrete, constant model of the same kind as this one, or as a batch of them."""
    batch = np.ndim(next((x for x in (model.eta, model.delta, model.gamma) if not callable(x)), 0))
    if batch and not is_traced(model):
        model = jax.tree.map(lambda x: np.asarray(x)[(0,) * batch], model)
    return _with_generic_values(model, set(model.schedules()))


def _with_generic_values(model: Learner, varied: set[str]) -> Any:
    now = model.at(0.0)
    defaults = {field.name: field.default for field in dataclasses.fields(now)}
    values = {}
    for path, leaf in now.parameters().items():
        if is_traced(leaf) or any(f"{name}.".startswith(f"{path}.") for name in varied):
            usual = defaults.get(path) if is_traced(leaf) else leaf
            usual = usual if isinstance(usual, int | float | jax.Array) else 0.4
            ramp = np.linspace(1, 1.5, leaf.size).reshape(leaf.shape)
            values[path] = jnp.asarray(0.9 * usual + 0.037 * ramp)
            if leaf.ndim == 2 and path.partition(".")[0] in fields.PARTS:
                values[path] = 0.3 + 0.7 * jnp.eye(len(leaf))  # overlaps that vectors can have
    return fields.write(now, values)


def generic_state(start: State) -> State:
    (K, M), rng = start.R.shape, np.random.default_rng(0)
    W = rng.normal(size=(K, K + M)) / np.sqrt(K + M)
    extras = {name: x + rng.uniform(0.1, 0.3, x.shape) for name, x in start.extras.items()}
    return State(W[:, :M], W @ W.T, **extras)
