"""Which quadrature a model's averages take, how accurate it must be, and how it is refined."""

from typing import Any

from .._averages.node_sets import MANY
from .authorship import has_other_loss, keeps_default, overrides
from .bands import Tracked
from .details import LEAST_POINTS, Quadrature, details_of
from .dry_runs import needs_loss
from .fields import with_fields
from .state import State
from .step_averages import MOST_NODES, fields_of, is_affordable, is_smooth, order_of
from .world import has_hidden_overlaps

# Limits on an automatic order: the quasi-random points, and the factor on the default's nodes.
_MOST_POINTS, _MOST_GROWTH = 2**18, 100


def integrands(model: Any) -> list[str]:
    """Which of the methods "step" and "loss" are averaged by a quadrature of the method itself.

    A user's closed forms cover only R and Q, so if more is tracked the step is averaged too.
    """
    has_formulas, by_user = not keeps_default(model, "averages"), overrides(model, "averages")
    step = not has_formulas or (by_user and has_hidden_overlaps(model) and _can_be_averaged(model))
    loss = needs_loss(model) and (not has_formulas or by_user or has_other_loss(model))
    return ["step"] * bool(step and model._purpose != "loss") + ["loss"] * bool(loss)


def _can_be_averaged(model: Any) -> bool:
    if order_of(model) >= LEAST_POINTS:
        return is_smooth(model, model.start())
    return is_affordable(model)


def _quadrature(model: Any, state: State | Tracked) -> Quadrature | None:
    if integrands(model):
        return Quadrature(order := order_of(model), order >= LEAST_POINTS)
    return details_of(model)._quadrature(state)


def quadrature_order(model: Any, state: State | Tracked) -> int | None:
    """The `order` in use, or None if the averages are exact."""
    found = _quadrature(model, state)
    return found and found.order


def takes_points(model: Any, state: State | Tracked) -> bool:
    """Whether any of the model's averages is a mean over quasi-random points."""
    both = _quadrature(model, state), details_of(model)._quadrature(state)
    return any(x and x.takes_points for x in both)


def accuracy(model: Any, state: State | Tracked) -> float:
    """The relative accuracy to which the model's results are held. Many fields allow less."""
    if integrands(model) and takes_points(model, state):
        return 1e-2
    return 1e-3 if is_costly(model, state) else 1e-4


def is_costly(model: Any, state: State | Tracked) -> bool:
    """Whether the model's averages are a quadrature over many fields."""
    has_many = keeps_default(model, "averages") and fields_of(model).dimensions >= MANY
    return has_many or (not integrands(model) and takes_points(model, state))


def refined[Model](model: Model, state: State | Tracked) -> Model:
    """The model with a much more accurate quadrature, at a few times the cost, if it has one."""
    if (order := quadrature_order(model, state)) is None:
        return model
    if takes_points(model, state):
        return with_fields(model, order=2 * order)
    if not integrands(model):
        return with_fields(model, order=order + order // 3 + 1)
    more = order // (3 if fields_of(model).dimensions < MANY else 6) + 1
    return with_fields(model, order=min(order + more, LEAST_POINTS - 1))


def raised[Model](model: Model, state: State | Tracked) -> Model | None:
    """The next model to try once this one's quadrature has proved too coarse, or None if that
    would cost too much. It takes a longer stride than `refined`.
    """
    order = quadrature_order(model, state) or 0
    order = 2 * order if takes_points(model, state) else 3 * order // 2
    return with_fields(model, order=order) if order <= _most_affordable_order(model) else None


def _most_affordable_order(model: Any) -> int:
    if not integrands(model):
        return details_of(model)._most_affordable_order()
    default = order_of(with_fields(model, order=None))
    if default >= LEAST_POINTS:
        return _MOST_POINTS
    fields = fields_of(model)
    nodes = min(_MOST_GROWTH * (2 * default) ** fields.dimensions, MOST_NODES * 2**fields.noises)
    return min(round(nodes ** (1 / fields.dimensions)) // 2, LEAST_POINTS - 1)
