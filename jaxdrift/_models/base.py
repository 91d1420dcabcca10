"""What the theory and the engines need to know of a learner."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from . import contract, quadrature
from .configured import AbstractConfigured
from .drift import Diffusion
from .staleness import forget_if_changed
from .state import State
from .step import Averages, Example, Inputs, Nodes, Step

# The default nodes on each side of zero, by the number of fields and noises.
_ORDERS = {2: 32, 3: 20, 4: 12, 5: 8}
_SOBOL_POINTS = 2**15


class AbstractModel(AbstractConfigured):
    """A learner. A subclass states `start`, `step` and `error`, and every verb then works.

    It inherits the fields `eta`, `delta`, `gamma`, `switches` and `order`, and may add its own.
    The verbs evaluate schedules before they call a method, so there `self.eta` is a number. A
    subclass with an `__init__` of its own takes one argument for each field.
    """

    # How many standard normal numbers an `Example` carries.
    noises: ClassVar[int] = 0
    # Whether renumbering the students leaves the learner the same.
    exchangeable: ClassVar[bool] = False
    # The names of the axes of each of `observables`.
    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {}

    # What a learner states.

    @abc.abstractmethod
    def start(self) -> State:
        """The default start. Its shapes give K and M, and its extras those of every state."""

    @abc.abstractmethod
    def step(self, example: Example, state: State, alpha: Any = 0) -> Step:
        """The learning rule. Both engines run this statement of it."""

    @abc.abstractmethod
    def error(self, state: State, alpha: Any = 0) -> Float[Array, ""]:
        """The generalisation error."""

    def inputs(self, alpha: Any = 0) -> Inputs:
        """The distribution of the inputs; by default standard normal."""
        return Inputs(jnp.ones(1), jnp.zeros((1, self.shape[1])), jnp.ones(1))

    def target(self, example: Example, alpha: Any = 0) -> Array:
        """What the learner is told about an example, for `sample`. It must not read `example.h`."""
        raise TypeError(f"sample needs {type(self).__name__} to define target(example, alpha)")

    def observables(self, state: State, alpha: Any = 0) -> dict[str, Array]:
        """Further quantities, which results offer as attributes."""
        return {}

    def averages(self, state: State, alpha: Any = 0) -> Averages:
        """The averages of `step` over `inputs`; by default from a quadrature of `step` itself."""
        return self.averaged(state, alpha, self._default_order(), quadrature.nested)

    def averaged(self, state: State, alpha: Any, size: int, rule: Any) -> Averages:
        """The averages of `step` by one of the rules in `quadrature`."""
        weights, examples, v = self._nodes(state, alpha, size, rule)
        a, c, extras = jax.vmap(self.learn, (0, None, None))(examples, state, alpha)
        ax = (a.T * weights) @ jnp.hstack([examples.h, examples.b])
        extras = {name: weights @ change for name, change in extras.items()}
        return Averages(ax, weights @ c, (a.T * (weights * v)) @ a, extras)

    def borders(self, state: State) -> list[Any]:
        """Where `step` jumps or has a kink, for each entry of h, of b and, if wanted, of the noise.

        Each is a number, a list of numbers, or a function that gives those from earlier entries.
        """
        return [0.0] * sum(self.shape)

    def nodes(self, state: State, alpha: Any = 0) -> Nodes:
        """Examples that give the covariance of a step, and its derivatives."""
        if sum(self.shape) + self.noises <= 2:
            return self._nodes(state, alpha, self._default_order(), quadrature.nested)
        return self._nodes(state, alpha, _SOBOL_POINTS, quadrature.scattered)

    @property
    def shape(self) -> tuple[int, int]:
        """(K, M): the numbers of students and of teachers."""
        K, M = self.start().R.shape
        return K, M

    def quadrature_order(self, state: State) -> int | None:
        """The `order` in use, or None if the averages are exact."""
        return self._default_order() if type(self).averages is AbstractModel.averages else None

    @property
    def drift(self) -> Diffusion:
        return Diffusion(self.delta)

    def rate(self) -> Float[Array, ""]:
        """The order of magnitude of the flow's fastest rates."""
        return self.eta * (1 + self.eta) + self.delta + 2 * self.gamma + 1e-100

    def complete(self, state: State) -> State:
        """The state with the default start's extras for any that it lacks."""
        return state.with_defaults(self.start().extras, ())

    def check_simulable(self) -> None:
        """Raises if the model is a limit that no finite steps realise."""

    # What follows from that.

    def flow(self, state: State, alpha: Any = 0) -> State:
        """The state's derivative in α for N → ∞."""
        self.check_state(state)
        now, R, Q, K = self.at(alpha), state.R, state.Q, self.shape[0]
        ax, c, aa, extras = Averages(*now.averages(state, alpha))
        ah, ab = ax[:, :K], ax[:, K:]
        dR = now.eta * (ab - c[:, None] * R) - now.gamma * R
        dQ = now.eta * (ah + ah.T - (c[:, None] + c) * Q) - 2 * now.gamma * Q
        if aa is not None:
            dQ += now.eta**2 * aa
        drift = now.drift.flow(state)
        return State(dR + drift.R, dQ + drift.Q, **_for_each(state.extras, extras))

    def learn(self, example: Example, state: State, alpha: Any = 0) -> Step:
        """`step`, with every part an array of the example's shape and dtype."""
        a, c, extras = Step(*self.step(example, state, alpha))
        h = example.h
        a, c = (jnp.broadcast_to(jnp.asarray(x).astype(h.dtype), h.shape) for x in (a, c))
        return Step(a, c, _for_each(state.extras, extras))

    def mixture(self, alpha: Any = 0) -> Inputs:
        """`inputs`, as arrays of the model's dtype."""
        now = self.at(alpha)
        return Inputs(*(jnp.asarray(x, now.eta.dtype) for x in now.inputs(alpha)))

    def measure(self, state: State, alpha: Any = 0) -> dict[str, Any]:
        """What a result holds of a state."""
        now = self.at(alpha)
        found = {"error": now.error(state, alpha), "observables": now.observables(state, alpha)}
        return found | {"R": state.R, "Q": state.Q, "extras": state.extras}

    def check_state(self, state: State) -> None:
        """Broadcasting would turn a batch, or another model's state, into a wrong number."""
        if not isinstance(state, State):
            raise TypeError(f"state must be a State, got {state!r}")
        if state.R.shape != self.shape:
            raise ValueError(
                f"state must have R of shape {self.shape} for this model, got {state.R.shape}; "
                "use jax.vmap for a batch"
            )

    def _default_order(self) -> int:
        dimensions = sum(self.shape) + self.noises
        order = self.order or _ORDERS.get(dimensions, 8)
        if (2 * order) ** sum(self.shape) * order**self.noises > 3e7:
            raise ValueError(
                f"a quadrature of order {order} over {dimensions} fields and noises is too large; "
                f"lower order, or give {type(self).__name__} closed-form averages"
            )
        return order

    def _nodes(self, state: State, alpha: Any, size: int, rule: Any) -> Nodes:
        inputs, K, kinks = self.mixture(alpha), self.shape[0], self.borders(state)
        return quadrature.over_mixture(
            inputs, state.covariance, K, self.noises, kinks, lambda *args: rule(*args, size)
        )

    def _reads_alpha(self) -> bool:
        return contract.reads_alpha(self)


def _for_each(extras: dict[str, Array], changes: Any) -> dict[str, Array]:
    changes = changes or {}
    return {
        name: jnp.broadcast_to(jnp.asarray(changes.get(name, 0)).astype(x.dtype), x.shape)
        for name, x in extras.items()
    }


def check_model(model: Any) -> None:
    """Verbs check again, since updates of a model's leaves bypass its constructor."""
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as jaxdrift.SCM(eta=0.5), got {model!r}")
    model.check_values()
    contract.check(model)
    forget_if_changed(model)
