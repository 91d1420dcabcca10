"""Checks that a user's own learner keeps to the interface, so that mistakes are named early."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import is_traced
from .._core.authorship import overrides
from .._core.dry_runs import as_a_view, step_and_loss, trial_example, trial_examples
from .._core.fields import declared_fields
from .._core.functions import traced_shape
from .._core.optimizer import optimizer_of, signal_of
from .._core.orders import closed_form
from .._core.state import State, View, check_realisable, with_covariance
from .._core.step import (
    Inputs,
    Learner,
    Step,
    has_method,
    has_target,
    inputs_of,
    loss_of,
    needs_loss,
    step_of,
    with_target,
)
from .._core.traits import Traits
from .._jax.dataflow import reads

# Results have attributes of these names, which would hide an observable or an extra.
RESERVED = {"alpha", "error", "R", "Q", "specialization", "diverged", "status", "model", "final"}
_ROUNDED_PRIORS = 1e-9  # by how much their sum may miss 1


def check_learner(model: Learner) -> None:
    """Checks what every verb uses: the start, the inputs, the step and any loss that is needed."""
    if overrides(model, "flow"):
        raise TypeError(
            f"{type(model).__name__} cannot define flow, which follows from step; state the change "
            "in step, and any closed forms in mean_step"
        )
    now = model.at(0.0)
    _check_start(model)
    _check_traits(model)
    _check_inputs(now)
    _check_step(now)
    if needs_loss(model):
        check_loss(model, model.optimizer)
    _check_names(now)
    _check_values(now)


def check_with_teachers(model: Learner, varied: Collection[str] = ()) -> None:
    """Checks the rest, which a learner for `replay` alone may lack: its target and its error."""
    name, now = type(model).__name__, model.at(0.0)
    if lacks_target(model):
        raise TypeError(
            f"{name} reads example.target, so outside replay it must define target(example, "
            "alpha), which says what the teachers tell it"
        )
    start = _first_view(now)
    _check_is_number(f"{name}.error", _shapes(now, "error", start, 0.0))
    _check_reads_covariance(model, now)
    _check_reads_teachers(model, now, varied)
    _check_is_finite(f"{name}.error", now.error(start, 0.0))


def _check_start(model: Learner) -> None:
    name, start = type(model).__name__, model.start()
    if not isinstance(start, State) or start.R.ndim != 2:
        raise TypeError(f"{name}.start() must return one jaxdrift.State, got {start!r}")
    if taken := start.extras.keys() & {"T", "covariance"}:
        raise ValueError(
            f"{name} cannot call an extra {taken.pop()!r}, as every state has that already"
        )
    check_realisable(f"{name}.start()", start.R, start.Q)


def _check_traits(model: Learner) -> None:
    name = type(model).__name__
    if not isinstance(traits := model.traits(), Traits):
        raise TypeError(f"{name}.traits() must return a jaxdrift.Traits, got {traits!r}")
    if unknown := {*traits.extra_rates, *traits.chances} - declared_fields(type(model)).keys():
        raise ValueError(f"{name}.traits() names {unknown.pop()!r}, but it has no such field")


def _check_inputs(now: Learner) -> None:
    inputs, M = _shapes(now, "inputs", 0.0), now.shape[1]
    found = [x.shape for x in inputs] if isinstance(inputs, Inputs) else None
    if not found or len(found[0]) != 1 or found != [found[0], (*found[0], M), found[0]]:
        raise ValueError(
            f"{type(now).__name__}.inputs must return jaxdrift.Inputs of shapes (S,), (S, {M}) and "
            f"(S,) for S clusters, got {found or inputs}"
        )


def _check_step(now: Learner) -> None:
    name, K, start = type(now).__name__, now.shape[0], _first_view(now)
    example, given = trial_example(now), f", given noises = {now.noises},"
    if overrides(now, "target"):
        _shapes(now, "target", example, 0.0, when=given)
    step = _shapes(now, "step", with_target(now, example, 0.0), start, 0.0, when=given)
    if not isinstance(step, Step):
        raise TypeError(f"{name}.step must return a jaxdrift.Step, got {step!r}")
    allowed = {extra: [x.shape, ()] for extra, x in start.extras.items()}
    allowed |= {"a": [(K,), ()] if K == 1 else [(K,)], "c": [(K,), (K, K), ()]}
    for part, value in [("a", step.a), ("c", step.c), *(step.extras or {}).items()]:
        if part not in allowed:
            raise ValueError(f"{name}.step changes {part!r}, which {name}.start() does not hold")
        if value.shape not in allowed[part]:
            matrix = f" or {(K, K)}" if part == "c" else ""
            raise ValueError(
                f"{name}.step must give {part} the shape {allowed[part][0]}{matrix}, "
                f"got {value.shape}"
            )


def _check_names(now: Learner) -> None:
    name, start = type(now).__name__, _first_view(now)
    observables = _shapes(now, "observables", start, 0.0)
    if taken := {*RESERVED, *optimizer_of(now).numbers} & {*observables, *start.extras}:
        raise ValueError(f"{name} cannot call an observable or an extra {taken.pop()!r}")
    if now.tasks is not None and "task_errors" in observables:
        raise ValueError(f"{name} cannot call an observable 'task_errors' in a world of tasks")


def _check_values(now: Learner) -> None:
    """Tries the learner on a few examples at its default start."""
    name, start, examples = type(now).__name__, _first_view(now), trial_examples(now)
    inputs = inputs_of(now, 0.0)
    steps = jax.vmap(lambda example: step_of(now, example, start, 0.0))(examples)
    if is_traced(inputs, steps):
        return
    _check_is_finite(f"{name}.inputs", inputs)
    _check_is_finite(f"{name}.step", steps)
    if signal_of(now) == "loss":
        optimizer = optimizer_of(now)
        losses = jax.vmap(lambda example: loss_of(now, example, start, 0.0))(examples)
        least = jnp.min(losses).astype(float)
        if not is_traced(pace := optimizer.pace(optimizer.first_numbers(least))) and np.isnan(pace):
            raise ValueError(
                f"{optimizer} needs a loss of at least 0, but {name}.loss gave {least:g}"
            )
    priors, _, variances = map(np.asarray, inputs)
    if abs(priors.sum() - 1) > _ROUNDED_PRIORS or priors.min() < 0 or variances.min() <= 0:
        raise ValueError(
            f"{name}.inputs must have priors that sum to 1 and positive variances, got {priors} "
            f"and {variances}"
        )


def _check_is_finite(method: str, values: object) -> None:
    if not is_traced(values) and not all(np.isfinite(x).all() for x in jax.tree.leaves(values)):
        raise ValueError(f"{method} returned NaN or infinity at the default start")


def _first_view(now: Learner) -> State:
    return as_a_view(now, now.start())


def _shapes(now: Learner, method: str, *arguments: object, when: str = "") -> Any:
    """The shapes of what a method returns. Raises if JAX cannot trace it."""
    function = functools.partial(_as_arrays, getattr(now, method))
    must = f"{type(now).__name__}.{method} must be a method that{when}"
    return traced_shape(must, function, *arguments, array=False)


def check_answers(model: Learner) -> None:
    """Checks `loss` and `predict`, of which `replay` needs one or both."""
    name, now = type(model).__name__, model.at(0.0)
    if has_method(now, "loss") or not has_method(now, "predict"):
        check_loss(now, "replay")
    if has_method(now, "predict") and (answer := trial_answer(now)).size != 1:
        raise ValueError(f"{name}.predict must return one number, got shape {answer.shape}")


def trial_answer(now: Learner) -> jax.ShapeDtypeStruct:
    """The shape and dtype of what `predict` returns."""
    arguments = with_target(now, trial_example(now)), now.start(), 0.0
    must = f"{type(now).__name__}.predict must be a method that"
    return traced_shape(must, now.predict, *arguments)


def check_loss(model: Learner, user: object) -> None:
    name, now = type(model).__name__, model.at(0.0)
    if not has_method(now, "loss"):
        raise TypeError(f"{user} needs {name} to define loss(example, state, alpha)")
    arguments = trial_example(model), _first_view(now), 0.0
    loss, must = functools.partial(_as_arrays, loss_of, now), f"{name}.loss must be a method that"
    _check_is_number(f"{name}.loss", traced_shape(must, loss, *arguments, array=False))


def lacks_target(model: Learner) -> bool:
    """Whether the learner reads `example.target`, and only a stream can give it one."""
    now = model.at(0.0)
    example, state = trial_example(now), _first_view(now)

    def learning(target: Array) -> Any:
        return step_and_loss(now, example._replace(target=target), state, 0.0)

    return not has_target(now) and reads(learning, jnp.zeros((), np.int32))


def _check_is_number(method: str, found: object) -> None:
    if (shape := getattr(found, "shape", None)) != ():
        got = found if shape is None else f"shape {shape}"
        raise ValueError(f"{method} must return one number, got {got}")


def _check_reads_covariance(model: Learner, now: Learner) -> None:
    """Refuses code written for white inputs, which would give a plausible wrong number."""
    if model.spectrum is None:
        return
    start = _first_view(now)
    if method := _method_that_ignores(
        now, functools.partial(with_covariance, start), start.covariance
    ):
        raise ValueError(
            f"{type(model).__name__}.{method} does not read state.covariance, so it takes the "
            "inputs to be white, which with a spectrum they are not"
        )


def _check_reads_teachers(model: Learner, now: Learner, varied: Collection[str]) -> None:
    """Refuses code written for orthonormal teachers, which would give a plausible wrong number."""
    T, start = model.teacher_overlaps, now.start()
    identity: Any = np.eye(model.shape[1])
    if T is None or model.spectrum is not None:  # `_check_reads_covariance` covers a spectrum
        return
    known = hasattr(T, "ndim") and not is_traced(T) and "teacher_overlaps" not in varied
    if known and np.array_equal(T if T.ndim else np.where(identity, 1, T), identity):
        return
    if method := _method_that_ignores(now, functools.partial(View, start), identity):
        raise ValueError(
            f"{type(model).__name__}.{method} reads neither state.T nor state.covariance, so "
            "it takes the teachers to be orthonormal, which with teacher_overlaps they are not"
        )


def _method_that_ignores(
    now: Learner, state_with: Callable[[Array], State], matrix: Array
) -> str | None:
    """The first of the user's own methods that does not read this part of a state."""
    for method in ["error", "averages"] if closed_form(now) == "averages" else ["error"]:

        def result(matrix: Array, method: str = method) -> Any:
            return getattr(now, method)(state_with(matrix), 0.0)

        if overrides(now, method) and not reads(result, matrix):
            return method
    return None


def _as_arrays(method: Callable[..., object], *args: object) -> Any:
    """Calls the method, and converts the lists and numbers in its result to arrays."""
    return jax.tree.map(jnp.asarray, method(*args), is_leaf=lambda x: type(x) in (list, tuple))
