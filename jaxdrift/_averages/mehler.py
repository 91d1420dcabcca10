"""The averages of a two-layer network with any activations and thresholds, by quadrature.

The average of two units' product is Mehler's series in their correlation, whose coefficients are
one-dimensional integrals. A kink would make it converge slowly, so its ramp is taken out and has a
closed form. The error is one such sum, and its gradient gives the mean step. The η² term conditions
on the students whose slopes it holds, and sums the same series over the other units.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .closed_form import weight_moments
from .guards import arcsin, at_least
from .normal import density, fast_cumulative
from .quadrature import LEAST_VARIANCE, factor, legendre, nested_nodes

_BESIDE = 1e-9  # the distance from a kink at which the slope on each side is read
# A lattice's spacing is even up to about this share of its radius, and grows beyond it.
_EVEN_WITHIN = 0.5
_TINY = 1e-300  # stands in for a correlation of zero, whose logarithm is needed
_FARTHEST = 30  # standard deviations to a kink, at which the density is still no zero in float64
# Marks arrays that XLA must keep, and not work out again wherever they are used.
_store = jax.lax.optimization_barrier

Series = Float[Array, "terms units nodes"]


class Unit(NamedTuple):
    """An activation: g and g′ for arrays of any shape, and the sorted places of its kinks."""

    g: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    kinks: Float[Array, " kinks"]

    def bends(self) -> Float[Array, " kinks"]:
        """The jumps of the slope."""
        return self.slope(self.kinks + _BESIDE) - self.slope(self.kinks - _BESIDE)


class _Ramps(NamedTuple):
    """The ramps max(z − κ, 0) that are taken out of some units, one for each unit and kink."""

    owners: np.ndarray  # each ramp's unit
    size: Float[Array, " ramps"]
    kappa: Float[Array, "ramps nodes"]


class _Expansion(NamedTuple):
    """Some units' coefficients in Hermite polynomials: without their ramps, and of those alone."""

    smooth: Series
    of_ramps: Series
    ramps: _Ramps


class _Resolution(NamedTuple):
    nodes: int  # along each student's field: across a lattice, or between two kinks
    points: int  # at which each other unit is evaluated
    terms: int  # of their series


