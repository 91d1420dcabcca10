"""Dropout in the SCM: each student is left out of an example with the chance p.

The masks come from standard normal noises. An average is that without dropout, with each term
weighted by 1 − p for every distinct student in it, so its cost does not grow like 2^K.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._averages.closed_form import AbstractClosedForm
from .._base.checks import Range
from .._core.step import Nodes
from .._jax.products import diagonal

RATES = Range(0, 1, open_high=True)
_GRID = 8  # nodes are drawn at the nearest rate that is a multiple of one over this


def masks(noise: Float[Array, "*nodes K"], rate: Array) -> Bool[Array, "*nodes K"]:
    """Whether each student is kept."""
    return noise > math.sqrt(2) * jax.lax.erf_inv(2 * rate - 1)


def chances(rate: Array, K: int, M: int) -> Float[Array, " K+M"]:
    """The chance that each student, and then each teacher, is kept."""
    return 1 - rate * (np.arange(K + M) < K)


def both_kept(rate: Array, K: int) -> Float[Array, "K K"]:
    return (1 - rate) * jnp.where(np.eye(K), 1, 1 - rate)


def mean_weights(s: Float[Array, " n"], K: int, kept: Array | None) -> Array:
    """⟨m_k m_a⟩ s_a, for the masks m of student k and of unit a. Without dropout it is s."""
    return s if kept is None else kept[:K, None] * jnp.where(np.eye(K, len(s)), 1, kept) * s


def response(form: AbstractClosedForm, C: Array, s: Array, K: int, kept: Array) -> Array:
    """`form.response` with the masks. It is linear in s, and a student that learns is kept."""
    alone = jax.vmap(lambda variance: form.response(variance[None, None], jnp.ones(1), 1)[0])
    own = ((1 - kept) * s)[:K, None] * alone(diagonal(C)[:K]) * np.eye(K, len(C))
    return kept[:K, None] * (form.response(C, kept * s, K) + own)


def reweight_nodes(nodes: Nodes, rate: Array) -> Nodes:
    """Nodes whose masks stay as the rate changes, while their weights follow it smoothly.

    The first noise is the label's, and the others make the masks.
    """
    drawn = jnp.clip(jnp.round(_GRID * jax.lax.stop_gradient(rate)), 1, _GRID - 1) / _GRID
    noise = nodes.examples.noise
    kept = masks(noise[:, 1:], drawn)
    weights = nodes.weights * jnp.where(kept, (1 - rate) / (1 - drawn), rate / drawn).prod(axis=1)
    certain = noise.at[:, 1:].set(jnp.where(kept, jnp.inf, -jnp.inf))
    return Nodes(weights / weights.sum(), nodes.examples._replace(noise=certain), nodes.variances)
