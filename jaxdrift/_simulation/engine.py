"""What an engine must state, what it may, and the loops and constants that all engines share.

A *carry* is an engine's own form of its runs. The *frame* is the orthonormal set of vectors whose
combinations are the teachers.

The jobs know an engine only through `AbstractEngine`. A new one is a subclass, and a line in
`ENGINES` (limits.py). If it needs a new kind of carry, that goes into `_results/carries.py`, with
an entry in `_results/kinds.py`, so that results can hold it.
"""

import abc
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._base.checks import Condition
from .._base.host import is_accelerated
from .._core.bands import Tracked
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.orders import quadrature_order
from .._core.step import inputs_of
from .._core.world import World, diffusing_rows, layout_of
from .._jax.reversible import Body, reversible
from .._jax.trees import select
from .random import Words, most_examples

# The advice to a user whose earlier runs cannot go on.
BEGIN_ANEW = (
    "pass start.final to begin anew from its order parameters, or State(R, Q) after a table"
)
# The runs that a CPU's core advances side by side: enough to keep its vector registers busy, and
# the most whose state stays in its cache.
FILLS_REGISTERS, WIDEST_ON_A_CORE = 64, 128

# Up to this many options, a run chooses between each and the next, which vectorises over the runs.
# Beyond it, looking up the chosen one is faster.
_FEW_OPTIONS = 16
_LONGEST_BURST = 32  # iterations; see `_in_bursts`
_BURST_BYTES = 2**28  # moving this much takes longer than a round trip to the host
# Guesses for an accelerator: the time to launch one example's few kernels, and its memory's speed.
_LAUNCH_NANOSECONDS, _BYTES_PER_NANOSECOND = 2e4, 1e3


class Clusters(NamedTuple):
    """A learner's `Inputs`, with standard deviations in place of the variances."""

    priors: Float[Array, " S"]
    means: Float[Array, "S M"]
    deviations: Float[Array, " S"]

    def pick(self, u: Float[Array, ""]) -> tuple[Array, Float[Array, " M"], Array]:
        """The label that the uniform number u picks, with its mean and its deviation."""
        label, (mean, deviation), _ = pick_option(self.priors, u, (self.means, self.deviations))
        return label, mean, deviation


class Constants(NamedTuple):
    """What all runs share at one example."""

    model: AbstractModel
    world: World
    clusters: Clusters
    alpha: Array
    unit: Array  # the step in α, 1/N
    amount: Array  # of the drift, δ/N
    sine: Array  # the sine of a random turn by that amount, precomputed for the tuned kernel

    def add_changes(self, extras: dict[str, Array], changes: dict[str, Array]) -> dict[str, Array]:
        """The extras after a step, given their changes for each unit of α."""
        return {name: x + self.unit * changes[name] for name, x in extras.items()}


