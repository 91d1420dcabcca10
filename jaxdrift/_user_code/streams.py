"""What `replay` needs of a learner: that it reads no teachers, and what kind of target it takes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._core.authorship import LOSS_METHODS, is_current, is_trusted
from .._core.dry_runs import trial_example
from .._core.state import State
from .._core.step import Example, Learner, has_method, has_target, inputs_of, step_of, with_target
from .._jax.dataflow import sources_of
from .contract import trial_answer
from .reading import findings
from .trials import generic_model

_RESERVED = {"loss", "baseline", "test_error", "count", "delay", "labels", "columns", "W"}
_RESERVED |= {"targets", "predictions", "losses", "errors", "baselines"}
_RESERVED |= {"running_baseline", "training_errors", "test_errors", "input_spread"}
_RESERVED |= {"score", "inputs", "measure", "N", "encoding", "treatment"}
_RESERVED |= {"predict", "probabilities"}
_DRAWS = 1024  # random examples, on which a user's `target` shows its labels


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Targets:
    """Converts between the numbers that stand for y in the loop and the learner's own targets."""

    # The learner's labels in rising order, or None if its targets are any numbers.
    labels: tuple[int, ...] | None
    # Whether cluster i has the i-th label, so that `example.label` is known.
    knows_clusters: bool = False

    def for_learner(self, y: Array) -> tuple[Array, Array]:
        """An example's target and its label."""
        if self.labels is None:
            return y, jnp.int32(0)
        is_chosen = y == np.arange(len(self.labels))
        target = jnp.sum(jnp.where(is_chosen, np.array(self.labels, np.int32), 0), dtype=np.int32)
        return target, y.astype(np.int32)

    def read(self, prediction: ArrayLike) -> Array:
        """The inverse of `for_learner`. An answer that is no label is −1."""
        if self.labels is None:
            return jnp.asarray(prediction, float).reshape(())
        is_chosen = jnp.reshape(prediction, ()) == np.array(self.labels, np.int32)
        return jnp.sum(jnp.where(is_chosen, 1.0 + np.arange(len(self.labels)), 0)) - 1


def targets_of(model: Learner) -> Targets:
    """Checks a learner for `replay`. Its `labels` are empty if only y can say how many it has."""
    labels = model.traits().labels
    if is_trusted(model):
        return Targets(labels)
    if "targets" not in (found := findings(model)):
        with jax.ensure_compile_time_eval():
            now = generic_model(model)
            _check_names(now)
            targets = _found_by_trial(now)
            if labels and is_current(model, "traits", LOSS_METHODS):
                targets = dataclasses.replace(targets, labels=labels)
            _check_reads(now, targets)
        found["targets"] = targets
    return found["targets"]


def _check_names(now: Learner) -> None:
    if taken := now.start().extras.keys() & _RESERVED:
        raise ValueError(
            f"{type(now).__name__} cannot call an extra {taken.pop()!r}, as a Replay has that "
            "already"
        )


def _found_by_trial(now: Learner) -> Targets:
    """A learner is a classifier if its targets are integers, or without `target` its answers."""
    if not has_target(now):
        kind = trial_answer(now).dtype.kind if has_method(now, "predict") else "f"
        return Targets({"b": (0, 1), "f": None}.get(kind, ()))
    (K, M), rng, clusters = now.shape, np.random.default_rng(0), len(inputs_of(now).priors)
    h, b, noise = (2 * rng.normal(size=(_DRAWS, n)) for n in (K, M, now.noises))
    label = np.arange(_DRAWS, dtype=np.int32) % clusters
    examples = Example(*map(jnp.asarray, (h, b, label, noise)))
    values = np.asarray(jax.vmap(lambda x: jnp.asarray(now.target(x, 0.0)))(examples))
    if values.size != _DRAWS:
        raise ValueError(
            f"replay gives one number for each row, but {type(now).__name__}.target has the shape "
            f"{values.shape[1:]}"
        )
    if values.dtype.kind not in "biu":
        return Targets(None)
    labels, indices = np.unique(values.ravel().astype(int), return_inverse=True)
    return Targets(tuple(labels.tolist()), np.array_equal(indices, label))


def _check_reads(now: Learner, targets: Targets) -> None:
    """Refuses a method that reads what a stream does not have, and an answer that peeks."""
    example, start = with_target(now, trial_example(now)), now.start()
    teachers = {"b": "example.b", "R": "state.R"} | (
        {} if targets.knows_clusters else {"label": "example.label"}
    )
    methods = {"step": lambda *x: step_of(now, *x)}
    methods |= {k: getattr(now, k) for k in ("loss", "predict") if has_method(now, k)}
    for name, method in methods.items():

        def call(parts: dict[str, Array], method: Callable[..., object] = method) -> Any:
            given = example._replace(b=parts["b"], label=parts["label"], target=parts["target"])
            return method(given, State(parts["R"], start.Q, **start.extras), 0.0)

        parts = {"R": start.R, "b": example.b, "label": example.label, "target": example.target}
        jaxpr = jax.make_jaxpr(call)(parts).jaxpr
        inputs = [frozenset()] * len(jaxpr.constvars) + [frozenset([x]) for x in sorted(parts)]
        read = frozenset().union(*sources_of(jaxpr, inputs, [], lambda _: False))
        where = f"{type(now).__name__}.{name}"
        if name == "predict" and read & {"target", "label"}:
            raise TypeError(f"{where} reads the target, which is not known before the prediction")
        if sources := read & teachers.keys():
            raise TypeError(
                f"{where} reads the teachers, through {teachers[min(sources)]}, and a stream has "
                "none. For replay it may read only example.h, example.target, state.Q and its "
                "extras"
            )
