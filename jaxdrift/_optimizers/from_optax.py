"""Any optimiser of Optax, with η/N as its learning rate and its keywords as fields."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from .._base.checks import FINITE, NONNEGATIVE, Range
from .._core.authorship import trusted
from .._core.fields import declared_fields, part, real, static, with_fields
from .._core.functions import Function, describe, name_of, traced_shape
from .._core.optax_steps import OptaxSteps, Rows
from .._core.settings import AbstractSettings
from .._core.state import show
from .._core.timeline import AbstractSchedule
from .._core.transformation import AbstractTransformation, check_steps, is_transformation

# The ranges of Optax's usual keywords, which keep a search among the values that mean something.
_SHARES = "b1", "b2", "b3", "betas", "decay", "momentum"
_RANGES: dict[str, Range] = dict.fromkeys(_SHARES, Range(0, 1, singular_ends=True))
_RANGES |= dict.fromkeys(["eps", "eps_root", "weight_decay"], NONNEGATIVE)
_RATE = "learning_rate"  # a function without this parameter takes the rate as its first


@trusted
class Optax(AbstractTransformation):
    """The transformation `function(η/N, **keywords)`, whose update is added whole to the students.

    So without weight decay γ the students are those of a plain Optax loop. Keywords that are real
    numbers become fields, such as "optimizer.b1": they can be swept, tuned and scheduled in α, and
    a new value compiles nothing. Other keywords, such as flags and counts, are static.

    It needs real vectors, and so runs in the weights engine and in `replay`.

    >>> import optax
    >>> model = jd.Softmax(0.1, optimizer=Optax(optax.adam, b1=0.9, nesterov=True))
    >>> model.replace(**{"optimizer.b1": 0.5}).optimizer
    Optax(adam, b1=0.5, nesterov=True)
    """

    function: Any = part()

    def __new__(cls, function: Callable[..., object], /, **keywords: object) -> Self:
        """An instance of the subclass that has a field for each keyword."""
        parameters = _checked_parameters(function, keywords)
        reals = {name for name, x in keywords.items() if _is_real(name, x, parameters.get(name))}
        statics = {name for name in keywords.keys() - reals if _can_be_static(keywords[name])}
        return super().__new__(_with_fields(tuple(sorted(reals)), tuple(sorted(statics))))

    def __init__(self, function: Callable[..., object], /, **keywords: object) -> None:
        fields = declared_fields(type(self))
        # A keyword that can be no field, such as a random key, becomes a part of the function.
        others = {name: keywords.pop(name) for name in keywords.keys() - fields.keys()}
        self.function = Function(functools.partial(function, **others) if others else function)
        for name, value in keywords.items():
            setattr(self, name, value)

    def __check_init__(self) -> None:
        """Tries the function with traced numbers, as the engines will call it."""
        reals = {
            name: tuple(1.0 for _ in x) if isinstance(x, tuple | list) else 1.0
            for name, x in self.keywords().items()
            if name not in self.static_keywords()
        }
        made = []
        traced_shape(
            f"{self.name} cannot branch in Python on the learning rate or on a real keyword (to "
            "fix a keyword, use functools.partial). It must be a function that",
            lambda rate, reals: made.append(with_fields(self, **reals)._transformation(rate)),
            1.0,
            reals,
            array=False,
        )
        if not is_transformation(made[0]):
            raise TypeError(
                f"{self.name} must return an Optax transformation, got {type(made[0]).__name__}"
            )
        check_steps(lambda x, W: with_fields(self, **x[1]).steps(x[0], W), (1.0, reals))

    @property
    def name(self) -> str:
        return name_of(self.function.fn)

    def keywords(self) -> dict[str, Any]:
        """The keywords that are fields, by name."""
        names = declared_fields(type(self)).keys() - declared_fields(Optax).keys()
        return {name: getattr(self, name) for name in sorted(names)}

    def static_keywords(self) -> dict[str, object]:
        fields = declared_fields(type(self))
        return {name: x for name, x in self.keywords().items() if "static" in fields[name].metadata}

    def steps(self, rate: ArrayLike, W: Rows) -> OptaxSteps:
        transformation = self._transformation(rate)
        return OptaxSteps(transformation.init, transformation.update, W)

    def factor(self, rate: ArrayLike) -> ArrayLike:
        return 1

    def _transformation(self, rate: ArrayLike) -> Any:
        if _RATE in inspect.signature(self.function.fn).parameters:
            return self.function.fn(**{_RATE: rate}, **self.keywords())
        return self.function.fn(rate, **self.keywords())

    def _construct(self, values: dict[str, Any]) -> Self:
        """A copy of the same class, so that a real field stays one if it is given an integer."""
        function = values.pop("function")
        copy = with_fields(self, function=Function(getattr(function, "fn", function)), **values)
        for kind in Optax, AbstractSettings:
            vars(kind)["__check_init__"](copy)
        return copy

    def __reduce__(self) -> tuple[Callable[[], "Optax"], tuple[()]]:
        """For `pickle`, which cannot find the subclass by its name."""
        return functools.partial(Optax, self.function.fn, **self.keywords()), ()

    def __repr__(self) -> str:
        def text(value: object) -> str:
            if type(value) is tuple:
                return f"({', '.join(map(text, value))})"
            return describe(value) if callable(value) else " ".join(show(value).split())

        keywords = (f"{name}={text(x)}" for name, x in self.keywords().items())
        return f"Optax({', '.join([self.name, *keywords])})"


@functools.cache
def _with_fields(reals: tuple[str, ...], statics: tuple[str, ...]) -> Any:
    """The subclass of `Optax` with these further fields."""
    fields = {name: real(_RANGES.get(name, FINITE), several=True) for name in reals}
    fields |= {name: static() for name in statics}
    members = {"__annotations__": dict.fromkeys(fields, object), "__module__": __name__, **fields}
    return trusted(types.new_class("Optax", (Optax,), exec_body=lambda body: body.update(members)))


def _checked_parameters(
    function: object, keywords: dict[str, object]
) -> Mapping[str, inspect.Parameter]:
    """The function's parameters. Raises unless it takes a learning rate and these keywords."""
    if is_transformation(function) or not callable(function):
        raise TypeError(
            "Optax takes a function of the learning rate, as in jd.Optax(optax.adam, b1=0.9), and "
            f"not what that returns; got {type(function).__name__}"
        )
    if _RATE in keywords:
        raise TypeError(f"Optax takes no {_RATE}, since that is the model's eta divided by N")
    for name in keywords:
        if name in declared_fields(Optax) or hasattr(Optax, name):
            raise TypeError(f"Optax has its own use for {name!r}; bind that with functools.partial")
    signature = inspect.signature(function)
    try:
        if _RATE in signature.parameters:
            signature.bind(**{_RATE: 1}, **keywords)
        else:
            signature.bind(1, **keywords)
    except TypeError as error:
        raise TypeError(
            f"Optax cannot call {name_of(function)}({', '.join(signature.parameters)}) with a "
            f"learning rate and the given keywords: {error}"
        ) from None
    return signature.parameters


def _is_real(name: str, value: object, parameter: inspect.Parameter | None) -> bool:
    """Whether a keyword is a real number, several, or a schedule. An integer or a plain function
    may also be a count or a mask, so the keyword's name or its default decides.
    """
    if type(value) in (tuple, list):
        return any(_is_real(name, x, parameter) for x in value)  # pyright: ignore[reportGeneralTypeIssues]
    if isinstance(value, float | AbstractSchedule):
        return True
    if isinstance(value, np.ndarray | np.floating | jax.Array):
        return not value.ndim and jnp.issubdtype(value.dtype, jnp.floating)
    takes_reals = name in _RANGES or isinstance(getattr(parameter, "default", None), float)
    return takes_reals and value is not None and not isinstance(value, bool)


def _can_be_static(value: object) -> bool:
    """Whether the value is hashable and holds no arrays."""
    return isinstance(value, Hashable) and not any(map(eqx.is_array, jax.tree.leaves(value)))
