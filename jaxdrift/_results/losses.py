"""The mean of the loss that a learner observes, noise included, at a result's records.

For most learners it is the error plus a constant. `Softmax` records it beside the error. For any
other it is a quadrature, which is taken only when it is asked for.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._base.checks import array_module
from .._base.host import on_device
from .._core.authorship import keeps_default, overrides, trusted
from .._core.fields import with_fields
from .._core.functions import Missing
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.optimizer import uses_optax
from .._core.orders import states_mean_loss
from .._core.state import State
from .._core.step import Example, MeanStep, Step, has_method, traits_of
from .._core.timeline import value_at
from .._jax.derivatives import checked_derivative
from .._jax.program import HostProgram
from .._user_code.admission import admit_for_theory
from .._user_code.continuity import refuse_derivative
from .number import Number
from .resolution import solve_at_confirmed_order


def loss_from_error(result: Any, error: Array) -> Array | None:
    """The loss that goes with these errors of the result's, or None if they do not determine it."""
    noise = _target_noise_std(result.model, bool(getattr(result, "input_table", None)))
    if noise is None or isinstance(noise, Missing):
        return None
    if callable(noise):

        def at_its_times(noise: Callable[..., Any], alphas: Array) -> Array:
            return jax.vmap(lambda alpha: value_at(noise, alpha))(alphas.ravel()).reshape(
                alphas.shape
            )

        for _ in result.batch:
            at_its_times = jax.vmap(at_its_times)
        noise = at_its_times(noise, _times(result))
    xp = array_module(noise, error)
    # The axes of a batch come first and that of the times last, with any runs between them.
    shape, lead = np.shape(noise), min(len(result.batch), np.ndim(noise))
    noise = xp.asarray(noise).reshape(
        shape[:lead] + (1,) * (error.ndim - len(shape)) + shape[lead:]
    )
    return on_device(xp.asarray(xp.asarray(error) + noise**2 / 2, error.dtype))


def _target_noise_std(model: AbstractModel, on_table: bool) -> Any:
    """σ, if the loss is the error plus σ²/2. On a table the error is the loss without noise."""
    if isinstance(model, Missing):
        return None
    if (on_table and not model.noises) or (keeps_default(model, "error") and not on_table):
        return 0.0
    traits = traits_of(model)
    if not traits.loss_is_error or (overrides(model, "error") and not on_table):
        return None
    return getattr(model, traits.target_noise) if traits.target_noise else 0.0


def _times(result: Any) -> Array:
    if hasattr(result, "examples"):
        return jnp.asarray(result.examples / result.N)
    return jnp.asarray(getattr(result, "alpha", np.full(result.batch, np.inf)))


def loss_from_states(result: Any, states: State) -> Array:
    """The loss by a quadrature at each state. Where no affordable one is accurate, it fails."""
    model = result.model
    if not has_method(model, "loss") or getattr(result, "input_table", None):
        raise AttributeError(
            "this result has no loss: that needs a learner with a method loss(example, state, "
            "alpha), which a saved result does not hold, and on a table one without noises"
        )
    if result.batch:
        return jax.vmap(loss_from_states)(result, states)
    alphas, shape = _times(result), result.error.shape
    if not alphas.ndim:  # a fixed point is one of the model after all its changes
        model, alphas = model.at(alphas), jnp.zeros(())
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]).astype(float), states)

    def solve(model: AbstractModel) -> Number:
        value = _mean_losses(model, flat, jnp.broadcast_to(alphas, shape).ravel())
        return Number(model, jnp.zeros(value.shape, np.int32), value, "loss", {})

    model = admit_for_theory(_judged_by_loss(model))
    found = solve_at_confirmed_order(solve, model, jax.tree.map(lambda x: x[0], flat))
    value = found.raise_if_failed(True, {}).value
    if part := getattr(model._reading, "false_derivative", ""):
        value += checked_derivative(functools.partial(refuse_derivative, part), (model, flat))
    return value.reshape(shape).astype(result.error.dtype)


@HostProgram
def _mean_losses(model: AbstractModel, states: State, alphas: Array) -> Array:
    return jax.lax.map(lambda each: measure(model, *each)["error"], (states, alphas))


@trusted
class _JudgedByLoss:
    """Turns a learner into one whose error is its mean loss, and which never moves.

    So only its loss is checked and averaged, whatever its step is like.
    """

    error = AbstractModel.error
    observables = AbstractModel.observables
    step_nodes = AbstractModel.step_nodes

    def step(self, example: Example, state: State, alpha: ArrayLike = 0) -> Step:
        return Step(jnp.zeros_like(example.h))

    def mean_step(self, state: State, alpha: ArrayLike = 0) -> MeanStep:
        K, M = state.R.shape
        return MeanStep(jnp.zeros((K, K + M)), jnp.zeros(K), jnp.zeros((K, K)))


def _judged_by_loss(model: AbstractModel) -> AbstractModel:
    if uses_optax(model):  # which the theory refuses, although it has no bearing on the loss
        model = with_fields(model, optimizer=None)
    return _as_instance_of(_subclass_judged_by_loss(type(model), states_mean_loss(model)), model)


@functools.cache
def _subclass_judged_by_loss(kind: type[AbstractModel], has_formula: bool) -> type[AbstractModel]:
    """The loss may call the learner's step or its error, so it runs on the learner itself."""

    def loss(self: AbstractModel, example: Example, state: State, alpha: ArrayLike = 0) -> Array:
        return _as_instance_of(kind, self).loss(example, state, alpha)

    def mean_loss(self: AbstractModel, state: State, alpha: ArrayLike = 0) -> Array:
        return _as_instance_of(kind, self).mean_loss(state, alpha)

    methods = {"loss": loss, "mean_loss": mean_loss} if has_formula else {"loss": loss}
    bases = _JudgedByLoss, kind
    return types.new_class(kind.__name__, bases, exec_body=lambda body: body.update(methods))


def _as_instance_of(kind: type[AbstractModel], model: AbstractModel) -> AbstractModel:
    copy = object.__new__(kind)
    vars(copy).update({x.name: getattr(model, x.name) for x in dataclasses.fields(model)})
    return copy
