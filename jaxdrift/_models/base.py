"""What the theory and the engines need to know of a learner."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._checks import NONNEGATIVE, Range, choice
from .drift import Diffusion
from .state import State, show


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
    """w_k ← (1 − γ/N) w_k + (η/N)(a_k ξ − c_k w_k)."""

    a: Float[Array, " K"]
    c: Float[Array, " K"]


class Averages(NamedTuple):
    """⟨a_i x_j⟩ with x = (h, b), ⟨c_i⟩, and ⟨v a_i a_k⟩ (None drops the η² term)."""

    ax: Float[Array, "K K+M"]
    c: Float[Array, " K"]
    aa: Float[Array, "K K"] | None


def static() -> Any:
    """Declares a field whose every value has its own compiled programs."""
    return eqx.field(static=True)


def real(allowed: Range) -> Any:
    """Declares a field that holds a number, or a tuple of numbers, within `allowed`."""
    return eqx.field(metadata={"range": allowed})


class AbstractModel(eqx.Module):
    """A learner: its inputs, one step, that step's averages, and its error.

    A subclass's `__init__` takes one argument for each field, and passes the real-valued ones
    through `self.number`.
    """

    eta: Float[Array, ""] = real(NONNEGATIVE)
    delta: Float[Array, ""] = real(NONNEGATIVE)
    gamma: Float[Array, ""] = real(NONNEGATIVE)

    # How many standard normal numbers an `Example` carries.
    noises: ClassVar[int] = 0
    # Whether renumbering the students leaves the learner the same.
    exchangeable: ClassVar[bool] = False
    # The names of the axes of each of `observables`.
    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {}

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """(K, M): the numbers of students and of teachers."""

    @abc.abstractmethod
    def start(self) -> State:
        """The default start."""

    @abc.abstractmethod
    def inputs(self, alpha: Any = 0) -> Inputs:
        """The distribution of the inputs."""

    @abc.abstractmethod
    def target(self, example: Example, alpha: Any = 0) -> Array:
        """What the learner is told about an example. It does not depend on `example.h`."""

    @abc.abstractmethod
    def step(self, example: Example, state: State, alpha: Any = 0) -> Step:
        """The learning rule. Both engines run this statement of it."""

    @abc.abstractmethod
    def averages(self, state: State, alpha: Any = 0) -> Averages:
        """The averages of `step` over `inputs`."""

    @abc.abstractmethod
    def error(self, state: State, alpha: Any = 0) -> Float[Array, ""]:
        """The generalisation error."""

    def observables(self, state: State, alpha: Any = 0) -> dict[str, Array]:
        """Further quantities, which results offer as attributes."""
        return {}

    def check_state(self, state: State) -> None:
        """Broadcasting would turn a batch, or another model's state, into a wrong number."""
        if not isinstance(state, State):
            raise TypeError(f"state must be a State, got {state!r}")
        if state.R.shape != self.shape:
            raise ValueError(
                f"state must have R of shape {self.shape} for this model, got {state.R.shape}; "
                "use jax.vmap for a batch"
            )

    def check_simulable(self) -> None:
        """Raises if the model is a limit that no finite steps realise."""

    @property
    def drift(self) -> Diffusion:
        return Diffusion(self.delta)

    def flow(self, state: State, alpha: Any = 0) -> State:
        """d(R, Q)/dα for N → ∞."""
        self.check_state(state)
        R, Q, K = state.R, state.Q, self.shape[0]
        ax, c, aa = self.averages(state, alpha)
        ah, ab = ax[:, :K], ax[:, K:]
        dR = self.eta * (ab - c[:, None] * R) - self.gamma * R
        dQ = self.eta * (ah + ah.T - (c[:, None] + c) * Q) - 2 * self.gamma * Q
        if aa is not None:
            dQ += self.eta**2 * aa
        drift = self.drift.flow(state)
        return State(dR + drift.R, dQ + drift.Q)

    def replace(self, **fields: Any) -> Self:
        """A copy with other values. A name may be a dotted path, such as "variances.0"."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        paths = self.parameters()
        for path, value in fields.items():
            choice(f"a field of {type(self).__name__}", path, {**values, **paths})
            name, _, index = path.partition(".")
            if index:
                value = [value if i == int(index) else old for i, old in enumerate(values[name])]
            values[name] = value
        return type(self)(**values)

    def with_leaves(self, values: dict[str, Any]) -> Self:
        """`replace` for real-valued fields, without checks or conversion."""

        def leaves(model: Self) -> list[Array]:
            return [model.parameters()[path] for path in values]

        return eqx.tree_at(leaves, self, list(values.values())) if values else self

    def parameters(self) -> dict[str, Array]:
        """The real-valued fields by dotted path."""
        return {path: value for path, value, _ in self._reals()}

    def settings(self) -> dict[str, Any]:
        """The static fields by name."""
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if f.metadata.get("static")}

    def range(self, path: str) -> Range:
        return type(self).__dataclass_fields__[path.partition(".")[0]].metadata["range"]

    def number(self, path: str, value: Any) -> Float[Array, ""]:
        """`value` as the checked leaf of that field."""
        return jnp.asarray(self.range(path).scalar(path, value))

    def valid(self) -> Bool[Array, ""]:
        """Whether every field is in its range: the traced twin of `check_model`."""
        return jnp.all(jnp.stack([allowed.holds(value) for _, value, allowed in self._reals()]))

    def _reals(self) -> Iterator[tuple[str, Array, Range]]:
        for name, field in type(self).__dataclass_fields__.items():
            if allowed := field.metadata.get("range"):
                value = getattr(self, name)
                if isinstance(value, tuple):
                    yield from ((f"{name}.{i}", v, allowed) for i, v in enumerate(value))
                else:
                    yield name, value, allowed

    def __repr__(self) -> str:
        def text(value: Any) -> str:
            return f"({', '.join(map(show, value))})" if isinstance(value, tuple) else show(value)

        fields = (f"{f.name}={text(getattr(self, f.name))}" for f in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(fields)})"


def check_model(model: Any) -> None:
    """Verbs check again, since updates of a model's leaves bypass its constructor."""
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as jaxdrift.SCM(eta=0.5), got {model!r}")
    for path, value, allowed in model._reals():
        allowed.scalar(path, value)
