"""The time of a row in `replay`, beside Numba, River and Vowpal Wabbit; compilation and memory."""

import functools
import math
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numba
import numpy as np
import psutil
import vowpalwabbit
from report import in_turns, options, report, timed
from river import linear_model, optim, preprocessing

import jaxdrift as jd

SHAPES = (8, 2), (13, 2), (47, 6), (300, 12), (1500, 3)  # columns and labels
ETA, THRESHOLD_ETA = 0.4, 0.04
# The most rows and numbers of a table. The slower learners get its beginning.
MOST_ROWS, NUMBERS, NUMBERS_FOR_WABBIT, WEIGHT_STEPS_FOR_RIVER = 500_000, 4 * 10**7, 10**6, 10**6
GRID = {"eta": np.geomspace(0.01, 4, 32), "gamma": np.geomspace(1e-4, 0.1, 32)}
SWEPT_ROWS = 50_000
LARGE = 250_000, 200  # the table whose memory is measured

type Line = dict[str, str | float]


def stream(rows: int, N: int, K: int) -> tuple[np.ndarray, np.ndarray]:
    """Columns with their own means and units, and noisy labels whose teachers turn slowly."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, N))
    first, second = (X @ rng.normal(size=(N, K)) / N**0.5 for _ in range(2))
    angle = np.arange(rows)[:, None] / (400 * N)
    fields = first * np.cos(angle) + second * np.sin(angle) + 0.2 * rng.normal(size=(rows, K))
    X *= 1 + np.arange(N) % 8
    X += 5
    return X, fields.argmax(axis=1)


def model_for(K: int) -> jd.Softmax:
    return jd.Softmax(ETA, clusters=range(K), threshold_eta=THRESHOLD_ETA)


def with_replay(X: np.ndarray, y: np.ndarray, K: int) -> tuple[np.ndarray, np.ndarray]:
    found = jd.replay(model_for(K), X, y, labels=range(K))
    return np.asarray(found.error), np.asarray(found.losses)


@numba.njit(fastmath=True, error_model="numpy")
def with_numba(X: np.ndarray, y: np.ndarray, K: int, gamma: float) -> tuple[float, np.ndarray]:
    """The loop of `replay`, scaling included, but without any check of the table."""
    rows, N = X.shape
    W, thresholds, means, squares = np.zeros((K, N)), np.zeros(K), np.zeros(N), np.zeros(N)
    x, h, losses, wrong = np.empty(N), np.empty(K), np.empty(rows), 0
    for t in range(rows):
        share = 1 / (t + 1)
        for j in range(N):
            before = X[t, j] - means[j]
            means[j] += before * share
            after = X[t, j] - means[j]
            squares[j] += before * after
            x[j] = after / math.sqrt(squares[j] * share) if squares[j] > 0 else 0.0
        best = 0
        for k in range(K):
            field = -thresholds[k]
            for j in range(N):
                field += W[k, j] * x[j]
            h[k] = field
            if field > h[best]:
                best = k
        largest, told, total = h[best], h[y[t]], 0.0
        for k in range(K):
            h[k] = math.exp(h[k] - largest)
            total += h[k]
        wrong += best != y[t]
        losses[t] = math.log(total) + largest - told
        for k in range(K):
            a = (k == y[t]) - h[k] / total
            thresholds[k] -= THRESHOLD_ETA / N * a
            rate, kept = ETA / N * a, 1 - gamma / N
            for j in range(N):
                W[k, j] = kept * W[k, j] + rate * x[j]
    return wrong / rows, losses


def with_river(rows: list[dict[int, float]], labels: list[int], K: int) -> float:
    """For two labels the same learner as ours. Calling its two parts directly beats a pipeline."""
    N, scaler = len(rows[0]), preprocessing.StandardScaler()
    learner = linear_model.SoftmaxRegression(optim.SGD(ETA / N))
    if K == 2:
        rate, intercept_rate = 2 * ETA / N, 2 * THRESHOLD_ETA / N
        learner = linear_model.LogisticRegression(optim.SGD(rate), intercept_lr=intercept_rate)
    wrong = 0
    for x, label in zip(rows, labels, strict=True):
        scaler.learn_one(x)
        x = scaler.transform_one(x)
        wrong += learner.predict_one(x) != label
        learner.learn_one(x, label)
    return wrong / len(rows)


def wabbit_from_cache(X: np.ndarray, y: np.ndarray, K: int, folder: Path) -> Callable[[], float]:
    """Writes the table as Vowpal Wabbit's cache. Returns a pass over that, which predicts each row
    and then learns it. Its default steps adapt to each column's unit, in place of our scaling.
    """
    text, cache = folder / f"{X.shape[1]}.txt", folder / f"{X.shape[1]}.cache"
    line = "%d | " + " ".join(f"{j}:%.6g" for j in range(X.shape[1]))
    np.savetxt(text, np.column_stack([2 * y - 1 if K == 2 else y + 1, X]), line)
    task = ["--binary"] if K == 2 else ["--oaa", str(K)]
    files = ["--data", str(text), "--cache_file", str(cache)]

    def one_pass() -> float:
        arguments = [*task, *files, "--loss_function", "logistic", "--quiet"]
        learner = vowpalwabbit.Workspace(arg_list=arguments)
        assert learner.get_weighted_examples() == len(X)
        wrong = learner.get_sum_loss()
        learner.finish()
        return wrong / len(X)

    one_pass()
    text.write_text("")  # so that only the cache can give the rows
    return one_pass


def one_setting(N: int, K: int, folder: Path) -> Line:
    X, y = stream(min(MOST_ROWS, NUMBERS // N), N, K)
    for_wabbit, for_river = NUMBERS_FOR_WABBIT // N, WEIGHT_STEPS_FOR_RIVER // (N * K) // 4
    as_dicts = [dict(enumerate(x)) for x in X[:for_river].tolist()]
    learnt, first_call, _ = timed(lambda: jd.replay(model_for(K), X, y, labels=range(K)), 0)
    calls = {
        "replay": (functools.partial(with_replay, X, y, K), len(X)),
        "predict": (functools.partial(learnt.predict, X), len(X)),
        "Numba": (functools.partial(with_numba, X, y, K, 0.0), len(X)),
        "Vowpal Wabbit": (wabbit_from_cache(X[:for_wabbit], y[:for_wabbit], K, folder), for_wabbit),
        "River": (functools.partial(with_river, as_dicts, y[:for_river].tolist(), K), for_river),
    }
    error, losses = calls["replay"][0]()
    numbas_error, numbas_losses = calls["Numba"][0]()
    np.testing.assert_allclose(losses, numbas_losses, atol=1e-9)
    np.testing.assert_allclose(error, numbas_error, atol=2 / len(X))
    if K == 2:
        ours = with_replay(X[:for_river], y[:for_river], K)[0]
        np.testing.assert_allclose(calls["River"][0](), ours, atol=2 / for_river)
    seconds = in_turns(*(call for call, _ in calls.values()), rounds=5)
    each = {name: 1e9 * x / calls[name][1] for name, x in zip(calls, seconds, strict=True)}
    return {
        "task": f"{N} × {K}",
        **{f"{name} (ns a row)": ns for name, ns in each.items()},
        "times Numba's speed": each["Numba"] / each["replay"],
        "first call (s)": first_call,
        "compilations for other rows": compilations(lambda: with_replay(X[:1234], y[:1234], K)),
    }


def compilations(call: Callable[[], object]) -> int:
    events = []

    def listen(event: str, _: float, **__: object) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    call()
    jax.monitoring.unregister_event_duration_listener(listen)
    return events.count("/jax/core/compile/backend_compile_duration")


@numba.njit(fastmath=True, error_model="numpy")
def swept_by_numba(
    X: np.ndarray, y: np.ndarray, etas: np.ndarray, gammas: np.ndarray
) -> np.ndarray:
    """The errors on 8 columns that are scaled already. It holds only the students' difference."""
    errors, N = np.zeros((len(etas), len(gammas))), 8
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
            bias += 2 * THRESHOLD_ETA / N * a
    return errors / len(X)


