"""How a model changes with α: its schedules and its sudden changes of task."""

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._base.checks import POSITIVE, Condition, Range, first_failure, on_host, require
from .._jax.roots import forgive_rounding
from .fields import real
from .moves import Move
from .state import show

_SAMPLES = 1025  # times at which a function of α is checked
_LEAST_STEPS = 256  # of a solver, where a function of α does not say how fast it changes
OVERLAP = Range(-1, 1)

# A function of α, and what a user may pass for a real field: a number or such a function.
type Schedule = Callable[[Array], ArrayLike]
type Setting = ArrayLike | Schedule


class Switch(eqx.Module):
    """At `alpha` the teachers jump to new ones, each with that `overlap` with its old self.

    >>> jd.SCM(eta=0.5, switches=[Switch(400, 0.5)]).switches
    (Switch(alpha=400, overlap=0.5),)
    """

    alpha: Float[Array, ""] = real(POSITIVE)
    overlap: Float[Array, ""] = real(OVERLAP)

    def __init__(self, alpha: ArrayLike, overlap: ArrayLike) -> None:
        self.alpha = jnp.asarray(POSITIVE.scalar("a switch's alpha", alpha))
        self.overlap = jnp.asarray(OVERLAP.scalar("a switch's overlap", overlap))

    @property
    def move(self) -> Move:
        """The switch as a random turn of the whole frame."""
        return Move.random_turn(1 - self.overlap)

    def ahead(self, clock: ArrayLike, made: Float[Array, "m 2"] | None) -> Bool[Array, " n"]:
        """Which of a batch of switches are still to come at that α.

        `made` has the α and overlap of the switches that an earlier result has made. A switch
        exactly at `clock` is still to come if `made` lacks it, and is past if `made` is None.
        """
        if made is None:
            return self.alpha > clock
        rows = jnp.stack([self.alpha, self.overlap], axis=1)
        earlier_twins = jnp.tril(jnp.all(rows[:, None] == rows, axis=2), -1).sum(axis=1)
        made_twins = jnp.all(rows[:, None] == made, axis=2).sum(axis=1)
        return (self.alpha >= clock) & (earlier_twins >= made_twins)

    def __repr__(self) -> str:
        return f"Switch(alpha={show(self.alpha)}, overlap={show(self.overlap)})"


def stack_switches(switches: Sequence[Switch]) -> Switch:
    return jax.tree.map(lambda *each: jnp.stack(each, axis=-1), *switches)


def made_among(switches: Sequence[Switch], is_made: Callable[[Array], Array]) -> Array:
    """The `made` that `Switch.ahead` takes. The row of a switch that is still to come is −1."""
    if not switches:
        return jnp.zeros((0, 2))
    each = stack_switches(switches)
    rows = jnp.stack([each.alpha, each.overlap], axis=-1)
    return jnp.where(is_made(each.alpha)[..., None], rows, -1)


class AbstractSchedule(eqx.Module):
    """A function of α that declares its extremes and jumps, so they need not be searched for."""

    @abc.abstractmethod
    def __call__(self, alpha: ArrayLike) -> Array: ...

    @abc.abstractmethod
    def extremes(self) -> Array:
        """Values that include the least and the largest."""

    @abc.abstractmethod
    def ordered(self) -> Any:
        """Whether the schedule's times are in order, if it has any."""

    @property
    def jumps(self) -> Array:
        """The times at which the schedule or its slope jumps."""
        return jnp.zeros(0)

    @property
    def longest_step(self) -> Any:
        """The solver's longest step between two jumps. A longer one could miss a feature."""
        return math.inf

    @property
    def settles(self) -> bool:
        """Whether the schedule is constant after its last jump."""
        return True


def value_at(schedule: Schedule, alpha: ArrayLike) -> Float[Array, ""]:
    function = schedule if isinstance(schedule, AbstractSchedule) else forgive_rounding(schedule)
    return jnp.asarray(function(jnp.asarray(alpha, float)), float)


class Requirement(NamedTuple):
    """A condition on several numbers at once. Its error reads "`subject` must `verb`"."""

    subject: str
    verb: str
    value: Any
    holds: Callable[[ArrayLike], ArrayLike]  # at that α

    def condition(self, t0: ArrayLike, t1: ArrayLike) -> Condition:
        """That it is met from t0 to t1."""
        values = self.value if isinstance(self.value, tuple) else (self.value,)
        if any(map(callable, values)):
            jumps = [jnp.asarray(getattr(x, "jumps", ()), float).ravel() for x in values]
            times = jnp.concatenate([_samples(t0, t1), *jumps])
            holds = jax.vmap(self.holds)(times)
        else:
            times, holds = None, self.holds(0.0)

        def explain() -> str:
            at = "" if times is None else f", as at α = {times[first_failure(holds)]:g}"
            return f"{self.subject} must {self.verb}{at}, got {', '.join(map(show, values))}"

        return Condition(holds, explain)


def not_all_zero(subject: str, weights: Array | tuple[Array | Schedule, ...]) -> Requirement:
    """Requires a positive sum of non-negative weights: an array, or numbers and schedules."""

    def any_positive(alpha: ArrayLike) -> Any:
        if not isinstance(weights, tuple):
            return on_host(weights).sum() > 0
        return sum(value_at(x, alpha) if callable(x) else x for x in weights) > 0

    return Requirement(subject, "not all be zero", weights, any_positive)


