"""The mean step and the mean loss of any learner: from its formulas, or else by quadrature."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._averages.node_sets import Scattered
from .._averages.quadrature import factor
from .._jax.products import diagonal
from . import step_averages
from .authorship import keeps_default, overrides
from .bands import Tracked
from .details import details_of
from .optimizer import signal_of
from .orders import integrands, takes_points
from .parts import Surroundings
from .state import State
from .step import Averages, MeanStep, Nodes, inputs_of, unweighted
from .world import World, shares_of

# Points in each cluster for the covariance of a step. A smooth step on many clusters needs fewer.
_SOBOL_POINTS, _FEWER_POINTS, _MANY_CLUSTERS = 2**15, 2**12, 2
# C⁻¹ loses too many digits if the other fields explain all but this share of a field's variance.
_INDEPENDENT = 1e-6


def mean_loss_of(model: Any, view: State, alpha: Any) -> Float[Array, ""]:
    if "loss" in integrands(model):
        return step_averages.mean_loss(model, view, alpha)
    return details_of(model)._exact_loss(view, alpha)


def mean_step_of(model: Any, view: State, alpha: Any) -> MeanStep:
    """The mean step for one task. A built-in learner's formulas give its G directly. Otherwise G is
    solved from ax = G C, or comes from a quadrature of `step` where C is nearly singular.
    """
    can_average = "step" in integrands(model)
    if not can_average and not overrides(model, "averages"):
        return details_of(model)._exact_step(view, alpha)
    ax, c, aa, extras = Averages(*model.averages(view, alpha))
    C, on_means = view.covariance, None
    if view._C is not None and not keeps_default(model, "inputs"):
        unknown = jnp.where(jnp.any(inputs_of(model, alpha).means), jnp.nan, 0) * view.R
        on_means = step_averages.on_means(model, view, alpha) if can_average else unknown
        ax -= unweighted(on_means, view)
    pivots = jnp.diagonal(factor(jax.lax.stop_gradient(C))) ** 2
    regular = jnp.all(pivots > _INDEPENDENT * (jnp.diagonal(C) + 1e-6))

    def solved() -> Array:
        return jnp.linalg.solve(jnp.where(regular, C, jnp.eye(len(C))), ax.T).T

    def by_quadrature() -> Array:
        return step_averages.coefficients(model, view, alpha) if can_average else ax * jnp.nan

    return MeanStep(jax.lax.cond(regular, solved, by_quadrature), c, aa, extras, on_means)


def nodes_of(model: Any, view: State, alpha: Any) -> Nodes:
    """Weighted examples that give the covariance of a step, and its derivatives."""
    if (exact := details_of(model)._exact_nodes(view, alpha)) is not None:
        return exact
    if sum(model.shape) + model.noises <= 2 and not takes_points(model, view):
        rule = step_averages.rule_of(model, view)
    else:
        is_smooth, clusters = step_averages.is_smooth(model, view), len(inputs_of(model).priors)
        points = _FEWER_POINTS if is_smooth and clusters > _MANY_CLUSTERS else _SOBOL_POINTS
        rule = Scattered(points, is_smooth=is_smooth)
    return details_of(model)._reweighted(step_averages.all_nodes(model, view, alpha, rule), alpha)


def mean_loss(now: Any, world: World, state: Tracked, alpha: Any) -> Float[Array, ""]:
    """The loss that the learner expects to observe in that state, over all tasks."""
    students = world.rows_of(state, world.layout.learning)
    return world.mean(world.each_task(lambda view, _: mean_loss_of(now, view, alpha), students))


def squares_of(now: Any, aa: Array | None) -> Float[Array, "K bands"]:
    """The mean of (aξ − cW)² over each band's coordinates for N → ∞, from ⟨v a aᵀ⟩."""
    if aa is None:
        raise ValueError(
            f"{now.optimizer} divides by the size of the steps, which is in the η² term; it cannot "
            "be combined with small_eta=True, or with averages that have no aa"
        )
    return diagonal(jnp.asarray(aa))[:, None] * shares_of(now).variances


def mean_signal(now: Any, world: World, state: Tracked, alpha: Any) -> Array:
    """The mean of what the optimiser's numbers follow, over all tasks."""
    if signal_of(now) == "loss":
        return mean_loss(now, world, state, alpha)

    def of_task(view: State, _: Any) -> Array:
        return squares_of(now, Averages(*now.averages(view, alpha)).aa)

    return world.mean(world.each_task(of_task, world.rows_of(state, world.layout.learning)))


def surroundings(now: Any, world: World, state: Callable[[], Tracked], alpha: Any) -> Surroundings:
    """What the drift may look at. `state` is called only if it does."""

    def error(R: Array) -> Array:
        moved = Tracked.of(R, (current := state()).Q, current.extras)
        students = world.rows_of(moved, world.layout.predicting)
        return world.mean(world.each_task(lambda view, _: now.error(view, alpha), students))

    return Surroundings(world.layout.frame, state, error)
