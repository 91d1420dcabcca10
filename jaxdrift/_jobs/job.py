"""A simulation's arguments, checked and gathered."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.checks import choice, flag, integer, is_traced, times
from .._base.host import check_memory
from .._base.input_table import TableNote, note_of
from .._core.bands import Tracked
from .._core.extras import completed
from .._core.fields import stamped
from .._core.layout import Layout
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.state import EndOfRuns, RandomStart, State, StateAt
from .._core.step import check_has_runs
from .._core.transformation import check_same_state
from .._core.world import has_hidden_overlaps, layout_of
from .._jax.trees import select
from .._results.carries import Leaps, Weights
from .._results.runs import Paused, Runs
from .._results.starts import check_lengths, check_same_shares, in_frame, resolve_start
from .._simulation import random
from .._simulation.engine import AbstractEngine
from .._simulation.limits import ENGINES, check_rates, choose_engine, float_type, keeps_division
from .._simulation.on_data import check_for_a_table, engine_for, without_spectrum
from .._simulation.segments import opening_ranks
from .._user_code.admission import checked, checked_for_theory
from .._user_code.contract import check_loss
from .._user_code.reading import code_number, is_traced_call, last_reading, read_anew
from . import devices
from .arguments import written


class Job(NamedTuple):
    engine: AbstractEngine
    model: AbstractModel
    seed: Any
    first_run: Any
    runs: int
    # `start` is the start as a result records it, and `origin` as the engine takes it. `origin` has
    # an axis of runs, whose length is 1 if they all start alike.
    start: Any
    origin: Any
    clock: Any  # the α at the start
    alphas: Any
    # The ranks of the switches that come before the first example: see `opening_ranks`.
    switch_ranks: Any
    keep_runs: bool
    keep_carry: bool
    data: TableNote | None = None
    test: TableNote | None = None

    @property
    def traced(self) -> bool:
        return is_traced_call(self.model, self)

    def arguments(self) -> dict[str, str]:
        """The arguments that decide the result, as a checkpoint stores them."""
        engine, names = self.engine, ("model", "alphas", "runs", "seed", "first_run", "start")
        return written(
            verb="simulate",
            **{name: getattr(self, name) for name in names},
            N=engine.N,
            data=self.data and str(self.data),
            test=self.test and str(self.test),
            engine=engine.name,
            dtype=engine.dtype.name,
            keep_runs=self.keep_runs,
            keep_weights=self.keep_carry and engine.name == "weights",
        )


def make_job(
    model: AbstractModel,
    alphas: Any,
    N: Any,
    runs: Any,
    seed: Any,
    engine: Any,
    dtype: Any,
    start: Any,
    first_run: Any,
    keep_weights: Any,
    keep_runs: Any,
    data: Any,
    test: Any,
) -> Job:
    if isinstance(start, Runs) and start.input_table and data is None:
        raise ValueError(f"start has learnt from {start.input_table}; pass data= to go on")
    is_leaping = engine == "diffusion" or getattr(start, "engine", None) == "diffusion"
    model = model if data is None else without_spectrum(model)
    model = checked_for_theory(model) if is_leaping else checked(model)
    check_has_runs(model)
    on_table, note = None, None
    if data is not None:
        if choice("engine", engine, ["auto", *ENGINES]) not in ("auto", "weights"):
            raise ValueError(f"data= needs engine='weights', got engine={engine!r}")
        check_for_a_table(model)
        check_loss(model, "data=")
        model = read_anew(model, with_loss=True)
        earlier = start.error.dtype if isinstance(start, Runs) else getattr(start, "dtype", float)
        on_table, note = engine_for(data, N, float_type(earlier if dtype is None else dtype), test)
        N, engine = on_table.N, "weights"
    elif test is not None:
        raise ValueError("test= needs data=: without a table, .error is that on new inputs already")
    elif N is None:
        raise TypeError("simulate needs N, the number of inputs, or else data")
    keep_runs = flag("keep_runs", keep_runs)
    if flag("keep_weights", keep_weights):
        if not keep_runs:
            raise ValueError("keep_weights=True needs keep_runs=True")
        if engine in ("overlaps", "diffusion"):
            raise ValueError(f"keep_weights=True needs engine='weights', got engine={engine!r}")
        engine = "weights" if engine == "auto" else engine

    spent = start._seed if isinstance(start, EndOfRuns) else None
    if isinstance(start, Runs):
        check_same_shares("start", model, start.hidden_overlaps)
        start = _paused(model, start, seed, first_run)
    if isinstance(start, Paused):
        if engine == "diffusion":  # which at a small N is the overlaps engine
            engine = choose_engine(model, engine, start.N, float).name
        _check_continuation(model, start, N, engine, dtype)
        engine, dtype, clock = start.engine, start.dtype, start.alpha
        old_seed, old_first, origin, batch = start.seed, start.first_run, start.carry, start.runs
    else:
        start = fresh_start(model, start)
        origin, clock = (
            fresh_origin(model, start),
            start.alpha if isinstance(start, StateAt) else 0.0,
        )
        old_seed, old_first = 0, 0
        batch = len(origin.Q) if origin.Q.ndim == 3 else None
    runs = integer("runs", (batch or 1) if runs is None else runs, 1)
    if batch not in (None, runs):
        raise ValueError(f"runs must be {batch}, the number of runs in start, got {runs}")
    seed = random.index("seed", old_seed if seed is None else seed)
    seed = seed if spent is None else random.unspent(seed, spent)
    first_run = random.index("first_run", old_first if first_run is None else first_run)
    stepper = choose_engine(model, engine, N, np.float64 if dtype is None else dtype)
    stepper, alphas = on_table or stepper, times(alphas, clock)
    model.timeline.check(clock, alphas[-1])
    check_rates(model, stepper, clock, alphas[-1])
    if not is_traced(alphas) and alphas[-1] * N > stepper.most_examples():
        raise ValueError(
            f"alphas[-1] * N must be at most {stepper.most_examples():.3g} examples, "
            f"got {alphas[-1]:g} * {N}"
        )

    if batch is None:
        origin = jax.tree.map(lambda x: x[None], origin)
    keep = keep_runs and (keep_weights or stepper.name != "weights")
    ranks = opening_ranks(model, stepper.N, start)
    job = Job(
        stepper, model, seed, first_run, runs, start, origin, clock, alphas, ranks, keep_runs, keep
    )
    test = None if test is None or is_traced(test) else note_of(test, "test")
    _check_size(job := job._replace(data=note, test=test))
    return job


def _paused(model: AbstractModel, runs: Runs, seed: Any, first_run: Any) -> Paused:
    """A leap that is under way goes on only with its own model and random numbers."""
    start = dataclasses.replace(runs.paused, made=runs.made if model.switches else None)
    if not isinstance(carry := start.carry, Leaps):
        return start
    pairs = zip(
        ("seed", "first_run"), (seed, first_run), (start.seed, start.first_run), strict=True
    )
    given = [(random.index(name, new), old) for name, new, old in pairs if new is not None]
    given.append((code_number(model), carry.code.max()))
    (ours, structure), (theirs, other) = map(jax.tree.flatten, (stamped(model, None), runs.model))
    is_same: Any = structure == other and list(map(np.shape, ours)) == list(map(np.shape, theirs))
    is_same &= not last_reading(model).identities
    for new, old in [*given, *zip(ours, theirs, strict=True)] if is_same else ():
        is_same &= jnp.array_equal(new, old)
    carry = select(is_same, carry, Leaps.begun(carry.now))
    return dataclasses.replace(start, carry=carry)


def tile_size(job: Job) -> int:
    """The runs in a tile. Each device has a power of two, so that few programs are compiled."""
    engine, model, runs = job.engine, job.model, job.runs
    widest, room = (2**22, 2**32) if engine.accelerator else (128, 2**20)
    fits = max(1, room // engine.footprint(model))
    each = -(-runs // devices.count())
    # Threads share the runs, as long as each has enough of them to be efficient.
    each = min(each, max(-(-each // devices.threads()), engine.narrowest(model)))
    width = min(widest, 1 << (fits.bit_length() - 1), 1 << (each - 1).bit_length())
    return width * devices.local_count()


def fresh_origin(model: AbstractModel, start: StateAt | RandomStart) -> Tracked | RandomStart:
    """The start as an engine takes it. Without hidden overlaps, its orientation is random."""
    if isinstance(start, RandomStart):
        return start
    if has_hidden_overlaps(model) or optimizer_of(model).numbers:
        origin = in_frame(model, start)
    else:  # this spares a plain model a compilation
        origin = Tracked.of(*_on_host((start.R, start.Q, start.extras)))
    return origin if start._hidden else _on_host(origin).merged()


def _on_host[Tree](tree: Tree) -> Tree:
    """Converts concrete arrays to NumPy's, since JAX would compile each small operation."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def fresh_start(model: AbstractModel, start: Any) -> StateAt | RandomStart:
    if not isinstance(start, RandomStart):
        return resolve_start(model, start)
    if start.Q.shape != (model.shape[0],) * 2:
        raise ValueError(f"start must have Q of shape {(model.shape[0],) * 2}, got {start.Q.shape}")
    check_lengths(model, "start", start.Q)
    return start


