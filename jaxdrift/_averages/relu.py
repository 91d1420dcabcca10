"""g(x) = max(x, 0). Its averages are functions of the angles between the vectors.

An angle is singular in the overlaps where it closes, as it does when learning succeeds. The terms
linear in it cancel, so each formula takes an angle and its sine from one computed number. Beyond
|r| = 1, where a solver's trial step may land, the formulas go on linearly.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.host import check_memory
from .closed_form import AbstractClosedForm
from .guards import arcsin, ratio, root
from .relu_i4 import PARALLEL, distinct_I4

# Bytes that a compiled flow holds at least for each integral over four distinct units. Their tables
# are made before the compiler can count them, so too many are refused here.
_BYTES_FOR_EACH_INTEGRAL = 4096


class _Angles(NamedTuple):
    length: Float[Array, " n"]
    r: Float[Array, "n n"]
    sin: Float[Array, "n n"]
    asin: Float[Array, "n n"]  # of r, so π/2 less the angle


def _angles(C: Float[Array, "n n"]) -> _Angles:
    length = root(jnp.diagonal(C))
    r = jnp.where(np.eye(len(C), dtype=bool), 1, ratio(C, length[:, None] * length))
    # Identical vectors must have no angle, though their r may be a rounding error short of 1.
    inside = jnp.where(abs(r) > PARALLEL, jnp.sign(r), r)
    return _Angles(length, r, root((1 - inside) * (1 + inside)), arcsin(inside))


class ReLU(AbstractClosedForm):
    def g(self, x: Array) -> Array:
        return jnp.maximum(x, 0)

    def slope(self, x: Array) -> Array:
        # One half at the kink lets a student of length zero move, as it does in the flow.
        return (jnp.sign(x) + 1) / 2

    def I2(self, C: Float[Array, "n n"]) -> Float[Array, "n n"]:
        length, r, sin, asin = _angles(C)
        return length[:, None] * length * (sin + r * (math.pi / 2 + asin)) / (2 * math.pi)

    def response(
        self, C: Float[Array, "n n"], s: Float[Array, " n"], K: int
    ) -> Float[Array, "K n"]:
        length, _, sin, asin = _angles(C)
        along = ratio(jnp.sum(sin[:K] * s * length, axis=1), length[:K])
        return (along[:, None] * np.eye(K, len(C)) + s * (math.pi / 2 + asin[:K])) / (2 * math.pi)

    def second_moment(
        self, C: Array, s: Array, K: int, noise: Array, orthogonal: bool, kept: Array | None = None
    ) -> Float[Array, "K K"]:
        angles = length, r, sin, asin = _angles(C)
        w = s * length
        # ⟨Θ_l g_a g_b⟩ for unit vectors, on the axes (l, a, b). The indices may coincide.
        la, lb = np.s_[:K, :, None], np.s_[:K, None, :]
        arcs = math.pi / 2 + asin + asin[la] + asin[lb]
        single = (r * arcs + sin + r[lb] * sin[la] + r[la] * sin[lb]) / (4 * math.pi)
        terms = single * w[:, None] * w
        chances: Any = np.ones(len(C)) if kept is None else kept
        given = jnp.where(np.eye(K, len(C)), 1, chances)
        both = given[:, :, None] * jnp.where(np.eye(len(C)), 1, given[:, None])
        result = jnp.diag(jnp.sum(terms if kept is None else both * terms, axis=(1, 2)))
        if K > 1:
            i, k = np.triu_indices(K, 1)
            pairs = _pairs(angles, w, chances, terms, i, k, orthogonal)
            result = result.at[i, k].set(pairs).at[k, i].set(pairs)
        return result + noise * (math.pi / 2 + asin[:K, :K]) / (2 * math.pi)


def _pairs(
    angles: _Angles,
    w: Array,
    kept: Array,
    terms: Float[Array, "K n n"],
    i: np.ndarray,
    k: np.ndarray,
    orthogonal: bool,
) -> Float[Array, " pairs"]:
    """⟨Θ_i Θ_k e²⟩ for distinct students, summed by which of the four indices coincide."""
    _, r, sin, asin = angles
    K, n, _ = terms.shape
    needed = _BYTES_FOR_EACH_INTEGRAL * len(i) * math.comb(n - 2, 2)
    check_memory(f"the averages of {K:,} ReLU students", needed, "use fewer students or teachers")
    a = np.array([np.setdiff1d(np.arange(n), pair) for pair in zip(i, k, strict=True)])
    total = terms[k, i, i] + terms[i, k, k] + 2 * terms[k, i, k]
    i, k = i[:, None], k[:, None]

    # One factor is g_i or g_k, which already includes Θ_i or Θ_k.
    total += 2 * jnp.sum(kept[a] * (terms[k, i, a] + terms[i, k, a]), axis=1)

    # ⟨Θ_i Θ_k g_a²⟩. u and v are the parts of a along and across the bisector of i and k.
    u2 = jnp.clip(ratio((r[i, a] + r[k, a]) ** 2, 2 * (1 + r[i, k])), 0, 2)
    v2 = jnp.clip(ratio((r[i, a] - r[k, a]) ** 2, 2 * (1 - r[i, k])), 0, 2)
    arcs = math.pi / 2 + asin[i, k] + asin[i, a] + asin[k, a]
    square = arcs + r[i, a] * sin[i, a] + r[k, a] * sin[k, a] + sin[i, k] * (u2 - v2)
    total += jnp.sum(kept[a] * w[a] ** 2 * square, axis=1) / (4 * math.pi)

    if n > 3:
        ab = a[:, list(itertools.combinations(range(n - 2), 2))]
        four = np.stack(np.broadcast_arrays(i, k, ab[..., 0], ab[..., 1]), axis=-1).reshape(-1, 4)
        # With two students, a and b are teachers.
        each = r[four.T[:, None], four.T]
        I4 = distinct_I4(each, orthogonal and K == 2)
        w = kept * w
        total += 2 * jnp.sum(w[ab[..., 0]] * w[ab[..., 1]] * I4.reshape(len(a), -1), axis=1)
    return total
