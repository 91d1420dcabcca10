"""A *verb* is a public function such as `simulate`. It checks its input, and then runs a job.

The two stages are separate, so that a whole experiment can be checked before any of it runs.
"""

import contextlib
import contextvars
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Int

from .._base.checks import is_traced, known_any
from .fields import with_fields, with_reading
from .model import AbstractModel

# A status code is below this.
_STATUS_CODES = 256


@dataclass(frozen=True)
class Prepared[T]:
    """A verb's work, for arguments that have passed its checks."""

    run: Callable[[], T]
    # Calls of other verbs that it will make, such as those of a sweep.
    calls: Sequence[functools.partial[object]] = ()


class _Result(Protocol):
    """What a report reads of a verb's result."""

    @property
    def model(self) -> AbstractModel: ...
    @property
    def code(self) -> Int[Array, "..."]: ...
    @property
    def lanes(self) -> int: ...


@dataclass
class Report:
    """What a sweep or a search must know of the verbs that a user's function has called.

    Such a function may return a bare number, so none of this can be read from its output.
    """

    # The JAX transformations that were at work when the function began.
    trace: object = field(default_factory=get_opaque_trace_state)
    # The verbs' status codes.
    codes: list[Int[Array, "..."] | int] = field(default_factory=list)
    # Whether some ran under a further JAX transformation, out of which no status can be taken.
    has_gaps: bool = False
    # Whether the user has named the order of a quadrature, which only an untraced call checks.
    names_order: bool = False
    # Whether their models close over arrays.
    holds_data: bool = False
    # For each verb, how many cells of a sweep one core should compute at once.
    lanes: list[int] = field(default_factory=list)
    # Arrays of their models, each with the least and the largest value that the verb allows.
    limits: list[tuple[jax.Array, float, float]] = field(default_factory=list)

    def add(self, result: _Result) -> None:
        self.lanes.append(result.lanes)
        if not is_traced(result.code) or get_opaque_trace_state() == self.trace:
            self.codes.append(result.code)
        elif (failed := known_any(result.code > 0)) is None:
            self.has_gaps = True
        elif failed:  # under an eager `vmap` or `grad`, of which only yes or no can be asked
            codes = range(1, _STATUS_CODES)
            self.codes.append(next(code for code in codes if known_any(result.code == code)))
        self.names_order |= result.model.order is not None
        self.holds_data |= getattr(result.model._reading, "holds_data", False)


_REPORT: contextvars.ContextVar[Report | None] = contextvars.ContextVar("report", default=None)


@contextlib.contextmanager
def collect_report(is_a_verb: bool = False) -> Iterator[Report]:
    """Yields the report of the verbs that are called within it.

    A report around this one gets all of it but the codes. A verb raises the orders of the verbs
    within it by itself, so around a verb those do not count as named by the user.
    """
    outer, token = _REPORT.get(), _REPORT.set(report := Report())
    try:
        yield report
    finally:
        _REPORT.reset(token)
        if outer:
            outer.holds_data |= report.holds_data
            outer.lanes += report.lanes
            outer.limits += report.limits
            outer.names_order |= report.names_order and not is_a_verb


def note_limits(numbers: jax.Array, low: float, high: float) -> None:
    """Tells a search around this verb which values it allows for an array of its model."""
    if report := _REPORT.get():
        report.limits.append((numbers, low, high))


# For each verb, the function that checks its input.
_PREPARATIONS: dict[Callable[..., object], Callable[..., Prepared[Any]]] = {}
_TRUTH_VALUES = int | np.integer | np.bool_ | jax.Array | None


def verb[**P, T](prepare: Callable[P, Prepared[T]]) -> Callable[P, T]:
    """Makes a verb of a function that checks its input and returns the work as `Prepared`."""

    def check_and_prepare(*args: P.args, **kwargs: P.kwargs) -> Prepared[T]:
        for name in "throw", "progress":
            if not isinstance(value := kwargs.get(name), _TRUTH_VALUES):
                raise TypeError(f"{name} must be True or False, got {value!r}")
        return prepare(*args, **kwargs)

    @functools.wraps(prepare)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with collect_report(is_a_verb=True):
            result: Any = check_and_prepare(*args, **kwargs).run()
        if not hasattr(type(result), "ok"):  # a sweep's Dataset, whose variables are attributes
            return result
        if report := _REPORT.get():
            report.add(result)
        if result.model._reading is None:
            return result
        return with_fields(result, model=with_reading(result.model, None))

    signature = inspect.signature(prepare)
    (result,) = typing.get_args(signature.return_annotation)
    run.__annotations__ = prepare.__annotations__ | {"return": result}
    vars(run)["__signature__"] = signature.replace(return_annotation=result)
    _PREPARATIONS[run] = check_and_prepare
    return run


def is_verb(function: object) -> bool:
    return any(function is known for known in _PREPARATIONS)


def check(call: functools.partial[object]) -> None:
    """Raises what this call of a verb would raise for bad input, without doing its work."""
    for inner in _PREPARATIONS[call.func](*call.args, **call.keywords).calls:
        check(inner)
