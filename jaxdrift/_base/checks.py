"""Checks of plain arguments, and the `Condition`, in which every check of numbers is stated.

Nothing may raise for a number that JAX traces. So a condition has two readers: `require` raises for
concrete numbers at a verb's edge, and `all_hold` gives the flag for a solve's status.
"""

import difflib
import inspect
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from types import ModuleType
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.custom_batching import custom_vmap
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, ArrayLike, Bool

from .containers import without_gaps

_LARGEST_INTEGER = 2**63 - 1  # loops count in 64 bits
_MOST_LISTED = 30  # choices in one message
# A rate that a schedule computes may miss its range by this much, through rounding.
_ROUNDING = 1e-14
_TRACER = jax.core.Tracer  # pyright: ignore[reportAttributeAccessIssue]

# What a user may pass for an array of numbers: also nested lists, and pandas's and xarray's types.
type NumbersLike = npt.ArrayLike | Array | Sequence[ArrayLike]


with jax.ensure_compile_time_eval():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, _TRACER) for leaf in jax.tree.leaves(trees))


def array_module(*trees: object) -> ModuleType:
    """NumPy for concrete numbers, since JAX would compile each small operation, and else JAX's."""
    return jnp if is_traced(trees) else np


def on_host[Tree](tree: Tree) -> Tree:
    """The tree with NumPy's arrays, unless it is traced. See `array_module`."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def is_known_true(flags: ArrayLike) -> bool:
    """Whether the flags are concrete and any is true, as they must be to warn of something."""
    return not is_traced(flags) and bool(np.asarray(flags).any())


def may_be_traced(*trees: object) -> bool:
    """True anywhere inside a transformation, since a user's function may read its numbers."""
    return get_opaque_trace_state() != _UNTRANSFORMED or is_traced(trees)


def under_transformation(*trees: object) -> bool:
    """Whether results will be traced, as under any `jit`, even one that traces no argument."""
    return may_be_traced(trees) and (is_traced(trees) or is_staging())


def is_staging() -> bool:
    """Whether JAX records operations for later, as under `jit`, and so knows no values."""
    return is_traced(jax.lax.iota(np.int32, 1))


def known_any(flags: ArrayLike) -> bool | None:
    """Whether any flag is true, in any member of a `vmap`. None inside a `jit` or a loop."""
    if not is_traced(flags):
        return bool(np.asarray(flags).any())
    return None if is_staging() else bool(_any_member(jnp.any(flags)))


def is_eagerly_batched(x: Array) -> bool:
    """Whether x differs among the members of a `vmap` that no `jit` or loop encloses."""
    return is_traced(x) and not is_staging() and bool(_is_batched(x > 0))


@custom_vmap
def _is_batched(flag: Array) -> Array:
    return jnp.array(False)


_is_batched.def_vmap(lambda size, batched, flags: (jnp.array(True), False))


@custom_vmap
def _any_member(flag: Array) -> Array:
    return flag


_any_member.def_vmap(lambda size, batched, flags: (_any_member(jnp.any(flags)), False))


class Condition(NamedTuple):
    """Something that must be true of numbers which may be concrete or traced."""

    holds: ArrayLike  # a flag, or an array of flags
    # The message of the error. It is called only if the flags are concrete, and one is false.
    explain: Callable[[], str]


def require(conditions: Iterable[Condition]) -> None:
    """Raises for the first condition that concrete numbers fail. Later ones are not evaluated."""
    for holds, explain in conditions:
        if holds is True or is_traced(holds):
            continue
        # Under `grad` a comparison of traced numbers is concrete, but not a flag of NumPy's.
        if isinstance(holds, jax.Array) and may_be_traced():
            continue
        if not np.asarray(holds).all():
            raise ValueError(explain())


def all_hold(conditions: Iterable[Condition], batch_axes: int = 0) -> Bool[Array, "*batch"]:
    """Whether every condition holds, for each member along the flags' first `batch_axes`."""
    result = jnp.array(True)
    for holds, _ in conditions:
        result &= jnp.all(holds, axis=tuple(range(batch_axes, jnp.ndim(holds))))
    return result


def first_failure(holds: ArrayLike) -> int:
    """The flat index of the first false flag, for a condition's message."""
    return int(np.argmin(np.asarray(holds)))


def numbers(name: str, value: object) -> Any:
    """`value` as floats: a NumPy array, or a JAX array if it is traced."""
    if not is_traced(value):
        return without_gaps(name, value)
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers, got {value!r}") from None
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be real numbers, got {value!r}")
    return array.astype(float)


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether the value is a sequence or an array with one axis."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1


