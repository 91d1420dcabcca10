"""Which of a user's operations could make the flow jump along a curve, and what moves them."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import fields
from .._core.state import State
from .._core.step import Example
from .._core.timeline import value_at
from .._core.world import World
from .._jaxprs import CALLS, bind, called, propagate, within
from .reading import as_a_view, dynamics, is_built_in, observed, trial_example

# Their derivative leaves out the steps that they make.
_STEPPING = frozenset(
    """argmax argmin atan2 ceil eq floor ge gt le le_to lt lt_to ne rem round
    sign""".split()  # noqa: SIM905
)
# Those that can make a kink.
_BENDING = frozenset(
    """abs acos asin cbrt clamp cummax cummin max min pow reduce_max reduce_min sort sqrt
    top_k""".split()  # noqa: SIM905
)
# JAX's smooth functions that are made of such operations. The last is in the derivative of erf.
_SMOOTH = "softplus", "log_sigmoid", "logaddexp", "ndtr", "exp_neg_sq"
# Those that also vary between their steps, with what tells their branches apart.
_BRANCHES = {"rem": lambda x, y: jnp.trunc(x / y), "atan2": lambda y, x: (y < 0) & (x < 0)}

# The inputs of a trace that a value depends on: "alpha", "state", "label", "fields", or a number's
# index.
Sources = frozenset[Any]


class Suspects(NamedTuple):
    in_time: bool = False
    in_state: bool = False
    # The sum of the numbers on which the time of such a jump depends.
    movers: Any = 0.0
    # What those operations give at a state and an α. It changes where one of them steps.
    outcomes: Callable[[State, Any], Array] = lambda state, alpha: jnp.zeros(0)


def with_declared_at(model: Any, alpha: Any) -> Any:
    """The model in which the schedules that declare their jumps hold their values at that α."""
    schedules = {path: s for path, (s, _) in model.schedules().items() if hasattr(s, "jumps")}
    return fields.with_values(
        model, {path: jnp.asarray(s(alpha), float) for path, s in schedules.items()}
    )


def suspects(model: Any, state: State) -> Suspects:
    """For tracked states like this one. An operation that also reads an example's fields is left
    out: the average smooths it.
    """
    if is_built_in(model) and not with_declared_at(model, 0.0).schedules():
        return Suspects()

    def code(model: Any, state: State, example: Any, alpha: Any) -> Any:
        # `at` would also compare each value with its range, which is no jump.
        held = with_declared_at(model, 0.0)
        values = {path: value_at(s, alpha) for path, (s, _) in held.schedules().items()}
        now = fields.with_values(held, values).at(alpha)
        return dynamics(now, example, state, alpha)

    def views(state: State, alpha: Any) -> State:
        """One for each task. Any of them may reach a threshold in a user's code."""
        world = World.of(model.at(alpha))
        return world.each_task(lambda view, _: view, world.rows_of(state, world.layout.learning))

    example, state = trial_example(model), jax.tree.map(lambda x: x[0], views(state, 0.0))
    trace = jax.make_jaxpr(code)(model, state, example, 0.0)
    numbers = [*trace.consts, *jax.tree.leaves(model)]
    kinds = ["state"] * len(jax.tree.leaves(state)), Example("fields", "fields", "label", "fields")  # pyright: ignore[reportArgumentType]
    names = [*range(len(numbers)), *jax.tree.leaves(kinds), "alpha"]
    found: list[tuple[Any, Sources]] = []
    _sources(trace.jaxpr, [frozenset([name]) for name in names], found)
    steps = [sources for _, sources in found if "fields" not in sources]
    smoothed = {id(equation) for equation, sources in found if "fields" in sources}

    def outcomes(state: State, alpha: Any) -> Array:
        def of_cluster(view: State, label: Array) -> Array:
            inputs = jax.tree.leaves((numbers, view, example._replace(label=label), alpha))
            return _outcomes(trace.jaxpr, jax.lax.stop_gradient(inputs), smoothed)

        clusters = len(model.mixture().priors)
        every = jax.vmap(jax.vmap(of_cluster, (None, 0)), (0, None))
        labels = jnp.arange(clusters, dtype=example.label.dtype)
        return every(jax.lax.stop_gradient(views(state, alpha)), labels).ravel()

    in_state = any("state" in sources for sources in steps)
    in_time = frozenset().union(*(sources for sources in steps if "alpha" in sources))
    # When the state reaches a threshold depends on everything.
    movers = [x for i, x in enumerate(numbers) if in_state or i in in_time]
    total = sum(jnp.sum(x) for x in movers if jnp.issubdtype(jnp.result_type(x), jnp.floating))
    return Suspects(bool(in_time), in_state, total, outcomes)


