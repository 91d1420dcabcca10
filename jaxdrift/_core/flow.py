"""The flow for N → ∞: one Lyapunov equation for the Gram matrix Γ of all tracked vectors.

If the vectors V gain A V on average, dΓ/dα = A Γ + Γ Aᵀ + D, where D is what the noise of their
steps adds. The learner's rows of A Γ come from its move, and the frame's from the drift's. The
frame's own block of Γ is fixed, and is left out.

With a spectrum each band has its own Γ, whose variance weights the input's part of A and D.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._products import diagonal, product, transposed
from .bands import Bands, Shares, combined
from .learning import Learning
from .moves import Move, applied
from .optimizer import optimizer_of
from .state import State, of_bands
from .step import Averages, MeanStep, for_each
from .world import Task, World, diffusing_rows, drift_of, mean_loss, shares_of, surroundings


def flow(now: Any, state: State, alpha: Any) -> State:
    """The derivative of a tracked state, under a constant model."""
    world, optimizer = World.of(now), optimizer_of(now)
    if world.has_hidden:
        averages = _over_tasks(now, world, state, alpha)
    else:
        averages = Averages(*now.averages(state, alpha))
    if optimizer.numbers:
        gains = optimizer.gains(state.extras, mean_loss(now, world, state, alpha))
        averages = averages._replace(extras=(averages.extras or {}) | gains)
    return flow_from(now, averages, state, alpha)


def flow_from(now: Any, averages: Averages, state: State, alpha: Any) -> State:
    """`averages.ax` has a column for each tracked vector, and with a spectrum an axis of bands."""
    world, (ax, c, aa, extras) = World.of(now), averages
    if state._bands and world.shares:
        own = learnt_in_bands(now, state, ax, c, aa)
        drift = _drifted(now, state._bands, world.shares, drift_rate(now, world, state, alpha))
        return of_bands(drift._replace(R=drift.R + own.R, Q=own.Q), for_each(state.extras, extras))
    dR, dQ = learnt(now, state, ax, c, aa)
    dR += drift_rate(now, world, state, alpha).change(state.R.T, state.Q).T
    return world.state(dR, dQ, for_each(state.extras, extras))


def learnt(now: Any, state: State, ax: Array, c: Array, aa: Array | None) -> tuple[Array, Array]:
    """N times what learning adds to R and Q: in one step, or from averages in the mean."""
    move, rows = Learning.of(now, c, state.extras), len(state.Q)
    half = move.change(state.Q, ax[:, :rows])
    dR = move.change(state.R, ax[:, rows:])
    dQ = half + half.T if aa is None else half + half.T + move.noise(aa)
    if (grows := move.stretch(diagonal(state.Q), diagonal(dQ))) is None:
        return dR, dQ
    return dR + grows[:, None] * state.R, dQ + (grows[:, None] + grows) * state.Q


def learnt_in_bands(now: Any, state: State, ax: Array, c: Array, aa: Array | None) -> Bands:
    """`learnt` for each band, which `ax` has as its last axis."""
    move, rows, shares = Learning.of(now, c, state.extras), len(state.Q), shares_of(now)
    assert state._bands
    (R, Q, T), change = state._bands, jax.vmap(move.change, -1, -1)
    dR, half = change(R, ax[:, rows:]), change(Q, ax[:, :rows])
    dQ = half + transposed(half)
    if aa is not None:
        dQ += move.noise(aa)[..., None] * (shares.fractions * shares.variances)
    if (grows := move.stretch(diagonal(state.Q), diagonal(jnp.sum(dQ, -1)))) is not None:
        dR, dQ = dR + grows[:, None, None] * R, dQ + (grows[:, None] + grows)[..., None] * Q
    return Bands(dR, dQ, None if T is None else jnp.zeros_like(T))


def _drifted(now: Any, bands: Bands, shares: Shares, move: Move) -> Bands:
    """What a drift that does not react to the students adds to R, and to T if that is free."""
    own = jax.vmap(lambda X: applied(move.own, X), -1, -1)
    dR = transposed(own(transposed(bands.R)))
    if bands.T is None:
        return bands._replace(R=dR)
    half, diffusing = own(bands.T), np.diag(np.arange(len(bands.T)) < diffusing_rows(now))
    fresh = 0 if move.fresh is None else move.fresh * diffusing[..., None] * shares.teacher
    return Bands(dR, bands.Q, half + transposed(half) + fresh)


def drift_rate(now: Any, world: World, state: State, alpha: Any) -> Move:
    """The frame's move in a unit of α."""
    around = surroundings(now, world, lambda: state, alpha)
    none = jnp.zeros_like(now.delta)
    return jax.jvp(lambda amount: drift_of(now).move(amount, around), (none,), (now.delta,))[1]


def _over_tasks(now: Any, world: World, state: State, alpha: Any) -> Averages:
    """The mean step is a combination of the students and teachers, which gives its overlap with
    any other vector too.
    """
    K, own = world.layout.K, world.layout.learning

    def one(view: State, task: Task) -> MeanStep:
        """With the frame in place of that task's teachers."""
        G, c, aa, extras, on_means = now._mean_step(view, alpha)
        if world.mixes:
            G = jnp.hstack([G[:, :K], product(G[:, K:], task.A)])
            on_means = None if on_means is None else product(on_means, task.A)
        return MeanStep(G, c, aa, world.for_head(task, for_each(view.extras, extras)), on_means)

    in_turn = now.quadrature_order(state) is not None
    G, c, aa, extras, on_means = world.mean(
        world.each_task(one, world.rows_of(state, own), in_turn)
    )
    if state._bands and world.shares:
        whole, variances = state._bands.whole(world.shares), world.shares.variances
        frame = whole[world.layout.rows :]
        ax = variances * (combined(G[:, :K], whole[own]) + combined(G[:, K:], frame))
        ax += 0 if on_means is None else (1 - variances) * combined(on_means, frame)
    else:
        ah = product(G[:, :K], state.Q[own]) + product(G[:, K:], state.R.T)
        ax = jnp.hstack([ah, product(G[:, :K], state.R[own]) + G[:, K:]])
    return Averages(ax, c, aa, extras)
