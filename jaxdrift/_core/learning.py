"""How a learner's step moves its vectors, through its optimiser.

The flow, the fluctuations and the engines take the move from here. Only the tuned kernel
in `_simulation/overlap_step.py` restates parts of it, in terms of overlaps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .fields import with_fields
from .moves import apply_coefficients
from .optimizer import AbstractOptimizer, Numbers, optimizer_of, signal_of
from .state import State
from .step import Example, Learner, Step, loss_of, step_of


class Learning(NamedTuple):
    """The move of the learner's rows V in a step with this c. V and the rows Y = a_k ξ may be
    vectors, or their overlaps with any other vectors.

    The step lasts for that `duration`. With None, all changes are those in a unit of α.
    """

    now: Any
    c: Array
    duration: Any
    # η with the optimiser's pace: a number, or one for each student and band. The columns of V and
    # Y then run through the bands again and again.
    eta: Any

    @classmethod
    def of(
        cls, now: Learner, c: Array, extras: dict[str, Array], duration: ArrayLike | None = None
    ) -> "Learning":
        return cls(now, c, duration, paced_eta(now, extras))

    def change(self, V: Float[Array, "rows n"], Y: Float[Array, "K n"]) -> Float[Array, "rows n"]:
        (now, c, _, eta), K = self, len(Y)
        if jnp.ndim(eta) and eta.shape[1] > 1:
            eta = jnp.tile(eta, Y.shape[1] // eta.shape[1])
        if self.is_simple:
            duration = 1 if self.duration is None else self.duration
            return -(now.gamma + eta * c[:, None]) * duration * V + eta * duration * Y
        optimizer = optimizer_of(now)
        blocks = {name: V[i * K : (i + 1) * K] for i, name in enumerate(optimizer.vectors)}
        W = blocks["students"]

        def change(duration: ArrayLike) -> Array:
            descent, decay = (
                eta * duration * (Y - apply_coefficients(c, W)),
                -now.gamma * duration * W,
            )
            changes = optimizer.move(blocks, descent, decay, duration)
            return jnp.concatenate([changes[name] for name in blocks])

        if self.duration is not None:
            return change(self.duration).astype(Y.dtype)
        return jax.jvp(change, (jnp.zeros(()),), (jnp.ones(()),))[1]

    def of_input(self, Y: Float[Array, "K n"]) -> Float[Array, "rows n"]:
        """The part of `change` that comes from Y."""
        rows = len(optimizer_of(self.now).vectors) * len(Y)
        return self.change(np.zeros((rows, Y.shape[1]), Y.dtype), Y)  # pyright: ignore[reportArgumentType]

    def noise(self, aa: Float[Array, "K K"]) -> Float[Array, "rows rows bands"]:
        """What the Gram matrix gains in a unit of α from the steps' own squares, if a band were the
        whole space and had the variance 1. Where the bands are alike, their axis has length 1.
        """
        eta = self.eta if jnp.ndim(self.eta) else jnp.full((len(aa), 1), self.eta)
        if self.is_simple:
            return eta[:, None] * eta * aa[..., None]
        plain = self._replace(eta=1.0)
        of_descent = plain.of_input(jnp.eye(len(aa)))
        return jnp.einsum("ik,ks,kl,ls,jl->ijs", of_descent, eta, aa, eta, of_descent)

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
        return is_descent(self.now) and jnp.ndim(self.c) == 1


def is_descent(model: Learner) -> bool:
    """Whether the optimiser does no more than set the rate of plain descent."""
    optimizer = optimizer_of(model)
    return type(optimizer).move is AbstractOptimizer.move and not optimizer.keeps_lengths


def paced_eta(now: Learner, extras: dict[str, Array]) -> Any:
    """The η that the optimiser chooses at a state with these extras."""
    return now.eta if now.optimizer is None else now.eta * now.optimizer.pace(extras)


def follow_squares(
    now: Learner, extras: dict[str, Array], squares: Array, unit: Array
) -> dict[str, Array]:
    """The extras after the optimiser's numbers have followed one example's `squares`."""
    gains = now.optimizer.gains(extras, squares)
    return extras | {
        name: extras[name] + (unit * x).astype(unit.dtype) for name, x in gains.items()
    }


def follow_on_a_stream(
    optimizer: AbstractOptimizer, extras: dict[str, Array], signal: Array, alpha: Array, unit: Array
) -> tuple[Numbers, Numbers]:
    """The optimiser's numbers before and after they follow the signal of the example at that α.

    A stream has no expected signal to begin from, so they begin from its first one. Then no span
    reaches back before the stream, which makes a running mean the plain mean of all signals so far
    until one memory has passed.
    """
    first = optimizer.first_numbers(signal)
    before = {name: jnp.where(alpha == 0, x, extras[name]) for name, x in first.items()}
    spans = {name: jnp.minimum(getattr(optimizer, name), alpha + unit) for name in optimizer.spans}
    gains = with_fields(optimizer, **spans).gains(extras | before, signal)
    return before, {name: x + unit * gains[name] for name, x in before.items()}


def respond(now: Learner, example: Example, view: State, alpha: ArrayLike) -> Step:
    """The learner's step, with the gains of any numbers that follow its loss among the extras'."""
    step, optimizer = step_of(now, example, view, alpha), optimizer_of(now)
    if signal_of(now) != "loss":
        return step
    loss = jnp.asarray(loss_of(now, example, view, alpha)).astype(example.h.dtype)
    return step._replace(extras=step.extras | optimizer.gains(view.extras, loss))
