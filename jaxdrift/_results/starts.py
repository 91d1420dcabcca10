"""Checks a verb's `start=`, and converts it to a state with the time α at which it holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import Condition, array_module, is_known_true, is_traced, on_host, require
from .._core.bands import Layout, Tracked
from .._core.extras import complete_extras
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.state import (
    Hidden,
    RandomStart,
    Start,
    State,
    check_realisable,
    extra_conditions,
    plain_state,
    show,
    with_hidden,
)
from .._core.tracking import (
    check_fits,
    is_stuck,
    length_conditions,
    nearest_overlaps,
    same_shares,
    to_tracked,
)
from .._core.world import (
    World,
    drift_of,
    has_hidden_overlaps,
    has_spectrum,
    layout_of,
    mixes_frame,
    shares_of,
)
from .._jax.products import gram
from .._jax.program import HostProgram
from .._user_code.symmetry import starts_too_symmetric
from .curve import Curve
from .final_motion import Attractor
from .fixed_point import FixedPoint
from .runs import Runs

_ALIKE = 1e-13  # overlaps that differ by less than this share of the largest are equal by symmetry
_LEANING = 1e-5  # the asymmetry that a start is given: that of the paper's start for the SCM
_AT_RANDOM = 0.1  # the share of it that follows no pattern, so that no symmetry at all remains

# What a user may pass as `start=` to a verb of the theory. None is the learner's default start.
type StartLike = State | Curve | Runs | FixedPoint | Attractor | None


def single_start(model: AbstractModel, start: StartLike) -> Start:
    found = start_of_flow(model, start)
    if found.R.ndim > 2:
        raise ValueError(f"start must be one State, got a batch of {len(found.R)}; use jax.vmap")
    return found


def start_of_flow(model: AbstractModel, start: StartLike, name: str = "start") -> Start:
    """`resolve_start` for the theory, which needs the flow from there to be unique."""
    found = resolve_start(model, start, name)
    if start is None:
        if is_traced(leans := starts_too_symmetric(model)) or leans:
            found = _break_symmetry(model, found, jnp.asarray(leans, bool))
        if callable(model.teacher_overlaps):  # teachers that begin equal hide R's asymmetry
            found = with_fields(found, first_R=jnp.tile(model.start().R, layout_of(model).tasks))
    elif isinstance(start, Curve) or (isinstance(start, FixedPoint) and start.verb == "asymptote"):
        first = start.start.R if start.start.first_R is None else start.start.first_R
        found = with_fields(found, first_R=first if first.shape == found.R.shape[-2:] else None)
    if drift_of(model).reacts and is_known_true(_is_stuck(model, found)):
        raise ValueError(
            f"the error has no gradient at {name} = {found.state}, so the adversary has no "
            "direction and the flow is not unique; begin a little away from there"
        )
    return found


def resolve_start(model: AbstractModel, start: StartLike, name: str = "start") -> Start:
    """The checked state, or batch of states, with the α at which it holds."""
    if start is not None:
        return _checked_start(model, _with_clock(model, start, name), name)
    if has_hidden_overlaps(model):
        name = "the default start, which this world needs you to replace"
        return _checked_start(model, Start(_default_start(model), 0.0), name)
    default = model.start()
    check_lengths(model, "the default start", default.Q)
    return Start(default, 0.0)


def _checked_start(model: AbstractModel, start: Start, name: str) -> Start:
    """The start in float64, with all its extras, and in the form that the model's world needs."""
    R, Q, layout = start.R, start.Q, layout_of(model)
    if R.ndim > 3 or not R.size or Q.shape != (*R.shape[:-1], R.shape[-2]):
        raise ValueError(
            f"{name} must have R of shape {(layout.K, layout.teachers)} and Q of shape "
            f"{(layout.K, layout.K)} for this model, or one more axis for a batch, got {R.shape} "
            f"and {Q.shape}"
        )
    check_fits(name, start, layout)
    require(extra_conditions(name, start))
    start = jax.tree.map(lambda x: x.astype(float), start)
    start = with_fields(start, extras=complete_extras(model, start.state, name).extras)
    check_lengths(model, name, Q)
    _check_pace(model, name, start)
    if has_hidden_overlaps(model):
        _check_in_world(name, model, start)
        return start
    start = start if start._hidden is None else start.with_state(_in_plain_world(model, start))
    check_realisable(name, start.R, start.Q)
    return start


def check_lengths(model: AbstractModel, name: str, Q: Array) -> None:
    require(length_conditions(model, name, on_host(Q)))


def _check_pace(model: AbstractModel, name: str, start: Start) -> None:
    numbers = {k: x for k, x in start.extras.items() if k in optimizer_of(model).numbers}
    if not numbers:
        return
    pace = on_host(optimizer_of(model.at(start.alpha)).pace(numbers))

    def explain() -> str:
        held = ", ".join(f"{k} = {show(x)}" for k, x in numbers.items())
        return f"{model.optimizer} has no rate for {name}, which holds {held}"

    require([Condition(~array_module(pace).isnan(pace), explain)])


