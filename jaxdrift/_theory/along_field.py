"""A model's flow along one of its fields, as a `System` whose roots can be followed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import ratio
from .._base.host import compiler_options
from .._core.fields import write
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.state import State
from .._core.world import shares_of
from .._jax.program import HostProgram
from .chart import Chart, Point
from .continuation.nodes import Linearised, System
from .continuation.symmetries import Symmetries
from .eigenvalues import at_fixed_lengths
from .fixed_points import asymmetry_of_flow
from .relax import runaway_extent

# A point with the field's value as its last entry.
type Extended = Float[Array, " n+1"]

# The unit of a coordinate stays above this share of its first, so that a state can reach zero.
_LEAST_SCALE = 1e-2
_GENERIC = 0.05  # symmetries are tested this far from a fixed point, at a state that has none
_ROUNDING_SLACK = 1e3  # times the estimate of its rounding errors, by which a flow may miss one
# Students this much longer have a Jacobian that is the same to this share, if there is one.
_BESIDE, _CONTINUOUS = 1e-7, 1e-2
_AT_ONCE = 64  # the points that one call of a program measures


def prepare_programs(chart: Chart, model: AbstractModel, field: str) -> None:
    """Has the programs of this file compiled in the background."""
    z = np.zeros(chart.dimension + 1)
    _linearise.prepare(chart, model, field, z)
    _measure.prepare(chart, model, field, np.tile(z, (_AT_ONCE, 1)))


def make_system(
    model: AbstractModel, start: State, field: str, between: tuple[float, float], seed: np.ndarray
) -> System:
    """The system of a constant model. `seed` is one of its fixed points, with the field's value."""
    chart = Chart.of(model, start)
    program, n = _linearise.bind(chart, model, field, seed), chart.dimension

    def unpack(z: np.ndarray, least_scale: np.ndarray | float) -> Linearised:
        packed = np.asarray(program(z))
        (flow, scale, terms, noise, _), jacobian = packed[:5, :n], packed[5:].T[:n]
        # A change of all of a student's overlaps counts as much however many students there are.
        scale = np.maximum(scale * np.sqrt(chart.layout.K), least_scale)
        return Linearised(flow, jacobian, scale, terms, noise, *packed[4, :3])

    first = unpack(seed, 0)
    linearise = functools.partial(unpack, least_scale=_LEAST_SCALE * np.minimum(first.scale, 1))
    asymmetry = asymmetry_of_flow(model, start)
    candidates = np.insert(chart.exchanges(), n, n, axis=1)  # the field's value stays in its place
    irregular = np.sin(np.arange(1, n + 1) ** 2) / (4 * chart.layout.tracked)
    generic = seed + _GENERIC * np.append(first.scale * (chart.is_length + irregular), 0)
    at = linearise(generic)

    def commutes(g: np.ndarray) -> bool:
        change = abs(linearise(generic[g]).flow - at.flow[g[:-1]])
        return bool(np.all(change <= _ROUNDING_SLACK * at.noise + asymmetry * at.terms))

    def eigenvalues(J: np.ndarray) -> np.ndarray:
        keeps_lengths = optimizer_of(model).keeps_lengths
        return np.linalg.eigvals(at_fixed_lengths(chart, J) if keeps_lengths else J)

    symmetries = Symmetries(candidates[np.array([*map(commutes, candidates)], bool)])
    runaway = np.asarray(program(seed))[4, 3]
    return System(linearise, *between, symmetries, runaway, eigenvalues, asymmetry)


def is_smooth_at(chart: Chart, model: AbstractModel, field: str, z: np.ndarray) -> bool:
    """Whether the flow has a Jacobian at z. With a kink in the activation it has none where two
    students are equal, since it changes like their distance, which is a square root of overlaps.
    """
    longer = z + _BESIDE * np.append(np.asarray(chart.is_length), 0) * abs(z)
    here, beside = (np.asarray(_linearise(chart, model, field, x))[5:] for x in (z, longer))
    return bool(abs(here - beside).max() <= _CONTINUOUS * abs(here).max())


@functools.partial(HostProgram, options=compiler_options)
def _linearise(chart: Chart, model: AbstractModel, field: str, z: Extended) -> Array:
    """All of a `Linearised` in one array, since each further result of a call costs time.

    Its rows are the flow, the scale, the terms, the noise, the single numbers, and then the
    Jacobian's columns.
    """

    def flow(z: Extended) -> tuple[Point, Point]:
        return (chart.flow(write(model, {field: z[-1]}), z[:-1]),) * 2

    now, x = write(model, {field: z[-1]}), z[:-1]
    jacobian, slope = jax.jacfwd(flow, has_aux=True)(z)
    error = measure(now, chart.state(x))["error"]
    singles = jnp.stack([_room(chart, now, x), chart.extent(x), error, runaway_extent(now, 1)])
    rows = slope, chart.scale(now, x), chart.terms(now, x), chart.noise(now, x), singles
    width = max(len(x), len(singles))
    return jnp.vstack([_widen(row, width) for row in (*rows, jacobian.T)])


def _widen(rows: Array, width: int) -> Array:
    return jnp.pad(jnp.atleast_2d(rows), ((0, 0), (0, width - rows.shape[-1])))


def _room(chart: Chart, model: AbstractModel, x: Point) -> Array:
    """The least eigenvalue of Q − R Rᵀ in any band, relative to the longest student."""
    R, Q, _ = chart.state(x).bands
    explained = ratio(jnp.sum(R[:, None] * R, axis=2), shares_of(model).teacher)
    return jnp.min(jnp.linalg.eigvalsh(jnp.moveaxis(Q - explained, -1, 0))) / chart.size(x)


def measure_points(
    chart: Chart, model: AbstractModel, field: str, points: np.ndarray
) -> dict[str, Any]:
    """A result's fields at each of the points, which hold the field's value as their last entry."""
    padded = np.resize(points, (-(-len(points) // _AT_ONCE), _AT_ONCE, points.shape[1]))
    parts = [_measure(chart, model, field, part) for part in padded]
    return jax.tree.map(lambda *each: np.concatenate(each)[: len(points)], *parts)


@HostProgram
def _measure(chart: Chart, model: AbstractModel, field: str, points: Array) -> dict[str, Any]:
    def one(z: Extended) -> dict[str, Any]:
        return measure(write(model, {field: z[-1]}), chart.state(z[:-1]))

    return jax.lax.map(one, points)
