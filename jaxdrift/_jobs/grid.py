"""Gathers what a swept function returned into arrays over the whole grid."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.checks import is_traced
from .._base.input_table import TableNote
from .._core.functions import describe
from .._core.model import AbstractModel
from .._core.parts import AbstractSpectrum
from .._core.verbs import reporting
from .._results.base import Variables
from .._results.status import Status, first_of
from .._user_code.reading import last_reading, read_anew, read_for_replay
from .resuming import our_code

Index = tuple[int, ...]
Arrays = tuple[Variables, Variables]  # the variables and their coordinates

# Stands in for a status when no verb is known to have failed, but some may have run under the
# user's `jit`.
UNKNOWN = -1


class Block(NamedTuple):
    """The cells of fn(model, **arguments) that differ only in the model's real fields."""

    fn: Callable[..., Any]
    model: AbstractModel
    arguments: dict[str, Any]
    # The block's index along the sweep's other axes, and its shape along the real fields.
    place: Index
    shape: Index
    # Each field's value in each cell.
    columns: dict[str, np.ndarray]

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def verb(self) -> Any:
        """`fn` without bound arguments if it is jaxdrift's and gets no callable; otherwise None."""
        function, bound = getattr(self.fn, "func", self.fn), getattr(self.fn, "keywords", {})
        ours = getattr(function, "__module__", "").startswith("jaxdrift._")
        return (
            function if ours and not any(map(callable, (bound | self.arguments).values())) else None
        )

    def call(self, model: AbstractModel) -> tuple[Any, Any]:
        """The function's output, and the first failure among the verbs that it has called."""
        with reporting() as report:
            output = self.fn(model, **self.arguments)
        xp: Any = jnp if is_traced(report.codes) else np
        failures = [(code > 0, code) for code in map(xp.max, map(xp.asarray, report.codes))]
        # A function that JAX has compiled before calls no verb again.
        is_unknown = report.has_gaps or not failures
        return output, first_of(*failures, otherwise=UNKNOWN * is_unknown, xp=xp)

    def code(self) -> str | None:
        """A digest of what a cell computes, or None unless `fn` is a `verb` with known code."""
        keywords = getattr(self.fn, "keywords", {}) | self.arguments
        with_loss = keywords.get("data") is not None and hasattr(self.model, "loss")
        model = read_for_replay(self.model) if "X" in keywords else read_anew(self.model, with_loss)
        reading = last_reading(model)
        return our_code() + reading.digest if self.verb and not reading.identities else None

    def key(self, cell: Any = "") -> str:
        """The key of the checkpoint's piece which begins with this cell."""
        return f"{self.place} {cell}"


def known_status(output: Any, status: Any) -> Any:
    """One cell's status from `Block.call`. If none is known, a NaN counts as a failure."""
    if status != UNKNOWN:
        return np.int32(status)
    return np.int32(Status.not_converged if has_nan(jax.tree.leaves(output)) else Status.ok)


def has_nan(leaves: list[Any]) -> bool:
    return any(np.asarray(x).dtype.kind in "fc" and np.isnan(x).any() for x in leaves)


class Grid:
    def __init__(self, shape: Index) -> None:
        self._shape = shape
        self._blocks: list[tuple[Index, Variables, Variables]] = []
        self._failures: dict[Index, Status] = {}

    def add(self, index: Index, arrays: Arrays) -> None:
        """Adds the arrays at `index` along the first axes. They begin with the remaining axes."""
        self._blocks.append((index, *arrays))

    def fail(self, index: Index, status: Status) -> None:
        self._failures[index] = status

    def arrays(self) -> tuple[Variables, Variables]:
        """The variables and their coordinates."""
        variables, coordinates = self._merge(1), self._merge(2)
        if self._failures:
            dims, status = variables.get("status", ((), np.zeros(self._shape)))
            for index, failure in self._failures.items():
                status[index] = failure
            variables["status"] = dims, np.nan_to_num(status).astype(np.int32)
        return variables, coordinates

    def _merge(self, which: int) -> Variables:
        """Joins the blocks' variables (`which` = 1) or coordinates (2). Where shapes differ, as
        they do over K, the smaller arrays are padded with NaN.
        """
        blocks: list[tuple[Index, Any]] = [(block[0], block[which]) for block in self._blocks]
        merged = {}
        for name in {name: None for _, found in blocks for name in found}:
            having = [(index, *found[name]) for index, found in blocks if name in found]
            dims = having[0][1]
            parts = [(index, np.asarray(part)) for index, _, part in having]
            tails = {part.shape[part.ndim - len(dims) :] for _, part in parts}
            first = parts[0][1][(0,) * (parts[0][1].ndim - len(dims))]
            if which == 2 and len(tails) == 1 and all((part == first).all() for _, part in parts):
                merged[name] = dims, first
                continue
            shape = (*self._shape, *map(max, zip(*tails, strict=True)))
            dtype = np.result_type(*{part.dtype for _, part in parts})
            gaps = len(tails) > 1 or len(parts) < len(blocks) or self._failures
            whole = (
                np.full(shape, np.nan, np.promote_types(dtype, np.float32))
                if gaps
                else np.empty(shape, dtype)
            )
            for index, part in parts:
                whole[(*index, ..., *map(slice, part.shape[part.ndim - len(dims) :]))] = part
            merged[name] = dims, whole
        return merged


def axis_labels(values: Any) -> np.ndarray:
    """Labels for an axis: functions and schedules go by name, and long spectra by position."""
    if all(isinstance(x, int | float) for x in values):
        return np.asarray(values)
    labels = [str(x) if isinstance(x, str | TableNote) else describe(x) for x in values]
    for i, x in enumerate(values):
        if isinstance(x, AbstractSpectrum) and "<array" in labels[i]:
            labels[i] = f"spectrum {i + 1}, of {x.count} bands"
    return np.array(labels)
