"""What the core asks of an optimiser. Those themselves are in `_learners`."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float

from .._checks import is_traced
from .fields import given
from .settings import AbstractSettings

# Blocks of K rows by name: vectors, or their overlaps with any other vectors.
Blocks = dict[str, Float[Array, "K n"]]
Numbers = dict[str, Float[Array, ""]]

_ONE_EXAMPLE = 1 - 1e-12  # a span of 1/N, times N, may round to this


class AbstractOptimizer(AbstractSettings):
    """What becomes of a learner's step. The defaults are those of plain descent."""

    # Its blocks of vectors, each with the multiple of the start's students that it begins from.
    # The first block predicts, and a step sees the "students".
    vectors: ClassVar[dict[str, float]] = {"students": 1}
    # Its single numbers, which are extras of the state. They follow the learner's loss.
    numbers: ClassVar[tuple[str, ...]] = ()
    # Its fields that are spans of α, and those that are rates. One example bounds each.
    spans: ClassVar[tuple[str, ...]] = ()
    rates: ClassVar[tuple[str, ...]] = ()
    # Whether each student keeps its length. It must then define `stretch` and `anchored`.
    keeps_lengths: ClassVar[bool] = False

    def move(self, vectors: Blocks, descent: Array, decay: Array, duration: Any) -> Blocks:
        """Each block's change in one step, which lasts for duration = 1/N. It must be linear.

        `descent` is (η/N)(aξ − cW) and `decay` is −(γ/N) W. The derivative at 0 gives the flow.
        """
        return {"students": descent + decay}

    def pace(self, numbers: Numbers) -> Any:
        """The factor on η."""
        return 1

    def first_numbers(self, loss: Array) -> Numbers:
        """Those at the start, where this is the expected loss."""
        return {}

    def gains(self, numbers: Numbers, loss: Array) -> Numbers:
        """N times their change in a step with that loss. It must be affine in the loss."""
        return {}

    def stretch(self, squared: Array, gained: Array, duration: Any) -> Float[Array, " K"]:
        """The share by which each student grows, after a step that added to its squared length."""
        raise NotImplementedError

    def anchored(self, squared: Float[Array, " K"], rate: Array) -> "AbstractOptimizer":
        """Its twin for fixed points, whose flow returns to these squared lengths at that rate."""
        raise NotImplementedError

    def rate(self) -> Any:
        """That of its fastest change."""
        spans, rates = ([getattr(self, x) for x in names] for names in (self.spans, self.rates))
        return sum(1 / x for x in spans) + sum(rates)


_DESCENT = AbstractOptimizer()


def optimizer_of(model: Any) -> AbstractOptimizer:
    own = given(model, "optimizer")
    return _DESCENT if own is None else own


def check_optimizer(value: Any) -> None:
    if value is not None and not isinstance(value, AbstractOptimizer):
        raise TypeError(
            "optimizer must be like Momentum(2), Averaging(5), Feedback(2, power=0.5) or "
            f'Spherical(), in a file {{ kind = "momentum", memory = 2 }}, got {value!r}'
        )


def check_spans(model: Any, N: int, t0: Any, t1: Any) -> None:
    for path, shortest in _shortest_spans(model, t0, t1):
        if not is_traced(shortest) and shortest * N < _ONE_EXAMPLE:
            raise ValueError(
                f"{path} = {float(shortest):g} is shorter than one example: it must be at least "
                f"1/N, got N = {N}"
            )


def spans_valid(model: Any, N: Any, t0: Any, t1: Any) -> Any:
    """The traced twin of `check_spans`."""
    holds = (shortest * N >= _ONE_EXAMPLE for _, shortest in _shortest_spans(model, t0, t1))
    return functools.reduce(operator.and_, holds, True)


def _shortest_spans(model: Any, t0: Any, t1: Any) -> Iterator[tuple[str, Any]]:
    for path in (f"optimizer.{name}" for name in optimizer_of(model).spans):
        scheduled = {own: values for own, values, _ in model.timeline.values(t0, t1)}
        values = (model.parameters() | scheduled)[path]
        yield path, (values if is_traced(values) else np.asarray(values)).min()