class Network(NamedTuple):
    """e = Σ_a s_a g_a(x_a − θ_a) for x ~ N(0, C), whose first K entries are the students."""

    student: Unit
    teacher: Unit
    K: int
    order: int

    def error(
        self, C: Array, s: Array, thresholds: Array, kept: Array | None = None
    ) -> Float[Array, ""]:
        """½⟨e²⟩. With dropout, `kept` is the chance that each unit is in e."""
        mean, variance = self._moments(
            self.K, -thresholds[:, None], C, s, kept, 4 * self.order, 5 * self.order // 2
        )
        return (mean**2 + variance)[0] / 2

    def second_moment(
        self, C: Array, s: Array, thresholds: Array, noise: Array, kept: Array | None = None
    ) -> Float[Array, "K K"]:
        """⟨g′_i g′_k (e² + noise)⟩, given that students i and k are kept."""
        one = functools.partial(self._given_students, C, s, thresholds, noise, kept)
        result = jnp.diag(jax.lax.map(one, _partition(np.arange(self.K)[:, None], len(C))))
        if self.K > 1:
            i, k = np.triu_indices(self.K, 1)
            pairs = jax.lax.map(one, _partition(np.stack([i, k], axis=1), len(C)))
            result = result.at[i, k].set(pairs).at[k, i].set(pairs)
        return result

    def _given_students(
        self,
        C: Array,
        s: Array,
        thresholds: Array,
        noise: Array,
        kept: Array | None,
        units: tuple[Array, Array],
    ) -> Array:
        """`second_moment` for one or two students. `units` has their indices, and the others'."""
        students, rest = units
        d, block, kinks = len(students), C[students][:, students], self.student.kinks
        order, points, terms = self._resolution(d, len(rest))
        F = factor(block) if len(kinks) else _even_factor(block)
        regression = C[rest][:, students] @ _inverse(F).T
        # The students' fields, and then the others' means given those, are this matrix times z.
        both = jnp.vstack([F, regression])
        if len(kinks):
            x, weights = nested_nodes(
                both, dict(enumerate(thresholds[students, None] + kinks)), order
            )
        else:
            z, weights = _lattice(d, order)
            x = sum((both[:, j, None] * z[:, j] for j in range(1, d)), both[:, 0, None] * z[:, 0])
        h, means = x[:d] - thresholds[students, None], x[d:] - thresholds[rest, None]
        left = C[rest][:, rest] - regression @ regression.T
        kept = None if kept is None else kept[rest]
        mean, variance = self._moments(self.K - d, means, left, s[rest], kept, points, terms)
        mean += sum(s[students, None] * self.student.g(h))
        slopes = self.student.slope(h)
        return jnp.dot(weights, slopes[0] * slopes[-1] * (mean**2 + variance + noise))

    def _resolution(self, students: int, others: int) -> _Resolution:
        """The resolution of the η² term given one or two students, beside that many other units.

        The proportions were measured to leave errors of about one size. A pair costs most.
        """
        order = self.order
        if len(self.student.kinks):
            # A unit less its ramps needs few terms.
            nodes, points = (
                (order, 5 * order // 3) if students == 1 else (-(-order // 2), 2 * order // 3)
            )
            return _Resolution(nodes, points + 1, max(3, 4 * (points + 1) // 5))
        # Given a student that follows a teacher, that teacher's kink is almost sharp, and a lattice
        # converges only like its spacing squared.
        is_sharp = len(self.teacher.kinks) > 0
        if students == 1:
            points = 5 * order // 3 + 1
            return _Resolution((8 if is_sharp else 2) * order, points, max(3, 4 * points // 5))
        if is_sharp or others <= 2:
            return _Resolution(
                (2 if is_sharp else 1) * order, order + 1, max(3, 4 * (order + 1) // 5)
            )
        # Among more units some are closely correlated, and their series converges slowly.
        points = 7 * order // 6 + 1
        return _Resolution(-(-5 * order // 6), points, max(3, points - 2))

    def _moments(
        self,
        students: int,
        means: Float[Array, "n nodes"],
        C: Array,
        s: Array,
        kept: Array | None,
        points: int,
        terms: int,
    ) -> tuple[Float[Array, " nodes"], Float[Array, " nodes"]]:
        """The mean and variance of Σ_a s_a g_a(x_a) for x ~ N(means, C), for each column."""
        sigma = jnp.sqrt(at_least(jnp.diagonal(C), LEAST_VARIANCE))
        r = jnp.where(np.eye(len(C), dtype=bool), 1, C / (sigma[:, None] * sigma))
        r = -at_least(-at_least(r, -1), -1)
        groups = [(self.student, np.s_[:students]), (self.teacher, np.s_[students:])]
        if self.student is self.teacher:
            groups = [(self.student, np.s_[:])]
        s, scatter = (s, None) if kept is None else weight_moments(s, kept)
        products = s[:, None] * s + (0 if scatter is None else jnp.diag(scatter))
        expansions: list[_Expansion] = []
        for unit, part in groups:
            if len(units := np.arange(len(C))[part]):
                expansions.append(_expand(unit, units, means[part], sigma[part], points, terms))
        smooth = jnp.concatenate([x.smooth for x in expansions], axis=1)
        left = right = smooth
        if has_kinks := any(len(x.ramps.owners) for x in expansions):
            # From r² on, the product of two ramps is left to `_tails_of_ramps`. What remains of
            # (m + ρ)_a (m + ρ)_b in a sum over both orders of a and b is m_a (m + 2ρ)_b.
            rho = jnp.concatenate([x.of_ramps for x in expansions], axis=1)
            is_low = (np.arange(terms) < 2)[:, None, None]
            left, right = smooth + is_low * rho, smooth + (2 - is_low) * rho
        coupling = (np.arange(terms) > 0)[:, None, None] * _powers(r, terms) * products
        variance = _quadratic_form(left, coupling, right)
        variance += 0 if scatter is None else scatter @ left[0] ** 2
        if has_kinks:
            variance += _tails_of_ramps([x.ramps for x in expansions], r, products, terms)
        return s @ left[0], variance


def _quadratic_form(left: Series, A: Float[Array, "terms n n"], right: Series) -> Array:
    """Σ left_a A_ab right_b over all terms and units, for each node."""
    terms, n, nodes = left.shape
    if nodes == 1:  # this form's gradient compiles fastest
        return jnp.sum(left * A * right.mT)[None]
    # Sums are spelt out or are matrix times vector: XLA's other forms are several times slower.
    mixed = sum(A[:, :, b, None] * right[:, b, None] for b in range(n))
    return jnp.ones(terms * n) @ (left * mixed).reshape(-1, nodes)


def _expand(
    unit: Unit, units: np.ndarray, mean: Array, sigma: Array, points: int, terms: int
) -> _Expansion:
    """Expands g(mean + σz) in Hermite polynomials, for the units with those indices."""
    sigma, bends = sigma[:, None], unit.bends()
    # A point in the middle could lie on a kink, where the slopes of g and of its ramp may differ.
    z, transform = _hermite(points + points % 2 if len(bends) else points, terms)
    # Flattened and stored, or XLA would compute each entry's index by a division.
    flat = _store((mean.ravel(), jnp.broadcast_to(sigma, mean.shape).ravel()))
    # A product of matrices is slow with few columns, so a single node's units are its rows.
    is_single = mean.shape[1] == 1
    x = mean + sigma * z if is_single else flat[0] + flat[1] * z[:, None]
    values = unit.g(x) - sum(
        J * jnp.maximum(x - k, 0) for J, k in zip(bends, unit.kinks, strict=True)
    )
    smooth = _store(values @ transform.T).T if is_single else transform @ values
    smooth = smooth.reshape(terms, *mean.shape)

    far = (unit.kinks[:, None] - mean[:, None]) / sigma[:, None]
    kappa, size = _store((jnp.clip(far, -_FARTHEST, _FARTHEST), sigma * bends))
    ramps = _Ramps(np.repeat(units, len(bends)), size.ravel(), kappa.reshape(-1, mean.shape[1]))
    if not len(bends):
        return _Expansion(smooth, jnp.zeros_like(smooth), ramps)
    functions, above = _hermite_functions(kappa, terms - 2), fast_cumulative(-kappa)
    n = np.arange(2, terms)[:, None, None, None]
    first = jnp.stack([functions[0] - far * above, above])
    rho = _store(jnp.concatenate([first, functions * (n * (n - 1)) ** -0.5]))
    each = (size[:, k, None] * rho[:, :, k] for k in range(len(bends)))
    of_ramps = functools.reduce(jnp.add, each)
    return _Expansion(smooth, of_ramps, ramps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _hermite_functions(x: Array, count: int) -> Array:
    """φ(x) He_n(x) / √n! for n below `count`, along a new first axis."""

    def recur(last: tuple[Array, Array], factors: Array) -> tuple[tuple[Array, Array], Array]:
        return (last[1], factors[0] * x * last[1] - factors[1] * last[0]), last[1]

    n = np.arange(count)
    factors = np.stack([1 / (n + 1), n / (n + 1)], axis=1) ** 0.5
    return jax.lax.scan(recur, (jnp.zeros_like(x), density(x)), jnp.asarray(factors))[1]


@_hermite_functions.defjvp
def _hermite_functions_jvp(
    count: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Each function's derivative is the next one, so the loop need not be differentiated."""
    functions = _hermite_functions(*primals, count + 1)
    factors = -np.sqrt(np.arange(1, count + 1)).reshape(-1, *[1] * primals[0].ndim)
    return functions[:-1], factors * functions[1:] * tangents[0]


def _tails_of_ramps(
    groups: list[_Ramps], r: Array, products: Array, terms: int
) -> Float[Array, " nodes"]:
    """What the terms from r² on add to the variance, for all pairs of ramps.

    For ⟨max(x − a, 0) max(y − b, 0)⟩ they are ∫₀ʳ (r − t) φ₂(a, b; t) dt.
    """
    owners = np.concatenate([ramps.owners for ramps in groups])
    size = jnp.concatenate([ramps.size for ramps in groups])
    kappa = jnp.concatenate([ramps.kappa for ramps in groups])
    p, q = np.triu_indices(len(owners))
    r, a, b = r[owners[p], owners[q]], kappa[p], kappa[q]
    scale = np.where(p == q, 1, 2) * size[p] * size[q] * products[owners[p], owners[q]]

    # The variable of integration is the angle whose sine is |t|.
    u, w = (x[:, None] for x in legendre(max(8, terms // 3)))
    side = jnp.where(r < 0, -1, 1)
    end = _store(arcsin(side * r))
    angle = end * (1 - u**2)
    sin, cos = _store((jnp.sin(angle), jnp.cos(angle)))
    weights = scale * end * u * w * (side * r - sin) / math.pi
    of_gap, of_product = _store((0.5 / cos**2, side / (1 + sin)))
    gap, product = _store(((a - side[:, None] * b) ** 2, a * b))
    bells = jnp.exp(-gap * of_gap[..., None] - product * of_product[..., None])
    return weights.ravel() @ bells.reshape(weights.size, -1)


@functools.cache
def _hermite(points: int, terms: int) -> tuple[np.ndarray, np.ndarray]:
    """The trapezoid rule's nodes, and the matrix that takes values there to coefficients."""
    z = np.linspace(-1, 1, points) * min(1.3 * math.sqrt(points), 10)
    basis = [np.ones(points), z]
    for n in range(1, terms - 1):
        basis.append((z * basis[n] - math.sqrt(n) * basis[n - 1]) / math.sqrt(n + 1))
    weights = np.exp(-(z**2) / 2)
    transform = np.array(basis) * weights / weights.sum()
    # Exact for a parabola, which is all that a unit is if its variance is small.
    low = np.array(basis[: min(3, points)]).T
    dual = np.linalg.solve(transform[: low.shape[1]] @ low, transform[: low.shape[1]])
    return z, transform + (np.eye(terms, low.shape[1]) - transform @ low) @ dual


@functools.cache
def _lattice(d: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """The trapezoid rule within a ball, which for a smooth integrand beats Gauss's.

    The lattice is hexagonal in a plane, and is stretched by sinh where the density is low. That
    takes less than half the nodes of a square one that is as accurate.
    """
    reach = min(1.2 * math.sqrt(order), 7.2)
    spacing, scale = 2.05 * reach / (order - 1), _EVEN_WITHIN * max(reach, 5)
    u = spacing * (np.indices((2 * order + 1,) * d).reshape(d, -1).T - order)
    if d == 2:  # both axes are lines of symmetry, so the two students are treated alike
        u = u @ np.array([[0, 1], [0.75**0.5, 0.5]]) / 0.75**0.25
    radius = np.linalg.norm(u, axis=1) / scale
    inside = radius <= max(np.arcsinh(reach / scale), 1.1 * spacing / scale)
    u, radius = u[inside], np.maximum(radius[inside], _TINY)
    stretch = np.sinh(radius) / radius
    z = stretch[:, None] * u
    weights = np.exp(-np.sum(z**2, axis=1) / 2) * np.cosh(radius) * stretch ** (d - 1)
    return z, weights / weights.sum()


def _even_factor(C: Array) -> Array:
    """F with F Fᵀ = C that treats two students alike."""
    sigma = jnp.sqrt(at_least(jnp.diagonal(C), LEAST_VARIANCE))
    if len(C) == 1:
        return sigma[None]
    r = C[0, 1] / (sigma[0] * sigma[1])
    halves = jnp.sqrt(at_least(jnp.stack([1 + r, 1 - r]) / 2, LEAST_VARIANCE))
    return sigma[:, None] * np.array([[1, 1], [1, -1]]) * halves


def _inverse(F: Array) -> Array:
    if len(F) == 1:
        return 1 / F
    return F[::-1, ::-1].T * np.array([[1, -1], [-1, 1]]) / (F[0, 0] * F[1, 1] - F[0, 1] * F[1, 0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _powers(r: Float[Array, "n n"], count: int) -> Float[Array, "count n n"]:
    """r⁰, r¹, … along a new first axis."""
    n = np.arange(count)[:, None, None]
    sizes = jnp.exp(n * jnp.log(jnp.maximum(abs(r), _TINY)))
    return _store(jnp.where((n % 2 == 1) & (r < 0), -sizes, sizes))


@_powers.defjvp
def _powers_jvp(count: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    powers = _powers(*primals, count)
    lower = jnp.pad(powers[:-1], ((1, 0), (0, 0), (0, 0)))
    return powers, lower * np.arange(count)[:, None, None] * tangents[0]


def _partition(students: np.ndarray, n: int) -> tuple[Array, Array]:
    return jnp.asarray(students), jnp.array([np.setdiff1d(np.arange(n), row) for row in students])
