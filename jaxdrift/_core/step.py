"""The terms in which a learner states its inputs and one step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._jax.products import product
from .authorship import keeps_default
from .state import State, gram_of


class Inputs(NamedTuple):
    """A Gaussian mixture: label σ has probability priors[σ] and ξ ~ N(means[σ] B, variances[σ])."""

    priors: Float[Array, " S"]
    means: Float[Array, "S M"]
    variances: Float[Array, " S"]


class _Fields(NamedTuple):
    h: Float[Array, " K"]
    b: Float[Array, " M"]
    label: Int[Array, ""]
    noise: Float[Array, " noises"]
    # In `replay` it is the entry of y. Elsewhere `told` fills it in, from the learner's `target`.
    target: Any = None


class Example(_Fields):
    """One input as the learner sees it: h = Wξ, b = Bξ, its cluster's label, standard normal
    noise, and the `target` that the learner is told.
    """

    __slots__ = ()

    def _replace(self, **fields: Any) -> "Example":  # pyright: ignore[reportIncompatibleMethodOverride]
        """A copy with those fields. Its target is dropped if that followed from one of them."""
        is_stale = fields.keys() & {"b", "label", "noise"}
        dropped: dict[str, Any] = {"target": None} if is_stale else {}
        return Example(**self._asdict() | dropped | fields)


class Step(NamedTuple):
    """w_k ← (1 − γ/N) w_k + (η/N)(a_k ξ − c_k w_k).

    If c is a K × K matrix, Σ_l c_kl w_l takes the place of c_k w_k. `extras[name] / N` is added
    to the state's extra of that name.
    """

    a: Float[Array, " K"]
    c: Any = 0.0
    extras: Any = None


class Averages(NamedTuple):
    """⟨a_i x_j⟩ with x = (h, b), ⟨c⟩, ⟨v a_i a_k⟩ (None drops the η² term), and the extras'."""

    ax: Float[Array, "K K+M"]
    c: Float[Array, "K *K"]
    aa: Float[Array, "K K"] | None
    extras: Any = None


class MeanStep(NamedTuple):
    """`Averages` with G in place of ax, where ⟨a ξ⟩ = G (W; B) by Stein's lemma, and so ax = G C.

    G also gives the mean step's overlap with any other vector, which ax does only through C⁻¹.
    """

    G: Float[Array, "K K+M"]
    c: Float[Array, "K *K"]
    aa: Float[Array, "K K"] | None
    extras: Any = None
    # ⟨a mean⟩, the part of G that a spectrum does not weight with its variances. None is zero.
    on_means: Float[Array, "K M"] | None = None

    def averages(self, state: State) -> Averages:
        ax = product(self.G, state.covariance) + unweighted(self.on_means, state)
        return Averages(ax, self.c, self.aa, self.extras)


def unweighted(on_means: Array | None, state: State) -> Any:
    """ax − G C: the clusters' means enter ax through the overlaps, and not the covariance."""
    if on_means is None or state._C is None:
        return 0
    return product(on_means, (gram_of(state) - state._C)[len(state.Q) :])


def for_each(extras: dict[str, Array], changes: Any) -> dict[str, Array]:
    """A change for each of the extras, of its shape and dtype."""
    changes = changes or {}
    return {
        name: jnp.broadcast_to(jnp.asarray(changes.get(name, 0)).astype(x.dtype), x.shape)
        for name, x in extras.items()
    }


class Nodes(NamedTuple):
    """Weighted examples that stand for the inputs, with the variance of each one's cluster."""

    weights: Float[Array, " n"]
    examples: Example
    variances: Float[Array, " n"]

    def flattened(self) -> "Nodes":
        """The same nodes, with all axes of the weights merged into one."""
        count, axes = self.weights.size, self.weights.ndim
        return jax.tree.map(lambda x: x.reshape(count, *x.shape[axes:]), self)


def has_target(model: Any) -> bool:
    """Whether the learner has a `target` of its own, or clusters whose labels are the default."""
    return not keeps_default(model, "target") or len(inputs_of(model).priors) > 1


def told(model: Any, example: Example, alpha: Any = 0) -> Example:
    """The example with its `target`."""
    if example.target is not None:
        return example
    if has_target(model):
        return example._replace(target=model.target(example, alpha))
    # A learner for `replay` alone needs no teachers, and its checks get a target of zero.
    return example._replace(target=jnp.int32(0) if model._purpose == "replay" else jnp.nan)


def loss_of(model: Any, example: Example, state: State, alpha: Any = 0) -> Any:
    return model.loss(told(model, example, alpha), state, alpha)


def step_of(model: Any, example: Example, state: State, alpha: Any = 0) -> Step:
    """The learner's `step`, with every part an array of the example's shape and dtype."""
    a, c, extras = Step(*model.step(told(model, example, alpha), state, alpha))
    h = example.h
    a, c = (jnp.asarray(x).astype(h.dtype) for x in (a, c))
    a, c = jnp.broadcast_to(a, h.shape), jnp.broadcast_to(c, h.shape * max(c.ndim, 1))
    return Step(a, c, for_each(state.extras, extras))


def inputs_of(model: Any, alpha: Any = 0) -> Inputs:
    """The learner's `inputs`, as arrays of the model's dtype."""
    now = model.at(alpha)
    return Inputs(*(jnp.asarray(x, now.eta.dtype) for x in now.inputs(alpha)))
