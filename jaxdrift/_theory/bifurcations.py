"""`branches`: the fixed points of a model as one field varies, with their bifurcations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike

from .._base.checks import choice, may_be_traced
from .._base.host import on_device
from .._base.progress import progress_bar
from .._core import fields
from .._core.configured import expose_fields
from .._core.fields import with_reading, write
from .._core.model import AbstractModel
from .._core.state import Start
from .._core.verbs import Prepared, verb
from .._jax.program import HostProgram
from .._results.base import Judged
from .._results.branch_points import Bifurcation, Branches
from .._results.fixed_point import FixedPoint
from .._results.resolution import solve_at_confirmed_order
from .._results.starts import StartLike, single_start
from .._results.status import Status, first_of
from .._user_code.admission import admit_for_theory
from .along_field import is_smooth_at, make_system, measure_points, prepare_programs
from .chart import Chart
from .continuation.diagram import SEED_REACH, Diagram
from .continuation.nodes import Node
from .continuation.special_points import Special
from .fixed_points import describe_point, locate_asymptote, prepare_to_describe, with_anchor
from .locate import find_stable_point
from .size import WITH_JACOBIAN, check_size

# Without a start, branches are sought at these shares of the range, and at the model's own value.
# They are no round numbers, so that none is likely to be a bifurcation.
_SHARES = 0.0213, 0.2617, 0.5071, 0.7433, 0.9781
_DECADES = 100  # a ratio of the range's ends, above which those are shares of its logarithm
# A user's start this near to a root stands for that root, and else for the asymptote from there.
_AT_A_ROOT = 0.02

_NO_SEED = (
    "the flow has no asymptote and no plateau at the values that were tried, from which to follow "
    "a branch; choose another range, or pass a fixed point as start"
)
_ADVICE: dict[Status, str] = dict.fromkeys(
    (Status.diverged, Status.oscillates, Status.not_converged), _NO_SEED
)


class _Request(NamedTuple):
    """The checked arguments of `branches`."""

    field: str
    between: tuple[float, float]
    start: Start
    # The field's value at which the user's start holds, or None if the start is the default.
    value: float | None


class _Found(NamedTuple):
    result: Branches
    seeds: list[Node]


@verb
def branches(
    model: AbstractModel,
    field: str,
    between: Sequence[ArrayLike],
    *,
    start: StartLike = None,
    throw: bool = True,
    progress: bool | None = None,
) -> Prepared[Branches]:
    """The fixed points, stable or not, as the field goes through `between=(low, high)`.

    It follows the branches of the asymptote and of the plateau, and those that leave them. With a
    `start` it follows the branch of that fixed point, or of the asymptote from that state, and
    those that leave it. States that differ only by a renumbering count once.

    >>> diagram = branches(jd.SCM(eta=0.5, K=3, M=3), "delta", (0.015, 0.025))
    >>> [(x.kind, round(x.value, 6)) for x in diagram.bifurcations if x.point.stable]
    [('transcritical', 0.018727), ('fold', 0.019047)]
    """
    if may_be_traced(model, between, start):
        raise TypeError(
            "branches cannot run under jit, vmap or grad; for a derivative take fixed_point from "
            "one of its points, or critical"
        )
    check_size("branches", model, matrices=WITH_JACOBIAN)
    model = admit_for_theory(model, [str(field)])
    model.timeline.check_settles()
    model = expose_fields(model, [field])
    if schedule := next((x for x in model.schedules() if f"{field}.".startswith(f"{x}.")), None):
        raise ValueError(
            f"field must be a number of the model, and {schedule} is a schedule; fixed points "
            "depend only on its last value, so pass model.at(numpy.inf)"
        )
    choice("field", field, fields.scalar_paths(model.at(np.inf)))
    ends = fields.range_at(model, field).finite_interval("between", between)
    own_value = _value_of_start(model, field, ends, start)
    for value in ends:
        _at_value(model, field, value).check_values()
    first = single_start(_at_value(model, field, own_value), start)
    request = _Request(field, ends, first, None if start is None else own_value)

    def run() -> Branches:
        with progress_bar("following branches", None, progress) as tick:
            result = _follow_at_confirmed_order(model, request, lambda: tick(1))
        return result.raise_if_failed(throw, _ADVICE)

    return Prepared(run)


def _value_of_start(
    model: AbstractModel, field: str, ends: tuple[float, float], start: StartLike
) -> float:
    """The field's value in the model of a `FixedPoint`, or else in this one, within the range."""
    if isinstance(start, FixedPoint) and field in start.model.paths():
        value = float(fields.read(start.model, field))
        if not ends[0] <= value <= ends[1]:
            raise ValueError(
                f"start is a fixed point at {field} = {value:g}, outside between = {ends}; widen "
                "the range, or take a fixed point within it"
            )
        return value
    return float(np.clip(float(fields.read(model, field)), *ends))


