"""An Optax transformation as a model's optimiser.

It may treat each coordinate in its own way, so it has no flow and runs on real vectors only.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import root
from .._base.checks import require_float64
from .._jax.jaxprs import bind, interpret, interpret_call, operation
from .fields import part
from .functions import traced_shape
from .optimizer import AbstractOptimizer

Rows = Float[Array, "K N"]
# The leaves of Optax's state, by names that tell one kind of state from another. Counters and keys
# are held as float64, which is exact, so that derivatives, files and the NaN of a failed run treat
# them like any other number.
OptaxState = dict[str, Array]
KEY = "random_key"  # the end of a key's name


class OptaxOptimizer(AbstractOptimizer):
    init: Any = part()
    update: Any = part()

    def first_state(self, W: Rows, run: Array) -> OptaxState:
        """The state of a run. `run` is a hash, which gives that run its own random keys."""
        leaves = _named(jax.tree.map(jnp.asarray, self.init(W))).items()
        return {
            name: _packed(jax.random.fold_in(x, run) if _is_key(x) else x) for name, x in leaves
        }

    def updated(self, gradient: Rows, state: OptaxState, W: Rows) -> tuple[Rows, OptaxState]:
        """Optax's update, and its new state."""
        likes = _named(first := jax.eval_shape(self.init, W))
        unpacked = jax.tree.structure(first).unflatten(_unpacked(state[x], likes[x]) for x in likes)
        update, new = _with_finite_slopes(self.update, gradient, unpacked, W)
        leaves = zip(likes, jax.tree.leaves(new), strict=True)
        new = {name: _packed(x).astype(state[name].dtype) for name, x in leaves}
        return update.astype(W.dtype), new

    def __repr__(self) -> str:
        return "<Optax transformation>"


def optimizer_from(value: Any) -> AbstractOptimizer | None:
    """The checked value of `optimizer=`."""
    if value is None or isinstance(value, AbstractOptimizer):
        return value
    methods = [getattr(value, name, None) for name in ("init", "update")]
    if isinstance(value, type) or not all(map(callable, methods)):
        raise TypeError(
            "optimizer must be like Momentum(2), RMSprop(5), Averaging(5), Feedback(2, power=0.5), "
            "Spherical() or optax.adam(1.0), or an instance of your subclass of AbstractOptimizer; "
            f'in a file {{ kind = "momentum", memory = 2 }}, got {value!r}'
        )
    require_float64("An Optax transformation")
    # A plain function, since a method of a module may itself be a pytree.
    optimizer = OptaxOptimizer(lambda W: value.init(W), lambda *x: value.update(*x))
    traced_shape(
        "optimizer cannot need more than the gradient and W, as a line search, L-BFGS, Polyak's "
        "step and lookahead do, nor a W of one fixed shape. It must have an "
        "update(gradient, state, W) that",
        lambda W: optimizer.updated(W, optimizer.first_state(W, jnp.uint32(0)), W)[0],
        np.ones((2, 3)),
    )
    return optimizer


def uses_optax(model: Any) -> bool:
    return isinstance(model.optimizer, OptaxOptimizer)


def first_optax_state(model: Any, W: Rows, run: Any) -> OptaxState | None:
    return model.optimizer.first_state(W, run) if uses_optax(model) else None


def check_has_flow(model: Any, user: str) -> None:
    if uses_optax(model):
        raise ValueError(
            f"{user} cannot follow an Optax transformation, which needs real vectors. Use simulate "
            "with the weights engine, or replay. In the theory, RMSprop(memory) stands for Adam "
            "and RMSprop, Momentum(memory) for a long momentum, and plain descent for SGD"
        )


def check_same_state(model: Any, W: Any, held: OptaxState | None, advice: str) -> None:
    """Raises unless earlier students W, with any axes of runs, hold the state that is needed."""
    one = jax.ShapeDtypeStruct(W.shape[-2:], W.dtype)
    needed = jax.eval_shape(lambda W: first_optax_state(model, W, jnp.uint32(0)), one)
    shapes = jax.tree.map(lambda x: x.shape[W.ndim - 2 :], held)
    if shapes != jax.tree.map(lambda x: x.shape, needed):
        raise ValueError(
            f"start holds the state of another kind of optimiser than {model.optimizer}; {advice}"
        )


def _named(state: Any) -> dict[str, Any]:
    """The leaves in their order, with names such as `1_mu`."""
    return {
        f"{i}_{KEY if _is_key(x) else jax.tree_util.keystr(path[-1:], simple=True)}": x
        for i, (path, x) in enumerate(jax.tree.leaves_with_path(state))
    }


def _is_key(x: Any) -> bool:
    """Whether it is a random key, of the typed kind or as `jax.random.PRNGKey` makes it."""
    return _is_typed_key(x) or (x.dtype == np.uint32 and x.shape == (2,))


def _is_typed_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _packed(x: Array) -> Array:
    x = jax.random.key_data(x) if _is_typed_key(x) else x
    return x if x.dtype in (np.float32, np.float64) else x.astype(float)


def _unpacked(x: Array, like: Any) -> Array:
    return (
        jax.random.wrap_key_data(x.astype(np.uint32))
        if _is_typed_key(like)
        else x.astype(like.dtype)
    )


def _with_finite_slopes(function: Any, *arguments: Any) -> Any:
    """Calls the function, with the slope 0 for a square root at 0.

    A coordinate that has had no gradient yet, as in a constant column, has the second moment 0
    whatever the model's numbers are. The root's infinite slope would make every derivative NaN.
    """

    def rule(equation: Any, inputs: list[Any]) -> list[Any]:
        if operation(equation) == "jit":
            return interpret_call(equation, inputs, rule)
        if operation(equation) == "cond":
            branches = [functools.partial(call, x) for x in equation.params["branches"]]
            return jax.lax.switch(inputs[0], branches, *inputs[1:])
        if operation(equation) == "sqrt":
            return [jnp.where(inputs[0] < 0, jnp.nan, root(*inputs))]
        return bind(equation, *inputs)

    def call(trace: Any, *inputs: Any) -> list[Any]:
        return interpret(trace.jaxpr, [*trace.consts, *inputs], rule)

    trace, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    found = call(trace, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, found))
