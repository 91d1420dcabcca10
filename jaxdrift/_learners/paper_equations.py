"""dR/dα and dQ/dα for LVQ1 and the soft committee machine, written as the paper has them.

The numbers are those of the equations in Straat, Abadi, Göpfert, Hammer and Biehl, Entropy 20, 775
(2018), without the misprints that docs/appendix/studies.md lists. No verb runs this file. It is the
plain twin of `_core/flow.py` and of the learners' closed forms, and `tests/_learners/test_paper.py`
holds those to it. docs/equations.md shows it beside the formulas.

The fields are x = (h, b): first the K students', and then the M teachers'. A state must be generic,
so that their covariance is regular.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

type Matrix = npt.NDArray[np.float64]


class Terms(NamedTuple):
    """What a learner contributes to Eq. 20, and its generalisation error."""

    F: Matrix  # (K, M)
    G1: Matrix  # (K, K)
    G2: Matrix  # (K, K)
    error: float


def paper_flow(
    terms: Terms, R: Matrix, Q: Matrix, eta: float, delta: float, gamma: float
) -> tuple[Matrix, Matrix]:
    """dR/dα and dQ/dα: Eq. 20, with the drift and the weight decay of Eq. 31."""
    dR = eta * terms.F - (delta + gamma) * R
    dQ = eta * terms.G1 + eta**2 * terms.G2 - 2 * gamma * Q
    return dR, dQ


def overlap_matrix(R: Matrix, Q: Matrix) -> Matrix:
    """The covariance C of the fields for standard normal inputs: Eq. 18."""
    return np.block([[Q, R], [R.T, np.eye(R.shape[1])]])


def lvq1_terms(
    R: Matrix, Q: Matrix, offset: float, priors: tuple[float, float], variances: tuple[float, float]
) -> Terms:
    """Eqs. 21, 23 and 24. The paper calls the offset λ, the priors p and the variances v."""
    C = overlap_matrix(R, Q)
    f, xf, G2, error = np.zeros(2), np.zeros((4, 2)), np.zeros((2, 2)), 0.0
    for cluster, (p, v) in enumerate(zip(priors, variances, strict=True)):
        mean = offset * C[:, 2 + cluster]  # Eq. 17, where the covariance is v C
        for i, other in (0, 1), (1, 0):
            # Prototype i wins where d_other − d_i = u·x − Q_ii + Q_other,other is positive.
            u = 2 * (np.eye(4)[i] - np.eye(4)[other])
            deviation = math.sqrt(v * u @ C @ u)
            z = (u @ mean - Q[i, i] + Q[other, other]) / deviation
            wins = _cumulative(z)  # ⟨Θ_i⟩
            x_wins = mean * wins + v * C @ u * _density(z) / deviation  # ⟨x Θ_i⟩

            psi = 1 if i == cluster else -1  # Eq. 3: f_i = Θ_i Ψ
            f[i] += p * psi * wins
            xf[:, i] += p * psi * x_wins
            G2[i, i] += v * p * wins  # only the winner moves
            if i != cluster:
                error += p * wins

    hf, bf = xf[:2], xf[2:]
    F = bf.T - R * f[:, None]
    G1 = hf + hf.T - Q * (f[:, None] + f)
    return Terms(F, G1, G2, error)


class Integrals(NamedTuple):
    """An activation's Gaussian averages. Each takes C and the indices of its fields."""

    I2: Callable[[Matrix, int, int], float]  # ⟨g(x_a) g(x_b)⟩
    I3: Callable[[Matrix, int, int, int], float]  # ⟨g′(x_i) x_j g(x_a)⟩
    I4: Callable[[Matrix, int, int, int, int], float]  # ⟨g′(x_i) g′(x_k) g(x_a) g(x_b)⟩


def scm_terms(R: Matrix, Q: Matrix, integrals: Integrals) -> Terms:
    """Eqs. 22 and 25, with ρ_i = (τ − y) g′(h_i)."""
    (K, M), C, (I2, I3, I4) = R.shape, overlap_matrix(R, Q), integrals
    students, units = range(K), range(K + M)
    pairs = list(itertools.product(units, units))
    s = [-1] * K + [1] * M  # τ − y = Σ_a s_a g(x_a)

    def rho_x(i: int, j: int) -> float:
        return sum(s[a] * I3(C, i, j, a) for a in units)

    def rho_rho(i: int, k: int) -> float:
        return sum(s[a] * s[b] * I4(C, i, k, a, b) for a, b in pairs)

    F = [[rho_x(i, K + m) for m in range(M)] for i in students]
    G1 = [[rho_x(i, k) + rho_x(k, i) for k in students] for i in students]
    G2 = [[rho_rho(i, k) for k in students] for i in students]
    error = sum(s[a] * s[b] * I2(C, a, b) for a, b in pairs) / 2
    return Terms(np.array(F), np.array(G1), np.array(G2), error)


