"""A model's world at one time, and the three ways in which a state is held.

- A *tracked* state has the overlaps of all the learner's rows, with the frame and one another. The
  solvers and engines work on it.
- A *view* is what a learner reads: K rows, R and T for one task's teachers, and that task's extras.
- A *shown* state is a result's: the rows that predict, and R for the teachers of all tasks. The
  tracked state is hidden in it.

With K rows, white inputs and teachers that are the frame itself, all three are the same plain
`State`. With a spectrum a tracked state also has its bands, and a view its fields' covariance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._derivatives import without_derivative
from .._products import gram, product
from . import overlap_matrices
from .bands import Bands, Shares, of_teachers, spread
from .extras import completed
from .fields import given
from .layout import Layout
from .optimizer import optimizer_of
from .parts import AbstractDrift, Surroundings, drift_from, extremes
from .state import (
    Hidden,
    State,
    Tracked,
    of_rows,
    realisable,
    recast,
    with_bands,
    with_covariance,
    with_hidden,
    with_teachers,
)

Tree = TypeVar("Tree")

# Singular values of the teachers below this share of the largest are rounding errors.
_DEPENDENT = 1e-6
# By this share of the longest student, a start's R may miss one that the teachers allow.
_ROUNDED = 1e-6


def drift_of(model: Any) -> AbstractDrift:
    return drift_from(given(model, "drift"))


def layout_of(model: Any) -> Layout:
    tasks, blocks = given(model, "tasks"), drift_of(model).blocks
    count, heads = (1, False) if tasks is None else (tasks.count, tasks.heads)
    (K, M), spectrum = model.shape, given(model, "spectrum")
    bands = 0 if spectrum is None else spectrum.count
    return Layout(K, M, count, blocks, heads, tuple(optimizer_of(model).vectors), bands)


def has_spectrum(model: Any) -> bool:
    return given(model, "spectrum") is not None


def shares_of(now: Any) -> Shares:
    return given(now, "spectrum").shares()


def effective_eta(now: Any) -> Any:
    """The η that moves the overlaps as fast under white inputs, or faster."""
    if not has_spectrum(now):
        return now.eta
    return now.eta * jnp.maximum(1, shares_of(now).typical_variance)


def mixes_frame(model: Any) -> bool:
    """Whether its teachers are anything but the frame itself."""
    mixed = given(model, "teacher_overlaps") is not None or given(model, "tasks") is not None
    return mixed or len(drift_of(model).blocks) > 1


def has_hidden_overlaps(model: Any) -> bool:
    """Whether it tracks any that a result's R and Q do not show."""
    return mixes_frame(model) or has_spectrum(model) or len(optimizer_of(model).vectors) > 1


def is_plain(model: Any) -> bool:
    """Whether its world has white inputs and one task, whose orthonormal teachers diffuse."""
    return not (mixes_frame(model) or has_spectrum(model)) and given(model, "drift") == "random"


def diffusing_rows(model: Any) -> int:
    return drift_of(model).diffusing * layout_of(model).teachers


class Task(NamedTuple):
    A: Float[Array, "M frame"]  # its teachers
    is_own: Bool[Array, " tasks"]  # true at its own number