class AbstractEngine[Carry, Factors](eqx.Module):
    """Advances runs at finite N. The first axis of keys, states, factors and carries is the runs.

    A subclass states its `name` and the abstract methods. The other members have defaults that suit
    an engine which takes every example's exact step on the overlaps.
    """

    # The value of `simulate`'s `engine=`.
    name: ClassVar[str]
    # Whether the carry has real N-dimensional vectors. Then it is kept only on request, it serves
    # Optax, its sums are long, and float32 rounds coordinates where it would round overlaps.
    holds_vectors: ClassVar[bool] = False
    # Whether the runs follow the theory's flow. Then the model must pass the theory's checks, and
    # the flow's quadrature is checked like that of the recorded error.
    follows_flow: ClassVar[bool] = False
    # Whether `measure` calls the learner's `loss`, which must then be continuous for a derivative.
    measures_loss: ClassVar[bool] = False
    # Whether a CPU's tiles always have `narrowest` runs, so that one program serves any number.
    # That suits an engine that compiles slowly.
    has_fixed_tiles: ClassVar[bool] = False
    # If the runs have no derivatives at all: the reason, and what to use instead.
    why_no_derivatives: ClassVar[str | None] = None

    N: Any  # an integer, which `for_any_N` may turn into a float
    dtype: np.dtype = eqx.field(static=True)
    # Whether the loops are shaped for a GPU or TPU. The runs are the same either way.
    accelerator: bool = eqx.field(static=True, default_factory=is_accelerated)
    # With a spectrum, the `Division` of the coordinates, which `for_any_N` sets.
    division: Any = eqx.field(default=None, kw_only=True)
    # Whether the loops support reverse-mode derivatives, which take longer to trace.
    is_reversible: bool = eqx.field(static=True, default=False, kw_only=True)

    @abc.abstractmethod
    def factor(self, model: AbstractModel, start: Tracked) -> Factors:
        """Factors a batch of starts for `realise`. It runs on the host, and may call `eigh`."""

    @abc.abstractmethod
    def realise(self, model: AbstractModel, keys: Words, factors: Factors) -> Carry:
        """The carry at the start."""

    @abc.abstractmethod
    def advance(
        self, model: AbstractModel, keys: Words, carry: Carry, first: Array, last: Array
    ) -> Carry:
        """Learns from the examples first, …, last − 1. Where a call ends must change no run."""

    @abc.abstractmethod
    def turn(self, keys: Words, carry: Carry, move: Move) -> Carry:
        """Moves the whole frame at random, as a switch does. The keys must not be used again."""

    @abc.abstractmethod
    def state(self, carry: Carry) -> Tracked:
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

    @classmethod
    def for_model(cls, model: AbstractModel, N: int, dtype: np.dtype) -> "AbstractEngine":
        """The engine for that model, or one that stands in for it. Raises if there is none."""
        cls.check_room(model, N)
        return cls(N, dtype)

    @classmethod
    def check_room(cls, model: AbstractModel, N: int) -> None:
        if (least := cls.least_N(model)) > N:
            K, M = model.shape
            formulas = {K + M: "K + M = ", K + 2 * M: "K + 2M = "}
            formula = formulas.get(least, "") if layout_of(model).tracked == K + M else ""
            raise ValueError(
                f"N must be at least {formula}{least} for the {cls.name} engine, got {N}"
            )

    @classmethod
    def least_N(cls, model: AbstractModel) -> int:
        """The dimensions that the tracked vectors take, with those of a move of the frame."""
        return layout_of(model).tracked + fresh_directions(model)

    def for_any_N(self, model: AbstractModel) -> Self:
        """The engine with arrays for what depends on N, if possible, so that one compiled program
        serves every N. The compiled methods are called on this one.
        """
        return self

    def conditions(self, model: AbstractModel) -> Iterable[Condition]:
        """What this engine needs of the model's numbers, beyond what every engine does."""
        return ()

    def resume(
        self, model: AbstractModel, carry: Carry, is_same_call: Callable[[], ArrayLike]
    ) -> Carry:
        """The carry with which earlier runs go on under this model. Raises if they cannot.

        `is_same_call()` tells whether the model's numbers and the seed are still those runs' own.
        """
        return carry

    def carry_conditions(self, model: AbstractModel, carry: Carry) -> Iterable[Condition]:
        """What the numbers of an earlier carry must meet, with a flag for each run."""
        return ()

    @property
    def rounds_steps(self) -> bool:
        """Whether the steps are taken in float32, and not just the records rounded to it."""
        return self.dtype == np.float32

    def most_examples(self) -> int:
        return most_examples()

    def least_segment(self) -> float:
        """The fewest examples worth a call, if they may take far longer than `cost` says."""
        return np.inf

    def keeps_up(self, carry: Carry) -> Condition:
        """The runs have not been abandoned for taking too long."""
        return Condition(True, explain=str)

    def measure(
        self, model: AbstractModel, carry: Carry, state: Tracked, alpha: Array
    ) -> dict[str, Any]:
        """The fields of each run's `Records`, given the carry and its tracked state."""
        one = functools.partial(measure, model, alpha=alpha)
        if self.accelerator or quadrature_order(model, state) is None:
            return jax.vmap(one)(state)
        # A quadrature's nodes for all runs at once would not fit into a core's cache.
        return jax.lax.map(one, state)

    def tile_cost(self, model: AbstractModel, runs: int) -> float:
        """Roughly the nanoseconds that one example takes for all runs of a tile."""
        if not self.accelerator:
            return min(runs, WIDEST_ON_A_CORE) * self.cost(model)
        return _LAUNCH_NANOSECONDS + runs * self.footprint(model) / _BYTES_PER_NANOSECOND

    def to_dtype[Tree](self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), tree)

    def constants(self, model: AbstractModel, example: Array) -> Constants:
        """The constants of the step at that example, in the engine's dtype."""
        return self.constants_at(model, self.alpha(example))

    def constants_at(self, model: AbstractModel, alpha: Array) -> Constants:
        now = model.at(alpha)
        priors, means, variances = inputs_of(self.to_dtype(now), self.to_dtype(alpha))
        clusters, amount = Clusters(priors, means, jnp.sqrt(variances)), now.delta * (1 / self.N)
        drift = amount, jnp.sqrt(Move.random_turn(amount).fresh)
        return self.to_dtype(
            Constants(now, World.of(now), clusters, alpha, self.per_example, *drift)
        )

    def constants_from(self, model: AbstractModel, first: Array) -> Callable[[Array], Constants]:
        """`constants` for a loop. What cannot change is worked out once, before it."""
        if model.timeline:
            return functools.partial(self.constants, model)
        steady = self.constants(model, first)
        return lambda example: steady._replace(alpha=self.to_dtype(self.alpha(example)))

    def alpha(self, example: Array | int) -> Float[Array, ""]:
        # Not a division: at a schedule's jump, the last bit decides which value an example sees.
        return example * (1 / self.N)

    @property
    def per_example(self) -> Float[Array, ""]:
        """The step in α."""
        return jnp.asarray(1 / self.N, self.dtype)

    def loop[T](self, first: Array, last: Array, body: Body[T], carry: T) -> T:
        """`fori_loop`, over examples."""
        loop = _in_bursts if self.accelerator else jax.lax.fori_loop
        if self.is_reversible:
            return reversible(loop, first, last, body, carry)
        return loop(first, last, body, carry)

    def short_loop[T](self, first: Array, last: Array, body: Body[T], carry: T, longest: int) -> T:
        """`fori_loop`, with at most `longest` iterations."""
        if self.is_reversible:
            return reversible(jax.lax.fori_loop, first, last, body, carry, longest)
        return jax.lax.fori_loop(first, last, body, carry)

    def store[Tree](self, arrays: Tree) -> Tree:
        """Makes XLA keep these arrays, and not repeat their work for each consumer."""
        return arrays if self.accelerator else jax.lax.optimization_barrier(arrays)


