"""The erf machine in other worlds and with optimisers, as a compiled loop on real vectors."""

import math
from typing import NamedTuple

import numpy as np
from numba_loop import compiled, dot, fill, mix


class World(NamedTuple):
    """The teachers of task t are A[t] E, where the rows of E are orthonormal."""

    A: np.ndarray
    diffusing: int = 0  # rows of E
    rotates: bool = False
    flees: bool = False
    deviations: np.ndarray = np.zeros(0)  # of each input, if they are not white


class Optimizer(NamedTuple):
    """At most one is on. The first five numbers are memories."""

    momentum: float = 0.0
    averaging: float = 0.0
    feedback: float = 0.0  # with the power 1/2
    rmsprop: float = 0.0
    adam: float = 0.0  # with β₁ = 0.9
    spherical: bool = False
    dropout: float = 0.0
    first: float = 0.0  # the first running loss, or second moment


@compiled
def _diffuse(rng: np.random.Generator, E: np.ndarray, U: np.ndarray, amount: float) -> None:
    for m in range(len(U)):
        fill(rng, U[m])
        for l in range(len(E)):
            mix(1.0, U[m], -dot(U[m], E[l]), E[l])
        for l in range(m):
            mix(1.0, U[m], -dot(U[m], U[l]), U[l])
        U[m] *= 1 / math.sqrt(dot(U[m], U[m]))
    for m in range(len(U)):
        mix(1 - amount, E[m], math.sqrt(amount * (2 - amount)), U[m])


@compiled
def _rotate(E: np.ndarray, cos: float, sin: float) -> None:
    for m in range(len(E) // 2):
        x, y = E[m], E[m + len(E) // 2]
        for n in range(len(x)):
            x[n], y[n] = cos * x[n] + sin * y[n], cos * y[n] - sin * x[n]


@compiled
def _flee(W: np.ndarray, E: np.ndarray, D: np.ndarray, amount: float) -> None:
    """For orthonormal teachers of one task."""
    R, G = np.empty((2, len(W), len(E)))
    for k in range(len(W)):
        spread = 2 + 2 * dot(W[k], W[k])
        for m in range(len(E)):
            R[k, m] = dot(W[k], E[m])
            G[k, m] = -1 / math.sqrt(spread - R[k, m] ** 2)
    squares = 0.0
    for m in range(len(E)):
        for k in range(len(W)):
            mix(1.0 if k else 0.0, D[m], G[k, m], W[k])
        for l in range(len(E)):
            mix(1.0, D[m], -(dot(G[:, m], R[:, l]) + dot(G[:, l], R[:, m])) / 2, E[l])
        squares += dot(D[m], D[m])
    for m in range(len(E)):
        mix(1.0, E[m], amount * math.sqrt(len(E) / squares), D[m])
        for l in range(m):
            mix(1.0, E[m], -dot(E[m], E[l]), E[l])
        E[m] *= 1 / math.sqrt(dot(E[m], E[m]))


@compiled
def _adam(
    w: np.ndarray,
    m: np.ndarray,
    v: np.ndarray,
    xi: np.ndarray,
    a: float,
    rate: float,
    share: float,
    count: int,
) -> None:
    gain, unbiased = rate / (1 - 0.9**count), 1 / (1 - (1 - share) ** count)
    for n in range(len(w)):
        g = a * xi[n]
        m[n] += 0.1 * (g - m[n])
        v[n] += share * (g * g - v[n])
        w[n] += gain * m[n] / (math.sqrt(unbiased * v[n]) + 1e-8)


@compiled
def _run(
    rng: np.random.Generator,
    W: np.ndarray,
    E: np.ndarray,
    examples: int,
    world: World,
    rates: tuple,
    optimizer: Optimizer,
) -> None:
    memory, running = W * (optimizer.averaging > 0), optimizer.first
    moments, squares, kept = np.full(len(W), optimizer.first), np.zeros_like(W), np.ones(len(W))
    lengths = np.sum(W * W, axis=1)
    (K, N), (eta, delta), A = W.shape, rates, world.A
    spare, xi, h, e = np.zeros_like(E), np.empty(N), np.empty(K), np.zeros(len(E))
    cos, sin, used = math.cos(delta / N), math.sin(delta / N), len(E) // (1 + world.rotates)
    for example in range(1, examples + 1):
        if world.rotates:
            _rotate(E, cos, sin)
        elif world.flees:
            _flee(W, E, spare, delta / N)
        else:
            _diffuse(rng, E, spare[: world.diffusing], delta / N)
        fill(rng, xi)
        for n in range(len(world.deviations)):
            xi[n] *= world.deviations[n]
        for l in range(used):
            e[l] = dot(E[l], xi)
        teachers, residual = A[int(rng.random() * len(A))], 0.0
        for m in range(len(teachers)):
            residual += math.erf(dot(teachers[m], e) / math.sqrt(2))
        for k in range(K):
            h[k] = dot(W[k], xi)
            if optimizer.dropout:
                kept[k] = rng.random() >= optimizer.dropout
            residual -= kept[k] * math.erf(h[k] / math.sqrt(2))
        rate, power = eta / N, dot(xi, xi) / N if optimizer.rmsprop else 0.0
        if optimizer.feedback:
            rate *= math.sqrt(running)
            running += (residual**2 / 2 - running) / (optimizer.feedback * N)
        for k in range(K):
            a = kept[k] * residual * math.sqrt(2 / math.pi) * math.exp(-(h[k] ** 2) / 2)
            gain = rate * a
            if optimizer.rmsprop:
                moments[k] += (a * a * power - moments[k]) / (optimizer.rmsprop * N)
                gain /= math.sqrt(moments[k]) + 1e-8
            if optimizer.adam:
                _adam(W[k], memory[k], squares[k], xi, a, rate, 1 / (optimizer.adam * N), example)
            elif optimizer.momentum:
                share = 1 / (optimizer.momentum * N)
                mix(1 - share, memory[k], gain, xi)
                mix(1.0, W[k], share, memory[k])
            else:
                mix(1.0, W[k], gain, xi)
            if optimizer.averaging:
                share = 1 / (optimizer.averaging * N)
                mix(1 - share, memory[k], share, W[k])
            if optimizer.spherical:
                mix(math.sqrt(lengths[k] / dot(W[k], W[k])), W[k], 0.0, xi)
    if optimizer.averaging:
        W[:] = memory


def run(
    world: World,
    optimizer: Optimizer,
    rates: tuple,
    R: np.ndarray,
    Q: np.ndarray,
    N: int,
    examples: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The last W and the teachers of all tasks. The tasks are equally likely."""
    teachers = world.A.reshape(-1, world.A.shape[-1])
    along = R @ np.linalg.pinv(teachers).T
    # Cosines of different frequencies are orthonormal, and spread evenly over any bands.
    frequencies = N // 5 + 37 * np.arange(sum(along.shape))[:, None]
    basis = (2 / N) ** 0.5 * np.cos(2 * np.pi * frequencies * np.arange(N) / N)
    W = np.hstack([along, np.linalg.cholesky(Q - along @ along.T)]) @ basis
    E = basis[: along.shape[1]].copy()
    _run(np.random.Generator(np.random.SFC64(seed)), W, E, examples, world, rates, optimizer)
    return W, teachers @ E
