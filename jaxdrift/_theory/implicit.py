"""Derivatives of a fixed point, of any order, from the implicit function theorem.

On a continuum of fixed points the Jacobian is singular. A quantity then has a derivative in a field
only if it is constant along the continuum and the continuum survives a change of that field. All
other derivatives are NaN.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._core.fields import leaves_by_path
from .._core.model import AbstractModel
from .._core.state import State
from .._core.step import traits_of
from .._jax.derivatives import batched_alike
from .chart import Chart, Point
from .locate import Located
from .polish import SINGULAR, equation, equation_jacobian
from .relax import VANISHED

Matrix = Float[Array, "n n"]
# Gives a pytree of quantities at a point.
type Measure[Values] = Callable[[AbstractModel, Point], Values]

_FEW = 24  # up to this many parameters, a Jacobian in them is always taken in forward mode
_NOTICEABLE = 1e-6  # a smaller share of a gradient or of a force is a rounding error
_REAL_FORCE = 1e-4  # a kink is located only roughly, so a smaller force on it is an error too
_NULL = 100 * SINGULAR  # a singular value counts as zero well before Newton's method gives it up
_DIFFERENCE = 1e-4  # the step of a second difference, which then loses as much to rounding as to h²
# A root is multiple if the flow's `_ROUNDING` can change a singular value by this share.
_ROUNDING, _UNCERTAIN = 1e-16, 1e-2


class Past(NamedTuple):
    """What has led to a fixed point. It matters only on a continuum."""

    start: State
    model: AbstractModel | None  # if it has schedules or switches


class _Null(NamedTuple):
    """The null vectors of the equation's Jacobian, as columns. The other columns are zero."""

    left: Matrix
    right: Matrix


def measure_at[Values](
    measure: Measure[Values],
    model: AbstractModel,
    chart: Chart,
    located: Located,
    past: Past,
) -> Values:
    """measure(model, x) at the root, as a differentiable function of the model."""
    root, null = located.root, _null_space(jax.lax.stop_gradient(model), chart, located)
    values = measure(
        model, root.x + chart.scale(model, root.x) * _shift(chart, model, located, null)
    )
    return jax.tree.map(
        jnp.add, values, _missing_derivatives(measure, chart, model, located, null, past)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@batched_alike
def known_jacobian(chart: Chart, model: AbstractModel, x: Point, value: Matrix) -> Matrix:
    """The flow's Jacobian at x, as the solver left it. Only derivatives compile it anew."""
    return value


@known_jacobian.defjvp
def _known_jacobian_jvp(
    chart: Chart,
    primals: tuple[AbstractModel, Point, Matrix],
    tangents: tuple[AbstractModel, Point, Matrix],
) -> tuple[Matrix, Matrix]:
    change = jax.jvp(jax.jacfwd(chart.flow, 1), primals[:2], tangents[:2])[1]
    return known_jacobian(chart, *primals), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@batched_alike
def _shift(chart: Chart, model: AbstractModel, located: Located, null: _Null) -> Point:
    """Zero, with the derivatives of the root of `equation`. It does not move along a continuum."""
    return jnp.zeros_like(located.root.x)


@_shift.defjvp
def _shift_jvp(
    chart: Chart,
    primals: tuple[AbstractModel, Located, _Null],
    tangents: tuple[AbstractModel, Located, _Null],
) -> tuple[Point, Point]:
    model, located, null = primals
    root, y = located.root, _shift(chart, *primals)
    J = known_jacobian(chart, model, root.x + chart.scale(model, root.x) * y, located.jacobian)
    A = equation_jacobian(model, chart, root, J) + null.left @ null.right.T
    fields, rebuild = ravel_pytree(model)
    forces = _jacobian(lambda fields: equation(rebuild(fields), chart, root, y), fields, len(y))
    return y, -jnp.linalg.solve(A, forces) @ ravel_pytree(tangents[0])[0]


def _jacobian[Fields](function: Callable[[Fields], Point], fields: Fields, outputs: int) -> Fields:
    """Forward mode compiles faster, but takes a pass for each of a network's numbers."""
    is_many = sum(x.size for x in jax.tree.leaves(fields)) > max(_FEW, outputs)
    return (jax.jacrev if is_many else jax.jacfwd)(function)(fields)


def _null_space(model: AbstractModel, chart: Chart, located: Located) -> _Null:
    """The null vectors. A singular value s counts as zero if it is tiny or the root is multiple.

    Rounding leaves the root uncertain by 10⁻¹⁶/s, over which a multiple root's s changes.
    """
    A = equation_jacobian(model, chart, located.root, located.jacobian)
    U, s, Vt = jnp.linalg.svd(jnp.nan_to_num(A))
    h, n = _DIFFERENCE, len(s)
    ends = jax.vmap(functools.partial(equation, model, chart, located.root))(
        h * jnp.vstack([Vt, -Vt])
    )
    curvature = abs(jnp.sum(U.T * (ends[:n] + ends[n:]), axis=1)) / h**2
    zero = (s < _NULL) | (_ROUNDING * curvature > _UNCERTAIN * s**2)
    return _Null(U * zero, Vt.T * zero)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@batched_alike
def _missing_derivatives[Values](
    measure: Measure[Values],
    chart: Chart,
    model: AbstractModel,
    located: Located,
    null: _Null,
    past: Past,
) -> Values:
    """Zeros whose derivative is NaN for each quantity and field that have none."""
    shapes = jax.eval_shape(measure, model, located.root.x)
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)


