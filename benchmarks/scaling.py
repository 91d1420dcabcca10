"""How the overlaps engine scales with N, cores, runs and examples. Each case is its own process."""

import functools
import multiprocessing
import resource
import sys
from typing import Any

from report import options, pin, report, timed

BASE = {"N": 1000, "runs": 256, "examples": 20_000, "cores": 1, "keep_runs": True}
MILLION = {"runs": 10**6, "examples": 100, "cores": 2}
CASES = [
    {},
    {"N": 100},
    {"N": 10**6},
    {"cores": 2},
    {"runs": 2560},
    {"examples": 200_000},
    MILLION,
    MILLION | {"keep_runs": False},
]


def measure(case: dict[str, Any]) -> dict[str, Any]:
    pin(case["cores"])
    import jaxdrift as jd

    alphas = [case["examples"] / case["N"] * (i + 1) / 10 for i in range(10)]
    arguments = {name: case[name] for name in ("N", "runs", "keep_runs")}
    call = functools.partial(jd.simulate, jd.SCM(0.5, delta=0.01), alphas, **arguments)
    seconds = timed(lambda: call().code, 1 if case["runs"] > 10**5 else 4)[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return case | {
        "seconds": seconds,
        "ns": 1e9 * seconds / (case["runs"] * case["examples"]),
        "peak MiB": peak >> (20 if sys.platform == "darwin" else 10),
    }


if __name__ == "__main__":
    args = options(__doc__, "scaling", pinned=False)
    context = multiprocessing.get_context("spawn")
    with context.Pool(1, maxtasksperchild=1) as pool:
        report(pool.map(measure, [BASE | case for case in CASES], chunksize=1), args)
