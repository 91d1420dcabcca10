"""The covariance of N times one step, which drives the fluctuations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.flow import drift_rate, learnt
from .._core.learning import respond
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.state import State, of_rows
from .._core.step import Example
from .._core.world import Task, World, diffusing_rows
from .._products import gram
from .chart import Chart, Point

Matrix = Float[Array, "n n"]

_RIDGE = 1e-12  # of the fields' total variance, so that a singular covariance can be solved


def diffusion(now: AbstractModel, chart: Chart, x: Point, alpha: Any) -> Matrix:
    """Over the task, the input and the drift."""
    state, world = chart.state(x), World.of(now)

    def of_task(view: State, task: Task) -> tuple[Point, Matrix]:
        weights, examples, variances = now.nodes(view, alpha)
        hidden = _hidden_fields(world, view, state, task) if world.has_hidden else None

        def change(example: Example, variance: Array) -> tuple[Point, Array]:
            a, c, extras = respond(now, example, view, alpha)
            fields, aa = jnp.concatenate([example.h, example.b]), variance * a[:, None] * a
            fields = fields if hidden is None else fields @ hidden.regression
            dR, dQ = learnt(now, state, a[:, None] * fields, c, aa)
            return chart.point(of_rows(dR, dQ, world.for_head(task, extras))), aa

        changes, aa = jax.vmap(change, out_axes=-1)(examples, variances)
        mean = changes @ weights
        covariance = ((changes - mean[:, None]) * weights) @ (changes - mean[:, None]).T
        if hidden is not None:
            slopes = _slopes_in_ax(now, chart, state)
            covariance += jnp.einsum("nky,kl,yz,mlz->nm", slopes, aa @ weights, hidden.left, slopes)
        return mean, covariance

    total = total_covariance(world, state, of_task)
    move = drift_rate(now, world, state, alpha)
    return total + of_fresh_noise(chart, state, move, diffusing_rows(now))


def total_covariance(
    world: World, state: State, of_task: Callable[[State, Task], tuple[Point, Matrix]]
) -> Matrix:
    """That of a step on any task, from its mean and its covariance on each."""
    learning = world.rows_of(state, world.layout.learning)
    means, covariances = world.each_task(of_task, learning, in_turn=True)
    apart = means - world.mean(means)
    return world.mean(covariances + apart[:, :, None] * apart[:, None])


def of_fresh_noise(chart: Chart, state: State, move: Move, rows: int) -> Any:
    """If the frame's first rows take that move."""
    if move.fresh is None:
        return 0
    diffusing = np.diag(np.arange(chart.layout.frame) < rows)
    between_Rs = jnp.kron(move.fresh * (state.Q - gram(state.R)), diffusing)
    return jnp.pad(between_Rs, (0, int(np.sum(~chart.is_R))))


class _HiddenFields(NamedTuple):
    """Those of all tracked vectors: their regression on (h, b), and the covariance that is left."""

    regression: Array
    left: Array


def _hidden_fields(world: World, view: State, state: State, task: Task) -> _HiddenFields:
    layout, C = world.layout, view.covariance
    among = jnp.block([[state.Q, state.R], [state.R.T, np.eye(layout.frame)]])
    shared = jnp.vstack([among[layout.learning], task.A @ among[layout.rows :]])
    regression = regressed(C, shared)
    return _HiddenFields(regression, among - shared.T @ regression)


def regressed(C: Array, shared: Array) -> Array:
    """The coefficients on fields of the covariance C, of others that share these with them."""
    return jnp.linalg.solve(C + _RIDGE * jnp.trace(C) * np.eye(len(C)), shared)


def _slopes_in_ax(now: AbstractModel, chart: Chart, state: State) -> Float[Array, "n K vectors"]:
    """A step's change is linear in the products of its a with the fields of all tracked vectors."""
    layout, none = chart.layout, jax.tree.map(jnp.zeros_like, state.extras)

    def change(ax: Array) -> Point:
        return chart.point(of_rows(*learnt(now, state, ax, jnp.zeros(layout.K), None), none))

    return jax.jacfwd(change)(jnp.zeros((layout.K, layout.tracked)))
