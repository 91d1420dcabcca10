"""The covariance of N times one step, which drives the fluctuations.

Each source of noise changes the chart's point linearly in a few random numbers, whose covariance is
known: the example, the drift's fresh vectors, a switch, and the orientation of the start.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from .._core.bands import Bands, Tracked, combine_rows, flat, split_into_bands
from .._core.flow import drift_rate, learning_gains
from .._core.learning import respond
from .._core.means import squares_of
from .._core.model import AbstractModel
from .._core.moves import Move, fresh_variances
from .._core.optimizer import signal_of
from .._core.state import State, gram_of
from .._core.step import Example, inputs_of
from .._core.world import Task, World, diffusing_rows, shares_of
from .._jax.products import gram, transpose
from .chart import Chart, Point

Matrix = Float[Array, "n n"]
Grams = Float[Array, "n n bands"]

_FEW_ROWS = 12  # up to which XLA's product of two long matrices is slower than one row at a time
_RIDGE = 1e-12  # share of the fields' total variance, added to make their covariance invertible


def of_step(now: AbstractModel, chart: Chart, x: Point, alpha: ArrayLike) -> Matrix:
    """D, the covariance of N times one step, over the task, the input and the drift."""
    state, world = chart.state(x), World.of(now)
    means, covariances = world.each_task(
        lambda view, task: _of_input(now, chart, state, view, task, alpha),
        world.rows_of(state, world.layout.learning),
        in_turn=True,
    )
    apart = means - world.mean(means)
    of_examples = world.mean(covariances + apart[:, :, None] * apart[:, None])
    if not (count := diffusing_rows(now)):
        return of_examples
    fresh = fresh_variances(drift_rate(now, world, state, alpha), count, world.layout.frame)
    return of_examples + _of_fresh_vectors(now, chart, state, fresh[:count], 1)


def of_switch(now: AbstractModel, chart: Chart, state: Tracked, move: Move) -> Matrix:
    """N times what a switch adds to the covariance."""
    shares, frame = shares_of(now), chart.layout.frame
    added = _of_fresh_vectors(now, chart, state, jnp.full(frame, move.fresh), 1 + move.own)
    if not chart.frees_frame:
        return added

    def change(w: Grams) -> Point:
        """The effect of how the fresh vectors' lengths divide among the bands."""
        dT = move.fresh * (w - jnp.sum(w, -1, keepdims=True) * shares.teacher)
        return _point(chart, state, T=dT)

    means = shares.teacher * np.eye(frame)[..., None]
    return added + _of_wishart(change, means, shares.fractions)


def of_orientation(now: AbstractModel, chart: Chart, state: Tracked) -> Matrix:
    """N times the covariance of a start whose vectors are Gram–Schmidt of Gaussian ones."""
    shares, R, rows = shares_of(now), state.R, len(state.R)
    outside = split_into_bands(jnp.zeros_like(R), state.Q - gram(R), shares).whole(shares)

    def change(w: Grams) -> Point:
        """`w` perturbs the Gram matrices of the frame E and the rows' parts X outside it."""
        total = jnp.sum(w, -1, keepdims=True)
        # X loses its overlap with E, and then both get their Gram matrices back.
        dS = w[:rows, :rows] - total[:rows, :rows] * shares.fractions
        dT = w[rows:, rows:] - total[rows:, rows:] * shares.teacher
        dX = Bands(w[:rows, rows:] - total[:rows, rows:] * shares.teacher, dS, dT)
        return _point(chart, state, **dX.shifted(R, shares)._asdict())

    return _of_wishart(change, outside, shares.fractions)


class _Products(NamedTuple):
    """The numbers in which a step's change of the point is linear."""

    on_fields: Float[Array, "K K+M"]  # a times the fields
    on_means: Float[Array, "K M"] | None  # a times the cluster's mean, under a spectrum
    c: Float[Array, " K"]
    aa: Float[Array, "K K"]  # a aᵀ times the inputs' variance
    extras: dict[str, Array]


