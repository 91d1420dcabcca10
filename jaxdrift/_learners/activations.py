"""What `activation=` may be: a name with closed forms, or any elementwise function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._averages.closed_form import AbstractClosedForm
from .._averages.erf import Erf
from .._averages.mehler import Unit
from .._averages.relu import ReLU
from .._checks import choice, is_traced
from .._core.functions import Function, Name, check_finite, user_function
from .._user_code.kinks import SAMPLES, adopted, declared_kinks, jumps, undeclared

CLOSED_FORMS: dict[str, AbstractClosedForm] = {"erf": Erf(), "relu": ReLU()}


def check_activation(name: str, value: Any, kinks: Any) -> Any:
    if not callable(value):
        return Name(choice(name, value, CLOSED_FORMS))
    function = user_function(name, value, "of one number", (), SAMPLES)
    if function is value or is_traced(function):
        return function
    with jax.ensure_compile_time_eval():
        check_finite(f"the slope of {name}", _slope(function, jnp.asarray(SAMPLES)), [SAMPLES])
    for place in jumps(function, _g)[:1]:
        raise ValueError(
            f"{name} must be continuous, but jumps at {place:g}; use a steep ramp, such as "
            "jnp.clip(20 * x, -1, 1)"
        )
    places = [x for x in undeclared(function, kinks, _slope) if x]
    return adopted(
        name, function, places + [0.0] * (isinstance(function, Function) and _is_kinked(function))
    )


def unit(activation: Any, kinks: tuple[float, ...] | None) -> Unit:
    """A module is taken to have a kink at 0, unless its kinks are declared."""
    if isinstance(activation, str):
        form = CLOSED_FORMS[activation]
        return Unit(form.g, form.slope, jnp.zeros(int(activation == "relu")))
    at_zero = (
        kinks is None and not isinstance(activation, Function) and not hasattr(activation, "kinks")
    )
    places = jnp.sort(declared_kinks(activation, (*(kinks or ()), *[0.0] * at_zero)))
    return Unit(functools.partial(_g, activation), functools.partial(_slope, activation), places)


def _g(function: Any, x: Array) -> Array:
    values = jax.vmap(lambda x: jnp.asarray(function(x)).astype(x.dtype))(x.ravel())
    return values.reshape(x.shape)


def _slope(function: Any, x: Array) -> Array:
    return jax.jvp(functools.partial(_g, function), (x,), (jnp.ones_like(x),))[1]


def _is_kinked(function: Function) -> bool:
    """Whether the slope or the curvature jumps at 0."""
    with jax.ensure_compile_time_eval():
        slopes = _slope(function, jnp.array([-3e-4, -1e-4, 1e-4, 3e-4]))
    return bool(np.max(abs(np.diff(np.asarray(slopes), 2))) > 1e-5)
