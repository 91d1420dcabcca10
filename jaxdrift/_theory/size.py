"""Refuses a solve that cannot fit in memory, from the shapes alone and before any of its work.

The numbers of bytes were fitted to XLA's `memory_analysis()` of the verbs' programs on a CPU. They
leave out the compiler's own memory, and whatever a user's own `vmap` or `grad` adds.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import diffrax

from .._base.checks import is_list, may_be_traced
from .._base.host import check_memory, memory_limit
from .._core.dry_runs import needs_loss
from .._core.layout import Layout
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of, signal_shape
from .._core.orders import closed_form
from .._core.state import State
from .._core.traits import LEAST_POINTS
from .._core.world import layout_of
from .._results.curve import Curve
from .._results.fixed_point import FixedPoint
from .._results.runs import Runs

LEAST_SLOTS = 32  # a curve's program records at least this many times
WATCHED = 256  # further times at which `fluctuations` checks its approximation

# Bytes. Less than this always fits, so a small solve need not ask the system for its memory.
_SMALL = 2**26
_MANY_BANDS = 100  # more than `Spectrum.of` and `.power_law` usually take
_NODES = 2**15  # of the quadrature for a step's covariance

# Bytes for each item that the comment names.
_COORDINATE = 200  # the solver's stages, or before them the chart's table
_RECORDED = 32  # a number of a state that is recorded, with its copies on the way to the result
_PAIR = 24  # an entry of a matrix over all units or all tracked vectors
_STIFF_ENTRY = 85  # an entry of the Jacobian in an implicit solver, with its factors
_ENTRY = 125  # an entry of the Jacobian at a fixed point, with its inverse and eigenvectors


class _Verb(NamedTuple):
    """What a verb holds at once."""

    has_jacobian: bool = False
    # Above 1 if the verb takes derivatives itself, and below 1 if it stays unspecialised.
    factor: float = 1
    # The number of states that reverse mode keeps to recompute from.
    checkpoints: int = 0


_VERBS = {
    "integrate": _Verb(),
    "fluctuations": _Verb(),
    "fit": _Verb(factor=2),
    "optimize_schedule": _Verb(factor=3, checkpoints=256),
    "asymptote": _Verb(has_jacobian=True),
    "plateau": _Verb(has_jacobian=True, factor=0.7),
    "fixed_point": _Verb(has_jacobian=True),
    "escape_time": _Verb(has_jacobian=True),
    "critical": _Verb(has_jacobian=True, factor=0.7),
    "optimize": _Verb(has_jacobian=True, factor=2),
}


class _Averages(NamedTuple):
    """The bytes that a learner's averages take for one task."""

    flow: float
    column: float  # what each column of the flow's Jacobian adds
    error: float
    # What a column adds beyond that if it is differentiated twice more, as in `optimize`. The
    # closed forms' cheap rules serve only first derivatives.
    curved: float


class Size(NamedTuple):
    coordinates: int
    fits: bool


def size_with_jacobian(model: AbstractModel, alphas: Any = None, start: Any = None) -> Size:
    """The flow's number of coordinates, and whether a solve with its Jacobian fits in memory.

    The solve is a stiff curve at `alphas`, or without them a fixed point.
    """
    verb, solver = ("asymptote", None) if alphas is None else ("integrate", "stiff")
    needed = bytes_needed(verb, model, alphas, start, solver)
    return Size(_coordinates(model, layout_of(model)), needed < _SMALL or needed <= memory_limit())


def check_size(
    verb: str | None, model: Any, alphas: Any = None, start: Any = None, solver: Any = None
) -> None:
    """Raises if that verb's solve cannot fit. None stands for a search that solves nothing itself.

    This runs before the arguments' own checks, which are slow for a huge model, and leaves any
    other fault in the arguments to those checks.
    """
    if verb is None or not _has_shape(model):
        return
    if (needed := bytes_needed(verb, model, alphas, start, solver)) < _SMALL:
        return
    layout, times, starts = layout_of(model), _times(alphas), _starts(start)
    sizes = {"tasks": layout.tasks, "bands": layout.bands, "times": times, "starts": starts}
    many = {name: count for name, count in sizes.items() if count > 1}
    counts = [f"K = {layout.K:,}", f"M = {layout.M:,}", *(f"{n:,} {x}" for x, n in many.items())]
    what = f"{verb} with {', '.join(counts)} ({_coordinates(model, layout):,} coordinates)"
    check_memory(what, needed, _advice(verb, model, list(many), solver))


def check_sizes(calls: Iterable[Any]) -> None:
    """Checks all blocks of a sweep, so that a late one is refused before the first is solved."""
    for call in calls:
        function = getattr(call.fn, "func", call.fn)
        name, arguments = getattr(function, "__name__", ""), getattr(call.fn, "keywords", {})
        arguments = arguments | call.arguments
        is_ours = name in _VERBS and function.__module__.startswith("jaxdrift._")
        if is_ours and not (name == "optimize" and arguments.get("objective")):
            start = arguments.get("start", arguments.get("guess"))
            check_size(name, call.model, arguments.get("alphas"), start, arguments.get("solver"))


