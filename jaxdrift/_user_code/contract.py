"""Checks that a user's own learner keeps to the interface, so that mistakes are named early."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.checks import is_traced
from .._core.authorship import is_built_in, overrides
from .._core.dry_runs import as_a_view, needs_loss, observed, trial_example, trial_examples
from .._core.functions import traced_shape
from .._core.optimizer import optimizer_of, signal_of
from .._core.state import State, check_realisable, with_covariance, with_teachers
from .._core.step import Inputs, Step, has_target, inputs_of, loss_of, step_of, told
from .._jax.dataflow import reads

# Results have attributes of these names, which would hide an observable or an extra.
RESERVED = {"alpha", "error", "R", "Q", "specialization", "diverged", "status", "model", "final"}


def check(model: Any, varied: Collection[str] = ()) -> None:
    if is_built_in(model):
        return
    if overrides(model, "flow"):
        raise TypeError(
            f"{type(model).__name__} cannot define flow, which follows from step; state the change "
            "in step, and any closed forms in averages"
        )
    name, start, now = type(model).__name__, model.start(), model.at(0.0)
    if not isinstance(start, State) or start.R.ndim != 2:
        raise TypeError(f"{name}.start() must return one jaxdrift.State, got {start!r}")
    for extra in start.extras.keys() & {"T", "covariance"}:
        raise ValueError(f"{name} cannot call an extra {extra!r}, as every state has that already")
    check_realisable(f"{name}.start()", start.R, start.Q)
    start = as_a_view(now, start)
    (K, M), examples, example = model.shape, trial_examples(model), trial_example(model)

    def shapes(method: str, *args: Any, when: str = "") -> Any:
        function = functools.partial(_as_arrays, getattr(now, method))
        return traced_shape(
            f"{name}.{method} must be a method that{when}", function, *args, array=False
        )

    inputs = shapes("inputs", 0.0)
    found = [x.shape for x in inputs] if isinstance(inputs, Inputs) else None
    if not found or len(found[0]) != 1 or found != [found[0], (*found[0], M), found[0]]:
        raise ValueError(
            f"{name}.inputs must return jaxdrift.Inputs of shapes (S,), (S, {M}) and (S,) for S "
            f"clusters, got {found or inputs}"
        )
    given = f", given noises = {model.noises},"
    if overrides(now, "target"):
        shapes("target", example, 0.0, when=given)
    example = told(now, example, 0.0)
    step = shapes("step", example, start, 0.0, when=given)
    if not isinstance(step, Step):
        raise TypeError(f"{name}.step must return a jaxdrift.Step, got {step!r}")
    allowed = {extra: [x.shape, ()] for extra, x in start.extras.items()}
    allowed |= {"a": [(K,), *[()] * (K == 1)], "c": [(K,), (K, K), ()]}
    for part, value in [("a", step.a), ("c", step.c), *(step.extras or {}).items()]:
        if part not in allowed:
            raise ValueError(f"{name}.step changes {part!r}, which {name}.start() does not hold")
        if value.shape not in allowed[part]:
            matrix = f" or {(K, K)}" * (part == "c")
            raise ValueError(
                f"{name}.step must give {part} the shape {allowed[part][0]}{matrix}, "
                f"got {value.shape}"
            )
    if needs_loss(model):
        check_loss(model, model.optimizer)
    if now._purpose != "replay" and lacks_target(model):
        raise TypeError(
            f"{name} reads example.target, so outside replay it must define target(example, "
            "alpha), which says what the teachers tell it"
        )
    _check_is_number(f"{name}.error", shapes("error", start, 0.0))
    if taken := {*RESERVED, *optimizer_of(model).numbers} & {
        *shapes("observables", start, 0.0),
        *start.extras,
    }:
        raise ValueError(f"{name} cannot call an observable or an extra {taken.pop()!r}")

    if model.tasks is not None and "task_errors" in shapes("observables", start, 0.0):
        raise ValueError(f"{name} cannot call an observable 'task_errors' in a world of tasks")
    _check_reads_covariance(model, now)
    _check_reads_teachers(model, now, varied)

    inputs, error = inputs_of(now, 0.0), now.error(start, 0.0)
    steps = jax.vmap(functools.partial(step_of, now), (0, None, None))(examples, start, 0.0)
    if is_traced(inputs, error, steps):
        return
    for method, values in {"inputs": inputs, "error": error, "step": steps}.items():
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(values)):
            raise ValueError(f"{name}.{method} returned NaN or infinity at the default start")
    if signal_of(now) == "loss":
        optimizer = optimizer_of(now)
        least = jnp.min(
            jax.vmap(functools.partial(loss_of, now), (0, None, None))(examples, start, 0.0)
        ).astype(float)
        if not is_traced(pace := optimizer.pace(optimizer.first_numbers(least))) and np.isnan(pace):
            raise ValueError(
                f"{optimizer} needs a loss of at least 0, but {name}.loss gave {least:g}"
            )
    priors, _, variances = map(np.asarray, inputs)
    if abs(priors.sum() - 1) > 1e-9 or priors.min() < 0 or variances.min() <= 0:
        raise ValueError(
            f"{name}.inputs must have priors that sum to 1 and positive variances, got {priors} "
            f"and {variances}"
        )


def check_loss(model: Any, user: Any) -> None:
    name, now = type(model).__name__, model.at(0.0)
    if not callable(getattr(now, "loss", None)):
        raise TypeError(f"{user} needs {name} to define loss(example, state, alpha)")
    arguments = trial_example(model), as_a_view(now, now.start()), 0.0
    loss, must = functools.partial(_as_arrays, loss_of, now), f"{name}.loss must be a method that"
    _check_is_number(f"{name}.loss", traced_shape(must, loss, *arguments, array=False))


def lacks_target(model: Any) -> bool:
    """Whether the learner reads `example.target`, and only a stream can give it one."""
    now = model.at(0.0)
    example, state = trial_example(now), as_a_view(now, now.start())

    def learning(target: Any) -> Any:
        return observed(now, example._replace(target=target), state, 0.0)

    return not has_target(now) and reads(learning, jnp.zeros((), np.int32))


def _check_is_number(method: str, found: Any) -> None:
    if (shape := getattr(found, "shape", None)) != ():
        got = found if shape is None else f"shape {shape}"
        raise ValueError(f"{method} must return one number, got {got}")


def _check_reads_covariance(model: Any, now: Any) -> None:
    """Refuses code written for white inputs, which would give a plausible wrong number."""
    if model.spectrum is None:
        return
    start = as_a_view(now, now.start())
    if method := _ignoring(now, functools.partial(with_covariance, start), start.covariance):
        raise ValueError(
            f"{type(model).__name__}.{method} does not read state.covariance, so it takes the "
            "inputs to be white, which with a spectrum they are not"
        )


def _check_reads_teachers(model: Any, now: Any, varied: Collection[str]) -> None:
    """Refuses code written for orthonormal teachers, which would give a plausible wrong number."""
    T, start = model.teacher_overlaps, now.start()
    identity: Any = np.eye(model.shape[1])
    if T is None or model.spectrum is not None:  # `_check_reads_covariance` covers a spectrum
        return
    known = hasattr(T, "ndim") and not is_traced(T) and "teacher_overlaps" not in varied
    if known and np.array_equal(T if T.ndim else np.where(identity, 1, T), identity):
        return
    if method := _ignoring(now, functools.partial(with_teachers, start), identity):
        raise ValueError(
            f"{type(model).__name__}.{method} reads neither state.T nor state.covariance, so "
            "it takes the teachers to be orthonormal, which with teacher_overlaps they are not"
        )


def _ignoring(now: Any, state_with: Callable[[Any], State], matrix: Any) -> str | None:
    """The first of the user's own methods that does not read this part of a state."""
    for method in "error", "averages":

        def result(matrix: Any, method: str = method) -> Any:
            return getattr(now, method)(state_with(matrix), 0.0)

        if overrides(now, method) and not reads(result, matrix):
            return method
    return None


def _as_arrays(method: Any, *args: Any) -> Any:
    """Calls the method, and converts the lists and numbers in its result to arrays."""
    return jax.tree.map(jnp.asarray, method(*args), is_leaf=lambda x: type(x) in (list, tuple))
