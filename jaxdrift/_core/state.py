"""The order parameters, and which of their values real vectors can have."""

from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._base.checks import (
    FINITE,
    Condition,
    NumbersLike,
    all_hold,
    is_traced,
    numbers,
    on_host,
    require,
)
from .._base.host import on_device
from .._jax.products import gram
from .bands import Bands, Layout, Shares, Tracked, of_teachers
from .fields import derived, with_fields

# Q has "diverged" along a curve or a run once it is this many times its first size (at least 1).
RUNAWAY = 1e12
# A state may miss being realisable by this share of its largest overlap. That admits the end of a
# curve or of a float32 run, which has been rounded.
_ROUNDED = 1e-6
_MOST_SHOWN = 16  # numbers of one array, in a message or a repr

type Numbers = Array | np.ndarray


class Hidden(eqx.Module):
    """The overlaps beyond R and Q that a result needs to be continued.

    There are some if the teachers are not the orthonormal frame itself, the optimiser has vectors,
    or the inputs have a spectrum.
    """

    frame: Float[Array, "*batch rows frame"]  # the learner's overlaps with the frame
    teachers: Float[Array, "*batch teachers frame"]  # as combinations of the frame
    chances: Float[Array, "*batch tasks"]
    layout: Layout = eqx.field(static=True)
    # The overlaps among all the learner's rows, if it has more than those that predict.
    gram: Float[Array, "*batch rows rows"] | None = None
    bands: Bands | None = None
    shares: Shares | None = None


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
    _hidden: Hidden | None = None

    def __init__(
        self,
        R: NumbersLike,
        Q: NumbersLike,
        readout: NumbersLike | None = None,
        thresholds: NumbersLike | None = None,
        **extras: NumbersLike | None,
    ) -> None:
        self._store(
            _floats("R", R),
            _floats("Q", Q),
            extras | {"readout": readout, "thresholds": thresholds},
        )

    def _store(self, R: Array, Q: Array, given: Mapping[str, NumbersLike | None]) -> None:
        if R.ndim < 2 or Q.shape != (*R.shape[:-1], R.shape[-2]):
            raise ValueError(
                f"R must have shape (K, M) and Q shape (K, K), got {R.shape} and {Q.shape}"
            )
        self.R, self.Q = on_device((R, Q))
        extras = {name: _floats(name, x) for name, x in sorted(given.items()) if x is not None}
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
        self._hidden = None

    @property
    def readout(self) -> Float[Array, "*batch K"] | None:
        return self.extras.get("readout")

    @property
    def thresholds(self) -> Float[Array, "*batch K"] | None:
        return self.extras.get("thresholds")

    @property
    def T(self) -> Float[Array, "*batch M M"]:
        """B Bᵀ, the overlaps among the teachers."""
        T = teacher_overlaps_of(self)
        return jnp.eye(self.R.shape[-1], dtype=self.R.dtype) if T is None else T

    def __getattr__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self, "extras")[name]
        except KeyError:
            raise AttributeError(f"the state has no attribute {name!r}") from None

    def with_defaults(self, defaults: dict[str, Array], allowed: Collection[str]) -> "State":
        """Adds the `defaults` for missing extras. Raises for any other extra not in `allowed`."""
        if unknown := self.extras.keys() - {*defaults, *allowed}:
            raise ValueError(
                f"the state holds {min(unknown)!r}, which this model does not know. Pass "
                "State(R, Q) to begin from its overlaps alone"
            )
        spread = {k: jnp.broadcast_to(x, self.R.shape[:-2] + x.shape) for k, x in defaults.items()}
        return State(self.R, self.Q, **spread | self.extras) if defaults else self

    @property
    def covariance(self) -> Float[Array, "K+M K+M"]:
        """The covariance of the fields (h, b). For white inputs it is C = [[Q, R], [Rᵀ, T]]."""
        if (hidden := self._hidden) and hidden.bands and hidden.shares:
            students = hidden.bands.rows(hidden.layout.predicting)
            return of_teachers(students.covariance(hidden.shares), hidden.teachers)
        C = weighted_covariance_of(self)
        return gram_of(self) if C is None else C

    def __repr__(self) -> str:
        parts = {"R": self.R, "Q": self.Q, **self.extras}
        more = "" if self._hidden is None else ", and hidden overlaps"
        return f"State({', '.join(f'{name}={show(x)}' for name, x in parts.items())}{more})"