def fresh_directions(model: AbstractModel) -> int:
    """The most new directions that one move of the frame takes."""
    return layout_of(model).frame if model.switches else diffusing_rows(model)


def pick_option[Options](
    chances: Array | np.ndarray, u: Array, options: Options
) -> tuple[Int[Array, ""], Options, Array]:
    """The index that the uniform number u picks, that row of the options, and a new uniform number
    from where u lies within the option's share.
    """
    if len(chances) > _FEW_OPTIONS:
        return _look_up_option(jnp.asarray(chances), u, options)
    index, passed = jnp.zeros((), np.int32), 0
    chosen = jax.tree.map(lambda x: x[0], options), 0, chances[0]
    for other in range(1, len(chances)):
        passed += chances[other - 1]
        is_later = (u > passed) & (chances[other] > 0)
        index = jnp.where(is_later, np.int32(other), index)
        row = jax.tree.map(operator.itemgetter(other), options)
        chosen = select(is_later, (row, passed, chances[other]), chosen)
    row, low, width = chosen
    return index, row, u if len(chances) == 1 else (u - low) / width


def _look_up_option[Options](
    chances: Array, u: Array, options: Options
) -> tuple[Int[Array, ""], Options, Array]:
    passed = jnp.cumsum(jnp.append(jnp.zeros_like(chances[0]), chances[:-1]))
    is_later = (u > passed) & (chances > 0)
    index = jnp.max(jnp.where(is_later, np.arange(len(chances), dtype=np.int32), 0))
    row = jax.tree.map(lambda x: jnp.asarray(x)[index], options)
    return index, row, (u - passed[index]) / chances[index]


def _in_bursts[T](first: Array, last: Array, body: Body[T], carry: T) -> T:
    """`fori_loop` for an accelerator, which waits for the host at each iteration of a loop of
    unknown length. So the iterations come in bursts of a fixed number; spare ones change nothing.
    """
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(carry))
    turns = min(max(_BURST_BYTES // size, 1), _LONGEST_BURST)

    def burst(index: Array, carry: T) -> T:
        def turn(offset: Array, carry: T) -> T:
            at = first + index * turns + offset
            return select(at < last, body(at, carry), carry)

        return jax.lax.fori_loop(0, turns, turn, carry)

    return jax.lax.fori_loop(0, -((first - last) // turns), burst, carry)
