"""What a learner has made of a user's own stream."""

from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike, Float

from .._base.checks import integer, is_known_true, is_traced, on_host
from .._base.containers import from_arrow, is_pandas
from .._base.encoding import Encoding
from .._base.label_types import label_array, storable_label
from .._core.fields import PARTS, with_fields
from .._core.functions import Missing
from .._core.model import AbstractModel
from .._core.settings import describe_without
from . import baselines
from .axes import quantity_dims
from .base import AbstractResult, Variables, short
from .baselines import Values
from .bookmark import Bookmark, Deferred, EachRow
from .new_rows import answer_rows
from .placeholders import restore_code

_MOST_LANES = 128  # settings that a sweep replays side by side on one core
_CACHED = 2**15  # weights of all those settings, which a core's cache holds
_MOST_COLUMNS_SHOWN = 8  # in a summary
_OF_EVERY_WORLD = {"delta", "switches", "order", *PARTS} - {"optimizer"}


def world_fields(model: AbstractModel) -> set[str]:
    """The model's fields that a stream does not use."""
    return {*_OF_EVERY_WORLD, *model.traits().of_the_world}


def name_measure(labels: baselines.Labels, has_answers: bool) -> str:
    """What a replay's error is. Without answers from a method `predict` it is the loss."""
    if not has_answers:
        return "mean loss"
    return "half the mean squared error" if labels is None else "share of wrong labels"


class Score(NamedTuple):
    """The means of a `Replay` over some of its rows."""

    error: Float[ArrayLike, ""]
    loss: Float[ArrayLike, ""] | None
    baseline: Float[ArrayLike, ""]
    running_baseline: Float[ArrayLike, ""]

    def __repr__(self) -> str:
        if is_traced(self):
            return "Score(...)"
        known = {name: x for name, x in self._asdict().items() if x is not None}
        return f"Score({', '.join(f'{name}={short(np.asarray(x))}' for name, x in known.items())})"


