"""Converts a user's `State` to the `Tracked` one of the solvers and engines, and back.

A user's state has only the students that predict, and R for the teachers of all tasks. If a world
or an optimiser tracks more than that, a result's state carries the rest as its `Hidden` overlaps.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from .._base.checks import Condition, all_hold
from .._jax.derivatives import without_derivative
from .._jax.products import gram, product
from . import overlap_matrices
from .bands import Layout, Shares, Tracked, split_into_bands
from .extras import complete_extras
from .fields import with_fields
from .means import mean_signal, surroundings
from .optimizer import optimizer_of
from .parts import extremes
from .state import Hidden, State, realisable, show
from .step import Learner
from .world import World, drift_of

# Singular values of the teachers below this share of the largest are rounding errors.
_DEPENDENT = 1e-6
# A start's R may miss one that the teachers allow by this share of the longest student's length.
_ROUNDED = 1e-6


def to_tracked(model: Learner, state: State | Tracked, alpha: ArrayLike = 0.0) -> Tracked:
    """Converts a user's state. Overlaps that it lacks get their starting values.

    R and Q take precedence, even if changed by hand, and the hidden overlaps fill in the rest. The
    result is NaN if no students have that R.
    """
    if isinstance(state, Tracked):
        return state
    now = model.at(alpha)
    world, hidden, K = World.of(now), state._hidden, len(state.Q)
    if not (world.has_hidden or hidden):
        return _with_numbers(now, world, Tracked.of(state.R, state.Q, state.extras), alpha)
    check_fits("state", state, world.layout)
    R, extras = state.R, complete_extras(now, state).extras
    if world.mixes or hidden:
        known, teachers = (hidden.frame[:K], hidden.teachers) if hidden else (None, world.teachers)
        R, misses = nearest_overlaps(state, teachers, known)
        R *= jnp.where(misses, jnp.nan, 1)
    if not hidden:
        return from_frame(now, State(R, state.Q, **extras), alpha)
    if hidden.shares:
        R *= jnp.where(same_shares(hidden.shares, world.shares), 1, jnp.nan)
    Q = state.Q if hidden.gram is None else hidden.gram.at[:K, :K].set(state.Q)
    bands = split_into_bands(hidden.frame.at[:K].set(R), Q, world.shares, hidden.bands)
    return _with_numbers(now, world, Tracked(bands, extras), alpha)


def public_state(world: World, state: Tracked) -> State:
    """Converts a tracked state to the one that a result holds."""
    layout = world.layout
    students = State(state.R[: layout.K], state.Q[: layout.K, : layout.K], **state.extras)
    if not world.has_hidden:
        return students
    teachers, chances = jnp.asarray(world.teachers), jnp.asarray(world.chances)
    whole = state.Q if layout.rows > layout.K else None
    bands, shares = (state.bands, world.shares) if layout.bands else (None, None)
    hidden = Hidden(state.R, teachers, chances, layout, whole, bands, shares)
    return with_fields(students, R=product(students.R, world.teachers.T), _hidden=hidden)


def same_shares(old: Shares, new: Shares) -> Bool[Array, ""]:
    """Whether two spectra divide the coordinates and the frame alike, to float32's rounding."""
    return jnp.allclose(jnp.stack(old[1:], -1), jnp.stack(new[1:], -1), rtol=1e-5, atol=0)


def from_frame(now: Learner, students: State, alpha: ArrayLike) -> Tracked:
    """The tracked state that begins from K students, given by their overlaps with the frame."""
    world, R, Q = World.of(now), students.R, students.Q
    if len(multiples := np.array([*optimizer_of(now).vectors.values()])[:, None]) > 1:
        R, Q = jnp.kron(multiples, R), jnp.kron(multiples * multiples.T, Q)
    return _with_numbers(
        now, world, Tracked(split_into_bands(R, Q, world.shares), students.extras), alpha
    )


