"""Placeholders for a user's code in a loaded result, so that loading a file imports nothing."""

import dataclasses
from typing import Any, Literal, NoReturn, get_origin

import equinox as eqx
import jax

from .._core.fields import PARTS, declared_fields, leaves_by_path, static, with_fields, write
from .._core.functions import Function, Missing, Name, describe, name_of
from .._core.model import AbstractModel
from .._core.settings import is_left_out
from .._core.state import show
from .._learners.softmax import Softmax, with_labels
from .._optimizers.from_optax import Optax
from .._user_code.symmetry import extra_dims
from .axes import observable_dims


def _explanation(name: str) -> str:
    return (
        f"{name} is a placeholder: a saved result holds the name and the numbers of your own "
        "code, but not the code. Make the model again, or give it the code with model.replace. "
        "A model made again takes the saved numbers by replace(**loaded.model.parameters())"
    )


def _missing(name: str) -> NoReturn:
    raise TypeError(_explanation(name))


class MissingFunction(eqx.Module, Missing):
    """Stands for a user's function, or for a module, whose numbers it keeps."""

    _numbers: dict[str, Any]
    name: str = static()

    def __call__(self, *args: object) -> NoReturn:
        _missing(self.name)

    def __getattr__(self, name: str) -> Any:
        return _number(self, name)

    def texts(self) -> dict[str, str]:
        """The settings that are no numbers, such as the flags of `Optax`."""
        return {name: x for name, x in self._numbers.items() if isinstance(x, str)}

    def __repr__(self) -> str:
        texts = {name: show(x) for name, x in self._numbers.items()} | self.texts()
        numbers = ", ".join(f"{name}={text}" for name, text in texts.items())
        return f"<{self.name}({numbers})>" if numbers else f"<{self.name}>"


class MissingModel(AbstractModel, Missing):
    """Stands for a user's learner, whose name, numbers and settings it keeps."""

    name: str = static(kw_only=True)
    sizes: tuple[int, int] = static(kw_only=True)
    _exchangeable: bool = static(kw_only=True)
    _observable_dims: tuple[tuple[str, tuple[str, ...]], ...] = static(kw_only=True)
    # The static fields that the user's class adds. What is no number is kept as text.
    _settings: tuple[tuple[str, int | float | str], ...] = static(kw_only=True)
    _numbers: dict[str, Any] = eqx.field(kw_only=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes

    @property
    def exchangeable(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._exchangeable

    @property
    def observable_dims(self) -> dict[str, tuple[str, ...]]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return dict(self._observable_dims)

    def start(self) -> NoReturn:
        _missing(self.name)

    def step(self, *args: object, **kwargs: object) -> NoReturn:
        _missing(self.name)

    def error(self, *args: object, **kwargs: object) -> NoReturn:
        _missing(self.name)

    def settings(self) -> dict[str, Any]:
        parts = {name: x for name, x in self._chosen_parts().items() if not eqx.is_array(x)}
        return {"switches": self.switches, **parts, **dict(self._settings)}

    def _chosen_parts(self) -> dict[str, Any]:
        fields, parts = declared_fields(type(self)), {name: getattr(self, name) for name in PARTS}
        return {name: x for name, x in parts.items() if not is_left_out(fields[name], x)}

    def __getattr__(self, name: str) -> Any:
        settings = dict(object.__getattribute__(self, "_settings"))
        return settings[name] if name in settings else _number(self, name)

    def __repr__(self) -> str:
        rates = {name: getattr(self, name) for name in ("eta", "delta", "gamma")}
        settings = {k: x for k, x in self.settings().items() if k != "switches" or x}
        fields = rates | self._numbers | self._chosen_parts() | settings
        return f"<{self.name}({', '.join(f'{name}={show(x)}' for name, x in fields.items())})>"


def _number(placeholder: MissingFunction | MissingModel, name: str) -> Any:
    try:
        return object.__getattribute__(placeholder, "_numbers")[name]
    except KeyError:
        raise AttributeError(f"there is no {name!r}, as {_explanation('this')}") from None


def placeholder_for(value: object) -> MissingFunction | MissingModel:
    """What a file holds in place of a user's function, module or learner."""
    if isinstance(value, Function) or jax.tree_util.all_leaves([value]):
        return MissingFunction({}, name_of(getattr(value, "fn", value)))
    if isinstance(value, Optax):
        statics = {name: Name(describe(x)) for name, x in value.static_keywords().items()}
        return MissingFunction(leaves_by_path(value) | statics, value.name)
    if isinstance(value, AbstractModel):
        return _missing_model(value)
    return MissingFunction(leaves_by_path(value), type(value).__name__)


def restore_code(saved: AbstractModel, model: object) -> AbstractModel:
    """A user's `model`, or one of that class, with the numbers of the `saved` one."""
    if isinstance(model, type) and issubclass(model, AbstractModel):
        added: dict[str, Any] = {}
        if isinstance(saved, MissingModel):
            added = saved._numbers | _plain_settings(saved, model)
        model = model(eta=saved.eta, **added)
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be your learner, such as YourLearner(eta=1), got {model!r}")
    if isinstance(model, Softmax):  # as a replay has done for its labels
        model = with_labels(model, saved.shape[0])
    # A result does not depend on whether a model's world and optimiser are given again.
    model = with_fields(model, **{name: getattr(saved, name) for name in (*PARTS, "switches")})
    numbers = saved.parameters()
    if model.parameters().keys() == numbers.keys():
        restored = write(model, numbers)
        if _outline(restored) == _outline(saved):
            return restored
    raise ValueError(
        f"model must be the learner of this result, {saved}, with any numbers in the same fields; "
        f"got {model}"
    )


def _plain_settings(saved: MissingModel, cls: type[AbstractModel]) -> dict[str, int | float | str]:
    """The saved settings, without the texts that only describe a tuple or another object."""
    types = {field.name: field.type for field in dataclasses.fields(cls)}
    is_text = {
        name: kind in (str, "str") or get_origin(kind) is Literal for name, kind in types.items()
    }
    return {k: x for k, x in saved._settings if not isinstance(x, str) or is_text.get(k, True)}


def _outline(model: AbstractModel) -> tuple[object, ...]:
    """What a file keeps of a model beside its numbers: its name, its sizes and its settings."""
    kept = model if isinstance(model, MissingModel) else _missing_model(model)
    functions = {name: x for name, x in kept._numbers.items() if isinstance(x, str)}
    return kept.name, kept.sizes, kept._settings, functions


def as_setting(value: object) -> int | float | str:
    """A static field's value as a `MissingModel` keeps it."""
    return value if isinstance(value, int | float | str) else describe(value)


def _missing_model(model: AbstractModel) -> MissingModel:
    shared = {field.name: getattr(model, field.name) for field in dataclasses.fields(AbstractModel)}
    added = [field for field in dataclasses.fields(model) if field.name not in shared]
    settings = {f.name: getattr(model, f.name) for f in added if f.metadata.get("static")}
    attributes = shared | {
        "name": type(model).__name__,
        "sizes": model.shape,
        "_exchangeable": model.exchangeable,
        "_observable_dims": tuple((extra_dims(model) | observable_dims(model)).items()),
        "_settings": tuple((name, as_setting(x)) for name, x in settings.items()),
        "_numbers": {f.name: getattr(model, f.name) for f in added if f.name not in settings},
    }
    # No constructor runs, since a batch of models would not pass it.
    placeholder = object.__new__(MissingModel)
    for name, x in attributes.items():
        object.__setattr__(placeholder, name, x)
    return placeholder
