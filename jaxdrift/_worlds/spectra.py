"""Inputs of any covariance, whose eigenvalues are gathered in bands."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._base.checks import (
    FINITE,
    NONNEGATIVE,
    POSITIVE,
    NumbersLike,
    integer,
    is_list,
    is_traced,
    numbers,
    one_each,
)
from .._base.host import check_memory, on_device
from .._base.input_table import Table
from .._core.authorship import trusted
from .._core.bands import Shares
from .._core.fields import row
from .._core.parts import AbstractSpectrum, warn_if_narrow
from .._core.timeline import Requirement, Setting, not_all_zero
from .banding import in_bands


@trusted
class Spectrum(AbstractSpectrum):
    """The inputs' covariance: a share `fractions[s]` of the coordinates has `variances[s]`.

    Variances may be schedules, and are never rescaled. `teacher` is the share of the teachers'
    squared length in each band. Both kinds of shares are scaled to sum to 1. By default the
    fractions are equal, and the teachers' shares are the fractions, as for random directions.

    >>> model = jd.SCM(eta=0.6, delta=0.005, spectrum=Spectrum((3, 0.5), (0.2, 0.8), (0.6, 0.4)))
    >>> round(float(jd.asymptote(model).error), 8)
    0.00975697
    """

    variances: Any = row(NONNEGATIVE, schedules=True)
    fractions: Any = row(POSITIVE)
    teacher: Any = row(NONNEGATIVE, default=None)

    def __init__(
        self,
        variances: Sequence[Setting] | NumbersLike,
        fractions: NumbersLike | None = None,
        teacher: NumbersLike | None = None,
    ) -> None:
        if not is_list(variances) or not len(variances):
            raise ValueError(
                "variances must be a list with a number or a schedule for each band, got "
                f"{variances!r:.200}; for a table of examples use Spectrum.of, and for a "
                "covariance matrix its eigenvalues"
            )
        count = len(variances)
        scheduled = isinstance(variances, list | tuple) and any(map(callable, variances))
        self.variances = tuple(variances) if scheduled else _row("variances", variances, count)
        fractions = np.full(count, 1 / count) if fractions is None else fractions
        self.fractions = _row("fractions", fractions, count)
        self.teacher = teacher if teacher is None else _row("teacher", teacher, count)

    @classmethod
    def power_law(
        cls, exponent: float, N: int, source: float = 0, bands: int | None = None
    ) -> "Spectrum":
        """The eigenvalues j^(−exponent) for j = 1 … N, scaled to a mean of 1. The teachers'
        share of each is proportional to j^(−source).

        They are gathered in as many bands as give a curve's error to 1%, or in at most `bands`.

        >>> Spectrum.power_law(1, N=1000).count
        36
        """
        if is_traced(exponent, source):
            raise TypeError("exponent and source must be static under jit, vmap and grad")
        powers = NONNEGATIVE.scalar("exponent", exponent), FINITE.scalar("source", source)
        N, bands = integer("N", N, 1), _most(bands)
        check_memory(f"{N:,} eigenvalues", 80 * N, "lower N")
        logs = (-power * np.log(np.arange(1, N + 1)) for power in powers)
        eigenvalues, weights = (np.exp(x - x.max()) for x in logs)
        eigenvalues /= eigenvalues.mean()
        warn_if_narrow(f"a power law of exponent {powers[0]:g} at N = {N}", eigenvalues)
        variances, fractions, teacher = in_bands(eigenvalues, weights, bands)
        return cls(variances, fractions, teacher if powers[1] else None)

    @classmethod
    def of(cls, data: NumbersLike, bands: int | None = None) -> "Spectrum":
        """The spectrum of a table with a row for each example.

        The columns are centred, and all scaled by one factor to a mean variance of 1. The
        eigenvalues are gathered in as many bands as give a curve's error to 1%, or in at most
        `bands`.

        >>> Spectrum.of(np.random.default_rng(0).normal(size=(500, 100)), bands=8).count
        8
        """
        if is_traced(data):
            raise TypeError("Spectrum.of cannot run under jit, vmap or grad; call it before")
        bands, eigenvalues = _most(bands), Table.of(data).eigenvalues()
        warn_if_narrow("this table", eigenvalues)
        return cls(*in_bands(eigenvalues, np.ones_like(eigenvalues), bands)[:2])

    @property
    def count(self) -> int:
        return self.fractions.shape[-1]

    def shares(self) -> Shares:
        fractions = self.fractions / jnp.sum(self.fractions)
        teacher = fractions if self.teacher is None else self.teacher / jnp.sum(self.teacher)
        return Shares(jnp.asarray(self.variances), fractions, teacher)

    def _requirements(self) -> Iterator[Requirement]:
        yield not_all_zero("the spectrum's variances", self.variances)
        if self.teacher is not None:
            yield not_all_zero("the teachers' shares", self.teacher)


def _most(bands: int | None) -> int | None:
    return None if bands is None else integer("bands", bands, 1)


def _row(name: str, values: object, count: int) -> Any:
    one_each(name, values, count, "bands")
    if isinstance(values, list | tuple) and any(map(callable, values)):
        raise TypeError(
            f"{name} must be numbers: of a spectrum only the variances may be schedules"
        )
    return on_device(numbers(name, values))