@dataclass(frozen=True)
class Range:
    """The values that a real argument may take."""

    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False
    # Whether results have no derivative at its ends, so that a search must stay inside.
    singular_ends: bool = False

    def holds(self, value: Any) -> Any:
        above = value > self.low if self.open_low else value >= self.low
        below = value < self.high if self.open_high else value <= self.high
        return above & below & (abs(value) < math.inf)

    def snapped(self, value: Array) -> Array:
        """Moves a value that rounding has put out of range to the end, as for a rate of −10⁻¹⁷."""
        inside = jnp.clip(value, self.low, self.high)
        return jnp.where((inside != value) & (abs(inside - value) < _ROUNDING), inside, value)

    def scalar(self, name: str, value: object) -> Any:
        return self.array(name, value, ())

    def array(self, name: str, value: object, shape: tuple[int, ...]) -> Any:
        array = numbers(name, value)
        if array.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape}, got {array.shape}"
                if shape
                else f"{name} must be a single number, got shape {array.shape}; "
                "use jaxdrift.sweep or jax.vmap for several values"
            )
        if not is_traced(array):
            require([self.condition(name, array)])
        return array

    def condition(self, name: str, values: Array | np.ndarray) -> Condition:
        # Python compares a single number many times as fast as NumPy does.
        is_single = isinstance(values, np.ndarray) and not values.ndim
        holds = self.holds(float(values) if is_single else values)

        def explain() -> str:
            return f"{name} must be {self}, got {float(np.ravel(values)[first_failure(holds)])!r}"

        return Condition(holds, explain)

    def interval(self, name: str, pair: Any, low: Any, high: Any) -> tuple[Any, Any]:
        """A checked pair (low, high). None, for the pair or for one end, means the default."""
        if pair is None:
            return low, high
        if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"{name} must be (low, high), with None for a default, got {pair!r}")
        pair = list(pair)
        if pair[0] is not None:
            low = self.scalar(f"the low end of {name}", pair[0])
        if pair[1] is not None:
            top = numbers(name, pair[1])
            if is_traced(top) or top.ndim or not top == self.high == math.inf:
                high = self.scalar(f"the high end of {name}", top)
        require([interval_condition(name, low, high)])
        return low, high

    def finite_interval(self, name: str, pair: Any) -> tuple[float, float]:
        """A checked pair (low, high) of concrete numbers, with no default for either."""
        if np.shape(np.array(pair, object)) != (2,) or any(x is None for x in pair):
            raise ValueError(f"{name} must be two numbers, (low, high), got {pair!r}")
        low, high = self.interval(name, pair, None, np.inf)
        return float(low), float(FINITE.scalar(f"the high end of {name}", high))

    def __str__(self) -> str:
        if self.high < math.inf:
            left, right = "[("[self.open_low], "])"[self.open_high]
            return f"in {left}{self.low:g}, {self.high:g}{right}"
        if self.low > -math.inf:
            return f"finite and {'>' if self.open_low else '>='} {self.low:g}"
        return "finite"


FINITE = Range()
NONNEGATIVE = Range(0)
POSITIVE = Range(0, open_low=True)
PROBABILITY = Range(0, 1)


def interval_condition(name: str, low: Array | float, high: Array | float) -> Condition:
    return Condition(
        low < high, lambda: f"{name} must have low < high, got ({float(low)}, {float(high)})"
    )


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """A whole number known before compilation. 1e6 counts as one."""
    if is_traced(value):
        raise TypeError(f"{name} must be static under jit and vmap, got a traced value")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    if isinstance(value, bool) or np.ndim(value) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    whole = int(value)
    if not low <= whole <= high:
        allowed = f">= {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {allowed}, got {whole}")
    if high == math.inf and whole > _LARGEST_INTEGER:
        raise ValueError(f"{name} must be at most {_LARGEST_INTEGER:.3g}, got {Decimal(whole):.3g}")
    return whole


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_each(name: str, values: object, count: int, things: str) -> tuple[Any, ...]:
    """A list with a number, or a schedule, for each of `count` things."""
    if not is_list(values) or len(values) != count:
        raise ValueError(
            f"{name} must have a number for each of the {count} {things}, got {values!r:.200}"
        )
    return tuple(values)


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    listed = ", ".join(map(repr, list(allowed)[:_MOST_LISTED]))
    if len(allowed) > _MOST_LISTED:
        listed += ", …"
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {listed}, got {value!r}")
    if value not in allowed:
        lower = {str(word).lower(): word for word in allowed}
        near = [lower[word] for word in difflib.get_close_matches(value.lower(), lower, n=1)]
        hint = f"; did you mean {near[0]!r}?" if near else ""
        raise ValueError(f"{name} must be one of {listed}, got {value!r}{hint}")
    return value


def times(value: object, begin: ArrayLike) -> Any:
    """Checks the times to record: not empty, sorted, and none before the start's α, `begin`."""
    alphas = numbers("alphas", value)
    if alphas.ndim != 1 or alphas.size == 0:
        raise ValueError(
            f"alphas must be a list of one or more times, like [0, 400], got shape {alphas.shape}"
        )
    if not is_traced(alphas):
        require(time_conditions(alphas, begin if is_traced(begin) else np.asarray(begin)))
    return alphas


def time_conditions(alphas: Array | np.ndarray, begin: ArrayLike) -> Iterator[Condition]:
    in_range, rising = NONNEGATIVE.holds(alphas), alphas[1:] >= alphas[:-1]

    def out_of_range() -> str:
        i = first_failure(in_range)
        return f"alphas must be finite and not negative, got alphas[{i}] = {alphas[i]}"

    def out_of_order() -> str:
        i = first_failure(rising)
        return (
            f"alphas must be sorted in rising order, got alphas[{i}] = {alphas[i]} "
            f"before {alphas[i + 1]}"
        )

    def too_early() -> str:
        return (
            f"alphas must begin at or after {begin}, where start ended (its clock goes on), "
            f"got {alphas[0]}; pass start.final to begin again at 0"
        )

    yield Condition(in_range, out_of_range)
    yield Condition(rising, out_of_order)
    yield Condition(alphas[0] >= begin, too_early)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line of the user's own code."""
    ours, level, frame = {"jaxdrift", "equinox", "jax", "contextlib"}, 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ours:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, level)


def require_float64(what: str) -> None:
    if not jax.config.read("jax_enable_x64"):
        raise ValueError(
            f"{what} needs float64, but jax_enable_x64 is off; "
            "unset JAX_ENABLE_X64 or set it to 1 before importing jaxdrift"
        )
