"""The diffusion engine, which takes leaps of many examples, and exact steps where it must."""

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
from .._jax.jaxprs import operation, within
from .._jax.products import diagonal
from .._jax.trees import select
from .._results.carries import TAIL_SUMS, Leaps
from .._user_code.reading import code_number
from . import leap, random
from .engine import AbstractEngine
from .forms import ScalarForm
from .leap import Dynamics, Each, Points
from .leap_lengths import ENDLESS, Ends, Loop, has_given_up, tried
from .overlaps import OverlapsEngine
from .small_matrices import cholesky, symmetric
from .tails import Residuals, Tails

# The steps that a leap samples, and the number of exact steps that cost about as much as that leap.
# A flow that takes a quadrature costs far more than closed forms, so more samples are cheap there.
_SAMPLES, _SAMPLES_WITH_QUADRATURE = 16, 256
_FEWEST, _FEWEST_WITH_QUADRATURE = 64, 4096
# The signs with which the sampled steps make two noises. Each row cancels the steps' mean, and the
# rows are orthogonal.
_SIGNS = [[1, -1, 1, -1], [1, 1, -1, -1]]
_ROUNDED = 1e-8  # the share of the longest row by which overlaps may miss what vectors can have
# A sampled step is rounded to the first share of an entry's size, times the sampler's N. The flow
# is rounded to the second share of the overlaps' size.
_STEP_ROUNDING, _FLOW_ROUNDING = 2e-15, 1e-13
# A function is unrolled into scalars if its trace has up to this many numbers, in all and in one
# array. That is several times as fast. A longer one would compile too slowly.
_UNROLL, _LONGEST_UNROLLED = 6000, 64
_QUADRATURE_COST = 300  # of a flow, relative to one with closed forms


