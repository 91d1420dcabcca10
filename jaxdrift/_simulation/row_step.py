"""What `replay` does with one row: it observes the row, scores its answer, and learns from it.

Learning is the weights engine's step. There are no teachers: the frame is all zeros, and an
`Example` has only h and the target.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._core.authorship import overrides
from .._core.dry_runs import largest_array
from .._core.model import AbstractModel
from .._core.state import RUNAWAY, State
from .._core.step import Example, has_method, loss_of, step_of
from .._core.world import layout_of
from .._jax.jaxprs import drop_unused
from .._jax.trees import select
from .._results.baselines import errors_of
from .._results.bookmark import Learnt
from .._user_code.streams import Targets
from . import random, vectors
from .engine import Constants
from .random import Store
from .vectors import Space, Stimulus, Vectors
from .weights import WeightsEngine

_LONG = 32  # entries; a user's code with a longer array would unroll into too many operations

# Sums over rows: "error", and if the learner has them "loss" and "strays", which counts the answers
# of a user's classifier that are no label.
type Sums = Mapping[str, Array | np.ndarray]
# The "predictions" and "losses" of one or more rows, as far as the learner has them.
type Answers = Mapping[str, Array | np.ndarray]
# A count that a program takes as an argument, so that another one compiles nothing.
type Integer = Int[Array | np.ndarray, ""] | np.int64


class Rows[Inputs, Values](NamedTuple):
    inputs: Inputs
    targets: Values  # numbers, or the indices of labels


type Row = Rows[Float[Array, " N"], Float[Array, ""]]


class Lesson(NamedTuple):
    """What stays the same throughout a pass over rows."""

    model: AbstractModel
    targets: Targets
    seed: Int[Array, ""]
    learnt: Integer  # the number of rows that were learnt before these
    N: int  # the table's own columns. With indicators, a row has more entries

    def engine(self) -> WeightsEngine:
        return WeightsEngine(self.N, np.dtype(float))

    def first_sums(self) -> Sums:
        names = ["error"]
        if has_method(self.model, "loss"):
            names.append("loss")
        if self.targets.labels is not None and overrides(self.model, "predict"):
            names.append("strays")
        return dict.fromkeys(names, np.zeros(()))

    def answer_names(self) -> list[str]:
        methods = {"predictions": "predict", "losses": "loss"}
        return [name for name, method in methods.items() if has_method(self.model, method)]

    def noise_of(self, engine: WeightsEngine) -> Callable[[Array], Float[Array, " noises"]]:
        """Maps an example's number to its standard normals, which are those of the seed's run 0."""
        key = random.run_keys(self.seed, jnp.array(0))
        return lambda example: engine.noise(self.model, engine.example_key(key, example))


class Observation(NamedTuple):
    """All that a row's score depends on, apart from its target and the model."""

    h: Float[Array, " K"]
    Q: Float[Array, "K K"]
    extras: dict[str, Array]
    is_sound: Bool[Array, ""]  # false if the fields show that the students have diverged


def can_unroll(model: AbstractModel) -> bool:
    """Whether the learner's code is short enough to be rewritten in scalars."""
    return largest_array(model) <= _LONG


def reads_only_lengths(lesson: Lesson) -> bool:
    """Whether the learner's methods read no more of Q than single entries Q[k, k]. All of Q takes K
    times as long as a row's fields.
    """
    model, targets = lesson.model, lesson.targets
    K, extras = model.shape[0], model.start().extras

    def call_methods(Q: Array, h: Array, y: Array, noise: Array, alpha: Array) -> object:
        now, example = model.at(alpha), _example(model, targets, y, noise)._replace(h=h)
        step = step_of(now, example, State(jnp.zeros(now.shape), Q, **extras), alpha)
        return step, score(
            targets, now, alpha, Observation(h, Q, extras, jnp.array(True)), y, noise
        )

    arguments = map(np.zeros, [(K, K), K, (), model.noises, ()])
    jaxpr = drop_unused(jax.make_jaxpr(call_methods)(*arguments).jaxpr)

    def takes_a_length(equation: JaxprEqn) -> bool:
        if equation.primitive.name != "slice":
            return False
        k = equation.params["start_indices"][0]
        corners = equation.params["start_indices"], equation.params["limit_indices"]
        return corners == ((k, k), (k + 1, k + 1))

    Q = jaxpr.invars[0]
    readers = [equation for equation in jaxpr.eqns if any(x is Q for x in equation.invars)]
    return all(map(takes_a_length, readers)) and not any(x is Q for x in jaxpr.outvars)


