"""A simulation's checked arguments, and what becomes of them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._base.input_table import TableNote
from .._core.model import AbstractModel
from .._results.carries import Carry
from .._results.runs import RecordedStart
from .._simulation.engine import AbstractEngine
from .._simulation.origin import Origin
from .._simulation.segments import Records
from .arguments import Arguments, spell_out


class Job(NamedTuple):
    engine: AbstractEngine
    model: AbstractModel
    runs: int
    start: RecordedStart  # only for the result; the runs begin from the `origin`
    origin: Origin
    alphas: Float[Array, " T"]
    keep_runs: bool
    keep_carry: bool
    data: TableNote | None
    test: TableNote | None
    # Whether a JAX transformation is at work, so that the result will be traced.
    is_traced: bool
    # Whether the recorded error comes from a quadrature, which a finer one must confirm.
    checks_quadrature: bool

    def arguments(self) -> Arguments:
        """The arguments that decide the result, as a checkpoint stores them."""
        return spell_out(
            verb="simulate",
            model=self.model,
            alphas=self.alphas,
            runs=self.runs,
            seed=self.origin.seed,
            first_run=self.origin.first_run,
            start=self.start,
            N=self.engine.N,
            data=self.data and str(self.data),
            test=self.test and str(self.test),
            engine=self.engine.name,
            dtype=self.engine.dtype.name,
            keep_runs=self.keep_runs,
            keep_weights=self.keep_carry and self.engine.holds_vectors,
        )


class Summary(NamedTuple):
    """What is left of runs that are not kept: the moments of their quantities, by name."""

    mean: dict[str, Array]
    std: dict[str, Array]


class Outcome(NamedTuple):
    """What a job's runs have given, in a plain call or a traced one."""

    marks: Int[Array | np.ndarray, " T+1"]  # the numbers of examples at the start and each record
    carry: Carry | None
    # With the axes (runs, times, …). If the runs are not kept, they are those of a few witnesses,
    # or None if nothing needs to be checked on them.
    records: Records | None
    summary: Summary | None  # None if the runs are kept
    # For each run or for all. A plain call raises instead.
    is_invalid: ArrayLike = False
    is_too_slow: ArrayLike = False
