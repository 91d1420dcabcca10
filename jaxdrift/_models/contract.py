"""Checks that a user's own learner keeps to the interface, so that mistakes are named early."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import is_traced
from .consistency import check_averages
from .functions import Function, Missing, traced_shape
from .quadrature import places
from .state import State, check_realisable
from .step import Example, Inputs, Step

_RESERVED = {"alpha", "error", "R", "Q", "specialization", "diverged", "status", "model", "final"}


def is_ours(part: Any) -> bool:
    """Whether it is a built-in model, rule or schedule."""
    return type(part).__module__.startswith("jaxdrift.") and not isinstance(
        part, Function | Missing
    )


def check(model: Any) -> None:
    if is_ours(model):
        return
    name, start, now = type(model).__name__, model.start(), model.at(0.0)
    if not isinstance(start, State) or start.R.ndim != 2:
        raise TypeError(f"{name}.start() must return one jaxdrift.State, got {start!r}")
    check_realisable(f"{name}.start()", start.R, start.Q)
    (K, M), examples = model.shape, _examples(model)
    example = jax.tree.map(lambda x: x[0], examples)

    def shapes(method: str, *args: Any, given: str = "") -> Any:
        function = functools.partial(_as_arrays, getattr(now, method))
        return traced_shape(
            f"{name}.{method} must be a method that{given}", function, *args, array=False
        )

    inputs = shapes("inputs", 0.0)
    found = [x.shape for x in inputs] if isinstance(inputs, Inputs) else None
    if not found or len(found[0]) != 1 or found != [found[0], (*found[0], M), found[0]]:
        raise ValueError(
            f"{name}.inputs must return jaxdrift.Inputs of shapes (S,), (S, {M}) and (S,) for S "
            f"clusters, got {found or inputs}"
        )
    step = shapes("step", example, start, 0.0, given=f", given noises = {model.noises},")
    if not isinstance(step, Step):
        raise TypeError(f"{name}.step must return a jaxdrift.Step, got {step!r}")
    for part, value in {"a": step.a, "c": step.c, **(step.extras or {})}.items():
        if part not in {"a", "c", *start.extras}:
            raise ValueError(f"{name}.step changes {part!r}, which {name}.start() does not hold")
        if value.shape != (K,) and (value.shape or (part == "a" and K > 1)):
            raise ValueError(f"{name}.step must give {part} the shape ({K},), got {value.shape}")
    if (error := shapes("error", start, 0.0)).shape:
        raise ValueError(f"{name}.error must return one number, got shape {error.shape}")
    if taken := _RESERVED & {*shapes("observables", start, 0.0), *start.extras}:
        raise ValueError(f"{name} cannot call an observable or an extra {taken.pop()!r}")

    inputs, error = now.mixture(0.0), now.error(start, 0.0)
    steps = jax.vmap(now.learn, (0, None, None))(examples, start, 0.0)
    if is_traced(inputs, error, steps):
        return
    for method, values in {"inputs": inputs, "error": error, "step": steps}.items():
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(values)):
            raise ValueError(f"{name}.{method} returned NaN or infinity at the default start")
    priors, _, variances = map(np.asarray, inputs)
    if abs(priors.sum() - 1) > 1e-9 or priors.min() < 0 or variances.min() <= 0:
        raise ValueError(
            f"{name}.inputs must have priors that sum to 1 and positive variances, got {priors} "
            f"and {variances}"
        )
    check_averages(model)


def stated(model: Any, alpha: Any) -> Any:
    """Calls all of a user's code in a model."""
    now, example = model.at(alpha), jax.tree.map(lambda x: x[0], _examples(model))
    start = now.start()
    values = now.inputs(alpha), now.step(example, start, alpha), now.parameters()
    if is_ours(model):
        return values
    own = not type(model).averages.__module__.startswith("jaxdrift.")
    fields = jnp.zeros(sum(model.shape) + model.noises)
    borders = [places(border, fields[:j]) for j, border in enumerate(now.borders(start))]
    return values, now.measure(start, alpha), borders, own and now.averages(start, alpha)


def reads_alpha(model: Any) -> bool:
    """Whether its methods depend on α other than through schedules."""
    if is_ours(model) or isinstance(model, Missing):
        return False
    now = model.at(0.0)
    jaxpr = jax.make_jaxpr(lambda alpha: stated(now, alpha))(0.0).jaxpr
    read = [*jaxpr.outvars, *(variable for equation in jaxpr.eqns for variable in equation.invars)]
    return any(variable is jaxpr.invars[0] for variable in read)


def _examples(model: Any) -> Example:
    (K, M), rng = model.shape, np.random.default_rng(0)
    h, b, noise = (2 * rng.normal(size=(16, n)) for n in (K, M, model.noises))
    return Example(*map(jnp.asarray, (h, b, np.zeros(16, np.int32), noise)))


def _as_arrays(method: Any, *args: Any) -> Any:
    """Lists and numbers count as arrays."""
    return jax.tree.map(jnp.asarray, method(*args), is_leaf=lambda x: type(x) in (list, tuple))
