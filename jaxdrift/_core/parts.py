"""What the core asks of the parts of a world. Those themselves are in `_worlds`."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks import choice, warn
from .bands import Shares
from .functions import Name
from .moves import Move
from .settings import AbstractSettings
from .state import State
from .timeline import AbstractSchedule

# The drifts that have no numbers of their own, and so go by a name.
NAMED_DRIFTS: dict[str, type["AbstractDrift"]] = {}
# The theory's relative error is about one over the inputs' effective dimension.
_FEW_DIRECTIONS = 10


class Surroundings(NamedTuple):
    """What a drift may look at. Both functions cost nothing unless it calls them."""

    rows: int  # of the frame
    # The students' overlaps with the frame and with one another.
    state: Callable[[], State]
    # The model's error, if the overlaps with the frame were these.
    error: Callable[[Float[Array, "K rows"]], Float[Array, ""]]


class AbstractDrift(AbstractSettings):
    """How the frame moves. A subclass with a `name` can be asked for by it."""

    name: ClassVar[str | None] = None
    # What each block of the frame is for. A result continues only under the same ones.
    blocks: ClassVar[tuple[str, ...]] = ("teachers",)
    # How many blocks, from the first on, take the fresh noise of its move.
    diffusing: ClassVar[int] = 0
    # Whether its move depends on the students. The frame is then made orthonormal after each step.
    reacts: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if name := vars(cls).get("name"):
            NAMED_DRIFTS[name] = cls

    @abc.abstractmethod
    def move(self, amount: Float[Array, ""], around: Surroundings) -> Move:
        """One step, with amount = δ/N. Its derivative at 0 gives the flow."""

    def mix(self) -> Float[Array, " blocks"]:
        """The teachers' coefficient on each block."""
        return np.eye(len(self.blocks))[0]

    def is_undecided(self, around: Surroundings) -> Bool[Array, ""] | bool:
        """Whether it has no direction here, so that the flow from here is not unique."""
        return False

    def edges(self) -> list[tuple[Bool[Array, ""], Any]]:
        """Conditions, each with the numbers in which there is no derivative where it holds."""
        return []


class AbstractTasks(AbstractSettings):
    """Several sets of teachers, of which each example comes from one."""

    heads: eqx.AbstractVar[bool]

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @abc.abstractmethod
    def chances(self) -> Float[Array, " tasks"]: ...

    @abc.abstractmethod
    def mix(self) -> Float[Array, "tasks tasks"]:
        """Each task's coefficients on the tasks' rows of the frame."""

    @abc.abstractmethod
    def edges(self) -> list[tuple[Bool[Array, ""], Any]]:
        """As a drift's."""


class AbstractSpectrum(AbstractSettings):
    """The inputs' covariance, in bands."""

    fractions: eqx.AbstractVar[Any]
    teacher: eqx.AbstractVar[Any]

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @abc.abstractmethod
    def shares(self) -> Shares: ...


def warn_if_narrow(subject: str, variances: np.ndarray, counts: Any = 1) -> None:
    """Each of the variances is that of so many directions."""
    effective = np.sum(counts * variances) ** 2 / np.sum(counts * variances**2)
    if effective < _FEW_DIRECTIONS:
        warn(
            f"the spectrum of {subject} is too narrow for the theory, which needs many directions "
            f"to share the variance: its effective dimension (Σλ)²/Σλ² is {effective:.2g}, below "
            f"{_FEW_DIRECTIONS}. Runs are exact at any width, so check a prediction with simulate"
        )


def check_spectrum(value: Any, drift: AbstractDrift) -> None:
    if value is not None and not isinstance(value, AbstractSpectrum):
        raise TypeError(
            "spectrum must be like Spectrum([3, 0.5], [0.2, 0.8]) or Spectrum.of(table), in a file "
            f"{{ variances = [3, 0.5], fractions = [0.2, 0.8] }}, got {value!r:.200}"
        )
    if value is not None and drift.reacts:
        raise ValueError(
            f"drift={drift.name!r} cannot be combined with a spectrum: the adversary would move "
            "the teachers from band to band"
        )


def check_drift(value: Any) -> Any:
    if isinstance(value, AbstractDrift):
        return value
    others = 'or Anchored(share), in a file { kind = "anchored", share = 0.5 }'
    if not isinstance(value, str):
        names = ", ".join(map(repr, NAMED_DRIFTS))
        raise TypeError(f"drift must be one of {names} {others}, got {value!r}; its rate is delta")
    try:
        return Name(choice("drift", value, NAMED_DRIFTS))
    except ValueError as error:
        raise ValueError(f"{error} (It may also be {others.removeprefix('or ')}.)") from None


def drift_from(value: Any) -> AbstractDrift:
    return object.__new__(NAMED_DRIFTS[value]) if isinstance(value, str) else value


def check_tasks(value: Any) -> None:
    if value is not None and not isinstance(value, AbstractTasks):
        raise TypeError(
            "tasks must be like Tasks([1, 1], similarity=0.5), in a file "
            f"{{ weights = [1, 1], similarity = 0.5 }}, got {value!r}"
        )


def extremes(value: Any) -> Array:
    """Values among which are a field's least and largest, as far as those are known."""
    if isinstance(value, AbstractSchedule):
        return value.extremes()
    return jnp.zeros(0) if callable(value) else value
