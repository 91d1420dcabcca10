"""Examples per second of the engines beside a NumPy loop, at N = 1000 with drift and 256 runs."""

import time
from typing import Any

import numpy as np
import numpy_loop
from report import options, report, timed

import jaxdrift as jd

N, RUNS = 1000, 256


def numpy_seconds(model: jd.LVQ | jd.SCM) -> float:
    """The time of one example, from runs that are checked to follow the flow."""
    times, ends = [], []
    for seed in range(8):
        began = time.perf_counter()
        end = numpy_loop.run(model, N, 3 * N, seed)
        times.append((time.perf_counter() - began) / (3 * N))
        ends.append(np.append(end.R, end.Q))
    flow = jd.integrate(model, [3]).final
    stderr = np.std(ends, axis=0, ddof=1) / len(ends) ** 0.5
    assert np.all(abs(np.mean(ends, axis=0) - np.append(flow.R, flow.Q)) < 6 * stderr)
    return min(times)


def measure(name: str, model: jd.LVQ | jd.SCM) -> list[dict[str, Any]]:
    baseline = numpy_seconds(model)
    rows: list[dict[str, Any]] = [
        {"model": name, "simulator": "NumPy loop", "ns an example": 1e9 * baseline}
    ]
    for engine, runs, alpha in ("overlaps", RUNS, 20), ("overlaps", 1, 200), ("weights", RUNS, 0.1):
        _, seconds, compiling = timed(
            lambda engine=engine, runs=runs, alpha=alpha: jd.simulate(
                model, [alpha], N=N, runs=runs, engine=engine
            )
        )
        each = seconds / (runs * alpha * N)
        rows.append(
            {
                "model": name,
                "simulator": f"{engine}, runs={runs}",
                "ns an example": 1e9 * each,
                "ratio": baseline / each,
                "compilation (s)": compiling,
            }
        )
    return rows


if __name__ == "__main__":
    args = options(__doc__, "simulate")
    erf = jd.SCM(0.5, delta=0.01)
    models = {"LVQ1": jd.LVQ(1, delta=1), "erf": erf, "ReLU": erf.replace(activation="relu")}
    report([row for name, model in models.items() for row in measure(name, model)], args)
