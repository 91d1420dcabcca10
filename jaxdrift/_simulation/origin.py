"""Converts any `start=` of runs to an `Origin`, and that to an engine's first carry.

No other file of the simulation tells the kinds of start apart.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._base.checks import all_hold, on_host, require
from .._core.bands import Layout, Tracked
from .._core.extras import complete_extras
from .._core.fields import with_fields, with_reading
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.state import EndOfRuns, RandomStart, State, realisable
from .._core.tracking import from_frame, has_lengths
from .._core.world import has_hidden_overlaps, layout_of
from .._jax.program import HostProgram, Program
from .._results.carries import Carry
from .._results.runs import Paused, RecordedStart, Runs
from .._results.starts import StartLike, check_lengths, check_same_shares, in_frame, resolve_start
from .._user_code.reading import last_reading
from . import random
from .engine import BEGIN_ANEW, AbstractEngine
from .overlap_step import frame_dofs, frame_normals, random_frame
from .random import Chi
from .segments import Switches
from .small_matrices import square_root

# What a user may pass as `start=`. The `start` of a continued result is a `Paused`.
type RunsStart = StartLike | RandomStart | Paused
# Positions among a job's runs, which count from 0 whatever its `first_run` is.
type Positions = Int[Array | np.ndarray, " runs"]


class Factored(eqx.Module):
    """An origin after the work that belongs on the host. The first axis is the runs."""

    arrays: object
    is_carry: bool = eqx.field(static=True, default=False)

    def realise(self, engine: AbstractEngine, model: AbstractModel, keys: random.Words) -> object:
        """The engine's carry at the start."""
        return self.arrays if self.is_carry else engine.realise(model, keys, self.arrays)


class Origin(eqx.Module):
    """Where runs begin. New runs have a `state`, and runs that go on have a `carry` in its place.

    The first axis of either is the runs, and has the length 1 if they all begin alike.
    """

    state: Tracked | None
    carry: Carry | None
    alpha: Float[Array | np.ndarray, ""]
    seed: Int[Array, ""]
    first_run: Int[Array, ""]
    # If it continues a result: the switches already made, in the form that `Switch.ahead` takes.
    made: Float[Array, "switches 2"] | None = None
    # For students in random directions, the χ variates that draw those. Then `state.R` is zero.
    random_lengths: Chi | None = None

    def typical_state(self, model: AbstractModel) -> State:
        """A state with the runs' extras, which decide whether the error takes a quadrature."""
        held, default = self.carry if self.state is None else self.state, model.start()
        assert held is not None
        return with_fields(default, extras=default.extras | held.extras)

    @property
    def is_shared(self) -> bool:
        """Whether all runs have the same factors."""
        return self.state is not None and len(self.state.Q) == 1 and self.random_lengths is None

    def select(self, runs: Positions) -> "Origin":
        """The origin of just these runs."""
        state, carry = jax.tree.map(
            lambda x: x[runs] if len(x) > 1 else x, (self.state, self.carry)
        )
        return dataclasses.replace(self, state=state, carry=carry)

    def keys(self, runs: Positions) -> random.Words:
        return random.run_keys(self.seed, self.first_run + runs)

    def factor(self, engine: AbstractEngine, model: AbstractModel, runs: Positions) -> Factored:
        """The engine's factors, for an origin that holds these runs or is the same for all.

        A plain call finds them on the host: a GPU's eigenvectors may have other signs, which would
        give other runs, and its solver fails on large batches.
        """
        if self.state is None:
            return Factored(self.carry, is_carry=True)
        if self.random_lengths is None:
            return Factored(_factor(engine, model, self.state))
        random_start = self.state.Q[0], self.random_lengths, self.seed, self.first_run + runs
        return Factored(_draw_and_factor(engine, model, *random_start))

    def is_valid(self, engine: AbstractEngine, model: AbstractModel) -> Bool[Array, "..."]:
        """Whether each run can begin here. `read_start` has raised for what was not traced."""
        if self.state is None:
            return all_hold(engine.carry_conditions(model, self.carry), batch_axes=1)
        return realisable(self.state) & has_lengths(model, self.state.Q)

    def opening_ranks(self, model: AbstractModel, N: int) -> Int[Array | np.ndarray, " switches"]:
        """The rank of each switch that is due before the first example, and −1 for any other."""
        if not model.switches:
            return np.zeros(0, int)
        return _opening_ranks(model, np.float64(N), self.alpha, self.made, self.state is None)


