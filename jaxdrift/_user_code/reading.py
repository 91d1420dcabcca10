"""Traces the user's code in a model, and records what it computes now as a `Reading`.

JAX knows a compiled program by its functions, and not by the variables that those read. So every
verb traces that code again, and stamps the model with the `Reading`. The stamp is a static field,
and so part of the key of every program that takes the model.
"""

import functools
import types
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array, ArrayLike

from .._averages.quadrature import places
from .._base.checks import is_traced, under_transformation
from .._core.authorship import has_user_code, is_trusted, overrides, users_parts
from .._core.bands import Tracked
from .._core.dry_runs import as_a_view, step_and_loss, trial_example
from .._core.fields import with_reading
from .._core.learning import Learning
from .._core.optimizer import optimizer_of, signal_shape, uses_optax
from .._core.orders import closed_form, states_mean_loss
from .._core.parts import Surroundings
from .._core.settings import AbstractSettings
from .._core.state import State
from .._core.step import Example, Learner, has_method, inputs_of, loss_of, needs_loss, with_target
from .._core.transformation import trial_steps
from .._core.world import World, drift_of
from .._jax.fingerprint import Identity, code_digest, fingerprint
from .._jax.jaxprs import CUSTOM_RULES, bind, callbacks, drop_unused, holds_data, is_real, operation
from .._jax.operations import find_misleading

# The attributes in which a function declares where it is not smooth.
_PLACES = "kinks", "jumps"


@dataclass(frozen=True)
class Reading:
    # A hash of the code's operations, with every number that it reads from outside the model.
    digest: str = ""
    # What a digest cannot tell apart: callbacks to Python, and numbers that JAX traces.
    identities: tuple[Any, ...] = ()
    # Whether the model's methods depend on α other than through its schedules.
    reads_alpha: bool = False
    # Whether the code closes over a number that a JAX transformation traces.
    reads_traced: bool = False
    # Whether the code closes over an array, so that its programs must not be stored.
    holds_data: bool = False
    # Whether the code has custom derivatives or stopped gradients, which may be false.
    may_mislead: bool = False
    # Set for the theory: the method whose derivative has proved false, if any.
    false_derivative: str = ""


def read_anew[Model: Learner](
    model: Model, with_loss: bool = False, with_answer: bool = False
) -> Model:
    """The model, stamped with what its code computes now.

    `with_loss` reads the learner's `loss` even if no part of the model needs it, and `with_answer`
    reads its `predict`.
    """
    if not has_user_code(model):
        return model
    model = with_reading(model, None)
    # New functions, since JAX remembers a function's trace.
    code = functools.partial(_trace_user_code, with_loss=with_loss, with_answer=with_answer)
    trace = jax.make_jaxpr(lambda *arguments: code(*arguments))(
        model, trial_example(model), 0.0, 0.0
    )
    jaxpr, doubtful = trace.jaxpr, find_misleading(*trace.jaxpr.eqns)
    used = [*jaxpr.outvars, *(x for equation in drop_unused(jaxpr).eqns for x in equation.invars)]
    rules = [_rule(x) for x in doubtful if operation(x) in CUSTOM_RULES]
    start = jax.make_jaxpr(lambda model: model.start())(model)
    reads_traced = is_traced(trace.consts, start.consts)
    written = [trace, *rules, start] if overrides(model, "start") else [trace, *rules]
    unique = [Identity(object())] if reads_traced else []
    reading = Reading(
        digest=fingerprint(list(map(code_digest, [trace, start, *rules])), repr(model.traits())),
        identities=(*map(_behaviour, callbacks(jaxpr)), *unique),
        reads_alpha=any(variable is jaxpr.invars[-1] for variable in used),
        reads_traced=reads_traced,
        holds_data=any(map(holds_data, written)),
        may_mislead=bool(doubtful),
    )
    return with_reading(model, reading)


def read_for_replay[Model: Learner](model: Model) -> Model:
    """`read_anew`, which also reads any `predict` and `loss`."""
    return read_anew(model, has_method(model, "loss"), overrides(model, "predict"))


def last_reading(model: Learner) -> Reading:
    return model._reading or read_anew(model)._reading or Reading()


def code_number(model: Learner) -> int:
    """The reading's digest as a number that a result can hold; 0 without user code."""
    return int(last_reading(model).digest[:12] or "0", 16)


def findings(model: Learner) -> dict[Any, Any]:
    """A place for what checks have found out about this code, so that they need not run again."""
    leaves, structure = jax.tree.flatten(with_reading(model, last_reading(model)))
    return _findings(structure, tuple(map(np.shape, leaves)))


@functools.lru_cache(256)
def _findings(*kind_of_model: object) -> dict[Any, Any]:
    return {}


