"""Chooses the engine, and checks that a model can be simulated with a given N and dtype."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._base.checks import choice, integer, is_traced, require_float64
from .._core.bands import Tracked
from .._core.model import AbstractModel
from .._core.optimizer import check_spans, optimizer_of, spans_valid
from .._core.state import RandomStart, realisable
from .._core.tracking import has_lengths
from .._core.transformation import check_has_flow, uses_optax
from .._core.verbs import note_limits
from .._core.world import diffusing_rows, has_spectrum, layout_of
from .._jax.program import HostProgram
from .._results.carries import BandFactors
from .banded import BandedEngine
from .coordinates import Division
from .diffusion_engine import DiffusionEngine
from .engine import AbstractEngine
from .leap_lengths import fastest_rates
from .overlaps import OverlapsEngine
from .weights import WeightsEngine

ENGINES: dict[str, type[AbstractEngine]] = {
    kind.name: kind for kind in (OverlapsEngine, WeightsEngine, DiffusionEngine)
}

# The least rate / N that float32 resolves. The drift's own noise dithers its rounding errors.
_FLOAT32_LEAST = {"eta": 1e-6, "gamma": 1e-6, "delta": 1.2e-7}
_FLOAT32_LEAST |= {"readout_eta": 1e-6, "threshold_eta": 1e-6}
_FLOAT32_LEAST_STEADY = 1e-5  # for a drift without noise
# The diffusion engine samples steps at no larger N than this, where they would be lost in rounding.
_SAMPLED_AT = 10**6
_COARSER = 16  # the ratio of that N to the one of its second sampler
# Leaps have only the first term in 1/N, which is enough from this N on: a base plus a number for
# each tracked vector. A band also needs coordinates for each tracked vector, in both samplers.
_BASE, _PER_VECTOR, _PER_BAND = 200, 50, 2 * _COARSER
_MOST_EXACT = 10**6  # the largest N at which exact steps stand in for all of a run's leaps
_MOST_NORMALS = 130_000  # for one example, whose counter has 16 bits for their pairs


def choose_engine(model: AbstractModel, name: Any, N: Any, dtype: Any) -> AbstractEngine:
    K, M = model.shape
    N, held = integer("N", N, 1, 10**12), layout_of(model).tracked
    if choice("engine", name, ["auto", *ENGINES]) == "auto":
        has_room = held + _fresh_rows(model) <= N
        name = "overlaps" if has_room and not uses_optax(model) else "weights"
    if name != "weights":
        check_has_flow(model, f"engine={name!r}")
    if name == "diffusion":
        least = _least_for_leaps(model)
        if is_traced(least) or min(least, _MOST_EXACT) <= N:  # `_conditions` checks the rest
            return _for_leaps(model, N, float_type(dtype))
        name = "overlaps"
    least = held + _fresh_rows(model) * (name == "overlaps")
    if least > N:
        formula = {K + M: "K + M = ", K + 2 * M: "K + 2M = "}.get(least, "") * (held == K + M)
        raise ValueError(f"N must be at least {formula}{least} for the {name} engine, got {N}")
    if name == "overlaps" and has_spectrum(model):
        require_float64("The overlaps engine with a spectrum")
        fresh = diffusing_rows(model) + 1
        if (most := _MOST_NORMALS // (fresh * (held + fresh))) < layout_of(model).bands:
            raise ValueError(
                f"the overlaps engine takes at most {most} bands for this model, got "
                f"{layout_of(model).bands}; use fewer, or engine='weights'"
            )
        return BandedEngine(N, float_type(dtype))
    return ENGINES[name](N, float_type(dtype))


def _for_leaps(model: AbstractModel, N: int, dtype: np.dtype) -> DiffusionEngine:
    require_float64("The diffusion engine")
    sampled = _SAMPLED_AT
    if has_spectrum(model):  # its smallest band must stay wide
        fractions = model.spectrum.fractions
        sampled = N if is_traced(fractions) else sampled * np.sum(fractions) / np.min(fractions)
    fine = min(N, int(sampled))
    kind = BandedEngine if has_spectrum(model) else OverlapsEngine
    # `_noises` stacks the two samplers. Only in the CPU's form have their arrays the same shapes.
    samplers = tuple(kind(x, np.dtype(float), False) for x in (fine, max(fine // _COARSER, 1)))
    exact = choose_engine(model, "overlaps", max(N, _PER_VECTOR * layout_of(model).tracked), float)
    rate = _first_rate(model)
    rate = np.float64(1) if is_traced(rate) else np.asarray(rate)
    return DiffusionEngine(N, dtype, exact=exact, samplers=samplers, rate=rate)  # pyright: ignore[reportArgumentType]


@HostProgram
def _first_rate(model: AbstractModel) -> Array:
    return fastest_rates(model, jnp.zeros(()))


def origin_valid(model: AbstractModel, N: int, origin: Any) -> Any:
    """Whether each run can begin from this start or carry. The values may be traced."""
    if isinstance(origin, RandomStart):
        origin = Tracked.of(jnp.zeros_like(origin.Q), origin.Q, {})
    if isinstance(origin, Tracked):
        return realisable(origin) & has_lengths(model, origin.Q)
    return keeps_division(model, N, origin)


def keeps_division(model: AbstractModel, N: int, carry: Any) -> Any:
    """Whether each run's bands have the sizes that the model gives at N, as they must to continue.
    A diverged run has NaN for its sizes, and passes.
    """
    if not isinstance(carry, BandFactors) or carry.sizes is None:
        return True
    return ~(abs(carry.sizes - Division.of(model, N).sizes) > 0).any(axis=-1)


def _fresh_rows(model: AbstractModel) -> int:
    """The most new directions that one move of the frame takes."""
    return layout_of(model).frame if model.switches else diffusing_rows(model)


def float_type(dtype: Any) -> np.dtype:
    if not any(dtype == allowed for allowed in _FLOAT_TYPES):
        raise ValueError(f"dtype must be float64 or float32, got {dtype!r}")
    if np.dtype(dtype) == np.float64:
        require_float64("dtype=float64")
    return np.dtype(dtype)


_FLOAT_TYPES = float, "float64", "float32", np.float64, np.float32, jnp.float64, jnp.float32


def check_rates(model: AbstractModel, engine: AbstractEngine, t0: Any, t1: Any) -> None:
    check_spans(model, engine.N, t0, t1)
    for name, values, holds, requirement in _conditions(model, engine, t0, t1):
        if not is_traced(holds) and not holds.all():
            raise ValueError(f"{name} = {values[~holds][0].item()!r} {requirement}")
    if is_traced(model):
        _note_limits(model, engine.N)


def _note_limits(model: AbstractModel, N: int) -> None:
    """Tells a search around this call that no rate may exceed N, and no span fall below 1/N."""
    limits = dict.fromkeys(_rates_per_example(model), (0.0, float(N)))
    limits |= {f"optimizer.{name}": (1 / N, math.inf) for name in optimizer_of(model).spans}
    for path, numbers in model.parameters().items():
        if ends := limits.get(path.removesuffix(".values")):
            note_limits(numbers, *ends)


def _rates_per_example(model: AbstractModel) -> list[str]:
    """The paths of the rates r that enter a step as the factor 1 − r/N."""
    return ["delta", "gamma", *(f"optimizer.{name}" for name in optimizer_of(model).rates)]


def rates_valid(model: AbstractModel, engine: AbstractEngine, t0: Any, t1: Any) -> Bool[Array, ""]:
    """The traced twin of `check_rates`."""
    each = [holds for _, _, holds, _ in _conditions(model, engine, t0, t1)]
    return jnp.all(jnp.hstack(each)) & spans_valid(model, engine.N, t0, t1)


def _conditions(
    model: AbstractModel, engine: AbstractEngine, t0: Any, t1: Any
) -> Iterator[tuple[str, Any, Any, str]]:
    """For each condition: a name, its values from t0 to t1, which are allowed, and the message."""
    N, room = engine.N, layout_of(model).frame + _fresh_rows(model)
    rates = model.parameters() | {path: x for path, x, _ in model.timeline.values(t0, t1)}
    rates = {name: x if is_traced(x) else np.asarray(x) for name, x in rates.items()}
    optimizer = optimizer_of(model)
    optimizer_rates, spans = (
        [f"optimizer.{x}" for x in names] for names in (optimizer.rates, optimizer.spans)
    )
    if isinstance(engine, DiffusionEngine):
        least = _least_for_leaps(model)[None]
        why = f"is the least at which the bands are wide enough for leaps, got {N}; use fewer bands"
        yield "N", least, least <= N, f"{why}, or engine='overlaps'"
    is_rounded = engine.dtype == np.float32 and not isinstance(engine, DiffusionEngine)
    for name in spans if is_rounded else ():
        why = f"is too long for float32's rounding at N = {N}; use dtype=float64"
        yield name, rates[name], rates[name] * N * _FLOAT32_LEAST_STEADY <= 1, why
    for name in _rates_per_example(model):
        why = f"needs N >= {name}, as 1 - {name}/N must not be negative; got N = {N}"
        yield name, rates[name], rates[name] <= float(N), why
    formula = "2M = " * (room == 2 * model.shape[1])
    why = f"needs N >= {formula}{room}, for the teachers to have room to drift; got N = {N}"
    yield "delta", rates["delta"], (rates["delta"] == 0) | (room <= N), why
    if model.switches and room > N:
        raise ValueError(f"a switch {why}")
    if has_spectrum(model):
        sizes, scales = Division.of(model, N)
        why = f"leaves its band without a coordinate at N = {N}; raise N or use fewer bands"
        yield "the fraction", rates["spectrum.fractions"], sizes > 0, why
        moves = (rates["delta"] > 0).any() | bool(model.switches)
        least, held = layout_of(model).frame + moves * _fresh_rows(model), sizes @ (scales > 0)
        why = f"is too few at N = {N}, for the teachers to be orthonormal and to drift"
        yield "the coordinates in the teachers' bands", held[None], (held >= least)[None], why
    floors = _FLOAT32_LEAST | ({} if diffusing_rows(model) else {"delta": _FLOAT32_LEAST_STEADY})
    floors |= dict.fromkeys(optimizer_rates, _FLOAT32_LEAST["gamma"])
    for name, least in floors.items() if is_rounded else ():
        if name in rates:
            why = (
                f"is lost in float32's rounding at N = {N}: {name}/N must be at least {least:g}; "
                "use dtype=float64"
            )
            yield name, rates[name], (rates[name] == 0) | (rates[name] >= least * N), why


def _least_for_leaps(model: AbstractModel) -> Array | np.ndarray:
    """The least N at which a run may leap. It is traced if the bands' fractions are."""
    tracked = layout_of(model).tracked
    least = np.asarray(_BASE + _PER_VECTOR * tracked)
    if not has_spectrum(model):
        return least
    xp: Any = jnp if is_traced(model.spectrum.fractions) else np
    fractions = xp.asarray(model.spectrum.fractions)
    for_bands = xp.ceil(_PER_BAND * tracked * fractions.sum() / fractions.min()).astype(int)
    return xp.asarray(xp.maximum(least, for_bands))
