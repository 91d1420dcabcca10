"""Computes what a result records of a state: the error, the observables and the overlaps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from .authorship import is_trusted
from .bands import Tracked
from .extras import head_shape, own_shape
from .fields import with_fields
from .state import State, View
from .step import Learner
from .tracking import check_fits, missing_derivatives, public_state, to_tracked
from .world import World, has_spectrum, is_plain, mixes_frame


def measure(
    model: Learner, state: State | Tracked, alpha: ArrayLike = 0, of_task: Any = None
) -> dict[str, Any]:
    """A result's fields at that state.

    `of_task(view, task)` gives one task's error and observables, in place of the model's methods.
    """
    now = model.at(alpha)
    world, state = World.of(now), to_tracked(now, state, alpha)

    def by_model(view: State, _: object) -> dict[str, Any]:
        if is_trusted(now) and (method := now.traits().measures_at_once):
            error, observables = getattr(now, method)(view, alpha)
            return {"error": error, "observables": observables}
        return {"error": now.error(view, alpha), "observables": now.observables(view, alpha)}

    each = world.each_task(of_task or by_model, world.rows_of(state, world.layout.predicting))
    found, public = world.mean(each), public_state(world, state)
    if model.tasks is not None:
        found["observables"]["task_errors"] = each["error"]
    found |= {"R": public.R, "Q": public.Q, "extras": public.extras}
    found |= {"hidden_overlaps": public._hidden} if world.has_hidden else {}
    if is_plain(model):
        return found
    zero = missing_derivatives(model, state, alpha)
    return jax.tree.map(lambda x: x + zero, found)


type Method[Model, T] = Callable[[Model, State, ArrayLike], T]


def for_any_state[Model: Learner, T](method: Method[Model, T]) -> Callable[..., T]:
    """Extends a learner's method, which is written for one task's view, to any user's state.

    For a result's state the method then gives the mean over the tasks. A bare `State(R, Q)` gets
    the model's T and spectrum.
    """

    @functools.wraps(method)
    def wrapper(self: Model, state: State, alpha: ArrayLike = 0) -> T:
        needs_view = isinstance(state, State) and not isinstance(state, View)
        if needs_view and (mixes_frame(self) or has_spectrum(self)):
            return _over_views(lambda view: method(self, view, alpha), self.at(alpha), state, alpha)
        return method(self, state, alpha)

    return wrapper


def _over_views[T](call: Callable[[State], T], now: Learner, state: State, alpha: ArrayLike) -> T:
    """The mean of call(view) over the views that a user's state holds."""
    M = now.shape[1]
    is_one_task = state._hidden is None and state.R.shape[-1] == M
    if has_spectrum(now):
        now = with_fields(now, tasks=None) if is_one_task else now
        world = World.of(now)
        students = world.rows_of(to_tracked(now, state, alpha), world.layout.predicting)
        return world.mean(world.each_task(lambda view, _: call(view), students, in_turn=True))
    world = World.of(now)
    if is_one_task:
        return call(View(state, world.T))
    check_fits("state", state, world.layout)
    overlaps = world.T if state._hidden is None else state.T[:M, :M]

    def of_task(task: int) -> T:
        head = {
            name: x[task] if head_shape(now, name) and x.shape != own_shape(now, name) else x
            for name, x in state.extras.items()
        }
        return call(View(State(state.R[:, task * M : (task + 1) * M], state.Q, **head), overlaps))

    each = map(of_task, range(world.layout.tasks))
    return world.mean(jax.tree.map(lambda *x: jnp.stack(x), *each))
