"""A user's objective, in the form that the searches take."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from .._core.fields import with_reading
from .._core.model import AbstractModel
from .._core.verbs import collect_report
from .._user_code.traced import Traced
from .box import Limits


class UserObjective(eqx.Module):
    """A function of a model as a pytree of the arrays that it closes over.

    `limits` are those that its verbs set on the model's fields, such as γ ≤ N in a replay. A search
    takes them as bounds.
    """

    function: Traced
    limits: Limits = eqx.field(static=True)

    def __init__(
        self, objective: Callable[..., ArrayLike], model: AbstractModel, *more: PyTree
    ) -> None:
        if not callable(objective):
            raise TypeError(f"objective must be a function of the model, got {objective!r}")
        limits: dict[str, tuple[float, float]] = {}

        def scalar(model: AbstractModel, *more: PyTree) -> Array:
            with collect_report() as report:
                value = objective(with_reading(model, None), *more)
            if not isinstance(value, float | Array) or jnp.ndim(value):
                raise TypeError(
                    f"objective must return one real number, such as .error.mean(), got {value!r}"
                )
            # A limit holds for a field only if the verb got that very array, unchanged.
            paths = {id(numbers): path for path, numbers in model.parameters().items()}
            for numbers, low, high in report.limits:
                if path := paths.get(id(numbers)):
                    others = limits.get(path, (low, high))
                    limits[path] = max(low, others[0]), min(high, others[1])
            return jnp.asarray(value, float)

        self.function = Traced(scalar, model, *more)
        self.limits = tuple(limits.items())

    def __call__(self, model: AbstractModel, *more: PyTree) -> Array:
        return self.function(model, *more)
