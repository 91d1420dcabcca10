"""The checks with which every verb begins: of the model's fields, and of any user's code in it."""

from collections.abc import Collection
from dataclasses import replace

from .._base.checks import require_float64
from .._core.authorship import is_built_in
from .._core.configured import exposing, in_full_precision
from .._core.details import details_of
from .._core.fields import stamped, with_fields
from .._core.functions import Missing
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.orders import integrands
from .._core.step_averages import check_affordable
from .._core.transformation import check_has_flow
from .._core.world import drift_of
from . import consistency, continuity, contract, drift_checks, optimizer_checks, reading
from .trials import try_once


def checked[Model: AbstractModel](model: Model, varied: Collection[str] = ()) -> Model:
    """Checks a model for a verb, since updates of its leaves bypass its constructor's checks.

    `varied` are the paths to which the verb will give other values.
    """
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as jaxdrift.SCM(eta=0.5), got {model!r}")
    model.check_values()
    if isinstance(model.optimizer, Missing):
        model.optimizer()  # pyright: ignore[reportCallIssue]  # which explains what is missing
    model = stamped(in_full_precision(model), None)
    has_user_optimizer, has_user_drift = (
        not is_built_in(part) for part in (optimizer_of(model), drift_of(model))
    )
    if has_user_optimizer:
        optimizer_checks.check_interface(model.at(0.0))
    if has_user_drift:
        drift_checks.check_interface(model.at(0.0))
    contract.check(exposing(model, varied), varied)
    if (model := reading.read_anew(model))._reading is None:
        return model
    if has_user_optimizer:
        try_once(optimizer_checks.check_behaviour, model, varied)
    if has_user_drift:
        try_once(drift_checks.check_behaviour, model, varied)
    # A rule or activation is scanned for kinks anew, as it may read a global that has changed.
    if "functions" not in (findings := reading.findings(model)):
        findings["functions"] = details_of(model)._scanned_functions()
    return with_fields(model, **findings["functions"])


def checked_for_any_verb[Model: AbstractModel](model: Model) -> Model:
    """`checked`, for a user's function that may call any verb. A learner for `replay` alone has no
    teachers, so it is checked as `replay` would check it first.
    """
    if not isinstance(model, AbstractModel) or is_built_in(model):
        return checked(model)
    for_replay = with_fields(model, _purpose="replay")
    contract.check(for_replay)
    if not contract.lacks_target(for_replay):
        return checked(model)
    return with_fields(checked(for_replay), _purpose=None)


def checked_for_theory[Model: AbstractModel](model: Model, varied: Collection[str] = ()) -> Model:
    """`checked`, for a verb that also takes the model's averages."""
    require_float64("The theory")
    model = checked(model, varied)
    check_has_flow(model, "The theory")
    if reading.last_reading(model).may_mislead:
        details_of(model)._check_averageable()
        if "false derivative" not in (findings := reading.findings(model)):
            findings["false derivative"] = continuity.false_derivative(model)
        model = stamped(
            model, replace(model._reading, false_derivative=findings["false derivative"])
        )
    if not is_built_in(model):
        if integrands(model):
            check_affordable(model)
        consistency.check_theory(exposing(model, varied), varied)
    return model