def _check_continuation(
    model: AbstractModel, start: Paused, N: Any, engine: Any, dtype: Any
) -> None:
    must_match = {
        "N": (N, start.N),
        "the model's (K, M)": (model.shape, start.shape),
        "engine": (start.engine if engine == "auto" else engine, start.engine),
        "dtype": (start.dtype if dtype is None else dtype, np.dtype(start.dtype)),
    }
    fresh = "pass start.final to begin anew from its order parameters, or State(R, Q) after a table"
    for name, (new, old) in must_match.items():
        if old != new:
            raise ValueError(f"{name} must be {old} to go on from start, got {new}; {fresh}")
    if (earlier := start.layout or Layout(*start.shape)) != layout_of(model):
        raise ValueError(
            f"start comes from a model with {earlier}, and cannot go on under one with "
            f"{layout_of(model)}. Pass State(R, Q) and a new seed to begin anew"
        )
    if start.carry is None:
        raise ValueError(f"start has no weights to go on from: use keep_weights=True, or {fresh}")
    if not is_traced(same := keeps_division(model, start.N, start.carry)) and not np.all(same):
        raise ValueError(f"start comes from a spectrum with other fractions; {fresh}")
    if isinstance(carry := start.carry, Weights):
        check_same_state(model, carry.W, carry.optax_state, fresh)
    held = carry.extras
    if missing := {*model.start().extras, *optimizer_of(model).numbers} - held.keys():
        raise ValueError(f"start holds no {missing.pop()}, which this model trains; {fresh}")
    K, M = model.shape
    like = State(np.zeros((start.runs, K, M)), np.zeros((start.runs, K, K)), **held)
    completed(model, like, "start")  # which refuses other extras, and other shapes


def _check_size(job: Job) -> None:
    T, traced = len(job.alphas), job.traced
    layout, engine, runs = layout_of(job.model), job.engine, job.runs
    numbers = layout.K * (layout.K + layout.teachers) + 4
    numbers += has_hidden_overlaps(job.model) * (layout.rows + layout.teachers + 1) * layout.frame
    numbers += layout.bands * (layout.tracked**2 + 3)
    numbers += (layout.rows > layout.K) * layout.rows**2
    numbers += layout.tasks * sum(x.size for x in job.model.start().extras.values())
    record, footprint = numbers * engine.dtype.itemsize, engine.footprint(job.model)
    # Each accelerator has a memory of its own, and works on its share of a tile.
    at_once = (
        devices.threads() * tile_size(job) // (devices.local_count() if engine.accelerator else 1)
    )
    # A result is held twice while it moves to the device.
    returned = 2 * (T * record + 16) * (runs if job.keep_runs or traced else 8)
    check_memory(
        f"{runs:,} runs at N = {engine.N:,} with {T:,} recorded times",
        returned
        + job.keep_carry * runs * footprint // 3
        + (runs if traced else at_once) * footprint,
        "record fewer times, pass keep_runs=False, or use the overlaps engine",
    )
