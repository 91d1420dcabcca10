"""What the theory and the engines need to know of a learner."""

import abc
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks import NONNEGATIVE, Range, choice, integer, is_traced
from . import contract, fields, quadrature
from .drift import Diffusion
from .fields import optional, real
from .functions import Function, Zero, as_pytree, user_function
from .state import State, show
from .step import Averages, Example, Inputs, Nodes, Step
from .timeline import AbstractSchedule, Switch, Timeline

# The default nodes on each side of zero, by the number of fields and noises.
_ORDERS = {2: 32, 3: 20, 4: 12, 5: 8}
_SOBOL_POINTS = 2**15


class AbstractModel(eqx.Module):
    """A learner. A subclass states `start`, `step` and `error`, and every verb then works.

    It inherits the fields `eta`, `delta`, `gamma`, `switches` and `order`, and may add its own.
    The verbs evaluate schedules before they call a method, so there `self.eta` is a number. A
    subclass with an `__init__` of its own takes one argument for each field.
    """

    eta: Any = real(NONNEGATIVE)
    delta: Any = real(NONNEGATIVE, default=0, kw_only=True)
    gamma: Any = real(NONNEGATIVE, default=0, kw_only=True)
    switches: tuple[Switch, ...] = optional(())
    # The resolution of the quadrature, where averages have no closed form.
    order: int | None = optional(None, static=True)

    # How many standard normal numbers an `Example` carries.
    noises: ClassVar[int] = 0
    # Whether renumbering the students leaves the learner the same.
    exchangeable: ClassVar[bool] = False
    # The names of the axes of each of `observables`.
    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __check_init__(self) -> None:
        """Runs after any `__init__`, and turns what that stored into checked leaves."""
        if not isinstance(self.switches, list | tuple) or not all(
            isinstance(switch, Switch) for switch in self.switches
        ):
            raise TypeError(f"switches must be a list of jaxdrift.Switch, got {self.switches!r}")
        object.__setattr__(self, "switches", tuple(self.switches))
        if self.order is not None:
            object.__setattr__(self, "order", integer("order", self.order, 2, 512))
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.metadata.get("static") or isinstance(value, Zero):
                continue
            if "range" not in field.metadata:
                value = as_pytree(name, value)
            elif field.metadata.get("several") and value is not None:
                value = tuple(self.number(f"{name}.{i}", v) for i, v in enumerate(value))
            elif value is not None or field.default is not None:
                value = self.number(name, value)
            object.__setattr__(self, name, value)
        _check_values(self)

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
        weights, examples, v = self._nodes(state, alpha, self._default_order(), quadrature.nested)
        a, c, extras = jax.vmap(self.learn, (0, None, None))(examples, state, alpha)
        ax = (a.T * weights) @ jnp.hstack([examples.h, examples.b])
        extras = {name: weights @ change for name, change in extras.items()}
        return Averages(ax, weights @ c, (a.T * (weights * v)) @ a, extras)

    def borders(self, state: State) -> list[Array]:
        """For each field of (h, b), the sorted values at which `step` jumps or has a kink."""
        return [jnp.zeros(1)] * sum(self.shape)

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

    # Time.

    def at(self, alpha: Any) -> Self:
        """The constant model with the values that hold at that α, and no switches."""
        schedules = self._schedules()
        if not schedules and not self.switches:
            return self
        values: dict[str, Any] = {"switches": ()}
        for path, (schedule, allowed) in schedules.items():
            value = jnp.asarray(schedule(jnp.asarray(alpha, float)), float)
            if not isinstance(schedule, AbstractSchedule):
                # It may leave its range between the times at which it was checked.
                value = allowed.snapped(value)
                value *= jnp.where(allowed.holds(value), 1, jnp.nan)
            name, _, i = path.partition(".")
            old = values.get(name, getattr(self, name))
            values[name] = fields.with_entry(old, i, value) if i else value
        return fields.with_fields(self, **values)

    @property
    def timeline(self) -> Timeline:
        return Timeline(self._schedules(), self.switches, contract.reads_alpha(self))

    def is_schedulable(self, path: str) -> bool:
        field = self.__dataclass_fields__[path.partition(".")[0]]
        return "range" in field.metadata or field.name == path

    def _schedules(self) -> dict[str, tuple[Any, Range]]:
        found = {}
        for name, field in self.__dataclass_fields__.items():
            value = getattr(self, name, None)
            if "range" in field.metadata or isinstance(value, AbstractSchedule):
                several = isinstance(value, tuple)
                for i, one in enumerate(value if several else [value]):
                    if callable(one):
                        found[f"{name}.{i}" if several else name] = one, self.range(name)
        return found

    # Fields.

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. A name may be a dotted path, such as "rule.softness"."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        inner = {}
        for path, value in changes.items():
            name, _, index = path.partition(".")
            old = values.get(name)
            if path in values:
                values[path] = value
            elif isinstance(old, tuple) and index in map(str, range(len(old))):
                values[name] = fields.with_entry(old, index, value)
            else:
                inner[path] = value
        model = type(self)(**values)
        for path, value in inner.items():
            known = {**values, **model.parameters(), **dict.fromkeys(model.paths())}
            old = model.value(choice(f"a field of {type(self).__name__}", path, known))
            inner[path] = jnp.asarray(model.range(path).array(path, value, old.shape))
        if inner:
            _check_values(model := model.with_leaves(inner))
        return model

    def with_leaves(self, values: dict[str, Any]) -> Self:
        """`replace` for real-valued fields, without checks or conversion."""
        return fields.write(self, values) if values else self

    def exposing(self, paths: Iterable[str]) -> Self:
        """The same model, in which those of the fields that are known to be off can vary."""
        off = [path for path in paths if isinstance(getattr(self, str(path), None), Zero)]
        return fields.with_fields(self, **dict.fromkeys(off, jnp.zeros(()))) if off else self

    def parameters(self) -> dict[str, Array]:
        """The real-valued leaves by dotted path."""
        return fields.leaves_by_path(self)

    def paths(self) -> list[str]:
        """The dotted path of every single number, which verbs can vary."""
        return fields.scalar_paths(self)

    def value(self, path: str) -> Array:
        return fields.read(self, path)

    def settings(self) -> dict[str, Any]:
        """The fields that are no numbers, by name."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if not eqx.is_array(getattr(self, field.name)) and not field.metadata.get("several")
        }

    def described(self) -> dict[str, Any]:
        """Every field by dotted path: numbers as floats, and anything else as it is."""
        numbers = {
            k: x for k, x in self.parameters().items() if k.partition(".")[0] not in self.settings()
        }
        return (
            {k: float(x) for k, x in numbers.items()}
            | self.settings()
            | {k: s for k, (s, _) in self._schedules().items()}
        )

    def range(self, path: str) -> Range:
        return fields.range_at(self, path)

    def number(self, path: str, value: Any) -> Any:
        """`value` as that field's checked leaf or schedule."""
        if isinstance(value, AbstractSchedule | Function):
            return value
        if callable(value):
            return user_function(path, value, "of α", (), np.ones(1), finite=False)
        return jnp.asarray(self.range(path).scalar(path, value))

    def valid(self, t0: Any = 0.0, t1: Any = 0.0) -> Bool[Array, ""]:
        """Whether every field is in its range: the traced twin of `check_model`."""
        holds = [jnp.all(self.range(path).holds(x)) for path, x in self.parameters().items()]
        return functools.reduce(jnp.logical_and, holds, self.timeline.valid(t0, t1))

    def __repr__(self) -> str:
        def text(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({', '.join(map(text, value))}{',' * (len(value) == 1)})"
            return " ".join(show(value).split())

        shown = (
            f"{f.name}={text(getattr(self, f.name))}"
            for f in sorted(dataclasses.fields(self), key=lambda f: "hidden" in f.metadata)
            if not _is_hidden(f, getattr(self, f.name))
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _is_hidden(field: dataclasses.Field, value: Any) -> bool:
    plain = value is None or isinstance(value, Zero) or (isinstance(value, tuple) and not value)
    return plain and "hidden" in field.metadata and value == field.metadata["hidden"]


def _for_each(extras: dict[str, Array], changes: Any) -> dict[str, Array]:
    changes = changes or {}
    return {
        name: jnp.broadcast_to(jnp.asarray(changes.get(name, 0)).astype(x.dtype), x.shape)
        for name, x in extras.items()
    }


def _check_values(model: AbstractModel) -> None:
    known = {
        path: s for path, s in model._schedules().items() if isinstance(s[0], AbstractSchedule)
    }
    Timeline(known, (), False).check(0, 0)
    for path, value in model.parameters().items():
        field = model.__dataclass_fields__.get(path)
        single = field is not None and "range" in field.metadata
        if single or not is_traced(value):
            model.range(path).array(path, value, () if single else np.shape(value))


def check_model(model: Any) -> None:
    """Verbs check again, since updates of a model's leaves bypass its constructor."""
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as jaxdrift.SCM(eta=0.5), got {model!r}")
    _check_values(model)
    schedules = {path: schedule for path, (schedule, _) in model._schedules().items()}
    for name, value in (model.settings() | schedules).items():
        if hasattr(value, "check_unchanged"):
            value.check_unchanged(name)
    contract.check(model)
