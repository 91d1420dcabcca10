"""The mean step and the mean loss of any learner: from its formulas, or else by quadrature."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._averages.quadrature import factor
from .._jax.products import diagonal
from . import step_averages
from .authorship import keeps_default
from .bands import Tracked
from .optimizer import signal_of
from .orders import closed_form, integrands, states_mean_loss
from .parts import Surroundings
from .state import State, weighted_covariance_of
from .step import Averages, Learner, MeanStep, inputs_of, unweighted_part
from .world import World, shares_of

# C⁻¹ loses too many digits if the other fields explain all but this share of a field's variance.
_INDEPENDENT = 1e-6


def mean_loss_of(model: Learner, view: State, alpha: ArrayLike) -> Float[Array, ""]:
    if states_mean_loss(model):
        return jnp.asarray(model.mean_loss(view, alpha))
    return step_averages.default_mean_loss(model, view, alpha)


def averages_of(model: Learner, view: State, alpha: ArrayLike) -> Averages:
    """The averages of the step for one task, which are all that R and Q need."""
    if closed_form(model) == "mean_step":
        return mean_step_of(model, view, alpha).averages(view)
    return _stated_or_summed(model, view, alpha)


def mean_step_of(model: Learner, view: State, alpha: ArrayLike) -> MeanStep:
    """The mean step for one task, which serves any further vectors too."""
    if closed_form(model) != "mean_step":
        return solve_mean_step(model, view, alpha)
    return model.mean_step(view, alpha)


def _stated_or_summed(model: Learner, view: State, alpha: ArrayLike) -> Averages:
    if closed_form(model) == "averages":
        return Averages(*model.averages(view, alpha))
    return step_averages.default_averages(model, view, alpha)


def solve_mean_step(model: Learner, view: State, alpha: ArrayLike) -> MeanStep:
    """The mean step of a learner that does not state it. G is solved from ax = G C, or comes from a
    quadrature of `step` where C is nearly singular.
    """
    can_average = closed_form(model) != "averages" or "step" in integrands(model)
    ax, c, aa, extras = _stated_or_summed(model, view, alpha)
    C, on_means = view.covariance, None
    if weighted_covariance_of(view) is not None and not keeps_default(model, "inputs"):
        unknown = jnp.where(jnp.any(inputs_of(model, alpha).means), jnp.nan, 0) * view.R
        on_means = step_averages.on_means(model, view, alpha) if can_average else unknown
        ax -= unweighted_part(on_means, view)
    pivots = jnp.diagonal(factor(jax.lax.stop_gradient(C))) ** 2
    regular = jnp.all(pivots > _INDEPENDENT * (jnp.diagonal(C) + _INDEPENDENT))

    def solved() -> Array:
        return jnp.linalg.solve(jnp.where(regular, C, jnp.eye(len(C))), ax.T).T

    def by_quadrature() -> Array:
        return step_averages.coefficients(model, view, alpha) if can_average else ax * jnp.nan

    return MeanStep(jax.lax.cond(regular, solved, by_quadrature), c, aa, extras, on_means)


def mean_loss(now: Learner, world: World, state: Tracked, alpha: ArrayLike) -> Float[Array, ""]:
    """The loss that the learner expects to observe in that state, over all tasks."""
    students = world.rows_of(state, world.layout.learning)
    return world.mean(world.each_task(lambda view, _: mean_loss_of(now, view, alpha), students))


def squares_of(now: Learner, aa: Array | None) -> Float[Array, "K bands"]:
    """The mean of (aξ − cW)² over each band's coordinates for N → ∞, from ⟨v a aᵀ⟩."""
    if aa is None:
        raise ValueError(
            f"{now.optimizer} divides by the size of the steps, which is in the η² term; it cannot "
            "be combined with small_eta=True, or with averages that have no aa"
        )
    return diagonal(jnp.asarray(aa))[:, None] * shares_of(now).variances


def mean_signal(now: Learner, world: World, state: Tracked, alpha: ArrayLike) -> Array:
    """The mean of what the optimiser's numbers follow, over all tasks."""
    if signal_of(now) == "loss":
        return mean_loss(now, world, state, alpha)

    def of_task(view: State, _: object) -> Array:
        return squares_of(now, averages_of(now, view, alpha).aa)

    return world.mean(world.each_task(of_task, world.rows_of(state, world.layout.learning)))


def surroundings(
    now: Learner, world: World, state: Callable[[], Tracked], alpha: ArrayLike
) -> Surroundings:
    """What the drift may look at. `state` is called only if it does."""

    def error(R: Array) -> Array:
        moved = Tracked.of(R, (current := state()).Q, current.extras)
        students = world.rows_of(moved, world.layout.predicting)
        return world.mean(world.each_task(lambda view, _: now.error(view, alpha), students))

    return Surroundings(world.layout.frame, state, error)
