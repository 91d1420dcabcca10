"""What the theory and the engines need to know of a learner."""

import abc
from collections.abc import Collection
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._averages import quadrature
from .._averages.node_sets import Scattered
from .._checks import require_float64
from .._user_code import consistency, contract, reading
from . import flow, measure, step_averages
from .configured import AbstractConfigured
from .fields import declared, given, with_fields
from .functions import Missing
from .optimizer import optimizer_of
from .state import State, Tracked
from .step import Averages, Example, Inputs, MeanStep, Nodes, Step, for_each, unweighted
from .step_averages import LEAST_POINTS
from .world import World, effective_eta, has_hidden_overlaps, is_plain, tracked

_SOBOL_POINTS = 2**15  # for the covariance of a step
# A field with less than this share of its variance to itself makes C⁻¹ lose too many digits.
_INDEPENDENT = 1e-6
# Methods that few verbs call, or none, so that a user's field may have the same name.
_SPARE_NAMES = {"value", "range", "paths", "target", "rate", "nodes"}


class AbstractModel(AbstractConfigured):
    """A learner. A subclass states `start`, `step` and `error`, and every verb then works.

    It inherits the fields `eta`, `delta`, `gamma`, `switches` and `order`, and may add its own.
    The verbs evaluate schedules before they call a method, so there `self.eta` is a number. A
    subclass with an `__init__` of its own takes one argument for each of those fields.

    Every model also takes the keywords `drift`, `teacher_overlaps`, `tasks`, `spectrum` and
    `optimizer`. Its methods see one task at a time, and read the teachers' overlaps from `state.T`
    and their fields' covariance from `state.covariance`.

    For `Feedback` and `data=` it needs a method `loss(example, state, alpha)`: the one number that
    it observes of an example before its step. With that, `error` is optional.
    """

    # How many standard normal numbers an `Example` carries.
    noises: ClassVar[int] = 0
    # Whether renumbering the students leaves the learner the same.
    exchangeable: ClassVar[bool] = False
    # The names of the axes of each of `observables` and of the extras.
    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in "error", "observables", "averages":
            # A model's are wrapped already, and so this is for the class's own and a mixin's.
            owner = next(kind for kind in cls.__mro__ if name in vars(kind))
            method = vars(owner)[name]
            is_new = owner is cls or not issubclass(owner, AbstractModel)
            binds = (
                callable(method) and hasattr(method, "__get__") and type(method) is not staticmethod
            )
            if is_new and binds and not hasattr(method, "for_any_state"):
                setattr(cls, name, measure.for_any_state(method))

    def __check_init__(self) -> None:
        for name in declared(type(self)).keys() - _SPARE_NAMES:
            if callable(getattr(AbstractModel, name, None)):
                contract.require_method(self, name)
        if type(self).error is AbstractModel.error and not callable(getattr(self, "loss", None)):
            raise TypeError(f"{type(self).__name__} must define error(state, alpha), or a loss")

    # What a learner states.

    @abc.abstractmethod
    def start(self) -> State:
        """The default start. Its shapes give K and M, and its extras those of every state."""

    @abc.abstractmethod
    def step(self, example: Example, state: State, alpha: Any = 0) -> Step:
        """The learning rule. Both engines run this statement of it."""

    @measure.for_any_state
    def error(self, state: State, alpha: Any = 0) -> Float[Array, ""]:
        """The generalisation error; by default the mean of `loss`, from a quadrature."""
        if not self._needs_loss():
            raise TypeError(
                f"{type(self).__name__}.error cannot use the inherited one; leave it out to get "
                "the mean of loss"
            )
        return step_averages.mean_loss(self, state, alpha)

    def inputs(self, alpha: Any = 0) -> Inputs:
        """The distribution of the inputs; by default standard normal."""
        return Inputs(jnp.ones(1), jnp.zeros((1, self.shape[1])), jnp.ones(1))

    def target(self, example: Example, alpha: Any = 0) -> Array:
        """What the learner is told about an example, for `sample`. It must not read `example.h`."""
        raise TypeError(f"sample needs {type(self).__name__} to define target(example, alpha)")

    def observables(self, state: State, alpha: Any = 0) -> dict[str, Array]:
        """Further quantities, which results offer as attributes."""
        return {}

    @measure.for_any_state
    def averages(self, state: State, alpha: Any = 0) -> Averages:
        """The averages of `step` over `inputs`; by default from a quadrature of `step` itself."""
        return step_averages.default_averages(self, state, alpha)

    def borders(self, state: State) -> list[Any]:
        """Where `step` jumps or has a kink, for each entry of h, of b and, if wanted, of the noise.

        Each is a number, a list of numbers, or a function that gives those from earlier entries.
        """
        return [0.0] * sum(self.shape)

    def nodes(self, state: State, alpha: Any = 0) -> Nodes:
        """Examples that give the covariance of a step, and its derivatives."""
        if sum(self.shape) + self.noises <= 2 and not self._takes_points(state):
            rule = step_averages.rule_of(self, state)
        else:
            rule = Scattered(_SOBOL_POINTS, is_smooth=step_averages.is_smooth(self, state))
        return step_averages.all_nodes(self, state, alpha, rule)

    @property
    def shape(self) -> tuple[int, int]:
        """(K, M): the numbers of students and of teachers."""
        K, M = self.start().R.shape
        return K, M

    def quadrature_order(self, state: State) -> int | None:
        """The `order` in use, or None if the averages are exact."""
        return step_averages.order_of(self) if self._integrands() else None

    def _takes_points(self, state: State) -> bool:
        """Whether that order is a number of quasi-random points."""
        return bool(self._integrands()) and step_averages.order_of(self) >= LEAST_POINTS

    def _own_order(self, default: int) -> int:
        """For a quadrature of one of our own learners, which takes no such points."""
        return self.order if self.order and self.order < LEAST_POINTS else default

    def _refined(self, state: State) -> Self:
        """The same model with a finer quadrature, if it has one."""
        if (order := self.quadrature_order(state)) is None:
            return self
        if self._takes_points(state):
            return with_fields(self, order=2 * order)
        finer = step_averages.finer_order(self) if self._integrands() else order + order // 3 + 1
        return with_fields(self, order=finer)

    def rate(self) -> Float[Array, ""]:
        """The order of magnitude of the flow's fastest rates."""
        own, eta = optimizer_of(self).rate(), effective_eta(self)
        return eta * (1 + eta) + self.delta + 2 * self.gamma + own + 1e-100

    def complete(self, state: State) -> State:
        """The state with the default start's extras for any that it lacks."""
        return state.with_defaults(self.start().extras, ())

    def check_simulable(self) -> None:
        """Raises if no runs follow the model's flow."""
        consistency.check_flow(self)

    # What follows from that.

    def flow(self, state: State, alpha: Any = 0) -> State:
        """The state's derivative in α for N → ∞."""
        now = self.at(alpha)
        if not has_hidden_overlaps(self):
            self.check_state(state)
        if isinstance(state, Tracked) or not has_hidden_overlaps(self):
            return flow.flow(now, tracked(now, state, alpha), alpha)

        def shown(state: State, alpha: Array) -> State:
            return World.of(self.at(alpha)).shown(state)

        state, alpha = tracked(now, state, alpha), jnp.asarray(alpha, float)
        return jax.jvp(shown, (state, alpha), (flow.flow(now, state, alpha), jnp.ones(())))[1]

    def learn(self, example: Example, state: State, alpha: Any = 0) -> Step:
        """`step`, with every part an array of the example's shape and dtype."""
        a, c, extras = Step(*self.step(example, state, alpha))
        h = example.h
        a, c = (jnp.asarray(x).astype(h.dtype) for x in (a, c))
        a, c = jnp.broadcast_to(a, h.shape), jnp.broadcast_to(c, h.shape * max(c.ndim, 1))
        return Step(a, c, for_each(state.extras, extras))

    def mixture(self, alpha: Any = 0) -> Inputs:
        """`inputs`, as arrays of the model's dtype."""
        now = self.at(alpha)
        return Inputs(*(jnp.asarray(x, now.eta.dtype) for x in now.inputs(alpha)))

    def measure(self, state: State, alpha: Any = 0) -> dict[str, Any]:
        """What a result holds of a state."""
        return measure.measure(self, state, alpha)

    def check_state(self, state: State) -> None:
        """Broadcasting would turn a batch, or another model's state, into a wrong number."""
        if not isinstance(state, State):
            raise TypeError(f"state must be a State, got {state!r}")
        if state.R.shape != self.shape:
            raise ValueError(
                f"state must have R of shape {self.shape} for this model, got {state.R.shape}; "
                "use jax.vmap for a batch"
            )

    def _has_no_closed_form(self) -> bool:
        return type(self).averages is AbstractModel.averages

    def _needs_loss(self) -> bool:
        return bool(optimizer_of(self).numbers) or type(self).error is AbstractModel.error

    def _integrands(self) -> list[str]:
        """Which of the methods "learn" and "loss" it averages by a quadrature of the method itself.

        A user's closed forms need that of the step too, for what they cannot tell of hidden
        overlaps.
        """
        stated = not self._has_no_closed_form()
        users = reading.overrides(self, "averages")
        step = not stated or (users and has_hidden_overlaps(self) and self._can_be_averaged())
        loss = self._needs_loss() and (not stated or users or reading.overrides(self, "loss"))
        return ["learn"] * bool(step) + ["loss"] * bool(loss)

    def _can_be_averaged(self) -> bool:
        if step_averages.order_of(self) >= LEAST_POINTS:
            return step_averages.is_smooth(self, self.start())
        return step_averages.is_affordable(self)

    def _exact_loss(self, state: State, alpha: Any) -> Float[Array, ""]:
        """The mean of the `loss` of one of our own learners."""
        raise NotImplementedError

    def _mean_loss(self, state: State, alpha: Any) -> Float[Array, ""]:
        if "loss" in self._integrands():
            return step_averages.mean_loss(self, state, alpha)
        return self._exact_loss(state, alpha)

    def _exact_step(self, state: State, alpha: Any) -> MeanStep:
        """What the `averages` of one of our own learners are made of."""
        raise NotImplementedError

    def _mean_step(self, state: State, alpha: Any) -> MeanStep:
        """Our own closed forms give G itself. Any other averages give it by ax = G C, and the
        quadrature of `step` does where C is all but singular.
        """
        if "learn" not in self._integrands() and not reading.overrides(self, "averages"):
            return self._exact_step(state, alpha)
        ax, c, aa, extras = Averages(*self.averages(state, alpha))
        C, on_means, can_average = state.covariance, None, "learn" in self._integrands()
        if state._C is not None and type(self).inputs is not AbstractModel.inputs:
            unknown = jnp.where(jnp.any(self.mixture(alpha).means), jnp.nan, 0) * state.R
            on_means = step_averages.on_means(self, state, alpha) if can_average else unknown
            ax -= unweighted(on_means, state)
        pivots = jnp.diagonal(quadrature.factor(jax.lax.stop_gradient(C))) ** 2
        regular = jnp.all(pivots > _INDEPENDENT * (jnp.diagonal(C) + 1e-6))

        def solved() -> Array:
            return jnp.linalg.solve(jnp.where(regular, C, jnp.eye(len(C))), ax.T).T

        def by_quadrature() -> Array:
            return step_averages.coefficients(self, state, alpha) if can_average else ax * jnp.nan

        return MeanStep(jax.lax.cond(regular, solved, by_quadrature), c, aa, extras, on_means)

    def _reads_alpha(self) -> bool:
        own = not reading.is_built_in(self) and not isinstance(self, Missing)
        return own and reading.last_reading(self).reads_alpha


Model = TypeVar("Model", bound=AbstractModel)


def checked(model: Model, varied: Collection[str] = ()) -> Model:
    """The model as the verbs take it. Updates of its leaves bypass its constructor's checks.

    `varied` are the paths to which the verb will give other values.
    """
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as jaxdrift.SCM(eta=0.5), got {model!r}")
    model.check_values()
    model = model._in_full_precision()
    contract.check(model.exposing(varied), varied)
    reading.read_anew(model)
    return model


def checked_for_theory(model: Model, varied: Collection[str] = ()) -> Model:
    """Also checks its averages."""
    require_float64("The theory")
    model = checked(model, varied)
    if not reading.is_built_in(model):
        plain = is_plain(model.exposing(varied)) and given(model, "optimizer") is None
        if reading.overrides(model, "flow") and not plain:
            raise TypeError(
                f"{type(model).__name__} has a flow of its own, which knows only the plain world "
                "and plain descent; state the learner in step, and any closed forms in averages"
            )
        contract.require_method(model, "rate")
        if model._integrands() and not reading.overrides(model, "flow"):
            step_averages.check_affordable(model)
        consistency.check_theory(model.exposing(varied), varied)
    return model
