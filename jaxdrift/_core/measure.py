"""What a result holds of a state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .extras import head_shape, own_shape
from .fields import given, with_fields
from .state import State, with_teachers
from .world import (
    World,
    check_fits,
    has_spectrum,
    is_plain,
    missing_derivatives,
    mixes_frame,
    tracked,
)


def measure(model: Any, state: State, alpha: Any, seen: Any = None) -> dict[str, Any]:
    """`seen(view, task)` gives one task's error and observables, if not the model's own."""
    now = model.at(alpha)
    world = World.of(now)
    state = tracked(now, state, alpha)

    def own(view: State, _: Any) -> dict[str, Any]:
        return {"error": now.error(view, alpha), "observables": now.observables(view, alpha)}

    seen = seen or own
    if world.has_hidden:
        each = world.each_task(seen, world.rows_of(state, world.layout.predicting))
        found = world.mean(each)
        if given(model, "tasks") is not None:
            found["observables"]["task_errors"] = each["error"]
    else:
        found = seen(state, world.task(0, world.A[0]))
    shown = world.shown(state)
    found |= {"R": shown.R, "Q": shown.Q, "extras": shown.extras}
    found |= {"hidden_overlaps": shown._hidden} if world.has_hidden else {}
    if is_plain(model):
        return found
    zero = missing_derivatives(model, state, alpha)
    return jax.tree.map(lambda x: x + zero, found)


def for_any_state(method: Callable[..., Any]) -> Callable[..., Any]:
    """A learner's method is written for one task's view. This lets it take a result's state, for
    which it gives the mean over the tasks, or a `State(R, Q)`, which knows nothing of T or of
    a spectrum.
    """

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = args[0] if args else kwargs.get("state")
        if not (mixes_frame(self) or has_spectrum(self)) or not isinstance(state, State):
            return method(self, *args, **kwargs)

        def call(view: State) -> Any:
            if args:
                return method(self, view, *args[1:], **kwargs)
            return method(self, **kwargs | {"state": view})

        M, is_correlated = self.shape[1], given(self, "teacher_overlaps") is not None
        is_view = state._hidden is None and state.R.shape[-1] == M
        knows_T = state._T is not None or not is_correlated
        if is_view and knows_T and (state._C is not None or not has_spectrum(self)):
            return call(state)
        now = self.at(alpha := args[1] if len(args) > 1 else kwargs.get("alpha", 0.0))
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

    vars(wrapper)["for_any_state"] = True
    return wrapper


def _in_bands(call: Callable[[State], Any], now: Any, state: State, alpha: Any) -> Any:
    world = World.of(now)
    own = world.rows_of(tracked(now, state, alpha), world.layout.predicting)
    return world.mean(world.each_task(lambda view, _: call(view), own, in_turn=True))