def bytes_needed(
    verb: str, model: AbstractModel, alphas: Any = None, start: Any = None, solver: Any = None
) -> float:
    """An estimate of the verb's peak memory."""
    layout, kind = layout_of(model), _VERBS[verb]
    n = _coordinates(model, layout)
    one, bands, times = _averages(model, layout), layout.band_count, _times(alphas)
    if times and verb != "fit" and not may_be_traced():
        times = max(LEAST_SLOTS, 1 << (times - 1).bit_length())  # as `at_times` pads them

    # The averages of all tasks are taken at once.
    matrices = _PAIR * layout.tracked**2
    flow = layout.tasks * one.flow + matrices + (_COORDINATE + 8 * kind.checkpoints) * n
    error = layout.tasks * one.error
    record = error + _RECORDED * bands * layout.rows * layout.tracked
    if layout.frame > layout.M:  # each record has the teachers as combinations of the frame, twice
        record += 2 * 8 * layout.teachers * layout.frame
    column = max(layout.tasks * (one.column + one.curved * (verb == "optimize")), matrices)

    if kind.has_jacobian:
        flow += n * column + _ENTRY * n**2
    elif _is_implicit(solver):
        flow += n * column + _STIFF_ENTRY * n**2
    elif verb == "fluctuations":
        n += (bands > 1) * bands * _triangle(layout.frame)  # the frame's overlaps fluctuate too
        # This takes the flow's Jacobian and every coordinate's step at each node. Then come the
        # error's gradient at each recorded time, and its Hessian at one time after another.
        flow += n * column + _PAIR * _NODES * n / bands * (layout.K + layout.M > 2)
        record += n * error
        flow = max(flow, n**2 * error / 3) + 32 * (2 * times + WATCHED) * n**2
    # The times are measured after the solve, in memory that it has left free.
    return kind.factor * _starts(start) * max(flow, times * record)


def _kind_of_averages(model: AbstractModel) -> tuple[str, int]:
    order = model.order or 0
    by_points = closed_form(model) is None and order >= LEAST_POINTS
    stated = getattr(model, "_kind_of_averages", None)
    return stated() if stated else ("points" if by_points else "other", order)


def _averages(model: AbstractModel, layout: Layout) -> _Averages:
    (kind, order), K, units = _kind_of_averages(model), layout.K, layout.K + layout.M
    # A network's η² term is an average for each pair of students.
    has_second_moment = not getattr(model, "small_eta", False)
    students = _triangle(K) * has_second_moment
    flow = column = error = curved = 0.0
    if kind == "erf":  # a closed form for each pair of students and each pair of units
        flow, column = 60 * students * _triangle(units), 36 * students * units
        curved = flow / 4
    elif kind == "relu" and has_second_moment:  # an integral for any four distinct units
        fours, threes = math.comb(K, 2) * math.comb(units - 2, 2), K * units**2
        flow, column = 9000 * fours + 8 * threes, 64 * fours + 8 * threes
        curved = flow
    elif kind == "series":  # Mehler's series, which takes the pairs of students in turn, on a grid
        error, grid = 24 * order * units**2, 10 * order**3 * units * has_second_moment
        flow, column = 2 * error + grid + 8 * students * units, error + grid
    elif kind == "orthants":  # one for each cluster and prototype, and for the slope in each margin
        numbers = layout.M * K * (K - 1) * max(order, K)
        slopes = numbers * max(K - 2, 1)
        flow, column, error = 40 * slopes, 20 * slopes, 40 * numbers
    elif kind == "points":  # a product of rules has a limit of its own, in `check_affordable`
        flow = column = 24 * order * units / layout.M
        error = flow * needs_loss(model)
    covariance = _PAIR * units**2
    return _Averages(flow + covariance, column + covariance, error + covariance, curved)


def _coordinates(model: AbstractModel, layout: Layout) -> int:
    """The number of coordinates of the full `Chart`, without the cost of building one."""
    overlaps = layout.band_count * (layout.rows * layout.frame + _triangle(layout.rows))
    # A huge model's start is slow to make, and its extras count for little.
    extras = sum(x.size for x in model.start().extras.values()) if layout.K < 1000 else 0
    extras *= layout.tasks if layout.heads else 1
    return overlaps + extras + len(optimizer_of(model).numbers) * math.prod(signal_shape(model))


def _advice(verb: str, model: AbstractModel, many: list[str], solver: Any) -> str:
    layout = layout_of(model)
    has_labels = _kind_of_averages(model)[0] == "orthants"
    units = "labels (K) or clusters (M)" if has_labels else "students (K) or teachers (M)"
    fewer = [units] * (layout.K + layout.M > 2) + many
    ways = [f"use fewer {' or '.join(fewer)}"] * bool(fewer)
    if layout.bands > _MANY_BANDS:
        ways.insert(0, "gather the eigenvalues with Spectrum.of(table) or Spectrum.power_law")
    if layout.rows > layout.K:
        ways.append("use an optimizer that keeps no vectors of its own")
    if model.order:
        ways.append("lower order")
    if _VERBS[verb].has_jacobian:
        ways.append("follow the flow with integrate, which needs no Jacobian")
    elif _is_implicit(solver):
        ways.append("use the default solver, which needs no Jacobian")
    return ", or ".join(ways)


def _has_shape(model: Any) -> bool:
    """False for anything but a model, and for a user's model whose start gives no K and M."""
    if not isinstance(model, AbstractModel):
        return False
    is_stated = type(model).shape is not AbstractModel.shape
    return is_stated or (isinstance(start := model.start(), State) and start.R.ndim == 2)


def _is_implicit(solver: Any) -> bool:
    is_stiff = isinstance(solver, str) and solver == "stiff"
    return is_stiff or isinstance(solver, diffrax.AbstractImplicitSolver)


def _times(alphas: Any) -> int:
    return len(alphas) if is_list(alphas) else 0


def _starts(start: Any) -> int:
    if isinstance(start, Curve | Runs):
        return math.prod(start.R.shape[:-3])
    return math.prod(start.R.shape[:-2]) if isinstance(start, State | FixedPoint) else 1


def _triangle(n: int) -> int:
    return n * (n + 1) // 2
