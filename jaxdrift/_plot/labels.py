"""A model's fields, by which a legend tells its curves apart."""

from typing import Any

import equinox as eqx
import numpy as np

from .._core.fields import PARTS, declared_fields
from .._core.model import AbstractModel
from .._core.settings import AbstractSettings, is_left_out
from .._optimizers.from_optax import Optax
from .._results.placeholders import MissingFunction, MissingModel


def fields_by_path(model: AbstractModel) -> dict[str, Any]:
    """Every field by dotted path: numbers as floats or lists, and anything else as it is."""
    settings = model.settings() if isinstance(model, MissingModel) else _settings(model)
    whole = set(settings)
    for name in PARTS:
        if isinstance(part := getattr(model, name), AbstractSettings):
            whole.discard(name)
            settings[name] = _name(part)  # its numbers have their own paths
            static = (k for k, x in declared_fields(type(part)).items() if x.metadata.get("static"))
            settings |= {f"{name}.{key}": getattr(part, key) for key in static}
        elif isinstance(part, MissingFunction):
            whole.discard(name)
            settings[name] = _name(part)
            settings |= {f"{name}.{key}": x for key, x in part.texts().items()}
    schedules = {path: schedule for path, (schedule, _) in model.schedules().items()}
    of_schedules = tuple(f"{path}." for path in schedules)
    numbers = {
        path: np.asarray(x).tolist()
        for path, x in model.parameters().items()
        if path.partition(".")[0] not in whole and not path.startswith(of_schedules)
    }
    return numbers | settings | schedules


def _name(part: AbstractSettings | MissingFunction) -> str:
    return (part.name if isinstance(part, Optax | MissingFunction) else type(part).__name__).lower()


def _settings(model: AbstractModel) -> dict[str, Any]:
    """The fields that are not numbers, by name."""
    return {
        name: value
        for name, field in declared_fields(type(model)).items()
        if not eqx.is_array(value := getattr(model, name))
        and not field.metadata.get("several")
        and not (name in PARTS and is_left_out(field, value))
    }
