"""What a learner has made of a user's own stream."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .._base.checks import array_module, is_traced
from .._base.targets import storable_label
from .._core.fields import with_fields
from .._core.optax_steps import OptaxState
from .axes import quantity_dims
from .base import AbstractResult, Variables, short

_MOST_LANES = 128  # settings that a sweep replays side by side on one core
_CACHED = 2**15  # weights of all those settings, which a core's cache holds


class Scaling(NamedTuple):
    """The columns' running statistics. Counting from the first row keeps an offset's digits."""

    rows: Float[Array | np.ndarray, ""]
    first: Float[Array | np.ndarray, " N"]
    total: Float[Array | np.ndarray, " N"]  # the sum of the differences from the first row
    squares: Float[Array | np.ndarray, " N"]  # the sum of the squared deviations


class Learnt(NamedTuple):
    vectors: Float[Array, "rows N"]  # the students and an optimiser's vectors; the first K predict
    extras: dict[str, Array]
    # The largest squared length of a row, a target or a first student, which judges divergence.
    size: Float[Array, ""]
    optax_state: OptaxState | None = None


class Bookmark(NamedTuple):
    """What a later `replay` needs to go on exactly."""

    learnt: Learnt
    scaling: Scaling | None
    visited: Int[Array | np.ndarray, ""]
    seed: Int[Array, ""]
    latest: Float[Array | np.ndarray, ""]  # the target that was learnt last, or NaN
    # The scaled rows that were predicted and are not yet learnt, and their targets.
    waiting_inputs: Float[Array | np.ndarray, "waiting N"]
    waiting_targets: Float[Array | np.ndarray, " waiting"]


class EachRow(NamedTuple):
    """A label stands as its index among the sorted labels. What a learner lacks is None."""

    targets: Float[Array | np.ndarray, " rows"]
    predictions: Float[Array | np.ndarray, " rows"] | None
    losses: Float[Array | np.ndarray, " rows"] | None
    # The targets before these rows, from the one that was learnt last.
    earlier: Float[Array | np.ndarray, " waiting+1"]


@jax.tree_util.register_pytree_node_class
class Deferred:
    """An `EachRow` that is worked out when it is used. `jit` drops what a caller leaves unused, but
    `vmap` alone would keep a number for each row and setting.
    """

    def __init__(self, compute: Callable[[], EachRow]) -> None:
        self.compute = compute

    def tree_flatten(self) -> tuple[EachRow, None]:
        return self.compute(), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Iterable[Array]) -> EachRow:
        return EachRow(*parts)


class Replay(AbstractResult):
    """The `predictions` and `losses` for each visited row, before it was learnt, and their means.

    `error` is the mean of ½(y − ŷ)² or the share of wrong labels, and `loss` the mean of `losses`.
    `baseline` is the error of repeating the latest target that was known, and `test_error` that of
    the last students `W` on held-out rows. Extras, such as `thresholds`, are attributes.
    """

    error: Float[Array, ""]
    loss: Float[Array, ""] | None
    baseline: Float[Array, ""]
    test_error: Float[Array, ""] | None
    each_row: Any  # an `EachRow`, a `Deferred` one, or None
    bookmark: Bookmark
    delay: int = eqx.field(static=True)
    labels: tuple[Any, ...] | None = eqx.field(static=True)  # None for targets that are numbers
    columns: tuple[str, ...] | None = eqx.field(static=True)
    # The number of rows that this call has visited.
    count: int = eqx.field(static=True)

    noted: ClassVar = ("delay",)

    @property
    def W(self) -> Float[Array, "K N"]:
        return self.bookmark.learnt.vectors[..., : self.model.shape[0], :]

    @property
    def extras(self) -> dict[str, Array]:
        return self.bookmark.learnt.extras

    @property
    def predictions(self) -> Any:
        """Numbers, or the user's own labels. From a divergence on they are NaN."""
        return self._in_users_terms(self._of_each_row("predictions"))

    @property
    def targets(self) -> Any:
        return self._in_users_terms(self._of_each_row("targets"))

    @property
    def losses(self) -> Float[Array, " rows"]:
        return self._of_each_row("losses")

    @property
    def errors(self) -> Any:
        """Each row's share of `error`: ½(y − ŷ)², or 1 for a wrong label."""
        rows = self._rows()
        if rows.predictions is None:
            return rows.losses
        return errors_of(rows.predictions, rows.targets, self.labels)

    @property
    def baselines(self) -> Float[Array | np.ndarray, " rows"]:
        """Each row's error if the latest known target is the prediction, or NaN before any."""
        rows = self._rows()
        predictions = repeat_latest(rows.earlier, rows.targets, self.delay)
        return errors_of(predictions, rows.targets, self.labels)

    @property
    def lanes(self) -> int:
        rows, N = self.bookmark.learnt.vectors.shape[-2:]
        return int(np.clip(_CACHED // (rows * N), 1, _MOST_LANES))

    def _rows(self) -> EachRow:
        if self.each_row is None:
            raise ValueError("this replay has kept nothing for each row; leave out keep_rows=False")
        return self.each_row.compute() if isinstance(self.each_row, Deferred) else self.each_row

    def _of_each_row(self, name: str) -> Array:
        if (values := getattr(self._rows(), name)) is None:
            method = "loss" if name == "losses" else "predict"
            raise TypeError(f"{name} need a learner with a method {method}(example, state, alpha)")
        return values

    def _in_users_terms(self, indices: Array) -> Any:
        if self.labels is None:
            return indices
        is_plain = len(set(map(type, self.labels))) == 1 and np.isscalar(self.labels[0])
        labels = np.array(self.labels) if is_plain else np.fromiter(self.labels, object)
        if is_traced(indices):
            if labels.dtype.kind not in "biuf":
                raise TypeError(
                    "under jit, vmap or grad the labels must be numbers; return the whole result, "
                    "and read them from that"
                )
            return jax.numpy.asarray(labels, float)[indices.astype(int)] + 0 * indices
        if not (is_known := np.asarray(indices) >= 0).all():
            labels = np.append(
                labels.astype(float if labels.dtype.kind in "iuf" else object), np.nan
            )
        return labels[np.where(is_known, indices, -1).astype(int)]

    def __getattr__(self, name: str) -> Any:
        if name in (extras := object.__getattribute__(self, "bookmark").learnt.extras):
            return extras[name]
        raise AttributeError(f"Replay has no attribute {name!r}")

    def storable(self) -> Self:
        return with_fields(self, labels=self.labels and tuple(map(storable_label, self.labels)))

    def variables(self) -> Variables:
        means = {k: getattr(self, k) for k in ("error", "loss", "baseline", "test_error")}
        variables: Variables = {name: ((), x) for name, x in means.items() if x is not None}
        variables["W"] = ("student", "component"), self.W
        for name, x in self.extras.items():
            variables[name] = quantity_dims(self.model, name, x.shape[len(self.batch) :]), x
        for name in ("targets", "predictions", "losses") if self.each_row else ():
            if getattr(self._rows(), name) is not None:
                variables[name] = ("row",), getattr(self, name)
        return variables | {"status": ((), self.code)}

    def coordinates(self) -> Variables:
        rows = np.asarray(self.bookmark.visited)[..., None] + np.arange(-self.count, 0)
        return {"row": (("row",), rows)} if self.each_row else {}

    def summary(self) -> str:
        test = "" if self.test_error is None else f", test error {short(self.test_error)}"
        text = f"{self.count:,} rows, error {short(self.error)}{test}"
        if np.isnan(float(self.baseline)):
            return text
        return f"{text}; {self.baseline_name} gives {short(self.baseline)}"

    @property
    def baseline_name(self) -> str:
        which = "latest known" if self.delay else "previous"
        return f"the {which} {'value' if self.labels is None else 'label'}"


def errors_of(
    predictions: Array | np.ndarray,
    targets: Array | np.ndarray,
    labels: tuple[Hashable, ...] | None,
) -> Array | np.ndarray:
    """½(y − ŷ)², or with `labels` 1 for a wrong one. NaN stays NaN."""
    miss = predictions - targets
    return miss**2 / 2 if labels is None else (miss != 0) + 0 * miss


def repeat_latest(earlier: Array | np.ndarray, targets: Array | np.ndarray, delay: int) -> Array:
    """The baseline's predictions: for each row the latest target that is known by then, or NaN."""
    xp = array_module(earlier, targets)
    count = targets.shape[-1]
    unknown = np.full((*targets.shape[:-1], min(delay + 1 - earlier.shape[-1], count)), np.nan)
    return xp.concatenate([unknown, earlier, targets], axis=-1)[..., :count]