# g(x) = erf(x/√2), Eq. 7. The integrals are those of Saad and Solla, Phys. Rev. E 52, 4225 (1995).


def erf_I2(C: Matrix, a: int, b: int) -> float:
    return 2 / math.pi * math.asin(C[a, b] / math.sqrt((1 + C[a, a]) * (1 + C[b, b])))


def erf_I3(C: Matrix, i: int, j: int, a: int) -> float:
    root = math.sqrt((1 + C[i, i]) * (1 + C[a, a]) - C[i, a] ** 2)
    return 2 / math.pi * (C[j, a] * (1 + C[i, i]) - C[i, j] * C[i, a]) / ((1 + C[i, i]) * root)


def erf_I4(C: Matrix, i: int, k: int, a: int, b: int) -> float:
    """The two slopes are Gaussian weights, which narrow the covariance of the other two fields."""
    x, y = [i, k], [a, b]
    widened = np.eye(2) + C[np.ix_(x, x)]
    narrowed = C[np.ix_(y, y)] - C[np.ix_(y, x)] @ np.linalg.solve(widened, C[np.ix_(x, y)])
    return 2 / math.pi / math.sqrt(np.linalg.det(widened)) * erf_I2(narrowed, 0, 1)


ERF = Integrals(erf_I2, erf_I3, erf_I4)


# g(x) = x Θ(x), which the paper does not treat. Each integral is a product of two fields within an
# orthant. This I4 serves for K ≤ 2: there four distinct units have two teachers as a and b,
# whose C_ab = 0 spares the orthant of four fields.


def relu_I2(C: Matrix, a: int, b: int) -> float:
    return _product_where_positive(C, a, b, {a, b})


def relu_I3(C: Matrix, i: int, j: int, a: int) -> float:
    return _product_where_positive(C, j, a, {i, a})


def relu_I4(C: Matrix, i: int, k: int, a: int, b: int) -> float:
    return _product_where_positive(C, a, b, {i, k, a, b})


RELU = Integrals(relu_I2, relu_I3, relu_I4)


def _product_where_positive(C: Matrix, a: int, b: int, positive: set[int]) -> float:
    """⟨x_a x_b Π Θ(x_j)⟩ with j over the `positive` fields, by Stein's lemma in x_a."""
    inside = C[a, b] * _orthant(C, positive) if C[a, b] else 0.0
    return inside + sum(
        _on_border(C, a, j) * _mean_where_positive(_given_zero(C, j), b, positive - {j})
        for j in positive
    )


def _mean_where_positive(C: Matrix, a: int, positive: set[int]) -> float:
    """⟨x_a Π Θ(x_j)⟩, by Stein's lemma again."""
    return sum(_on_border(C, a, j) * _orthant(_given_zero(C, j), positive - {j}) for j in positive)


def _on_border(C: Matrix, a: int, j: int) -> float:
    """C_aj times the density of x_j at 0."""
    return C[a, j] / math.sqrt(2 * math.pi * C[j, j])


def _given_zero(C: Matrix, j: int) -> Matrix:
    """The covariance of the fields where x_j = 0."""
    return C - np.outer(C[j], C[j]) / C[j, j]


def _orthant(C: Matrix, positive: set[int]) -> float:
    """The chance that up to three fields are all positive."""
    if len(positive) > 3:
        raise ValueError("four correlated fields have no closed form for their orthant")
    pairs = itertools.combinations(positive, 2)
    angles = sum(math.asin(C[a, b] / math.sqrt(C[a, a] * C[b, b])) for a, b in pairs)
    return (1 + 2 / math.pi * angles) / 2 ** len(positive)


def _cumulative(z: float) -> float:
    return math.erfc(-z / math.sqrt(2)) / 2


def _density(z: float) -> float:
    return math.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