class World(eqx.Module):
    """The teachers of each task are B = A E, where E is the frame."""

    A: Float[Array, "tasks M frame"]
    chances: Float[Array, " tasks"]
    # The overlaps among a task's teachers, or None if those are orthonormal.
    T: Float[Array, "M M"] | None
    shares: Shares | None  # None for white inputs
    layout: Layout = eqx.field(static=True)
    mixes: bool = eqx.field(static=True)  # as `mixes_frame`
    # The extras that all heads share, which are the optimiser's.
    shared: tuple[str, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, now: Any) -> "World":
        """That of a constant model."""
        layout, tasks = layout_of(now), given(now, "tasks")
        within, T = np.eye(layout.M), given(now, "teacher_overlaps")
        if T is not None:
            T = gram(within := overlap_matrices.symmetric_root(T, layout.M))
        between, chances = np.eye(1), np.ones(1)
        if tasks is not None:
            between, chances = tasks.mix(), tasks.chances()
        # The axes are the task and its teacher, and then the frame's block, task and teacher.
        A = (
            between[:, None, None, :, None]
            * within[:, None, None]
            * drift_of(now).mix()[:, None, None]
        )
        A = A.reshape(layout.tasks, layout.M, layout.frame)
        shares = shares_of(now) if layout.bands else None
        return cls(A, chances, T, shares, layout, mixes_frame(now), optimizer_of(now).numbers)  # pyright: ignore[reportArgumentType]

    @property
    def has_hidden(self) -> bool:
        return self.mixes or self.layout.rows > self.layout.K or self.layout.bands > 0

    @property
    def teachers(self) -> Float[Array, "teachers frame"]:
        """Those of all tasks, one after another."""
        return self.A.reshape(-1, self.layout.frame)

    def state(self, R: Array, Q: Array, extras: dict[str, Array]) -> State:
        """The tracked one with these numbers."""
        state = of_rows(R, Q, extras)
        return recast(state, Tracked) if self.has_hidden else state

    def rows_of(self, state: State, rows: slice) -> State:
        """Those rows of a tracked state, with the covariance of their fields and the frame's."""
        own = State(state.R[rows], state.Q[rows, rows], **state.extras)
        if state._bands is None or self.shares is None:
            return own
        return with_covariance(own, state._bands.rows(rows).covariance(self.shares))

    def task(self, index: Any, A: Array) -> Task:
        return Task(A, np.arange(self.layout.tasks) == index)

    def view(self, state: State, task: Task) -> State:
        """Of a state that has K rows, and their overlaps with the frame."""
        if not self.mixes:
            return state
        head = self._on_heads(state.extras, lambda x: jnp.sum(_only(task, x, x.ndim), axis=0))
        view = with_teachers(State(product(state.R, task.A.T), state.Q, **head), self.T)
        return view if state._C is None else with_covariance(view, of_teachers(state._C, task.A))

    def for_head(self, task: Task, changes: dict[str, Array]) -> dict[str, Array]:
        """Changes of a view's extras as those of all heads: a head moves only on its own task."""
        return self._on_heads(changes, lambda x: _only(task, x, x.ndim + 1))

    def _on_heads(self, extras: dict[str, Array], function: Any) -> dict[str, Array]:
        own = {
            k: function(x) for k, x in extras.items() if self.layout.heads and k not in self.shared
        }
        return extras | own

    def each_task(
        self, function: Callable[[State, Task], Tree], state: State, in_turn: bool = False
    ) -> Tree:
        """function(view, task) for every task, along a new first axis. The state has K rows."""

        def one(task: Task) -> Tree:
            return function(self.view(state, task), task)

        tasks = Task(self.A, np.eye(self.layout.tasks, dtype=bool))  # pyright: ignore[reportArgumentType]
        if self.layout.tasks == 1:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], one(jax.tree.map(_first, tasks)))
        return jax.lax.map(one, tasks) if in_turn else jax.vmap(one)(tasks)

    def mean(self, each: Tree) -> Tree:
        """Over the tasks, of what `each_task` gave."""

        def mean(x: Array) -> Array:
            return jnp.sum(self.chances.reshape(-1, *[1] * (x.ndim - 1)) * x, axis=0)

        return jax.tree.map(mean, each)

    def shown(self, state: State) -> State:
        if not self.has_hidden:
            return state
        own, layout = self.rows_of(state, self.layout.predicting), self.layout
        visible = State(product(own.R, self.teachers.T), own.Q, **own.extras)
        teachers, chances = jnp.asarray(self.teachers), jnp.asarray(self.chances)
        whole = state.Q if layout.rows > layout.K else None
        hidden = Hidden(state.R, teachers, chances, layout, whole, state._bands, self.shares)
        return with_hidden(visible, hidden)


def _only(task: Task, x: Array, ndim: int) -> Array:
    """x along a first axis of tasks, with zeros for all the others."""
    return jnp.where(task.is_own.reshape(-1, *[1] * (ndim - 1)), x, 0)


def tracked(model: Any, state: State, alpha: Any = 0.0) -> State:
    """That of a shown state, completed as a start is. Its R is NaN if no students have the state's.

    R and Q count, also if they were changed by hand. The hidden overlaps fill in the rest.
    """
    now = model.at(alpha)
    world, hidden, K = World.of(now), state._hidden, len(state.Q)
    if isinstance(state, Tracked) or not (world.has_hidden or hidden):
        return _with_numbers(now, world, state, alpha)
    check_fits("state", state, world.layout)
    R, extras = state.R, completed(now, state).extras
    if world.mixes or hidden:
        known, teachers = (hidden.frame[:K], hidden.teachers) if hidden else (None, world.teachers)
        R, misses = nearest(state, teachers, known)
        R *= jnp.where(misses, jnp.nan, 1)
    if not hidden:
        return from_frame(now, State(R, state.Q, **extras), alpha)
    if hidden.shares and world.shares:
        R *= jnp.where(same_shares(hidden.shares, world.shares), 1, jnp.nan)
    Q = state.Q if hidden.gram is None else hidden.gram.at[:K, :K].set(state.Q)
    whole = world.state(hidden.frame.at[:K].set(R), Q, extras)
    return _with_numbers(now, world, _spread(world, whole, hidden.bands), alpha)


def same_shares(old: Shares, new: Shares) -> Bool[Array, ""]:
    """Whether they divide the coordinates and the frame alike, to float32's rounding."""
    return jnp.allclose(jnp.stack(old[1:], -1), jnp.stack(new[1:], -1), rtol=1e-5, atol=0)


def _spread(world: World, state: State, known: Bands | None = None) -> State:
    if world.shares is None:
        return state
    return with_bands(state, spread(state.R, state.Q, world.shares, known))


