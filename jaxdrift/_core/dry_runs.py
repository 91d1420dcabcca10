"""Made-up examples and states on which a learner's step is traced, and what the trace shows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from .._jax.dataflow import sources_of
from .._jax.jaxprs import drop_unused, within
from .._jax.operations import may_bend
from .authorship import has_user_code
from .state import State, View, gram_of, with_covariance
from .step import Example, Learner, loss_of, needs_loss, step_of
from .world import World, has_spectrum


def trial_examples(model: Learner) -> Example:
    """Sixteen fixed random examples on which to try a step."""
    return Example(*map(jnp.asarray, _trial_examples(model)))


def _trial_examples(model: Learner) -> tuple[np.ndarray, ...]:
    (K, M), rng = model.shape, np.random.default_rng(0)
    h, b, noise = (2 * rng.normal(size=(16, n)) for n in (K, M, model.noises))
    return h, b, np.zeros(16, np.int32), noise


def trial_example(model: Learner) -> Example:
    return Example(*(jnp.asarray(x[0]) for x in _trial_examples(model)))


def largest_array(model: Learner) -> int:
    """The size of the largest array in a user's step, or 0 if the model has no user's code."""
    if not has_user_code(model):
        return 0

    def step(now: Learner) -> Any:
        return step_of(now, trial_example(now), as_a_view(now, now.start()), 0.0)

    equations = within(
        *drop_unused(jax.make_jaxpr(lambda model: step(model.at(0.0)))(model).jaxpr).eqns
    )
    arrays = (x.aval for equation in equations for x in (*equation.invars, *equation.outvars))
    return max((getattr(x, "size", 0) for x in arrays), default=0)


def as_a_view(now: Learner, state: State) -> State:
    """Adapts a state for orthonormal teachers and white inputs to the model's T and spectrum."""
    if now.teacher_overlaps is not None:
        world = World.of(now)
        R = state.R @ world.A[0, :, : world.layout.M].T
        state = View(State(R, state.Q, **state.extras), world.T)
    if not has_spectrum(now):
        return state
    # Any covariance will do, as long as it differs from the overlaps.
    K, M = state.R.shape
    deviations = np.repeat([0.9, 1.2], [K, M])
    return with_covariance(state, gram_of(state) * deviations[:, None] * deviations)


def step_and_loss(now: Learner, example: Example, state: State, alpha: ArrayLike) -> dict[str, Any]:
    """The learner's step for an example, and its loss if that is needed."""
    step = {"step": step_of(now, example, state, alpha)}
    return step | {"loss": loss_of(now, example, state, alpha)} if needs_loss(now) else step


class UseOfFields(NamedTuple):
    reads_b: bool
    is_smooth: bool  # whether no operation on the fields can make a jump or a kink


def use_of_fields(model: Learner) -> UseOfFields:
    """How the learner's step, and its loss if that is needed, depend on an example's fields."""
    now = model.at(0.0)
    state, found = as_a_view(now, now.start()), []
    trace = jax.make_jaxpr(lambda example: step_and_loss(now, example, state, jnp.zeros(())))
    jaxpr = drop_unused(trace(trial_example(now)).jaxpr)
    names = [*[()] * len(jaxpr.constvars), ["h"], ["b"], (), ["noise"]]
    outputs = sources_of(jaxpr, list(map(frozenset, names)), found, may_bend)
    return UseOfFields(any("b" in x for x in outputs), not any(sources for _, sources in found))
