"""Checks that a user's own learner keeps to the interface, so that mistakes are named early."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import is_traced
from .functions import traced_shape
from .state import State, check_realisable
from .step import Inputs, Step
from .user_code import is_built_in, trial_example, trial_examples

_RESERVED = {"alpha", "error", "R", "Q", "specialization", "diverged", "status", "model", "final"}


def check(model: Any) -> None:
    if is_built_in(model):
        return
    name, start, now = type(model).__name__, model.start(), model.at(0.0)
    if not isinstance(start, State) or start.R.ndim != 2:
        raise TypeError(f"{name}.start() must return one jaxdrift.State, got {start!r}")
    check_realisable(f"{name}.start()", start.R, start.Q)
    (K, M), examples, example = model.shape, trial_examples(model), trial_example(model)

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


def require_method(model: Any, name: str) -> None:
    if not callable(getattr(model, name)):
        raise TypeError(
            f"the field {name!r} of {type(model).__name__} hides the method of that name, which "
            "jaxdrift needs here; give the field another name"
        )


def _as_arrays(method: Any, *args: Any) -> Any:
    """Lists and numbers count as arrays."""
    return jax.tree.map(jnp.asarray, method(*args), is_leaf=lambda x: type(x) in (list, tuple))
