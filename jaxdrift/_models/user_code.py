"""What a user's code in a model computes now, read off one trace of it.

JAX knows a compiled program by its functions, and not by the variables that those read. So every
verb traces that code again, and drops what is known of it if it has changed.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._fingerprint import jaxpr_digest
from .functions import Function, Missing
from .quadrature import places
from .state import State
from .step import Example


@dataclass(frozen=True)
class Reading:
    # Of the code's operations, with every number that it reads from outside the model.
    digest: str = ""
    # Whether the model's methods depend on α other than through its schedules.
    reads_alpha: bool = False
    # The checks that this code has passed, each with the values that it was made at.
    passed: set[Any] = field(default_factory=set)


# By the model's structure and shapes, which is how JAX tells compiled programs apart.
_READINGS: dict[Any, Reading] = {}


def is_built_in(part: Any) -> bool:
    """Whether it is one of our models, rules or schedules."""
    return type(part).__module__.startswith("jaxdrift.") and not isinstance(
        part, Function | Missing
    )


def has_user_code(model: Any) -> bool:
    parts = jax.tree.leaves(list(vars(model).values()), is_leaf=callable)
    return not all(map(is_built_in, [model, *filter(callable, parts)]))


def overrides(model: Any, name: str) -> bool:
    """Whether that method or property is the user's."""
    member = getattr(type(model), name, None)
    module = getattr(getattr(member, "fget", member), "__module__", None)
    return callable(getattr(member, "fget", member)) and not str(module).startswith("jaxdrift.")


def read_anew(model: Any) -> Reading:
    """Also drops JAX's compiled programs if the code now computes something else."""
    if not has_user_code(model):
        return Reading()
    # A new lambda, since JAX remembers a function's trace.
    trace = jax.make_jaxpr(lambda *args: _trace_user_code(*args))(model, 0.0, 0.0)
    jaxpr, key = trace.jaxpr, _kind(model)
    used = [*jaxpr.outvars, *(variable for equation in jaxpr.eqns for variable in equation.invars)]
    new = Reading(jaxpr_digest(trace), any(variable is jaxpr.invars[-1] for variable in used))
    if _READINGS.setdefault(key, new).digest != new.digest:
        jax.clear_caches()
        _READINGS.clear()
    return _READINGS.setdefault(key, new)


def last_reading(model: Any) -> Reading:
    return _READINGS.get(_kind(model)) or read_anew(model)


def trial_examples(model: Any) -> Example:
    """Sixteen of them, on which to try a step."""
    (K, M), rng = model.shape, np.random.default_rng(0)
    h, b, noise = (2 * rng.normal(size=(16, n)) for n in (K, M, model.noises))
    return Example(*map(jnp.asarray, (h, b, np.zeros(16, np.int32), noise)))


def trial_example(model: Any) -> Example:
    return jax.tree.map(lambda x: x[0], trial_examples(model))


def dynamics(now: Any, example: Example, state: State, alpha: Any) -> Any:
    """Calls all of a user's code that bears on the flow."""
    own = [
        getattr(now, name)(state, alpha) for name in ("averages", "flow") if overrides(now, name)
    ]
    return now.parameters(), now.mixture(alpha), now.learn(example, state, alpha), own


def _trace_user_code(model: Any, scheduled_at: Any, alpha: Any) -> Any:
    now, example = model.at(scheduled_at), trial_example(model)
    start = now.start()
    values = dynamics(now, example, start, alpha)
    if is_built_in(model):
        return values
    fields = jnp.zeros(sum(model.shape) + model.noises)
    borders = [places(border, fields[:j]) for j, border in enumerate(now.borders(start))]
    # Only `sample` reads it, so its α must not make the model one that never settles.
    target = now.target(example, scheduled_at) if overrides(now, "target") else None
    return values, now.measure(start, alpha), borders, target


def _kind(model: Any) -> Any:
    leaves, structure = jax.tree.flatten(model)
    return structure, tuple(map(np.shape, leaves))
