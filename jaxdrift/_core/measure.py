"""Computes what a result records of a state: the error, the observables and the overlaps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .bands import Tracked
from .extras import head_shape, own_shape
from .fields import with_fields
from .state import State, with_teachers
from .tracking import check_fits, missing_derivatives, public_state, tracked
from .world import World, has_spectrum, is_plain, mixes_frame


def measure(
    model: Any, state: State | Tracked, alpha: Any = 0, of_task: Any = None
) -> dict[str, Any]:
    """A result's fields at that state.

    `of_task(view, task)` gives one task's error and observables, in place of the model's methods.
    """
    now = model.at(alpha)
    world, state = World.of(now), tracked(now, state, alpha)

    def by_model(view: State, _: Any) -> dict[str, Any]:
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


def for_any_state(method: Callable[..., Any]) -> Any:
    """Extends a built-in method, written for one task's `State` (a view), to any user's state.

    For a result's state the method then gives the mean over the tasks. A bare `State(R, Q)` gets
    the model's T and spectrum.
    """

    @functools.wraps(method)
    def wrapper(self: Any, state: State, alpha: Any = 0) -> Any:
        def call(view: State) -> Any:
            return method(self, view, alpha)

        if not (mixes_frame(self) or has_spectrum(self)) or not isinstance(state, State):
            return call(state)
        M, is_correlated = self.shape[1], self.teacher_overlaps is not None
        is_view = state._hidden is None and state.R.shape[-1] == M
        knows_T = state._T is not None or not is_correlated
        if is_view and knows_T and (state._C is not None or not has_spectrum(self)):
            return call(state)
        now = self.at(alpha)
        world = World.of(now)
        if has_spectrum(self):
            return _in_bands(call, with_fields(now, tasks=None) if is_view else now, state, alpha)
        if is_view:
            return call(with_teachers(state, world.T))
        check_fits("state", state, world.layout)
        T = world.T if state._T is None else state._T[:M, :M]

        def of_task(task: int) -> Any:
            head = {
                name: x[task] if head_shape(self, name) and x.shape != own_shape(self, name) else x
                for name, x in state.extras.items()
            }
            return call(
                with_teachers(State(state.R[:, task * M : (task + 1) * M], state.Q, **head), T)
            )

        each = map(of_task, range(world.layout.tasks))
        return world.mean(jax.tree.map(lambda *x: jnp.stack(x), *each))

    return wrapper


def _in_bands(call: Callable[[State], Any], now: Any, state: State, alpha: Any) -> Any:
    world = World.of(now)
    students = world.rows_of(tracked(now, state, alpha), world.layout.predicting)
    return world.mean(world.each_task(lambda view, _: call(view), students, in_turn=True))
