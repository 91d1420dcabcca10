"""`critical`: the value of a field at which a plateau turns from unstable to stable, or back."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._base.checks import FINITE, all_hold, choice, interval_condition
from .._core import fields
from .._core.configured import expose_fields, is_valid
from .._core.fields import write
from .._core.functions import Name
from .._core.model import AbstractModel
from .._core.state import Start, show
from .._core.verbs import Prepared, verb
from .._jax.program import HostProgram
from .._jax.trees import select
from .._results.number import Number, value_only
from .._results.resolution import solve_at_confirmed_order
from .._results.starts import StartLike, single_start
from .._results.status import Status, first_of, nan_unless
from .._user_code.admission import admit_for_theory
from .escape import check_can_specialise
from .fixed_points import check_has_plateau, solve_fixed_point
from .size import WITH_JACOBIAN, check_size

Scalar = Float[Array, ""]

# The default ends of the search, for a field that cannot be zero and for one without a limit.
_ABOVE_ZERO, _HIGHEST = 1e-6, 1e3
# The first step is this share of η, since critical rates go with η. After it the steps double.
_FIRST_STEP, _LEAST_STEP = 1e-3, 1e-9
_OVERSHOOT = 1.01  # times the secant's zero, so that a step brackets the crossing
# The relative precision of the place where the plateau begins or ceases to exist.
_EDGE_WIDTH = 5e-3
_CLOSED = 1e-12  # a relative step below this is within the escape rate's own errors
_ZERO_RATE = 1e-9  # a larger rate at a closed bracket shows a jump of the plateau
_MOST_STEPS = 300  # doubling across the whole range takes 40


@value_only
@verb
def critical(
    model: AbstractModel,
    field: str = "delta",
    between: Sequence[ArrayLike | None] | None = None,
    *,
    start: StartLike = None,
    throw: bool = True,
) -> Prepared[Number]:
    """The smallest value of the field at which the plateau's escape rate crosses zero.

    `between=(low, high)` limits the search, which otherwise runs from 0 (10⁻⁶ for eta) to 1000.
    Without a crossing there is a `SolveError`, or NaN.

    >>> round(float(critical(jd.SCM(eta=0.5), "delta")), 8)
    0.02822496
    """
    check_size("critical", model, matrices=WITH_JACOBIAN)
    model = admit_for_theory(model, [str(field)])
    check_has_plateau(model)
    check_can_specialise(model)
    model.timeline.check_settles()
    model = expose_fields(model, [field])
    allowed = fields.range_at(model, choice("field", field, fields.scalar_paths(model)))
    low = _ABOVE_ZERO if field == "eta" or allowed.open_low else 0
    low, high = allowed.interval("between", between, low, min(allowed.high, _HIGHEST))
    start = single_start(model, start)

    def run() -> Number:
        ends = jnp.float64(low), jnp.float64(high)
        result = solve_at_confirmed_order(
            lambda model: _critical(model, field, start, *ends), model, start
        )
        searched = f"for {field} from {show(low)} to {show(high)}"
        advice = f"there is no crossing: the plateau's escape rate does not change sign {searched}"
        none = f"the model has no plateau {searched}, as when its teachers differ; try plateau"
        return result.raise_if_failed(
            throw, {Status.not_converged: advice, Status.invalid_input: none}
        )

    return Prepared(run)


@HostProgram
def _critical(model: AbstractModel, field: str, start: Start, low: Scalar, high: Scalar) -> Number:
    def escape_rate(model: AbstractModel, start: Start, value: Scalar) -> Scalar:
        return solve_fixed_point("plateau", write(model, {field: value}), start).escape_rate

    valid = is_valid(write(model, {field: low}))
    valid &= all_hold([interval_condition("between", low, high), FINITE.condition("between", high)])
    fixed_model, fixed_start, bottom, top = jax.lax.stop_gradient((model, start, low, high))
    first_step = jnp.maximum(
        0 if field == "eta" else _FIRST_STEP * fixed_model.at(jnp.inf).eta, _LEAST_STEP
    )
    found = _first_zero(
        functools.partial(escape_rate, fixed_model, fixed_start), bottom, top, first_step, valid
    )
    value = jax.lax.custom_root(
        functools.partial(escape_rate, model, start),
        found.here,
        solve=lambda _, value: value,
        # Where the plateau itself jumps, the rate changes sign without passing zero.
        tangent_solve=lambda linear, b: (
            b / linear(jnp.ones(())) * jnp.where(found.smooth, 1, jnp.nan)
        ),
    )
    code = first_of(
        (~valid | ~found.existed, Status.invalid_input), (~found.closed, Status.not_converged)
    )
    value = nan_unless(code == Status.ok, value, (model, start))
    arguments = {"field": Name(field), "between": (low, high), "start": start}
    return Number(model, code, value, "critical", arguments)


class _March(NamedTuple):
    """The state of the root search. `other` is the previous point, or a bracket's other end."""

    here: Scalar
    rate: Scalar
    other: Scalar
    other_rate: Scalar
    next: Scalar
    edge: Scalar  # a point ahead, beyond where the plateau begins or ceases to exist
    steps: Int[Array, ""]
    existed: Bool[Array, ""]  # whether there has been a plateau at any point

    @property
    def bracketed(self) -> Bool[Array, ""]:
        return jnp.sign(self.rate) * jnp.sign(self.other_rate) <= 0

    @property
    def closed(self) -> Bool[Array, ""]:
        return self.bracketed & (abs(self.next - self.here) <= _CLOSED * abs(self.here))

    @property
    def smooth(self) -> Bool[Array, ""]:
        return abs(self.rate) < _ZERO_RATE


