"""The theory's speed beside SciPy's, for the erf machine with K = M = 2, at equal accuracy."""

import functools
from typing import Any

import numpy as np
import scipy_theory
from report import in_turns, options, report, timed

import jaxdrift as jd


def curve() -> dict[str, Any]:
    """Figure 4's curve. SciPy gets the fastest method and tolerance that are right to 10⁻⁶."""
    alphas, fields = np.linspace(0, 800, 201), (0.5, 0.005, 0)
    exact = scipy_theory.curve(alphas, fields, "RK45", 1e-13)
    fastest = []
    for method in "RK45", "DOP853", "LSODA":
        for rtol in np.geomspace(1e-7, 1e-12, 11):
            solve = functools.partial(scipy_theory.curve, alphas, fields, method, rtol)
            if np.allclose(solve(), exact, rtol=1e-6, atol=0):
                fastest.append((timed(solve, 2)[1], solve))
                break
    model = jd.SCM(0.5, delta=0.005)
    found, _, compiling = timed(ours := lambda: jd.integrate(model, alphas).error, 1)
    np.testing.assert_allclose(found, exact, rtol=1e-6)
    theirs = min(fastest, key=lambda each: each[0])[1]
    slow, *fast = in_turns(theirs, *[ours] * 20, rounds=20)
    return row("one curve", slow, min(fast), compiling)


def plane() -> dict[str, Any]:
    """SciPy solves every hundredth cell, spread over the plane, and its time is scaled up."""
    over = {"eta": np.linspace(0.1, 2, 100), "delta": np.linspace(0.0005, 0.05, 100)}
    found, ours, compiling = timed(lambda: jd.sweep(jd.asymptote, jd.SCM(1), over).error.values, 2)
    etas, deltas = (values[5::10] for values in over.values())
    expected, theirs, _ = timed(
        lambda: [[scipy_theory.asymptote(eta, delta, 0) for delta in deltas] for eta in etas], 1
    )
    np.testing.assert_allclose(found[5::10, 5::10], expected, rtol=1e-9)
    return row("100 × 100 asymptotes", 100 * theirs, ours, compiling)


def optimum() -> dict[str, Any]:
    (value, place), theirs, _ = timed(lambda: scipy_theory.optimum(0.5, 0.005, 0), 2)
    model = jd.SCM(0.5, delta=0.005)
    found, ours, compiling = timed(lambda: jd.optimize(model, ("eta", "gamma"), scan=False), 10)
    np.testing.assert_allclose(found.value, value, rtol=1e-9)
    np.testing.assert_allclose(list(found.params.values()), place, rtol=1e-4)
    return row("one local optimum", theirs, ours, compiling)


def row(task: str, theirs: float, ours: float, compiling: float) -> dict[str, Any]:
    times = {"SciPy (ms)": 1e3 * theirs, "jaxdrift (ms)": 1e3 * ours}
    return {"task": task, **times, "ratio": theirs / ours, "compilation (s)": compiling}


if __name__ == "__main__":
    args = options(__doc__, "theory")
    report([curve(), plane(), optimum()], args)
