"""The LVQ rules: f(gap, label) for both prototypes, with gap = d_1 − d_2 of squared distances."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._base.checks import POSITIVE, choice, is_traced
from .._core.authorship import trusted
from .._core.fields import FunctionChecks, real
from .._core.functions import Function, Name, user_function
from .._core.state import show
from .._user_code.kinks import SAMPLES, branch_points, jumps, record_kinks, undeclared_places

# A rule's name, or its function f(gap, label).
type Rule = str | Callable[[Array, Array], ArrayLike]

_SAME = np.eye(2)
_WINS = np.broadcast_to(_SAME, (2, 2, 2))
_PSI = np.broadcast_to((2 * _SAME - 1)[:, None], (2, 2, 2))

# Rules that only ask which prototype wins, as f[label, winner, prototype].
TABLES = {
    "lvq1": _WINS * _PSI,
    "lvq+": _WINS * (_PSI > 0),
    "lvq+-": _PSI,
    "lfm": (1 - _SAME)[:, :, None] * _PSI,
    "vq": _WINS,
}
LABELS: Any = np.array([0, 1], np.int32)


def check_rule(name: str, rule: object, kinks: tuple[float, ...] | None) -> Any:
    if not callable(rule):
        return Name(choice(name, rule, TABLES))
    if isinstance(rule, RSLVQ):
        return rule
    samples = np.repeat(5 * SAMPLES, 2), np.tile(LABELS, len(SAMPLES))
    function = user_function(name, rule, "f(gap, label)", (2,), *samples)
    if function is rule or is_traced(function):
        return function
    places = jumps(function, _answers)
    # A module's branch points move with its parameters, so splitting there would only cost nodes.
    if isinstance(function, Function):
        places = sorted({*places, *branch_points(function, _answers)})
    return record_kinks(name, function, undeclared_places(function, kinks, places))


RULE_CHECKS = FunctionChecks(scan=check_rule)


def _answers(rule: Callable[..., ArrayLike], gaps: Array) -> Array:
    one = jax.vmap(lambda gap, label: jnp.asarray(rule(gap, label), float), (None, 0))
    return jax.vmap(one, (0, None))(gaps, LABELS)


@trusted
class RSLVQ(eqx.Module):
    """Robust soft LVQ: f_k = ([k = label] − softmax(−d / 2s)_k) / s, with the softness s.

    >>> jd.LVQ(eta=1, rule=RSLVQ(0.5)).replace(**{"rule.softness": 2}).rule
    RSLVQ(softness=2)
    """

    softness: Float[Array, ""] = real(POSITIVE)

    def __init__(self, softness: ArrayLike) -> None:
        self.softness = jnp.asarray(POSITIVE.scalar("softness", softness))

    def __call__(self, gap: Array, label: Array) -> Float[Array, "2"]:
        sign = jnp.where(label == 0, 1, -1).astype(gap.dtype)
        f = sign * jax.nn.sigmoid(sign * gap / (2 * self.softness)) / self.softness
        return jnp.stack([f, -f])

    @property
    def kinks(self) -> Array:
        """Gaps at which to split the quadrature, to resolve the sigmoid at any softness."""
        return self.softness * np.array([-60.0, -10, 10, 60])

    def __repr__(self) -> str:
        return f"RSLVQ(softness={show(self.softness)})"
