"""The interface and the shared loops of the engines.

A carry is an engine's internal form of its runs. The frame is the orthonormal set of vectors whose
combinations are the teachers.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.host import is_accelerated
from .._core.bands import Tracked
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.step import inputs_of
from .._core.world import World
from .._jax.reversible import Body, reversible
from .._jax.trees import select
from .random import Words, most_examples
from .vectors import Clusters, Constants

_LONGEST_BURST = 32  # iterations; see `_in_bursts`
_BURST_BYTES = 2**28  # moving this much takes longer than a round trip to the host


class AbstractEngine(eqx.Module):
    """Advances runs at finite N. The first axis of keys, states and carries is the runs."""

    name: ClassVar[str]

    N: Any  # an integer, which `for_any_N` may turn into a float
    dtype: np.dtype = eqx.field(static=True)
    # Whether the loops are shaped for a GPU or TPU. The runs are the same either way.
    accelerator: bool = eqx.field(static=True, default_factory=is_accelerated)
    # With a spectrum, the `Division` of the coordinates, which `for_any_N` sets.
    division: Any = eqx.field(default=None, kw_only=True)
    # Whether the loops support reverse-mode derivatives, which take longer to trace.
    is_reversible: bool = eqx.field(static=True, default=False, kw_only=True)

    def for_any_N(self, model: AbstractModel) -> Self:
        """The engine with arrays for what depends on N, if possible, so that one compiled program
        serves every N.
        """
        return self

    def most_examples(self) -> int:
        return most_examples()

    def least_segment(self) -> float:
        """The fewest examples worth a call, if they may take far longer than `cost` says."""
        return np.inf

    def is_too_slow(self, carry: Any) -> Array | bool:
        """Whether the runs have been abandoned, since they would take too long."""
        return False

    @abc.abstractmethod
    def factor(self, model: AbstractModel, start: Tracked) -> Any:
        """Factors a batch of starts for `realise`. This may need an eigendecomposition."""

    @abc.abstractmethod
    def realise(self, model: AbstractModel, keys: Words, factors: Any) -> Any:
        """The carry at the start."""

    @abc.abstractmethod
    def advance(
        self, model: AbstractModel, keys: Words, carry: Any, first: Array, last: Array
    ) -> Any:
        """Learns from the examples first, …, last − 1."""

    @abc.abstractmethod
    def turn(self, keys: Words, carry: Any, move: Move) -> Any:
        """Moves the whole frame at random, as a switch does. The keys must not be used again."""

    @abc.abstractmethod
    def state(self, carry: Any) -> Tracked:
        """The overlaps with the frame and among the students, and the extras."""

    @abc.abstractmethod
    def narrowest(self, model: AbstractModel) -> int:
        """The fewest runs that keep a core busy."""

    @abc.abstractmethod
    def cost(self, model: AbstractModel) -> float:
        """Roughly the nanoseconds that one example of one run takes on a CPU."""

    @abc.abstractmethod
    def footprint(self, model: AbstractModel) -> int:
        """Roughly the bytes that one run works in."""

    def measure(
        self, model: AbstractModel, carry: Any, state: Tracked, alpha: Array, is_kept: Any
    ) -> Any:
        """The record of each run, given the carry and its tracked state. Unless `is_kept`, the
        record is discarded, and costly parts may be left out.
        """
        return jax.vmap(lambda one: measure(model, one, alpha))(state)

    def tile_cost(self, model: AbstractModel, runs: int) -> float:
        """Roughly the nanoseconds that one example takes for all runs of a tile."""
        if not self.accelerator:
            return min(runs, 128) * self.cost(model)
        # A guess, from a few launches of kernels and from memory that moves 10¹² bytes a second.
        return 2e4 + runs * self.footprint(model) / 1e3

    def rounded(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), tree)

    def constants(self, model: AbstractModel, example: Array) -> Constants:
        """The constants of the step at that example, in the engine's dtype."""
        return self.constants_at(model, self.alpha(example))

    def constants_at(self, model: AbstractModel, alpha: Array) -> Constants:
        now = model.at(alpha)
        priors, means, variances = inputs_of(self.rounded(now), self.rounded(alpha))
        clusters, amount = Clusters(priors, means, jnp.sqrt(variances)), now.delta * (1 / self.N)
        drift = amount, jnp.sqrt(Move.random_turn(amount).fresh)
        return self.rounded(
            Constants(now, World.of(now), clusters, alpha, self.per_example, *drift)
        )

    def constants_from(self, model: AbstractModel, first: Array) -> Callable[[Array], Constants]:
        """`constants` for a loop. What cannot change is worked out once, before it."""
        if model.timeline:
            return functools.partial(self.constants, model)
        steady = self.constants(model, first)
        return lambda example: steady._replace(alpha=self.rounded(self.alpha(example)))

    def alpha(self, example: Any) -> Float[Array, ""]:
        # Not a division: at a schedule's jump, the last bit decides which value an example sees.
        return example * (1 / self.N)

    @property
    def per_example(self) -> Float[Array, ""]:
        """The step in α."""
        return jnp.asarray(1 / self.N, self.dtype)

    def loop(self, first: Array, last: Array, body: Body, carry: Any) -> Any:
        """`fori_loop`, over examples."""
        loop = _in_bursts if self.accelerator else jax.lax.fori_loop
        if self.is_reversible:
            return reversible(loop, first, last, body, carry)
        return loop(first, last, body, carry)

    def short_loop(self, first: Array, last: Array, body: Body, carry: Any, longest: int) -> Any:
        """`fori_loop`, with at most `longest` iterations."""
        if self.is_reversible:
            return reversible(jax.lax.fori_loop, first, last, body, carry, longest)
        return jax.lax.fori_loop(first, last, body, carry)

    def store(self, arrays: Any) -> Any:
        """Makes XLA keep these arrays, and not repeat their work for each consumer."""
        return arrays if self.accelerator else jax.lax.optimization_barrier(arrays)


def _in_bursts(first: Array, last: Array, body: Body, carry: Any) -> Any:
    """`fori_loop` for an accelerator, which waits for the host at each iteration of a loop of
    unknown length. So the iterations come in bursts of a fixed number; spare ones change nothing.
    """
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(carry))
    turns = min(max(_BURST_BYTES // size, 1), _LONGEST_BURST)

    def burst(index: Array, carry: Any) -> Any:
        def turn(offset: Array, carry: Any) -> Any:
            at = first + index * turns + offset
            return select(at < last, body(at, carry), carry)

        return jax.lax.fori_loop(0, turns, turn, carry)

    return jax.lax.fori_loop(0, -((first - last) // turns), burst, carry)
