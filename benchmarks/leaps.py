"""The diffusion engine beside the overlaps engine and Numba: erf to α = 400, with 41 records."""

import functools

import numba_loop
import numpy as np
from report import in_turns, options, report, timed
from setting import Setting

import jaxdrift as jd

ERF, ALPHAS, N, RUNS = jd.SCM(0.5, delta=0.005), np.linspace(0, 400, 41), 1000, 256

if __name__ == "__main__":
    args = options(__doc__, "leaps")
    cases = [("overlaps", N), ("diffusion", N), ("diffusion", 10**6), ("diffusion", 10**12)]
    calls = [
        functools.partial(jd.simulate, ERF, ALPHAS, N=n, runs=RUNS, engine=engine)
        for engine, n in cases
    ]
    found = [timed(call, 1) for call in calls]
    exact, leapt = (np.asarray(runs.error[:, 1:]) for runs, *_ in found[:2])
    stderr = np.sqrt((exact.var(axis=0) + leapt.var(axis=0)) / RUNS)
    assert np.all(abs(exact.mean(axis=0) - leapt.mean(axis=0)) < 5 * stderr)

    loop = functools.partial(numba_loop.run, Setting.of(ERF, N), 4 * N, 0)
    theirs, *times = in_turns(loop, *calls, rounds=4)
    theirs *= ALPHAS[-1] / 4
    rows = [
        {"engine": engine, "N": n, "a run (ms)": 1e3 * time / RUNS, "compilation (s)": first[2]}
        | {"over overlaps": times[0] / time, "over Numba at N = 1000": theirs * RUNS / time}
        for (engine, n), time, first in zip(cases, times, found, strict=True)
    ]
    other = functools.partial(jd.simulate, ERF, ALPHAS[:7], N=2 * N, runs=5, engine="diffusion")
    rows.append({"engine": "other times, N and runs", "compilation (s)": timed(other, 2)[2]})
    report(rows, args)
