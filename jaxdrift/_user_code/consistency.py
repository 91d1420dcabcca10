"""Checks that the theory of a user's learner averages the same step that its runs take."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._averages.node_sets import Scattered
from .._base.checks import is_traced
from .._core import step_averages
from .._core.authorship import keeps_default, overrides
from .._core.orders import integrands
from .._core.state import show
from .._core.step import Averages
from .borders import check_borders
from .trials import Trial, try_once

# Sobol's points come in blocks that are each evenly spread. Their scatter gives the error.
_BLOCKS, _POINTS = 16, 2**16
_STANDARD_ERRORS = 6
# The relative tolerance, since closed forms may themselves hold a quadrature.
_RELATIVE = 1e-3
# A tolerance for events too rare for the points to hit, as a share of an average's largest entry.
_UNSEEN = 1e-4


def check_theory(model: Any, varied: Collection[str]) -> None:
    classes = type(model).__mro__
    below_averages = classes[: next(i for i, x in enumerate(classes) if "averages" in vars(x))]
    for method in () if keeps_default(model, "averages") else ("step", "target", "inputs"):
        if overrides(model, method) and any(method in vars(kind) for kind in below_averages):
            raise TypeError(
                f"{type(model).__name__} changes {method} but inherits closed-form averages for "
                "another; define averages too, or write "
                "averages = jaxdrift.AbstractModel.averages in the class"
            )
    if overrides(model, "averages"):
        try_once(_compare_averages, model)
    if integrands(model):
        try_once(check_borders, model, varied)


def _compare_averages(trial: Trial) -> None:
    closed, blocks = _closed_averages(trial), _sampled_averages(trial)
    stated = closed._asdict() | (closed.extras or {})
    for part, samples in (blocks._asdict() | blocks.extras).items():
        value = stated.get(part, 0)
        if part != "extras" and value is not None and _differs(value, samples):
            raise ValueError(
                f"{type(trial.now).__name__}.averages gives {part} = {show(value)}, but the "
                f"average of its step is {show(samples.mean(axis=0))}. It was tried as "
                f"{trial.now} at {trial.state}"
            )


def _differs(value: Any, blocks: Any) -> bool:
    """Whether any entry differs from the mean of the blocks by more than that mean's error."""
    if is_traced(value, blocks):
        return False
    blocks = np.asarray(blocks)
    mean, stderr = blocks.mean(axis=0), blocks.std(axis=0, ddof=1) / len(blocks) ** 0.5
    allowed = _STANDARD_ERRORS * stderr + _RELATIVE * abs(mean) + _UNSEEN * abs(blocks).max()
    return bool(np.any(abs(np.asarray(value) - mean) > allowed + 1e-9))


@jax.jit
def _closed_averages(trial: Trial) -> Averages:
    return Averages(*trial.now.averages(trial.state, trial.alpha))


@jax.jit
def _sampled_averages(trial: Trial) -> Averages:
    """The averages of the step over each block of points, along a first axis."""

    def block(index: Any) -> Averages:
        averages = step_averages.averages(*trial, Scattered(_POINTS, _BLOCKS), index)
        return jax.tree.map(lambda x: _BLOCKS * x, averages)

    return jax.lax.map(block, jnp.arange(_BLOCKS))