def _first_zero(
    rate_at: Callable[[Scalar], Scalar], low: Scalar, high: Scalar, first_step: Scalar, go: Array
) -> _March:
    """Marches upwards until the sign changes, and closes in by the Illinois rule.

    A step ends just past the secant's zero, so it does not jump a narrow window of the other
    sign. Marching and closing in share one loop, so that the plateau is compiled once.
    """

    def step(old: _March) -> _March:
        x, rate = old.next, rate_at(old.next)
        # Without learning the rate is zero, which is no crossing.
        rate = jnp.where((x == low) & (rate == 0), jnp.nan, rate)
        same_side = old.bracketed & (jnp.sign(rate) == jnp.sign(old.rate))
        other, other_rate = select(same_side, (old.other, old.other_rate / 2), (old.here, old.rate))
        edge = jnp.where(x < old.edge, old.edge, jnp.inf)
        new = old._replace(here=x, rate=rate, other=other, other_rate=other_rate, next=x, edge=edge)
        # Where the plateau begins or ceases to exist, a crossing can hide just inside the edge.
        narrow = _EDGE_WIDTH * jnp.maximum(x, first_step)
        overshot = (jnp.isnan(rate) != jnp.isnan(old.rate)) & (x - old.here > narrow)
        new = select(overshot, old._replace(edge=x), new)

        x, room = new.here, new.edge - new.here
        secant = x - new.rate * (x - new.other) / (new.rate - new.other_rate)
        longest = jnp.minimum(jnp.maximum(2 * x, x + first_step), high)
        longest = jnp.minimum(longest, jnp.where(room > narrow / 2, x + room / 2, new.edge))
        ahead = jnp.where(secant > x, jnp.minimum(_OVERSHOOT * secant, longest), longest)
        new = new._replace(steps=old.steps + 1, existed=old.existed | ~jnp.isnan(rate))
        return new._replace(next=jnp.where(new.bracketed, secant, ahead))

    def goes_on(march: _March) -> Array:
        return (
            go
            & ~march.closed
            & (march.bracketed | ~(march.here >= high))
            & (march.steps < _MOST_STEPS)
        )

    nan = jnp.full((), jnp.nan)
    first = _March(
        here=nan,
        rate=nan,
        other=nan,
        other_rate=nan,
        next=low,
        edge=jnp.full((), jnp.inf),
        steps=jnp.zeros((), int),
        existed=jnp.array(False),
    )
    return jax.lax.while_loop(goes_on, step, first)
