"""Finds the jumps and kinks of a user's rule or activation, which its quadrature must know."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.checks import FINITE, NumbersLike, is_traced, numbers
from .._core.functions import Function
from .branches import abrupt_operations, branch_along
from .scanner import Jumps, find_jumps, zoom_in
from .traced import Traced

# The arguments at which a function is tried when a model is made. None is a round number, where
# 0/0 may lurk.
SAMPLES = np.linspace(-12, 12, 48) * 1.001
# The grid of the search for jumps. It reaches ±74, and is finest near 0, where most fields lie.
_GRID = np.sinh(np.linspace(-5, 5.001, 4096))
# A cell of the grid is examined if the function changes this many times more across it than across
# either neighbour, which a smooth function does not.
_SPIKE_RATIO = 1.5
# Limits on the work: the cells that are examined, and the changes of branch.
_MOST_SPIKES, _MOST_BRANCH_POINTS = 12, 64
_ZOOMS = 3  # which narrow a cell to about 10⁻¹², where any ordinary slope has ceased to show
_MIN_HEIGHT = 1e-7  # a smaller step may be rounding, and is no jump
# The two sides of a branch point are compared at this distance from it. A slope adds to the step
# across that gap, so a jump there must be higher.
_MARGIN, _MIN_HEIGHT_ACROSS_MARGIN = 2e-10, 1e-5
_DECIMALS = 10  # of a place, so that a jump at 0.5 is recorded as 0.5
_SAME_PLACE = 1e-8  # two places that are closer count as one

type Kinks = tuple[float, ...] | None  # a model's checked argument `kinks`
# values(function, x) evaluates a user's function at each entry of x, along the first axis.
Values = Callable[[Any, Array], Array]


def check_kinks(kinks: NumbersLike | None) -> tuple[float, ...] | None:
    if kinks is None:
        return None
    values = np.atleast_1d(numbers("kinks", kinks))
    return tuple(np.unique(FINITE.array("kinks", values, (values.size,))).tolist())


def declared_kinks(function: object, kinks: tuple[float, ...] | None) -> Float[Array, " n"]:
    """All known kinks of a function: the model's argument `kinks`, the places that a scan has
    found, and a module's property `kinks`, which may move with the module's numbers.
    """
    fixed = sorted({*(kinks or ()), *(function.found if isinstance(function, Function) else ())})
    of_module = getattr(getattr(function, "fn", function), "kinks", ())
    return jnp.concatenate([jnp.asarray(x, float).ravel() for x in (fixed, of_module)])


def undeclared_places(function: object, kinks: Kinks, places: list[float]) -> list[float]:
    """The places that are neither a known kink nor 0, where a kink is always assumed."""
    with jax.ensure_compile_time_eval():
        known = np.append(declared_kinks(function, kinks), 0)
    return [x for x in places if not np.any(abs(known - x) < _SAME_PLACE)]


def branch_points(function: object, values: Values) -> list[float]:
    """The places at which an operation in values(function, x) can make a jump or a kink."""
    return _distinct(_jumps_by_branch(function, values)[0])


def jumps(function: object, values: Values) -> list[float]:
    """The places at which values(function, x) jumps."""
    places, heights = _jumps_by_branch(function, values)
    high_enough = places[heights > _MIN_HEIGHT_ACROSS_MARGIN]
    return _distinct([*high_enough, *_jumps_on_grid(function, values)])


def _jumps_by_branch(function: object, values: Values) -> tuple[np.ndarray, np.ndarray]:
    """The branch points of values(function, x), and its largest change across each of them."""
    with jax.ensure_compile_time_eval():
        traced = Traced(lambda x: values(function, x[None]), np.zeros(()))
        if not abrupt_operations(traced.operations.jaxpr) or is_traced(traced):
            return np.zeros(0), np.zeros(0)
        total, places, heights = map(np.asarray, _scan_branches(traced))
    return places[:total], heights[:total]


@jax.jit
def _scan_branches(traced: Traced) -> Jumps:
    return find_jumps(
        lambda x: traced(x).astype(float),
        branch_along(traced.operations.jaxpr, lambda x: [*traced.closed_over, x]),
        (_GRID[0], _GRID[-1]),
        most=_MOST_BRANCH_POINTS,
        margin=lambda _: _MARGIN,
        height=lambda sides: jnp.max(abs(sides[1] - sides[0])),
    )


def _jumps_on_grid(function: object, values: Values) -> list[float]:
    """The jumps that stand out from their neighbourhood, even within a loop or a callback."""

    def measure(edges: np.ndarray) -> tuple[np.ndarray, float]:
        with jax.ensure_compile_time_eval():
            y = np.asarray(values(function, jnp.asarray(edges)))
        changes = abs(np.diff(y, axis=0)).reshape(len(edges) - 1, -1).max(axis=1)
        return changes, float(changes.max())

    changes, found = measure(_GRID)[0], []
    neighbours = np.maximum(np.roll(changes, 1), np.roll(changes, -1))
    for i in np.flatnonzero(changes > _SPIKE_RATIO * neighbours + _MIN_HEIGHT)[:_MOST_SPIKES]:
        cell, height = (_GRID[i], _GRID[i + 1]), changes[i]
        for _ in range(_ZOOMS):
            # As many cells as the grid has, so that no new shape is compiled.
            cell, height = zoom_in(measure, cell, len(changes))
        if height > _MIN_HEIGHT:
            found.append(cell[0])
    return found


def _distinct(places: Sequence[float] | np.ndarray) -> list[float]:
    rising = np.sort(np.round(places, _DECIMALS)) + 0.0  # the sum turns −0 into 0
    return rising[np.diff(rising, prepend=-np.inf) > _SAME_PLACE].tolist()


def record_kinks(name: str, function: object, places: list[float]) -> Any:
    """The function, with a record of the places at which it is not smooth.

    A module must declare them itself, since a record would go stale as its numbers are tuned.
    """
    if isinstance(function, Function):
        return Function(function.fn, tuple(places))
    if places:
        raise ValueError(
            f"{name} is not smooth at {', '.join(f'{x:g}' for x in places)}; give "
            f"{type(function).__name__} a property kinks that returns such places from its fields"
        )
    return function
