"""A verb prepares a job, which is where bad input raises, and then runs it.

So a whole experiment can be checked before any of it runs.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Prepared(Generic[T]):
    """A verb's work, for arguments that have passed its checks."""

    run: Callable[[], T]
    # Calls of other verbs that it will make, such as those of a sweep.
    calls: Sequence[functools.partial[Any]] = ()


_PREPARATIONS: dict[Any, Callable[..., Prepared[Any]]] = {}


def verb(prepare: Callable[P, Prepared[T]]) -> Callable[P, T]:
    @functools.wraps(prepare)
    def whole(*args: P.args, **kwargs: P.kwargs) -> T:
        return prepare(*args, **kwargs).run()

    signature = inspect.signature(prepare)
    (result,) = typing.get_args(signature.return_annotation)
    whole.__annotations__ = prepare.__annotations__ | {"return": result}
    vars(whole)["__signature__"] = signature.replace(return_annotation=result)
    _PREPARATIONS[whole] = prepare
    return whole


def check(call: functools.partial[Any]) -> None:
    """Raises what this call of a verb would raise for bad input, without doing its work."""
    for inner in _PREPARATIONS[call.func](*call.args, **call.keywords).calls:
        check(inner)