def _with_numbers(now: Learner, world: World, state: Tracked, alpha: ArrayLike) -> Tracked:
    """The state with a starting value for each of the optimiser's numbers that it lacks."""
    if all(name in state.extras for name in world.shared):
        return state
    first = optimizer_of(now).first_numbers(mean_signal(now, world, state, alpha))
    return state._replace(extras=first | state.extras)


def nearest_overlaps(
    state: State, teachers: Array, known: Array | None = None
) -> tuple[Array, Array]:
    """Overlaps with the frame that come closest to the state's R, and whether they miss it.

    If several come equally close, this gives the nearest to the `known` ones, or to zero.
    """
    inverse = jnp.linalg.pinv(teachers, rtol=_DEPENDENT).T
    R = state.R @ inverse if known is None else known + (state.R - known @ teachers.T) @ inverse
    size = jnp.sqrt(jnp.max(abs(state.Q)) * jnp.max(gram(teachers)))
    return R, jnp.max(abs(R @ teachers.T - state.R)) > _ROUNDED * size


def check_fits(name: str, state: State, layout: Layout) -> None:
    """Raises unless a user's state, or a batch of them, can be one of a model with that layout."""
    if state._hidden and state._hidden.layout != layout:
        raise ValueError(
            f"{name} comes from a model with {state._hidden.layout}, and cannot go on under one "
            f"with {layout}. Pass State(R, Q) to begin from its visible overlaps alone"
        )
    R, shape = state.R, (layout.K, layout.teachers)
    if R.shape[-2:] != shape:
        side_by_side = f", with the teachers of all {layout.tasks} tasks side by side"
        tasks = side_by_side if layout.tasks > 1 else ""
        raise ValueError(
            f"{name} must have R of shape {shape} for this model{tasks}, got {R.shape}"
        )


def is_undecided(model: Learner, state: Tracked, alpha: ArrayLike) -> Any:
    """Whether the drift has no direction at that tracked state."""
    now = model.at(alpha)
    return drift_of(now).is_undecided(surroundings(now, World.of(now), lambda: state, alpha))


def is_stuck(model: Learner, state: Tracked, alpha: ArrayLike) -> Bool[Array, ""]:
    """Whether the drift must move without a direction, so that the flow is not unique."""
    return is_undecided(model, state, alpha) & (model.at(alpha).delta > 0)


def can_start(model: Learner, state: State | Tracked, alpha: ArrayLike = 0.0) -> Bool[Array, ""]:
    """Whether vectors can have that state, and the flow from it is unique."""
    state, model = jax.lax.stop_gradient((state, model))
    state = to_tracked(model, state, alpha)
    can = realisable(state) & has_lengths(model, state.Q)
    return can & ~is_stuck(model, state, alpha) if drift_of(model).reacts else can


def length_conditions(model: Learner, name: str, Q: Array | np.ndarray) -> Iterator[Condition]:
    """An optimiser that keeps the students' lengths has lengths to keep."""
    if optimizer_of(model).keeps_lengths:
        yield Condition(
            ~(Q.diagonal(0, -2, -1) <= 0),  # a NaN is for `overlap_conditions` to report
            lambda: (
                f"{model.optimizer} keeps each student's length, which must be above 0, but "
                f"{name} has Q = {show(Q)}"
            ),
        )


def has_lengths(model: Learner, Q: Array) -> Bool[Array, "*batch"]:
    return all_hold(length_conditions(model, "", Q), batch_axes=Q.ndim - 2)


def missing_derivatives(model: Learner, state: Tracked, alpha: ArrayLike) -> Any:
    """Zero, with NaN for its derivative in those of the world's numbers that have none here."""
    drift, tasks, T = drift_of(model), model.tasks, model.teacher_overlaps
    edges = drift.edges() + ([] if tasks is None else tasks.edges())
    if T is not None:
        edges.append((overlap_matrices.is_singular(extremes(T), model.shape[1]), T))
    if drift.reacts:
        edges.append((is_undecided(*jax.lax.stop_gradient((model, state, alpha))), model.delta))
    numbers = [(holds, x) for holds, tree in edges for x in jax.tree.leaves(tree)]
    return sum(without_derivative(holds, jnp.sum(x)) for holds, x in numbers)
