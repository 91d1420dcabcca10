"""What the flow does in the end, if that need not be to rest."""

import enum
from typing import ClassVar

import numpy as np
from jaxtyping import Array, Float, Int

from .._base.checks import is_traced
from .._core.state import Start, State
from .base import AbstractResult, Variables, short


class Motion(enum.IntEnum):
    """The kinds of attractor. Files hold these numbers."""

    unknown = 0  # of a solve that has failed
    point = 1
    cycle = 2
    quasiperiodic = 3
    chaos = 4


class Attractor(AbstractResult):
    """The `kind` of the final motion, with the mean `error` over time and its `error_range`.

    `error_stderr` is the standard error of that mean, which is 0 for a point or a cycle. `period`
    is NaN but for a cycle. `lyapunov` is the largest Lyapunov exponent, per unit of α. `state`,
    also called `final`, lies on the attractor at α = `time`. A verb that is given this result as
    its `start` goes on from that time, and one that is given the state begins at 0.

    >>> end = jd.attractor(jd.LVQ(eta=1, delta=0.1))
    >>> end.kind, round(float(end.error), 4), end.error_range.shape
    ('point', 0.2154, (2,))
    """

    motion: Int[Array, ""]  # the kind as a number, which survives `jit` and `vmap`
    error: Float[Array, ""]
    error_range: Float[Array, "2"]
    error_stderr: Float[Array, ""]
    period: Float[Array, ""]
    lyapunov: Float[Array, ""]
    state: State
    # The α at which `state` holds. It is a multiple of the longest period of any schedules.
    time: Float[Array, ""]
    start: Start

    answers: ClassVar = "error", "error_range", "error_stderr", "period", "lyapunov", "state"

    @property
    def final(self) -> State:
        return self.state

    @property
    def kind(self) -> str | np.ndarray:
        """One of "point", "cycle", "quasiperiodic" and "chaos", or "unknown" after a failure."""
        if is_traced(self.motion):
            raise TypeError(
                "kind is text, which jit, vmap and grad cannot hold; return the whole result and "
                "read its kind afterwards"
            )
        numbers = np.where(np.asarray(self.code) == 0, np.asarray(self.motion), Motion.unknown)
        names = np.array([motion.name for motion in Motion])[numbers]
        return names if names.ndim else str(names)

    def variables(self) -> Variables:
        return {
            "error": ((), self.error),
            "kind": ((), np.asarray(self.kind, f"U{len(Motion.quasiperiodic.name)}")),
            "error_range": (("bound",), self.error_range),
            "error_stderr": ((), self.error_stderr),
            "period": ((), self.period),
            "lyapunov": ((), self.lyapunov),
            "status": ((), self.code),
        }

    def coordinates(self) -> Variables:
        return {"bound": (("bound",), np.array(["least", "largest"]))}

    def summary(self) -> str:
        if self.kind == "point":
            return f"a point, error {short(self.error)}"
        low, high = np.asarray(self.error_range)
        spread = f"(from {low:.7g} to {high:.7g})"
        if self.kind == "cycle":
            mean = f"mean error {float(self.error):.7g} {spread}"
            return f"a cycle of period {short(self.period)}, {mean}"
        mean = f"mean error {short(self.error)} ± {float(self.error_stderr):.1g} {spread}"
        return f"{self.kind}, {mean}, Lyapunov exponent {float(self.lyapunov):.2g}"
