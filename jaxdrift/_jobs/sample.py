"""The verb that returns a stream of drifting examples, for other software to learn from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import integer, is_traced, times, times_valid
from .._base.host import check_memory
from .._core.bands import Tracked
from .._core.configured import is_valid
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.moves import applied
from .._core.state import EndOfRuns, RandomStart
from .._core.verbs import Prepared, verb
from .._core.world import World, drift_of, layout_of
from .._jax.program import Program
from .._results.carries import Weights
from .._results.runs import Stream
from .._results.starts import resolve_start
from .._results.status import Status, first_of
from .._simulation import random
from .._simulation.coordinates import Start
from .._simulation.limits import check_rates, float_type, origin_valid, rates_valid
from .._simulation.on_data import check_for_a_table, engine_for, without_spectrum
from .._simulation.segments import Switches, factored, start_lengths
from .._simulation.weights import WeightsEngine
from .._user_code.admission import checked
from .job import fresh_origin, fresh_start


@verb
def sample(
    model: AbstractModel,
    *,
    N: int | None = None,
    examples: int,
    seed: Any = 0,
    alphas: Any = None,
    start: Any = None,
    data: Any = None,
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
    model = checked(model if data is None else without_spectrum(model))
    layout, dtype, note = layout_of(model), float_type(jnp.result_type(float)), None
    if data is not None:
        check_for_a_table(model)
        engine, note = engine_for(data, N, dtype)
    elif N is None:
        raise TypeError("sample needs N, the number of inputs, or else data")
    else:
        engine = WeightsEngine(integer("N", N, 1), dtype)
    needs_students = drift_of(model).reacts or start is not None
    N = integer("N", engine.N, layout.tracked if needs_students else layout.frame)
    examples = integer("examples", examples, 1)
    origin = _origin(model, start, needs_students) if layout.tracked <= N else None
    alphas = alphas if alphas is None else _times(alphas, N, examples)
    model.timeline.check(0, examples / N)
    check_rates(model, engine, 0, examples / N)
    vectors = examples + (0 if alphas is None else len(alphas) * (layout.frame + layout.teachers))
    check_memory(
        f"{examples:,} examples at N = {N:,}",
        np.float64().itemsize * vectors * N + engine.footprint(model),
        "ask for fewer",
    )
    seed = random.index("seed", seed)
    seed = random.unspent(seed, start._seed) if isinstance(start, EndOfRuns) else seed

    def run() -> Stream:
        prepared = engine.for_any_N(model), start_lengths(model, N)
        clock = np.float64(0) + getattr(start, "alpha", np.zeros(1)).max()
        stream = _sample(*prepared, model, origin, clock, examples, seed, alphas)
        return with_fields(stream, input_table=note)

    return Prepared(run)


def _origin(model: AbstractModel, start: Any, is_needed: bool) -> Any:
    if not is_needed:
        try:
            resolve_start(model, None)
        except ValueError:  # this world does not allow the default start, which the data ignore
            return None
    start = fresh_start(model, start)
    if start.Q.ndim > 2 or (not is_traced(clock := getattr(start, "alpha", 0)) and clock):
        raise ValueError("start must be one State or a RandomStart: a stream begins at α = 0")
    return jax.tree.map(lambda x: x[None], fresh_origin(model, start))


def _times(alphas: Any, N: int, examples: int) -> Any:
    alphas = times(alphas, 0.0)
    if not is_traced(alphas) and np.round(alphas[-1] * N) > examples:
        raise ValueError(
            f"alphas must end by examples / N = {examples / N:g}, where the stream does, "
            f"got {alphas[-1]:g}"
        )
    return alphas


@Program
def _sample(
    engine: WeightsEngine,
    chi: Any,
    model: AbstractModel,
    origin: Tracked | RandomStart | None,
    clock: Array,
    examples: int,
    seed: Array,
    alphas: Array | None,
) -> Stream:
    key, constants_at = (
        random.run_keys(seed, jnp.array(0)),
        engine.constants_from(model, jnp.array(0)),
    )
    first = _first_weights(engine, chi, model, origin, key)
    marks = jnp.zeros(0, int) if alphas is None else jnp.round(alphas * engine.N).astype(int)

    def switched(weights: Weights, example: Any) -> Weights:
        if not model.switches:
            return weights
        switches = Switches.of(model, engine.N)

        def one(index: Array, E: Array) -> Array:
            switch_keys, move = switches.made(index, switches.rank(index), key)
            return engine.turned(move, switch_keys, E)

        due = jnp.sum(switches.examples < example), jnp.sum(switches.examples <= example)
        return weights._replace(B=jax.lax.fori_loop(*due, one, weights.B))

    def kept(frames: Array, weights: Weights, example: Any) -> Array:
        """Saves the frame in the next mark's slot. The last one saved there is the mark's frame."""
        return frames.at[jnp.searchsorted(marks, example)].set(weights.B)

    def draw(carry: tuple[Weights, Array], example: Array) -> Any:
        constants, weights = constants_at(example), switched(carry[0], example)
        frames = kept(carry[1], weights, example)
        weights, stimulus = engine.present(constants, key, weights, example, True)
        target = jnp.asarray(constants.model.target(stimulus.example, constants.alpha))
        if drift_of(model).reacts:
            weights = engine.learnt(constants, weights, stimulus)
        return (weights, frames), (stimulus.xi, target, stimulus.task)

    def teachers(example: Any, E: Array) -> Array:
        return applied(World.of(model.at(engine.alpha(example))).teachers, E)

    slots = jnp.zeros((len(marks) + 1, *first.B.shape), first.B.dtype)
    (last, frames), (inputs, targets, tasks) = jax.lax.scan(
        draw, (first, slots), jnp.arange(examples)
    )
    last, end = switched(last, examples), examples / engine.N
    vectors = {"inputs": inputs, "B": teachers(examples, last.B)}
    vectors |= {} if origin is None else {"W": first.W[layout_of(model).learning]}
    valid = is_valid(model, 0.0, end) & rates_valid(model, engine, 0.0, end)
    valid &= (clock == 0) & jnp.all(origin_valid(model, engine.N, origin) & jnp.isfinite(inputs))
    if alphas is not None:
        frames = kept(frames, last, examples)[jnp.searchsorted(marks, marks)]
        vectors["teachers"] = jax.vmap(teachers)(marks, frames)
        valid &= times_valid(alphas, 0.0) & (marks[-1] <= examples)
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
    engine: WeightsEngine, chi: Any, model: AbstractModel, origin: Any, key: random.Words
) -> Weights:
    if origin is None:
        return Weights(
            *engine.first_vectors(key, Start(jnp.zeros((0, layout_of(model).frame)))), {}
        )
    keys = key[0][None], key[1][None]
    each = engine.realise(model, keys, factored(engine, model, keys, origin, chi))
    return jax.tree.map(lambda x: x[0], each)
