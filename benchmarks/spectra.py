"""Spectra beside white inputs, and runs on a table beside a Numba loop, for erf with K = M = 2."""

import math
from typing import Any

import numpy as np
from numba_loop import compiled, dot, drift, mix
from report import in_turns, options, report, timed
from sklearn.datasets import load_digits

import jaxdrift as jd

ERF, ALPHAS = jd.SCM(0.5, delta=0.005), np.linspace(0, 800, 201)


def banded(bands: int) -> jd.SCM:
    return ERF.replace(spectrum=jd.Spectrum(np.linspace(0.1, 3, bands)))


def theory() -> list[dict[str, Any]]:
    models = {"white": ERF, "32 bands": banded(32), "320 bands": banded(320)}
    calls = [lambda model=model: jd.integrate(model, ALPHAS) for model in models.values()]
    compiling = [timed(call, 1)[2] for call in calls]
    times = in_turns(*calls)
    rows = [
        {"task": f"a curve, {name}", "s": s, "over the row above": s / above, "compilation (s)": c}
        for name, s, above, c in zip(models, times, [times[0], *times], compiling, strict=False)
    ]
    _, s, c = timed(lambda: jd.asymptote(models["32 bands"]))
    table = np.random.default_rng(0).normal(size=(60_000, 784))
    return [
        *rows,
        {"task": "an asymptote, 32 bands", "s": s, "compilation (s)": c},
        {"task": "Spectrum.of, 60,000 × 784", "s": timed(lambda: jd.Spectrum.of(table), 1)[1]},
    ]


@compiled
def learn(rng: Any, X: np.ndarray, W: np.ndarray, B: np.ndarray, examples: int, rates: Any) -> None:
    (K, N), (eta, delta) = W.shape, rates
    U, squares, h = np.empty_like(B), np.empty(len(B)), np.empty(K)
    for _ in range(examples):
        if delta:
            drift(rng, B, U, squares, delta)
        xi, residual = X[int(rng.random() * len(X))], 0.0
        for m in range(len(B)):
            residual += math.erf(dot(B[m], xi) / math.sqrt(2))
        for k in range(K):
            h[k] = dot(W[k], xi)
            residual -= math.erf(h[k] / math.sqrt(2))
        for k in range(K):
            slope = math.sqrt(2 / math.pi) * math.exp(-(h[k] ** 2) / 2)
            mix(1.0, W[k], eta / N * residual * slope, xi)


def on_a_table(name: str, table: np.ndarray, delta: float, alpha: int) -> dict[str, Any]:
    """Our time includes scaling the table and the error over all its rows; Numba's does not."""
    model, N = ERF.replace(delta=delta), table.shape[1]
    X = (table - table.mean(axis=0)) / np.sqrt(table.var(axis=0).mean())
    start = jd.RandomStart(0.5 * np.eye(2))

    def loop(seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.Generator(np.random.SFC64(seed))
        W, B = (np.linalg.qr(rng.normal(size=(N, 2)))[0].T.copy() for _ in range(2))
        learn(rng, X, W := 0.5**0.5 * W, B, alpha * N, (float(model.eta), delta))
        return W, B

    def ours(alpha: int = alpha) -> jd.Runs:
        return jd.simulate(model, [alpha], data=table, runs=64, start=start)

    runs, _, compiling = timed(ours, 1)
    W, B = map(np.stack, zip(*map(loop, range(32)), strict=True))
    for a, b in (W @ B.mT, np.asarray(runs.R[:, 0])), (W @ W.mT, np.asarray(runs.Q[:, 0])):
        a, b = a.sum(axis=(1, 2)), b.sum(axis=(1, 2))
        assert abs(a.mean() - b.mean()) < 5 * np.sqrt(a.var() / len(a) + b.var() / len(b))
    theirs, each = in_turns(lambda: [loop(seed) for seed in range(16)], ours, rounds=5)
    theirs, each = theirs / (16 * alpha * N), each / (64 * alpha * N)
    task = f"an example on {name}, δ = {delta:g}"
    times = {"s": each, "Numba (s)": theirs, "ratio": theirs / each}
    times["a call without examples (s)"] = timed(lambda: ours(0))[1]
    return {"task": task, **times, "compilation (s)": compiling}


if __name__ == "__main__":
    args = options(__doc__, "spectra")
    digits, wide = load_digits().data, np.random.default_rng(0).normal(size=(10_000, 784))
    tables = ("the digits", digits, 400), ("10,000 × 784", wide, 40)
    rows = [on_a_table(name, X, delta, alpha) for name, X, alpha in tables for delta in (0.01, 0.0)]
    report([*theory(), *rows], args)
