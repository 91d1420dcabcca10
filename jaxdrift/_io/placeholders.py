"""What stands for a user's own code in a loaded result. A file never makes anything be imported."""

from typing import Any, NoReturn

import equinox as eqx

from .._models.base import AbstractModel
from .._models.fields import static
from .._models.functions import Missing
from .._models.state import State, show


def _missing(name: str) -> NoReturn:
    raise TypeError(
        f"{name} is a placeholder: a saved result holds the name and the numbers of your own "
        "code, but not the code. Make the model again, or give it the function with model.replace"
    )


class MissingFunction(eqx.Module, Missing):
    """A function, or a module with its numbers."""

    _numbers: dict[str, Any]
    name: str = static()

    def __call__(self, *args: Any) -> NoReturn:
        _missing(self.name)

    def __getattr__(self, name: str) -> Any:
        return _number(self, name)

    def __repr__(self) -> str:
        numbers = ", ".join(f"{name}={show(x)}" for name, x in self._numbers.items())
        return f"<{self.name}({numbers})>" if numbers else f"<{self.name}>"


class MissingModel(AbstractModel, Missing):
    """A user's own learner."""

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

    def quadrature_order(self, state: State) -> None:
        return None

    def start(self) -> NoReturn:
        _missing(self.name)

    def step(self, *args: Any, **kwargs: Any) -> NoReturn:
        _missing(self.name)

    def error(self, *args: Any, **kwargs: Any) -> NoReturn:
        _missing(self.name)

    def settings(self) -> dict[str, Any]:
        return {"switches": self.switches, **dict(self.traits[2])}

    def __getattr__(self, name: str) -> Any:
        settings = dict(object.__getattribute__(self, "traits")[2])
        return settings[name] if name in settings else _number(self, name)

    def __repr__(self) -> str:
        rates = {name: getattr(self, name) for name in ("eta", "delta", "gamma")}
        fields = rates | self._numbers | {k: x for k, x in self.settings().items() if x != ()}
        return f"<{self.name}({', '.join(f'{name}={show(x)}' for name, x in fields.items())})>"


def _number(placeholder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(placeholder, "_numbers")[name]
    except KeyError:
        raise AttributeError(name) from None