def _missing_derivatives_jvp[Values](
    measure: Measure[Values],
    chart: Chart,
    primals: tuple[AbstractModel, Located, _Null, Past],
    tangents: tuple[AbstractModel, Located, _Null, Past],
) -> tuple[Values, Values]:
    model, located, null, _ = primals
    fixed, (model_change, _, _, past_change) = jax.lax.stop_gradient(model), tangents
    varies = _varies_along_continuum(measure, chart, fixed, located, null)
    # For each number that changes: whether that destroys the continuum, and the change.
    causes = [
        *zip(
            _destroys_continuum(chart, fixed, located, null),
            jax.tree.leaves(model_change),
            strict=True,
        ),
        *((np.zeros(x.size, bool), x) for x in jax.tree.leaves(past_change)),
    ]
    causes = [(destroys, x.ravel()) for destroys, x in causes if not isinstance(x, SymbolicZero)]

    def derivative(zero: Array, varies: Array) -> Array:
        terms = (jnp.where(varies[..., None] | destroys, jnp.nan, 0) @ x for destroys, x in causes)
        return sum(terms, zero)

    zeros = _missing_derivatives(measure, chart, *primals)
    return zeros, jax.tree.map(derivative, zeros, varies)


def _varies_along_continuum[Values](
    measure: Measure[Values], chart: Chart, model: AbstractModel, located: Located, null: _Null
) -> Values:
    """Whether each quantity varies along the continuum. On the kink of a perfect solution the null
    vectors are unknown, and the only certainty is that a quantity which has vanished stays zero.
    """
    x, scale = located.root.x, chart.scale(model, located.root.x)

    def varies(value: Array, gradient: Array) -> Array:
        along, whole = (jnp.linalg.norm(g, axis=-1) for g in (gradient @ null.right, gradient))
        smooth = along > _NOTICEABLE * jnp.maximum(1, whole)
        return jnp.where(located.kinked, abs(value) > VANISHED, smooth)

    gradients = jax.jacfwd(lambda y: measure(model, x + scale * y))(jnp.zeros_like(x))
    return jax.tree.map(varies, measure(model, x), gradients)


def _destroys_continuum(
    chart: Chart, model: AbstractModel, located: Located, null: _Null
) -> list[Array]:
    """For each leaf of the model, which of its numbers push along the continuum."""
    origin = jnp.zeros_like(located.root.x)
    forces = _jacobian(
        lambda model: equation(model, chart, located.root, origin), model, len(origin)
    )
    # Without learning every Q is a fixed point, and the least η picks one, if only at second order.
    any_force_counts = located.kinked | (model.eta == 0)

    def destroys(force: Array) -> Array:
        force = force.reshape(len(origin), -1)
        whole, along = (jnp.linalg.norm(f, axis=0) for f in (force, null.left.T @ force))
        return jnp.where(
            any_force_counts, whole > _REAL_FORCE, along > _NOTICEABLE * whole + SINGULAR
        )

    # Decay and drift shrink idle directions of the students, on which nothing else depends.
    is_idle = traits_of(model).has_idle_directions
    return [
        destroys(force) & (any_force_counts | (not is_idle or path not in ("gamma", "delta")))
        for path, force in leaves_by_path(forces).items()
    ]


_missing_derivatives.defjvp(_missing_derivatives_jvp, symbolic_zeros=True)
