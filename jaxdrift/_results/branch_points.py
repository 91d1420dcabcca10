"""Fixed points along a field: the branches of a bifurcation diagram, and their special points."""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
import scipy.interpolate
from jaxtyping import Array, ArrayLike, Bool, Complex, Float, Int

import jaxdrift

from .._base.checks import Range, on_host
from .._base.host import on_device
from .._core.fields import with_fields, write
from .._core.state import Start, State
from .base import Variables, short
from .fixed_point import FixedPoint
from .quantities import AbstractOverlaps
from .status import SolveError, Status

# A value this share of the range from a branch's point is taken to be that point's own.
_AT_A_POINT = 1e-12
# Points whose sorted numbers agree to this share of the largest are the same. Where two branches
# meet, Newton's method gets only half the digits.
_SAME = 1e-7


class Bifurcation(NamedTuple):
    """A special point of a branch. `multiplicity` counts the crossing eigenvalues, or pairs.

    >>> (point,) = jd.branches(jd.SCM(eta=0.5), "delta", (0.02, 0.03)).bifurcations
    >>> point.kind, round(point.value, 6), round(float(point.point.error), 4)
    ('pitchfork', 0.028225, 0.0404)
    """

    value: float
    kind: str  # "fold", "pitchfork", "transcritical" or "hopf"
    multiplicity: int
    point: FixedPoint
    branch: int  # the number of the branch that has it, from 0

    def __repr__(self) -> str:
        times = f" of multiplicity {self.multiplicity}" if self.multiplicity > 1 else ""
        return f"{self.kind}{times} at {self.value:.8g} (error {short(self.point.error)})"


class _AbstractPoints(AbstractOverlaps):
    """The arrays of a `FixedPoint`, with a first axis along which `field` has the `values`."""

    field: str = eqx.field(static=True)
    values: Float[Array, " points"]
    eigenvalues: Complex[Array, "points n"]
    stable: Bool[Array, " points"]

    answers: ClassVar = *AbstractOverlaps.answers, "values", "eigenvalues", "stable"
    noted: ClassVar = ("field",)

    @property
    def state(self) -> State:
        """The batch of all states."""
        return self._states()

    def coordinates(self) -> Variables:
        return {self.field: (("point",), self.values)}

    def variables(self) -> Variables:
        return self.overlap_variables("point") | {
            "eigenvalues": (("point", "mode"), self.eigenvalues),
            "stable": (("point",), self.stable),
            "status": ((), self.code),
        }


class Branch(_AbstractPoints):
    """One curve of fixed points, in their order along it.

    `ends` says why it goes no further than its first and its last point: "range", "edge",
    "diverged", "joins", "loop", "continuum" or "stalled".

    >>> (branch,) = jd.branches(jd.LVQ(eta=1, delta=0.1), "gamma", (0, 1))
    >>> branch.ends, bool(branch.stable.all()), branch.R.shape[1:]
    (('range', 'range'), True, (2, 2))
    """

    ends: tuple[str, str] = eqx.field(static=True)

    def summary(self) -> str:
        first, last = (f"{short(self.values[i])} ({self.ends[i]})" for i in (0, -1))
        stable = f"{np.sum(np.asarray(self.stable))} of {len(self.values)} points stable"
        return f"{self.field} from {first} to {last}, {stable}"


