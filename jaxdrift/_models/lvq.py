"""Learning vector quantisation: two prototypes for two Gaussian clusters."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks import NONNEGATIVE, POSITIVE, PROBABILITY, choice, numbers
from .base import AbstractModel, Averages, Example, Inputs, Step, real, static
from .guards import ratio, root
from .state import State

_SIDE = np.array([1.0, -1.0])
_PSI = np.outer(_SIDE, _SIDE)  # Ψ[σ, k]: +1 if prototype k has the label σ


class LVQ(AbstractModel):
    """LVQ1 on clusters N(offset · B_σ, variances[σ]) whose centres drift.

    Labels are 0 and 1, and `prior` is the probability of label 0. `eta` is the learning rate,
    `delta` the drift and `gamma` the weight decay. The default start is R = 0, Q = I.

    >>> model = LVQ(eta=1, delta=0.2, prior=0.4)
    >>> float(model.error(model.start()))
    0.5
    """

    offset: Float[Array, ""] = real(NONNEGATIVE)
    variances: tuple[Float[Array, ""], ...] = real(POSITIVE)
    prior: Float[Array, ""] = real(PROBABILITY)
    rule: str = static()

    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {"class_errors": ("label",)}

    def __init__(
        self,
        eta: Any,
        *,
        delta: Any = 0,
        gamma: Any = 0,
        offset: Any = 1,
        variances: Any = (0.5, 0.5),
        prior: Any = 0.5,
        rule: str = "lvq1",
    ) -> None:
        if numbers("variances", variances).shape != (2,):
            raise ValueError(f"variances must be two numbers, one a label, got {variances!r}")
        self.eta = self.number("eta", eta)
        self.delta = self.number("delta", delta)
        self.gamma = self.number("gamma", gamma)
        self.offset = self.number("offset", offset)
        self.variances = tuple(self.number(f"variances.{i}", v) for i, v in enumerate(variances))
        self.prior = self.number("prior", prior)
        self.rule = choice("rule", rule, ["lvq1"])

    @property
    def shape(self) -> tuple[int, int]:
        return 2, 2

    def start(self) -> State:
        return State(np.zeros((2, 2)), np.eye(2))

    def inputs(self, alpha: Any = 0) -> Inputs:
        means = self.offset * jnp.eye(2, dtype=self.offset.dtype)
        return Inputs(jnp.stack([self.prior, 1 - self.prior]), means, jnp.stack(self.variances))

    def target(self, example: Example, alpha: Any = 0) -> Array:
        return example.label

    def step(self, example: Example, state: State, alpha: Any = 0) -> Step:
        h, Q, k = example.h, state.Q, jnp.arange(2)
        gap = (Q[0, 0] - 2 * h[0]) - (Q[1, 1] - 2 * h[1])
        # A tie goes to prototype 0, so that identical prototypes part, as they do in the flow.
        wins = (gap > 0) == (k == 1)
        f = jnp.where(wins, jnp.where(k == example.label, 1, -1), 0).astype(h.dtype)
        return Step(a=f, c=f)

    def averages(self, state: State, alpha: Any = 0) -> Averages:
        p, means, v = self.inputs(alpha)
        C = state.covariance
        z, t = self._margin(state, alpha)
        wins = _Phi(z[:, None] * _SIDE)  # ⟨Θ_k⟩_σ
        weight = p[:, None] * _PSI * wins
        # Of ⟨x Θ_k⟩_σ, the part from the border between the prototypes; Ψ s_k is _SIDE[σ].
        border = jnp.sum(p * _SIDE * v * ratio(jnp.exp(-(z**2) / 2), t)) / math.sqrt(2 * math.pi)
        ax = weight.T @ means @ C[2:] + border * 2 * (C[0] - C[1])
        return Averages(ax, jnp.sum(weight, axis=0), jnp.diag((p * v) @ wins))

    def error(self, state: State, alpha: Any = 0) -> Float[Array, ""]:
        return jnp.sum(self.inputs(alpha).priors * self.observables(state, alpha)["class_errors"])

    def observables(self, state: State, alpha: Any = 0) -> dict[str, Array]:
        return {"class_errors": _Phi(-self._margin(state, alpha)[0] * _SIDE)}

    def _margin(self, state: State, alpha: Any) -> tuple[Float[Array, "2"], Float[Array, "2"]]:
        """For each label, d_2 − d_1 has the mean z t and the deviation t."""
        self.check_state(state)
        _, means, v = self.inputs(alpha)
        R, Q = state.R, state.Q
        t = 2 * root(v * ((Q[0, 0] - Q[0, 1]) + (Q[1, 1] - Q[1, 0])))
        return ratio(2 * means @ (R[0] - R[1]) - (Q[0, 0] - Q[1, 1]), t), t


def _Phi(z: Array) -> Array:
    return jax.lax.erfc(-z / math.sqrt(2)) / 2