def _of_input(
    now: AbstractModel, chart: Chart, state: Tracked, view: State, task: Task, alpha: ArrayLike
) -> tuple[Point, Matrix]:
    """The mean and the covariance of a step on one task's examples."""
    world, shares, K = World.of(now), shares_of(now), chart.layout.K
    whole, means = state.bands.whole(shares), inputs_of(now, alpha).means
    teachers = combine_rows(task.A, whole[world.layout.rows :])
    # The fields of all tracked vectors in each band, regressed on (h, b). Without hidden overlaps
    # those are the same fields.
    shared = shares.variances * jnp.concatenate([whole[world.layout.learning], teachers])
    if world.has_hidden:
        ridge = _RIDGE * jnp.trace(view.covariance) * np.eye(len(shared))
        regression = jnp.linalg.solve(view.covariance + ridge, flat(shared)).reshape(shared.shape)
    else:
        regression = None

    def products(example: Example, variance: Array) -> _Products:
        a, c, extras = respond(now, example, view, alpha)
        fields, on_means = jnp.concatenate([example.h, example.b]), None
        if chart.layout.bands:  # the variances weight only the part outside the cluster's mean
            mean = means[example.label]
            fields, on_means = fields - mean @ gram_of(view)[K:], a[:, None] * mean
        return _Products(a[:, None] * fields, on_means, c, variance * a[:, None] * a, extras)

    def of_ax(ax: Array, c: Array, aa: Array | None, extras: dict[str, Array]) -> Point:
        if signal_of(now) == "squares" and aa is not None:
            extras = extras | now.optimizer.gains(state.extras, squares_of(now, aa))
        return chart.point(Tracked(learning_gains(now, state, ax, c, aa), extras))

    def change(numbers: _Products) -> Point:
        on_fields, on_means, c, aa, extras = numbers
        ax = on_fields[..., None] if regression is None else combine_rows(on_fields, regression)
        ax += 0 if on_means is None else combine_rows(on_means, teachers)
        return of_ax(ax, c, aa, world.for_head(task, extras))

    weights, examples, variances = now.step_nodes(view, alpha)
    each = jax.vmap(products, out_axes=-1)(examples, variances)
    mean, covariance = _moments(change, each, weights, len(chart.is_R))
    if regression is None:
        return mean, covariance

    # What the regression leaves of those fields is independent of the step.
    none = jax.tree.map(jnp.zeros_like, state.extras)
    in_ax = jax.jacfwd(of_ax)(jnp.zeros((K, *whole.shape[1:])), jnp.zeros(K), None, none)
    weighted = jnp.einsum("kl,mlys->mkys", each.aa @ weights, in_ax)
    covariance += jnp.einsum("nkys,yzs,mkzs->nm", in_ax, shares.variances * whole, weighted)
    known = jnp.einsum("nkys,fys->nkf", in_ax, shared)
    return mean, covariance - jnp.einsum("nkf,fzs,mkzs->nm", known, regression, weighted)


def _moments(
    linear: Callable[[_Products], Point], each: _Products, weights: Array, size: int
) -> tuple[Point, Matrix]:
    """The mean and covariance of a linear function of numbers that have the nodes as a last axis.

    The sums over the nodes take the numbers or the function's `size` values, whichever are fewer.
    """

    def of_rows(rows: Array) -> tuple[Array, Array]:
        apart = rows - (mean := rows @ weights)[:, None]
        if len(rows) > _FEW_ROWS:
            return mean, (apart * weights) @ apart.T
        apart = jax.lax.optimization_barrier(apart)
        return mean, jnp.stack([apart @ (row * weights) for row in apart])

    rows = [x.reshape(-1, len(weights)) for x in jax.tree.leaves(each)]
    if size <= sum(map(len, rows)):
        return of_rows(jax.vmap(linear, -1, -1)(each))
    mean, covariance = of_rows(jnp.vstack(rows))
    rebuild = ravel_pytree(jax.tree.map(lambda x: x[..., 0], each))[1]
    slopes = jax.jacfwd(lambda numbers: linear(rebuild(numbers)))(mean)
    return linear(rebuild(mean)), slopes @ covariance @ slopes.T


def _of_fresh_vectors(
    now: AbstractModel,
    chart: Chart,
    state: Tracked,
    fresh: Float[Array, " count"],
    cosine: Array | float,
) -> Matrix:
    """The covariance that arises if each of the frame's first rows is scaled by `cosine` and gains
    a random vector whose squared length is its entry of `fresh`.
    """
    shares, (rows, frame), count = shares_of(now), state.R.shape, len(fresh)
    if not chart.frees_frame:  # only R changes, by the rows' overlaps with those vectors
        of_R = jnp.kron(state.Q - gram(state.R), jnp.diag(jnp.pad(fresh, (0, frame - count))))
        return jnp.pad(of_R, (0, int(np.sum(~chart.is_R))))
    whole = state.bands.whole(shares)

    def change(overlaps: Float[Array, "count n bands"]) -> Point:
        """`overlaps` belong to the Gaussian vectors before the frame is projected out."""
        overlaps -= combine_rows(jnp.sum(overlaps[:, rows:], -1), whole[rows:])
        overlaps = jnp.pad(overlaps, ((0, frame - count), (0, 0), (0, 0)))
        half = cosine * overlaps[:, rows:]
        return _point(chart, state, R=transpose(overlaps[:, :rows]), T=half + transpose(half))

    slopes = jax.jacfwd(change)(jnp.zeros((count, *whole.shape[1:])))
    covariance = shares.teacher / shares.fractions * whole
    return jnp.einsum("nuys,yzs,muzs->nm", slopes * fresh[:, None, None], covariance, slopes)


def _of_wishart(change: Callable[[Grams], Point], means: Grams, fractions: Array) -> Matrix:
    """The covariance of `change`, as Gram matrices of Gaussian vectors scatter about `means`."""
    slopes = jax.jacfwd(lambda w: change((w + transpose(w)) / 2))(jnp.zeros_like(means))
    return 2 * jnp.einsum("nabs,acs,bds,mcds->nm", slopes, means / fractions, means, slopes)


def _point(chart: Chart, state: Tracked, **changes: Array) -> Point:
    """The change of the point if only those of the bands' overlaps change."""
    none = jax.tree.map(jnp.zeros_like, state)
    return chart.point(none._replace(bands=none.bands._replace(**changes)))
