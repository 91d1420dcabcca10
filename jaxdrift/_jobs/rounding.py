"""Checks that float32 has resolved a simulation's steps and errors.

`limits.py` refuses rates that are too small, before any work. But a step is a rate times the
learner's signal a, which fades as learning succeeds. So the records are checked too: at each time,
that of the run with the least error.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._averages.node_sets import Fields, Fixed
from .._base.checks import is_traced
from .._core.learning import paced_eta
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import State
from .._core.step_averages import averages
from .._core.world import Task
from .._jax.program import HostProgram
from .._results.moments import Moments
from .._results.runs import Runs
from .._results.status import SolveError, Status
from .._simulation.segments import Records
from .job import Job

_UNIT = 2.0**-24  # float32's relative rounding error
# A typical step must be this many times the rounding error of what it changes. The error of a
# converging run is then within 0.3% of float64's. At a tenth of that size it is twice too large.
_LEAST_STEP = 1.5
# A small error is a difference of overlaps. It must be this many of their rounding errors, if the
# teachers' lengths are rounded, and if the difference itself is taken in float32.
_LEAST_ERROR_OF_VECTORS, _LEAST_ERROR_WITHOUT_FLOAT64 = 32, 512
# Below this share of Q, the rounded records do not tell ⟨a²⟩ from zero.
_LEAST_KNOWN = 1e-5
_EXAMPLES = 64  # that estimate ⟨a²⟩, of which only the order of magnitude matters


def check_rounding[Result: Runs | Moments](
    job: Job, result: Result, records: Records, xp: ModuleType
) -> Result:
    """The result, if float32 has resolved it. The records have the axes (runs, times, …)."""
    best = xp.argmin(xp.nan_to_num(records.error, nan=np.inf), axis=0)
    records = jax.tree.map(lambda x: x[best, xp.arange(len(best))], records)
    N, holds_vectors = job.engine.N, job.engine.holds_vectors
    # A step changes an overlap by ηa/N, and a vector by the share ηa/√N of each coordinate.
    least_step = _LEAST_STEP * _UNIT * (N**0.5 if holds_vectors else N)
    least_error = _UNIT * _LEAST_ERROR_OF_VECTORS if holds_vectors else 0
    if jnp.result_type(float) == np.float32:
        least_error = _UNIT * _LEAST_ERROR_WITHOUT_FLOAT64
    is_lost = _is_lost(job.model, records, job.alphas, *np.array([least_step, least_error]))
    examples = xp.asarray(result.examples)
    is_lost = xp.asarray(is_lost) & (examples > xp.round(job.origin.alpha * N))
    if is_traced(is_lost):
        return result.fail_where(is_lost.any(), Status.inaccurate)
    if is_lost.any():
        raise SolveError(
            f"float32 cannot resolve these runs at α = {np.asarray(job.alphas)[is_lost][0]:g}: at "
            f"N = {N:,} their steps or errors are lost in its rounding. Use dtype=float64",
            Status.inaccurate,
        )
    return result


@HostProgram
def _is_lost(
    model: AbstractModel,
    records: Records,
    alphas: Float[Array, " T"],
    least_step: Array,
    least_error: Array,
) -> Bool[Array, " T"]:
    """Whether a step or the error is below its limit, at each of one run's records."""
    model, records, alphas = jax.lax.stop_gradient((model, records, alphas))

    def at(record: Records, alpha: Array) -> Array:
        now = model.at(alpha)
        signal, error = _mean_square_of_a(model, record.states(), alpha), abs(record.error)
        size = jnp.max(record.Q)
        # If both are tiny then the run is converging, and ⟨a²⟩ is of the order of its error.
        larger = jnp.maximum(signal, error)
        signal = jnp.where(larger < _LEAST_KNOWN * size, error, signal)
        others = (getattr(now, name) for name in now.traits().extra_rates)
        steps = jnp.hstack([jnp.ravel(paced_eta(now, record.extras)), *others]) * jnp.sqrt(signal)
        # A step of exactly zero loses nothing.
        loses_steps = jnp.any((steps > 0) & (steps < least_step * jnp.sqrt(size)))
        return loses_steps | (larger < least_error * size)

    return jax.vmap(at)(jax.tree.map(lambda x: x.astype(float), records), alphas)


def _mean_square_of_a(model: AbstractModel, state: State, alpha: Array) -> Float[Array, ""]:
    """Roughly ⟨a²⟩, for the student whose steps are the largest."""
    fields = Fields(*model.shape, model.noises)
    normals = np.random.default_rng(0).normal(size=(fields.dimensions, _EXAMPLES))
    rule = Fixed(fields, normals, np.full(_EXAMPLES, 1 / _EXAMPLES), pieces=1)

    def of_task(view: State, _: Task) -> dict[str, Any]:
        squares = jnp.asarray(averages(model.at(alpha), view, alpha, rule).aa)
        return {"error": jnp.max(squares), "observables": {}}

    return measure(model, state, alpha, of_task)["error"]
