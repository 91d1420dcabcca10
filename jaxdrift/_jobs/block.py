"""A block: the cells (grid points) of a sweep that differ only in real fields of the model.

One compiled program serves a whole block.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from .._base.checks import array_module, on_host
from .._core.model import AbstractModel
from .._core.verbs import collect_report, is_verb
from .._results.status import Status, first_of
from .._user_code.reading import last_reading, read_anew, read_for_replay


class Block(NamedTuple):
    """The calls fn(model, **arguments), where the model takes each row of `columns` in turn."""

    fn: Callable[..., object]
    model: AbstractModel
    arguments: dict[str, object]
    # Each swept field's value in each cell.
    columns: dict[str, np.ndarray]
    # The number of cells, and the place of the first one in the flattened grid.
    size: int
    offset: int

    @property
    def verb(self) -> Callable[..., object] | None:
        """The verb that `fn` is, with or without bound keywords, unless it is given a function."""
        function = getattr(self.fn, "func", self.fn)
        if is_verb(function) and not any(map(callable, self._keywords.values())):
            return function
        return None

    @property
    def probes(self) -> list[int]:
        """The first, the middle and the last cell, which stand in for all of them in a check."""
        return sorted({0, self.size // 2, self.size - 1})

    def call(self, model: AbstractModel) -> tuple[object, Int[Array, ""]]:
        """The function's output, and the first failure among the verbs that it has called.

        It works both under a trace and without one.
        """
        with collect_report() as report:
            output = self.fn(model, **self.arguments)
        failures = []
        for code in report.codes:
            worst = array_module(code).max(on_host(code))
            failures.append((worst > 0, worst))
        # A verb under the user's own `jit` tells nothing, and once compiled it is not even called.
        # Then a NaN is the only sign of its failure.
        if report.has_gaps or not report.codes:
            failures.append((_has_nan(output), Status.not_converged))
        return output, first_of(*failures, xp=array_module(failures))

    def model_digest(self) -> str | None:
        """A digest of the user's code in the model, as far as `verb` runs it; None if unknown."""
        if "X" in self._keywords:
            model = read_for_replay(self.model)
        else:
            keywords = self._keywords
            uses_loss = keywords.get("data") is not None or keywords.get("quantity") == "loss"
            model = read_anew(self.model, with_loss=uses_loss and hasattr(self.model, "loss"))
        reading = last_reading(model)
        # Booleans and their 0 and 1 are recorded alike, though only numbers are scaled.
        X = self._keywords.get("X")
        dtypes = list(map(str, getattr(X, "dtypes", [getattr(X, "dtype", "")])))
        return None if reading.identities else reading.digest + "".join(dtypes)

    @property
    def _keywords(self) -> dict[str, object]:
        return getattr(self.fn, "keywords", {}) | self.arguments


def _has_nan(output: object) -> Bool[ArrayLike, ""]:
    found = False
    for leaf in jax.tree.leaves(output):
        xp = array_module(leaf)
        if (array := xp.asarray(leaf)).dtype.kind in "fc":
            found = found | xp.isnan(array).any()
    return found
