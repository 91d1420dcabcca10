"""Users' functions and modules as parts of a model, which must be a pytree of float64 arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import Range, first_failure, is_traced, numbers


@jax.tree_util.register_static
class Name(str):
    """Text in a field that may also hold a module with numbers."""


@jax.tree_util.register_static
class Zero(float):
    """A rate that is known to be off when the model is compiled, and so costs nothing."""


def or_zero(name: str, value: object, allowed: Range) -> Any:
    """`Zero` for a plain 0, and else the value."""
    is_off = not callable(value) and not is_traced(value) and allowed.scalar(name, value) == 0
    return Zero() if is_off else value


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Function:
    """A plain function, and the arguments at which a scan has found it not to be smooth."""

    fn: Callable[..., Any]
    found: tuple[float, ...] = ()
    # For an activation: the root mean square of g″ over that of g′, for a standard normal field.
    steepness: float = 0.0

    def __call__(self, *args: object) -> Any:
        return self.fn(*args)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Function):
            return self.fn == other
        return self.fn is other.fn and (self.found, self.steepness) == (
            other.found,
            other.steepness,
        )

    def __hash__(self) -> int:
        return hash((id(self.fn), self.found))

    def __repr__(self) -> str:
        return name_of(self.fn)


class Missing:
    """The base class of the placeholders for a user's code in a loaded result."""


def name_of(function: object) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return getattr(inner, "__name__", type(inner).__name__)


def describe(value: object) -> str:
    """A line of text for a value that need not be a number."""
    plain = callable(value) and jax.tree_util.all_leaves([value])
    return name_of(value) if plain else " ".join(repr(value).split())


def as_pytree(name: str, value: object) -> Any:
    """The value with its numbers as float64 arrays, and its text and functions static."""

    def leaf(x: Any) -> Any:
        if isinstance(x, str):
            return Name(x)
        if callable(x):
            return Function(x)
        if isinstance(x, bool) or not (isinstance(x, int | float) or hasattr(x, "__array__")):
            raise TypeError(
                f"{name} holds {x!r}, which is no number; declare that field with "
                "equinox.field(static=True)"
            )
        is_mask = getattr(x, "dtype", None) == np.bool_ and np.ndim(x)
        return jnp.asarray(x if is_mask else numbers(name, x), float)

    return jax.tree.map(leaf, value)


def user_function(
    name: str,
    value: Callable[..., object],
    signature: str,
    shape: tuple[int, ...],
    *samples: np.ndarray,
    finite: bool = True,
) -> Any:
    """`value` as a pytree, once JAX can trace it and it gives finite numbers of that shape."""
    if isinstance(value, Function | Missing):  # already checked
        return value
    if isinstance(value, type):
        raise TypeError(f"{name} must be an instance of {value.__name__}, not the class itself")
    plain = jax.tree_util.all_leaves([value])
    function = value if plain else as_pytree(name, value)
    example = [sample[0] for sample in samples]
    found = traced_shape(f"{name} must be a function {signature} that", function, *example)
    if found.shape != shape or found.dtype.kind not in "biuf":
        wanted = f"real numbers of shape {shape}" if shape else "one real number"
        raise ValueError(
            f"{name} must return {wanted}, but {name_of(value)} returned {found.dtype} of shape "
            f"{found.shape}"
        )
    if finite:
        if plain and is_traced(jax.make_jaxpr(lambda *args: value(*args))(*example).consts):
            raise TypeError(
                f"{name} reads a traced number, whose effect on its jumps and kinks cannot be "
                "known; make it an equinox.Module with that number as a field"
            )
        with jax.ensure_compile_time_eval():
            values = jax.vmap(lambda *args: jnp.asarray(function(*args)))(*samples)
        check_finite(name, values, samples)
    return Function(value) if plain else function


def traced_shape(
    what: str, function: Callable[..., object], *args: object, array: bool = True
) -> Any:
    def call(*args: object) -> Any:
        return jnp.asarray(function(*args)) if array else function(*args)

    try:
        return jax.eval_shape(call, *args)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
        how = ": write it with jax.numpy, and with jnp.where in place of if"
        how = how if isinstance(error, jax.errors.JAXTypeError) else ""
        raise TypeError(f"{what} JAX can trace{how}. Tracing it raised {cause}") from error


def check_finite(name: str, values: Array, samples: Sequence[np.ndarray]) -> None:
    if not is_traced(values):
        finite = np.isfinite(np.asarray(values)).reshape(len(values), -1).all(axis=1)
        if not finite.all():
            at = ", ".join(f"{sample[first_failure(finite)]:g}" for sample in samples)
            raise ValueError(f"{name} must be finite, but returned NaN or infinity at ({at})")
