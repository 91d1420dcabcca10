"""What the two engines have in common."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.model import AbstractModel
from .._core.moves import Move, random_turn
from .._core.state import State
from .._core.world import World
from .._host import is_accelerated
from .._trees import select
from .old_jax import IS_OLD, barrier
from .random import Words
from .reversible import Body, reversible
from .vectors import Clusters, Constants

_LONGEST_BURST = 32  # turns of a loop
_BURST_BYTES = 2**28  # a burst that moves this much outlasts a question to the host


class AbstractEngine(eqx.Module):
    """Takes exact steps at finite N. The first axis of keys, states and carries is the runs."""

    name: ClassVar[str]

    N: Any  # an integer, except in `for_any_N`
    dtype: np.dtype = eqx.field(static=True)
    # Whether the loops are shaped for a GPU or TPU. The runs are the same either way.
    accelerator: bool = eqx.field(static=True, default_factory=is_accelerated)
    # With a spectrum, the `Division` of the coordinates, which `for_any_N` sets.
    division: Any = eqx.field(default=None, kw_only=True)
    # Whether its loops have a reverse mode, which takes longer to trace.
    is_reversible: bool = eqx.field(static=True, default=False, kw_only=True)

    def for_any_N(self, model: AbstractModel) -> Self:
        """The engine as a program takes it: with arrays for all that depends on N, if it can."""
        return self

    @abc.abstractmethod
    def factor(self, model: AbstractModel, start: State) -> Any:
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
    def turn(self, keys: Words, carry: Any, move: Move) -> Any:
        """Gives the whole frame a random move. The keys serve no other purpose."""

    @abc.abstractmethod
    def state(self, carry: Any) -> State:
        """The overlaps with the frame and among the students, and the extras."""

    @abc.abstractmethod
    def narrowest(self, model: AbstractModel) -> int:
        """The fewest runs that keep a core busy."""

    @abc.abstractmethod
    def cost(self, model: AbstractModel) -> int:
        """Roughly the nanoseconds that one example of one run takes on a CPU."""

    @abc.abstractmethod
    def footprint(self, model: AbstractModel) -> int:
        """Roughly the bytes that one run works in."""

    def measure(
        self, model: AbstractModel, carry: Any, state: State, alpha: Array, is_kept: Any
    ) -> Any:
        """What a result holds of the carry, whose tracked state this is. A record that is not kept
        may leave out what is costly.
        """
        return jax.vmap(model.measure, (0, None))(state, alpha)

    def tile_cost(self, model: AbstractModel, runs: int) -> float:
        """Roughly the nanoseconds that one example takes for all runs of a tile."""
        if not self.accelerator:
            return min(runs, 128) * self.cost(model)
        # A guess, from a few launches of kernels and from memory that moves 10¹² bytes a second.
        return 2e4 + runs * self.footprint(model) / 1e3

    def rounded(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), tree)

    def constants(self, model: AbstractModel, example: Array) -> Constants:
        """Those at that example, in the engine's dtype."""
        now = model.at(alpha := self.alpha(example))
        priors, means, variances = self.rounded(now).mixture(self.rounded(alpha))
        clusters, amount = Clusters(priors, means, jnp.sqrt(variances)), now.delta * (1 / self.N)
        drift = amount, jnp.sqrt(random_turn(amount).fresh)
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
        """`fori_loop`, with at most that many turns."""
        if self.is_reversible:
            return reversible(jax.lax.fori_loop, first, last, body, carry, longest)
        return jax.lax.fori_loop(first, last, body, carry)

    def store(self, example: Array) -> Callable[[Any], Any]:
        """A function that makes XLA keep arrays, and not repeat their work for each consumer."""
        if self.accelerator:
            return lambda arrays: arrays
        if not IS_OLD:
            return jax.lax.optimization_barrier
        return lambda arrays: barrier(example < 0, arrays)


def _in_bursts(first: Array, last: Array, body: Body, carry: Any) -> Any:
    """An accelerator asks the host at each turn of a loop of unknown length, so there the turns
    come in bursts of a fixed number, of which the spare ones change nothing.
    """
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(carry))
    turns = min(max(_BURST_BYTES // size, 1), _LONGEST_BURST)

    def burst(index: Array, carry: Any) -> Any:
        def turn(offset: Array, carry: Any) -> Any:
            at = first + index * turns + offset
            return select(at < last, body(at, carry), carry)

        return jax.lax.fori_loop(0, turns, turn, carry)

    return jax.lax.fori_loop(0, -((first - last) // turns), burst, carry)