class View(State):
    """What a learner's methods get in any world but the plain one: K students and one task's M
    teachers, with the overlaps `T` and the `covariance` that they have in that world.

    No result holds a view, and no verb starts from one.
    """

    _T: Float[Array, "M M"] | None = None  # None for orthonormal teachers
    _C: Float[Array, "K+M K+M"] | None = None  # None for white inputs

    def __init__(self, state: State, T: Array | None = None, C: Array | None = None) -> None:
        self.R, self.Q, self.extras, self._hidden = state.R, state.Q, state.extras, None
        self._T, self._C = T, C


def teacher_overlaps_of(state: State) -> Float[Array, "*batch M M"] | None:
    """The state's T, or None if its teachers are known to be orthonormal."""
    if isinstance(state, View):
        return state._T
    return None if state._hidden is None else gram(state._hidden.teachers)


def weighted_covariance_of(state: State) -> Float[Array, "K+M K+M"] | None:
    """The covariance of a view's fields, or None if that is the Gram matrix of its vectors."""
    return state._C if isinstance(state, View) else None


def has_white_teachers(view: State) -> bool:
    """Whether the teachers' fields are known to be independent standard normals."""
    return teacher_overlaps_of(view) is None and weighted_covariance_of(view) is None


def gram_of(state: State) -> Float[Array, "K+M K+M"]:
    """The Gram matrix of the state's students and teachers."""
    (K, M), T = state.R.shape, teacher_overlaps_of(state)
    across = jnp.pad(state.R, ((0, M), (K, 0)))
    teachers = np.diag(np.arange(K + M) >= K) if T is None else jnp.pad(T, (K, 0))
    return jnp.pad(state.Q, (0, M)) + across + across.T + teachers


def with_covariance(state: State, C: Array | None) -> State:
    """A view with this covariance of its fields. None stands for white inputs."""
    return state if C is None else View(state, teacher_overlaps_of(state), C)


def with_hidden[S: State](state: S, hidden: Hidden | None) -> S:
    return with_fields(state, _hidden=hidden)


def plain_state(state: State) -> State:
    """The same numbers, hidden ones too, without what a subclass adds."""
    return with_fields(State(state.R, state.Q), extras=state.extras, _hidden=state._hidden)


class Start(State):
    """A state and its time `alpha`: the start of a result, from which a verb can start again."""

    alpha: Float[Array, ""] = eqx.field(kw_only=True)
    # If it continues a result: the switches already made, in the form that `Switch.ahead` takes.
    made: Float[Array, "switches 2"] | None = None
    # If it continues a result of the theory: that result's first R, whose asymmetry lasts.
    first_R: Float[Array, "K M"] | None = None

    def __init__(
        self,
        state: State,
        alpha: ArrayLike,
        made: Array | None = None,
        first_R: Array | None = None,
    ) -> None:
        self.R, self.Q, self.extras = state.R, state.Q, state.extras
        self._hidden = state._hidden
        self.alpha, self.made, self.first_R = numbers("alpha", alpha), made, first_R

    def with_state(self, state: State) -> "Start":
        return Start(state, self.alpha, self.made, self.first_R)

    def with_clock(self, alpha: ArrayLike) -> "Start":
        return Start(self, alpha, self.made, self.first_R)

    @property
    def state(self) -> State:
        """The plain `State`, without α."""
        return plain_state(self)


class EndOfRuns(State):
    """The last states of runs, with what `simulate` must know to begin from them again."""

    # Each run's seed. It is a float, so that `grad` and `tree.map` take this like any state.
    _seed: Array | None = eqx.field(default=None, repr=False, metadata={"derived": True})
    # Whether the runs learnt from a table, and so are not randomly oriented to its inputs.
    _on_data: bool | None = derived(static=True)

    def __init__(self, state: State, seed: Array, on_data: bool) -> None:
        self.R, self.Q, self.extras = state.R, state.Q, state.extras
        self._hidden = state._hidden
        self._seed, self._on_data = seed, on_data


