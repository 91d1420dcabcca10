"""What the two engines have in common."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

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

_BURST = 32


@dataclass(frozen=True)
class AbstractEngine(abc.ABC):
    """Takes exact steps at finite N. The first axis of keys, states and carries is the runs."""

    name: ClassVar[str]

    N: int
    dtype: np.dtype
    # Whether the loops are shaped for a GPU or TPU. The runs are the same either way.
    accelerator: bool = field(default_factory=lambda: jax.default_backend() != "cpu")

    @abc.abstractmethod
    def realise(self, keys: Words, start: State) -> Any:
        """The carry of runs with these order parameters."""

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

    def rounded(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), tree)

    def present_model(self, model: AbstractModel, example: Array) -> tuple[Any, Rotation, Array]:
        """The model, its drift and α at that example, in the engine's dtype."""
        now = model.at(self.alpha(example))
        return self.rounded((now, now.drift.rotation(self.N), self.alpha(example)))

    def alpha(self, example: Int[Array, ""]) -> Float[Array, ""]:
        return example / float(self.N)

    def loop(self, first: Array, last: Array, body: Callable[[Array, Any], Any], carry: Any) -> Any:
        """`fori_loop`. An accelerator asks the host at each turn of a loop of unknown length, so
        there the turns come in bursts of a fixed number, of which the spare ones change nothing.
        """
        if not self.accelerator:
            return jax.lax.fori_loop(first, last, body, carry)

        def burst(index: Array, carry: Any) -> Any:
            def turn(offset: Array, carry: Any) -> Any:
                at = first + index * _BURST + offset
                return select(at < last, body(at, carry), carry)

            return jax.lax.fori_loop(0, _BURST, turn, carry)

        return jax.lax.fori_loop(0, -((first - last) // _BURST), burst, carry)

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


def gained(extras: dict[str, Array], changes: dict[str, Array], N: int) -> dict[str, Array]:
    return {name: x + changes[name] / float(N) for name, x in extras.items()}


def cluster(inputs: Inputs, u: Float[Array, ""]) -> tuple[Array, Float[Array, " M"], Array]:
    """The label that the uniform number u picks, with its mean and its deviation."""
    deviations = jnp.sqrt(inputs.variances)
    label, mean, deviation = jnp.zeros((), np.int32), inputs.means[0], deviations[0]
    passed = 0
    for other in range(1, len(inputs.priors)):
        passed += inputs.priors[other - 1]
        later = u > passed
        label = jnp.where(later, np.int32(other), label)
        mean = jnp.where(later, inputs.means[other], mean)
        deviation = jnp.where(later, deviations[other], deviation)
    return label, mean, deviation