def from_frame(now: Any, students: State, alpha: Any) -> State:
    """The tracked state that begins from K students, given by their overlaps with the frame."""
    world, R, Q = World.of(now), students.R, students.Q
    if len(multiples := np.array([*optimizer_of(now).vectors.values()])[:, None]) > 1:
        R, Q = jnp.kron(multiples, R), jnp.kron(multiples * multiples.T, Q)
    return _with_numbers(now, world, _spread(world, world.state(R, Q, students.extras)), alpha)


def _with_numbers(now: Any, world: World, state: State, alpha: Any) -> State:
    """With the first value of each of the optimiser's numbers that it lacks."""
    if all(name in state.extras for name in world.shared):
        return state
    first = optimizer_of(now).first_numbers(mean_loss(now, world, state, alpha))
    return with_bands(world.state(state.R, state.Q, first | state.extras), state._bands)


def nearest(state: State, teachers: Array, known: Array | None = None) -> tuple[Array, Array]:
    """Overlaps with the frame that come closest to the state's R, and whether they miss it.

    Of all such they are the nearest to the `known` ones, or to zero.
    """
    inverse = jnp.linalg.pinv(teachers, rtol=_DEPENDENT).T
    R = state.R @ inverse if known is None else known + (state.R - known @ teachers.T) @ inverse
    size = jnp.sqrt(jnp.max(abs(state.Q)) * jnp.max(gram(teachers)))
    return R, jnp.max(abs(R @ teachers.T - state.R)) > _ROUNDED * size


def _first(x: Any) -> Any:
    return x[0]


def check_fits(name: str, state: State, layout: Layout) -> None:
    """Raises unless a shown state, or a batch of them, can be one of a model with that layout."""
    if state._hidden and state._hidden.layout != layout:
        raise ValueError(
            f"{name} comes from a model with {state._hidden.layout}, and cannot go on under one "
            f"with {layout}. Pass State(R, Q) to begin from its visible overlaps alone"
        )
    R, shape = state.R, (layout.K, layout.teachers)
    if R.shape[-2:] != shape:
        tasks = f", with the teachers of all {layout.tasks} tasks side by side" * (layout.tasks > 1)
        raise ValueError(
            f"{name} must have R of shape {shape} for this model{tasks}, got {R.shape}"
        )


def mean_error(now: Any, world: World, state: State, alpha: Any) -> Float[Array, ""]:
    """That of a tracked state, over the tasks."""
    return _mean(now.error, world, world.rows_of(state, world.layout.predicting), alpha)


def mean_loss(now: Any, world: World, state: State, alpha: Any) -> Float[Array, ""]:
    """What the learner expects to observe in a tracked state, over the tasks."""
    return _mean(now._mean_loss, world, world.rows_of(state, world.layout.learning), alpha)


def _mean(method: Any, world: World, state: State, alpha: Any) -> Float[Array, ""]:
    if not world.mixes:
        return method(state, alpha)
    return world.mean(world.each_task(lambda view, _: method(view, alpha), state))


def surroundings(now: Any, world: World, state: Callable[[], State], alpha: Any) -> Surroundings:
    def error(R: Array) -> Array:
        own = state()
        return mean_error(now, world, world.state(R, own.Q, own.extras), alpha)

    return Surroundings(world.layout.frame, state, error)


def is_undecided(model: Any, state: State, alpha: Any) -> Any:
    """Whether the drift has no direction at that tracked state."""
    now = model.at(alpha)
    return drift_of(now).is_undecided(surroundings(now, World.of(now), lambda: state, alpha))


def can_start(model: Any, state: State, alpha: Any = 0.0) -> Bool[Array, ""]:
    """Whether vectors can have that state, and the flow from it is unique."""
    state, model = jax.lax.stop_gradient((state, model))
    state = tracked(model, state, alpha)
    can = realisable(state) & has_lengths(model, state.Q)
    if not drift_of(model).reacts:
        return can
    return can & ~(is_undecided(model, state, alpha) & (model.at(alpha).delta > 0))


def has_lengths(model: Any, Q: Any) -> Any:
    """False if the optimiser would have to keep a length of zero."""
    return not optimizer_of(model).keeps_lengths or (Q.diagonal(0, -2, -1) > 0).all(axis=-1)


def missing_derivatives(model: Any, state: State, alpha: Any) -> Any:
    """Zero, with NaN for its derivative in those of the world's numbers that have none here."""
    drift, tasks, T = drift_of(model), given(model, "tasks"), given(model, "teacher_overlaps")
    edges = drift.edges() + ([] if tasks is None else tasks.edges())
    if T is not None:
        edges.append((overlap_matrices.is_singular(extremes(T), model.shape[1]), T))
    if drift.reacts:
        edges.append((is_undecided(*jax.lax.stop_gradient((model, state, alpha))), model.delta))
    numbers = [(holds, x) for holds, tree in edges for x in jax.tree.leaves(tree)]
    return sum(without_derivative(holds, jnp.sum(x)) for holds, x in numbers)
