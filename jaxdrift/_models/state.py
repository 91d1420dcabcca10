"""The order parameters, and which of their values real vectors can have."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks import is_traced, numbers

# Q has "diverged" along a curve or a run once it is this many times its first size (at least 1).
RUNAWAY = 1e12


class State(eqx.Module):
    """The order parameters R = W Bᵀ, of shape (K, M), and Q = W Wᵀ, of shape (K, K).

    Leading axes make a batch. A verb checks that vectors with these overlaps exist; the
    constructor does not, since a flow's derivative is a `State` too.

    >>> State(R=[[0.5, 0], [0, 0.5]], Q=[[1, 0], [0, 1]]).R.shape
    (2, 2)
    """

    R: Float[Array, "*batch K M"]
    Q: Float[Array, "*batch K K"]

    def __init__(self, R: Any, Q: Any) -> None:
        R, Q = _floats("R", R), _floats("Q", Q)
        if R.ndim < 2 or Q.shape != (*R.shape[:-1], R.shape[-2]):
            raise ValueError(
                f"R must have shape (K, M) and Q shape (K, K), got {R.shape} and {Q.shape}"
            )
        self.R, self.Q = jnp.asarray(R), jnp.asarray(Q)

    @property
    def covariance(self) -> Float[Array, "K+M K+M"]:
        """C = [[Q, R], [Rᵀ, I]], the Gram matrix of students and teachers."""
        return jnp.block([[self.Q, self.R], [self.R.T, jnp.eye(self.R.shape[1])]])

    def __repr__(self) -> str:
        return f"State(R={show(self.R)}, Q={show(self.Q)})"


class EndOfRuns(State):
    """Marks states that a seed's first random numbers have shaped, so `simulate` can warn."""


class RandomStart(eqx.Module):
    """For simulations: students with overlaps Q in random directions, so that R = O(1/√N)."""

    Q: Float[Array, "K K"]

    def __init__(self, Q: Any) -> None:
        Q = numbers("Q", Q)
        if Q.ndim != 2 or Q.shape[0] != Q.shape[1]:
            raise ValueError(f"Q must have shape (K, K), got {Q.shape}")
        check_realisable("RandomStart", np.zeros((len(Q), 1)), Q)
        self.Q = jnp.asarray(Q)

    def __repr__(self) -> str:
        return f"RandomStart(Q={show(self.Q)})"


def _floats(name: str, value: Any) -> Any:
    # The engines build states in float32.
    keep = isinstance(value, Array) and jnp.issubdtype(value.dtype, jnp.floating)
    return value if keep else numbers(name, value)


def show(value: Any) -> str:
    """A short text for a leaf, whatever a transformation has put there."""
    if is_traced(value) or not hasattr(value, "shape") or not hasattr(value, "tolist"):
        return repr(value)
    if value.size > 16:
        return f"<array {tuple(value.shape)}>"
    text = np.array2string(np.asarray(value), separator=", ", formatter={"all": "{:.8g}".format})
    return " ".join(text.split())


def specialization(R: Float[Array, "*batch K M"], xp: Any = jnp) -> Float[Array, "*batch"]:
    """The mean over students of the largest overlap less the second largest. NaN if M = 1."""
    if R.shape[-1] == 1:
        return xp.full(R.shape[:-2], xp.nan, R.dtype)
    ordered = xp.sort(R, axis=-1)
    return xp.mean(ordered[..., -1] - ordered[..., -2], axis=-1)


def _defects(xp: Any, R: Any, Q: Any) -> tuple[Any, Any, Any]:
    """Whether Q is asymmetric, whether Q − RRᵀ is indefinite, and the latter's least eigenvalue."""
    # The slack admits the end of a curve or of a float32 run, which has been rounded.
    slack = 1e-6 * xp.max(abs(Q), axis=(-2, -1))
    lowest = xp.linalg.eigvalsh(Q - xp.sum(R[..., :, None, :] * R[..., None, :, :], -1))[..., 0]
    asymmetry = xp.max(abs(Q - xp.swapaxes(Q, -2, -1)), axis=(-2, -1))
    return asymmetry > slack, ~(lowest >= -slack), lowest


def realisable(state: State) -> Bool[Array, "*batch"]:
    asymmetric, indefinite, _ = _defects(jnp, state.R, state.Q)
    return ~asymmetric & ~indefinite


def check_realisable(name: str, R: Any, Q: Any) -> None:
    if is_traced(R, Q):
        return
    R, Q = np.asarray(R), np.asarray(Q)
    if not (np.isfinite(R).all() and np.isfinite(Q).all()):
        raise ValueError(f"{name} must be finite, got R = {show(R)}, Q = {show(Q)}")
    asymmetric, indefinite, lowest = _defects(np, R, Q)
    if asymmetric.any():
        raise ValueError(f"{name} must have a symmetric Q, got {show(Q)}")
    if indefinite.any():
        raise ValueError(
            f"no vectors have the overlaps of {name}: Q - R Rᵀ must be positive semidefinite, "
            f"but has the eigenvalue {lowest.min():.3g}"
        )
