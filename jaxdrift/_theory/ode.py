"""Solves one differential equation with Diffrax, in steps that also suit its derivatives.

JAX takes a derivative through the steps of a solve. If those are sized by the state alone, they are
too long for its tangent wherever a mode of the state is at rest or is kept at zero by a symmetry,
and the tangent blows up. So a solve that is being differentiated takes two passes:

1. A pilot, which has no derivatives, solves for the state and for a *probe*: the tangent in one
   generic direction of all the numbers that vary (`probe.py`). Its steps resolve both.
2. The state alone is solved again along the pilot's steps (`step_plan.py`), and JAX differentiates
   that, in either mode and to any order.

`follow` in `path.py` brings the probe in, by one `jax.jvp` of all its work. That meets the rule
`_solve_for_derivatives` here, and leaves an ordinary program. Any other solve takes one pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, Bool, Float, PyTree

from .._jax.derivatives import stop_gradients, with_classic_custom_jvp
from .chart import Chart, Point
from .probe import Probed, Rates, finite_or_generic
from .solvers import Solver
from .step_control import Control, Unknowns
from .step_plan import PlannedSteps, Planner
from .twins import Twins, share_rates, still_twins

Scalar = Float[Array, ""]
# A function of u and the point that ends a solve: by being true, or by crossing zero.
Stop = Callable[[Scalar, Point], Array]

# A tangent has rounding errors of 10⁻¹⁶ of its largest entry. Beyond this many times the state's
# size, they exceed the accuracy of a derivative that does not grow with it.
_SWAMPING = 1e9
_CROSSING = 1e-13  # the relative and the absolute tolerance of a crossing, just above rounding


class Equation(NamedTuple):
    """An initial value problem in the solver's time u, from 0 to `length`.

    Its functions are pytrees of the arrays that they close over, from `filter_closure_convert`.
    """

    rates: Rates
    chart: Chart
    twins: Twins
    length: Scalar
    record_times: Float[Array, " T"]
    stops: tuple[Stop, ...]
    finds_crossing: bool
    control: Control
    solver: Solver


class Solution(NamedTuple):
    records: Unknowns
    # At each record, whether the probe is so large that its rounding errors swamp any derivative of
    # ordinary size.
    are_swamped: Bool[Array, " T"]
    # Where the solve has ended. These two have no derivatives.
    end: Scalar
    last: Point
    stopped_by: Bool[Array, " stops"]
    is_complete: Bool[Array, ""]
    # Whether the flow has made a jump that the model does not declare: in α, and in the state.
    jumped: Bool[Array, "2"]
    # Whether the probe has grown so far that it was held still, and has sized no steps since.
    has_lost_probe: Bool[Array, ""]


@eqx.filter_custom_jvp
def solve(equation: Equation, first: Unknowns) -> Solution:
    """Solves the equation from `first`, which has no probe."""
    found = _diffeqsolve(equation, _StateAlone.of(equation), equation.control, first)
    return _read_solution(found, found.controller_state)


@solve.def_jvp
def _solve_for_derivatives(
    primals: tuple[Equation, Unknowns], tangents: tuple[Equation, Unknowns]
) -> tuple[Solution, Solution]:
    """The solution, and its probe as the tangent. The steps depend on the tangents, so this rule is
    not linear in them, and serves only the `jvp` of `follow`.
    """
    equation, first = primals
    pilot, planned, lasting_twins = _solve_pilot(*stop_gradients((primals, tangents)))
    second_pass = equation._replace(stops=(), length=jnp.where(pilot.is_complete, pilot.end, 0))
    found = _diffeqsolve(second_pass, _StateAlone.of(equation, lasting_twins), planned, first)
    assert found.ys is not None
    is_complete = pilot.is_complete & (found.result == diffrax.RESULTS.successful)
    solution = pilot._replace(records=found.ys[0], is_complete=is_complete)
    no_changes = jax.tree.map(lambda _: None, solution)
    return solution, no_changes._replace(records=Unknowns(*pilot.records.probe))


def _solve_pilot(
    primals: tuple[Equation, Unknowns], tangents: tuple[Equation, Unknowns]
) -> tuple[Solution, PlannedSteps, Twins]:
    """The solution with its probe, its steps, and the twins whose probes have stayed equal too."""
    (equation, first), (of_equation, of_first) = primals, tangents
    probe = jax.tree.map(finite_or_generic, first[:2], of_first[:2])
    chart, control, solver = equation.chart, equation.control, equation.solver
    rates = Probed(
        equation.rates, of_equation.rates, chart, equation.twins, control, solver.is_stiff
    )
    planner = Planner.around(control, chart, equation.twins, equation.length)
    # This adjoint is a plain loop, which compiles fastest.
    equation = equation._replace(solver=eqx.tree_at(lambda x: x.adjoint, solver, _PLAIN_LOOP))
    found = _diffeqsolve(equation, rates, planner, first._replace(probe=probe))
    assert found.ys is not None and found.controller_state is not None
    memory, plan, twins = found.controller_state
    records, last = found.ys
    size, probe_size = (jnp.max(abs(x), axis=1) for x in (records.point, records.probe[0]))
    pilot = _read_solution(found, memory)._replace(
        are_swamped=probe_size > _SWAMPING * (1 + size),
        has_lost_probe=control.probe_share(last) > 1,
    )
    return pilot, PlannedSteps.around(control, plan), twins


class _StateAlone(eqx.Module):
    """The rates of the point and the rider, with the symmetries of the start kept."""

    rates: Rates
    chart: Chart
    twins: Twins
    # The twins that stay so under every change that is being made, if any is. They share their
    # rates' derivatives too, since on a saddle the rounding errors of those would grow.
    lasting_twins: Twins | None

    @classmethod
    def of(cls, equation: Equation, lasting_twins: Twins | None = None) -> "_StateAlone":
        return cls(equation.rates, equation.chart, equation.twins, lasting_twins)

    def __call__(self, u: Scalar, y: Unknowns) -> Unknowns:
        slope, of_rider, noise = self.rates(u, y.point, y.rider)
        value, noise = jax.lax.stop_gradient((slope, noise))
        shared = share_rates(self.chart, still_twins(self.chart, self.twins, value, noise), value)
        if self.lasting_twins is None:
            return Unknowns(slope + (shared - value), of_rider)
        only_derivative = share_rates(self.chart, self.lasting_twins, slope - value)
        return Unknowns(shared + only_derivative, of_rider)


class _Event(eqx.Module):
    """One of `Equation.stops`, with the arguments that Diffrax passes to an event."""

    stop: Stop

    def __call__(self, t: Scalar, y: Unknowns, args: object, **_: object) -> Array:
        return self.stop(jnp.asarray(t, float), y.point)


class _Unchecked(diffrax.AbstractAdjoint):
    """Diffrax checks the times of the records in a callback to Python, and a program that has one
    cannot be stored. Ours are right by construction, so this hands them to the solver's loop
    directly. The check then has no effect, and JAX drops it.
    """

    adjoint: diffrax.AbstractAdjoint
    times: Array

    def loop(self, *, saveat: diffrax.SaveAt, **rest: PyTree) -> PyTree:  # pyright: ignore[reportIncompatibleMethodOverride]
        saveat = eqx.tree_at(lambda x: x.subs[0].ts, saveat, self.times)
        return self.adjoint.loop(saveat=saveat, **rest)


_PLAIN_LOOP = diffrax.ForwardMode()


def _diffeqsolve(
    equation: Equation,
    rates: Callable[[Scalar, Unknowns], Unknowns],
    controller: diffrax.AbstractStepSizeController,
    first: Unknowns,
) -> diffrax.Solution:
    solver, times = equation.solver, equation.record_times
    root_finder = optimistix.Newton(_CROSSING, _CROSSING) if equation.finds_crossing else None
    stops = tuple(map(_Event, equation.stops))
    return with_classic_custom_jvp()(diffrax.diffeqsolve)(
        diffrax.ODETerm(lambda u, y, rates: rates(jnp.asarray(u, float), y)),
        solver.method,
        0.0,
        equation.length,
        None,
        first,
        rates,
        saveat=diffrax.SaveAt(
            subs=[diffrax.SubSaveAt(ts=times), diffrax.SubSaveAt(t1=True)], controller_state=True
        ),
        stepsize_controller=controller,
        event=diffrax.Event(stops, root_finder) if stops else None,
        adjoint=_Unchecked(solver.adjoint, times),
        max_steps=solver.max_steps,
        throw=False,
    )


def _read_solution(found: diffrax.Solution, memory: object) -> Solution:
    """What a solve with events has found. `memory` is the last state of its `Control`."""
    assert found.ts is not None and found.ys is not None and found.event_mask is not None
    return Solution(
        records=found.ys[0],
        are_swamped=jnp.zeros(len(found.ts[0]), bool),
        end=found.ts[1][0],
        last=found.ys[1].point[0],
        stopped_by=jnp.stack(found.event_mask),
        is_complete=jnp.asarray(found.result == diffrax.RESULTS.successful),
        jumped=getattr(memory, "jumped", jnp.zeros(2, bool)),
        has_lost_probe=jnp.array(False),
    )
