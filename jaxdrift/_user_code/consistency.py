"""Checks that the theory of a user's learner is that of its own step, which the runs take."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._averages.node_sets import Scattered
from .._checks import is_traced, warn
from .._core import step_averages
from .._core.fields import without_parts
from .._core.flow import flow_from
from .._core.state import State, show
from .._core.step import Averages
from .borders import check_borders
from .reading import overrides
from .trials import Trial, try_once

# Sobol's points come in blocks that are each evenly spread. Their scatter gives the error.
_BLOCKS, _POINTS = 16, 2**16
_STANDARD_ERRORS = 6
# Closed forms may hold a quadrature of their own.
_RELATIVE = 1e-3
# Of a part's largest entry: an average over events that are too rare for the points.
_UNSEEN = 1e-4
# A flow may differ from the inherited one by this many times that one's own error.
_MARGIN = 10


class _AnotherFlow(ValueError):
    """A model's flow is not the mean of its steps."""


def check_theory(model: Any, varied: Collection[str]) -> None:
    try:
        check_flow(model)
    except _AnotherFlow as error:
        warn(f"{error}. This result is that of the flow, which no runs follow")
    classes = type(model).__mro__
    owners = [i for i, kind in enumerate(classes) if "averages" in vars(kind)]
    if type(model).averages is classes[owners[-1]].averages:
        if not overrides(model, "flow"):
            try_once(check_borders, model, varied)
        return
    for method in "step", "learn", "target", "inputs", "mixture":
        if any(method in vars(kind) for kind in classes[: owners[0]]):
            raise TypeError(
                f"{type(model).__name__} changes {method} but inherits closed-form averages for "
                "another; define averages too, or write "
                "averages = jaxdrift.AbstractModel.averages in the class"
            )
    if overrides(model, "averages"):
        try_once(_compare_averages, model)
    if model._integrands():
        try_once(check_borders, model, varied)


def check_flow(model: Any) -> None:
    """Raises if the model has a flow of its own that its runs do not follow."""
    if overrides(model, "flow"):
        try_once(_compare_flows, without_parts(model))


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


def _compare_flows(trial: Trial) -> None:
    flows = [{"R": x.R, "Q": x.Q, **x.extras} for x in _flows(trial)]
    if is_traced(flows):
        return
    stated, blocks, *inherited = flows
    for part, samples in blocks.items():
        value, expected = stated.get(part, 0), samples.mean(axis=0)
        differs = _differs(value, samples)
        if inherited:  # these show a difference that is too slight for the samples
            expected, finer = (flow[part] for flow in inherited)
            differs |= abs(value - expected).max() > _MARGIN * abs(finer - expected).max() + 1e-9
        if differs:
            raise _AnotherFlow(
                f"{type(trial.now).__name__}.flow gives d{part}/dα = {show(value)}, but its step "
                f"gives {show(expected)} at {trial.state}; state the change in step, which both "
                "the theory and the runs take, and any closed forms in averages"
            )


def _differs(value: Any, blocks: Any) -> bool:
    """Whether any entry is further from the mean of the blocks than that mean is in doubt."""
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


@jax.jit
def _flows(trial: Trial) -> list[State]:
    """The model's own; that of each block of steps; and the inherited one, at two resolutions."""
    now, state, alpha = trial
    sampled = jax.vmap(lambda block: flow_from(now, block, state, alpha))(_sampled_averages(trial))
    both = [now, now._refined(state)] if _can_inherit(now._refined(state)) else []
    inherited = [
        flow_from(one, Averages(*one.averages(state, alpha)), state, alpha) for one in both
    ]
    return [now.flow(state, alpha), sampled, *inherited]


def _can_inherit(model: Any) -> bool:
    """Whether the flow that it would inherit can be worked out, and more finely than by samples."""
    if "learn" not in model._integrands():
        return True
    return step_averages.is_affordable(model) and not model._takes_points(model.start())
