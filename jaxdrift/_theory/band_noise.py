"""What drives the fluctuations under a spectrum, where each band's overlaps have their own.

Each source changes the point linearly in a few random numbers, whose covariance is known.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._core.bands import Bands, combined, spread
from .._core.flow import drift_rate, learnt_in_bands
from .._core.learning import respond
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.state import State, gram_of, of_bands, with_bands
from .._core.step import Example
from .._core.world import Task, World, diffusing_rows, shares_of
from .._products import gram, transposed
from .chart import Chart, Point
from .noise import Matrix, regressed, total_covariance

Grams = Float[Array, "n n bands"]


def diffusion(now: AbstractModel, chart: Chart, x: Point, alpha: Any) -> Matrix:
    """The covariance of N times one step, over the task, the input and the drift."""
    state, world = chart.state(x), World.of(now)

    def of_task(view: State, task: Task) -> tuple[Point, Matrix]:
        return _of_input(now, chart, state, view, task, alpha)

    total = total_covariance(world, state, of_task)
    if (fresh := drift_rate(now, world, state, alpha).fresh) is None:
        return total
    return total + fresh * _of_fresh_vectors(now, chart, state, diffusing_rows(now), 1)


def of_switch(now: AbstractModel, chart: Chart, state: State, move: Move) -> Matrix:
    """N times what it adds to the covariance. The lengths of its fresh vectors count too."""
    shares, frame = shares_of(now), chart.layout.frame

    def change(w: Grams) -> Point:
        dT = move.fresh * (w - jnp.sum(w, -1, keepdims=True) * shares.teacher)
        return _point(chart, state, T=dT)

    lengths = _of_wishart(change, shares.teacher * np.eye(frame)[..., None], shares.fractions)
    return lengths + move.fresh * _of_fresh_vectors(now, chart, state, frame, 1 + move.own)


def of_orientation(now: AbstractModel, chart: Chart, state: State) -> Matrix:
    """N times the covariance of a start whose vectors are Gram–Schmidt of Gaussian ones."""
    shares, R, rows = shares_of(now), state.R, len(state.R)
    outside = spread(jnp.zeros_like(R), state.Q - gram(R), shares).whole(shares)

    def change(w: Grams) -> Point:
        """The vectors are the rows' parts X outside the frame, and the frame E."""
        total = jnp.sum(w, -1, keepdims=True)
        # X loses its overlap with E, and then both get their Gram matrices back.
        dS = w[:rows, :rows] - total[:rows, :rows] * shares.fractions
        dT = w[rows:, rows:] - total[rows:, rows:] * shares.teacher
        dX = Bands(w[:rows, rows:] - total[:rows, rows:] * shares.teacher, dS, dT)
        return _point(chart, state, **dX.shifted(R, shares)._asdict())

    return _of_wishart(change, outside, shares.fractions)


def _of_input(
    now: AbstractModel, chart: Chart, state: State, view: State, task: Task, alpha: Any
) -> tuple[Point, Matrix]:
    """The mean and the covariance of a step on one task's examples."""
    world, shares, K = World.of(now), shares_of(now), chart.layout.K
    assert state._bands
    whole, means = state._bands.whole(shares), now.mixture(alpha).means
    teachers = combined(task.A, whole[world.layout.rows :])
    # The fields of all tracked vectors in each band, regressed on (h, b).
    shared = shares.variances * jnp.concatenate([whole[world.layout.learning], teachers])
    regression = regressed(view.covariance, shared.reshape(len(shared), -1)).reshape(shared.shape)

    def products(example: Example, variance: Array) -> tuple[Any, ...]:
        (a, c, extras), mean = respond(now, example, view, alpha), means[example.label]
        centred = jnp.concatenate([example.h, example.b]) - mean @ gram_of(view)[K:]
        return a[:, None] * centred, a[:, None] * mean, c, variance * a[:, None] * a, extras

    def of_ax(ax: Array, c: Array, aa: Array | None, extras: Any) -> Point:
        return chart.point(of_bands(learnt_in_bands(now, state, ax, c, aa), extras))

    weights, examples, variances = now.nodes(view, alpha)
    each = jax.vmap(products, out_axes=-1)(examples, variances)
    average = jax.tree.map(lambda x: x @ weights, each)
    mean, rebuild = ravel_pytree(average)

    def change(flat: Array) -> Point:
        on_fields, on_means, c, aa, extras = rebuild(flat)
        ax = combined(on_fields, regression) + combined(on_means, teachers)
        return of_ax(ax, c, aa, world.for_head(task, extras))

    apart = jnp.vstack([x.reshape(-1, len(weights)) for x in jax.tree.leaves(each)]) - mean[:, None]
    slopes, none = jax.jacfwd(change)(mean), jax.tree.map(jnp.zeros_like, state.extras)
    covariance = slopes @ ((apart * weights) @ apart.T) @ slopes.T

    # What the regression leaves of those fields is independent of the step.
    in_ax = jax.jacfwd(of_ax)(jnp.zeros((K, *whole.shape[1:])), jnp.zeros(K), None, none)
    weighted = jnp.einsum("kl,mlys->mkys", average[3], in_ax)
    covariance += jnp.einsum("nkys,yzs,mkzs->nm", in_ax, shares.variances * whole, weighted)
    known = jnp.einsum("nkys,fys->nkf", in_ax, shared)
    return change(mean), covariance - jnp.einsum("nkf,fzs,mkzs->nm", known, regression, weighted)


def _of_fresh_vectors(now: Any, chart: Chart, state: State, count: int, cosine: Any) -> Matrix:
    """If each of the frame's first rows is scaled by that cosine, and gains a fresh unit vector."""
    shares, (rows, frame) = shares_of(now), state.R.shape
    assert state._bands
    whole = state._bands.whole(shares)

    def change(overlaps: Float[Array, "count n bands"]) -> Point:
        """From those of Gaussian vectors, before they lose their parts along the frame."""
        overlaps -= combined(jnp.sum(overlaps[:, rows:], -1), whole[rows:])
        overlaps = jnp.pad(overlaps, ((0, frame - count), (0, 0), (0, 0)))
        half = cosine * overlaps[:, rows:]
        return _point(chart, state, R=transposed(overlaps[:, :rows]), T=half + transposed(half))

    slopes = jax.jacfwd(change)(jnp.zeros((count, *whole.shape[1:])))
    return jnp.einsum(
        "nuys,yzs,muzs->nm", slopes, shares.teacher / shares.fractions * whole, slopes
    )


def _of_wishart(change: Callable[[Grams], Point], means: Grams, fractions: Array) -> Matrix:
    """For the deviations of the Gram matrices of Gaussian vectors from those means."""
    slopes = jax.jacfwd(lambda w: change((w + transposed(w)) / 2))(jnp.zeros_like(means))
    return 2 * jnp.einsum("nabs,acs,bds,mcds->nm", slopes, means / fractions, means, slopes)


def _point(chart: Chart, state: State, **changes: Array) -> Point:
    """The change of the point if only those of the bands' overlaps change."""
    none = jax.tree.map(jnp.zeros_like, state)
    assert none._bands
    return chart.point(with_bands(none, none._bands._replace(**changes)))
