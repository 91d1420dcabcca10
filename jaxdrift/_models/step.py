"""The terms in which a learner states its inputs and one step."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int


class Inputs(NamedTuple):
    """A Gaussian mixture: label σ has probability priors[σ] and ξ ~ N(means[σ] B, variances[σ])."""

    priors: Float[Array, " S"]
    means: Float[Array, "S M"]
    variances: Float[Array, " S"]


class Example(NamedTuple):
    """One input as the learner sees it: h = Wξ, b = Bξ, its label, and standard normal noise."""

    h: Float[Array, " K"]
    b: Float[Array, " M"]
    label: Int[Array, ""]
    noise: Float[Array, " noises"]


class Step(NamedTuple):
    """w_k ← (1 − γ/N) w_k + (η/N)(a_k ξ − c_k w_k). Each of the state's extras gains 1/N of its."""

    a: Float[Array, " K"]
    c: Any = 0.0
    extras: Any = None


class Averages(NamedTuple):
    """⟨a_i x_j⟩ with x = (h, b), ⟨c_i⟩, ⟨v a_i a_k⟩ (None drops the η² term), and the extras'."""

    ax: Float[Array, "K K+M"]
    c: Float[Array, " K"]
    aa: Float[Array, "K K"] | None
    extras: Any = None


class Nodes(NamedTuple):
    """Weighted examples that stand for the inputs, with the variance of each one's cluster."""

    weights: Float[Array, " n"]
    examples: Example
    variances: Float[Array, " n"]
