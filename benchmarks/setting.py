"""What a baseline simulator is told: plain numbers, and the first vectors."""

from typing import NamedTuple

import numpy as np

import jaxdrift as jd


class Setting(NamedTuple):
    """LVQ1 has its default clusters: offset 1, variances 0.5 and equal priors."""

    kind: str
    N: int
    rates: tuple[float, float, float]  # eta, delta, gamma
    R: np.ndarray
    Q: np.ndarray

    @classmethod
    def of(cls, model: jd.LVQ | jd.SCM, N: int) -> "Setting":
        kind = model.rule if isinstance(model, jd.LVQ) else model.activation
        rates, start = (float(model.eta), float(model.delta), float(model.gamma)), model.start()
        return cls(kind, N, rates, np.asarray(start.R), np.asarray(start.Q))


def first_vectors(setting: Setting) -> tuple[np.ndarray, np.ndarray]:
    """W and B. Their orientation does not matter, so they lie along the first axes."""
    R, Q = setting.R, setting.Q
    basis = np.eye(sum(R.shape), setting.N)
    return np.hstack([R, np.linalg.cholesky(Q - R @ R.T)]) @ basis, basis[: R.shape[1]].copy()
