"""Placeholders for a user's code in a loaded result, so that loading a file imports nothing."""

from typing import Any, NoReturn

import equinox as eqx

from .._core.fields import PARTS, declared, static
from .._core.functions import Missing
from .._core.model import AbstractModel
from .._core.settings import is_left_out
from .._core.state import show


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

    def __call__(self, *args: Any) -> NoReturn:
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
    # The class's own `exchangeable` and `observable_dims`, and its static fields as text.
    traits: tuple[Any, ...] = static(kw_only=True)
    _numbers: dict[str, Any] = eqx.field(kw_only=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes

    @property
    def exchangeable(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.traits[0]

    @property
    def observable_dims(self) -> dict[str, tuple[str, ...]]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return dict(self.traits[1])

    def start(self) -> NoReturn:
        _missing(self.name)

    def step(self, *args: Any, **kwargs: Any) -> NoReturn:
        _missing(self.name)

    def error(self, *args: Any, **kwargs: Any) -> NoReturn:
        _missing(self.name)

    def settings(self) -> dict[str, Any]:
        parts = {name: x for name, x in self._chosen_parts().items() if not eqx.is_array(x)}
        return {"switches": self.switches, **parts, **dict(self.traits[2])}

    def _chosen_parts(self) -> dict[str, Any]:
        fields, parts = declared(type(self)), {name: getattr(self, name) for name in PARTS}
        return {name: x for name, x in parts.items() if not is_left_out(fields[name], x)}

    def __getattr__(self, name: str) -> Any:
        settings = dict(object.__getattribute__(self, "traits")[2])
        return settings[name] if name in settings else _number(self, name)

    def __repr__(self) -> str:
        rates = {name: getattr(self, name) for name in ("eta", "delta", "gamma")}
        settings = {k: x for k, x in self.settings().items() if k != "switches" or x}
        fields = rates | self._numbers | self._chosen_parts() | settings
        return f"<{self.name}({', '.join(f'{name}={show(x)}' for name, x in fields.items())})>"


def _number(placeholder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(placeholder, "_numbers")[name]
    except KeyError:
        raise AttributeError(f"there is no {name!r}, as {_explanation('this')}") from None
