"""Descent with momentum."""

from typing import Any, ClassVar

from jaxtyping import Array, ArrayLike

from .._base.checks import POSITIVE
from .._core.authorship import trusted
from .._core.fields import real
from .._core.optimizer import AbstractOptimizer, Blocks


@trusted
class Momentum(AbstractOptimizer):
    """Each step Δ reaches the students little by little, over a `memory` of m·N examples.

    P ← (1 − 1/mN) P + Δ, and then W ← (1 − γ/N) W + P/mN, from P = 0.

    >>> model = jd.LVQ(eta=1, delta=0.1, gamma=0.05, optimizer=Momentum(1.5))
    >>> round(float(jd.asymptote(model).error), 8)
    0.23183681
    """

    memory: Any = real(POSITIVE)

    vectors: ClassVar = {"students": 1, "momentum": 0}
    spans: ClassVar = ("memory",)

    def move(self, vectors: Blocks, descent: Array, decay: Array, duration: ArrayLike) -> Blocks:
        P, share = vectors["momentum"], duration / self.memory
        dP = descent - share * P
        return {"momentum": dP, "students": decay + share * (P + dP)}
