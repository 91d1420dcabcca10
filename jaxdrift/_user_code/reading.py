"""What a user's code in a model computes now, read off one trace of it.

JAX knows a compiled program by its functions, and not by the variables that those read. So every
verb traces that code again, and drops what is known of it if it has changed.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._averages.quadrature import places
from .._checks import is_traced, under_transformation
from .._core.fields import given, without_parts
from .._core.functions import Function, Missing
from .._core.state import State, gram_of, with_covariance, with_teachers
from .._core.step import Example
from .._core.world import World, has_spectrum
from .._fingerprint import jaxpr_digest
from .._jaxprs import within


@dataclass(frozen=True)
class Reading:
    # Of the code's operations, with every number that it reads from outside the model.
    digest: str = ""
    # Whether the model's methods depend on α other than through its schedules.
    reads_alpha: bool = False
    # Whether it closes over a number that a JAX transformation traces.
    reads_traced: bool = False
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


def read_anew(model: Any, with_loss: bool = False) -> Reading:
    """Also drops JAX's compiled programs if the code now computes something else.

    `with_loss` reads the learner's loss even if no part of the model needs it.
    """
    if not has_user_code(model):
        return Reading()
    # A new lambda, since JAX remembers a function's trace.
    trace = jax.make_jaxpr(lambda *args: _trace_user_code(with_loss, *args))(model, 0.0, 0.0)
    jaxpr, key = trace.jaxpr, (_kind(model), with_loss)
    used = [*jaxpr.outvars, *(variable for equation in jaxpr.eqns for variable in equation.invars)]
    reads_alpha = any(variable is jaxpr.invars[-1] for variable in used)
    new = Reading(jaxpr_digest(trace), reads_alpha, is_traced(trace.consts))
    if _READINGS.setdefault(key, new).digest != new.digest:
        jax.clear_caches()
        _READINGS.clear()
    return _READINGS.setdefault(key, new)


def last_reading(model: Any, with_loss: bool = False) -> Reading:
    return _READINGS.get((_kind(model), with_loss)) or read_anew(model, with_loss)


def is_traced_call(model: Any, *arguments: Any, with_loss: bool = False) -> bool:
    """Whether a verb's result will be traced. Inside `grad` or `vmap` it may be a constant."""
    return under_transformation(model, arguments) or last_reading(model, with_loss).reads_traced


def trial_examples(model: Any) -> Example:
    """Sixteen of them, on which to try a step."""
    return Example(*map(jnp.asarray, _trial_examples(model)))


def _trial_examples(model: Any) -> tuple[np.ndarray, ...]:
    (K, M), rng = model.shape, np.random.default_rng(0)
    h, b, noise = (2 * rng.normal(size=(16, n)) for n in (K, M, model.noises))
    return h, b, np.zeros(16, np.int32), noise


def trial_example(model: Any) -> Example:
    return Example(*(jnp.asarray(x[0]) for x in _trial_examples(model)))


def largest_array(model: Any) -> int:
    """The size of the largest that a user's step works with, or 0 if the step is ours."""
    if not has_user_code(model):
        return 0

    def step(now: Any) -> Any:
        return now.learn(trial_example(now), as_a_view(now, now.start()), 0.0)

    equations = within(*jax.make_jaxpr(lambda model: step(model.at(0.0)))(model).eqns)
    arrays = (x.aval for equation in equations for x in (*equation.invars, *equation.outvars))
    return max((getattr(x, "size", 0) for x in arrays), default=0)


def as_a_view(now: Any, state: State) -> State:
    """A state for orthonormal teachers, as one that vectors can have in the model's world."""
    if given(now, "teacher_overlaps") is not None:
        world = World.of(now)
        R = state.R @ world.A[0, :, : world.layout.M].T
        state = with_teachers(State(R, state.Q, **state.extras), world.T)
    if not has_spectrum(now):
        return state
    # Any covariance will do that no code can mistake for the overlaps.
    K, M = state.R.shape
    deviations = np.repeat([0.9, 1.2], [K, M])
    return with_covariance(state, deviations[:, None] * gram_of(state) * deviations)


def observed(now: Any, example: Example, state: State, alpha: Any) -> dict[str, Any]:
    """What the learner works out of an example: its step, and the loss if that is needed."""
    names = ["learn", "loss"] if now._needs_loss() else ["learn"]
    return {name: getattr(now, name)(example, state, alpha) for name in names}


def dynamics(now: Any, example: Example, state: State, alpha: Any) -> Any:
    """Calls all of a user's code that bears on the flow."""
    own = [now.averages(state, alpha)] if overrides(now, "averages") else []
    own += [without_parts(now).flow(state, alpha)] if overrides(now, "flow") else []
    return now.parameters(), now.mixture(alpha), observed(now, example, state, alpha), own


def _trace_user_code(with_loss: bool, model: Any, scheduled_at: Any, alpha: Any) -> Any:
    now, example = model.at(scheduled_at), trial_example(model)
    start = as_a_view(now, now.start())
    loss = now.loss(example, start, alpha) if with_loss else None
    values = dynamics(now, example, start, alpha), loss
    if is_built_in(model):
        return values
    fields = jnp.zeros(sum(model.shape) + model.noises)
    borders = [places(border, fields[:j]) for j, border in enumerate(now.borders(start))]
    # Only `sample` reads it, so its α must not make the model one that never settles.
    target = now.target(example, scheduled_at) if overrides(now, "target") else None
    return values, now.error(start, alpha), now.observables(start, alpha), start, borders, target


def _kind(model: Any) -> Any:
    leaves, structure = jax.tree.flatten(model)
    return structure, tuple(map(np.shape, leaves))
