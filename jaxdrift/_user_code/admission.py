"""The checks with which every verb begins: of the model's fields, and of any user's code in it.

This is where trusted code and a user's part ways. A model that passes is stamped with a `Reading`
of its code, and the solvers and engines then treat both kinds alike.
"""

from collections.abc import Collection
from dataclasses import replace

import jax

from .._base.checks import require_float64
from .._core.authorship import has_user_code, is_trusted
from .._core.configured import expose_fields, in_full_precision
from .._core.fields import function_checks, with_fields, with_reading
from .._core.functions import Function, Missing
from .._core.model import AbstractModel
from .._core.optimizer import check_has_flow, optimizer_of
from .._core.orders import closed_form
from .._core.world import drift_of
from . import consistency, continuity, contract, drift_checks, optimizer_checks, reading
from .trials import generic_model, try_once


def admit_model[Model: AbstractModel](model: Model, varied: Collection[str] = ()) -> Model:
    """Checks a model for a verb, since updates of its leaves bypass its constructor's checks.

    `varied` are the paths to which the verb will give other values.
    """
    model = _with_checked_fields(model)
    if not has_user_code(model):
        return model
    _check_interfaces(model, varied)
    if not is_trusted(model):
        contract.check_with_teachers(expose_fields(model, varied), varied)
    return _check_behaviour(reading.read_anew(model), varied)


def admit_for_replay[Model: AbstractModel](model: Model) -> Model:
    """`admit_model`, for a learner without teachers, whose `loss` and `predict` are used."""
    model = _with_checked_fields(model)
    if not has_user_code(model):
        return model
    _check_interfaces(model, ())
    contract.check_answers(model)
    return _check_behaviour(reading.read_for_replay(model), ())


def admit_for_any_verb[Model: AbstractModel](model: Model) -> Model:
    """`admit_model`, for a user's function that may call any verb, and so perhaps only `replay`."""
    if isinstance(model, AbstractModel) and not is_trusted(model):
        contract.check_learner(model)
        if contract.lacks_target(model):
            return admit_for_replay(model)
    return admit_model(model)


def admit_for_theory[Model: AbstractModel](model: Model, varied: Collection[str] = ()) -> Model:
    """`admit_model`, for a verb that also takes the model's averages."""
    require_float64("The theory")
    model = admit_model(model, varied)
    check_has_flow(model, "The theory")
    if reading.last_reading(model).may_mislead:
        _check_functions_in_formulas(model)
        if "false derivative" not in (findings := reading.findings(model)):
            findings["false derivative"] = continuity.false_derivative(model)
        model = with_reading(
            model, replace(model._reading, false_derivative=findings["false derivative"])
        )
    if not is_trusted(model):
        consistency.check_theory(expose_fields(model, varied), varied)
    return model


def _with_checked_fields[Model: AbstractModel](model: Model) -> Model:
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as jaxdrift.SCM(eta=0.5), got {model!r}")
    model.check_values()
    if isinstance(model.optimizer, Missing):
        model.optimizer()  # pyright: ignore[reportCallIssue]  # which explains what is missing
    return with_reading(in_full_precision(model), None)


def _check_interfaces(model: AbstractModel, varied: Collection[str]) -> None:
    """Checks the names and shapes that tracing the user's code takes for granted."""
    if not is_trusted(optimizer_of(model)):
        optimizer_checks.check_interface(model.at(0.0))
    if not is_trusted(drift_of(model)):
        drift_checks.check_interface(model.at(0.0))
    if not is_trusted(model):
        contract.check_learner(expose_fields(model, varied))


def _check_behaviour[Model: AbstractModel](model: Model, varied: Collection[str]) -> Model:
    """Tries a user's parts, and gives the model with the kinks that its functions have now."""
    if not is_trusted(optimizer_of(model)):
        try_once(optimizer_checks.check_behaviour, model, varied)
    if not is_trusted(drift_of(model)):
        try_once(drift_checks.check_behaviour, model, varied)
    # A plain function is scanned anew, as it may read a global that has changed.
    if "functions" not in (findings := reading.findings(model)):
        findings["functions"] = {
            name: checks.scan(name, value.fn, getattr(model, "kinks", None))
            for name, checks in function_checks(model).items()
            if isinstance(value := getattr(model, name), Function)
        }
    return with_fields(model, **findings["functions"])


def _check_functions_in_formulas(model: AbstractModel) -> None:
    if closed_form(model) is None:
        return
    with jax.ensure_compile_time_eval():
        now = generic_model(model)
        for name, checks in function_checks(now).items():
            if checks.for_formulas and callable(function := getattr(now, name)):
                checks.for_formulas(name, function)
