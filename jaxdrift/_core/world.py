"""A model's world at one time: its teachers as combinations of the frame, its tasks and its inputs.

The *frame* is a set of orthonormal vectors. A learner's methods never get a `Tracked` state, but a
`View` of it: a `State` of K students with R and T for one task's teachers, and that task's extras.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._jax.products import gram, product
from . import overlap_matrices
from .bands import WHITE, Layout, Shares, Tracked, of_teachers
from .optimizer import optimizer_of
from .parts import AbstractDrift, drift_from
from .state import (
    State,
    View,
    weighted_covariance_of,
    with_covariance,
)
from .step import Learner


def drift_of(model: Learner) -> AbstractDrift:
    return drift_from(model.drift)


def layout_of(model: Learner) -> Layout:
    tasks, blocks = model.tasks, drift_of(model).blocks
    count, heads = (1, False) if tasks is None else (tasks.count, tasks.heads)
    blocks = blocks if len(blocks) > 1 else AbstractDrift.blocks  # a single one is the teachers
    (K, M), spectrum = model.shape, model.spectrum
    bands = 0 if spectrum is None else spectrum.count
    return Layout(K, M, count, blocks, heads, tuple(optimizer_of(model).vectors), bands)


def has_spectrum(model: Learner) -> bool:
    return model.spectrum is not None


def shares_of(now: Learner) -> Shares:
    return WHITE if now.spectrum is None else now.spectrum.shares()


def effective_eta(now: Learner) -> Any:
    """The η that moves the overlaps as fast under white inputs, or faster."""
    if not has_spectrum(now):
        return now.eta
    return now.eta * jnp.maximum(1, shares_of(now).typical_variance)


def mixes_frame(model: Learner) -> bool:
    """Whether the model's teachers are anything but the frame itself."""
    mixed = model.teacher_overlaps is not None or model.tasks is not None
    return mixed or len(drift_of(model).blocks) > 1


def has_hidden_overlaps(model: Learner) -> bool:
    """Whether the model tracks overlaps beyond a result's R and Q."""
    return mixes_frame(model) or has_spectrum(model) or len(optimizer_of(model).vectors) > 1


def is_plain(model: Learner) -> bool:
    """Whether the model has white inputs and one task, whose orthonormal teachers diffuse."""
    return not (mixes_frame(model) or has_spectrum(model)) and model.drift == "random"


def diffusing_rows(model: Learner) -> int:
    return drift_of(model).diffusing * layout_of(model).teachers


class Task(NamedTuple):
    A: Float[Array, "M frame"]  # the task's teachers, as combinations of the frame
    is_own: Bool[Array | np.ndarray, " tasks"]  # true only at this task's index


class World(eqx.Module):
    """The teachers of each task are B = A E, where E is the frame."""

    A: Float[Array, "tasks M frame"]
    chances: Float[Array, " tasks"]
    # The overlaps among a task's teachers, or None if those are orthonormal.
    T: Float[Array, "M M"] | None
    shares: Shares
    layout: Layout = eqx.field(static=True)
    mixes: bool = eqx.field(static=True)  # as `mixes_frame`
    has_hidden: bool = eqx.field(static=True)  # see `has_hidden_overlaps`
    # The extras that all heads share, which are the optimiser's.
    shared: tuple[str, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, now: Learner) -> "World":
        """The world of a constant model."""
        layout, tasks = layout_of(now), now.tasks
        within, T = np.eye(layout.M), now.teacher_overlaps
        if T is not None:
            T = gram(within := overlap_matrices.symmetric_root(T, layout.M))
        between: Any = np.eye(1)
        chances: Any = np.ones(1)
        if tasks is not None:
            between, chances = tasks.mix(), tasks.chances()
        # The axes are the task and its teacher, and then the frame's block, task and teacher.
        A = (
            between[:, None, None, :, None]
            * within[:, None, None]
            * drift_of(now).mix()[:, None, None]
        )
        A = A.reshape(layout.tasks, layout.M, layout.frame)
        kinds = layout, mixes_frame(now), has_hidden_overlaps(now), optimizer_of(now).numbers
        return cls(A, chances, T, shares_of(now), *kinds)

    @property
    def teachers(self) -> Float[Array, "teachers frame"]:
        """The teachers of all tasks, one after another."""
        return self.A.reshape(-1, self.layout.frame)

    def rows_of(self, state: Tracked, rows: slice) -> State:
        """K rows of a tracked state, with R for the frame. White inputs need no covariance."""
        students = State(state.R[rows], state.Q[rows, rows], **state.extras)
        if not self.layout.bands:
            return students
        return with_covariance(students, state.bands.rows(rows).covariance(self.shares))

    def task(self, index: Array | int, A: Array) -> Task:
        return Task(A, np.arange(self.layout.tasks) == index)

    def view(self, state: State, task: Task) -> State:
        """One task's view of a state of K rows whose R is with the frame."""
        if not self.mixes:
            return state
        head = self._on_heads(state.extras, lambda x: jnp.sum(_only(task, x, x.ndim), axis=0))
        students, C = (
            State(product(state.R, task.A.T), state.Q, **head),
            weighted_covariance_of(state),
        )
        return View(students, self.T, None if C is None else of_teachers(C, task.A))

    def for_head(self, task: Task, changes: dict[str, Array]) -> dict[str, Array]:
        """Expands changes of one task's extras to all heads, with zeros for the other tasks'."""
        return self._on_heads(changes, lambda x: _only(task, x, x.ndim + 1))

    def _on_heads(
        self, extras: dict[str, Array], function: Callable[[Array], Array]
    ) -> dict[str, Array]:
        changed = {
            k: function(x) for k, x in extras.items() if self.layout.heads and k not in self.shared
        }
        return extras | changed

    def each_task[Tree](
        self, function: Callable[[State, Task], Tree], state: State, in_turn: bool = False
    ) -> Tree:
        """function(view, task) for every task, along a new first axis. The state has K rows."""

        def one(task: Task) -> Tree:
            return function(self.view(state, task), task)

        tasks = Task(self.A, np.eye(self.layout.tasks, dtype=bool))  # pyright: ignore[reportArgumentType]
        if self.layout.tasks == 1:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], one(jax.tree.map(_first, tasks)))
        return jax.lax.map(one, tasks) if in_turn else jax.vmap(one)(tasks)

    def mean[Tree](self, each: Tree) -> Tree:
        """The weighted mean over the tasks of a result of `each_task`."""
        if self.layout.tasks == 1:
            return jax.tree.map(_first, each)

        def mean(x: Array) -> Array:
            return jnp.sum(self.chances.reshape(-1, *[1] * (x.ndim - 1)) * x, axis=0)

        return jax.tree.map(mean, each)


def _only(task: Task, x: Array, ndim: int) -> Array:
    """x along a first axis of tasks, with zeros for all the others."""
    return jnp.where(task.is_own.reshape(-1, *[1] * (ndim - 1)), x, 0)


def _first(x: Array) -> Any:
    return x[0]
