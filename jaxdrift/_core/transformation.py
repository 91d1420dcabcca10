"""An Optax transformation as a model's optimiser.

It may treat each coordinate in its own way, so it has no flow and runs on real vectors only.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from .._base.checks import require_float64
from .authorship import trusted
from .fields import part
from .functions import traced_shape
from .optax_steps import OptaxState, OptaxSteps, Rows, WrongShape
from .optimizer import AbstractOptimizer, WithOptimizer, uses_optax

_TRIAL_STUDENTS = np.ones((2, 3))


class AbstractTransformation(AbstractOptimizer):
    """An optimiser whose step is Optax's. Its methods take the learning rate η/N."""

    _is_transformation: ClassVar = True

    @abc.abstractmethod
    def steps(self, rate: ArrayLike, W: Rows) -> OptaxSteps:
        """The transformation, for students like W."""

    @abc.abstractmethod
    def factor(self, rate: ArrayLike) -> ArrayLike:
        """The multiple of its update that is added to W."""


@trusted
class OptaxOptimizer(AbstractTransformation):
    """A ready transformation, such as `optax.adam(1.0)`, whose update is scaled by η/N."""

    init: Any = part()
    update: Any = part()

    def steps(self, rate: ArrayLike, W: Rows) -> OptaxSteps:
        return OptaxSteps(self.init, self.update, W)

    def factor(self, rate: ArrayLike) -> ArrayLike:
        return rate

    def __repr__(self) -> str:
        return "<Optax transformation>"


class Transformation(Protocol):
    """A ready transformation of Optax, which is imported only by those who use one."""

    @property
    def init(self) -> Callable[..., object]: ...
    @property
    def update(self) -> Callable[..., object]: ...


# What a user may pass as `optimizer=`. None is plain descent.
type OptimizerLike = AbstractOptimizer | Transformation | None


def is_transformation(value: object) -> TypeGuard[Transformation]:
    methods = [getattr(value, name, None) for name in ("init", "update")]
    return not isinstance(value, type) and all(map(callable, methods))


def optimizer_from(value: object) -> AbstractOptimizer | None:
    """The checked value of `optimizer=`."""
    if value is None or isinstance(value, AbstractOptimizer):
        return value
    if not is_transformation(value):
        raise TypeError(
            "optimizer must be like Momentum(2), RMSprop(5), Averaging(5), Feedback(2, power=0.5), "
            "Spherical() or jd.Optax(optax.adam), or an instance of your subclass of "
            f'AbstractOptimizer; in a file {{ kind = "momentum", memory = 2 }}, got {value!r}'
        )
    # A plain function, since a method of a module may itself be a pytree.
    optimizer = OptaxOptimizer(lambda W: value.init(W), lambda *x: value.update(*x))
    check_steps(optimizer.steps)
    if optimizer.steps(1, jax.device_put(_TRIAL_STUDENTS)).begins_from_weights():
        raise ValueError(
            "optimizer keeps a copy of the weights in its state, as madgrad and schedule-free "
            "learners do, so scaling its update by eta/N would make another algorithm of it. Give "
            "jd.Optax the function of the learning rate, as in jd.Optax(optax.contrib.madgrad)"
        )
    return optimizer


def check_steps(make: Callable[[PyTree, Rows], OptaxSteps], numbers: PyTree = None) -> None:
    """Raises unless make(numbers, W) gives steps for a small W, with the numbers traced."""
    require_float64("An Optax transformation")
    try:
        traced_shape(
            "optimizer cannot need more than the gradient and W, as a line search, L-BFGS, "
            "Polyak's step and lookahead do, nor a W of one fixed shape. It must have an "
            "update(gradient, state, W) that",
            lambda numbers, W: make(numbers, W).first_state(W, 0),
            numbers,
            _TRIAL_STUDENTS,
            array=False,
        )
    except TypeError as error:
        if isinstance(error.__cause__, WrongShape):
            raise ValueError(f"optimizer cannot be used: {error.__cause__}") from None
        raise


def optax_steps(now: WithOptimizer, W: Rows, N: ArrayLike | None = None) -> OptaxSteps:
    """The steps of a constant model's transformation, for students like W.

    The learning rate is η/N. By default N is the number of W's columns, which in a replay may also
    count indicators.
    """
    optimizer, rate = jax.tree.map(lambda x: x.astype(W.dtype), (now.optimizer, now.eta))
    return optimizer.steps(rate / (W.shape[1] if N is None else N), W)


def trial_steps(
    now: WithOptimizer, W: Rows, *gradients: Rows, N: int | None = None
) -> tuple[Rows, OptaxState]:
    """The last update and state after steps with these gradients, for those who examine them."""
    steps = optax_steps(now, W, N)
    update, state = W, steps.first_state(W, 0)
    for gradient in gradients:
        update, state = steps.updated(gradient, state, W)
    return update, state


def first_optax_state(
    model: WithOptimizer, W: Rows, run: Array, N: int | None = None
) -> OptaxState | None:
    return optax_steps(model.at(0.0), W, N).first_state(W, run) if uses_optax(model) else None


def check_same_state(model: WithOptimizer, W: Array, held: OptaxState | None, advice: str) -> None:
    """Raises unless earlier students W, with any axes of runs, hold the state that is needed."""
    one = jax.ShapeDtypeStruct(W.shape[-2:], W.dtype)
    needed = jax.eval_shape(lambda W: first_optax_state(model, W, jnp.uint32(0)), one)
    shapes = jax.tree.map(lambda x: x.shape[W.ndim - 2 :], held)
    if shapes != jax.tree.map(lambda x: x.shape, needed):
        raise ValueError(
            f"start holds the state of another kind of optimiser than {model.optimizer}; {advice}"
        )
