"""What `run` adds for a stream: the tuned model's replay, and a fair score."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .._core.fields import declared_fields
from .._io.experiment import Experiment
from .._results import vocabulary
from .._results.base import short


class Comparison(NamedTuple):
    """The replays of a stream with the experiment's model, and with any tuned one."""

    untuned: jd.Replay
    tuned: jd.Replay | None
    tuning_rows: int | None

    def replays(self) -> dict[str, jd.Replay]:
        return ({"tuned": self.tuned} if self.tuned else {}) | {"untuned": self.untuned}

    def score(self) -> dict[str, str | int | float | None]:
        """The errors on the rows after those that were tuned on, or else on all, and a sentence."""
        untuned, first = self.untuned, self.tuning_rows or 0
        scores = {name: x.score(first) if first else x for name, x in self.replays().items()}
        errors = {name: float(np.asarray(x.error)) for name, x in scores.items()}
        names = "baseline", "running_baseline"
        baselines = {name: float(getattr(scores["untuned"], name)) for name in names}
        rows = untuned.count - first
        where = f"the {rows:,} rows after the {first:,} for tuning"
        if not first:
            where = f"the same {rows:,} rows that were tuned on, and so too hopeful (see tune_on)"
        found = ", ".join(f"{name} {short(error)}" for name, error in errors.items())
        text = f"Score on {where}, as {untuned.measure}: {found}"
        text += untuned.compare_with(*baselines.values())
        numbers = {"first_row": first, "rows": rows, **errors, **baselines}
        return {"summary": text, "measure": untuned.measure, **numbers}

    def draw(self, ax: Axes) -> None:
        if self.tuning_rows:
            rows = int(self.untuned.bookmark.visited) - self.untuned.count + self.tuning_rows
            ax.axvline(rows / self.untuned.N, color="black", linewidth=0.8, label="end of tuning")
        replays = dict(reversed(self.replays().items()))
        jd.plot.curves(*replays.values(), labels=list(replays), ax=ax)


def tuned_call(
    experiment: Experiment, results: Mapping[str, object]
) -> functools.partial[jd.Replay] | None:
    """The replay of the whole stream with the best setting, if one has been found."""
    best, stream = results.get(experiment.tuner or ""), experiment.stream
    if stream is None or not isinstance(best, jd.Optimum | xarray.Dataset):
        return None
    if isinstance(best, jd.Optimum):
        return functools.partial(jd.replay, best.model, **stream.arguments) if best.ok else None
    keywords = experiment.calls["sweep"].keywords
    losses = best["loss"].transpose(*keywords["over"]).values
    if np.isnan(losses).all():
        return None
    place = np.unravel_index(np.nanargmin(losses), losses.shape)
    chosen = {
        name: axis[i] for (name, axis), i in zip(keywords["over"].items(), place, strict=True)
    }
    known = declared_fields(type(experiment.model))
    fields = {name: x for name, x in chosen.items() if name.partition(".")[0] in known}
    # The sweep's own arguments hold for the tuned model too, but not its choice of rows.
    of_sweep = {"keep_rows", "rows"} if stream.tuning_rows else {"keep_rows"}
    shared = vocabulary.keys(jd.replay).keys() - of_sweep
    own = {name: x for name, x in (keywords | chosen).items() if name in shared}
    return functools.partial(
        jd.replay, experiment.model.replace(**fields), **stream.arguments | own
    )
