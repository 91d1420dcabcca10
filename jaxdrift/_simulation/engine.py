"""What the two engines have in common."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._models.base import AbstractModel
from .._models.drift import Rotation
from .._models.state import State
from .._models.step import Inputs
from .._trees import select
from .old_jax import IS_OLD
from .random import Words

_LONGEST_BURST = 32  # turns of a loop
_BURST_BYTES = 2**28  # a burst that moves this much outlasts a question to the host


class AbstractEngine(eqx.Module):
    """Takes exact steps at finite N. The first axis of keys, states and carries is the runs."""

    name: ClassVar[str]

    N: Any  # an integer, except in `for_any_N`
    dtype: np.dtype = eqx.field(static=True)
    # Whether the loops are shaped for a GPU or TPU. The runs are the same either way.
    accelerator: bool = eqx.field(
        static=True, default_factory=lambda: jax.default_backend() != "cpu"
    )

    def for_any_N(self, model: AbstractModel) -> Self:
        """The engine as a program takes it: with arrays for all that depends on N, if it can."""
        return self

    @abc.abstractmethod
    def factor(self, start: State) -> Any:
        """What `realise` needs of these order parameters. It may take their eigenvalues."""

    @abc.abstractmethod
    def realise(self, keys: Words, factors: Any) -> Any:
        """The carry at the start."""

    @abc.abstractmethod
    def advance(
        self, model: AbstractModel, keys: Words, carry: Any, first: Array, last: Array
    ) -> Any:
        """Learns from the examples first, …, last − 1."""

    @abc.abstractmethod
    def turn(self, keys: Words, carry: Any, rotation: Rotation) -> Any:
        """Moves the teachers once. The keys serve no other purpose."""

    @abc.abstractmethod
    def state(self, carry: Any) -> State:
        """The order parameters."""

    @property
    @abc.abstractmethod
    def narrowest(self) -> int:
        """The fewest runs that keep a core busy."""

    @abc.abstractmethod
    def cost(self, model: AbstractModel) -> int:
        """Roughly the nanoseconds that one example of one run takes on a CPU."""

    @abc.abstractmethod
    def footprint(self, model: AbstractModel) -> int:
        """Roughly the bytes that one run works in."""

    def tile_cost(self, model: AbstractModel, runs: int) -> float:
        """Roughly the nanoseconds that one example takes for all runs of a tile."""
        if not self.accelerator:
            return min(runs, 128) * self.cost(model)
        # A guess, from a few launches of kernels and from memory that moves 10¹² bytes a second.
        return 2e4 + runs * self.footprint(model) / 1e3

    def rounded(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), tree)

    def present_model(self, model: AbstractModel, example: Array) -> tuple[Any, Rotation, Array]:
        """The model, its drift and α at that example, in the engine's dtype."""
        now = model.at(self.alpha(example))
        return self.rounded((now, now.drift.rotation(self.N), self.alpha(example)))

    def alpha(self, example: Int[Array, ""]) -> Float[Array, ""]:
        # Not a division: at a schedule's jump, the last bit decides which value an example sees.
        return example * (1 / self.N)

    @property
    def per_example(self) -> Float[Array, ""]:
        """The step in α."""
        return jnp.asarray(1 / self.N, self.dtype)

    def loop(self, first: Array, last: Array, body: Callable[[Array, Any], Any], carry: Any) -> Any:
        """`fori_loop`. An accelerator asks the host at each turn of a loop of unknown length, so
        there the turns come in bursts of a fixed number, of which the spare ones change nothing.
        """
        if not self.accelerator:
            return jax.lax.fori_loop(first, last, body, carry)

        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(carry))
        turns = min(max(_BURST_BYTES // size, 1), _LONGEST_BURST)

        def burst(index: Array, carry: Any) -> Any:
            def turn(offset: Array, carry: Any) -> Any:
                at = first + index * turns + offset
                return select(at < last, body(at, carry), carry)

            return jax.lax.fori_loop(0, turns, turn, carry)

        return jax.lax.fori_loop(0, -((first - last) // turns), burst, carry)

    def store(self, example: Array) -> Callable[[Any], Any]:
        """A function that makes XLA keep arrays, and not repeat their work for each consumer."""
        if self.accelerator:
            return lambda arrays: arrays
        if not IS_OLD:
            return jax.lax.optimization_barrier

        # An old XLA drops barriers before it fuses, but cannot see that this loop never runs.
        def never(loop: Any) -> Any:
            return jnp.array(False), jax.tree.map(jnp.negative, loop[1])

        return lambda arrays: jax.lax.while_loop(lambda c: c[0], never, (example < 0, arrays))[1]


def gained(extras: dict[str, Array], changes: dict[str, Array], step: Array) -> dict[str, Array]:
    return {name: x + step * changes[name] for name, x in extras.items()}


class Clusters(NamedTuple):
    """`Inputs`, as a step draws from them."""

    priors: Float[Array, " S"]
    means: Float[Array, "S M"]
    deviations: Float[Array, " S"]

    @classmethod
    def of(cls, inputs: Inputs) -> "Clusters":
        return cls(inputs.priors, inputs.means, jnp.sqrt(inputs.variances))

    def pick(self, u: Float[Array, ""]) -> tuple[Array, Float[Array, " M"], Array]:
        """The label that the uniform number u picks, with its mean and its deviation."""
        label, mean, deviation = jnp.zeros((), np.int32), self.means[0], self.deviations[0]
        passed = 0
        for other in range(1, len(self.priors)):
            passed += self.priors[other - 1]
            later = u > passed
            label = jnp.where(later, np.int32(other), label)
            mean = jnp.where(later, self.means[other], mean)
            deviation = jnp.where(later, self.deviations[other], deviation)
        return label, mean, deviation
