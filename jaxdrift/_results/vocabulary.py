"""The names that experiment files and saved results may use, read off the public interface."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jaxdrift

from .._core.model import AbstractModel
from .._core.optimizer import AbstractOptimizer
from .._core.parts import NAMED_DRIFTS, AbstractDrift, AbstractSpectrum, AbstractTasks
from .._core.transformation import AbstractTransformation

# Upper bounds on keys whose large values would exhaust the machine before any other check.
LIMITS = {"K": 64, "M": 64, "num": 10**6, "runs": 10**9}


@functools.cache
def _public() -> dict[str, Any]:
    return {name: getattr(jaxdrift, name) for name in vars(jaxdrift)["__all__"] if name != "plot"}


def models() -> dict[str, Any]:
    return {
        name.lower(): kind
        for name, kind in _public().items()
        if inspect.isclass(kind)
        and issubclass(kind, AbstractModel)
        and not inspect.isabstract(kind)
    }


def verbs() -> dict[str, Callable[..., Any]]:
    """The functions that need a model."""

    def needs_model(function: Callable[..., object]) -> bool:
        model = inspect.signature(function).parameters.get("model")
        return model is not None and model.default is model.empty

    return {name: x for name, x in _public().items() if inspect.isfunction(x) and needs_model(x)}


def modules() -> dict[str, Any]:
    """The functions and parts with numbers of their own, such as rules and tasks."""
    return {
        name.lower(): kind
        for name, kind in _public().items()
        if inspect.isclass(kind)
        and not name.startswith("Abstract")
        and not issubclass(kind, AbstractTransformation)  # which holds code
        and (
            "__call__" in vars(kind)
            or issubclass(
                kind, AbstractDrift | AbstractTasks | AbstractSpectrum | AbstractOptimizer
            )
        )
    }


def model_classes() -> dict[str, type]:
    """The classes of the `models` and the `modules`, by their public names."""
    classes = {*models().values(), *modules().values()}
    return {name: x for name, x in _public().items() if inspect.isclass(x) and x in classes}


def drifts() -> dict[str, Callable[..., Any]]:
    """A constructor of `drift=` for each kind. For a drift without numbers it returns the name."""
    classes = {name: x for name, x in modules().items() if issubclass(x, AbstractDrift)}
    return {name: _constant(name) for name in NAMED_DRIFTS} | classes


def optimizers() -> dict[str, Any]:
    return {name: x for name, x in modules().items() if issubclass(x, AbstractOptimizer)}


def _constant[T](value: T) -> Callable[[], T]:
    return lambda: value


def schedules() -> dict[str, Any]:
    return {name: getattr(jaxdrift.schedules, name) for name in jaxdrift.schedules.__all__}


def keys(function: Callable[..., object]) -> dict[str, bool]:
    """The arguments that a file can give, each with whether it is required. A file gives the X
    and y of `replay` together, as `data`.
    """
    return {
        "data" if name in ("X", "y") else name: parameter.default is parameter.empty
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("model", "adjoint") and parameter.kind is not parameter.VAR_KEYWORD
    }
