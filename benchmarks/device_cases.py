"""The calls that `device.py` compares and times.

A model is made only within a call, since JAX must not start before its devices are chosen. Plain
calls of the theory stay on the CPU, so the theory is called here through `sweep` and `jit`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

import jaxdrift as jd

Numbers = dict[str, ArrayLike]

# The same arithmetic on two devices differs by rounding, which a few thousand steps add up.
ROUNDING, ROUNDING_IN_FLOAT32 = 1e-8, 1e-3
# Where steps adapt, rounding can choose other steps. This is the accuracy of a curve.
ADAPTIVE = 1e-6

N, ROWS, COLUMNS = 1000, 10**4, 8


class Comparison(NamedTuple):
    compute: Callable[[], Numbers]
    tolerance: float = ROUNDING


class Benchmark(NamedTuple):
    errors: Callable[[int], ArrayLike]  # from the number of runs or cells
    count: int  # enough runs or cells to fill a GPU
    unit: str
    units_in_each: int = 1


def erf(eta: ArrayLike = 0.5, **fields: object) -> jd.SCM:
    return jd.SCM(eta, delta=0.005, **fields)


def lvq(**fields: object) -> jd.LVQ:
    return jd.LVQ(1, delta=0.1, **fields)


def runs_of(model: jd.AbstractModel, engine: str, N: int = 200, dtype: str = "float64") -> Numbers:
    runs = jd.simulate(model, [1, 5], N=N, runs=300, engine=engine, dtype=dtype, progress=False)
    return {"error": runs.error, "R": runs.R, "Q": runs.Q}


def in_tasks_with_momentum() -> Numbers:
    model = erf(tasks=jd.Tasks([2, 1], similarity=0.5), optimizer=jd.Momentum(0.5))
    return runs_of(model, "overlaps")


def derivative_of_runs() -> Numbers:
    def errors(eta: jax.Array) -> jax.Array:
        return jd.simulate(erf(eta), [2], N=50, runs=64).error

    return {"derivative": jax.jit(jax.jacfwd(errors))(0.5)}


def curve_and_derivative() -> Numbers:
    def error(eta: jax.Array) -> jax.Array:
        return jd.integrate(lvq().replace(eta=eta), [40.0]).error[0]

    value, slope = jax.jit(jax.value_and_grad(error))(1.0)
    return {"error": value, "derivative": slope}


def asymptotes(cells: int) -> np.ndarray:
    over = {"eta": np.linspace(0.1, 1, cells)}
    return jd.sweep(jd.asymptote, erf(), over, progress=False).error.values


def replayed_losses(settings: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, COLUMNS))
    turning = np.cos(np.arange(ROWS)[:, None] / 3000 + np.arange(COLUMNS))
    y = (X * turning).sum(axis=1) + rng.normal(size=ROWS) > 0
    model, over = jd.Softmax(0.4, threshold_eta=0.04), {"eta": np.geomspace(0.01, 4, settings)}
    return jd.sweep(jd.replay, model, over, X=X, y=y, keep_rows=False, progress=False).loss.values


def last_errors(
    model: jd.AbstractModel, engine: str, alpha: int, runs: int, N: int = N
) -> jax.Array:
    return jd.simulate(model, [alpha], N=N, runs=runs, engine=engine, progress=False).error


COMPARISONS = {
    "overlaps, erf": Comparison(lambda: runs_of(erf(), "overlaps")),
    "overlaps, LVQ1": Comparison(lambda: runs_of(lvq(), "overlaps")),
    "overlaps, tasks with momentum": Comparison(in_tasks_with_momentum),
    "overlaps, a spectrum": Comparison(
        lambda: runs_of(lvq(spectrum=jd.Spectrum([3, 0.5], [0.25, 0.75])), "overlaps")
    ),
    "overlaps, float32": Comparison(
        lambda: runs_of(erf(), "overlaps", dtype="float32"), ROUNDING_IN_FLOAT32
    ),
    "weights, erf": Comparison(lambda: runs_of(erf(), "weights")),
    "leaps, erf": Comparison(lambda: runs_of(erf(), "diffusion", N=10**6), ADAPTIVE),
    "replay, swept": Comparison(lambda: {"loss": replayed_losses(64)}),
    "derivative of runs": Comparison(derivative_of_runs),
    "asymptotes, swept": Comparison(lambda: {"error": asymptotes(40)}, ADAPTIVE),
    "curve and derivative": Comparison(curve_and_derivative, ADAPTIVE),
}

BENCHMARKS = {
    "speed of overlaps, erf": Benchmark(
        lambda runs: last_errors(erf(), "overlaps", 10, runs), 2**17, "an example", 10 * N
    ),
    "speed of overlaps, K = M = 8": Benchmark(
        lambda runs: last_errors(erf(K=8, M=8), "overlaps", 1, runs), 2**14, "an example", N
    ),
    "speed of weights, erf": Benchmark(
        lambda runs: last_errors(erf(), "weights", 1, runs), 2**12, "an example", N
    ),
    "speed of leaps, N = 10⁶": Benchmark(
        lambda runs: last_errors(erf(), "diffusion", 400, runs, 10**6), 2**14, "a run to α = 400"
    ),
    "speed of replay": Benchmark(replayed_losses, 2**14, "a row of a setting", ROWS),
    "speed of asymptotes": Benchmark(asymptotes, 10**4, "a cell"),
}