def space_of(overlaps: Callable[[Array, Array], Array], store: Store, only_lengths: bool) -> Space:
    """The space with these `overlaps`. With `only_lengths`, only the diagonal of Q is right."""

    def stored_overlaps(X: Array, Y: Array) -> Array:
        if only_lengths and X is Y:
            return with_lengths(store(jnp.sum(X**2, axis=1)))
        # With the fields stored, nothing reads the old students later, and they change in place.
        return store(overlaps(X, Y))

    return Space(stored_overlaps, store)


def with_lengths(lengths: Float[Array, " K"]) -> Float[Array, "K K"]:
    """A stand-in for Q that is right on its diagonal, and that XLA need never write out."""
    return jnp.broadcast_to(lengths, (len(lengths), len(lengths)))


def observe(
    space: Space, model: AbstractModel, learner: Learnt, row: Row, length: Float[Array, ""]
) -> tuple[Learnt, Observation]:
    """What the learner makes of a row of that squared length. Of itself only the `size` changes."""
    W = learner.vectors[layout_of(model).predicting]
    h = space.overlaps(W, row.inputs[None])[:, 0]
    is_sound = jnp.sum(h**2) <= RUNAWAY * learner.size * (1 + length)
    size = jnp.maximum(learner.size, jax.lax.stop_gradient(length + row.targets**2))
    return learner._replace(size=size), Observation(
        h, space.overlaps(W, W), learner.extras, is_sound
    )


def score(
    targets: Targets, now: AbstractModel, alpha: Array, seen: Observation, y: Array, noise: Array
) -> tuple[Sums, Answers]:
    """The row's terms of the sums, and its answers. All are NaN if the learner has diverged."""
    example = _example(now, targets, y, noise)._replace(h=seen.h)
    state = State(jnp.zeros(now.shape), seen.Q, **seen.extras)
    terms, answers = {}, {}
    if has_method(now, "loss"):
        loss = jnp.asarray(loss_of(now, example, state, alpha), float)
        terms["error"] = terms["loss"] = answers["losses"] = loss
    if has_method(now, "predict"):
        prediction = answers["predictions"] = targets.read(now.predict(example, state, alpha))
        terms["error"] = errors_of(prediction, y, targets.labels)
        terms["strays"] = 1.0 * (prediction == -1)
    factor = jnp.where(seen.is_sound & jnp.isfinite(terms["error"]), 1, jnp.nan)
    return jax.tree.map(lambda x: factor * x, (terms, answers))


def learn(
    space: Space,
    targets: Targets,
    constants: Constants,
    learner: Learnt,
    row: Row,
    noise: Array,
    learns: Bool[ArrayLike, ""],
) -> Learnt:
    """The learner after its step on the row, or as it was unless it `learns`."""
    (V, extras, size, state), now = learner, constants.model
    example = _example(now, targets, row.targets, noise)
    stimulus = Stimulus(row.inputs, example, np.int32(0), constants.world.A[0])  # pyright: ignore[reportArgumentType]
    before = Vectors(V, np.zeros((now.shape[1], V.shape[1])), extras, state)  # pyright: ignore[reportArgumentType]
    change, new_extras, new_state = vectors.learn(
        space, constants, before, stimulus, on_stream=True
    )
    V, extras, state = select(learns, (V + change, new_extras, new_state), (V, extras, state))
    return Learnt(V, extras, size, state)


def _example(now: AbstractModel, targets: Targets, y: Array, noise: Array) -> Example:
    target, label = targets.for_learner(y)
    return Example(jnp.zeros(0), np.zeros(now.shape[1]), label, noise, target)  # pyright: ignore[reportArgumentType]
