"""The diffusion engine, which takes leaps of many examples, at a cost that does not depend on N."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._core.bands import WHITE, Tracked
from .._core.flow import flow
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.orders import quadrature_order
from .._core.state import RUNAWAY
from .._jax.products import diagonal
from .._jax.trees import select
from .._results.carries import Leaps
from .._user_code.reading import code_number
from . import leap, random
from .engine import AbstractEngine
from .leap import SAMPLES, Dynamics, Each, Points
from .leap_lengths import ENDLESS, Ends, Loop, tried
from .overlaps import OverlapsEngine
from .small_matrices import cholesky, symmetric

# The signs with which the sampled steps make two noises. Each row cancels the steps' mean, and the
# rows are orthogonal.
_SIGNS = np.tile([[1, -1, 1, -1], [1, 1, -1, -1]], SAMPLES // 4)
_ROUNDED = 1e-8  # the share of the longest row by which overlaps may miss what vectors can have
_QUADRATURE_COST = 300  # of a flow, relative to one with closed forms


class DiffusionEngine(AbstractEngine):
    name = "diffusion"

    # The overlaps engine at this N, for starts and switches.
    exact: OverlapsEngine = eqx.field(kw_only=True)
    # Two engines whose steps are sampled. The first has this N, up to a limit beyond which a step
    # is lost in rounding. The second has a much smaller N, and so shows how a step depends on N.
    samplers: tuple[OverlapsEngine, OverlapsEngine] = eqx.field(kw_only=True)
    # Roughly the flow's fastest rate, which sets the cost.
    rate: Any = eqx.field(kw_only=True)

    def for_any_N(self, model: AbstractModel) -> Self:
        exact, *samplers = (x.for_any_N(model) for x in (self.exact, *self.samplers))
        return dataclasses.replace(self, N=np.float64(self.N), exact=exact, samplers=(*samplers,))

    def most_examples(self) -> int:
        return ENDLESS

    def factor(self, model: AbstractModel, start: Tracked) -> Any:
        return self.exact.factor(model, start)

    def realise(self, model: AbstractModel, keys: random.Words, factors: Any) -> Leaps:
        return Leaps.begun(self.exact.state(self.exact.realise(model, keys, factors)))

    def state(self, carry: Leaps) -> Tracked:
        return carry.now

    def turn(self, keys: random.Words, carry: Leaps, move: Move) -> Leaps:
        turned = self.exact.turn(keys, self.exact.carry_of(carry.now), move)
        return Leaps.begun(self.exact.state(turned))._replace(streak=carry.streak)

    def narrowest(self, model: AbstractModel) -> int:
        return 1 if self._takes_quadrature(model) else 16

    def cost(self, model: AbstractModel) -> float:
        each = (
            50 * self.exact.cost(model) * (_QUADRATURE_COST if self._takes_quadrature(model) else 1)
        )
        return each * float(self.rate) / self.N

    def tile_cost(self, model: AbstractModel, runs: int) -> float:
        # A segment is never much shorter than a leap, as its end costs one.
        return min(
            runs * self.cost(model) / (1000 if self.accelerator else 1), 2e8 * self.rate / self.N
        )

    def footprint(self, model: AbstractModel) -> int:
        return 2 * self.exact.footprint(model) * (SAMPLES if self.accelerator else 1)

    def _takes_quadrature(self, model: AbstractModel) -> bool:
        return quadrature_order(model, model.start()) is not None

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Leaps, first: Array, last: Array
    ) -> Leaps:
        example = jax.tree.map(lambda x: x[0], carry.now)
        unravel, ends = ravel_pytree(example)[1], Ends(model, self.N, example)

        def as_state(x: Array) -> Tracked:
            """The flow may magnify a rounding error that makes Q asymmetric, so that is dropped."""
            bands = (state := unravel(x)).bands
            return state._replace(bands=bands._replace(Q=symmetric(bands.Q)))

        def slope(state: Tracked, alpha: Array) -> Array:
            return ravel_pytree(flow(model.at(alpha), state, alpha))[0]

        flow_at, error_at = (
            self._for_points(model, as_state, function)
            for function in (slope, lambda *at: measure(model, *at)["error"])
        )

        def mended(x: Array) -> tuple[Array, Array]:
            state, lift = _mended(as_state(x))
            return ravel_pytree(state)[0], lift

        outside = jax.vmap(lambda x: _outside(as_state(x)), -1)
        mend_all, has_memory = jax.vmap(mended, -1, (-1, 0)), len(example.Q) > model.shape[0]

        def leap_all(old: Loop) -> Loop:
            leap_keys = random.leap_keys(keys, old.position)
            noises = functools.partial(self._noises, model, as_state, leap_keys)
            dynamics = Dynamics(flow_at, noises, error_at, outside, mend_all, self.N, has_memory)
            return select(old.has_arrived, old, tried(dynamics, ends, old, last))

        position = jnp.where(carry.position < 0, first, carry.position)
        now, anchor, probe = map(_as_points, carry[:3])
        has_arrived = (last <= first) | jnp.isnan(now).any(axis=0)
        begun = Loop(
            now,
            anchor,
            probe,
            position,
            carry.length,
            carry.streak,
            carry.tails.T,
            has_arrived,
            position < first,
        )
        found = jax.lax.while_loop(lambda x: ~x.has_arrived.all(), leap_all, begun)
        now, anchor, probe = map(jax.vmap(unravel, -1), found[:3])
        code = jnp.full_like(carry.code, code_number(model))
        return Leaps(
            now, anchor, probe, found.position, found.length, found.streak, found.tails.T, code
        )

    def _for_points(
        self, model: AbstractModel, as_state: Any, function: Callable[[Tracked, Array], Array]
    ) -> Callable[[Points, Each], Array]:
        def one(x: Array, alpha: Array) -> Array:
            return function(as_state(x), alpha)

        if self._takes_quadrature(model):  # the nodes of one run fill the cache
            return lambda x, alphas: jax.lax.map(lambda run: one(*run), (x.T, alphas)).T
        return jax.vmap(one, -1, -1)

    def _noises(
        self, model: AbstractModel, as_state: Any, keys: random.Words, x: Points, alphas: Each
    ) -> leap.Noises:
        """`Dynamics.noises`, from exact steps at each point."""
        carry = self.exact.carry_of(jax.vmap(as_state, -1)(x))
        copies = jax.tree.map(lambda x: jnp.tile(x, (SAMPLES, *[1] * (x.ndim - 1))), carry)
        numbers: Any = np.arange(SAMPLES, dtype=np.uint32)[:, None]
        keys = self.store(random.threefry(self.store(keys), (numbers, 0 * numbers)))
        keys = keys[0].ravel(), keys[1].ravel()

        def steps_of(sampler: OverlapsEngine) -> Array:
            stepped = sampler.one_example(model, keys, copies, jnp.tile(alphas, SAMPLES))
            return _as_points(sampler.state(stepped)).reshape(len(x), SAMPLES, -1)

        # Both take the same random numbers, so that most of the noise cancels in their difference.
        # What would be left is the scatter of the input's length, which the second does without.
        steady = dataclasses.replace(self.samplers[1], chi=self.samplers[1].chi.without_scatter())
        both = jax.tree.map(lambda *x: jnp.stack(x), self.samplers[0], steady)
        before = _as_points(self.exact.state(carry))[:, None]
        fine, coarse = (jax.lax.map(steps_of, both) - before) * both.N[:, None, None, None]
        first, second = (jnp.sum(row[:, None] * fine, axis=1) / SAMPLES**0.5 for row in _SIGNS)
        beyond = (coarse - fine) / (self.N / both.N[1] - self.N / both.N[0])
        scatter = jnp.mean(_SIGNS.prod(0)[:, None] * beyond, axis=1)
        squares = jnp.sum((fine - fine.mean(axis=1, keepdims=True)) ** 2, axis=0)
        tails = jnp.stack([squares.sum(axis=0), jnp.sum(squares**2, axis=0)])
        return leap.Noises(first, second, beyond.mean(axis=1), scatter, fine.mean(axis=1), tails)


def _outside(state: Tracked) -> Array:
    return jnp.sum(diagonal(state.Q)) - jnp.sum(state.R**2)


def _mended(state: Tracked) -> tuple[Tracked, Array]:
    """Adds to each row's squared length until the Gram matrices are nearly semidefinite."""
    whole, rows = state.bands.whole(WHITE), len(state.bands.Q)
    identity, floor = np.eye(len(whole))[..., None], _ROUNDED * jnp.max(state.Q) + 1e-300

    def is_too_little(slack: Array) -> Array:
        pivots = jnp.sum(cholesky(whole + slack * identity) * identity, axis=0)
        return jnp.any(pivots <= 0) & (slack < RUNAWAY)

    slack = jax.lax.while_loop(is_too_little, lambda slack: 2 * slack, floor)
    # The slack was added to the frame too, which must stay orthonormal. A row lies along the frame
    # by R, so it needs a further slack · R².
    lift = jnp.where(slack > floor, slack * (1 + jnp.sum(state.R**2)), 0)
    Q = state.bands.Q + lift * identity[:rows, :rows]
    return state._replace(bands=state.bands._replace(Q=Q)), lift


def _as_points(states: Tracked) -> Points:
    return jax.vmap(lambda state: ravel_pytree(state)[0], 0, -1)(states)
