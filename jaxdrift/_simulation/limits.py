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

ENGINES: dict[str, type[AbstractEngine]] = {"overlaps": OverlapsEngine, "weights": WeightsEngine}

# The least rate / N that float32 resolves. The drift's own noise dithers its rounding errors.
_FLOAT32_LEAST = {"eta": 1e-6, "gamma": 1e-6, "delta": 1.2e-7}


def choose_engine(
    model: AbstractModel, name: Any, N: Any, dtype: Any
) -> tuple[str, AbstractEngine]:
    K, M = model.shape
    N = integer("N", N, 1, 10**12)
    if choice("engine", name, ["auto", *ENGINES]) == "auto":
        name = "overlaps" if N >= K + 2 * M else "weights"
    least, formula = (K + 2 * M, "K + 2M") if name == "overlaps" else (K + M, "K + M")
    if least > N:
        raise ValueError(f"N must be at least {formula} = {least} for the {name} engine, got {N}")
    return name, ENGINES[name](N, float_type(dtype))


def float_type(dtype: Any) -> np.dtype:
    if not any(dtype == allowed for allowed in _FLOAT_TYPES):
        raise ValueError(f"dtype must be float64 or float32, got {dtype!r}")
    if np.dtype(dtype) == np.float64:
        require_float64("dtype=float64")
    return np.dtype(dtype)


_FLOAT_TYPES = float, "float64", "float32", np.float64, np.float32, jnp.float64, jnp.float32


def check_rates(model: AbstractModel, engine: AbstractEngine) -> None:
    for name, holds, requirement in _conditions(model, engine):
        if not is_traced(holds) and not holds:
            raise ValueError(f"{name} = {float(getattr(model, name))!r} {requirement}")


def rates_valid(model: AbstractModel, engine: AbstractEngine) -> Bool[Array, ""]:
    """The traced twin of `check_rates`."""
    return jnp.all(jnp.array([holds for _, holds, _ in _conditions(model, engine)]))


def _conditions(model: AbstractModel, engine: AbstractEngine) -> Iterator[tuple[str, Any, str]]:
    N, M = engine.N, model.shape[1]
    rates = {name: getattr(model, name) for name in _FLOAT32_LEAST}
    rates = {name: rate if is_traced(rate) else float(rate) for name, rate in rates.items()}
    for name in "delta", "gamma":
        yield (
            name,
            rates[name] <= float(N),
            f"needs N >= {name}, as 1 - {name}/N must not be negative; got N = {N}",
        )
    yield (
        "delta",
        (rates["delta"] == 0) | (N >= 2 * M),
        f"needs N >= 2M = {2 * M}, for the teachers to have room to drift; got N = {N}",
    )
    if engine.dtype == np.float32:
        for name, least in _FLOAT32_LEAST.items():
            yield (
                name,
                (rates[name] == 0) | (rates[name] >= least * N),
                f"is lost in float32's rounding at N = {N}: {name}/N must be at least "
                f"{least:g}; use dtype=float64",
            )
