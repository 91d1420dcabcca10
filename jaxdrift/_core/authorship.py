"""Tells a user's code in a model from the package's own."""

from typing import Any

import jax

from .functions import Function, Missing
from .settings import AbstractSettings


def is_built_in(part: Any) -> bool:
    """Whether the part's class is built in, and is no wrapper of a user's function."""
    return type(part).__module__.startswith("jaxdrift.") and not isinstance(
        part, Function | Missing
    )


def has_user_code(model: Any) -> bool:
    return not is_built_in(model) or bool(users_parts(model))


def users_parts(model: Any) -> list[Any]:
    """The model's functions, modules, optimiser and parts of the world that a user has written."""

    def is_users(part: Any) -> bool:
        return (callable(part) or isinstance(part, AbstractSettings)) and not is_built_in(part)

    return list(filter(is_users, jax.tree.leaves(list(vars(model).values()), is_leaf=is_users)))


def overrides(model: Any, name: str) -> bool:
    """Whether that method or property is the user's."""
    member = getattr(type(model), name, None)
    module = getattr(getattr(member, "fget", member), "__module__", None)
    return callable(getattr(member, "fget", member)) and not str(module).startswith("jaxdrift.")


def default[Method](method: Method) -> Method:
    """Marks an optional method of `AbstractModel`, for `keeps_default`."""
    vars(method)["default"] = method  # and not True, which `functools.wraps` would pass on
    return method


def keeps_default(model: Any, name: str) -> bool:
    """Whether the learner leaves that optional method as `AbstractModel` defines it."""
    method = getattr(type(model), name)
    return getattr(method, "default", None) is method


def has_other_loss(model: Any) -> bool:
    """Whether a user's subclass has changed what the mean of a built-in learner's `loss` is."""
    return any(overrides(model, name) for name in ("loss", "target", "inputs", "predict"))
