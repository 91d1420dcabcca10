"""Strings the passes of a replay together, and adds the baselines.

A pass goes on from the bookmark of the one before, just as a later piece of a stream does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._base.checks import array_module, may_be_traced, on_host
from .._core.model import AbstractModel
from .._core.step import has_method
from .._results import baselines
from .._results.bookmark import Bookmark, Deferred, EachRow
from .._simulation.row_step import Answers
from .stream_data import Data, first_scaler, take_rows
from .stream_passes import Outcome, ReplayOptions, go_through, to_jax
from .stream_start import Beginning, place_on_rows


class ReplayNumbers(NamedTuple):
    """The fields of a `Replay` that are computed."""

    code: Int[ArrayLike, ""]
    error: Float[ArrayLike, ""]
    loss: Float[ArrayLike, ""] | None
    test_error: Float[ArrayLike, ""] | None
    training_errors: Float[ArrayLike, " epochs"] | None
    test_errors: Float[ArrayLike, " epochs"] | None
    baseline: Float[ArrayLike, ""]
    running_baseline: Float[ArrayLike, ""]
    each_row: EachRow | Deferred | None
    bookmark: Bookmark


class _Passes(NamedTuple):
    """One or more passes. The outcome's code and means have an entry for each, or are single."""

    outcome: Outcome
    rows: int  # in all of them


def go_through_epochs(
    model: AbstractModel,
    data: Data,
    beginning: Beginning,
    options: ReplayOptions,
    epochs: int | None,
) -> ReplayNumbers:
    first = beginning.first_bookmark()
    groups = _make_passes(model, data, first, beginning.sources, options, epochs)
    outcomes = [group.outcome for group in groups]
    codes, means = on_host(([x.code for x in outcomes], [x.means for x in outcomes]))
    xp, count = array_module(codes, means), sum(group.rows for group in groups)

    def of_each_pass(name: str) -> Array | None:
        found = [xp.ravel(each[name]) for each in means if name in each]
        return xp.concatenate(found) if found else None

    def over_all_rows(name: str) -> Array:
        shares = [group.rows / count for group in groups]
        return xp.asarray(sum(x * each[name].mean() for x, each in zip(shares, means, strict=True)))

    codes, test_errors = xp.concatenate(list(map(xp.ravel, codes))), of_each_pass("test_error")
    y = array_module(data.rows).tile(data.rows.targets, epochs or 1)
    rows, last, both = _follow_targets(y, first, outcomes[-1].bookmark, options.delay, data.labels)
    if not has_method(model, "predict"):
        both = np.full(2, np.nan)

    def each_row() -> EachRow:
        answers = _join_answers([outcome.answers for outcome in outcomes])
        return to_jax(
            rows._replace(predictions=answers.get("predictions"), losses=answers.get("losses"))
        )

    computed = ReplayNumbers(
        code=codes[xp.argmax(codes > 0)],  # the first failure
        error=over_all_rows("error"),
        loss=over_all_rows("loss") if "loss" in means[0] else None,
        test_error=None if test_errors is None else test_errors[-1],
        training_errors=of_each_pass("training_error"),
        test_errors=test_errors if epochs else None,
        baseline=both[0],
        running_baseline=both[1],
        each_row=None,
        bookmark=last,
    )
    if any(callable(outcome.answers) for outcome in outcomes):
        return to_jax(computed)._replace(each_row=Deferred(each_row))
    return to_jax(computed)._replace(each_row=each_row() if options.keep_rows else None)


def _make_passes(
    model: AbstractModel,
    data: Data,
    bookmark: Bookmark,
    sources: np.ndarray | None,
    options: ReplayOptions,
    epochs: int | None,
) -> list[_Passes]:
    count, left, groups = len(data.rows.targets), epochs or 1, []
    judging = ["test_error", "training_error"] if epochs else ["test_error"]

    def make_pass(bookmark: Bookmark, rows: range = range(count)) -> Outcome:
        """Goes through those rows, and judges the learner if they end a pass."""
        part = data.rows if len(rows) == count else take_rows(data.rows, np.array(rows))
        judges = {"test_error": data.test, "training_error": data.rows}
        judges = {name: x for name in judging if (x := judges[name]) and rows.stop == count}
        return go_through(model, data, part, bookmark, options, judges)

    if sources is not None:
        # The students move onto their rows once all of those are learnt, so nothing looks ahead.
        head = int(sources.max()) + 1 + options.delay
        before = make_pass(bookmark, range(head))
        after = make_pass(place_on_rows(model, data, before.bookmark, sources), range(head, count))
        groups += _Passes(before, head), _Passes(after, count - head)
        bookmark, left = after.bookmark, left - 1
    while left:
        # A scan needs a bookmark of a fixed shape, which it has once `delay` rows are waiting.
        if left > 1 and may_be_traced() and len(bookmark.waiting_targets) == options.delay:
            bookmark = bookmark._replace(scaling=first_scaler(data, bookmark.scaling).statistics)
            return [*groups, _Passes(_scan_passes(make_pass, bookmark, left), left * count)]
        groups.append(_Passes(make_pass(bookmark), count))
        bookmark, left = groups[-1].outcome.bookmark, left - 1
    return groups


def _scan_passes(
    make_pass: Callable[[Bookmark], Outcome], bookmark: Bookmark, passes: int
) -> Outcome:
    """Under a JAX transformation, a loop in Python would compile each pass apart."""

    def one_pass(bookmark: Bookmark, _: None) -> tuple[Bookmark, tuple[object, ...]]:
        *found, bookmark = make_pass(bookmark)
        return bookmark, tuple(found)

    loop = jax.checkpoint(one_pass, prevent_cse=False)
    bookmark, (code, means, answers) = jax.lax.scan(loop, bookmark, length=passes)
    return Outcome(code, means, jax.tree.map(lambda x: x.ravel(), answers), bookmark)


def _join_answers(parts: Sequence[Answers | Callable[[], Answers]]) -> Answers:
    each = [part() if callable(part) else part for part in parts]
    if len(each) == 1:
        return each[0]
    return {name: array_module(each).concatenate([x[name] for x in each]) for name in each[0]}


def _follow_targets(
    y: baselines.Values, first: Bookmark, last: Bookmark, delay: int, labels: baselines.Labels
) -> tuple[EachRow, Bookmark, Sequence[Float[ArrayLike, ""]]]:
    """What a result holds of each row but its answers, the last bookmark with the totals of the
    targets that have been learnt, and the errors of both baselines.
    """
    latest, waiting, totals = on_host((first.latest, first.waiting_targets, first.totals))
    totals = baselines.first_totals(labels) if totals is None else totals
    earlier = array_module(latest, waiting).append(latest, waiting)
    coming = array_module(waiting, y).concatenate([waiting, y])
    learnt = coming[: len(coming) - len(last.waiting_targets)]
    both = (
        baselines.latest_errors(earlier, y, delay, labels),
        baselines.running_errors(totals, earlier, y, delay, labels),
    )
    return (
        EachRow(y, None, None, earlier, totals),
        last._replace(totals=baselines.add_targets(totals, learnt, labels)),
        list(map(baselines.mean_of_known, both)),
    )
