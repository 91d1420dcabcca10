"""Verbs that return a bare number still have a status, which `sweep` reports."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Float

from .base import AbstractResult, Variables, short


class Number(AbstractResult):
    """What `escape_time`, `critical` or `kalman_bound` found."""

    value: Float[Array, ""]
    # With the model, the verb and its arguments reproduce the result.
    verb: str = eqx.field(static=True)
    arguments: dict[str, Any]

    answers: ClassVar = ("value",)

    def variables(self) -> Variables:
        return {"value": ((), self.value), "status": ((), self.code)}

    def summary(self) -> str:
        return f"{self.verb} = {short(self.value)}"


_WITH_STATUS: dict[Any, Callable[..., Number]] = {}


def value_only[**P](verb: Callable[P, Number]) -> Callable[P, Array]:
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
