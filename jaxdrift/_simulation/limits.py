"""Which N and dtype a model can be simulated with."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._checks import choice, integer, is_traced, require_float64
from .._models.base import AbstractModel
from .engine import AbstractEngine
from .overlaps import OverlapsEngine
from .weights import WeightsEngine

ENGINES: dict[str, type[AbstractEngine]] = {
    kind.name: kind for kind in (OverlapsEngine, WeightsEngine)
}

# The least rate / N that float32 resolves. The drift's own noise dithers its rounding errors.
_FLOAT32_LEAST = {"eta": 1e-6, "gamma": 1e-6, "delta": 1.2e-7}
_FLOAT32_LEAST |= {"readout_eta": 1e-6, "threshold_eta": 1e-6}


def choose_engine(model: AbstractModel, name: Any, N: Any, dtype: Any) -> AbstractEngine:
    K, M = model.shape
    N = integer("N", N, 1, 10**12)
    if choice("engine", name, ["auto", *ENGINES]) == "auto":
        name = "overlaps" if N >= K + 2 * M else "weights"
    least, formula = (K + 2 * M, "K + 2M") if name == "overlaps" else (K + M, "K + M")
    if least > N:
        raise ValueError(f"N must be at least {formula} = {least} for the {name} engine, got {N}")
    return ENGINES[name](N, float_type(dtype))


def float_type(dtype: Any) -> np.dtype:
    if not any(dtype == allowed for allowed in _FLOAT_TYPES):
        raise ValueError(f"dtype must be float64 or float32, got {dtype!r}")
    if np.dtype(dtype) == np.float64:
        require_float64("dtype=float64")
    return np.dtype(dtype)


_FLOAT_TYPES = float, "float64", "float32", np.float64, np.float32, jnp.float64, jnp.float32


def check_rates(model: AbstractModel, engine: AbstractEngine, t0: Any, t1: Any) -> None:
    for name, values, holds, requirement in _conditions(model, engine, t0, t1):
        if not is_traced(holds) and not holds.all():
            raise ValueError(f"{name} = {float(values[~holds][0])!r} {requirement}")


def rates_valid(model: AbstractModel, engine: AbstractEngine, t0: Any, t1: Any) -> Bool[Array, ""]:
    """The traced twin of `check_rates`."""
    return jnp.all(jnp.hstack([holds for _, _, holds, _ in _conditions(model, engine, t0, t1)]))


def _conditions(
    model: AbstractModel, engine: AbstractEngine, t0: Any, t1: Any
) -> Iterator[tuple[str, Any, Any, str]]:
    """Names, the values that they take from t0 to t1, which of those are allowed, and why."""
    N, M = engine.N, model.shape[1]
    rates = model.parameters() | {path: x for path, x, _ in model.timeline.values(t0, t1)}
    rates = {name: x if is_traced(x) else np.asarray(x) for name, x in rates.items()}
    for name in "delta", "gamma":
        why = f"needs N >= {name}, as 1 - {name}/N must not be negative; got N = {N}"
        yield name, rates[name], rates[name] <= float(N), why
    why = f"needs N >= 2M = {2 * M}, for the teachers to have room to drift; got N = {N}"
    yield "delta", rates["delta"], (rates["delta"] == 0) | (N >= 2 * M), why
    if model.switches and N < 2 * M:
        raise ValueError(f"a switch {why}")
    for name, least in _FLOAT32_LEAST.items() if engine.dtype == np.float32 else ():
        if name in rates:
            why = (
                f"is lost in float32's rounding at N = {N}: {name}/N must be at least {least:g}; "
                "use dtype=float64"
            )
            yield name, rates[name], (rates[name] == 0) | (rates[name] >= least * N), why
