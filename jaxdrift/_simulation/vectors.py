"""One exact finite-N step on vectors: `drift`, then `present` an input, then `learn` from it.

The weights engine uses N-dimensional vectors, and the overlaps engine short ones with the same
inner products. The functions return changes, not new vectors, so that small rates survive rounding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.authorship import is_trusted, keeps_default
from .._core.bands import Tracked
from .._core.learning import Learning, follow_on_a_stream, follow_squares, respond
from .._core.means import surroundings
from .._core.moves import Move, apply_coefficients, nan_unless_orthonormal
from .._core.optax_steps import OptaxState
from .._core.optimizer import optimizer_of, signal_of
from .._core.state import State, with_covariance
from .._core.step import Example, loss_of
from .._core.transformation import optax_steps
from .._core.world import diffusing_rows, drift_of
from .._jax.derivatives import without_derivative
from .._jax.products import overlaps
from .engine import Constants, pick_option
from .random import Store
from .small_matrices import whiten

Rows = Float[Array, "rows length"]


class Banding(NamedTuple):
    """How an engine's coordinates lie in the bands of the inputs."""

    means: Callable[[Rows], Float[Array, "rows bands"]]
    band: Int[Array, " length"]  # of each coordinate, or one for all of them


class Space(NamedTuple):
    """How an engine works with its vectors."""

    overlaps: Callable[[Rows, Rows], Array]  # X Yᵀ
    store: Store
    # The covariance of the fields of some vectors. None for white inputs.
    covariance: Callable[[Rows], Array] | None = None
    banding: Banding | None = None  # None for a single band
    # Completes a sum over the coordinates, if each band takes its part of the step separately.
    total: Callable[[Array], Array] = lambda sums: sums


class Vectors(NamedTuple):
    W: Rows  # the students, and any vectors of the optimiser
    E: Rows  # the world's frame
    extras: dict[str, Array]
    optax_state: OptaxState | None = None


class Stimulus(NamedTuple):
    """An input with its task and its `Example`, which still lacks the students' fields h."""

    xi: Float[Array, " length"]
    example: Example
    task: Int[Array, ""]
    A: Float[Array, "M frame"]  # that task's teachers


def frame_change(move: Move, W: Rows | None, E: Rows, U: Rows | None) -> Rows:
    """The change of the frame E. U has random orthonormal rows ⊥ E, if the move needs any."""
    change = move.change(E, W)
    if U is None:
        return change
    fresh = move.fresh[: len(U), None] if jnp.ndim(move.fresh) else move.fresh
    # A frame that has no room to move has NaN for U, which is allowed as long as it rests.
    at_rest = without_derivative(fresh == 0, fresh)
    noise = jnp.where(fresh == 0, at_rest, jnp.sqrt(fresh) * U)
    if len(U) == len(E):
        return change + noise
    return jnp.concatenate([change[: len(U)] + noise, change[len(U) :]])


def drift(space: Space, constants: Constants, vectors: Vectors, U: Rows | None) -> Rows:
    """The change of the frame in one step of the drift."""
    (W, E, extras, _), model, world = vectors, constants.model, constants.world

    def state() -> Tracked:
        R, Q = space.store((space.overlaps(W, E), space.overlaps(W, W)))
        return Tracked.of(R, Q, extras)

    around = surroundings(model, world, state, constants.alpha)
    move = drift_of(model).move(constants.amount, around)
    move = jax.tree.map(lambda x: jnp.asarray(x, E.dtype), move)
    if not drift_of(model).reacts:
        if not is_trusted(drift_of(model)):
            no_students = jnp.zeros((1, len(E)), E.dtype)
            move = nan_unless_orthonormal(move, diffusing_rows(model), no_students, is_rate=False)
        return frame_change(move, W, E, U)
    moved = space.store(E + frame_change(space.store(move), W, E, U))
    identity: Any = np.eye(len(E), dtype=E.dtype)
    return (
        apply_coefficients(space.store(whiten(identity, space.overlaps(moved, moved))), moved) - E
    )


def present(
    space: Space, constants: Constants, E: Rows, z: Array, u: Array, noise: Array
) -> Stimulus:
    """Builds an input from the centred vector z. The uniform number u picks its task and label."""
    world = constants.world
    task, A, u = pick_option(world.chances, u, world.A)
    label, mean, deviation = constants.clusters.pick(u)
    mean, xi = apply_coefficients(mean[None], A) if world.mixes else mean[None], z
    if not keeps_default(constants.model, "inputs"):
        xi = deviation * z + apply_coefficients(space.store(mean), E)[0]
    xi = space.store(xi)
    b = space.overlaps(E, xi[None])
    b = (apply_coefficients(A, b) if world.mixes else b)[:, 0]
    return Stimulus(xi, Example(b[:0], b, label, noise), task, A)


