"""The speed of `branches` for erf with K = M = 3, beside a continuation with SciPy."""

from typing import Any

import numpy as np
from report import in_turns, options, report, timed
from scipy.optimize import root
from scipy_theory import Machine

import jaxdrift as jd

MODEL, MACHINE = jd.SCM(0.5, K=3, M=3), Machine(3)
NEAR_THE_FOLD = 0.015, 0.025


def scipy_fold(first: np.ndarray, length: float) -> float:
    """Follows the specialised branch by pseudo-arclength, with steps of that length, until δ turns.
    A vanishing eigenvector then joins the unknowns, to solve for the fold.
    """

    def flow(z: np.ndarray) -> np.ndarray:
        return MACHINE.flow(0, z[:-1], 0.5, z[-1], 0)

    points = [np.append(first, NEAR_THE_FOLD[0])]
    beside = NEAR_THE_FOLD[0] * 1.001
    points.append(np.append(root(lambda x: flow(np.append(x, beside)), first).x, beside))
    while points[-1][-1] > points[-2][-1]:
        tangent = (points[-1] - points[-2]) / np.linalg.norm(points[-1] - points[-2])
        guess = points[-1] + length * tangent
        points.append(root(lambda z, g=guess, t=tangent: [*flow(z), t @ (z - g)], guess).x)

    chord = (points[-1] - points[-3])[:-1]
    chord /= np.linalg.norm(chord)

    def at_a_fold(unknowns: np.ndarray) -> np.ndarray:
        z, mode = np.split(unknowns, [len(first) + 1])
        push = 1e-5 * np.append(mode, 0)
        return np.hstack([flow(z), (flow(z + push) - flow(z - push)) / 2e-5, mode @ chord - 1])

    return root(at_a_fold, np.append(points[-2], chord)).x[len(first)]


def whole_diagram() -> dict[str, Any]:
    found, seconds, compiling = timed(lambda: jd.branches(MODEL, "delta", (0, 0.04)))
    task = f"δ from 0 to 0.04: {len(found)} branches, {len(found.bifurcations)} bifurcations"
    return {"task": task, "jaxdrift (ms)": 1e3 * seconds, "compilation (s)": compiling}


def fold() -> dict[str, Any]:
    """Both begin at the same fixed point. SciPy gets the fastest steps that give 10⁻⁸."""
    start = jd.asymptote(MODEL.replace(delta=NEAR_THE_FOLD[0]))
    first = MACHINE.pack(np.asarray(start.R), np.asarray(start.Q))

    def ours() -> float:
        found = jd.branches(MODEL, "delta", NEAR_THE_FOLD, start=start)
        return max(x.value for x in found.bifurcations if x.kind == "fold")

    value, trials = ours(), [lambda h=h: scipy_fold(first, h) for h in (0.01, 0.03, 0.1)]
    right = [call for call in trials if abs(call() - value) < 1e-8]
    fast, *slow = in_turns(ours, *right, rounds=5)
    times = {"jaxdrift (ms)": 1e3 * fast, "SciPy (ms)": 1e3 * min(slow)}
    return {"task": f"the fold, at {value:.8f}", **times, "ratio": min(slow) / fast}


if __name__ == "__main__":
    args = options(__doc__, "branches")
    report([whole_diagram(), fold()], args)