def _schedule_conditions(
    path: str, schedule: Schedule, values: Array, allowed: Range, t0: ArrayLike, t1: ArrayLike
) -> Iterator[Condition]:
    in_range = allowed.holds(on_host(values))

    def out_of_range() -> str:
        i = first_failure(in_range)
        at = "" if isinstance(schedule, AbstractSchedule) else f" at α = {_samples(t0, t1)[i]:g}"
        return f"{path} must be {allowed}, but its schedule reaches {np.ravel(values)[i]:g}{at}"

    yield Condition(in_range, out_of_range)
    if isinstance(schedule, AbstractSchedule):
        unsorted = f"the times of {path} must be sorted and distinct: "
        yield Condition(schedule.ordered(), lambda: f"{unsorted}{schedule}")


def _samples(t0: Any, t1: Any) -> Array | np.ndarray:
    """The times at which a function of α is checked."""
    return t0 + (t1 - t0) * np.linspace(0, 1, _SAMPLES)


class Timeline:
    """The schedules of a model, by dotted path with their ranges, and its switches."""

    def __init__(
        self,
        schedules: Mapping[str, tuple[Schedule, Range]],
        switches: Sequence[Switch],
        opaque: bool,
        requirements: Sequence[Requirement] = (),
    ) -> None:
        self.schedules, self._switches, self._requirements = schedules, switches, requirements
        # Whether the model's own methods read α.
        self._opaque = opaque

    def __bool__(self) -> bool:
        return bool(self.schedules or self._switches or self._opaque)

    @property
    def is_gradual(self) -> bool:
        """Whether the model may change at other times than its `breaks`."""
        return self._opaque or not all(getattr(s, "is_stepwise", False) for s in self._each())

    @property
    def switches(self) -> Switch:
        """All switches as one batch, in order of time."""
        batch = stack_switches(self._switches)
        return jax.tree.map(lambda x: x[jnp.argsort(batch.alpha)], batch)

    def breaks(
        self, clock: ArrayLike = 0.0, made: Array | None = None
    ) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """The sorted times at which a solver must land, and the teachers' overlap across each.

        The overlap is 1 for a switch that is not `ahead` of that clock.
        """
        jumps = [jnp.asarray(getattr(s, "jumps", ()), float).ravel() for s in self._each()]
        times = jnp.concatenate([jnp.zeros(0), *jumps, *(s.alpha[None] for s in self._switches)])
        overlaps = jnp.ones(sum(map(len, jumps)))
        if self._switches:
            each = stack_switches(self._switches)
            overlaps = jnp.append(overlaps, jnp.where(each.ahead(clock, made), each.overlap, 1))
        order = jnp.argsort(times)
        return times[order], overlaps[order]

    def longest_step(self, span: ArrayLike) -> Any:
        """The solver's longest step. A plain function needs short ones, as its trace may hide some
        of its features.
        """
        short = span / _LEAST_STEPS
        steps = [getattr(s, "longest_step", short) for s in self._each()]
        return jnp.min(jnp.array([short if self._opaque else math.inf, *steps]))

    @property
    def settles(self) -> bool:
        """Whether the model is known to end up constant."""
        return not self._restless() and not self._opaque

    def _restless(self) -> list[str]:
        return [path for path, (s, _) in self.schedules.items() if not getattr(s, "settles", 0)]

    def check_settles(self) -> None:
        if not self.settles:
            restless = self._restless()
            cause = f"{restless[0]} is periodic or a function" if restless else "its methods read α"
            raise ValueError(
                f"the model is not known to settle, as {cause}, so it has no fixed point; follow "
                "it with integrate or attractor, or freeze its schedules with model.at(alpha)"
            )

    def check_repeats(self) -> None:
        """Raises unless the model ends up constant or periodic."""
        free = [k for k, (s, _) in self.schedules.items() if not isinstance(s, AbstractSchedule)]
        if free or self._opaque:
            cause = f"{free[0]} is a function" if free else "its methods read α"
            raise ValueError(
                f"the model is not known to settle or to repeat, as {cause}, so it has no "
                "attractor; use schedules.periodic, or follow it with integrate"
            )

    def values(self, t0: ArrayLike, t1: ArrayLike) -> Iterator[tuple[str, Any, Range]]:
        """For each schedule, values that span what it takes, at least from t0 to t1."""
        for path, (schedule, allowed) in self.schedules.items():
            if isinstance(schedule, AbstractSchedule):
                yield path, schedule.extremes(), allowed
            else:
                times = _samples(t0, t1)
                values = jax.vmap(lambda t, s=schedule: value_at(s, t))(times)
                yield path, allowed.snapped(values), allowed

    def check(self, t0: ArrayLike, t1: ArrayLike) -> None:
        require(self.conditions(t0, t1))

    def conditions(self, t0: ArrayLike, t1: ArrayLike) -> Iterator[Condition]:
        """From t0 to t1 the schedules stay in their ranges, and the requirements are met."""
        for path, values, allowed in self.values(t0, t1):
            yield from _schedule_conditions(path, self.schedules[path][0], values, allowed, t0, t1)
        for requirement in self._requirements:
            yield requirement.condition(t0, t1)

    def _each(self) -> list[Any]:
        return [schedule for schedule, _ in self.schedules.values()]
