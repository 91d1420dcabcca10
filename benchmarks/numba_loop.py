"""Runs on real vectors as a compiled loop: in place, vectorised, and in parallel over runs."""

import math

import numba
import numpy as np
from setting import Setting, first_vectors

_KINDS = "lvq1", "erf", "relu"
compiled = numba.njit(fastmath=True, error_model="numpy", nogil=True)


@compiled
def dot(x: np.ndarray, y: np.ndarray) -> float:
    total = 0.0
    for n in range(len(x)):
        total += x[n] * y[n]
    return total


@compiled
def mix(p: float, x: np.ndarray, q: float, y: np.ndarray) -> None:
    for n in range(len(x)):
        x[n] = p * x[n] + q * y[n]


@compiled
def fill(rng: np.random.Generator, x: np.ndarray) -> None:
    for n in range(len(x)):
        x[n] = rng.standard_normal()


@compiled
def drift(
    rng: np.random.Generator, B: np.ndarray, U: np.ndarray, squares: np.ndarray, delta: float
) -> None:
    """Turns the teachers B at random. U and `squares` are room to work in."""
    M, c = len(B), 1 - delta / B.shape[1]
    for m in range(M):
        fill(rng, U[m])
        for l in range(M):
            mix(1.0, U[m], -dot(U[m], B[l]), B[l])
        for l in range(m):
            mix(1.0, U[m], -dot(U[m], U[l]) / squares[l], U[l])
        squares[m] = dot(U[m], U[m])
    for m in range(M):
        mix(c, B[m], math.sqrt((1 - c * c) / squares[m]), U[m])


@compiled
def _g(kind: int, x: float) -> float:
    return math.erf(x / math.sqrt(2)) if kind == 1 else max(x, 0.0)


@compiled
def _run(
    rng: np.random.Generator, W: np.ndarray, B: np.ndarray, examples: int, kind: int, rates: tuple
) -> None:
    (K, N), M, (eta, delta, gamma) = W.shape, len(B), rates
    U, xi, h, squares = np.empty((M, N)), np.empty(N), np.empty(K), np.empty(M)
    for _ in range(examples):
        if delta:
            drift(rng, B, U, squares, delta)
        fill(rng, xi)
        if kind == 0:
            label = int(rng.random() > 0.5)
            mix(math.sqrt(0.5), xi, 1.0, B[label])
            for k in range(K):
                h[k] = dot(W[k], W[k]) - 2 * dot(W[k], xi)
            winner = np.argmin(h)
            for k in range(K):
                gain = (k == winner) * (eta if k == label else -eta) / N
                if gain or gamma:
                    mix(1 - gamma / N - gain, W[k], gain, xi)
        else:
            residual = 0.0
            for m in range(M):
                residual += _g(kind, dot(B[m], xi))
            for k in range(K):
                h[k] = dot(W[k], xi)
                residual -= _g(kind, h[k])
            for k in range(K):
                bell = math.sqrt(2 / math.pi) * math.exp(-(h[k] ** 2) / 2)
                slope = bell if kind == 1 else 1.0 * (h[k] > 0)
                mix(1 - gamma / N, W[k], eta / N * residual * slope, xi)


def run(setting: Setting, examples: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    # SFC64 is NumPy's fastest generator.
    rng = np.random.Generator(np.random.SFC64(seed))
    W, B = first_vectors(setting)
    _run(rng, W, B, examples, _KINDS.index(setting.kind), setting.rates)
    return W, B