class RandomStart(eqx.Module):
    """For simulations: students with overlaps Q in random directions, so that R = O(1/√N).

    >>> start = RandomStart(np.eye(2))
    >>> runs = jd.simulate(jd.LVQ(eta=1, delta=0.1), [0], N=10_000, runs=64, start=start)
    >>> round(float(runs.R.std()), 2)
    0.01
    """

    Q: Float[Array, "K K"]

    def __init__(self, Q: NumbersLike) -> None:
        matrix = numbers("Q", Q)
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"Q must have shape (K, K), got {matrix.shape}")
        check_realisable("RandomStart", np.zeros((len(matrix), 1)), matrix)
        self.Q = jnp.asarray(matrix)

    def __repr__(self) -> str:
        return f"RandomStart(Q={show(self.Q)})"


def _floats(name: str, value: NumbersLike) -> Any:
    # The engines build states in float32.
    keep = isinstance(value, Array) and jnp.issubdtype(value.dtype, jnp.floating)
    return value if keep else numbers(name, value)


def show(value: Any) -> str:
    """A short text for a leaf, whatever a transformation has put there."""
    if is_traced(value) or not hasattr(value, "shape") or not hasattr(value, "tolist"):
        return repr(value)
    if value.size > _MOST_SHOWN:
        return f"<array {tuple(value.shape)}>"
    text = np.array2string(np.asarray(value), separator=", ", formatter={"all": "{:.8g}".format})
    return " ".join(text.split())


def heaviest(
    R: Float[Array, "*batch K teachers"], hidden: Hidden | None, xp: ModuleType = jnp
) -> Array:
    """The columns of R that belong to the task with the largest weight."""
    if hidden is None:
        return R
    chances = hidden.chances
    by_task = R.reshape(*R.shape[:-1], chances.shape[-1], R.shape[-1] // chances.shape[-1])
    index = xp.argmax(chances, axis=-1)[..., None, None, None]
    return xp.take_along_axis(by_task, index, axis=-2)[..., 0, :]


def specialization(R: Float[Array, "*batch K M"], xp: ModuleType = jnp) -> Float[Array, "*batch"]:
    """The mean over students of the largest overlap less the second largest. NaN if M = 1."""
    if R.shape[-1] == 1:
        return xp.full(R.shape[:-2], xp.nan, R.dtype)
    ordered = xp.sort(R, axis=-1)
    return xp.mean(ordered[..., -1] - ordered[..., -2], axis=-1)


def overlap_conditions(
    name: str, R: Numbers, Q: Numbers, rest: str = "Q - R Rᵀ"
) -> Iterator[Condition]:
    """Vectors with these overlaps exist. Each flag has the axes of the batch."""
    xp = np if isinstance(R, np.ndarray) and isinstance(Q, np.ndarray) else jnp
    matrix = -2, -1
    yield Condition(
        (abs(R) < np.inf).all(axis=matrix) & (abs(Q) < np.inf).all(axis=matrix),
        lambda: f"{name} must be finite, got R = {show(R)}, Q = {show(Q)}",
    )
    slack = _ROUNDED * abs(Q).max(axis=matrix)
    yield Condition(
        abs(Q - Q.mT).max(axis=matrix) <= slack,
        lambda: f"{name} must have a symmetric Q, got {show(Q)}",
    )
    lowest = xp.linalg.eigvalsh(Q - gram(R))[..., 0]
    yield Condition(
        lowest >= -slack,
        lambda: (
            f"no vectors have the overlaps of {name}: {rest} must be positive semidefinite, "
            f"but has the eigenvalue {lowest.min():.3g}"
        ),
    )


def extra_conditions(name: str, state: State | Tracked) -> Iterator[Condition]:
    """The state's extras are finite."""
    for extra, values in state.extras.items():
        yield FINITE.condition(f"the {extra} of {name}", on_host(values))


def realisable(state: State | Tracked) -> Bool[Array, "*batch"]:
    conditions = *overlap_conditions("", state.R, state.Q), *extra_conditions("", state)
    return all_hold(conditions, batch_axes=state.R.ndim - 2)


def check_realisable(name: str, R: Numbers, Q: Numbers, rest: str = "Q - R Rᵀ") -> None:
    if not is_traced(R, Q):
        require(overlap_conditions(name, np.asarray(R), np.asarray(Q), rest))


def check_state(shape: tuple[int, int], state: State) -> None:
    """Broadcasting would turn a batch, or another model's state, into a wrong number."""
    if not isinstance(state, State):
        raise TypeError(f"state must be a State, got {state!r}")
    if state.R.shape != shape:
        raise ValueError(
            f"state must have R of shape {shape} for this model, got {state.R.shape}; "
            "use jax.vmap for a batch"
        )
