"""The diffusion engine, which takes leaps of many examples, at a cost that does not depend on N.

Each run chooses its own leaps, from the model and from its own state. A record in the middle of a
leap takes a shorter one from the same start, which the run then forgets. So a run depends neither
on the recorded times nor on the other runs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from .._core.bands import WHITE, Tracked
from .._core.flow import fastest_rate, flow
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.orders import quadrature_order
from .._core.state import RUNAWAY
from .._jax.products import diagonal
from .._jax.trees import select
from .._results.carries import Leaps
from .._user_code.dependence import suspects
from .._user_code.reading import code_number
from .._user_code.scanner import first_change
from . import leap, random
from .engine import AbstractEngine
from .leap import Dynamics, Each, Points
from .overlaps import OverlapsEngine
from .small_matrices import cholesky, symmetric

_SAMPLES = 16  # exact steps for the noise of one leap
# The signs with which they make two noises. Each row cancels their mean. They are orthogonal.
_SIGNS = np.tile([[1, -1, 1, -1], [1, 1, -1, -1]], _SAMPLES // 4)
# The first leap after a start or a break: in units of the fastest time, and at most in α.
_FIRST, _FIRST_AT_MOST = 0.02, 0.05
# A leap is too short if the flow's fastest rate allows it fewer than `_FEW` examples, or if its
# accuracy allows fewer than `_STUCK`. A run gives up after 30 of those in a row, or after 300 that
# have less than the share `_CRAWL` of their usual length.
_PATIENCE, _FEW, _STUCK, _CRAWL = 300, 20, 3, 1e-4
# A sampled step stands for many, and is magnified by the root of their number. Leaps are so short
# that a typical large step then has at most this share of the state's squared size, where the
# model is still linear. That binds if the learner seldom does much. The estimate of that step
# forgets the second share in each leap.
_LINEAR, _FORGETS = 3e-4, 0.005
# Within a leap a scheduled rate may change by this share, or by so much times the leap's length.
_RATE_CHANGE, _RATE_SLACK = 0.25, 0.01
_HORIZON = 16  # times 1 + α: the span for which a leap takes the timeline's longest step
_ULPS = 4e-16  # a relative change that passes the rounding of a time
_ROUNDED = 1e-8  # the share of the longest row by which overlaps may miss what vectors can have
_ENDLESS = 2**62  # examples
_QUADRATURE_COST = 300  # of a flow, relative to one with closed forms


class _Loop(NamedTuple):
    """The runs within `advance`: the fields of `Leaps`, with each state as a vector."""

    now: Points
    anchor: Points
    probe: Points
    position: Array
    length: Each
    streak: Array
    tails: Array
    has_arrived: Bool[Array, " runs"]
    # Whether the next leap has been tried whole, and found accurate.
    is_approved: Bool[Array, " runs"]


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
        return _ENDLESS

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
        return 2 * self.exact.footprint(model) * (_SAMPLES if self.accelerator else 1)

    def _takes_quadrature(self, model: AbstractModel) -> bool:
        return quadrature_order(model, model.start()) is not None

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Leaps, first: Array, last: Array
    ) -> Leaps:
        example = jax.tree.map(lambda x: x[0], carry.now)
        unravel, ends = ravel_pytree(example)[1], _Ends(model, self.N, example)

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

        def leap_all(old: _Loop) -> _Loop:
            leap_keys = random.leap_keys(keys, old.position)
            noises = functools.partial(self._noises, model, as_state, leap_keys)
            dynamics = Dynamics(
                flow_at, noises, error_at, outside, jax.vmap(mended, -1, (-1, 0)), self.N
            )
            return select(old.has_arrived, old, _tried(dynamics, ends, old, last))

        position = jnp.where(carry.position < 0, first, carry.position)
        now, anchor, probe = map(_as_points, carry[:3])
        has_arrived = (last <= first) | jnp.isnan(now).any(axis=0)
        begun = _Loop(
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
        copies = jax.tree.map(lambda x: jnp.tile(x, (_SAMPLES, *[1] * (x.ndim - 1))), carry)
        numbers: Any = np.arange(_SAMPLES, dtype=np.uint32)[:, None]
        keys = self.store(random.threefry(self.store(keys), (numbers, 0 * numbers)))
        keys = keys[0].ravel(), keys[1].ravel()

        def steps_of(sampler: OverlapsEngine) -> Array:
            stepped = sampler.one_example(model, keys, copies, jnp.tile(alphas, _SAMPLES))
            return _as_points(sampler.state(stepped)).reshape(len(x), _SAMPLES, -1)

        # Both take the same random numbers, so that most of the noise cancels in their difference.
        # What would be left is the scatter of the input's length, which the second does without.
        steady = dataclasses.replace(self.samplers[1], chi=self.samplers[1].chi.without_scatter())
        both = jax.tree.map(lambda *x: jnp.stack(x), self.samplers[0], steady)
        before = _as_points(self.exact.state(carry))[:, None]
        fine, coarse = (jax.lax.map(steps_of, both) - before) * both.N[:, None, None, None]
        first, second = (jnp.sum(row[:, None] * fine, axis=1) / _SAMPLES**0.5 for row in _SIGNS)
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


def _tried(dynamics: Dynamics, ends: "_Ends", old: _Loop, last: Array) -> _Loop:
    """The runs after each has tried its next leap.

    A leap that passes the example `last` is first tried whole, as it would be without a record
    there. If it is accurate, the next call takes its part up to `last`.
    """
    low, high, next_break = ends.of(old.position)
    allowed, slope, probe = leap.longest(dynamics, old.anchor, old.probe, low)
    length = jnp.where(old.length > 0, old.length, ends.first_length(low))
    length = jnp.minimum(jnp.fmin(length, allowed), ends.longest(low))
    examples = jnp.clip(jnp.round(length * dynamics.N), 1, _ENDLESS).astype(int)
    end = old.position + jnp.minimum(examples, next_break - old.position)
    end, high = ends.landed(low, high, end)
    is_part = old.is_approved & (end > last)
    taken = jnp.where(is_part, last, end) - old.position
    span = taken / dynamics.N
    new = leap.leap(dynamics, old.anchor, slope, span, lambda u: jnp.minimum(low + u * span, high))

    # After a leap that a break has cut short, the next one starts afresh.
    is_whole = (end == old.position + examples) & (end < next_break)
    is_hurried = (allowed * dynamics.N < _FEW) | (is_whole & (examples < _STUCK))
    crawls = is_whole & (length < _CRAWL * jnp.fmin(allowed, 1))
    streak = jnp.where(is_hurried | crawls, old.streak + jnp.where(is_hurried, 10, 1), 0)
    tails = (1 - _FORGETS) * old.tails + new.noises.tails
    following = jnp.where(is_whole, new.growth * length, ends.first_length(ends.of(end)[0]))
    following = jnp.fmin(following, _linear_length(new, slope, tails, dynamics.N))
    probe = leap.mixed(probe, new.noises.first)
    yes = jnp.ones_like(is_part)
    moved = _Loop(new.x, new.x, probe, end, following, streak, tails, end == last, ~yes)
    found = select(end <= last, moved, old._replace(is_approved=yes))
    is_accurate = new.is_accurate & ends.is_steady(low, jnp.minimum(low + span, high))
    found = select(is_accurate | (taken <= 1), found, old._replace(length=length / 2))
    found = select(is_part, old._replace(now=new.x, has_arrived=yes), found)
    is_lost = ~(jnp.max(abs(found.now), axis=0) <= RUNAWAY) | ~jnp.isfinite(slope).all(axis=0)
    is_lost |= has_given_up(found.streak)
    now = jnp.where(is_lost, jnp.nan, found.now)
    return found._replace(now=now, has_arrived=found.has_arrived | is_lost)


def _linear_length(new: leap.Leap, slope: Points, tails: Array, N: Array) -> Each:
    """The longest next leap that magnifies no large step beyond `_LINEAR`."""
    # If the samples' mean misses the flow by more than their scatter explains, then they have
    # missed a rare step, which is larger than that gap by its rarity.
    gap = jnp.sum((new.noises.mean - slope) ** 2, axis=0) - 4 * new.noises.tails[0] / _SAMPLES**2
    large = jnp.fmax(tails[1] / tails[0], (2 * _SAMPLES) ** 2 * jnp.maximum(gap, 0))
    return _SAMPLES * jnp.maximum(_LINEAR * N * (1 + jnp.sum(new.x**2, axis=0)) / large, 1 / N)


def has_given_up(streak: Any) -> Any:
    """Whether a run's flow has been too fast for leaps at this N."""
    return streak > _PATIENCE