def swept(X: np.ndarray, y: np.ndarray, grid: dict[str, np.ndarray]) -> np.ndarray:
    errors = jd.sweep(lambda m: jd.replay(m, X, y).error, model_for(2), grid, progress=False)
    return errors.value.values


def many_settings() -> Line:
    X, y = stream(SWEPT_ROWS, 8, 2)
    counts = np.arange(1, len(X) + 1)[:, None]
    means = X.cumsum(axis=0) / counts
    scaled = (X - means) / np.sqrt(np.maximum((X**2).cumsum(axis=0) / counts - means**2, 1e-12))
    ours = functools.partial(swept, X, y, GRID)
    numbas = functools.partial(swept_by_numba, scaled, y, *GRID.values())
    errors, first_call, _ = timed(ours, 0)
    np.testing.assert_allclose(errors, numbas(), atol=2 / len(X))
    each = [1e9 * x / len(X) / errors.size for x in in_turns(ours, numbas, rounds=2)]
    return {
        "task": f"8 × 2, each of {errors.size:,} settings",
        "replay (ns a row)": each[0],
        "Numba (ns a row)": each[1],
        "times Numba's speed": each[1] / each[0],
        "first call (s)": first_call,
    }


def print_memory(task: str) -> None:
    """Prints the growth of the peak memory in a first call, its compilation included, in tables."""
    X = np.random.default_rng(0).random(LARGE)
    y, model, replay = X[:, 0] > X[:, 1], model_for(2), jd.replay
    before = psutil.Process().memory_info().rss
    if task == "sweep":
        swept(X, y, {"eta": np.array([0.1, 0.2])})
    else:
        replay(model, X, y, delay=100 if task == "delay" else 0)
    print((peak_bytes() - before) / X.nbytes)


def peak_bytes() -> int:
    """On Linux `getrusage` would also count the process from which this one was started."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory(task: str) -> Line:
    """Measures in a process of its own, which inherits the core."""
    code = f"import replay; replay.print_memory({task!r})"
    tables = float(subprocess.check_output([sys.executable, "-c", code], cwd=sys.path[0]))
    return {"task": "{}, {:,} × {}".format(task, *LARGE), "peak memory (further tables)": tables}


if __name__ == "__main__":
    args = options(__doc__, "replay")
    with tempfile.TemporaryDirectory() as folder:
        lines = [one_setting(N, K, Path(folder)) for N, K in SHAPES]
    report([*lines, many_settings(), *map(memory, ["plain", "delay", "sweep"])], args)