class Branches(_AbstractPoints):
    """A bifurcation diagram. Iterate over it, or index it, for each `Branch`.

    Its own arrays hold the points of one branch after another, and `branch` numbers them from 0.

    >>> diagram = jd.branches(jd.SCM(eta=0.5), "delta", (0.02, 0.03))
    >>> len(diagram), [bool(point.stable) for point in diagram.at(0.025)]
    (3, [False, False, True])
    """

    branch: Int[Array, " points"]
    ends: tuple[tuple[str, str], ...] = eqx.field(static=True)
    bifurcations: tuple[Bifurcation, ...]
    # With the model and the field, these reproduce the result.
    between: tuple[float, float] = eqx.field(static=True)
    start: Start | None

    def __len__(self) -> int:
        return len(self.ends)

    def __iter__(self) -> Iterator[Branch]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Branch:
        ends, is_on_it = self.ends[number], np.asarray(self.branch) == number % len(self)
        names = *self.answers, "hidden_overlaps"
        arrays = on_host({name: getattr(self, name) for name in names})
        arrays = on_device(jax.tree.map(lambda x: x[is_on_it], arrays))
        return Branch(model=self.model, code=self.code, field=self.field, ends=ends, **arrays)

    def at(self, value: ArrayLike) -> list[FixedPoint]:
        """The fixed points of all branches at that value of the field, by rising error."""
        value = float(Range(*self.between).scalar("value", value))
        slack = _AT_A_POINT * np.ptp(self.between)
        model, found = write(self.model, {self.field: jax.device_put(np.float64(value))}), []
        for branch in self:
            # Branches share a point only where they meet, which is at a point of each.
            may_meet = np.any(abs(np.asarray(branch.values) - value) <= slack)
            for guess, reach in _states_at(branch, value, slack):
                point = jaxdrift.fixed_point(model, guess)
                if np.max(abs(_flatten(point.state) - _flatten(guess))) > reach:
                    raise SolveError(
                        f"a branch cannot be solved at {self.field} = {value:g}, since Newton's "
                        "method leaves it there; take a value a little further from a bifurcation"
                    )
                if not may_meet or not any(_are_same(point, other) for other in found):
                    found.append(point)
        return sorted(found, key=lambda point: float(point.error))

    def fail_where(self, where: ArrayLike, status: Status) -> "Branches":
        failed = super().fail_where(where, status)
        return with_fields(failed, bifurcations=()) if where else failed

    def variables(self) -> Variables:
        branch, values = np.asarray(self.branch), np.asarray(self.values)
        kinds, ends = np.full((2, len(branch)), "", object)
        multiplicities = np.zeros(len(branch), int)
        for value, kind, multiplicity, _, number in self.bifurcations:
            is_there = (branch == number) & (values == value)
            kinds[is_there], multiplicities[is_there] = kind, multiplicity
        for number, reasons in enumerate(self.ends):
            ends[np.flatnonzero(branch == number)[[0, -1]]] = reasons
        labels = {
            "branch": self.branch,
            "bifurcation": kinds.astype(str),
            "multiplicity": multiplicities,
            "end": ends.astype(str),
        }
        return {name: (("point",), x) for name, x in labels.items()} | super().variables()

    def summary(self) -> str:
        count = f"{len(self)} {'branch' if len(self) == 1 else 'branches'}"
        text = f"{count} for {self.field} from {self.between[0]:g} to {self.between[1]:g}"
        # Mirror images, such as a unit and its readout with both signs changed, repeat a text.
        counts = Counter(f"{x.kind} at {x.value:.6g}" for x in self.bifurcations)
        points = ", ".join(x if n == 1 else f"{x} ({n} times)" for x, n in counts.items())
        stalled = sum("stalled" in ends for ends in self.ends)
        doubt = f"; {stalled} could not be followed to the end" if stalled else ""
        return f"{text}; {points or 'no bifurcation'}{doubt}"


def _states_at(branch: Branch, value: float, slack: float) -> Iterator[tuple[State, float]]:
    """A guess for each place where the branch has that value, and how far off it can be."""
    values, states = np.asarray(branch.values), on_host(branch.state)
    numbers = np.hstack([x.reshape(len(values), -1) for x in jax.tree.leaves(states)])
    sides = np.sign(values - value) * (abs(values - value) > slack)
    for i in np.flatnonzero(sides == 0):
        yield jax.tree.map(lambda x, i=i: x[i], states), np.sqrt(_SAME)
    for i in np.flatnonzero(sides[:-1] * sides[1:] < 0):
        # Near a fold the field is quadratic along the branch, which a third point shows.
        near = np.arange(max(i - 1, 0), min(i + 3, len(values)))
        chords = np.linalg.norm(np.diff(np.c_[numbers, values][near], axis=0), axis=1)
        places = np.append(0, np.cumsum(chords))
        begin, end = places[i - near[0] :][:2]
        roots = scipy.interpolate.CubicSpline(places, values[near] - value).roots()
        share = (roots[np.argmin(abs(roots - (begin + end) / 2))] - begin) / (end - begin)
        guess = jax.tree.map(lambda x, i=i, u=share: x[i] + u * (x[i + 1] - x[i]), states)
        yield guess, (end - begin) / 2 + np.sqrt(_SAME)


def _flatten(state: State) -> np.ndarray:
    return np.concatenate([np.ravel(np.asarray(x)) for x in jax.tree.leaves(state)])


def _are_same(one: FixedPoint, other: FixedPoint) -> bool:
    first, second = (np.sort(_flatten(x.state)) for x in (one, other))
    return bool(np.max(abs(first - second)) <= _SAME * np.max(abs(first)))
