"""One long descent in many numbers, for which neither a scan nor a Hessian can be afforded."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import may_be_traced
from .._base.progress import progress_bar
from .._core.configured import is_valid
from .._core.model import AbstractModel
from .._jax.program import HostProgram
from .._results.status import Status, first_of
from .box import LARGEST, Box
from .descent import (
    TRIALS_PER_STEP,
    Effort,
    Progress,
    begin_descent,
    continue_descent,
    is_falling,
    is_steep,
)
from .search import Found, Objective

_TRIALS = 10  # trials between updates of the progress bar and checks for Ctrl-C
_UNFINISHED = 1e-3  # share of the objective, by which it may fall in the last tenth of the steps


def train(
    objective: Objective, model: AbstractModel, box: Box, max_steps: int, show: bool | None
) -> Found:
    effort = Effort(max_steps, memory=60, tolerance=1e-9, window=100, floor=0.0)
    progress = _begin(model, box, effort)
    if may_be_traced(objective, model, box):
        progress = _continue(
            objective, model, box, effort, progress, np.int64(TRIALS_PER_STEP * max_steps)
        )
        return _conclude(model, box, progress)
    with progress_bar(f"optimising {len(box.low):,} numbers", max_steps, show) as tick:
        while progress.goes_on:
            before = int(progress.steps)
            progress = _continue(objective, model, box, effort, progress, np.int64(_TRIALS))
            tick(int(progress.steps) - before)
    return _conclude(model, box, progress)


@HostProgram
def _begin(model: AbstractModel, box: Box, effort: Effort) -> Progress:
    return begin_descent(box, box.coordinates(box.read(model)), effort)


@HostProgram
def _continue(
    objective: Objective,
    model: AbstractModel,
    box: Box,
    effort: Effort,
    progress: Progress,
    trials: Array,
) -> Progress:
    return continue_descent(lambda x: objective(box.write(model, x)), box, progress, effort, trials)


@HostProgram
def _conclude(model: AbstractModel, box: Box, progress: Progress) -> Found:
    best, at = progress.at, box.values(progress.at.u)
    # The descent may also have spent its trials on steps that were too long.
    is_spent = progress.trials >= TRIALS_PER_STEP * len(best.path)
    unfinished = is_falling(best, _UNFINISHED) | progress.is_at_an_edge | is_spent
    unfinished |= is_steep(best, jnp.max(progress.slopes))
    # A start without any slope may as well be a maximum.
    unfinished |= (progress.steps == 1) & jnp.all(progress.gradient == 0)
    code = first_of(
        (~is_valid(model) | ~box.is_valid(model), Status.invalid_input),
        (~jnp.isfinite(best.value) | jnp.any(abs(at) >= LARGEST), Status.diverged),
        (unfinished, Status.not_converged),
    )
    return Found(at, best.value, None, None, best.history(box), code)
