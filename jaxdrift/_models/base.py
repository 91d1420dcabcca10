"""What the theory and the engines need to know of a learner."""

import abc
from collections.abc import Collection
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._checks import require_float64
from . import consistency, contract, quadrature, user_code
from .configured import AbstractConfigured
from .drift import Diffusion
from .fields import with_fields
from .functions import Missing
from .state import State
from .step import Averages, Example, Inputs, Nodes, Step

# The default nodes on each side of zero, by the number of fields and noises.
_ORDERS = {2: 32, 3: 20, 4: 12, 5: 8}
_SOBOL_POINTS = 2**15
_MOST_NODES = 3e7
# Methods that few verbs call, or none, so that a user's field may have the same name.
_SPARE_NAMES = {"value", "range", "paths", "target", "rate", "nodes"}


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

    def __check_init__(self) -> None:
        for name in self.__dataclass_fields__.keys() - _SPARE_NAMES:
            if callable(getattr(AbstractModel, name, None)):
                contract.require_method(self, name)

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
        self.check_affordable()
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

    def refined(self, state: State) -> Self:
        """The same model with a finer quadrature, if it has one."""
        order = self.quadrature_order(state)
        return self if order is None else with_fields(self, order=order + order // 3 + 1)

    def is_affordable(self) -> bool:
        """Whether its quadrature of `step`, if it takes one, has few enough nodes."""
        order = self._default_order()
        nodes = (2 * order) ** sum(self.shape) * order**self.noises
        return nodes <= _MOST_NODES or type(self).averages is not AbstractModel.averages

    def check_affordable(self) -> None:
        if not self.is_affordable():
            raise ValueError(
                f"a quadrature of order {self._default_order()} over "
                f"{sum(self.shape) + self.noises} fields and noises is too large; lower order, or "
                f"give {type(self).__name__} closed-form averages"
            )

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
        """Raises if no runs follow the model's flow."""
        consistency.check_flow(self)

    # What follows from that.

    def flow(self, state: State, alpha: Any = 0) -> State:
        """The state's derivative in α for N → ∞."""
        self.check_state(state)
        now = self.at(alpha)
        return now.flow_from(now.averages(state, alpha), state)

    def flow_from(self, averages: Averages, state: State) -> State:
        """The flow of a constant model whose step has these averages."""
        R, Q, K = state.R, state.Q, self.shape[0]
        ax, c, aa, extras = Averages(*averages)
        ah, ab = ax[:, :K], ax[:, K:]
        dR = self.eta * (ab - c[:, None] * R) - self.gamma * R
        dQ = self.eta * (ah + ah.T - (c[:, None] + c) * Q) - 2 * self.gamma * Q
        if aa is not None:
            dQ += self.eta**2 * aa
        drift = self.drift.flow(state)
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
        return self.order or _ORDERS.get(sum(self.shape) + self.noises, 8)

    def _nodes(self, state: State, alpha: Any, size: int, rule: Any) -> Nodes:
        inputs, K, kinks = self.mixture(alpha), self.shape[0], self.borders(state)
        return quadrature.over_mixture(
            inputs, state.covariance, K, self.noises, kinks, lambda *args: rule(*args, size)
        )

    def _reads_alpha(self) -> bool:
        own = not user_code.is_built_in(self) and not isinstance(self, Missing)
        return own and user_code.last_reading(self).reads_alpha


def _for_each(extras: dict[str, Array], changes: Any) -> dict[str, Array]:
    changes = changes or {}
    return {
        name: jnp.broadcast_to(jnp.asarray(changes.get(name, 0)).astype(x.dtype), x.shape)
        for name, x in extras.items()
    }


Model = TypeVar("Model", bound=AbstractModel)


def checked(model: Model) -> Model:
    """The model as the verbs take it. Updates of its leaves bypass its constructor's checks."""
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as jaxdrift.SCM(eta=0.5), got {model!r}")
    model.check_values()
    model = model.in_full_precision()
    contract.check(model)
    user_code.read_anew(model)
    return model


def checked_for_theory(model: Model, varied: Collection[str] = ()) -> Model:
    """Also checks its averages. `varied` are the paths to which the verb will give other values."""
    require_float64("The theory")
    model = checked(model)
    if not user_code.is_built_in(model):
        contract.require_method(model, "rate")
        if not user_code.overrides(model, "flow"):
            model.check_affordable()
        consistency.check_theory(model, varied)
    return model
