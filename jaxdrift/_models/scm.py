"""The soft committee machine: a two-layer network that learns its first layer by gradient."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks import NONNEGATIVE, choice, flag, integer
from .activation import AbstractActivation
from .base import AbstractModel, Averages, Example, Inputs, Step, real, static
from .erf import Erf
from .guards import not_negative
from .relu import ReLU
from .state import State

_ACTIVATIONS: dict[str, AbstractActivation] = {"erf": Erf(), "relu": ReLU()}


class SCM(AbstractModel):
    """K students y = Σ g(w_k·ξ) learn from M drifting teachers τ = Σ g(B_m·ξ) + noise.

    `activation` is "erf", for erf(x/√2), or "relu". `eta` is the learning rate, `delta` the drift
    and `gamma` the weight decay. `small_eta=True` drops the η² term from the flow. The error is
    ½⟨(y − τ)²⟩ without the noise. The default start has Q_ii = 0.5, Q_ik = 0.49 and
    R = 0.01 + 10⁻⁵ eye(K, M).

    >>> SCM(eta=0.5, K=3, activation="relu").start().R.shape
    (3, 2)
    """

    K: int = static()
    M: int = static()
    activation: str = static()
    noise_std: Float[Array, ""] = real(NONNEGATIVE)
    small_eta: bool = static()

    noises: ClassVar[int] = 1
    exchangeable: ClassVar[bool] = True

    def __init__(
        self,
        eta: Any,
        *,
        delta: Any = 0,
        gamma: Any = 0,
        K: int = 2,
        M: int = 2,
        activation: str = "erf",
        noise_std: Any = 0,
        small_eta: bool = False,
    ) -> None:
        self.eta = self.number("eta", eta)
        self.delta = self.number("delta", delta)
        self.gamma = self.number("gamma", gamma)
        self.K = integer("K", K, 1)
        self.M = integer("M", M, 1)
        self.activation = choice("activation", activation, _ACTIVATIONS)
        self.noise_std = self.number("noise_std", noise_std)
        self.small_eta = flag("small_eta", small_eta)

    @property
    def shape(self) -> tuple[int, int]:
        return self.K, self.M

    def start(self) -> State:
        Q = np.where(np.eye(self.K), 0.5, 0.49)
        return State(0.01 + 1e-5 * np.eye(self.K, self.M), Q)

    def inputs(self, alpha: Any = 0) -> Inputs:
        one = jnp.ones(1, self.eta.dtype)
        return Inputs(one, jnp.zeros((1, self.M), one.dtype), one)

    def target(self, example: Example, alpha: Any = 0) -> Array:
        return jnp.sum(self._unit.g(example.b)) + self.noise_std * example.noise[0]

    def step(self, example: Example, state: State, alpha: Any = 0) -> Step:
        residual = self.target(example, alpha) - jnp.sum(self._unit.g(example.h))
        return Step(a=residual * self._unit.slope(example.h), c=jnp.zeros_like(example.h))

    def averages(self, state: State, alpha: Any = 0) -> Averages:
        C, s, K = state.covariance, self._signs, self.K
        aa = None if self.small_eta else self._unit.jitter(C, s, K, self.noise_std**2)
        return Averages(self._unit.pull(C, s, K), jnp.zeros(K), aa)

    def error(self, state: State, alpha: Any = 0) -> Float[Array, ""]:
        self.check_state(state)
        s = self._signs
        return not_negative(jnp.sum(s[:, None] * s * self._unit.I2(state.covariance)) / 2)

    def check_simulable(self) -> None:
        if self.small_eta:
            raise ValueError(
                "a model with small_eta=True cannot be simulated, since real steps have the η² "
                "term. Rescale it by a small factor such as f = 0.05: simulate "
                "model.replace(small_eta=False, eta=f * model.eta, delta=f * model.delta, "
                "gamma=f * model.gamma) at the times alphas / f"
            )

    @property
    def _unit(self) -> AbstractActivation:
        return _ACTIVATIONS[self.activation]

    @property
    def _signs(self) -> Float[Array, " K+M"]:
        return jnp.asarray(np.repeat([-1.0, 1.0], [self.K, self.M]))