class _Ends:
    """Where leaps must end: at the model's breaks, and where a user's function of α may jump."""

    def __init__(self, model: AbstractModel, N: Array, state: Tracked) -> None:
        self._model, self._N, self._state = model, N, state
        self._times = jnp.concatenate(
            [jnp.zeros(1), model.timeline.breaks()[0], jnp.full(1, jnp.inf)]
        )
        self._positions = jnp.round(jnp.minimum(self._times * N, _ENDLESS)).astype(int)
        self._suspect = suspects(model, state)[0]

    def of(self, position: Array) -> tuple[Each, Each, Array]:
        """The times within which the model is read after that many examples, and the next break."""
        index = jnp.searchsorted(self._positions, position, side="right")
        # A schedule has its next value at a break already.
        high = self._times[index] * (1 - _ULPS)
        return (
            jnp.clip(position / self._N, self._times[index - 1], high),
            high,
            self._positions[index],
        )

    def first_length(self, alphas: Each) -> Each:
        rates = jax.vmap(lambda alpha: fastest_rate(self._model.at(alpha)))(alphas)
        return jnp.minimum(_FIRST / rates, _FIRST_AT_MOST)

    def longest(self, alphas: Each) -> Each:
        """The longest leap that misses no feature of a schedule, as far as the model can tell."""
        return jax.vmap(self._model.timeline.longest_step)(_HORIZON * (1 + alphas))

    def is_steady(self, low: Each, high: Each) -> Any:
        """Whether the rates change so little between these times that a leap's noise is right."""
        if not self._model.schedules():
            return True
        times = low + (high - low) * np.linspace(0, 1, 17)[:, None]
        rates = jax.vmap(jax.vmap(lambda alpha: fastest_rate(self._model.at(alpha))))(times)
        change = jnp.ptp(rates, axis=0)
        return (change <= _RATE_CHANGE * rates.max(axis=0)) | (change * (high - low) <= _RATE_SLACK)

    def landed(self, low: Each, high: Each, end: Array) -> tuple[Array, Each]:
        """The leap's end and its latest time, brought forward to any jump of a user's function."""
        if (suspect := self._suspect) is None:
            return end, high

        def search(low: Array, high: Array) -> Any:
            return first_change(lambda alpha: suspect.branch(self._state, alpha), low, high)

        changes, before, after = jax.vmap(search)(low, jnp.minimum(end / self._N, high))
        first_after = jnp.floor(after * self._N * (1 + _ULPS)).astype(int) + 1
        return jnp.where(changes, jnp.minimum(first_after, end), end), jnp.where(
            changes, before, high
        )
