"""One run on real vectors as a plain NumPy loop."""

import numpy as np
from scipy.special import erf
from setting import Setting, first_vectors


def run(setting: Setting, examples: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng, (W, B) = np.random.default_rng(seed), first_vectors(setting)
    (M, N), kind, (eta, delta, gamma) = B.shape, setting.kind, setting.rates
    c = 1 - delta / N
    s = np.sqrt(1 - c**2)

    for _ in range(examples):
        if delta:
            U = rng.standard_normal((M, N))
            U -= U @ B.T @ B
            B = c * B + s * np.linalg.inv(np.linalg.cholesky(U @ U.T)) @ U
        xi = rng.standard_normal(N)
        if kind == "lvq1":
            label = int(rng.random() > 0.5)
            towards = B[label] + np.sqrt(0.5) * xi - W
            winner = np.argmin(np.einsum("kn,kn->k", towards, towards))
            W *= 1 - gamma / N
            W[winner] += (eta if winner == label else -eta) / N * towards[winner]
        else:
            h, b = W @ xi, B @ xi
            if kind == "erf":
                residual = erf(b / np.sqrt(2)).sum() - erf(h / np.sqrt(2)).sum()
                a = residual * np.sqrt(2 / np.pi) * np.exp(-(h**2) / 2)
            else:
                a = (np.maximum(b, 0).sum() - np.maximum(h, 0).sum()) * (h > 0)
            W = (1 - gamma / N) * W + (eta / N * a)[:, None] * xi
    return W, B