class Beginning(NamedTuple):
    """A checked `start=`."""

    recorded: RecordedStart  # for the result
    origin: Origin  # for the engine
    runs: int | None  # None unless it holds a start for each run


def inherited_options(start: RunsStart, has_table: bool) -> tuple[str, str]:
    """The defaults of `engine=` and `dtype=`, which are those of runs that go on."""
    if isinstance(start, Runs):
        if start.input_table and not has_table:
            raise ValueError(f"start has learnt from {start.input_table}; pass data= to go on")
        return start.engine, start.error.dtype.name
    return (start.engine, start.dtype) if isinstance(start, Paused) else ("auto", "float64")


def read_start(
    model: AbstractModel, engine: AbstractEngine, start: RunsStart, seed: object, first_run: object
) -> Beginning:
    """Checks `simulate`'s start. A seed or a first run of None is that of earlier runs, or 0."""
    if isinstance(start, Runs | Paused):
        return _go_on(model, engine, start, seed, first_run)
    return begin_anew(model, engine.N, start, seed, first_run)


def begin_anew(
    model: AbstractModel, N: int, start: StartLike | RandomStart, seed: object, first_run: object
) -> Beginning:
    """New runs from the overlaps of `start`. Without hidden ones, their orientation is random."""
    numbers = _seed_and_first_run(seed, first_run, defaults=(0, 0))
    if isinstance(start, RandomStart):
        K, frame = model.shape[0], layout_of(model).frame
        if start.Q.shape != (K, K):
            raise ValueError(f"start must have Q of shape {(K, K)}, got {start.Q.shape}")
        check_lengths(model, "start", start.Q)
        R: Any = np.zeros((K, frame))
        state = _with_axis_of_runs(Tracked.of(R, on_host(start.Q), {}))
        lengths = Chi.of(frame_dofs(K, frame, N), float, fixed_length=False)
        origin = Origin(state, None, np.zeros(()), *numbers, random_lengths=lengths)
        return Beginning(start, origin, runs=None)

    recorded, (seed, first_run) = resolve_start(model, start), numbers
    if isinstance(start, EndOfRuns) and start._seed is not None:
        seed = random.fresh_seed(seed, spent=start._seed)
    if has_hidden_overlaps(model) or optimizer_of(model).numbers:
        state = on_host(in_frame(model, recorded))
    else:  # this spares a plain model a compilation
        state = Tracked.of(*on_host((recorded.R, recorded.Q, recorded.extras)))
    state = state if recorded._hidden else state.merged()
    runs = len(recorded.Q) if recorded.Q.ndim == 3 else None
    state = state if runs else _with_axis_of_runs(state)
    return Beginning(
        recorded, Origin(state, None, recorded.alpha, seed, first_run, recorded.made), runs
    )


def _go_on(
    model: AbstractModel,
    engine: AbstractEngine,
    start: Runs | Paused,
    seed: object,
    first_run: object,
) -> Beginning:
    """Earlier runs, which go on unbroken."""
    numbers = _seed_and_first_run(seed, first_run, defaults=(start.seed, start.first_run))
    if isinstance(start, Runs):
        check_same_shares("start", model, start.hidden_overlaps)
        paused = dataclasses.replace(start.paused, made=start.made if model.switches else None)
    else:
        paused = start
    _check_continuation(model, engine, paused)

    def is_same_call() -> ArrayLike:
        # A `Paused` is the start of a result, and was resumed for that result's call already.
        return isinstance(start, Paused) or _is_call_of(start, model, *numbers)

    paused = dataclasses.replace(paused, carry=engine.resume(model, paused.carry, is_same_call))
    origin = Origin(None, paused.carry, paused.alpha, *numbers, paused.made)
    return Beginning(paused, origin, paused.runs)


