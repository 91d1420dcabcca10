"""The order parameters, and which of their values real vectors can have."""

import functools
from collections.abc import Collection
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks import is_traced, numbers
from .._products import gram
from .._trees import on_device
from .bands import Bands, Shares, of_teachers
from .fields import with_fields
from .layout import Layout

S = TypeVar("S", bound="State")

# Q has "diverged" along a curve or a run once it is this many times its first size (at least 1).
RUNAWAY = 1e12


class Hidden(eqx.Module):
    """What is tracked beside R and Q, if the teachers are not the frame itself, the optimiser has
    vectors of its own, or the inputs have a spectrum.
    """

    frame: Float[Array, "*batch rows frame"]  # the learner's overlaps with it
    teachers: Float[Array, "*batch teachers frame"]  # as combinations of it
    chances: Float[Array, "*batch tasks"]
    layout: Layout = eqx.field(static=True)
    # The overlaps among all the learner's rows, if it has more than those that predict.
    gram: Float[Array, "*batch rows rows"] | None = None
    bands: Bands | None = eqx.field(default=None, metadata={"format": 2})
    shares: Shares | None = eqx.field(default=None, metadata={"format": 2})


class State(eqx.Module):
    """The order parameters R = W Bᵀ, of shape (K, M), and Q = W Wᵀ, of shape (K, K).

    Further numbers are keywords, attributes and `extras`: the SCM's `readout` and `thresholds`, of
    shape (K,), the `running_loss` of `Feedback`, or arrays of any shape in your own learner.

    A result's state also knows the teachers' overlaps `T`, and carries whatever else its world and
    its optimiser need to go on. With tasks, R has the teachers of all of them side by side.

    Leading axes make a batch. A verb checks that vectors with these overlaps exist; the
    constructor does not, since a flow's derivative is a `State` too.

    >>> State(R=[[0.5, 0], [0, 0.5]], Q=[[1, 0], [0, 1]]).R.shape
    (2, 2)
    """

    R: Float[Array, "*batch K M"]
    Q: Float[Array, "*batch K K"]
    extras: dict[str, Array]
    # The teachers' overlaps, unless they are orthonormal.
    _T: Float[Array, "*batch M M"] | None = eqx.field(default=None, metadata={"format": 2})
    _hidden: Hidden | None = eqx.field(default=None, metadata={"format": 2})
    # With a spectrum a view has its fields' covariance, and a tracked state its bands.
    _C: Float[Array, "K+M K+M"] | None = eqx.field(default=None, metadata={"format": 2})
    _bands: Bands | None = eqx.field(default=None, metadata={"format": 2})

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
            if value.shape[: R.ndim - 2] != R.shape[:-2]:
                raise ValueError(
                    f"{name} must begin with the axes {R.shape[:-2]} of the batch in R, "
                    f"got shape {value.shape}"
                )
            if name in ("readout", "thresholds") and value.shape[R.ndim - 2 :][-1:] != Q.shape[-1:]:
                raise ValueError(
                    f"{name} must have one number for each student, shape {R.shape[:-1]}, got "
                    f"{value.shape}; an extra of another shape needs another name"
                )
        self.extras = {name: jnp.asarray(value) for name, value in extras.items()}
        self._T = self._hidden = self._C = self._bands = None  # as in a state that is loaded

    @property
    def readout(self) -> Float[Array, "*batch K"] | None:
        return self.extras.get("readout")

    @property
    def thresholds(self) -> Float[Array, "*batch K"] | None:
        return self.extras.get("thresholds")

    @property
    def T(self) -> Float[Array, "*batch M M"]:
        """B Bᵀ, the overlaps among the teachers."""
        if "T" in self.extras:  # a learner's own use of the name comes first
            return self.extras["T"]
        return jnp.eye(self.R.shape[-1], dtype=self.R.dtype) if self._T is None else self._T

    def __getattr__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self, "extras")[name]
        except KeyError:
            raise AttributeError(f"the state has no attribute {name!r}") from None

    def with_defaults(self, defaults: dict[str, Array], allowed: Collection[str]) -> "State":
        """Adds the extras that it lacks. It may have no others than these and those `allowed`."""
        for name in self.extras.keys() - {*defaults, *allowed}:
            raise ValueError(
                f"the state holds {name!r}, which this model does not know. Pass State(R, Q) to "
                "begin from its overlaps alone"
            )
        spread = {k: jnp.broadcast_to(x, self.R.shape[:-2] + x.shape) for k, x in defaults.items()}
        return State(self.R, self.Q, **spread | self.extras) if defaults else self

    @property
    def covariance(self) -> Float[Array, "K+M K+M"]:
        """That of the fields (h, b). For white inputs it is C = [[Q, R], [Rᵀ, T]]."""
        if (hidden := self._hidden) and hidden.bands and hidden.shares:
            own = hidden.bands.rows(hidden.layout.predicting)
            return of_teachers(own.covariance(hidden.shares), hidden.teachers)
        return gram_of(self) if self._C is None else self._C

    def __repr__(self) -> str:
        parts = {"R": self.R, "Q": self.Q, **self.extras}
        more = "" if self._hidden is None else ", and hidden overlaps"
        return f"State({', '.join(f'{name}={show(x)}' for name, x in parts.items())}{more})"