class DiffusionEngine(AbstractEngine):
    name = "diffusion"

    # The overlaps engine at this N, for starts, switches and exact steps.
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
        begun = Leaps.begun(self.exact.state(turned))
        tails = carry.tails | {"scale": begun.tails["scale"]}
        return begun._replace(streak=carry.streak, tails=tails)

    def least_segment(self) -> float:
        return self.N / float(self.rate)

    def is_too_slow(self, carry: Leaps) -> Array:
        return has_given_up(carry.streak).any()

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
        return 2 * self.exact.footprint(model) * (self._samples(model) if self.accelerator else 1)

    def _samples(self, model: AbstractModel) -> int:
        return _SAMPLES_WITH_QUADRATURE if self._takes_quadrature(model) else _SAMPLES

    def _takes_quadrature(self, model: AbstractModel) -> bool:
        return quadrature_order(model, model.start()) is not None

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Leaps, first: Array, last: Array
    ) -> Leaps:
        example = jax.tree.map(lambda x: x[0], carry.now)
        (point, unravel), ends = ravel_pytree(example), Ends(model, self.N, example)

        def as_state(x: Array) -> Tracked:
            """The flow may magnify a rounding error that makes Q asymmetric, so that is dropped."""
            bands = (state := unravel(x)).bands
            return state._replace(bands=bands._replace(Q=symmetric(bands.Q)))

        def slope(state: Tracked, alpha: Array) -> Array:
            return ravel_pytree(flow(model.at(alpha), state, alpha))[0]

        flow_at, error_at = (
            self._for_points(model, as_state, function, len(point))
            for function in (slope, lambda *at: measure(model, *at)["error"])
        )

        def mended(x: Array) -> tuple[Array, Array]:
            state, lift = _mended(as_state(x))
            return ravel_pytree(state)[0], lift

        def stepped(x: Points, first: Array, last: Array) -> Points:
            def step() -> Points:
                carry = self.exact.carry_of(jax.vmap(as_state, -1)(x))
                carry = self.exact.advance_each(model, keys, carry, first, last)
                return _as_points(self.exact.state(carry))

            return jax.lax.cond(jnp.any(last > first), step, lambda: x)

        outside = jax.vmap(lambda x: _outside(as_state(x)), -1)
        mend_all = jax.vmap(mended, -1, (-1, 0))
        overlaps = sum(x.size for x in jax.tree.leaves(example.bands))
        fewest = _FEWEST_WITH_QUADRATURE if self._takes_quadrature(model) else _FEWEST

        def move_all(old: Loop) -> Loop:
            leap_keys = random.leap_keys(keys, old.position)
            noises = functools.partial(self._noises, model, as_state, leap_keys)
            functions = flow_at, noises, error_at, outside, mend_all, stepped
            dynamics = Dynamics(*functions, self.N, overlaps, self._samples(model), fewest)
            return select(old.has_arrived, old, tried(dynamics, ends, old, last))

        def goes_on(loop: Loop) -> Array:
            return ~loop.has_arrived.all() & ~has_given_up(loop.streak).any()

        position = jnp.where(carry.position < 0, first, carry.position)
        now, anchor, probe = map(_as_points, carry[:3])
        sums = {name: _as_points(carry.tails[name]) for name in TAIL_SUMS}
        begun = Loop(
            now,
            anchor,
            probe,
            position,
            carry.length,
            carry.streak,
            Tails(**sums, leaps=carry.tails["leaps"]),
            has_arrived=(last <= first) | jnp.isnan(now).any(axis=0),
            is_approved=position < first,
        )
        found = jax.lax.while_loop(goes_on, move_all, begun)
        # If one run is too slow, all give up. The others alone would be a biased sample.
        gives_up = has_given_up(found.streak).any()
        streak = jnp.where(gives_up, found.streak.max(), found.streak)
        found = found._replace(now=jnp.where(gives_up, jnp.nan, found.now))
        as_states = jax.vmap(unravel, -1)
        tails: dict[str, Any] = {name: as_states(getattr(found.tails, name)) for name in TAIL_SUMS}
        tails["leaps"] = found.tails.leaps
        code = jnp.full_like(carry.code, code_number(model))
        now, anchor, probe = map(as_states, found[:3])
        return Leaps(now, anchor, probe, found.position, found.length, streak, tails, code)

    def _for_points(
        self,
        model: AbstractModel,
        as_state: Callable[[Array], Tracked],
        function: Callable[[Tracked, Array], Array],
        size: int,
    ) -> Callable[[Points, Each], Array]:
        """Maps a function of a state and a time over the runs, whose points have that size."""

        def one(x: Array, alpha: Array) -> Array:
            return function(as_state(x), alpha)

        if self._takes_quadrature(model):  # the nodes of one run fill the cache
            return lambda x, alphas: jax.lax.map(lambda run: one(*run), (x.T, alphas)).T
        if self.accelerator or not _is_short(one, size):
            return jax.vmap(one, -1, -1)
        form = ScalarForm()
        rows = form.each_run(lambda x, alpha: form.split(one(x, alpha)), self.store)
        return jax.jit(lambda x, alphas: form.join(self.store(rows(x, alphas))))  # traced once

    def _noises(
        self,
        model: AbstractModel,
        as_state: Callable[[Array], Tracked],
        keys: random.Words,
        x: Points,
        alphas: Each,
        slope: Points,
    ) -> leap.Noises:
        """`Dynamics.noises`, from exact steps at each point."""
        count = self._samples(model)
        signs = np.tile(_SIGNS, count // 4)
        carry = self.exact.carry_of(jax.vmap(as_state, -1)(x))
        copies = jax.tree.map(lambda x: jnp.tile(x, (count, *[1] * (x.ndim - 1))), carry)
        numbers: Any = np.arange(count, dtype=np.uint32)[:, None]
        keys = self.store(random.threefry(self.store(keys), (numbers, 0 * numbers)))
        keys = keys[0].ravel(), keys[1].ravel()

        def steps_of(sampler: OverlapsEngine) -> Array:
            stepped = sampler.one_example(model, keys, copies, jnp.tile(alphas, count))
            return _as_points(sampler.state(stepped)).reshape(len(x), count, -1)

        # Both take the same random numbers, so that most of the noise cancels in their difference.
        # What would be left is the scatter of the input's length, which the second does without.
        steady = dataclasses.replace(self.samplers[1], chi=self.samplers[1].chi.without_scatter())
        both = jax.tree.map(lambda *x: jnp.stack(x), self.samplers[0], steady)
        before = _as_points(self.exact.state(carry))[:, None]
        fine, coarse = (jax.lax.map(steps_of, both) - before) * both.N[:, None, None, None]
        first, second = (jnp.sum(row[:, None] * fine, axis=1) / count**0.5 for row in signs)
        beyond = (coarse - fine) / (self.N / both.N[1] - self.N / both.N[0])
        scatter = jnp.mean(signs.prod(0)[:, None] * beyond, axis=1)
        beyond = beyond.mean(axis=1)
        sizes = _as_points(jax.vmap(lambda x: _sizes(as_state(x)), -1)(x))
        rounding = _STEP_ROUNDING * both.N[0] * sizes + _FLOW_ROUNDING * sizes[0]
        # The mean step differs from the flow by the term of the order 1/N, at the sampler's N.
        explained = 2 * abs(beyond) * self.N / both.N[0] + rounding
        expected = slope + jnp.clip(fine.mean(axis=1) - slope, -explained, explained)
        residuals = Residuals.of(fine - expected[:, None], rounding)
        return leap.Noises(first, second, beyond, scatter, residuals)


def _is_short(function: Callable[[Array, Array], Array], size: int) -> bool:
    """Whether a function of a point of that size and a time gains from being unrolled."""
    trace = jax.make_jaxpr(function)(jnp.zeros(size), jnp.zeros(()))
    equations = list(within(*trace.eqns))
    if any(operation(x) in ("while", "scan", "cond") for x in equations):
        return False
    sizes = [getattr(x.aval, "size", 0) for equation in equations for x in equation.outvars]
    return sum(sizes) <= _UNROLL and max(sizes, default=0) <= _LONGEST_UNROLLED


def _sizes(state: Tracked) -> Tracked:
    """The size to which each entry is rounded. The overlaps come first, and all have one size."""
    size = 1 + jnp.max(state.Q)
    bands = jax.tree.map(lambda x: jnp.full_like(x, size), state.bands)
    return Tracked(bands, jax.tree.map(jnp.abs, state.extras))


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
