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
from .normal import cumulative, density
from .quadrature import LEAST_VARIANCE, factor, legendre, nested_nodes

_BESIDE = 1e-9  # the distance from a kink at which the slope on each side is read
_FARTHEST = 30  # standard deviations to a kink, at which the density is still no zero in float64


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
    series: Float[Array, "terms ramps nodes"]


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
        order = self.order * (2 if d == 1 else 1)
        if len(self.teacher.kinks) and not len(kinks):
            # Given a student that follows a teacher, that teacher's kink is almost sharp, and a
            # lattice converges only like its spacing squared.
            order *= 4 if d == 1 else 2
        if len(kinks):
            F = factor(block)
            z, weights = nested_nodes(
                F, list(thresholds[students, None] + kinks), -(-2 * order // 3)
            )
            z = z.T
        else:
            F, (z, weights) = _even_factor(block), _lattice(d, order)
        regression = C[rest][:, students] @ _inverse(F).T
        h = sum(F[:, j, None] * z[:, j] for j in range(d)) - thresholds[students, None]
        means = sum(regression[:, j, None] * z[:, j] for j in range(d)) - thresholds[rest, None]
        left = C[rest][:, rest] - regression @ regression.T
        # A pair of students costs most, and a unit less its ramps needs few terms.
        points = self.order * (5 if d == 1 else 2 if len(kinks) else 3) // 3 + 1
        inner = points, max(3, 4 * points // 5)
        kept = None if kept is None else kept[rest]
        mean, variance = self._moments(self.K - d, means, left, s[rest], kept, *inner)
        mean += sum(s[students, None] * self.student.g(h))
        slopes = self.student.slope(h)
        return jnp.dot(weights, slopes[0] * slopes[-1] * (mean**2 + variance + noise))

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
        series: list[Array] = []
        ramps: list[_Ramps] = []
        s, scatter = (s, None) if kept is None else weight_moments(s, kept)
        products = s[:, None] * s + (0 if scatter is None else jnp.diag(scatter))
        for unit, part in groups:
            if units := np.arange(len(C))[part].tolist():
                c, kappa, rho = _series(unit, means[part], sigma[part, None], points, terms)
                series.append(c)
                size = sigma[part, None] * unit.bends()
                ramps.append(_Ramps(np.repeat(units, len(unit.kinks)), size.ravel(), kappa, rho))
        c, powers = jnp.concatenate(series, axis=1), _powers(r, terms)
        # Sums are spelt out or are matrix times vector: XLA's other forms are several times slower.
        coupling = (np.arange(terms) > 0)[:, None, None] * powers * products
        mixed = sum(coupling[:, :, b, None] * c[:, b, None] for b in range(len(C)))
        variance = jnp.ones(terms * len(C)) @ (c * mixed).reshape(-1, means.shape[1])
        variance += 0 if scatter is None else scatter @ c[0] ** 2

        owners = np.concatenate([ramp.owners for ramp in ramps])
        if len(owners):
            size = jnp.concatenate([ramp.size for ramp in ramps])
            kappa = jnp.concatenate([ramp.kappa for ramp in ramps])
            rho, (p, q) = jnp.hstack([ramp.series for ramp in ramps]), np.triu_indices(len(owners))
            a, b = owners[p], owners[q]
            summed = jnp.sum(rho[2:, p] * rho[2:, q] * powers[2:, a, b, None], axis=0)
            tail = _tail_of_ramps(kappa[p], kappa[q], r[a, b, None], max(8, terms // 3)) - summed
            variance += (np.where(p == q, 1, 2) * size[p] * size[q] * products[a, b]) @ tail
        return s @ c[0], variance


def _series(
    unit: Unit, mean: Array, sigma: Array, points: int, terms: int
) -> tuple[Array, Array, Array]:
    """The coefficients of g(mean + σz) in Hermite polynomials, as (terms, units, nodes).

    Also each kink's place κ in z, as (units · kinks, nodes), and the coefficients of max(z − κ, 0).
    """
    z, transform = _hermite(points, terms)
    # Flattened and stored, or XLA would compute each entry's index by a division.
    flat = jax.lax.optimization_barrier((mean.ravel(), jnp.broadcast_to(sigma, mean.shape).ravel()))
    x = flat[0] + flat[1] * z[:, None]
    bends = unit.bends()
    smooth = unit.g(x) - sum(
        J * jnp.maximum(x - k, 0) for J, k in zip(bends, unit.kinks, strict=True)
    )
    if mean.shape[1] == 1:
        c = jnp.stack([transform @ column for column in smooth.T], axis=1)[..., None]
    else:
        c = jnp.dot(transform, smooth).reshape(terms, *mean.shape)
    if not len(bends):
        return c, jnp.zeros((0, mean.shape[1])), jnp.zeros((terms, 0, mean.shape[1]))

    far = (unit.kinks[:, None] - mean[:, None]) / sigma[:, None]
    kappa = jnp.clip(far, -_FARTHEST, _FARTHEST)
    bell, above = density(kappa), cumulative(-kappa)

    def recur(last: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], Array]:
        following = (kappa * last[1] - jnp.sqrt(n) * last[0]) / jnp.sqrt(n + 1)
        return (last[1], following), last[1] / jnp.sqrt((n + 1) * (n + 2))

    higher = jax.lax.scan(recur, (0 * bell, bell), jnp.arange(terms - 2.0))[1]
    rho = jnp.concatenate([jnp.stack([bell - far * above, above]), higher])
    c += sigma * jnp.sum(bends[:, None] * rho, axis=2)
    return c, kappa.reshape(-1, mean.shape[1]), rho.reshape(terms, -1, mean.shape[1])


def _tail_of_ramps(a: Array, b: Array, r: Array, order: int) -> Array:
    """The terms from r² on of ⟨max(x − a, 0) max(y − b, 0)⟩: ∫₀ʳ (r − t) φ₂(a, b; t) dt."""
    u, w = (x[:, None, None] for x in legendre(order))
    side = jnp.where(r < 0, -1, 1)
    end = arcsin(side * r)
    angle = end * (1 - u**2)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    exponent = (a - side * b) ** 2 * (0.5 / cos**2) + side * a * b * (1 / (1 + sin))
    return jnp.sum(end * u * w * (side * r - sin) / math.pi * jnp.exp(-exponent), axis=0)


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
    """The trapezoid rule within a ball, which for a smooth integrand beats Gauss's."""
    reach = min(1.25 * math.sqrt(order), 7.5)
    z = np.linspace(-reach, reach, order)[np.indices((order,) * d).reshape(d, -1).T]
    squares = np.sum(z**2, axis=1)
    inside = squares <= 1.08 * reach**2 + 2 * (order < 4) * reach**2
    weights = np.exp(-squares[inside] / 2)
    return z[inside], weights / weights.sum()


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


def _powers(r: Array, count: int) -> Array:
    """r⁰, r¹, … along a new first axis."""
    bits = np.arange(count)[:, None, None]
    powers = jnp.ones((count, *r.shape))
    for bit in range((count - 1).bit_length()):
        powers, r = powers * jnp.where(bits >> bit & 1, r, 1), r * r
    return powers


def _partition(students: np.ndarray, n: int) -> tuple[Array, Array]:
    return jnp.asarray(students), jnp.array([np.setdiff1d(np.arange(n), row) for row in students])
