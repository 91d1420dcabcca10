"""The flow for N → ∞: one Lyapunov equation for the Gram matrix Γ of all tracked vectors.

If the vectors V gain A V on average, dΓ/dα = A Γ + Γ Aᵀ + D, where D is what the noise of their
steps adds. The learner's rows of A Γ come from its move, and the frame's from the drift's. The
frame's own block of Γ is fixed, and is left out.

Each band of the inputs has its own Γ, and its variance weights the input's part of A and D.

For plain descent, a random drift and white inputs this is

    dR_im/dα = η (⟨a_i b_m⟩ − ⟨c_i⟩ R_im) − (δ + γ) R_im
    dQ_ik/dα = η (⟨a_i h_k + a_k h_i⟩ − ⟨c_i + c_k⟩ Q_ik) + η² ⟨v a_i a_k⟩ − 2γ Q_ik

which `_learners/paper_equations.py` spells out for the paper's models, as the tested twin of this.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._jax.products import diagonal, product, transpose
from .authorship import is_trusted
from .bands import Bands, Tracked, combine_rows, flat, total
from .learning import Learning
from .means import averages_of, mean_loss, mean_step_of, squares_of, surroundings
from .moves import Move, apply_coefficients, fresh_variances, nan_unless_orthonormal
from .optimizer import check_has_flow, optimizer_of, optimizer_rate, signal_of
from .orders import quadrature_order
from .state import State, check_state
from .step import Averages, Learner, MeanStep, for_each
from .tracking import public_state, to_tracked
from .world import Task, World, diffusing_rows, drift_of, effective_eta, shares_of


def flow(now: Learner, state: Tracked, alpha: ArrayLike) -> Tracked:
    """The state's derivative in α, under a constant model."""
    world, optimizer = World.of(now), optimizer_of(now)
    ax, c, aa, extras = _averages(now, world, state, alpha)
    if signal := signal_of(now):
        mean = mean_loss(now, world, state, alpha) if signal == "loss" else squares_of(now, aa)
        extras = (extras or {}) | optimizer.gains(state.extras, mean)
    dR, dQ, _ = learning_gains(now, state, ax, c, aa)
    drift_of_R, dT = _drift_gains(now, state.bands, drift_rate(now, world, state, alpha))
    return Tracked(Bands(dR + drift_of_R, dQ, dT), for_each(state.extras, extras))


def learning_gains(
    now: Learner, state: Tracked, ax: Float[Array, "K tracked bands"], c: Array, aa: Array | None
) -> Bands:
    """N times what learning adds to the overlaps: in one step, or from averages in the mean.

    `ax` has the products of the step's a with the fields of all tracked vectors.
    """
    (R, Q, T), shares = state.bands, shares_of(now)
    move, rows = Learning.of(now, c, state.extras), len(Q)
    dR = move.change(flat(R), flat(ax[:, rows:])).reshape(R.shape)
    half = move.change(flat(Q), flat(ax[:, :rows])).reshape(Q.shape)
    dQ = half + transpose(half)
    if aa is not None:
        dQ += move.noise(aa) * (shares.fractions * shares.variances)
    if optimizer_of(now).keeps_lengths:
        grows = move.stretch(diagonal(state.Q), diagonal(total(dQ)))
        dR, dQ = dR + grows[:, None, None] * R, dQ + (grows[:, None] + grows)[..., None] * Q
    return Bands(dR, dQ, None if T is None else jnp.zeros_like(T))


def _drift_gains(now: Learner, bands: Bands, move: Move) -> tuple[Array, Array | None]:
    """What the drift adds to R, and to the frame's overlaps T if the state tracks those."""
    R, Q, T = transpose(bands.R), bands.Q, bands.T
    dR = transpose(move.change(flat(R), flat(Q)).reshape(R.shape))
    if T is None:
        return dR, None
    half = apply_coefficients(move.own, flat(T)).reshape(T.shape)
    fresh = jnp.diag(fresh_variances(move, diffusing_rows(now), len(T)))
    return dR, half + transpose(half) + fresh[..., None] * shares_of(now).teacher


def drift_rate(now: Learner, world: World, state: Tracked, alpha: ArrayLike) -> Move:
    """The frame's move in a unit of α."""
    around = surroundings(now, world, lambda: state, alpha)
    none = jnp.zeros_like(now.delta)
    rate = jax.jvp(lambda amount: drift_of(now).move(amount, around), (none,), (now.delta,))[1]
    if is_trusted(drift_of(now)):
        return rate
    return nan_unless_orthonormal(rate, diffusing_rows(now), state.R, is_rate=True)


def _averages(now: Learner, world: World, state: Tracked, alpha: ArrayLike) -> Averages:
    """The learner's averages over all tasks, with `ax` for every tracked vector and band."""
    K, rows = world.layout.K, world.layout.learning
    students = world.rows_of(state, rows)
    if not world.has_hidden:  # then (h, b) are the fields of all tracked vectors
        ax, c, aa, extras = averages_of(now, students, alpha)
        return Averages(jnp.asarray(ax)[..., None], c, aa, extras)

    def of_task(view: State, task: Task) -> MeanStep:
        """The mean step, with the frame in place of that task's teachers."""
        G, c, aa, extras, on_means = mean_step_of(now, view, alpha)
        if world.mixes:
            G = jnp.hstack([G[:, :K], product(G[:, K:], task.A)])
            on_means = None if on_means is None else product(on_means, task.A)
        return MeanStep(G, c, aa, world.for_head(task, for_each(view.extras, extras)), on_means)

    in_turn = quadrature_order(now, students) is not None
    G, c, aa, extras, on_means = world.mean(world.each_task(of_task, students, in_turn))
    # The mean step is a combination of the students and the frame, which gives its overlap with
    # any other vector too.
    whole, variances = state.bands.whole(world.shares), world.shares.variances
    frame = whole[world.layout.rows :]
    ax = variances * (combine_rows(G[:, :K], whole[rows]) + combine_rows(G[:, K:], frame))
    if on_means is not None and world.layout.bands:
        ax += (1 - variances) * combine_rows(on_means, frame)
    return Averages(ax, c, aa, extras)


def public_flow(model: Learner, state: State, alpha: ArrayLike) -> State:
    """`flow` for a user's state. A schedule that moves the teachers changes R too."""
    check_has_flow(now := model.at(alpha), "The theory")
    if not (world := World.of(now)).has_hidden:
        check_state(model.shape, state)
        return public_state(world, flow(now, to_tracked(now, state, alpha), alpha))

    def public(state: Tracked, alpha: Array) -> State:
        return public_state(World.of(model.at(alpha)), state)

    inner, alpha = to_tracked(now, state, alpha), jnp.asarray(alpha, float)
    return jax.jvp(public, (inner, alpha), (flow(now, inner, alpha), jnp.ones(())))[1]


def fastest_rate(now: Learner) -> Float[Array, ""]:
    """The order of magnitude of the flow's fastest rates."""
    of_extras = sum(getattr(now, name) for name in now.traits().extra_rates)
    others, eta = optimizer_rate(now) + of_extras, effective_eta(now)
    return eta * (1 + eta) + now.delta + 2 * now.gamma + others + 1e-100