def _seed_and_first_run(
    seed: object, first_run: object, defaults: tuple[ArrayLike, ArrayLike]
) -> tuple[Array, Array]:
    return (
        random.check_index("seed", defaults[0] if seed is None else seed),
        random.check_index("first_run", defaults[1] if first_run is None else first_run),
    )


def _check_continuation(model: AbstractModel, engine: AbstractEngine, start: Paused) -> None:
    must_match = {
        "N": (engine.N, start.N),
        "the model's (K, M)": (model.shape, start.shape),
        "engine": (engine.name, start.engine),
        "dtype": (engine.dtype.name, start.dtype),
    }
    for name, (new, old) in must_match.items():
        if old != new:
            raise ValueError(f"{name} must be {old} to go on from start, got {new}; {BEGIN_ANEW}")
    if (earlier := start.layout or Layout(*start.shape)) != layout_of(model):
        raise ValueError(
            f"start comes from a model with {earlier}, and cannot go on under one with "
            f"{layout_of(model)}. Pass State(R, Q) and a new seed to begin anew"
        )
    if start.carry is None:
        raise ValueError(
            f"start has no weights to go on from: use keep_weights=True, or {BEGIN_ANEW}"
        )
    require(engine.carry_conditions(model, start.carry))
    held = start.carry.extras
    if missing := {*model.start().extras, *optimizer_of(model).numbers} - held.keys():
        raise ValueError(f"start holds no {missing.pop()}, which this model trains; {BEGIN_ANEW}")
    K, M = model.shape
    like = State(np.zeros((start.runs, K, M)), np.zeros((start.runs, K, K)), **held)
    complete_extras(model, like, "start")  # which refuses other extras, and other shapes


def _is_call_of(runs: Runs, model: AbstractModel, seed: Array, first_run: Array) -> ArrayLike:
    """Whether the runs have this model's numbers and these random numbers."""
    new, structure = jax.tree.flatten((with_reading(model, None), seed, first_run))
    old, old_structure = jax.tree.flatten((runs.model, runs.seed, runs.first_run))
    # A callback to Python may compute something else by now.
    if structure != old_structure or last_reading(model).identities:
        return False
    return jnp.array(list(map(jnp.array_equal, new, old))).all()


def _with_axis_of_runs(state: Tracked) -> Tracked:
    return jax.tree.map(lambda x: x[None], state)


@HostProgram
def _factor(engine: AbstractEngine, model: AbstractModel, state: Tracked) -> object:
    return engine.factor(model, state)


@HostProgram
def _draw_and_factor(
    engine: AbstractEngine,
    model: AbstractModel,
    Q: Float[Array, "K K"],
    lengths: Chi,
    seed: Array,
    run_numbers: Int[Array, " runs"],
) -> object:
    """The factors of students with the overlaps Q, in other random directions for each run."""
    K, M = model.shape[0], layout_of(model).frame

    def draw_R(key: random.Words, root: Array) -> Array:
        key = random.subkey(key, random.DIRECTIONS)
        z = random.table(key, 0, 1, frame_normals(K, M), np.dtype(float))[0]
        return jnp.sum(root[:, None] * random_frame(z, K, M, lengths), axis=-1)

    R = jax.vmap(draw_R, (0, None))(random.run_keys(seed, run_numbers), square_root(Q))
    states = complete_extras(model, State(R, jnp.broadcast_to(Q, (len(R), K, K))))
    start = jax.vmap(lambda state: from_frame(model.at(0.0), state, 0.0).merged())(states)
    return engine.factor(model, start)


@Program
def _opening_ranks(
    model: AbstractModel, N: Array, alpha: Array, made: Array | None, goes_on: bool
) -> Array:
    switches, first = Switches.of(model, N), jnp.round(alpha * N)
    due = (switches.examples <= first) & switches.each.ahead(alpha, made)
    if not goes_on:
        return jnp.where(due, jax.vmap(switches.rank)(jnp.arange(len(due))), -1)
    if made is None:  # from a file of release 0.1.0, whose runs count as having made them all
        return jnp.full(len(due), -1)
    # A new switch must not reuse the random numbers of one that these runs have made.
    return jnp.where(due, jnp.sum(jnp.round(made[:, 0] * N) == first) + jnp.cumsum(due) - 1, -1)
