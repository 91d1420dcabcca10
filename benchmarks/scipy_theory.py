"""The erf machine's theory as a careful SciPy user would write it: the baseline of theory.py."""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize, root

START = np.array([0.01001, 0.01, 0.01, 0.01001, 0.5, 0.49, 0.5])  # for K = M = 2


class Machine:
    """The flow for K = M units. A state x holds R, and the upper triangle of Q."""

    def __init__(self, K: int) -> None:
        self.K, self.signs, self.upper = K, np.repeat([-1.0, 1.0], K), np.triu_indices(K)
        self.pair_signs, places = np.outer(self.signs, self.signs), np.zeros((K, K), int)
        places[self.upper] = K * K + np.arange(len(self.upper[0]))
        self.places_of_Q = np.maximum(places, places.T)

    def pack(self, R: np.ndarray, Q: np.ndarray) -> np.ndarray:
        return np.concatenate([R.ravel(), Q[self.upper]])

    def covariance(self, x: np.ndarray) -> np.ndarray:
        K, C = self.K, np.eye(2 * self.K)
        C[:K, :K], C[:K, K:] = x[self.places_of_Q], x[: K * K].reshape(K, K)
        C[K:, :K] = C[:K, K:].T
        return C

    def signed_I2(self, C: np.ndarray) -> np.ndarray:
        scale = (1 + C.diagonal(0, -2, -1)) ** -0.5
        correlation = C * scale[..., :, None] * scale[..., None, :]
        return 2 / np.pi * (self.pair_signs * np.arcsin(correlation)).sum((-2, -1))

    def error(self, x: np.ndarray) -> float:
        return self.signed_I2(self.covariance(x)) / 2

    def flow(self, _: float, x: np.ndarray, eta: float, delta: float, gamma: float) -> np.ndarray:
        """All averages at once, with no Python loop."""
        K, C = self.K, self.covariance(x)
        d, top = 1 + C.diagonal(), C[:K]
        J2 = self.signs * (2 / np.pi) / np.sqrt(d[:K, None] * d - top**2)
        ax = J2 @ C - ((J2 * top).sum(1) / d[:K])[:, None] * top

        once = C - top[:, :, None] * (top / d[:K, None])[:, None, :]
        rows = once[:, :K]
        second = 1 + rows.diagonal(0, 1, 2)
        twice = once[:, None] - rows[..., None] * (rows / second[..., None])[..., None, :]
        aa = 2 / np.pi / np.sqrt(d[:K, None] * second) * self.signed_I2(twice)

        dR = eta * ax[:, K:] - (delta + gamma) * top[:, K:]
        dQ = eta * (ax[:, :K] + ax[:, :K].T) + eta**2 * aa - 2 * gamma * top[:, :K]
        return self.pack(dR, dQ)


flow, error = Machine(2).flow, Machine(2).error


def curve(alphas: np.ndarray, fields: tuple, method: str, rtol: float) -> np.ndarray:
    span = 0, alphas[-1]
    solution = solve_ivp(flow, span, START, method, alphas, args=fields, rtol=rtol, atol=rtol / 100)
    return np.array([error(x) for x in solution.y.T])


def asymptote(*fields: float) -> float:
    """Integrates loosely, polishes, and leaves along the unstable mode if that was a saddle."""
    x = START
    for _ in range(5):
        x = solve_ivp(flow, (0, 1e7), x, "LSODA", args=fields, rtol=1e-6, atol=1e-9).y[:, -1]
        x = root(lambda x: flow(0, x, *fields), x, tol=1e-13).x
        J = np.array([flow(0, x + h, *fields) - flow(0, x - h, *fields) for h in 1e-6 * np.eye(7)])
        values, vectors = np.linalg.eig(J.T / 2e-6)
        if values.real.max() < 1e-9:
            return error(x)
        x = x + 1e-3 * vectors[:, values.real.argmax()].real
    return np.nan


def optimum(eta: float, delta: float, gamma: float) -> tuple[float, np.ndarray]:
    """L-BFGS-B, with difference quotients, in (log η, γ/δ)."""
    found = minimize(
        lambda u: asymptote(np.exp(u[0]), delta, u[1] * delta) / delta,
        [np.log(eta), gamma / delta],
        method="L-BFGS-B",
        bounds=[(-14, 1), (0, None)],
        options={"ftol": 1e-12, "gtol": 1e-6, "eps": 1e-7},
    )
    return found.fun * delta, np.array([np.exp(found.x[0]), found.x[1] * delta])
