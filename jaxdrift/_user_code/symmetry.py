"""Finds which axes of a learner's extras are indexed by its students."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.checks import is_traced
from .._core.authorship import is_built_in
from .._core.dry_runs import trial_examples
from .._core.fields import without_parts
from .._core.functions import Missing
from .._core.state import State
from .._core.step import Example, Step, step_of
from .trials import generic_model, generic_state

Axes = set[tuple[str, int]]  # each is an extra's name and the number of its axis

_MOST_GUESSES = 256


def extra_dims(model: Any) -> dict[str, tuple[str, ...]]:
    """The names of the axes of each extra in a user's default start, declared or found."""
    if is_built_in(model) or isinstance(model, Missing):
        return {}
    with jax.ensure_compile_time_eval():
        now = generic_model(without_parts(model))
        shapes, K = {name: x.shape for name, x in now.start().extras.items()}, now.shape[0]
        axes = {(name, 0) for name, shape in shapes.items() if shape == (K,)}
        if model.exchangeable and K > 1 and shapes.keys() - model.observable_dims.keys():
            axes = _moving_with_students(now, shapes, axes)

    def dims(name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
        words = itertools.chain(["student"], itertools.repeat("other_student"))
        return tuple(next(words) if (name, i) in axes else f"{name}_{i}" for i in range(len(shape)))

    return {name: model.observable_dims.get(name) or dims(name, x) for name, x in shapes.items()}


def _moving_with_students(now: Any, shapes: dict[str, tuple[int, ...]], usual: Axes) -> Axes:
    """The fewest axes that must be renumbered with the students, for a step to stay the same.

    An axis of length K need not index students: a second layer may also have K units.
    """
    K, examples, state = now.shape[0], trial_examples(now), generic_state(now.start())
    order = np.roll(np.arange(K), 1)
    a, c, changes = before = _steps(now, examples, state)
    if is_traced(before):
        return usual

    def moved(extras: dict[str, Any], axes: Axes, lead: int) -> dict[str, Any]:
        extras = {name: np.asarray(x) for name, x in extras.items()}
        for name, axis in axes:
            extras[name] = np.take(extras[name], order, lead + axis)
        return extras

    def fits(axes: Axes) -> bool:
        R, Q = np.asarray(state.R)[order], np.asarray(state.Q)[order][:, order]
        others = examples._replace(h=np.asarray(examples.h)[:, order])
        after = _steps(now, others, State(R, Q, **moved(state.extras, axes, 0)))
        moved_c = np.asarray(c)[:, order] if c.ndim == 2 else np.asarray(c)[:, order][..., order]
        expected = Step(a[:, order], moved_c, moved(changes, axes, 1))
        return jax.tree.all(jax.tree.map(np.allclose, after, expected))

    every = [(name, i) for name, shape in shapes.items() for i, n in enumerate(shape) if n == K]
    guesses = (set(x) for n in range(len(every) + 1) for x in itertools.combinations(every, n))
    found = next(filter(fits, [usual, *itertools.islice(guesses, _MOST_GUESSES)]), None)
    if found is None and set(every) != usual:
        raise ValueError(
            f"{type(now).__name__} is exchangeable, but no renumbering of its extras leaves its "
            'step the same; name their axes in observable_dims, with "student" for those that move'
        )
    return usual if found is None else found


@jax.jit
def _steps(now: Any, examples: Example, state: State) -> Step:
    return jax.vmap(functools.partial(step_of, now), (0, None, None))(
        examples, state, jnp.zeros(())
    )
