"""Users' functions and modules as parts of a model, which must be a pytree of float64 arrays."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import is_traced


@jax.tree_util.register_static
class Name(str):
    """Text in a field that may also hold a module with numbers."""


@jax.tree_util.register_static
class Zero(float):
    """A rate that is known to be off when the model is compiled, and so costs nothing."""


@jax.tree_util.register_static
class Function:
    """A plain function. Programs are compiled for the function and for what it computed then."""

    def __init__(self, fn: Callable[..., Any], *example: Any) -> None:
        self.fn, self._example = fn, example
        self._digest = self._traced()
        # Where it, or an activation's slope, has been found to jump.
        self.jumps: tuple[float, ...] = ()

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Function):
            return self.fn == other
        return self.fn is other.fn and (self._digest, self.jumps) == (other._digest, other.jumps)

    def __hash__(self) -> int:
        return hash((id(self.fn), self._digest))

    def __repr__(self) -> str:
        return name_of(self.fn)

    def check_unchanged(self, name: str) -> None:
        """A compiled program would go on using the old value."""
        if self._traced() != self._digest:
            raise ValueError(
                f"{name} = {self!r} no longer computes what it did when the model was made, as a "
                "variable that it reads has changed; make the model again"
            )

    def _traced(self) -> str:
        if not self._example:
            return ""
        # A new lambda, since JAX remembers a function's trace.
        jaxpr = jax.make_jaxpr(lambda *args: self.fn(*args))(*self._example)
        digest = hashlib.sha256(re.sub(r"0x\w+", "", str(jaxpr)).encode())
        for constant in jaxpr.consts:
            digest.update(b"" if is_traced(constant) else np.asarray(constant).tobytes())
        return digest.hexdigest()


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return getattr(inner, "__name__", type(inner).__name__)


def describe(value: Any) -> str:
    """A line of text for a value that need not be a number."""
    plain = callable(value) and jax.tree_util.all_leaves([value])
    return name_of(value) if plain else " ".join(repr(value).split())


def as_pytree(name: str, value: Any) -> Any:
    """The value with its numbers as float64 arrays, and its text and functions static."""

    def leaf(x: Any) -> Any:
        if isinstance(x, str):
            return Name(x)
        if callable(x):
            return Function(x)
        if isinstance(x, bool) or not isinstance(
            x, int | float | np.number | np.ndarray | jax.Array
        ):
            raise TypeError(
                f"{name} holds {x!r}, which is no number; declare that field with "
                "equinox.field(static=True)"
            )
        return jnp.asarray(x if is_traced(x) else np.asarray(x, float), float)

    return jax.tree.map(leaf, value)


def user_function(
    name: str,
    value: Any,
    signature: str,
    shape: tuple[int, ...],
    *samples: np.ndarray,
    finite: bool = True,
) -> Any:
    """`value` as a pytree, once JAX can trace it and it gives finite numbers of that shape."""
    if hasattr(value, "check_unchanged"):  # it has been here before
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
        check_finite(name, jax.vmap(lambda *args: jnp.asarray(function(*args)))(*samples), samples)
    return Function(value, *example) if plain else function


def traced_shape(what: str, function: Callable[..., Any], *args: Any, array: bool = True) -> Any:
    def call(*args: Any) -> Any:
        return jnp.asarray(function(*args)) if array else function(*args)

    try:
        return jax.eval_shape(call, *args)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
        raise TypeError(
            f"{what} JAX can trace: write it with jax.numpy, and with jnp.where in place of if. "
            f"Tracing it raised {cause}"
        ) from error


def check_finite(name: str, values: Any, samples: Any) -> None:
    if not is_traced(values):
        finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
        for i in np.flatnonzero(~finite)[:1]:
            at = ", ".join(f"{sample[i]:g}" for sample in samples)
            raise ValueError(f"{name} must be finite, but returned NaN or infinity at ({at})")
