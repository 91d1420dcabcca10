"""Tells trusted code from a user's, and which class of a model states which method.

A user's code is traced and checked in every call. A class is spared that only by the mark
`trusted`, wherever it lives, and `tests/_user_code/test_trusted.py` puts each such class through
the same checks.
"""

import inspect
from collections.abc import Sequence

import jax

from .settings import AbstractSettings

# The methods that decide a learner's mean step, and those that decide its mean loss.
STEP_METHODS = "step", "target", "inputs"
LOSS_METHODS = "loss", "target", "inputs", "predict"

TRUSTED_CLASSES: set[type] = set()


def trusted[Kind: type](kind: Kind) -> Kind:
    """Marks a class whose own code needs no checks. A subclass does not inherit the mark."""
    TRUSTED_CLASSES.add(kind)
    return kind


def is_trusted(part: object) -> bool:
    return type(part) in TRUSTED_CLASSES


def has_user_code(model: object) -> bool:
    return not is_trusted(model) or bool(users_parts(model))


def users_parts(model: object) -> list[object]:
    """The model's functions, modules, optimiser and parts of the world that are not trusted."""

    def is_users(part: object) -> bool:
        return (callable(part) or isinstance(part, AbstractSettings)) and not is_trusted(part)

    return list(filter(is_users, jax.tree.leaves(list(vars(model).values()), is_leaf=is_users)))


def overrides(part: object, name: str) -> bool:
    """Whether a user's class states that method or property, even one that it has borrowed.

    A class that goes back to a default of `AbstractModel` overrides nothing.
    """
    owner = next((kind for kind in type(part).__mro__ if name in vars(kind)), None)
    if owner is None or owner in TRUSTED_CLASSES:
        return False
    member = inspect.getattr_static(owner, name)
    is_code = callable(member) or isinstance(member, property | classmethod)
    return is_code and not keeps_default(part, name)


def default[Method](method: Method) -> Method:
    """Marks an optional method of `AbstractModel`, for `keeps_default`."""
    vars(method)["default"] = method  # and not True, which `functools.wraps` would pass on
    return method


def keeps_default(model: object, name: str) -> bool:
    """Whether the learner leaves that optional method as `AbstractModel` defines it."""
    method = getattr(type(model), name)
    return getattr(method, "default", None) is method


def is_current(model: object, name: str, sources: Sequence[str]) -> bool:
    """Whether a method that describes the `sources` still does: no subclass of the class that
    states it has changed any of them.
    """
    for kind in type(model).__mro__:
        if name in vars(kind):
            return True
        if not vars(kind).keys().isdisjoint(sources):
            return False
    return False
