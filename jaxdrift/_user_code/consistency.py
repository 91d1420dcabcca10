"""Checks that the theory of a user's learner averages the same step that its runs take."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._averages.node_sets import Scattered
from .._base.checks import is_traced
from .._core import step_averages
from .._core.authorship import STEP_METHODS, is_current, keeps_default, overrides
from .._core.functions import traced_shape
from .._core.means import averages_of, mean_loss_of
from .._core.orders import closed_form, integrands, states_mean_loss
from .._core.state import show
from .._core.step import Averages, Learner, MeanStep, needs_loss, step_of
from .._core.step_averages import check_affordable
from .borders import check_borders
from .trials import Trial, try_once

# Sobol's points come in blocks that are each evenly spread. Their scatter gives the error.
_BLOCKS, _POINTS = 16, 2**16
_STANDARD_ERRORS = 6
# The relative tolerance, since closed forms may themselves hold a quadrature.
_RELATIVE = 1e-3
# The relative tolerance for the nodes of `fluctuations`, which may be quasi-random points.
_RELATIVE_FOR_NODES = 1e-2
# A tolerance for events too rare for the points to hit, as a share of an average's largest entry.
_UNSEEN = 1e-4
_ROUNDING = 1e-9  # the absolute tolerance, for an average that is zero


def check_theory(model: Learner, varied: Collection[str]) -> None:
    """Compares each formula that the user has written with samples of what it averages."""
    form = closed_form(model)
    if form is None:
        _check_needs_no_formulas(model)
    if form and overrides(model, form):
        try_once(_compare_averages, model)
    if needs_loss(model) and states_mean_loss(model) and overrides(model, "mean_loss"):
        try_once(_compare_mean_loss, model)
    if overrides(model, "step_nodes"):
        try_once(_compare_nodes, model)
    if integrands(model):
        check_affordable(model)
        try_once(check_borders, model, varied)


def _check_needs_no_formulas(model: Learner) -> None:
    """Refuses a subclass for which a quadrature cannot stand in for the formulas that it lost."""
    name = type(model).__name__
    if model.traits().why_no_runs:
        raise TypeError(
            f"the flow of {model} is not the mean of its step, as with small_eta=True, and {name} "
            "has changed what the inherited closed forms average; define mean_step too"
        )
    inherits_error = not overrides(model, "error") and not keeps_default(model, "error")
    is_restated = any(
        is_current(model, method, STEP_METHODS) for method in ("averages", "mean_step")
    )
    if overrides(model, "target") and inherits_error and not is_restated:
        raise TypeError(
            f"{name} changes target but inherits a closed form for the error of another; define "
            "error too. Write error = jaxdrift.AbstractModel.error in the class for the mean loss, "
            "or name the inherited one in that way if it still holds"
        )


def _compare_averages(trial: Trial) -> None:
    method = closed_form(trial.now)
    if method == "mean_step":
        _check_mean_step_shapes(trial)
    _compare_with_samples(f"{method} gives", _closed_averages(trial), trial)


def _check_mean_step_shapes(trial: Trial) -> None:
    """Broadcasting would let a wrong shape agree with the samples, and fail in another world."""
    (K, M), name = trial.now.shape, type(trial.now).__name__
    must = f"{name}.mean_step must be a method that"
    found = traced_shape(must, trial.now.mean_step, trial.state, trial.alpha, array=False)
    if not isinstance(found, MeanStep):
        raise TypeError(f"{name}.mean_step must return a jaxdrift.MeanStep, got {found!r}")
    allowed = {"G": [(K, K + M)], "c": [(K,), (K, K)], "aa": [(K, K), None]}
    allowed["on_means"] = [(K, M), None]
    for part, shapes in allowed.items():
        value = getattr(found, part)
        if (shape := value if value is None else getattr(value, "shape", "a list")) not in shapes:
            raise ValueError(
                f"{name}.mean_step must give {part} as an array of shape {shapes[0]}, got {shape}"
            )


def _compare_nodes(trial: Trial) -> None:
    _compare_with_samples("step_nodes give", _averages_at_nodes(trial), trial, _RELATIVE_FOR_NODES)


def _compare_with_samples(
    source: str, averages: Averages, trial: Trial, relative: float = _RELATIVE
) -> None:
    blocks, stated = _sampled_averages(trial), averages._asdict() | (averages.extras or {})
    for part, samples in (blocks._asdict() | blocks.extras).items():
        value = stated.get(part, 0)
        if part != "extras" and value is not None and _differs(value, samples, relative):
            raise ValueError(
                f"{type(trial.now).__name__}.{source} {part} = {show(value)}, but the "
                f"average of its step is {show(samples.mean(axis=0))}. It was tried as "
                f"{trial.now} at {trial.state}"
            )


def _compare_mean_loss(trial: Trial) -> None:
    value, samples = _stated_and_sampled_loss(trial)
    if np.shape(value) or _differs(value, samples, _RELATIVE):
        raise ValueError(
            f"{type(trial.now).__name__}.mean_loss gives {show(value)}, but the average of its "
            f"loss is {show(samples.mean())}. It was tried as {trial.now} at {trial.state}"
        )


def _differs(value: ArrayLike, blocks: ArrayLike, relative: float) -> bool:
    """Whether any entry differs from the mean of the blocks by more than that mean's error."""
    if is_traced(value, blocks):
        return False
    blocks = np.asarray(blocks)
    mean, stderr = blocks.mean(axis=0), blocks.std(axis=0, ddof=1) / len(blocks) ** 0.5
    allowed = _STANDARD_ERRORS * stderr + relative * abs(mean) + _UNSEEN * abs(blocks).max()
    return not np.all(abs(np.asarray(value) - mean) <= allowed + _ROUNDING)


@jax.jit
def _closed_averages(trial: Trial) -> Averages:
    return averages_of(*trial)


@jax.jit
def _averages_at_nodes(trial: Trial) -> Averages:
    weights, examples, variances = trial.now.step_nodes(trial.state, trial.alpha)
    steps = jax.vmap(lambda x: step_of(trial.now, x, trial.state, trial.alpha))(examples)
    c, extras = jax.tree.map(lambda x: jnp.tensordot(weights, x, 1), (steps.c, steps.extras))
    weighted = weights * steps.a.T
    ax = weighted @ jnp.hstack([examples.h, examples.b])
    return Averages(ax, c, variances * weighted @ steps.a, extras)


@jax.jit
def _stated_and_sampled_loss(trial: Trial) -> tuple[Array, Array]:
    def block(index: Array) -> Array:
        return _BLOCKS * step_averages.mean_loss(*trial, Scattered(_POINTS, _BLOCKS), index)

    return mean_loss_of(*trial), jax.lax.map(block, jnp.arange(_BLOCKS))


@jax.jit
def _sampled_averages(trial: Trial) -> Averages:
    """The averages of the step over each block of points, along a first axis."""

    def block(index: Array) -> Averages:
        averages = step_averages.averages(*trial, Scattered(_POINTS, _BLOCKS), index)
        return jax.tree.map(lambda x: _BLOCKS * x, averages)

    return jax.lax.map(block, jnp.arange(_BLOCKS))
