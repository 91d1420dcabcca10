"""The steps of an Optax transformation on the students, with its state as plain named arrays.

Optax lays a layer out as (inputs, units), and Muon or unit-wise clipping rely on that. So it sees
Wᵀ, while the arrays of its state that have that shape are held like W.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._averages.guards import root
from .._base.checks import is_traced
from .._jax.dataflow import sources_of
from .._jax.jaxprs import CALLS, bind, interpret, interpret_call, operation

Rows = Float[Array, "K N"]
# The leaves of Optax's state, by names that tell one kind of state from another. Counters and keys
# are held as float64, which is exact, so that derivatives, files and the NaN of a failed run treat
# them like any other number.
OptaxState = dict[str, Array]
KEY = "random_key"  # the end of a key's name
# A state that begins as the integer 0 shows its true type after a step, and may pass it on to
# another part of the state in the next. This many steps are traced before that is given up.
_MOST_TRIAL_STEPS = 4
_SUMS = "reduce_sum", "reduce_max", "dot_general"  # the operations from which norms are made


class WrongShape(ValueError):
    """A transformation's update or state has a shape with which it cannot go on."""


class OptaxSteps:
    """Optax's `init` and `update`, traced for students with the shape and the dtype of W."""

    def __init__(self, init: Callable[..., PyTree], update: Callable[..., PyTree], W: Rows) -> None:
        self._layer = layer = jax.ShapeDtypeStruct(W.shape[::-1], W.dtype)
        self._init, types = _trace_with_shapes(init, layer)
        for _ in range(_MOST_TRIAL_STEPS):
            self._update, (change, later) = _trace_with_shapes(update, layer, types, layer)
            _check_shapes(layer, change, types, later)
            if jax.tree.leaves(later) == jax.tree.leaves(types):
                break
            types = later
        else:
            raise WrongShape("the arrays of its state must keep their shapes from step to step")
        self._types, self._structure = _name_leaves(types), jax.tree.structure(types)

    def first_state(self, W: Rows, run: ArrayLike) -> OptaxState:
        """The state of a run. `run` is a hash, which gives that run its own random keys."""
        leaves = self._first_leaves(W)
        return self._packed([jax.random.fold_in(x, run) if _is_key(x) else x for x in leaves])

    def updated(self, gradient: Rows, state: OptaxState, W: Rows) -> tuple[Rows, OptaxState]:
        """Optax's update, and its new state."""
        leaves = self._with_present_settings(state, W)
        update, *leaves = _with_finite_slopes(self._update, gradient.T, *leaves, W.T)
        new = {name: x.astype(state[name].dtype) for name, x in self._packed(leaves).items()}
        return update.T.astype(W.dtype), new

    @property
    def is_schedule_free(self) -> bool:
        """Whether the students that predict are an average, and not Optax's parameters."""
        return self._schedule_free(list(self._types.values())) is not None

    def gradient_point(self, state: OptaxState, W: Rows) -> Rows:
        """A schedule-free learner's parameters, from the students W that predict."""
        free = self._schedule_free(self._with_present_settings(state, W))
        return (free.b1 * W + (1 - free.b1) * free.z.T).astype(W.dtype)

    def predicting_point(self, state: OptaxState, W: Rows) -> Rows:
        """The students that predict, from a schedule-free learner's parameters W."""
        import optax  # here, so that other models need not wait for this import

        free = self._schedule_free(self._unpacked(state))
        return jnp.asarray(optax.contrib.schedule_free_eval_params(free, W.T), W.dtype).T

    def begins_from_weights(self) -> bool:
        """Whether the first state depends on the values of W."""
        if not any(self._read_weights()):
            return False
        # A state such as 0 * W is computed from W, and yet does not depend on it.
        with jax.ensure_compile_time_eval():
            ones = jnp.ones(self._layer.shape[::-1])
            states = [self.first_state(W, 0) for W in (ones, -2 * ones)]
        return any(
            reads and (is_traced(x) or not np.array_equal(x, states[1][name]))
            for (name, x), reads in zip(states[0].items(), self._read_weights(), strict=True)
        )

    def reads_length(self) -> bool:
        """Whether a step takes a norm of W, or any other sum over W alone. Such a transformation,
        as Fromage or LAMB, sizes its steps by the weights, and hardly moves from W = 0.
        """
        found = []

        def rule(equation: JaxprEqn, sources: list[frozenset[str]]) -> list[frozenset[str]]:
            name, combined = operation(equation), frozenset().union(*sources)
            if name in CALLS:
                return interpret_call(equation, sources, rule, no_source)
            for branch in equation.params["branches"] if name == "cond" else ():
                interpret(branch.jaxpr, sources[1:], rule, no_source)
            found.append(name in _SUMS and combined == {"W"})
            return [combined] * len(equation.outvars)

        def no_source(*_: object) -> frozenset[str]:
            return frozenset()

        names = "gradient", *["state"] * len(self._types), "W"
        inputs = [*map(no_source, self._update.consts), *(frozenset([x]) for x in names)]
        interpret(self._update.jaxpr, inputs, rule, no_source)
        return any(found)

    def _first_leaves(self, W: Rows) -> list[Array]:
        leaves = zip(_with_finite_slopes(self._init, W.T), self._types.values(), strict=True)
        return [
            x if _is_key(x) else jnp.broadcast_to(x.astype(like.dtype), like.shape)
            for x, like in leaves
        ]

    def _read_weights(self) -> list[bool]:
        """For each leaf of the first state, whether it is computed from W."""
        inputs = [*[frozenset()] * len(self._init.consts), frozenset("W")]
        return list(map(bool, sources_of(self._init.jaxpr, inputs, [], lambda _: False)))

    def _with_present_settings(self, state: OptaxState, W: Rows) -> list[Array]:
        """The state's leaves, with the present model's settings in place of an earlier one's."""
        leaves, are_settings = self._unpacked(state), self._are_settings()
        if not any(are_settings):
            return leaves
        each = zip(leaves, self._first_leaves(W), are_settings, strict=True)
        return [first if is_setting else x for x, first, is_setting in each]

    def _are_settings(self) -> list[bool]:
        """For each leaf of the state, whether it only stores a setting, as `inject_hyperparams`
        does: no step changes it, and it is neither a random key nor made from the first weights.
        """
        names = list(self._types)
        inputs = [*[None] * len(self._update.consts), None, *names, None]
        _, *sources = _copied_inputs(self._update, inputs)
        return [
            source == name and not reads_weights and not name.endswith(KEY)
            for name, source, reads_weights in zip(
                names, sources, self._read_weights(), strict=True
            )
        ]

    def _schedule_free(self, leaves: list[PyTree]) -> PyTree:
        """The part of the state that belongs to a schedule-free learner, or None."""
        import optax

        def is_free(node: object) -> bool:
            return isinstance(node, optax.contrib.ScheduleFreeState)

        whole = self._structure.unflatten(leaves)
        return next(filter(is_free, jax.tree.leaves(whole, is_leaf=is_free)), None)

    def _packed(self, leaves: list[Array]) -> OptaxState:
        def pack(x: Array) -> Array:
            x = x.T if x.shape == self._layer.shape else x
            x = jax.random.key_data(x) if _is_typed_key(x) else x
            return x if x.dtype in (np.float32, np.float64) else x.astype(float)

        return dict(zip(self._types, map(pack, leaves), strict=True))

    def _unpacked(self, state: OptaxState) -> list[Array]:
        def unpack(x: Array, like: jax.ShapeDtypeStruct) -> Array:
            if _is_typed_key(like):
                return jax.random.wrap_key_data(x.astype(np.uint32))
            return (x.T if like.shape == self._layer.shape else x).astype(like.dtype)

        return [unpack(state[name], like) for name, like in self._types.items()]


