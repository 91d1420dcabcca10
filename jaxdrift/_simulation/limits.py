"""Which engine can simulate a model with a given N and dtype, and which rates it then allows."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._base.checks import (
    Condition,
    choice,
    first_failure,
    integer,
    is_traced,
    on_host,
    require,
    require_float64,
)
from .._core.model import AbstractModel
from .._core.optimizer import check_has_flow, optimizer_of, span_conditions, uses_optax
from .._core.verbs import note_limits
from .._core.world import diffusing_rows, has_spectrum, layout_of
from .banded import BandedEngine
from .coordinates import Division
from .diffusion_engine import DiffusionEngine
from .engine import AbstractEngine, fresh_directions
from .overlaps import OverlapsEngine
from .weights import WeightsEngine

ENGINES: dict[str, type[AbstractEngine]] = {
    kind.name: kind for kind in (OverlapsEngine, WeightsEngine, DiffusionEngine)
}

# A model's numbers by their paths. A schedule stands there by its values over the simulated time.
type _Numbers = dict[str, Array | np.ndarray]

_LARGEST_N = 10**12  # a step of 1/N then still has four of float64's digits
_FLOAT_TYPES = float, "float64", "float32", np.float64, np.float32, jnp.float64, jnp.float32
# The least rate / N that float32 resolves: for learning and decay; for a drift whose own noise
# dithers its rounding errors; and for a drift without noise or an optimiser's memory.
_LEAST_LEARNING, _LEAST_DITHERED, _LEAST_STEADY = 1e-6, 1.2e-7, 1e-5


def check_engine_name(name: object) -> str:
    return choice("engine", name, ["auto", *ENGINES])


def choose_engine(model: AbstractModel, name: object, N: object, dtype: object) -> AbstractEngine:
    N, name = integer("N", N, 1, _LARGEST_N), check_engine_name(name)
    if name == "auto":
        has_room = OverlapsEngine.least_N(model) <= N
        name = "overlaps" if has_room and not uses_optax(model) else "weights"
    kind = BandedEngine if name == "overlaps" and has_spectrum(model) else ENGINES[name]
    if not kind.holds_vectors:
        check_has_flow(model, f"engine={name!r}")
    return kind.for_model(model, N, float_type(dtype))


def float_type(dtype: object) -> np.dtype:
    found = next((np.dtype(allowed) for allowed in _FLOAT_TYPES if dtype == allowed), None)
    if found is None:
        raise ValueError(f"dtype must be float64 or float32, got {dtype!r}")
    if found == np.float64:
        require_float64("dtype=float64")
    return found


def check_rates(model: AbstractModel, engine: AbstractEngine, t0: ArrayLike, t1: ArrayLike) -> None:
    """Requires the `rate_conditions`, and tells a search around this call of their limits."""
    require(rate_conditions(model, engine, t0, t1))
    if not is_traced(model):
        return
    N = engine.N
    limits = dict.fromkeys(_rates_per_example(model), (0.0, float(N)))
    limits |= {f"optimizer.{name}": (1 / N, math.inf) for name in optimizer_of(model).spans}
    for path, numbers in model.parameters().items():
        if ends := limits.get(path.removesuffix(".values")):
            note_limits(numbers, *ends)


def rate_conditions(
    model: AbstractModel, engine: AbstractEngine, t0: ArrayLike, t1: ArrayLike
) -> Iterator[Condition]:
    """From t0 to t1 the engine can take the model's steps, with its N and its dtype."""
    N = engine.N
    yield from span_conditions(model, N, t0, t1)
    yield from engine.conditions(model)
    numbers = model.parameters() | {path: x for path, x, _ in model.timeline.values(t0, t1)}
    numbers = {path: on_host(x) for path, x in numbers.items()}
    for path in _rates_per_example(model):
        why = f"needs N >= {path}, as 1 - {path}/N must not be negative; got N = {N}"
        yield _condition(path, numbers[path], numbers[path] <= float(N), why)
    yield from _drift_conditions(model, N, numbers)
    if has_spectrum(model):
        yield from _band_conditions(model, N, numbers)
    if engine.rounds_steps:
        yield from _float32_conditions(model, N, numbers)


def examples_condition(engine: AbstractEngine, last_alpha: Array | np.floating) -> Condition:
    """The engine can count the examples up to that time."""
    return Condition(
        last_alpha * engine.N <= engine.most_examples(),
        lambda: (
            f"alphas[-1] * N must be at most {engine.most_examples():.3g} examples, "
            f"got {last_alpha:g} * {engine.N}"
        ),
    )


def _rates_per_example(model: AbstractModel) -> list[str]:
    """The paths of the rates r that enter a step as the factor 1 − r/N."""
    return ["delta", "gamma", *(f"optimizer.{name}" for name in optimizer_of(model).rates)]


def _drift_conditions(model: AbstractModel, N: int, numbers: _Numbers) -> Iterator[Condition]:
    """The frame has directions to move in."""
    needed = layout_of(model).frame + fresh_directions(model)
    formula = "2M = " if needed == 2 * model.shape[1] else ""
    why = f"needs N >= {formula}{needed}, for the teachers to have room to drift; got N = {N}"
    yield _condition("delta", numbers["delta"], (numbers["delta"] == 0) | (needed <= N), why)
    if model.switches:
        yield Condition(needed <= N, lambda: f"a switch {why}")


def _band_conditions(model: AbstractModel, N: int, numbers: _Numbers) -> Iterator[Condition]:
    """Each band has a coordinate, and those of the teachers have room for the frame."""
    sizes, frame_scales = Division.of(model, N)
    why = f"leaves its band without a coordinate at N = {N}; raise N or use fewer bands"
    yield _condition("the fraction", numbers["spectrum.fractions"], sizes > 0, why)
    moves = (numbers["delta"] > 0).any() | bool(model.switches)
    needed = layout_of(model).frame + moves * fresh_directions(model)
    held = sizes @ (frame_scales > 0)
    why = f"is too few at N = {N}, for the teachers to be orthonormal and to drift"
    yield _condition("the coordinates in the teachers' bands", held, held >= needed, why)


def _float32_conditions(model: AbstractModel, N: int, numbers: _Numbers) -> Iterator[Condition]:
    """No rate's step is lost in rounding."""
    optimizer = optimizer_of(model)
    for path in (f"optimizer.{name}" for name in optimizer.spans):
        why = f"is too long for float32's rounding at N = {N}; use dtype=float64"
        yield _condition(path, numbers[path], numbers[path] * N * _LEAST_STEADY <= 1, why)
    floors = dict.fromkeys(["eta", "gamma", *model.traits().extra_rates], _LEAST_LEARNING)
    floors |= {f"optimizer.{name}": _LEAST_LEARNING for name in optimizer.rates}
    floors["delta"] = _LEAST_DITHERED if diffusing_rows(model) else _LEAST_STEADY
    for path, least in floors.items():
        if (rate := numbers.get(path)) is not None:
            why = (
                f"is lost in float32's rounding at N = {N}: {path}/N must be at least {least:g}; "
                "use dtype=float64"
            )
            yield _condition(path, rate, (rate == 0) | (rate >= least * N), why)


def _condition(name: str, values: ArrayLike, holds: ArrayLike, why: str) -> Condition:
    """A condition with a flag for each value, whose message names the first that fails."""
    return Condition(
        holds, lambda: f"{name} = {np.ravel(values)[first_failure(holds)].item()!r} {why}"
    )