def _at_value(model: AbstractModel, field: str, value: float) -> AbstractModel:
    return write(model, {field: on_device(np.float64(value))})


def _follow_at_confirmed_order(
    model: AbstractModel, request: _Request, tick: Callable[[], None]
) -> Branches:
    """With a quadrature, the diagram is followed again at a finer order, from the same seeds."""
    by_order: dict[int | None, _Found] = {}

    def follow(model: AbstractModel) -> _Found:
        if model.order not in by_order:
            seeds = [node.z for node in by_order[[*by_order][-1]].seeds] if by_order else None
            by_order[model.order] = _follow(model, request, seeds, tick)
        return by_order[model.order]

    def compare(_: Branches, *models: AbstractModel) -> tuple[Judged, Judged]:
        coarse, fine = (_numbers_to_confirm(follow(model)) for model in models)
        if len(coarse) != len(fine):
            coarse, fine = np.zeros(1), np.ones(1)
        return {"the diagram": coarse}, {"the diagram": fine}

    return solve_at_confirmed_order(lambda x: follow(x).result, model, request.start, compare)


def _numbers_to_confirm(found: _Found) -> np.ndarray:
    """The number of branches, the bifurcations, and the errors at the seeds and at the ends."""
    result, seeds = found
    at_ends = np.isin(np.asarray(result.values), result.between)
    special = [(x.value, float(x.point.error)) for x in result.bifurcations]
    errors = [node.error for node in seeds], np.sort(np.asarray(result.error)[at_ends])
    return np.concatenate([[len(result)], np.ravel(special), *errors])


def _follow(
    model: AbstractModel,
    request: _Request,
    seeds: list[np.ndarray] | None,
    tick: Callable[[], None],
) -> _Found:
    field, between, start, _ = request
    chart, middle = Chart.of(model, start), float(np.mean(between))
    last = with_anchor(_at_value(model, field, middle), start.state).at(np.inf)
    code = Status.not_converged

    def prepare() -> None:
        prepare_programs(chart, last, field)
        prepare_to_describe(last, chart, start.state)

    if not seeds:
        seeds, code = _find_seeds(model, chart, request, prepare)
    nodes, diagram = [], None
    if seeds:
        diagram = Diagram(make_system(last, start, field, between, seeds[0]), tick)
        for number, seed in enumerate(seeds):
            is_users = number == 0 and request.value is not None
            if node := diagram.add_seed(seed, _AT_A_ROOT if is_users else SEED_REACH):
                nodes.append(node)
                if request.value is not None:
                    break
    code = Status.ok if nodes else code or Status.not_converged
    return _Found(_make_result(model, last, chart, request, diagram, code), nodes)


