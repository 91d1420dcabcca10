"""Finds by trial how a learner treats its students alike: whether the labels tell them apart, and
which axes of its extras are indexed by them.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._base.checks import is_traced
from .._core.authorship import has_user_code, is_trusted
from .._core.dry_runs import trial_example, trial_examples
from .._core.fields import without_parts
from .._core.functions import Missing
from .._core.state import State
from .._core.step import Example, Learner, Step, step_of, traits_of
from .._jax.dataflow import reads
from .._jax.program import HostProgram
from .reading import findings
from .trials import generic_model, generic_state

Axes = set[tuple[str, int]]  # each is an extra's name and the number of its axis

_MOST_GUESSES = 256


def may_meet_saddles(model: Learner) -> bool:
    """Whether the flow may treat two students or two teachers alike."""
    traits = traits_of(model)
    is_in_doubt = traits.parted_by_labels and has_user_code(model)
    return not traits.avoids_saddles or (is_in_doubt and not _reads_labels(model))


def starts_too_symmetric(model: Learner) -> bool | Array:
    """Whether the default start has a symmetry that the theory must break. It may be traced."""
    traits = traits_of(model)
    if traits.starts_too_symmetric or not (traits.parted_by_labels and has_user_code(model)):
        return traits.starts_too_symmetric
    return not _reads_labels(model) or _ignores_labels(model)


def _reads_labels(model: Learner) -> bool:
    if "reads labels" not in (found := findings(model)):
        example, now = trial_example(model), model.at(0.0)

        def step(label: Array) -> Step:
            return step_of(now, example._replace(label=label), now.start())

        found["reads labels"] = reads(step, example.label)
    return found["reads labels"]


@HostProgram
def _ignores_labels(model: Learner) -> Array:
    """Whether the step is the same for two labels at these parameters, even if it reads them."""
    now = jax.lax.stop_gradient(model).at(0.0)
    examples, step = trial_examples(now), jax.vmap(lambda x: step_of(now, x, now.start()))
    first, second = (step(examples._replace(label=examples.label + label)) for label in (0, 1))
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, first, second))).all()


def extra_dims(model: Learner) -> dict[str, tuple[str, ...]]:
    """The names of the axes of each extra in a user's default start, declared or found."""
    if is_trusted(model) or isinstance(model, Missing):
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


def _moving_with_students(now: Learner, shapes: dict[str, tuple[int, ...]], usual: Axes) -> Axes:
    """The fewest axes that must be renumbered with the students, for a step to stay the same.

    An axis of length K need not index students: a second layer may also have K units.
    """
    K, examples, state = now.shape[0], trial_examples(now), generic_state(now.start())
    numbering = np.roll(np.arange(K), 1)
    a, c, changes = before = _steps(now, examples, state)
    if is_traced(before):
        return usual

    def moved(extras: Mapping[str, ArrayLike], axes: Axes, lead: int) -> dict[str, Any]:
        extras = {name: np.asarray(x) for name, x in extras.items()}
        for name, axis in axes:
            extras[name] = np.take(extras[name], numbering, lead + axis)
        return extras

    def fits(axes: Axes) -> bool:
        R, Q = np.asarray(state.R)[numbering], np.asarray(state.Q)[numbering][:, numbering]
        others = examples._replace(h=np.asarray(examples.h)[:, numbering])
        after = _steps(now, others, State(R, Q, **moved(state.extras, axes, 0)))
        moved_c = (
            np.asarray(c)[:, numbering]
            if c.ndim == 2
            else np.asarray(c)[:, numbering][..., numbering]
        )
        expected = Step(a[:, numbering], moved_c, moved(changes, axes, 1))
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
def _steps(now: Learner, examples: Example, state: State) -> Step:
    return jax.vmap(functools.partial(step_of, now), (0, None, None))(
        examples, state, jnp.zeros(())
    )
