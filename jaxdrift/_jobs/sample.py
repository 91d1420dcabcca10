"""The verb that returns a stream of drifting examples, for other software to learn from."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike

from .._base.checks import Condition, all_hold, integer, require, time_conditions, times
from .._base.host import check_memory
from .._core.configured import is_valid
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.moves import apply_coefficients
from .._core.state import RandomStart
from .._core.verbs import Prepared, verb
from .._core.world import World, drift_of, layout_of
from .._jax.program import Program
from .._results.carries import Weights
from .._results.runs import Stream
from .._results.starts import StartLike
from .._results.status import Status, first_of
from .._simulation import random
from .._simulation.coordinates import Placement
from .._simulation.limits import check_rates, float_type, rate_conditions
from .._simulation.on_data import check_for_a_table, table_engine, without_spectrum
from .._simulation.origin import Origin, begin_anew
from .._simulation.segments import Switches
from .._simulation.weights import WeightsEngine
from .._user_code.admission import admit_model

_ONE_START = "start must be one State or a RandomStart: a stream begins at α = 0"


@verb
def sample(
    model: AbstractModel,
    *,
    N: int | None = None,
    examples: int,
    seed: ArrayLike = 0,
    alphas: npt.ArrayLike | None = None,
    start: StartLike | RandomStart = None,
    data: npt.ArrayLike | None = None,
) -> Prepared[Stream]:
    """Inputs and their targets, from teachers that drift before each example.

    They are the data that run 0 of `simulate(..., engine="weights")` learns from with this seed,
    `start` and `data`. The stream has that run's first students `W`, and its `teachers` after
    round(αN) examples for each of `alphas`, so that other software can be scored on it.

    LVQ's targets are the labels 0 and 1; the SCM's include the label noise. An adversary flees
    from the students of that run.

    >>> sample(jd.LVQ(eta=1, delta=1), N=200, examples=300, alphas=[0, 1]).teachers.shape
    (2, 2, 200)
    """
    model = admit_model(model if data is None else without_spectrum(model))
    layout, dtype, note = layout_of(model), float_type(jnp.result_type(float)), None
    if data is not None:
        check_for_a_table(model)
        engine, note = table_engine(data, N, dtype)
    elif N is None:
        raise TypeError("sample needs N, the number of inputs, or else data")
    else:
        engine = WeightsEngine(integer("N", N, 1), dtype)
    needs_students = drift_of(model).reacts or start is not None
    N = integer("N", engine.N, layout.tracked if needs_students else layout.frame)
    examples, seed = integer("examples", examples, 1), random.check_index("seed", seed)
    origin = _origin(model, N, start, seed, needs_students) if layout.tracked <= N else None
    seed = seed if origin is None else origin.seed
    record_at = None if alphas is None else times(alphas, 0.0)
    require(_time_conditions(origin, record_at, N, examples))
    model.timeline.check(0, examples / N)
    check_rates(model, engine, 0, examples / N)
    records = 0 if record_at is None else len(record_at)
    vectors = examples + records * (layout.frame + layout.teachers)
    check_memory(
        f"{examples:,} examples at N = {N:,}",
        np.float64().itemsize * vectors * N + engine.footprint(model),
        "ask for fewer",
    )

    def run() -> Stream:
        stream = _sample(engine.for_any_N(model), model, origin, examples, seed, record_at)
        return with_fields(stream, input_table=note)

    return Prepared(run)


def _origin(
    model: AbstractModel, N: int, start: StartLike | RandomStart, seed: object, is_needed: bool
) -> Origin | None:
    """The origin of the stream's run, or None if it has none and needs none."""
    try:
        beginning = begin_anew(model, N, start, seed, first_run=0)
    except ValueError:
        if is_needed:
            raise
        return None  # this world does not allow the default start, which the data ignore
    if beginning.runs is not None:
        raise ValueError(_ONE_START)
    return beginning.origin


