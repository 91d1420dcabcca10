"""One run on real vectors as a plain NumPy loop: the baseline of simulate.py."""

import numpy as np
from scipy.special import erf

import jaxdrift as jd


def run(model: jd.LVQ | jd.SCM, N: int, examples: int, seed: int) -> jd.State:
    rng, (K, M), start = np.random.default_rng(seed), model.shape, model.start()
    eta, delta, gamma = float(model.eta), float(model.delta), float(model.gamma)
    priors, means, variances = map(np.asarray, model.inputs())
    kind = getattr(model, "activation", "lvq")
    basis = np.linalg.qr(rng.standard_normal((N, K + M)))[0].T
    B, W = (
        basis[:M],
        np.hstack([start.R, np.linalg.cholesky(start.Q - start.R @ start.R.T)]) @ basis,
    )
    c = 1 - delta / N
    s = np.sqrt(1 - c**2)

    for _ in range(examples):
        if delta:
            U = rng.standard_normal((M, N))
            U -= U @ B.T @ B
            B = c * B + s * np.linalg.inv(np.linalg.cholesky(U @ U.T)) @ U
        xi = rng.standard_normal(N)
        if kind == "lvq":
            label = int(rng.random() > priors[0])
            towards = means[label] @ B + np.sqrt(variances[label]) * xi - W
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
    return jd.State(W @ B.T, W @ W.T)
