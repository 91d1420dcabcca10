"""How a model changes with α: its schedules and its sudden changes of task."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._base.checks import POSITIVE, Range, is_traced
from .._jax.roots import forgiving
from .fields import real
from .moves import Move
from .state import show

_SAMPLES = 1025  # times at which a function of α is checked
OVERLAP = Range(-1, 1)


class Switch(eqx.Module):
    """At `alpha` the teachers jump to new ones, each with that `overlap` with its old self.

    >>> jd.SCM(eta=0.5, switches=[Switch(400, 0.5)]).switches
    (Switch(alpha=400, overlap=0.5),)
    """

    alpha: Float[Array, ""] = real(POSITIVE)
    overlap: Float[Array, ""] = real(OVERLAP)

    def __init__(self, alpha: Any, overlap: Any) -> None:
        self.alpha = jnp.asarray(POSITIVE.scalar("a switch's alpha", alpha))
        self.overlap = jnp.asarray(OVERLAP.scalar("a switch's overlap", overlap))

    @property
    def move(self) -> Move:
        """The switch as a random turn of the whole frame."""
        return Move.random_turn(1 - self.overlap)

    def ahead(self, clock: Any, made: Float[Array, "m 2"] | None) -> Bool[Array, " n"]:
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


def stacked(switches: tuple[Switch, ...]) -> Switch:
    return jax.tree.map(lambda *each: jnp.stack(each, axis=-1), *switches)


def made_among(switches: tuple[Switch, ...], is_made: Callable[[Array], Any]) -> Array:
    """The `made` that `Switch.ahead` takes. The row of a switch that is still to come is −1."""
    if not switches:
        return jnp.zeros((0, 2))
    each = stacked(switches)
    rows = jnp.stack([each.alpha, each.overlap], axis=-1)
    return jnp.where(is_made(each.alpha)[..., None], rows, -1)


class AbstractSchedule(eqx.Module):
    """A function of α that declares its extremes and jumps, so they need not be searched for."""

    @abc.abstractmethod
    def __call__(self, alpha: Any) -> Array: ...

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


def value_at(schedule: Any, alpha: Any) -> Float[Array, ""]:
    function = schedule if isinstance(schedule, AbstractSchedule) else forgiving(schedule)
    return jnp.asarray(function(jnp.asarray(alpha, float)), float)


class Requirement(NamedTuple):
    """A condition on several numbers at once. Its error reads "`subject` must `verb`"."""

    subject: str
    verb: str
    value: Any
    holds: Callable[[Any], Any]  # at that α


def not_all_zero(subject: str, weights: Any) -> Requirement:
    """Requires a positive sum of non-negative weights: an array, or numbers and schedules."""

    def any_positive(alpha: Any) -> Any:
        if not isinstance(weights, tuple):
            return (weights if is_traced(weights) else np.asarray(weights)).sum() > 0
        return sum(value_at(x, alpha) if callable(x) else x for x in weights) > 0

    return Requirement(subject, "not all be zero", weights, any_positive)


class Timeline:
    """The schedules of a model, by dotted path with their ranges, and its switches."""

    def __init__(
        self,
        schedules: dict[str, tuple[Any, Range]],
        switches: tuple[Switch, ...],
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
        batch = stacked(self._switches)
        return jax.tree.map(lambda x: x[jnp.argsort(batch.alpha)], batch)

    def breaks(
        self, clock: Any = 0.0, made: Array | None = None
    ) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """The sorted times at which a solver must land, and the teachers' overlap across each.

        The overlap is 1 for a switch that is not `ahead` of that clock.
        """
        jumps = [jnp.asarray(getattr(s, "jumps", ()), float).ravel() for s in self._each()]
        times = jnp.concatenate([jnp.zeros(0), *jumps, *(s.alpha[None] for s in self._switches)])
        overlaps = jnp.ones(sum(map(len, jumps)))
        if self._switches:
            each = stacked(self._switches)
            overlaps = jnp.append(overlaps, jnp.where(each.ahead(clock, made), each.overlap, 1))
        order = jnp.argsort(times)
        return times[order], overlaps[order]

    def longest_step(self, span: Any) -> Any:
        """The solver's longest step. A plain function needs short ones, as its trace may hide some
        of its features.
        """
        steps = [getattr(s, "longest_step", span / 256) for s in self._each()]
        return jnp.min(jnp.array([span / 256 if self._opaque else math.inf, *steps]))

    def check_settles(self) -> None:
        restless = [path for path, (s, _) in self.schedules.items() if not getattr(s, "settles", 0)]
        if restless or self._opaque:
            cause = f"{restless[0]} is periodic or a function" if restless else "its methods read α"
            raise ValueError(
                f"the model is not known to settle, as {cause}, so it has no fixed point; follow "
                "it with integrate, or freeze its schedules with model.at(alpha)"
            )

    def values(self, t0: Any, t1: Any) -> Iterator[tuple[str, Any, Range]]:
        """For each schedule, values that span what it takes, at least from t0 to t1."""
        for path, (schedule, allowed) in self.schedules.items():
            if isinstance(schedule, AbstractSchedule):
                yield path, schedule.extremes(), allowed
            else:
                times = t0 + (t1 - t0) * np.linspace(0, 1, _SAMPLES)
                values = jax.vmap(lambda t, s=schedule: value_at(s, t))(times)
                yield path, allowed.snapped(values), allowed

    def check(self, t0: Any, t1: Any) -> None:
        for path, values, allowed in self.values(t0, t1):
            if is_traced(values):
                continue
            schedule, values = self.schedules[path][0], np.asarray(values)
            for i in np.flatnonzero(~allowed.holds(values))[:1]:
                known = isinstance(schedule, AbstractSchedule)
                at = "" if known else f" at α = {t0 + (t1 - t0) * i / (_SAMPLES - 1):g}"
                raise ValueError(
                    f"{path} must be {allowed}, but its schedule reaches {values[i]:g}{at}"
                )
            ordered = not isinstance(schedule, AbstractSchedule) or schedule.ordered()
            if not is_traced(ordered) and not ordered:
                raise ValueError(f"the times of {path} must be sorted and distinct: {schedule}")
        self.check_requirements(t0, t1)

    def check_requirements(self, t0: Any, t1: Any) -> None:
        for requirement, times, holds in self._tried(t0, t1):
            if not is_traced(holds) and not np.all(holds):
                subject, verb, value, _ = requirement
                text = ", ".join(map(show, value)) if isinstance(value, tuple) else show(value)
                at = f", as at α = {times[np.argmin(holds)]:g}" if np.ndim(holds) else ""
                raise ValueError(f"{subject} must {verb}{at}, got {text}")

    def _tried(self, t0: Any, t1: Any) -> Iterator[tuple[Requirement, Any, Any]]:
        """Each requirement, the times at which it was tried, and whether it holds at those."""
        for requirement in self._requirements:
            values = requirement.value if isinstance(requirement.value, tuple) else ()
            if not any(map(callable, values)):
                yield requirement, None, requirement.holds(0.0)
                continue
            jumps = [jnp.asarray(getattr(x, "jumps", ()), float).ravel() for x in values]
            times = jnp.concatenate([t0 + (t1 - t0) * np.linspace(0, 1, _SAMPLES), *jumps])
            yield requirement, times, jax.vmap(requirement.holds)(times)

    def valid(self, t0: Any, t1: Any) -> Bool[Array, ""]:
        """The conditions of `check` as a flag, for traced values."""
        holds = [jnp.all(allowed.holds(values)) for _, values, allowed in self.values(t0, t1)]
        holds += [s.ordered() for s in self._each() if isinstance(s, AbstractSchedule)]
        holds += [jnp.all(each) for _, _, each in self._tried(t0, t1)]
        return jnp.all(jnp.array(holds, bool))

    def _each(self) -> list[Any]:
        return [schedule for schedule, _ in self.schedules.values()]