def is_traced_call(model: Learner, *arguments: object) -> bool:
    """Whether a verb's result will be traced. Inside `grad` or `vmap` it may be a constant."""
    return under_transformation(model, arguments) or last_reading(model).reads_traced


def _rule(equation: JaxprEqn) -> Any:
    """The trace of a custom derivative, which may read variables that its function does not."""

    def derivative(*inputs: Array) -> Any:
        outputs, pullback = jax.vjp(lambda *x: real(bind(equation, *x)), *inputs)
        return [x for x in pullback(outputs) if x.dtype != jax.dtypes.float0]

    def real(outputs: list[Array]) -> list[Any]:
        return [
            x for x, variable in zip(outputs, equation.outvars, strict=True) if is_real(variable)
        ]

    try:
        return jax.make_jaxpr(derivative)(*(x.aval for x in equation.invars))
    except Exception:  # only a derivative needs the rule, and will raise this again
        return jax.make_jaxpr(lambda: None)()


def _behaviour(callback: object) -> Any:
    """A key that is the same for two lambdas of one line of code with the same variables."""
    if isinstance(callback, types.MethodType):
        return _behaviour(callback.__func__), Identity(callback.__self__)
    if isinstance(callback, functools.partial):
        bound = *callback.args, *callback.keywords.values()
        return _behaviour(callback.func), *callback.keywords, *map(Identity, bound)
    if not isinstance(callback, types.FunctionType):
        return Identity(callback)
    cells = [cell.cell_contents for cell in callback.__closure__ or ()]
    bound = *cells, *(callback.__defaults__ or ()), *(callback.__kwdefaults__ or {}).values()
    # The function itself is kept by the program, and reads its globals when that runs.
    return callback.__code__, *map(Identity, (callback.__globals__, *bound))


def dynamics(now: Learner, example: Example, state: State, alpha: ArrayLike) -> Any:
    """Calls all of a user's code that bears on the flow."""
    formulas = [getattr(now, name)(state, alpha) for name in users_formulas(now)]
    return (
        now.parameters(),
        inputs_of(now, alpha),
        step_and_loss(now, example, state, alpha),
        formulas,
    )


def users_formulas(model: Learner) -> list[str]:
    """The methods with closed forms that the user has written, and that the flow uses."""
    names = [closed_form(model)]
    if needs_loss(model) and states_mean_loss(model):
        names.append("mean_loss")
    return [name for name in names if name and overrides(model, name)]


def _trace_user_code(
    model: Learner,
    example: Example,
    scheduled_at: ArrayLike,
    alpha: ArrayLike,
    with_loss: bool,
    with_answer: bool,
) -> Any:
    """Calls all of a user's code that any verb may call."""
    now, parts = model.at(scheduled_at), users_parts(model)
    # Zeros stand for the start's numbers, which would otherwise pass for the user's data.
    start = as_a_view(now, jax.tree.map(lambda x: jnp.zeros(x.shape), now.start()))
    places_of = [getattr(getattr(x, "fn", x), name, None) for x in parts for name in _PLACES]
    values = [dynamics(now, example, start, alpha), [x for x in places_of if not callable(x)]]
    if with_loss:
        values.append(loss_of(now, example, start, alpha))
    if with_answer:
        values.append(now.predict(with_target(now, example, alpha), start, alpha))
    if any(isinstance(part, AbstractSettings) for part in parts):
        values.append(_moves(now, example.h))
    if uses_optax(now):
        W = example.h[:, None] * example.b
        values.append(trial_steps(now, W, W))
    if is_trusted(model):
        return values
    fields = jnp.zeros(sum(model.shape) + model.noises)
    values += [places(border, fields[:j]) for j, border in enumerate(now.borders(start))]
    for name in "error", "observables", "step_nodes":
        if overrides(now, name):
            values.append(getattr(now, name)(start, alpha))
    # A `target` that only `sample` reads must not make the model one that never settles.
    values += [now.target(example, scheduled_at)] if overrides(now, "target") else []
    return values


def _moves(now: Learner, h: Array) -> Any:
    """Calls every method of the model's optimiser and of its world."""
    world, optimizer, x = World.of(now), optimizer_of(now), h[0]
    rows, frame, signal = world.layout.rows, world.layout.frame, jnp.full(signal_shape(now), x)
    numbers, R = optimizer.first_numbers(signal), jnp.full((rows, frame), x)
    V = jnp.full((rows, world.layout.band_count), x)
    around = Surroundings(frame, lambda: Tracked.of(R, R @ R.T, {}), jnp.sum)
    change = Learning.of(now, h, numbers, x).change(V, V[: len(h)])
    return world, optimizer.gains(numbers, signal), change, drift_of(now).move(x, around)
