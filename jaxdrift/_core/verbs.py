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
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .._base.checks import is_traced, known_any
from .fields import stamped, with_fields


@dataclass(frozen=True)
class Prepared[T]:
    """A verb's work, for arguments that have passed its checks."""

    run: Callable[[], T]
    # Calls of other verbs that it will make, such as those of a sweep.
    calls: Sequence[functools.partial[Any]] = ()


@dataclass
class Report:
    """What became of the verbs that a user's function has called."""

    trace: Any = field(default_factory=get_opaque_trace_state)
    # The verbs' status codes.
    codes: list[Any] = field(default_factory=list)
    # Whether some ran under a further JAX transformation, out of which no status can be taken.
    has_gaps: bool = False
    # Whether an untraced call could have done more to avoid a failure, such as use more nodes.
    was_limited: bool = False
    # Whether the user has named the order of a quadrature, which only an untraced call checks.
    names_order: bool = False
    # Whether their models close over arrays.
    holds_data: bool = False
    # For each verb, how many cells of a sweep one core should compute at once.
    lanes: list[int] = field(default_factory=list)
    # Arrays of their models, each with the least and the largest value that the verb allows.
    limits: list[tuple[jax.Array, float, float]] = field(default_factory=list)

    def add(self, result: Any) -> None:
        self.lanes.append(result.lanes)
        if not is_traced(result.code) or get_opaque_trace_state() == self.trace:
            self.codes.append(result.code)
        elif (failed := known_any(result.code > 0)) is None:
            self.has_gaps = True
        elif failed:
            self.codes.append(next(x for x in range(1, 256) if known_any(result.code == x)))
        self.names_order |= result.model.order is not None
        self.holds_data |= getattr(result.model._reading, "holds_data", False)


_REPORT: contextvars.ContextVar[Report | None] = contextvars.ContextVar("report", default=None)


@contextlib.contextmanager
def reporting(is_a_verb: bool = False) -> Iterator[Report]:
    """Yields the report of the verbs that are called within it."""
    outer, token = _REPORT.get(), _REPORT.set(report := Report())
    try:
        yield report
    finally:
        _REPORT.reset(token)
        if outer:
            outer.was_limited |= report.was_limited
            outer.holds_data |= report.holds_data
            outer.lanes += report.lanes
            outer.limits += report.limits
            outer.names_order |= report.names_order and not is_a_verb


def note_limited_means() -> None:
    """Tells a sweep that this verb, which failed under a trace, might succeed without one."""
    if report := _REPORT.get():
        report.was_limited = True


def note_limits(numbers: jax.Array, low: float, high: float) -> None:
    """Tells a search around this verb which values it allows for an array of its model."""
    if report := _REPORT.get():
        report.limits.append((numbers, low, high))


_PREPARATIONS: dict[Any, Callable[..., Prepared[Any]]] = {}
_TRUTH_VALUES = int | np.integer | np.bool_ | jax.Array | None


def verb[**P, T](prepare: Callable[P, Prepared[T]]) -> Callable[P, T]:
    def checked(*args: P.args, **kwargs: P.kwargs) -> Prepared[T]:
        for name in "throw", "progress":
            if not isinstance(value := kwargs.get(name), _TRUTH_VALUES):
                raise TypeError(f"{name} must be True or False, got {value!r}")
        return prepare(*args, **kwargs)

    @functools.wraps(prepare)
    def whole(*args: P.args, **kwargs: P.kwargs) -> T:
        with reporting(is_a_verb=True):
            result: Any = checked(*args, **kwargs).run()
        if not hasattr(type(result), "ok"):  # a sweep's Dataset, whose variables are attributes
            return result
        if report := _REPORT.get():
            report.add(result)
        if result.model._reading is None:
            return result
        return with_fields(result, model=stamped(result.model, None))

    signature = inspect.signature(prepare)
    (result,) = typing.get_args(signature.return_annotation)
    whole.__annotations__ = prepare.__annotations__ | {"return": result}
    vars(whole)["__signature__"] = signature.replace(return_annotation=result)
    _PREPARATIONS[whole] = checked
    return whole


def check(call: functools.partial[Any]) -> None:
    """Raises what this call of a verb would raise for bad input, without doing its work."""
    for inner in _PREPARATIONS[call.func](*call.args, **call.keywords).calls:
        check(inner)
