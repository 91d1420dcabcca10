"""Gives each line and each row of dots on an axes its style and its label.

Each `Series` is stored on its artist, so that later calls on the same axes continue the styles.
"""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, SupportsFloat

from matplotlib.axes import Axes

from .._results.base import AbstractResult, error_name
from .._results.final_motion import Attractor
from .._results.fitted import Fit
from .._results.fixed_point import FixedPoint
from .._results.moments import Moments
from .._results.replayed import Replay
from .._results.runs import Runs
from .._results.spread import Fluctuations
from .labels import fields_by_path
from .style import symbol, text

_MOST_ENTRIES = 12  # the most entries of a matrix that a legend names one by one
_LISTED_BANDS = 3
_LONGEST_VALUE = 24  # characters
_PLAIN_WORLD = {"drift": "random", "teacher_overlaps": "0", "tasks": "one", "optimizer": "none"}
_LETTERS = {"class_errors": r"\epsilon", "readout": "u", "thresholds": r"\theta"}


@dataclass
class Series:
    kind: str  # "line", "dots", "level", "band", or a replay's "mean" or "baseline"
    fields: dict[str, str]  # the model's
    quantity: str
    symbol: str  # the quantity's, as an axis or a legend shows it
    entry: tuple[int, ...]
    # What the label says beside the model's fields, and the user's label, which replaces both.
    remark: str
    user_label: str | None
    style: int = 0
    # The label last set here. If the artist has another, the user has set that, and it stays.
    label: str = ""

    def shows_the_same(self, other: "Series") -> bool:
        """Whether both show one quantity of one model. Different kinds then share a style."""
        agree = all(other.fields.get(name, x) == x for name, x in self.fields.items())
        return agree and (self.quantity, self.entry) == (other.quantity, other.entry)


def series_of(
    result: AbstractResult, kind: str, quantity: str, entry: tuple[int, ...], user_label: str | None
) -> Series:
    fields = _PLAIN_WORLD | {name: text(x) for name, x in fields_by_path(result.model).items()}
    fields = {name: x for name, x in fields.items() if not name.startswith("spectrum")}
    fields |= _inputs(result)
    if isinstance(result, Replay):
        fields |= {"delay": str(result.delay), "scale": str(result.encoding.scale)}
    fields[""] = repr(result.model).lstrip("<").partition("(")[0]
    name = symbol(quantity)
    if quantity == "error" and (table := getattr(result, "input_table", None)):
        name = error_name(table)
    elif quantity == "error" and isinstance(result, Replay):
        name = result.measure
    return Series(kind, fields, quantity, name, entry, _remark(result, kind), user_label)


def drawn_on(ax: Axes) -> list[tuple[Any, Series]]:
    """The artists that we have drawn there, each with its series."""
    artists = *ax.lines, *ax.collections, *ax.containers
    return [(artist, artist.jaxdrift) for artist in artists if hasattr(artist, "jaxdrift")]  # pyright: ignore[reportAttributeAccessIssue]


def choose_styles(ax: Axes, new: list[Series]) -> None:
    """A second series of the same kind and subject, as from another N, gets a style of its own."""
    earlier = [series for _, series in drawn_on(ax) if series.kind != "baseline"]
    for series in (x for x in new if x.kind != "baseline"):
        taken = {(x.style, x.kind) for x in earlier}
        shared = (x.style for x in earlier if x.shows_the_same(series))
        unused = (i for i in itertools.count() if all(x.style != i for x in earlier))
        options = itertools.chain(shared, unused)
        series.style = next(style for style in options if (style, series.kind) not in taken)
        earlier.append(series)