def _with_clock(model: AbstractModel, start: StartLike, name: str) -> Start:
    if getattr(start.final if isinstance(start, Runs) else start, "_on_data", False):
        raise ValueError(
            f"{name} is the end of runs on a table, whose R and Q do not say how the students lie "
            "among its directions, so the error would jump. To go on, simulate with "
            "keep_weights=True, and then pass start=runs and the table. State(R, Q) "
            "begins anew from the overlaps alone"
        )
    if isinstance(start, Curve | Runs | FixedPoint | Attractor):
        state = start.final if isinstance(start, Curve | Runs) else start.state
        if state._hidden is None and has_hidden_overlaps(model):  # its teachers were its frame
            batch, M = state.R.shape[:-2], state.R.shape[-1]
            plain = jnp.broadcast_to(jnp.eye(M), (*batch, M, M)), jnp.ones((*batch, 1))
            state = with_hidden(
                state, Hidden(state.R, plain[0], plain[1], Layout(*start.model.shape))
            )
        if isinstance(start, FixedPoint):
            return Start(state, 0.0)
        if isinstance(start, Attractor):
            return Start(state, start.time)
        return Start(state, start.alpha[..., -1], start.made if model.switches else None)
    if isinstance(start, RandomStart):
        raise TypeError(
            f"{name} cannot be a RandomStart here: it is for simulate. For N → ∞ it is "
            "State(R=0, Q), whose exact symmetry only a finite N breaks"
        )
    if not isinstance(start, State):
        raise TypeError(f"{name} must be a State, a Curve or Runs, got {start!r}")
    return start if isinstance(start, Start) else Start(start, 0.0)


def check_same_shares(name: str, model: AbstractModel, hidden: Hidden | None) -> None:
    if not (hidden and hidden.shares and has_spectrum(model)):
        return
    old, new = hidden.shares, shares_of(model.at(0.0))
    if is_traced(old, new) or old.fractions.shape[-1] != len(new.fractions):
        return
    alive = np.isfinite(np.asarray(old.fractions)).all(axis=-1)
    if not same_shares(jax.tree.map(lambda x: np.asarray(x)[alive], old), new):
        raise ValueError(
            f"{name} comes from a spectrum with other fractions or another teacher, and can go on "
            "only under other variances. Pass State(R, Q) to begin from its visible overlaps alone"
        )


def _check_in_world(name: str, model: AbstractModel, start: Start) -> None:
    if is_traced(found := in_frame(model, start)):
        return
    check_same_shares(name, model, start._hidden)
    found = jax.tree.map(np.asarray, found)
    R, Q, in_world = map(np.asarray, (start.R, start.Q, found.R))
    if np.isfinite(R).all() and np.isfinite(Q).all() and np.isnan(in_world).any():
        raise ValueError(
            f"no vectors have the overlaps of {name}: some teachers are combinations of others, "
            f"and R must agree with that, got R = {show(start.R)}"
        )
    rest = (
        "Q - R T⁻¹ Rᵀ, with T the overlaps among all teachers,"
        if mixes_frame(model)
        else "Q - R Rᵀ"
    )
    check_realisable(name, found.R, found.Q, rest)


def _in_plain_world(model: AbstractModel, start: Start) -> State:
    """Converts a start with hidden overlaps for a model that tracks only R and Q."""
    found = in_frame(model, start)
    return State(found.R, found.Q, **found.extras)


@HostProgram
def in_frame(model: AbstractModel, start: Start) -> Tracked:
    """The start, or batch of starts, as a `Tracked` state."""
    one = functools.partial(to_tracked, model, alpha=start.alpha)
    return (one if start.R.ndim == 2 else jax.vmap(one))(start.state)


@HostProgram
def _default_start(model: AbstractModel) -> State:
    """The learner's default start, with its R for each task as nearly as the teachers allow."""
    single, world = plain_state(model.start()), World.of(model.at(0.0))
    state = with_fields(single, R=jnp.tile(single.R, world.layout.tasks))
    R, misses = nearest_overlaps(state, world.teachers)
    return with_fields(state, R=jnp.where(misses, R @ world.teachers.T, state.R))


@HostProgram
def _break_symmetry(model: AbstractModel, start: Start, leans: Array) -> Start:
    """If `leans` is true, perturbs the start so that no symmetry remains among its overlaps R.

    Overlaps that the flow treats alike move by about 10⁻⁵ and keep their mean. So the error
    changes only at second order, until the curve comes to a saddle.
    """
    now = with_fields(jax.lax.stop_gradient(model).at(0.0), optimizer=None)
    state = jax.lax.stop_gradient(start.state)
    alike = True
    for x in state.R.ravel(), now.flow(state).R.ravel():
        alike &= abs(x[:, None] - x) <= _ALIKE * jnp.max(abs(x))
    # The students lean towards the teachers in turn, and a little at random.
    (K, M), tasks = model.shape, layout_of(model).tasks
    in_turn = np.tile((np.arange(K)[:, None] - np.arange(M)) % min(K, M) == 0, tasks).ravel()
    pattern = in_turn + _AT_RANDOM * np.sin(np.arange(1, len(in_turn) + 1) ** 2)
    lean = _LEANING * leans * (pattern - jnp.sum(alike * pattern, axis=1) / jnp.sum(alike, axis=1))
    return with_fields(
        start, R=start.R + lean.reshape(state.R.shape) @ gram(World.of(now).teachers)
    )


@HostProgram
def _is_stuck(model: AbstractModel, start: Start) -> Array:
    def one(state: Tracked) -> Array:
        return is_stuck(model, state, start.alpha)

    states = in_frame(model, start)
    return jnp.any((one if start.R.ndim == 2 else jax.vmap(one))(states))
