"""Runs on real vectors as a compiled loop: in place, vectorised, and in parallel over runs."""

import math

import numba
import numpy as np
from setting import Setting, first_vectors

_KINDS = "lvq1", "erf", "relu"
compiled = numba.njit(fastmath=True, error_model="numpy", nogil=True)


@compiled
def _dot(x: np.ndarray, y: np.ndarray) -> float:
    total = 0.0
    for n in range(len(x)):
        total += x[n] * y[n]
    return total


@compiled
def _mix(p: float, x: np.ndarray, q: float, y: np.ndarray) -> None:
    for n in range(len(x)):
        x[n] = p * x[n] + q * y[n]


@compiled
def _fill(rng: np.random.Generator, x: np.ndarray) -> None:
    for n in range(len(x)):
        x[n] = rng.standard_normal()


@compiled
def _g(kind: int, x: float) -> float:
    return math.erf(x / math.sqrt(2)) if kind == 1 else max(x, 0.0)


@compiled
def _run(
    rng: np.random.Generator, W: np.ndarray, B: np.ndarray, examples: int, kind: int, rates: tuple
) -> None:
    (K, N), M, (eta, delta, gamma) = W.shape, len(B), rates
    U, xi, h, squares = np.empty((M, N)), np.empty(N), np.empty(K), np.empty(M)
    c = 1 - delta / N
    s = math.sqrt(1 - c * c)
    for _ in range(examples):
        if delta:
            for m in range(M):
                _fill(rng, U[m])
                for l in range(M):
                    _mix(1.0, U[m], -_dot(U[m], B[l]), B[l])
                for l in range(m):
                    _mix(1.0, U[m], -_dot(U[m], U[l]) / squares[l], U[l])
                squares[m] = _dot(U[m], U[m])
            for m in range(M):
                _mix(c, B[m], s / math.sqrt(squares[m]), U[m])
        _fill(rng, xi)
        if kind == 0:
            label = int(rng.random() > 0.5)
            _mix(math.sqrt(0.5), xi, 1.0, B[label])
            for k in range(K):
                h[k] = _dot(W[k], W[k]) - 2 * _dot(W[k], xi)
            winner = np.argmin(h)
            for k in range(K):
                gain = (k == winner) * (eta if k == label else -eta) / N
                if gain or gamma:
                    _mix(1 - gamma / N - gain, W[k], gain, xi)
        else:
            residual = 0.0
            for m in range(M):
                residual += _g(kind, _dot(B[m], xi))
            for k in range(K):
                h[k] = _dot(W[k], xi)
                residual -= _g(kind, h[k])
            for k in range(K):
                bell = math.sqrt(2 / math.pi) * math.exp(-(h[k] ** 2) / 2)
                slope = bell if kind == 1 else 1.0 * (h[k] > 0)
                _mix(1 - gamma / N, W[k], eta / N * residual * slope, xi)


def run(setting: Setting, examples: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    # SFC64 is NumPy's fastest generator.
    rng = np.random.Generator(np.random.SFC64(seed))
    W, B = first_vectors(setting)
    _run(rng, W, B, examples, _KINDS.index(setting.kind), setting.rates)
    return W, B
