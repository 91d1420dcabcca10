"""The time of one row in `replay`, beside River and a Numba loop, and its growth with the rows."""

import functools
import math
import subprocess
import sys
from typing import Any

import numba
import numpy as np
from report import in_turns, options, report, timed
from river import linear_model, optim, preprocessing

import jaxdrift as jd

N, ROWS, SETTINGS = 8, 10**5, 1024
MODEL = jd.Softmax(0.4, threshold_eta=0.04)
GRID = {"eta": np.geomspace(0.01, 4, 32), "gamma": np.geomspace(1e-4, 0.1, 32)}


def stream(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, N))
    turning = np.cos(np.arange(rows)[:, None] / 3000 + np.arange(N))
    return X * np.arange(1, N + 1) + 5, (X * turning).sum(axis=1) + rng.normal(size=rows) > 0


def with_river(rows: list[dict[int, float]], labels: list[bool]) -> float:
    """The same learner as `MODEL`. Its two parts are called directly, which beats a pipeline."""
    scaler = preprocessing.StandardScaler()
    learner = linear_model.LogisticRegression(optim.SGD(0.1), intercept_lr=0.01)
    wrong = 0
    for x, label in zip(rows, labels, strict=True):
        scaler.learn_one(x)
        x = scaler.transform_one(x)
        wrong += learner.predict_one(x) != label
        learner.learn_one(x, label)
    return wrong / len(rows)


@numba.njit(fastmath=True)
def with_numba(X: Any, y: Any, etas: Any, gammas: Any) -> np.ndarray:
    """The errors on rows that are scaled already. It holds only the difference of the students."""
    errors = np.zeros((len(etas), len(gammas)))
    for i, j in np.ndindex(errors.shape):
        w, bias, rate, kept = np.zeros(N), 0.0, 2 * etas[i] / N, 1 - gammas[j] / N
        for t in range(len(X)):
            logit = bias
            for k in range(N):
                logit += w[k] * X[t, k]
            errors[i, j] += (logit > 0) != y[t]
            a = y[t] - 1 / (1 + math.exp(-logit))
            for k in range(N):
                w[k] = kept * w[k] + rate * a * X[t, k]
            bias += 0.01 * a
    return errors / len(X)


def one(X: Any, y: Any, model: Any = MODEL) -> Any:
    return jd.replay(model, X, y, start=np.zeros((2, N))).error


def swept(X: Any, y: Any) -> np.ndarray:
    return jd.sweep(lambda model: one(X, y, model), MODEL, GRID, progress=False).value.values


def at_size(task: str, rows: int) -> dict[str, Any]:
    """Measures in a process of its own, which inherits the core, for the sake of its memory."""
    code = (
        "import resource, replay; from report import timed;"
        f"data = replay.stream({rows}); seconds = timed(lambda: replay.{task}(*data), 1)[1];"
        "print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)"
    )
    found = subprocess.check_output([sys.executable, "-c", code], cwd=sys.path[0])
    seconds, memory = map(float, found.split())
    return {"task": f"{task}, {rows:,} rows", "seconds": seconds, "peak MiB": memory}


if __name__ == "__main__":
    args = options(__doc__, "replay")
    X, y = stream(ROWS)
    counts = np.arange(1, ROWS + 1)[:, None]
    means = X.cumsum(axis=0) / counts
    scaled = (X - means) / np.sqrt(np.maximum((X**2).cumsum(axis=0) / counts - means**2, 1e-12))
    calls = {
        "River": functools.partial(
            with_river, [dict(enumerate(x)) for x in X.tolist()], y.tolist()
        ),
        "replay": functools.partial(one, X, y),
        "Numba, for each of 1,024": functools.partial(with_numba, scaled, y, *GRID.values()),
        "sweep, for each of 1,024": functools.partial(swept, X, y),
    }
    first = [timed(call, 0) for call in calls.values()]
    np.testing.assert_allclose(first[1][0], first[0][0], atol=2 / ROWS)
    np.testing.assert_allclose(first[3][0], first[2][0], atol=2 / ROWS)
    seconds = in_turns(*calls.values(), rounds=3)
    each = 1e9 * np.array(seconds) / ROWS / [1, 1, SETTINGS, SETTINGS]
    rows = [
        {"task": task, "ns a row": ns, "times River's speed": each[0] / ns, "first call (s)": x[1]}
        for task, ns, x in zip(calls, each.tolist(), first, strict=True)
    ]
    report(rows + [at_size(task, n) for task in ("one", "swept") for n in (10**5, 10**6)], args)
