"""The engines beside three baselines: the time of one example in one run, at N = 1000."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax_loop
import numba_loop
import numpy as np
import numpy_loop
from report import in_turns, options, report, timed
from setting import Setting

import jaxdrift as jd

N, RUNS = 1000, 256
ERF = jd.SCM(0.5, delta=0.01)
MODELS = {"LVQ1": jd.LVQ(1, delta=1), "erf": ERF, "ReLU": ERF.replace(activation="relu")}

# Takes the setting and the numbers of examples and of runs, and returns every run's W and B.
Baseline = Callable[[Setting, int, int], Any]


def in_threads(run: Callable[..., Any], threads: int) -> Baseline:
    def runs(setting: Setting, examples: int, count: int) -> Any:
        with ThreadPoolExecutor(threads) as pool:
            found = pool.map(functools.partial(run, setting, examples), range(count))
            return tuple(map(np.stack, zip(*found, strict=True)))

    return runs


def check(model: jd.LVQ | jd.SCM, R: Any, Q: Any, alpha: float, start: Any = None) -> None:
    """The runs must follow the flow, and be sharp enough to tell it from one 40% slower."""
    ends = np.hstack([np.reshape(x, (len(x), -1)) for x in (R, Q)])
    curve = jd.integrate(model, [0.6 * alpha, alpha], start=start)
    flows = np.hstack([curve.R.reshape(2, -1), curve.Q.reshape(2, -1)])
    stderr = ends.std(axis=0, ddof=1) / len(ends) ** 0.5 + 1e-12  # a fixed length is only rounded
    slower, right = (abs(ends.mean(axis=0) - flows) / stderr).max(axis=1)
    assert right < 6 < slower, (right, slower)


def baseline_rows(model: jd.LVQ | jd.SCM, cores: int) -> tuple[list[dict[str, Any]], dict]:
    """The rows, and the fastest time for many runs and for one."""
    baselines = {
        "NumPy": in_threads(numpy_loop.run, 1),
        "Numba": in_threads(numba_loop.run, cores),
        "plain JAX": jax_loop.runs,
    }
    setting, rows, best = Setting.of(model, N), [], {RUNS: np.inf, 1: np.inf}
    for name, runs in baselines.items():
        # The loops' time for an example does not depend on the number of runs; JAX's may.
        sizes = [(32, N), (1, 2 * N)] + [(RUNS, 40)] * (name == "plain JAX")
        found = [timed(functools.partial(runs, setting, n, count), 2) for count, n in sizes]
        W, B = map(np.asarray, found[0][0])
        check(model, W @ B.mT, W @ W.mT, 1)
        each = [t / (count * n) for (count, n), (_, t, _) in zip(sizes, found, strict=True)]
        best = {RUNS: min(best[RUNS], *each), 1: min(best[1], each[1])}
        rows.append({"simulator": name, "ns": 1e9 * min(each), "compilation (s)": found[0][2]})
    return rows, best


def measure(name: str, model: jd.LVQ | jd.SCM, cases: list[tuple], cores: int) -> list[dict]:
    rows, best = baseline_rows(model, cores)
    for engine, runs, alpha in cases:
        call = functools.partial(jd.simulate, model, [alpha], N=N, runs=runs, engine=engine)
        result, _, compiling = timed(call, 1)
        if alpha == 1:
            check(model, result.R[:, 0], result.Q[:, 0], alpha)
        # Numba is timed again beside it. Weights are timed in short calls, of whole tiles.
        count = 16 if engine == "weights" else runs
        call = functools.partial(call, runs=count)
        loop = functools.partial(
            in_threads(numba_loop.run, cores), Setting.of(model, N), 4 * N, cores
        )
        theirs, seconds = in_turns(loop, call)
        each, fastest = (
            seconds / (count * alpha * N),
            min(best[runs], theirs / (4 * N * min(runs, cores))),
        )
        row = {"simulator": f"{engine}, runs={runs}", "ns": 1e9 * each}
        rows.append(row | {"compilation (s)": compiling, "over the fastest": fastest / each})
    return [{"model": name} | row for row in rows]


if __name__ == "__main__":
    args = options(__doc__, "simulate", model=["all", *MODELS, "K=M=8"])
    weights, rows = ("weights", RUNS, 1), []
    for name, model in MODELS.items():
        if args.model in ("all", name):
            cases = [("overlaps", RUNS, 40), ("overlaps", 1, 1000), weights]
            rows += measure(name, model, cases, args.cores)
            rows += measure(f"{name}, δ = 0", model.replace(delta=0), [weights], args.cores)
    if args.model in ("all", "K=M=8"):
        rows += measure(
            "erf, K = M = 8", ERF.replace(K=8, M=8), [("overlaps", RUNS, 1)], args.cores
        )
    report(rows, args)