def write_labels(ax: Axes) -> None:
    """Labels each series by what sets it apart: the quantity, the model's fields, N."""
    drawn = drawn_on(ax)
    every = [series for _, series in drawn]
    names = sorted({name for series in every for name in series.fields})
    differing = [k for k in names if len({x.fields[k] for x in every if k in x.fields}) > 1]
    several = len({series.quantity for series in every}) > 1
    entries = len({(series.quantity, series.entry) for series in every})
    lines = {series.style for series in every if series.kind == "line"}
    counts, said = collections.Counter(), set()
    for artist, series in drawn:
        words = [_setting(k, series.fields[k]) for k in differing if k in series.fields]
        about = ", ".join(filter(None, [*words, series.remark]))
        about = about if series.user_label is None else series.user_label
        what = _entry(series) if series.entry or several else ""
        if what and (entries > _MOST_ENTRIES or (series.kind != "line" and series.style in lines)):
            # The line of this colour says what it is, so the result is named once.
            label = "_" if (about, series.kind) in said else about or "theory"
            said.add((about, series.kind))
        else:
            hidden = series.user_label is not None and series.user_label[:1] in ("", "_")
            label = "_" if hidden else ", ".join(filter(None, [what, about])) or "theory"
        counts[label] += 1
        if counts[label] > 1 and series.user_label is None:
            label += f" ({counts[label]})"
        if not series.label or artist.get_label() == series.label:
            artist.set_label(label)
            series.label = label


def _remark(result: AbstractResult, kind: str) -> str:
    if isinstance(result, Runs | Moments):
        runs = len(result.code) if isinstance(result, Runs) else result.runs
        count = f"{runs} runs" if runs > 1 else f"{runs} run"
        return f"{count}{' on data' if result.input_table else ''}, $N$ = {result.N}"
    if isinstance(result, Fluctuations):
        return f"predicted, $N$ = {result.N}"
    if isinstance(result, FixedPoint):
        return result.verb.replace("_", " ")
    if isinstance(result, Attractor):
        return f"attractor ({result.kind})"
    if isinstance(result, Fit):
        return "observed" if kind == "dots" else _estimates(result)
    return ""


def _inputs(result: AbstractResult) -> dict[str, str]:
    """Legend fields for the inputs. Runs on a table have no spectrum, and match any model's."""
    spectrum = result.model.spectrum
    if spectrum is None:
        return {"inputs": "" if getattr(result, "input_table", None) else "white inputs"}
    variances, teacher = spectrum.variances, spectrum.teacher
    if len(variances) <= _LISTED_BANDS:
        rows = {"variances": variances, "fractions": spectrum.fractions}
        rows["teachers' shares"] = spectrum.fractions if teacher is None else teacher
        listed = {name: ", ".join(map(_short, row)) for name, row in rows.items()}
        return {"inputs": "", "bands": str(len(variances)), **listed}
    fields = {"inputs": "", "bands": str(len(variances))}
    if not any(map(callable, variances)):
        shares = spectrum.shares()
        fields["top variance"] = _short(shares.variances.max())
        fields["teachers' variance"] = _short(shares.variances @ shares.teacher)
    return fields


def _short(value: SupportsFloat | Callable[..., object]) -> str:
    return text(value).partition("(")[0] if callable(value) else f"{float(value):.3g}"


def _estimates(fit: Fit) -> str:
    return ", ".join(f"{symbol(k)} = {x:.4g} ± {fit.stderr[k]:.2g}" for k, x in fit.params.items())


def _setting(name: str, value: str) -> str:
    if name == "switches":
        return "1 switch" if (count := value.count("Switch")) == 1 else f"{count} switches"
    if name == "inputs":
        return value
    if name == "optimizer":
        return "plain descent" if value == "none" else value
    if name == "tasks" and value in ("one", "tasks"):
        return "one task" if value == "one" else "several tasks"
    if len(value) >= _LONGEST_VALUE:
        value = value.partition("(")[0] or value
        value = value if len(value) < _LONGEST_VALUE else value[: _LONGEST_VALUE - 4] + "…"
    return f"{symbol(name)} = {value}" if name else value


def _entry(series: Series) -> str:
    name, index = series.quantity, "".join(str(i + 1) for i in series.entry)
    if not index:
        return series.symbol
    if name == "task_errors":
        return f"task {index}"
    letter = _LETTERS.get(name, name)
    return f"${letter}_{{{index}}}$" if letter != name or len(name) == 1 else f"{name} {index}"
