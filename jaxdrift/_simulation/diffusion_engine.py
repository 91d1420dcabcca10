"""The diffusion engine, which takes leaps of many examples, and exact steps where it must."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike

from .._base.checks import Condition, array_module, is_traced, on_host, require_float64
from .._core.bands import WHITE, Tracked
from .._core.flow import flow
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.orders import quadrature_order
from .._core.state import RUNAWAY
from .._core.world import has_spectrum, layout_of
from .._jax.jaxprs import operation, within
from .._jax.products import diagonal
from .._jax.program import HostProgram
from .._jax.runs_last import map_over_runs
from .._jax.trees import select
from .._results.carries import TAIL_SUMS, Leaps
from .._user_code.reading import code_number
from . import leap, random
from .banded import BandedEngine
from .engine import AbstractEngine
from .forms import ScalarForm
from .leap import Dynamics, Each, Points
from .leap_lengths import ENDLESS, Ends, Loop, fastest_rates, has_given_up, try_move
from .overlaps import AbstractOverlapsEngine, OverlapsEngine
from .small_matrices import cholesky, symmetric
from .tails import Residuals, Tails

# Leaps have only the first term in 1/N, which is enough from this N on: a base plus a number for
# each tracked vector.
_LEAST_N, _LEAST_N_PER_VECTOR = 200, 50
_MOST_EXACT = 10**6  # the largest N at which exact steps stand in for all of a run's leaps
# Steps are sampled at no larger N than this, where they would be lost in rounding.
_SAMPLED_AT = 10**6
_COARSER = 16  # the ratio of that N to the one of the second sampler
# The coordinates that a band needs for each tracked vector, so that the second sampler has two.
_PER_BAND = 2 * _COARSER
# The steps that a leap samples, and the number of exact steps that cost about as much as that leap.
# A flow that takes a quadrature costs far more than closed forms, so more samples are cheap there.
_SAMPLES, _SAMPLES_WITH_QUADRATURE = 16, 256
_FEWEST, _FEWEST_WITH_QUADRATURE = 64, 4096
# The runs in a tile on a CPU. Each samples many steps, so few fill the registers, and the fewer
# they are, the less they wait for the slowest.
_TILE, _TILE_WITH_QUADRATURE = 32, 4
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
# Rough costs: of the leaps in one fastest time, in exact steps; of a flow by quadrature, relative
# to one with closed forms; and of a run on a CPU, relative to one on an accelerator.
_LEAPS_COST, _QUADRATURE_COST, _CPU_COST = 50, 300, 1000
_SEGMENT_NANOSECONDS = 2e8  # about the time that a job gives to one call of `advance`
_TINY = 1e-300  # keeps a size above zero


class DiffusionEngine[Exact, Factors](AbstractEngine[Leaps, Factors]):
    """`Exact` and `Factors` are the carry and the factors of its overlaps engine."""

    name = "diffusion"
    follows_flow = True
    has_fixed_tiles = True
    why_no_derivatives = (
        "engine='diffusion' has no derivatives, since each run's leaps depend on its state. Use "
        "engine='overlaps'"
    )

    # The overlaps engine at this N, for starts, switches and exact steps.
    exact: AbstractOverlapsEngine[Exact, Factors] = eqx.field(kw_only=True)
    # Two engines whose steps are sampled. The first has this N, up to a limit beyond which a step
    # is lost in rounding. The second has a much smaller N, and so shows how a step depends on N.
    samplers: tuple[AbstractOverlapsEngine[Exact, Factors], ...] = eqx.field(kw_only=True)
    # Roughly the flow's fastest rate, which sets the cost.
    rate: np.ndarray = eqx.field(kw_only=True)

    @classmethod
    def for_model(cls, model: AbstractModel, N: int, dtype: np.dtype) -> AbstractEngine:
        """Where N is too small for leaps, this gives the overlaps engine."""
        exact_kind: Any = BandedEngine if has_spectrum(model) else OverlapsEngine
        least = _least_for_leaps(model)
        if not is_traced(least) and min(least, _MOST_EXACT) > N:  # `conditions` checks the rest
            return exact_kind.for_model(model, N, dtype)
        require_float64("The diffusion engine")
        most_sampled = _SAMPLED_AT
        if has_spectrum(model):  # its smallest band must stay wide
            shares = model.spectrum.fractions
            most_sampled = N if is_traced(shares) else _SAMPLED_AT * np.sum(shares) / np.min(shares)
        fine, float64 = min(N, int(most_sampled)), np.dtype(float)
        # `_noises` stacks the two samplers, whose arrays have the same shapes only in a CPU's form.
        samplers = tuple(
            exact_kind(x, float64, accelerator=False) for x in (fine, max(fine // _COARSER, 1))
        )
        roomy = max(N, _LEAST_N_PER_VECTOR * layout_of(model).tracked)
        exact, rate = exact_kind.for_model(model, roomy, float64), _first_rate(model)
        rate = np.ones(()) if is_traced(rate) else np.asarray(rate)
        return cls(N, dtype, exact=exact, samplers=samplers, rate=rate)

    def conditions(self, model: AbstractModel) -> Iterator[Condition]:
        least = _least_for_leaps(model)
        yield Condition(
            least <= self.N,
            lambda: (
                f"N = {least} is the least at which the bands are wide enough for leaps, got "
                f"{self.N}; use fewer bands, or engine='overlaps'"
            ),
        )

    def resume(
        self, model: AbstractModel, carry: Leaps, is_same_call: Callable[[], ArrayLike]
    ) -> Leaps:
        """A leap that is under way goes on only with its own model and random numbers."""
        is_same = (carry.digest.max() == code_number(model)) & is_same_call()
        return select(is_same, carry, Leaps.begin(carry.now))

    @property
    def rounds_steps(self) -> bool:
        return False

    def for_any_N(self, model: AbstractModel) -> Self:
        exact, *samplers = (x.for_any_N(model) for x in (self.exact, *self.samplers))
        return dataclasses.replace(self, N=np.float64(self.N), exact=exact, samplers=(*samplers,))

    def most_examples(self) -> int:
        return ENDLESS

    def factor(self, model: AbstractModel, start: Tracked) -> Factors:
        return self.exact.factor(model, start)

    def realise(self, model: AbstractModel, keys: random.Words, factors: Factors) -> Leaps:
        return Leaps.begin(self.exact.state(self.exact.realise(model, keys, factors)))

    def state(self, carry: Leaps) -> Tracked:
        return carry.now

    def turn(self, keys: random.Words, carry: Leaps, move: Move) -> Leaps:
        turned = self.exact.turn(keys, self.exact.carry_of(carry.now), move)
        fresh = Leaps.begin(self.exact.state(turned))
        tails = carry.tails | {"scale": fresh.tails["scale"]}
        return fresh._replace(overdraft=carry.overdraft, tails=tails)

    def least_segment(self) -> float:
        return self.N / float(self.rate)

    def keeps_up(self, carry: Leaps) -> Condition:
        return Condition(
            ~has_given_up(on_host(carry.overdraft)).any(),
            lambda: (
                f"the runs would take too long at N = {self.N:,}: this model learns from too few "
                "of its examples, or moves too fast, for long leaps to be right, and there are too "
                "many examples for exact steps. Lower N, use `integrate` and `fluctuations`, or "
                "wait for engine='overlaps'"
            ),
        )

    def narrowest(self, model: AbstractModel) -> int:
        return _TILE_WITH_QUADRATURE if self._takes_quadrature(model) else _TILE

    def cost(self, model: AbstractModel) -> float:
        in_fastest_time = _LEAPS_COST * self.exact.cost(model)
        if self._takes_quadrature(model):
            in_fastest_time *= _QUADRATURE_COST
        return in_fastest_time * float(self.rate) / self.N

    def tile_cost(self, model: AbstractModel, runs: int) -> float:
        cost = runs * self.cost(model) / (_CPU_COST if self.accelerator else 1)
        # A segment is never much shorter than a leap, as its end costs one.
        return min(cost, _SEGMENT_NANOSECONDS * float(self.rate) / self.N)

    def footprint(self, model: AbstractModel) -> int:
        return 2 * self.exact.footprint(model) * (self._samples(model) if self.accelerator else 1)

    def _samples(self, model: AbstractModel) -> int:
        return _SAMPLES_WITH_QUADRATURE if self._takes_quadrature(model) else _SAMPLES

    def _takes_quadrature(self, model: AbstractModel) -> bool:
        return quadrature_order(model, model.start()) is not None

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Leaps, first: Array, last: Array
    ) -> Leaps:
        one_state = jax.tree.map(lambda x: x[0], carry.now)
        unravel, ends = ravel_pytree(one_state)[1], Ends(model, self.N, one_state)
        dynamics_at = self._dynamics(model, keys, one_state)

        def move_all(old: Loop) -> Loop:
            return select(
                old.has_arrived, old, try_move(dynamics_at(old.position), ends, old, last)
            )

        def goes_on(loop: Loop) -> Array:
            return ~loop.has_arrived.all() & ~has_given_up(loop.overdraft).any()

        loop = jax.lax.while_loop(goes_on, move_all, _enter_loop(carry, first, last))
        return _leave_loop(loop, jax.vmap(unravel, -1), code_number(model))

    def _dynamics(
        self, model: AbstractModel, keys: random.Words, one_state: Tracked
    ) -> Callable[[Array], Dynamics]:
        """Gives the `Dynamics` for leaps that begin after each run's number of examples."""
        point, unravel = ravel_pytree(one_state)

        def as_state(x: Array) -> Tracked:
            """The flow may magnify a rounding error that makes Q asymmetric, so that is dropped."""
            bands = (state := unravel(x)).bands
            return state._replace(bands=bands._replace(Q=symmetric(bands.Q)))

        def slope(x: Array, alpha: Array) -> Array:
            return ravel_pytree(flow(model.at(alpha), as_state(x), alpha))[0]

        def error(x: Array, alpha: Array) -> Array:
            return measure(model, as_state(x), alpha)["error"]

        flow_at = self._for_points(model, slope, len(point))

        def mend(x: Array) -> tuple[Array, Array]:
            state, lift = _mend(as_state(x))
            return ravel_pytree(state)[0], lift

        def take_steps(x: Points, first: Array, last: Array) -> Points:
            def step() -> Points:
                carry = self._carry_at(as_state, x)
                carry = self.exact.advance_each(model, keys, carry, first, last)
                return self._points_of(carry)

            return jax.lax.cond(jnp.any(last > first), step, lambda: x)

        return lambda positions: Dynamics(
            flow=flow_at,
            noises=functools.partial(
                self._noises, model, as_state, random.leap_keys(keys, positions)
            ),
            error=functools.partial(self._with_slopes, model, error),
            outside=map_over_runs(lambda x: _outside(as_state(x))),
            mend=jax.vmap(mend, -1, (-1, 0)),
            take_steps=take_steps,
            store=self.store,
            N=self.N,
            overlaps=sum(x.size for x in jax.tree.leaves(one_state.bands)),
            samples=self._samples(model),
            fewest=_FEWEST_WITH_QUADRATURE if self._takes_quadrature(model) else _FEWEST,
        )

    def _with_slopes(
        self,
        model: AbstractModel,
        one: Callable[[Array, Array], Array],
        x: Points,
        alphas: Each,
        changes: list[Points],
    ) -> tuple[Each, Array]:
        """A number that depends on a point and a time, and its slope along each of the changes."""
        if self.accelerator:
            values_at = self._for_points(model, one, len(x))
            values, along = jax.linearize(lambda x: values_at(x, alphas), x)
            return values, jax.vmap(along)(jnp.stack(changes))

        def with_slope(x_and_change: Array, alpha: Array) -> Array:
            x, change = jnp.split(x_and_change, 2)
            return jnp.stack(jax.jvp(lambda x: one(x, alpha), (x,), (change,)))

        # Each change counts as further runs: on a CPU that costs less than further kernels.
        both = self.store(jnp.vstack([jnp.tile(x, len(changes)), jnp.hstack(changes)]))
        all_at = self._for_points(model, with_slope, len(both))
        values, slopes = all_at(both, jnp.tile(alphas, len(changes)))
        return values[: len(alphas)], slopes.reshape(len(changes), -1)

    def _for_points(
        self, model: AbstractModel, one: Callable[[Array, Array], Array], size: int
    ) -> Callable[[Points, Each], Array]:
        """Maps a function of a point of that size and a time over the runs."""
        if self._takes_quadrature(model):  # the nodes of one run fill the cache
            return lambda x, alphas: jax.lax.map(lambda run: one(*run), (x.T, alphas)).T
        if self.accelerator or not _is_short(one, size):
            return map_over_runs(one)
        form = ScalarForm()
        rows = form.each_run(lambda x, alpha: form.split(one(x, alpha)), self.store)
        return jax.jit(lambda x, alphas: form.join(self.store(rows(x, alphas))))  # traced once

    def _carry_at(self, as_state: Callable[[Array], Tracked], x: Points) -> Exact:
        """The exact engine's carry for these points."""

        def one(x: Array) -> Exact:
            batch_of_one = jax.tree.map(lambda x: x[None], as_state(x))
            return jax.tree.map(lambda x: x[0], self.exact.carry_of(batch_of_one))

        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), self.store(map_over_runs(one)(x)))

    def _points_of(self, carry: Exact) -> Points:
        """The inverse of `_carry_at`."""

        def one(carry: Exact) -> Array:
            state = self.exact.state(jax.tree.map(lambda x: x[None], carry))
            return ravel_pytree(self.store(state))[0]

        return map_over_runs(one)(self.store(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), carry)))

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
        carry = self._carry_at(as_state, x)
        copies = jax.tree.map(
            lambda x: jnp.moveaxis(jnp.tile(jnp.moveaxis(x, 0, -1), count), -1, 0), carry
        )
        numbers: Any = np.arange(count, dtype=np.uint32)[:, None]
        keys = self.store(random.threefry(self.store(keys), (numbers, 0 * numbers)))
        keys = keys[0].ravel(), keys[1].ravel()

        def steps_of(sampler: AbstractOverlapsEngine[Exact, Factors]) -> Array:
            stepped = sampler.one_example(model, keys, copies, jnp.tile(alphas, count))
            return self._points_of(stepped).reshape(len(x), count, -1)

        # Both take the same random numbers, so that most of the noise cancels in their difference.
        # What would be left is the scatter of the input's length, which the second does without.
        steady = dataclasses.replace(self.samplers[1], chi=self.samplers[1].chi.without_scatter())
        both = jax.tree.map(lambda *x: jnp.stack(x), self.samplers[0], steady)
        before = self.store(self._points_of(carry)[:, None])
        fine, coarse = (jax.lax.map(steps_of, both) - before) * both.N[:, None, None, None]
        first, second = (jnp.sum(row[:, None] * fine, axis=1) / count**0.5 for row in signs)
        beyond = (coarse - fine) * (1 / (self.N / both.N[1] - self.N / both.N[0]))
        scatter = jnp.mean(signs.prod(0)[:, None] * beyond, axis=1)
        beyond = beyond.mean(axis=1)
        sizes = map_over_runs(lambda x: ravel_pytree(_sizes(as_state(x)))[0])(x)
        rounding = _STEP_ROUNDING * both.N[0] * sizes + _FLOW_ROUNDING * sizes[0]
        # The mean step differs from the flow by the term of the order 1/N, at the sampler's N.
        explained = 2 * abs(beyond) * self.N / both.N[0] + rounding
        expected = slope + jnp.clip(fine.mean(axis=1) - slope, -explained, explained)
        residuals = Residuals.of(fine - self.store(expected)[:, None], rounding)
        return self.store(leap.Noises(first, second, beyond, scatter, residuals))