def _find_seeds(
    model: AbstractModel, chart: Chart, request: _Request, prepare: Callable[[], None]
) -> tuple[list[np.ndarray], Status]:
    """Points on or near branches, the more symmetric first, and the status of the first search.

    `prepare` is called while the program of the search is being compiled.
    """
    field, between, start, value = request
    values = _seed_values(model, field, between) if value is None else [value]
    models = [with_anchor(_at_value(model, field, value), start.state) for value in values]
    has_plateau = value is None and model.exchangeable and chart.layout.K > 1
    plateau = Chart.of(model, start, unspecialised=True)

    def meanwhile(_: object) -> None:
        if has_plateau and not model.timeline:
            find_stable_point.prepare(plateau, models[0], start.state)
        prepare()

    ends = [locate_asymptote(chart, now, start, meanwhile) for now in models]
    seeds = [np.append(x.root.x, p) for x, p in zip(ends, values, strict=True) if not int(x.code)]
    if value is not None:  # the start itself comes first, in case it is a fixed point
        seeds.insert(0, np.append(_first_point(chart, models[0], start), value))
    if has_plateau:
        found = [locate_asymptote(plateau, now, start) for now in models]
        points = [(x.root.x, p) for x, p in zip(found, values, strict=True) if not int(x.code)]
        apart = [np.append(plateau.to_full(np.asarray(x)), p) for x, p in points]
        merged = [
            np.append(plateau.to_full(plateau.merge_all(np.asarray(x))), p) for x, p in points
        ]
        constant = models[0].at(np.inf)
        seeds = apart + [z for z in merged if is_smooth_at(chart, constant, field, z)] + seeds
    return seeds, Status(int(ends[0].code))


def _seed_values(model: AbstractModel, field: str, between: tuple[float, float]) -> list[float]:
    (low, high), shares, own = between, np.array(_SHARES), float(fields.read(model, field))
    spans_decades = 0 < _DECADES * low < high
    values = low * (high / low) ** shares if spans_decades else low + shares * (high - low)
    return [*values, own] if low < own < high else [*values]


@HostProgram
def _first_point(chart: Chart, model: AbstractModel, start: Start) -> jax.Array:
    return chart.start(model.at(np.inf), start.state)


def _make_result(
    model: AbstractModel,
    last: AbstractModel,
    chart: Chart,
    request: _Request,
    diagram: Diagram | None,
    code: Status,
) -> Branches:
    """The result, for the user's model. `last` is the constant one whose roots were followed."""
    field, between, start, value = request
    traced = diagram.branches if diagram else []
    nodes = [node for branch in traced for node in branch.nodes]
    points = np.reshape([node.z for node in nodes], (len(nodes), chart.dimension + 1))
    measured = measure_points(
        chart, last, field, points if nodes else np.ones((1, points.shape[1]))
    )
    arrays = jax.tree.map(lambda x: x[: len(nodes)], measured) | {
        "code": first_of(otherwise=code, xp=np),
        "values": points[:, -1],
        "eigenvalues": np.array([node.eigenvalues for node in nodes] or np.zeros((0, 0), complex)),
        "stable": np.array([x for branch in traced for x in branch.stability()], bool),
        "branch": np.repeat(np.arange(len(traced)), [len(x.nodes) for x in traced]),
    }

    def describe(point: Special, branch: int) -> Bifurcation:
        assert diagram is not None
        z, space = point.node.z, diagram.branches[branch].space
        J = space.jacobian(space.system.linearise(z))[:, :-1]
        found = describe_point(_at_value(last, field, z[-1]), chart, start.state, z[:-1], J)
        there = with_reading(_at_value(model, field, z[-1]), None)
        found |= {
            "model": there,
            "start": start,
            "stable": on_device(np.bool(point.node.is_stable)),
        }
        solved = FixedPoint(verb="fixed_point", **found)
        return Bifurcation(float(z[-1]), point.kind, point.multiplicity, solved, branch)

    return Branches(
        model=model,
        field=field,
        between=between,
        start=None if value is None else start,
        ends=tuple((str(x.ends[0]), str(x.ends[1])) for x in traced),
        bifurcations=tuple(describe(*x) for x in diagram.bifurcations()) if diagram else (),
        **on_device(arrays),
    )
