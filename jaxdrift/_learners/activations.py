"""What `activation=` may be: a name with closed forms, or any elementwise function."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike
from numpy.lib.stride_tricks import sliding_window_view

from .._averages.closed_form import AbstractClosedForm
from .._averages.erf import Erf
from .._averages.identity import Identity
from .._averages.mehler import Unit
from .._averages.relu import ReLU
from .._base.checks import choice, is_traced
from .._core.fields import FunctionChecks
from .._core.functions import Function, Name, check_finite, user_function
from .._user_code.kinks import (
    SAMPLES,
    Kinks,
    declared_kinks,
    jumps,
    record_kinks,
    undeclared_places,
)

# The name of an activation with closed forms, or any function of one number.
type Activation = str | Callable[[Array], ArrayLike]

CLOSED_FORMS: dict[str, AbstractClosedForm] = {"erf": Erf(), "relu": ReLU(), "linear": Identity()}


def check_activation(name: str, value: object, kinks: Kinks) -> Any:
    if not callable(value):
        return Name(choice(name, value, CLOSED_FORMS))
    function = user_function(name, value, "of one number", (), SAMPLES)
    if function is value or is_traced(function):
        return function
    with jax.ensure_compile_time_eval():
        check_finite(f"the slope of {name}", _slope(function, jnp.asarray(SAMPLES)), [SAMPLES])
    if steps := jumps(function, _g):
        raise ValueError(
            f"{name} must be continuous, but jumps at {steps[0]:g}; use a steep ramp, such as "
            "jnp.clip(20 * x, -1, 1)"
        )
    places = undeclared_places(function, kinks, jumps(function, _slope))
    if not isinstance(function, Function):
        return record_kinks(name, function, places)
    at_zero = [0.0] if _is_kinked(function) else []
    return Function(function.fn, (*places, *at_zero), _steepness(function))


def check_true_slope(name: str, activation: Callable[..., ArrayLike]) -> None:
    """The theory takes the gradient of the error, which is the mean step only with the true g′."""
    x, h = jnp.asarray(SAMPLES / 3), 1e-6
    slopes = _slope(activation, x)
    differences = (_g(activation, x + h) - _g(activation, x - h)) / (2 * h)
    if not is_traced(slopes) and not np.allclose(slopes, differences, rtol=1e-4, atol=1e-7):
        raise TypeError(
            f"the derivative that JAX gives for {name} is not its true one, so the theory would "
            "not be that of the runs. Remove any stop_gradient or custom derivative from it, "
            "or state the step in a model of your own"
        )


ACTIVATION_CHECKS = FunctionChecks(scan=check_activation, for_formulas=check_true_slope)


def unit(activation: Activation, kinks: tuple[float, ...] | None) -> Unit:
    """The activation's g, g′ and kinks. A module that declares none is given a kink at 0."""
    if isinstance(activation, str):
        form = CLOSED_FORMS[activation]
        return Unit(form.g, form.slope, jnp.zeros(int(activation == "relu")))
    if kinks is None and not isinstance(activation, Function) and not hasattr(activation, "kinks"):
        kinks = (0.0,)
    places = jnp.sort(declared_kinks(activation, kinks))
    return Unit(functools.partial(_g, activation), functools.partial(_slope, activation), places)


def _g(function: Callable[..., ArrayLike], x: Array) -> Array:
    values = jax.vmap(lambda x: jnp.asarray(function(x)).astype(x.dtype))(x.ravel())
    return values.reshape(x.shape)


def _slope(function: Callable[..., ArrayLike], x: Array) -> Array:
    return jax.jvp(functools.partial(_g, function), (x,), (jnp.ones_like(x),))[1]


def _is_kinked(function: Function) -> bool:
    """Whether the slope or the curvature jumps at 0."""
    with jax.ensure_compile_time_eval():
        slopes = _slope(function, jnp.array([-3e-4, -1e-4, 1e-4, 3e-4]))
    return bool(np.max(abs(np.diff(np.asarray(slopes), 2))) > 1e-5)


def _steepness(function: Function) -> float:
    """The ratio of the r.m.s. g″ to the r.m.s. g′, without kinks: the quadrature splits there."""
    x = np.linspace(-5, 5, 4000)
    with jax.ensure_compile_time_eval():
        slopes = np.asarray(_slope(function, jnp.asarray(x)))
    # A kink makes one large difference, which the median of three neighbours drops.
    bends = np.median(sliding_window_view(np.diff(slopes) / np.diff(x), 3), axis=1)
    x, slopes = x[1:-2], slopes[1:-2]
    weights = np.exp(-(x**2) / 2)
    squares = (weights @ np.nan_to_num(y) ** 2 for y in (bends, slopes))
    return round(math.sqrt(next(squares) / (next(squares) + 1e-300)), 2)
