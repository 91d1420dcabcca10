"""Descent that predicts with a running average of the weights."""

from typing import Any, ClassVar

from jaxtyping import Array, ArrayLike

from .._base.checks import NONNEGATIVE, POSITIVE
from .._core.authorship import trusted
from .._core.fields import real
from .._core.optimizer import AbstractOptimizer, Blocks


@trusted
class Averaging(AbstractOptimizer):
    """W learns, and its average W̄ over a `memory` of m·N examples predicts.

    W takes the plain step and loses (pull/N)(W − W̄). Then W̄ ← W̄ + (W − W̄)/mN, from W̄ = W. A
    result's `.error`, `.R`, `.Q` and `.W` are those of the average.

    >>> noisy = jd.LVQ(eta=1, delta=0.01)
    >>> bool(jd.asymptote(noisy.replace(optimizer=Averaging(3))).error < jd.asymptote(noisy).error)
    True
    """

    memory: Any = real(POSITIVE)
    pull: Any = real(NONNEGATIVE, default=0)

    vectors: ClassVar = {"average": 1, "students": 1}
    spans: ClassVar = ("memory",)
    rates: ClassVar = ("pull",)

    def move(self, vectors: Blocks, descent: Array, decay: Array, duration: ArrayLike) -> Blocks:
        ahead = vectors["students"] - vectors["average"]
        dW = descent + decay - self.pull * duration * ahead
        return {"students": dW, "average": duration / self.memory * (ahead + dW)}