class Replay(AbstractResult):
    """The `predictions` and `losses` for each visited row, before it was learnt, and their means.

    `error` is the mean of ½(y − ŷ)² or the share of wrong labels, as `measure` says, and `loss` the
    mean of `losses`. `baseline` is the error of repeating the latest target that was known, and
    `running_baseline` that of the commonest label or the mean so far. `test_error` is that of the
    last students `W` on held-out rows. With `epochs`, `training_errors` and `test_errors` have the
    errors of the students at the end of each pass. Extras, such as `thresholds`, are attributes.

    >>> X = np.random.default_rng(0).normal(size=(500, 3))
    >>> learnt = jd.replay(jd.Softmax(eta=1), X, np.where(X[:, 0] > 0, "up", "down"))
    >>> learnt.predict([[2, 0, 0], [-2, 0, 0]]).tolist(), learnt.losses.shape
    (['up', 'down'], (500,))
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
    measure: str = eqx.field(static=True)  # what `error` and the baselines measure, in words
    encoding: Encoding = eqx.field(static=True)
    # An explanation, unless the rows were learnt as in the theory: once, from the default start.
    why_no_theory: str | None = eqx.field(static=True)
    running_baseline: Float[Array, ""] | None = None
    training_errors: Float[Array, " epochs"] | None = None
    test_errors: Float[Array, " epochs"] | None = None
    # For `fit`: how far the inputs are from white, with its standard error. See `input_spread.py`.
    input_spread: Float[Array, "2"] | None = None

    noted: ClassVar = "delay", "measure"

    # The last learner.

    @property
    def W(self) -> Float[Array, "K inputs"]:
        return self.bookmark.learnt.vectors[..., : self.model.shape[0], :]

    @property
    def extras(self) -> dict[str, Array]:
        return self.bookmark.learnt.extras

    def __getattr__(self, name: str) -> Any:
        if name in (extras := object.__getattribute__(self, "bookmark").learnt.extras):
            return extras[name]
        raise AttributeError(f"Replay has no attribute {name!r}")

    def predict(self, X: npt.ArrayLike, model: AbstractModel | type | None = None) -> Any:
        """The last learner's answer to each new row: a number, or one of the user's labels.

        Nothing is learnt, and the scaling does not move. A DataFrame's columns are found by their
        names, and the answers are then a Series with its index. An unknown category counts as a
        gap. For a loaded result, `model` supplies the code of a user's own learner.
        """
        answers = self._in_users_terms(self._answer("predict", X, model))
        if not is_pandas(table := from_arrow(X)) or is_traced(answers):
            return answers
        import pandas

        return pandas.Series(answers, table.index, name="prediction")

    def probabilities(self, X: npt.ArrayLike, model: AbstractModel | type | None = None) -> Any:
        """For each new row, the probability that `Softmax` gives to each of the `labels`.

        For a DataFrame it is one with the same index, and a column for each label. See `predict`.
        """
        chances = self._answer("probabilities", X, model)
        if chances.shape[1:] != (count := len(self.labels or ()),):
            raise ValueError(
                f"probabilities must give one number for each of the {count} labels, got shape "
                f"{chances.shape[1:]}"
            )
        if not is_pandas(table := from_arrow(X)) or is_traced(chances):
            return chances
        import pandas

        return pandas.DataFrame(
            chances, table.index, pandas.Index(self.labels, tupleize_cols=False)
        )

    def _answer(self, method: str, X: object, model: AbstractModel | type | None) -> Any:
        if self.batch:
            raise ValueError(
                f"{method} needs one Replay, got a batch of {self.batch}; use jax.vmap"
            )
        if is_known_true(on_host(self.code) != 0):
            raise ValueError(
                f"this replay has no learner to {method}, as it ended as {self.status}"
            )
        model = self.model if model is None else restore_code(self.model, model)
        stream = self.bookmark, self.encoding, self.columns, len(self.labels or ())
        answers = answer_rows(method, model, *stream, X)
        if not is_traced(answers) and not (answers > (-1 if self.labels else -np.inf)).all():
            raise ValueError(
                f"{method} met a number that it cannot use: X overflows, or the learner's answer "
                "is none of the labels 0, 1, …"
            )
        return answers

    # The columns.

    @property
    def N(self) -> int:
        """The number of the table's own columns, by which α and the rates are counted."""
        return self.encoding.N

    @property
    def treatment(self) -> dict[str, str]:
        """What was done to each of the table's columns, in words."""
        return {name: self.encoding.describe(j) for j, name in enumerate(self._column_names)}

    @property
    def inputs(self) -> tuple[str, ...]:
        """The name of each column of `W`, such as "price" or "region=north"."""
        return self.encoding.input_names(self._column_names)

    @property
    def _column_names(self) -> tuple[str, ...]:
        return self.columns or tuple(map(str, range(self.N)))

    # Each row.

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
        return baselines.errors_of(rows.predictions, rows.targets, self.labels)

    @property
    def baselines(self) -> Values:
        """Each row's error if the latest known target is the prediction, or NaN before any."""
        rows = self._rows()
        return baselines.latest_errors(rows.earlier, rows.targets, self.delay, self.labels)

    @property
    def running_baselines(self) -> Values:
        """The same for the commonest label so far, or the mean of the targets so far."""
        targets, _, _, earlier, totals = on_host(self._rows())
        if totals is None:
            totals = np.tile(baselines.first_totals(self.labels), (*self.batch, 1))
        return baselines.running_errors(totals, earlier, targets, self.delay, self.labels)

    def score(self, first: int = 0) -> Score:
        """The error, the loss and both baselines over the visited rows from that one on.

        A model that was tuned on the rows before `first` is judged fairly by this.
        """
        first, rows = integer("first", first, 0, self.count - 1), self._rows()

        def mean(values: Values) -> Float[ArrayLike, ""]:
            return on_host(values)[..., first:].mean(axis=-1)

        def baseline(errors: Values) -> Float[ArrayLike, ""]:
            if rows.predictions is None:
                return np.full(self.batch, np.nan)
            return baselines.mean_of_known(on_host(errors)[..., first:])

        loss = None if rows.losses is None else mean(rows.losses)
        both = baseline(self.baselines), baseline(self.running_baselines)
        return Score(mean(self.errors), loss, *both)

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
        labels = label_array(self.labels)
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

    # As text, as a Dataset and in a sweep.

    @property
    def baseline_names(self) -> tuple[str, str]:
        """The names of `baseline` and of `running_baseline`."""
        which = "latest known" if self.delay else "previous"
        if self.labels is None:
            return f"the {which} value", "the running mean"
        return f"the {which} label", "the commonest label so far"

    def summary(self) -> str:
        text = f"{self.count:,} rows, {self.measure} {short(self.error)}"
        if self.training_errors is not None:
            passes = f"{len(self.training_errors):,} passes"
            text += f", after {passes} {short(self.training_errors[-1])} on the training rows"
        if self.test_error is not None:
            text += f", on the test rows {short(self.test_error)}"
        return text + self.compare_with(self.baseline, self.running_baseline)

    def compare_with(self, *errors: ArrayLike | None) -> str:
        """The end of a sentence, which gives these errors of the two baselines if they exist."""
        known = zip(self.baseline_names, errors, strict=True)
        known = [(name, np.asarray(x)) for name, x in known if x is not None and not np.isnan(x)]
        phrases = [f"{name} gives {short(x)}" for name, x in known]
        return f"; {', '.join(phrases)}" if phrases else ""

    def model_text(self) -> str:
        """The learner, without the fields that only describe its world."""
        if isinstance(self.model, Missing):
            return repr(self.model)
        return describe_without(self.model, world_fields(self.model))

    def __repr__(self) -> str:
        kinds, gaps = self.encoding.kinds, self.encoding.gaps
        special = [j for j in range(self.N) if kinds[j] != "number" or gaps[j]]
        lines = [
            f"column {self._column_names[j]!r}: {self.encoding.describe(j)}"
            for j in special[:_MOST_COLUMNS_SHOWN]
        ]
        if len(special) > len(lines):
            lines.append(f"and {len(special) - len(lines):,} more such columns; see .treatment")
        return "\n  ".join([super().__repr__(), *lines])

    @property
    def lanes(self) -> int:
        rows, width = self.bookmark.learnt.vectors.shape[-2:]
        return int(np.clip(_CACHED // (rows * width), 1, _MOST_LANES))

    def storable(self) -> Self:
        labels: tuple[Hashable, ...] | None = self.labels and tuple(
            map(storable_label, self.labels)
        )
        return with_fields(self, labels=labels, encoding=self.encoding.storable())

    def variables(self) -> Variables:
        means = "error", "loss", "baseline", "running_baseline", "test_error"
        found = {name: ((), getattr(self, name)) for name in means}
        found |= {k: (("epoch",), getattr(self, k)) for k in ("training_errors", "test_errors")}
        variables: Variables = {name: x for name, x in found.items() if x[1] is not None}
        variables["W"] = ("student", "component"), self.W
        for name, x in self.extras.items():
            variables[name] = quantity_dims(self.model, name, x.shape[len(self.batch) :]), x
        for name in ("targets", "predictions", "losses") if self.each_row else ():
            if getattr(self._rows(), name) is not None:
                variables[name] = ("row",), getattr(self, name)
        return variables | {"status": ((), self.code)}

    def coordinates(self) -> Variables:
        coordinates: Variables = {}
        if self.each_row:
            rows = np.asarray(self.bookmark.visited)[..., None] + np.arange(-self.count, 0)
            coordinates["row"] = ("row",), rows
        if self.training_errors is not None:
            epochs = 1 + np.arange(self.training_errors.shape[-1])
            coordinates["epoch"] = ("epoch",), np.broadcast_to(epochs, self.training_errors.shape)
        return coordinates
