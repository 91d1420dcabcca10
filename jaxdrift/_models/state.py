"""The order parameters, and which of their values real vectors can have."""

import functools
from collections.abc import Collection
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks import is_traced, numbers
from .._products import gram
from .._trees import on_device

# Q has "diverged" along a curve or a run once it is this many times its first size (at least 1).
RUNAWAY = 1e12


class State(eqx.Module):
    """The order parameters R = W Bᵀ, of shape (K, M), and Q = W Wᵀ, of shape (K, K).

    Further numbers of each student, of shape (K,), are keywords, attributes and `extras`: the
    SCM's `readout` and `thresholds`, or those of your own learner.

    Leading axes make a batch. A verb checks that vectors with these overlaps exist; the
    constructor does not, since a flow's derivative is a `State` too.

    >>> State(R=[[0.5, 0], [0, 0.5]], Q=[[1, 0], [0, 1]]).R.shape
    (2, 2)
    """

    R: Float[Array, "*batch K M"]
    Q: Float[Array, "*batch K K"]
    extras: dict[str, Float[Array, "*batch K"]]

    def __init__(
        self, R: Any, Q: Any, readout: Any = None, thresholds: Any = None, **extras: Any
    ) -> None:
        R, Q = _floats("R", R), _floats("Q", Q)
        if R.ndim < 2 or Q.shape != (*R.shape[:-1], R.shape[-2]):
            raise ValueError(
                f"R must have shape (K, M) and Q shape (K, K), got {R.shape} and {Q.shape}"
            )
        self.R, self.Q = on_device((R, Q))
        extras |= {"readout": readout, "thresholds": thresholds}
        extras = {name: _floats(name, x) for name, x in sorted(extras.items()) if x is not None}
        for name, value in extras.items():
            if value.shape != R.shape[:-1]:
                raise ValueError(
                    f"{name} must have one number for each student, shape {R.shape[:-1]}, "
                    f"got {value.shape}"
                )
        self.extras = {name: jnp.asarray(value) for name, value in extras.items()}

    @property
    def readout(self) -> Float[Array, "*batch K"] | None:
        return self.extras.get("readout")

    @property
    def thresholds(self) -> Float[Array, "*batch K"] | None:
        return self.extras.get("thresholds")

    def __getattr__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self, "extras")[name]
        except KeyError:
            raise AttributeError(f"the state has no attribute {name!r}") from None

    def with_defaults(self, defaults: dict[str, Array], allowed: Collection[str]) -> "State":
        """Adds the extras that it lacks. It may have no others than these and those `allowed`."""
        for name in self.extras.keys() - {*defaults, *allowed}:
            raise ValueError(f"the state holds {name!r}, which this model does not know")
        spread = {k: jnp.broadcast_to(x, self.R.shape[:-1]) for k, x in defaults.items()}
        return State(self.R, self.Q, **spread | self.extras) if defaults else self

    @property
    def covariance(self) -> Float[Array, "K+M K+M"]:
        """C = [[Q, R], [Rᵀ, I]], the Gram matrix of students and teachers."""
        return jnp.block([[self.Q, self.R], [self.R.T, jnp.eye(self.R.shape[1])]])

    def __repr__(self) -> str:
        parts = {"R": self.R, "Q": self.Q, **self.extras}
        return f"State({', '.join(f'{name}={show(x)}' for name, x in parts.items())})"


class StateAt(State):
    """A state with the clock's reading `alpha`: what a result began from, and can again."""

    alpha: Float[Array, ""]
    # If it continues a result: the switches made there, as `Switch.ahead` takes them.
    made: Float[Array, "switches 2"] | None = None

    def __init__(self, state: State, alpha: Any, made: Array | None = None) -> None:
        self.R, self.Q, self.extras = state.R, state.Q, state.extras
        self.alpha, self.made = numbers("alpha", alpha), made

    def with_state(self, state: State) -> "StateAt":
        return StateAt(state, self.alpha, self.made)

    def with_clock(self, alpha: Any) -> "StateAt":
        return StateAt(self, alpha, self.made)

    @property
    def state(self) -> State:
        """Without the clock."""
        return State(self.R, self.Q, **self.extras)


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
    lowest = xp.linalg.eigvalsh(Q - gram(R))[..., 0]
    asymmetry = xp.max(abs(Q - xp.swapaxes(Q, -2, -1)), axis=(-2, -1))
    return asymmetry > slack, ~(lowest >= -slack), lowest


def realisable(state: State) -> Bool[Array, "*batch"]:
    asymmetric, indefinite, _ = _defects(jnp, state.R, state.Q)
    finite = [jnp.isfinite(x).all(axis=-1) for x in state.extras.values()]
    return functools.reduce(jnp.logical_and, finite, ~asymmetric & ~indefinite)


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