class Tracked(State):
    """Marks a state that has all the learner's rows, and their overlaps with a world's frame."""


def gram_of(state: State) -> Float[Array, "K+M K+M"]:
    """The overlaps among its students and teachers."""
    K, M = state.R.shape
    across = jnp.pad(state.R, ((0, M), (K, 0)))
    teachers = np.diag(np.arange(K + M) >= K) if state._T is None else jnp.pad(state._T, (K, 0))
    return jnp.pad(state.Q, (0, M)) + across + across.T + teachers


def has_white_teachers(view: State) -> bool:
    """Whether their fields are known to be independent standard normals."""
    return view._T is None and view._C is None


def with_covariance(state: S, C: Any) -> S:
    """None stands for that of white inputs."""
    return state if C is None else with_fields(state, _C=C)


def with_bands(state: S, bands: Bands | None) -> S:
    return state if bands is state._bands else with_fields(state, _bands=bands)


def of_rows(R: Any, Q: Any, extras: dict[str, Any]) -> State:
    """A state whose rows may include an optimiser's vectors, which have no extras of their own."""
    return with_fields(State(R, Q), extras={k: jnp.asarray(x) for k, x in sorted(extras.items())})


def of_bands(bands: Bands, extras: dict[str, Array]) -> State:
    """The tracked state whose overlaps are the sums of these."""
    state = of_rows(jnp.sum(bands.R, -1), jnp.sum(bands.Q, -1), extras)
    return recast(with_bands(state, bands), Tracked)


def with_teachers(state: S, T: Any) -> S:
    """The state with these overlaps among its teachers. None stands for orthonormal ones."""
    return state if T is None else with_fields(state, _T=T)


def with_hidden(state: S, hidden: Hidden | None) -> S:
    """The state as a result shows it."""
    return state if hidden is None else with_fields(state, _T=gram(hidden.teachers), _hidden=hidden)


def recast(state: State, kind: type[S]) -> S:
    """The same numbers, hidden ones too, in a class that adds no fields to `State`."""
    new = with_fields(kind(state.R, state.Q), extras=state.extras, _bands=state._bands)
    return new if state._T is None else with_fields(new, _T=state._T, _hidden=state._hidden)


class StateAt(State):
    """A state with the clock's reading `alpha`: what a result began from, and can again."""

    alpha: Float[Array, ""] = eqx.field(kw_only=True)
    # If it continues a result: the switches made there, as `Switch.ahead` takes them.
    made: Float[Array, "switches 2"] | None = None

    def __init__(self, state: State, alpha: Any, made: Array | None = None) -> None:
        self.R, self.Q, self.extras = state.R, state.Q, state.extras
        self._T, self._hidden, self._C, self._bands = state._T, state._hidden, None, state._bands
        self.alpha, self.made = numbers("alpha", alpha), made

    def with_state(self, state: State) -> "StateAt":
        return StateAt(state, self.alpha, self.made)

    def with_clock(self, alpha: Any) -> "StateAt":
        return StateAt(self, alpha, self.made)

    @property
    def state(self) -> State:
        """Without the clock."""
        return recast(self, State)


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


def heaviest(R: Float[Array, "*batch K teachers"], hidden: Hidden | None, xp: Any = jnp) -> Array:
    """The columns of R that belong to the task with the largest weight."""
    if hidden is None:
        return R
    chances = hidden.chances
    by_task = R.reshape(*R.shape[:-1], chances.shape[-1], R.shape[-1] // chances.shape[-1])
    index = xp.argmax(chances, axis=-1)[..., None, None, None]
    return xp.take_along_axis(by_task, index, axis=-2)[..., 0, :]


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
    batch = state.R.shape[:-2]
    finite = [jnp.isfinite(x).reshape(*batch, -1).all(axis=-1) for x in state.extras.values()]
    return functools.reduce(jnp.logical_and, finite, ~asymmetric & ~indefinite)


def check_realisable(name: str, R: Any, Q: Any, rest: str = "Q - R Rᵀ") -> None:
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
            f"no vectors have the overlaps of {name}: {rest} must be positive semidefinite, "
            f"but has the eigenvalue {lowest.min():.3g}"
        )
