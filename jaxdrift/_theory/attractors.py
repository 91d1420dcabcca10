"""`attractor`: where the flow ends, if that need not be a point."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from .._base.checks import known_any, on_host
from .._base.host import compiler_options, is_accelerated
from .._base.progress import progress_bar
from .._core.configured import is_valid
from .._core.model import AbstractModel
from .._core.state import Start, State, plain_state
from .._core.tracking import can_start, public_state
from .._core.verbs import Prepared, verb
from .._core.world import World
from .._jax.derivatives import without_derivative
from .._jax.program import HostProgram
from .._jax.trees import select
from .._results.base import IF_TOO_COARSE, Judged
from .._results.final_motion import Attractor
from .._results.fixed_point import FixedPoint
from .._results.resolution import solve_at_confirmed_order
from .._results.starts import StartLike, single_start
from .._results.status import Status, first_of, nan_unless
from .._user_code.admission import admit_for_theory
from . import curves
from .chart import Chart
from .fixed_points import follow_to_last_change, solve_fixed_point
from .size import WITH_JACOBIAN, check_size
from .solvers import Solver
from .watching import Watched, describe_rest, periods_of, watch

# Two means over a chaotic motion agree if they lie within this many standard errors.
_AGREE = 4

_ADVICE = curves.ADVICE | {
    Status.inaccurate: (
        "either its cycle holds over 200 periods of its fastest schedule, which you might replace "
        f"by its mean. Or else {IF_TOO_COARSE}"
    ),
    Status.not_converged: (
        "the motion was still changing when the time for it ran out, as very near a bifurcation or "
        "where the students grow like log α; look at it with integrate"
    ),
}


@verb
def attractor(
    model: AbstractModel,
    *,
    start: StartLike = None,
    throw: bool = True,
    progress: bool | None = None,
) -> Prepared[Attractor]:
    """Where the flow from `start` ends: at a point, on a cycle, on a torus or in chaos.

    The model may have periodic schedules. A point is the `asymptote`, and has its derivatives.
    Those of any other kind are NaN.

    >>> end = attractor(jd.LVQ(eta=1, delta=0.1, prior=jd.schedules.periodic(0.5, 0.3, 50)))
    >>> end.kind, float(end.period), round(float(end.error), 5)
    ('cycle', 50.0, 0.19851)
    """
    check_size("attractor", model, matrices=WITH_JACOBIAN)
    model = admit_for_theory(model)
    model.timeline.check_repeats()
    start = single_start(model, start)

    def compare(coarse: Attractor, _: AbstractModel, finer: AbstractModel) -> tuple[Judged, Judged]:
        fine = _solve(jax.lax.stop_gradient(finer), start)
        doubt = _AGREE * jnp.hypot(coarse.error_stderr, fine.error_stderr)
        error = jnp.where(abs(fine.error - coarse.error) < doubt, coarse.error, fine.error)
        old = {"error": coarse.error, "kind": coarse.motion * 1.0, "period": coarse.period}
        return old, {"error": error, "kind": fine.motion * 1.0, "period": fine.period}

    def run() -> Attractor:
        with progress_bar("watching the flow", None, progress, by_itself=True):
            solve = functools.partial(_solve, start=start)
            result = solve_at_confirmed_order(solve, model, start, compare)
        return result.raise_if_failed(throw, _ADVICE)

    return Prepared(run)


def _solve(model: AbstractModel, start: Start) -> Attractor:
    """A plain call compiles the long watch only if the flow has no asymptote."""
    point = None if periods_of(model) else solve_fixed_point("asymptote", model, start)
    may_move = point is None or known_any(_keeps_moving(on_host(point.code))) is not False
    return Attractor(model=model, start=start, **_find(model, start, point, may_move))


def _keeps_moving(code: Array) -> Array:
    return (code == Status.oscillates.value) | (code == Status.not_converged.value)


@functools.partial(HostProgram, options=compiler_options)
def _find(
    model: AbstractModel, start: Start, point: FixedPoint | None, may_move: bool
) -> dict[str, Any]:
    """The findings of an `Attractor`, from the asymptote if there is one."""
    inputs, candidates = (model, start.state), []
    if point is not None:
        rest = describe_rest(point.error, point.eigenvalues[0].real, jnp.zeros(0), start.alpha)
        candidates.append(_findings(rest._replace(code=point.code), plain_state(point.state)))
    if may_move:
        go = jnp.array(True) if point is None else _keeps_moving(point.code)
        one = _watch_from if is_accelerated() else sequential_vmap(_watch_from)
        watched = one(*jax.lax.stop_gradient((model, start, go)))
        found = select(go, watched, candidates[0]) if candidates else watched
        # A mean over a motion has no derivative here, and must not seem to have the derivative 0.
        mark = without_derivative(go, sum(map(jnp.sum, jax.tree.leaves(inputs))))
        found |= jax.tree.map(lambda x: x + mark, {k: found[k] for k in Attractor.answers})
    else:
        found = candidates[0]
    answers = {name: found[name] for name in Attractor.answers}
    return found | nan_unless(found["code"] == Status.ok, answers, inputs)


def _watch_from(model: AbstractModel, start: Start, go: Array) -> dict[str, Any]:
    chart, time, code = Chart.of(model, start), start.alpha, first_of()
    if model.timeline:
        state, time, code = follow_to_last_change(chart, model, start, Solver())
        x, model = chart.point(state), model if periods_of(model) else model.at(jnp.inf)
    else:
        x = chart.start(model, start.state, time)
    is_allowed = is_valid(model) & can_start(model, start.state, start.alpha)
    code = first_of((~is_allowed, Status.invalid_input), otherwise=code)
    found = watch(model, chart, x, time, go & (code == Status.ok))
    found = found._replace(code=first_of((code != Status.ok, code), otherwise=found.code))
    return _findings(found, public_state(World.of(model.at(found.time)), chart.state(found.x)))


def _findings(found: Watched, state: State) -> dict[str, Any]:
    return {name: x for name, x in found._asdict().items() if name != "x"} | {"state": state}
