"""Verbs that return a bare number still have a status, which `sweep` reports."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import equinox as eqx
from jaxtyping import Array, Float

from .base import AbstractResult, Variables, short

P = ParamSpec("P")


class Number(AbstractResult):
    """What `escape_time` or `critical` found."""

    value: Float[Array, ""]
    # With the model, these repeat it: the verb, and its start and other arguments.
    verb: str = eqx.field(static=True)
    arguments: dict[str, Any]

    def variables(self) -> Variables:
        return {"value": ((), self.value), "status": ((), self.code)}

    def summary(self) -> str:
        return f"{self.verb} = {short(self.value)}"


_WITH_STATUS: dict[Any, Callable[..., Number]] = {}


def value_only(verb: Callable[P, Number]) -> Callable[P, Array]:
    @functools.wraps(verb, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def value(*args: P.args, **kwargs: P.kwargs) -> Array:
        return verb(*args, **kwargs).value

    _WITH_STATUS[value] = verb
    return value


def with_status(function: Callable[..., Any]) -> Callable[..., Any]:
    """The verb behind a `value_only` one, or a `partial` of it. Any other function is kept."""
    if isinstance(function, functools.partial):
        return functools.partial(with_status(function.func), *function.args, **function.keywords)
    return next((verb for key, verb in _WITH_STATUS.items() if key is function), function)
