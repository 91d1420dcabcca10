"""Descent that keeps each student at its starting length."""

from typing import ClassVar

from .._core.authorship import trusted
from .._core.optimizer import AbstractOptimizer


@trusted
class Spherical(AbstractOptimizer):
    """After the plain step each student gets its former length back, so the start's lengths last.

    >>> curve = jd.integrate(jd.SCM(eta=0.8, optimizer=Spherical()), [50])
    >>> round(float(curve.Q[0, 0, 0]), 10)
    0.5
    """

    keeps_lengths: ClassVar = True
