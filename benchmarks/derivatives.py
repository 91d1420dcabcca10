"""What derivatives of runs and of curves cost, beside the runs and curves themselves."""

import functools
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from report import in_turns, options, report, timed

import jaxdrift as jd

_KNOTS, _N = 50, 500
_SIZES = {"overlaps": (128, 100), "weights": (4, 20)}  # the runs, and the last α


def error(engine: str, eta: Any, longer: int = 1) -> jax.Array:
    """With a schedule, if `eta` has a number for each knot."""
    runs, end = _SIZES[engine]
    alphas = np.linspace(0, end * longer, 11)
    if np.ndim(eta):
        eta = jd.schedules.linear(np.linspace(0, alphas[-1], _KNOTS), eta)
    return jd.simulate(
        jd.SCM(eta, delta=0.005), alphas, N=_N, runs=runs, engine=engine
    ).error.mean()


def beside(task: str, plain: Callable[[], Any], derivative: Callable[[], Any]) -> dict[str, Any]:
    plain()
    compilation, (without, own) = timed(derivative, 1)[2], in_turns(plain, derivative, rounds=5)
    return {"task": task, "time (s)": own, "ratio": own / without, "compilation (s)": compilation}


def of_runs(engine: str) -> list[dict[str, Any]]:
    """Beside a plain call, which is faster than one under `jit`."""
    knots, plain = np.full(_KNOTS, 0.5), functools.partial(error, engine)
    forward = functools.partial(jax.jvp, plain, (0.5,), (1.0,))
    gradient = jax.value_and_grad(plain)
    rows = [beside(f"{engine}: forward", lambda: plain(0.5), forward)]
    for how, call in {"": gradient, ", under jit": jax.jit(gradient)}.items():
        task = f"{engine}: {_KNOTS} knots{how}"
        rows.append(beside(task, lambda: plain(knots), functools.partial(call, knots)))
    np.testing.assert_allclose(gradient(knots)[1].sum(), forward()[1], rtol=1e-6)
    return [*rows, memory_row(engine)]


def memory(engine: str, longer: int) -> tuple[float, float]:
    """The MiB that the gradient's program works in, and the most that the process has held."""
    knots = np.full(_KNOTS, 0.5)
    compiled = jax.jit(jax.grad(lambda x: error(engine, x, longer))).lower(knots).compile()
    jax.block_until_ready(compiled(knots))
    analysis: Any = compiled.memory_analysis()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return analysis.temp_size_in_bytes / 2**20, peak / 2**10


def memory_row(engine: str) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        short, long = pool.map(memory, [engine] * 2, [1, 10])
    return {
        "task": f"{engine}: memory for ten times the examples",
        "ratio": long[0] / short[0],
        "working memory (MiB)": long[0],
        "ratio of the processes' peaks": long[1] / short[1],
    }


def of_curves() -> list[dict[str, Any]]:
    def mean(x: Any) -> jax.Array:
        model = jd.SCM(x[0], delta=0.005, gamma=x[1])
        return jd.integrate(model, np.linspace(0, 800, 201)).error.mean()

    x, plain = np.array([0.5, 1e-4]), jax.jit(mean)
    tasks = {
        "gradient": jax.jit(jax.grad(mean)),
        "forward": jax.jit(lambda x: jax.jvp(mean, (x,), (x,))),
        "Hessian": jax.jit(jax.hessian(mean)),
    }
    return [beside(f"curve: {k}", lambda: plain(x), lambda f=f: f(x)) for k, f in tasks.items()]


if __name__ == "__main__":
    args = options(__doc__, "derivatives")
    report([*of_runs("overlaps"), *of_runs("weights"), *of_curves()], args)
