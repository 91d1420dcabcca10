"""Whether a model's averages are closed forms or a quadrature, and how a quadrature is refined.

`closed_form` and `integrands` make that choice, and `means.py` carries it out.
"""

from typing import Literal

from .._averages.node_sets import MANY
from .authorship import LOSS_METHODS, STEP_METHODS, is_current, keeps_default
from .bands import Tracked
from .fields import with_fields
from .state import State
from .step import Learner, needs_loss
from .step_averages import MOST_NODES, fields_of, is_affordable, is_smooth, order_of
from .traits import LEAST_POINTS, Quadrature
from .world import has_hidden_overlaps

# Limits on an automatic order: the quasi-random points, and the factor on the default's nodes.
_MOST_POINTS, _MOST_GROWTH = 2**18, 100
# The relative accuracy of results: from a quadrature of a few fields, from one of many, and from
# quasi-random points on a learner's own step, which may be rough.
_FEW_FIELDS_ACCURACY, _MANY_FIELDS_ACCURACY, _POINTS_ACCURACY = 1e-4, 1e-3, 1e-2


def closed_form(model: Learner) -> Literal["mean_step", "averages"] | None:
    """The method with the learner's own formulas for the mean of its step, if it has any.

    Formulas that a class inherits do not count if it has changed the step.
    """
    if is_current(model, "mean_step", ["averages", *STEP_METHODS]):
        return None if keeps_default(model, "mean_step") else "mean_step"
    if is_current(model, "averages", STEP_METHODS):
        return None if keeps_default(model, "averages") else "averages"
    return None


def states_mean_loss(model: Learner) -> bool:
    """Whether the learner has its own formula for the mean of its present `loss`."""
    return is_current(model, "mean_loss", LOSS_METHODS) and not keeps_default(model, "mean_loss")


def integrands(model: Learner) -> list[str]:
    """Which of the methods "step" and "loss" are averaged by a quadrature of the method itself.

    Closed forms in `averages` cover only R and Q, so if more is tracked the step is averaged too.
    """
    form, methods = closed_form(model), []
    falls_short = form == "averages" and has_hidden_overlaps(model)
    if form is None or (falls_short and _can_be_averaged(model)):
        methods.append("step")
    if needs_loss(model) and not states_mean_loss(model):
        methods.append("loss")
    return methods


def order_or(model: Learner, default: int) -> int:
    """The model's `order`, for a quadrature that takes no quasi-random points."""
    return model.order if model.order and model.order < LEAST_POINTS else default


def _can_be_averaged(model: Learner) -> bool:
    if order_of(model) >= LEAST_POINTS:
        return is_smooth(model, model.start())
    return is_affordable(model)


def _quadrature(model: Learner, state: State | Tracked | None) -> Quadrature | None:
    """The quadrature that decides the order: that of the `integrands`, or else the formulas'."""
    if not integrands(model):
        return _within_formulas(model, state)
    order = order_of(model)
    return Quadrature(order, _most_affordable_order(model), takes_points=order >= LEAST_POINTS)


def _within_formulas(model: Learner, state: State | Tracked | None) -> Quadrature | None:
    found = model.traits().quadrature
    if found is None or found.only_with is None:
        return found
    return found if state is not None and found.only_with in state.extras else None


def quadrature_order(model: Learner, state: State | Tracked | None) -> int | None:
    """The `order` in use at that state or at the default start, or None for exact averages."""
    found = _quadrature(model, state)
    return found and found.order


def takes_points(model: Learner, state: State | Tracked | None) -> bool:
    """Whether any of the model's averages is a mean over quasi-random points."""
    both = _quadrature(model, state), _within_formulas(model, state)
    return any(x and x.takes_points for x in both)


def accuracy(model: Learner, state: State | Tracked | None) -> float:
    """The relative accuracy to which the model's results are held. Many fields allow less."""
    if integrands(model) and takes_points(model, state):
        return _POINTS_ACCURACY
    return _MANY_FIELDS_ACCURACY if is_costly(model, state) else _FEW_FIELDS_ACCURACY


def is_costly(model: Learner, state: State | Tracked | None) -> bool:
    """Whether the model's averages are a quadrature over many fields."""
    has_many = closed_form(model) is None and fields_of(model).dimensions >= MANY
    return has_many or (not integrands(model) and takes_points(model, state))


def refine_order[Model: Learner](model: Model, state: State | Tracked | None) -> Model:
    """The model with a much more accurate quadrature, at a few times the cost, if it has one."""
    if (order := quadrature_order(model, state)) is None:
        return model
    if takes_points(model, state):
        return with_fields(model, order=2 * order)
    if not integrands(model):
        return with_fields(model, order=order + order // 3 + 1)
    more = order // (3 if fields_of(model).dimensions < MANY else 6) + 1
    return with_fields(model, order=min(order + more, LEAST_POINTS - 1))


def raise_order[Model: Learner](model: Model, state: State | Tracked | None) -> Model | None:
    """The next model to try once this one's quadrature has proved too coarse, or None if that
    would cost too much. It takes a longer stride than `refine_order`.
    """
    if (found := _quadrature(model, state)) is None:
        return None
    order = 2 * found.order if takes_points(model, state) else 3 * found.order // 2
    return with_fields(model, order=order) if order <= found.most_affordable else None


def _most_affordable_order(model: Learner) -> int:
    default = order_of(with_fields(model, order=None))
    if default >= LEAST_POINTS:
        return _MOST_POINTS
    fields = fields_of(model)
    nodes = min(_MOST_GROWTH * (2 * default) ** fields.dimensions, MOST_NODES * 2**fields.noises)
    return min(round(nodes ** (1 / fields.dimensions)) // 2, LEAST_POINTS - 1)