@HostProgram
def _first_rate(model: AbstractModel) -> Array:
    return fastest_rates(model, jnp.zeros(()))


def _least_for_leaps(model: AbstractModel) -> Array | np.ndarray:
    """The least N at which a run may leap. It is traced if the bands' fractions are."""
    tracked = layout_of(model).tracked
    least = np.asarray(_LEAST_N + _LEAST_N_PER_VECTOR * tracked)
    if not has_spectrum(model):
        return least
    xp = array_module(model.spectrum.fractions)
    fractions = xp.asarray(model.spectrum.fractions)
    for_bands = xp.ceil(_PER_BAND * tracked * fractions.sum() / fractions.min()).astype(int)
    return xp.asarray(xp.maximum(least, for_bands))


def _enter_loop(carry: Leaps, first: Array, last: Array) -> Loop:
    """The runs as they set out from the example `first` to `last`."""
    position = jnp.where(carry.position < 0, first, carry.position)
    now, anchor, probe = map(_as_points, (carry.now, carry.anchor, carry.probe))
    sums = {name: _as_points(carry.tails[name]) for name in TAIL_SUMS}
    return Loop(
        now=now,
        anchor=anchor,
        probe=probe,
        position=position,
        length=carry.length,
        overdraft=carry.overdraft,
        tails=Tails(**sums, leaps=carry.tails["leaps"]),
        has_arrived=(last <= first) | jnp.isnan(now).any(axis=0),
        is_doubted=jnp.zeros(position.shape, bool),
    )


def _leave_loop(loop: Loop, as_states: Callable[[Points], Tracked], digest: int) -> Leaps:
    # If one run is too slow, all give up. The others alone would be a biased sample.
    gives_up = has_given_up(loop.overdraft).any()
    overdraft = jnp.where(gives_up, loop.overdraft.max(), loop.overdraft)
    now = jnp.where(gives_up, jnp.nan, loop.now)
    sums = {name: as_states(getattr(loop.tails, name)) for name in TAIL_SUMS}
    return Leaps(
        now=as_states(now),
        anchor=as_states(loop.anchor),
        probe=as_states(loop.probe),
        position=loop.position,
        length=loop.length,
        overdraft=overdraft,
        tails={**sums, "leaps": loop.tails.leaps},
        digest=jnp.full_like(overdraft, digest),
    )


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


def _mend(state: Tracked) -> tuple[Tracked, Array]:
    """Adds to each row's squared length until the Gram matrices are nearly semidefinite."""
    whole, rows = state.bands.whole(WHITE), len(state.bands.Q)
    identity, floor = np.eye(len(whole))[..., None], _ROUNDED * jnp.max(state.Q) + _TINY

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
