"""The contracts of a drift, of tasks and of a spectrum. The built-in ones are in `_worlds`."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._base.checks import choice, warn
from .authorship import trusted
from .bands import Shares, Tracked
from .functions import Name
from .moves import Move
from .settings import AbstractSettings, check_members
from .timeline import AbstractSchedule

# The drifts that have no numbers of their own, and so go by a name.
NAMED_DRIFTS: dict[str, type["AbstractDrift"]] = {}
# The theory's relative error is about one over the inputs' effective dimension.
_FEW_DIRECTIONS = 10


class Surroundings(NamedTuple):
    """What a drift may look at. Both functions cost nothing unless it calls them."""

    rows: int  # of the frame
    # The students' overlaps with the frame and with one another.
    state: Callable[[], Tracked]
    # The model's error, if the overlaps with the frame were these.
    error: Callable[[Float[Array, "K rows"]], Float[Array, ""]]


@trusted
class AbstractDrift(AbstractSettings):
    """How the teachers move. The theory and the engines follow from its one method `move`.

    The teachers are combinations of an orthonormal *frame*, which by default is the teachers
    themselves. A subclass declares its numbers as fields, and is checked when it is first used.

    >>> class Doubled(AbstractDrift):
    ...     diffusing = 1
    ...     def move(self, amount, around):
    ...         return jd.Move.random_turn(2 * amount)
    >>> doubled = jd.asymptote(jd.LVQ(1, delta=0.1, drift=Doubled()))
    >>> bool(np.isclose(doubled.error, jd.asymptote(jd.LVQ(1, delta=0.2)).error))
    True
    """

    # The name by which `drift=` asks for a built-in drift that has no numbers.
    _name: ClassVar[str | None] = None
    # What each block of the frame is for. A block has a row for each teacher of each task.
    blocks: ClassVar[tuple[str, ...]] = ("teachers",)
    # How many blocks, from the first on, take the `fresh` noise of the move.
    diffusing: ClassVar[int] = 0
    # Whether the move depends on the students. The frame is then made orthonormal after each step.
    reacts: ClassVar[bool] = False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        check_members(cls, AbstractDrift)
        if name := vars(cls).get("_name"):
            NAMED_DRIFTS[name] = cls

    @abc.abstractmethod
    def move(self, amount: Float[Array, ""], around: Surroundings) -> Move:
        """The frame's change in one step, with amount = δ/N. It must keep the frame orthonormal,
        and vanish with the amount. Its derivative at 0 gives the flow.
        """

    def mix(self) -> Any:
        """The teachers' coefficient on each block. The squares must sum to 1."""
        return np.eye(len(self.blocks))[0]

    def is_undecided(self, around: Surroundings) -> Bool[Array, ""] | bool:
        """Whether the drift has no direction here, so that the flow from here is not unique."""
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
        """Conditions, each with the numbers in which there is no derivative where it holds."""


class AbstractSpectrum(AbstractSettings):
    """The inputs' covariance, in bands."""

    fractions: eqx.AbstractVar[Any]
    teacher: eqx.AbstractVar[Any]

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @abc.abstractmethod
    def shares(self) -> Shares: ...


def warn_if_narrow(subject: str, variances: np.ndarray, counts: np.ndarray | int = 1) -> None:
    """Warns if few directions hold the variance. `counts` are the variances' multiplicities."""
    effective = np.sum(counts * variances) ** 2 / np.sum(counts * variances**2)
    if effective < _FEW_DIRECTIONS:
        warn(
            f"the spectrum of {subject} is too narrow for the theory, which needs many directions "
            f"to share the variance: its effective dimension (Σλ)²/Σλ² is {effective:.2g}, below "
            f"{_FEW_DIRECTIONS}. Runs are exact at any width, so check a prediction with simulate"
        )


def check_spectrum(value: object, drift: str | AbstractDrift) -> None:
    if value is not None and not isinstance(value, AbstractSpectrum):
        raise TypeError(
            "spectrum must be like Spectrum([3, 0.5], [0.2, 0.8]) or Spectrum.of(table), in a file "
            f"{{ variances = [3, 0.5], fractions = [0.2, 0.8] }}, got {value!r:.200}"
        )
    if value is not None and drift_from(drift).reacts:
        raise ValueError(
            f"drift={drift!r} cannot be combined with a spectrum: a drift that reacts to "
            "the students would move the teachers from band to band"
        )


def check_drift(value: object) -> Any:
    if isinstance(value, AbstractDrift):
        return value
    others = 'or Anchored(share), in a file { kind = "anchored", share = 0.5 }'
    if not isinstance(value, str):
        names = ", ".join(map(repr, NAMED_DRIFTS))
        raise TypeError(
            f"drift must be one of {names} {others}, or an instance of your subclass of "
            f"AbstractDrift, got {value!r}; its rate is delta"
        )
    try:
        return Name(choice("drift", value, NAMED_DRIFTS))
    except ValueError as error:
        raise ValueError(f"{error} (It may also be {others.removeprefix('or ')}.)") from None


def drift_from(value: str | AbstractDrift) -> AbstractDrift:
    return object.__new__(NAMED_DRIFTS[value]) if isinstance(value, str) else value


def check_tasks(value: object) -> None:
    if value is not None and not isinstance(value, AbstractTasks):
        raise TypeError(
            "tasks must be like Tasks([1, 1], similarity=0.5), in a file "
            f"{{ weights = [1, 1], similarity = 0.5 }}, got {value!r}"
        )


def extremes(value: Any) -> Array:
    """Values that include a field's least and largest, as far as those are known."""
    if isinstance(value, AbstractSchedule):
        return value.extremes()
    return jnp.zeros(0) if callable(value) else value