def _time_conditions(
    origin: Origin | None, alphas: Array | None, N: int, examples: int
) -> Iterator[Condition]:
    """The stream begins at α = 0, and lasts for all of `alphas`."""
    if origin is not None:
        yield Condition(origin.alpha == 0, lambda: _ONE_START)
    if alphas is not None:
        yield from time_conditions(alphas, 0.0)
        yield Condition(
            (alphas[-1] * N).round() <= examples,
            lambda: (
                f"alphas must end by examples / N = {examples / N:g}, where the stream does, "
                f"got {alphas[-1]:g}"
            ),
        )


@Program
def _sample(
    engine: WeightsEngine,
    model: AbstractModel,
    origin: Origin | None,
    examples: int,
    seed: Array,
    alphas: Array | None,
) -> Stream:
    key = random.run_keys(seed, jnp.array(0))
    constants_at = engine.constants_from(model, jnp.array(0))
    first = _first_weights(engine, model, origin, key)
    marks = jnp.zeros(0, int) if alphas is None else jnp.round(alphas * engine.N).astype(int)

    def make_switches(weights: Weights, position: Array | int) -> Weights:
        """Makes the switches that come after that many examples."""
        if not model.switches:
            return weights
        switches = Switches.of(model, engine.N)

        def one(index: Array, E: Array) -> Array:
            switch_keys, move = switches.keys_and_move(index, switches.rank(index), key)
            return engine.turn_frame(move, switch_keys, E)

        due = jnp.sum(switches.examples < position), jnp.sum(switches.examples <= position)
        return weights._replace(B=jax.lax.fori_loop(*due, one, weights.B))

    def save_frame(frames: Array, weights: Weights, position: Array | int) -> Array:
        """Saves the frame in the next mark's slot. The last one saved there is the mark's frame."""
        return frames.at[jnp.searchsorted(marks, position)].set(weights.B)

    def draw(carry: tuple[Weights, Array], position: Array) -> Any:
        constants, weights = constants_at(position), make_switches(carry[0], position)
        frames = save_frame(carry[1], weights, position)
        weights, stimulus = engine.present(constants, key, weights, position, drifts=True)
        target = jnp.asarray(constants.model.target(stimulus.example, constants.alpha))
        if drift_of(model).reacts:
            weights = engine.learn(constants, weights, stimulus)
        return (weights, frames), (stimulus.xi, target, stimulus.task)

    def teachers(position: Array | int, E: Array) -> Array:
        return apply_coefficients(World.of(model.at(engine.alpha(position))).teachers, E)

    slots = jnp.zeros((len(marks) + 1, *first.B.shape), first.B.dtype)
    (last, frames), (inputs, targets, tasks) = jax.lax.scan(
        draw, (first, slots), jnp.arange(examples)
    )
    last, end = make_switches(last, examples), examples / engine.N
    vectors = {"inputs": inputs, "B": teachers(examples, last.B)}
    valid = is_valid(model, 0.0, end) & all_hold(rate_conditions(model, engine, 0.0, end))
    valid &= all_hold(_time_conditions(origin, alphas, engine.N, examples))
    valid &= jnp.isfinite(inputs).all()
    if origin is not None:
        vectors["W"] = first.W[layout_of(model).learning]
        valid &= origin.is_valid(engine, model).all()
    if alphas is not None:
        frames = save_frame(frames, last, examples)[jnp.searchsorted(marks, marks)]
        vectors["teachers"] = jax.vmap(teachers)(marks, frames)
    missing = jnp.nan if jnp.issubdtype(targets.dtype, jnp.floating) else -1
    masked: dict[str, Any] = {name: jnp.where(valid, x, jnp.nan) for name, x in vectors.items()}
    return Stream(
        model=model,
        code=first_of((~valid, Status.invalid_input)),
        targets=jnp.where(valid, targets, missing),
        seed=seed,
        tasks=None if model.tasks is None else jnp.where(valid, tasks, -1),
        alpha=alphas,
        **masked,
    )


def _first_weights(
    engine: WeightsEngine, model: AbstractModel, origin: Origin | None, key: random.Words
) -> Weights:
    if origin is None:
        no_students = Placement(jnp.zeros((0, layout_of(model).frame)))
        return Weights(*engine.first_vectors(key, no_students), extras={})
    factors = origin.factor(engine, model, runs=np.zeros(1, int))
    each = factors.realise(engine, model, (key[0][None], key[1][None]))
    return jax.tree.map(lambda x: x[0], each)