def _trace_with_shapes(function: Callable[..., PyTree], *types: PyTree) -> tuple[Jaxpr, PyTree]:
    """The function's trace, and the shapes and dtypes of its results."""
    # A new lambda, since JAX remembers a function's trace.
    trace, results = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*types)
    return trace, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)


def _check_shapes(
    layer: jax.ShapeDtypeStruct, update: PyTree, state: PyTree, later: PyTree
) -> None:
    if getattr(update, "shape", None) != layer.shape:
        raise WrongShape(
            f"its update must have the shape of the gradient, but for {layer.shape} it has "
            f"{jax.tree.map(lambda x: x.shape, update)}. If it takes a gradient for each example "
            "of a batch, as dpsgd does, put optax.stateless(lambda g, _: g[None]) before it in an "
            "optax.chain"
        )
    if jax.tree.structure(later) != jax.tree.structure(state):
        raise WrongShape(
            f"its state must keep its structure, but changes from {jax.tree.structure(state)} to "
            f"{jax.tree.structure(later)}; let init give zeros for what comes later"
        )


def _name_leaves(state: PyTree) -> dict[str, jax.ShapeDtypeStruct]:
    """The leaves in their order, with names such as `1_mu`."""
    return {
        f"{i}_{KEY if _is_key(x) else jax.tree_util.keystr(path[-1:], simple=True)}": x
        for i, (path, x) in enumerate(jax.tree.leaves_with_path(state))
    }


def _is_key(x: Array | jax.ShapeDtypeStruct) -> bool:
    """Whether it is a random key, of the typed kind or as `jax.random.PRNGKey` makes it."""
    return _is_typed_key(x) or (x.dtype == np.uint32 and x.shape == (2,))


def _is_typed_key(x: Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _copied_inputs(trace: Jaxpr, inputs: list[str | None]) -> list[str | None]:
    """For each output, the name of the input that it copies on every branch, or else None."""

    def common(names: list[str | None]) -> str | None:
        return names[0] if len(set(names)) == 1 else None

    def rule(equation: JaxprEqn, names: list[str | None]) -> list[str | None]:
        name = operation(equation)
        if name == "jit":
            return interpret_call(equation, names, rule, lambda *_: None)
        if name == "cond":
            branches = [_copied_inputs(x, names[1:]) for x in equation.params["branches"]]
            return [common(list(each)) for each in zip(*branches, strict=True)]
        if name == "select_n":
            return [common(names[1:])]
        return names if name in ("convert_element_type", "copy") else [None] * len(equation.outvars)

    return interpret(trace.jaxpr, inputs, rule, lambda *_: None)


def _with_finite_slopes(trace: Jaxpr, *inputs: Array) -> list[Array]:
    """Evaluates the trace, with the slope 0 for a root at 0.

    A coordinate that has had no gradient yet, as in a constant column, has the second moment 0
    whatever the model's numbers are. The root's infinite slope would make every derivative NaN.
    """

    def rule(equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
        name, params = operation(equation), equation.params
        if name == "jit":
            return interpret_call(equation, inputs, rule)
        if name == "cond":
            branches = [functools.partial(_with_finite_slopes, x) for x in params["branches"]]
            return jax.lax.switch(inputs[0], branches, *inputs[1:])
        if name == "sqrt":
            return [jnp.where(inputs[0] < 0, jnp.nan, root(*inputs))]
        if name == "cbrt":
            is_zero = inputs[0] == 0
            return [jnp.where(is_zero, 0, jnp.cbrt(jnp.where(is_zero, 1, inputs[0])))]
        return bind(equation, *inputs)

    return list(map(jnp.asarray, interpret(trace.jaxpr, [*trace.consts, *inputs], rule)))