def learn(
    space: Space,
    constants: Constants,
    vectors: Vectors,
    stimulus: Stimulus,
    on_stream: bool = False,
) -> tuple[Rows, dict[str, Array], OptaxState | None]:
    """The change of the learner's rows, the new extras, and any new state of Optax's."""
    V, E, extras, optax_state = vectors
    model, world, alpha, unit = constants.model, constants.world, constants.alpha, constants.unit
    W, task = V[world.layout.learning], world.task(stimulus.task, stimulus.A)
    N = 1 / unit if on_stream else None
    steps = None if optax_state is None else optax_steps(model, V, N)
    if steps and optax_state and steps.is_schedule_free:
        W = steps.gradient_point(optax_state, V)
    C = space.covariance and space.covariance(jnp.concatenate([W, E]))
    state = State(space.overlaps(W, E), space.overlaps(W, W), **extras)
    view = world.view(with_covariance(state, C), task)
    example = stimulus.example._replace(h=space.overlaps(W, stimulus.xi[None])[:, 0])
    a, c, changes = space.store(respond(model, example, view, alpha))
    Y, new = a[:, None] * stimulus.xi, constants.add_changes(extras, world.for_head(task, changes))
    if steps and optax_state is not None:
        update, optax_state = steps.updated(apply_coefficients(c, W) - Y, optax_state, W)
        change = model.optimizer.factor(unit * model.eta) * update - unit * model.gamma * W
        if steps.is_schedule_free:
            change = steps.predicting_point(optax_state, W + change) - V
        return change, new, optax_state
    # `pacing` holds the optimiser's numbers that set the pace of this step.
    pacing = extras
    if signal_of(model) == "squares":
        pacing, new = _follow_squares(
            space, constants, (Y - apply_coefficients(c, W)) ** 2, extras, new, on_stream
        )
    elif signal_of(model) == "loss" and on_stream:
        loss = jnp.asarray(loss_of(model, example, view, alpha), float)
        pacing, numbers = follow_on_a_stream(model.optimizer, extras, loss, alpha, unit)
        new |= numbers
    move = Learning.of(model, c, pacing, unit)
    if jnp.ndim(move.eta):
        index = space.banding and space.banding.band
        move = move._replace(eta=space.store(move.eta if index is None else move.eta[:, index]))
    change = move.change(V, Y)
    if optimizer_of(model).keeps_lengths:
        lengths = jnp.sum(V**2, axis=1), jnp.sum(change * (2 * V + change), axis=1)
        change += space.store(move.stretch(*map(space.total, lengths)))[:, None] * (V + change)
    return change, new, None


def _follow_squares(
    space: Space,
    constants: Constants,
    squares: Rows,
    old: dict[str, Array],
    new: dict[str, Array],
    on_stream: bool,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Lets the optimiser's numbers follow the gradient's squared coordinates, given the extras
    before and after the learner's step. Returns those that pace this step, and the new extras.
    """
    model, unit, banding = constants.model, constants.unit, space.banding
    means = banding.means(squares) if banding else unit * jnp.sum(squares, 1, keepdims=True)
    means = space.store(means)
    if not on_stream:
        new = follow_squares(model, new, means, unit)
        return new, new
    new = new | follow_on_a_stream(model.optimizer, old, means, constants.alpha, unit)[1]
    # A student with no gradient has no step at any pace, but while it has never had one, its pace
    # may be infinite.
    return {name: jnp.where(means == 0, 1, new[name]) for name in model.optimizer.numbers}, new


def orthonormal(
    X: Rows,
    basis: Rows,
    passes: int,
    store: Store = lambda row: row,
    total: Callable[[Array], Array] = lambda sums: sums,
) -> Rows:
    """Gram–Schmidt on the rows of X, perpendicular to `basis`.

    Where a row can be nearly dependent on the others, one pass leaves errors.
    """
    known = len(basis)
    for row in X[:, None]:
        for _ in range(passes if len(basis) else 0):
            row = store(row - apply_coefficients(store(total(overlaps(row, basis))), basis))
        basis = jnp.concatenate([basis, row * store(jax.lax.rsqrt(total(jnp.sum(row**2))))])
    return basis[known:]