def reads(function: Callable[[Array], Any], argument: Array) -> bool:
    """Whether any of the function's results is worked out from its argument."""
    jaxpr = jax.make_jaxpr(lambda x: function(x))(argument).jaxpr
    inputs = [*[frozenset()] * len(jaxpr.constvars), frozenset(["argument"])]
    return any(_sources(jaxpr, inputs, []))


def movers_of_jumps(schedule: Any) -> list[Any]:
    """The numbers that a function of α feeds into operations that can make it jump."""
    trace, found = jax.make_jaxpr(lambda alpha: value_at(schedule, alpha))(0.0), []
    inputs = [*(frozenset([i]) for i in range(len(trace.consts))), frozenset()]
    _sources(trace.jaxpr, inputs, found, skipped=_SMOOTH)
    return [x for i, x in enumerate(trace.consts) if any(i in sources for _, sources in found)]


def may_jump(jaxpr: Any, in_slope: bool) -> bool:
    """Whether any operation can change a value, or its slope, by more than the derivative says."""

    def is_noted(equation: Any) -> bool:
        can_jump = _is_rough if in_slope else _is_stepping
        return can_jump(equation) or equation.primitive.name == "stop_gradient"

    inputs, found = [frozenset()] * (len(jaxpr.constvars) + len(jaxpr.invars)), []
    _sources(jaxpr, inputs, found, is_noted, _SMOOTH)
    return bool(found)


class UseOfFields(NamedTuple):
    reads_b: bool
    is_smooth: bool  # whether none of its operations on them can make a jump or a kink


def use_of_fields(model: Any) -> UseOfFields:
    """By a learner's step, and by its loss if that is needed."""
    now = model.at(0.0)
    state, found = as_a_view(now, now.start()), []
    trace = jax.make_jaxpr(lambda example: observed(now, example, state, jnp.zeros(())))
    jaxpr = trace(trial_example(now)).jaxpr
    names = [*[()] * len(jaxpr.constvars), ["h"], ["b"], (), ["noise"]]
    outputs = _sources(jaxpr, list(map(frozenset, names)), found, _is_rough, _SMOOTH)
    return UseOfFields(any("b" in x for x in outputs), not any(sources for _, sources in found))


def _is_stepping(equation: Any) -> bool:
    if equation.primitive.name == "convert_element_type":
        old, new = equation.invars[0].aval.dtype, equation.params["new_dtype"]
        return jnp.issubdtype(old, jnp.floating) and not jnp.issubdtype(new, jnp.inexact)
    return equation.primitive.name in _STEPPING


def _is_rough(equation: Any) -> bool:
    return _is_stepping(equation) or equation.primitive.name in _BENDING


def _sources(
    jaxpr: Any,
    inputs: list[Sources],
    steps: list[Any],
    is_noted: Any = _is_stepping,
    skipped: Collection[str] = (),
) -> list[Sources]:
    """Those of the outputs. Each operation that `is_noted` is added to `steps`, with its own,
    unless it is within a function whose name is `skipped`.
    """

    def apply(equation: Any, sources: list[Sources]) -> list[Sources]:
        if equation.primitive.name in CALLS:
            inner, consts = called(equation)
            noted = [] if inner.debug_info.func_name.lstrip("_") in skipped else steps
            return _sources(inner, [frozenset()] * len(consts) + sources, noted, is_noted, skipped)
        outputs = [frozenset().union(*sources)] * len(equation.outvars)
        if any(map(is_noted, within(equation))):
            steps.extend((equation, sources) for sources in outputs[:1])
        return outputs

    return propagate(jaxpr, inputs, apply, literal=lambda _: frozenset())


def _outcomes(jaxpr: Any, inputs: list[Any], ignored: set[int]) -> Array:
    """What the stepping operations give, one after another."""
    seen = [jnp.zeros(0)]

    def apply(equation: Any, values: list[Any]) -> list[Any]:
        if (name := equation.primitive.name) in CALLS:
            inner, consts = called(equation)
            return propagate(inner, consts + values, apply)
        outputs = bind(equation, *values)
        if _is_stepping(equation) and id(equation) not in ignored:
            outcome = _BRANCHES[name](*values) if name in _BRANCHES else outputs[0]
            seen.append(jnp.ravel(outcome).astype(float))
        return outputs

    propagate(jaxpr, inputs, apply)
    return jnp.concatenate(seen)
