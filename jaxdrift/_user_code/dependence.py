"""Finds the operations in a user's code that could make the flow jump along a curve.

The solver must land on such a jump, and a derivative in any number that moves the jump must be NaN.
A trace only shows that an operation could jump, so it is called a suspect. Whether the flow does
jump there is found out during the solve, in `_theory/step_control.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxtyping import Array, ArrayLike

from .._core import fields
from .._core.authorship import is_trusted
from .._core.bands import Tracked
from .._core.dry_runs import trial_example
from .._core.state import State
from .._core.step import Example, Learner, inputs_of
from .._core.timeline import Schedule, value_at
from .._core.world import World
from .._jax.dataflow import Sources, sources_of
from .._jax.jaxprs import HIGH_LEVEL, is_real, operation, within
from .._jax.operations import may_jump, may_step
from .branches import branch_of, trends_of
from .reading import dynamics


class Suspect(NamedTuple):
    """The operations through which a user's code could make the flow jump, in α or in the state."""

    # The branch of these operations at a solver's state and an α.
    branch: Callable[[Tracked, Any], Array]
    # The sum of the numbers that move the time of such a jump. Its value means nothing: it is what
    # a NaN derivative is attached to.
    movers: Any
    # Whether some of the operations lie within a loop, where the branch may miss their steps.
    is_hidden: bool


def _with_declared_at(model: Learner, alpha: ArrayLike) -> Any:
    """The model in which the schedules that declare their jumps hold their values at that α."""
    schedules = {path: s for path, (s, _) in model.schedules().items() if hasattr(s, "jumps")}
    return fields.with_values(
        model, {path: jnp.asarray(s(alpha), float) for path, s in schedules.items()}
    )


def suspects(model: Learner, state: Tracked) -> tuple[Suspect | None, Suspect | None]:
    """The operations that could jump as α changes, and those that could as the state does.

    Either is None if there are none. `state` serves only for its shapes.

    An operation that also reads an example's fields is left out, since the average smooths it.
    """
    if is_trusted(model) and not _with_declared_at(model, 0.0).schedules():
        return None, None

    def code(model: Learner, state: State, example: Example, alpha: ArrayLike) -> Any:
        # `at` would also compare each value with its range, which is no jump.
        held = _with_declared_at(model, 0.0)
        values = {path: value_at(s, alpha) for path, (s, _) in held.schedules().items()}
        now = fields.with_values(held, values).at(alpha)
        return dynamics(now, example, state, alpha)

    def task_states(state: Tracked, alpha: ArrayLike) -> State:
        """The state as the learner sees it in each task. Any of these may reach a threshold."""
        world = World.of(model.at(alpha))
        return world.each_task(
            lambda task_state, _: task_state, world.rows_of(state, world.layout.learning)
        )

    example, task_state = (
        trial_example(model),
        jax.tree.map(lambda x: x[0], task_states(state, 0.0)),
    )
    trace = jax.make_jaxpr(code)(model, task_state, example, 0.0)
    numbers = [*trace.consts, *jax.tree.leaves(model)]
    of_example = ["fields", "fields", "label", "fields"]  # h, b, the label and the noise
    of_state = ["state"] * len(jax.tree.leaves(task_state))
    names = [*range(len(numbers)), *of_state, *of_example, "alpha"]
    found: list[tuple[Any, Sources]] = []
    sources_of(trace.jaxpr, [frozenset([name]) for name in names], found, lambda _: True)

    def suspect(source: str) -> Suspect | None:
        dependent = [(x, reads) for x, reads in found if source in reads and "fields" not in reads]
        jumps = [(x, reads) for x, reads in dependent if any(map(may_jump, within(x)))]
        # A smooth pulse in α makes no jump, but the solver must still be led to it.
        if not (dependent if source == "alpha" else jumps):
            return None

        def branch(state: Tracked, alpha: ArrayLike) -> Array:
            def of_cluster(task_state: State, label: Array) -> Array:
                inputs = jax.tree.leaves(
                    (numbers, task_state, example._replace(label=label), alpha)
                )
                parts = (branch_of, trends_of) if source == "alpha" else (branch_of,)
                arguments = trace.jaxpr, jax.lax.stop_gradient(inputs), dict(dependent)
                return jnp.concatenate([part(*arguments) for part in parts])

            every = jax.vmap(jax.vmap(of_cluster, (None, 0)), (0, None))
            labels = jnp.arange(len(inputs_of(model).priors), dtype=example.label.dtype)
            return every(jax.lax.stop_gradient(task_states(state, alpha)), labels).ravel()

        # When the state reaches a threshold depends on everything.
        read = frozenset().union(*(reads for _, reads in jumps))
        causes = [x for i, x in enumerate(numbers) if source == "state" or i in read]
        total = sum(jnp.sum(x) for x in causes if jnp.issubdtype(jnp.result_type(x), jnp.floating))
        return Suspect(branch, total, any(_hides_steps(x) for x, _ in jumps))

    return suspect("alpha"), suspect("state")


def _hides_steps(equation: JaxprEqn) -> bool:
    is_loop = operation(equation) in ("scan", "while", HIGH_LEVEL)
    return is_loop and any(map(is_real, equation.outvars)) and any(map(may_step, within(equation)))


def numbers_feeding(schedule: Schedule, is_selected: Callable[[JaxprEqn], bool]) -> list[Any]:
    """The numbers that a function of α closes over and feeds into the selected operations."""
    trace, found = jax.make_jaxpr(lambda alpha: value_at(schedule, alpha))(0.0), []
    inputs = [*(frozenset([i]) for i in range(len(trace.consts))), frozenset()]
    sources_of(trace.jaxpr, inputs, found, is_selected)
    return [x for i, x in enumerate(trace.consts) if any(i in sources for _, sources in found)]
