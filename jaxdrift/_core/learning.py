"""How a learner's step moves its vectors, through its optimiser.

The flow, the fluctuations and both engines take the move from here. Only the tuned kernel of plain
descent in `_simulation/overlap_step.py` restates it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .fields import with_fields
from .moves import Move, applied
from .optimizer import optimizer_of
from .state import State
from .step import Example, Step, loss_of, step_of


class Learning(NamedTuple):
    """The move of the learner's rows V in a step with this c. V and the rows Y = a_k ξ may be
    vectors, or their overlaps with any other vectors.

    The step lasts for that `duration`. With None, all changes are those in a unit of α.
    """

    now: Any
    c: Array
    duration: Any

    @classmethod
    def of(cls, now: Any, c: Array, extras: dict[str, Array], duration: Any = None) -> "Learning":
        return cls(paced(now, extras), c, duration)

    def change(self, V: Float[Array, "rows n"], Y: Float[Array, "K n"]) -> Float[Array, "rows n"]:
        now, c, K = self.now, self.c, len(Y)
        if self.is_simple:
            duration = 1 if self.duration is None else self.duration
            return Move(-(now.gamma + now.eta * c) * duration, now.eta * duration).change(V, Y)
        optimizer = optimizer_of(now)
        blocks = {name: V[i * K : (i + 1) * K] for i, name in enumerate(optimizer.vectors)}
        W = blocks["students"]

        def change(duration: Any) -> Array:
            descent, decay = now.eta * duration * (Y - applied(c, W)), -now.gamma * duration * W
            changes = optimizer.move(blocks, descent, decay, duration)
            return jnp.concatenate([changes[name] for name in blocks])

        if self.duration is not None:
            return change(self.duration).astype(Y.dtype)
        return jax.jvp(change, (jnp.zeros(()),), (jnp.ones(()),))[1]

    def of_input(self, Y: Float[Array, "K n"]) -> Float[Array, "rows n"]:
        """The part of `change` that comes from Y."""
        rows = len(optimizer_of(self.now).vectors) * len(Y)
        return self.change(np.zeros((rows, Y.shape[1]), Y.dtype), Y)  # pyright: ignore[reportArgumentType]

    def noise(self, aa: Float[Array, "K K"]) -> Float[Array, "rows rows"]:
        """What the Gram matrix gains in a unit of α from the steps' own squares."""
        return self.now.eta**2 * aa if self.is_simple else self.of_input(self.of_input(aa).T)

    def stretch(self, squared: Array, gained: Array) -> Float[Array, " K"]:
        """The relative growth that restores each student's length, after its `squared` length has
        `gained` that much.
        """
        if self.duration is not None:
            # This is 1/factor − 1, in a form that keeps its digits when little is gained.
            factor = jnp.sqrt(1 + gained / squared)
            return -gained / (squared * factor * (1 + factor))
        if anchor := optimizer_of(self.now)._anchor:
            # Any lengths would be stationary, and the Jacobian singular. So pull towards `kept`.
            kept, rate = anchor
            gained += rate * (squared - kept)
        return -gained / (2 * squared)

    @property
    def is_simple(self) -> bool:
        """Whether each student just shrinks and gains a multiple of the input."""
        return self.now.optimizer is None and jnp.ndim(self.c) < 2


def paced(now: Any, extras: dict[str, Array]) -> Any:
    """The constant model with the η that its optimiser chooses at a state with these extras."""
    return with_fields(now, eta=now.eta * now.optimizer.pace(extras)) if now.optimizer else now


def respond(now: Any, example: Example, view: State, alpha: Any) -> Step:
    """The learner's step, with the gains of the optimiser's numbers among those of the extras."""
    step, optimizer = step_of(now, example, view, alpha), optimizer_of(now)
    if not optimizer.numbers:
        return step
    loss = jnp.asarray(loss_of(now, example, view, alpha)).astype(example.h.dtype)
    return step._replace(extras=step.extras | optimizer.gains(view.extras, loss))
