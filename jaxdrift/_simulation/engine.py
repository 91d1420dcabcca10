"""What the two engines have in common."""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._models.base import AbstractModel, Inputs
from .._models.state import State
from .random import Words


@dataclass(frozen=True)
class AbstractEngine(abc.ABC):
    """Takes exact steps at finite N. The first axis of keys, states and carries is the runs."""

    N: int
    dtype: np.dtype

    @abc.abstractmethod
    def realise(self, keys: Words, start: State) -> Any:
        """The carry of runs with these order parameters."""

    @abc.abstractmethod
    def advance(
        self, model: AbstractModel, keys: Words, carry: Any, first: Array, last: Array
    ) -> Any:
        """Learns from the examples first, …, last − 1."""

    @abc.abstractmethod
    def state(self, carry: Any) -> State:
        """The order parameters."""

    @abc.abstractmethod
    def cost(self, model: AbstractModel) -> int:
        """Roughly the nanoseconds that one example of one run takes on a CPU."""

    @abc.abstractmethod
    def footprint(self, model: AbstractModel) -> int:
        """Roughly the bytes that one run works in."""

    def rounded(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), tree)

    def alpha(self, example: Int[Array, ""]) -> Float[Array, ""]:
        return example / float(self.N)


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
