"""What the verbs know of a built-in learner beyond the contract of `AbstractModel`."""

from collections.abc import Collection
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from .bands import Tracked
from .state import State
from .step import MeanStep, Nodes

LEAST_POINTS = 1024  # an `order` from here on is a number of quasi-random points


class Quadrature(NamedTuple):
    """The numerical integration within a learner's averages."""

    order: int
    takes_points: bool = False  # whether the order is a number of quasi-random points


class Details:
    """A built-in learner inherits this beside `AbstractModel`. The defaults suit any learner.

    The names are private, so that they cannot clash with the fields of a user's subclass.
    """

    def _exact_step(self, state: State, alpha: Any) -> MeanStep:
        """The mean of `step`, from the learner's own formulas."""
        raise NotImplementedError

    def _exact_loss(self, state: State, alpha: Any) -> Float[Array, ""]:
        """The mean of `loss`, from the learner's own formulas."""
        raise NotImplementedError

    def _exact_nodes(self, state: State, alpha: Any) -> Nodes | None:
        """Examples that give the covariance of a step exactly, if the learner knows any."""
        return None

    def _reweighted(self, nodes: Nodes, alpha: Any) -> Nodes:
        """Nodes with the same averages, whose derivatives also hold for `_chances`."""
        return nodes

    def _chances(self) -> dict[str, Any]:
        """The numbers with which the step compares a noise, each under a description."""
        return {}

    def _quadrature(self, state: State | Tracked) -> Quadrature | None:
        """The quadrature within the learner's formulas, or None if they are closed forms."""
        return None

    def _most_affordable_order(self) -> int:
        """The order up to which `_quadrature` is refined, unless the user names one."""
        raise NotImplementedError

    def _largest_order(self) -> int:
        """The largest `order` that the user may name."""
        return 2**22

    def _kind_of_averages(self) -> tuple[str, int] | None:
        """The name and order of the formulas, from which `_theory/size.py` tells their memory."""
        return None

    def _extras(self) -> tuple[dict[str, Any], Collection[str]] | None:
        """The default start's extras, and the names of any others that a state may hold.

        Unlike `start`, this is quick even for a huge model.
        """
        return None

    def _rate_of_extras(self) -> Any:
        """The sum of the rates at which the extras are trained, if those are not η."""
        return 0

    def _may_meet_saddles(self) -> bool:
        """Whether the flow may treat two students or two teachers alike."""
        return True

    def _starts_too_symmetric(self) -> Any:
        """Whether the default start has a symmetry that the theory must break. It may be traced."""
        return False

    def _has_idle_directions(self) -> bool:
        """Whether some combinations of the students neither act on the step nor get any of it.

        Those make a continuum of fixed points, whose collapse under γ or δ changes nothing else.
        """
        return False

    def _learns_from_zero(self) -> bool:
        """Whether the loss is convex in the students, so that no start is better than W = 0."""
        return False

    def _target_noise_std(self) -> Any:
        """σ or its schedule, if the mean of `loss` is the error plus σ²/2, and else None."""
        return None

    def _labels(self) -> tuple[int, ...] | None:
        """A classifier's labels in rising order."""
        return None

    def _call_for_labels(self, count: int) -> str:
        """How to make a classifier of this kind for that many labels."""
        labels = tuple(range(count))
        return f"Prototypes(eta, labels={labels}, clusters={labels})"

    def _is_smooth(self) -> bool:
        """Whether the built-in step and loss have true derivatives of every order."""
        return False

    def _scanned_functions(self) -> dict[str, Any]:
        """The fields that hold a user's plain functions, each scanned again for its kinks."""
        return {}

    def _check_averageable(self) -> None:
        """Raises if the learner's quadrature cannot average the user's functions in it."""

    def _check_simulable(self) -> None:
        """Raises if the model has a flow but no finite-N runs that follow it."""


_ANY_LEARNER = Details()


def details_of(model: Any) -> Details:
    return model if isinstance(model, Details) else _ANY_LEARNER


def order_or(model: Any, default: int) -> int:
    """The model's `order`, for a quadrature that takes no quasi-random points."""
    return model.order if model.order and model.order < LEAST_POINTS else default
