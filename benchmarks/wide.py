"""Wide erf machines: four runs in each engine at N = 1000, and an asymptote, with compilation."""

import functools
from typing import Any

from report import options, report, timed

import jaxdrift as jd

ALPHA, RUNS, N = 10, 4, 1000


def engines(K: int, M: int) -> dict[str, Any]:
    row: dict[str, Any] = {"K": K, "M": M}
    for engine in "auto", "weights":
        model = jd.SCM(0.1, delta=0.01, K=K, M=M)
        call = functools.partial(jd.simulate, model, [ALPHA], N=N, runs=RUNS, engine=engine)
        runs, seconds, compiling = timed(call, 2)
        assert runs.ok.all()
        row |= {f"{engine}: first (s)": seconds + compiling, f"{engine}: later (s)": seconds}
    return row


def asymptote(K: int) -> dict[str, Any]:
    first = timed(lambda: jd.asymptote(jd.SCM(0.1, delta=0.001, K=K, M=K)), 0)[1]
    return {"K": K, "M": K, "asymptote: first (s)": first}


if __name__ == "__main__":
    args = options(__doc__, "wide")
    report([engines(8, 4), engines(16, 16), engines(32, 4), asymptote(16)], args)
